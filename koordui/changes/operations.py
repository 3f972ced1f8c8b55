"""A change is a list of operations, and each operation creates, updates, deletes or evicts one object.

An operation holds the object's *document* before and after. A document is the part of the object that operators own,
as plain JSON. None means that the object does not exist.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, field

from koordui.core.problems import Problem

Document = dict[str, Any] | None
FROM_HELM = "from_helm"
"""The key that marks a document which was read from the cluster as Helm had written it."""
Locks = dict[str, bool]
"""The names of the things that a change relies on. True means that the change also modifies that thing."""


class Operation(Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str
    before: Document
    """What the author saw. Only the fields in which `after` differs from it are written."""
    after: Document
    overwrites: bool = False
    """It repeats or undoes an earlier change, and so overwrites a later edit of the same fields."""
    exact: bool = False
    """Its author sent a revision, so it is refused as ``stale`` if any field has changed since."""
    ends_loan: bool = field(default=False, name="returns")
    without_loans: Document = None
    """If loans were running on the object: what `before` would have been without them."""
    imported: tuple[str, Document] | None = None
    """If it comes from an edited export: the revision that was exported, and the document in the file."""
    action: str = ""
    """What it does, if that is not to create, update or delete. For a pod it is ``evict``."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.name

    @property
    def inverse(self) -> "Operation":
        return Operation(self.kind, self.name, self.after, self.before)

    @property
    def verb(self) -> str:
        return self.action or ("create" if self.before is None else "delete" if self.after is None else "update")


def conflict_problem(operation: Operation, fields: Sequence[str] = ()) -> Problem:
    """The error for an operation whose `fields`, or whose whole object, someone else has changed."""
    name, named = operation.name, list(filter(None, fields))
    if named:
        message = f"Someone else has changed {', '.join(named[:5])} of {name} in the meantime."
    elif operation.before is None:
        message = f"{name} already exists."
    else:
        message = f"{name} was changed or deleted in the meantime."
    return Problem("conflict", name, named[0] if named else "", f"{message} Look at it again before you change it.")


def add_locks(held: Locks, more: Locks) -> None:
    """Adds `more` to `held`. A lock that is exclusive in either stays exclusive."""
    held.update({key: exclusive or held.get(key, False) for key, exclusive in more.items()})


def merge_locks(all_locks: Iterable[Locks]) -> Locks:
    merged: Locks = {}
    for locks in all_locks:
        add_locks(merged, locks)
    return merged


def locks_conflict(left: Locks, right: Locks) -> bool:
    """Whether two changes must wait for each other. All others are applied at the same time."""
    return any(left[key] or right[key] for key in left.keys() & right.keys())
