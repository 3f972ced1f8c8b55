"""Previewing a change together with its times: when it starts or repeats, how it ends, and what it collides with."""

from datetime import datetime

from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import HANDLERS, check_write, is_reversible
from koordui.changes.loan_checks import LONGEST_LOAN, check_undo
from koordui.changes.models import Change, Schedule
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview, preview_change
from koordui.changes.schedules import calendar
from koordui.changes.schedules.operations import fields_of, for_schedule, for_window
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.db.fields import to_json
from koordui.web.errors import RequestRefused
from koordui.web.templatetags.common_tags import utc_time

MOST_OPERATIONS, MOST_KIB = 100, 256


def preview_timed(
    access: Access,
    cluster: Cluster,
    requested: list[Operation],
    expires_at: datetime | None = None,
    starts_at: datetime | None = None,
    stored: Change | None = None,
) -> ChangePreview:
    """`preview_change`, for a change that a person makes now or later. `stored` is the change, if it exists already."""
    preview = preview_change(access, cluster, requested, expires_at, stored.ends_with if stored else None)
    preview.starts_at = starts_at
    if starts_at and not preview.errors and (message := _why_not_later(preview, starts_at, stored)):
        preview.validation.errors.append(Problem("invalid", "", "starts_at", message))
    if preview.errors or not preview.operations:
        return preview
    if starts_at:
        message = (
            f"koordui will make this change at {utc_time(starts_at)}. The preview is for the cluster as it is now. "
            "The change is checked again then, and is not made if it has a harmful effect that was not confirmed."
        )
        preview.warnings.insert(0, Problem("scheduled", "", "starts_at", message))
    if preview.expires_at:
        _add_ending(preview)
    if not any(operation.ends_loan for operation in preview.operations):
        start, end = starts_at or timezone.now(), preview.expires_at or calendar.NEVER
        plan = calendar.Plan(Change(starts_at=starts_at), preview.operations, start, end)
        preview.warnings.extend(calendar.collision_warnings(access, cluster, plan, stored))
    return preview


def _why_not_later(preview: ChangePreview, starts_at: datetime, stored: Change | None) -> str:
    if not is_reversible(preview.requested):
        return "An eviction is for the pods that run now, so it cannot start later."
    if not timezone.now() < starts_at < timezone.now() + LONGEST_LOAN:
        return f"The start must be in the future, and within {LONGEST_LOAN.days} days."
    if any(operation.ends_loan for operation in preview.requested):
        return "To end a loan at a later time, change its end instead."
    if preview.expires_at and preview.expires_at <= starts_at:
        return f"The change ends at {utc_time(preview.expires_at)}, so it must start before then."
    if not preview.operations and not stored:
        return "The cluster has these values now, so there is no change to schedule."
    return ""


def preview_new_schedule(access: Access, schedule: Schedule, requested: list[Operation]) -> ChangePreview:
    """Previews a window that makes these edits, and puts them into the unsaved `schedule`."""
    preview = _preview_window(access, schedule, requested)
    if not preview.errors and (message := _why_not_weekly(preview)):
        preview.validation.errors.append(Problem("invalid", "", "weekly", message))
    if not preview.errors:
        schedule.operations = for_schedule(schedule.cluster, preview.operations)
        if not any(map(fields_of, schedule.operations)):
            message = "These are the permanent values, which a running loan hides. A window would change nothing."
            preview.validation.errors.append(Problem("invalid", "", "weekly", message))
        preview.forbidden = preview.forbidden or forbidden_to(access, schedule.cluster, schedule.operations)
        _add_notes(access, preview, schedule)
    return preview


def preview_schedule(access: Access, schedule: Schedule) -> ChangePreview:
    """Previews a window of a stored schedule, as if it opened now. Raises RequestRefused."""
    cluster = schedule.cluster
    if schedule.state == Schedule.State.OBSOLETE:
        raise RequestRefused(409, schedule.problems)
    # This comes first, because any other error could tell of an object that is hidden by now.
    if hidden := check_write(access, cluster, schedule.operations, Role.VIEWER):
        raise RequestRefused(403, hidden)
    window = for_window(cluster, schedule.operations)
    preview = _preview_window(access, schedule, window.present)
    # While a window is open there is nothing to write, which anyone would be allowed to do.
    preview.forbidden = preview.forbidden or forbidden_to(access, cluster, window.permanent)
    preview.warnings.extend(() if schedule.running_loan else window.waits_for)
    if not preview.errors:
        _add_notes(access, preview, schedule)
    return preview


def forbidden_to(access: Access, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    """Why the user may not make these operations as a loan."""
    return check_write(access, cluster, operations, Role.EDITOR) or check_undo(access, cluster, operations)


def _preview_window(access: Access, schedule: Schedule, operations: list[Operation]) -> ChangePreview:
    preview = preview_change(access, schedule.cluster, operations, next(schedule.windows(timezone.now())).end)
    preview.schedule, validation = schedule, preview.validation
    validation.errors = [error for error in validation.errors if error.code != "already_lent"]
    validation.warnings = [warning for warning in validation.warnings if warning.code != "loan"]
    return preview


def _why_not_weekly(preview: ChangePreview) -> str:
    operations = preview.operations
    if not is_reversible(preview.requested) or any(operation.ends_loan for operation in preview.requested):
        return "This kind of change cannot repeat."
    if not operations:
        return "Enter the values that should hold during each window. They must differ from the present ones."
    if len(operations) > MOST_OPERATIONS or len(to_json(operations)) > MOST_KIB * 1024:
        return f"A schedule can change at most {MOST_OPERATIONS} objects, of {MOST_KIB} KiB in all."
    for operation in operations:
        if (fixed := HANDLERS[operation.kind].fixed_in_schedules) and (
            operation.verb != "update" or not fields_of(operation).isdisjoint(fixed)
        ):
            return f"A schedule can edit a {operation.kind}, but cannot create, delete or move one."
    return ""


def _add_notes(access: Access, preview: ChangePreview, schedule: Schedule) -> None:
    _add_ending(preview)
    plan = calendar.Plan(
        Schedule(weekly=schedule.weekly, time_zone=schedule.time_zone), schedule.operations, timezone.now()
    )
    stored = schedule if schedule.pk else None
    preview.warnings.extend(calendar.collision_warnings(access, schedule.cluster, plan, stored))


def _add_ending(preview: ChangePreview) -> None:
    endings = (
        (kind, HANDLERS[kind].ending(preview.cluster, effect)) for kind, effect in preview.effects.items() if effect
    )
    preview.ending = {kind: ending for kind, ending in endings if ending}
