"""What becomes of the pods: it lets the cluster come to rest with and without a scenario, and compares the two."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, get_args

from msgspec import Struct

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.wording import counted, listed
from quotas.engine.enforcement import NARROWED_LABEL
from quotas.engine.gangs import gang_name, gang_of
from quotas.engine.start.queue import QueuedPods, running_members
from quotas.engine.start.reporting import report
from quotas.engine.start.results import Start
from quotas.engine.start.settling import EvictedBy, Settling, is_replaced
from quotas.engine.workloads import Workload, workload_name

Fate = Literal["stopped", "unknown", "stalled", "waiting", "moved", "started"]
"""
- ``stopped``: running pods that lose their place for good.
- ``unknown``: evicted pods of a scheduler that koordui does not model.
- ``stalled``: pending pods that start only without the scenario.
- ``waiting``: pods that do not start. A what-if lists only those of the workloads that it adds.
- ``moved``: evicted pods whose replacements start.
- ``started``: pending or added pods that start only with the scenario.
"""
FATES: tuple[Fate, ...] = get_args(Fate)
Evicted = Mapping[str, tuple[Pod, EvictedBy]]
"""By key, running pods that leave their node, and why."""

_BARE = "No controller owns it, so nothing creates it again."
_UNEXPLAINED = "It gets no node. So many workloads wait that koordui has looked for the cause only of the first ones."


class AffectedPods(Struct, frozen=True):
    """Pods of one workload that have the same fate."""

    fate: Fate
    workload: str
    """``namespace/Kind/name``."""
    quota: str
    """Empty if they have none."""
    count: int
    pods: list[str] = []
    """The ``namespace/name`` of each. Empty for a workload that the scenario adds."""
    evicted_by: EvictedBy | None = None
    nodes: list[str] = []
    """Where they would run. The scheduler may choose other nodes like these."""
    start: Start | None = None
    """The answer for the pending pods that they are among. None if they have no replacement."""

    @property
    def cause(self) -> str:
        """The code of what keeps them from running. Empty if they run, or if koordui has not looked for it."""
        if self.fate in ("moved", "started"):
            return ""
        return self.start.cause if self.start else "no_controller"

    @property
    def reason(self) -> str:
        if self.fate in ("moved", "started"):
            return ""
        if not (self.start and self.start.blockers):
            return _UNEXPLAINED if self.start else _BARE
        gang = [blocker for blocker in self.start.blockers[1:] if blocker.code == "gang"]
        return " ".join(blocker.message for blocker in (*gang, self.start.blockers[0]))


def count_by_quota(affected: Iterable[AffectedPods], fate: Fate) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for pods in affected:
        if pods.fate == fate:
            counts[pods.quota] += pods.count
    return dict(sorted(counts.items()))


def compare_runs(before: Settling, after: Settling, evicted: Evicted) -> list[AffectedPods]:
    """`evicted` has the pods that the scenario itself evicts. The worst fates and the most pods come first."""
    evicted, tree = {**evicted, **after.evicted}, after.inputs.quotas.tree
    placed_anyway = {pod.key for _, queued in before.pods() for pod in queued.existing[: queued.started]}
    lost_anyway = before.evicted.keys() - placed_anyway

    def fate_of(key: str, queued: QueuedPods, starts: bool) -> Fate | None:
        if key in lost_anyway:
            return None
        if key not in evicted:
            return None if starts == (key in placed_anyway) else "started" if starts else "stalled"
        if starts:
            return None if key in before.evicted else "moved"
        return "stopped" if queued.profile else "unknown"

    found: list[AffectedPods] = []
    for index, entries in grouped(after.pods()).items():
        if not isinstance(workload := after.workloads[index], Workload):
            found += _planned(after, index, entries, evicted)
            continue
        groups = grouped(
            ((fate, evicted[pod.key][1] if pod.key in evicted else None), (pod, queued.assignments[at : at + 1]))
            for queued in entries
            for at, pod in enumerate(queued.existing)
            if (fate := fate_of(pod.key, queued, at < queued.started))
        )
        start = report(after.cycle, workload, entries, ()) if groups else None
        for (fate, cause), members in groups.items():
            pods, nodes = [pod for pod, _ in members], sorted({one.node for _, some in members for one in some})
            found.append(_affected(fate, pods, tree.quota_of(pods[0]), cause, nodes, start))
    bare = grouped(
        ((pod.namespace, workload_name(pod), tree.quota_of(pod), cause), pod)
        for key, (pod, cause) in evicted.items()
        if not pod.owner and pod.deleted is None and key not in lost_anyway
    )
    found += (_affected("stopped", pods, quota, cause, [], None) for (_, _, quota, cause), pods in bare.items())
    return sorted(found, key=lambda pods: (FATES.index(pods.fate), not pods.cause, -pods.count, pods.workload))


def still_waiting(run: Settling) -> list[AffectedPods]:
    """Every workload that has pods without a node at the end of the run, with the most pods first."""
    found: list[AffectedPods] = []
    for index, entries in grouped(run.pods()).items():
        if not isinstance(workload := run.workloads[index], Workload):
            found += (pods for pods in _planned(run, index, entries, {}) if pods.fate in ("stopped", "waiting"))
        elif pods := [pod for queued in entries for pod in queued.existing[queued.started :]]:
            quota, start = run.cycle.usage.quota_of(pods[0]), report(run.cycle, workload, entries, ())
            found.append(_affected("waiting", pods, quota, None, [], start))
    return sorted(found, key=lambda pods: (not pods.cause, -pods.count, pods.workload))


def _affected(
    fate: Fate, pods: list[Pod], quota: str | None, cause: EvictedBy | None, nodes: list[str], start: Start | None
) -> AffectedPods:
    name, keys = f"{pods[0].namespace}/{workload_name(pods[0])}", sorted(pod.key for pod in pods)
    return AffectedPods(fate, name, quota or "", len(pods), keys, cause, nodes, start)


def _planned(run: Settling, index: int, entries: list[QueuedPods], evicted: Evicted) -> Iterator[AffectedPods]:
    """If the workload exists, its new pods first take the places of those that it runs now."""
    workload, quota_of = run.workloads[index], run.cycle.usage.quota_of
    assert not isinstance(workload, Workload)
    name = f"{workload.namespace}/{workload.kind}/{workload.name}"
    ran = [pod for key, pod in run.replaced.items() if workload.owns(pod) and (pod.node or key in evicted)]
    for quota, sets in grouped((quota_of(queued.pod), queued) for queued in entries).items():
        start = report(run.cycle, workload, sets, ())
        nodes = sorted({one.node for queued in sets for one in queued.assignments})
        kept = min(sum(quota_of(pod) == quota for pod in ran), start.count)
        moved = min(kept, start.pods)
        counts: dict[Fate, int] = {"stopped": kept - moved, "waiting": start.waiting - (kept - moved)}
        running: dict[Fate, int] = {"moved": moved, "started": start.pods - moved}
        for fate, count in (counts | running).items():
            if count:
                yield AffectedPods(fate, name, quota or "", count, nodes=[] if fate in counts else nodes, start=start)


def stop_harms(affected: Iterable[AffectedPods]) -> Iterator[Problem]:
    for quota, groups in sorted(grouped((pods.quota, pods) for pods in affected if pods.fate == "stopped").items()):
        pods, names = counted(sum(one.count for one in groups), "pod"), listed({one.workload for one in groups})
        yield Problem("pods_stop", quota, "", f"{pods} of {quota or 'no quota'} would stop for good: {names}.")


def broken_gangs(run: Settling, affected: Iterable[AffectedPods], evicted: Evicted) -> Iterator[Problem]:
    """The scheduler lets the rest of such a gang run on, although its job can seldom do without the others."""
    inputs, evicted = run.inputs, {**evicted, **run.evicted}
    stopped = (evicted[key][0] for pods in affected if pods.fate == "stopped" for key in pods.pods)
    lost = {f"{pod.namespace}/{gang_name(pod)}": pod for pod in stopped if gang_name(pod)}
    started: Counter[str] = Counter()
    for _, queued in run.pods() if lost else ():
        started[queued.gang_key] += queued.started
    for key, pod in sorted(lost.items()):
        left = started[key] + sum(member.key not in evicted for member in running_members(inputs, key))
        if (gang := gang_of(key, pod, inputs.pod_groups, "")) and 0 < left < gang.min_member:
            message = (
                f"The gang {key} would be left with {left:,} of the {gang.min_member:,} pods that it needs. The "
                "scheduler does not stop the rest, but its job may."
            )
            yield Problem("gang_broken", run.cycle.usage.quota_of(pod) or "", "", message)


def unchecked(affected: Sequence[AffectedPods], evicted: Iterable[Pod]) -> list[str]:
    """What the answer depends on and koordui does not model. `evicted` has the pods that leave their nodes."""
    leaving = [pod for pod in evicted if not pod.belongs_to_node]
    found = ["PodDisruptionBudgets", "volumes"] if leaving else []
    if replaced := list(filter(is_replaced, leaving)):
        found.append("whether each controller replaces its pods (a Job may reach its backoffLimit)")
    if any(NARROWED_LABEL in pod.labels for pod in replaced):
        found.append("whether a pod that koordui kept to one GPU model could take another")
    return list(dict.fromkeys((*found, *(name for pods in affected if pods.start for name in pods.start.unchecked))))
