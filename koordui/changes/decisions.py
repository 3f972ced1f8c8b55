"""What people do with a stored change: approve, decline or cancel it, and keep or extend a loan."""

from datetime import datetime
from functools import partial

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import journal, loan_checks, loans
from koordui.changes.apply import apply_pending, cancellation
from koordui.changes.handlers import check_write
from koordui.changes.models import Change
from koordui.changes.submit import Assessment, assess
from koordui.cluster.tasks import wake
from koordui.web.errors import RequestRefused


def may_make(access: Access, change: Change) -> bool:
    return not check_write(access, change.cluster, change.operations, Role.EDITOR)


def is_own(access: Access, change: Change) -> bool:
    return change.author_id == access.user.pk


def assess_proposal(access: Access, change: Change, expires_at: datetime | None = None) -> Assessment:
    """Against the present state. An approver's `expires_at` takes the place of the author's."""
    return assess(access, change.cluster, change.operations, expires_at or change.own_end, change.ends_with)


def approve(assessment: Assessment, change: Change, confirm: bool, reason: str) -> None:
    """`assessment` is the approver's own, from `assess_proposal`."""
    access = assessment.access
    assert access
    if is_own(access, change):
        raise RequestRefused.because(403, "own_change", "Nobody approves their own change.")
    if assessment.forbidden:
        raise RequestRefused(403, assessment.forbidden)
    require_proposed(change)
    assessment.accept(confirm)
    if (
        change.author
        and change.author.is_active
        and check_write(Access(change.author), change.cluster, assessment.operations, Role.VIEWER)
    ):
        message = (
            f"{change.actor} can no longer see what they proposed to change. Decline it, and make the change anew."
        )
        raise RequestRefused.because(409, "conflict", message)
    with transaction.atomic():
        require_proposed(Change.objects.select_for_update().get(pk=change.pk))
        assessment.fill(change)
        journal.approve(change, access, reason)
    wake(apply_pending, change.cluster_id)


def decline(access: Access, change: Change, reason: str) -> None:
    """An author may withdraw their own proposal."""
    _require_say(access, change, "decline")
    with transaction.atomic():
        require_proposed(Change.objects.select_for_update().get(pk=change.pk))
        journal.decline(change, access.actor, reason)


def require_proposed(change: Change) -> None:
    if change.state != Change.State.PROPOSED:
        raise RequestRefused.because(409, "decided", f"Change {change.pk} is {change.state}, and awaits no decision.")


def may_stop(access: Access, change: Change) -> bool:
    """Stopping what koordui does by itself, such as a loan's return, needs a role on the whole cluster."""
    if change.source in (Change.Source.LOAN, Change.Source.PIN):
        return access.has(Role.EDITOR, change.cluster)
    return is_own(access, change) or may_make(access, change)


def _require_say(access: Access, change: Change, verb: str) -> None:
    if not may_stop(access, change):
        raise RequestRefused.because(403, "permission_denied", f"Only someone who may make this change can {verb} it.")


def cancel(access: Access, change: Change, reason: str) -> None:
    """Stop a change that is under way. Steps that the cluster already has stay, and leave it partial."""
    _require_say(access, change, "cancel")
    with transaction.atomic():
        change.state = Change.objects.select_for_update().get(pk=change.pk).state
        if not change.in_progress:
            raise RequestRefused.because(
                409, "not_under_way", f"Change {change.pk} is {change.state}, so it cannot be cancelled."
            )
        change.cancelled_by = access.actor.name
        change.save(update_fields=["cancelled_by"])
        journal.note(change, access.actor, "cancel", reason=reason)
        if change.state == Change.State.QUEUED:
            journal.conclude(change, Change.State.CANCELLED, [cancellation(change)])
        transaction.on_commit(partial(wake, apply_pending, change.cluster_id))


def why_not_keep(access: Access, change: Change) -> str:
    """The same goes for extending it."""
    cluster = change.cluster
    lent = [row.undo.inverse for row in change.lent.all()]
    if not may_make(access, change) or check_write(access, cluster, lent, Role.EDITOR):
        return "Only someone who may make this change can keep or extend it."
    if cluster.require_approval and is_own(access, change):
        return "This cluster requires a second person, so someone else must keep or extend the loan."
    if loan_checks.binding_loan(access, change, lent, loans.with_dependents(change)):
        return "This change depends on another loan, so only someone who may keep that one can keep or extend it."
    return ""


def _lock_loan(access: Access, change: Change) -> None:
    if refusal := why_not_keep(access, change):
        raise RequestRefused.because(403, "permission_denied", refusal)
    if Change.objects.select_for_update().get(pk=change.pk).loan not in Change.OPEN_LOAN:
        raise RequestRefused.because(409, "no_loan", f"Change {change.pk} is not a running loan.")
    if change.reverted_by.filter(state__in=Change.IN_PROGRESS).exists():
        raise RequestRefused.because(409, "returning", f"The loan of change {change.pk} is being undone right now.")


def _settle_dependents(kept: Change) -> None:
    """What depended on a kept loan is kept too, unless it depends on another loan as well."""
    for dependent in Change.objects.filter(ends_with=kept, loan__in=Change.OPEN_LOAN).order_by("pk"):
        # Without an author there is no role to judge by, so it stays a loan with the end that it has.
        if not dependent.author:
            continue
        lent = [row.undo.inverse for row in dependent.lent.all()]
        if other := loan_checks.binding_loan(Access(dependent.author), dependent, lent, {dependent.pk}):
            Change.objects.filter(pk=dependent.pk).update(ends_with=other, expires_at=other.expires_at)
        else:
            loans.keep(dependent)


def keep(access: Access, change: Change, reason: str) -> None:
    """Call off the return of a loan."""
    with transaction.atomic():
        _lock_loan(access, change)
        loans.keep(change)
        _settle_dependents(change)
        journal.note(change, access.actor, "keep", reason=reason)
    change.refresh_from_db()


def extend(access: Access, change: Change, expires_at: datetime, reason: str) -> None:
    """Give a loan another end. One that is stuck is tried again then."""
    if errors := loan_checks.end_errors(expires_at):
        raise RequestRefused(400, errors)
    with transaction.atomic():
        _lock_loan(access, change)
        # Ending it sooner is an undo, which can need more of a role than the loan did.
        undos = [row.undo for row in change.lent.all()]
        if expires_at < (change.expires_at or timezone.now()) and (
            forbidden := check_write(access, change.cluster, undos, Role.EDITOR)
        ):
            raise RequestRefused(403, forbidden)
        moved = Change.objects.filter(pk__in=loans.with_dependents(change))
        moved.update(expires_at=expires_at, loan=Change.Loan.RUNNING, loan_problems=[])
        moved.filter(pk=change.pk).update(ends_with=None)
        ends = {"before": {"expires_at": change.expires_at}, "after": {"expires_at": expires_at}}
        journal.note(change, access.actor, "extend", reason=reason, **ends)
    change.refresh_from_db()
