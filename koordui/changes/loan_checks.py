"""How a change stands to loans: its own end time, and the running loans that it edits or depends on."""

from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import loans
from koordui.changes.differences import differences
from koordui.changes.handlers import HANDLERS, by_handler, presented, refusals
from koordui.changes.locks import locks_of, overlap
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.web.tags import stamp

LONGEST_LOAN = timedelta(days=366)


class Dependency(NamedTuple):
    """A running loan without which a change would be invalid, or beyond its author's role."""

    loan: Change
    binding: bool
    """The author could not keep what is lent, so the change must end when the loan does."""


def end_errors(expires_at: datetime) -> list[Problem]:
    if timezone.now() < expires_at < timezone.now() + LONGEST_LOAN:
        return []
    return [
        Problem("invalid", "", "expires_at", f"A loan must end in the future, and within {LONGEST_LOAN.days} days.")
    ]


def end_warning(cluster: Cluster, expires_at: datetime) -> Problem:
    pods = (
        "Revoking is on, so the scheduler will then evict preemptible pods that exceed their quota's runtime."
        if cluster.setup.monitor_all_quotas and cluster.setup.enable_runtime_quota
        else "Running pods stay, because revoking is off: what they use comes back only as they end."
    )
    return Problem("loan", "", "expires_at", f"koordui will undo this change at {stamp(expires_at)}. {pods}")


def lent_near(access: Access, cluster: Cluster, operations: list[Operation]) -> loans.Stacks:
    """The lent objects that the user sees, of the loans that have to do with these operations."""
    if not (lent := loans.stacks(cluster)):
        return {}
    locks = locks_of(operations)
    near = {row.change_id for stack in lent.values() for row in stack if overlap(locks, locks_of([row.undo]))}
    keys = [key for key, stack in lent.items() if any(row.change_id in near for row in stack)]
    seen = {
        (kind, name)
        for kind in {kind for kind, _ in keys}
        for name in HANDLERS[kind].visible(access, cluster, {name for of_kind, name in keys if of_kind == kind})
    }
    return {key: lent[key] for key in keys if key in seen}


def dependency(access: Access, cluster: Cluster, operations: list[Operation], lent: loans.Stacks) -> Dependency | None:
    """Ends the loans in thought, the earliest first, and tries the operations after each."""
    running = Change.objects.filter(pk__in={row.change_id for stack in lent.values() for row in stack})
    ended, first = set[int](), None
    for loan in running.exclude(ends_with__loan__in=Change.OPEN_LOAN).defer("operations").order_by("expires_at", "-pk"):
        ended |= loans.with_dependents([loan.pk])
        returns = {(op.kind, op.name): op for op in loans.returning(cluster, lent, ended)}
        afterwards = [
            HANDLERS[op.kind].rebase(op, returns[key].after)[0] if (key := (op.kind, op.name)) in returns else op
            for op in operations
        ]
        if refusals(access, cluster, afterwards, Role.EDITOR):
            return Dependency(loan, binding=True)
        both = returns | {
            (op.kind, op.name): Operation(op.kind, op.name, returns.get((op.kind, op.name), op).before, op.after)
            for op in afterwards
        }
        if (errors := _errors(cluster, list(both.values()))) and errors - _errors(cluster, list(returns.values())):
            if refusals(access, cluster, [operation.inverse for operation in returns.values()], Role.EDITOR):
                return Dependency(loan, binding=True)
            first = first or Dependency(loan, binding=False)
    return first


def _errors(cluster: Cluster, operations: list[Operation]) -> set[tuple[str, str, str]]:
    found = (problem for handler, own in by_handler(operations).items() for problem in handler.errors(cluster, own))
    return {(problem.code, problem.object, problem.field) for problem in found}


def lent_field_warnings(operations: list[Operation], lent: loans.Stacks) -> list[Problem]:
    """For a permanent change."""
    warnings = []
    for operation in operations:
        if stack := lent.get((operation.kind, operation.name)):
            on_loan = {difference.field for row in stack for difference in differences(**presented(row.undo))}
            for field in sorted(on_loan & {difference.field for difference in differences(**presented(operation))}):
                message = (
                    f"{field} of {operation.name} is on loan. This edit is permanent, so it stays when the loan ends."
                )
                warnings.append(Problem("ends_loan", operation.name, field, message))
    return warnings
