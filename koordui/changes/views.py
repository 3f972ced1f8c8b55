"""The pages for changes and pins."""

from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.changes import decisions, permissions, pins
from koordui.changes.editors import PAGE_WAIT_SECONDS, Editor, redirect_after_save
from koordui.changes.filters import ORDERING_FIELDS, ChangeFilter
from koordui.changes.forms import DecisionForm, PinForm, ResumeForm, RevertForm
from koordui.changes.handlers import HANDLERS, is_reversible
from koordui.changes.models import Change, Pin, Step
from koordui.changes.moves import moved_problem
from koordui.changes.preview import ChangePreview
from koordui.changes.submit import wait_for
from koordui.core.problems import Invalid, ValidationResult
from koordui.web.forms import require_valid
from koordui.web.tables import ordered, paged

SHOWN_STEPS = 200
_QUICK_FILTERS = {
    "All": "",
    "Awaiting approval": "state=proposed",
    "Scheduled": "state=scheduled",
    "Failed": "state=conflict&state=failed&state=partial&state=cancelled",
    "Loans": "loan=running&loan=stuck",
    "Outside edits": "source=outside",
}


@cluster_page()
def change_list(request: ClusterRequest) -> HttpResponse:
    filterset = ChangeFilter(request.GET, permissions.visible_changes(request.access, request.cluster))
    page = paged(request, ordered(request, filterset.qs, ORDERING_FIELDS, "-id"))
    query = request.GET.copy()
    query.pop("page", None)
    context = {"page": page, "quick_filters": _QUICK_FILTERS, "query": query.urlencode()}
    return render(request, "changes/list.html", context)


@cluster_page()
def change_detail(request: ClusterRequest, number: int) -> HttpResponse:
    access, cluster = request.access, request.cluster
    change = permissions.get_change_or_404(access, cluster, number)
    context = {
        "change": permissions.redact_change(access, change),
        "follow_ups": permissions.visible_changes(access, cluster).filter(Q(reverts=change) | Q(resumes=change)),
        "is_author": permissions.is_author(access, change),
        "result_url": permissions.result_url(access, change),
        "progress": change.steps.aggregate(total=Count("pk"), done=Count("pk", filter=Q(state=Step.State.DONE))),
        "steps": change.steps.all()[:SHOWN_STEPS],
        "config_map_moved": moved_problem(change) is not None,
    }
    if not is_reversible(change.operations):
        first = change.operations[0]
        context |= {"irreversible": True, "retry_url": HANDLERS[first.kind].retry_url(cluster.name, first)}
    if change.state == Change.State.PROPOSED:
        context |= _proposal_context(request, change)
    elif change.state == Change.State.SCHEDULED:
        context |= {"may_stop": permissions.may_stop(access, change)} | _scheduled_context(request, change)
    elif change.in_progress:
        context["may_stop"] = not change.cancelled_by and permissions.may_stop(access, change)
    elif change.is_open_loan:
        context |= {"may_keep": not permissions.why_not_keep(access, change), "new_end": DecisionForm()["expires_at"]}
    return render(request, "changes/detail.html", context)


def _scheduled_context(request: ClusterRequest, change: Change) -> dict[str, Any]:
    try:
        preview = decisions.preview_stored(request.access, change)
    except Invalid:
        return {}
    confirmed = {harm.subject for harm in change.harms}
    obstacles = preview.errors or [harm for harm in preview.harms if harm.subject not in confirmed]
    return {"start_preview": preview, "obstacles": obstacles}


