"""What would happen if nodes were taken out or added, workloads were created and quotas were edited, all at once."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem, ValidationResult
from quotas.engine import what_if_nodes, what_if_pods, what_if_timing
from quotas.engine.admission import admit
from quotas.engine.assessment import ClusterChange, ClusterState, assess, total_after
from quotas.engine.demand import is_pending
from quotas.engine.gangs import PodGroup
from quotas.engine.plan import SpecChanges
from quotas.engine.preview import QuotaImpact, compare
from quotas.engine.profiles import with_profiles
from quotas.engine.records import Quota
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import AnyWorkload, QueuedPods
from quotas.engine.start.settling import Settling
from quotas.engine.start_preview import StartChange, StartImpact
from quotas.engine.status import SchedulerState, compute_in, with_demand
from quotas.engine.tree import build_tree
from quotas.engine.what_if_guarantees import UnfitMin, unfit_mins
from quotas.engine.what_if_nodes import NodeEdits
from quotas.engine.what_if_pods import AffectedPods, Evicted
from quotas.engine.workloads import PlannedWorkload, Workload, group_pods, workload_name

MAX_ADDED = 1000
"""The most nodes that a scenario adds, and the most that the search for the fewest tries."""
_MANY_WORKLOADS = 200

Sees = Callable[[str | None], bool]


@dataclass(frozen=True, kw_only=True)
class Scenario:
    drain: Sequence[str] = ()
    """The names of the nodes to cordon and empty."""
    selector: str = ""
    """The nodes that match this label selector are drained too."""
    delete: bool = False
    """Whether the drained nodes are then deleted. Only that takes them out of Koordinator's cluster total."""
    add: Mapping[str, int] = field(default_factory=dict)
    """By the name of a node, how many nodes like it to add."""
    fewest_like: str = ""
    """The name of a node. The scenario also adds the fewest nodes like it that start what waits."""
    quotas: SpecChanges = field(default_factory=dict)
    workloads: Callable[[SchedulerState], Sequence[PlannedWorkload]] = lambda _: ()
    """The workloads to create, given the edited quotas, which decide whether the webhooks admit their pods."""
    pod_groups: Sequence[PodGroup] = ()

    @property
    def has_nodes(self) -> bool:
        return bool(self.drain or self.selector or self.add or self.fewest_like)


class NodesNeeded(Struct, frozen=True):
    like: str
    count: int
    """With one node fewer, more pods wait."""
    pods: int
    """How many pods run with them that would wait without."""
    unhelped: list[AffectedPods]
    """The pods that wait even with `MAX_ADDED` such nodes, and why they do then."""


class RuntimeChange(Struct, frozen=True, gc=False):
    quota: str
    resource: str
    before: int
    after: int

    @property
    def difference(self) -> int:
        return self.after - self.before


class Effects(Struct, frozen=True):
    """What a scenario does, once the cluster has come to rest."""

    affected: list[AffectedPods]
    runtimes: list[RuntimeChange]
    unfit: list[UnfitMin]
    unchecked: list[str]
    harms: list[Problem]
    warnings: list[Problem]

    @property
    def starts(self) -> StartImpact:
        """The pods that were pending before, as the preview of a change lists them."""
        changes = grouped(
            (one.fate, StartChange(one.workload, one.quota or None, one.pods, one.start))
            for one in self.affected
            if one.pods and one.start
        )
        return StartImpact(changes.get("started", []), changes.get("stalled", []))


class WhatIf(Struct, frozen=True):
    effects: Effects
    drained: list[str] = []
    added: int = 0
    needed: NodesNeeded | None = None
    edited_runtimes: list[RuntimeChange] = []
    """What the quota edits alone do."""


def what_if(present: ClusterState, inputs: StartInputs, scenario: Scenario, sees: Sees = lambda _: True) -> WhatIf:
    """Only the pods of the quotas that the reader `sees` are listed. Raises Invalid, also if the edits are refused."""
    nodes = {name: info.node for name, info in inputs.nodes.infos.items()}
    drained = what_if_nodes.select_nodes(nodes, scenario.drain, scenario.selector, "drain")
    what_if_nodes.select_nodes(nodes, scenario.add, "", "add")
    what_if_nodes.select_nodes(nodes, filter(None, [scenario.fewest_like]), "", "fewest_like")
    if sum(scenario.add.values()) > MAX_ADDED:
        raise Invalid([Problem("too_many", "", "add", f"A scenario can add at most {MAX_ADDED:,} nodes.")])
    quotas, edited, validation = _assess(present, inputs, scenario.quotas)

    edits = what_if_nodes.taken_out(inputs, drained, set(drained) if scenario.delete else ())
    for like, number in scenario.add.items():
        edits |= what_if_nodes.copies(inputs.nodes, like, number, edits.infos)
    trials, needed = _Trials(present, inputs, scenario, quotas, edited), None
    if scenario.fewest_like:
        needed = trials.fewest(edits, scenario.fewest_like)
        edits |= what_if_nodes.copies(inputs.nodes, needed.like, needed.count, edits.infos)

    evicted: Evicted = {pod.key: (pod, "drain") for pod in edits.gone}
    after, queue = trials.prepare(edits)
    effects, state = effects_of(trials.before, present.starting_workloads(), after, queue, evicted, sees)
    impact = compare(inputs.quotas, state, lambda *_: (), inputs.now)
    effects.harms.extend(with_overuse_of(impact, validation.harms))
    # `unfit` says it more exactly, and knows of the other nodes.
    effects.warnings.extend(warning for warning in validation.warnings if warning.code != "min_above_cluster")
    edited_runtimes = _runtime_changes(inputs.quotas, edited) if scenario.quotas else []
    return WhatIf(effects, drained, len(edits.infos) - len(drained), needed, edited_runtimes)


