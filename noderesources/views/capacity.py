"""The capacity page. Its totals, heat map and table all show the same selection of nodes."""

from typing import Any, NamedTuple

from django.http import HttpResponse
from django.shortcuts import render
from msgspec.structs import replace

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.core.units import scaled, unit_of
from koordui.web import charts
from koordui.web.tables import ordered, paged
from noderesources.engine.totals import RESOURCES, Amounts, CapacityTotals, percent, total_title
from noderesources.filters import ORDERINGS, GroupedNodeFilter
from noderesources.forms.capacity import CapacityDisplayForm, HeatMeasure
from noderesources.models import ClusterCapacity, Node, NodeLabel, NodeQuerySet, NodeWrite, label_value
from noderesources.reconcile.control_mode import nothing_writes_nodes

MAX_GROUPS = 12
_COLOURS = {"physical": 6, "allocatable": 3, "requested": 1, "used": 2}
_TABLE_AMOUNTS = (
    *("cpu", "cpu_requested", "cpu_used", "memory", "memory_requested", "memory_used"),
    *("mid_cpu", "mid_memory", "batch_cpu", "batch_memory", "gpu", "gpu_requested"),
)


class TotalsRow(NamedTuple):
    """A row of the table of totals, which is also a group of bars in the chart."""

    title: str
    resource: str
    totals: CapacityTotals
    href: str = ""

    @property
    def amounts(self) -> list[int | None]:
        return [self.totals.offered().amount(field, self.resource) for field in Amounts.__struct_fields__]

    @property
    def by_policy(self) -> int | None:
        """The amount that the policy would give, if the Nodes have a different one."""
        amount = self.totals.allocatable.get(self.resource, 0)
        return None if self.totals.stored.get(self.resource, amount) == amount else amount


@cluster_page(Role.VIEWER)
def capacity(request: ClusterRequest) -> HttpResponse:
    cluster = request.cluster
    filters, display = GroupedNodeFilter.for_page(request), CapacityDisplayForm(request.GET)
    nodes, key = filters.nodes, filters.label_key
    resource, measure = display.choices()
    # If nothing writes the policy's mid and batch to the Nodes, the totals show what the Nodes really have.
    stored = nothing_writes_nodes(cluster)
    totals = ClusterCapacity.objects.totals(cluster)
    if not stored:
        totals = replace(totals, stored={})
    if key:
        context = _totals_by_label(filters, resource, stored)
    else:
        context = _totals_by_resource(CapacityTotals.from_sums(nodes.sums(stored)) if filters.is_filtered else totals)
    label_keys = NodeLabel.objects.filter(cluster=cluster).values_list("key", flat=True).distinct()
    context |= {
        "filters": filters,
        "display": display,
        "resource": resource,
        "label_keys": sorted({*label_keys, key} - {""}),
        "totals": totals,
        "policy_not_written": totals.offered().allocatable != totals.allocatable,
        "heat_map": _heat_map(nodes, measure, key),
        **_node_table(request, nodes),
    }
    return render(request, "noderesources/capacity.html", context)


def _totals_by_resource(totals: CapacityTotals) -> dict[str, object]:
    rows = [TotalsRow(total_title(resource), resource, totals) for resource in RESOURCES.values()]
    offered = totals.offered().allocatable
    series = {
        field: [percent(amounts.get(row.resource, 0), offered.get(row.resource, 0)) or None for row in rows]
        for field, amounts in (("requested", totals.requested), ("used", totals.used))
    }
    return {"totals_rows": rows, "selected_totals": totals, "bar_chart": _bar_chart(rows, series, "% of allocatable")}


def _totals_by_label(filters: GroupedNodeFilter, resource: str, stored: bool) -> dict[str, object]:
    groups = list(filters.nodes.sums_by_label(filters.label_key, stored)[: MAX_GROUPS + 1])
    rows = [_group_row(filters, resource, sums) for sums in groups[:MAX_GROUPS]]
    series: dict[str, list[Any]] = {
        field: [None if amount is None else round(scaled(amount, resource), 1) for amount in amounts]
        for field, *amounts in zip(Amounts.__struct_fields__, *(row.amounts for row in rows), strict=True)
        if any(amount is not None for amount in amounts)
    }
    chart = _bar_chart(rows, series, unit_of(resource))
    return {"totals_rows": rows, "has_more_groups": len(groups) > MAX_GROUPS, "bar_chart": chart}


