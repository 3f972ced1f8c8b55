"""The quota tree page. The URL says which rows are expanded, and the server sends only those."""

from collections.abc import Sequence
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.web.tables import paged
from quotas.engine.records import ROOT
from quotas.filters import STATES, QuotaFilter
from quotas.forms.tree import MEASURES, TreeOptionsForm
from quotas.scope import QuotaScope
from quotas.views.tree_chart import icicle
from quotas.views.tree_outline import Outline

PAGE_SIZE = 100


def table_rows(scope: QuotaScope, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each name, the ``quota`` and the number of ``blocked_pods``, as a table of quotas shows them."""
    blocked_pods = scope.pending_workloads().filter(quota__in=names).blocked_pods_by_quota()
    quotas = scope.quotas().filter(name__in=names).defer("rest_json", "defects", "budgets").prefetch_related("cluster")
    owed = {details.owed.quota: details.owed.amounts for details in scope.all_owed(names)}
    for quota in quotas:
        quota.owed = owed.get(quota.name, {})
    return {quota.name: {"quota": quota, "blocked_pods": blocked_pods.get(quota.name, 0)} for quota in quotas}


@cluster_page()
def tree(request: ClusterRequest) -> HttpResponse:
    access, cluster, options = request.access, request.cluster, TreeOptionsForm(request.GET)
    scope = QuotaScope(access, cluster)
    root = None if options.value("root") in ("", ROOT) else scope.quota(options.value("root"))
    quotas = scope.quotas().subtree(root.name) if root else scope.quotas()
    outline, filters = Outline(quotas), QuotaFilter(request.GET, quotas, request=request)
    page = paged(request, outline.rows_for(filters, options), PAGE_SIZE)
    stored = table_rows(scope, [row.name for row in page])
    resources = outline.resources()
    resource, measure = options.resource_among(outline.default_resources()), options.value("measure") or MEASURES[0]
    context = {
        "root": root,
        "total": len(outline.sizes),
        "filters": filters.applied,
        "states": [(state, STATES[state], count) for state, count in quotas.count_by_state(*STATES).items()],
        "page": page,
        "rows": [
            stored[row.name] | {"outline": row, "toggle": row.child_count and options.query_that_toggles(row.name)}
            for row in page
            if row.name in stored
        ],
        "resources": resources,
        "resource": resource,
        "measures": MEASURES,
        "measure": measure,
        "chart": icicle(outline, cluster.name, resource, measure),
        "may_create": access.has_anywhere(Role.EDITOR, cluster),
        "may_rebalance": root.is_parent and scope.may_edit(root) if root else access.has(Role.EDITOR, cluster),
        "rebalanced": root.name if root else ROOT,
    }
    return render(request, "quotas/tree.html", context)
