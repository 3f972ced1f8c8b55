"""What people do with a schedule: create, edit, approve, decline, pause, resume and delete it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI, Actor
from koordui.changes import journal
from koordui.changes.handlers import check_write
from koordui.changes.models import Change, Schedule
from koordui.changes.operations import Operation
from koordui.changes.permissions import may_manage
from koordui.changes.preview import ChangePreview
from koordui.changes.schedules.preview import preview_new_schedule
from koordui.changes.schedules.summary import edits_of
from koordui.changes.submit import require_ready
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.web.errors import RequestRefused
from koordui.web.idempotent_forms import set_result_url

MOST_OF_ONE_AUTHOR = 100
State = Schedule.State


def create_schedule(
    access: Access, cluster: Cluster, operations: list[Operation], weekly: str, time_zone: str, reason: str = ""
) -> Schedule:
    """Previews and stores a schedule in one call, and confirms its harmful effects. Raises Invalid."""
    schedule = Schedule(cluster=cluster, weekly=weekly, time_zone=time_zone)
    return save(access, preview_new_schedule(access, schedule, operations), confirm=True, reason=reason)


def save(access: Access, preview: ChangePreview, *, confirm: bool, propose: bool = False, reason: str = "") -> Schedule:
    """Stores the new or edited schedule of a preview. The user becomes its author, and any approval is void."""
    schedule = preview.schedule
    assert schedule
    if access.read_only:
        raise RequestRefused.because(403, "read_only", "This token is read-only.")
    if preview.forbidden and not propose:
        raise RequestRefused(403, preview.forbidden)
    require_ready(preview, confirm)
    if Schedule.objects.filter(author=access.user).exclude(pk=schedule.pk).count() >= MOST_OF_ONE_AUTHOR:
        message = f"One person can have at most {MOST_OF_ONE_AUTHOR} schedules. Delete one first."
        raise RequestRefused.because(400, "too_many", message)
    with transaction.atomic():
        earlier = _lock(schedule) if schedule.pk else None
        if earlier:
            _require_may_manage(access, earlier, "edit")
            schedule.revision += 1
        same_edits = earlier and earlier.operations == schedule.operations
        schedule.harms = _merged(earlier.harms if earlier and same_edits else [], preview.harms)
        schedule.author, schedule.actor, schedule.approver, schedule.decided_by = (
            access.user,
            access.actor.name,
            None,
            "",
        )
        schedule.reason = reason or schedule.reason
        schedule.scope = journal.scope_of(schedule.cluster, schedule.operations)
        schedule.config_map = str(schedule.cluster.policy_config_map)
        paused = earlier and earlier.state == State.PAUSED
        state = State.PROPOSED if propose or preview.needs_approval else State.PAUSED if paused else State.ACTIVE
        verb, before = ("update", _describe(earlier)) if earlier else ("create", None)
        _enter(schedule, state, access.actor, verb, reason=reason, before=before, after=_describe(schedule))
        set_result_url(schedule.get_absolute_url())
    return schedule


def approve(access: Access, preview: ChangePreview, revision: int, confirm: bool, reason: str) -> None:
    """`preview` is the approver's own, and `revision` is that of the schedule which they read."""
    schedule = preview.schedule
    assert schedule
    if schedule.author_id == access.user.pk:
        raise RequestRefused.because(403, "own_change", "You cannot approve your own schedule.")
    if preview.forbidden:
        raise RequestRefused(403, preview.forbidden)
    require_revision(schedule, revision)
    require_ready(preview, confirm)
    if not ((author := schedule.author) and author.is_active):
        message = f"{schedule.actor} no longer has an account. To take the schedule over, edit it."
        raise RequestRefused.because(409, "conflict", message)
    with _locked(schedule, "approved", State.PROPOSED):
        schedule.approver, schedule.decided_by = access.user, access.actor.name
        # While a window is open, the preview shows no harms, so those that the author confirmed stay.
        schedule.harms = _merged(schedule.harms if schedule.running_loan else [], preview.harms)
        _enter(schedule, State.ACTIVE, access.actor, "approve", reason=reason)


def decline(access: Access, schedule: Schedule, reason: str) -> None:
    _require_may_manage(access, schedule, "decline")
    with _locked(schedule, "declined", State.PROPOSED):
        schedule.decided_by = access.actor.name
        _enter(schedule, State.DECLINED, access.actor, "decline", reason=reason)


