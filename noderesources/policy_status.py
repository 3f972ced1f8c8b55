"""The status of each policy: what is stored, what is in effect, and what is wrong with it."""

import re
from typing import Any

from django.http import Http404

from koordui.audit.models import AuditEntry
from koordui.changes.merge import Difference, differences
from koordui.changes.models import Change
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.problems import Problem
from koordui.core.selectors import Selector
from koordui.core.wording import counted
from noderesources import snapshot
from noderesources.changes.handler import HANDLER
from noderesources.changes.operations import KIND, config_map_key, documents_in, format_json
from noderesources.engine.checks import UNSUPPORTED, ineffective_settings
from noderesources.engine.fields import (
    AMPLIFICATION,
    COLOCATION,
    CONFIG_KEYS,
    FIELDS,
    NORMALIZATION,
    fields_of,
    unsupported_policy,
)
from noderesources.engine.policies import Policy, PolicySettings, read_policy
from noderesources.models import Node, NodePolicy

_PURPOSES = {
    COLOCATION: "Offers the cpu and memory that prod pods leave unused as mid and batch resources. It also keeps the "
    "GPU resources of each Node up to date.",
    AMPLIFICATION: "Multiplies the allocatable cpu and memory of nodes, so that they can be oversubscribed.",
    NORMALIZATION: "Counts the cores of a faster CPU model as more than one, so that a core means the same everywhere.",
}
_TERMS = {"In": "{key} in ({values})", "NotIn": "{key} notin ({values})", "Exists": "{key}", "DoesNotExist": "!{key}"}


class PolicyStatus:
    def __init__(
        self, cluster: Cluster, policy: Policy, data: dict[str, str], documents: dict[str, Any], row: NodePolicy
    ) -> None:
        kind = policy.kind
        self.kind, self.key = kind, CONFIG_KEYS[kind]
        self.title, self.purpose = FIELDS[kind]["enable"].label, _PURPOSES[kind]
        self.policy = policy
        """The version that is in effect. If the stored version is malformed, this is the last valid one."""
        self.unsupported = unsupported_policy(kind, policy.release)
        """A sentence if the cluster's release does not read this policy at all."""
        self.setting_names = list(fields_of(kind, policy.release))
        self.stored = self.key in data
        self.revision = HANDLER.revision(documents.get(kind))
        self.unread_keys = [
            config_map_key(name) for name in documents if name != kind and documents[name]["kind"] == kind
        ]
        self.flaws = ineffective_settings(kind, data, policy.release)
        """The parts of the stored document that have no effect."""
        self.removed = not self.stored and _was_removed(cluster, kind)
        """Whether it is off only because its key, or the whole ConfigMap, is gone."""
        self.enabled, self.rules = policy.enabled, len(policy.rules)
        self.nodes, self.agreeing, self.disagreeing = row.nodes, row.agreeing, row.nodes - row.agreeing

    @property
    def has_mistakes(self) -> bool:
        """Whether any flaw is a real mistake, rather than a setting for a feature that is off or missing."""
        return any(flaw.code not in ("no_effect", UNSUPPORTED) for flaw in self.flaws)

    @property
    def flaw_messages(self) -> list[str]:
        return [_flaw_message(flaw, self.policy) for flaw in self.flaws]

    @property
    def fallback_message(self) -> str:
        """What applies while the stored document is malformed."""
        if self.policy.usable:
            return "A running koord-manager keeps using the last valid version, but only until it restarts."
        return "No earlier valid version is known, so the policy does not apply."

    @property
    def deletion_message(self) -> str:
        loss = " Nodes lose their mid and batch resources." if self.kind == COLOCATION else ""
        return (
            f"The key {self.key} or its whole ConfigMap was deleted, so the policy is off.{loss} "
            "Restore it, or save it as off."
        )

    @property
    def layers(self) -> list[tuple[str, str | None, list[Difference], str]]:
        """A row for the cluster and for each rule: its title, its selector, its settings and any error."""
        rules = [
            (rule.title, _format_selector(rule.selector), _summary(rule.values), rule.error)
            for rule in self.policy.rules
        ]
        return [("the cluster", "", _summary(self.policy.values), ""), *rules]


def _flaw_message(flaw: Problem, policy: Policy) -> str:
    """The flaw's message, with the name of its rule in front."""
    place = re.match(r"nodeConfigs\.([0-9]+)\.", flaw.field)
    if not place:
        return flaw.message
    rule = policy.rules[int(place[1])]
    return f"In {rule.title}: {flaw.message}" + (" Koordinator ignores the whole rule." if rule.error else "")


def _summary(values: PolicySettings) -> list[Difference]:
    if models := len(values.get("ratioModel", ())):
        values = values | {"ratioModel": counted(models, "CPU model")}
    return differences(None, values)


def _format_selector(selector: Selector | None) -> str | None:
    """The selector as ``kubectl -l`` takes it."""
    if selector is None:
        return None
    terms = [
        _TERMS[term.operator].format(key=term.key, values=",".join(term.values)) for term in selector.match_expressions
    ]
    return ", ".join([*(f"{key}={value}" for key, value in selector.match_labels.items()), *terms])


def _was_removed(cluster: Cluster, kind: str) -> bool:
    """Whether another tool deleted the policy while it was on. A deletion by koordui, in a revert, is intended."""
    actions = [f"{KIND}.{verb}" for verb in ("create", "update", "delete")]
    history = AuditEntry.objects.filter(cluster=cluster.name, object=kind, action__in=actions, outcome="applied")
    if last := history.order_by("-time", "-id").first():
        by_other = last.action == f"{KIND}.delete" and last.source == Change.Source.OUTSIDE
        return by_other and read_policy(kind, format_json(last.before), cluster.config.manager).is_on
    # koordui may have missed the deletion. Nodes that still have mid or batch show that the policy was on.
    colocated = Node.objects.filter(cluster=cluster, colocated=True)
    return kind == COLOCATION and SLO.first(cluster) is None and colocated.exists()


def require_kind(kind: str) -> None:
    if kind not in CONFIG_KEYS:
        raise Http404(f"There is no such policy. The policies are {', '.join(CONFIG_KEYS)}.")


def policy_statuses(cluster: Cluster) -> dict[str, PolicyStatus]:
    data = snapshot.config_map_data(cluster)
    documents = documents_in(data)
    rows = {row.kind: row for row in NodePolicy.objects.filter(cluster=cluster).defer("document")}
    return {
        policy.kind: PolicyStatus(cluster, policy, data, documents, rows.get(policy.kind, NodePolicy()))
        for policy in snapshot.policies(cluster, data)
    }
