"""Checking a change against loans: its own end time, and the running loans that it edits or depends on."""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import loans
from koordui.changes.handlers import HANDLERS, check_write, differences_of, group_by_handler, locks_of
from koordui.changes.models import Change
from koordui.changes.operations import Operation, locks_conflict
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem, ValidationResult
from koordui.web.templatetags.common_tags import utc_time

LONGEST_LOAN = timedelta(days=366)


class LoanTerms(NamedTuple):
    """When a change will be undone, if ever, and what its author must be told about loans."""

    expires_at: datetime | None
    ends_with: Change | None
    forbidden: list[Problem]
    validation: ValidationResult


class Dependency(NamedTuple):
    """A running loan without which a change would be invalid, or would need a role that its author lacks."""

    loan: Change
    must_end: bool
    """The author may not keep what is lent, so the change must end when the loan does."""


def loan_terms(
    access: Access | None,
    cluster: Cluster,
    operations: list[Operation],
    expires_at: datetime | None,
    ends_with: Change | None,
    forbidden: list[Problem],
) -> LoanTerms:
    """`ends_with` is the loan that a proposal was found to depend on. `forbidden` has the reasons known so far."""
    result = ValidationResult()
    ends_loan = any(operation.ends_loan for operation in operations)
    if expires_at and ends_loan:
        message = "A change that ends a loan cannot have an end time of its own."
        result.errors.append(Problem("invalid", "", "expires_at", message))
    elif expires_at:
        result.errors += end_time_errors(expires_at)
    if not access or result.errors:
        return LoanTerms(expires_at, ends_with, forbidden, result)
    if expires_at:
        forbidden = forbidden + check_undo(access, cluster, operations)

    # Approval does not free a proposal from the loan that its author depended on.
    if ends_with and ends_with.is_open_loan and not expires_at:
        needed: Dependency | None = Dependency(ends_with, must_end=True)
    else:
        needed = None if forbidden else _find_dependency(access, cluster, operations)
    ends_with = None
    if needed and (end := needed.loan.expires_at) and not (expires_at and expires_at <= end):
        depends = f"This change is possible only while a loan runs, until {utc_time(end)}."
        if not needed.must_end:
            message = f"{depends} If this change is still in effect then, koordui cannot undo that loan."
            result.warnings.append(Problem("blocks_return", "", "", message))
        elif expires_at or ends_loan:
            message = f"{depends} It must end by then."
            result.errors.append(Problem("outlasts_loan", "", "expires_at", message))
        else:
            expires_at, ends_with = end, needed.loan
            creates = any(operation.before is None for operation in operations)
            remainder = ", but a new quota stays, with no min and no namespaces" if creates else ""
            message = f"{depends} It is undone when that loan ends{remainder}."
            result.warnings.append(Problem("ends_with_loan", "", "", message))

    if expires_at:
        result.warnings.append(_end_time_warning(cluster, expires_at))
    elif not (forbidden or ends_loan):
        result.warnings += _lent_field_warnings(cluster, operations)
    return LoanTerms(expires_at, ends_with, forbidden, result)


def end_time_errors(expires_at: datetime) -> list[Problem]:
    if timezone.now() < expires_at < timezone.now() + LONGEST_LOAN:
        return []
    message = f"A loan must end in the future, and within {LONGEST_LOAN.days} days."
    return [Problem("invalid", "", "expires_at", message)]


def repeated_loan_errors(cluster: Cluster, operations: list[Operation], expires_at: datetime) -> list[Problem]:
    """A loan of values that are already on loan would change nothing. Its author probably wants another end time."""
    lent = loans.lent_objects(cluster)
    for operation in operations:
        stack = lent.get(operation.key)
        if stack and (end := stack[-1].change.expires_at) and end != expires_at:
            message = (
                f"{operation.name} already has these values, and has a loan until {utc_time(end)}. "
                "To change when that loan ends, extend it."
            )
            return [Problem("already_lent", operation.name, "expires_at", message)]
    return []


def limiting_loan(
    access: Access, change: Change, operations: list[Operation], own_loans: Collection[int] = ()
) -> Change | None:
    """The running loan that a stored change must end with, if there is one."""
    if access.has(Role.EDITOR, change.cluster):
        return None
    needed = _find_dependency(access, change.cluster, operations, own_loans)
    return needed.loan if needed and needed.must_end else None


