"""Telling koordui's own writes apart from edits made with other tools. Those edits are recorded as changes too."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import F
from django.utils import timezone

from koordui.audit.actors import Actor
from koordui.changes import helm_pins, journal
from koordui.changes.handlers import HANDLERS, Handler
from koordui.changes.models import Change, Step
from koordui.changes.operations import Document, Operation
from koordui.cluster.client import FIELD_MANAGER
from koordui.cluster.models import Cluster
from koordui.core.kinds import FieldManager

UNKNOWN_TOOL = "(unknown tool)"
LONGEST_REQUEST = timedelta(minutes=1)
"""The API server times out a request after this long."""


def record_edit(cluster: Cluster, old: Any, new: Any, listed: bool) -> bool:
    """The watch observer for every resource that has a handler."""
    if not listed or not (changed := old or new):
        return False
    handler = next(handler for handler in HANDLERS.values() if isinstance(changed, handler.source.kind.record))
    old = handler.upgrade_record(old, new) if old and new else old
    before, after = (handler.documents(record) if record else {} for record in (old, new))
    if old and new and handler.provenance(new).helm and not handler.provenance(old).helm:
        helm_pins.pin_taken_over(cluster, handler, before)
    edited = [name for name in sorted({*before, *after}) if not handler.same(before.get(name), after.get(name))]
    operations = []
    for name in edited:
        explained = _follow_own_steps(handler, cluster, name, before.get(name), after.get(name))
        if not handler.same(explained, after.get(name)):
            operations.append(Operation(handler.kind, name, explained, after.get(name)))
    if operations:
        tool, time = _attribute(handler, old, new, operations)
        change = Change(
            cluster=cluster,
            created=time,
            source=Change.Source.OUTSIDE,
            operations=operations,
            state=Change.State.APPLIED,
            observed=True,
        )
        journal.store(change, Actor(tool))
    return bool(edited)


def _follow_own_steps(handler: Handler[Any], cluster: Cluster, name: str, start: Document, end: Document) -> Document:
    """Applies koordui's own steps to `start`, towards `end`. After a gap in the watch there can be several."""
    reached = start
    for step in Step.objects.filter(awaiting_watch=True, name=name, kind=handler.kind, change__cluster=cluster):
        operation = step.operation
        # An admission webhook can amend a new object, and the watch event can arrive before the response that says how.
        response_due = step.state == Step.State.SENT and operation.before is None and step.change.in_progress
        if not handler.same(operation.before, reached):
            # The watch missed another tool's edit that came first. The step counts if its values appeared since.
            if not _is_applied(handler, end, operation) or _is_applied(handler, reached, operation):
                continue
            reached = handler.rebase(operation, reached)[0].after
        elif handler.same(operation.after, end) or response_due:
            reached = end
        elif step.state == Step.State.DONE:
            reached = operation.after
        else:
            continue
        Step.objects.filter(pk=step.pk).update(awaiting_watch=False)
        if reached is end:
            break
    return reached


def _is_applied(handler: Handler[Any], document: Document, operation: Operation) -> bool:
    return handler.same(handler.rebase(operation, document)[0].after, document)


def forget_unseen_steps() -> None:
    """Stops waiting for writes that the watch will never show, so that a later outside edit is not taken for one."""
    lost = Step.objects.unobserved().filter(change__cluster__seen__gt=F("change__progressed") + LONGEST_REQUEST)
    if ids := list(lost.values_list("pk", flat=True)):
        Step.objects.filter(pk__in=ids).update(awaiting_watch=False)


def _attribute(handler: Handler[Any], old: Any, new: Any, operations: list[Operation]) -> tuple[str, datetime]:
    """The tool and the time of an edit, from managedFields. Kubernetes records who set a field, not who removed one."""
    now = timezone.now()
    earlier, writer = (handler.provenance(record).writer if record else FieldManager() for record in (old, new))
    if not writer.time or not (tool := writer.since(earlier)):
        return UNKNOWN_TOOL, now
    time = datetime.fromisoformat(writer.time)
    just_now = now - time < timedelta(seconds=3)
    if any(_sets_a_field(operation.before, operation.after) for operation in operations):
        certain = writer != earlier or (just_now and tool != FIELD_MANAGER)
    else:
        # `kubectl apply` does leave its time on a removal. An older time may be that of an edit which koordui missed.
        certain = just_now and writer.time > earlier.time and tool != FIELD_MANAGER
    return (tool, now if just_now else time) if certain else (UNKNOWN_TOOL, now)


def _sets_a_field(before: object, after: object) -> bool:
    if isinstance(before, dict) and isinstance(after, dict):
        return any(_sets_a_field(before.get(key), value) for key, value in after.items())
    return after is not None and after != before
