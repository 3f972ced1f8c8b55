"""Everything that the scheduler knows about the nodes at one moment."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Protocol

import msgspec
from msgspec import Struct

from koordui.core.constraints import PodAffinityTerm
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.namespaces import NAMESPACE_NAME_LABEL
from koordui.core.nodes import RESERVATION, Node
from koordui.core.pods import Pod
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY
from koordui.core.scheduler_profiles import SchedulerProfile
from noderesources.engine.cpu_pinning import NODE_BIND_POLICY, PINNING_POLICIES
from noderesources.engine.records import Device, NodeMetric
from noderesources.engine.scheduling.eligibility import Eligibility, NodeIndex, NodeRules
from noderesources.engine.scheduling.load import Room, load_room
from noderesources.engine.scheduling.node_info import NodeInfo, build_node_info, cpu_ratio
from noderesources.engine.scheduling.node_table import Lazy, NodeTable
from noderesources.engine.scheduling.reservations import ReservationRecord

NUMA_POLICY = "node.koordinator.sh/numa-topology-policy"
DERIVED_FROM = {BATCH_CPU: "cpu", MID_CPU: "cpu", BATCH_MEMORY: "memory", MID_MEMORY: "memory"}


class PodLookup(Protocol):
    """Finds bound, unfinished pods. The server answers from its database, so ask seldom and narrowly."""

    def on_nodes(self, names: Collection[str]) -> Mapping[str, list[Pod]]:
        """A node without pods may be missing from the result."""

    def in_namespaces(self, namespaces: Collection[str] | None, mentioning: str = "") -> Iterable[Pod]:
        """None means all. `mentioning` narrows to pods with this label or annotation value, but others may come too."""


class PodIndex:
    """A `PodLookup` over pods in memory. It leaves out those that have no node or have finished."""

    def __init__(self, pods: Iterable[Pod]) -> None:
        self._pods = [pod for pod in pods if pod.node and not pod.finished]
        self._by_node = grouped((pod.node, pod) for pod in self._pods)
        self._by_namespace = grouped((pod.namespace, pod) for pod in self._pods)

    def on_nodes(self, names: Collection[str]) -> Mapping[str, list[Pod]]:
        return {name: self._by_node.get(name, []) for name in names}

    def in_namespaces(self, namespaces: Collection[str] | None, mentioning: str = "") -> Iterable[Pod]:
        if namespaces is None:
            return self._pods
        return [pod for namespace in sorted({*namespaces}) for pod in self._by_namespace.get(namespace, ())]


class AntiAffinity(Struct, frozen=True):
    """A required anti-affinity term of pods that have a node."""

    term: PodAffinityTerm
    pods: Counter[str]
    """For each value of the topology key, how many pods have the term."""


class NodeSnapshot:
    """It is immutable and shared between threads. Its indexes are made when they are first read."""

    def __init__(
        self,
        infos: Iterable[NodeInfo],
        reservations: Iterable[ReservationRecord],
        pods: PodLookup,
        namespace_labels: Mapping[str, Mapping[str, str]],
        profiles: Mapping[str, SchedulerProfile],
        config: KoordinatorConfig,
        now: float,
        similar: "NodeSnapshot | None" = None,
    ) -> None:
        """`similar` only saves time: what it knows of labels and taints is kept if those are all the same."""
        self.infos: Mapping[str, NodeInfo] = {info.node.name: info for info in infos}
        self.reservations = [record for record in reservations if record.is_active(now) and record.node in self.infos]
        self.pods, self.namespace_labels, self.profiles = pods, namespace_labels, profiles
        self.config, self.now = config, now
        self._selected: dict[bytes, list[Pod]] = {}
        if similar and similar.index.describes(self._nodes()):
            self.index, self.eligibility = similar.index, similar.eligibility

    def _nodes(self) -> list[Node]:
        return [self.infos[name].node for name in sorted(self.infos)]

    def with_nodes(self, nodes: Iterable[Node]) -> "NodeSnapshot":
        """The same pods on edited Nodes. Other nodes stay as they are, and a Node with a new name is added empty."""
        edited = {node.name: self.infos.get(node.name, NodeInfo(node)).with_node(node) for node in nodes}
        infos = {**self.infos, **edited}.values()
        return NodeSnapshot(
            infos, self.reservations, self.pods, self.namespace_labels, self.profiles, self.config, self.now, self
        )

    @cached_property
    def index(self) -> NodeIndex:
        return NodeIndex(self._nodes())

    @cached_property
    def table(self) -> NodeTable:
        ordered = sorted(self.reservations, key=lambda record: record.name)
        reservations = grouped((self.index.positions[record.node], record) for record in ordered)
        return NodeTable([self.infos[node.name] for node in self.index.nodes], reservations)

    @cached_property
    def cpu_ratios(self) -> dict[int, float]:
        """The ratio of each node whose cpu is amplified."""
        annotated = ((position, node) for position, node in enumerate(self.index.nodes) if node.annotations)
        return {position: ratio for position, node in annotated if (ratio := cpu_ratio(node)) > 1}

    @cached_property
    def pinning_nodes(self) -> frozenset[int]:
        """The nodes on which the scheduler pins the cores of every pod."""
        return self._labelled(NODE_BIND_POLICY, PINNING_POLICIES)

    @cached_property
    def numa_nodes(self) -> frozenset[int]:
        """The nodes whose label makes the scheduler fit each pod into NUMA nodes."""
        return self._labelled(NUMA_POLICY, ("BestEffort", "Restricted", "SingleNUMANode"))

    def _labelled(self, key: str, values: tuple[str, ...]) -> frozenset[int]:
        return frozenset(node for node, value in enumerate(self.index.labels[key]) if value and value in values)

    @cached_property
    def trimmed_nodes(self) -> frozenset[int]:
        """The nodes whose annotation reserves some of their allocatable."""
        return frozenset(position for position, node in enumerate(self.index.nodes) if RESERVATION in node.annotations)

    @cached_property
    def has_metrics(self) -> bool:
        return any(info.load for info in self.infos.values())

    @cached_property
    def reserve_pods(self) -> list[Pod]:
        """The pods that stand for Reservations. Pod affinity and topology spread count them like any other."""
        return [hold.reservation.pod for holds in self.table.holds.values() for hold in holds]

    @cached_property
    def anti_affinity(self) -> Mapping[bytes, AntiAffinity]:
        """By the JSON of the term."""
        terms = [(info.node, *entry) for info in self.infos.values() for entry in info.anti_affinity]
        terms += [(self.infos[pod.node].node, term, 1) for pod in self.reserve_pods for term in pod.pod_anti_affinity]
        found: dict[bytes, AntiAffinity] = {}
        for node, term, pods in terms:
            if (domain := node.labels.get(term.topology_key)) is not None:
                if (key := msgspec.json.encode(term)) not in found:
                    found[key] = AntiAffinity(term, Counter())
                found[key].pods[domain] += pods
        return found

    @cached_property
    def anti_affinity_by_namespace(self) -> Mapping[str | None, list[bytes]]:
        """The keys of `anti_affinity` by the namespaces that they name. Those that select namespaces are under None."""
        return grouped(
            (namespace, key)
            for key, entry in self.anti_affinity.items()
            for namespace in ({*entry.term.namespaces} if entry.term.namespace_selector is None else {None})
        )

    @cached_property
    def _priority_groups(self) -> set[tuple[int, bool]]:
        return {(group.priority, group.protected) for info in self.infos.values() for group in info.priorities}

    @cached_property
    def priorities(self) -> list[int]:
        """The priorities that bound pods have, in ascending order."""
        return sorted({priority for priority, _ in self._priority_groups})

    @cached_property
    def lowest_preemptible_priority(self) -> int | None:
        """The lowest priority of the bound pods that no label protects."""
        return min((priority for priority, protected in self._priority_groups if not protected), default=None)

    @property
    def allocatable(self) -> Mapping[str, list[int]]:
        return self.table.allocatable

    @cached_property
    def ceilings(self) -> Mapping[str, list[int]]:
        return Lazy(partial(_ceilings, self.table.infos))

    @cached_property
    def eligibility(self) -> Callable[[NodeRules], Eligibility]:
        return lru_cache(maxsize=64)(partial(Eligibility, self.index, tried=self.index.everything))

    @cached_property
    def preemptible(self) -> Callable[[str, int, bool], list[int]]:
        return lru_cache(maxsize=64)(partial(_preemptible, self.table.infos))

    @cached_property
    def load_rooms(self) -> Mapping[tuple[str, bool, bool], Mapping[int, Room]]:
        """By a profile's name, `prod` and `idle`, the `load_room` of each node as it is in the snapshot."""
        infos, profiles, now = self.table.infos, self.profiles, self.now

        def column(key: tuple[str, bool, bool]) -> Mapping[int, Room]:
            profile, prod, idle = profiles[key[0]], *key[1:]
            return Lazy(lambda node: load_room(infos[node].load, prod, profile, now, idle))

        return Lazy(column)

    def selects(self, term: PodAffinityTerm, pod: Pod) -> bool:
        if term.namespace_selector is None:
            return pod.namespace in term.namespaces and term.matches(pod.namespace, pod.labels, {})
        return term.matches(pod.namespace, pod.labels, self._labels_of(pod.namespace))

    def _labels_of(self, namespace: str) -> Mapping[str, str]:
        return {NAMESPACE_NAME_LABEL: namespace, **self.namespace_labels.get(namespace, {})}

    def selected_by(self, term: PodAffinityTerm) -> list[Pod]:
        """The bound pods that the term selects, and the pods that stand for Reservations."""
        if (selector := term.label_selector) is None:
            return []
        if (key := msgspec.json.encode((selector, term.namespaces, term.namespace_selector))) not in self._selected:
            single = (
                item.values[0] for item in selector.match_expressions if item.operator == "In" and len(item.values) == 1
            )
            mentioning = max((*selector.match_labels.values(), *single), key=len, default="")
            candidates = self.pods.in_namespaces(self._namespaces_of(term), mentioning)
            self._selected[key] = [
                pod for pod in (*candidates, *self.reserve_pods) if pod.node in self.infos and self.selects(term, pod)
            ]
        return self._selected[key]

    def _namespaces_of(self, term: PodAffinityTerm) -> Collection[str] | None:
        if (selector := term.namespace_selector) is None:
            return term.namespaces
        if selector.matches({}) or NAMESPACE_NAME_LABEL in selector.label_keys:
            return None  # It can select a namespace whose labels koordui does not have.
        return {*term.namespaces, *(name for name, labels in self.namespace_labels.items() if selector.matches(labels))}


