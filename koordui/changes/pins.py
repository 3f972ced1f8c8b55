"""Pinning objects, and putting them back when another tool changes them."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI, Actor
from koordui.changes.handlers import HANDLERS
from koordui.changes.locks import is_busy
from koordui.changes.models import Change, Pin
from koordui.changes.operations import Operation
from koordui.changes.submit import assess, submit
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid
from koordui.web.errors import RequestRefused

MOST_RESTORES = 3
WINDOW = timedelta(hours=1)


def pin(access: Access, cluster: Cluster, kind: str, name: str) -> Pin:
    """Hold the object as it is now. Pinning again revives a pin that has stopped."""
    # A pin overrules the cluster's own administrators, so a role on a subtree is not enough.
    access.require(Role.EDITOR, cluster)
    handler = HANDLERS.get(kind)
    record = handler.records(cluster, [name]).get(name) if handler else None
    if not handler or not record or (document := handler.documents(record).get(name)) is None:
        raise RequestRefused.because(400, "not_found", f"The cluster has no {kind} {name} to pin.", field="name")
    if tool := handler.provenance(record).gitops:
        raise RequestRefused.because(
            409, "gitops", f"{tool} manages {name}, so it cannot be pinned: the two would fight."
        )
    fresh = {"document": document, "actor": access.actor.name, "created": timezone.now(), "restores": [], "stopped": ""}
    with transaction.atomic():
        made, _ = Pin.objects.update_or_create(cluster=cluster, kind=kind, name=name, defaults=fresh)
        _record(access.actor, made, "pin")
    return made


def unpin(access: Access, held: Pin) -> None:
    access.require(Role.EDITOR, held.cluster)
    with transaction.atomic():
        held.delete()
        _record(access.actor, held, "unpin")


def _record(actor: Actor, held: Pin, verb: str, **fields: str) -> None:
    actor.record(f"{held.kind}.{verb}", cluster=held.cluster.name, object=held.name, **fields)


def drifted(cluster: Cluster) -> dict[Pin, Operation]:
    """The pins whose object is not as pinned, with the operation that puts it back."""
    found = {}
    for kind, handler in HANDLERS.items():
        pins = list(Pin.objects.filter(cluster=cluster, kind=kind, stopped=""))
        stored = handler.stored(cluster, [held.name for held in pins]) if pins else {}
        for held in pins:
            now = stored[held.name]
            if held.document and not handler.same(now, wanted := handler.restore_pinned(held.document, now)):
                found[held] = Operation(kind, held.name, now, wanted)
    return found


def restore_drifted(cluster: Cluster) -> bool:
    """Queue one change that restores drifted pins, and answer whether there was one."""
    candidates = {}
    for held, operation in drifted(cluster).items():
        # koordui's own write looks like drift until its change ends and moves the pin along.
        if is_busy(cluster.pk, [operation]) or not Pin.objects.filter(pk=held.pk, document=held.document).exists():
            continue
        held.restores = [time for time in held.restores if timezone.now() - time < WINDOW]
        if len(held.restores) < MOST_RESTORES:
            candidates[held] = operation
        else:
            _stop(held, f"koordui put it back {MOST_RESTORES} times within an hour, and it does not stay that way.")
    # Together first, since a parent and its children may be valid only together. Then whichever can go alone.
    groups = [candidates, *({held: operation} for held, operation in candidates.items() if len(candidates) > 1)]
    for group in filter(None, groups):
        try:
            _restore(cluster, group)
            return True
        except Invalid as invalid:
            if len(group) == 1:
                _stop(next(iter(group)), f"It cannot be put back. {invalid}")
    return False


def _restore(cluster: Cluster, group: dict[Pin, Operation]) -> None:
    assessment = assess(None, cluster, list(group.values()))
    if managed := [harm for harm in assessment.verdict.harms if harm.code == "gitops"]:
        raise Invalid(managed)
    submit(assessment, confirm=True, source=Change.Source.PIN, reason="It is pinned, and another tool changed it.")
    for held in group:
        Pin.objects.filter(pk=held.pk).update(restores=[*held.restores, timezone.now()])


def _stop(held: Pin, why: str) -> None:
    with transaction.atomic():
        Pin.objects.filter(pk=held.pk).update(stopped=why)
        _record(KOORDUI, held, "restore", outcome="failed", detail=why)
