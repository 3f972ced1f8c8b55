"""What the computation stores. All of it can be rebuilt from the mirror."""

from datetime import timedelta

from django.db import models
from django.utils import timezone
from msgspec import Struct, field

from koordui.cluster.models import ClusterRow
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.db.fields import StructField
from quotas.engine.admission import PodAdmission
from quotas.engine.demand import Demand
from quotas.engine.status import QuotaStatus

SCHEDULER_LAG = timedelta(minutes=1)
"""The scheduler's own runtime trails by up to 10 s, so only a difference this old is worth attention."""
STATE_FIELDS = ("over", "starved", "borrowing", "lending", "defective")


class Allocatable(Struct, omit_defaults=True):
    """What nodes add to the cluster total, as stored and as the decorators see them."""

    plain: Resources = field(default_factory=dict)
    decorated: Resources = field(default_factory=dict)


Offer = Allocatable
"""The released migration 0001 imports this name, so it must stay."""


class ClusterTotals(ClusterRow):
    """A cluster's one row of totals."""

    allocatable: StructField[Allocatable] = StructField(Allocatable, default=Allocatable)
    reconciled_allocatable: StructField[Allocatable] = StructField(Allocatable, default=Allocatable)
    """The total that the quotas' rows rest on."""
    node_counts: StructField[Allocatable] = StructField(Allocatable, default=Allocatable)
    """How many nodes list each resource. One that no node lists is absent from the total, which is not zero."""
    sums_version = models.BigIntegerField(default=0)
    """Changes when the same pods may sum to something else: the setup, or the labels of their nodes, changed."""
    limited_resources: StructField[list[str]] = StructField(list[str], default=list)
    """Those that some quota limits."""
    decorator_problems: StructField[list[Problem]] = StructField(list[Problem], default=list)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_cluster_totals")]

    def __str__(self) -> str:
        return f"Summary of cluster {self.cluster_id}"


class NodeAllocatable(ClusterRow):
    """What a node last added to the total, so that a change of one node needs no look at the others."""

    name = models.TextField()
    allocatable: StructField[Allocatable] = StructField(Allocatable)
    labels = models.TextField()
    """As JSON. Decorators are given them with each pod on the node."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_node_allocatable")]

    def __str__(self) -> str:
        return self.name


class RequestSums(Struct, gc=False, omit_defaults=True):
    plain: list[Demand] = []
    """Empty if none of the group's pods is counted."""
    decorated: list[Demand] | None = None
    """None if decorators change nothing. They may relabel pods, and so split a group."""

    @property
    def seen_by_decorators(self) -> list[Demand]:
        return self.plain if self.decorated is None else self.decorated


class PodRequestSum(ClusterRow):
    """The pods, in any phase, that share a namespace and a quota label."""

    namespace = models.TextField()
    quota_label = models.TextField()
    quota = models.TextField(db_default="")
    """The one they land in, if any."""
    sums = models.TextField(db_default="{}")
    """`RequestSums` as JSON. Readers decode only the text that they have not seen."""

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["cluster", "namespace", "quota_label"], name="one_pod_request_sum")
        ]
        indexes = [models.Index(fields=["cluster", "quota"], name="pod_request_sums_by_quota")]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.quota_label}"


class BudgetUsage(Struct, frozen=True, gc=False):
    resource: str
    limit: int
    used: int


class Quota(ClusterRow):
    """One row for each name that an ElasticQuota has. Sorting by the names in `path` puts parents first."""

    name = models.TextField()
    namespace = models.TextField()
    parent = models.TextField()
    """As the quota's label has it, so it may not exist. `path` has the real ancestors."""
    path = models.TextField()
    depth = models.IntegerField()
    is_parent = models.BooleanField()

    # Each holds if it does for any resource.
    over = models.BooleanField()
    starved = models.BooleanField()
    borrowing = models.BooleanField()
    lending = models.BooleanField()
    defective = models.BooleanField()
    differs_since = models.DateTimeField(null=True)
    """Since when the runtime that the scheduler reports has differed from ours."""

    digest = models.TextField()
    """Of everything that the row was made from."""
    defects: StructField[list[Problem]] = StructField(list[Problem])
    budgets: StructField[list[BudgetUsage]] = StructField(list[BudgetUsage])
    rest_json = models.TextField()
    """The quota as REST shows it."""
    status: StructField[QuotaStatus] = StructField(QuotaStatus)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_quota")]
        indexes = [
            models.Index(fields=["cluster", "parent"]),
            # Counting and finding by state then skip the long texts of every row.
            models.Index(
                fields=["cluster", "name", "depth", "is_parent", *STATE_FIELDS, "differs_since"], name="quota_states"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def ancestors(self) -> list[str]:
        """From the top down."""
        return self.path.split("/")[1:-2]

    @property
    def differs(self) -> bool:
        return self.differs_since is not None and timezone.now() - self.differs_since >= SCHEDULER_LAG


class PodSetAdmission(Struct, frozen=True):
    """On some pods that ask for the same, each judged alone."""

    pods: list[str]
    admission: PodAdmission
    budget: PodAdmission | None
    """The verdict on the decorated objects; None without decorators."""


class PendingWorkload(ClusterRow):
    """The pending pods of one gang or owner."""

    namespace = models.TextField()
    quota_label = models.TextField()
    name = models.TextField()
    quota = models.TextField()
    pod_count = models.IntegerField()
    since = models.FloatField(null=True)
    """When the oldest was created, in seconds since the epoch."""
    admitted = models.BooleanField()
    """Of all the pods together, as `within_budget` is."""
    within_budget = models.BooleanField(null=True)
    limits_digest = models.TextField()
    """A digest of the figures that the verdicts rest on."""
    scheduler_message: StructField[str] = StructField(str)
    admission: StructField[PodAdmission] = StructField(PodAdmission)
    budget: StructField[PodAdmission | None] = StructField(PodAdmission | None)
    pod_sets: StructField[list[PodSetAdmission]] = StructField(list[PodSetAdmission])

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["cluster", "namespace", "quota_label", "name"], name="one_pending_workload")
        ]
        indexes = [models.Index(fields=["cluster", "quota"], name="pending_workloads_by_quota")]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"
