"""What is wrong with a cluster's quotas, for the overview."""

from collections.abc import Iterator

from django.urls import reverse

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.wording import counted, listed
from koordui.web.findings import Finding, FindingType, Severity
from quotas.scope import QuotaScope

_BY_STATE = {
    "defective": FindingType(
        "quota_defects",
        Severity.BAD,
        "has a defect",
        "have defects",
        "The scheduler may ignore or misread such a quota, and Koordinator's webhook may refuse its next edit.",
    ),
    "over": FindingType(
        "over_runtime",
        Severity.WARN,
        "uses more than its runtime",
        "use more than their runtime",
        "New pods wait until usage falls or the runtime grows.",
    ),
    "starved": FindingType(
        "under_min",
        Severity.WARN,
        "gets less than its min",
        "get less than their min",
        "Pods ask for that min, but the mins of the quota and its siblings add up to more than there is to share.",
    ),
    "differs": FindingType(
        "scheduler_differs",
        Severity.INFO,
        "has a different runtime in the scheduler",
        "have a different runtime in the scheduler",
        "For over a minute, the scheduler has reported a runtime other than the one that koordui computes. "
        "It may have miscounted, or it may run with settings that koordui does not know.",
    ),
}
_REMEDIES = {"defective": "Repair", "over": "Edit"}
_BLOCKED_PODS = FindingType(
    "waiting_on_quota",
    Severity.BAD,
    "waits on quota",
    "wait on quota",
    "Open a workload to see which limit blocks it, and the smallest change that would admit it.",
)


def findings(access: Access, cluster: Cluster) -> list[Finding]:
    scope = QuotaScope(access, cluster)
    return [*_blocked_pods(scope), *_quota_states(scope), *_failed_decorators(scope)]


def _quota_states(scope: QuotaScope) -> Iterator[Finding]:
    cluster = scope.cluster
    for state, finding_type in _BY_STATE.items():
        if paths := dict(scope.quotas().in_state(state).values_list("name", "path")):
            url = reverse("quota-tree", args=[cluster.name], query={"state": state})
            first, remedy, remedy_url = min(paths), "", ""
            if state in _REMEDIES and scope.access.has(Role.EDITOR, cluster, paths[first]):
                remedy, remedy_url = f"{_REMEDIES[state]} {first}", reverse("quota-edit", args=[cluster.name, first])
            yield finding_type.finding("quota", len(paths), f"This affects {listed(paths)}", url, remedy, remedy_url)


def _blocked_pods(scope: QuotaScope) -> Iterator[Finding]:
    if counts := scope.pending_workloads().blocked_pods_by_quota():
        url = reverse("pending", args=[scope.cluster.name], query={"verdict": "quota"})
        yield _BLOCKED_PODS.finding("pod", sum(counts.values()), f"Blocked in {listed(counts)}", url)


def _failed_decorators(scope: QuotaScope) -> Iterator[Finding]:
    if problems := scope.decorator_problems():
        count = len({problem.object for problem in problems})
        title = f"{counted(count, 'decorator')} failed"
        detail = f"{problems[0].message.rstrip('.')}. Budget checks may be wrong. The quota check is not affected."
        url = reverse("pending", args=[scope.cluster.name])
        yield Finding("decorator_failed", Severity.WARN, count, title, detail, url)
