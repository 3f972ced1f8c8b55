"""Telling koordui's own writes apart from edits made with other tools. Those edits are recorded as changes too."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Self

from django.db.models import F, Prefetch
from django.utils import timezone

from koordui.audit.actors import Actor
from koordui.changes import helm_pins, journal
from koordui.changes.handlers import HANDLERS, Handler
from koordui.changes.models import Change, Step
from koordui.changes.operations import Document, Operation
from koordui.cluster.client import FIELD_MANAGER
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.core.kinds import FieldManager

UNKNOWN_TOOL = "(unknown tool)"
LONGEST_REQUEST = timedelta(minutes=1)
"""The API server times out a request after this long."""


def record_edits(cluster: Cluster, events: Sequence[tuple[Any, Any]], listed: bool) -> bool:
    """The watch observer for a resource that has a handler."""
    with EditRecorder(cluster, events, listed) as recorder:
        for old, new in events:
            recorder.record(old, new)
    return recorder.needs_reconciling


class EditRecorder:
    """Records a batch of watch events of one resource. Use it in a ``with`` block, inside their transaction."""

    def __init__(self, cluster: Cluster, events: Sequence[tuple[Any, Any]], listed: bool) -> None:
        self.cluster, self.listed = cluster, listed
        records = [record for event in events for record in event if record]
        self.handler = next(one for one in HANDLERS.values() if isinstance(records[0], one.source.kind.record))
        names = {name for record in records for name in self.handler.documents(record)} if listed else ()
        steps = Step.objects.filter(awaiting_watch=True, kind=self.handler.kind, change__cluster=cluster)
        changes = Prefetch("change", Change.objects.defer("operations", "locks", "harms"))
        locked = steps.filter(name__in=names).select_for_update(of=["self"]).prefetch_related(changes)
        self._awaited = grouped((step.name, step) for step in locked)
        self._seen: list[Step] = []
        self.needs_reconciling = False
        """Whether there was an edit. The steps of a change in progress do not count, as its worker reconciles."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._seen and not error_type:
            Step.objects.filter(pk__in=[step.pk for step in self._seen]).update(awaiting_watch=False)

    def awaited(self, name: str) -> list[Step]:
        """koordui's steps for this object whose effect has not been seen, oldest first."""
        return [step for step in self._awaited.get(name, ()) if step.awaiting_watch]

    def record(self, old: Any, new: Any) -> bool:
        """Returns whether another tool made an edit, which is then in the history."""
        if not self.listed:
            return False
        cluster, handler = self.cluster, self.handler
        old = handler.upgrade_record(old, new) if old and new else old
        before, after = (handler.documents(record) if record else {} for record in (old, new))
        if old and new and handler.provenance(new).helm and not handler.provenance(old).helm:
            helm_pins.pin_taken_over(cluster, handler, before)
        edited = [name for name in sorted({*before, *after}) if not handler.same(before.get(name), after.get(name))]
        creator = handler.provenance(new).writer.manager if new and not old else ""
        others_created = creator not in ("", FIELD_MANAGER)
        operations = []
        for name in edited:
            explained = self._follow_own_steps(name, before.get(name), after.get(name), others_created)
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
            self.needs_reconciling = True
        return bool(operations)

    def _follow_own_steps(self, name: str, start: Document, end: Document, others_created: bool) -> Document:
        """Applies koordui's own steps to `start`, towards `end`. After a gap in the watch there can be several."""
        handler, reached = self.handler, start
        for step in self.awaited(name):
            operation = step.operation
            # A step is recorded before it is sent, so another tool can still create its object first.
            if others_created and step.state == Step.State.SENT:
                continue
            # An admission webhook can amend a new object, and the event can arrive before the response that says how.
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
            step.awaiting_watch = False
            self._seen.append(step)
            self.needs_reconciling |= not step.change.in_progress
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
