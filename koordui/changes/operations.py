"""What a change is made of.

A *document* is the operator-owned part of one object, as plain JSON; None stands for an object that does not exist.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from koordui.core.problems import Problem, ValidationResult

Document = dict[str, Any] | None
Locks = dict[str, bool]
"""The names of what a change relies on, each with whether it also alters it."""


class Operation(Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str
    before: Document
    """What the author saw. Only the fields in which `after` differs from it are written."""
    after: Document
    overwrites: bool = False
    """It repeats or undoes an earlier change over a later edit of the same fields."""
    exact: bool = False
    """Its author named a revision, so an edit of any field in the meantime refuses it, with the code ``stale``."""
    ends_loan: bool = field(default=False, name="returns")
    """It ends a loan."""
    without_loans: Document = None
    """What `before` would have been without the loans that were running, if there were any."""
    imported: tuple[str, Document] | None = None
    """If it comes from an edited export: the revision that was exported, and the document in the file."""

    @property
    def inverse(self) -> "Operation":
        return Operation(self.kind, self.name, self.after, self.before)

    @property
    def verb(self) -> str:
        return "create" if self.before is None else "delete" if self.after is None else "update"


class Review(Struct):
    """The judgement of a change's operations. It holds nothing that the author may not see."""

    operations: list[Operation]
    """As they would be applied, with defaults filled in."""
    verdict: ValidationResult = field(default_factory=ValidationResult)
    previews: dict[str, Any] = {}
    """By kind, whatever msgspec can encode, for REST and for that handler's `preview_template`."""


def conflict_problem(operation: Operation, fields: Sequence[str] = ()) -> Problem:
    name = operation.name
    if named := [field for field in fields if field]:
        message = f"Someone else has changed {', '.join(named[:5])} of {name} in the meantime."
    else:
        message = (
            f"{name} {'already exists' if operation.before is None else 'was changed or deleted in the meantime'}."
        )
    return Problem("conflict", name, named[0] if named else "", f"{message} Look at it again before you change it.")
