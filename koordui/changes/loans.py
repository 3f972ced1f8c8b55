"""The ledger of loans. Once every loan on a field has ended, the field has the value of its last permanent edit.

A loan stores an *undo* operation for every object that it changed. The undos of one object form a stack, oldest first.
A permanent edit removes its fields from every undo in the stack. A loan that ends is removed from the stack, wherever
it is.
"""

from collections.abc import Collection, Iterable
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from msgspec.structs import replace

from koordui.changes.handlers import HANDLERS, Handler, locks_of
from koordui.changes.models import Change, LentObject
from koordui.changes.moves import lent_elsewhere
from koordui.changes.operations import Document, Operation, locks_conflict
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped

Stacks = dict[tuple[str, str], list[LentObject]]
"""By kind and name, the oldest loan first."""


def due() -> QuerySet[Change]:
    """The loans whose end time has come. It leaves out those that are undone together with another loan."""
    running = Change.objects.filter(loan=Change.Loan.RUNNING, expires_at__lte=timezone.now())
    return running.exclude(ends_with__loan__in=Change.OPEN_LOAN)


def lent_objects(cluster: Cluster) -> Stacks:
    rows = LentObject.objects.filter(change__cluster=cluster).exclude(lent_elsewhere(cluster)).order_by("pk")
    return grouped(((row.kind, row.name), row) for row in rows)


def with_dependents(loan: Change) -> set[int]:
    return {loan.pk, *Change.objects.filter(ends_with=loan, loan__in=Change.OPEN_LOAN).values_list("pk", flat=True)}


def _without_loans(
    stack: list[LentObject], ending: Collection[int], now: Document
) -> tuple[Operation, list[Operation]]:
    """Returns the operation that ends some of a stack's loans, and the new undos of the loans that remain."""
    handler, name = HANDLERS[stack[0].kind], stack[0].name
    document, overwrites, undos = now, False, []
    for row in reversed(stack):
        undone, conflicts = handler.rebase(row.undo, document)
        document, overwrites = undone.after, overwrites or bool(conflicts)
    for row in stack:
        if row.change_id not in ending:
            redone, _ = handler.rebase(row.undo.inverse, document)
            document = redone.after
            undos.append(redone.inverse)
    return Operation(handler.kind, name, now, document, overwrites=overwrites, ends_loan=True), undos


def operations_to_end(cluster: Cluster, lent: Stacks, ending: Collection[int]) -> list[Operation]:
    """The operations that end these loans, on the objects as they are now."""
    affected = [key for key, stack in lent.items() if any(row.change_id in ending for row in stack)]
    operations = []
    for kind, handler in HANDLERS.items():
        names = [name for of_kind, name in affected if of_kind == kind]
        for name, now in handler.stored(cluster, names).items() if names else ():
            operations.append(_without_loans(lent[kind, name], ending, now)[0])
    return operations


def schedule(stack: list[LentObject]) -> list[tuple[list[Change], Operation]]:
    """For each end time of an object's loans, earliest first: the loans that end then, and what that will write."""
    document = top = _with_all_loans(stack)
    ended: set[int] = set()
    ends = []
    for expires_at in sorted({row.change.expires_at for row in stack if row.change.expires_at}):
        together = [row.change for row in stack if row.change.expires_at == expires_at]
        ended.update(loan.pk for loan in together)
        ending = replace(_without_loans(stack, ended, top)[0], before=document)
        ends.append((together, ending))
        document = ending.after
    return ends


# The functions below write to the database. Call them in the transaction that records the reason.


def start(loan: Change, applied: Iterable[Operation]) -> None:
    def undo(operation: Operation) -> Operation:
        if loan.ends_with_id and operation.after and not operation.before:
            return replace(operation.inverse, after=HANDLERS[operation.kind].left_after_loan(operation.after))
        return operation.inverse

    LentObject.objects.bulk_create(LentObject(change=loan, kind=op.kind, name=op.name, undo=undo(op)) for op in applied)


def end(loan: Change) -> None:
    ending = with_dependents(loan)
    for stack in lent_objects(loan.cluster).values():
        remaining = [row for row in stack if row.change_id not in ending]
        if remaining and len(remaining) < len(stack):
            for row, undo in zip(remaining, _without_loans(stack, ending, _with_all_loans(stack))[1], strict=True):
                _save_undo(row, undo)
    _close(ending, Change.Loan.ENDED)


def _with_all_loans(stack: list[LentObject]) -> Document:
    """The object with all its loans applied, rebuilt from the undos alone."""
    handler, document = HANDLERS[stack[0].kind], stack[0].undo.after
    for row in stack:
        document = handler.rebase(row.undo.inverse, document)[0].after
    return document


def keep(loan: Change) -> None:
    """A kept loan counts as a permanent edit that was made when the loan began, so later loans stay on top of it."""
    for stack in lent_objects(loan.cluster).values():
        for place, row in enumerate(stack):
            if row.change_id == loan.pk:
                _make_fields_permanent(stack[:place], row.undo.inverse)
    _close([loan.pk], Change.Loan.KEPT)


def make_permanent(change: Change, applied: Iterable[Operation]) -> None:
    """The change stores the values without any loans, so that reverting it does not make a lent value permanent."""
    lent, without_loans = lent_objects(change.cluster), {}
    for operation in applied:
        if stack := lent.get(key := operation.key):
            without_loans[key] = _without_loans(stack, {row.change_id for row in stack}, operation.before)[0].after
            _make_fields_permanent(stack, operation)
    if any(without_loans.values()):
        change.operations = [replace(op, without_loans=without_loans.get(op.key)) for op in change.operations]
        change.save(update_fields=["operations"])


def retry_stuck(cluster: Cluster, applied: Iterable[Operation]) -> None:
    """An edit may have removed whatever kept a stuck loan from being undone."""
    if stuck := list(LentObject.objects.filter(change__cluster=cluster, change__loan=Change.Loan.STUCK)):
        locks = locks_of(applied)
        related = {row.change_id for row in stuck if locks_conflict(locks, locks_of([row.undo]))}
        Change.objects.filter(pk__in=related).update(loan=Change.Loan.RUNNING, loan_problems=[])


def _make_fields_permanent(stack: list[LentObject], edit: Operation) -> None:
    handler = HANDLERS[edit.kind]
    for row in stack:
        sides = (row.undo.before, row.undo.after) if edit.verb == "update" else (None, None)
        lent, permanent = (_apply_edit(handler, edit, side) for side in sides)
        _save_undo(row, Operation(edit.kind, edit.name, lent, permanent))


def _apply_edit(handler: Handler[Any], edit: Operation, side: Document) -> Document:
    """Editing an object that a loan created does not make that object permanent."""
    rebased, conflicts = handler.rebase(edit, side)
    return None if side is None and (conflicts or edit.verb != "update") else rebased.after


def _save_undo(row: LentObject, undo: Operation) -> None:
    row.undo, rows = undo, LentObject.objects.filter(pk=row.pk)
    if HANDLERS[row.kind].same(undo.before, undo.after):
        rows.delete()
    else:
        rows.update(undo=undo)


def _close(ids: Collection[int], state: Change.Loan) -> None:
    LentObject.objects.filter(change__in=ids).delete()
    Change.objects.filter(pk__in=ids, loan__in=Change.OPEN_LOAN).update(loan=state, loan_problems=[])
