"""Which GPU cards the DeviceShare plug-in takes on a node with a partition table, or with a known topology."""

from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from koordui.core import gojson
from koordui.core.grouping import grouped
from koordui.core.kinds import ApiStruct
from koordui.core.quantity import Quantity, parse_quantity, whole
from noderesources.engine.scheduling.device_requests import PartitionSpec

_SCOPE_LEVELS = {"Node": 1, "NUMANode": 2, "PCIe": 3, "Device": 4}
_VALUE_OF_FREE_PARTITION = {8: 10000, 4: 100, 2: 1}


class GpuPartition(Struct, frozen=True, gc=False, array_like=True):
    """Cards that are well connected with each other."""

    size: int
    minors: tuple[int, ...]
    allocation_score: int = 1
    bandwidth: int = 0


HOPPER_MODELS = ("H100", "H800", "H20")
HOPPER_PARTITIONS = tuple(
    GpuPartition(size, tuple(range(first, first + size))) for size in (1, 2, 4, 8) for first in range(0, 8, size)
)
"""The scheduler assumes these on a node of one of `HOPPER_MODELS` whose Device has no table."""


class _Partition(ApiStruct):
    minors: list[int] = []
    allocation_score: int = 0
    ring_bus_bandwidth: Quantity = 0


@lru_cache(maxsize=256)
def read_partitions(text: str) -> tuple[GpuPartition, ...] | None:
    """The table in a Device's annotation. None if there is none or it is malformed."""
    try:
        return tuple(
            GpuPartition(
                int(size), tuple(entry.minors), entry.allocation_score, whole(parse_quantity(entry.ring_bus_bandwidth))
            )
            for size, entries in gojson.decode(text, dict[str, list[_Partition]]).items()
            for entry in entries
        )
    except ValueError:
        return None


def pick_partition(
    table: Sequence[GpuPartition], count: int, idle: Set[int], in_use: Set[int], spec: PartitionSpec
) -> Sequence[int]:
    """The minors of a partition of `idle` cards, or none. It is the one that leaves the largest partitions whole."""
    tiers = {size: _tiers(table, size) for size in (count, *_VALUE_OF_FREE_PARTITION) if size >= count}

    def value_left(chosen: GpuPartition) -> int:
        taken = {*in_use, *chosen.minors}
        return sum(
            value * partition.allocation_score
            for size, value in _VALUE_OF_FREE_PARTITION.items()
            for tier in tiers.get(size, [])[:1]
            for partition in tier
            if taken.isdisjoint(partition.minors)
        )

    for tier in tiers[count][: 1 if spec.restricted else None]:
        feasible = [entry for entry in tier if entry.bandwidth >= spec.bandwidth and idle >= set(entry.minors)]
        if feasible:
            return max(feasible, key=value_left).minors
    return ()


def _tiers(table: Sequence[GpuPartition], size: int) -> list[list[GpuPartition]]:
    """The partitions of one size, grouped by their score. The scheduler tries the lowest score first."""
    by_score = grouped((partition.allocation_score, partition) for partition in table if partition.size == size)
    return [by_score[score] for score in sorted(by_score)]


class _Choice(NamedTuple):
    rank: tuple[int, int, int]
    """The depth of its scope, how many of the scopes around it are in use, and the card's score."""
    minors: Sequence[int]


def pick_by_topology(
    places: Mapping[int, tuple[int, int]], count: int, scores: Mapping[int, int], in_use: Set[int], scope: str
) -> Sequence[int]:
    """Takes cards from the narrowest scope that has enough, and prefers one that is already in use.

    `places` has each card's NUMA node and PCIe switch, in the order of the minors. `scores` has the cards with room.
    """

    def search(minors: list[int], depth: int, busy: int) -> _Choice | None:
        candidates = [minor for minor in minors if minor in scores]
        if len(candidates) < count:
            return None
        busy += not in_use.isdisjoint(minors)
        if depth < _SCOPE_LEVELS["PCIe"]:
            children = grouped((places[minor][depth - 1], minor) for minor in minors)
            choices = [choice for key in sorted(children) if (choice := search(children[key], depth + 1, busy))]
            if choices:
                return max(choices, key=lambda choice: choice.rank)
        if depth < _SCOPE_LEVELS.get(scope, 0):
            return None
        chosen = sorted(candidates, key=lambda minor: -scores[minor])[:count]
        return _Choice((depth, busy, scores[chosen[0]]), chosen)

    best = search(list(places), _SCOPE_LEVELS["Node"], 0)
    return best.minors if best else ()
