"""Pages for changes and pins."""

from datetime import datetime, timedelta
from typing import Any

from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.changes import decisions, permissions, pins, revert
from koordui.changes.editors import PAGE_WAIT_SECONDS, ChangePreview, Editor, redirect_after, shown_operations
from koordui.changes.filters import ChangeFilter
from koordui.changes.forms import ChangeForm, ExtensionForm
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change, Pin, Step
from koordui.changes.operations import Operation
from koordui.changes.submit import checked_reason, wait_for
from koordui.core.problems import Invalid
from koordui.web.errors import RequestRefused
from koordui.web.tables import paged
from koordui.web.templatetags.common_tags import stamp

SHOWN_STEPS = 200
_VIEWS = {
    "All": "",
    "Awaiting approval": "state=proposed",
    "Failed": "state=conflict&state=failed&state=partial&state=cancelled",
    "Loans": "loan=running&loan=stuck",
    "Outside edits": "source=outside",
}


@cluster_page()
def changes(request: ClusterRequest) -> HttpResponse:
    rows = ChangeFilter(request.GET, permissions.visible_changes(request.access, request.cluster)).qs.order_by("-pk")
    query = request.GET.copy()
    query.pop("page", None)
    context = {"page": paged(request, rows), "views": _VIEWS, "query": query.urlencode()}
    return render(request, "changes/list.html", context)


@cluster_page()
def change(request: ClusterRequest, number: int) -> HttpResponse:
    found = permissions.get_change_or_404(request.access, request.cluster, number)
    context = _progress(found) | {
        "change": permissions.redact_change(request.access, found),
        "operations": shown_operations(request.cluster, found.operations),
        "sequels": permissions.visible_changes(request.access, request.cluster).filter(
            Q(reverts=found) | Q(resumes=found)
        ),
        "own": decisions.is_own(request.access, found),
    }
    if found.state == Change.State.PROPOSED:
        context |= _decision(request, found)
    elif found.in_progress:
        context["may_stop"] = not found.cancelled_by and decisions.may_stop(request.access, found)
    elif found.loan in Change.OPEN_LOAN:
        context |= {"may_keep": not decisions.why_not_keep(request.access, found), "extension": ExtensionForm()}
    return render(request, "changes/detail.html", context)


def _progress(found: Change) -> dict[str, Any]:
    counts = found.steps.aggregate(total=Count("pk"), done=Count("pk", filter=Q(state=Step.State.DONE)))
    return {"progress": counts, "steps": found.steps.all()[:SHOWN_STEPS]}


def _decision(request: ClusterRequest, proposal: Change) -> dict[str, Any]:
    """A proposed loan whose end has passed is offered for as long again."""
    end, context = proposal.own_end, {}
    if end and end <= timezone.now():
        end = timezone.now() + max(end - proposal.created, timedelta(hours=1))
        context["extension"] = ExtensionForm(initial={"expires_at": end})
    preview = ChangePreview.of(request, proposal.operations, end, proposal.ends_with)
    assessment = preview.assessment
    return context | {
        "change_preview": preview,
        "may_make": assessment and not assessment.forbidden,
        "may_stop": decisions.may_stop(request.access, proposal),
        "overwriting": shown_operations(request.cluster, assessment.overwriting if assessment else []),
    }


def _typed_end(request: ClusterRequest) -> datetime:
    if not (form := ExtensionForm(request.POST)).is_valid():
        raise RequestRefused.because(400, "invalid", "Give the new end of the loan, as a date and time.")
    end: datetime = form.cleaned_data["expires_at"]
    return end


