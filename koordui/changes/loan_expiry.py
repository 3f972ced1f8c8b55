"""Undoing loans when their end time comes."""

from django.db import transaction

from koordui.audit.actors import KOORDUI
from koordui.changes import journal, loans
from koordui.changes.apply import is_locked
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change
from koordui.changes.moves import moved_problem
from koordui.changes.preview import preview_change
from koordui.changes.revert import operations_to_revert
from koordui.changes.submit import submit
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem

MOST_ATTEMPTS = 3
"""An undo that conflicts with another edit is computed again and retried, up to this many attempts."""


def undo_due_loan(cluster: Cluster) -> bool:
    """Queues the undo of one loan that is due, the newest first. Returns whether it did."""
    for loan in loans.due().filter(cluster=cluster).select_related("cluster").order_by("-pk"):
        attempts = list(loan.reverted_by.filter(source=Change.Source.LOAN, created__gte=loan.expires_at).order_by("pk"))
        if any(attempt.in_progress for attempt in attempts):
            continue
        if moved := moved_problem(loan):
            _mark_stuck(loan, [moved])
            continue
        if is_locked(cluster.pk, operations := operations_to_revert(loan)):
            continue
        if attempts and (attempts[-1].state != Change.State.CONFLICT or len(attempts) >= MOST_ATTEMPTS):
            _mark_stuck(loan, attempts[-1].problems)
            continue
        try:
            preview = preview_change(None, cluster, operations)
            preview.raise_for_errors()
            expected = {code for kind in preview.effects for code in HANDLERS[kind].loan_harms}
            if unexpected := [harm for harm in preview.harms if harm.code not in expected]:
                raise Invalid(unexpected)
            reason = f"The loan of change {loan.pk} has ended."
            if submit(preview, confirm=True, source=Change.Source.LOAN, reason=reason, reverts=loan):
                return True
        except Invalid as invalid:
            _mark_stuck(loan, invalid.problems)
    return False


def _mark_stuck(loan: Change, problems: list[Problem]) -> None:
    with transaction.atomic():
        if loans.due().filter(pk=loan.pk).update(loan=Change.Loan.STUCK, loan_problems=problems):
            detail = "The loan is due, and cannot be undone."
            journal.record_action(loan, KOORDUI, "expire", outcome="failed", detail=detail)
