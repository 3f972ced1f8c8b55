from collections.abc import Iterator
from datetime import datetime, tzinfo
from functools import cached_property

from django.contrib.auth.models import User
from django.db import models
from django.urls import reverse
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.changes.operations import Document, Locks, Operation
from koordui.cluster.models import ClusterRow
from koordui.core.problems import Problem
from koordui.core.weekly import Window, parse_weekly, windows
from koordui.core.zones import parse_zone
from koordui.db.fields import StructField


class ChangeQuerySet(models.QuerySet["Change"]):
    def in_progress(self) -> "ChangeQuerySet":
        return self.filter(state__in=Change.IN_PROGRESS)


class Change(ClusterRow):
    """A list of operations with an author and a reason. A change with an end time is a *loan*."""

    class State(models.TextChoices):
        PROPOSED = "proposed"
        DECLINED = "declined"
        SCHEDULED = "scheduled"
        QUEUED = "queued"
        APPLYING = "applying"
        APPLIED = "applied"
        CONFLICT = "conflict"
        FAILED = "failed"
        PARTIAL = "partial"
        CANCELLED = "cancelled"

    class Source(models.TextChoices):
        CONSOLE = "console"
        API = "api"
        OUTSIDE = "outside"
        LOAN = "loan"
        PIN = "pin"
        SCHEDULE = "schedule"

    class Loan(models.TextChoices):
        RUNNING = "running"
        ENDED = "ended"
        STUCK = "stuck"
        """Its end time has come, but it cannot be undone."""
        KEPT = "kept"

    IN_PROGRESS = (State.QUEUED, State.APPLYING)
    OPEN_LOAN = (Loan.RUNNING, Loan.STUCK)
    UNSUCCESSFUL = (State.CONFLICT, State.FAILED, State.PARTIAL, State.CANCELLED)

    created = models.DateTimeField(default=timezone.now)
    author = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    actor = models.TextField()
    source = models.TextField(choices=Source)
    reason = models.TextField(default="")
    operations: StructField[list[Operation]] = StructField(list[Operation])
    size = models.IntegerField(default=0)
    """The size of the operations, in bytes."""
    locks: StructField[Locks] = StructField(Locks, default=dict)
    """They are removed when the change ends."""
    harms: StructField[list[Problem]] = StructField(list[Problem], default=list)
    """The harms that its author or approver confirmed."""
    scope = models.TextField(default="")
    """The quota path that contains all its operations. A role on any quota in that path may read the change."""
    reverts = models.ForeignKey("self", models.SET_NULL, null=True, related_name="reverted_by")
    resumes = models.ForeignKey("self", models.SET_NULL, null=True, related_name="resumed_by")
    idempotency_key = models.TextField(default="")
    fingerprint = models.TextField(default="")
    """A hash of the request that came with the key."""
    return_url = models.TextField(default="", db_default="")
    """The page of the pending workload that this change is meant to start, if any. It always has a query string."""

    config_map = models.TextField(default="", db_default="")
    """The ConfigMap that held the cluster's node policies when the change was made, as ``namespace/name``."""

    state = models.TextField(choices=State)
    progressed = models.DateTimeField(default=timezone.now)
    """When it was queued, last made progress, or ended."""
    problems: StructField[list[Problem]] = StructField(list[Problem], default=list)
    """Why it ended as it did. While it is in progress, what it is waiting for."""
    observed = models.BooleanField(default=False)
    """Whether the mirror and the computed rows already had its writes when it ended."""
    decided_by = models.TextField(default="")
    """Who approved or declined it."""
    decided_at = models.DateTimeField(null=True)
    approver = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    cancelled_by = models.TextField(default="")

    starts_at = models.DateTimeField(null=True)
    """When it is to be made, if not at once."""
    schedule = models.ForeignKey("Schedule", models.SET_NULL, null=True, related_name="changes")
    """The schedule of which it is one window."""

    expires_at = models.DateTimeField(null=True)
    """When koordui will undo it."""
    ends_with = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    """The loan that it depends on, if it has its end time from that loan."""
    loan = models.TextField(choices=Loan, default="")
    """Empty until a step of the loan has been applied."""
    loan_problems: StructField[list[Problem]] = StructField(list[Problem], default=list)

    objects = ChangeQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["cluster", "id"]),
            models.Index(fields=["state", "cluster"]),
            models.Index(fields=["loan"]),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["author", "idempotency_key"], condition=~models.Q(idempotency_key=""), name="made_once"
            )
        ]

    def __str__(self) -> str:
        return f"change {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("change", args=[self.cluster.name, self.pk])

    @property
    def is_open_loan(self) -> bool:
        return self.loan in self.OPEN_LOAN

    @property
    def in_progress(self) -> bool:
        return self.state in self.IN_PROGRESS

    @property
    def took_effect(self) -> bool:
        return self.state in (self.State.APPLIED, self.State.PARTIAL)

    @property
    def unsuccessful(self) -> bool:
        return self.state in self.UNSUCCESSFUL

    @property
    def future_start(self) -> datetime | None:
        return self.starts_at if self.starts_at and self.starts_at > timezone.now() else None

    @property
    def own_end(self) -> datetime | None:
        """The end time that its author asked for. It still applies when the change is approved or resumed."""
        return None if self.ends_with_id or self.loan == self.Loan.KEPT else self.expires_at

    @property
    def decisions(self) -> models.QuerySet[AuditEntry]:
        """The audit entries of its approval, cancellation and so on, oldest first."""
        return (
            AuditEntry.objects.filter(change=self.pk, object=str(self)).exclude(action="change.propose").order_by("pk")
        )

    def undo_operations(self) -> list[Operation]:
        """What the end of this loan has to undo."""
        return [row.undo for row in self.lent.all()]

    def applied_operations(self) -> dict[tuple[str, str], Operation]:
        """What it has done to the cluster so far, by kind and name."""
        if self.state == self.State.APPLIED:
            return {operation.key: operation for operation in self.operations}
        done: dict[tuple[str, str], Operation] = {}
        for step in self.steps.filter(state=Step.State.DONE):
            first = done.get((step.kind, step.name), step.operation)
            done[step.kind, step.name] = Operation(step.kind, step.name, first.before, step.operation.after)
        return done


