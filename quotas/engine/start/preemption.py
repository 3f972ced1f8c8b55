"""Which running pods the scheduler deletes to make room for a pod of higher priority.

Three plug-ins can preempt. The profile lists them in order, and the first one that succeeds ends the attempt.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush

from koordui.core.pods import Pod, request_of
from koordui.core.resources import mask, subtract, total
from koordui.core.scheduler_profiles import SchedulerProfile, scheduler_name
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.node_info import is_protected
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.amounts import fits
from quotas.engine.records import DEFAULT
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.usage import QuotaUsage

_POLICY_LABEL = "scheduling.koordinator.sh/preemption-policy"
_NODES_COMPARED = 8
"""The victims are chosen among this many of the most promising nodes. The scheduler also samples a large cluster."""

_MAX_IN_VAIN = 64
"""A search stops after this many nodes in a row on which evictions do not help, because each costs a millisecond."""
CUT_SHORT = "preemption on every node"
"""What is `unchecked` then."""
_MAX_NOMINATED = 64
"""Victims are sought for at most this many pods that their quota refuses."""

PodFilter = Callable[[Pod], bool]
FreedNodes = Iterator[tuple[str, list[Pod]]]


@dataclass
class _Ranking:
    """The nodes for one pod, best first, and the one that was last taken from them."""

    pod: Pod
    names: Iterator[str]
    current: str = ""

    def remaining(self) -> Iterator[str]:
        self.current = self.current or next(self.names, "")
        while self.current:
            yield self.current
            self.current = next(self.names, "")


def nodes_freed(simulation: NodeSimulation, pod: Pod, names: Sequence[str], may_leave: PodFilter) -> FreedNodes:
    """The nodes on which the pod fits once all the pods that may leave are gone, each with those pods."""
    start, size = 0, _NODES_COMPARED
    while batch := names[start : start + size]:
        start, size = start + size, min(size * 4, 500)
        pods = simulation.pods_on(batch)
        for name in batch:
            leaving = [other for other in pods.get(name, ()) if may_leave(other)]
            checkpoint = simulation.checkpoint()
            simulation.evict(*leaving)
            fitting = simulation.fits(pod, name)
            simulation.rollback(checkpoint)
            if fitting:
                yield name, leaving


def _may_preempt(inputs: StartInputs, pod: Pod) -> bool:
    if inputs.quotas.config.in_effect.preemption_policy_transformer:
        return pod.labels.get(_POLICY_LABEL) == "PreemptLowerPriority"
    return pod.preemption_policy != "Never"


def is_nominated_despite_quota(inputs: StartInputs, pod: Pod) -> bool:
    """Whether job preemption would nominate the pod for free room, as it does if any pod has a lower priority."""
    lowest, profile = inputs.nodes.lowest_preemptible_priority, inputs.nodes.profiles.get(scheduler_name(pod))
    if not (profile and profile.enabled("postFilter", "Coscheduling") and profile.coscheduling.enable_preemption):
        return False
    return lowest is not None and lowest < priority_of(pod, inputs.quotas.config) and _may_preempt(inputs, pod)


class Preemption:
    def __init__(self, inputs: StartInputs, simulation: NodeSimulation, usage: QuotaUsage) -> None:
        self.inputs, self.simulation, self.usage, self.config = inputs, simulation, usage, inputs.quotas.config
        self.cut_short = False
        """Whether the last attempt left nodes untried on which it might have succeeded."""
        self._rankings: dict[str, _Ranking] = {}

    def victims(
        self, pod: Pod, profile: SchedulerProfile, within: Set[str] | None, pending: int, needed: int = 0
    ) -> list[Pod]:
        """The pods that the scheduler deletes for a pod that failed. It changes nothing.

        `pending` pods like it have no node yet. If they are a gang, `needed` of them must get one for it to start.
        """
        self.cut_short = False
        if not _may_preempt(self.inputs, pod):
            return []
        for plugin in profile.plugins["postFilter"]:
            found = None
            if plugin == "Coscheduling" and profile.coscheduling.enable_preemption:
                found = self._for_job(pod, within, pending, needed)
            elif plugin == "ElasticQuota":
                found = self._within_quota(pod, within)
            elif plugin == "DefaultPreemption":
                # It ignores quotas, so no number of its victims is sure to start a pod that its quota refuses.
                if profile.enabled("preFilter", "ElasticQuota") and not self.usage.room_for(pod, 1):
                    continue
                found = self._by_priority(pod, within)
            if found is not None:
                return found
        return []

    def endangers(self, pod: Pod, profile: SchedulerProfile, nodes: Collection[str]) -> bool:
        """Whether a rejected gang, whose members waited on these nodes, may empty one of them when it is tried again.

        A member's nomination can outlast its rejection. It then blocks the next member, and job preemption, which
        ignores the gang's own nominations, finds that the node would do.
        """
        if not self.nominates(pod, profile):
            return False
        running, is_lower = self.simulation.pods_on(sorted(nodes)[:_MAX_IN_VAIN]).values(), self._is_lower_than(pod)
        return any(is_lower(other) and not is_protected(other) for pods in running for other in pods)

    def nominates(self, pod: Pod, profile: SchedulerProfile) -> bool:
        """Whether job preemption looks for a node for the pod when it fails."""
        lowest = self.inputs.nodes.lowest_preemptible_priority
        if lowest is None or lowest >= priority_of(pod, self.config) or not _may_preempt(self.inputs, pod):
            return False
        return profile.enabled("postFilter", "Coscheduling") and profile.coscheduling.enable_preemption

    def forget(self) -> None:
        """Call it when the pods that were preempting have had their turn."""
        self._rankings.clear()

    def _ranked(
        self,
        plugin: str,
        pod: Pod,
        within: Set[str] | None,
        candidates: Callable[[], list[str]],
        rank: Callable[[list[str]], Iterator[str]],
    ) -> Iterator[str]:
        """The nodes to preempt on, best first.

        Replicas preempt one after another. With many nodes, each goes on down the ranking of the one before, and the
        nodes are ranked again only when that is used up.
        """
        if (ranking := self._rankings.get(plugin)) and ranking.pod is pod:
            yield from (name for name in ranking.remaining() if within is None or name in within)
        names = [name for name in candidates() if within is None or name in within]
        ranking = _Ranking(pod, rank(names))
        if len(names) > _MAX_IN_VAIN:
            self._rankings[plugin] = ranking
        yield from ranking.remaining()

    def _freed(self, pod: Pod, names: list[str], may_leave: PodFilter) -> FreedNodes:
        for start in range(0, len(names), _MAX_IN_VAIN):
            in_vain = True
            for found in nodes_freed(self.simulation, pod, names[start : start + _MAX_IN_VAIN], may_leave):
                in_vain = False
                yield found
            if in_vain and start + _MAX_IN_VAIN < len(names):
                self.cut_short = True
                return

    def _leaving(self, name: str, may_leave: PodFilter) -> list[Pod]:
        return [pod for pod in self.simulation.pods_on([name])[name] if may_leave(pod)]

    def _for_job(self, pod: Pod, within: Set[str] | None, pending: int, needed: int) -> list[Pod] | None:
        """Job preemption ignores quotas. So it succeeds, with no victims, for a pod that only its quota refuses.

        Each attempt nominates all of a gang's pending pods for one node on which one of them would fit. It never checks
        that the whole gang can start, so a gang that cannot still empties one node after another. Pods outside a gang
        are nominated one by one. If their quota refuses them none starts, so each takes more room, and more victims.
        """
        lowest, is_lower = self.inputs.nodes.lowest_preemptible_priority, self._is_lower_than(pod)
        if lowest is None or lowest >= priority_of(pod, self.config):
            return None

        def may_leave(other: Pod) -> bool:
            return is_lower(other) and not is_protected(other)

        def rank(names: list[str]) -> Iterator[str]:
            return self._cheapest_first(self._freed(pod, names, may_leave), lowest)

        simulation, checkpoint, placed = self.simulation, self.simulation.checkpoint(), 0
        candidates = partial(simulation.nomination_candidates, pod)
        victims: list[Pod] = []
        if together := needed > 0:
            needed = max(self.usage.room_for(pod, min(needed, pending)), 1)
        else:
            pending = needed = 1 if self.usage.room_for(pod, 1) else min(pending, _MAX_NOMINATED)
        if pending > 1:
            self.forget()  # These placements are undone before the next attempt.
        try:
            for name in self._ranked("Coscheduling", pod, within, candidates, rank):
                count, evicted = self._fill(pod, pending - placed, name, self._leaving(name, may_leave), together)
                placed, victims = placed + count, victims + evicted
                if placed >= needed:
                    break
            return victims if placed else None
        finally:
            simulation.rollback(checkpoint)

    def _cheapest_first(self, nodes: FreedNodes, lowest: int) -> Iterator[str]:
        """The scheduler rates a node by the priority of the first pod that it could lose, and breaks ties by name."""
        dearer: list[tuple[int, str]] = []
        for name, leaving in nodes:
            first = min(leaving, key=lambda pod: (pod.created or 0, pod.name), default=None)
            if first is None or (cost := priority_of(first, self.config)) == lowest:
                yield name
                continue
            heappush(dearer, (cost, name))
            if len(dearer) > _NODES_COMPARED:
                yield heappop(dearer)[1]
        yield from (name for _, name in sorted(dearer))

    def _fill(self, pod: Pod, count: int, name: str, leaving: list[Pod], together: bool) -> tuple[int, list[Pod]]:
        """Puts up to `count` pods on the node once `leaving` is gone. Returns their number and the victims.

        If they are nominated `together`, a pod is spared only if all `count` fit beside it.
        """
        simulation, start = self.simulation, self.simulation.checkpoint()

        def place(most: int) -> int:
            return next((placed for placed in range(most) if not simulation.place_on(pod, name)), most)

        def room(most: int) -> int:
            checkpoint, placed = simulation.checkpoint(), place(most - 1)
            placed += placed == most - 1 and simulation.fits(pod, name)
            simulation.rollback(checkpoint)
            return placed

        simulation.evict(*leaving)
        if not (fitting := room(count)):
            simulation.rollback(start)
            return 0, []
        if together and fitting < count:
            return place(fitting), leaving
        ordered = sorted(leaving, key=lambda other: (-priority_of(other, self.config), other.name))
        victims = self._reprieve(ordered, lambda _: room(fitting) == fitting)
        return place(fitting), victims

    def _within_quota(self, pod: Pod, within: Set[str] | None) -> list[Pod] | None:
        quota, is_lower = self.usage.quota_of(pod), self._is_lower_than(pod)
        if quota == DEFAULT and self.config.in_effect.disable_default_quota_preemption:
            return None

        def may_leave(other: Pod) -> bool:
            return is_lower(other) and other.preemptible and self.usage.quota_of(other) == quota

        def candidates() -> list[str]:
            names = self.simulation.preemption_candidates(pod)
            hosts = {other.node for other in self.usage.assigned_pods(quota) if may_leave(other)} if names else ()
            return [name for name in names if name in hosts]

        return self._on_best_node("ElasticQuota", pod, within, candidates, may_leave)

    def _by_priority(self, pod: Pod, within: Set[str] | None) -> list[Pod] | None:
        candidates = partial(self.simulation.preemption_candidates, pod)
        return self._on_best_node("DefaultPreemption", pod, within, candidates, self._is_lower_than(pod))

    def _on_best_node(
        self,
        plugin: str,
        pod: Pod,
        within: Set[str] | None,
        candidates: Callable[[], list[str]],
        may_leave: PodFilter,
    ) -> list[Pod] | None:
        """Kubernetes' own method: it finds the fewest victims on each node, and takes the least important set."""

        def victims_on(name: str) -> list[Pod]:
            return self._victims_on(pod, name, self._leaving(name, may_leave), plugin == "ElasticQuota")

        def rank(names: list[str]) -> Iterator[str]:
            compared: list[tuple[tuple[int, int, int, float], int, str]] = []
            for position, (name, _) in enumerate(self._freed(pod, names, may_leave)):
                if victims := victims_on(name):
                    heappush(compared, (self._importance(victims), position, name))
                if len(compared) >= _NODES_COMPARED:
                    yield heappop(compared)[2]
            yield from (name for *_, name in sorted(compared))

        return next(filter(None, map(victims_on, self._ranked(plugin, pod, within, candidates, rank))), None)

    def _victims_on(self, pod: Pod, name: str, leaving: list[Pod], check_quota: bool) -> list[Pod]:
        simulation, checkpoint = self.simulation, self.simulation.checkpoint()
        own = self.usage.lineage(pod)[:1] if check_quota else []
        request = request_of(pod, self.config)

        def quota_admits(gone: list[Pod]) -> bool:
            freed = total(self.usage.charge(other).request for other in gone)
            return all(
                fits(mask(total((subtract(status.used, freed), request)), request), self.inputs.quotas.limit(status))
                for status in own
            )

        simulation.evict(*leaving)
        if not simulation.fits(pod, name):
            simulation.rollback(checkpoint)
            return []
        ordered = sorted(leaving, key=lambda other: (-priority_of(other, self.config), other.started or math.inf))
        victims = self._reprieve(ordered, lambda gone: simulation.fits(pod, name) and quota_admits(gone))
        # The scheduler drops a node on which a pod must leave for lack of room, if the quota would still refuse.
        simulation.rollback(checkpoint)
        return victims if quota_admits(victims) or simulation.fits(pod, name) else []

    def _reprieve(self, evicted: list[Pod], still_fits: Callable[[list[Pod]], bool]) -> list[Pod]:
        """Puts the evicted pods back in turn, except those with which the preemptor no longer fits."""
        victims: list[Pod] = []
        for index, other in enumerate(evicted):
            self.simulation.restore(other)
            if not still_fits([*victims, *evicted[index + 1 :]]):
                self.simulation.evict(other)
                victims.append(other)
        return victims

    def _importance(self, victims: list[Pod]) -> tuple[int, int, int, float]:
        priorities = [priority_of(pod, self.config) for pod in victims]
        total_priority = sum(priority + 2**31 for priority in priorities)
        return priorities[0], total_priority, len(victims), -(victims[0].started or math.inf)

    def _is_lower_than(self, pod: Pod) -> PodFilter:
        priority = priority_of(pod, self.config)
        return lambda other: priority_of(other, self.config) < priority
