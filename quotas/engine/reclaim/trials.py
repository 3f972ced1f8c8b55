"""Runs the start engine with some pods evicted, and tells which owed pods start because of that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem
from noderesources.engine.cards import CARDS, GPU_ALIASES
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.demand import is_pending
from quotas.engine.reclaim.entitlements import Batch, Entitlements
from quotas.engine.start.advice_trials import StartScenario
from quotas.engine.start.holdings import amounts_of, limits_of
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.preemption import is_nominated_despite_quota
from quotas.engine.start.queue import gang_group, in_queue_order, queue_rank, queued_pods, running_members
from quotas.engine.start.results import Start
from quotas.engine.start.scheduler import scheduled_units, start_pending
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.workloads import Workload, group_pods, workload_name

_SHORT_QUEUE = 30
"""With more pending workloads than this, most runs leave out the other quotas' workloads that did not start."""
_STUCK_SECONDS = 60
"""A pod that is still there this long after its grace period ended is not about to free its room."""
_MAX_NOMINEES = 100


class Goal(Struct, frozen=True):
    """What a reclaim is for."""

    quota: str
    workload: str = ""
    """``namespace/Kind/name``. If it is empty, the reclaim is for all of the quota's owed pods."""


class Outcome(NamedTuple):
    workload: Workload
    start: Start


class Run(NamedTuple):
    """One run through the queue."""

    started: list[Pod]
    preemptors: list[Pod]

    @property
    def keys(self) -> set[str]:
        return {pod.key for pod in self.started}


class Trial(NamedTuple):
    owed: list[Pod]
    """The owed pods that start, and would not without the evictions."""
    others: list[Pod]
    """The other pods for which that is so."""
    run: Run


def workload_id(pod: Pod) -> str:
    return f"{pod.namespace}/{workload_name(pod)}"


def refusal(code: str, message: str) -> Invalid:
    return Invalid([Problem(code, "", "", message, (WHOLE_CLUSTER,))])


