"""Which changes must wait for each other. Those that touch nothing in common are applied side by side."""

from collections.abc import Iterable

from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change
from koordui.changes.operations import Locks, Operation


def locks_of(operations: Iterable[Operation]) -> Locks:
    return merge_locks(HANDLERS[operation.kind].locks(operation) for operation in operations)


def hold(held: Locks, more: Locks) -> None:
    held.update({key: exclusive or held.get(key, False) for key, exclusive in more.items()})


def overlap(left: Locks, right: Locks) -> bool:
    return any(left[key] or right[key] for key in left.keys() & right.keys())


def merge_locks(changes: Iterable[Locks]) -> Locks:
    held: Locks = {}
    for locks in changes:
        hold(held, locks)
    return held


def is_busy(cluster_id: int, operations: Iterable[Operation]) -> bool:
    """Whether a change that is under way touches what these operations do."""
    in_progress = Change.objects.filter(cluster=cluster_id, state__in=Change.IN_PROGRESS)
    return overlap(locks_of(operations), merge_locks(in_progress.values_list("locks", flat=True)))