def _proposal_context(request: ClusterRequest, proposal: Change) -> dict[str, Any]:
    context: dict[str, Any] = {"may_stop": permissions.may_stop(request.access, proposal)}
    end = proposal.own_end
    # If the end of a proposed loan has passed, the approver is offered a loan of the same length from now.
    if end and end <= timezone.now():
        end = timezone.now() + max(end - (proposal.starts_at or proposal.created), timedelta(hours=1))
        context["new_end"] = DecisionForm(initial={"expires_at": end})["expires_at"]
    try:
        preview = decisions.preview_proposal(request.access, proposal, end)
        context["may_approve"] = not preview.forbidden
    except Invalid as invalid:
        preview = ChangePreview(request.access, request.cluster, validation=ValidationResult(errors=invalid.problems))
    return context | {"change_preview": preview}


@require_POST
@cluster_page()
def decide(request: ClusterRequest, number: int) -> HttpResponse:
    access, form = request.access, DecisionForm(request.POST)
    change = permissions.get_change_or_404(access, request.cluster, number)
    try:
        require_valid(form)
        reason, expires_at = form.cleaned_data["reason"], form.cleaned_data["expires_at"]
        match form.cleaned_data["decision"]:
            case "approve":
                preview = decisions.preview_proposal(access, change, expires_at)
                confirmed = form.cleaned_data["confirm"] == preview.validation.digest
                decisions.approve(access, change, preview, confirmed, reason)
                wait_for(change, PAGE_WAIT_SECONDS)
                return redirect_after_save(request, change, change.get_absolute_url())
            case "decline":
                decisions.decline(access, change, reason)
            case "keep":
                decisions.keep(access, change, reason)
            case "extend":
                decisions.extend(access, change, expires_at, reason)
            case "cancel":
                decisions.cancel(access, change, reason)
    except Invalid as invalid:
        messages.error(request, str(invalid))
    return redirect(change)


class RevertEditor(Editor[RevertForm]):
    form_class = RevertForm
    template_name = "changes/revert_or_resume.html"

    def get_cancel_url(self) -> str:
        return self.form.change.get_absolute_url()

    def get_page_context(self) -> dict[str, Any]:
        return {"change": self.form.change, "verb": "Revert"}

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        if self.form.ends_loan:
            return {"no_effect": "A later edit or loan has replaced its values. Reverting still ends this loan."}
        return {"no_effect": "The cluster already has the earlier values."}

    def get_unchanged_message(self) -> str:
        self.form.change.refresh_from_db(fields=["loan"])
        ended = self.form.change.loan == Change.Loan.ENDED
        return "The loan has ended, and no value had to change." if ended else super().get_unchanged_message()


class ResumeEditor(Editor[ResumeForm]):
    form_class = ResumeForm
    template_name = "changes/revert_or_resume.html"

    def get_cancel_url(self) -> str:
        return self.form.change.get_absolute_url()

    def get_page_context(self) -> dict[str, Any]:
        return {"change": self.form.change, "verb": "Resume"}

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        return {"no_effect": "The cluster already has these values."}


@cluster_page(Role.VIEWER)
def pin_list(request: ClusterRequest) -> HttpResponse:
    if request.method == "POST":
        return _pin_or_unpin(request)
    page = paged(request, Pin.objects.filter(cluster=request.cluster).order_by("-stopped", "kind", "name"))
    rows = [(pin, HANDLERS[pin.kind].url(request.cluster.name, pin.name)) for pin in page]
    return render(request, "changes/pins.html", {"page": page, "rows": rows})


def _pin_or_unpin(request: ClusterRequest) -> HttpResponse:
    form = PinForm(request.POST)
    try:
        require_valid(form)
        kind, name = form.cleaned_data["kind"], form.cleaned_data["name"]
        if not form.cleaned_data["unpin"]:
            pins.create_pin(request.access, request.cluster, kind, name)
            messages.success(request, f"{name} is pinned. If another tool changes it, koordui restores it.")
        elif pin := Pin.objects.filter(cluster=request.cluster, kind=kind, name=name).first():
            pins.delete_pin(request.access, pin)
            messages.success(request, f"{name} is no longer pinned.")
    except Invalid as invalid:
        messages.error(request, str(invalid))
    return redirect("pins", request.cluster.name)
