"""NodeUnschedulable, TaintToleration and NodeAffinity: the filters whose result no other pod can change."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter

from msgspec import Struct

from koordui.core.constraints import (
    CORDON,
    DEFAULT_TOLERATIONS,
    NodeRequirement,
    NodeSelector,
    Toleration,
    untolerated,
)
from koordui.core.grouping import grouped
from koordui.core.nodes import Node, Taint
from koordui.core.pods import Pod
from koordui.core.scheduler_profiles import SchedulerProfile
from koordui.core.wording import counted, listed
from noderesources.engine.scheduling.diagnosis import FilterCode, FilterResult
from noderesources.engine.scheduling.node_table import CodedColumn, Lazy

_TAINTS_NAMED = 3
_INDEXED = attrgetter("name", "labels", "taints", "cordoned", "annotations")


class NodeRules(Struct, frozen=True):
    """What a pod asks of a Node itself. None or False turns a filter off."""

    cordons: bool = False
    tolerations: tuple[Toleration, ...] | None = None
    labels: tuple[NodeRequirement, ...] = ()
    """The node selector."""
    affinity: NodeSelector | None = None
    added_affinity: NodeSelector | None = None


def tolerations_of(pod: Pod) -> tuple[Toleration, ...]:
    return pod.tolerations + DEFAULT_TOLERATIONS


def selector_of(pod: Pod) -> tuple[NodeRequirement, ...]:
    return tuple(NodeRequirement(key, "In", (value,)) for key, value in sorted(pod.node_selector.items()))


def rules_of(pod: Pod, profile: SchedulerProfile) -> NodeRules:
    cordons = profile.enabled("filter", "NodeUnschedulable") and bool(untolerated([CORDON], pod.tolerations))
    tolerations = tolerations_of(pod) if profile.enabled("filter", "TaintToleration") else None
    if not profile.enabled("filter", "NodeAffinity"):
        return NodeRules(cordons, tolerations)
    return NodeRules(cordons, tolerations, selector_of(pod), pod.node_affinity, profile.added_affinity)


def nodes_that(number: int, singular: str, plural: str) -> str:
    """Such as ``1 node has`` or ``3 nodes have``."""
    return f"{counted(number, 'node')} {singular if number == 1 else plural}"


class NodeIndex:
    """The Nodes' names, labels and taints as columns. Snapshots share it, so read no other field than `_INDEXED`."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.everything = list(range(len(nodes)))
        self.positions = {node.name: position for position, node in enumerate(nodes)}
        self.labels: Mapping[str, list[str | None]] = Lazy(lambda key: [node.labels.get(key) for node in nodes])

    @cached_property
    def taints(self) -> CodedColumn[tuple[Taint, ...]]:
        return CodedColumn([node.taints for node in self.nodes])

    @cached_property
    def cordoned(self) -> frozenset[int]:
        return frozenset(position for position, node in enumerate(self.nodes) if node.cordoned)

    def describes(self, nodes: Sequence[Node]) -> bool:
        pairs = zip(nodes, self.nodes, strict=True)
        return len(nodes) == len(self.nodes) and all(new is old or _INDEXED(new) == _INDEXED(old) for new, old in pairs)

    def find(self, names: Iterable[str]) -> list[int]:
        return sorted({self.positions[name] for name in names if name in self.positions})

    def meeting(self, requirements: Iterable[NodeRequirement], nodes: list[int]) -> list[int]:
        for requirement in requirements:
            values, accepted = self.labels[requirement.key], Lazy(requirement.accepts)
            nodes = [node for node in nodes if accepted[values[node]]]
        return nodes

    def matching(self, selector: NodeSelector, nodes: list[int]) -> list[int]:
        matched: set[int] = set()
        for term in selector.node_selector_terms:
            if term.valid:
                found = self.meeting(term.match_expressions, nodes)
                if term.match_fields:
                    found = [node for node in found if term.matches(self.nodes[node].name, self.nodes[node].labels)]
                matched.update(found)
        return [node for node in nodes if node in matched]


