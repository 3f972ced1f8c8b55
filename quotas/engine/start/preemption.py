"""Which running pods the scheduler deletes to make room for a pod of higher priority.

Three plug-ins can preempt. The profile lists them in order, and the first one that succeeds ends the attempt.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from koordui.core.pods import Pod, request_of
from koordui.core.resources import mask, subtract, total
from koordui.core.scheduler_profiles import SchedulerProfile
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

PodFilter = Callable[[Pod], bool]


def nodes_freed(
    simulation: NodeSimulation, pod: Pod, names: Sequence[str], may_leave: PodFilter
) -> Iterator[tuple[str, list[Pod]]]:
    """The nodes on which the pod fits once all the pods that may leave are gone, each with those pods."""
    start, size = 0, _NODES_COMPARED
    while batch := names[start : start + size]:
        start, size = start + size, min(size * 4, 500)
        pods = simulation.pods_on(batch)
        for name in batch:
            leaving = [other for other in pods.get(name, ()) if may_leave(other)]
            checkpoint = simulation.checkpoint()
            for other in leaving:
                simulation.evict(other)
            fitting = simulation.fits(pod, name)
            simulation.rollback(checkpoint)
            if fitting:
                yield name, leaving


class Preemption:
    def __init__(self, inputs: StartInputs, simulation: NodeSimulation, usage: QuotaUsage) -> None:
        self.inputs, self.simulation, self.usage, self.config = inputs, simulation, usage, inputs.quotas.config

    def victims(
        self, waiting: Sequence[tuple[Pod, int]], profile: SchedulerProfile, within: Collection[str] | None = None
    ) -> list[Pod]:
        """The pods that one attempt deletes. It changes nothing.

        `waiting` starts with the pod that failed. For a gang it has all the pods that have no node yet, with counts.
        """
        pod = waiting[0][0]
        policy = pod.preemption_policy
        if self.config.preemption_policy_transformer:
            policy = "" if pod.labels.get(_POLICY_LABEL) == "PreemptLowerPriority" else "Never"
        if policy == "Never":
            return []
        for plugin in profile.plugins["postFilter"]:
            found = None
            if plugin == "Coscheduling" and profile.coscheduling.enable_preemption:
                found = self._for_job(waiting, within)
            elif plugin == "ElasticQuota":
                found = self._within_quota(pod, within)
            elif plugin == "DefaultPreemption":
                found = self._on_best_node(pod, self._candidates(pod, False, within), self._is_lower_than(pod), False)
            if found is not None:
                return found
        return []

    def _for_job(self, waiting: Sequence[tuple[Pod, int]], within: Collection[str] | None) -> list[Pod] | None:
        """Job preemption ignores quotas. So it succeeds, with no victims, for a pod that only its quota refuses."""
        lowest, is_lower = self.inputs.nodes.lowest_preemptible_priority, self._is_lower_than(waiting[0][0])
        if lowest is None or lowest >= priority_of(waiting[0][0], self.config):
            return None

        def may_leave(other: Pod) -> bool:
            return is_lower(other) and not is_protected(other)

        simulation, checkpoint, victims = self.simulation, self.simulation.checkpoint(), []
        try:
            for pod, count in waiting:
                candidates = self._candidates(pod, True, within)
                names = sorted({*candidates, *simulation.feasible_nodes(pod)} if within is None else within)
                for name, leaving in self._cheapest_first(nodes_freed(simulation, pod, names, may_leave), lowest):
                    placed, needed = self._fill(pod, count, name, leaving)
                    victims += needed
                    if not (count := count - placed):
                        break
                else:
                    return None
            return victims
        finally:
            simulation.rollback(checkpoint)

    def _cheapest_first(self, nodes: Iterator[tuple[str, list[Pod]]], lowest: int) -> Iterator[tuple[str, list[Pod]]]:
        """The scheduler rates a node by the priority of the first pod that it could lose, and breaks ties by name."""
        dearer = []
        for name, leaving in nodes:
            first = min(leaving, key=lambda pod: (pod.created or 0, pod.name), default=None)
            if first is None or (cost := priority_of(first, self.config)) == lowest:
                yield name, leaving
                continue
            dearer.append((cost, name, leaving))
            if len(dearer) > _NODES_COMPARED:
                dearer.sort(key=lambda entry: entry[:2])
                yield dearer.pop(0)[1:]
        yield from (entry[1:] for entry in sorted(dearer, key=lambda entry: entry[:2]))

    def _fill(self, pod: Pod, count: int, name: str, leaving: list[Pod]) -> tuple[int, list[Pod]]:
        """Puts as many pods on the node as fit once `leaving` is gone. Returns their number and the fewest victims."""
        simulation = self.simulation

        def place(most: int) -> int:
            return next((placed for placed in range(most) if not simulation.place_on(pod, name)), most)

        def room(most: int) -> int:
            checkpoint, placed = simulation.checkpoint(), place(most)
            simulation.rollback(checkpoint)
            return placed

        for other in leaving:
            simulation.evict(other)
        count = room(count)
        ordered = sorted(leaving, key=lambda other: (-priority_of(other, self.config), other.name))
        victims = self._reprieve(ordered, lambda _: room(count) == count)
        return place(count), victims

    def _within_quota(self, pod: Pod, within: Collection[str] | None) -> list[Pod] | None:
        quota, is_lower = self.usage.quota_of(pod), self._is_lower_than(pod)
        if quota == DEFAULT and self.config.disable_default_quota_preemption:
            return None
        if not (candidates := self._candidates(pod, False, within)):
            return None

        def may_leave(other: Pod) -> bool:
            return is_lower(other) and other.preemptible and self.usage.quota_of(other) == quota

        hosts = {other.node for other in self.usage.assigned_pods(quota) if may_leave(other)}
        return self._on_best_node(pod, [name for name in candidates if name in hosts], may_leave, True)

    def _on_best_node(self, pod: Pod, names: list[str], may_leave: PodFilter, check_quota: bool) -> list[Pod] | None:
        """Kubernetes' own method: it finds the fewest victims on each node, and takes the least important set."""
        freed = nodes_freed(self.simulation, pod, names, may_leave)
        found = (self._victims_on(pod, name, leaving, check_quota) for name, leaving in freed)
        return min(islice(filter(None, found), _NODES_COMPARED), key=self._importance, default=None)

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

        for other in leaving:
            simulation.evict(other)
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

    def _candidates(self, pod: Pod, spare_protected: bool, within: Collection[str] | None) -> list[str]:
        names = self.simulation.preemption_candidates(pod, spare_protected=spare_protected)
        return names if within is None else [name for name in names if name in within]
