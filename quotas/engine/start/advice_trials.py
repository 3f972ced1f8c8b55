"""Tries a fix: edits the inputs of the start engine as the fix would, and runs the engine on them."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.pods import Pod
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.demand import demand_of, is_counted, is_pending, merge_demand
from quotas.engine.records import Quota
from quotas.engine.start.advice import Advice
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import AnyWorkload, QueuedPods, queue_rank, queued_pods
from quotas.engine.start.results import Blocker, Start
from quotas.engine.start.scheduler import is_same, replaced_pods, start_of
from quotas.engine.status import SchedulerState, with_changes
from quotas.engine.workloads import PlannedWorkload, Workload, group_pods

_MAX_EFFORT = 3000
"""How much one search may simulate, in pods placed. A trial costs `_EFFORT_PER_TRIAL` even if it places none."""
_EFFORT_PER_TRIAL = 150
_MAX_FETCHED = 500
"""If more pods than this are pending, only those of the workload's own quotas compete with it for what a fix frees."""
_MAX_COMPETITORS = 20
_MAX_SHAPES = 3


class StartScenario(Struct, frozen=True):
    """The arguments of `start_of`."""

    inputs: StartInputs
    workload: AnyWorkload
    ahead: tuple[AnyWorkload, ...]

    def with_quotas(self, edits: Mapping[str, Quota]) -> "StartScenario":
        return replace(self, inputs=replace(self.inputs, quotas=with_changes(self.inputs.quotas, edits)))

    def with_pods(self, edit: Callable[[Pod], Pod], *, in_place: bool = False) -> "StartScenario":
        """Edits the workload's pods. Unless that can be done `in_place`, they are new, and so last in the queue."""
        inputs, workload = self.inputs, self.workload
        if isinstance(workload, PlannedWorkload):
            pod_sets = [replace(pod_set, pod=edit(pod_set.pod)) for pod_set in workload.pod_sets]
            return replace(self, workload=replace(workload, pod_sets=pod_sets))
        pods = [edit(pod if in_place else replace(pod, created=inputs.now)) for pod in workload.pods]
        state = _with_pods(inputs, workload.pods, pods)
        if inputs.enforcement and not in_place:
            pods = list(map(inputs.as_created, pods))
            inputs = inputs.without_pods({pod.key for pod in pods})
        return StartScenario(replace(inputs, quotas=state), replace(workload, pods=pods), self.ahead)

    def without(self, pods: Sequence[Pod]) -> "StartScenario":
        """Deletes other pods. A controller replaces a running pod, and the replacement still counts as requested."""
        inputs, gone = self.inputs, {pod.key for pod in pods}

        def remaining(other: AnyWorkload) -> AnyWorkload:
            if isinstance(other, PlannedWorkload):
                return other
            return replace(other, pods=[pod for pod in other.pods if pod.key not in gone])

        running = [pod for pod in pods if pod.node]
        state = _with_pods(inputs, pods, [replace(pod, node="") for pod in running if pod.owner])
        nominated = tuple(pod for pod in inputs.nominated if pod.key not in gone)
        edited = replace(
            inputs.without_pods(gone), quotas=state, nominated=nominated, deleted=(*inputs.deleted, *running)
        )
        return StartScenario(edited, self.workload, tuple(map(remaining, self.ahead)))


def _with_pods(inputs: StartInputs, removed: Iterable[Pod], added: Iterable[Pod]) -> SchedulerState:
    config = inputs.quotas.config
    demand = [demand_of(pod, -1, config) for pod in removed if is_counted(pod, config, inputs.now)]
    demand += [demand_of(pod, 1, config) for pod in added if is_counted(pod, config, inputs.now)]
    changing = [sums for sums in merge_demand(demand) if sums.pods or sums.pending or any(sums.request.values())]
    return with_changes(inputs.quotas, {}, changing) if changing else inputs.quotas


class Fix(NamedTuple):
    """Advice that may work. It is offered only if the engine agrees."""

    advice: Advice
    after: StartScenario
    start: Start | None = None
    """The engine's answer for `after`, if the search for the fix has already needed it."""
    required: bool = False
    """Whether no pod can start without it, so that it is worth a hint even if it is not enough."""


class AdviceTrials:
    """Runs the engine, and keeps count so that the search ends quickly for a large workload too."""

    def __init__(self) -> None:
        self._effort = 0

    def run(self, scenario: StartScenario) -> Start:
        start = start_of(scenario.inputs, scenario.workload, scenario.ahead)
        self.count(start)
        return start

    def count(self, start: Start) -> None:
        self._effort += _EFFORT_PER_TRIAL + 3 * start.pods

    @property
    def exhausted(self) -> bool:
        return self._effort >= _MAX_EFFORT


