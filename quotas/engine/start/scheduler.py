"""Follows workloads through the scheduler, as it would treat them if nothing else changed."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from koordui.core.pods import Pod
from noderesources.engine.scheduling.simulation import Assignment
from quotas.engine.demand import is_counted
from quotas.engine.start import blockers
from quotas.engine.start.budgets import Spending
from quotas.engine.start.coscheduling import Coscheduling
from quotas.engine.start.cycle import SchedulingCycle
from quotas.engine.start.gated_gangs import GatedGangs
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.nominations import Nominations
from quotas.engine.start.queue import (
    AnyWorkload,
    GangMembers,
    QueuedPods,
    gang_group,
    in_queue_order,
    queued_pods,
)
from quotas.engine.start.reporting import report
from quotas.engine.start.results import Start
from quotas.engine.workloads import PlannedWorkload, Workload


def start_all(inputs: StartInputs, workloads: Iterable[AnyWorkload]) -> list[Start]:
    """The answer for each workload, in the order given. Each gets what those before it in the queue leave."""
    scheduler = Scheduler(inputs, list(workloads))
    return [scheduler.result(index) for index in range(len(scheduler.workloads))]


def start_pending(inputs: StartInputs, workloads: Iterable[Workload]) -> list[tuple[Workload, Start]]:
    workloads = list(workloads)
    return list(zip(workloads, start_all(inputs, workloads), strict=True))


def started_pods(inputs: StartInputs, workloads: Iterable[Workload]) -> list[tuple[Start, list[Pod]]]:
    """`start_all`, with the pods of each workload that start."""
    scheduler = Scheduler(inputs, list(workloads))
    return [
        (scheduler.result(index), [pod for queued in entries for pod in queued.existing[: queued.started]])
        for index, entries in enumerate(scheduler.entries)
    ]


def start_of(inputs: StartInputs, workload: AnyWorkload, ahead: Iterable[AnyWorkload] = ()) -> Start:
    """`ahead` has the other workloads that compete for the room. If it has this one too, that keeps its place."""
    queue, index = _queue_with(workload, ahead)
    return _RunForOne(inputs, queue, index).result(index)


def budget_use(inputs: StartInputs, workload: AnyWorkload, ahead: Iterable[AnyWorkload]) -> tuple[Start, Spending]:
    """`start_of`, and how much is then spent of each of the workload's budgets. They must be enforced."""
    queue, index = _queue_with(workload, ahead)
    scheduler = Scheduler(inputs, queue)
    return scheduler.result(index), scheduler.cycle.budgets.use_above(queued.pod for queued in scheduler.entries[index])


def _queue_with(workload: AnyWorkload, ahead: Iterable[AnyWorkload]) -> tuple[list[AnyWorkload], int]:
    queue = [workload if is_same(other, workload) else other for other in ahead]
    index = next((index for index, other in enumerate(queue) if other is workload), len(queue))
    return [*queue[:index], workload, *queue[index + 1 :]], index


def assignments(inputs: StartInputs, workloads: Iterable[Workload]) -> tuple[dict[str, Assignment], list[Pod]]:
    """Where each pod that starts would run, by its key, and the pods that would be preempted."""
    entries = [queued for entries in Scheduler(inputs, list(workloads)).entries for queued in entries]
    placed = {
        pod.key: node for queued in entries for pod, node in zip(queued.existing, queued.assignments, strict=False)
    }
    return placed, [pod for queued in entries for pod in queued.victims]


def scheduled_units(inputs: StartInputs, workloads: Iterable[Workload]) -> list[list[QueuedPods]]:
    """Each gang group, and each other set of pods, in the order of the queue. It does not say why pods wait."""
    return Scheduler(inputs, list(workloads), explains=False).units


def replaced_pods(inputs: StartInputs, planned: PlannedWorkload) -> list[Pod]:
    """The pods that the workload already has."""
    state = inputs.quotas
    keys = [demand.key for demand in state.demand if demand.namespace == planned.namespace]
    pods = {pod.key: pod for pod in (*inputs.fetch(keys, "assigned"), *inputs.fetch(keys, "pending"))} if keys else {}
    return [pod for pod in pods.values() if planned.owns(pod) and is_counted(pod, state.config, inputs.now)]


def is_same(left: AnyWorkload, right: AnyWorkload) -> bool:
    if isinstance(left, Workload) and isinstance(right, Workload):
        return not {pod.key for pod in left.pods}.isdisjoint(pod.key for pod in right.pods)
    if isinstance(left, PlannedWorkload) and isinstance(right, PlannedWorkload):
        return (left.kind, left.namespace, left.name) == (right.kind, right.namespace, right.name)
    return False


