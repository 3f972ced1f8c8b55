"""Runs the start engine with some pods evicted, and tells which owed pods start because of that."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem
from koordui.core.scheduler_profiles import scheduler_name
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.demand import is_pending
from quotas.engine.reclaim.entitlements import Batch, Entitlements
from quotas.engine.start.advice_trials import Scenario
from quotas.engine.start.claims import GPUS
from quotas.engine.start.holdings import GPU_RESOURCES
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import gang_group, in_queue_order, queue_rank, queued_pods, running_members
from quotas.engine.start.results import Start
from quotas.engine.start.scheduler import started_pods
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.workloads import Workload, group_pods, workload_name

_SHORT_QUEUE = 30
"""With more pending workloads than this, most runs leave out the other quotas' workloads that did not start."""
_STUCK_SECONDS = 60
"""A pod that is still there this long after its grace period ended is not about to free its room."""
_MAX_NOMINEES = 100
_FIRST = 2**31 - 1


class Goal(Struct, frozen=True):
    """What a reclaim is for."""

    quota: str
    workload: str = ""
    """``namespace/Kind/name``. If it is empty, the reclaim is for all of the quota's owed pods."""


class Outcome(NamedTuple):
    """What became of one workload in a run."""

    workload: Workload
    start: Start
    pods: list[Pod]
    """Those that start."""