class Trials:
    """Raises Invalid if the quota is owed nothing."""

    def __init__(self, inputs: StartInputs, goal: Goal, terminating: Iterable[Pod] = ()) -> None:
        """`terminating` pods are being deleted. Their room counts as free, so that nothing is reclaimed twice."""
        self.goal, state = goal, inputs.quotas
        keys = [sums.key for sums in state.demand if sums.pending]
        pending = group_pods(
            pod for pod in (inputs.fetch(keys, "pending") if keys else ()) if is_pending(pod) and pod.deleted is None
        )
        self.own = [workload for workload in pending if state.tree.quota_of(workload.pods[0]) == goal.quota]
        if not any(self.is_for(workload.pods[0]) for workload in self.own):
            subject = f"{goal.workload} has" if goal.workload else f"{goal.quota} itself has"
            raise refusal("not_waiting", f"{subject} no waiting pods.")
        running = [pod for pod in terminating if pod.node and not pod.finished]
        self.leaving = [pod for pod in running if (pod.deleted or 0) + _STUCK_SECONDS >= inputs.now]
        stuck = [pod for pod in running if (pod.deleted or 0) + _STUCK_SECONDS < inputs.now]
        # Their controllers have replaced them already, or will not yet.
        self.inputs = self._without(inputs, [replace(pod, owner="") for pod in self.leaving])
        self.entitlements = Entitlements(self.inputs, goal.quota, stuck)
        self.pending = self.queue = pending
        self._known: dict[frozenset[str], int] = {frozenset(): 0}
        self._proved: dict[frozenset[str], Trial] = {}
        before = _run(self.inputs, pending)
        self._starting = before.keys
        if len(pending) > _SHORT_QUEUE:
            self.queue = self.own
            self.add_competitors(before)
        self._before = self.explain([])
        self.batches = self._owed_batches()
        """The owed pods that wait, in the order of the queue."""
        self.most = sum(len(batch.pods) for batch in self.batches)

    def is_for(self, pod: Pod) -> bool:
        return self.goal.workload in ("", workload_id(pod))

    # What is owed

    @cached_property
    def waiting(self) -> list[Outcome]:
        """The goal's workloads that have pods which do not start."""
        return [outcome for outcome in self._before if outcome.start.waiting and self.is_for(outcome.workload.pods[0])]

    def _is_own(self, workload: Workload) -> bool:
        return self.entitlements.quota_of(workload.pods[0]) == self.goal.quota

    def _owed_batches(self) -> list[Batch]:
        entitlements, quota = self.entitlements, self.goal.quota
        if not self.waiting:
            when = ", once the pods that are being deleted have gone" if self.leaving else ""
            raise refusal("starts_anyway", f"The waiting pods of {quota} start without an eviction{when}.")
        helpable = [one for one in self.waiting if _lacking(one.start) and one.start.oversized < one.start.waiting]
        if not helpable:
            first = self.waiting[0]
            message = f"An eviction would not help {workload_id(first.workload.pods[0])}. {first.start.summary}"
            raise refusal("other_cause", message)
        waiting = {pod.key for outcome in helpable for pod in outcome.workload.pods} - self._starting
        # The pods that start anyway have the first claim on the min.
        batches = [batch for batch in self._all_batches if batch.pods[0].key in self._starting]
        batches += [batch for batch in self._all_batches if any(pod.key in waiting for pod in batch.pods)]
        owed = [batch for batch in entitlements.within_min(batches, started=False) if self._gained(batch)]
        if not owed:
            message = f"The waiting pods would take {quota} beyond its min. koordui evicts only for pods within it."
            raise refusal("beyond_min", message)
        for batch in owed:
            entitlements.wanted |= {resource for resource in batch.lacking if self._is_under_min(batch, resource)}
        return owed

    def _is_under_min(self, batch: Batch, resource: str) -> bool:
        entitlements, quota = self.entitlements, self.goal.quota
        asked = sum(entitlements.amounts(pod).get(resource, 0) for pod in batch.pods)
        return 0 < asked <= entitlements.min(quota, resource) - entitlements.held(quota, resource)

    @cached_property
    def _all_batches(self) -> list[Batch]:
        """The quota's pending pods. A gang that must start with another quota's pods is not the quota's alone."""
        lacking = {pod.key: _lacking(outcome.start) for outcome in self._before for pod in outcome.workload.pods}
        entries = [queued for workload in self.own for queued in queued_pods(self.inputs, workload)]
        batches = []
        for unit in in_queue_order(self.inputs, entries):
            together: list[Pod] = []
            for key, members in gang_group(self.inputs, unit).items() if unit[0].gang_key else ():
                needed = (members.gang.min_member if members.gang else 0) - len(running_members(self.inputs, key))
                together += [pod for queued in members.queued for pod in queued.existing][: max(needed, 0)]
            if all(pod.key in lacking for pod in together):
                keys = {pod.key for pod in together}
                alone = ([pod] for queued in unit for pod in queued.existing if pod.key not in keys)
                batches += [
                    Batch(pods, frozenset().union(*(lacking[pod.key] for pod in pods)))
                    for pods in filter(None, (together, *alone))
                ]
        return batches

    def _gained(self, batch: Batch) -> list[Pod]:
        wanted = any(map(self.is_for, batch.pods))
        return [pod for pod in batch.pods if wanted and pod.key not in self._starting]

    # Runs

    @cached_property
    def cost(self) -> int:
        """What one run takes, in units of about a tenth of a millisecond. A search counts these, and not time."""
        pods = sum(5 + min(len(workload.pods), 200) for workload in self.queue)
        return 10 + pods + len(self.inputs.nodes.infos) // 20 + len(self.inputs.quotas.statuses) // 50

    def score(self, victims: Sequence[Pod]) -> int:
        """How many owed pods start because of the evictions. It can overlook workloads that are not in `queue`."""
        if (key := frozenset(pod.key for pod in victims)) not in self._known:
            run = _run(*self.scenario(victims, self.queue))
            self._known[key] = min(len(self._owed_among(run, victims)), self.most)
        return self._known[key]

    def prove(self, victims: Sequence[Pod]) -> Trial:
        """A run with every pending workload."""
        if (key := frozenset(pod.key for pod in victims)) not in self._proved:
            run = _run(*self.scenario(victims, self.pending))
            owed = self._owed_among(run, victims)
            known = self._starting | {pod.key for pod in owed}
            self._proved[key] = Trial(owed, [pod for pod in run.started if pod.key not in known], run)
        return self._proved[key]

    def explain(self, victims: Sequence[Pod]) -> list[Outcome]:
        """The whole answer for each of the quota's workloads. It is slow, because it diagnoses every pod that waits."""
        inputs, queue = self.scenario(victims, self.queue) if victims else (self.inputs, self.queue)
        return [Outcome(workload, start) for workload, start in start_pending(inputs, queue) if self._is_own(workload)]

    def add_competitors(self, run: Run) -> bool:
        """Adds the workloads that started or preempted to `queue`. Returns whether there were new ones."""
        known, active = set(map(id, self.queue)), {pod.key for pod in (*run.started, *run.preemptors)}
        queue = [one for one in self.pending if id(one) in known or any(pod.key in active for pod in one.pods)]
        if grew := len(queue) > len(self.queue):
            self.queue, self._known = queue, {frozenset(): 0}
        return grew

    def scenario(
        self, victims: Sequence[Pod], queue: list[Workload], racing: bool = False
    ) -> tuple[StartInputs, list[Workload]]:
        """The inputs and the queue once the victims are gone, and their controllers have replaced them."""
        inputs = self._without(self.inputs, victims)
        replacements = group_pods(inputs.replacement(pod) for pod in victims if pod.owner)
        jumps = self._jumps_the_queue(victims)
        others = [
            _oldest(one) if jumps(one) else one for one in (*self.pending, *replacements) if not self._is_own(one)
        ]
        nominated = (*inputs.nominated, *self._nominees(inputs, others, victims, racing))
        ordered = [_oldest(one) if jumps(one) else one for one in (*queue, *replacements)]
        return replace(inputs, nominated=nominated), ordered

    def _jumps_the_queue(self, victims: Sequence[Pod]) -> Callable[[Workload], bool]:
        """A small pod gets in first, however young it is, if it fits into a part of the room that the owed pods need.

        That part is what the first of several victims leaves, or what is already free beside the only one.
        If the owed pods are behind the gate for budgets, which opens only once there is room, any ungated pod is first.
        """
        size = self.entitlements.size
        needed = min(sum(map(size, batch.pods)) for batch in self.batches)
        part = needed - 1 if victims and max(map(size, victims)) < needed else 0
        if len(victims) == 1:
            part = min(part, max(needed - size(victims[0]), self.free_on(victims[0].node)))
        behind_gate = bool(victims) and all(pod.gated for batch in self.batches for pod in batch.pods)

        def jumps(workload: Workload) -> bool:
            pod = workload.pods[0]
            return (0 < size(pod) <= part or (behind_gate and not pod.gated)) and not self._is_own(workload)

        return jumps

    def free_on(self, node: str) -> int:
        """What no pod on the node has requested of the main resource."""
        resource, info = self.entitlements.main_resource, self.inputs.nodes.infos.get(node)
        return limits_of(info.allocatable).get(resource, 0) - amounts_of(info.requested).get(resource, 0) if info else 0

    def newly_nominated(self, inputs: StartInputs) -> Sequence[Pod]:
        """The pods that a `scenario` has nominated for the victims' room."""
        return inputs.nominated[len(self.inputs.nominated) :]

    def rivals(self, victims: Sequence[Pod], proved: Trial) -> list[str]:
        """The workloads that can take the room first, if they are tried as each victim leaves. Empty if none can."""
        (inputs, queue), owed = self.scenario(victims, self.pending, racing=True), {pod.key for pod in proved.owed}
        raced = _run(inputs, [one if any(pod.key in owed for pod in one.pods) else _first(one) for one in queue])
        if owed <= raced.keys:
            return []
        others, started = [pod for pod in raced.started if pod.key not in owed], proved.run.keys
        winners = [*(pod for pod in others if pod.key not in started), *self.newly_nominated(inputs)]
        return sorted(set(map(workload_id, winners or others)))

    def _owed_among(self, run: Run, victims: Sequence[Pod]) -> list[Pod]:
        keys = run.keys
        batches = (batch for batch in self._all_batches if all(pod.key in keys for pod in batch.pods))
        others = (pod for pod in run.started if self.entitlements.quota_of(pod) != self.goal.quota)
        owed = self.entitlements.within_min(batches, victims, others, started=True)
        return [pod for batch in owed for pod in self._gained(batch)]

    def _without(self, inputs: StartInputs, pods: Sequence[Pod]) -> StartInputs:
        return StartScenario(inputs, self.own[0], ()).without(pods).inputs if pods else inputs

    def _nominees(
        self, inputs: StartInputs, others: list[Workload], victims: Sequence[Pod], racing: bool
    ) -> Iterator[Pod]:
        """Job preemption ignores quotas. It nominates a pod that its quota refuses, which then keeps the room free."""
        last = max(queue_rank(inputs, batch.pods[-1], True) for batch in self.batches)

        def is_eligible(pod: Pod) -> bool:
            priority = priority_of(pod, inputs.quotas.config)
            is_earlier = priority >= -last[1] if racing else queue_rank(inputs, pod, True) < last
            return is_earlier and is_nominated_despite_quota(inputs, pod)

        pods = [pod for one in others if victims and is_eligible(one.pods[0]) for pod in one.pods]
        if not (pods := [pod for pod in pods if not (pod.nominated_node or pod.gated)]):
            return
        simulation, usage = NodeSimulation(inputs.nodes), QuotaUsage(inputs)
        for pod in inputs.deleted:
            simulation.evict(pod)
        nodes = sorted({pod.node for pod in victims})
        for pod in sorted(pods, key=lambda pod: queue_rank(inputs, pod, True))[:_MAX_NOMINEES]:
            if usage.room_for(pod, 1):
                usage.use(pod, 1 if simulation.place(pod) else 0)
            elif node := next((node for node in nodes if simulation.place_on(pod, node)), ""):
                yield replace(pod, nominated_node=node)


def _run(inputs: StartInputs, queue: list[Workload]) -> Run:
    entries = [queued for unit in scheduled_units(inputs, queue) for queued in unit]
    started = [pod for queued in entries for pod in queued.existing[: queued.started]]
    return Run(started, [queued.pod for queued in entries if queued.victims])


def _oldest(workload: Workload) -> Workload:
    return replace(workload, pods=[replace(pod, created=0) for pod in workload.pods])


def _first(workload: Workload) -> Workload:
    """The same pods at the head of the queue."""
    return replace(
        workload, pods=[replace(pod, priority=2**31 - 1, preemption_policy="Never") for pod in workload.pods]
    )


def _lacking(start: Start) -> frozenset[str]:
    """The resources that a workload's next pod waits for."""
    names = [
        name
        for blocker in start.blockers
        if blocker.code in ("quota", "borrowed", "resources", "devices")
        for name in ((CARDS,) if blocker.code == "devices" else blocker.resources)
    ]
    return frozenset(CARDS if name in GPU_ALIASES else name for name in names)
