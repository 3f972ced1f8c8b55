"""How a change stands to loans: its own end time, and the running loans that it edits or depends on."""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import loans
from koordui.changes.handlers import HANDLERS, check_write, differences_of, group_by_handler
from koordui.changes.locks import locks_of, overlap
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.web.templatetags.common_tags import stamp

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
        if cluster.setup.revoking
        else "Running pods stay, because revoking is off: what they use comes back only as they end."
    )
    return Problem("loan", "", "expires_at", f"koordui will undo this change at {stamp(expires_at)}. {pods}")


def undo_refusals(access: Access, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    found = check_write(access, cluster, [operation.inverse for operation in operations], Role.EDITOR, after=operations)
    return [replace(problem, message=f"A loan also needs the role to undo it. {problem.message}") for problem in found]


def lent_near(access: Access, cluster: Cluster, operations: list[Operation]) -> loans.Stacks:
    """The lent objects that may bear on these operations: for a role on a subtree, all that it sees."""
    if not (lent := loans.lent_objects(cluster)):
        return {}
    if access.has(Role.EDITOR, cluster):
        locks = locks_of(operations)
        near = {row.change_id for stack in lent.values() for row in stack if overlap(locks, locks_of([row.undo]))}
        return {key: stack for key, stack in lent.items() if any(row.change_id in near for row in stack)}
    seen = {
        (kind, name)
        for kind in {kind for kind, _ in lent}
        for name in HANDLERS[kind].visible_names(access, cluster, {name for of_kind, name in lent if of_kind == kind})
    }
    return {key: stack for key, stack in lent.items() if key in seen}


def dependency(
    access: Access, cluster: Cluster, operations: list[Operation], ended: Collection[int] = ()
) -> Dependency | None:
    """Ends the loans in thought, the earliest first, and tries the operations after each.

    `ended` has the loans that lent these very operations, if they are made already.
    """
    lent = lent_near(access, cluster, operations)
    lenders = {row.change_id for stack in lent.values() for row in stack}.difference(ended)
    if (
        not lenders
        or _trouble(access, cluster, operations, loans.operations_to_end(cluster, lent, {*lenders, *ended})) is None
    ):
        return None
    leaders = Change.objects.filter(pk__in=lenders, ends_with__loan__in=Change.OPEN_LOAN).values_list("pk", "ends_with")
    ids = lenders - {pk for pk, _ in leaders} | {leader for _, leader in leaders}
    ended, first = set(ended), None
    for loan in Change.objects.filter(pk__in=ids).defer("operations").order_by("expires_at", "-pk"):
        ended |= loans.with_dependents(loan)
        binding = _trouble(access, cluster, operations, loans.operations_to_end(cluster, lent, ended))
        if binding:
            return Dependency(loan, binding=True)
        first = first or (None if binding is None else Dependency(loan, binding=False))
    return first


def _trouble(access: Access, cluster: Cluster, operations: list[Operation], returns: list[Operation]) -> bool | None:
    """None if the operations would be fine after these returns. Otherwise, whether that is beyond the user's role."""
    returned = {(op.kind, op.name): op for op in returns}
    afterwards = [
        HANDLERS[op.kind].rebase(op, returned[key].after)[0] if (key := (op.kind, op.name)) in returned else op
        for op in operations
    ]
    if check_write(access, cluster, afterwards, Role.EDITOR, after=returns):
        return True
    both = returned | {
        (op.kind, op.name): Operation(op.kind, op.name, returned.get((op.kind, op.name), op).before, op.after)
        for op in afterwards
    }
    # An operation that ends a loan is among the returns itself, and its errors are its own.
    own = {(op.kind, op.name) for op in operations if op.ends_loan}
    others = [op for key, op in returned.items() if key not in own]
    if not (errors := _errors(cluster, list(both.values()))) or not errors - _errors(cluster, others):
        return None
    return bool(check_write(access, cluster, [op.inverse for op in returns], Role.EDITOR, after=returns))


def binding_loan(
    access: Access, change: Change, operations: list[Operation], ended: Collection[int] = ()
) -> Change | None:
    """The loan that a stored change must end with, if there is one."""
    if access.has(Role.EDITOR, change.cluster):
        return None
    needed = dependency(access, change.cluster, operations, ended)
    return needed.loan if needed and needed.binding else None


def _errors(cluster: Cluster, operations: list[Operation]) -> set[tuple[str, str, str]]:
    found = (
        problem for handler, own in group_by_handler(operations).items() for problem in handler.validate(cluster, own)
    )
    return {(problem.code, problem.object, problem.field) for problem in found}


def lent_field_warnings(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    """For a permanent change."""
    lent, warnings = loans.lent_objects(cluster), []
    for operation in operations:
        if stack := lent.get((operation.kind, operation.name)):
            on_loan = {difference.field for row in stack for difference in differences_of(row.undo)}
            for field in sorted(on_loan & {difference.field for difference in differences_of(operation)}):
                message = (
                    f"{field} of {operation.name} is on loan. This edit is permanent, so it stays when the loan ends."
                )
                warnings.append(Problem("ends_loan", operation.name, field, message))
    return warnings


def repetition_errors(cluster: Cluster, operations: list[Operation], expires_at: datetime) -> list[Problem]:
    """For a loan that would change nothing, as its values are lent already. Its author surely means another end."""
    lent = loans.lent_objects(cluster)
    for operation in operations:
        stack = lent.get((operation.kind, operation.name))
        if stack and (end := stack[-1].change.expires_at) and end != expires_at:
            message = (
                f"{operation.name} has these values already, and a loan until {stamp(end)}. "
                "To give that loan another end, extend it."
            )
            return [Problem("already_lent", operation.name, "expires_at", message)]
    return []
