"""The capacity page: totals, a heat map and a table, all of one selection of nodes."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.db.models import QuerySet, Sum
from django.http import HttpResponse
from django.shortcuts import render
from msgspec.structs import replace

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.units import scaled, title_of, unit_of
from koordui.web import charts
from koordui.web.tables import ordered, paged
from noderesources import capacity
from noderesources.amounts import RESOURCES, Amounts, Totals
from noderesources.engine.derivation import version_note
from noderesources.filters import ORDERINGS
from noderesources.models import Node, NodeLabel, NodeWrite
from noderesources.views import heat_map
from noderesources.views.selection import percent, select

MAX_GROUPS = 12
_COLOURS = {"physical": 6, "allocatable": 3, "requested": 1, "used": 2}
_TABLE_FIGURES = (
    *("cpu", "cpu_requested", "cpu_used", "memory", "memory_requested", "memory_used"),
    *("mid_cpu", "mid_memory", "batch_cpu", "batch_memory", "gpu", "gpu_requested"),
)


class TotalsRow(NamedTuple):
    """A row of the totals, and a group of bars."""

    title: str
    resource: str
    totals: Totals
    href: str = ""

    @property
    def amounts(self) -> list[int | None]:
        return [self.totals.on_nodes().shown(part, self.resource) for part in Amounts.__struct_fields__]

    @property
    def unwritten(self) -> int | None:
        """What the policy gives, if the Nodes have something else."""
        given = self.totals.allocatable.get(self.resource, 0)
        return None if self.totals.stored.get(self.resource, given) == given else given


@cluster_page(Role.VIEWER)
def nodes(request: ClusterRequest) -> HttpResponse:
    cluster = request.cluster
    selected, context = select(request)
    keys = list(NodeLabel.objects.filter(cluster=cluster).order_by("key").values_list("key", flat=True).distinct())
    key = asked if (asked := request.GET.get("group", "")) in keys else ""
    column = asked if (asked := request.GET.get("resource", "")) in RESOURCES else "cpu"
    measure = heat_map.MEASURES.get(request.GET.get("measure", ""), heat_map.MEASURES["cpu_used"])
    totals = capacity.totals(cluster)
    if not capacity.is_unwritten(cluster):
        totals = replace(totals, stored={})
    if key:
        context |= _by_label(request, selected, key, column)
    else:
        summed = totals
        if context["filtered"]:
            summed = capacity.read_totals(selected.aggregate(**capacity.SUMS, **_stored_sums(cluster)))
        context |= _by_resource(summed) | {"summed": summed}
    context |= {
        "totals": totals,
        "unwritten": totals.on_nodes().allocatable != totals.allocatable,
        "note": version_note(cluster.setup),
        "keys": keys,
        "group": key,
        "titles": {column: title_of(resource) for column, resource in RESOURCES.items()},
        "column": column,
        "measures": heat_map.MEASURES.values(),
        "measure": measure,
        "bands": heat_map.bands(cluster, selected, measure, key),
        **_table(request, selected),
    }
    return render(request, "noderesources/capacity.html", context)


def _stored_sums(cluster: Cluster) -> dict[str, Sum]:
    """What the policy gives is on offer only if something writes it. Otherwise the Nodes' own amounts count."""
    return capacity.STORED_SUMS if capacity.is_unwritten(cluster) else {}


def _by_resource(totals: Totals) -> dict[str, object]:
    lines = [TotalsRow(title_of(resource), resource, totals) for resource in RESOURCES.values()]
    offered = totals.on_nodes().allocatable
    shares = {
        part: [percent(getattr(totals, part).get(r, 0), offered.get(r, 0)) or None for r in RESOURCES.values()]
        for part in ("requested", "used")
    }
    return {"lines": lines, "figure": _bars(lines, shares, "% of allocatable")}


def _by_label(request: ClusterRequest, selected: QuerySet[Node], key: str, column: str) -> dict[str, object]:
    resource = RESOURCES[column]
    groups = list(
        capacity.grouped(request.cluster, selected, key).annotate(**_stored_sums(request.cluster))[: MAX_GROUPS + 1]
    )
    lines = [
        TotalsRow(
            heat_map.group_title(group["value"]),
            resource,
            capacity.read_totals(group),
            _narrowed(request, key, group["value"]),
        )
        for group in groups[:MAX_GROUPS]
    ]
    series: dict[str, list[Any]] = {
        part: [None if amount is None else round(scaled(amount, resource), 1) for amount in amounts]
        for part, *amounts in zip(Amounts.__struct_fields__, *(line.amounts for line in lines), strict=True)
        if any(amount is not None for amount in amounts)
    }
    return {"lines": lines, "more": len(groups) > MAX_GROUPS, "figure": _bars(lines, series, unit_of(resource))}


def _narrowed(request: ClusterRequest, key: str, value: str | None) -> str:
    terms = request.GET.get("selector"), f"!{key}" if value is None else f"{key}={value}"
    kept = {name: text for name, text in request.GET.items() if name not in ("page", "group")}
    return "?" + urlencode(kept | {"selector": ",".join(filter(None, terms))})


def _bars(lines: list[TotalsRow], series: dict[str, list[Any]], unit: str) -> charts.Figure:
    traces = [
        {
            "type": "bar",
            "name": part.capitalize(),
            "orientation": "h",
            "y": [charts.text(line.title) for line in lines],
            "x": values,
            "customdata": [{"href": line.href} for line in lines],
            "marker": {"color": f"var(--series-{_COLOURS[part]})"},
            "hovertemplate": f"%{{y}}<br>{part.capitalize()}: %{{x:,}} {unit}<extra></extra>",
        }
        for part, values in series.items()
    ]
    axes: dict[str, Any] = {
        "yaxis": {"type": "category", "autorange": "reversed", "ticksuffix": " ", "fixedrange": True},
        "xaxis": {"title": {"text": unit, "font": {"size": 12}}, "rangemode": "tozero", "fixedrange": True},
    }
    return charts.figure(*traces, height=max(34 * len(lines) + 30, 200), showlegend=True, bargap=0.3, **axes)


def _table(request: ClusterRequest, selected: QuerySet[Node]) -> dict[str, object]:
    columns = ("name", "state", "agrees", "ready", "cordoned", "pods", "gpu_unhealthy", *_TABLE_FIGURES)
    page = paged(request, ordered(request, selected, ORDERINGS, "name").values(*columns))
    rows = [row | {"cells": [_cell(row, column) for column in _TABLE_FIGURES]} for row in page]
    failing = NodeWrite.objects.filter(cluster=request.cluster, name__in=[row["name"] for row in rows])
    return {"page": page, "rows": rows, "failing": set(failing.exclude(error="").values_list("name", flat=True))}


def _cell(row: dict[str, Any], column: str) -> str:
    """A dash stands for what is not offered or not measured, which zero is."""
    value = row[column]
    if column.startswith(("mid", "batch")):
        known = value or row["state"] == Node.State.ACTIVE
    else:
        known = value or not (column.endswith("_used") or (column.startswith("gpu") and not row["gpu"]))
    return f"{value:,.1f}".removesuffix(".0") if known else "–"
