"""The operations that revert a change, or finish one that fell short, on the objects as they are now."""

from typing import Any

from msgspec.structs import replace

from koordui.changes.handlers import Handler, by_handler
from koordui.changes.models import Change, Step
from koordui.changes.operations import Document, Operation
from koordui.cluster.models import Cluster
from koordui.web.errors import Refused


def standing(change: Change) -> dict[tuple[str, str], Operation]:
    """What the change did to the cluster, by kind and name."""
    if change.state == Change.State.APPLIED:
        return {(operation.kind, operation.name): operation for operation in change.operations}
    done: dict[tuple[str, str], Operation] = {}
    for step in change.steps.filter(state=Step.State.DONE):
        first = done.get((step.kind, step.name), step.operation)
        done[step.kind, step.name] = Operation(step.kind, step.name, first.before, step.operation.after)
    return done


def reverting(change: Change) -> list[Operation]:
    if not change.took_effect:
        raise Refused.because(
            409, "nothing_stands", f"Change {change.pk} is {change.state}, so there is nothing to revert."
        )
    inverses = [Operation(op.kind, op.name, op.after, op.before) for op in standing(change).values()]
    return _rebased(change.cluster, inverses)


def resuming(change: Change) -> list[Operation]:
    if not change.fell_short:
        raise Refused.because(
            409, "not_resumable", f"Change {change.pk} is {change.state}, so there is nothing to resume."
        )
    done = standing(change)
    # An object that only an interim step touched goes back to what it was.
    goals = {key: Operation(op.kind, op.name, op.before, op.before) for key, op in done.items()}
    goals |= {(op.kind, op.name): op for op in change.operations}
    rest = [
        Operation(goal.kind, goal.name, done[key].after if key in done else goal.before, goal.after)
        for key, goal in goals.items()
    ]
    return _rebased(change.cluster, rest)


def _rebased(cluster: Cluster, operations: list[Operation]) -> list[Operation]:
    rebased = []
    for handler, own in by_handler(operations).items():
        stored = handler.stored(cluster, [operation.name for operation in own])
        rebased += [_rebase(handler, operation, stored[operation.name]) for operation in own]
    return rebased


def _rebase(handler: Handler[Any], operation: Operation, now: Document) -> Operation:
    rebased, conflicts = handler.rebase(operation, now)
    return replace(rebased, overwrites=bool(conflicts), exact=False)
