"""Places pods on a snapshot's nodes as the scheduler would, without changing the snapshot."""

import json
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.nodes import Taint
from koordui.core.pods import Pod
from koordui.core.resources import Resources
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling import funnel, kubelet
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from noderesources.engine.scheduling.diagnosis import NodeDiagnosis
from noderesources.engine.scheduling.filters import FilterPlugin, kept_by, rejected
from noderesources.engine.scheduling.needs import PodNeeds, needs_of, profile_of
from noderesources.engine.scheduling.node_info import (
    RESERVATION_ALLOCATED,
    NodeInfo,
    PodUsage,
    ReservationAllocated,
    usage_of,
)
from noderesources.engine.scheduling.node_table import EditableTable
from noderesources.engine.scheduling.pod_fit import PodFit
from noderesources.engine.scheduling.preemptible import Evicted, candidate_nodes, ranked_candidates
from noderesources.engine.scheduling.reservations import Hold
from noderesources.engine.scheduling.search import NodeSearch
from noderesources.engine.scheduling.snapshot import NodeSnapshot
from noderesources.engine.scheduling.topology import PodEvent, Topology
from noderesources.engine.scheduling.unchecked import unchecked

T = TypeVar("T")


class Assignment(Struct, frozen=True):
    node: str
    usage: PodUsage

    @property
    def annotations(self) -> dict[str, str]:
        """What the scheduler would write on the pod."""
        annotations = {}
        if self.usage.devices:
            annotations[DEVICE_ALLOCATED] = self.usage.devices.annotation()
        if taken := self.usage.reservation:
            annotations[RESERVATION_ALLOCATED] = json.dumps({"name": taken.name, "uid": taken.uid})
        return annotations


class FreeRoom(Struct, frozen=True):
    """One resource on the nodes that a pod may use."""

    most: int
    """The most that one node has free."""
    total: int
    largest: int
    """The most that one node could have free, with no pods on it. See `ResourceFilter.nodes_to_measure`."""


class _Prepared(Struct, frozen=True):
    pod: Pod
    """It keeps the pod alive, so that no other takes its id."""
    fit: PodFit
    topology: list[FilterPlugin]


class _Edit(Struct, frozen=True):
    node: int
    before: NodeInfo
    events: list[PodEvent]
    evicted: Sequence[Pod]
    """The existing pods that the edit evicted or restored."""