def pause(access: Access, schedule: Schedule, reason: str) -> None:
    """The loan of an open window runs on until its end."""
    _require_may_manage(access, schedule, "pause")
    with _locked(schedule, "paused", State.ACTIVE):
        _enter(schedule, State.PAUSED, access.actor, "pause", reason=reason)


def resume(access: Access, schedule: Schedule, reason: str) -> None:
    """The approval still holds, so an author who could only propose it may not undo someone else's pause."""
    if not may_manage(access, schedule, as_author=False):
        raise RequestRefused.because(403, "permission_denied", "Only someone who may make this change can resume it.")
    with _locked(schedule, "resumed", State.PAUSED, State.SUSPENDED):
        if problem := authority_problem(schedule):
            raise RequestRefused(409, [problem])
        _enter(schedule, State.ACTIVE, access.actor, "resume", reason=reason)


def delete(access: Access, schedule: Schedule, reason: str) -> None:
    """The loan of an open window runs on until its end."""
    _require_may_manage(access, schedule, "delete")
    with _locked(schedule, "deleted", *State):
        _record(schedule, access.actor, "delete", reason=reason, before=_describe(schedule))
        schedule.delete()


BY_NAME = {action.__name__: action for action in (decline, pause, resume, delete)}


def require_revision(schedule: Schedule, revision: int) -> None:
    if revision != schedule.revision:
        raise _stale(schedule)


def stop(schedule: Schedule, state: Schedule.State, problems: list[Problem]) -> None:
    """koordui stops a schedule by itself. Call this in a transaction that has locked it."""
    detail = " ".join(problem.message for problem in problems[:10])
    _enter(schedule, state, KOORDUI, "suspend", problems, outcome="failed", detail=detail)


def authority_problem(row: Schedule | Change) -> Problem | None:
    """The author must still see the objects, and whoever approved it, or else the author, must still be an editor."""
    remedy = " Someone who may make it can take it over by editing it." if isinstance(row, Schedule) else ""
    responsible = (row.approver, row.decided_by) if row.decided_by else (row.author, row.actor)
    for (user, name), role in (((row.author, row.actor), Role.VIEWER), (responsible, Role.EDITOR)):
        if not (user and user.is_active) or check_write(Access(user), row.cluster, row.operations, role):
            return Problem("permission_denied", "", "", f"{name} may no longer make this change.{remedy}")
    return None


def _require_may_manage(access: Access, schedule: Schedule, verb: str) -> None:
    if not may_manage(access, schedule):
        raise RequestRefused.because(403, "permission_denied", f"Only someone who may make this change can {verb} it.")


def _stale(schedule: Schedule) -> RequestRefused:
    return RequestRefused.because(409, "stale", f"Schedule {schedule.pk} has changed since you read it. Read it again.")


def _lock(schedule: Schedule) -> Schedule:
    stored = Schedule.objects.select_for_update().filter(pk=schedule.pk, revision=schedule.revision).first()
    if not stored or stored.state != schedule.state:
        raise _stale(schedule)
    return stored


@contextmanager
def _locked(schedule: Schedule, participle: str, *states: Schedule.State) -> Iterator[None]:
    with transaction.atomic():
        if _lock(schedule).state not in states:
            message = f"Schedule {schedule.pk} is {schedule.state}, so it cannot be {participle}."
            raise RequestRefused.because(409, "wrong_state", message)
        yield


def _enter(
    schedule: Schedule,
    state: Schedule.State,
    actor: Actor,
    verb: str,
    problems: list[Problem] | None = None,
    **fields: Any,
) -> None:
    schedule.state, schedule.problems, schedule.next_start = state, problems or [], None
    schedule.updated = now = timezone.now()
    if state == State.ACTIVE:
        loan = schedule.running_loan
        schedule.next_start = next(schedule.windows(max(now, (loan and loan.expires_at) or now))).start
    schedule.save()
    _record(schedule, actor, verb, **fields)


def _record(schedule: Schedule, actor: Actor, verb: str, **fields: Any) -> None:
    actor.record(
        f"schedule.{verb}", cluster=schedule.cluster.name, object=str(schedule), scope=schedule.scope, **fields
    )


def _describe(schedule: Schedule) -> dict[str, Any]:
    edits = {f"{edit.name} {edit.field}": edit.text for edit in edits_of(schedule.operations, relative=True)}
    return {"weekly": schedule.weekly, "time_zone": schedule.time_zone, "edits": edits}


def _merged(earlier: list[Problem], harms: list[Problem]) -> list[Problem]:
    return list({harm.subject: harm for harm in (*earlier, *harms)}.values())
