"""Bringing operations that were stored earlier up to date, so that they overwrite nobody's edit.

A loan is not such an edit, so they are compared with the *permanent* documents: the objects without their loans.
"""

from typing import NamedTuple

from msgspec.structs import replace

from koordui.changes import loans
from koordui.changes.handlers import HANDLERS, differences_of, group_by_handler
from koordui.changes.operations import Document, Operation
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.web.errors import RequestRefused

Documents = dict[tuple[str, str], Document]
"""By kind and name."""


class WindowOperations(NamedTuple):
    permanent: list[Operation]
    """What a window does to the permanent documents."""
    present: list[Operation]
    """The same values, set on the objects as they are now."""
    waits_for: list[Problem]
    """The fields whose running loans the window would take something from."""


def present_and_permanent(cluster: Cluster, operations: list[Operation]) -> tuple[Documents, Documents]:
    present = {
        (handler.kind, name): document
        for handler, group in group_by_handler(operations).items()
        for name, document in handler.stored(cluster, {operation.name for operation in group}).items()
    }
    lent = {key: stack for key, stack in loans.lent_objects(cluster).items() if key in present}
    running = {row.change_id for stack in lent.values() for row in stack}
    return present, present | {undo.key: undo.after for undo in loans.operations_to_end(cluster, lent, running)}


def fields_of(operation: Operation) -> set[str]:
    return {difference.field for difference in differences_of(operation)}


def noting_loans(cluster: Cluster, operations: list[Operation]) -> list[Operation]:
    """The operations to store for a later start. Each remembers its permanent document, if a loan hides that."""
    present, permanent = present_and_permanent(cluster, operations)
    return [
        replace(op, without_loans=permanent[op.key] if permanent[op.key] != present[op.key] else None)
        for op in operations
    ]


def at_start(cluster: Cluster, operations: list[Operation]) -> list[Operation]:
    """The operations of a change that starts later. One that conflicts is left as it is, for the preview to report."""
    present, permanent = present_and_permanent(cluster, operations)

    def brought_forward(operation: Operation) -> Operation:
        handler, now, base = HANDLERS[operation.kind], present[operation.key], permanent[operation.key]
        if operation.verb != "update" or operation.exact or now is None or base is None:
            return operation
        as_seen = handler.rebase(operation, operation.without_loans or operation.before)[0]
        return operation if handler.rebase(as_seen, base)[1] else handler.rebase(operation, now)[0]

    return [replace(brought_forward(operation), without_loans=None) for operation in operations]


def with_lent_values(cluster: Cluster, asked: list[Operation], needed: list[Operation]) -> list[Operation]:
    """The `needed` operations of a permanent change, and those `asked` edits that only a loan makes needless for now.

    Such an edit writes nothing, but it must make the lent value permanent, or the end of the loan would undo it.
    """
    present, permanent = present_and_permanent(cluster, asked)
    operations = {operation.key: operation for operation in needed}
    for operation in asked:
        handler, now, base = HANDLERS[operation.kind], present[operation.key], permanent[operation.key]
        if operation.verb != "update" or now is None or base is None or now == base:
            continue
        written = operations.get(operation.key) or replace(operation, before=now, after=now)
        unedited = handler.rebase(handler.rebase(operation, base)[0].inverse, written.after)[0].after
        if not handler.same(before := handler.rebase(written.inverse, unedited)[0].after, now):
            operations[operation.key] = replace(written, before=before, exact=False)
    return list(operations.values())


def moved_to(operation: Operation, base: Document) -> Operation:
    """The operation with its amounts counted from `base`, so that 16 more stays 16 more. Other fields are unchanged."""
    handler, name = HANDLERS[operation.kind], operation.name
    if not (operation.before and operation.after and base):
        return operation
    before, after, now = (handler.amounts(name, side) for side in (operation.before, operation.after, base))
    moved = [f for f in before.keys() & after.keys() & now.keys() if before[f] not in (after[f], now[f])]
    if not moved:
        return operation
    return replace(
        operation,
        before=handler.with_amounts(name, operation.before, {field: now[field] for field in moved}),
        after=handler.with_amounts(name, operation.after, {f: now[f] + after[f] - before[f] for f in moved}),
    )


def for_schedule(cluster: Cluster, operations: list[Operation]) -> list[Operation]:
    """The operations that a schedule stores: the same values, set on the permanent documents."""
    _, permanent = present_and_permanent(cluster, operations)
    plain = (Operation(op.kind, op.name, op.before, op.after) for op in operations)
    return [HANDLERS[op.kind].rebase(op, permanent[op.key] or op.before)[0] for op in plain]


def for_window(cluster: Cluster, operations: list[Operation]) -> WindowOperations:
    """What a window of a schedule would write now. Raises RequestRefused if an edit or a deletion rules that out."""
    present, permanent = present_and_permanent(cluster, operations)
    window = WindowOperations([], [], [])
    for operation in operations:
        handler, name = HANDLERS[operation.kind], operation.name
        now, base = present[operation.key], permanent[operation.key]
        if operation.before and now is None:
            raise RequestRefused.because(409, "deleted", f"The {operation.kind} {name} no longer exists.", object=name)
        wanted, conflict = handler.rebase_or_conflict(moved_to(operation, base), base)
        if conflict:
            raise RequestRefused(409, [conflict])
        old, lent, new = (handler.amounts(name, side) if side else {} for side in (base, now, wanted.after))
        for field in sorted(field for field, amount in new.items() if amount < 0):
            message = f"{field} of {name} is now smaller than what the schedule takes from it."
            raise RequestRefused.because(409, "negative", message, object=name, field=field)
        # A window may go further than a running loan, because the borrower then loses nothing.
        further = {f for f in old.keys() & lent.keys() & new.keys() if (lent[f] - old[f]) * (new[f] - lent[f]) > 0}
        for field in sorted(fields_of(wanted) & fields_of(Operation(*operation.key, base, now)) - further):
            message = f"Another loan has {field} of {name}, and the window cannot start before that loan ends."
            window.waits_for.append(Problem("lent", name, field, message))
        window.permanent.append(wanted)
        window.present.append(handler.rebase(wanted, now)[0])
    return window
