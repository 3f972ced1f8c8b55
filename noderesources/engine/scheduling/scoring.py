"""Which of the nodes that fit the scheduler prefers.

This follows the Score plug-ins that decide where room is left for later pods. It leaves out image locality and the
preferred forms of pod affinity and spread, and it scales a score by its highest possible value, not the highest found.
"""

from koordui.core.constraints import untolerated
from koordui.core.quantity import MILLI, UNIT
from noderesources.engine.scheduling import load
from noderesources.engine.scheduling.devices import device_score
from noderesources.engine.scheduling.pod_fit import PodFit
from noderesources.engine.scheduling.reservations import order_of

_WITHOUT_REQUEST = {"cpu": 100 * MILLI, "memory": 200 * 2**20 * UNIT}
"""What NodeResourcesFit assumes for its score when a pod requests none."""


class NodeScorer:
    def __init__(self, fit: PodFit) -> None:
        self._fit = fit
        profile, snapshot, request = fit.profile, fit.snapshot, _WITHOUT_REQUEST | fit.request
        strategy = profile.fit.scoring_strategy
        self._packs = strategy.type == "MostAllocated"
        self._weighted = [
            (
                resource.weight,
                request[resource.name],
                fit.table.free[resource.name],
                snapshot.allocatable[resource.name],
            )
            for resource in strategy.resources
            if resource.name in request
        ]
        self._cpu, self._memory = (
            (fit.request.get(name, 0), fit.table.free[name], snapshot.allocatable[name]) for name in ("cpu", "memory")
        )
        self._fit_weight, self._load_weight = profile.weight("NodeResourcesFit"), profile.weight("LoadAwareScheduling")
        self._numa_weight = profile.weight("NodeNUMAResource")
        requests_either = "cpu" in fit.request or "memory" in fit.request
        self._balance_weight = profile.weight("NodeResourcesBalancedAllocation") if requests_either else 0
        self._preferred = [term for term in fit.needs.preferred_nodes if term.weight > 0 and term.preference.valid]
        self._taint_scores = snapshot.index.taints.mapped(
            lambda taints: (
                0
                if untolerated(taints, fit.needs.rules.tolerations or (), ("PreferNoSchedule",))
                else 100 * profile.weight("TaintToleration")
            )
        )
        if cards := fit.needs.devices:
            weight = profile.weight("DeviceShare")
            self._device_scores = fit.table.devices.mapped(
                lambda devices: weight * device_score(devices, cards, profile)
            )

    def score(self, node: int) -> float:
        fit = self._fit
        score: float = self._taint_scores[fit.snapshot.index.taints.codes[node]]
        left = weights = 0.0
        for weight, amount, free, sizes in self._weighted:
            if size := sizes[node]:
                left += weight * max(free[node] - amount, 0) / size
                weights += weight
        if weights:
            score += self._fit_weight * 100 * (1 - left / weights if self._packs else left / weights)
        (cpu, free_cpu, cpus), (memory, free_memory, memories) = self._cpu, self._memory
        if cpus[node] and memories[node]:
            cpu_left = max(free_cpu[node] - cpu, 0) / cpus[node]
            memory_left = max(free_memory[node] - memory, 0) / memories[node]
            score += self._balance_weight * (100 - 50 * abs(cpu_left - memory_left))
            score += self._numa_weight * 50 * (cpu_left + memory_left)
        if self._load_weight and (node_load := fit.table.infos[node].load):
            score += self._load_weight * load.score(node_load, fit.needs.load, fit.profile, fit.snapshot.now)
        if fit.devices:
            score += self._device_scores[fit.table.devices.codes[node]]
        if self._preferred:
            score += self._preference(node)
        if node in fit.reserved_nodes:
            score += self._reservation_score(node)
        return score

    def _preference(self, node: int) -> float:
        record = self._fit.snapshot.index.nodes[node]
        matched = sum(term.weight for term in self._preferred if term.preference.matches(record.name, record.labels))
        return self._fit.profile.weight("NodeAffinity") * 100 * matched / sum(term.weight for term in self._preferred)

    def _reservation_score(self, node: int) -> float:
        if not (hold := self._fit.nominated_hold(node)):
            return 0
        # An order label outweighs any score, and a lower order outweighs a higher one.
        order = order_of(hold.reservation)
        rank = 1000 + 1e6 / max(order, 1) if order < float("inf") else self._fit.hold_score(hold)
        return self._fit.profile.weight("Reservation") * rank
