"""The pages for schedules: the calendar, one schedule, and its editor."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import islice
from typing import Any, NamedTuple

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.changes import permissions
from koordui.changes.editors import Editor
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview, preview_change
from koordui.changes.revert import operations_to_revert
from koordui.changes.schedules import actions, calendar
from koordui.changes.schedules.findings import failing
from koordui.changes.schedules.forms import DEFAULT_DAYS, CalendarForm, ScheduleActionForm, ScheduleForm
from koordui.changes.schedules.preview import preview_schedule
from koordui.core.grouping import grouped
from koordui.core.problems import Invalid, ValidationResult
from koordui.core.weekly import Window
from koordui.core.zones import parse_zone
from koordui.web.forms import form_problems, require_valid
from koordui.web.tables import paged

SHOWN_LINES, SHOWN_WINDOWS = 300, 10
_SPANS = {"1 week": 7, "2 weeks": 14, "5 weeks": 35, "1 year": 366}


class Line(NamedTuple):
    """The part of a calendar entry that lies in one day."""

    entry: calendar.Entry
    start: str
    end: str
    left: float
    width: float
    """This and `left` are percentages of the day."""
    collides: bool


@cluster_page()
def schedule_list(request: ClusterRequest) -> HttpResponse:
    access, cluster, form = request.access, request.cluster, CalendarForm(request.GET)
    schedules, problems = permissions.visible_schedules(access, cluster).order_by("-pk"), form_problems(form)
    days = form.cleaned_data.get("days") or DEFAULT_DAYS
    zone = form.cleaned_data.get("time_zone") or parse_zone(
        schedules.values_list("time_zone", flat=True).first() or "UTC"
    )
    plans, now = calendar.plans(access, cluster), timezone.now()
    collisions = calendar.collisions(access, cluster, plans)
    last_day = now.astimezone(zone).date() + timedelta(days=days - 1)
    entries = calendar.entries(plans, datetime.combine(last_day + timedelta(days=1), time(), zone))
    lines = [pair for entry in entries[:SHOWN_LINES] for pair in _lines(entry, collisions, zone) if pair[0] <= last_day]
    lines.sort(key=lambda pair: (pair[0], pair[1].left))
    context = {
        "page": paged(request, schedules),
        "failing": set(failing(schedules).values_list("pk", flat=True)),
        "problems": problems,
        "collisions": [collision.problem for collision in collisions],
        "by_day": grouped(lines[:SHOWN_LINES]),
        "shortened": len(lines) > SHOWN_LINES or len(entries) > SHOWN_LINES,
        "days": days,
        "spans": _SPANS,
        "zone": str(zone),
    }
    return render(request, "changes/schedules/list.html", context)


def _lines(entry: calendar.Entry, collisions: list[calendar.Collision], zone: tzinfo) -> Iterator[tuple[date, Line]]:
    """A window has a line in each of its days. Anything else has one, at its time."""
    start = entry.time.astimezone(zone)
    end = entry.ends_at.astimezone(zone) if entry.kind == "window" and entry.ends_at else start
    own = (collision for collision in collisions if entry.plan in collision.plans)
    collides = any(entry.kind != "window" or collision.recurs_in(Window(entry.time, end)) for collision in own)
    for day in (start.date() + timedelta(days=offset) for offset in range((end.date() - start.date()).days + 1)):
        first = start.hour * 60 + start.minute if day == start.date() else 0
        last = end.hour * 60 + end.minute if day == end.date() else 1440
        if last or day == start.date():
            since, until = (f"{minute // 60:02}:{minute % 60:02}" for minute in (first, last))
            yield day, Line(entry, since, until, first / 14.4, max(last - first, 0) / 14.4, collides)


@cluster_page()
def schedule_detail(request: ClusterRequest, number: int) -> HttpResponse:
    access, cluster = request.access, request.cluster
    schedule = permissions.get_schedule_or_404(access, cluster, number)
    loan, changes = schedule.running_loan, permissions.visible_changes(access, cluster).filter(schedule=schedule)
    context: dict[str, Any] = {
        "schedule": permissions.redact_change(access, schedule),
        "loan": loan,
        "is_author": schedule.author_id == access.user.pk,
        "may_manage": permissions.may_manage(access, schedule),
        "may_resume": permissions.may_manage(access, schedule, as_author=False),
        "recent": [permissions.redact_change(access, change) for change in changes.order_by("-pk")[:SHOWN_WINDOWS]],
        "history": list(islice(schedule.history, SHOWN_WINDOWS)),
    }
    try:
        context["change_preview"] = preview_schedule(access, schedule)
        if loan and loan.is_open_loan:
            context["end_preview"] = preview_change(access, cluster, operations_to_revert(loan))
    except Invalid as invalid:
        context["change_preview"] = ChangePreview(access, cluster, validation=ValidationResult(errors=invalid.problems))
    confirmed = {harm.subject for harm in schedule.harms}
    context["unconfirmed"] = [harm for harm in context["change_preview"].harms if harm.subject not in confirmed]
    return render(request, "changes/schedules/detail.html", context)


@require_POST
@cluster_page()
def act(request: ClusterRequest, number: int) -> HttpResponse:
    access, form = request.access, ScheduleActionForm(request.POST)
    schedule = permissions.get_schedule_or_404(access, request.cluster, number)
    try:
        require_valid(form)
        action, reason = form.cleaned_data["action"], form.cleaned_data["reason"]
        if action == "approve":
            preview = preview_schedule(access, schedule)
            confirmed = form.cleaned_data["confirm"] == preview.validation.digest
            actions.approve(access, preview, form.cleaned_data["revision"], confirmed, reason)
        else:
            actions.BY_NAME[action](access, schedule, reason)
    except Invalid as invalid:
        messages.error(request, str(invalid))
        return redirect(schedule)
    if action in ("pause", "delete") and (loan := schedule.running_loan):
        messages.info(request, f"The open window runs until its end. To end it now, revert change {loan.pk}.")
    if action == "delete":
        messages.success(request, f"Schedule {number} is deleted.")
        return redirect("schedules", request.cluster.name)
    return redirect(schedule)


class ScheduleEditor(Editor[ScheduleForm]):
    form_class = ScheduleForm
    template_name = "changes/schedules/edit.html"

    def preview_weekly(self, operations: list[Operation]) -> ChangePreview:
        typed, schedule = self.form.cleaned_data, self.form.schedule
        actions.require_revision(schedule, typed["revision"] or schedule.revision)
        schedule.operations, schedule.weekly, schedule.time_zone = operations, typed["weekly"], str(typed["time_zone"])
        return preview_schedule(self.request.access, schedule)

    def get_cancel_url(self) -> str:
        return self.form.schedule.get_absolute_url()

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        return {"no_effect": "The cluster has these values now."}
