"""One quota, in tabs."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.audit.views import object_history
from koordui.core.units import by_importance
from koordui.web.tables import paged
from quotas.engine import conditions
from quotas.engine.derivation import RuntimeShare
from quotas.models import Quota
from quotas.reading import reasons
from quotas.scope import QuotaScope
from quotas.views.tree import chosen, table_rows

_CHILDREN_A_PAGE = 25


def _open(request: ClusterRequest, name: str) -> tuple[QuotaScope, Quota]:
    scope = QuotaScope(request.access, request.cluster)
    return scope, scope.quota(name)


def _resources(request: ClusterRequest, row: Quota) -> dict[str, Any]:
    resources = by_importance(row.status.quota.max or row.status.used)
    return {"resources": resources, "resource": chosen(request, "resource", resources, next(iter(resources), "cpu"))}


@cluster_page()
def overview(request: ClusterRequest, name: str) -> HttpResponse:
    scope, row = _open(request, name)
    own, setup = row.status, request.cluster.setup
    page = paged(
        request, scope.quotas().filter(parent=name).order_by("name").values_list("name", flat=True), _CHILDREN_A_PAGE
    )
    children = table_rows(scope, list(page))
    context = {
        "quota": row,
        "figures": own,
        **_resources(request, row),
        "has_page": scope.linked([row.parent]),
        "defects": scope.redact(row.defects),
        "disputed": conditions.runtime_mismatches(own),
        "non_preemptible": [
            (resource, asked, max(asked - own.quota.min.get(resource, asked), 0))
            for resource in by_importance(own.non_preemptible_request)
            if (asked := own.non_preemptible_request[resource])
        ],
        "blocked": scope.pending_workloads().filter(scope.below(row), admitted=False).count(),
        "page": page,
        "children": [children[child] for child in sorted(children)],
        "revoking": setup.revoking,
        "victims": reasons.victims(scope, name) if row.over else [],
    }
    return render(request, "quotas/overview.html", context)


@cluster_page()
def runtime(request: ClusterRequest, name: str) -> HttpResponse:
    scope, row = _open(request, name)
    context = _resources(request, row)
    steps: list[RuntimeShare] = reasons.derivation(scope, name).get(context["resource"], [])
    return render(request, "quotas/runtime.html", context | {"quota": row, "steps": steps})


@cluster_page()
def history(request: ClusterRequest, name: str) -> HttpResponse:
    _, row = _open(request, name)
    return render(request, "quotas/history.html", {"quota": row, **object_history(request, "quota", name)})
