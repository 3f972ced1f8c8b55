"""The pins that koordui makes by itself, so that a Helm upgrade does not undo what people saved in koordui.

Such a pin acts only against Helm. It ends when any other tool edits the object, because that edit must stay.
"""

from collections.abc import Mapping
from typing import Any

from django.utils import timezone

from koordui.audit.actors import KOORDUI
from koordui.changes.handlers import HANDLERS, Handler
from koordui.changes.models import Change, Pin, Step
from koordui.changes.operations import FROM_HELM, Document, Operation
from koordui.cluster.client import FIELD_MANAGER
from koordui.cluster.models import Cluster
from koordui.core.kinds import is_helm


def applies_to(cluster: Cluster, handler: Handler[Any], name: str) -> bool:
    record = handler.records(cluster, [name]).get(name) if handler.pinned_against_helm(name) else None
    return bool(record and cluster.restore_after_helm and handler.provenance(record).helm)


def pin_written(change: Change) -> None:
    """Pins what a change wrote. Call it after the change has updated the pins that existed already."""
    for step in change.steps.filter(state=Step.State.DONE):
        before, after = step.operation.before, step.operation.after
        if after and applies_to(change.cluster, HANDLERS[step.kind], step.name):
            chart = {} if before is None else before if is_from_helm(before) else None
            ensure(change.cluster, step.kind, step.name, after, chart)


def pin_taken_over(cluster: Cluster, handler: Handler[Any], documents: Mapping[str, Document]) -> None:
    """Helm has begun to manage an object that had these documents. Pins those that koordui wrote."""
    for name, document in documents.items():
        wanted = cluster.restore_after_helm and handler.pinned_against_helm(name)
        if wanted and _is_last_written(cluster, handler, name, document):
            ensure(cluster, handler.kind, name, document)


def _is_last_written(cluster: Cluster, handler: Handler[Any], name: str, document: Document) -> bool:
    step = Step.objects.filter(change__cluster=cluster, kind=handler.kind, name=name, state=Step.State.DONE).last()
    return bool(step and handler.same(step.operation.after, document))


def ensure(cluster: Cluster, kind: str, name: str, document: Document, chart: Document = None) -> None:
    """Makes the pin, or restarts it. A pin that a person made stays as it is."""
    pin = Pin.objects.filter(cluster=cluster, kind=kind, name=name).first()
    if pin is None or (pin.helm_only and pin.stopped):
        fresh: dict[str, Any] = {"document": document, "chart": chart, "helm_only": True, "actor": KOORDUI.name}
        fresh |= {"created": timezone.now(), "restores": [], "stopped": ""}
        Pin.objects.update_or_create(cluster=cluster, kind=kind, name=name, defaults=fresh)
        reason = "Helm manages it, so koordui will restore it after an upgrade."
        KOORDUI.record(f"{kind}.pin", cluster=cluster.name, object=name, reason=reason)


def follow_outside_edit(pin: Pin, edit: Operation, tool: str) -> Operation | None:
    """Updates or ends the pin. Returns the part of the edit that will stay, if any."""
    if tool == FIELD_MANAGER and edit.after:
        # It was saved in koordui, after the backup that this database was restored from.
        Pin.objects.filter(pk=pin.pk).update(document=edit.after)
        return edit
    # Kubernetes does not record who removed a field, so a removal is Helm's only if the rest of that write was.
    if not (is_from_helm(edit.after) if edit.after else is_helm(tool)):
        end(pin, "A tool other than Helm edited it, and that edit stays.")
        return edit
    handler, document = HANDLERS[pin.kind], pin.document
    if pin.chart is not None and edit.after:
        # Someone changed these fields in the chart, and did so after they were saved in koordui.
        document = handler.rebase(Operation(pin.kind, pin.name, pin.chart or None, edit.after), document)[0].after
    Pin.objects.filter(pk=pin.pk).update(document=document, chart=edit.after or {})
    return None if handler.same(pin.document, document) else Operation(pin.kind, pin.name, pin.document, document)


def is_reset(pin: Pin, now: Document) -> bool:
    """Whether the object, which differs from its pin, is as Helm left it, or was saved before it had been restored."""
    handler = HANDLERS[pin.kind]
    reset = now is None or is_from_helm(now) or _is_last_written(pin.cluster, handler, pin.name, now)
    return reset and applies_to(pin.cluster, handler, pin.name)


def is_from_helm(document: Document) -> bool:
    return bool(document and document.get(FROM_HELM))


def end(pin: Pin, reason: str) -> None:
    pin.delete()
    KOORDUI.record(f"{pin.kind}.unpin", cluster=pin.cluster.name, object=pin.name, reason=reason)


def end_all(cluster: Cluster) -> None:
    for pin in Pin.objects.filter(cluster=cluster, helm_only=True):
        end(pin, "An admin turned off restoring after Helm.")
