"""What koordui will put back by itself once an admin resumes or thaws a cluster."""

from koordui.changes import loans, pins
from koordui.changes.handlers import differences_of
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.revert import operations_to_revert
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem
from koordui.web.templatetags.common_tags import stamp

PIN_RESTORE = "pin_restore"
LOAN_RETURN = "loan_return"
"""Its object is the number of the loan's change."""
NAMED = 5


def waiting_writes(cluster: Cluster) -> tuple[list[Problem], list[Operation]]:
    """A problem for each pin that has drifted and each loan that is due, and the operations that they come to."""
    problems, operations = [], []
    for pin, operation in pins.drifted(cluster).items():
        message = f"The {pin.kind} {pin.name} is pinned, so koordui will {_described([operation])}."
        problems.append(Problem(PIN_RESTORE, pin.name, "", message))
        operations.append(operation)
    for loan in loans.due().filter(cluster=cluster).select_related("cluster").order_by("pk"):
        try:
            reverts = operations_to_revert(loan)
        except Invalid:
            reverts = []
        assert loan.expires_at
        ended = f"The loan of change {loan.pk} was due at {stamp(loan.expires_at)}"
        message = f"{ended}, so koordui will {_described(reverts) or 'end it'}."
        problems.append(Problem(LOAN_RETURN, str(loan.pk), "", message))
        operations += reverts
    return problems, operations


def running_loans(cluster: Cluster) -> list[Problem]:
    """A warning of the loans that are not yet due."""
    running = Change.objects.filter(cluster=cluster, loan=Change.Loan.RUNNING).exclude(pk__in=loans.due())
    if not (numbers := [str(number) for number in running.order_by("pk").values_list("pk", flat=True)]):
        return []
    message = (
        f"These changes are loans that koordui will revert later: {_listed(numbers, ', ')}. "
        "If the database came from a backup, keep again any that were kept after the backup was taken."
    )
    return [Problem("loans_running", cluster.name, "", message)]


def _listed(parts: list[str], separator: str) -> str:
    return separator.join(parts[:NAMED]) + (f" and {len(parts) - NAMED:,} more" if len(parts) > NAMED else "")


def _described(operations: list[Operation]) -> str:
    parts = []
    for operation in operations:
        if operation.verb != "update":
            parts.append(f"{operation.verb} {operation.name}")
            continue
        parts += [
            f"change {field} of {operation.name} from {before or 'unset'} to {after or 'unset'}"
            for field, before, after in differences_of(operation)
        ]
    return _listed(parts, "; ")
