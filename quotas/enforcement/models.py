from datetime import timedelta
from typing import Any, Self

from django.db import models
from django.utils import timezone

from koordui.cluster.models import Cluster, ClusterRow
from koordui.core.pods import Pod
from koordui.db.fields import StructField
from quotas.engine.enforcement import BudgetedKeys

STALLED_AFTER = timedelta(seconds=60)
_HELD = (
    "The cluster's policy is missing or out of date, so some new pods are not gated. koordui writes it once an admin "
    "has resumed automation."
)


class EnforcementStatus(ClusterRow):
    """What the worker is to do in a cluster, and what it has found there. Each writer saves only its own fields."""

    class State(models.TextChoices):
        OFF = "off"
        STARTING = "starting"
        """It is switched on, but the cluster does not yet apply the policy that it should."""
        ON = "on"
        STOPPING = "stopping"
        UNMANAGED = "unmanaged", "Not managed"
        """The cluster has the policy, but this database does not enforce budgets."""

    # For the worker.
    due = models.BooleanField(default=False)
    """Something has changed since the worker's last pass began."""
    check_wanted = models.BooleanField(default=False)
    """An admin waits to know whether the cluster has the API, and koordui the permissions."""
    switched_off = models.DateTimeField(null=True)
    """It is set until the policy is gone and every gate is lifted."""

    # From the reconciler.
    keys: StructField[BudgetedKeys | None] = StructField(BudgetedKeys, null=True)
    """Which pods the policy is to gate. It can be large, so it is loaded only on use."""
    keys_digest = models.TextField(default="")

    # From the worker.
    supported = models.BooleanField(null=True)
    """Whether the cluster has the API, and koordui the permissions. Null until the worker has looked."""
    unsupported_reason = models.TextField(default="")
    policy_found = models.BooleanField(default=False)
    """The cluster has the policy and its binding."""
    policy_digest = models.TextField(default="")
    """The `keys_digest` that the cluster's policy matches, or empty."""
    policy_error = models.TextField(default="")
    policy_checked = models.DateTimeField(null=True)
    policy_removed = models.DateTimeField(null=True)
    worked = models.DateTimeField(null=True)
    """When the worker last knew that it had decided on every gated pod."""
    failed_pods = models.IntegerField(default=0)
    pod_error = models.TextField(default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_enforcement_status")]

    def __str__(self) -> str:
        return str(self.cluster)

    @classmethod
    def of(cls, cluster: Cluster) -> Self:
        """The cluster's row. If it has none yet, this is an unsaved one, which `update` stores."""
        row = cls.objects.defer("keys").filter(cluster=cluster).first() or cls()
        row.cluster = cluster
        return row

    def update(self, **fields: Any) -> None:
        if not self.pk:
            self.pk = EnforcementStatus.objects.get_or_create(cluster=self.cluster)[0].pk
        EnforcementStatus.objects.filter(pk=self.pk).update(**fields)
        vars(self).update(fields)

    @property
    def state(self) -> State:
        if self.cluster.enforce_budgets:
            return self.State.ON if self.policy_is_current and self.supported else self.State.STARTING
        if self.switched_off:
            return self.State.STOPPING
        return self.State.UNMANAGED if self.policy_found else self.State.OFF

    @property
    def policy_is_current(self) -> bool:
        return self.policy_found and self.policy_digest == self.keys_digest != ""

    @property
    def policy_problem(self) -> str:
        """Why the worker cannot write or remove the policy, or empty."""
        if self.cluster.enforce_budgets and self.supported is False:
            return self.unsupported_reason
        if self.state == self.State.STARTING and self.cluster.held and self.policy_checked:
            return self.policy_error or _HELD
        return self.policy_error if self.cluster.enforce_budgets or self.switched_off else ""

    @property
    def removal_fails(self) -> bool:
        return self.state == self.State.STOPPING and not self.policy_removed and bool(self.policy_error)

    @property
    def gates_new_pods(self) -> bool:
        return self.cluster.enforce_budgets and self.policy_found and not self.policy_problem

    @property
    def working(self) -> bool:
        """Whether the worker is looking after the gated pods."""
        wanted = self.cluster.enforce_budgets or self.switched_off is not None
        return wanted and self.worked is not None and abs(timezone.now() - self.worked) < STALLED_AFTER


class PodNarrowing(ClusterRow):
    """A narrowing that the mirror does not show yet. It is stored before it is sent, and counts as spent."""

    before: StructField[Pod] = StructField(Pod)
    after: StructField[Pod] = StructField(Pod)
    sent = models.BooleanField(default=False)
    """The API server has accepted it, or the pod is gone."""

    class Meta:
        indexes = [models.Index(fields=["cluster"], name="narrowings_by_cluster")]

    def __str__(self) -> str:
        return self.before.key
