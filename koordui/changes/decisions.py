"""What a second person does with a change: approve it, decline it, or let a loan stand for good."""

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.models import Entry
from koordui.changes import journal
from koordui.changes.apply import apply_pending
from koordui.changes.handlers import by_handler
from koordui.changes.models import Change
from koordui.changes.submit import Assessment
from koordui.cluster.tasks import nudge
from koordui.web.errors import Refused


def may_make(access: Access, change: Change) -> bool:
    return not any(
        handler.authorise(access, change.cluster, operations, Role.EDITOR)
        for handler, operations in by_handler(change.operations).items()
    )


def is_own(access: Access, change: Change) -> bool:
    return change.author_id == access.user.pk


def approve(assessment: Assessment, change: Change, confirm: bool, reason: str) -> None:
    """`assessment` is the approver's own, of the change's operations against the present state."""
    access = assessment.access
    assert access
    if is_own(access, change):
        raise Refused.because(403, "own_change", "Nobody approves their own change.")
    if assessment.forbidden:
        raise Refused(403, assessment.forbidden)
    require_proposed(change)
    assessment.accept(confirm)
    _decide(access, change, Change.State.QUEUED, "approve", reason)
    nudge(apply_pending, change.cluster_id)


def decline(access: Access, change: Change, reason: str) -> None:
    """An author may withdraw their own proposal."""
    if not is_own(access, change) and not may_make(access, change):
        raise Refused.because(403, "permission_denied", "Only someone who may make this change can decline it.")
    _decide(access, change, Change.State.DECLINED, "decline", reason)


def require_proposed(change: Change) -> None:
    if change.state != Change.State.PROPOSED:
        raise Refused.because(409, "decided", f"Change {change.pk} is {change.state}, and awaits no decision.")


def _decide(access: Access, change: Change, state: Change.State, verb: str, reason: str) -> None:
    with transaction.atomic():
        require_proposed(Change.objects.select_for_update().get(pk=change.pk))
        change.state, change.decided_by, change.progressed = state, access.actor.name, timezone.now()
        change.save(update_fields=["state", "decided_by", "progressed"])
        Entry.objects.filter(change=change.pk).settle(state)
        journal.note(change, access.actor, verb, reason=reason)


def why_not_keep(access: Access, change: Change) -> str:
    if not may_make(access, change):
        return "Only someone who may make this change can keep it."
    if change.cluster.require_approval and is_own(access, change):
        return "This cluster requires a second person, so someone else must keep the loan."
    return ""


def keep(access: Access, change: Change, reason: str) -> None:
    """Call off the return of a loan."""
    if refusal := why_not_keep(access, change):
        raise Refused.because(403, "permission_denied", refusal)
    with transaction.atomic():
        if not Change.objects.filter(pk=change.pk, loan__in=Change.OPEN_LOAN).update(loan=Change.Loan.KEPT):
            raise Refused.because(409, "no_loan", f"Change {change.pk} is not a running loan.")
        change.loan = Change.Loan.KEPT
        journal.note(change, access.actor, "keep", reason=reason)
