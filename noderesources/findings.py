"""What is wrong with a cluster's nodes, for the overview."""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from urllib.parse import urlencode

from django.db.models import ExpressionWrapper, Q
from django.db.models.fields import BooleanField
from django.urls import reverse
from msgspec import Struct, structs

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.web.findings import Finding, Severity
from noderesources.capacity import is_unwritten
from noderesources.engine.eviction import EVICTION_GATES_NOTE
from noderesources.engine.fields import AMPLIFICATION
from noderesources.engine.preview import describe_nodes
from noderesources.filters import CONDITIONS
from noderesources.models import Node
from noderesources.status import PolicyStatus, policy_statuses


class _Trouble(Struct):
    code: str
    severity: Severity
    one: str
    many: str
    meaning: str
    page: str
    condition: str = ""
    state: str = ""

    @property
    def test(self) -> Q:
        return Q(state=self.state) if self.state else CONDITIONS[self.condition][1]


_WEBHOOK_OFF = _Trouble(
    "webhook_off",
    Severity.WARN,
    "has a ratio that amplifies nothing",
    "have a ratio that amplifies nothing",
    "Koordinator's Node webhook is off. It needs the feature gate NodeMutatingWebhook.",
    "nodes",
    "amplified",
)
_TROUBLES = (
    _Trouble(
        "node_write_fails",
        Severity.BAD,
        "cannot be written",
        "cannot be written",
        "koordui keeps trying. Each node's page has the cluster's answer.",
        "nodes",
        "write_fails",
    ),
    _Trouble(
        "gpu_unhealthy",
        Severity.BAD,
        "has an unhealthy GPU",
        "have unhealthy GPUs",
        "An unhealthy card is not offered to pods.",
        "gpus",
        "gpu_unhealthy",
    ),
    _Trouble(
        "node_degraded",
        Severity.WARN,
        "is degraded",
        "are degraded",
        "Without current metrics a node offers no mid or batch. Check its koordlet.",
        "nodes",
        state=Node.State.DEGRADED,
    ),
    _Trouble(
        "at_eviction_threshold",
        Severity.WARN,
        "has reached the memory eviction threshold",
        "have reached the memory eviction threshold",
        EVICTION_GATES_NOTE,
        "nodes",
        "at_eviction_threshold",
    ),
    _Trouble(
        "gpu_disagrees",
        Severity.WARN,
        "disagrees with its Device",
        "disagree with their Devices",
        "The scheduler may count GPUs that are not there, or miss some that are.",
        "gpus",
        "gpu_disagrees",
    ),
    _Trouble(
        "ratio_fails",
        Severity.WARN,
        "has a ratio that cannot be calculated",
        "have a ratio that cannot be calculated",
        "Each node's page says why normalization or amplification fails.",
        "nodes",
        "ratio_fails",
    ),
)


def findings(access: Access, cluster: Cluster) -> list[Finding]:
    if not access.has(Role.VIEWER, cluster):
        return []
    return [*_of_nodes(access, cluster), *_of_policies(access, cluster)]


def _of_nodes(access: Access, cluster: Cluster) -> Iterator[Finding]:
    troubles = _TROUBLES if cluster.setup.node_mutating_webhook else (*_TROUBLES, _WEBHOOK_OFF)
    troubled = Node.objects.filter(reduce(or_, (trouble.test for trouble in troubles)), cluster=cluster)
    flags = (ExpressionWrapper(trouble.test, BooleanField()) for trouble in troubles)
    rows = sorted(troubled.values_list("name", *flags))
    for index, trouble in enumerate(troubles, 1):
        if not (names := [row[0] for row in rows if row[index]]):
            continue
        title = f"1 node {trouble.one}" if len(names) == 1 else f"{len(names):,} nodes {trouble.many}"
        query = urlencode({"state": trouble.state} if trouble.state else {"condition": trouble.condition})
        url = f"{reverse(trouble.page, args=[cluster.name])}?{query}"
        if len(names) == 1:
            url = reverse("node", args=[cluster.name, names[0]])
        detail = f"On {describe_nodes(names)}. {trouble.meaning}"
        finding = Finding(trouble.code, trouble.severity, len(names), title, detail, url)
        yield _with_editor(finding, access, cluster, AMPLIFICATION) if trouble is _WEBHOOK_OFF else finding


def _of_policies(access: Access, cluster: Cluster) -> Iterator[Finding]:
    for kind, standing in sorted(policy_statuses(cluster).items()):
        url = f"{reverse('policies', args=[cluster.name])}#policy-{kind}"
        for code, severity, trouble, detail in _faults(standing):
            finding = Finding(code, severity, 1, f"The {kind} policy {trouble}", detail, url)
            yield _with_editor(finding, access, cluster, kind)
        if standing.stored and standing.disagreeing and not standing.policy.error:
            yield _not_in_effect(access, cluster, standing)


def _faults(standing: PolicyStatus) -> Iterator[tuple[str, Severity, str, str]]:
    """The code, severity, end of the title and detail of each finding about the stored document."""
    policy = standing.policy
    if policy.error:
        effect = "Its last good version applies until a restart." if policy.usable else "No version of it applies."
        yield "policy_malformed", Severity.BAD, "is malformed", f"{policy.error} {effect}"
    if standing.removed:
        yield "policy_removed", Severity.BAD, "was deleted", standing.removal
    if flaws := standing.located_flaws:
        detail = " ".join(flaws[:2]) + (f" Its page lists {len(flaws) - 2:,} more." if len(flaws) > 2 else "")
        if standing.has_mistakes:
            yield "policy_flawed", Severity.BAD, "has a mistake", detail
        else:
            yield "policy_no_effect", Severity.WARN, "has a setting that does nothing", detail
    if keys := standing.unread_keys:
        detail = f"Koordinator reads {standing.key}, and not {' or '.join(keys[:3])}."
        yield "policy_unread_key", Severity.WARN, "is under the wrong key", detail


def _not_in_effect(access: Access, cluster: Cluster, policy: PolicyStatus) -> Finding:
    behind = policy.disagreeing
    title = f"The {policy.kind} policy is not in effect on {behind:,} node{'s' if behind > 1 else ''}"
    detail = f"{policy.agreeing:,} of {policy.nodes:,} nodes agree."
    url = f"{reverse('nodes', args=[cluster.name])}?disagrees={policy.kind}"
    finding = Finding("policy_not_in_effect", Severity.WARN, behind, title, detail, url)
    if not is_unwritten(cluster):
        return finding
    finding = structs.replace(finding, detail=f"{detail} There is no koord-manager, and koordui only observes.")
    if not access.has(Role.ADMIN, cluster):
        return finding
    settings = reverse("cluster-settings", args=[cluster.name])
    return structs.replace(finding, remedy="Preview control mode", remedy_url=settings)


def _with_editor(finding: Finding, access: Access, cluster: Cluster, kind: str) -> Finding:
    if not access.has(Role.EDITOR, cluster):
        return finding
    return structs.replace(finding, remedy="Edit the policy", remedy_url=reverse("policy", args=[cluster.name, kind]))
