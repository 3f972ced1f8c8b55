"""The figures that nodes are sorted, summed and charted by. Each is a column, in cores, GiB or cards."""

from typing import NamedTuple

from msgspec import Struct

from koordui.core.quantity import MILLI, UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY, Resources
from koordui.core.units import scaled


class Amounts(Struct):
    """Of one node or of many. GPUs of any vendor are counted under ``koordinator.sh/gpu``."""

    physical: Resources = {}
    """Cpu, memory and GPUs."""
    allocatable: Resources = {}
    """Cpu and memory after reservations and amplification, mid, batch and healthy GPUs."""
    requested: Resources = {}
    used: Resources = {}
    """Cpu and memory, where metrics are current."""


class Totals(Amounts):
    nodes: int = 0
    degraded: int = 0
    agreeing: int = 0


class Figure(NamedTuple):
    part: str
    """A field of `Amounts`."""
    resource: str

    def value(self, amounts: Amounts) -> float:
        return scaled(getattr(amounts, self.part).get(self.resource, 0), self.resource)

    def amount(self, value: float) -> int:
        """The inverse of `value`, to the milli-core or byte."""
        step = MILLI if self.resource == "cpu" else UNIT
        return round(value / scaled(step, self.resource)) * step


RESOURCES = {
    "cpu": "cpu",
    "memory": "memory",
    "mid_cpu": MID_CPU,
    "mid_memory": MID_MEMORY,
    "batch_cpu": BATCH_CPU,
    "batch_memory": BATCH_MEMORY,
    "gpu": GPU,
}
"""By the name of the column that holds what is allocatable."""

FIGURES = {
    **{column: Figure("allocatable", resource) for column, resource in RESOURCES.items()},
    **{f"{column}_requested": Figure("requested", resource) for column, resource in RESOURCES.items()},
    **{f"{column}_physical": Figure("physical", RESOURCES[column]) for column in ("cpu", "memory", "gpu")},
    **{f"{column}_used": Figure("used", column) for column in ("cpu", "memory")},
}
