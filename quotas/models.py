"""The rows that the reconciler computes. All of them can be rebuilt from koordui's copy of the cluster."""

from datetime import timedelta
from functools import cached_property
from typing import Any, Self

from django.db import models
from django.db.models import Count, Exists, ExpressionWrapper, F, OuterRef, Q, QuerySet, Sum, Value
from django.db.models.expressions import RawSQL
from django.urls import reverse
from django.utils import timezone
from msgspec import Struct, field

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster, ClusterRow
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.db.fields import StructField
from quotas.engine import records
from quotas.engine.admission import PodAdmission
from quotas.engine.demand import Demand
from quotas.engine.gpu_account import ClusterAccount, GpuAccount, GpuSums, ModelAccount
from quotas.engine.gpu_holes import Hole
from quotas.engine.gpu_model import with_models
from quotas.engine.owed import Owed
from quotas.engine.records import BUILT_IN, ROOT
from quotas.engine.start.results import Start
from quotas.engine.status import QuotaStatus

SCHEDULER_LAG = timedelta(minutes=1)
"""The scheduler updates the runtime that it reports every 10 s, so only a difference this old is worth attention."""
STATE_FIELDS = ("over", "starved", "borrowing", "lending", "defective", "over_budget")
STATUS_JSON = ExpressionWrapper(F("status"), output_field=models.TextField())
"""Selects a `Quota.status` without decoding it."""


class QuotaQuerySet(QuerySet["Quota"]):
    def visible_to(self, access: Access, cluster: Cluster) -> Self:
        """The cluster's quotas that the user has a role on. Views get these through `QuotaScope.quotas`."""
        quotas = self.filter(cluster=cluster)
        if access.has(Role.VIEWER, cluster):
            return quotas
        # The root would reveal the totals of the whole cluster.
        return quotas.filter(access.within(Role.VIEWER, cluster)).exclude(name=ROOT)

    def subtree(self, name: str) -> Self:
        """The quota and all its descendants."""
        return self.filter(path__contains=f"/{name}/")

    def in_state(self, state: str) -> Self:
        """`state` is one of `STATE_FIELDS`, "blocked" (it refuses pods), "owed" or "differs" (see `Quota.differs`)."""
        return self.filter(_state_condition(state))

    def with_gpus(self) -> Self:
        """The quotas in the GPU account. A built-in one is there only with a budget, since it is no team."""
        return self.exclude(gpus=[]).exclude(name__in=BUILT_IN, budgets=[])

    def count_by_state(self, *states: str) -> dict[str, int]:
        # Inside an aggregate, a subquery would run once for each quota.
        own = [state for state in states if state not in ("blocked", "owed")]
        counts = self.aggregate(**{f"{state}_count": Count("pk", filter=_state_condition(state)) for state in own})
        return {state: counts[f"{state}_count"] if state in own else self.in_state(state).count() for state in states}

    def rest_json_parents_first(self) -> list[tuple[str, str]]:
        """Each quota is followed by its subtree. This sorts in Python, because databases differ in how they collate."""
        rows = self.values_list("path", "name", "rest_json")
        ordered = sorted(rows, key=lambda row: "" if row[0] == f"/{ROOT}/" else row[0].replace("/", " "))
        return [(name, text) for _, name, text in ordered]


def _state_condition(state: str) -> Q:
    if state == "blocked":
        refused = PendingWorkload.objects.filter(cluster=OuterRef("cluster"), quota=OuterRef("name"), admitted=False)
        return Q(Exists(refused))
    if state == "owed":
        return Q(Exists(OwedQuota.objects.filter(cluster=OuterRef("cluster"), quota=OuterRef("name"), ended=None)))
    if state == "differs":
        return Q(differs_since__lte=timezone.now() - SCHEDULER_LAG)
    return Q(**{state: True})


class _MinAndMax(Struct, gc=False):
    min: Resources = {}
    max: Resources = {}


