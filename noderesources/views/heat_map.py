"""The heat map's data. The browser draws the cells."""

from typing import Any, NamedTuple

from django.db.models import QuerySet

from koordui.cluster.models import Cluster
from noderesources.capacity import label_value
from noderesources.models import Node
from noderesources.views.selection import percent

MAX_BANDS = 12


class HeatMeasure(NamedTuple):
    label: str
    part: str
    whole: str
    needs_metrics: bool = False


MEASURES = {
    "cpu_used": HeatMeasure("CPU used, of physical", "cpu_used", "cpu_physical", True),
    "cpu_requested": HeatMeasure("CPU requested, of allocatable", "cpu_requested", "cpu"),
    "memory_used": HeatMeasure("Memory used, of physical", "memory_used", "memory_physical", True),
    "memory_requested": HeatMeasure("Memory requested, of allocatable", "memory_requested", "memory"),
    "mid_cpu": HeatMeasure("Mid CPU offered, of physical", "mid_cpu", "cpu_physical"),
    "mid_memory": HeatMeasure("Mid memory offered, of physical", "mid_memory", "memory_physical"),
    "batch_cpu": HeatMeasure("Batch CPU offered, of physical", "batch_cpu", "cpu_physical"),
    "batch_memory": HeatMeasure("Batch memory offered, of physical", "batch_memory", "memory_physical"),
    "batch_cpu_requested": HeatMeasure("Batch CPU requested, of offered", "batch_cpu_requested", "batch_cpu"),
    "gpu_requested": HeatMeasure("GPUs requested, of healthy", "gpu_requested", "gpu"),
}


def bands(cluster: Cluster, nodes: QuerySet[Node], measure: HeatMeasure, key: str) -> list[dict[str, Any]]:
    """A band for each of the label's commonest values. Cells go by name, so they keep their places."""
    groups: dict[str | None, dict[str, int | None]] = {}
    rows = nodes.values_list("name", measure.part, measure.whole, label_value(cluster, key))
    for name, part, whole, value in sorted(rows):
        groups.setdefault(value, {})[name] = percent(part, whole) if part or not measure.needs_metrics else None
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    titled = [(group_title(value) if key else "", cells) for value, cells in ranked[:MAX_BANDS]]
    if rest := ranked[MAX_BANDS:]:
        titled.append((f"{len(rest):,} other values", {n: v for _, cells in rest for n, v in cells.items()}))
    return [{"title": title, "names": list(cells), "values": list(cells.values())} for title, cells in titled]


def group_title(value: str | None) -> str:
    return "(no such label)" if value is None else value or "(empty)"
