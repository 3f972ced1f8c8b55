"""The Overview, "Why this runtime" and History tabs of a quota's page."""

from collections.abc import Iterator
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.audit.views import object_history
from koordui.core.resources import GPU_MODEL_PREFIX
from koordui.core.units import by_importance
from koordui.web.tables import paged
from quotas import gpu_findings
from quotas.engine import conditions
from quotas.forms.tree import ResourceForm
from quotas.models import Quota
from quotas.scope import QuotaScope
from quotas.views.tree import table_rows

_CHILDREN_PER_PAGE = 25


@cluster_page()
def overview(request: ClusterRequest, name: str) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    quota = scope.quota(name)
    child_names = scope.quotas().filter(parent=name).order_by("name").values_list("name", flat=True)
    page = paged(request, child_names, _CHILDREN_PER_PAGE)
    children = table_rows(scope, list(page))
    owed = scope.owed(name)
    holders = [holder.quota for holder in owed.owed.holders] if owed else []
    context = {
        "quota": quota,
        **_resource_choice(request, quota),
        "linkable": scope.linkable([quota.parent, *holders]),
        "owed": owed,
        "held_shares": scope.held_shares(quota),
        "defects": scope.redact(quota.defects),
        **gpu_findings.page_context(scope, name),
        "mismatched_resources": by_importance(conditions.runtime_mismatches(quota.status)),
        "other_budgets": [budget for budget in quota.budgets if not budget.resource.startswith(GPU_MODEL_PREFIX)],
        "non_preemptible": list(_non_preemptible(quota)),
        "blocked_workloads": scope.pending_workloads().filter(scope.in_subtree(name), admitted=False).count(),
        "page": page,
        "children": [children[child] for child in sorted(children)],
        "revoked_pods": scope.revoked_pods(quota) if quota.over else [],
    }
    return render(request, "quotas/overview.html", context)


@cluster_page()
def runtime(request: ClusterRequest, name: str) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    quota = scope.quota(name)
    context = _resource_choice(request, quota)
    steps = scope.derivation(quota).get(context["resource"], [])
    return render(request, "quotas/runtime.html", context | {"quota": quota, "steps": steps})


@cluster_page()
def history(request: ClusterRequest, name: str) -> HttpResponse:
    quota = QuotaScope(request.access, request.cluster).quota(name)
    return render(request, "quotas/history.html", {"quota": quota, **object_history(request, "quota", name)})


def _resource_choice(request: ClusterRequest, quota: Quota) -> dict[str, Any]:
    resources = by_importance(quota.max or quota.used)
    return {"resources": resources, "resource": ResourceForm(request.GET).resource_among(resources)}


def _non_preemptible(quota: Quota) -> Iterator[dict[str, Any]]:
    """One row for each resource that the quota's non-preemptible pods request."""
    for resource in by_importance(quota.status.non_preemptible_request):
        if request := quota.status.non_preemptible_request[resource]:
            yield {
                "resource": resource,
                "request": request,
                "used": quota.status.non_preemptible_used.get(resource, 0),
                "min": quota.min.get(resource),
                "above_min": max(request - quota.min.get(resource, request), 0),
            }