@dataclass
class Wait:
    """A workload and why it waits, with what the searches for a fix share."""

    scenario: StartScenario
    start: Start
    visible: Set[str] | None
    """The quotas that the reader may see. None if they may see the whole cluster, and so its nodes."""
    trials: AdviceTrials

    def blocker(self, code: str) -> Blocker | None:
        return next((blocker for blocker in self.start.blockers if blocker.code == code), None)

    def sees(self, quota: str | None) -> bool:
        return self.visible is None or quota in self.visible

    def quota_of(self, pod: Pod) -> str | None:
        return self.scenario.inputs.quotas.tree.quota_of(pod)

    @property
    def planned(self) -> bool:
        return isinstance(self.scenario.workload, PlannedWorkload)

    @property
    def subject(self) -> str:
        return "the pod" if self.start.count == 1 else "the pods"

    @cached_property
    def simulation(self) -> NodeSimulation:
        """The nodes as they are, before any waiting pod is placed. Roll back whatever you place on it."""
        return NodeSimulation(self.scenario.inputs.nodes)

    @cached_property
    def queued(self) -> list[QueuedPods]:
        """The workload's pods, in sets of equal ones."""
        entries = queued_pods(self.scenario.inputs, self.scenario.workload)
        for queued in entries:
            if queued.nodes is not None:
                queued.count = len(self.simulation.eligible_nodes(queued.pod))
        return entries

    @cached_property
    def own_quotas(self) -> set[str | None]:
        return {self.quota_of(queued.pod) for queued in self.queued}

    @cached_property
    def shapes(self) -> list[tuple[Pod, set[str]]]:
        """A few of the workload's different pods, each with the nodes that it fits. The hardest to place is first."""
        pods = (queued.pod for queued in self.queued[: 2 * _MAX_SHAPES])
        found = [(pod, set(self.simulation.feasible_nodes(pod))) for pod in pods]
        return sorted(found, key=lambda shape: len(shape[1]))[:_MAX_SHAPES]

    @cached_property
    def state(self) -> SchedulerState:
        """The quotas once the workload's pods exist."""
        inputs, workload = self.scenario.inputs, self.scenario.workload
        if not isinstance(workload, PlannedWorkload):
            return inputs.quotas
        config = inputs.quotas.config
        # A pod with a nodeName does not count as used before it exists.
        demand = [demand_of(replace(queued.pod, node=""), queued.count, config) for queued in self.queued]
        if any(note.code == "replaces_pods" for note in self.start.notes):
            demand += [demand_of(pod, -1, config) for pod in replaced_pods(inputs, workload)]
        return with_changes(inputs.quotas, {}, demand)

    @property
    def others(self) -> list[AnyWorkload]:
        """The workloads in the queue, without this one."""
        return [other for other in self.scenario.ahead if not is_same(other, self.scenario.workload)]

    def is_earlier(self, pod: Pod, exists: bool = True, wins_ties: bool = True) -> bool:
        """Whether the scheduler tries this pod before the last of the workload's."""
        rank = queue_rank(self.scenario.inputs, pod, exists)
        return rank < self._last_rank or (wins_ties and rank == self._last_rank)

    @cached_property
    def _last_rank(self) -> tuple[bool, int, float]:
        return max(queue_rank(self.scenario.inputs, queued.pod, bool(queued.existing)) for queued in self.queued)

    @cached_property
    def competitors(self) -> list[Workload]:
        """Other pending workloads that are earlier in the queue, and so are the first to get what a fix frees."""
        inputs, workload = self.scenario.inputs, self.scenario.workload
        own = self.own_quotas
        waiting = [sums for sums in inputs.quotas.demand if sums.pending]
        if sum(sums.pending for sums in waiting) > _MAX_FETCHED:
            waiting = [sums for sums in waiting if inputs.quotas.tree.place(sums.key).quota in own]
        known = {
            pod.key for other in (workload, *self.scenario.ahead) if isinstance(other, Workload) for pod in other.pods
        }
        pods = inputs.fetch([sums.key for sums in waiting], "pending") if waiting else ()
        earlier = group_pods(pod for pod in pods if is_pending(pod) and pod.key not in known and self.is_earlier(pod))
        earlier.sort(key=lambda other: self.quota_of(other.pods[0]) not in own)
        return earlier[:_MAX_COMPETITORS]

    @cached_property
    def contested(self) -> StartScenario:
        """The scenario with the `competitors` in the queue. Start from it for a fix that frees quota or nodes."""
        scenario = self.scenario
        queue = [*scenario.ahead, *self.competitors]
        if isinstance(scenario.workload, Workload):
            # Pods of equal rank are tried in the order of their names, as in the list of pending workloads.
            pending = (other for other in (*self.others, *self.competitors) if isinstance(other, Workload))
            ordered = sorted((*pending, scenario.workload), key=lambda one: (one.namespace, one.name))
            queue = [*ordered, *(other for other in queue if isinstance(other, PlannedWorkload))]
        return replace(scenario, ahead=tuple(queue))
