"""What koordui has calculated for each node and each policy, and what control mode still has to write.

The reconciler can rebuild all of it from koordui's copy of the cluster, except `NodePolicy.document`.
"""

from typing import Any, Self

from django.db import models
from django.db.models import Count, F, OuterRef, Q, Subquery, Sum
from django.db.models.functions import Greatest
from django.urls import reverse

from koordui.cluster.models import Cluster, ClusterRow
from koordui.core.nodes import Taint
from koordui.core.resources import Resources
from koordui.db.fields import StructField
from noderesources.engine.fields import AMPLIFICATION, COLOCATION, NORMALIZATION
from noderesources.engine.gpus import GpuInventory
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import GPU_MEMORY
from noderesources.engine.totals import AMOUNT_COLUMNS, STORED_COLUMNS, AmountColumn, CapacityTotals

AGREEMENT_COLUMNS = {
    COLOCATION: "colocation_agrees",
    AMPLIFICATION: "amplification_agrees",
    NORMALIZATION: "normalization_agrees",
}
"""For each kind of policy, the column that says whether a Node has the values that the policy gives it."""

_SCANNED = (
    *("state", "agrees", *AGREEMENT_COLUMNS.values(), "amplified", "ratio_fails", "at_eviction_threshold"),
    *("gpu_unhealthy", "gpu_disagreements", "pods", *AMOUNT_COLUMNS),
)
"""The columns that sorting, summing and most filters read. One index holds them, so that queries skip the long JSON.

With the cluster and the name, that index has 32 columns, which is the most that PostgreSQL allows.
"""

_SUMS = {
    "nodes": Count("*"),
    "degraded": Count("state", filter=Q(state="degraded")),
    "agreeing": Count("agrees", filter=Q(agrees=True)),
    "measured": Count("cpu_used", filter=Q(cpu_used__gt=0) | Q(memory_used__gt=0)),
    **{f"sum_{column}": Sum(column) for column in AMOUNT_COLUMNS},
}
_STORED_SUMS = {f"sum_{column}": Sum(column) for column in STORED_COLUMNS}


def label_value(key: str) -> Subquery:
    """An expression for a node's value of a label. It is null for a node without that label."""
    labels = NodeLabel.objects.filter(cluster=OuterRef("cluster"), node=OuterRef("name"), key=key)
    return Subquery(labels.values("value"))


class NodeQuerySet(models.QuerySet["Node"]):
    """Nodes need a role on the whole cluster, so there is no narrower scope than ``filter(cluster=...)``."""

    def with_gpus(self) -> Self:
        return self.filter(Q(gpu_physical__gt=0) | Q(gpu_disagreements__gt=0))

    def sums(self, stored: bool = False, **more: Count) -> dict[str, Any]:
        """For `CapacityTotals.from_sums`. `STORED_COLUMNS` have their own index, so `stored` adds a query."""
        return self.aggregate(**_SUMS, **more) | (self.aggregate(**_STORED_SUMS) if stored else {})

    def sums_by_label(self, key: str, stored: bool = False) -> models.QuerySet[Any]:
        """`sums` for each ``value`` of a label, with the largest group first."""
        groups: models.QuerySet[Any] = self.values(value=label_value(key))
        groups = groups.annotate(**_SUMS, **(_STORED_SUMS if stored else {}))
        return groups.order_by("-nodes", "value")

    def gpu_models(self) -> list[dict[str, Any]]:
        """Totals of the cards for each GPU model and driver. Those that nothing holds are free or unschedulable."""
        idle = Greatest(F("gpu") - F("gpu_requested") - F("gpu_reserved"), 0.0)
        schedulable = Q(cordoned=False, ready=True)
        groups: models.QuerySet[Any] = self.values(model=F("gpu_model"), driver=F("gpu_driver"))
        groups = groups.filter(gpu_physical__gt=0).annotate(
            nodes=Count("*"),
            cards=Sum("gpu_physical"),
            healthy=Sum("gpu"),
            allocated=Sum("gpu_requested"),
            reserved=Sum("gpu_reserved"),
            unschedulable=Sum(idle, filter=~schedulable, default=0.0),
            free=Sum(idle, filter=schedulable, default=0.0),
            gibibytes=Sum("gpu_memory"),
            disagreeing=Count("name", filter=Q(gpu_disagreements__gt=0)),
        )
        rows = list(groups.order_by("model", "driver"))
        for row in rows:
            row["memory"] = AmountColumn("physical", GPU_MEMORY).amount(row.pop("gibibytes"))
            row |= {name: round(row[name], 2) for name in ("allocated", "reserved", "unschedulable", "free")}
        return rows


