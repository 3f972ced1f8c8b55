import uuid
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import models
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone
from msgspec import Struct

from koordui.accounts.models import QuotaIdentity
from koordui.cluster.models import Cluster, ClusterRow
from koordui.db.fields import StructField

FAILING_AFTER = 5
"""A destination is a finding once this many attempts in a row have failed, which takes about three minutes."""
KEPT_FOR = timedelta(days=1)
"""How long koordui tries to send a message."""


class Event(models.TextChoices):
    APPROVAL_WAITING = "approval.waiting", "A change waits for approval"
    APPROVAL_DECIDED = "approval.decided", "A change was approved or declined"
    CHANGE_FAILED = "change.failed", "A change failed"
    LOAN_ENDING = "loan.ending", "A loan is about to end"
    LOAN_STUCK = "loan.stuck", "A loan cannot be undone"
    QUOTA_OWED = "quota.owed", "A quota is owed a part of its min"
    FINDING_APPEARED = "finding.appeared", "A finding appeared on the overview"
    FINDING_CLEARED = "finding.cleared", "A finding cleared"


FINDING_EVENTS = frozenset({Event.FINDING_APPEARED, Event.FINDING_CLEARED})
TEST = "test"
"""The event of a test message. Nobody subscribes to it."""


class Kind(models.TextChoices):
    SMTP = "smtp", "Mail server"
    EMAIL = "email", "E-mail"
    SLACK = "slack", "Slack"
    TEAMS = "teams", "Teams"
    DINGTALK = "dingtalk", "DingTalk"
    FEISHU = "feishu", "Feishu"
    WEBHOOK = "webhook", "Webhook"


class DestinationQuerySet(models.QuerySet["Destination"]):
    def shared(self) -> "DestinationQuerySet":
        """Those that admins set, as opposed to people's own."""
        return self.filter(user=None)

    def subscribed(self) -> "DestinationQuerySet":
        return self.filter(enabled=True).exclude(events=[]).select_related("user", "cluster")

    def failing(self, cluster: Cluster) -> "DestinationQuerySet":
        here = Q(cluster=None) | Q(cluster=cluster)
        return self.shared().filter(here, enabled=True, failures__gte=FAILING_AFTER)

    def mail_server(self) -> "Destination | None":
        return self.filter(kind=Kind.SMTP).first()


class Destination(models.Model):
    """Where messages go. It is a shared one, a person's own e-mail address, or the server that carries all e-mail."""

    name = models.TextField(default="")
    kind = models.TextField(choices=Kind)
    user = models.OneToOneField(User, models.CASCADE, null=True, related_name="+")
    """If it is a person's own, their roles decide what it is told."""
    enabled = models.BooleanField(default=True)
    address = models.TextField(default="")
    """The e-mail address of the recipient or, for the mail server, of the sender."""
    domains: StructField[list[str]] = StructField(list[str], default=list)
    """For the mail server, the domains that people's own addresses may have."""
    sealed = models.TextField(default="")
    """Its URL and secret, encrypted by `credentials.seal`."""

    events: StructField[list[str]] = StructField(list[str], default=list)
    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, related_name="+")
    quota_key = models.TextField(default="")
    """A shared one is told what a viewer of this quota, of all of `cluster` or of everything may see."""
    since = models.DateTimeField(default=timezone.now)
    """It is told nothing that began before this time."""

    due = models.DateTimeField(default=timezone.now)
    """Nothing is sent before this time. A worker claims the destination by moving it."""
    last_attempt = models.DateTimeField(null=True)
    error = models.TextField(default="")
    """Why the last attempt failed, in koordui's own words."""
    failures = models.IntegerField(default=0)
    dropped = models.IntegerField(default=0)
    """How many messages were given up, because they were too old or too many."""

    objects = DestinationQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["name"], condition=Q(user=None), name="one_destination_name"),
            models.UniqueConstraint(fields=["kind"], condition=Q(kind="smtp"), name="one_mail_server"),
        ]

    def __str__(self) -> str:
        return self.name or f"the e-mail of user {self.user_id}"

    def get_absolute_url(self) -> str:
        return reverse("destination", args=[self.pk])

    @property
    def quota(self) -> str:
        return QuotaIdentity.name_in(self.quota_key)

    @property
    def lapsed(self) -> bool:
        """Whether another quota has taken the name of its quota."""
        return bool(
            self.cluster and self.quota_key and QuotaIdentity.of(self.cluster, self.quota).key != self.quota_key
        )


class Message(models.Model):
    """A row of the outbox. It names what happened, and its text is written only when it is sent."""

    destination = models.ForeignKey(Destination, models.CASCADE, related_name="messages")
    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, related_name="+")
    event = models.TextField()
    subject = models.TextField(default="")
    """The number of a change or schedule, the key of a quota, or the code of a finding."""
    audience = models.TextField(default="")
    title = models.TextField(default="")
    """For a finding, the `recipients.audience_of` that had it, and its last title."""
    uid = models.UUIDField(default=uuid.uuid4)
    created = models.DateTimeField(default=timezone.now)
    due = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["destination", "cluster", "event", "subject"], name="one_message")
        ]

    def __str__(self) -> str:
        return f"{self.event} {self.subject}"


class SeenEvents(ClusterRow):
    """The `events.Occurrence`s that were put in the outbox, for as long as they could be found again."""

    keys: StructField[list[str]] = StructField(list[str], default=list)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_seen_events")]

    def __str__(self) -> str:
        return f"the events of cluster {self.cluster_id}"


class FindingState(Struct, frozen=True):
    title: str
    announced: bool
    """Whether the audience takes it to be present."""
    differs_since: float | None = None
    """Since when every check has found the opposite."""


class SeenFindings(ClusterRow):
    """The findings of one audience, which is all the destinations that may see the same part of a cluster."""

    audience = models.TextField()
    states: StructField[dict[str, FindingState]] = StructField(dict[str, FindingState], default=dict)
    checked = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "audience"], name="one_seen_findings")]

    def __str__(self) -> str:
        return self.audience
