"""The ways to narrow a pod's node selection so that the node no longer matters to what its budgets are charged.

A decorator charges a pod by the labels of its node. So the nodes are grouped by the labels that the decorators read,
and the pod is decorated once for each group.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.constraints import NodeRequirement, NodeSelector, NodeSelectorTerm
from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from noderesources.engine.records import GPU_MODEL
from noderesources.engine.scheduling.simulation import NodeSimulation

Charge = dict[tuple[str, str], int]
"""What one pod takes of each cap, by quota and resource."""
ChargeOf = Callable[[Pod, Mapping[str, str]], Charge]
"""The charge of a pod on a node with these labels."""
_Keys = tuple[str, ...]
_Values = tuple[str | None, ...]


class NodeGroup(Struct, frozen=True):
    """Nodes that are large enough for a pod, and that agree on some labels."""

    labels: dict[str, str | None]
    """None stands for a label that they lack."""
    nodes: list[int]
    usable: bool
    """False if they are all cordoned, or have a taint that the pod does not tolerate."""
    preference: int
    """The weight of the pod's preferred node affinity that they can meet."""


class NodeChoice(Struct, frozen=True):
    pod: Pod
    """The pod once it is narrowed to the group."""
    group: NodeGroup
    charge: Charge

    @property
    def model(self) -> str | None:
        """Empty for nodes without a GPU model, and None if the model does not matter."""
        labels = self.group.labels
        return (labels[GPU_MODEL] or "") if GPU_MODEL in labels else None


def additions(pod: Pod, labels: Mapping[str, str | None]) -> tuple[dict[str, str], tuple[str, ...]]:
    """What the node selector must gain, and the labels that the node affinity must rule out."""
    selector = {key: value for key, value in labels.items() if value is not None and key not in pod.node_selector}
    terms = list(filter(_has_rules, pod.node_affinity.node_selector_terms if pod.node_affinity else ()))
    absent = tuple(
        key
        for key, value in labels.items()
        if value is None and not (terms and all(_lacks(key) in term.match_expressions for term in terms))
    )
    return selector, absent


def narrowed(pod: Pod, selector: Mapping[str, str], absent: tuple[str, ...]) -> Pod:
    """Kubernetes allows exactly these edits of a gated pod."""
    affinity = NodeSelector(_terms_with(pod, tuple(map(_lacks, absent)))) if absent else pod.node_affinity
    return replace(pod, node_selector={**pod.node_selector, **selector}, node_affinity=affinity)


def on_any_of(pod: Pod, choices: list[NodeChoice]) -> Pod:
    """The pod, kept to the nodes of these choices."""
    if len(choices) == 1:
        return choices[0].pod
    terms = (term for choice in choices for term in _terms_with(pod, _requirements(choice.group.labels)))
    return replace(pod, node_affinity=NodeSelector(tuple(terms)))


def _terms_with(pod: Pod, added: tuple[NodeRequirement, ...]) -> tuple[NodeSelectorTerm, ...]:
    """The terms of the pod's required node affinity, each with these requirements too."""
    if not (terms := pod.node_affinity and pod.node_affinity.node_selector_terms):
        return (NodeSelectorTerm(match_expressions=added),)
    return tuple(
        replace(term, match_expressions=term.match_expressions + added) if _has_rules(term) else term for term in terms
    )


def _has_rules(term: NodeSelectorTerm) -> bool:
    """An empty term matches no node. Adding to it would widen the selection, which the API server refuses."""
    return bool(term.match_expressions or term.match_fields)


def _requirements(labels: Mapping[str, str | None]) -> tuple[NodeRequirement, ...]:
    return tuple(
        _lacks(key) if value is None else NodeRequirement(key, "In", (value,)) for key, value in labels.items()
    )


def _lacks(key: str) -> NodeRequirement:
    return NodeRequirement(key, "DoesNotExist")


class _WatchedLabels(Mapping[str, str]):
    """A node's labels, which add to `read` the keys that are asked for."""

    def __init__(self, labels: Mapping[str, str], read: set[str]) -> None:
        self._labels, self._read = labels, read

    def __getitem__(self, key: str) -> str:
        self._read.add(key)
        return self._labels[key]

    def __iter__(self) -> Iterator[str]:
        self._read.update(self._labels)
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)


class NodeChoices:
    def __init__(self, simulation: NodeSimulation, charge_of: ChargeOf) -> None:
        self._simulation, self._index, self._charge_of = simulation, simulation.snapshot.index, charge_of
        self._read: set[str] = set()
        self._examples: dict[_Keys, dict[_Values, int]] = {}
        self._groups: dict[object, list[NodeGroup]] = {}

    def of(self, pod: Pod, by_model: bool) -> list[NodeChoice]:
        """One for each group that the pod could run in. `by_model` tells models apart even if they cost the same."""
        keys, charges = self._charges(pod, (GPU_MODEL,) if by_model else ())
        return [
            NodeChoice(narrowed(pod, *additions(pod, group.labels)), group, charges[tuple(group.labels.values())])
            for group in self._groups_of(pod, keys)
        ]

    def _charges(self, pod: Pod, kept: _Keys) -> tuple[_Keys, dict[_Values, Charge]]:
        """The labels that matter, and the charge for each combination of their values that some node has."""
        self._read.update(kept)
        while True:
            keys = tuple(sorted(self._read))
            charges = {values: self._charge_on(pod, node) for values, node in self._examples_of(keys).items()}
            if len(keys) == len(self._read):
                break
        # A label that follows from the others is dropped. A narrow one, such as a hostname, is the first to go.
        breadth = {key: len({values[at] for values in charges}) for at, key in enumerate(keys) if key not in kept}
        for key in sorted(breadth, key=lambda key: (key != GPU_MODEL, -breadth[key])):
            at, merged = keys.index(key), dict[_Values, Charge]()
            if all(merged.setdefault(old[:at] + old[at + 1 :], one) == one for old, one in charges.items()):
                keys, charges = keys[:at] + keys[at + 1 :], merged
        return keys, charges

    def _charge_on(self, pod: Pod, position: int) -> Charge:
        node = self._index.nodes[position]
        return self._charge_of(replace(pod, node=node.name), _WatchedLabels(node.labels, self._read))

    def _examples_of(self, keys: _Keys) -> dict[_Values, int]:
        """One node for each combination. A decorator may read nothing of a node without labels, so those come last."""
        if keys not in self._examples:
            nodes = self._index.nodes
            self._examples[keys] = {
                values: next((member for member in members if nodes[member].labels), members[0])
                for values, members in self._by_values(keys, self._index.everything).items()
            }
        return self._examples[keys]

    def _by_values(self, keys: _Keys, nodes: Iterable[int]) -> dict[_Values, list[int]]:
        columns = [self._index.labels[key] for key in keys]
        return grouped((tuple(column[node] for column in columns), node) for node in nodes)

    def _groups_of(self, pod: Pod, keys: _Keys) -> list[NodeGroup]:
        large, eligible = self._simulation.large_enough(pod)
        if (key := (large, eligible, pod.preferred_nodes, keys)) not in self._groups:
            self._groups[key] = [
                NodeGroup(
                    dict(zip(keys, values, strict=True)),
                    nodes,
                    not eligible.isdisjoint(nodes),
                    self._preference(pod, nodes),
                )
                for values, nodes in self._by_values(keys, large).items()
            ]
        return self._groups[key]

    def _preference(self, pod: Pod, nodes: list[int]) -> int:
        met = (term for term in pod.preferred_nodes if self._index.matching(NodeSelector((term.preference,)), nodes))
        return sum(term.weight for term in met)
