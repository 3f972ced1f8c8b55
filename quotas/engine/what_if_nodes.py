"""Takes nodes out of the start engine's inputs, or adds copies of a node, with what that does to their pods."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.constraints import CORDON, untolerated
from koordui.core.grouping import grouped
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem
from koordui.core.selectors import parse_selector
from koordui.core.wording import listed
from noderesources.engine.scheduling.devices import allocation_of
from noderesources.engine.scheduling.eligibility import tolerations_of
from noderesources.engine.scheduling.load import NodeLoad
from noderesources.engine.scheduling.node_info import NodeInfo, build_node_info
from noderesources.engine.scheduling.snapshot import NodeSnapshot, PodLookup
from quotas.engine.demand import Demand, DemandKey, PodSelection, demand_key, demand_of, is_counted, merge_demand
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.settling import is_replaced

_HOSTNAME = "kubernetes.io/hostname"
_PASSING_TAINTS = ("node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler", "DeletionCandidateOfClusterAutoscaler")
"""The keys that start like this say what state one node is in, and so are not copied."""


class NodeEdits(Struct, frozen=True):
    """Nodes that change, each with all the pods that it then has."""

    infos: dict[str, NodeInfo | None] = {}
    """None for a node that is deleted."""
    pods: dict[str, list[Pod]] = {}
    gone: list[Pod] = []
    """The pods that leave their node."""
    created: list[Pod] = []
    """Their pending replacements, and the DaemonSet and static pods of new nodes."""

    def __or__(self, other: "NodeEdits") -> "NodeEdits":
        return NodeEdits(
            self.infos | other.infos, self.pods | other.pods, self.gone + other.gone, self.created + other.created
        )


def select_nodes(nodes: Mapping[str, Node], names: Iterable[str], selector: str, field: str) -> list[str]:
    """The named nodes, and those that match the selector. Raises Invalid, with problems about `field`."""
    chosen = set(names)
    if unknown := chosen - nodes.keys():
        raise Invalid([Problem("not_found", "", field, f"The cluster has no node named {listed(unknown)}.")])
    if selector.strip():
        try:
            requirements = parse_selector(selector)
        except ValueError as error:
            raise Invalid([Problem("invalid_selector", "", field, str(error))]) from None
        matching = {name for name, node in nodes.items() if all(one.matches(node.labels) for one in requirements)}
        if not (requirements and matching):
            raise Invalid([Problem("not_found", "", field, f"No node matches the selector {selector.strip()}.")])
        chosen |= matching
    return sorted(chosen)


def cordoned(node: Node) -> Node:
    return replace(node, cordoned=True, taints=tuple(dict.fromkeys((*node.taints, CORDON))))


def leaves_with_drain(pod: Pod, deleted: bool) -> bool:
    """``kubectl drain`` leaves DaemonSet and static pods running. They go only when the node is `deleted`."""
    return not pod.finished and (deleted or not pod.belongs_to_node)


def leaves_with_taint(pod: Pod, old: Node, new: Node) -> bool:
    """Whether the node gains a ``NoExecute`` taint that evicts the pod.

    The default tolerations last only five minutes, except those of DaemonSet and static pods.
    """
    tolerations = tolerations_of(pod) if pod.belongs_to_node else pod.tolerations
    gained = (taint for taint in new.taints if taint not in old.taints)
    return not pod.finished and bool(untolerated(gained, tolerations, ("NoExecute",)))


def taken_out(inputs: StartInputs, drained: Collection[str], deleted: Collection[str]) -> NodeEdits:
    """The `deleted` nodes are drained too."""
    snapshot, edits, names = inputs.nodes, NodeEdits(), sorted({*drained, *deleted})
    pods = snapshot.pods.on_nodes(names) if names else {}
    for name in names:
        info, leaving = (
            snapshot.infos[name],
            grouped((leaves_with_drain(pod, name in deleted), pod) for pod in pods.get(name, ())),
        )
        edits.pods[name] = staying = leaving.get(False, [])
        edits.infos[name] = None if name in deleted else _with_only(snapshot, info, cordoned(info.node), staying)
        edits.gone.extend(leaving.get(True, ()))
    edits.created.extend(inputs.replacement(pod) for pod in edits.gone if is_replaced(pod))
    return edits


def copies(snapshot: NodeSnapshot, like: str, number: int, taken: Collection[str] = ()) -> NodeEdits:
    """New nodes that are ready and idle, and run what every such node runs. They get none of the `taken` names."""
    model, edits = snapshot.infos[like], NodeEdits()
    daemons = [pod for pod in snapshot.pods.on_nodes([like]).get(like, ()) if pod.belongs_to_node and not pod.deleted]
    taints = tuple(taint for taint in model.node.taints if not taint.key.startswith(_PASSING_TAINTS))
    node = replace(model.node, uid="", ready=True, cordoned=False, deleting=False, taints=taints)
    info = replace(_with_only(snapshot, model, node, daemons), load=model.load and _idle(model.load, snapshot.now))
    names = (f"{like}-new-{index}" for index in count(1))
    for name in islice((name for name in names if name not in snapshot.infos and name not in taken), number):
        edits.infos[name] = replace(info, node=replace(info.node, name=name, labels=node.labels | {_HOSTNAME: name}))
        edits.pods[name] = [replace(pod, name=f"{pod.name}-{name}", uid="", node=name) for pod in daemons]
        edits.created.extend(edits.pods[name])
    return edits


def _idle(load: NodeLoad, now: float) -> NodeLoad:
    """It keeps the usage thresholds, which the estimates of new pods then count against."""
    profiles = tuple(replace(seen, usage=(0, 0), prod_usage=(0, 0), scored_usage=(0, 0)) for seen in load.profiles)
    return replace(load, updated=now, has_usage=True, profiles=profiles)


def _with_only(snapshot: NodeSnapshot, info: NodeInfo, node: Node, pods: list[Pod]) -> NodeInfo:
    devices = info.devices and info.devices.emptied()
    for pod in pods:
        devices = devices and devices.plus(allocation_of(pod.annotations))
    built = build_node_info(node, pods, None, None, snapshot.config, snapshot.profiles, snapshot.now)
    return replace(built, devices=devices, load=info.load)


def demand_changes(inputs: StartInputs, edits: NodeEdits) -> list[Demand]:
    """What the edits add to the sums of the pods."""
    return merge_demand(demand_of(pod, sign, inputs.quotas.config) for pod, sign in _counted(inputs, edits))


def _counted(inputs: StartInputs, edits: NodeEdits) -> Iterator[tuple[Pod, int]]:
    yield from ((pod, -1) for pod in edits.gone if is_counted(pod, inputs.quotas.config, inputs.now))
    yield from ((pod, 1) for pod in edits.created)


def with_edits(inputs: StartInputs, edits: NodeEdits, pending: Sequence[Pod]) -> StartInputs:
    """`pending` has every pod that is pending afterwards. The caller replaces `quotas`."""
    if not edits.infos:
        return inputs.with_pending(tuple(pending))
    old, on_edited = inputs.nodes, grouped((demand_key(pod), pod) for pods in edits.pods.values() for pod in pods)
    infos = filter(None, {**old.infos, **edits.infos}.values())
    pods = _EditedPods(old.pods, edits.pods)
    nodes = NodeSnapshot(infos, old.reservations, pods, old.namespace_labels, old.profiles, old.config, old.now)

    def fetch(keys: Sequence[DemandKey], selection: PodSelection) -> Iterator[Pod]:
        yield from (pod for pod in inputs.fetch(keys, selection) if pod.node not in edits.pods)
        yield from (pod for key in keys for pod in on_edited.get(key, ()))

    if enforcement := inputs.enforcement:
        demand = list(enforcement.demand)
        for pod, sign in _counted(inputs, edits):
            info = old.infos.get(pod.node) or nodes.infos.get(pod.node)
            decorated = enforcement.decorators.pod(pod, info.node.labels if info else None)
            demand.append(demand_of(decorated, sign, old.config))
        enforcement = replace(enforcement, demand=demand)
    return replace(inputs, nodes=nodes, fetch=fetch, enforcement=enforcement).with_pending(tuple(pending))


class _EditedPods:
    """A `PodLookup` in which some nodes have other pods."""

    def __init__(self, stored: PodLookup, edited: Mapping[str, list[Pod]]) -> None:
        self._stored, self._edited = stored, edited

    def on_nodes(self, names: Collection[str]) -> Mapping[str, list[Pod]]:
        stored = self._stored.on_nodes([name for name in names if name not in self._edited])
        return {**stored, **{name: self._edited[name] for name in names if name in self._edited}}

    def in_namespaces(self, namespaces: Collection[str] | None, mentioning: str = "") -> Iterator[Pod]:
        yield from (pod for pod in self._stored.in_namespaces(namespaces, mentioning) if pod.node not in self._edited)
        for pods in self._edited.values():
            yield from (pod for pod in pods if namespaces is None or pod.namespace in namespaces)
