"""Says when timing decides a what-if: the real scheduler then gives different outcomes for the same state."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.wording import counted, listed
from noderesources.engine.cards import cards_of
from quotas.engine.admission import admit
from quotas.engine.assessment import total_after
from quotas.engine.start.queue import AnyWorkload
from quotas.engine.start.settling import Settling
from quotas.engine.status import SchedulerState, compute_in
from quotas.engine.what_if_pods import AffectedPods, Evicted, compare_runs, count_by_quota
from quotas.engine.workloads import Workload

MAX_REORDERED = 500
"""A second order doubles the work, so it is tried only if the scenario evicts at most this many pods."""


def in_another_order(
    baseline: Settling, run: Settling, queue: Sequence[AnyWorkload], evicted: Evicted
) -> list[AffectedPods]:
    """The outcome if the smallest of the `evicted` pods come first, which splits up the free room the most."""
    active = {pod.key for _, queued in run.pods() if run.takes_room(queued) for pod in queued.existing}
    replacements: list[Workload] = []
    others: list[AnyWorkload] = []
    for workload in queue:
        if not isinstance(workload, Workload):
            others.append(workload)
        elif workload.pods[0].key in evicted:
            replacements.append(workload)
        elif any(pod.key in active for pod in workload.pods):
            others.append(workload)
    if len(replacements) < 2:
        return []
    replacements.reverse()  # So that equal pods change places too.
    replacements.sort(key=lambda workload: _size(workload.pods[0]))
    return compare_runs(baseline, Settling(run.inputs, [*others, *replacements]), evicted)


def _size(pod: Pod) -> tuple[int, ...]:
    request = pod.request.containers
    return cards_of(request), request.get("cpu", 0), request.get("memory", 0)


def refused_once_deleted(
    run: Settling, state: SchedulerState, affected: Iterable[AffectedPods], deleted: Sequence[Node]
) -> set[str]:
    """The quotas that refuse pods in `state`, but may admit them while the `deleted` nodes still count in the total."""
    if not deleted or not (refused := _refused(affected)):
        return set()
    cordoned = compute_in(state.tree, state.demand, total_after(state.total, (), deleted), state.config, state)
    keys, quotas = {key for pods in refused for key in pods.pods}, {pods.quota for pods in refused}
    waiting = (
        queued.pod
        for _, queued in run.pods()
        if queued.started < queued.count and (not queued.existing or queued.existing[-1].key in keys)
    )
    # A separate tree has a total of its own, which `cordoned` does not restore.
    found = {name for name in quotas & state.tree.quotas.keys() if state.tree.quotas[name].tree}
    return found | quotas.intersection(state.tree.quota_of(pod) for pod in waiting if admit(cordoned, pod).admitted)


def order_decides(
    affected: Sequence[AffectedPods], otherwise: Sequence[AffectedPods] = (), shrunk: Collection[str] = ()
) -> Iterator[Problem]:
    """`otherwise` is the outcome `in_another_order`, and `shrunk` has the quotas from `refused_once_deleted`."""
    winners = [pods for pods in affected if pods.start and pods.fate in ("moved", "started")]
    losers = [pods for pods in affected if pods.start and pods.fate in ("stopped", "stalled")]
    rivals, sentences = winners + losers, []
    # A pod that is preempted and gets no node has lost by its priority, whatever the order.
    races = any(pods.fate == "moved" or pods.evicted_by in ("drain", "taint") for pods in rivals)
    if winners and losers and races and len({pods.workload for pods in rivals}) > 1:
        sentences.append(
            "Not all the pods fit, and the order in which they reach the scheduler decides which do. So a pod that "
            "moves or starts here may wait, and another may get its place."
        )
    if at_risk := _stopped(otherwise) - _stopped(affected):
        # Other quotas may lose fewer, so the count is not one for the whole cluster.
        sentences.append(
            "If the smallest pods reach the scheduler first, "
            f"{listed(quota or 'the workloads without a quota' for quota in at_risk)} "
            f"would lose {counted(at_risk.total(), 'pod')} more than shown here."
        )
    if shrunk:
        sentences.append(
            f"Pods of {listed(shrunk)} lack quota once the nodes are deleted. Until then "
            "the runtimes are larger, so those that reach the scheduler earlier may start."
        )
    if preempting := {pods.quota for pods in _refused(losers) if pods.start and pods.start.preempts}:
        sentences.append(
            f"Pods of {listed(preempting)} preempt others and still lack quota. They may get it, and start, if the "
            "preempted pods are gone before their controllers replace them."
        )
    if sentences:
        mentions = tuple(sorted(filter(None, {*at_risk, *shrunk, *preempting})))
        message = " ".join(("These counts are one possible outcome.", *sentences))
        yield Problem("order_decides", "", "", message, mentions)


def _refused(affected: Iterable[AffectedPods]) -> list[AffectedPods]:
    losers = (pods for pods in affected if pods.fate in ("stopped", "stalled"))
    return [pods for pods in losers if pods.start and any(one.code == "quota" for one in pods.start.blockers)]


def _stopped(affected: Iterable[AffectedPods]) -> Counter[str]:
    return Counter(count_by_quota(affected, "stopped"))
