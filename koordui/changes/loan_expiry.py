"""Taking loans back when they are due."""

from django.db import transaction

from koordui.audit.actors import KOORDUI
from koordui.changes import journal, loans
from koordui.changes.locks import is_busy
from koordui.changes.models import Change
from koordui.changes.revert import operations_to_revert
from koordui.changes.submit import assess, submit
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem

MOST_ATTEMPTS = 3
"""A return that another edit overtook is worked out afresh."""


def undo_due_loan(cluster: Cluster) -> bool:
    """Queue the return of one due loan, and answer whether there was one. The latest goes first, as in any undo."""
    for loan in loans.due().filter(cluster=cluster).select_related("cluster").order_by("-pk"):
        attempts = list(loan.reverted_by.filter(source=Change.Source.LOAN, created__gte=loan.expires_at).order_by("pk"))
        if any(attempt.in_progress for attempt in attempts) or is_busy(
            cluster.pk, operations := operations_to_revert(loan)
        ):
            continue
        if attempts and (attempts[-1].state != Change.State.CONFLICT or len(attempts) >= MOST_ATTEMPTS):
            _give_up(loan, attempts[-1].problems)
            continue
        try:
            assessment = assess(None, cluster, operations)
            assessment.check()
            expected = {code for handler in assessment.previews for code in handler.loan_harms}
            if unexpected := [harm for harm in assessment.verdict.harms if harm.code not in expected]:
                raise Invalid(unexpected)
            reason = f"The loan of change {loan.pk} has ended."
            if submit(assessment, confirm=True, source=Change.Source.LOAN, reason=reason, reverts=loan):
                return True
        except Invalid as invalid:
            _give_up(loan, invalid.problems)
    return False


def _give_up(loan: Change, problems: list[Problem]) -> None:
    with transaction.atomic():
        if loans.due().filter(pk=loan.pk).update(loan=Change.Loan.STUCK, loan_problems=problems):
            journal.note(loan, KOORDUI, "expire", outcome="failed", detail="The loan is due, and cannot be undone.")
