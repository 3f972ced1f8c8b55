"""Follows workloads through the scheduler, as it would treat them if nothing else changed."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.scheduler_profiles import scheduler_name
from koordui.core.wording import counted, listed
from noderesources.engine.scheduling.simulation import Assignment, NodeSimulation
from quotas.engine.demand import is_counted
from quotas.engine.gangs import (
    GANG_ANNOTATION,
    MIN_AVAILABLE,
    ONCE_SATISFIED,
    ONLY_WAITING,
    WAITING_AND_RUNNING,
    gang_name,
)
from quotas.engine.records import BUILT_IN
from quotas.engine.start import blockers
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.nominations import Nominations
from quotas.engine.start.preemption import CUT_SHORT, Preemption
from quotas.engine.start.queue import (
    AnyWorkload,
    GangMembers,
    QueuedPods,
    gang_group,
    in_queue_order,
    queued_pods,
    running_members,
)
from quotas.engine.start.results import Blocker, Start
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.workloads import PlannedWorkload, Workload

MAX_PLACED = 20_000
"""How many equal pods are tried on the nodes. Beyond that, only their quota is checked."""
LATE_MEMBERS = "pods that join the gang while its first pods are being bound"
SHARED_ONCE = "pods that race for one Reservation with allocateOnce"
"""What is `unchecked` where timing can start more pods than the rules allow."""
BEYOND_MINIMUM = "whether the scheduler retries the gang's pods beyond its minimum"
"""Coscheduling holds a waiting gang's pods out of the queue. Nothing lets the rest back in once the minimum starts."""


def start_all(inputs: StartInputs, workloads: Iterable[AnyWorkload]) -> list[Start]:
    """The answer for each workload, in the order given. Each gets what those before it in the queue leave."""
    scheduler = _Scheduler(inputs, list(workloads))
    return [scheduler.result(index) for index in range(len(scheduler.workloads))]


def start_pending(inputs: StartInputs, workloads: Iterable[Workload]) -> list[tuple[Workload, Start]]:
    workloads = list(workloads)
    return list(zip(workloads, start_all(inputs, workloads), strict=True))


def started_pods(inputs: StartInputs, workloads: Iterable[Workload]) -> list[tuple[Start, list[Pod]]]:
    """`start_all`, with the pods of each workload that start."""
    scheduler = _Scheduler(inputs, list(workloads))
    return [
        (scheduler.result(index), [pod for queued in entries for pod in queued.existing[: queued.started]])
        for index, entries in enumerate(scheduler.entries)
    ]


def start_of(inputs: StartInputs, workload: AnyWorkload, ahead: Iterable[AnyWorkload] = ()) -> Start:
    """`ahead` has the other workloads that compete for the room. If it has this one too, that keeps its place."""
    queue = [workload if is_same(other, workload) else other for other in ahead]
    index = next((index for index, other in enumerate(queue) if other is workload), len(queue))
    return _Scheduler(inputs, [*queue[:index], workload, *queue[index + 1 :]]).result(index)


def assignments(inputs: StartInputs, workloads: Iterable[Workload]) -> tuple[dict[str, Assignment], list[Pod]]:
    """Where each pod that starts would run, by its key, and the pods that would be preempted."""
    entries = [queued for entries in _Scheduler(inputs, list(workloads)).entries for queued in entries]
    placed = {
        pod.key: node for queued in entries for pod, node in zip(queued.existing, queued.assignments, strict=False)
    }
    return placed, [pod for queued in entries for pod in queued.victims]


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


