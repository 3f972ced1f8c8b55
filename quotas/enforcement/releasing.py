"""One round of releases: decide, store the narrowings, send all of them, and only then lift the gates."""

import logging
import time
from typing import NamedTuple

from django.db import transaction

from koordui.cluster import workqueue
from koordui.cluster.client import api_for
from koordui.cluster.connection import ApiError
from koordui.cluster.leases import HeldLease
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.db.bulk import batches
from quotas.enforcement import gates
from quotas.enforcement.manifests import narrowing_patch
from quotas.enforcement.models import PodNarrowing
from quotas.engine.enforcement import BUDGET_GATE, NARROWED_LABEL
from quotas.engine.gangs import gang_name
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.releases import GateRelease, releases
from quotas.engine.start.scheduler import start_of
from quotas.engine.workloads import Workload, group_pods
from quotas.snapshot import Snapshot, pending_pods

log = logging.getLogger(__name__)

RECONCILER_WAIT_SECONDS = 20
RETRY_SECONDS = 5
GANG_PAUSE_SECONDS = 0.2
"""Coscheduling keeps its own copies of a gang's pods, which it updates a moment after the scheduler's queue."""
GANG_QUIET_SECONDS = 3
"""A gang is decided on only once no pod has joined it for this long. A member that arrives gated while the scheduler
tries the others can keep the gang from starting."""


class Behind(Exception):
    """The sums of the pods on nodes are older than the mirror, so nothing can be decided yet."""


class Failure(NamedTuple):
    retry_at: float
    """By the monotonic clock."""
    message: str


_UNDECIDED = Failure(0, "koordui fails when it decides on this pod. The control worker's log has the error.")
_failures: dict[int, dict[str, Failure]] = {}
"""By cluster and key, the gated pods whose last patch from this process failed."""
_growing: set[int] = set()
"""The clusters in which the last round left out a gang that may still be getting pods."""


def awaits_gang(cluster: Cluster) -> bool:
    """Whether another round is needed even if nothing changes."""
    return cluster.pk in _growing


def release_pods(cluster: Cluster, held: HeldLease) -> dict[str, Failure]:
    """Release the pods that may go now. Returns the pods that a fault holds back, by key. Raises Behind."""
    _growing.discard(cluster.pk)
    if not gates.gated_rows(PODS.rows(cluster)).exists():
        PodNarrowing.objects.filter(cluster=cluster).delete()
        _failures.pop(cluster.pk, None)
        return {}
    current = _Round(cluster, held)
    current.send(current.decide())
    return current.failures | {pod.key: _UNDECIDED for pod in current.undecided}


