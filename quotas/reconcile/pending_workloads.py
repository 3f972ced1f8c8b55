"""Keeps the `PendingWorkload` rows current. A workload is checked again only if its pods or its limits change.

The starts reconciler then adds whether it starts.
"""

from collections.abc import Collection
from functools import partial

from django.db import transaction

from koordui.cluster import tasks
from koordui.cluster.models import Cluster
from koordui.cluster.workqueue import enqueue
from koordui.core.digests import digest
from koordui.core.pods import request_of
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine.admission import admit
from quotas.engine.demand import DemandKey, demand_key
from quotas.engine.status import SchedulerState
from quotas.engine.workloads import Workload, group_pods
from quotas.models import PendingWorkload, PodSetAdmission
from quotas.snapshot import Snapshot, decorators, pods_of
from quotas.watches import PENDING_WORKLOADS, QUOTA_RESULTS, STARTS, STARTS_RECHECK

_KEY = ("cluster_id", "namespace", "quota_label", "name")
_COLUMNS = (
    *("quota", "pod_count", "since", "admitted", "within_budget", "limits_digest"),
    *("scheduler_message", "admission", "budget", "pod_sets"),
)


def update(cluster: Cluster, snapshot: Snapshot, changed: Collection[DemandKey]) -> None:
    rows = PendingWorkload.objects.filter(cluster=cluster)
    stored = list(rows.values_list("pk", "namespace", "quota_label", "name", "limits_digest", "admitted"))
    digests = {key: _limits_digest(snapshot, key) for key in {(row[1], row[2]) for row in stored}}
    stale = {
        (namespace, label)
        for _, namespace, label, _, limits_digest, _ in stored
        if limits_digest != digests[namespace, label]
    }
    stale.update(changed)
    fresh = {}
    for workload in group_pods(pods_of(cluster, stale, "pending")):
        key = demand_key(workload.pods[0])
        if key not in digests:
            digests[key] = _limits_digest(snapshot, key)
        fresh[(*key, workload.name)] = _row(snapshot, workload, digests[key])
    upsert(PendingWorkload, _KEY, _COLUMNS, [(cluster.pk, *unique, *values) for unique, values in fresh.items()])
    gone = [row[0] for row in stored if row[1:3] in stale and row[1:4] not in fresh]
    for batch in batches(gone):
        rows.filter(pk__in=batch).delete()
    # The last workload to go still needs a pass, because its quota may have been owed.
    if not fresh and not stored:
        return
    admitted = {unique: values[_COLUMNS.index("admitted")] for unique, values in fresh.items()}
    if any(admitted.get(row[1:4], row[5]) != row[5] for row in stored):
        enqueue(cluster, QUOTA_RESULTS)
    else:
        enqueue(cluster, PENDING_WORKLOADS if fresh or gone else STARTS_RECHECK)
    if fresh or gone:
        transaction.on_commit(partial(tasks.wake, tasks.reconcile, cluster.pk, STARTS))


def _limits_digest(snapshot: Snapshot, key: DemandKey) -> str:
    parts = [_limits(snapshot.state, key)]
    if decorated := snapshot.decorated:
        parts += [_limits(decorated, relabelled) for relabelled in snapshot.decorated_keys.get(key, [key])]
    return digest(parts)


def _limits(state: SchedulerState, key: DemandKey) -> object:
    """Everything in the state that the quota check of a pod with this key depends on."""
    placement = state.tree.place(key)
    if (name := placement.quota) is None:
        return placement
    own = state.statuses[name]
    checked = [
        (status.quota.name, state.limit(status), status.quota.caps, status.used)
        for status in map(state.statuses.__getitem__, state.tree.lineage(name))
        if status is own or status.quota.caps or state.config.enable_check_parent_quota
    ]
    detached = name in state.tree.detached
    return placement, sorted(state.counted(name) or ()), own.quota.min, own.non_preemptible_used, detached, checked


def _row(snapshot: Snapshot, workload: Workload, limits_digest: str) -> tuple[object, ...]:
    state, decorated, pods = snapshot.state, snapshot.decorated, workload.pods
    decorated_pods = [decorators().pod(pod) for pod in pods] if decorated else pods
    admission, budget = admit(state, *pods), decorated and admit(decorated, *decorated_pods)
    pod_sets: dict[str, PodSetAdmission] = {}
    for pod, decorated_pod in zip(pods, decorated_pods, strict=True):
        pod_set = to_json(
            [
                (request_of(version, state.config), version.preemptible, demand_key(version))
                for version in (pod, decorated_pod)
            ]
        )
        if pod_set not in pod_sets:
            pod_sets[pod_set] = PodSetAdmission(
                [], admit(state, pod), admit(decorated, decorated_pod) if decorated else None
            )
        pod_sets[pod_set].pods.append(pod.name)
    since = min(filter(None, (pod.created for pod in pods)), default=None)
    message = next(filter(None, (pod.unscheduled for pod in pods)), "")
    return (
        *(admission.quota or "", len(pods), since, admission.admitted, budget and budget.admitted, limits_digest),
        *map(to_json, (message, admission, budget, list(pod_sets.values()))),
    )
