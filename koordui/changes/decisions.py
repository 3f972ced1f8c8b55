"""What people do with a stored change: approve, decline or cancel it, and keep or extend a loan."""

from datetime import datetime
from functools import partial

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import journal, loan_checks, loans, permissions
from koordui.changes.apply import apply_pending, cancelled_problem
from koordui.changes.handlers import check_write
from koordui.changes.models import Change
from koordui.changes.moves import moved_problem
from koordui.changes.preview import ChangePreview
from koordui.changes.schedules.operations import at_start
from koordui.changes.schedules.preview import preview_timed
from koordui.changes.submit import fields_to_renew, require_ready
from koordui.cluster.tasks import wake
from koordui.web.errors import RequestRefused


def preview_proposal(
    access: Access, change: Change, expires_at: datetime | None = None, starts_at: datetime | None = None
) -> ChangePreview:
    """Previews a proposal against the cluster as it is now. The approver's times replace the author's."""
    _require_proposed(change)
    preview = preview_stored(access, change, expires_at, starts_at)
    if moved := moved_problem(change):
        return ChangePreview(access, change.cluster, requested=change.operations, conflicts=[moved])
    return preview


def preview_stored(
    access: Access, change: Change, expires_at: datetime | None = None, starts_at: datetime | None = None
) -> ChangePreview:
    """Previews a change that waits for approval or for its start."""
    operations = at_start(change.cluster, change.operations) if change.starts_at else change.operations
    end, start = expires_at or change.own_end, starts_at or change.future_start
    return preview_timed(access, change.cluster, operations, end, start, change)


def approve(access: Access, change: Change, preview: ChangePreview, confirm: bool, reason: str) -> None:
    """`preview` is the approver's own, from `preview_proposal`."""
    if permissions.is_author(access, change):
        raise RequestRefused.because(403, "own_change", "You cannot approve your own change.")
    if preview.forbidden:
        raise RequestRefused(403, preview.forbidden)
    require_ready(preview, confirm)
    author = change.author
    if author and author.is_active and check_write(Access(author), change.cluster, preview.operations, Role.VIEWER):
        message = f"{change.actor} can no longer see what they proposed to change. Decline it, and make a new change."
        raise RequestRefused.because(409, "conflict", message)
    with transaction.atomic():
        _require_proposed(_lock(change))
        for name, value in fields_to_renew(change, preview).items():
            setattr(change, name, value)
        journal.approve(change, access, reason)
    wake(apply_pending, change.cluster_id)


def decline(access: Access, change: Change, reason: str) -> None:
    """An author who declines their own proposal withdraws it."""
    _require_may_stop(access, change, "decline")
    with transaction.atomic():
        _require_proposed(_lock(change))
        journal.decline(change, access.actor, reason)


def cancel(access: Access, change: Change, reason: str) -> None:
    """Stops a change that is scheduled or in progress. Steps that were already applied stay, so it ends as partial."""
    _require_may_stop(access, change, "cancel")
    with transaction.atomic():
        change.state = _lock(change).state
        if not change.in_progress and change.state != Change.State.SCHEDULED:
            message = f"Change {change.pk} is {change.state}, so it cannot be cancelled."
            raise RequestRefused.because(409, "not_under_way", message)
        change.cancelled_by = access.actor.name
        change.save(update_fields=["cancelled_by"])
        journal.record_action(change, access.actor, "cancel", reason=reason)
        if change.state != Change.State.APPLYING:
            journal.finish(change, Change.State.CANCELLED, [cancelled_problem(change)])
        transaction.on_commit(partial(wake, apply_pending, change.cluster_id))


def keep(access: Access, loan: Change, reason: str) -> None:
    """Makes a loan permanent."""
    with transaction.atomic():
        _lock_open_loan(access, loan)
        loans.keep(loan)
        _keep_dependents(loan)
        journal.record_action(loan, access.actor, "keep", reason=reason)
    loan.refresh_from_db()


def extend(access: Access, loan: Change, expires_at: datetime, reason: str) -> None:
    """Changes when a loan ends. If the loan is stuck, koordui tries to undo it again at the new time."""
    if errors := loan_checks.end_time_errors(expires_at):
        raise RequestRefused(400, errors)
    with transaction.atomic():
        _lock_open_loan(access, loan)
        # Ending a loan sooner is an undo, which can need a wider role than the loan itself did.
        shortens = expires_at < (loan.expires_at or timezone.now())
        if shortens and (forbidden := check_write(access, loan.cluster, loan.undo_operations(), Role.EDITOR)):
            raise RequestRefused(403, forbidden)
        extended = Change.objects.filter(pk__in=loans.with_dependents(loan))
        extended.update(expires_at=expires_at, loan=Change.Loan.RUNNING, loan_problems=[])
        extended.filter(pk=loan.pk).update(ends_with=None)
        ends = {"before": {"expires_at": loan.expires_at}, "after": {"expires_at": expires_at}}
        journal.record_action(loan, access.actor, "extend", reason=reason, **ends)
    loan.refresh_from_db()


def _lock(change: Change) -> Change:
    return Change.objects.select_for_update().get(pk=change.pk)


def _require_proposed(change: Change) -> None:
    if change.state != Change.State.PROPOSED:
        message = f"Change {change.pk} is {change.state}, so it is not waiting for approval."
        raise RequestRefused.because(409, "decided", message)


def _require_may_stop(access: Access, change: Change, verb: str) -> None:
    if not permissions.may_stop(access, change):
        raise RequestRefused.because(403, "permission_denied", f"Only someone who may make this change can {verb} it.")


def _lock_open_loan(access: Access, loan: Change) -> None:
    if refusal := permissions.why_not_keep(access, loan):
        raise RequestRefused.because(403, "permission_denied", refusal)
    if not _lock(loan).is_open_loan:
        raise RequestRefused.because(409, "no_loan", f"Change {loan.pk} is not a running loan.")
    if Change.objects.in_progress().filter(reverts=loan).exists():
        raise RequestRefused.because(409, "returning", f"The loan of change {loan.pk} is being undone right now.")


def _keep_dependents(kept: Change) -> None:
    """A change that depended on a kept loan is kept too, unless it also depends on another loan."""
    for dependent in Change.objects.filter(ends_with=kept, loan__in=Change.OPEN_LOAN).order_by("pk"):
        # Without an author there is no role to check, so it stays a loan and keeps its end time.
        if not dependent.author:
            continue
        lent = [undo.inverse for undo in dependent.undo_operations()]
        if other := loan_checks.limiting_loan(Access(dependent.author), dependent, lent, {dependent.pk}):
            Change.objects.filter(pk=dependent.pk).update(ends_with=other, expires_at=other.expires_at)
        else:
            loans.keep(dependent)