@require_POST
@cluster_page()
def decide(request: ClusterRequest, number: int) -> HttpResponse:
    found = permissions.get_change_or_404(request.access, request.cluster, number)
    here = reverse("change", args=[request.cluster.name, number])
    try:
        reason = checked_reason(request.POST.get("reason", "").strip())
        match request.POST.get("decision"):
            case "approve":
                end = _typed_end(request) if "expires_at" in request.POST else found.own_end
                preview = ChangePreview.of(request, found.operations, end, found.ends_with)
                if not preview.assessment:
                    raise Invalid(preview.errors)
                decisions.approve(preview.assessment, found, preview.confirmed, reason)
                wait_for(found, PAGE_WAIT_SECONDS)
                return redirect_after(request, found, here)
            case "decline":
                decisions.decline(request.access, found, reason)
            case "keep":
                decisions.keep(request.access, found, reason)
            case "extend":
                decisions.extend(request.access, found, _typed_end(request), reason)
            case "cancel":
                decisions.cancel(request.access, found, reason)
    except Invalid as invalid:
        messages.error(request, str(invalid))
    return redirect(here)


class ReplayForm(ChangeForm):
    """Reverts or resumes a change."""

    follows_cluster = True

    def __init__(self, request: ClusterRequest, number: int, verb: str) -> None:
        super().__init__(request)
        self.change, self.verb = permissions.get_change_or_404(request.access, request.cluster, number), verb
        self.own_end = self.change.own_end if verb == "Resume" else None
        self.ends_loan = verb == "Revert" and self.change.loan in Change.OPEN_LOAN
        if self.own_end:
            self.fields["expires_at"].help_text = f"Leave it empty to keep the loan's end, {stamp(self.own_end)}."

    def clean_expires_at(self) -> datetime | None:
        typed: datetime | None = self.cleaned_data["expires_at"]
        return typed or self.own_end

    def build_operations(self) -> list[Operation]:
        return (
            revert.operations_to_revert(self.change)
            if self.verb == "Revert"
            else revert.operations_to_resume(self.change)
        )

    def change_fields(self) -> dict[str, Any]:
        return super().change_fields() | {"reverts" if self.verb == "Revert" else "resumes": self.change}


class ReplayEditor(Editor[ReplayForm]):
    form_class = ReplayForm
    template_name = "changes/again.html"

    def get_cancel_url(self) -> str:
        return reverse("change", args=[self.request.cluster.name, self.form.change.pk])

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        if self.form.ends_loan:
            return {"nothing": "A later edit or loan has replaced its values. Reverting ends this loan all the same."}
        return {"nothing": "The cluster is already as this would leave it."}

    def get_unchanged_message(self) -> str:
        self.form.change.refresh_from_db(fields=["loan"])
        ended = self.form.change.loan == Change.Loan.ENDED
        return "The loan has ended, and no value had to change." if ended else super().get_unchanged_message()

    def get_page_context(self) -> dict[str, Any]:
        return {"change": self.form.change, "verb": self.form.verb}


again = cluster_page()(ReplayEditor.as_view())


@cluster_page(Role.VIEWER)
def pin_list(request: ClusterRequest) -> HttpResponse:
    pinned = Pin.objects.filter(cluster=request.cluster)
    if request.method == "POST":
        return _toggle_pin(request, request.POST.get("kind", ""), request.POST.get("name", ""))
    page = paged(request, pinned.order_by("-stopped", "kind", "name"))
    rows = [(pin, HANDLERS[pin.kind].url(request.cluster.name, pin.name)) for pin in page]
    return render(request, "changes/pins.html", {"page": page, "rows": rows})


def _toggle_pin(request: ClusterRequest, kind: str, name: str) -> HttpResponse:
    try:
        if "unpin" not in request.POST:
            pins.pin(request.access, request.cluster, kind, name)
            messages.success(request, f"{name} is pinned. If another tool changes it, koordui puts it back.")
        elif held := Pin.objects.filter(cluster=request.cluster, kind=kind, name=name).first():
            pins.unpin(request.access, held)
            messages.success(request, f"{name} is no longer pinned.")
    except Invalid as invalid:
        messages.error(request, str(invalid))
    return redirect("pins", request.cluster.name)