def with_overuse_of(impact: QuotaImpact, harms: Iterable[Problem]) -> list[Problem]:
    """The `harms` of the quota edits. Who uses more than their runtime is taken from the whole scenario instead."""
    kept = [harm for harm in harms if harm.code != "under_use"]
    return kept + [harm for harm in impact.harms if harm.code == "under_use"]


def effects_of(
    before: StartInputs,
    starting: Iterable[Workload],
    after: StartInputs,
    queue: Sequence[AnyWorkload],
    evicted: Evicted,
    sees: Sees = lambda _: True,
) -> tuple[Effects, SchedulerState]:
    """The effects, and the quotas once the cluster has come to rest.

    `after` has the scenario made, `evicted` has the pods that this took off their nodes, and `queue` has all that is
    then pending. `starting` must have the workloads that start without the scenario. Extra ones only take time.
    """
    starts_anyway = {pod.key for workload in starting for pod in workload.pods}
    waited = {pod.key for one in queue if isinstance(one, Workload) for pod in one.pods} - evicted.keys()

    def waits_anyway(queued: QueuedPods) -> bool:
        return bool(queued.existing) and queued.pod.key in waited and queued.pod.key not in starts_anyway

    def explains(queued: QueuedPods) -> bool:
        return not waits_anyway(queued) and sees(after.quotas.tree.quota_of(queued.pod))

    def finds_no_victims(queued: QueuedPods) -> bool:
        """Only the nodes stop it now, even with preemption. No scenario gives it more victims, or frees their nodes."""
        alone = waits_anyway(queued) and not (queued.gang_key or queued.behind_gate or before.quotas.config.revoking)
        return (
            alone
            and not (queued.pod.spread or queued.pod.pod_anti_affinity)
            and admit(before.quotas, queued.pod).admitted
        )

    run = Settling(after, queue, explains, finds_no_victims)
    # Of the other pods, only those that now take some room can do so without the scenario.
    active = (queued for _, queued in run.pods() if run.takes_room(queued))
    tried = starts_anyway.union(pod.key for queued in active for pod in queued.existing)
    baseline = Settling(before, group_pods(pod for pod in pending_pods(before) if pod.key in tried))

    affected = [pods for pods in what_if_pods.compare_runs(baseline, run, evicted) if sees(pods.quota)]
    keys = {key for pods in affected if pods.evicted_by for key in pods.pods}
    leaving = (pod for pod, _ in (*evicted.values(), *run.evicted.values()) if pod.key in keys)
    state = after.quotas
    if changes := list(run.demand_changes()):
        state = compute_in(state.tree, with_demand(state.demand, changes), state.total, state.config, state)
    unchecked, otherwise = what_if_pods.unchecked(affected, leaving), []
    if len(evicted) > what_if_timing.MAX_REORDERED:
        unchecked.append("whether the pods also fit in another order")
    else:
        otherwise = what_if_timing.in_another_order(baseline, run, queue, evicted)
    deleted = [before.nodes.infos[name].node for name in before.nodes.infos.keys() - after.nodes.infos.keys()]
    shrunk = what_if_timing.refused_once_deleted(run, state, affected, deleted)
    effects = Effects(
        affected,
        _runtime_changes(before.quotas, state),
        unfit_mins(before.quotas, before.nodes, state, after.nodes),
        unchecked,
        list(what_if_pods.stop_harms(affected)),
        [
            *what_if_timing.order_decides(affected, otherwise, shrunk),
            *what_if_pods.broken_gangs(run, affected, evicted),
        ],
    )
    return effects, state


