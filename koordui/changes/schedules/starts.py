"""Starting scheduled changes and the windows of schedules when their time comes.

Each start is one transaction that locks the row and finds it unchanged, so no crash or second worker can repeat it.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import takewhile
from typing import Any

from django.db import Error, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.audit.actors import Actor
from koordui.changes import journal, loans
from koordui.changes.apply import is_locked, missed_problem
from koordui.changes.models import Change, Schedule
from koordui.changes.moves import moved_problem
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview, preview_change
from koordui.changes.schedules.actions import authority_problem, stop
from koordui.changes.schedules.operations import at_start, for_window
from koordui.changes.submit import fields_from, fields_to_renew
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem
from koordui.core.weekly import Window
from koordui.core.wording import counted
from koordui.web.errors import RequestRefused

log = logging.getLogger(__name__)

_UNAPPROVED = Q(cluster__require_approval=True, decided_by="")
_NEEDS_APPROVAL = Problem("needs_approval", "", "", "The cluster now requires approval by a second person.")
_INTERNAL = Problem("internal", "", "", "koordui had an internal error. Its log has the details.")


def due_changes() -> QuerySet[Change]:
    return Change.objects.filter(state=Change.State.SCHEDULED, starts_at__lte=timezone.now())


def due_schedules() -> QuerySet[Schedule]:
    return Schedule.objects.filter(state=Schedule.State.ACTIVE, next_start__lte=timezone.now())


def due_clusters() -> set[int]:
    return {*due_changes().values_list("cluster", flat=True), *due_schedules().values_list("cluster", flat=True)}


def start_due(cluster: Cluster) -> bool:
    """Queues one change or window that is due. Returns whether it did. The mirror must be up to date."""
    changes = due_changes().filter(cluster=cluster).select_related("cluster").order_by("starts_at", "pk")
    schedules = due_schedules().filter(cluster=cluster).select_related("cluster").order_by("next_start", "pk")
    due: list[Change | Schedule] = [*changes.exclude(_UNAPPROVED), *schedules.exclude(_UNAPPROVED)]
    for row in due:
        try:
            if _start_change(row) if isinstance(row, Change) else _start_window(row):
                return True
        except Error:
            raise
        except Exception:
            # One row that cannot be started must not hold up the others.
            log.exception("%s cannot be started", row)
            if isinstance(row, Change):
                _end_change(row, [_INTERNAL])
            else:
                _suspend(row, Schedule.State.SUSPENDED, [_INTERNAL])
    return False


def ask_for_approval() -> None:
    """Once a cluster requires approval, what was stored before becomes a proposal, in time for someone to decide."""
    for change in Change.objects.filter(_UNAPPROVED, state=Change.State.SCHEDULED):
        with _still_scheduled(change) as waiting:
            if waiting and Change.objects.filter(_UNAPPROVED, pk=change.pk).exists():
                journal.await_approval(change, _NEEDS_APPROVAL.message)
    for schedule in Schedule.objects.filter(_UNAPPROVED, state=Schedule.State.ACTIVE):
        _suspend(schedule, Schedule.State.PROPOSED, [_NEEDS_APPROVAL])


def record_missed(cluster: Cluster) -> None:
    """Ends the starts whose end has passed too. It writes nothing to the cluster, so it also runs during a freeze."""
    now = timezone.now()
    for change in due_changes().filter(cluster=cluster, expires_at__lte=now):
        _end_change(change, [missed_problem(change), _why_late(cluster)])
    for schedule in due_schedules().filter(cluster=cluster):
        assert schedule.next_start
        if closed := list(takewhile(lambda window: window.end <= now, schedule.windows(schedule.next_start))):
            change = _window_change(schedule, closed[-1])
            waited = [problem for problem in schedule.problems if problem.code == "lent"]
            problems = [missed_problem(change), *(waited or [_why_late(cluster)])]
            if earlier := len(closed) - 1:
                problems.append(
                    Problem("missed", "", "", f"{counted(earlier, 'earlier window')} did not start either.")
                )
            _store_failure(schedule, change, problems)


def stop_where(cluster: Cluster, is_affected: Callable[[list[Operation]], bool], problem: Problem) -> None:
    """Stops the scheduled changes and the schedules that must never be written. Call this in a transaction."""
    for change in Change.objects.filter(cluster=cluster, state=Change.State.SCHEDULED).select_for_update():
        if is_affected(change.operations):
            journal.finish(change, Change.State.CONFLICT, [problem])
    for schedule in Schedule.objects.filter(cluster=cluster).exclude(state=Schedule.State.OBSOLETE).select_for_update():
        if is_affected(schedule.operations):
            stop(schedule, Schedule.State.OBSOLETE, [problem])


def _why_late(cluster: Cluster) -> Problem:
    if cluster.frozen:
        return Problem("frozen", "", "", f"Cluster {cluster.name} is frozen.")
    if cluster.held:
        return Problem("held", "", "", f"Cluster {cluster.name} is on hold, after a long absence or a restore.")
    return Problem("late", "", "", "koordui was down, could not reach the cluster, or was waiting for another change.")


def _must_wait(cluster: Cluster, operations: list[Operation]) -> bool:
    """A loan that ends at the same time goes first, even if its undo has to wait."""
    overdue = (undo for loan in loans.due().filter(cluster=cluster) for undo in loan.undo_operations())
    return is_locked(cluster.pk, operations) or not {op.key for op in operations}.isdisjoint(op.key for op in overdue)


def _checked_preview(
    row: Change | Schedule, operations: list[Operation], end: datetime | None, ends_with: Change | None = None
) -> ChangePreview:
    """The preview as its author or approver would get it now. Raises Invalid, unless it is what they accepted."""
    user = row.approver if row.decided_by else row.author
    assert user
    preview = preview_change(Access(user), row.cluster, operations, end, ends_with)
    preview.raise_for_errors()
    if preview.forbidden:
        raise RequestRefused(403, preview.forbidden)
    confirmed = {harm.subject for harm in row.harms}
    if unconfirmed := [harm for harm in preview.harms if harm.subject not in confirmed]:
        message = "It now has a harmful effect that nobody confirmed, so it was not made."
        raise Invalid([Problem("unconfirmed_harm", "", "", message), *unconfirmed])
    return preview


def _failed_state(problems: list[Problem]) -> Change.State:
    return Change.State.CONFLICT if problems[0].code in ("conflict", "stale") else Change.State.FAILED


# A change that starts once


def _start_change(change: Change) -> bool:
    cluster = change.cluster
    if (change.expires_at and change.expires_at <= timezone.now()) or _must_wait(cluster, change.operations):
        return False
    if problem := moved_problem(change) or authority_problem(change) or _ended_loan_problem(change):
        _end_change(change, [problem])
        return False
    try:
        preview = _checked_preview(change, at_start(cluster, change.operations), change.own_end, change.ends_with)
    except Invalid as invalid:
        # A loan whose values another loan has set already takes over when that one ends.
        if invalid.problems[0].code != "already_lent":
            _end_change(change, invalid.problems)
        return False
    with _still_scheduled(change) as waiting:
        if waiting:
            for name, value in fields_to_renew(change, preview).items():
                setattr(change, name, value)
            journal.start(change)
        return waiting


def _ended_loan_problem(change: Change) -> Problem | None:
    """Without this, a change that was to end with a loan would become permanent, which nobody has agreed to."""
    if change.ends_with and change.ends_with.loan == Change.Loan.ENDED:
        return Problem("conflict", "", "", "The change depended on a loan, which ended before the change could start.")
    return None


def _end_change(change: Change, problems: list[Problem]) -> None:
    with _still_scheduled(change) as waiting:
        if waiting:
            journal.finish(change, _failed_state(problems), problems)


@contextmanager
def _still_scheduled(change: Change) -> Iterator[bool]:
    with transaction.atomic():
        yield bool(Change.objects.select_for_update().filter(pk=change.pk, state=Change.State.SCHEDULED).first())


# A window of a schedule


def _start_window(schedule: Schedule) -> bool:
    assert schedule.next_start
    cluster, now, window = schedule.cluster, timezone.now(), next(schedule.windows(schedule.next_start))
    if not window.start <= now < window.end or _must_wait(cluster, schedule.operations):
        return False
    if (loan := schedule.running_loan) and loan.expires_at and loan.expires_at > now:
        # Someone extended the loan of an earlier window into this one.
        _advance(schedule, min(loan.expires_at, window.end))
        return False
    change = _window_change(schedule, window)
    if moved := moved_problem(schedule):
        _suspend(schedule, Schedule.State.OBSOLETE, [moved])
        return False
    try:
        if problem := authority_problem(schedule):
            raise RequestRefused(403, [problem])
        operations = for_window(cluster, schedule.operations)
        if operations.waits_for:
            _unchanged(schedule).update(problems=operations.waits_for)
            return False
        if not any(operation.before != operation.after for operation in operations.present):
            _advance(schedule, window.end)
            return False
        preview = _checked_preview(schedule, operations.present, window.end)
    except Invalid as invalid:
        _store_failure(schedule, change, invalid.problems)
        return False
    for name, value in fields_from(preview, preview.operations).items():
        setattr(change, name, value)
    with transaction.atomic():
        # The schedule follows its objects, so that whoever has a role on them after a move sees it.
        scope = journal.scope_of(cluster, operations.permanent)
        place = {"scope": scope, "operations": operations.permanent} if scope != schedule.scope else {}
        if started := _advance(schedule, window.end, **place) and bool(preview.operations):
            journal.store(change, Actor(schedule.actor))
        return started


def _window_change(schedule: Schedule, window: Window) -> Change:
    return Change(
        cluster=schedule.cluster,
        schedule=schedule,
        source=Change.Source.SCHEDULE,
        state=Change.State.QUEUED,
        author=schedule.author,
        approver=schedule.approver,
        decided_by=schedule.decided_by,
        reason=schedule.reason,
        operations=schedule.operations,
        starts_at=window.start,
        expires_at=window.end,
    )


def _unchanged(schedule: Schedule) -> QuerySet[Schedule]:
    """The schedule's row, unless a person or another worker has changed it since it was read."""
    same = {name: getattr(schedule, name) for name in ("pk", "revision", "next_start", "updated")}
    return Schedule.objects.filter(state=Schedule.State.ACTIVE, **same)


def _advance(schedule: Schedule, after: datetime, **fields: Any) -> bool:
    """Moves on to the first window after this time. Returns whether this call was the one that did."""
    fields |= {"next_start": next(schedule.windows(after)).start, "problems": []}
    if advanced := bool(_unchanged(schedule).update(**fields)):
        vars(schedule).update(fields)
    return advanced


def _store_failure(schedule: Schedule, change: Change, problems: list[Problem]) -> None:
    """A window that does not start is a failed change. A cause that would stop every window suspends the schedule."""
    assert change.expires_at
    with transaction.atomic():
        if _advance(schedule, change.expires_at):
            journal.store(change, Actor(schedule.actor))
            journal.finish(change, _failed_state(problems), problems)
            if problems[0].code in ("permission_denied", "deleted"):
                stop(schedule, Schedule.State.SUSPENDED, problems)


def _suspend(schedule: Schedule, state: Schedule.State, problems: list[Problem]) -> None:
    with transaction.atomic():
        if _unchanged(schedule).select_for_update().first():
            stop(schedule, state, problems)