class QuotaSizes(Struct, gc=False):
    """The part of a `QuotaStatus` that charts need. Decoding only this is much faster for thousands of quotas."""

    quota: _MinAndMax
    used: Resources
    runtime: Resources


class BudgetUsage(Struct, frozen=True, gc=False):
    resource: str
    limit: int
    used: int


class Quota(ClusterRow):
    """An ElasticQuota, with its request, usage and runtime. Objects that share a name share one row."""

    name = models.TextField()
    namespace = models.TextField()
    parent = models.TextField()
    """The name in the quota's parent label. That quota may not exist; `path` has the real ancestors."""
    path = models.TextField()
    """The names from the top-level ancestor down to this quota, such as ``/research/vision/``."""
    depth = models.IntegerField()
    is_parent = models.BooleanField()

    # A quota has a state if any one of its resources does.
    over = models.BooleanField()
    """It uses more than its runtime."""
    starved = models.BooleanField()
    """It asks for its min and gets less."""
    borrowing = models.BooleanField()
    lending = models.BooleanField()
    defective = models.BooleanField()
    over_budget = models.BooleanField(db_default=False)
    """Its subtree holds more than one of its `budgets` allows."""
    differs_since = models.DateTimeField(null=True)
    """When the runtime that the scheduler reports began to differ from the one that koordui computes."""
    over_since = models.DateTimeField(null=True)
    """When koordui first saw that it is `over`."""

    digest = models.TextField()
    """A hash of everything that the row was made from. The row is rewritten only when this changes."""
    defects: StructField[list[Problem]] = StructField(list[Problem])
    budgets: StructField[list[BudgetUsage]] = StructField(list[BudgetUsage])
    gpus: StructField[GpuAccount] = StructField(list[ModelAccount], db_default=Value("[]"))
    """The cards of the quota and its descendants, by model, whatever its max lists."""
    rest_json = models.TextField()
    """The quota as REST returns it, rendered ahead of time."""
    status: StructField[QuotaStatus] = StructField(QuotaStatus)
    """Everything that the engine computed for this quota. The properties below read from it."""

    objects = QuotaQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_quota")]
        indexes = [
            models.Index(fields=["cluster", "parent"]),
            # With this index, counting and filtering by state do not read the long text columns.
            # On SQLite, a migration adds `quota_paths`, which also has the path.
            models.Index(
                fields=["cluster", "name", "depth", "is_parent", *STATE_FIELDS, "differs_since"], name="quota_states"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("quota", args=[self.cluster.name, self.name])

    @property
    def record(self) -> records.Quota:
        """The ElasticQuota object itself."""
        return self.status.quota

    @property
    def min(self) -> Resources:
        """What the quota's runtime covers first when it asks for it."""
        return self.record.min

    @property
    def max(self) -> Resources:
        """The most that the quota can get. It does not limit a resource that is not listed here."""
        return self.record.max

    @property
    def request(self) -> Resources:
        """What its running and pending pods ask for."""
        return self.status.request

    @property
    def used(self) -> Resources:
        """What its pods on nodes have requested."""
        return self.status.used

    @property
    def runtime(self) -> Resources:
        """What it may use now."""
        return self.status.runtime

    @property
    def scheduler_runtime(self) -> Resources | None:
        """The runtime that the scheduler last wrote to the object, if it has written one."""
        return self.record.observed.runtime

    @property
    def differs(self) -> bool:
        """Whether the scheduler has reported a different runtime for longer than its usual delay."""
        return self.differs_since is not None and timezone.now() - self.differs_since >= SCHEDULER_LAG

    @cached_property
    def owed(self) -> Resources:
        """The part of its min that it waits for while others hold it. A table sets this for all its rows at once."""
        rows = OwedQuota.objects.filter(cluster=self.cluster_id, quota=self.name, ended=None)
        return next((owed.amounts for owed in rows.values_list("owed", flat=True)), {})

    @property
    def ancestors(self) -> list[str]:
        """Their names, from the top down."""
        return self.path.split("/")[1:-2]


class PodSetAdmission(Struct, frozen=True):
    """The quota check of a workload's pods that request the same resources. Each pod is checked on its own."""

    pods: list[str]
    admission: PodAdmission
    budget: PodAdmission | None
    """The same check with decorators applied, or None if there are no decorators."""


class PendingWorkloadQuerySet(QuerySet["PendingWorkload"]):
    def blocked_pods_by_quota(self) -> dict[str, int]:
        """How many pods each quota refuses."""
        return dict(self.filter(admitted=False).values_list("quota").annotate(Sum("pod_count")))

    def waiting_pods_by_cause(self) -> dict[str, int]:
        """How many pods do not start, by the code of their workload's main blocker."""
        sums = self.exclude(cause="").order_by().values_list("cause").annotate(pods=Sum(F("pod_count") - F("starting")))
        return {cause: pods for cause, pods in sums if pods > 0}


class PendingWorkload(ClusterRow):
    """The pending pods of one gang or owner, with the result of their quota check, and whether they start.

    The quotas reconciler makes the row. The starts reconciler then writes `start` and the columns after it.
    """

    namespace = models.TextField()
    quota_label = models.TextField()
    name = models.TextField()
    """Such as ``Job/train``."""
    quota = models.TextField()
    pod_count = models.IntegerField()
    since = models.FloatField(null=True)
    """When the oldest pod was created, in seconds since the epoch."""
    admitted = models.BooleanField()
    within_budget = models.BooleanField(null=True)
    limits_digest = models.TextField()
    """A hash of the limits and usage that the pods were checked against."""
    scheduler_message: StructField[str] = StructField(str)
    admission: StructField[PodAdmission] = StructField(PodAdmission)
    budget: StructField[PodAdmission | None] = StructField(PodAdmission | None)
    """The same check with decorators applied, or None if there are no decorators."""
    pod_sets: StructField[list[PodSetAdmission]] = StructField(list[PodSetAdmission])

    start: StructField[Start] = StructField(Start, null=True)
    """It is null until the starts reconciler has seen the row, and `QuotaScope` leaves such a row out."""
    cause = models.TextField(db_default="")
    """The code of the main blocker. It is empty if all the pods start."""
    starting = models.IntegerField(db_default=0)
    """How many of the pods get a node if nothing else changes."""
    oversized = models.IntegerField(db_default=0)
    """How many of the pods are too large for every node that they select."""
    unblocked_since = models.FloatField(null=True)
    """Since when `cause` has been empty, in seconds since the epoch."""

    objects = PendingWorkloadQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["cluster", "namespace", "quota_label", "name"], name="one_pending_workload")
        ]
        indexes = [models.Index(fields=["cluster", "quota"], name="pending_workloads_by_quota")]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def get_absolute_url(self) -> str:
        return reverse("pending-group", args=[self.cluster.name, self.pk])


