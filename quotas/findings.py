"""What is wrong with a cluster's quotas and pending pods, for the overview."""

from collections.abc import Iterable, Iterator

from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.core.resources import GPU_MODEL_PREFIX
from koordui.core.wording import counted, listed
from koordui.web.findings import Finding, FindingType, Severity
from quotas import gpu_findings
from quotas.enforcement.models import EnforcementStatus
from quotas.engine.amounts import format_amounts
from quotas.engine.start.claims import amounts_in_words
from quotas.engine.start.results import BlockerCode
from quotas.filters import NO_CAUSE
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
_OVER_BUDGET = FindingType(
    "over_budget",
    Severity.WARN,
    "holds more than its budget",
    "hold more than their budget",
    "Running pods keep running.",
)
_REMEDIES = {"defective": "Repair", "over": "Edit"}


def _waiting(cause: BlockerCode, severity: Severity, reason: str, explanation: str) -> tuple[str, FindingType]:
    return cause, FindingType(f"waiting_on_{cause}", severity, f"waits {reason}", f"wait {reason}", explanation)


_OPEN = "Open a workload to see"
_BY_CAUSE = dict(
    [
        _waiting("quota", Severity.BAD, "on quota", f"{_OPEN} which limit blocks it, and what would start it."),
        _waiting("budget", Severity.WARN, "on a budget", f"{_OPEN} which budget is used up, and what would start it."),
        _waiting(
            "borrowed",
            Severity.BAD,
            "for lent resources to come back",
            "Such a pod is within the min of its quota, but other quotas still hold what they borrowed.",
        ),
        _waiting(
            "gang",
            Severity.BAD,
            "for a gang to be complete",
            "The scheduler starts no member of a gang that lacks its PodGroup, or that has too few pods.",
        ),
        _waiting(
            "resources",
            Severity.BAD,
            "for a node with enough room",
            f"{_OPEN} which resource is short, and whether its pods can ever fit.",
        ),
        _waiting(
            "devices",
            Severity.BAD,
            "for free GPU cards",
            "All of a pod's cards must be on one node, so free cards on different nodes do not add up.",
        ),
        _waiting(
            "selector",
            Severity.BAD,
            "for a node with matching labels",
            "A node selector or a required node affinity rules out the nodes.",
        ),
        _waiting("taint", Severity.BAD, "because of taints", f"{_OPEN} which toleration it lacks."),
        _waiting("cordoned", Severity.BAD, "because nodes are cordoned", "A cordoned node takes no new pods."),
        _waiting("ports", Severity.BAD, "for a free host port", "Only one pod on a node can use each host port."),
        _waiting(
            "pod_affinity",
            Severity.BAD,
            "because of pod affinity",
            "A required affinity or anti-affinity to other pods rules out the nodes.",
        ),
        _waiting(
            "spread",
            Severity.BAD,
            "because of a topology spread constraint",
            "One more pod on any node that has room would spread the pods too unevenly.",
        ),
        _waiting("reserved", Severity.BAD, "because of Reservations", f"{_OPEN} how Reservations keep it waiting."),
        _waiting("webhook", Severity.BAD, "because of a webhook", f"{_OPEN} what the webhook refuses."),
        _waiting(
            "load",
            Severity.WARN,
            "for a less busy node",
            "With such a pod, the nodes that have room would be above the scheduler's usage thresholds. "
            f"{_OPEN} whether waiting can help.",
        ),
        _waiting(
            "scheduler",
            Severity.WARN,
            "for a scheduler that koordui cannot follow",
            "If no scheduler has the name in a pod's schedulerName, the pod never starts.",
        ),
        # A queue such as Kueue gates pods on purpose, and does so all the time.
        _waiting(
            "gated",
            Severity.INFO,
            "behind a scheduling gate",
            "The controller that set a gate removes it when it wants the pod to start.",
        ),
    ]
)
_UNEXPLAINED = FindingType(
    "waiting_unexplained",
    Severity.WARN,
    "waits although it passes koordui's checks",
    "wait although they pass koordui's checks",
    "The cause may be one that koordui does not check, such as a volume, or the scheduler may not be running.",
)
_NEVER_FIT = FindingType(
    "pods_never_fit",
    Severity.BAD,
    "can never fit on a node",
    "can never fit on a node",
    "No node that such a pod may use could meet its request, even when empty. It still counts in its quota's "
    f"request, so it can take runtime from other quotas. {_OPEN} what would let it fit.",
)
_OWED = FindingType(
    "quota_owed",
    Severity.BAD,
    "is owed a part of its min",
    "are owed a part of their min",
    "Others hold it, and the scheduler does not take it back. The quota's page shows who holds it, and since when.",
)
_OWED_FOR_NOW = replace(
    _OWED, severity=Severity.WARN, explanation="Others hold it until the scheduler evicts their pods."
)
_RETRY_SECONDS = 6 * 60
"""The scheduler tries every waiting pod again after five minutes at most."""


def findings(access: Access, cluster: Cluster) -> list[Finding]:
    scope = QuotaScope(access, cluster)
    counts = scope.quotas().count_by_state(*_BY_STATE, "over_budget")
    return [
        *_owed_quotas(scope),
        *_pods_that_never_fit(scope),
        *_waiting_pods(scope),
        *_unexplained_pods(scope),
        *_quota_states(scope, [state for state in _BY_STATE if counts[state]]),
        *(_exceeded_budgets(scope) if counts["over_budget"] else ()),
        *gpu_findings.findings(scope),
        *_failed_decorators(scope),
    ]


