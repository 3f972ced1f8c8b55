"""The operations that revert a change, or resume one that failed, starting from the objects as they are now."""

from typing import Any

from msgspec.structs import replace

from koordui.changes import loans
from koordui.changes.handlers import HANDLERS, Handler, group_by_handler, is_reversible
from koordui.changes.models import Change
from koordui.changes.moves import require_same_config_map
from koordui.changes.operations import Document, Operation
from koordui.web.errors import RequestRefused


def operations_to_revert(change: Change) -> list[Operation]:
    _require_reversible(change, "reverted")
    if not change.took_effect:
        raise RequestRefused.because(
            409, "nothing_stands", f"Change {change.pk} is {change.state}, so there is nothing to revert."
        )
    require_same_config_map(change)
    if change.is_open_loan:
        return loans.operations_to_end(
            change.cluster, loans.lent_objects(change.cluster), loans.with_dependents(change)
        )
    if change.loan == Change.Loan.ENDED:
        return []
    return _rebase_all(change, [_undo(operation) for operation in change.applied_operations().values()])


def _require_reversible(change: Change, participle: str) -> None:
    if not is_reversible(change.operations):
        message = f"Change {change.pk} evicts pods, so it cannot be {participle}."
        raise RequestRefused.because(409, "irreversible", message)


def _undo(operation: Operation) -> Operation:
    """If the edit replaced a lent value, the undo restores the permanent value from before the loan."""
    if operation.without_loans:
        return HANDLERS[operation.kind].rebase(operation, operation.without_loans)[0].inverse
    return operation.inverse


def operations_to_resume(change: Change) -> list[Operation]:
    _require_reversible(change, "resumed")
    if not change.unsuccessful:
        raise RequestRefused.because(
            409, "not_resumable", f"Change {change.pk} is {change.state}, so there is nothing to resume."
        )
    require_same_config_map(change)
    if change.reverts and change.reverts.is_open_loan:
        return operations_to_revert(change.reverts)
    done = change.applied_operations()
    # An object that only a temporary step changed gets its original values back.
    goals = {key: Operation(op.kind, op.name, op.before, op.before) for key, op in done.items()}
    goals |= {op.key: op for op in change.operations}
    rest = [
        Operation(goal.kind, goal.name, done[key].after if key in done else goal.before, goal.after)
        for key, goal in goals.items()
    ]
    return _rebase_all(change, rest)


def _rebase_all(change: Change, operations: list[Operation]) -> list[Operation]:
    rebased = []
    for handler, group in group_by_handler(operations).items():
        if taken := sorted(handler.replaced_names(change.cluster, change.pk)):
            message = (
                f"The name {taken[0]} now belongs to a different {handler.kind} from the one in change {change.pk}."
            )
            raise RequestRefused.because(409, "replaced", message, object=taken[0])
        stored = handler.stored(change.cluster, [operation.name for operation in group])
        rebased += [_rebase(handler, operation, stored[operation.name]) for operation in group]
    return rebased


def _rebase(handler: Handler[Any], operation: Operation, now: Document) -> Operation:
    rebased, conflicts = handler.rebase(operation, now)
    return replace(rebased, overwrites=bool(conflicts), exact=False, ends_loan=False)