class OwedQuota(ClusterRow):
    """A quota whose pods wait within its min, while others hold the room. The starts reconciler writes it."""

    quota = models.TextField()
    owed: StructField[Owed] = StructField(Owed)
    holders = models.TextField()
    """The names of the holders, such as ``/speech/vision/``, so that the database can find a holder's rows."""
    since = models.DateTimeField()
    ended = models.DateTimeField(null=True)
    """A row outlasts its wait for a while, in case the wait goes on. Readers leave such a row out."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "quota"], name="one_owed_quota")]

    def __str__(self) -> str:
        return self.quota


class RequestSums(Struct, gc=False, omit_defaults=True):
    plain: list[Demand] = []
    """Empty if none of the pods counts against a quota."""
    decorated: list[Demand] | None = None
    """None if plug-ins change nothing. They may relabel pods, so this can have several entries."""
    gpus: GpuSums = field(default_factory=GpuSums)
    """The cards of the same pods as `plain`."""

    @property
    def after_decorators(self) -> list[Demand]:
        return [with_models(demand, self.gpus) for demand in self.plain] if self.decorated is None else self.decorated


class PodRequestSumQuerySet(QuerySet["PodRequestSum"]):
    def filter_pods(self, pods: QuerySet[Any]) -> QuerySet[Any]:
        """Narrows `pods` to those that these rows sum up."""
        subquery, parameters = self.values("namespace", "quota_label").query.sql_with_params()
        # The ORM has no IN on two columns.
        return pods.filter(RawSQL(f"(namespace, quota_label) IN ({subquery})", parameters, models.BooleanField()))


class PodRequestSum(ClusterRow):
    """The summed requests of the pods that share a namespace and a quota label. Finished pods also keep a row here."""

    namespace = models.TextField()
    quota_label = models.TextField()
    quota = models.TextField(db_default="")
    """The quota that these pods are charged to, if any."""
    sums = models.TextField(db_default="{}")
    """`RequestSums` as JSON. It is plain text so that readers can skip decoding what they have already seen."""

    objects = PodRequestSumQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["cluster", "namespace", "quota_label"], name="one_pod_request_sum")
        ]
        indexes = [models.Index(fields=["cluster", "quota"], name="pod_request_sums_by_quota")]

    def __str__(self) -> str:
        return f"{self.namespace}/{self.quota_label}"


class GpuHole(ClusterRow):
    """One way in which the GPU pods of a quota get past its limits, or cannot start at all."""

    code = models.TextField()
    quota = models.TextField()
    subject = models.TextField()
    hole: StructField[Hole] = StructField(Hole)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "quota", "code", "subject"], name="one_gpu_hole")]

    def __str__(self) -> str:
        return f"{self.code} in {self.quota}"


class Allocatable(Struct, omit_defaults=True):
    """The resources that nodes give to quotas, before and after decorators are applied."""

    plain: Resources = {}
    decorated: Resources = {}


Offer = Allocatable
"""The released migration 0001 imports this name, so it must stay."""


class NodeAllocatable(ClusterRow):
    """What one node adds to `ClusterTotals`. When a node changes, the totals are updated without reading the others."""

    name = models.TextField()
    allocatable: StructField[Allocatable] = StructField(Allocatable)
    labels = models.TextField()
    """The node's labels as JSON, for decorating the pods on it. Without plug-ins, only its GPU model is kept."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="one_node_allocatable")]

    def __str__(self) -> str:
        return self.name