def _owed_quotas(scope: QuotaScope) -> Iterator[Finding]:
    if not (found := scope.all_owed()):
        return
    cluster, first = scope.cluster.name, found[0].owed.quota
    url = reverse("quota-tree", args=[cluster], query={"state": "owed"})
    if len(found) == 1:
        url = reverse("quota", args=[cluster, first])
    names = listed(f"{details.owed.quota} ({amounts_in_words(details.owed.amounts)})" for details in found)
    finding_type = _OWED_FOR_NOW if all(details.comes_back for details in found) else _OWED
    yield finding_type.finding("quota", len(found), f"This affects {names}", url)


def _quota_states(scope: QuotaScope, states: Iterable[str]) -> Iterator[Finding]:
    cluster = scope.cluster
    for state in states:
        if paths := dict(scope.quotas().in_state(state).values_list("name", "path")):
            url = reverse("quota-tree", args=[cluster.name], query={"state": state})
            first, remedy, remedy_url = min(paths), "", ""
            if state in _REMEDIES and scope.access.has(Role.EDITOR, cluster, paths[first]):
                remedy, remedy_url = f"{_REMEDIES[state]} {first}", reverse("quota-edit", args=[cluster.name, first])
            examples = f"This affects {listed(paths)}"
            yield _BY_STATE[state].finding("quota", len(paths), examples, url, remedy, remedy_url)


def _exceeded_budgets(scope: QuotaScope) -> Iterator[Finding]:
    cluster = scope.cluster
    if rows := list(scope.quotas().in_state("over_budget").order_by("name").values_list("name", "budgets")):
        first, budgets = rows[0]
        budget = next(budget for budget in budgets if budget.used > budget.limit)
        used, limit = format_amounts(budget.resource, budget.used, budget.limit)
        detail = f"{first} holds {used} of {budget.resource.removeprefix(GPU_MODEL_PREFIX)}, with a budget of {limit}"
        if len(rows) > 1:
            detail += f". This also affects {listed(name for name, _ in rows[1:])}"
        detail += (
            ". New pods wait until there is budget for them"
            if EnforcementStatus.of(cluster).gates_new_pods
            else ". Budgets are not enforced yet, because the cluster lacks a current policy for that"
            if cluster.enforce_budgets
            else ". Budgets are only reported until an admin enforces them in the cluster's settings"
        )
        page = "gpu-account" if budget.resource.startswith(GPU_MODEL_PREFIX) else "quota-tree"
        url = reverse(page, args=[cluster.name], query={"state": "over_budget"})
        yield _OVER_BUDGET.finding("quota", len(rows), detail, url)


def _waiting_pods(scope: QuotaScope) -> Iterator[Finding]:
    """Pods that start at the scheduler's next attempt are not a finding."""
    workloads = scope.pending_workloads()
    counts = workloads.waiting_pods_by_cause()
    quotas = grouped(workloads.exclude(cause="").values_list("cause", "quota").distinct())
    for cause, finding_type in _BY_CAUSE.items():
        if cause in counts:
            url = reverse("pending", args=[scope.cluster.name], query={"cause": cause})
            yield finding_type.finding("pod", counts[cause], f"Blocked in {_quota_names(quotas.get(cause, ()))}", url)


def _pods_that_never_fit(scope: QuotaScope) -> Iterator[Finding]:
    if rows := list(scope.pending_workloads().filter(oversized__gt=0).values_list("namespace", "name", "oversized")):
        url = reverse("pending", args=[scope.cluster.name], query={"never_fits": "true"})
        names = listed(f"{name} in {namespace}" for namespace, name, _ in rows)
        yield _NEVER_FIT.finding("pod", sum(pods for _, _, pods in rows), f"This affects {names}", url)


def _unexplained_pods(scope: QuotaScope) -> Iterator[Finding]:
    """Pods that should have started by now, or that koordui cannot fully check and that are refused or old."""
    overdue = scope.cluster.clock - _RETRY_SECONDS
    rows = scope.pending_workloads().filter(cause="", starting__gt=0)
    columns = "quota", "start", "since", "unblocked_since", "scheduler_message"
    stuck = [
        (quota, start.pods)
        for quota, start, created, unblocked, message in rows.values_list(*columns)
        if not start.releasing
        if (unblocked and unblocked < overdue) or (start.unchecked and (message or (created and created < overdue)))
    ]
    if stuck:
        url = reverse("pending", args=[scope.cluster.name], query={"cause": NO_CAUSE})
        yield _UNEXPLAINED.finding(
            "pod", sum(pods for _, pods in stuck), f"Waiting in {_quota_names(dict(stuck))}", url
        )


def _quota_names(names: Iterable[str]) -> str:
    return listed(name or "no quota" for name in names)


def _failed_decorators(scope: QuotaScope) -> Iterator[Finding]:
    if problems := scope.decorator_problems():
        count = len({problem.object for problem in problems})
        title = f"{counted(count, 'decorator')} failed"
        detail = f"{problems[0].message.rstrip('.')}. Budget checks may be wrong. The quota check is not affected."
        url = reverse("pending", args=[scope.cluster.name])
        yield Finding("decorator_failed", Severity.WARN, count, title, detail, url)
