"""The quota tree. The server sends only the rows in view, and the URL says which those are."""

from typing import Any

from django.db.models import Count, Sum
from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.web.tables import paged
from quotas.engine.records import ROOT
from quotas.filters import STATES, in_state
from quotas.scope import QuotaScope
from quotas.views.tree_chart import MEASURES, icicle
from quotas.views.tree_outline import Line, Outline

PAGE_SIZE = 100
_MOST_TOGGLED = 40
"""The oldest are forgotten, to keep the URL short."""


def chosen(request: ClusterRequest, parameter: str, choices: Any, default: str = "") -> str:
    value = request.GET.get(parameter, "")
    return value if value in choices else default


def table_rows(scope: QuotaScope, names: list[str]) -> dict[str, dict[str, Any]]:
    """What ``quotas/figure_cells.html`` needs, by quota."""
    refused = scope.pending_workloads().filter(admitted=False, quota__in=names)
    blocked = dict(refused.values_list("quota").annotate(Sum("pod_count")))
    rows = scope.quotas().filter(name__in=names).defer("rest_json", "defects", "budgets")
    return {row.name: {"row": row, "blocked": blocked.get(row.name, 0)} for row in rows}


@cluster_page()
def tree(request: ClusterRequest) -> HttpResponse:
    scope, cluster = QuotaScope(request.access, request.cluster), request.cluster
    root = scope.quota(request.GET["root"]) if request.GET.get("root", ROOT) not in ("", ROOT) else None
    rows = scope.subtree(root.name) if root else scope.quotas()
    outline = Outline(rows)
    resources = outline.resources()
    resource = chosen(request, "resource", resources, resources[0] if resources else "cpu")
    measure, state = chosen(request, "measure", MEASURES, MEASURES[0]), chosen(request, "state", STATES)
    search = request.GET.get("search", "").strip().lower()
    matches = {name for name in outline.sizes if search in name} if search or state else None
    if matches and state:
        matches &= set(rows.filter(in_state(cluster, state)).values_list("name", flat=True))
    toggled = request.GET.get("toggle", "").split(",")[-_MOST_TOGGLED:]
    expand = chosen(request, "expand", ("all", "none"), "" if matches is None else "all")
    levels = {"all": len(outline.sizes), "none": 0, "": outline.open_levels()}[expand]
    page = paged(request, outline.lines(levels, toggled, matches), PAGE_SIZE)
    stored = table_rows(scope, [line.name for line in page])
    counts = rows.aggregate(**{f"{key}_count": Count("pk", filter=in_state(cluster, key)) for key in STATES})
    context = {
        "root": root,
        "total": len(outline.sizes),
        "matches": matches,
        "page": page,
        "lines": [_line(request, line, toggled) | stored[line.name] for line in page if line.name in stored],
        "resources": resources,
        "resource": resource,
        "measures": MEASURES,
        "measure": measure,
        "state": state,
        "states": [(key, words, counts[f"{key}_count"]) for key, words in STATES.items()],
        "figure": icicle(outline, cluster.name, resource, measure),
        "may_create": request.access.has(Role.EDITOR, cluster) or request.access.subtrees(Role.EDITOR, cluster),
    }
    return render(request, "quotas/tree.html", context)


def _line(request: ClusterRequest, line: Line, toggled: list[str]) -> dict[str, Any]:
    if not line.children:
        return {"line": line}
    query = request.GET.copy()
    flipped = [name for name in toggled if name and name != line.name]
    query["toggle"] = ",".join(flipped if line.name in toggled else [*flipped, line.name])
    return {"line": line, "toggle": query.urlencode(safe=",")}
