"""Taking loans back when they are due."""

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from koordui.audit.actors import KOORDUI
from koordui.changes import journal
from koordui.changes.models import Change
from koordui.changes.replay import reverting
from koordui.changes.submit import assess, submit
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem


def due() -> QuerySet[Change]:
    return Change.objects.filter(loan=Change.Loan.RUNNING, expires_at__lte=timezone.now())


def take_back(cluster: Cluster) -> bool:
    """Queue the return of one due loan, and answer whether there was one. The latest goes first, as in any undo."""
    for loan in due().filter(cluster=cluster).select_related("cluster").order_by("-pk"):
        if tried := loan.reverted_by.filter(source=Change.Source.LOAN).first():
            _give_up(loan, tried.problems)
            continue
        try:
            assessment = assess(None, cluster, reverting(loan))
            assessment.check()
            expected = {code for handler in assessment.previews for code in handler.loan_harms}
            if unexpected := [harm for harm in assessment.verdict.harms if harm.code not in expected]:
                raise Invalid(unexpected)
            reason = f"The loan of change {loan.pk} has ended."
            if submit(assessment, confirm=True, source=Change.Source.LOAN, reason=reason, reverts=loan):
                return True
            Change.objects.filter(pk=loan.pk).update(loan=Change.Loan.ENDED)
        except Invalid as invalid:
            _give_up(loan, invalid.problems)
    return False


def _give_up(loan: Change, problems: list[Problem]) -> None:
    with transaction.atomic():
        Change.objects.filter(pk=loan.pk).update(loan=Change.Loan.STUCK, loan_problems=problems)
        journal.note(loan, KOORDUI, "expire", outcome="failed", detail="The loan is due and can no longer be reverted.")