class Node(ClusterRow):
    """One node, with what the policies make it offer and what its pods request and use."""

    class State(models.TextChoices):
        ACTIVE = "active"
        DEGRADED = "degraded"
        DISABLED = "disabled"
        UNTOUCHED = "untouched"

    name = models.TextField()
    state = models.TextField(choices=State)
    agrees = models.BooleanField()
    """Whether the Node object has the calculated values, within the policy's threshold."""
    colocation_agrees = models.BooleanField()
    amplification_agrees = models.BooleanField()
    normalization_agrees = models.BooleanField()
    degrades_at = models.FloatField(null=True)
    """When the metrics that the row relies on become too old, in seconds since the epoch."""
    ready = models.BooleanField()
    cordoned = models.BooleanField()
    colocated = models.BooleanField()
    """Whether the Node object has mid or batch resources."""
    amplified = models.BooleanField()
    """Whether the policies give it a ratio above 1."""
    ratio_fails = models.BooleanField()
    """Whether its normalization or amplification cannot be calculated."""
    at_eviction_threshold = models.BooleanField(db_default=False)
    """Whether its memory use has reached the threshold at which koordlet evicts."""
    pods = models.IntegerField()

    # In cores, GiB and cards. `AMOUNT_COLUMNS` describes these.
    cpu = models.FloatField()
    cpu_physical = models.FloatField()
    cpu_requested = models.FloatField()
    cpu_used = models.FloatField()
    memory = models.FloatField()
    memory_physical = models.FloatField()
    memory_requested = models.FloatField()
    memory_used = models.FloatField()
    mid_cpu = models.FloatField()
    mid_cpu_requested = models.FloatField()
    mid_memory = models.FloatField()
    mid_memory_requested = models.FloatField()
    batch_cpu = models.FloatField()
    batch_cpu_requested = models.FloatField()
    batch_memory = models.FloatField()
    batch_memory_requested = models.FloatField()
    gpu = models.FloatField()
    gpu_physical = models.FloatField()
    gpu_requested = models.FloatField()
    # `STORED_COLUMNS` describes these.
    mid_cpu_stored = models.FloatField(db_default=0)
    mid_memory_stored = models.FloatField(db_default=0)
    batch_cpu_stored = models.FloatField(db_default=0)
    batch_memory_stored = models.FloatField(db_default=0)

    gpu_model = models.TextField()
    gpu_driver = models.TextField()
    gpu_memory = models.FloatField()
    """The memory of all its cards, in GiB."""
    gpu_reserved = models.FloatField(db_default=0)
    """The cards that Reservations hold and no pod has taken."""
    gpu_unhealthy = models.IntegerField()
    gpu_disagreements = models.IntegerField()

    digest = models.TextField()
    labels_digest = models.TextField()
    rendered = models.TextField()
    """The node as REST lists it, in JSON."""
    gpus: StructField[GpuInventory] = StructField(GpuInventory)
    inputs: StructField[NodeInputs] = StructField(NodeInputs)
    control_inputs = models.TextField()
    """The node's `write_plan.ControlInputs` as JSON. It is empty in observe mode."""
    info = models.TextField(db_default="")
    """The node's `NodeInfo` as JSON, for the start engine. It is empty from an upgrade until the next sync."""
    info_digest = models.TextField(db_default="")
    """Changes with `info`, and with the labels of the node's pods."""

    objects = NodeQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_node")]
        indexes = [
            models.Index(fields=["cluster", "degrades_at"]),
            models.Index(fields=["cluster", "name", *_SCANNED], name="node_scanned"),
            models.Index(fields=["cluster", *STORED_COLUMNS], name="node_stored"),
            models.Index(fields=["cluster", "name", "info_digest"], name="node_info_digests"),
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("node", args=[self.cluster.name, self.name])

    @property
    def labels(self) -> dict[str, str]:
        return self.inputs.node.labels

    @property
    def taints(self) -> tuple[Taint, ...]:
        return self.inputs.node.taints

    @property
    def physical(self) -> Resources:
        return self._amounts("physical")

    @property
    def allocatable(self) -> Resources:
        return self._amounts("allocatable")

    @property
    def requested(self) -> Resources:
        return self._amounts("requested")

    @property
    def used(self) -> Resources:
        return self._amounts("used")

    def _amounts(self, field: str) -> Resources:
        columns = ((name, column) for name, column in AMOUNT_COLUMNS.items() if column.field == field)
        return {column.resource: column.amount(getattr(self, name)) for name, column in columns}


class NodeLabel(ClusterRow):
    """One label of one node, so that the database can select and group nodes."""

    node = models.TextField()
    key = models.TextField()
    value = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "node", "key"], name="one_node_label")]
        indexes = [models.Index(fields=["cluster", "key", "value", "node"])]

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