def _ceilings(infos: list[NodeInfo], resource: str) -> list[int]:
    """A batch or mid resource grows as the node's pods use less, but never beyond the node's own cpu or memory."""
    source, limits = DERIVED_FROM[resource], (info.node.allocatable for info in infos)
    scale = 1000 if source == "cpu" else 1
    return [max(own[resource], own.get(source, 0) * scale) if resource in own else 0 for own in limits]


def _preemptible(infos: list[NodeInfo], resource: str, up_to: int, spare_protected: bool) -> list[int]:
    """For each node, what its pods with at most this priority request. Do not modify the result."""
    column = [0] * len(infos)
    for node, info in enumerate(infos):
        for group in info.priorities:
            if group.priority > up_to:
                break
            if not (spare_protected and group.protected):
                column[node] += group.requested.get(resource, 0)
    return column


def snapshot_from(
    nodes: Iterable[Node],
    pods: Iterable[Pod],
    devices: Mapping[str, Device],
    metrics: Mapping[str, NodeMetric],
    reservations: Iterable[ReservationRecord],
    namespace_labels: Mapping[str, Mapping[str, str]],
    profiles: Mapping[str, SchedulerProfile],
    config: KoordinatorConfig,
    now: float,
) -> NodeSnapshot:
    """A snapshot of records in memory. `pods` may include pending and finished ones."""
    index, by_name = PodIndex(pods), {node.name: node for node in nodes}
    infos = [
        build_node_info(by_name[name], bound, devices.get(name), metrics.get(name), config, profiles, now)
        for name, bound in index.on_nodes(by_name).items()
    ]
    return NodeSnapshot(infos, reservations, index, namespace_labels, profiles, config, now)