class Trial(NamedTuple):
    owed: list[Pod]
    """The owed pods that start, and would not without the evictions."""
    outcomes: list[Outcome]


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
            raise refusal("not_waiting", f"{subject} no waiting pods, so there is nothing to reclaim for.")
        running = [pod for pod in terminating if pod.node and not pod.finished]
        self.leaving = [pod for pod in running if (pod.deleted or 0) + _STUCK_SECONDS >= inputs.now]
        stuck = [pod for pod in running if (pod.deleted or 0) + _STUCK_SECONDS < inputs.now]
        # Their controllers have replaced them already, or will not yet.
        self.inputs = self._without(inputs, [replace(pod, owner="") for pod in self.leaving])
        self.entitlements = Entitlements(self.inputs, goal.quota, stuck)
        self.pending = self.queue = pending
        self._known: dict[frozenset[str], int] = {}
        self.before = self._schedule(self.inputs, pending)
        self._starting = {pod.key for outcome in self.before for pod in outcome.pods}
        if len(pending) > _SHORT_QUEUE:
            self.queue = self.own
            self.add_competitors(self.before)
        self.batches = self._owed_batches()
        """The owed pods that wait, in the order of the queue."""
        self.most = sum(len(batch.pods) for batch in self.batches)

    def is_for(self, pod: Pod) -> bool:
        return self.goal.workload in ("", workload_id(pod))

    # What is owed

    @cached_property
    def waiting(self) -> list[Outcome]:
        """The goal's workloads that have pods which do not start."""
        own = (outcome for outcome in self.before if self._is_own(outcome.workload))
        return [outcome for outcome in own if outcome.start.waiting and self.is_for(outcome.workload.pods[0])]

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
        own = [outcome for outcome in self.before if self._is_own(outcome.workload)]
        lacking = {pod.key: _lacking(outcome.start) for outcome in own for pod in outcome.workload.pods}
        entries = [queued for outcome in own for queued in queued_pods(self.inputs, outcome.workload)]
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
        pods = sum(min(len(workload.pods), 200) for workload in self.queue)
        return (
            10
            + pods
            + 5 * len(self.queue)
            + len(self.inputs.nodes.infos) // 20
            + len(self.inputs.quotas.statuses) // 50
        )

    def score(self, victims: Sequence[Pod]) -> int:
        """How many owed pods start because of the evictions. It can overlook workloads that are not in `queue`."""
        if (key := frozenset(pod.key for pod in victims)) not in self._known:
            self._known[key] = min(len(self._trial(victims, self.queue).owed), self.most) if victims else 0
        return self._known[key]

    def prove(self, victims: Sequence[Pod]) -> Trial:
        """A run with every pending workload."""
        return self._trial(victims, self.pending)

    def add_competitors(self, outcomes: Iterable[Outcome]) -> bool:
        """Adds the workloads that started or preempted to `queue`. Returns whether there were new ones."""
        known = set(map(id, self.queue))
        active = {id(one.workload) for one in outcomes if one.pods or one.start.victims} - known
        queue = [workload for workload in self.pending if id(workload) in known or id(workload) in active]
        if grew := len(queue) > len(self.queue):
            self.queue, self._known = queue, {}
        return grew

    def scenario(self, victims: Sequence[Pod], queue: list[Workload], racing: bool = False) -> Scenario:
        """The inputs and the queue once the victims are gone, and their controllers have replaced them."""
        inputs = self._without(self.inputs, victims)
        replacements = group_pods(_replacement(pod, inputs) for pod in victims if pod.owner)
        others = [workload for workload in (*self.pending, *replacements) if not self._is_own(workload)]
        nominated = (*inputs.nominated, *self._nominees(inputs, others, victims, racing))
        return Scenario(replace(inputs, nominated=nominated), self.own[0], (*queue, *replacements))

    def rivals(self, victims: Sequence[Pod], proved: Trial) -> list[str]:
        """The workloads that can take the room first, if they are tried as each victim leaves. Empty if none can."""
        scenario, owed = self.scenario(victims, self.pending, racing=True), {pod.key for pod in proved.owed}
        first = [
            workload
            if any(pod.key in owed for pod in workload.pods)
            else replace(
                workload, pods=[replace(pod, priority=_FIRST, preemption_policy="Never") for pod in workload.pods]
            )
            for workload in _workloads(scenario)
        ]
        raced = self._schedule(scenario.inputs, first)
        if owed <= {pod.key for outcome in raced for pod in outcome.pods}:
            return []
        started = {pod.key for outcome in proved.outcomes for pod in outcome.pods}
        pods = [pod for outcome in raced for pod in outcome.pods if pod.key not in owed]
        nominees = scenario.inputs.nominated[len(self.inputs.nominated) :]
        return sorted(set(map(workload_id, [*(pod for pod in pods if pod.key not in started), *nominees] or pods)))

    def _trial(self, victims: Sequence[Pod], queue: list[Workload]) -> Trial:
        scenario = self.scenario(victims, queue)
        outcomes = self._schedule(scenario.inputs, _workloads(scenario))
        started = {pod.key for outcome in outcomes for pod in outcome.pods}
        batches = (batch for batch in self._all_batches if all(pod.key in started for pod in batch.pods))
        owed = self.entitlements.within_min(batches, victims, started=True)
        return Trial([pod for batch in owed for pod in self._gained(batch)], outcomes)

    def _schedule(self, inputs: StartInputs, queue: list[Workload]) -> list[Outcome]:
        return [Outcome(one, *result) for one, result in zip(queue, started_pods(inputs, queue), strict=True)]

    def _without(self, inputs: StartInputs, pods: Sequence[Pod]) -> StartInputs:
        return Scenario(inputs, self.own[0], ()).without(pods).inputs if pods else inputs

    def _nominees(
        self, inputs: StartInputs, others: list[Workload], victims: Sequence[Pod], racing: bool
    ) -> Iterator[Pod]:
        """Job preemption ignores quotas. It nominates a pod that its quota refuses, which then keeps the room free."""
        lowest, config = inputs.nodes.lowest_preemptible_priority, inputs.quotas.config
        last = max(queue_rank(inputs, batch.pods[-1], True) for batch in self.batches)

        def is_eligible(pod: Pod) -> bool:
            priority = priority_of(pod, config)
            is_earlier = priority >= -last[1] if racing else queue_rank(inputs, pod, True) < last
            return lowest is not None and priority > lowest and is_earlier and _preempts_as_job(inputs, pod)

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


def _workloads(scenario: Scenario) -> list[Workload]:
    return [workload for workload in scenario.ahead if isinstance(workload, Workload)]


def _preempts_as_job(inputs: StartInputs, pod: Pod) -> bool:
    profile = inputs.nodes.profiles.get(scheduler_name(pod))
    enabled = profile and profile.enabled("postFilter", "Coscheduling") and profile.coscheduling.enable_preemption
    return bool(enabled) and pod.preemption_policy != "Never"


def _lacking(start: Start) -> frozenset[str]:
    """The resources that a workload's next pod waits for."""
    names = [
        name
        for blocker in start.blockers
        if blocker.code in ("quota", "borrowed", "resources", "devices")
        for name in ((GPUS,) if blocker.code == "devices" else blocker.resources)
    ]
    return frozenset(GPUS if name in GPU_RESOURCES else name for name in names)


def _replacement(pod: Pod, inputs: StartInputs) -> Pod:
    annotations = {key: value for key, value in pod.annotations.items() if key != DEVICE_ALLOCATED}
    unstarted = replace(pod, started=None, scheduled=None, initialized=None, nominated_node="")
    return inputs.as_created(replace(unstarted, node="", phase="Pending", created=inputs.now, annotations=annotations))
