"""The list of a cluster's evictions, and the Evictions tab of a quota's page."""

from typing import Any

from django.db.models import Count, QuerySet
from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.core.units import by_importance
from koordui.web.tables import ordered, paged
from noderesources.engine.cards import GPU_ALIASES
from quotas.engine.evictions import CAUSES
from quotas.evictions import retention
from quotas.evictions.models import Eviction
from quotas.evictions.reading import NEWEST_FIRST, EvictionFilter, eviction_details, in_subtree
from quotas.scope import QuotaScope


@cluster_page()
def cluster_evictions(request: ClusterRequest) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    return render(request, "quotas/evictions.html", _eviction_table(request, scope, scope.evictions()))


@cluster_page()
def quota_evictions(request: ClusterRequest, name: str) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    quota = scope.quota(name)
    table = _eviction_table(request, scope, scope.evictions().filter(in_subtree(scope, name)))
    return render(request, "quotas/quota_evictions.html", {"quota": quota, **table})


def _eviction_table(request: ClusterRequest, scope: QuotaScope, evictions: QuerySet[Eviction]) -> dict[str, Any]:
    filters = EvictionFilter(request.GET, evictions, request=request)
    page = paged(request, ordered(request, filters.qs, ("time",), *NEWEST_FIRST).values_list("pk", flat=True))
    rows = eviction_details(scope, list(page))
    of_any_cause = EvictionFilter(filters.applied | {"cause": ""}, evictions, request=request).qs
    counts = dict(of_any_cause.values_list("cause").annotate(Count("pk")))
    return {
        "filters": filters.applied,
        "page": page,
        "rows": rows,
        "causes": CAUSES,
        "counts": counts,
        "total": sum(counts.values()),
        # GPUs are shown in cards instead.
        "resources": by_importance({name for row in rows for name in row.held} - GPU_ALIASES),
        "kept_days": retention.KEPT_FOR.days,
    }
