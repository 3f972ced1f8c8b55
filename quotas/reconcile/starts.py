"""Keeps the `start` of each `PendingWorkload` row current, and with it what each quota is owed.

It is a reconciler of its own, because a quota write waits for the quotas reconciler and must not wait for this.
Pending pods compete for the same nodes, so each pass follows all of them through the scheduler.
"""

import logging
from collections.abc import Callable
from functools import cache, partial

from koordui.cluster.models import Cluster
from koordui.cluster.watches import SCHEDULER
from koordui.cluster.workqueue import ChangedKeys, Reconciler
from noderesources.watches import NODE_INFOS, NODE_LOADS, RESERVATIONS
from quotas.engine.owed import owed_quotas
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.results import Blocker, Start
from quotas.engine.start.scheduler import start_of, start_pending
from quotas.engine.workloads import Workload, group_pods
from quotas.models import PendingWorkload
from quotas.reconcile import owed
from quotas.snapshot import Snapshot, pending_pods, workload_key
from quotas.watches import NAMESPACES, PENDING_WORKLOADS, POD_GROUPS, QUOTA_RESULTS, STARTS, STARTS_RECHECK

log = logging.getLogger(__name__)

_READ_COLUMNS = ("namespace", "quota_label", "name", "start", "unblocked_since")


def reconcile(cluster: Cluster, changed: ChangedKeys) -> None:
    rows = PendingWorkload.objects.filter(cluster=cluster)
    stored = list(rows.only(*_READ_COLUMNS))
    snapshot = cache(partial(Snapshot, cluster))
    if changed.keys() == {NODE_LOADS}:
        # Metrics arrive all the time and seldom matter, so first try only the workloads for which they can.
        loaded = [row for row in stored if _depends_on_load(row.start)]
        sensitive = _with_new_starts(cluster, snapshot, loaded)
        if all(row.start and _outcome(row.start) == _outcome(start) for row, _, start in sensitive):
            return
    answers = _with_new_starts(cluster, snapshot, stored)
    # One row at a time, because the quotas reconciler may be writing the same rows in another order.
    for row, _, start in answers:
        if row.start != start:
            since = None if start.cause else row.unblocked_since or cluster.clock
            rows.filter(pk=row.pk).update(
                start=start, cause=start.cause, starting=start.pods, oversized=start.oversized, unblocked_since=since
            )
    starts = [(workload, start) for _, workload, start in answers]
    owed.update(cluster, owed_quotas(snapshot().start_inputs, starts) if starts else {}, snapshot)


def _depends_on_load(start: Start | None) -> bool:
    """A new metric cannot start pods that something else stops, or stop pods that do not start."""
    return start is None or start.pods > 0 or any(blocker.code == "load" for blocker in start.blockers)


def _outcome(start: Start) -> tuple[int, str]:
    return start.pods, start.cause


def _with_new_starts(
    cluster: Cluster, snapshot: Callable[[], Snapshot], rows: list[PendingWorkload]
) -> list[tuple[PendingWorkload, Workload, Start]]:
    """A row whose pods are gone is left out. The quotas reconciler deletes it."""
    if not rows:
        return []
    by_key = {(row.namespace, row.quota_label, row.name): row for row in rows}
    pods = tuple(pending_pods(cluster))
    workloads = [workload for workload in group_pods(pods) if workload_key(workload) in by_key]
    return [
        (by_key[workload_key(workload)], workload, start)
        for workload, start in _starts(snapshot().start_inputs.with_pending(pods), workloads)
    ]


def _starts(inputs: StartInputs, workloads: list[Workload]) -> list[tuple[Workload, Start]]:
    """Anyone who can create a pod supplies these inputs, so one pod must not stop the answers for all the others."""
    try:
        return start_pending(inputs, workloads)
    except Exception:
        log.exception("The pending workloads cannot be checked together, so each is checked alone")
        return [(workload, _start_alone(inputs, workload)) for workload in workloads]


def _start_alone(inputs: StartInputs, workload: Workload) -> Start:
    try:
        return start_of(inputs, workload)
    except Exception:
        log.exception("koordui cannot tell whether %s/%s starts", workload.namespace, workload.name)
        message = "An error kept koordui from checking this workload. Its log has the details."
        return Start(len(workload.pods), 0, [Blocker("scheduler", message, certain=False)])


RECONCILER = Reconciler(
    STARTS,
    (
        *(QUOTA_RESULTS, PENDING_WORKLOADS, STARTS_RECHECK, NODE_INFOS, NODE_LOADS),
        *(resource.name for resource in (POD_GROUPS, RESERVATIONS, NAMESPACES, SCHEDULER)),
    ),
    reconcile,
    after=("nodes", "quotas"),
    pauses={PENDING_WORKLOADS: 2, NODE_INFOS: 2, NODE_LOADS: 10, STARTS_RECHECK: 10},
)
