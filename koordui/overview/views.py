from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db.models import Count, Q, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from koordui.accounts.access import access_of
from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.context_processors import navigation
from koordui.accounts.models import Grant, Role
from koordui.changes.permissions import visible_changes
from koordui.overview.findings import ranked
from koordui.overview.search import find_by_name
from koordui.usage.views import capacity_history
from noderesources.amounts import RESOURCES, CapacityTotals
from noderesources.models import ClusterCapacity
from quotas.engine.records import ROOT
from quotas.scope import QuotaScope


class Gauge(NamedTuple):
    resource: str
    whole: int
    requested: int
    used: int | None
    """None unless it is measured."""


def home(request: HttpRequest) -> HttpResponse:
    if cluster := navigation(request)["cluster"]:
        return redirect("overview", cluster.name)
    lapsed = Grant.objects.held_by(access_of(request).user).lapsed().order_by("replaced", "within")
    return render(request, "overview/no_cluster.html", {"lapsed": lapsed})


@cluster_page()
def overview(request: ClusterRequest) -> HttpResponse:
    access, cluster = request.access, request.cluster
    scope = QuotaScope(access, cluster)
    quotas, waiting = scope.quotas(), scope.pending_workloads()
    context: dict[str, Any] = {}
    if scope.whole:
        totals = ClusterCapacity.objects.totals(cluster).offered()
        context = {"totals": totals, "gauges": list(_gauges(totals)), **capacity_history(request)}
    else:
        context["own_quotas"] = quotas.filter(name__in=access.subtrees(Role.VIEWER, cluster)).order_by("name")
    context |= {
        "findings": ranked(access, cluster),
        "quotas": quotas.exclude(name=ROOT).aggregate(
            count=Count("*"), borrowers=Count("borrowing", filter=Q(borrowing=True))
        ),
        "pending": waiting.aggregate(
            count=Sum("pod_count", default=0), refused=Sum("pod_count", filter=Q(admitted=False), default=0)
        ),
        "changes": visible_changes(access, cluster).order_by("-pk")[:6],
    }
    return render(request, "overview/overview.html", context)


def _gauges(totals: CapacityTotals) -> Iterator[Gauge]:
    for resource in RESOURCES.values():
        whole, requested = totals.allocatable.get(resource, 0), totals.requested.get(resource, 0)
        if whole or requested:
            yield Gauge(resource, whole, requested, totals.amount("used", resource))


@cluster_page()
def status(request: ClusterRequest) -> HttpResponse:
    """What an open page polls: how the cluster stands, and whether its figures have moved."""
    return render(request, "overview/status.html")


@cluster_page()
def search(request: ClusterRequest) -> HttpResponse:
    text, as_typed = request.GET.get("q", ""), bool(request.headers.get("HX-Request"))
    context = {"text": text, "hits": find_by_name(request.access, request.cluster, text, 5 if as_typed else 25)}
    return render(request, "overview/search_popup.html" if as_typed else "overview/search.html", context)
