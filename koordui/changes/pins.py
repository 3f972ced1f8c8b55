"""A pin makes koordui restore an object whenever another tool changes it."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI, Actor
from koordui.changes import helm_pins
from koordui.changes.apply import is_locked
from koordui.changes.handlers import editable_handlers
from koordui.changes.models import Change, Pin
from koordui.changes.operations import Operation
from koordui.changes.preview import preview_change
from koordui.changes.submit import submit
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid
from koordui.web.errors import RequestRefused

MOST_RESTORES = 3
MOST_RESTORES_AFTER_HELM = 10
"""People often run several upgrades in a row, while they try out a chart's values."""
WINDOW = timedelta(hours=1)


def create_pin(access: Access, cluster: Cluster, kind: str, name: str) -> Pin:
    """Pins the object as it is now. This also restarts a pin that has stopped."""
    # A pin overrules the cluster's own administrators, so a role on a subtree is not enough.
    access.require(Role.EDITOR, cluster)
    handler = editable_handlers().get(kind)
    record = handler.records(cluster, [name]).get(name) if handler else None
    if not handler or not record or (document := handler.documents(record).get(name)) is None:
        raise RequestRefused.because(400, "not_found", f"The cluster has no {kind} {name} to pin.", field="name")
    if tool := handler.provenance(record).gitops:
        message = f"{tool} manages {name}, so it cannot be pinned. {tool} and koordui would keep undoing each other."
        raise RequestRefused.because(409, "gitops", message)
    fresh = {"document": document, "actor": access.actor.name, "created": timezone.now(), "restores": [], "stopped": ""}
    fresh |= {"helm_only": False, "chart": None}
    with transaction.atomic():
        pin, _ = Pin.objects.update_or_create(cluster=cluster, kind=kind, name=name, defaults=fresh)
        _record(access.actor, pin, "pin")
    return pin


def delete_pin(access: Access, pin: Pin) -> None:
    access.require(Role.EDITOR, pin.cluster)
    with transaction.atomic():
        pin.delete()
        _record(access.actor, pin, "unpin")


def drifted(cluster: Cluster) -> dict[Pin, Operation]:
    """The pins whose object has been changed, each with the operation that restores it."""
    found = {}
    for kind, handler in editable_handlers().items():
        pins = list(Pin.objects.filter(cluster=cluster, kind=kind, stopped=""))
        stored = handler.stored(cluster, [pin.name for pin in pins]) if pins else {}
        for pin in pins:
            now = stored[pin.name]
            if pin.helm_only and not helm_pins.is_reset(pin, now):
                continue
            if pin.document and not handler.same(now, wanted := handler.restore_pinned(pin.document, now)):
                found[pin] = Operation(kind, pin.name, now, wanted)
    return found


def restore_drifted(cluster: Cluster) -> bool:
    """Queues one change that restores drifted objects. Returns whether it did."""
    candidates = {}
    for pin, operation in drifted(cluster).items():
        # koordui's own write looks like drift until its change ends and updates the pin.
        if is_locked(cluster.pk, [operation]) or not Pin.objects.filter(pk=pin.pk, document=pin.document).exists():
            continue
        pin.restores = [time for time in pin.restores if timezone.now() - time < WINDOW]
        most = MOST_RESTORES_AFTER_HELM if pin.helm_only else MOST_RESTORES
        if len(pin.restores) < most:
            candidates[pin] = operation
        else:
            _stop(pin, f"koordui restored it {most} times within an hour, and another tool keeps changing it.")
    # A parent and its children may be valid only together, so all are tried at once. After that, each is tried alone.
    groups = [candidates, *({pin: operation} for pin, operation in candidates.items() if len(candidates) > 1)]
    for group in filter(None, groups):
        try:
            _restore(cluster, group)
            return True
        except Invalid as invalid:
            if len(group) == 1:
                _stop(next(iter(group)), f"It cannot be restored. {invalid}")
    return False


def _restore(cluster: Cluster, group: dict[Pin, Operation]) -> None:
    preview = preview_change(None, cluster, list(group.values()))
    if managed := [harm for harm in preview.harms if harm.code == "gitops"]:
        raise Invalid(managed)
    after_helm = all(pin.helm_only for pin in group)
    reason = "Helm reset what was saved in koordui." if after_helm else "It is pinned, and another tool changed it."
    submit(preview, confirm=True, source=Change.Source.PIN, reason=reason)
    for pin in group:
        Pin.objects.filter(pk=pin.pk).update(restores=[*pin.restores, timezone.now()])


def _stop(pin: Pin, reason: str) -> None:
    with transaction.atomic():
        Pin.objects.filter(pk=pin.pk).update(stopped=reason)
        _record(KOORDUI, pin, "restore", outcome="failed", detail=reason)


def _record(actor: Actor, pin: Pin, verb: str, **fields: str) -> None:
    actor.record(f"{pin.kind}.{verb}", cluster=pin.cluster.name, object=pin.name, **fields)