class NodeSimulation:
    """It belongs to one thread. A pod whose scheduler is no profile of the snapshot gets kube-scheduler's filters."""

    def __init__(self, snapshot: NodeSnapshot) -> None:
        self.snapshot = snapshot
        self._topology = Topology(snapshot)
        self._prepared: dict[int, _Prepared] = {}
        self._fits: dict[tuple[str, PodNeeds], PodFit] = {}
        self._searches: dict[PodFit, NodeSearch] = {}
        self._large_enough: dict[PodFit, tuple[int, ...]] = {}
        self._edits: list[_Edit] = []
        self._existing: dict[str, list[Pod]] = {}
        self._evicted: dict[str, Pod] = {}
        self._usages: dict[str, PodUsage] = {}
        self._found: dict[Hashable, object] = {}
        self._found_after: _Edit | None = None

    @cached_property
    def _table(self) -> EditableTable:
        return EditableTable(self.snapshot.table)

    def _prepare(self, pod: Pod) -> _Prepared:
        if id(pod) not in self._prepared:
            profile = profile_of(pod, self.snapshot)
            needs = needs_of(pod, profile, self.snapshot)
            if not (fit := self._fits.get((profile.name, needs))):
                fit = self._fits[profile.name, needs] = PodFit(self.snapshot, self._table, profile, needs)
            self._prepared[id(pod)] = _Prepared(pod, fit, self._topology.filters(pod, fit))
        return self._prepared[id(pod)]

    def _names(self, nodes: list[int]) -> list[str]:
        records = self.snapshot.index.nodes
        return [records[node].name for node in nodes]

    def place(self, pod: Pod) -> Assignment | None:
        """Picks a node and assumes the pod on it. The same Pod may be placed many times, once for each replica."""
        if pod.nominated_node and (assignment := self.place_on(pod, pod.nominated_node)):
            return assignment
        prepared = self._prepare(pod)
        node = self._best_node(prepared)
        return None if node is None else self._assume(prepared, node)

    def can_place(self, pod: Pod) -> bool:
        """Whether any node takes the pod. It is much quicker than `feasible_nodes` or `diagnose`."""
        return self._best_node(self._prepare(pod)) is not None

    def best_node(self, pod: Pod) -> str:
        """The node that the scheduler prefers for the pod. Empty if none takes it."""
        node = self._best_node(self._prepare(pod))
        return "" if node is None else self.snapshot.index.nodes[node].name

    def _best_node(self, prepared: _Prepared) -> int | None:
        if prepared.fit not in self._searches:
            self._searches[prepared.fit] = NodeSearch(prepared.fit, self._topology.events)
        return self._searches[prepared.fit].best(prepared.topology)

    def place_on(self, pod: Pod, node: str) -> Assignment | None:
        return self._assume(self._prepare(pod), self.snapshot.index.positions[node]) if self.fits(pod, node) else None

    def place_as_named(self, pod: Pod) -> Assignment | None:
        """Assumes a pod that has a nodeName on that node, if the kubelet admits it."""
        if self.kubelet_rejection(pod):
            return None
        node, needs = self.snapshot.index.positions[pod.node], self._prepare(pod).fit.needs
        usage = PodUsage(dict(needs.request), needs.ports)
        self._edit(node, self._table.infos[node].with_pod(usage, needs.load), [pod], 1)
        return Assignment(pod.node, usage)

    def kubelet_rejection(self, pod: Pod) -> kubelet.KubeletRejection | None:
        node = self.snapshot.index.positions.get(pod.node)
        return kubelet.rejection(pod, None if node is None else self._table.infos[node], self.snapshot)

    def fits(self, pod: Pod, node: str) -> bool:
        prepared, position = self._prepare(pod), self.snapshot.index.positions.get(node, -1)
        if position not in prepared.fit.eligibility.members:
            return False
        return bool(kept_by(prepared.topology, kept_by(prepared.fit.filters, [position])))

    def feasible_nodes(self, pod: Pod) -> list[str]:
        """The nodes that the pod fits now, by name."""
        prepared = self._prepare(pod)
        return self._names(kept_by([*prepared.topology, *prepared.fit.filters], prepared.fit.eligibility.nodes))

    def eligible_nodes(self, pod: Pod) -> list[str]:
        """The nodes that pass the cordon, taint and selector filters, by name."""
        return self._names(self._prepare(pod).fit.eligibility.nodes)

    def large_enough(self, pod: Pod) -> tuple[tuple[int, ...], frozenset[int]]:
        """The positions of the selected nodes that would hold the pod if they were empty, and of the eligible ones."""
        fit = self._prepare(pod).fit
        if fit not in self._large_enough:
            self._large_enough[fit] = tuple(funnel.large_enough(fit, fit.eligibility.selected))
        return self._large_enough[fit], fit.eligibility.members

    def diagnose(self, pod: Pod, nodes: Collection[str] | None = None) -> NodeDiagnosis:
        """`nodes` restricts the funnel to those nodes."""
        prepared = self._prepare(pod)
        if nodes is None:
            return self._shared(prepared, "diagnosis", lambda: funnel.diagnose(prepared.fit, prepared.topology))
        return funnel.diagnose(prepared.fit, prepared.topology, self.snapshot.index.find(nodes))

    def _shared(self, prepared: _Prepared, question: Hashable, search: Callable[[], T]) -> T:
        """A search through all the nodes. Pods with equal needs share its result for as long as no node changes."""
        if any(found.applies for found in prepared.topology):
            return search()
        if (last := self._edits[-1] if self._edits else None) is not self._found_after:
            self._found, self._found_after = {}, last
        if (key := (prepared.fit, question)) not in self._found:
            self._found[key] = search()
        return cast(T, self._found[key])

    def unchecked(self, pod: Pod) -> list[str]:
        """What the pod's start depends on and koordui does not model."""
        return unchecked(pod, self._prepare(pod).fit)

    def requires_single_use_reservation(self, pod: Pod) -> bool:
        """Until it has seen the first pod bound, the scheduler lets more such pods use a Reservation meant for one."""
        needs = self._prepare(pod).fit.needs
        return needs.requires_reservation and any(
            record.allocate_once and record.name in needs.reservations for record in self.snapshot.reservations
        )

    def free_room(self, pod: Pod, resource: str) -> FreeRoom:
        fit = self._prepare(pod).fit
        nodes = fit.eligibility.nodes
        free = [amount for amount in fit.resources.free(resource, nodes) if amount > 0]
        sizes = fit.resources.sizes(resource, fit.resources.nodes_to_measure())
        return FreeRoom(max(free, default=0), sum(free), max(sizes, default=0))

    def missing(self, pod: Pod, node: str) -> Resources:
        """How much more of each resource the node would need free for the pod."""
        resources, position = self._prepare(pod).fit.resources, [self.snapshot.index.positions[node]]
        short = ((name, amount - next(resources.free(name, position))) for name, amount in resources.request.items())
        return {name: amount for name, amount in short if amount > 0}

    def lacks_devices(self, pod: Pod, node: str) -> bool:
        filters = [found for found in self._prepare(pod).fit.filters if found.code == "devices"]
        return not kept_by(filters, [self.snapshot.index.positions[node]])

    def taken(self, resource: str) -> int:
        """What pods and Reservations have of a resource, on all the nodes that are not cordoned."""
        return self._table.taken(resource, self.snapshot.index.cordoned)

    def untolerated_taints(self, pod: Pod) -> dict[Taint, list[str]]:
        """Each taint that keeps the pod from uncordoned nodes that it selects, with those nodes, most first."""
        taints = self._prepare(pod).fit.eligibility.untolerated_taints()
        return {taint: self._names(taints[taint]) for taint in sorted(taints, key=lambda taint: -len(taints[taint]))}

    def _assume(self, prepared: _Prepared, node: int) -> Assignment:
        fit, info = prepared.fit, self._table.infos[node]
        hold = fit.nominated_hold(node)
        usage = PodUsage(
            fit.request,
            fit.needs.ports,
            fit.pinned_cpu(node) if node in self.snapshot.cpu_ratios else 0,
            (fit.devices.allocation(node, hold) or None) if fit.devices else None,
            ReservationAllocated(hold.reservation.name, hold.reservation.uid) if hold else None,
        )
        self._edit(node, info.with_pod(usage, fit.needs.load), [prepared.pod], 1)
        return Assignment(info.node.name, usage)

    def _edit(self, node: int, info: NodeInfo, pods: Sequence[Pod], sign: int, existing: bool = False) -> None:
        table, events = self._table, [(pod, node, sign) for pod in pods]
        self._edits.append(_Edit(node, table.infos[node], events, pods if existing else ()))
        holds = table.holds.get(node)
        table[node] = info
        if holds is not None:
            events.extend(_reserve_pod_events(holds, table.holds[node], node))
        self._topology.record(events)

    def checkpoint(self) -> int:
        return len(self._edits)

    def rollback(self, checkpoint: int) -> None:
        """Undoes every placement, eviction and restoration since the checkpoint."""
        earliest: dict[int, NodeInfo] = {}
        while len(self._edits) > checkpoint:
            edit = self._edits.pop()
            earliest[edit.node] = edit.before
            self._topology.record([(pod, node, -sign) for pod, node, sign in reversed(edit.events)])
            for pod in edit.evicted:
                if not self._evicted.pop(key := pod.key, None):
                    self._evicted[key] = pod
        for node, info in earliest.items():
            self._table[node] = info

    def pods_on(self, names: Collection[str]) -> Mapping[str, list[Pod]]:
        """The existing pods that are not evicted. It makes one lookup for all the names, and remembers the result."""
        if missing := [name for name in names if name not in self._existing]:
            found = self.snapshot.pods.on_nodes(missing)
            self._existing.update((name, found.get(name, [])) for name in missing)
        return {name: [pod for pod in self._existing[name] if pod.key not in self._evicted] for name in names}

    def evict(self, *pods: Pod) -> None:
        """Existing pods leave their nodes. Nothing happens to one that already has, or is on none of these nodes."""
        for name, together in groupby(pods, attrgetter("node")):
            if (node := self.snapshot.index.positions.get(name)) is None:
                continue
            info = self._table.infos[node]
            leaving = {key: pod for pod in together if (key := pod.key) not in self._evicted and not pod.finished}
            for key, pod in leaving.items():
                if key not in self._usages:
                    self._usages[key] = usage_of(pod, info.node, self.snapshot.config)
            if leaving:
                self._evicted |= leaving
                without = info.without_pods([self._usages[key] for key in leaving])
                self._edit(node, without, list(leaving.values()), -1, existing=True)

    def restore(self, pod: Pod) -> None:
        """Undoes `evict`."""
        if self._evicted.pop(key := pod.key, None):
            node = self.snapshot.index.positions[pod.node]
            self._edit(node, self._table.infos[node].with_pod(self._usages[key]), [pod], 1, existing=True)

    def forget_load(self, node: str) -> None:
        """Lets the node pass the load filter. `evict` leaves its load as it is, since what a pod uses is not known."""
        position = self.snapshot.index.positions[node]
        self._edit(position, replace(self._table.infos[position], load=None), [Pod("", "")], -1)

    def hold_room(self, pod: Pod) -> None:
        """A pending pod takes its request and ports on its nominated node. It adds no load and takes no cards."""
        self._edit_nominated(pod, 1)

    def release_room(self, pod: Pod) -> None:
        """Undoes `hold_room`."""
        self._edit_nominated(pod, -1)

    def _edit_nominated(self, pod: Pod, sign: int) -> None:
        if (node := self.snapshot.index.positions.get(pod.nominated_node)) is not None:
            info = self._table.infos[node]
            usage = usage_of(pod, info.node, self.snapshot.config)
            usage = PodUsage(usage.request, usage.ports)
            # The event has a pod that no selector finds, because a nominated pod is in no topology domain.
            self._edit(node, info.with_pod(usage) if sign > 0 else info.without_pods([usage]), [Pod("", "")], sign)

    def preemption_candidates(self, pod: Pod) -> list[str]:
        """The nodes that have pods of lower priority, and whose resources would suffice if those left.

        It leaves out those that fail for a reason that no eviction there can change, such as their load.
        It reads only the sums, so check each with `evict` and `fits`. The nodes whose victims have the lowest priority
        come first, and among them those that lack the least.
        """
        prepared, priority = self._prepare(pod), priority_of(pod, self.snapshot.config)

        def search() -> list[str]:
            return self._names(ranked_candidates(prepared.fit, prepared.topology, priority, self._gone()))

        return self._shared(prepared, ("preemption", priority), search)

    def nomination_candidates(self, pod: Pod) -> list[str]:
        """By name, the `feasible_nodes`, and the `preemption_candidates` if the pods that a label protects stay."""
        prepared, priority = self._prepare(pod), priority_of(pod, self.snapshot.config)
        fit, topology, fits_somewhere = prepared.fit, prepared.topology, self.can_place(pod)

        def search() -> list[str]:
            nodes = candidate_nodes(fit, topology, priority, self._gone(), spare_protected=True)
            others = rejected(fit.eligibility.nodes, nodes) if fits_somewhere else []
            return self._names(sorted(nodes + kept_by([*topology, *fit.filters], others)))

        return self._shared(prepared, ("nomination", priority), search)

    def _gone(self) -> Evicted:
        return [(pod, self._usages[key].request) for key, pod in self._evicted.items()]


def _reserve_pod_events(before: list[Hold], after: list[Hold], node: int) -> Iterator[PodEvent]:
    """A Reservation with ``allocateOnce`` leaves its node when a pod takes it."""
    old, new = ({hold.reservation.name: hold.reservation.pod for hold in holds} for holds in (before, after))
    yield from ((pod, node, -1) for name, pod in old.items() if name not in new)
    yield from ((pod, node, 1) for name, pod in new.items() if name not in old)
