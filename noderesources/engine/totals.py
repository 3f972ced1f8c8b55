"""The amounts that nodes are sorted, summed and charted by, and the columns of the `Node` model that hold them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.quantity import step_of
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY, Resources
from koordui.core.units import scaled, title_of


class Amounts(Struct):
    """The resources of one node or of many. GPUs of any vendor are counted as ``koordinator.sh/gpu``."""

    physical: Resources = {}
    """Cpu, memory and GPUs."""
    allocatable: Resources = {}
    """Cpu and memory after reservations and amplification, and also mid, batch and healthy GPUs."""
    requested: Resources = {}
    used: Resources = {}
    """Cpu and memory, on nodes whose metrics are current."""


class CapacityTotals(Amounts):
    nodes: int = 0
    degraded: int = 0
    agreeing: int = 0
    measured: int = 0
    """How many nodes count in `used`."""
    stored: Resources = {}
    """The mid and batch that the Nodes really have. `allocatable` has what the policy would give them."""

    @classmethod
    def from_sums(cls, sums: Mapping[str, Any]) -> Self:
        """Read one row of `NodeQuerySet.sums` or `NodeQuerySet.sums_by_label`."""
        totals = cls(**{count: sums[count] for count in ("nodes", "degraded", "agreeing", "measured")})
        for name, column in (AMOUNT_COLUMNS | STORED_COLUMNS).items():
            if f"sum_{name}" in sums:
                getattr(totals, column.field)[column.resource] = column.amount(sums[f"sum_{name}"] or 0)
        return totals

    def offered(self) -> Self:
        """These totals with the mid and batch that the Nodes really have, which is all that pods can get."""
        return replace(self, allocatable=self.allocatable | self.stored)

    def amount(self, field: str, resource: str) -> int | None:
        """One amount for a page. Usage that was not measured is None, so that it does not show as zero."""
        amount: int | None = getattr(self, field).get(resource)
        return None if field == "used" and not amount else amount


class AmountColumn(NamedTuple):
    """A database column that holds one amount as a float, in cores, GiB or cards."""

    field: str
    """A field of `CapacityTotals`, such as ``requested``."""
    resource: str

    def value(self, amounts: Amounts) -> float:
        return scaled(getattr(amounts, self.field).get(self.resource, 0), self.resource)

    def amount(self, value: float) -> int:
        """The inverse of `value`, rounded to a millicore or a byte."""
        step = step_of(self.resource)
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
"""Each resource, by the name of the column that holds its allocatable amount."""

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
"""The mid and batch that the Node object has. These columns are summed, but never sorted by."""


def total_title(resource: str) -> str:
    """The heading for one of `Amounts`. Its GPUs are the cards under every resource name, so they go by none."""
    return "GPUs" if resource == GPU else title_of(resource)


def percent(part: float, whole: float) -> int | None:
    return round(100 * part / whole) if whole else None
