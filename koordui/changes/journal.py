"""Storing a change and its outcome, always together with their audit entries."""

from django.db import transaction

from koordui.audit.actors import Actor
from koordui.audit.models import Entry
from koordui.changes.handlers import by_handler, presented
from koordui.changes.models import Change
from koordui.core.problems import Problem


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
        change.save()
        for entry in entries:
            entry.change = change.pk
        Entry.objects.bulk_create(entries, batch_size=500)


def conclude(change: Change, state: Change.State, problems: list[Problem]) -> None:
    change.state, change.problems = state, problems
    with transaction.atomic():
        change.save(update_fields=["state", "problems", "shown"])
        Entry.objects.filter(change=change.pk).settle(state, " ".join(problem.message for problem in problems[:10]))