class ClusterTotals(ClusterRow):
    """What all the nodes of a cluster give to quotas. Each cluster has one row."""

    allocatable: StructField[Allocatable] = StructField(Allocatable, default=Allocatable)
    reconciled_allocatable: StructField[Allocatable] = StructField(Allocatable, default=Allocatable)
    """The value of `allocatable` from which the `Quota` rows were last computed."""
    node_counts: StructField[Allocatable] = StructField(Allocatable, default=Allocatable)
    """How many nodes list each resource. If none does, the resource is left out of the total instead of being zero."""
    sums_version = models.BigIntegerField(default=0)
    """Changes with Koordinator's configuration or a node's labels, since the same pods may then have other sums."""
    limited_resources: StructField[list[str]] = StructField(list[str], default=list)
    """The resources that at least one quota limits."""
    decorator_problems: StructField[list[Problem]] = StructField(list[Problem], default=list)
    gpus: StructField[ClusterAccount] = StructField(ClusterAccount, null=True)
    """It is null until this release has computed the quotas."""
    available: StructField[dict[str, Resources]] = StructField(dict[str, Resources], null=True)
    """What the top-level `Quota` rows share, by tree id. It is null unless all the rows come from the same pass."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_cluster_totals")]

    def __str__(self) -> str:
        return f"Totals of cluster {self.cluster_id}"
