"""The list of a cluster's pods, and the Pods tab of a quota's page."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.core.units import by_importance
from koordui.web.tables import ordered, paged
from quotas.engine.records import ROOT
from quotas.filters import PodFilter
from quotas.scope import QuotaScope


@cluster_page()
def cluster_pods(request: ClusterRequest) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    return render(request, "quotas/pods.html", _pod_table(request, scope, ROOT))


@cluster_page()
def quota_pods(request: ClusterRequest, name: str) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    context = {"quota": scope.quota(name), **_pod_table(request, scope, name)}
    return render(request, "quotas/quota_pods.html", context)


def _pod_table(request: ClusterRequest, scope: QuotaScope, subtree: str) -> dict[str, Any]:
    filters = PodFilter(request.GET, scope.pods(subtree), request=request)
    ids = ordered(request, filters.qs, ("key", "node"), "key").values_list("pk", flat=True)
    page = paged(request, filters.sort_last(ids, subtree))
    rows = scope.pod_details(list(page))
    return {
        "filters": filters.applied,
        "page": page,
        "rows": rows,
        "resources": by_importance({resource for row in rows for resource in row.request}),
        "linkable": scope.linkable(row.quota for row in rows),
    }
