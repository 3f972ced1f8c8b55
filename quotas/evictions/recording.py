"""Writes the record. The watcher does so in the transaction that mirrors the pod, so a restart repeats nothing."""

import time
from collections.abc import Collection
from datetime import UTC, datetime
from functools import cached_property

from django.db import transaction
from msgspec.structs import replace

from koordui.accounts.access import quota_path
from koordui.cluster.models import Cluster
from koordui.cluster.watches import NODES, PODS, BatchObserver
from koordui.core.pods import Disruption, Pod, request_of
from noderesources.engine.cards import cards_of_pod
from quotas import snapshot
from quotas.engine import evictions
from quotas.engine.demand import DemandKey, demand_key
from quotas.engine.gpu_account import model_of
from quotas.engine.tree import build_tree
from quotas.engine.workloads import workload_name
from quotas.evictions.models import Eviction
from quotas.models import PodRequestSum, Quota
from quotas.reconcile.identities import Identities
from quotas.watches import QUOTAS

_RECENT_SECONDS = 45
"""If koordui hears of an eviction later than this, the cluster's state says nothing about its cause."""


def observe(cluster: Cluster, changes: list[tuple[Pod | None, Pod]]) -> None:
    if pods := [new for old, new in changes if evictions.is_eviction(old, new)]:
        # A conflict means that a reclaim has already recorded the pod.
        Eviction.objects.bulk_create(rows_of(cluster, pods), ignore_conflicts=True)


def rows_of(cluster: Cluster, pods: list[Pod]) -> list[Eviction]:
    """They are not saved yet."""
    return _Recorder(cluster, pods).rows()


OBSERVER = BatchObserver[Pod](lambda pod: pod.disruption is not None, observe)


def record_reclaim(cluster: Cluster, pod: Pod, change_id: int, owed_quota: str) -> None:
    """Call it once the API server has accepted the Eviction. It is safe to call twice, before or after the watcher."""
    rows = rows_of(cluster, [replace(pod, disruption=None)])
    owed_scope = _scopes(cluster, {owed_quota}).get(owed_quota, "")
    with transaction.atomic():
        Eviction.objects.bulk_create(rows, ignore_conflicts=True)
        # The API server also accepts the Eviction of a pod that was preempted a moment ago.
        unexplained = Eviction.objects.filter(cause__in=("eviction_api", "probable_revocation"))
        unexplained.filter(cluster=cluster, uid=pod.uid).update(
            cause="reclaim", change=change_id, circumstances=None, for_quota=owed_quota, for_scope=owed_scope
        )


class _Recorder:
    """Reads what the rows of some evicted pods need, with a number of queries that does not grow with the pods."""

    def __init__(self, cluster: Cluster, pods: list[Pod]) -> None:
        self.cluster, self.pods, self.now = cluster, pods, cluster.server_time
        self.nodes = NODES.records(cluster, {pod.node for pod in pods})
        named = {evictions.preemptor_in(pod.disruption) for pod in pods if pod.disruption}
        self.preemptors = PODS.records(cluster, named - {""})
        self.quotas = _quotas_of(cluster, {demand_key(pod) for pod in (*pods, *self.preemptors.values())})
        self.scopes = _scopes(cluster, set(self.quotas.values()))

    def rows(self) -> list[Eviction]:
        return [self._row(pod, pod.disruption or Disruption(evictions.BY_EVICTION_API)) for pod in self.pods]

    def _row(self, pod: Pod, mark: Disruption) -> Eviction:
        quota, node = self.quotas[demand_key(pod)], self.nodes.get(pod.node)
        held = request_of(pod, self.cluster.config) if pod.node else {}
        cards = cards_of_pod(pod, held)
        when = min(max(mark.time or self.now, 0), self.now)
        for_pod = evictions.preemptor_in(mark)
        for_quota = self.quotas[demand_key(self.preemptors[for_pod])] if for_pod in self.preemptors else ""
        circumstances = self._circumstances(pod, when) if mark.reason == evictions.BY_EVICTION_API else None
        return Eviction(
            cluster=self.cluster,
            uid=pod.uid,
            time=datetime.fromtimestamp(when, UTC),
            key=pod.key,
            # A gang's name can be any text, and PostgreSQL stores no NUL.
            workload=workload_name(pod).replace("\0", "")[:300],
            node=pod.node,
            priority=pod.priority,
            held=held,
            cards={model_of(pod, node.labels if node else {}): cards} if cards else {},
            quota=quota,
            scope=self.scopes.get(quota, ""),
            cause=evictions.cause_of(mark, circumstances),
            mark=mark,
            circumstances=circumstances,
            for_pod=for_pod,
            for_quota=for_quota,
            for_scope=self.scopes.get(for_quota, ""),
        )

    def _circumstances(self, pod: Pod, when: float) -> evictions.Circumstances | None:
        if not (self.cluster.synced and self.cluster.fresh and self.now - when < _RECENT_SECONDS):
            return None
        quota, node = self._over_runtime.get(self.quotas[demand_key(pod)]), self.nodes.get(pod.node)
        over_for = time.time() - quota.over_since.timestamp() if quota and quota.over_since else 0
        status, cordoned = quota.status if quota else None, bool(node and node.cordoned)
        return evictions.circumstances_of(pod, status, over_for, cordoned, self.cluster.config)

    @cached_property
    def _over_runtime(self) -> dict[str, Quota]:
        """The reconciler has not seen this batch yet, so these rows still count the evicted pods."""
        rows = Quota.objects.filter(cluster=self.cluster, name__in=self.scopes, over=True)
        return {quota.name: quota for quota in rows}


def _quotas_of(cluster: Cluster, keys: set[DemandKey]) -> dict[DemandKey, str]:
    """The quota that pods with each key are charged to. It is empty if there is none."""
    namespaces, labels = map(set, zip(*keys, strict=True))
    sums = PodRequestSum.objects.filter(cluster=cluster, namespace__in=namespaces, quota_label__in=labels)
    rows = sums.exclude(quota="").values_list("namespace", "quota_label", "quota") if cluster.synced else ()
    found = {(namespace, label): quota for namespace, label, quota in rows if (namespace, label) in keys}
    # The reconciler has not placed these yet.
    if missing := keys - found.keys():
        tree = build_tree(QUOTAS.shared_records(cluster).values(), cluster.config)
        found |= {key: tree.place(key).quota or "" for key in missing}
    return found


def _scopes(cluster: Cluster, names: Collection[str]) -> dict[str, str]:
    """A quota that has no object, as a built-in one may, is at the top level."""
    paths = snapshot.paths(cluster, names)
    lineages = {name: paths.get(name, name).strip("/").split("/") for name in names if name}
    identities = Identities(cluster, (member for lineage in lineages.values() for member in lineage))
    return {name: quota_path(map(identities.parent_key, lineage)) for name, lineage in lineages.items()}
