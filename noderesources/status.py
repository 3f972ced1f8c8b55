"""How each of the three policies stands in a cluster."""

import re
from dataclasses import dataclass

from django.template.defaultfilters import pluralize

from koordui.audit.models import AuditEntry
from koordui.changes.merge import Difference, differences
from koordui.changes.models import Change
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.problems import Problem
from koordui.core.selectors import Selector
from noderesources import snapshot
from noderesources.changes.handler import HANDLER
from noderesources.changes.operations import KIND, documents_in, pretty
from noderesources.engine.checks import ineffective_settings, unread_keys
from noderesources.engine.fields import AMPLIFICATION, COLOCATION, CONFIG_KEYS, FIELDS, NORMALIZATION
from noderesources.engine.policies import Policy, PolicySettings, read_policy
from noderesources.models import Node, NodePolicy

_PURPOSES = {
    COLOCATION: "Offers what prod pods leave unused as mid and batch resources, and keeps GPU resources current.",
    AMPLIFICATION: "Multiplies the allocatable cpu and memory of nodes, so that they can be oversubscribed.",
    NORMALIZATION: "Counts the cores of a faster CPU model as more than one, so that a core means the same everywhere.",
}
_SIGNS = {"In": "{key} in ({values})", "NotIn": "{key} notin ({values})", "Exists": "{key}", "DoesNotExist": "!{key}"}


@dataclass(frozen=True)
class PolicyStatus:
    kind: str
    key: str
    stored: bool
    revision: str
    policy: Policy
    """The version in force, which is not the stored one if that has an error."""
    unread_keys: list[str]
    flaws: tuple[Problem, ...]
    """The parts of the stored document that do nothing."""
    removed: bool
    """Whether it is off only because its key, or the whole ConfigMap, is gone."""
    nodes: int
    agreeing: int

    @property
    def enabled(self) -> bool:
        return bool(self.policy.values.get("enable"))

    @property
    def has_mistakes(self) -> bool:
        """Flaws other than a setting that waits for a switch."""
        return any(flaw.code != "no_effect" for flaw in self.flaws)

    @property
    def located_flaws(self) -> list[str]:
        return [_located(flaw, self.policy) for flaw in self.flaws]

    @property
    def removal(self) -> str:
        loss = " Nodes lose their mid and batch resources." if self.kind == COLOCATION else ""
        return (
            f"The key {self.key} or its whole ConfigMap was deleted, so the policy is off.{loss} "
            "Restore it, or save it as off."
        )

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


def _located(flaw: Problem, policy: Policy) -> str:
    """The flaw in a sentence that names its rule."""
    place = re.match(r"nodeConfigs\.([0-9]+)\.", flaw.field)
    if not place:
        return flaw.message
    rule = policy.rules[int(place[1])]
    return f"In {rule.title}: {flaw.message}" + (" Koordinator ignores the whole rule." if rule.error else "")


def _summary(values: PolicySettings) -> list[Difference]:
    if models := len(values.get("ratioModel", ())):
        values = values | {"ratioModel": f"{models} CPU model{pluralize(models)}"}
    return differences(None, values)


def _spelled(selector: Selector | None) -> str | None:
    """As kubectl takes it."""
    if selector is None:
        return None
    terms = [_SIGNS[e.operator].format(key=e.key, values=",".join(e.values)) for e in selector.match_expressions]
    return ", ".join([*(f"{key}={value}" for key, value in selector.match_labels.items()), *terms])


def _was_removed(cluster: Cluster, kind: str) -> bool:
    """Whether another tool removed the policy while it was on. When koordui does, to revert a change, that is meant."""
    actions = [f"{KIND}.{verb}" for verb in ("create", "update", "delete")]
    history = AuditEntry.objects.filter(cluster=cluster.name, object=kind, action__in=actions, outcome="applied")
    if last := history.order_by("-time", "-id").first():
        by_other = last.action == f"{KIND}.delete" and last.source == Change.Source.OUTSIDE
        return by_other and read_policy(kind, pretty(last.before)).is_on
    # After a deletion that koordui did not see, the Nodes may still tell.
    colocated = Node.objects.filter(cluster=cluster, colocated=True)
    return kind == COLOCATION and SLO.first(cluster) is None and colocated.exists()


def policy_statuses(cluster: Cluster) -> dict[str, PolicyStatus]:
    data = snapshot.config_map_data(cluster)
    documents, unread, policies = documents_in(data), unread_keys(data), snapshot.policies(cluster, data)
    rows = {row.kind: row for row in NodePolicy.objects.filter(cluster=cluster).defer("document")}
    return {
        kind: PolicyStatus(
            kind=kind,
            key=key,
            stored=kind in documents,
            revision=HANDLER.revision(documents.get(kind)),
            policy=policies.of(kind),
            unread_keys=[name for name, meant in unread.items() if meant == kind],
            flaws=ineffective_settings(kind, data),
            removed=key not in data and _was_removed(cluster, kind),
            nodes=rows.get(kind, NodePolicy()).nodes,
            agreeing=rows.get(kind, NodePolicy()).agreeing,
        )
        for kind, key in CONFIG_KEYS.items()
    }
