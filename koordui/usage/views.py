"""The usage report page, the Usage tab of a quota, and the overview's chart of capacity."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import QuotaIdentity, Role
from koordui.audit.history import entries_of_quota
from koordui.audit.models import AuditEntry
from koordui.core.units import unit_of
from koordui.usage import charts
from koordui.usage.forms import TimelineForm, UsagePageForm
from koordui.usage.sampling import CAPACITY
from koordui.usage.timelines import SPANS
from koordui.web.forms import form_problems
from koordui.web.tables import paged
from quotas.scope import QuotaScope


def _timeline_context(
    request: ClusterRequest, key: str, measures: tuple[charts.Measure, ...], changes: QuerySet[AuditEntry]
) -> dict[str, Any]:
    """The context of ``usage/parts/timeline.html``."""
    form = TimelineForm(request.GET)
    form.full_clean()
    timeline = form.timeline(request.cluster, key)
    changes = changes.filter(request.access.within(Role.VIEWER, request.cluster, "scope"), cluster=request.cluster.name)
    figure = charts.figure(timeline, measures, changes) if any(point.averages for point in timeline.points) else None
    return {"timeline": timeline, "figure": figure, "span": form.cleaned_data["span"], "spans": list(SPANS)}


def capacity_history(request: ClusterRequest) -> dict[str, Any]:
    policies = AuditEntry.objects.filter(action__in=("policy.create", "policy.update", "policy.delete"))
    return _timeline_context(request, CAPACITY, charts.CLUSTER_MEASURES, policies)


@cluster_page()
def quota_usage(request: ClusterRequest, name: str) -> HttpResponse:
    quota = QuotaScope(request.access, request.cluster).quota(name)
    identity = QuotaIdentity.of(request.cluster, name)
    context = _timeline_context(
        request, identity.key, charts.QUOTA_MEASURES, AuditEntry.objects.filter(entries_of_quota(identity))
    )
    return render(request, "usage/quota.html", context | {"quota": quota})


@cluster_page()
def usage(request: ClusterRequest) -> HttpResponseBase:
    form = UsagePageForm(request.GET)
    if problems := form_problems(form):
        return render(request, "usage/report.html", {"form": form, "problems": problems})
    report = form.report(request.access, request.cluster)
    if form.cleaned_data["csv"]:
        return report.csv_download(request.cluster)
    page = paged(request, report.rows)
    context = {
        "form": form,
        "query": form.cleaned_data,
        "report": report,
        "page": page,
        "unit": unit_of(form.cleaned_data["resource"]).removesuffix("s"),
        "most_used": max((row.used for row in page), default=0),
    }
    return render(request, "usage/report.html", context)