def _group_title(value: str | None) -> str:
    return "(no such label)" if value is None else value or "(empty)"


def _group_row(filters: GroupedNodeFilter, resource: str, sums: dict[str, Any]) -> TotalsRow:
    """Its link leads to this page, narrowed to the nodes of the group."""
    key, value = filters.label_key, sums["value"]
    terms = filters.form["selector"].data, f"!{key}" if value is None else f"{key}={value}"
    href = filters.query_string(group="", selector=",".join(filter(None, terms)))
    return TotalsRow(_group_title(value), resource, CapacityTotals.from_sums(sums), href)


def _bar_chart(rows: list[TotalsRow], series: dict[str, list[Any]], unit: str) -> charts.Figure:
    traces = [
        {
            "type": "bar",
            "name": field.capitalize(),
            "orientation": "h",
            "y": [charts.text(row.title) for row in rows],
            "x": values,
            "customdata": [{"href": row.href} for row in rows],
            "marker": {"color": f"var(--series-{_COLOURS[field]})"},
            "hovertemplate": f"%{{y}}<br>{field.capitalize()}: %{{x:,}} {unit}<extra></extra>",
        }
        for field, values in series.items()
    ]
    axes: dict[str, Any] = {
        "yaxis": {"type": "category", "autorange": "reversed", "ticksuffix": " ", "fixedrange": True},
        "xaxis": {"title": {"text": unit, "font": {"size": 12}}, "rangemode": "tozero", "fixedrange": True},
    }
    return charts.figure(*traces, height=max(34 * len(rows) + 30, 200), showlegend=True, bargap=0.3, **axes)


def _heat_map(nodes: NodeQuerySet, measure: HeatMeasure, key: str) -> list[dict[str, Any]]:
    """The data for ``heat-map.js``: a band for each large group. Nodes are sorted by name, so cells never move."""
    groups: dict[str | None, dict[str, int | None]] = {}
    rows = nodes.values_list("name", measure.column, measure.whole, label_value(key))
    for name, amount, whole, value in sorted(rows):
        unmeasured = not amount and measure.column.endswith("_used")
        groups.setdefault(value, {})[name] = None if unmeasured else percent(amount, whole)
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    bands = [(_group_title(value) if key else "", cells) for value, cells in largest_first[:MAX_GROUPS]]
    if rest := largest_first[MAX_GROUPS:]:
        bands.append((f"{len(rest):,} other values", dict(cell for _, cells in rest for cell in cells.items())))
    return [{"title": title, "names": list(cells), "values": list(cells.values())} for title, cells in bands]


def _node_table(request: ClusterRequest, nodes: NodeQuerySet) -> dict[str, object]:
    columns = ("name", "state", "agrees", "ready", "cordoned", "pods", "gpu_unhealthy", *_TABLE_AMOUNTS)
    page = paged(request, ordered(request, nodes, ORDERINGS, "name").values(*columns))
    rows = [row | {"cells": [_cell(row, column) for column in _TABLE_AMOUNTS]} for row in page]
    writes = NodeWrite.objects.filter(cluster=request.cluster, name__in=[row["name"] for row in rows])
    return {"page": page, "nodes": rows, "failed_writes": set(writes.exclude(error="").values_list("name", flat=True))}


def _cell(row: dict[str, Any], column: str) -> str:
    """A resource that the node does not offer, or usage that is not measured, shows as a dash rather than as zero."""
    value = row[column]
    if column.startswith(("mid", "batch")):
        known = value or row["state"] == Node.State.ACTIVE
    else:
        known = value or not (column.endswith("_used") or (column.startswith("gpu") and not row["gpu"]))
    return f"{value:,.1f}".removesuffix(".0") if known else "–"
