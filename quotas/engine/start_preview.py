"""Which pending pods a change would start, and which it would keep from starting. It runs the queue twice."""

from collections.abc import Collection, Iterable, Set

from msgspec import Struct

from koordui.core.pods import Pod
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.results import Start
from quotas.engine.start.scheduler import started_pods
from quotas.engine.workloads import Workload, group_pods

MAX_JUDGED = 100
"""How many of the affected workloads are run through the queue, since a preview follows each keystroke."""


class StartChange(Struct, frozen=True, gc=False):
    """Pending pods of one workload for which a change matters."""

    workload: str
    """``namespace/Kind/name``."""
    quota: str | None
    pods: list[str]
    """The ``namespace/name`` of each."""
    start: Start
    """The answer for the whole workload after the change."""


class StartImpact(Struct, frozen=True):
    started: list[StartChange] = []
    """Pods that start only with the change."""
    stalled: list[StartChange] = []
    """Pods that start only without it."""
    waiting: list[StartChange] = []
    """Pods that pass the quota check only with the change, and still do not start."""
    unjudged: int = 0
    """How many more pending pods the change may affect. See `MAX_JUDGED`."""


def compare_starts(
    before: StartInputs, after: StartInputs, affected: Iterable[Pod], starting: Iterable[Workload], admitted: Set[str]
) -> StartImpact:
    """`starting` has the workloads that start now, since they compete for the same nodes as the `affected` pods.

    `admitted` has the keys of the pods that pass the quota check only after the change.
    """
    candidates = sorted(group_pods(affected), key=lambda workload: admitted.isdisjoint(_keys(workload.pods)))
    by_name = {_identity(workload): workload for workload in (*starting, *candidates[:MAX_JUDGED])}
    queue = [by_name[identity] for identity in sorted(by_name)]
    left_out = (workload for workload in candidates[MAX_JUDGED:] if _identity(workload) not in by_name)
    impact = StartImpact(unjudged=sum(len(workload.pods) for workload in left_out))
    outcomes = zip(queue, started_pods(before, queue), started_pods(after, queue), strict=True)
    for workload, (_, old), (start, new) in outcomes:
        was, now = _keys(old), _keys(new)
        still_waiting = admitted & (_keys(workload.pods) - now - was)
        quota = after.quotas.tree.quota_of(workload.pods[0])
        for changes, keys in (impact.started, now - was), (impact.stalled, was - now), (impact.waiting, still_waiting):
            if keys:
                changes.append(StartChange(f"{workload.namespace}/{workload.name}", quota, sorted(keys), start))
    return impact


def _identity(workload: Workload) -> tuple[str, str, str]:
    return workload.namespace, workload.name, workload.pods[0].quota_label


def _keys(pods: Collection[Pod]) -> set[str]:
    return {pod.key for pod in pods}
