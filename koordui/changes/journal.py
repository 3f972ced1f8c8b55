"""Saving a change and each of its new states, always in one transaction with their audit entries."""

import logging
import posixpath
from datetime import datetime
from typing import Any

from django.db import transaction
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.audit.actors import KOORDUI, Actor
from koordui.audit.models import AuditEntry
from koordui.changes import helm_pins, loans
from koordui.changes.handlers import HANDLERS, before_and_after, group_by_handler
from koordui.changes.models import Change, Pin, Step
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.web.idempotent_forms import set_result_url

log = logging.getLogger("koordui.change")

LARGE_PROPOSAL = 2**16
"""In bytes. A larger proposal gets an audit entry for each object only once it is approved."""


def store(change: Change, actor: Actor) -> None:
    entries = _entries(change, actor, change.created)
    with transaction.atomic():
        change.actor, change.config_map = actor.name, str(change.cluster.policy_config_map)
        change.scope = _common_scope({entry.scope for entry in entries})
        change.save()
        if change.state == Change.State.PROPOSED and change.size > LARGE_PROPOSAL:
            record_action(change, actor, "propose", reason=change.reason, outcome=change.state, source=change.source)
        else:
            _save(entries, change)
        if change.took_effect:
            _update_loans_and_pins(change)
        if change.source == Change.Source.CONSOLE:
            set_result_url(change.get_absolute_url())
        _log(change, "change stored")


def _entries(change: Change, actor: Actor, time: datetime) -> list[AuditEntry]:
    entries = []
    for handler, operations in group_by_handler(change.operations).items():
        scopes = handler.audit_scopes(change.cluster, operations)
        entries += [
            actor.entry(
                f"{operation.kind}.{operation.verb}",
                time=time,
                approver=change.decided_by,
                cluster=change.cluster.name,
                object=operation.name,
                scope=scopes.get(operation.name, ""),
                reason=change.reason,
                outcome=change.state,
                source=change.source,
                **before_and_after(operation),
            )
            for operation in operations
        ]
    return entries


def _save(entries: list[AuditEntry], change: Change) -> None:
    for entry in entries:
        entry.change = change.pk
    AuditEntry.objects.bulk_create(entries, batch_size=500)


def approve(change: Change, access: Access, reason: str) -> None:
    """The proposal's audit entries keep their time, and the edit gets new ones. Call this in a transaction."""
    change.approver, change.decided_by = access.user, access.actor.name
    change.state = state = first_state(change)
    entries = _renew_entries(change, "approved")
    _decide(change, access.actor, state, "approve", reason)
    _save(entries, change)
    set_result_url(change.get_absolute_url())


def first_state(change: Change) -> Change.State:
    """The state of a change that needs no approval, or no longer does."""
    return Change.State.SCHEDULED if change.future_start else Change.State.QUEUED


def start(change: Change) -> None:
    """Queues a scheduled change, which enters the history again at this time. Call this in a transaction."""
    change.state, change.progressed = Change.State.QUEUED, timezone.now()
    entries = _renew_entries(change, "started")
    change.save()
    _save(entries, change)
    _log(change, "change started")


def await_approval(change: Change, reason: str) -> None:
    """Turns a scheduled change into a proposal. Call this in a transaction."""
    change.state, change.progressed = Change.State.PROPOSED, timezone.now()
    change.save(update_fields=["state", "progressed"])
    record_action(change, KOORDUI, "propose", reason=reason, outcome=change.state)


def _renew_entries(change: Change, outcome: str) -> list[AuditEntry]:
    """Gives the change's open entries this outcome, and returns new ones that are not yet saved."""
    earlier = AuditEntry.objects.filter(change=change.pk)
    token, address = earlier.values_list("token", "address").first() or ("", "")
    earlier.settle(outcome)
    entries = _entries(change, Actor(change.actor, token, address), timezone.now())
    change.scope = _common_scope({entry.scope for entry in entries})
    return entries


def decline(change: Change, actor: Actor, reason: str) -> None:
    """Call this in a transaction."""
    AuditEntry.objects.filter(change=change.pk).settle(Change.State.DECLINED)
    change.locks = {}
    _decide(change, actor, Change.State.DECLINED, "decline", reason)


def _decide(change: Change, actor: Actor, state: Change.State, verb: str, reason: str) -> None:
    change.state, change.decided_by = state, actor.name
    change.decided_at = change.progressed = timezone.now()
    change.save()
    record_action(change, actor, verb, reason=reason)


