"""What quotas request and use while a simulation starts and evicts pods."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property

from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.resources import Resources, total
from quotas.engine.admission import (
    PodAdmission,
    QuotaCharge,
    charge_for,
    check_charge,
    first_failure,
    parent_check_error,
    shortfalls,
)
from quotas.engine.demand import Demand, DemandKey, demand_key, demand_of
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import QuotaStatus, SchedulerState, with_changes

_Usage = dict[str, tuple[Resources, Resources]]
"""By quota, what a simulation has added to its used, and to its non-preemptible used."""
UsageCheckpoint = tuple[SchedulerState, _Usage]


class QuotaUsage:
    def __init__(self, inputs: StartInputs) -> None:
        self._state, self._fetch = inputs.quotas, inputs.fetch
        self._used: _Usage = {}
        self._added: list[Demand] = []
        self._assigned_by_key: dict[DemandKey, list[Pod]] = {}
        self._assigned: dict[str | None, list[Pod]] = {}

    def quota_of(self, pod: Pod) -> str | None:
        return self._state.tree.quota_of(pod)

    def request(self, pod: Pod, count: int) -> None:
        """Counts pods that are created or, with a negative `count`, deleted. That changes runtimes."""
        self._added.append(demand_of(replace(pod, node=""), count, self._state.config))

    def use(self, pod: Pod, count: int) -> None:
        """Counts pods that get a node or, with a negative `count`, lose it."""
        charge = charge_for(self._state, [pod], count)
        if count and (name := charge.placement.quota):
            for member in self._state.tree.lineage(name):
                used, non_preemptible = self._used.get(member, ({}, {}))
                if charge.non_preemptible:
                    non_preemptible = total((non_preemptible, charge.non_preemptible))
                self._used[member] = total((used, charge.request)), non_preemptible

    def checkpoint(self) -> UsageCheckpoint:
        return self.state, dict(self._used)

    def rollback(self, checkpoint: UsageCheckpoint) -> None:
        self._state, self._used, self._added = checkpoint[0], dict(checkpoint[1]), []

    @property
    def state(self) -> SchedulerState:
        """Every quota's runtime under the present requests. It lacks what `use` has counted."""
        if self._added:
            self._state, self._added = with_changes(self._state, {}, self._added), []
        return self._state

    def lineage(self, pod: Pod) -> list[QuotaStatus]:
        """The present status of the pod's quota and its ancestors, nearest first. Empty if it has no quota."""
        state, name = self.state, self.quota_of(pod)
        return list(self._with_usage(state.statuses[member] for member in state.tree.lineage(name))) if name else []

    def _with_usage(self, statuses: Iterable[QuotaStatus]) -> Iterable[QuotaStatus]:
        for status in statuses:
            if added := self._used.get(status.quota.name):
                used, non_preemptible = total((status.used, added[0])), total((status.non_preemptible_used, added[1]))
                yield replace(status, used=used, non_preemptible_used=non_preemptible)
            else:
                yield status

    def admission(self, pod: Pod) -> PodAdmission:
        """The quota check for one more pod like this one."""
        admission = check_charge(self.state, self.charge(pod), self.lineage(pod))
        found = [replace(short, simulated=short.quota in self._used) for short in admission.shortfalls]
        return replace(admission, reason=first_failure(found), shortfalls=found) if found else admission

    def room_for(self, pod: Pod, count: int) -> int:
        """How many pods like this one the quota admits one after another, up to `count`."""
        state, lineage = self.state, self.lineage(pod)
        if not lineage:
            return count
        if parent_check_error(state, lineage[0].quota.name):
            return 0

        def refuses(replicas: int) -> bool:
            return bool(shortfalls(state, charge_for(state, [pod], replicas), lineage))

        return bisect_left(range(1, count), True, key=refuses) if refuses(count) else count

    def charge(self, pod: Pod) -> QuotaCharge:
        return charge_for(self._state, [pod])

    def sometimes_limited(self, pod: Pod) -> list[str]:
        """What the pod requests, and a scheduler before v1.6 limits in its quota only at times.

        That scheduler applies every resource of the tree to every level when a quota brings a new resource, and
        forgets them again when it next rebuilds the tree. koordui computes the state after that.
        """
        state, name = self._state, self.quota_of(pod)
        if name is None or state.counted(name) is not None or not state.has_runtime(name):
            return []
        unlimited = {resource for resource, amount in self.charge(pod).request.items() if amount}
        return sorted(unlimited.intersection(state.top_pool(name).resources) - state.statuses[name].runtime.keys())

    def added_use(self, quota: str) -> Resources:
        """What `use` has counted for the quota's subtree."""
        return self._used[quota][0] if quota in self._used else {}

    def assigned_with(self, key: DemandKey) -> list[Pod]:
        """The pods with this namespace and quota label that had a node before the simulation."""
        if key not in self._assigned_by_key:
            pods = self._fetch([key], "assigned")
            self._assigned_by_key[key] = [
                pod for pod in pods if pod.node and not pod.finished and demand_key(pod) == key
            ]
        return self._assigned_by_key[key]

    def assigned_pods(self, quota: str | None) -> list[Pod]:
        """The quota's own pods that had a node before the simulation."""
        if quota not in self._assigned:
            keys = self._keys_in_use.get(quota, [])
            pods = self._fetch(keys, "assigned") if keys else ()
            self._assigned[quota] = [pod for pod in pods if pod.node and self.quota_of(pod) == quota]
        return self._assigned[quota]

    @cached_property
    def _keys_in_use(self) -> dict[str | None, list[DemandKey]]:
        running = (demand.key for demand in self._state.demand if demand.pods > demand.pending)
        return grouped((self._state.tree.place(key).quota, key) for key in running)
