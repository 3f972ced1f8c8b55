from datetime import datetime

from django.contrib.auth.models import User
from django.db import models
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.changes.operations import Document, Locks, Operation
from koordui.cluster.models import ClusterRow
from koordui.core.problems import Problem
from koordui.db.fields import StructField


class Change(ClusterRow):
    class State(models.TextChoices):
        PROPOSED = "proposed"
        DECLINED = "declined"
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

    class Loan(models.TextChoices):
        RUNNING = "running"
        ENDED = "ended"
        STUCK = "stuck"
        """It is due and cannot be reverted."""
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
    """Of the operations, in bytes."""
    locks: StructField[Locks] = StructField(Locks, default=dict)
    """Emptied when it ends."""
    harms: StructField[list[Problem]] = StructField(list[Problem], default=list)
    """Those that were confirmed."""
    scope = models.TextField(default="")
    """The quota path that all its operations lie within. A role on a quota in that path may read the change."""
    reverts = models.ForeignKey("self", models.SET_NULL, null=True, related_name="reverted_by")
    resumes = models.ForeignKey("self", models.SET_NULL, null=True, related_name="resumed_by")
    idempotency_key = models.TextField(default="")
    fingerprint = models.TextField(default="")
    """Of the request that came with the key."""

    state = models.TextField(choices=State)
    progressed = models.DateTimeField(default=timezone.now)
    """When it was queued, last got further, or ended."""
    problems: StructField[list[Problem]] = StructField(list[Problem], default=list)
    """Why it ended as it did or, while it is under way, what it waits for."""
    observed = models.BooleanField(default=False)
    """By the time it ended, the mirror and the figures had taken in its writes."""
    decided_by = models.TextField(default="")
    """Who approved or declined it."""
    decided_at = models.DateTimeField(null=True)
    approver = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    cancelled_by = models.TextField(default="")

    expires_at = models.DateTimeField(null=True)
    """When koordui is to revert it, which makes it a loan."""
    ends_with = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    """The loan that it depends on, if that alone makes it a loan too."""
    loan = models.TextField(choices=Loan, default="")
    """Empty until the cluster has some of it."""
    loan_problems: StructField[list[Problem]] = StructField(list[Problem], default=list)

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
    def own_end(self) -> datetime | None:
        """The end time that was asked for, which holds for its approval and for another try."""
        return None if self.ends_with_id or self.loan == self.Loan.KEPT else self.expires_at

    @property
    def decisions(self) -> models.QuerySet[AuditEntry]:
        """Its approval and the like, with their comments, oldest first."""
        return (
            AuditEntry.objects.filter(change=self.pk, object=str(self)).exclude(action="change.propose").order_by("pk")
        )

    def applied_operations(self) -> dict[tuple[str, str], Operation]:
        """What it did to the cluster, by kind and name."""
        if self.state == self.State.APPLIED:
            return {(operation.kind, operation.name): operation for operation in self.operations}
        done: dict[tuple[str, str], Operation] = {}
        for step in self.steps.filter(state=Step.State.DONE):
            first = done.get((step.kind, step.name), step.operation)
            done[step.kind, step.name] = Operation(step.kind, step.name, first.before, step.operation.after)
        return done


class LentObject(models.Model):
    """What a running loan has yet to undo on one object."""

    change = models.ForeignKey(Change, models.CASCADE, related_name="lent")
    kind = models.TextField()
    name = models.TextField()
    undo: StructField[Operation] = StructField(Operation)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Step(models.Model):
    """One request to the cluster, recorded before it is sent."""

    class State(models.TextChoices):
        PLANNED = "planned"
        SENT = "sent"
        """The cluster may or may not have it."""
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

    class Meta:
        ordering = ["id"]
        indexes = [models.Index(fields=["name"], condition=models.Q(awaiting_watch=True), name="steps_awaiting_watch")]

    def __str__(self) -> str:
        return f"{self.operation.verb} {self.name}"


class Pin(ClusterRow):
    """An object that koordui puts back when another tool changes it. koordui's own changes move the pin along."""

    kind = models.TextField()
    name = models.TextField()
    document: StructField[Document] = StructField(Document)
    actor = models.TextField()
    created = models.DateTimeField(default=timezone.now)
    restores: StructField[list[datetime]] = StructField(list[datetime], default=list)
    """When it was lately put back."""
    stopped = models.TextField(default="")
    """Why koordui no longer puts it back."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "kind", "name"], name="one_pin")]

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"
