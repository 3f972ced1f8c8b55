"""What the overview and the metrics say about enforced budgets."""

from collections.abc import Iterator

from django.urls import reverse
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.wording import listed
from koordui.web.findings import Finding, FindingType, Severity
from quotas.enforcement.gates import GatedPod, gated_pods
from quotas.enforcement.models import EnforcementStatus
from quotas.engine.enforcement import POLICY_NAME
from quotas.scope import QuotaScope

LONG_WAIT_SECONDS = 3600

_NOT_RELEASED = FindingType(
    "pods_not_released",
    Severity.BAD,
    "has the budget gate, and koordui is not releasing it",
    "have the budget gate, and koordui is not releasing them",
    "The scheduler ignores a pod until that gate is lifted.",
)
_LONG_GATED = FindingType(
    "pods_stay_gated",
    Severity.WARN,
    "has waited behind the budget gate for over an hour",
    "have waited behind the budget gate for over an hour",
    "koordui releases a pod once a GPU model has both room and budget for it.",
)


class GateSummary(Struct):
    """The gated pods that one user sees."""

    status: EnforcementStatus
    pods: list[GatedPod]

    @classmethod
    def of(cls, scope: QuotaScope) -> "GateSummary":
        return cls(EnforcementStatus.of(scope.cluster), gated_pods(scope.pods()))

    @property
    def stuck(self) -> int:
        """How many pods wait because of a fault, and not for room or budget. It counts the whole cluster's."""
        return min(self.status.failed_pods, len(self.pods)) if self.status.working else len(self.pods)

    def wait_of(self, pod: GatedPod) -> float:
        return max(self.status.cluster.server_time - pod.created, 0) if pod.created else 0

    @property
    def longest_wait(self) -> float:
        return max(map(self.wait_of, self.pods), default=0)


def findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    scope = QuotaScope(access, cluster)
    summary = GateSummary.of(scope)
    status, pending = summary.status, reverse("pending", args=[cluster.name])
    settings = reverse("cluster-settings", args=[cluster.name], fragment="budgets")
    is_admin = access.has(Role.ADMIN, cluster)
    if scope.whole:
        yield from _policy_findings(status, settings, is_admin)
    if summary.pods and not status.working:
        examples = f"{listed(pod.key for pod in summary.pods)}. {_why_not_working(status)}"
        remedy = ("Open the settings", settings) if is_admin else ()
        yield _NOT_RELEASED.finding("pod", len(summary.pods), examples, pending, *remedy)
    elif summary.stuck and scope.whole:
        yield _NOT_RELEASED.finding("pod", summary.stuck, status.pod_error.rstrip("."), settings)
    if status.working and (old := [pod.key for pod in summary.pods if summary.wait_of(pod) > LONG_WAIT_SECONDS]):
        yield _LONG_GATED.finding("pod", len(old), listed(old), pending)


def _why_not_working(status: EnforcementStatus) -> str:
    if status.state in (status.State.OFF, status.State.UNMANAGED):
        return "This koordui does not enforce budgets, so an admin must switch that on or have the gates lifted"
    if not status.cluster.mirror_fresh:
        return "koordui's copy of the cluster is out of date, so it cannot tell what is left of the budgets"
    return "koordui's control worker has not looked at the gated pods for over a minute"


def _policy_findings(status: EnforcementStatus, settings: str, is_admin: bool) -> Iterator[Finding]:
    if status.state == status.State.UNMANAGED:
        title = "The cluster gates new GPU pods, but this koordui does not release them"
        detail = (
            f"It has the MutatingAdmissionPolicy {POLICY_NAME}, and enforcement is off in this database, which may be "
            "new or restored. Unless another koordui enforces budgets here, an admin must adopt the policy or remove "
            "it."
        )
        remedy = ("Adopt or remove it", settings) if is_admin else ()
        yield Finding("policy_unmanaged", Severity.BAD, 1, title, detail, settings, *remedy)
    elif problem := status.policy_problem:
        doing = "write" if status.cluster.enforce_budgets else "remove"
        title = f"koordui cannot {doing} the policy that enforces budgets"
        yield Finding("policy_not_written", Severity.BAD, 1, title, problem, settings)