class Schedule(ClusterRow):
    """A loan that repeats every week. Each *window* of it becomes a `Change` of its own."""

    class State(models.TextChoices):
        PROPOSED = "proposed"
        DECLINED = "declined"
        ACTIVE = "active"
        PAUSED = "paused"
        SUSPENDED = "suspended"
        """koordui has stopped it until someone resumes or edits it."""
        OBSOLETE = "obsolete"
        """Its objects were replaced by others, so it can only be deleted."""

    STOPPED = (State.SUSPENDED, State.OBSOLETE)

    created = models.DateTimeField(default=timezone.now)
    author = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    """Who created it, or last edited it."""
    actor = models.TextField()
    reason = models.TextField(default="")
    operations: StructField[list[Operation]] = StructField(list[Operation], default=list)
    """An amount counts as the difference between its two sides, and any other field as its new value."""
    weekly = models.TextField()
    time_zone = models.TextField()
    harms: StructField[list[Problem]] = StructField(list[Problem], default=list)
    """The harms that were confirmed. A window with any other does not start."""
    scope = models.TextField(default="")
    config_map = models.TextField(default="")
    revision = models.IntegerField(default=1)
    """It goes up with each edit."""

    state = models.TextField(choices=State)
    updated = models.DateTimeField(default=timezone.now)
    """When it was last edited, or its state was set."""
    decided_by = models.TextField(default="")
    approver = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    next_start = models.DateTimeField(null=True, db_index=True)
    """While it is active, the start of the first window that has no change yet."""
    problems: StructField[list[Problem]] = StructField(list[Problem], default=list)
    """Why koordui stopped it. While it is active, what an open window is waiting for."""

    def __str__(self) -> str:
        return f"schedule {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("schedule", args=[self.cluster.name, self.pk])

    @property
    def zone(self) -> tzinfo:
        return parse_zone(self.time_zone)

    def windows(self, after: datetime) -> Iterator[Window]:
        return windows(parse_weekly(self.weekly), self.zone, after)

    @cached_property
    def running_loan(self) -> Change | None:
        """The change of a window that is being applied, or has not been undone yet."""
        running = models.Q(state__in=Change.IN_PROGRESS) | models.Q(loan__in=Change.OPEN_LOAN)
        return self.changes.filter(running).order_by("pk").last() if self.pk else None

    @property
    def history(self) -> models.QuerySet[AuditEntry]:
        entries = AuditEntry.objects.filter(cluster=self.cluster.name, object=str(self), time__gte=self.created)
        return entries.order_by("-pk")


class LentObject(models.Model):
    """What must be undone on one object when a running loan ends."""

    change = models.ForeignKey(Change, models.CASCADE, related_name="lent")
    kind = models.TextField()
    name = models.TextField()
    undo: StructField[Operation] = StructField(Operation)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class StepQuerySet(models.QuerySet["Step"]):
    def unobserved(self) -> "StepQuerySet":
        """The steps of ended changes whose effect the watcher has not seen."""
        return self.filter(awaiting_watch=True).exclude(change__state__in=Change.IN_PROGRESS)


class Step(models.Model):
    """One request to the cluster, recorded before it is sent."""

    class State(models.TextChoices):
        PLANNED = "planned"
        SENT = "sent"
        """It may or may not have been applied."""
        DONE = "done"
        REFUSED = "refused"

    change = models.ForeignKey(Change, models.CASCADE, related_name="steps")
    kind = models.TextField()
    name = models.TextField()
    operation: StructField[Operation] = StructField(Operation)
    """Once it is done, ``after`` is what the cluster stored."""
    state = models.TextField(choices=State, default=State.PLANNED)
    awaiting_watch = models.BooleanField(default=False)
    """It was sent, and the watcher has not yet seen its effect."""

    objects = StepQuerySet.as_manager()

    class Meta:
        ordering = ["id"]
        indexes = [models.Index(fields=["name"], condition=models.Q(awaiting_watch=True), name="steps_awaiting_watch")]

    def __str__(self) -> str:
        return f"{self.operation.verb} {self.name}"


class Pin(ClusterRow):
    """An object that koordui restores when another tool changes it. A change made in koordui updates the pin."""

    kind = models.TextField()
    name = models.TextField()
    document: StructField[Document] = StructField(Document)
    actor = models.TextField()
    created = models.DateTimeField(default=timezone.now)
    restores: StructField[list[datetime]] = StructField(list[datetime], default=list)
    """When it was recently restored."""
    stopped = models.TextField(default="")
    """Why koordui no longer restores it. Empty while the pin is active."""
    helm_only = models.BooleanField(default=False, db_default=False)
    """koordui made it by itself, and it undoes only Helm's edits."""
    chart: StructField[Document] = StructField(Document, default=None, null=True)
    """For such a pin, the document in Helm's chart. It is empty if the chart has none, and None if that is unknown."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "kind", "name"], name="one_pin")]

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"
