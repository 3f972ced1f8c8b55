"""Storing a change and its outcome, always together with their audit entries."""

import logging
import posixpath

from django.db import transaction
from django.utils import timezone

from koordui.audit.actors import Actor
from koordui.audit.models import Entry
from koordui.changes.handlers import by_handler, presented
from koordui.changes.models import Change
from koordui.core.problems import Problem

log = logging.getLogger("koordui.change")


def store(change: Change, actor: Actor) -> None:
    entries = []
    for handler, operations in by_handler(change.operations).items():
        scopes = handler.scopes(change.cluster, operations)
        entries += [
            actor.entry(
                f"{operation.kind}.{operation.verb}",
                time=change.created,
                cluster=change.cluster.name,
                object=operation.name,
                scope=scopes.get(operation.name, ""),
                reason=change.reason,
                outcome=change.state,
                source=change.source,
                **presented(operation),
            )
            for operation in operations
        ]
    with transaction.atomic():
        change.actor = actor.name
        change.scope = _shared_scope({entry.scope for entry in entries})
        change.save()
        for entry in entries:
            entry.change = change.pk
        Entry.objects.bulk_create(entries, batch_size=500)
        _log(change, "change stored")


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


def _shared_scope(scopes: set[str]) -> str:
    return "" if "" in scopes else posixpath.commonpath(scopes).rstrip("/") + "/"


def conclude(change: Change, state: Change.State, problems: list[Problem]) -> None:
    change.state, change.problems, change.progressed = state, problems, timezone.now()
    if change.expires_at and change.took_effect:
        change.loan = Change.Loan.RUNNING
    with transaction.atomic():
        change.save(update_fields=["state", "problems", "progressed", "shown", "loan"])
        if change.reverts_id and state == Change.State.APPLIED:
            Change.objects.filter(pk=change.reverts_id, loan__in=Change.OPEN_LOAN).update(loan=Change.Loan.ENDED)
        Entry.objects.filter(change=change.pk).settle(state, " ".join(problem.message for problem in problems[:10]))
        _log(change, "change ended")


def note(change: Change, actor: Actor, verb: str, **fields: str) -> None:
    """Record something that was done to a change, for those who may read the change."""
    where = {"cluster": change.cluster.name, "object": str(change), "scope": change.scope, "change": change.pk}
    actor.record(f"change.{verb}", **where, **fields)
