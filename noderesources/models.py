from django.db import models

from koordui.cluster.models import ClusterRow
from koordui.db.fields import StructField
from noderesources.amounts import AMOUNT_COLUMNS, STORED_COLUMNS, Totals
from noderesources.engine.calculation import NodeValues
from noderesources.engine.gpus import GpuInventory
from noderesources.engine.inputs import NodeInputs

_SCANNED = (
    *("state", "agrees", "colocation_agrees", "amplification_agrees", "normalization_agrees"),
    *("amplified", "failing", "at_eviction_threshold", "gpu_unhealthy", "gpu_disagreements", "pods", *AMOUNT_COLUMNS),
)
"""What sorts, sums and most filters read. One index has it all, which spares them the long texts of every row.

With the cluster and the name it has 32 columns, which is the most that PostgreSQL allows.
"""


class Node(ClusterRow):
    """One node's computed figures."""

    class State(models.TextChoices):
        ACTIVE = "active"
        DEGRADED = "degraded"
        DISABLED = "disabled"
        UNTOUCHED = "untouched"

    name = models.TextField()
    state = models.TextField(choices=State)
    agrees = models.BooleanField()
    """Whether the stored Node has its result, within the policy's threshold."""
    colocation_agrees = models.BooleanField()
    amplification_agrees = models.BooleanField()
    normalization_agrees = models.BooleanField()
    degrades_at = models.FloatField(null=True)
    """When the metrics that the row relies on become too old, in seconds since the epoch."""
    ready = models.BooleanField()
    cordoned = models.BooleanField()
    colocated = models.BooleanField()
    """Whether the stored Node has mid or batch."""
    amplified = models.BooleanField()
    """Whether it is to have a ratio above 1."""
    failing = models.BooleanField()
    """Whether its normalization or amplification cannot be calculated."""
    at_eviction_threshold = models.BooleanField(db_default=False)
    """Whether its memory use has reached the threshold at which koordlet evicts."""
    pods = models.IntegerField()

    # See `figures.FIGURES`.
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
    # See `figures.STORED`.
    mid_cpu_stored = models.FloatField(db_default=0)
    mid_memory_stored = models.FloatField(db_default=0)
    batch_cpu_stored = models.FloatField(db_default=0)
    batch_memory_stored = models.FloatField(db_default=0)

    gpu_model = models.TextField()
    gpu_driver = models.TextField()
    gpu_memory = models.FloatField()
    """Of all cards, in GiB."""
    gpu_unhealthy = models.IntegerField()
    gpu_disagreements = models.IntegerField()

    digest = models.TextField()
    labels_digest = models.TextField()
    rendered = models.TextField()
    """The node as REST lists it."""
    result: StructField[NodeValues] = StructField(NodeValues)
    gpus: StructField[GpuInventory] = StructField(GpuInventory)
    inputs: StructField[NodeInputs] = StructField(NodeInputs)
    companions = models.TextField()
    """In control mode, its `control.plan.Companions` as JSON."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_node")]
        indexes = [
            models.Index(fields=["cluster", "degrades_at"]),
            models.Index(fields=["cluster", "name", *_SCANNED], name="node_figures"),
            # An index of PostgreSQL has at most 32 columns.
            models.Index(fields=["cluster", *STORED_COLUMNS], name="node_stored"),
        ]

    def __str__(self) -> str:
        return self.name


class NodeLabel(ClusterRow):
    """For selecting and grouping nodes in the database."""

    node = models.TextField()
    key = models.TextField()
    value = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "node", "key"], name="one_node_label")]
        indexes = [models.Index(fields=["cluster", "key", "value", "node"])]

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


class NodePolicy(ClusterRow):
    """How one of the three policy documents stands."""

    kind = models.TextField()
    document = models.TextField(null=True)  # noqa: DJ001
    """The last version that koord-manager would accept, which stays in force after a bad edit. None: no such key."""
    usable = models.BooleanField(default=True)
    """False if there has been no such version."""
    error = models.TextField(default="")
    """Why the version in the cluster is refused."""
    nodes = models.IntegerField(default=0)
    agreeing = models.IntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "kind"], name="one_node_policy")]

    def __str__(self) -> str:
        return self.kind


class Capacity(ClusterRow):
    totals: StructField[Totals] = StructField(Totals)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_capacity")]

    def __str__(self) -> str:
        return f"{self.totals.nodes} nodes"


class NodeWrite(ClusterRow):
    """What control mode has to write for a node. It stays pending until the mirror shows that it has been made."""

    class Target(models.IntegerChoices):
        """In the order of sending."""

        WITHDRAWAL = 0, "Node"
        NODE = 1, "Node"
        METRIC = 2, "NodeMetric"
        TOPOLOGY = 3, "NodeResourceTopology"

    name = models.TextField()
    target = models.IntegerField(choices=Target)

    # From the computation. Times are seconds since the epoch.
    due = models.FloatField(null=True)
    """None while there is nothing to write."""
    body = models.TextField(db_default="")

    # From the writer.
    sent = models.TextField(db_default="")
    """The last body that went out, until the mirror shows it."""
    written = models.FloatField(null=True)
    """None after a policy change or a failure, when even a small difference is written at once."""
    attempts = models.IntegerField(db_default=0)
    retry_at = models.FloatField(db_default=0)
    error = models.TextField(db_default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name", "target"], name="one_node_write")]
        indexes = [models.Index(fields=["cluster", "due"])]

    def __str__(self) -> str:
        return f"{self.get_target_display()} {self.name}"