class Eligibility:
    """The nodes that a pod may use, out of those that are tried. Do not modify its lists."""

    def __init__(self, index: NodeIndex, rules: NodeRules, tried: list[int]) -> None:
        self._index, self._rules, self._tried = index, rules, tried
        self._taints = index.taints.mapped(lambda taints: untolerated(taints, rules.tolerations or ()))
        names = rules.affinity.names if rules.affinity else None
        self._named = tried
        if names is not None:
            self._named = index.find(names) if tried is index.everything else sorted({*index.find(names)} & {*tried})
        self._uncordoned = self._named
        if rules.cordons and (cordoned := index.cordoned):
            self._uncordoned = [node for node in self._named if node not in cordoned]
        self._tolerated = self._uncordoned
        if rules.tolerations is not None and index.taints.values != [()]:
            codes, taints = index.taints.codes, self._taints
            self._tolerated = [node for node in self._uncordoned if not taints[codes[node]]]
        self.nodes = self._selected(self._tolerated)

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(self.nodes)

    @cached_property
    def selected(self) -> list[int]:
        """The nodes that the pod could use if none were cordoned or tainted."""
        return self.nodes if len(self._tolerated) == len(self._named) else self._selected(self._named)

    def _selected(self, nodes: list[int]) -> list[int]:
        nodes = self._index.meeting(self._rules.labels, nodes)
        for selector in (self._rules.added_affinity, self._rules.affinity):
            if selector:
                nodes = self._index.matching(selector, nodes)
        return nodes

    def untolerated_taints(self) -> dict[Taint, list[int]]:
        """Each taint that keeps the pod from nodes that it could otherwise use, with those nodes."""
        if self._rules.tolerations is None:
            return {}
        codes = self._index.taints.codes
        return grouped(
            (taint, node) for node in self._selected(self._uncordoned) for taint in self._taints[codes[node]]
        )

    @cached_property
    def results(self) -> list[FilterResult]:
        """The first steps of the funnel."""
        rules, results = self._rules, []

        def add(code: FilterCode, label: str, before: list[int], after: list[int], explain: Callable[[], str]) -> None:
            rejected = len(before) - len(after)
            results.append(FilterResult(code, rejected, len(after), label, explain() if rejected else ""))

        if self._named is not self._tried:
            add("selector", "are named in the node affinity", self._tried, self._named, self._names_message)
        if len(self._uncordoned) < len(self._named):
            add("cordoned", "are not cordoned", self._named, self._uncordoned, self._cordon_message)
        if len(self._tolerated) < len(self._uncordoned):
            add(
                "taint",
                "have only taints that the pod tolerates",
                self._uncordoned,
                self._tolerated,
                self._taint_message,
            )
        if (
            rules.labels
            or rules.added_affinity
            or (rules.affinity and self._named is self._tried)
            or (len(self.nodes) < len(self._tolerated))
        ):
            label = "match the node affinity" if not rules.labels else "match the node selector"
            add("selector", label, self._tolerated, self.nodes, lambda: " ".join(self._selector_sentences()))
        return results

    def closed_by(self, nodes: list[int]) -> tuple[FilterCode, str]:
        """What keeps the pod from these `selected` nodes, none of which it may use, to follow ``they`` or ``it``."""
        index, one = self._index, len(nodes) == 1
        if not (tainted := [node for node in nodes if not (self._rules.cordons and node in index.cordoned)]):
            return "cordoned", f"{'is' if one else 'are'} cordoned: {listed(index.nodes[node].name for node in nodes)}"
        taints = {str(taint) for node in tainted for taint in self._taints[index.taints.codes[node]]}
        verb = "are cordoned or have" if len(tainted) < len(nodes) else "has" if one else "have"
        noun = "the taint" if len(taints) == 1 else "the taints"
        return "taint", f"{verb} {noun} {listed(taints)}, which the pod does not tolerate"

    def _names_message(self) -> str:
        names = (self._rules.affinity and self._rules.affinity.names) or set()
        if not names:
            return "The pod's node affinity names different nodes in one term, so no node can match it."
        missing = "" if self._index.find(names) else " The cluster has no such node."
        noun = "the node" if len(names) == 1 else "the nodes"
        return f"The pod's node affinity allows only {noun} {listed(names)}.{missing}"

    def _cordon_message(self) -> str:
        cordoned = [node for node in self._named if node in self._index.cordoned]
        names = listed(self._index.nodes[node].name for node in cordoned)
        return f"{nodes_that(len(cordoned), 'is', 'are')} cordoned: {names}."

    def _taint_message(self) -> str:
        counts: Counter[Taint] = Counter()
        for code, number in Counter(map(self._index.taints.codes.__getitem__, self._uncordoned)).items():
            counts.update(dict.fromkeys(self._taints[code], number))
        # The taints of the nodes that the pod selects come first, because a toleration would help there.
        useful = self.untolerated_taints() if len(counts) > 1 else {}
        taints = sorted(counts, key=lambda taint: (taint not in useful, -counts[taint], str(taint)))
        sentences = [
            f"{nodes_that(counts[taint], 'has', 'have')} the taint {taint}, which the pod does not tolerate."
            for taint in taints[:_TAINTS_NAMED]
        ]
        if len(taints) > _TAINTS_NAMED:
            sentences.append(f"It also does not tolerate {counted(len(taints) - _TAINTS_NAMED, 'other taint')}.")
        return " ".join(sentences)

    def _selector_sentences(self) -> Iterator[str]:
        index, rules, nodes = self._index, self._rules, self._tolerated
        for requirement in rules.labels:
            kept = index.meeting([requirement], nodes)
            if len(kept) < len(nodes):
                values = {value for value in index.labels[requirement.key] if value is not None}
                if requirement.values[0] in values:
                    subject = nodes_that(len(nodes) - len(kept), "lacks", "lack")
                    yield f"{subject} the label {requirement}, which the pod's node selector asks for."
                else:
                    others = f" The values that nodes have are {listed(values)}." if values else ""
                    yield f"No node has the label {requirement}, which the pod's node selector asks for.{others}"
            nodes = kept
        for selector, source in (
            (rules.added_affinity, "the node affinity that the scheduler's profile adds to every pod"),
            (rules.affinity, "the pod's node affinity"),
        ):
            if selector and len(kept := index.matching(selector, nodes)) < len(nodes):
                subject = nodes_that(len(nodes) - len(kept), "does not match", "do not match")
                if not kept and not index.matching(selector, index.everything):
                    subject = "No node matches"
                yield f"{subject} {source}: {str(selector) or 'it has no terms'}."
                nodes = kept
        if not self.nodes and self.selected:
            yield f"{nodes_that(len(self.selected), 'that matches is', 'that match are')} cordoned or tainted."
