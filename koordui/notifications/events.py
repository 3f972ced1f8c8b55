"""Finds what has happened to changes, loans and guarantees, and puts it in the outbox of whoever may see it.

Each pass reads what is true now and compares it with the last pass, so a late commit or a crash loses nothing.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import transaction
from django.utils import timezone

from koordui.accounts.models import QuotaIdentity, Role
from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Schedule
from koordui.changes.permissions import visible_changes, visible_schedules
from koordui.cluster.models import Cluster
from koordui.db.bulk import batches
from koordui.notifications import outbox
from koordui.notifications.models import KEPT_FOR, Destination, Event, Message, SeenEvents
from koordui.notifications.recipients import access_for
from quotas.models import OwedQuota, Quota

LOAN_NOTICE = timedelta(hours=1)
"""A loan is about to end for this long, or for the second half of its time if that is shorter."""
OWED_AFTER = timedelta(minutes=2)
"""A shorter wait is ordinary: the scheduler needs a moment to take resources back."""
SCHEDULE = "schedule "
"""A subject that begins with this has the number of a schedule, as its audit entries do."""
FAILED = (Change.State.CONFLICT, Change.State.FAILED, Change.State.PARTIAL)


class Occurrence(NamedTuple):
    event: str
    subject: str
    time: datetime

    @property
    def key(self) -> str:
        return f"{self.event} {self.subject} {self.time.timestamp()}"


def _of_changes(cluster: Cluster, now: datetime) -> Iterator[Occurrence]:
    # An undo that fails is either tried again or leaves its loan stuck, which is an event of its own.
    changes, oldest = Change.objects.filter(cluster=cluster).exclude(source=Change.Source.LOAN), now - KEPT_FOR
    for event, states in {Event.APPROVAL_WAITING: [Change.State.PROPOSED], Event.CHANGE_FAILED: FAILED}.items():
        for number, time in changes.filter(state__in=states, progressed__gt=oldest).values_list("pk", "progressed"):
            yield Occurrence(event, str(number), time)
    decisions = AuditEntry.objects.filter(action__in=("change.approve", "change.decline"), time__gt=oldest)
    for decided, name, time in decisions.values_list("change", "cluster", "time"):
        if name == cluster.name:
            yield Occurrence(Event.APPROVAL_DECIDED, str(decided), time)
    # Without the cluster in the query, the database uses the index of loans and reads no other change.
    loans = Change.objects.filter(loan__in=Change.OPEN_LOAN, expires_at__lte=now + LOAN_NOTICE)
    # The windows of a schedule end every day, as planned.
    loans = loans.exclude(source=Change.Source.SCHEDULE, loan=Change.Loan.RUNNING)
    for number, where, loan, began, ends in loans.values_list("pk", "cluster", "loan", "progressed", "expires_at"):
        if where != cluster.pk or not ends:
            continue
        if loan == Change.Loan.STUCK:
            yield Occurrence(Event.LOAN_STUCK, str(number), ends)
        elif (warned := ends - min(LOAN_NOTICE, (ends - began) / 2)) <= now < ends:
            yield Occurrence(Event.LOAN_ENDING, str(number), warned)


def _of_schedules(cluster: Cluster, now: datetime) -> Iterator[Occurrence]:
    proposed = Schedule.objects.filter(cluster=cluster, state=Schedule.State.PROPOSED, updated__gt=now - KEPT_FOR)
    for number, time in proposed.values_list("pk", "updated"):
        yield Occurrence(Event.APPROVAL_WAITING, f"{SCHEDULE}{number}", time)
    decisions = AuditEntry.objects.filter(action__in=("schedule.approve", "schedule.decline"), time__gt=now - KEPT_FOR)
    for subject, name, time in decisions.values_list("object", "cluster", "time"):
        if name == cluster.name:
            yield Occurrence(Event.APPROVAL_DECIDED, subject, time)


def _of_quotas(cluster: Cluster, now: datetime) -> Iterator[Occurrence]:
    """A wait that has paused is among them, so that it is not new when it goes on."""
    rows = OwedQuota.objects.filter(cluster=cluster, since__lte=now - OWED_AFTER)
    for name, since, ended in rows.values_list("quota", "since", "ended"):
        if not ended or ended - since >= OWED_AFTER:
            yield Occurrence(Event.QUOTA_OWED, name, since + OWED_AFTER)


def collect(cluster: Cluster) -> None:
    now = timezone.now()
    seen, _ = SeenEvents.objects.get_or_create(cluster=cluster)
    found = [*_of_changes(cluster, now), *_of_schedules(cluster, now)]
    keys = {occurrence.key for occurrence in found}
    if cluster.synced and cluster.fresh:
        found += _of_quotas(cluster, now)
        keys = {occurrence.key for occurrence in found}
    else:
        keys |= {key for key in seen.keys if key.startswith(Event.QUOTA_OWED)}
    if keys == (known := set(seen.keys)):
        return
    new = sorted((occurrence for occurrence in found if occurrence.key not in known), key=lambda one: one.time)
    messages = list(_messages(cluster, new)) if new else []
    with transaction.atomic():
        if SeenEvents.objects.filter(pk=seen.pk, keys=seen.keys).update(keys=sorted(keys)):
            outbox.add(messages)


def _messages(cluster: Cluster, new: Sequence[Occurrence]) -> Iterator[Message]:
    """This leaves out what a destination cannot see, which would only fill its outbox. `notices` has the last word."""
    paths, keys = dict[str, str](), dict[str, str]()
    for names in batches(one.subject for one in new if one.event == Event.QUOTA_OWED):
        paths.update(Quota.objects.filter(cluster=cluster, name__in=names).values_list("name", "path"))
        identities = QuotaIdentity.objects.filter(cluster=cluster, name__in=names, current=True)
        keys.update(identities.values_list("name", "key"))
    for destination in Destination.objects.subscribed():
        wanted = [one for one in new if one.event in destination.events and one.time >= destination.since]
        if not wanted or not (access := access_for(destination)).has_anywhere(Role.VIEWER, cluster):
            continue
        readable = {
            str(number)
            for numbers in batches(
                one.subject for one in wanted if one.event != Event.QUOTA_OWED and one.subject.isdigit()
            )
            for number in visible_changes(access, cluster).filter(pk__in=numbers).values_list("pk", flat=True)
        }
        if any(one.subject.startswith(SCHEDULE) for one in wanted):
            readable.update(f"{SCHEDULE}{pk}" for pk in visible_schedules(access, cluster).values_list("pk", flat=True))
        for event, subject, _ in wanted:
            if event != Event.QUOTA_OWED:
                if subject in readable:
                    yield Message(destination=destination, cluster=cluster, event=event, subject=subject)
            elif access.has(Role.VIEWER, cluster, paths.get(subject, "")):
                yield Message(destination=destination, cluster=cluster, event=event, subject=keys.get(subject, subject))
