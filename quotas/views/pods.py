"""Lists of pods."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.core.units import by_importance
from koordui.web.tables import ordered, paged
from quotas.reading.pods import placed
from quotas.scope import QuotaScope, named, on_node


@cluster_page()
def cluster_pods(request: ClusterRequest) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    return render(request, "quotas/pods.html", _listed(request, scope, scope.pods()))


@cluster_page()
def quota_pods(request: ClusterRequest, name: str) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    row = scope.quota(name)
    rows = scope.pods_below(row)
    return render(request, "quotas/quota_pods.html", {"quota": row, **_listed(request, scope, rows)})


def _listed(request: ClusterRequest, scope: QuotaScope, rows: QuerySet[Any]) -> dict[str, Any]:
    if search := request.GET.get("search", "").strip():
        rows = rows.filter(named(search))
    if namespace := request.GET.get("namespace"):
        rows = rows.filter(namespace=namespace)
    if request.GET.get("pending"):
        rows = rows.filter(on_node(request.cluster, ""))
    page = paged(request, ordered(request, rows, ("key", "node"), "key").values_list("pk", flat=True))
    shown = placed(scope, list(page))
    resources = by_importance({resource for each in shown for resource in each.request})
    return {"page": page, "pods": shown, "resources": resources, "linked": scope.linked(each.quota for each in shown)}
