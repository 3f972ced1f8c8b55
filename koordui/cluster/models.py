import time
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.conf import settings
from django.db import models
from django.utils import timezone

from koordui.audit.actors import Actor
from koordui.core.configmaps import ObjectName
from koordui.core.installation import Components, Locations
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Problem
from koordui.core.scheduler_restarts import SchedulerConfigHistory
from koordui.db.fields import StructField

STALE_AFTER = timedelta(seconds=15)


def _recent(moment: datetime) -> bool:
    """A time far in the future is not recent: it was stored before the clock was set back."""
    return abs(timezone.now() - moment) < STALE_AFTER


class Cluster(models.Model):
    """Several processes write a cluster's row, so each saves only the fields that it owns."""

    class Mode(models.TextChoices):
        OBSERVE = "observe"
        CONTROL = "control"

    class KoordManager(models.TextChoices):
        UNKNOWN = "unknown"
        ABSENT = "absent"
        PRESENT = "present"

    # From the server's configuration.
    name = models.TextField(unique=True)
    context = models.TextField()
    """The kubeconfig context; empty for the in-cluster account."""
    configured = models.BooleanField(default=True)
    uid = models.TextField(default="")
    """The UID of ``kube-system``. It identifies the cluster, since context names are not unique."""

    # From admins.
    mode = models.TextField(choices=Mode, default=Mode.OBSERVE)
    frozen = models.BooleanField(default=False)
    require_approval = models.BooleanField(default=False)
    restore_after_helm = models.BooleanField(default=True, db_default=True)
    enforce_budgets = models.BooleanField(default=False, db_default=False)
    """New GPU pods of budgeted quotas get a scheduling gate, which koordui lifts if there is budget left."""
    overrides: StructField[dict[str, Any]] = StructField(dict[str, Any], default=dict)

    # From the watcher.
    listed = models.BooleanField(default=False)
    """The watcher has listed everything since it started, so the reconcilers can run."""
    synced = models.BooleanField(default=False)
    """The reconcilers have finished their first run since then."""
    seen = models.DateTimeField(null=True)
    """When the mirror was last known to equal the cluster."""
    behind_since = models.DateTimeField(null=True)
    """The reconcilers have not yet processed what changed after this time. Null if they are up to date."""
    error = models.TextField(default="")
    unreadable: StructField[list[str]] = StructField(list[str], default=list)
    """A message for each object that koordui cannot read, up to a limit."""
    clock_skew = models.IntegerField(default=0)
    """How many seconds koordui's clock is ahead of the API server's. 0 if they are close."""
    redis_down = models.BooleanField(default=False)
    held = models.BooleanField(default=False)
    """Automatic writes wait for an admin. It is set after a restore, a rebind or an hour without contact."""
    detected: StructField[dict[str, Any]] = StructField(dict[str, Any], default=dict)
    locations: StructField[Locations | None] = StructField(Locations, null=True)
    """Null until the watcher has first run. Read `located`."""
    scheduler_config: StructField[SchedulerConfigHistory] = StructField(
        SchedulerConfigHistory, default=SchedulerConfigHistory, db_default=models.Value("{}", models.TextField())
    )
    detection_notes: StructField[list[Problem]] = StructField(
        list[Problem], default=list, db_default=models.Value("[]", models.TextField())
    )
    """Where koordui had to assume something about Koordinator's configuration, or a restart is pending."""
    manager = models.TextField(choices=KoordManager, default=KoordManager.UNKNOWN)
    manager_note = models.TextField(default="koordui has not yet looked for koord-manager.")

    # From the demo.
    generated_until = models.DateTimeField(null=True)
    """The history of usage and demand before this time is made up. It is null for every cluster but a demo's."""

    # From the reconcilers.
    generation = models.BigIntegerField(default=0)
    """Goes up after each run of a reconciler, so that an open page knows when to refresh."""

    def __str__(self) -> str:
        return self.name

    @cached_property
    def config(self) -> KoordinatorConfig:
        return KoordinatorConfig.from_stored(self.detected, self.overrides)

    @property
    def located(self) -> Locations:
        return self.locations or Components().locations(settings.KOORDINATOR_NAMESPACE)

    @property
    def policy_config_map(self) -> ObjectName:
        """The ConfigMap from which this cluster's koord-manager reads the node policies."""
        return self.located.policies

    @property
    def mirror_fresh(self) -> bool:
        return not self.error and self.seen is not None and _recent(self.seen)

    @property
    def fresh(self) -> bool:
        """Whether both the mirror and the rows computed from it are up to date."""
        return self.mirror_fresh and (self.behind_since is None or _recent(self.behind_since))

    @property
    def as_of(self) -> datetime | None:
        """The time at which the computed rows were last known to match the cluster."""
        return self.behind_since or self.seen

    @property
    def clock(self) -> float:
        """`seen` by the API server's clock, for comparing with the timestamps in its objects."""
        return self.seen.timestamp() - self.clock_skew if self.seen else time.time()

    @property
    def server_time(self) -> float:
        """The present by the API server's clock. Unlike `clock`, it goes on while the mirror is stale."""
        return time.time() - self.clock_skew

    @property
    def may_automate(self) -> bool:
        """Whether koordui may write by itself: restore pins, undo due loans, and write Nodes in control mode."""
        return self.configured and self.synced and self.mirror_fresh and not self.held and not self.frozen

    @property
    def controls_nodes(self) -> bool:
        return self.mode == self.Mode.CONTROL and self.manager == self.KoordManager.ABSENT and self.may_automate

    def generated_after(self, start: datetime | None) -> datetime | None:
        """`generated_until`, if a period that begins at `start` has generated history."""
        return self.generated_until if start and self.generated_until and start < self.generated_until else None

    def progress(self) -> dict[str, int]:
        """The ``count`` of objects listed so far, out of about ``expected``."""
        return WatchStatus.objects.filter(cluster=self).aggregate(
            count=models.Sum("count"), expected=models.Sum("expected")
        )

    def update(self, **fields: Any) -> None:
        Cluster.objects.filter(pk=self.pk).update(**fields)
        self.assign(**fields)

    def update_and_record(self, by: Actor, action: str, reason: str = "", **fields: Any) -> None:
        """Also records the old and new values in the audit history. Call it in a transaction."""
        before = {name: getattr(self, name) for name in fields}
        self.update(**fields)
        by.record(action, cluster=self.name, object=self.name, before=before, after=fields, reason=reason)

    def assign(self, **fields: Any) -> None:
        """Set fields without saving them."""
        vars(self).update(fields)
        vars(self).pop("config", None)


