"""What is wrong with a cluster's nodes and node policies, for the overview page."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from django.db.models import BooleanField, ExpressionWrapper, Q
from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.wording import counted, listed
from koordui.web.findings import Finding, FindingType, Severity
from noderesources.engine.eviction import EVICTION_GATES_NOTE
from noderesources.engine.fields import AMPLIFICATION, NORMALIZATION, unsupported_policy
from noderesources.filters import CONDITIONS
from noderesources.models import Node
from noderesources.policy_status import PolicyStatus, policy_statuses
from noderesources.reconcile.control_mode import nothing_writes_nodes
from noderesources.snapshot import why_unread

_NODE_FINDINGS = {
    "write_fails": FindingType(
        "node_write_fails",
        Severity.BAD,
        "cannot be written",
        "cannot be written",
        "koordui keeps trying. The node's page shows the API server's error.",
    ),
    "gpu_unhealthy": FindingType(
        "gpu_unhealthy",
        Severity.BAD,
        "has an unhealthy GPU",
        "have unhealthy GPUs",
        "An unhealthy card is not offered to pods.",
    ),
    Node.State.DEGRADED.value: FindingType(
        "node_degraded",
        Severity.WARN,
        "is degraded",
        "are degraded",
        "A node without current metrics offers no mid or batch resources. Check its koordlet.",
    ),
    "at_eviction_threshold": FindingType(
        "at_eviction_threshold",
        Severity.WARN,
        "has reached the memory eviction threshold",
        "have reached the memory eviction threshold",
        EVICTION_GATES_NOTE,
    ),
    "gpu_disagrees": FindingType(
        "gpu_disagrees",
        Severity.WARN,
        "disagrees with its Device about GPUs",
        "disagree with their Devices about GPUs",
        "The scheduler may count GPUs that are not there, or miss some that are.",
    ),
    "ratio_fails": FindingType(
        "ratio_fails",
        Severity.WARN,
        "has a ratio that cannot be calculated",
        "have a ratio that cannot be calculated",
        "The node's page says why normalization or amplification fails.",
    ),
    "amplified": FindingType(
        "webhook_off",
        Severity.WARN,
        "has an amplification ratio that has no effect",
        "have an amplification ratio that has no effect",
        "Only Koordinator's Node webhook applies the ratio, and its feature gate NodeMutatingWebhook is off.",
    ),
}
"""By the ``condition`` or ``state`` that selects those nodes in `NodeFilter`."""


def findings(access: Access, cluster: Cluster) -> list[Finding]:
    if not access.has(Role.VIEWER, cluster):
        return []
    return [*_node_findings(access, cluster), *_policy_findings(access, cluster), *_release_findings(cluster)]


def _release_findings(cluster: Cluster) -> Iterator[Finding]:
    if approximation := cluster.config.approximation:
        title, url = "koordui does not know this release of Koordinator", reverse("nodes", args=[cluster.name])
        yield Finding("unknown_release", Severity.WARN, 1, title, approximation, url)


def _node_findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    tests = {key: CONDITIONS[key].test if key in CONDITIONS else Q(state=key) for key in _NODE_FINDINGS}
    if cluster.config.node_mutating_webhook:
        del tests["amplified"]
    affected = Node.objects.filter(reduce(or_, tests.values()), cluster=cluster)
    rows = list(affected.values_list("name", *(ExpressionWrapper(test, BooleanField()) for test in tests.values())))
    for index, key in enumerate(tests, 1):
        if not (names := [row[0] for row in rows if row[index]]):
            continue
        if len(names) == 1:
            url = Node(cluster=cluster, name=names[0]).get_absolute_url()
        else:
            page = "gpus" if key.startswith("gpu_") else "nodes"
            url = reverse(page, args=[cluster.name], query={"condition" if key in CONDITIONS else "state": key})
        finding = _NODE_FINDINGS[key].finding("node", len(names), f"This affects {listed(names)}", url)
        source = NORMALIZATION if unsupported_policy(AMPLIFICATION, cluster.config.manager) else AMPLIFICATION
        yield _with_edit_link(finding, access, cluster, source) if key == "amplified" else finding


def _policy_findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    if why_unread(cluster):
        return
    for kind, status in sorted(policy_statuses(cluster).items()):
        url = reverse("policies", args=[cluster.name], fragment=f"policy-{kind}")
        for code, severity, predicate, detail in _document_problems(status):
            finding = Finding(code, severity, 1, f"The {kind} policy {predicate}", detail, url)
            yield _with_edit_link(finding, access, cluster, kind)
        if status.stored and status.disagreeing and not status.policy.error:
            yield _not_in_effect(access, cluster, status)


def _document_problems(status: PolicyStatus) -> Iterator[tuple[str, Severity, str, str]]:
    """The code, the severity, the end of the title and the detail of each finding about the stored document."""
    if status.policy.error:
        yield "policy_malformed", Severity.BAD, "is malformed", f"{status.policy.error} {status.fallback_message}"
    if status.removed:
        yield "policy_removed", Severity.BAD, "was deleted", status.deletion_message
    if flaws := status.flaw_messages:
        detail = " ".join(flaws[:2]) + (f" Its page lists {len(flaws) - 2:,} more." if len(flaws) > 2 else "")
        if status.has_mistakes:
            yield "policy_flawed", Severity.BAD, "has a mistake", detail
        else:
            yield "policy_no_effect", Severity.WARN, "has a setting that has no effect", detail
    if keys := status.unread_keys:
        detail = f"Koordinator reads the ConfigMap key {status.key}, and ignores {listed(keys)}."
        yield "policy_unread_key", Severity.WARN, "is under the wrong key", detail


def _not_in_effect(access: Access, cluster: Cluster, status: PolicyStatus) -> Finding:
    title = f"The {status.kind} policy is not in effect on {counted(status.disagreeing, 'node')}"
    detail = f"The values that it gives are on {status.agreeing:,} of {counted(status.nodes, 'node')}."
    url = reverse("nodes", args=[cluster.name], query={"disagrees": status.kind})
    remedy = []
    if nothing_writes_nodes(cluster):
        detail += " Nothing writes them, because there is no koord-manager and koordui is in observe mode."
        if access.has(Role.ADMIN, cluster):
            remedy = ["Preview control mode", reverse("cluster-settings", args=[cluster.name])]
    return Finding("policy_not_in_effect", Severity.WARN, status.disagreeing, title, detail, url, *remedy)


def _with_edit_link(finding: Finding, access: Access, cluster: Cluster, kind: str) -> Finding:
    if not access.has(Role.EDITOR, cluster):
        return finding
    return replace(finding, remedy="Edit the policy", remedy_url=reverse("policy", args=[cluster.name, kind]))