def _log(change: Change, message: str) -> None:
    fields = {
        "change": change.pk,
        "cluster": change.cluster.name,
        "state": str(change.state),
        "actor": change.actor,
        "source": str(change.source),
        "operations": len(change.operations),
        "problem": change.problems[0].message if change.problems else "",
    }
    transaction.on_commit(lambda: log.info(message, extra={"fields": fields}))


def scope_of(cluster: Cluster, operations: list[Operation]) -> str:
    """The quota path that contains all the operations."""
    scopes = set[str]()
    for handler, group in group_by_handler(operations).items():
        by_name = handler.audit_scopes(cluster, group)
        scopes.update(by_name.get(operation.name, "") for operation in group)
    return _common_scope(scopes)


def _common_scope(scopes: set[str]) -> str:
    return "" if "" in scopes else posixpath.commonpath(scopes).rstrip("/") + "/"


def finish(change: Change, state: Change.State, problems: list[Problem]) -> None:
    change.state, change.problems, change.progressed, change.locks = state, problems, timezone.now(), {}
    if change.expires_at and change.took_effect:
        change.loan = Change.Loan.RUNNING if change.steps.exists() else Change.Loan.ENDED
    with transaction.atomic():
        change.save(update_fields=["state", "problems", "progressed", "observed", "loan", "locks"])
        if change.took_effect:
            _update_loans_and_pins(change)
        AuditEntry.objects.filter(change=change.pk).settle(
            state, " ".join(problem.message for problem in problems[:10])
        )
        _log(change, "change ended")


def _update_loans_and_pins(change: Change) -> None:
    applied = change.applied_operations()
    if change.source == Change.Source.OUTSIDE:
        # koordui is about to restore a pinned object, so an outside edit of one must not affect its loans.
        for pin in Pin.objects.filter(cluster=change.cluster, stopped="", name__in=[name for _, name in applied]):
            edit = applied.pop((pin.kind, pin.name), None)
            if not pin.helm_only:
                _remember_deleted(pin, edit)
            elif edit and (lasting := helm_pins.follow_outside_edit(pin, edit, change.actor)):
                applied[edit.key] = lasting
    else:
        _update_pins(change)
        if change.source != Change.Source.PIN:
            helm_pins.pin_written(change)
    if change.reverts and change.reverts.is_open_loan and any(op.ends_loan for op in change.operations):
        if change.state == Change.State.APPLIED:
            loans.end(change.reverts)
    elif change.expires_at:
        # A value that the cluster already had was someone else's edit, so this loan must not undo it.
        written = set(change.steps.values_list("kind", "name"))
        loans.start(change, [operation for key, operation in applied.items() if key in written])
    elif change.source != Change.Source.PIN:
        loans.make_permanent(change, applied.values())
    if change.state == Change.State.APPLIED:
        loans.retry_stuck(change.cluster, applied.values())


def _remember_deleted(pin: Pin, edit: Operation | None) -> None:
    """A deleted object is restored with everything that it had, including fields that the pin does not control."""
    if edit and edit.after is None and pin.document:
        Pin.objects.filter(pk=pin.pk).update(document=HANDLERS[pin.kind].restore_pinned(pin.document, edit.before))


def _update_pins(change: Change) -> None:
    if change.source == Change.Source.PIN and change.unsuccessful:
        return
    for pin in Pin.objects.filter(cluster=change.cluster, name__in=change.steps.values("name")):
        document = pin.document
        for step in change.steps.filter(kind=pin.kind, name=pin.name, state=Step.State.DONE):
            document = HANDLERS[pin.kind].rebase(step.operation, document)[0].after
        if document is None:
            pin.delete()
            reason = f"Change {change.pk} deleted it."
            Actor(change.actor).record(f"{pin.kind}.unpin", cluster=change.cluster.name, object=pin.name, reason=reason)
        else:
            Pin.objects.filter(pk=pin.pk).update(document=document)


def record_action(change: Change, actor: Actor, verb: str, **fields: Any) -> None:
    """Records something that was done to a change. Whoever may read the change may read the entry."""
    where = {"cluster": change.cluster.name, "object": str(change), "scope": change.scope, "change": change.pk}
    actor.record(f"change.{verb}", **where, **fields)
