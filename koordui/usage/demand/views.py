"""The Right-sizing tab of Planning."""

from functools import cached_property
from typing import Any

from django.core.paginator import Page
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.usage.demand.forms import ProposalForm, ProposedRebalanceForm, RankingForm
from koordui.usage.demand.proposals import NEEDED_HOURS, Proposal, SiblingRow
from koordui.usage.demand.records import PERIODS
from koordui.web.forms import form_problems
from koordui.web.tables import paged
from quotas.engine.records import ROOT
from quotas.views.editors import RebalanceView

_CONSTANTS = {"periods": sorted(PERIODS), "needed_hours": NEEDED_HOURS, "root": ROOT}


@cluster_page()
def ranking(request: ClusterRequest) -> HttpResponse:
    form = RankingForm(request.GET)
    if problems := form_problems(form):
        return render(request, "planning/right_sizing.html", {"problems": problems})
    found = form.ranking(request.access, request.cluster)
    leaves = [row for row in found.rows if row.recorded_hours and not row.is_parent]
    totals = {
        "leaves": len(leaves),
        "min": sum(row.min for row in leaves),
        "idle": sum(row.idle or 0 for row in leaves),
        "unlent": sum(row.unlent or 0 for row in leaves),
        "held_back": sum(bool(row.held_back_hours) for row in leaves),
        "hours": max((row.recorded_hours for row in found.rows), default=0),
    }
    context = {"ranking": found, "page": paged(request, found.rows), "totals": totals, "query": form.cleaned_data}
    return render(request, "planning/right_sizing.html", context | _CONSTANTS)


@cluster_page()
def proposal(request: ClusterRequest, name: str) -> HttpResponse:
    form = ProposalForm(request.GET)
    if problems := form_problems(form):
        return render(request, "planning/right_sizing.html", {"problems": problems})
    found = form.proposal(request.access, request.cluster, name)
    worse = [row for row in found.siblings if found.operations and (_more_hours(row) > 0 or row.below_peak)]
    rows = sorted(found.siblings, key=lambda row: (row.proposed_min == row.demand.min, -abs(_more_hours(row))))
    stuck = [row.demand.quota for row in found.siblings if row.demand.cannot_start]
    context = {"proposal": found, "page": paged(request, rows), "worse": worse, "stuck": stuck}
    context["below_peak"] = [row.demand.quota for row in worse if row.below_peak]
    return render(request, "planning/proposal.html", context | _CONSTANTS)


def _more_hours(row: SiblingRow) -> int:
    return row.after.hours - row.before.hours if row.before and row.after else 0


class ProposedRebalanceView(RebalanceView):
    """The Rebalance editor, with only the quotas that a proposal changes."""

    def get(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        if self.proposal and self.proposal.operations:
            return super().get(request, **kwargs)
        return redirect(self.get_cancel_url())

    @cached_property
    def proposal(self) -> Proposal | None:
        form, request = ProposalForm(self.request.GET), self.request
        if request.method == "POST" or not form.is_valid():
            return None
        return form.proposal(request.access, request.cluster, self.kwargs["name"])

    @cached_property
    def page(self) -> "Page[str]":
        return paged(self.request, [])

    def get_form(self) -> ProposedRebalanceForm:
        return ProposedRebalanceForm(self.request, self.parent, self.proposal)

    def get_cancel_url(self) -> str:
        return reverse(
            "right-sizing-proposal", args=[self.request.cluster.name, self.kwargs["name"]], query=self.request.GET
        )

    def get_success_url(self) -> str:
        return self.url_of(self.parent)

    def get_page_context(self) -> dict[str, Any]:
        return super().get_page_context() | {"children": 0}
