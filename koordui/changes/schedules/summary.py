"""The edits of a schedule or a change in a few words each, such as ``+16`` for ``max.cpu`` of ``research``."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from koordui.changes.handlers import HANDLERS, differences_of
from koordui.changes.operations import Operation
from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import UNIT, QuantityError, format_quantity, parse_user_quantity


class Edit(NamedTuple):
    kind: str
    name: str
    field: str
    text: str
    relative: bool = False
    """Whether `text` is a difference."""


def edits_of(operations: list[Operation], relative: bool) -> list[Edit]:
    """With `relative`, an amount is given as its difference, which is what a schedule repeats."""
    edits = []
    for operation in operations:
        kind, name = operation.key
        if not (operation.before and operation.after) and HANDLERS[kind].fixed_in_schedules:
            edits.append(Edit(kind, name, "", f"is {operation.verb}d"))
            continue
        sizes = sizes_of(operation) if relative else {}
        groups = {field: (label, size) for label, size, among in HANDLERS[kind].amount_groups(sizes) for field in among}
        for field, _, after in differences_of(operation):
            if field in sizes:
                label, size = groups.get(field, (field, sizes[field]))
                text = format_quantity(abs(size), label.partition(".")[2])
                edits.append(Edit(kind, name, label, f"{'-' if size < 0 else '+'}{text}", True))
            else:
                edits.append(Edit(kind, name, field, "is removed" if after is None else f"becomes {after}"))
    return list(dict.fromkeys(edits))


def sizes_of(operation: Operation) -> dict[str, int]:
    """By field, the difference of each amount that both sides have."""
    handler, sides = HANDLERS[operation.kind], (operation.before, operation.after)
    old, new = (handler.amounts(operation.name, side) if side else {} for side in sides)
    return {field: new[field] - old[field] for field in old if field in new}


def with_differences(operations: list[Operation], differences: Mapping[str, Mapping[str, str]]) -> list[Operation]:
    """A schedule's operations with other differences, which are given by name and field. Raises Invalid."""
    known = {(edit.name, edit.field) for edit in edits_of(operations, relative=True) if edit.relative}
    parsed = {
        name: {field: _difference(name, field, text, known) for field, text in texts.items()}
        for name, texts in differences.items()
    }

    def edited(operation: Operation) -> Operation:
        handler, name = HANDLERS[operation.kind], operation.name
        if not (operation.before and operation.after and (wanted := parsed.get(name))):
            return operation
        old, sizes = handler.amounts(name, operation.before), sizes_of(operation)
        for label, size, among in handler.amount_groups(sizes):
            if (new_size := wanted.pop(label, size)) != size:
                wanted |= {field: sizes[field] * new_size // size // UNIT * UNIT for field in among}
        amounts = {field: old[field] + size for field, size in wanted.items() if size != sizes[field]}
        return replace(operation, after=handler.with_amounts(name, operation.after, amounts))

    return list(map(edited, operations))


def _difference(name: str, field: str, text: str, known: set[tuple[str, str]]) -> int:
    if (name, field) not in known:
        message = f"The schedule changes no amount {field[:100]} of {name[:100]}. To add one, make a new schedule."
        raise Invalid([Problem("unknown_field", "", "differences", message)])
    try:
        size = parse_user_quantity(text[1:].strip()) if text.startswith(("+", "-")) else 0
    except QuantityError as error:
        raise Invalid([Problem("invalid_quantity", name, field, str(error))]) from error
    if size <= 0:
        message = f"Give {field} of {name} as a difference that is not zero, such as +16 or -4."
        raise Invalid([Problem("invalid_quantity", name, field, message)])
    return size if text.startswith("+") else -size
