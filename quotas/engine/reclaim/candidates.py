"""The pods that a reclaim may evict, and every set of them that the rules allow, if there are few enough."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.quantity import UNIT
from noderesources.engine.cards import CARDS
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from quotas.engine.gangs import gang_name
from quotas.engine.reclaim.trials import Trials, workload_id

_MAX_READ = 10_000
"""Reading the holders' pods stops after this many."""
_EFFORT = 8000
"""How much trying every set may take, in the units of `Trials.cost`."""


class Candidates:
    def __init__(self, trials: Trials, spared: Collection[str] = ()) -> None:
        """`spared` names workloads, as ``namespace/Kind/name``, that must keep their pods."""
        self.trials, entitlements, inputs = trials, trials.entitlements, trials.inputs
        self.holders = entitlements.holders()
        self.complete = True
        """False if some holders' pods were not read."""
        place = inputs.quotas.tree.place
        demand = grouped((place(sums.key).quota, sums) for sums in inputs.quotas.demand if sums.used)
        keys, count = [], 0
        for sums in (sums for name in self.holders for sums in demand.get(name, ())):
            if count >= _MAX_READ:
                self.complete = False
                break
            keys.append(sums.key)
            count += sums.pods - sums.pending
        holders = set(self.holders)
        held = [
            pod for pod in (inputs.fetch(keys, "assigned") if keys else ()) if entitlements.quota_of(pod) in holders
        ]
        self.evictable = [pod for pod in held if entitlements.is_evictable(pod) and entitlements.taken(pod)]
        self.borrowed = [pod for pod in self.evictable if entitlements.allows([pod])]
        """Those without which their quota still has its min."""
        self.pods = sorted((pod for pod in self.borrowed if workload_id(pod) not in spared), key=self._order)

    def disruption(self, pod: Pod) -> tuple[bool, bool, int]:
        """It is least for a pod that is in no gang, has a controller to replace it, and has a low priority."""
        return bool(gang_name(pod)), not pod.owner, priority_of(pod, self.trials.inputs.quotas.config)

    def _order(self, pod: Pod) -> tuple[object, ...]:
        """Among equals, the pod that started last loses the least work."""
        return self.disruption(pod), -(pod.started or 0), pod.key

    def all_sets(self, largest: int, only_over_runtime: bool = False) -> list[list[Pod]] | None:
        """The allowed sets of up to `largest` pods, smallest first. None if there are too many to try.

        Of sets that differ only in interchangeable pods, it has one.
        """
        if largest < 1:
            return []
        most, pods = _EFFORT // self.trials.cost, self.pods
        kinds = grouped((self._kind(pod), index) for index, pod in enumerate(pods))
        if len(kinds) > most or not self.complete:
            return None
        twins = list(kinds.values())

        def larger(chosen: Sequence[int], kind: int, used: int) -> Iterator[tuple[list[int], int, int]]:
            if used < len(twins[kind]):
                yield [*chosen, twins[kind][used]], kind, used + 1
            yield from (([*chosen, twins[later][0]], later, 1) for later in range(kind + 1, len(twins)))

        found: list[list[Pod]] = []
        level: list[tuple[list[int], int, int]] = [([], 0, 0)] if pods else []
        for _ in range(largest):
            smaller, level = level, []
            for entry in (entry for one in smaller for entry in larger(*one)):
                victims = [pods[index] for index in entry[0]]
                if self.trials.entitlements.allows(victims, only_over_runtime):
                    level.append(entry)
                    found.append(victims)
                    if len(found) > most:
                        return None
        return found

    def _kind(self, pod: Pod) -> bytes:
        """It is equal for pods whose eviction has the same effect. For a part of a card, it matters which card."""
        whole = self.trials.entitlements.amounts(pod).get(CARDS, 0) % UNIT == 0
        annotations = {key: value for key, value in pod.annotations.items() if not whole or key != DEVICE_ALLOCATED}
        timeless = replace(pod, created=None, started=None, scheduled=None, initialized=None)
        return msgspec.json.encode(replace(timeless, name="", uid="", annotations=annotations))
