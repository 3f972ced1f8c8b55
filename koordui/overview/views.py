from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.db.models import Count, F, Q, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from koordui.accounts.access import access_of
from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.context_processors import navigation
from koordui.accounts.models import Grant, Role
from koordui.changes.permissions import visible_changes
from koordui.cluster.models import Cluster, WatchStatus
from koordui.cluster.watches import SCHEDULER, SLO
from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.problems import Invalid, Problem
from koordui.overview.cluster_settings import SettingsUpdate, plan_update
from koordui.overview.findings import shown_findings
from koordui.overview.forms import SearchForm, SettingsForm
from koordui.overview.search import find_by_name
from koordui.usage.views import capacity_history
from koordui.web.forms import form_problems
from noderesources.engine.totals import RESOURCES, CapacityTotals
from noderesources.models import ClusterCapacity
from quotas.changes.upgrade import preview_upgrade
from quotas.enforcement.findings import GateSummary
from quotas.engine.records import ROOT
from quotas.scope import QuotaScope

_UNCONFIRMED = Problem(
    "unconfirmed",
    "",
    "confirm",
    "Read the harmful effects below and tick the box. They may have changed since you last saw them.",
)


def home(request: HttpRequest) -> HttpResponse:
    if cluster := navigation(request)["cluster"]:
        return redirect("overview", cluster.name)
    lapsed = Grant.objects.held_by(access_of(request).user).lapsed().order_by("replaced", "within")
    return render(request, "overview/no_cluster.html", {"lapsed": lapsed})


@cluster_page()
def overview(request: ClusterRequest) -> HttpResponse:
    access, cluster = request.access, request.cluster
    scope = QuotaScope(access, cluster)
    quotas, pending = scope.quotas(), scope.pending_workloads()
    context: dict[str, Any] = {}
    if scope.whole:
        totals = ClusterCapacity.objects.totals(cluster).offered()
        context = {"totals": totals, "capacity_bars": _capacity_bars(totals), **capacity_history(request)}
    else:
        context["own_quotas"] = quotas.filter(name__in=access.subtrees(Role.VIEWER, cluster)).order_by("name")
    context |= {
        "findings": shown_findings(access, cluster),
        "quotas": quotas.exclude(name=ROOT).aggregate(
            count=Count("*"), borrowers=Count("borrowing", filter=Q(borrowing=True))
        ),
        "pending": pending.aggregate(
            count=Sum("pod_count", default=0),
            waiting=Sum(F("pod_count") - F("starting"), filter=~Q(cause=""), default=0),
        ),
        "changes": visible_changes(access, cluster).order_by("-pk")[:6],
    }
    return render(request, "overview/overview.html", context)


def _capacity_bars(totals: CapacityTotals) -> list[dict[str, Any]]:
    """``used`` is None if no node reports its usage of the resource."""
    return [
        {
            "resource": resource,
            "allocatable": totals.allocatable.get(resource, 0),
            "requested": totals.requested.get(resource, 0),
            "used": totals.amount("used", resource),
        }
        for resource in RESOURCES.values()
        if totals.allocatable.get(resource) or totals.requested.get(resource)
    ]


@cluster_page()
def status(request: ClusterRequest) -> HttpResponse:
    """Open pages poll this for the banners, and for the generation that tells them when to refresh."""
    return render(request, "overview/parts/status.html")


@cluster_page()
def search(request: ClusterRequest) -> HttpResponse:
    """The results of the search box: a popup while the user types, and a page after Enter."""
    form, popup = SearchForm(request.GET), "HX-Request" in request.headers
    scope, limit = QuotaScope(request.access, request.cluster), 5 if popup else 25
    results = find_by_name(scope, form.cleaned_data["q"], limit) if form.is_valid() else {}
    context = {"text": (form["q"].value() or "").strip(), "results": results, "limit": limit}
    return render(request, "overview/parts/search_popup.html" if popup else "overview/search.html", context)


@cluster_page(Role.VIEWER)
def settings(request: ClusterRequest) -> HttpResponse:
    """A setting that makes koordui write to the cluster is previewed before it is saved.

    A GET that asks for such a setting shows that preview, so that the browser can go back to it.
    """
    access, cluster, posted = request.access, request.cluster, request.method == "POST"
    if posted:
        access.require(Role.ADMIN, cluster)
    form = SettingsForm(cluster, request.POST if posted else request.GET, disabled=not access.has(Role.ADMIN, cluster))
    if not form.is_valid() or not (posted or form.changes()):
        return _settings_page(request, form)
    update = plan_update(access, cluster, form.changes())
    if posted and (form.cleaned_data["reviewed"] or not update.needs_review):
        return _save_settings(request, form, update)
    # A preview explains one setting, so a second one must not be saved along with it.
    if update.needs_review and len(update.fields) == 1:
        return _review_page(request, form, update, update.validation.errors)
    return redirect("cluster-settings", cluster.name)


@cluster_page(Role.VIEWER)
def upgrade(request: ClusterRequest) -> HttpResponse:
    cluster, newest = request.cluster, NEWEST_RELEASE.version
    context: dict[str, Any] = {"choices": cluster.config.upgrades, "newest": newest}
    if context["choices"]:
        try:
            context["preview"] = preview_upgrade(cluster, request.GET.get("to") or newest)
        except Invalid as refusal:
            context["errors"] = refusal.problems
    return render(request, "overview/upgrade.html", context)


@cluster_page(Role.ADMIN)
def switch_mode(request: ClusterRequest, mode: Cluster.Mode) -> HttpResponse:
    form = SettingsForm(request.cluster, request.POST)
    if not form.is_valid():
        return _settings_page(request, form)
    update = plan_update(request.access, request.cluster, {"mode": mode.value})
    if request.method == "POST":
        return _save_settings(request, form, update)
    return _review_page(request, form, update, update.validation.errors)


def _save_settings(request: ClusterRequest, form: SettingsForm, update: SettingsUpdate) -> HttpResponse:
    confirmed = form.cleaned_data["confirm"] == update.validation.digest
    try:
        update.save(request.access, confirmed, form.cleaned_data["reason"])
    except Invalid as invalid:
        unconfirmed = invalid.problems == update.validation.harms
        return _review_page(request, form, update, [_UNCONFIRMED] if unconfirmed else invalid.problems)
    messages.success(request, "Saved." if update.fields else "There was nothing to change.")
    return redirect("cluster-settings", request.cluster.name)


def _settings_page(request: ClusterRequest, form: SettingsForm) -> HttpResponse:
    watches = WatchStatus.objects.filter(cluster=request.cluster).order_by("pk")
    located = request.cluster.located
    titles = {SLO.name: located.policies.name, SCHEDULER.name: located.scheduler_config.name}
    rows = [(titles.get(watch.resource, watch.resource), watch) for watch in watches]
    budgets = GateSummary.of(QuotaScope(request.access, request.cluster))
    context = {"form": form, "problems": form_problems(form), "watches": rows, "budgets": budgets}
    return render(request, "overview/settings.html", context)


def _review_page(
    request: ClusterRequest, form: SettingsForm, update: SettingsUpdate, problems: list[Problem]
) -> HttpResponse:
    sent = form.changes_as_sent()
    context = {
        "form": form,
        "update": update,
        "problems": problems,
        "sent": sent,
        "address": f"?{urlencode(sent)}" if sent else "",
    }
    return render(request, "overview/settings_review.html", context)
