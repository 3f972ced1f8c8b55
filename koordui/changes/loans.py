"""What is on loan, so that once all loans on a field have ended, it holds what the last permanent edit set.

Each loan keeps an undo for every object that it changed. The undos of one object form a stack. A permanent edit takes
its fields out of all of them, and a loan that ends is taken out of the stack wherever it lies.
"""

from collections.abc import Collection, Iterable
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from msgspec.structs import replace

from koordui.changes.handlers import HANDLERS, Handler
from koordui.changes.locks import locks_of, overlap
from koordui.changes.models import Change, LentObject
from koordui.changes.operations import Document, Operation
from koordui.cluster.models import Cluster

Stacks = dict[tuple[str, str], list[LentObject]]
"""By kind and name, the oldest loan first."""


def due() -> QuerySet[Change]:
    """Without the changes that are undone together with another loan."""
    running = Change.objects.filter(loan=Change.Loan.RUNNING, expires_at__lte=timezone.now())
    return running.exclude(ends_with__loan__in=Change.OPEN_LOAN)


def lent_objects(cluster: Cluster) -> Stacks:
    found: Stacks = {}
    for row in LentObject.objects.filter(change__cluster=cluster).order_by("pk"):
        found.setdefault((row.kind, row.name), []).append(row)
    return found


def with_dependents(loan: Change) -> set[int]:
    return {loan.pk, *Change.objects.filter(ends_with=loan, loan__in=Change.OPEN_LOAN).values_list("pk", flat=True)}


def _without(stack: list[LentObject], ending: Collection[int], now: Document) -> tuple[Operation, list[Operation]]:
    """The operation that takes some loans out of a stack, and the undos of the loans that remain."""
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
            operations.append(_without(lent[kind, name], ending, now)[0])
    return operations


def schedule(stack: list[LentObject]) -> list[tuple[list[Change], Operation]]:
    """The loans of one object that end together, the earliest first, and what their end will write."""
    document = top = _top(stack)
    ended: set[int] = set()
    ends = []
    for expires_at in sorted({row.change.expires_at for row in stack if row.change.expires_at}):
        together = [row.change for row in stack if row.change.expires_at == expires_at]
        ended.update(loan.pk for loan in together)
        ending = replace(_without(stack, ended, top)[0], before=document)
        ends.append((together, ending))
        document = ending.after
    return ends


# The functions below write, inside the transaction that records why.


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
            for row, undo in zip(remaining, _without(stack, ending, _top(stack))[1], strict=True):
                _rewrite(row, undo)
    _close(ending, Change.Loan.ENDED)


def _top(stack: list[LentObject]) -> Document:
    """The object with all its loans, as far as they tell."""
    handler, document = HANDLERS[stack[0].kind], stack[0].undo.after
    for row in stack:
        document = handler.rebase(row.undo.inverse, document)[0].after
    return document


def keep(loan: Change) -> None:
    """A kept loan is a permanent edit that was made when it was lent, so later loans stay on top of it."""
    for stack in lent_objects(loan.cluster).values():
        for place, row in enumerate(stack):
            if row.change_id == loan.pk:
                _take_out(stack[:place], row.undo.inverse)
    _close([loan.pk], Change.Loan.KEPT)


def make_permanent(change: Change, applied: Iterable[Operation]) -> None:
    """The change remembers what lay beneath the loans, so that reverting it does not make a lent value permanent."""
    lent, beneath = lent_objects(change.cluster), {}
    for operation in applied:
        if stack := lent.get(key := (operation.kind, operation.name)):
            beneath[key] = _without(stack, {row.change_id for row in stack}, operation.before)[0].after
            _take_out(stack, operation)
    if any(beneath.values()):
        change.operations = [replace(op, without_loans=beneath.get((op.kind, op.name))) for op in change.operations]
        change.save(update_fields=["operations"])


def try_again(cluster: Cluster, applied: Iterable[Operation]) -> None:
    """An edit may have cleared the way for the return of a stuck loan."""
    if stuck := list(LentObject.objects.filter(change__cluster=cluster, change__loan=Change.Loan.STUCK)):
        locks = locks_of(applied)
        near = {row.change_id for row in stuck if overlap(locks, locks_of([row.undo]))}
        Change.objects.filter(pk__in=near).update(loan=Change.Loan.RUNNING, loan_problems=[])


def _take_out(stack: list[LentObject], edit: Operation) -> None:
    handler = HANDLERS[edit.kind]
    for row in stack:
        sides = (row.undo.before, row.undo.after) if edit.verb == "update" else (None, None)
        lent, permanent = (_edited(handler, edit, side) for side in sides)
        _rewrite(row, Operation(edit.kind, edit.name, lent, permanent))


def _edited(handler: Handler[Any], edit: Operation, side: Document) -> Document:
    """An object that exists only on loan is not made permanent by an edit of it."""
    rebased, conflicts = handler.rebase(edit, side)
    return None if side is None and (conflicts or edit.verb != "update") else rebased.after


def _rewrite(row: LentObject, undo: Operation) -> None:
    row.undo, rows = undo, LentObject.objects.filter(pk=row.pk)
    if HANDLERS[row.kind].same(undo.before, undo.after):
        rows.delete()
    else:
        rows.update(undo=undo)


def _close(ids: Collection[int], state: Change.Loan) -> None:
    LentObject.objects.filter(change__in=ids).delete()
    Change.objects.filter(pk__in=ids, loan__in=Change.OPEN_LOAN).update(loan=state, loan_problems=[])
