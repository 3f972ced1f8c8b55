"""How each of the three policies stands in a cluster."""

from dataclasses import dataclass

from django.template.defaultfilters import pluralize

from koordui.changes.differences import Difference, differences
from koordui.cluster.models import Cluster
from koordui.core.selectors import Selector
from noderesources import state
from noderesources.engine.checks import unread_keys
from noderesources.engine.fields import AMPLIFICATION, COLOCATION, FIELDS, KEYS, NORMALIZATION
from noderesources.engine.policies import Policy, Values
from noderesources.models import NodePolicy
from noderesources.policies.documents import documents_in
from noderesources.policies.handler import HANDLER

_PURPOSES = {
    COLOCATION: "Offers what prod pods leave unused as mid and batch resources, and keeps GPU resources current.",
    AMPLIFICATION: "Multiplies the allocatable cpu and memory of nodes, so that they can be oversubscribed.",
    NORMALIZATION: "Counts the cores of a faster CPU model as more than one, so that a core means the same everywhere.",
}
_SIGNS = {"In": "{key} in ({values})", "NotIn": "{key} notin ({values})", "Exists": "{key}", "DoesNotExist": "!{key}"}


@dataclass(frozen=True)
class Standing:
    kind: str
    key: str
    stored: bool
    revision: str
    policy: Policy
    """The version in force, which is not the stored one if that has an error."""
    unread_keys: list[str]
    nodes: int
    agreeing: int

    @property
    def enabled(self) -> bool:
        return bool(self.policy.values.get("enable"))

    @property
    def enabled_by_rule(self) -> bool:
        return self.kind != COLOCATION and any(rule.values.get("enable") for rule in self.policy.rules)

    @property
    def title(self) -> str:
        return FIELDS[self.kind]["enable"].label

    @property
    def purpose(self) -> str:
        return _PURPOSES[self.kind]

    @property
    def layers(self) -> list[tuple[str, str | None, list[Difference], str]]:
        """The cluster and each rule: a title, the selector, what it sets, and why that is ignored."""
        rules = [(r.title, _spelled(r.selector), _summary(r.values), r.error) for r in self.policy.rules]
        return [("the cluster", "", _summary(self.policy.values), ""), *rules]

    @property
    def rules(self) -> int:
        return len(self.policy.rules)

    @property
    def disagreeing(self) -> int:
        return self.nodes - self.agreeing


def _summary(values: Values) -> list[Difference]:
    if models := len(values.get("ratioModel", ())):
        values = values | {"ratioModel": f"{models} CPU model{pluralize(models)}"}
    return differences(None, values)


def _spelled(selector: Selector | None) -> str | None:
    """As kubectl takes it."""
    if selector is None:
        return None
    terms = [_SIGNS[e.operator].format(key=e.key, values=",".join(e.values)) for e in selector.match_expressions]
    return ", ".join([*(f"{key}={value}" for key, value in selector.match_labels.items()), *terms])


def standings(cluster: Cluster) -> dict[str, Standing]:
    data = state.documents(cluster)
    documents, unread, policies = documents_in(data), unread_keys(data), state.policies(cluster, data)
    rows = {row.kind: row for row in NodePolicy.objects.filter(cluster=cluster).defer("document")}
    return {
        kind: Standing(
            kind=kind,
            key=key,
            stored=kind in documents,
            revision=HANDLER.revision(documents.get(kind)),
            policy=policies.of(kind),
            unread_keys=[name for name, meant in unread.items() if meant == kind],
            nodes=rows.get(kind, NodePolicy()).nodes,
            agreeing=rows.get(kind, NodePolicy()).agreeing,
        )
        for kind, key in KEYS.items()
    }
