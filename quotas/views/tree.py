"""The quota tree page. The URL says which rows are expanded, and the server sends only those."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import HttpResponse, QueryDict
from django.shortcuts import render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.web.tables import paged
from quotas.engine.records import ROOT
from quotas.filters import STATES, QuotaFilter
from quotas.scope import QuotaScope
from quotas.views.tree_chart import MEASURES, icicle
from quotas.views.tree_outline import Outline

PAGE_SIZE = 100
_MAX_TOGGLED = 40


class ResourceForm(forms.Form):
    """Which resource a page shows."""

    resource = forms.CharField(required=False)

    def value(self, name: str) -> Any:
        """A value that is not valid counts as not given."""
        self.is_valid()
        return self.cleaned_data.get(name, "")

    def resource_among(self, resources: Sequence[str]) -> str:
        return self.value("resource") if self.value("resource") in resources else next(iter(resources), "cpu")


class TreeOptionsForm(ResourceForm):
    """How the tree is displayed. `QuotaFilter` decides which quotas match."""

    root = forms.CharField(required=False)
    measure = forms.ChoiceField(choices=[(measure, measure) for measure in MEASURES], required=False)
    expand = forms.ChoiceField(choices=[("all", "Expand all"), ("none", "Collapse all")], required=False)
    toggle = forms.CharField(required=False)

    def clean_toggle(self) -> list[str]:
        """The parents that the user expanded or collapsed. The oldest are dropped, to keep the URL short."""
        return [name for name in self.cleaned_data["toggle"].split(",") if name][-_MAX_TOGGLED:]

    def query_that_toggles(self, name: str) -> str:
        toggled, query = self.value("toggle"), QueryDict(mutable=True)
        query.update(self.data)
        query["toggle"] = ",".join(
            [other for other in toggled if other != name] if name in toggled else [*toggled, name]
        )
        return query.urlencode(safe=",")


def table_rows(scope: QuotaScope, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each name, the ``quota`` and the number of ``blocked_pods``, as a table of quotas shows them."""
    blocked_pods = scope.pending_workloads().filter(quota__in=names).blocked_pods_by_quota()
    quotas = scope.quotas().filter(name__in=names).defer("rest_json", "defects", "budgets").prefetch_related("cluster")
    return {quota.name: {"quota": quota, "blocked_pods": blocked_pods.get(quota.name, 0)} for quota in quotas}


@cluster_page()
def tree(request: ClusterRequest) -> HttpResponse:
    access, cluster, options = request.access, request.cluster, TreeOptionsForm(request.GET)
    scope = QuotaScope(access, cluster)
    root = None if options.value("root") in ("", ROOT) else scope.quota(options.value("root"))
    quotas = scope.quotas().subtree(root.name) if root else scope.quotas()
    outline, filters = Outline(quotas), QuotaFilter(request.GET, quotas, request=request)
    if filters.applied:
        rows = outline.matching_rows(set(filters.qs.values_list("name", flat=True)))
    else:
        rows = outline.rows(options.value("expand"), options.value("toggle"))
    page = paged(request, rows, PAGE_SIZE)
    stored = table_rows(scope, [row.name for row in page])
    resources = outline.resources()
    resource, measure = options.resource_among(resources), options.value("measure") or MEASURES[0]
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
        "may_create": access.has(Role.EDITOR, cluster) or access.subtrees(Role.EDITOR, cluster),
        "may_rebalance": root.is_parent and scope.may_edit(root) if root else access.has(Role.EDITOR, cluster),
        "rebalanced": root.name if root else ROOT,
    }
    return render(request, "quotas/tree.html", context)
