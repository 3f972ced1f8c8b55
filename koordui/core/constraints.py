"""The parts of a pod's spec that restrict its nodes: tolerations, affinity, topology spread and host ports."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from koordui.core.nodes import Taint
from koordui.core.selectors import LabelRequirement, Selector

ANY_ADDRESS = "0.0.0.0"
NAME_FIELD = "metadata.name"
CORDON = Taint("node.kubernetes.io/unschedulable", effect="NoSchedule")
"""A pod that tolerates this taint may use a cordoned node."""
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class Toleration(Struct, frozen=True, gc=False, omit_defaults=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


DEFAULT_TOLERATIONS = tuple(
    Toleration(f"node.kubernetes.io/{state}", "Exists", effect="NoExecute") for state in ("not-ready", "unreachable")
)
"""The API server adds these to every pod, so a pod's record leaves them out."""


def untolerated(
    taints: Iterable[Taint], tolerations: Sequence[Toleration], effects: Sequence[str] = ("NoSchedule", "NoExecute")
) -> list[Taint]:
    """The taints with these effects that none of the tolerations tolerates."""
    return [
        taint
        for taint in taints
        if taint.effect in effects and not any(toleration.tolerates(taint) for toleration in tolerations)
    ]


class NodeRequirement(Struct, frozen=True, gc=False, omit_defaults=True):
    """Unlike a `LabelRequirement`, it can also compare integers."""

    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()

    @property
    def valid(self) -> bool:
        if self.operator in ("Gt", "Lt"):
            return len(self.values) == 1 and _INTEGER.fullmatch(self.values[0]) is not None
        return not LabelRequirement(self.key, self.operator, list(self.values)).error()

    def accepts(self, value: str | None) -> bool:
        """Whether a node with this value for the key matches. None means no such label. Check `valid` first."""
        if self.operator in ("Gt", "Lt"):
            if value is None or not _INTEGER.fullmatch(value):
                return False
            return int(value) > int(self.values[0]) if self.operator == "Gt" else int(value) < int(self.values[0])
        found = value in self.values if self.values else value is not None
        return found == (self.operator in ("In", "Exists"))

    def __str__(self) -> str:
        """As ``kubectl -l`` takes it, such as ``zone in (a, b)``."""
        if not self.values:
            return self.key if self.operator == "Exists" else f"!{self.key}"
        sign = {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}.get(self.operator)
        if sign and len(self.values) == 1:
            return f"{self.key}{sign}{self.values[0]}"
        return f"{self.key} {self.operator.lower()} ({', '.join(self.values)})"


class NodeSelectorTerm(Struct, frozen=True, gc=False, omit_defaults=True, rename="camel"):
    """A node must meet all the requirements. A term with none, or with an invalid one, matches no node."""

    match_expressions: tuple[NodeRequirement, ...] = ()
    match_fields: tuple[NodeRequirement, ...] = ()

    @property
    def valid(self) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(requirement.valid for requirement in self.match_expressions)
            and all(field.operator in ("In", "NotIn") and len(field.values) == 1 for field in self.match_fields)
        )

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        """Check `valid` first."""
        return all(requirement.accepts(labels.get(requirement.key)) for requirement in self.match_expressions) and all(
            field.accepts(name if field.key == NAME_FIELD else "") for field in self.match_fields
        )

    def __str__(self) -> str:
        return " and ".join(map(str, self.match_expressions + self.match_fields)) or "an empty term"


class NodeSelector(Struct, frozen=True, gc=False, omit_defaults=True, rename="camel"):
    """A node must match one of the terms."""

    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    @property
    def names(self) -> set[str] | None:
        """The only nodes that can match, if every term names its nodes. The scheduler then tries no others."""
        found: set[str] = set()
        for term in self.node_selector_terms:
            named = [
                set(field.values) for field in term.match_fields if (field.key, field.operator) == (NAME_FIELD, "In")
            ]
            if not named:
                return None
            found |= set.intersection(*named)
        return found if self.node_selector_terms else None

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(term.valid and term.matches(name, labels) for term in self.node_selector_terms)

    def __str__(self) -> str:
        return ", or ".join(map(str, self.node_selector_terms))


class PreferredTerm(Struct, frozen=True, gc=False, omit_defaults=True):
    weight: int = 0
    preference: NodeSelectorTerm = NodeSelectorTerm()


class PodAffinityTerm(Struct, frozen=True, omit_defaults=True, rename="camel"):
    topology_key: str = ""
    label_selector: Selector | None = None
    """It includes the term's ``matchLabelKeys`` and ``mismatchLabelKeys``. None matches no pod."""
    namespaces: tuple[str, ...] = ()
    """In a pod's record, this is the pod's own namespace if the term gives neither this nor the next field."""
    namespace_selector: Selector | None = None

    def matches(self, namespace: str, labels: Mapping[str, str], namespace_labels: Mapping[str, str]) -> bool:
        """Whether the term selects a pod of this namespace with these labels."""
        if self.label_selector is None or not self.label_selector.matches(labels):
            return False
        return namespace in self.namespaces or (
            self.namespace_selector is not None and self.namespace_selector.matches(namespace_labels)
        )


class SpreadConstraint(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A topology spread constraint with ``DoNotSchedule``."""

    topology_key: str = ""
    max_skew: int = 1
    label_selector: Selector | None = None
    """It includes the constraint's ``matchLabelKeys``. None matches no pod."""
    min_domains: int = 1
    honor_affinity: bool = True
    """Whether only the nodes that match the pod's node selector and node affinity count."""
    honor_taints: bool = False
    """Whether only the nodes whose taints the pod tolerates count."""


class HostPort(Struct, frozen=True, gc=False, array_like=True):
    port: int
    protocol: str = "TCP"
    address: str = ANY_ADDRESS

    def conflicts(self, other: "HostPort") -> bool:
        if (self.port, self.protocol) != (other.port, other.protocol):
            return False
        return self.address == other.address or ANY_ADDRESS in (self.address, other.address)

    def __str__(self) -> str:
        address = "" if self.address == ANY_ADDRESS else f"{self.address}:"
        return f"{address}{self.port}/{self.protocol}"


def with_label_keys(
    selector: Selector | None, labels: Mapping[str, str], match: Sequence[str], mismatch: Sequence[str] = ()
) -> Selector | None:
    """Adds a pod's own values for ``matchLabelKeys`` and ``mismatchLabelKeys``, unless the API server already has."""
    if selector is None or not (match or mismatch):
        return selector
    missing = labels.keys() - {requirement.key for requirement in selector.match_expressions}
    added = [
        LabelRequirement(key, operator, [labels[key]])
        for operator, keys in (("In", match), ("NotIn", mismatch))
        for key in keys
        if key in missing
    ]
    return Selector(selector.match_labels, selector.match_expressions + added)
