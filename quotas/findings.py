"""What is wrong with a cluster's quotas, for the overview."""

from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import Sum
from django.urls import reverse

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.wording import counted, listed
from koordui.web.findings import Finding, Severity
from quotas.filters import in_state
from quotas.models import ClusterTotals
from quotas.scope import QuotaScope


class _Trouble(NamedTuple):
    state: str
    code: str
    severity: Severity
    one: str
    many: str
    meaning: str
    remedy: str


_TROUBLES = (
    _Trouble(
        "defective",
        "quota_defects",
        Severity.BAD,
        "has a defect",
        "have defects",
        "The scheduler may ignore or misread such a quota, and the webhook may refuse its next edit.",
        "Repair",
    ),
    _Trouble(
        "over",
        "over_runtime",
        Severity.WARN,
        "uses more than its runtime",
        "use more than their runtime",
        "New pods wait until use falls or the runtime grows.",
        "Edit",
    ),
    _Trouble(
        "starved",
        "under_min",
        Severity.WARN,
        "gets less than its min",
        "get less than their min",
        "There is demand, but the mins add up to more than there is to share.",
        "",
    ),
    _Trouble(
        "differs",
        "scheduler_differs",
        Severity.INFO,
        "has another runtime in the scheduler",
        "have another runtime in the scheduler",
        "For over a minute it has reported other figures. It may have miscounted, or run with other settings.",
        "",
    ),
)


def findings(access: Access, cluster: Cluster) -> list[Finding]:
    scope = QuotaScope(access, cluster)
    found = [*_waiting(scope), *(each for trouble in _TROUBLES for each in _quotas(scope, trouble))]
    return [*found, *_decorators(cluster)] if scope.whole else found


def _quotas(scope: QuotaScope, trouble: _Trouble) -> Iterator[Finding]:
    cluster = scope.cluster
    if paths := dict(scope.quotas().filter(in_state(cluster, trouble.state)).values_list("name", "path")):
        first, count = min(paths), len(paths)
        title = f"{counted(count, 'quota')} {trouble.one if count == 1 else trouble.many}"
        url = reverse("quota-tree", args=[cluster.name], query={"state": trouble.state})
        remedy = ["", ""]
        if trouble.remedy and scope.access.has(Role.EDITOR, cluster, paths[first]):
            remedy = [f"{trouble.remedy} {first}", reverse("quota-edit", args=[cluster.name, first])]
        yield Finding(trouble.code, trouble.severity, count, title, f"{listed(paths)}. {trouble.meaning}", url, *remedy)


def _waiting(scope: QuotaScope) -> Iterator[Finding]:
    blocked = scope.pending_workloads().filter(admitted=False)
    if pods := dict(blocked.values_list("quota").annotate(Sum("pod_count"))):
        count, cluster = sum(pods.values()), scope.cluster.name
        title = f"{counted(count, 'pod')} {'waits' if count == 1 else 'wait'} on quota"
        detail = f"In {listed(pods)}. Each group shows the limit that binds, and the smallest change that lifts it."
        url = reverse("pending", args=[cluster], query={"verdict": "quota"})
        yield Finding("waiting_on_quota", Severity.BAD, count, title, detail, url)


def _decorators(cluster: Cluster) -> Iterator[Finding]:
    if problems := ClusterTotals.objects.filter(cluster=cluster).values_list("decorator_problems", flat=True).first():
        count = len({problem.object for problem in problems})
        title = f"{counted(count, 'decorator')} failed"
        detail = f"{problems[0].message.rstrip('.')}. Budget verdicts may be wrong; the scheduler's are not affected."
        yield Finding("decorator_failed", Severity.WARN, count, title, detail, reverse("pending", args=[cluster.name]))