def _end_time_warning(cluster: Cluster, expires_at: datetime) -> Problem:
    pods = (
        "Revoking is on, so the scheduler will then evict preemptible pods that exceed their quota's runtime."
        if cluster.config.revoking
        else "Running pods stay, because revoking is off. Their resources are freed only when they finish."
    )
    return Problem(
        "loan", "", "expires_at", f"This is a loan: koordui will undo this change at {utc_time(expires_at)}. {pods}"
    )


def check_undo(access: Access, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    undo = [operation.inverse for operation in operations]
    return [
        replace(problem, message=f"To make a loan, you must also be allowed to undo it. {problem.message}")
        for problem in check_write(access, cluster, undo, Role.EDITOR, after=operations)
    ]


def _lent_field_warnings(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    lent, warnings = loans.lent_objects(cluster), []
    for operation in operations:
        if stack := lent.get(operation.key):
            name, on_loan = operation.name, {changed.field for row in stack for changed in differences_of(row.undo)}
            for field in sorted(on_loan & {changed.field for changed in differences_of(operation)}):
                message = f"{field} of {name} is on loan. This edit is permanent, so it stays when the loan ends."
                warnings.append(Problem("ends_loan", name, field, message))
    return warnings


def _find_dependency(
    access: Access, cluster: Cluster, operations: list[Operation], own_loans: Collection[int] = ()
) -> Dependency | None:
    """Simulates the end of each running loan, the earliest first, and checks the operations after each.

    If the operations are already applied, `own_loans` has the ids of the loans that applied them.
    """
    lent = _relevant_objects(access, cluster, operations)
    running = {row.change_id for stack in lent.values() for row in stack}.difference(own_loans)
    if not running:
        return None
    after_all = loans.operations_to_end(cluster, lent, {*running, *own_loans})
    if _must_end_before(access, cluster, operations, after_all) is None:
        return None

    dependent = Change.objects.filter(pk__in=running, ends_with__loan__in=Change.OPEN_LOAN)
    ends_with = dict(dependent.values_list("pk", "ends_with"))
    independent = Change.objects.filter(pk__in={ends_with.get(pk, pk) for pk in running}).defer("operations")
    ended, first = set(own_loans), None
    for loan in independent.order_by("expires_at", "-pk"):
        ended |= loans.with_dependents(loan)
        must_end = _must_end_before(access, cluster, operations, loans.operations_to_end(cluster, lent, ended))
        if must_end:
            return Dependency(loan, must_end=True)
        if must_end is not None:
            first = first or Dependency(loan, must_end=False)
    return first


def _relevant_objects(access: Access, cluster: Cluster, operations: list[Operation]) -> loans.Stacks:
    """The lent objects that can affect these operations. For a role on a subtree, that is all that the user sees."""
    if not (lent := loans.lent_objects(cluster)):
        return {}
    if access.has(Role.EDITOR, cluster):
        locks = locks_of(operations)
        rows = (row for stack in lent.values() for row in stack)
        related = {row.change_id for row in rows if locks_conflict(locks, locks_of([row.undo]))}
        return {key: stack for key, stack in lent.items() if any(row.change_id in related for row in stack)}
    visible = {
        (kind, name)
        for kind in {kind for kind, _ in lent}
        for name in HANDLERS[kind].visible_names(access, cluster, {name for of_kind, name in lent if of_kind == kind})
    }
    return {key: stack for key, stack in lent.items() if key in visible}


def _must_end_before(
    access: Access, cluster: Cluster, operations: list[Operation], undos: list[Operation]
) -> bool | None:
    """Checks the operations against the cluster as it would be after `undos`, which end some loans.

    Returns None if they would still be fine. Otherwise returns whether the user lacks the role to keep those loans.
    """
    undone = {undo.key: undo for undo in undos}
    rebased = [HANDLERS[op.kind].rebase(op, undone[op.key].after)[0] if op.key in undone else op for op in operations]
    if check_write(access, cluster, rebased, Role.EDITOR, after=undos):
        return True
    combined = undone | {op.key: Operation(*op.key, undone.get(op.key, op).before, op.after) for op in rebased}
    # An operation that ends a loan is among the undos itself, and its errors count as its own.
    own = {operation.key for operation in operations if operation.ends_loan}
    others = [undo for undo in undos if undo.key not in own]
    if not (errors := _errors(cluster, list(combined.values()))) or not errors - _errors(cluster, others):
        return None
    return bool(check_write(access, cluster, [undo.inverse for undo in undos], Role.EDITOR, after=undos))


def _errors(cluster: Cluster, operations: list[Operation]) -> set[tuple[str, str, str]]:
    return {
        (problem.code, problem.object, problem.field)
        for handler, group in group_by_handler(operations).items()
        for problem in handler.validate(cluster, group)
    }
