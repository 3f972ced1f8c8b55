from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from rest_framework.exceptions import ValidationError

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import QuotaIdentity, Role
from koordui.audit.history import entries_of_quota
from koordui.audit.models import AuditEntry
from koordui.core.units import unit_of
from koordui.usage import charts
from koordui.usage.forms import ReportQuery, as_csv, run_report, valid
from koordui.usage.reports import SPANS, timeline
from koordui.usage.sampling import CAPACITY
from koordui.web.errors import problems_of
from koordui.web.tables import paged
from quotas.scope import QuotaScope


def _history(
    request: ClusterRequest, key: str, measures: tuple[charts.Measure, ...], changes: QuerySet[AuditEntry]
) -> dict[str, Any]:
    """The context of ``usage/timeline.html``."""
    span = request.GET["span"] if request.GET.get("span") in SPANS else "1h"
    found = timeline(request.cluster, key, request.GET.get("resource", "cpu"), SPANS[span])
    changes = changes.filter(request.access.within(Role.VIEWER, request.cluster, "scope"), cluster=request.cluster.name)
    figure = charts.figure(found, measures, changes) if any(point.averages for point in found.points) else None
    return {"timeline": found, "figure": figure, "span": span, "spans": list(SPANS)}


def capacity_history(request: ClusterRequest) -> dict[str, Any]:
    policies = AuditEntry.objects.filter(action__in=("policy.create", "policy.update", "policy.delete"))
    return _history(request, CAPACITY, charts.CLUSTER, policies)


@cluster_page()
def quota_usage(request: ClusterRequest, name: str) -> HttpResponse:
    quota = QuotaScope(request.access, request.cluster).quota(name)
    identity = QuotaIdentity.of(request.cluster, name)
    context = _history(request, identity.key, charts.QUOTA, AuditEntry.objects.filter(entries_of_quota(identity)))
    return render(request, "usage/quota.html", context | {"quota": quota})


@cluster_page()
def usage(request: ClusterRequest) -> HttpResponseBase:
    try:
        query = valid(ReportQuery, request.GET, resource="cpu")
    except ValidationError as error:
        return render(request, "usage/report.html", {"problems": problems_of(error)})
    found = run_report(request.access, request.cluster, query)
    if "csv" in request.GET:
        return as_csv(request.cluster, query, found)
    page = paged(request, found.lines)
    context = {"query": query, "report": found, "page": page, "unit": unit_of(query["resource"]).removesuffix("s")}
    return render(request, "usage/report.html", context | {"most": max((line.used for line in page), default=0)})
