"""The Coscheduling plug-in, which starts the minimum of each gang in a group together or not at all."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER
from quotas.engine.gangs import (
    ONCE_SATISFIED,
    ONLY_WAITING,
    WAITING_AND_RUNNING,
)
from quotas.engine.start import blockers
from quotas.engine.start.claim_search import GangMinimum
from quotas.engine.start.cycle import SchedulingCycle
from quotas.engine.start.queue import (
    GangMembers,
    QueuedPods,
    running_members,
)

LATE_MEMBERS = "pods that join the gang while its first pods are being bound"
"""It is `unchecked`, because timing can start more pods than the rules allow."""
BEYOND_MINIMUM = "whether the scheduler retries the gang's pods beyond its minimum"
"""Coscheduling holds a waiting gang's pods out of the queue. Nothing lets the rest back in once the minimum starts."""


class Coscheduling:
    def __init__(self, cycle: SchedulingCycle, planned: list[QueuedPods], replaced: Collection[str]) -> None:
        """`replaced` has the keys of the existing pods whose place the `planned` ones take."""
        self.cycle, self.inputs, self.planned, self.replaced = cycle, cycle.inputs, planned, replaced
        self._members: dict[str, list[Pod]] = {}

    def start_minimum(self, group: dict[str, GangMembers]) -> bool:
        """Starts the minimum of every gang, or none of them. Returns whether the other pods may follow one by one."""
        entries = _queued_in(group)
        gangs = {key: members.gang for key, members in group.items() if members.gang}
        running = {key: self._running(key) for key in group}
        for queued in entries:
            queued.blockers = blockers.before_scheduling(queued)
            if any(gang.needs_network_topology for gang in gangs.values()):
                queued.unchecked.append("network topology")
        if self.is_satisfied(group):
            return True
        policies = {gang.match_policy for gang in gangs.values()}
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

    def is_satisfied(self, group: Mapping[str, GangMembers]) -> bool:
        """Whether the group has started, and the scheduler now takes its pods one by one."""
        policies = {members.gang and members.gang.match_policy for members in group.values()}
        return policies == {ONCE_SATISFIED} and any(map(self._running, group))

    def mention_members(self, group: Mapping[str, GangMembers]) -> None:
        """A gang's size and minimum belong to the quotas of all its members."""
        entries = _queued_in(group)
        pods = (*(queued.pod for queued in entries), *(pod for key in group for pod in self.bound_members(key)))
        quotas = tuple(sorted({self.cycle.usage.quota_of(pod) or WHOLE_CLUSTER for pod in pods}))
        for queued in entries:
            queued.blockers = [
                replace(blocker, mentions=blocker.mentions + quotas) if blocker.code == "gang" else blocker
                for blocker in queued.blockers
            ]

    def note_beyond_minimum(self, group: Mapping[str, GangMembers]) -> None:
        for key, members in group.items():
            starting = [queued for queued in members.queued if queued.existing and queued.started]
            started = sum(queued.started for queued in starting)
            if started and members.gang and started + self._running(key) > members.gang.min_member:
                starting[0].unchecked.append(BEYOND_MINIMUM)

    def bound_members(self, gang: str) -> list[Pod]:
        if gang not in self._members:
            self._members[gang] = running_members(self.inputs, gang)
        return self._members[gang]

    def _running(self, gang: str) -> int:
        existing = sum(pod.key not in self.replaced for pod in self.bound_members(gang))
        return existing + sum(queued.started for queued in self.planned if queued.gang_key == gang)

    def _start_together(self, group: Mapping[str, GangMembers], needed: Mapping[str, int]) -> bool:
        ready = [queued for queued in _queued_in(group) if not queued.blockers]
        while True:
            checkpoint = self.cycle.checkpoint()
            before = [(queued, queued.started, queued.nodes) for queued in ready]
            missing = dict(needed)
            for queued in ready:
                started = queued.started
                self.cycle.place(queued, min(queued.waiting, max(missing[queued.gang_key], 0)))
                missing[queued.gang_key] -= queued.started - started
            if not (short := [key for key, count in missing.items() if count > 0]):
                return True
            failed = [queued for queued in ready if queued.waiting and queued.gang_key in short]
            victims = self.cycle.victims(failed[0], missing[failed[0].gang_key]) if failed else []
            if not victims:
                placed = [(queued, queued.started - started) for queued, started, _ in before]
                self._reject(GangMinimum(placed, missing), failed, short[0], needed[short[0]])
            for queued, started, nodes in before:
                if not victims and queued.profile:
                    tried = {assignment.node for assignment in queued.assignments[started:]}
                    queued.may_preempt = self.cycle.preemption.endangers(queued.pod, queued.profile, tried)
                queued.undo(started)
                queued.nodes = nodes
            # The pods of a gang that is not strict keep their nodes while they wait for the others.
            if victims or any(members.gang and members.gang.strict for members in group.values()):
                self.cycle.rollback(checkpoint)
            if not victims:
                return False
            self.cycle.evict(failed[0], victims)

    def _reject(self, minimum: GangMinimum, failed: list[QueuedPods], key: str, needed: int) -> None:
        """Every member waits for the reason of the first one that found no place."""
        found, diagnosis = self.cycle.explain(failed[0], minimum) if failed else ([], None)
        for queued, _ in minimum.placed:
            own = queued.gang_key == key
            gang = blockers.gang_too_large(key, needed, needed - minimum.missing[key], own)
            queued.blockers, queued.diagnosis = ([*found, gang], diagnosis) if own else ([gang], None)


def _queued_in(group: Mapping[str, GangMembers]) -> list[QueuedPods]:
    return [queued for members in group.values() for queued in members.queued]