def _runtime_changes(before: SchedulerState, after: SchedulerState) -> list[RuntimeChange]:
    """Parents come first."""
    earlier = {name: status.runtime for name, status in before.statuses.items()}
    return [
        RuntimeChange(name, resource, was, now)
        for name, status in after.statuses.items()
        if status.runtime != (old := earlier.get(name, {}))
        for resource in status.quota.max
        if (was := old.get(resource, 0)) != (now := status.runtime.get(resource, 0))
    ]


def in_drain_order(replacements: Iterable[Pod]) -> list[Workload]:
    """Nothing decides the order of pods that are evicted at once. Many are placed faster if equal ones are adjacent."""
    workloads = group_pods(replacements)
    if len(workloads) < _MANY_WORKLOADS:
        return workloads
    by_request = grouped((tuple(one.pods[0].request.containers.items()), one) for one in workloads)
    return [workload for equal in by_request.values() for workload in equal]


def pending_pods(inputs: StartInputs) -> list[Pod]:
    keys = [sums.key for sums in inputs.quotas.demand if sums.pending]
    return list(filter(is_pending, inputs.fetch(keys, "pending"))) if keys else []


def _assess(
    present: ClusterState, inputs: StartInputs, changes: SpecChanges
) -> tuple[list[Quota], SchedulerState, ValidationResult]:
    """The quotas and their state after the edits. Raises Invalid."""
    if not changes:
        return present.quotas, inputs.quotas, ValidationResult()
    assessment = assess(present, ClusterChange(quotas=changes))
    if not (assessment.plan and assessment.quotas):
        raise Invalid(assessment.validation.errors)
    return assessment.plan.quotas, assessment.quotas.after, assessment.validation


class _Trials:
    """The scenario's quotas and workloads, to be tried on other nodes."""

    def __init__(
        self,
        present: ClusterState,
        inputs: StartInputs,
        scenario: Scenario,
        quotas: list[Quota],
        edited: SchedulerState,
    ) -> None:
        self.pending, self.planned = pending_pods(inputs), scenario.workloads(edited)
        self.before, self.workloads = inputs.with_pending(tuple(self.pending)), group_pods(self.pending)
        groups = {**inputs.pod_groups, **{group.key: group for group in scenario.pod_groups}}
        self.inputs, self.quotas = replace(inputs, quotas=edited, pod_groups=groups), quotas
        managed = {(quota.namespace, quota.name) for quota in quotas}
        self.profiles = [one for one in present.profiles() if (one.namespace, one.quota_name) in managed]

    def prepare(self, edits: NodeEdits) -> tuple[StartInputs, list[AnyWorkload]]:
        """The inputs and the queue."""
        state = self.inputs.quotas
        # The edited quotas decide which replacements get the gate for budgets.
        replacements = [self.inputs.as_created(pod) for pod in edits.created if not pod.node]
        inputs = what_if_nodes.with_edits(self.inputs, edits, [*self.pending, *replacements])
        if edits.infos:
            old, new = ([info.node for info in side.nodes.infos.values()] for side in (self.inputs, inputs))
            tree = state.tree
            if self.profiles:
                tree = build_tree(with_profiles(self.quotas, self.profiles, new), state.config)
            changes = what_if_nodes.demand_changes(self.inputs, edits)
            demand = with_demand(state.demand, changes)
            state = compute_in(tree, demand, total_after(state.total, old, new), state.config, state)
        return replace(inputs, quotas=state), [*self.workloads, *in_drain_order(replacements), *self.planned]

    def fewest(self, edits: NodeEdits, like: str) -> NodesNeeded:
        def run(number: int, explains: bool = False) -> Settling:
            more = what_if_nodes.copies(self.inputs.nodes, like, number, edits.infos)
            return Settling(*self.prepare(edits | more), lambda _: explains)

        if not (without := _unplaced(run(0))):
            return NodesNeeded(like, 0, 0, [])
        plenty = run(MAX_ADDED, explains=True)
        least, unhelped = _unplaced(plenty), what_if_pods.still_waiting(plenty)
        if without <= least:
            return NodesNeeded(like, 0, 0, unhelped)
        left = {MAX_ADDED: least}

        def suffice(number: int) -> bool:
            """Whether no workload is worse off than with plenty."""
            left[number] = _unplaced(run(number))
            return left[number] <= least

        low, high = 1, 1
        while high < MAX_ADDED and not suffice(high):
            low, high = high + 1, min(high * 4, MAX_ADDED)
        count = low + bisect_left(range(low, high), True, key=suffice)
        return NodesNeeded(like, count, (without - left[count]).total(), unhelped)


def _unplaced(run: Settling) -> Counter[tuple[str, str]]:
    """By workload, the pods that wait at the end, and those that were evicted and have no replacement."""
    counts = Counter((pod.namespace, workload_name(pod)) for pod, _ in run.evicted.values() if not pod.owner)
    for index, queued in run.pods():
        counts[run.workloads[index].namespace, run.workloads[index].name] += queued.waiting
    return +counts