class _Scheduler:
    """One run through the queue."""

    def __init__(self, inputs: StartInputs, workloads: Sequence[AnyWorkload]) -> None:
        planned = [workload for workload in workloads if isinstance(workload, PlannedWorkload)]
        self.inputs, self.workloads = inputs, workloads
        self.simulation, self.usage = NodeSimulation(inputs.nodes), QuotaUsage(inputs)
        self.preemption = Preemption(inputs, self.simulation, self.usage)
        self.diagnoser = blockers.Diagnoser(inputs, self.simulation, self.usage)
        self.replaced = {pod.key: pod for workload in planned for pod in replaced_pods(inputs, workload)}
        self._members: dict[str, list[Pod]] = {}
        self.nominations = Nominations(inputs, self.simulation)
        self.nominations.end(self.replaced.values())
        for pod in inputs.deleted:
            self.simulation.evict(pod)
        self.entries = [queued_pods(inputs, workload) for workload in workloads]
        everything = [queued for entries in self.entries for queued in entries if not self._is_replaced(queued)]
        self.planned = [queued for queued in everything if not queued.existing]
        self._run([queued for queued in everything if not queued.after])
        later = [queued for queued in self.planned if queued.after]
        while due := [queued for queued in later if not any(earlier.waiting for earlier in queued.after)]:
            later = [queued for queued in later if queued not in due]
            self._run(due)

    def _run(self, entries: list[QueuedPods]) -> None:
        uncreated = [queued for queued in entries if not queued.existing]
        for unit in in_queue_order(self.inputs, entries):
            if uncreated and not all(queued.existing for queued in unit):
                self._create(uncreated)
                uncreated = []
            self.nominations.hold_against(unit[0].pod, (pod for queued in unit for pod in queued.existing))
            self._schedule_unit(unit)
            for queued in unit:
                self.nominations.end(queued.existing[: queued.started])
                if any(blocker.code in ("resources", "ports") for blocker in queued.blockers):
                    queued.nominated = self.nominations.in_the_way_of(queued.pod)
            self.preemption.forget()

    # Creating planned pods

    def _is_replaced(self, queued: QueuedPods) -> bool:
        return bool(queued.existing) and queued.pod.key in self.replaced

    def _create(self, entries: list[QueuedPods]) -> None:
        for pod in () if entries[0].after else self.replaced.values():
            self.usage.request(pod, -1)
            if pod.node:
                self.simulation.evict(pod)
                self.usage.use(pod, -1)
        for queued in entries:
            if queued.nodes is not None:
                queued.nodes = self.simulation.eligible_nodes(queued.pod)
                queued.count = len(queued.nodes)
            if not queued.refusal:
                self.usage.request(queued.pod, queued.count)

    # Scheduling

    def _schedule_unit(self, unit: list[QueuedPods]) -> None:
        for queued in unit:
            queued.blockers = blockers.before_scheduling(self.inputs, queued)
        group = gang_group(self.inputs, unit) if unit[0].gang_key else {}
        if group and not self._schedule_gangs(group):
            self._mention_members(group)
            return
        for queued in unit:
            if not queued.blockers and queued.waiting:
                self._schedule_one_by_one(queued)
        for key, members in group.items():
            starting = [queued for queued in members.queued if queued.existing and queued.started]
            started = sum(queued.started for queued in starting)
            if started and members.gang and started + self._running(key) > members.gang.min_member:
                starting[0].unchecked.append(BEYOND_MINIMUM)

    def _schedule_one_by_one(self, queued: QueuedPods) -> None:
        self._place(queued, queued.waiting)
        while queued.waiting:
            victims, before = self._victims(queued), queued.started
            self._evict(queued, victims)
            self._place(queued, queued.waiting, {pod.node for pod in victims})
            if not victims and queued.started == before:
                queued.blockers, queued.diagnosis = self.diagnoser.blockers(queued)
                if queued.started and self.simulation.requires_single_use_reservation(queued.pod):
                    queued.unchecked.append(SHARED_ONCE)
                break

    def _place(self, queued: QueuedPods, most: int, freed: Collection[str] = ()) -> None:
        """Gives up to `most` of the pods a node, for as long as their quota admits them.

        A DaemonSet tries only the `freed` nodes, if there are any.
        """
        pod, before = queued.pod, queued.started
        if queued.uses("ElasticQuota") and not pod.node:
            most = self.usage.room_for(pod, most)
        if pod.node and (self.inputs.hides_nodes or not self.inputs.nodes.infos):
            queued.started += most
        elif queued.nodes is not None:
            placed: set[str] = set()
            for name in sorted(set(freed).intersection(queued.nodes)) if freed else queued.nodes:
                if len(placed) < most and self.simulation.place_on(pod, name):
                    placed.add(name)
            queued.started += len(placed)
            queued.nodes = [name for name in queued.nodes if name not in placed]
        else:
            place = self.simulation.place_as_named if pod.node else self.simulation.place
            while queued.started - before < most and (assignment := place(pod)):
                queued.assignments.append(assignment)
                queued.started += 1
                if queued.started >= MAX_PLACED and queued.started - before < most:
                    queued.started = before + most
                    queued.unchecked.append(f"the nodes' room for more than {MAX_PLACED:,} pods")
        self.usage.use(pod, queued.started - before)

    def _victims(self, queued: QueuedPods, needed: int = 0) -> list[Pod]:
        if not queued.profile or queued.pod.node:
            return []
        victims = self.preemption.victims(queued.pod, queued.profile, queued.nodes, queued.waiting, needed)
        if self.preemption.cut_short and not victims:
            queued.unchecked.append(CUT_SHORT)
        return victims

    def _evict(self, preemptor: QueuedPods, victims: list[Pod]) -> None:
        for pod in victims:
            self.simulation.evict(pod)
            self.usage.use(pod, -1)
            # A controller replaces its pod, and the pending replacement still counts in the quota's request.
            if not pod.owner:
                self.usage.request(pod, -1)
        preemptor.victims += victims

    # Gangs

    def _schedule_gangs(self, group: dict[str, GangMembers]) -> bool:
        """Starts the minimum of every gang, or none of them. Returns whether the other pods may follow one by one."""
        entries = [queued for members in group.values() for queued in members.queued]
        gangs = {key: members.gang for key, members in group.items() if members.gang}
        running = {key: self._running(key) for key in group}
        for queued in entries:
            queued.blockers = blockers.before_scheduling(self.inputs, queued)
            if any(gang.needs_network_topology for gang in gangs.values()):
                queued.unchecked.append("network topology")
        policies = {gang.match_policy for gang in gangs.values()}
        if len(gangs) == len(group) and policies == {ONCE_SATISFIED} and any(running.values()):
            return True
        if blockers.incomplete_gang(self.inputs, entries[0].gang_key, group, running):
            for queued in entries:
                queued.blockers += filter(
                    None, [blockers.incomplete_gang(self.inputs, queued.gang_key, group, running)]
                )
            return False
        needed = {
            key: gang.min_member - (running[key] if gang.match_policy == WAITING_AND_RUNNING else 0)
            for key, gang in gangs.items()
        }
        if ONLY_WAITING not in policies or not any(count > 0 for count in needed.values()):
            return self._start_together(group, needed)
        # Under this policy running pods never count, so the pods start only in whole sets of the minimum.
        while any(queued.waiting for queued in entries) and self._start_together(group, needed):
            pass
        for queued in entries:
            if queued.started and queued.waiting:
                queued.unchecked.append(LATE_MEMBERS)
        return False

    def _mention_members(self, group: Mapping[str, GangMembers]) -> None:
        """A gang's size and minimum belong to the quotas of all its members."""
        entries = [queued for members in group.values() for queued in members.queued]
        pods = (*(queued.pod for queued in entries), *(pod for key in group for pod in self._bound_members(key)))
        quotas = tuple(sorted({self.usage.quota_of(pod) or WHOLE_CLUSTER for pod in pods}))
        for queued in entries:
            queued.blockers = [
                replace(blocker, mentions=blocker.mentions + quotas) if blocker.code == "gang" else blocker
                for blocker in queued.blockers
            ]

    def _bound_members(self, gang: str) -> list[Pod]:
        if gang not in self._members:
            self._members[gang] = running_members(self.inputs, gang)
        return self._members[gang]

    def _running(self, gang: str) -> int:
        existing = sum(pod.key not in self.replaced for pod in self._bound_members(gang))
        return existing + sum(queued.started for queued in self.planned if queued.gang_key == gang)

    def _start_together(self, group: Mapping[str, GangMembers], needed: Mapping[str, int]) -> bool:
        entries = [queued for members in group.values() for queued in members.queued]
        ready = [queued for queued in entries if not queued.blockers]
        while True:
            checkpoints = self.simulation.checkpoint(), self.usage.checkpoint()
            before = [(queued, queued.started, queued.nodes) for queued in ready]
            missing = dict(needed)
            for queued in ready:
                started = queued.started
                self._place(queued, min(queued.waiting, max(missing[queued.gang_key], 0)))
                missing[queued.gang_key] -= queued.started - started
            if not (short := [key for key, count in missing.items() if count > 0]):
                return True
            failed = [queued for queued in ready if queued.waiting and queued.gang_key in short]
            victims = self._victims(failed[0], missing[failed[0].gang_key]) if failed else []
            if not victims:
                self._reject(ready, failed, short[0], needed[short[0]], missing[short[0]])
            for queued, started, nodes in before:
                if not victims and queued.profile:
                    tried = {assignment.node for assignment in queued.assignments[started:]}
                    queued.may_preempt = self.preemption.endangers(queued.pod, queued.profile, tried)
                del queued.assignments[started:]
                queued.started, queued.nodes = started, nodes
            # The pods of a gang that is not strict keep their nodes while they wait for the others.
            if victims or any(members.gang and members.gang.strict for members in group.values()):
                self.simulation.rollback(checkpoints[0])
                self.usage.rollback(checkpoints[1])
            if not victims:
                return False
            self._evict(failed[0], victims)

    def _reject(self, ready: list[QueuedPods], failed: list[QueuedPods], key: str, needed: int, missing: int) -> None:
        """Every member waits for the reason of the first one that found no place."""
        found, diagnosis = self.diagnoser.blockers(failed[0]) if failed else ([], None)
        for queued in ready:
            own = queued.gang_key == key
            gang = blockers.gang_too_large(key, needed, needed - missing, own)
            queued.blockers, queued.diagnosis = ([*found, gang], diagnosis) if own else ([gang], None)

    # The result

    def result(self, index: int) -> Start:
        workload, entries = self.workloads[index], self.entries[index]
        blocked = [queued for queued in entries if queued.waiting]
        # The pods that hold a gang back explain it better than those that only wait for them.
        blocked.sort(key=lambda queued: not queued.refusal and [found.code for found in queued.blockers] == ["gang"])
        by_code: dict[str, Blocker] = {}
        for blocker in (blocker for queued in blocked for blocker in queued.blockers):
            by_code.setdefault(blocker.code, blocker)
        own_unchecked, own_notes = [], []
        if isinstance(workload, PlannedWorkload):
            own_unchecked, own_notes = workload.unchecked, workload.notes
        return Start(
            count=sum(queued.count for queued in entries),
            pods=sum(queued.started for queued in entries),
            blockers=list(by_code.values()),
            refused=any(queued.refusal for queued in entries),
            victims=[pod.key for queued in entries for pod in queued.victims],
            unchecked=list(
                dict.fromkeys((*own_unchecked, *(name for queued in entries for name in self._unchecked(queued))))
            ),
            notes=list(dict.fromkeys((*own_notes, *self._notes(workload, entries)))),
            diagnosis=next(filter(None, (queued.diagnosis for queued in blocked)), None),
            oversized=sum(queued.waiting for queued in blocked if queued.diagnosis and queued.diagnosis.never_fits),
        )

    def _unchecked(self, queued: QueuedPods) -> Iterator[str]:
        if queued.pod.node:
            yield "the kubelet's admission"
        elif queued.profile is None:
            yield f"the scheduler {scheduler_name(queued.pod)}"
        elif not queued.refusal:
            yield from (*self.simulation.unchecked(queued.pod), *queued.unchecked)
            yield from (kind for kind in self.inputs.missing if kind != "PodGroups" or queued.gang_key)
            for resource in self.usage.sometimes_limited(queued.pod) if queued.uses("ElasticQuota") else ():
                yield f"whether Koordinator {self.inputs.quotas.config.version} limits {resource} in this quota"

    def _notes(self, workload: AnyWorkload, entries: list[QueuedPods]) -> Iterator[Problem]:
        for queued in entries:
            pod, quota = queued.pod, self.usage.quota_of(queued.pod)
            if pod.node:
                message = f"The nodeName is set, so no scheduler checks these pods. They go straight to {pod.node}."
                if self.inputs.hides_nodes:
                    message += " To check that it exists and has room, you need a role on the whole cluster."
                yield Problem("node_name", "", "nodeName", message)
            elif not (queued.uses("ElasticQuota") or queued.refusal or quota is None or quota in BUILT_IN):
                message = (
                    f"These pods go to {scheduler_name(pod)}, which does not enforce quota. They can start even if "
                    "they do not fit, and then they count as used."
                )
                enforcing = (
                    name
                    for name, profile in self.inputs.nodes.profiles.items()
                    if profile.enabled("preFilter", "ElasticQuota")
                )
                remedy = next((f" To enforce their quota, set schedulerName: {name}." for name in enforcing), "")
                yield Problem("other_scheduler", "", "schedulerName", message + remedy)
            if MIN_AVAILABLE in pod.annotations and not gang_name(pod):
                message = (
                    f"The pods have {MIN_AVAILABLE} but name no gang, so they start one by one. Add {GANG_ANNOTATION}."
                )
                yield Problem("gang_minimum", "", "annotations", message)
            if queued.victims and not queued.started:
                message = "The scheduler would preempt pods of lower priority, although these pods then still wait."
                yield Problem("preempts_in_vain", "", "", message)
            elif queued.may_preempt:
                message = (
                    "While the gang retries, the scheduler may delete pods of lower priority from the nodes that it "
                    "tries, although that does not start the gang."
                )
                yield Problem("may_preempt_in_vain", "", "", message)
            if queued.nominated:
                message = (
                    "The scheduler keeps room free for pending pods that it has nominated for a node, even while their "
                    f"quota refuses them. That room counts as taken here. The pods are {listed(queued.nominated)}."
                )
                yield Problem("nominated_pods", "", "", message, mentions=(WHOLE_CLUSTER,))
        if isinstance(workload, PlannedWorkload) and (count := sum(map(workload.owns, self.replaced.values()))):
            message = f"This workload already has {counted(count, 'pod')}. The answer assumes that they are gone."
            yield Problem("replaces_pods", "", "", message)