class NodePolicy(ClusterRow):
    """The last valid version of one of the three policies, and how many nodes agree with it."""

    kind = models.TextField()
    document = models.TextField(null=True)  # noqa: DJ001
    """The last valid text, which koord-manager keeps using after a bad edit. None if the ConfigMap lacks the key."""
    usable = models.BooleanField(default=True)
    """False if koordui has never seen a valid version."""
    error = models.TextField(default="")
    """Why Koordinator rejects the version that is in the cluster now."""
    nodes = models.IntegerField(default=0)
    agreeing = models.IntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "kind"], name="one_node_policy")]

    def __str__(self) -> str:
        return self.kind


class ClusterCapacityManager(models.Manager["ClusterCapacity"]):
    def totals(self, cluster: Cluster) -> CapacityTotals:
        """The totals from the last reconciliation. They are empty before the first."""
        return self.filter(cluster=cluster).values_list("totals", flat=True).first() or CapacityTotals()


class ClusterCapacity(ClusterRow):
    """The sum of all of a cluster's nodes."""

    totals: StructField[CapacityTotals] = StructField(CapacityTotals)

    objects = ClusterCapacityManager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_cluster_capacity")]

    def __str__(self) -> str:
        return f"{self.totals.nodes} nodes"


class NodeWrite(ClusterRow):
    """One object that control mode has to write for a node. It is pending until the mirror shows the write."""

    class Target(models.IntegerChoices):
        """Writes are sent in this order. A withdrawal removes mid and batch after control mode is turned off."""

        WITHDRAWAL = 0, "Node"
        NODE = 1, "Node"
        METRIC = 2, "NodeMetric"
        TOPOLOGY = 3, "NodeResourceTopology"

    name = models.TextField()
    target = models.IntegerField(choices=Target)

    # The reconciler sets these. Times are seconds since the epoch.
    due = models.FloatField(null=True)
    """When to send it, or None while there is nothing to write."""
    body = models.TextField(db_default="")

    # The writer sets these.
    sent = models.TextField(db_default="")
    """The last body that was sent. It is cleared once the mirror shows it."""
    written = models.FloatField(null=True)
    """When it was last sent. None after a policy change or a failure, so that the next write does not wait."""
    attempts = models.IntegerField(db_default=0)
    retry_at = models.FloatField(db_default=0)
    error = models.TextField(db_default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name", "target"], name="one_node_write")]
        indexes = [models.Index(fields=["cluster", "due"])]

    def __str__(self) -> str:
        return f"{self.get_target_display()} {self.name}"