class Scheduler:
    """One run through the queue."""

    def __init__(self, inputs: StartInputs, workloads: Sequence[AnyWorkload], explains: bool = True) -> None:
        planned = [workload for workload in workloads if isinstance(workload, PlannedWorkload)]
        self.inputs, self.workloads = inputs, workloads
        self.cycle = SchedulingCycle(inputs, explains)
        self.replaced = {pod.key: pod for workload in planned for pod in replaced_pods(inputs, workload)}
        self.nominations = Nominations(inputs, self.cycle.simulation)
        self.nominations.end(self.replaced.values())
        for pod in inputs.deleted:
            self.cycle.simulation.evict(pod)
            self.cycle.budgets.refund(pod)
        self.entries = [self.cycle.budgets.behind_gate(queued_pods(inputs, workload)) for workload in workloads]
        self.units: list[list[QueuedPods]] = []
        everything = [queued for entries in self.entries for queued in entries if not self._is_replaced(queued)]
        uncreated = [queued for queued in everything if not queued.existing]
        self.gangs = Coscheduling(self.cycle, uncreated, self.replaced)
        self._run([queued for queued in everything if not queued.after])
        later = [queued for queued in uncreated if queued.after]
        while due := [queued for queued in later if not any(earlier.waiting for earlier in queued.after)]:
            later = [queued for queued in later if queued not in due]
            self._run(due)

    def result(self, index: int) -> Start:
        return report(self.cycle, self.workloads[index], self.entries[index], self.replaced.values())

    def _run(self, entries: list[QueuedPods]) -> None:
        uncreated = [queued for queued in entries if not queued.existing]
        for unit in in_queue_order(self.inputs, entries):
            if uncreated and not all(queued.existing for queued in unit):
                self._create(uncreated)
                uncreated = []
            self._take_turn(unit)

    def _take_turn(self, unit: list[QueuedPods]) -> None:
        self.nominations.hold_against(unit[0].pod, (pod for queued in unit for pod in queued.existing))
        self._schedule_unit(unit)
        self.units.append(unit)
        for queued in unit:
            self.nominations.end(queued.existing[: queued.started])
            if any(blocker.code in ("resources", "ports") for blocker in queued.blockers):
                queued.nominated = self.nominations.in_the_way_of(queued.pod)
        self.cycle.preemption.forget()

    def _is_replaced(self, queued: QueuedPods) -> bool:
        return bool(queued.existing) and queued.pod.key in self.replaced

    def _create(self, entries: list[QueuedPods]) -> None:
        for pod in () if entries[0].after else self.replaced.values():
            self.cycle.usage.request(pod, -1)
            self.cycle.budgets.refund(pod)
            if pod.node:
                self.cycle.simulation.evict(pod)
                self.cycle.usage.use(pod, -1)
        for queued in entries:
            if queued.nodes is not None:
                queued.nodes = frozenset(self.cycle.simulation.eligible_nodes(queued.pod))
                queued.count = len(queued.nodes)
            if not queued.refusal:
                self.cycle.usage.request(queued.pod, queued.count)

    def _schedule_unit(self, unit: list[QueuedPods]) -> None:
        group = gang_group(self.inputs, unit) if unit[0].gang_key else {}
        for members in group.values():
            members.queued = self.cycle.budgets.behind_gate(members.queued)
        if any(queued.choices is not None for members in group.values() for queued in members.queued):
            GatedGangs(self.gangs, group).schedule(lambda: self._schedule(unit, group))
        else:
            self._schedule(unit, group)

    def _schedule(self, unit: list[QueuedPods], group: dict[str, GangMembers]) -> None:
        for queued in unit:
            queued.blockers = blockers.before_scheduling(queued)
        if group and not self.gangs.start_minimum(group):
            self.gangs.mention_members(group)
            return
        for queued in unit:
            if not queued.blockers and queued.waiting:
                self.cycle.schedule_one_by_one(queued)
            elif queued.choices is not None and [blocker.code for blocker in queued.blockers] == ["scheduler"]:
                self._narrow_for_other_scheduler(queued)
        self.gangs.note_beyond_minimum(group)

    def _narrow_for_other_scheduler(self, queued: QueuedPods) -> None:
        """koordui cannot tell whether these pods start. It lets them go if kube-scheduler would find them a node."""
        unknown, queued.blockers = queued.blockers, []
        self.cycle.schedule_one_by_one(queued)
        queued.blockers, queued.started, queued.assignments = [*queued.blockers, *unknown], 0, []


class _RunForOne(Scheduler):
    """It explains only one workload, and ends once that has had all its turns."""

    def __init__(self, inputs: StartInputs, workloads: Sequence[AnyWorkload], index: int) -> None:
        self._index = index
        super().__init__(inputs, workloads)

    @cached_property
    def _untried(self) -> set[QueuedPods]:
        return set(self.entries[self._index])

    def _take_turn(self, unit: list[QueuedPods]) -> None:
        if self._untried:
            # The reasons of a gang behind the gate decide which GPU model it gets.
            self.cycle.explains = any(queued in self._untried or queued.behind_gate for queued in unit)
            super()._take_turn(unit)
            self._untried.difference_update(unit)
