"""The pages of Usage, the Usage tab of a quota, and the overview's chart of capacity."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import QuotaIdentity, Role
from koordui.audit.history import entries_of_quota
from koordui.audit.models import AuditEntry
from koordui.changes.merge import differences
from koordui.core.problems import Invalid
from koordui.core.zones import zone_names
from koordui.usage import charts, prices
from koordui.usage.calendars import month_of
from koordui.usage.forms import StatementPageForm, TimelineForm, UsagePageForm, kept_months
from koordui.usage.models import PriceList, ResourceTotals
from koordui.usage.price_forms import PricePageForm, PriceRows, price_list_from
from koordui.usage.quota_levels import NO_QUOTA
from koordui.usage.resources import by_importance, is_billed, is_model, split, title_of, unit_of
from koordui.usage.running_totals import current_minute
from koordui.usage.sampling import CAPACITY, latest
from koordui.usage.statements import Group
from koordui.usage.timelines import SPANS
from koordui.web.errors import RequestRefused
from koordui.web.forms import form_problems
from koordui.web.tables import paged
from noderesources.engine.cards import CARDS, GPU_ALIASES
from noderesources.engine.totals import total_title
from quotas.scope import QuotaScope


def _timeline_context(
    request: ClusterRequest,
    key: str,
    measures: tuple[charts.Measure, ...],
    changes: QuerySet[AuditEntry],
    limited: Container[str] = (),
) -> dict[str, Any]:
    """The context of ``usage/parts/timeline.html``."""
    form = TimelineForm(request.GET)
    form.full_clean()
    timeline = form.timeline(request.access, request.cluster, key, limited)
    changes = changes.filter(request.access.within(Role.VIEWER, request.cluster, "scope"), cluster=request.cluster.name)
    figure = charts.figure(timeline, measures, changes) if any(point.averages for point in timeline.points) else None
    titles = {resource: (total_title if key == CAPACITY else title_of)(resource) for resource in timeline.resources}
    span = form.cleaned_data["span"]
    return {"timeline": timeline, "titles": titles, "figure": figure, "span": span, "spans": list(SPANS)}


def capacity_history(request: ClusterRequest) -> dict[str, Any]:
    policies = AuditEntry.objects.filter(action__in=("policy.create", "policy.update", "policy.delete"))
    return _timeline_context(request, CAPACITY, charts.CLUSTER_MEASURES, policies)


@cluster_page()
def quota_usage(request: ClusterRequest, name: str) -> HttpResponse:
    quota = QuotaScope(request.access, request.cluster).quota(name)
    identity = QuotaIdentity.of(request.cluster, name)
    context = _timeline_context(
        request, identity.key, charts.QUOTA_MEASURES, AuditEntry.objects.filter(entries_of_quota(identity)), quota.max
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
        "is_gpu_alias": form.cleaned_data["resource"] in GPU_ALIASES,
        "chart_resource": split(form.cleaned_data["resource"])[0],
        "is_model": is_model(form.cleaned_data["resource"]),
        "no_quota": NO_QUOTA,
        "most_used": max((row.used for row in page), default=0),
    }
    return render(request, "usage/report.html", context)


@cluster_page()
def statement(request: ClusterRequest) -> HttpResponseBase:
    form = StatementPageForm(request.cluster, request.GET)
    problems = form_problems(form)
    query = form.cleaned_data
    zone = query.get("time_zone") or form.price_list.zone
    context = {"form": form, "problems": problems, "zone": zone, "zones": zone_names(), "query": query}
    context["months"] = kept_months(zone)[::-1]
    if problems:
        return render(request, "usage/statement.html", context)
    found = form.statement(request.access)
    if query["csv"]:
        return found.csv_download()
    groups = found.groups()
    if ordering := query["ordering"]:
        groups.sort(key=_GROUP_ORDERS[ordering.removeprefix("-")], reverse=ordering.startswith("-"))
    context |= {"statement": found, "summary": found.summary, "page": paged(request, groups)}
    return render(request, "usage/statement.html", context)


_GROUP_ORDERS: dict[str, Callable[[Group], Any]] = {
    "name": lambda group: group.name,
    "amount": lambda group: group.amount or 0,
}


@cluster_page(Role.VIEWER)
def price_list(request: ClusterRequest) -> HttpResponse:
    stored = PriceList.of(request.cluster)
    if request.method != "POST":
        fields = prices.document(stored)
        fields["revision"] = prices.revision(stored)
        return _prices_page(request, stored, PricePageForm(initial=fields), PriceRows(initial=fields["prices"]))
    request.access.require(Role.ADMIN, request.cluster)
    form, rows = PricePageForm(request.POST.copy()), PriceRows(request.POST)
    # Without the number of rows, the form would seem to remove every price.
    if not rows.management_form.is_valid():
        messages.error(request, "The form was incomplete, so nothing was saved.")
        return redirect("prices", request.cluster.name)
    try:
        wanted = price_list_from(
            request.cluster, form, {index: row for index, row in enumerate(rows) if row.has_changed()}
        )
    except Invalid as invalid:
        return _prices_page(request, stored, form, rows, problems=invalid.problems)
    request.access.actor = replace(request.access.actor, reason=form.cleaned_data["reason"])
    try:
        prices.save(request.access, wanted, form.cleaned_data["revision"], confirm=form.cleaned_data["confirm"])
    except RequestRefused as refused:
        if "harms" in refused.members:
            return _prices_page(request, stored, form, rows, harms=refused.problems)
        # The admin now sees what the other one saved, so saving again replaces it.
        stored = PriceList.of(request.cluster)
        form.data["revision"] = prices.revision(stored)  # type: ignore[index]
        replaced = differences(prices.keyed_document(stored), prices.keyed_document(wanted))
        return _prices_page(request, stored, form, rows, differences=replaced)
    unchanged = prices.revision(stored) == prices.revision(wanted)
    messages.success(request, "There was nothing to change." if unchanged else "The prices are saved.")
    return redirect("prices", request.cluster.name)


def _prices_page(
    request: ClusterRequest, stored: PriceList, form: PricePageForm, rows: Any, **more: Any
) -> HttpResponse:
    sampled = ResourceTotals.objects.filter(sample=latest(request.cluster)).values_list("resource", flat=True)
    held = by_importance(filter(is_billed, sampled))
    in_use = {*map(split, held), *((split(name)[0], "") for name in held)}
    unused = {(price.resource, price.model) for price in stored.prices} - in_use if held else set()
    this_month = month_of(current_minute(), stored.zone)
    for row in rows.extra_forms:
        row.initial["since"] = this_month
    context = {
        "stored": stored,
        "form": form,
        "rows": rows,
        "zones": zone_names(),
        "resources": by_importance({"cpu", "memory", CARDS, *(split(resource)[0] for resource in held)}),
        "models": [model for _, model in map(split, held) if model],
        "unpriced": [" ".join(split(name)).rstrip() for name in held if not prices.schedule(stored.prices, name)],
        "unused": [" ".join(name).rstrip() for name in sorted(unused)],
    }
    return render(request, "usage/prices.html", context | more)
