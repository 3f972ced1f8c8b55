"""The formulas for mid and batch. Each returns its terms too, so that a derivation can show the numbers it used.

Terms are amounts of plain cpu or memory. A `value` is an amount of the mid or batch resource, which counts cpu in
milli-cores.
"""

from typing import NamedTuple

from msgspec import Struct

from koordui.core.capabilities import Capability, Release
from koordui.core.quantity import MILLI, UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY
from noderesources.engine.go_arithmetic import percent_of, to_int64, wrap_int64
from noderesources.engine.inputs import ResourceInputs
from noderesources.engine.policies import PolicySettings


class Dimension(NamedTuple):
    """What differs between cpu and memory: the unit of the arithmetic, and the names of results and settings."""

    name: str
    unit: int
    mid: str
    batch: str
    mid_cap: str
    mid_static: str
    reclaim: str
    policy: str
    batch_cap: str


def _dimension(name: str, title: str, unit: int, mid: str, batch: str) -> Dimension:
    return Dimension(
        name,
        unit,
        mid,
        batch,
        f"mid{title}ThresholdPercent",
        f"midStatic{title}ReservedPercent",
        f"{name}ReclaimThresholdPercent",
        f"{name}CalculatePolicy",
        f"batch{title}ThresholdPercent",
    )


CPU = _dimension("cpu", "CPU", MILLI, MID_CPU, BATCH_CPU)
MEMORY = _dimension("memory", "Memory", UNIT, MID_MEMORY, BATCH_MEMORY)


class MidTerms(Struct, gc=False):
    value: int
    uncapped: int
    static: bool
    held: int = 0
    """The larger of the reservation and the system's usage."""
    unallocated: int = 0
    unallocated_share: int = 0
    unused: int = 0
    """Capacity minus the whole node's usage."""
    reclaimed: int = 0
    """koordlet's forecast of what prod pods will not use, but at most `unused` if the release has that limit."""


class BatchTerms(Struct, gc=False):
    value: int
    policy: str
    """``usage``, ``request`` or ``maxUsageRequest``. koord-manager treats an unknown policy as ``usage``."""
    margin: int
    held: int
    """The larger of the reservation and the system's usage. Under ``request`` it is the reservation."""
    pods: int
    uncapped: int
    capped: int
    origin: int
    """The value before third-party allocations."""


def reserved(amounts: ResourceInputs, allocatable: int) -> int:
    """The larger of the kubelet's reservation and the annotation's. Amplified allocatable hides the kubelet's."""
    return max(amounts.capacity - allocatable, amounts.reserved, 0)


def mid(
    dimension: Dimension, amounts: ResourceInputs, allocatable: int, settings: PolicySettings, release: Release
) -> MidTerms:
    unit = dimension.unit
    capacity, reclaimable = -(-amounts.capacity // unit), -(-amounts.reclaimable // unit)
    base = capacity if release.has(Capability.MID_CAP_OF_CAPACITY) else -(-allocatable // unit)
    cap = percent_of(base, settings[dimension.mid_cap])
    if settings["midReclaimMode"] == "static":
        fixed = percent_of(capacity, settings[dimension.mid_static])
        return MidTerms(min(fixed, cap) * UNIT, fixed * unit, True)
    held = max(reserved(amounts, allocatable), amounts.system_mid)
    unallocated = max(amounts.capacity - held - amounts.prod_request, 0)
    extra = percent_of(-(-unallocated // unit), settings["midUnallocatedPercent"])
    unused = 0 if amounts.used is None else -((amounts.used - amounts.capacity) // unit)
    reclaimed = max(min(reclaimable, unused) if release.has(Capability.MID_LIMITED_TO_UNUSED) else reclaimable, 0)
    both = reclaimed + extra
    count = min(both, cap) if release.has(Capability.MID_CAP_ON_TOTAL) else max(min(reclaimed, cap), 0) + extra
    return MidTerms(count * UNIT, both * unit, False, held, unallocated, extra * unit, unused * unit, reclaimed * unit)


def batch(
    dimension: Dimension, amounts: ResourceInputs, reservation: int, settings: PolicySettings, ratio: float = 1.0
) -> BatchTerms:
    """`ratio` is the CPU normalization ratio."""
    unit = dimension.unit
    capacity = -(-amounts.capacity // unit)
    margin = percent_of(capacity, wrap_int64(100 - settings[dimension.reclaim])) * unit
    policy, held = settings[dimension.policy], max(amounts.system_batch, reservation)
    if policy == "maxUsageRequest":
        pods = amounts.high_max
    elif policy == "request" and dimension is MEMORY:
        held, pods = reservation, amounts.high_request
    else:
        policy, pods = "usage", amounts.high_used
    capped = uncapped = max(amounts.capacity - margin - held - pods, 0)
    if (percent := settings[dimension.batch_cap]) is not None:
        capped = min(uncapped, percent_of(capacity, percent) * unit)
    count = -(-capped // unit)
    if ratio > 1:
        count = -(-to_int64(count * 1000 * ratio) // 1000)
    origin = count * UNIT
    value = max(origin - amounts.third_party, 0) if origin >= 0 else origin
    return BatchTerms(value, policy, margin, held, pods, uncapped, capped, origin)
