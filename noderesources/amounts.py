"""The figures that nodes are sorted, summed and charted by. Each is a column, in cores, GiB or cards."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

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
    measured: int = 0
    """The nodes that count in `used`."""
    stored: Resources = {}
    """Mid and batch as the Nodes have them, where `allocatable` has what the policy gives."""

    def on_nodes(self) -> "Totals":
        """With the mid and batch that pods can really get."""
        return replace(self, allocatable=self.allocatable | self.stored)

    def shown(self, part: str, resource: str) -> int | None:
        """One amount for a page. Use that was not measured is unknown, which zero is not."""
        amount: int | None = getattr(self, part).get(resource)
        return None if part == "used" and not amount else amount


class AmountColumn(NamedTuple):
    part: str
    """A field of `Totals`."""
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

AMOUNT_COLUMNS = {
    **{column: AmountColumn("allocatable", resource) for column, resource in RESOURCES.items()},
    **{f"{column}_requested": AmountColumn("requested", resource) for column, resource in RESOURCES.items()},
    **{f"{column}_physical": AmountColumn("physical", RESOURCES[column]) for column in ("cpu", "memory", "gpu")},
    **{f"{column}_used": AmountColumn("used", column) for column in ("cpu", "memory")},
}

STORED_COLUMNS = {
    f"{column}_stored": AmountColumn("stored", RESOURCES[column])
    for column in ("mid_cpu", "mid_memory", "batch_cpu", "batch_memory")
}
"""What the Node object has. It is only summed."""
