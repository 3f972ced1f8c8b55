"""What the computation stores. All of it can be rebuilt from the mirror."""

from datetime import timedelta

from django.db import models
from django.utils import timezone
from msgspec import Struct, field

from koordui.cluster.models import ClusterRow
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.db.fields import Packed
from quotas.engine.admission import Admission
from quotas.engine.demand import Demand
from quotas.engine.figures import Figures

LASTING = timedelta(minutes=1)
"""The scheduler's own runtime trails by up to 10 s, so only a difference this old is worth attention."""
FLAGS = ("over", "starved", "borrowing", "lending", "defective")


class Offer(Struct, omit_defaults=True):
    """What nodes add to the cluster total, as stored and as the decorators see them."""

    plain: Resources = field(default_factory=dict)
    decorated: Resources = field(default_factory=dict)


class Summary(ClusterRow):
    """A cluster's one row of totals."""

    total: Packed[Offer] = Packed(Offer, default=Offer)
    computed_total: Packed[Offer] = Packed(Offer, default=Offer)
    """The total that the quotas' rows rest on."""
    offering: Packed[Offer] = Packed(Offer, default=Offer)
    """How many nodes list each resource. One that no node lists is absent from the total, which is not zero."""
    epoch = models.BigIntegerField(default=0)
    """Changes when the same pods may sum to something else: the setup, or the labels of their nodes, changed."""
    resources: Packed[list[str]] = Packed(list[str], default=list)
    """Those that some quota limits."""
    decorator_problems: Packed[list[Problem]] = Packed(list[Problem], default=list)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_quota_summary")]

    def __str__(self) -> str:
        return f"Summary of cluster {self.cluster_id}"


class NodeShare(ClusterRow):
    """What a node last added to the total, so that a change of one node needs no look at the others."""

    name = models.TextField()
    offer: Packed[Offer] = Packed(Offer)
    labels = models.TextField()
    """As JSON. Decorators are given them with each pod on the node."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_node_share")]

    def __str__(self) -> str:
        return self.name


class Sums(Struct, gc=False, omit_defaults=True):
    plain: list[Demand] = []
    """Empty if none of the group's pods is counted."""
    decorated: list[Demand] | None = None
    """None if decorators change nothing. They may relabel pods, and so split a group."""

    @property
    def seen_by_decorators(self) -> list[Demand]:
        return self.plain if self.decorated is None else self.decorated


class PodGroup(ClusterRow):
    """The pods, in any phase, that share a namespace and a quota label."""

    namespace = models.TextField()
    label = models.TextField()
    quota = models.TextField(db_default="")
    """The one they land in, if any."""
    sums = models.TextField(db_default="{}")
    """`Sums` as JSON. Readers decode only the text that they have not seen."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "namespace", "label"], name="one_pod_group")]
        indexes = [models.Index(fields=["cluster", "quota"])]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.label}"


class Budget(Struct, frozen=True, gc=False):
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
    defects: Packed[list[Problem]] = Packed(list[Problem])
    budgets: Packed[list[Budget]] = Packed(list[Budget])
    rendered = models.TextField()
    """The quota as REST shows it."""
    figures: Packed[Figures] = Packed(Figures)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_quota")]
        indexes = [
            models.Index(fields=["cluster", "parent"]),
            # Counting and finding by state then skip the long texts of every row.
            models.Index(
                fields=["cluster", "name", "depth", "is_parent", *FLAGS, "differs_since"], name="quota_states"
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
        return self.differs_since is not None and timezone.now() - self.differs_since >= LASTING


class Verdict(Struct, frozen=True):
    """On some pods that ask for the same, each judged alone."""

    pods: list[str]
    admission: Admission
    budget: Admission | None
    """The verdict on the decorated objects; None without decorators."""


class Waiting(ClusterRow):
    """The pending pods of one gang or owner."""

    namespace = models.TextField()
    label = models.TextField()
    name = models.TextField()
    quota = models.TextField()
    pods = models.IntegerField()
    since = models.FloatField(null=True)
    """When the oldest was created, in seconds since the epoch."""
    admitted = models.BooleanField()
    """Of all the pods together, as `within_budget` is."""
    within_budget = models.BooleanField(null=True)
    basis = models.TextField()
    """A digest of the figures that the verdicts rest on."""
    scheduler_message: Packed[str] = Packed(str)
    admission: Packed[Admission] = Packed(Admission)
    budget: Packed[Admission | None] = Packed(Admission | None)
    verdicts: Packed[list[Verdict]] = Packed(list[Verdict])

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "namespace", "label", "name"], name="one_waiting")]
        indexes = [models.Index(fields=["cluster", "quota"])]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"