class _Round:
    def __init__(self, cluster: Cluster, held: HeldLease) -> None:
        self.cluster, self.held, self.api = cluster, held, api_for(cluster)
        self.pending = {pod.key: pod for pod in pending_pods(cluster)}
        gated = {key for key, pod in self.pending.items() if BUDGET_GATE in pod.gates}
        self.failures = {key: failure for key, failure in _failures.get(cluster.pk, {}).items() if key in gated}
        _failures[cluster.pk] = self.failures
        self.undecided: list[Pod] = []
        self.unseen = self._unseen_narrowings()

    def _unseen_narrowings(self) -> dict[str, PodNarrowing]:
        """The narrowings that the mirror does not show yet. The others are no longer needed."""
        unseen, seen = {}, []
        for row in PodNarrowing.objects.filter(cluster=self.cluster):
            pod = self.pending.get(row.before.key)
            if pod and pod.uid == row.before.uid and BUDGET_GATE in pod.gates and not _shows(pod, row.after):
                unseen[pod.key] = row
            else:
                seen.append(row.pk)
        for batch in batches(seen):
            PodNarrowing.objects.filter(pk__in=batch).delete()
        return unseen

    def decide(self) -> list[GateRelease]:
        """The pending pods were read before the sums. So a pod that has just got a node is in at least one of them."""
        cluster = self.cluster
        caught_up = all(workqueue.reconcile(cluster.pk, name, RECONCILER_WAIT_SECONDS) for name in ("quotas", "nodes"))
        cluster = Cluster.objects.get(pk=cluster.pk)
        if not (caught_up and cluster.synced and cluster.enforce_budgets):
            raise Behind
        pods = self.pending | {key: row.after for key, row in self.unseen.items()}
        decided, self.undecided = _releases(Snapshot(cluster).start_inputs, list(pods.values()))
        quiet = [release for release in decided if not self._may_grow(release)]
        if len(quiet) < len(decided):
            _growing.add(cluster.pk)
        ready = [release for release in quiet if all(self._may_try(pod.key) for pod in release.pods)]
        narrowings = (narrowing for release in ready for narrowing in release.narrowings)
        rows = [
            PodNarrowing(cluster=cluster, before=narrowing.pod, after=narrowing.narrowed) for narrowing in narrowings
        ]
        with transaction.atomic():
            self.held.renew()
            self.unseen |= {row.before.key: row for row in PodNarrowing.objects.bulk_create(rows)}
        return ready

    def send(self, ready: list[GateRelease]) -> None:
        self._narrow({key: row for key, row in self.unseen.items() if not row.sent and self._may_try(key)})
        # Once one member has no gate, Coscheduling tries the others too, with the node selection that it last saw.
        narrowed = [release for release in ready if all(self._is_narrowed(pod.key) for pod in release.pods)]
        if any(release.narrowings and len(release.pods) > 1 for release in narrowed):
            time.sleep(GANG_PAUSE_SECONDS)
        if pods := [pod for release in narrowed for pod in release.pods]:
            self.held.renew()
            self._record([pod.key for pod in pods], gates.lift(self.api, pods))

    def _narrow(self, rows: dict[str, PodNarrowing]) -> None:
        errors = gates.patch_pods(self.api, {key: narrowing_patch(row.before, row.after) for key, row in rows.items()})
        self._record(list(rows), errors)
        for key in rows.keys() - errors.keys():
            rows[key].sent = True
        for batch in batches(row.pk for row in rows.values() if row.sent):
            PodNarrowing.objects.filter(pk__in=batch).update(sent=True)
        # After a refusal the pod is decided on again. Any other failure may hide a patch that was made.
        for batch in batches(rows[key].pk for key, error in errors.items() if not error.transient):
            PodNarrowing.objects.filter(pk__in=batch).delete()

    def _may_grow(self, release: GateRelease) -> bool:
        now, new = self.cluster.server_time, (narrowing.pod for narrowing in release.narrowings)
        return any(gang_name(pod) and abs(now - (pod.created or 0)) < GANG_QUIET_SECONDS for pod in new)

    def _is_narrowed(self, key: str) -> bool:
        return key not in self.unseen or self.unseen[key].sent

    def _may_try(self, key: str) -> bool:
        return key not in self.failures or self.failures[key].retry_at <= time.monotonic()

    def _record(self, keys: list[str], errors: dict[str, ApiError]) -> None:
        for key in keys:
            self.failures.pop(key, None)
        for key, error in errors.items():
            self.failures[key] = Failure(time.monotonic() + max(RETRY_SECONDS, error.retry_after), error.explained)


def _releases(inputs: StartInputs, pods: list[Pod]) -> tuple[list[GateRelease], list[Pod]]:
    """The releases, and the gated pods on which the engine fails.

    Anyone who can create a pod supplies these inputs, so one pod must not keep all the others gated.
    """
    try:
        return releases(inputs, pods), []
    except Exception:
        log.exception("The gated pods cannot be decided on together, so the workloads that fail alone are left out")
    by_success = grouped((_is_decidable(inputs, workload), workload) for workload in group_pods(pods))
    undecided = [pod for workload in by_success.get(False, ()) for pod in workload.pods if BUDGET_GATE in pod.gates]
    return releases(inputs, pods, by_success.get(True, ())), undecided


def _is_decidable(inputs: StartInputs, workload: Workload) -> bool:
    try:
        start_of(inputs, workload)
    except Exception:
        log.exception("koordui cannot decide on %s/%s", workload.namespace, workload.name)
        return False
    return True


def _shows(pod: Pod, narrowed: Pod) -> bool:
    return pod.labels.get(NARROWED_LABEL) == narrowed.labels.get(NARROWED_LABEL)