class ClusterRow(models.Model):
    # Each table has indexes of its own that begin with the cluster.
    cluster = models.ForeignKey(Cluster, models.CASCADE, related_name="+", db_index=False)

    class Meta:
        abstract = True


class WatchStatus(ClusterRow):
    """The state of the watch on one resource."""

    class State(models.TextChoices):
        LISTING = "listing"
        WATCHING = "watching"
        ABSENT = "absent"
        FORBIDDEN = "forbidden"
        FAILING = "failing"

    resource = models.TextField()
    state = models.TextField(choices=State, default=State.LISTING)
    message = models.TextField(default="")
    listed = models.BooleanField(default=False)
    count = models.IntegerField(default=0)
    """Objects read by the current or latest list, out of about `expected`."""
    expected = models.IntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "resource"], name="one_watch_status")]

    def __str__(self) -> str:
        return self.resource


class MirroredObject(ClusterRow):
    """The fields that koordui keeps of one Kubernetes object. Pods have a table of their own."""

    resource = models.TextField()
    key = models.TextField()
    name = models.TextField()
    record = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "resource", "key"], name="one_object")]
        indexes = [models.Index(fields=["cluster", "resource", "name"], name="objects_by_name")]

    def __str__(self) -> str:
        return f"{self.resource} {self.key}"


PENDING_PODS = models.Q(node="", finished=False)
ASSIGNED_PODS = ~models.Q(node="") & models.Q(finished=False)


class Pod(ClusterRow):
    key = models.TextField()
    namespace = models.TextField()
    quota_label = models.TextField()
    node = models.TextField()
    finished = models.BooleanField()
    record = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "key"], name="one_pod")]
        indexes = [
            models.Index(fields=["cluster", "node"], name="pods_by_node"),
            models.Index(fields=["cluster", "namespace", "quota_label"], name="pods_by_group"),
        ]

    def __str__(self) -> str:
        return self.key


class WorkItem(ClusterRow):
    """A key that changed, and that a reconciler has not processed yet."""

    reconciler = models.TextField()
    topic = models.TextField()
    key = models.TextField()
    version = models.BigIntegerField()
    """Changes each time the key is enqueued, so that a key enqueued again during a run is not lost."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "reconciler", "topic", "key"], name="one_work_item")]

    def __str__(self) -> str:
        return f"{self.reconciler} {self.topic} {self.key}"


class ReconcilerStatus(ClusterRow):
    """The last finished run of a reconciler."""

    reconciler = models.TextField()
    until = models.DateTimeField()
    """It has processed every work item that was enqueued before this time."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "reconciler"], name="one_reconciler_status")]

    def __str__(self) -> str:
        return self.reconciler


class Lease(models.Model):
    name = models.TextField(primary_key=True)
    holder = models.TextField()
    expires = models.DateTimeField()

    def __str__(self) -> str:
        return self.name
