"""The filters that look at one node and its pods: ports, resources, Reservations, load, pinned cores and devices.

A filter takes a list of nodes and returns those that pass. The same code thus serves one node and a whole cluster.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress

from koordui.core.constraints import HostPort
from koordui.core.quantity import UNIT, format_quantity, milli
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY
from koordui.core.scheduler_profiles import DEFAULT_PROFILE, SchedulerProfile
from koordui.core.units import by_importance, humanize, unit_of
from koordui.core.wording import counted
from noderesources.engine.cpu_pinning import amplified_cpu
from noderesources.engine.scheduling.device_requests import DEVICE_RESOURCES, DeviceRequest, describe
from noderesources.engine.scheduling.devices import DeviceAllocation, NodeDevices, allocate, can_allocate
from noderesources.engine.scheduling.diagnosis import FilterCode, FilterResult
from noderesources.engine.scheduling.eligibility import Eligibility, nodes_that
from noderesources.engine.scheduling.load import EXPIRED, exceeded_thresholds
from noderesources.engine.scheduling.needs import PodNeeds
from noderesources.engine.scheduling.node_info import PODS, NodeInfo
from noderesources.engine.scheduling.node_table import NodeTable
from noderesources.engine.scheduling.reservations import Hold, order_of
from noderesources.engine.scheduling.snapshot import NodeSnapshot

_DERIVED_FROM = {BATCH_CPU: "cpu", MID_CPU: "cpu", BATCH_MEMORY: "memory", MID_MEMORY: "memory"}


class NodeFilter(ABC):
    plugin: str
    code: FilterCode
    label: str

    @abstractmethod
    def keep(self, nodes: list[int]) -> list[int]:
        """The nodes that pass, in their order. It may be the same list."""

    @abstractmethod
    def explain(self, tried: list[int], kept: list[int]) -> str:
        """Why the other nodes are rejected. It is called only if there are some."""

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        """The resources that the rejected nodes lack."""
        return ()

    def result(self, tried: list[int], kept: list[int]) -> FilterResult:
        if len(kept) == len(tried):
            return FilterResult(self.code, 0, len(kept), self.label)
        message = self.explain(tried, kept)
        return FilterResult(self.code, len(tried) - len(kept), len(kept), self.label, message, self.lacking(tried))


def kept_by(filters: Iterable[NodeFilter], nodes: list[int]) -> list[int]:
    for node_filter in filters:
        if not nodes:
            break
        nodes = node_filter.keep(nodes)
    return nodes


def rejected(tried: list[int], kept: list[int]) -> list[int]:
    passed = set(kept)
    return [node for node in tried if node not in passed] if passed else tried


def amount_of(amount: int, resource: str) -> str:
    """Such as ``8 cards of nvidia.com/gpu`` or ``2 example.com/dongle``."""
    return f"{humanize(amount, resource)} {'of ' if unit_of(resource) else ''}{resource}"


def _less_than(amount: int, wanted: int, resource: str) -> str:
    """The smaller amount for people. It is exact where rounding would make the two look equal."""
    text = humanize(max(amount, 0), resource)
    return format_quantity(amount, resource) if text == humanize(wanted, resource) else text


class PodFit:
    """The filters for pods with these needs. They read the table, so they follow a simulation."""

    def __init__(self, snapshot: NodeSnapshot, table: NodeTable, profile: SchedulerProfile, needs: PodNeeds) -> None:
        self.snapshot, self.table, self.profile, self.needs = snapshot, table, profile, needs
        self.request = dict(needs.request)
        self.reserved_nodes = frozenset(node for node in table.reservations if self._may_use_any(node))
        """The nodes that have, or once had, a Reservation whose room the pod may use."""
        self.resources = ResourceFilter(self)
        self.devices = DeviceFilter(self, needs.devices) if needs.devices else None
        self.reservations = ReservationFilter(self)
        numa = needs.pins_cpu or ("cpu" in self.request and (snapshot.cpu_ratios or snapshot.pinning_nodes))
        candidates = (
            AnnotationFilter(needs.malformed) if needs.malformed else None,
            PortFilter(self) if needs.ports else None,
            self.resources,
            self.reservations if needs.reservations or needs.requires_reservation else None,
            LoadFilter(self) if snapshot.has_metrics and not needs.load.exempt else None,
            PinnedCpuFilter(self) if numa else None,
            self.devices,
        )
        self.filters = [found for found in candidates if found and profile.enabled("filter", found.plugin)]

    @cached_property
    def eligibility(self) -> Eligibility:
        return self.snapshot.index.eligibility(self.needs.rules)

    def _may_use_any(self, node: int) -> bool:
        records = self.table.reservations[node]
        return self.needs.ignores_reservations or any(record.name in self.needs.reservations for record in records)

    def usable_holds(self, node: int) -> list[Hold]:
        """The Reservations on the node whose room does not count as taken for this pod."""
        if node not in self.reserved_nodes:
            return []
        holds = self.table.holds[node]
        if self.needs.ignores_reservations:
            return holds
        return [hold for hold in holds if hold.reservation.name in self.needs.reservations]

    def pinned_cpu(self, node: int) -> int:
        """The cores that the scheduler would pin the pod to."""
        pins = self.needs.pins_cpu or node in self.snapshot.pinning_nodes
        return self.request.get("cpu", 0) if pins and self.profile.enabled("filter", "NodeNUMAResource") else 0

    def nominated_hold(self, node: int) -> Hold | None:
        """The Reservation that the pod would take its room from: the first by order, and then the fullest."""
        if node not in self.reserved_nodes or self.needs.ignores_reservations:
            return None
        holds = [
            hold
            for hold in self.usable_holds(node)
            if self.reservations.fits(node, hold) and (not self.devices or self.devices.fits_hold(node, hold))
        ]
        return min(holds, key=lambda hold: (order_of(hold.reservation), -self.hold_score(hold)), default=None)

    def hold_score(self, hold: Hold) -> int:
        """From 0 to 100: how much of the Reservation is used with the pod in it."""
        sizes = {name: size for name, size in hold.reservation.allocatable.items() if size > 0}
        used = ((size - hold.left[name] + self.request.get(name, 0), size) for name, size in sizes.items())
        return sum(100 * amount // size for amount, size in used if amount <= size) // max(len(sizes), 1)


class AnnotationFilter(NodeFilter):
    plugin, code, label = "NodeName", "selector", "can take a pod with these annotations"

    def __init__(self, annotation: str) -> None:
        self._annotation = annotation

    def keep(self, nodes: list[int]) -> list[int]:
        return []

    def explain(self, tried: list[int], kept: list[int]) -> str:
        return f"The scheduler cannot parse the pod's annotation {self._annotation}, so it tries no node."


class PortFilter(NodeFilter):
    plugin, code, label = "NodePorts", "ports", "have the host ports free"

    def __init__(self, fit: PodFit) -> None:
        self._fit = fit

    def _taken(self, node: int) -> Iterator[HostPort]:
        fit = self._fit
        used = fit.table.infos[node].ports
        for hold in fit.table.holds.get(node, ()):
            if hold not in fit.usable_holds(node):
                used += hold.reservation.pod.host_ports
        return (port for port in fit.needs.ports if any(map(port.conflicts, used)))

    def keep(self, nodes: list[int]) -> list[int]:
        infos, holds = self._fit.table.infos, self._fit.table.holds
        return [node for node in nodes if not ((infos[node].ports or node in holds) and any(self._taken(node)))]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        counts = Counter(port for node in rejected(tried, kept) for port in dict.fromkeys(self._taken(node)))
        return " ".join(
            f"The host port {port} is already taken on {counted(nodes, 'node')}."
            for port, nodes in counts.most_common(3)
        )


class ResourceFilter(NodeFilter):
    plugin, code, label = "NodeResourcesFit", "resources", "have room for the request"

    def __init__(self, fit: PodFit) -> None:
        self._fit = fit
        self.request = {name: amount for name, amount in fit.request.items() if not self._is_ignored(name)}
        self._sees_whole_node = fit.profile is DEFAULT_PROFILE
        self._special = fit.reserved_nodes | fit.snapshot.trimmed_nodes if self._sees_whole_node else fit.reserved_nodes
        # The rarest resources come first, because they reject the most nodes.
        self._checks = [
            (name, self.request[name].__le__) for name in sorted(self.request, key=lambda name: "/" not in name)
        ]

    def _is_ignored(self, resource: str) -> bool:
        args, is_extended = self._fit.profile.fit, "/" in resource and "kubernetes.io/" not in resource
        return is_extended and (
            resource in args.ignored_resources or resource.split("/")[0] in args.ignored_resource_groups
        )

    def free(self, resource: str, nodes: list[int]) -> Iterator[int]:
        """What each node has free for this pod. It is negative on a node whose pods request more than it has."""
        column, special = self._fit.table.free[resource], self._special
        if not special:
            return map(column.__getitem__, nodes)
        return (column[node] + self._regained(resource, node) if node in special else column[node] for node in nodes)

    def _regained(self, resource: str, node: int) -> int:
        info = self._fit.table.infos[node]
        trimmed = self._allocatable(info, resource) - info.allocatable.get(resource, 0)
        return trimmed + sum(hold.left.get(resource, 0) for hold in self._fit.usable_holds(node))

    def _allocatable(self, info: NodeInfo, resource: str) -> int:
        """kube-scheduler does not subtract what the Node's reservation annotation reserves."""
        seen = info.allocatable.get(resource, 0)
        return max(seen, info.node.allocatable.get(resource, 0)) if self._sees_whole_node else seen

    def sizes(self, resource: str, nodes: list[int]) -> Iterator[int]:
        """The most that each node could have free, with no pods on it."""
        infos = self._fit.table.infos
        if source := _DERIVED_FROM.get(resource):
            # These grow as the node's other pods use less, but never beyond the node's own cpu or memory.
            limits = (infos[node].node.allocatable for node in nodes)
            scale = 1000 if source == "cpu" else 1
            return (max(own[resource], own.get(source, 0) * scale) if resource in own else 0 for own in limits)
        if self._sees_whole_node and self._special:
            return (self._allocatable(infos[node], resource) for node in nodes)
        return map(self._fit.snapshot.allocatable[resource].__getitem__, nodes)

    def keep(self, nodes: list[int]) -> list[int]:
        for resource, is_enough in self._checks:
            nodes = list(compress(nodes, map(is_enough, self.free(resource, nodes))))
        return nodes

    def large_enough(self, nodes: list[int]) -> list[int]:
        for resource, is_enough in self._checks:
            nodes = list(compress(nodes, map(is_enough, self.sizes(resource, nodes))))
        return nodes

    def result(self, tried: list[int], kept: list[int]) -> FilterResult:
        if len(kept) == len(tried):
            return super().result(tried, kept)
        short = self._short(tried)
        message = self._explain(tried, kept, short)
        return FilterResult(self.code, len(tried) - len(kept), len(kept), self.label, message, tuple(short))

    def explain(self, tried: list[int], kept: list[int]) -> str:
        return self._explain(tried, kept, self._short(tried))

    def _short(self, tried: list[int]) -> dict[str, int]:
        """How many nodes lack each resource, with the scarcest first."""
        counts = {
            name: sum(map(self.request[name].__gt__, self.free(name, tried))) for name in by_importance(self.request)
        }
        return {name: counts[name] for name in sorted(counts, key=lambda name: -counts[name]) if counts[name]}

    def _explain(self, tried: list[int], kept: list[int], short: dict[str, int]) -> str:
        eligible = self._fit.eligibility.nodes
        if not kept and not self.large_enough(eligible):
            return self._too_large(eligible)
        if everywhere := [name for name, nodes in short.items() if nodes == len(tried)]:
            return " ".join(self._nowhere_free(name, tried) for name in everywhere)
        sentences = [
            f"{nodes_that(nodes, 'has', 'have')} as many pods as {'it allows' if nodes == 1 else 'they allow'}."
            if name == PODS
            else f"{nodes_that(nodes, 'has', 'have')} less than {amount_of(self.request[name], name)} free."
            for name, nodes in short.items()
        ]
        return " ".join(
            sentences if kept else [f"No node{self._among(tried)} has room for the whole request.", *sentences]
        )

    def _among(self, nodes: list[int]) -> str:
        return "" if len(nodes) == len(self._fit.table.infos) else " that the pod may use"

    def _nowhere_free(self, resource: str, nodes: list[int]) -> str:
        among, wanted = self._among(nodes), self.request[resource]
        if resource == PODS:
            return f"Every node{among} already has as many pods as it allows."
        free = [amount for amount in self.free(resource, nodes) if amount > 0]
        if not free:
            return f"The pod requests {amount_of(wanted, resource)}, and no node{among} has any free."
        first = f"No node{among} has {amount_of(wanted, resource)} free."
        most = _less_than(max(free), wanted, resource)
        if sum(free) < wanted:
            return f"{first} The most on one node is {most}."
        subject = "Those nodes have" if among else "The cluster has"
        return f"{first} {subject} {humanize(sum(free), resource)} free, but the most on one node is {most}."

    def _too_large(self, nodes: list[int]) -> str:
        among = " that it may use" if self._among(nodes) else ""
        for resource in by_importance(self.request):
            wanted = self.request[resource]
            if (largest := max(self.sizes(resource, nodes), default=0)) < wanted:
                if resource == PODS:
                    return f"No node{self._among(nodes)} allows any pods."
                but = f"the largest node{among} has {_less_than(largest, wanted, resource)}"
                but = but if largest else f"no node{among} offers that resource"
                return f"The pod requests {amount_of(wanted, resource)}, but {but}, so it can never fit."
        names = [name for name in by_importance(self.request) if min(self.sizes(name, nodes)) < self.request[name]]
        amounts = " and ".join(amount_of(self.request[name], name) for name in names if name != PODS)
        return f"The pod requests {amounts}, but no single node{among} has all of that, so it can never fit."


class ReservationFilter(NodeFilter):
    """NodeResourcesFit counts all the pod's Reservations on a node as free, but the pod can use only one of them."""

    plugin = "Reservation"

    def __init__(self, fit: PodFit) -> None:
        self._fit = fit
        self._required = fit.needs.requires_reservation
        self.code = "reserved" if self._required else "resources"
        self.label = "have a matching Reservation with room" if self._required else "have room with one Reservation"

    def _fits_node(self, node: int, hold: Hold | None) -> bool:
        free = self._fit.table.free
        return all(
            amount <= free[name][node] + (hold.available(name) if hold else 0)
            for name, amount in self._fit.request.items()
            if name != PODS
        )

    def _is_relevant(self, hold: Hold) -> bool:
        return self._required or any(
            name in self._fit.request for name in hold.reservation.resource_names if name != PODS
        )

    def fits(self, node: int, hold: Hold) -> bool:
        request, restricted = self._fit.request, hold.reservation.restricted
        within = not restricted or all(request.get(name, 0) <= hold.available(name) for name in (*restricted, PODS))
        return within and self._is_relevant(hold) and self._fits_node(node, hold)

    def _passes(self, node: int) -> bool:
        holds = self._fit.usable_holds(node)
        if holds and (self._fit.needs.ignores_reservations or any(self.fits(node, hold) for hold in holds)):
            return True
        return not self._required and (not holds or self._fits_node(node, None))

    def keep(self, nodes: list[int]) -> list[int]:
        reserved, elsewhere = self._fit.reserved_nodes, not self._required
        return [node for node in nodes if (self._passes(node) if node in reserved else elsewhere)]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        if not self._required:
            subject = nodes_that(len(tried) - len(kept), "has", "have")
            return f"{subject} room only if the pod could use more than one Reservation allows it."
        reserved = [node for node in self._fit.reserved_nodes if self._fit.usable_holds(node)]
        if not reserved:
            return "The pod's reservation affinity requires a Reservation, and no available one matches it."
        return (
            "The pod's reservation affinity requires a Reservation, and "
            f"{nodes_that(len(tried) - len(kept), 'has', 'have')} none that matches and has room for it."
        )


class LoadFilter(NodeFilter):
    plugin, code, label = "LoadAwareScheduling", "load", "are below the usage thresholds"

    def __init__(self, fit: PodFit) -> None:
        self._fit = fit

    def _exceeded(self, nodes: list[int]) -> list[tuple[str, ...]]:
        fit = self._fit
        infos, expected, profile, now = fit.table.infos, fit.needs.load, fit.profile, fit.snapshot.now
        return [exceeded_thresholds(infos[node].load, expected, profile, now) for node in nodes]

    def keep(self, nodes: list[int]) -> list[int]:
        return [node for node, exceeded in zip(nodes, self._exceeded(nodes), strict=True) if not exceeded]

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        return tuple(by_importance({name for names in set(self._exceeded(tried)) for name in names} - {EXPIRED}))

    def explain(self, tried: list[int], kept: list[int]) -> str:
        nodes = rejected(tried, kept)
        reasons = list(zip(nodes, self._exceeded(nodes), strict=True))
        sentences = []
        for position, name in enumerate(("cpu", "memory")):
            if hot := [node for node, exceeded in reasons if name in exceeded]:
                percents = {self._thresholds(node)[position] for node in hot}
                threshold = f"the threshold of {percents.pop()}%" if len(percents) == 1 else "their thresholds"
                sentences.append(
                    f"With this pod, the estimated {name} usage of {counted(len(hot), 'node')} "
                    f"would be above {threshold}."
                )
        if expired := sum(EXPIRED in exceeded for _, exceeded in reasons):
            sentences.append(f"{nodes_that(expired, 'has', 'have')} no recent usage report from koordlet.")
        return " ".join(sentences)

    def _thresholds(self, node: int) -> tuple[int, int]:
        load = self._fit.table.infos[node].load
        seen = load.seen_by(self._fit.profile) if load else None
        if seen is None:
            return 0, 0
        return seen.prod_thresholds if self._fit.needs.load.prod and any(seen.prod_thresholds) else seen.thresholds


class PinnedCpuFilter(NodeFilter):
    """The part of NodeNUMAResource that needs no CPU topology: whole cores, and their cost on an amplified node."""

    plugin, code, label = "NodeNUMAResource", "resources", "have room once pinned cores are counted"

    def __init__(self, fit: PodFit) -> None:
        self._fit = fit
        self._cpu = fit.request["cpu"]

    def _is_fractional(self, node: int) -> bool:
        return bool(self._fit.pinned_cpu(node) % UNIT)

    def _fits_amplified(self, node: int, ratio: float) -> bool:
        fit = self._fit
        info, wanted = fit.table.infos[node], amplified_cpu(self._cpu, ratio) if fit.pinned_cpu(node) else self._cpu
        free = next(fit.resources.free("cpu", [node]))
        if info.allocatable.get("cpu", 0) - free >= info.pinned_cpu:
            free -= amplified_cpu(info.pinned_cpu, ratio) - info.pinned_cpu
        return wanted <= free

    def keep(self, nodes: list[int]) -> list[int]:
        if self._cpu % UNIT and (self._fit.needs.pins_cpu or self._fit.snapshot.pinning_nodes):
            nodes = [node for node in nodes if not self._is_fractional(node)]
        ratios = self._fit.snapshot.cpu_ratios
        return [node for node in nodes if node not in ratios or self._fits_amplified(node, ratios[node])]

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        return ("cpu",)

    def explain(self, tried: list[int], kept: list[int]) -> str:
        fractional, sentences = sum(map(self._is_fractional, tried)), []
        if fractional:
            sentences.append(
                f"On {counted(fractional, 'node')} the scheduler would pin the pod to whole cores, "
                f"but it requests {milli(self._cpu)}m of cpu."
            )
        if amplified := len(tried) - len(kept) - fractional:
            sentences.append(
                f"{nodes_that(amplified, 'has', 'have')} too little cpu free, because a pinned core takes as much of "
                "an amplified node's cpu as its amplification ratio."
            )
        return " ".join(sentences)


class DeviceFilter(NodeFilter):
    plugin, code = "DeviceShare", "devices"

    def __init__(self, fit: PodFit, request: DeviceRequest) -> None:
        self._fit, self._request = fit, request
        self.label = f"have {describe(request)}"
        self._column = fit.table.devices
        self._passing = self._column.mapped(self._has_room)

    def _has_room(self, devices: NodeDevices | None) -> bool:
        return can_allocate(devices, self._request, self._fit.profile)

    def _from_hold(self, node: int, hold: Hold) -> DeviceAllocation | None:
        devices, restricted = self._fit.table.devices_on(node, [hold]), bool(hold.reservation.restricted)
        if restricted and not hold.devices:
            return None
        return allocate(devices, self._request, self._fit.profile, hold.devices, restricted)

    def fits_hold(self, node: int, hold: Hold) -> bool:
        return hold.devices is None or self._from_hold(node, hold) is not None

    def seen(self, node: int) -> NodeDevices | None:
        """The node's cards, with those of the pod's own Reservations free."""
        holds = self._fit.usable_holds(node)
        return self._fit.table.devices_on(node, holds) if holds else self._column[node]

    def allocation(self, node: int, hold: Hold | None) -> DeviceAllocation | None:
        reserved = self._from_hold(node, hold) if hold and hold.devices else None
        return reserved or allocate(self.seen(node), self._request, self._fit.profile)

    def _passes_reserved(self, node: int) -> bool:
        needs, holds = self._fit.needs, self._fit.usable_holds(node)
        with_cards = [hold for hold in holds if hold.devices is not None]
        if with_cards and needs.requires_reservation and not needs.ignores_reservations:
            return any(self.fits_hold(node, hold) for hold in with_cards)
        return self._has_room(self.seen(node))

    def keep(self, nodes: list[int]) -> list[int]:
        codes, passing, reserved = self._column.codes, self._passing, self._fit.reserved_nodes
        return [node for node in nodes if (self._passes_reserved(node) if node in reserved else passing[codes[node]])]

    def could_ever_fit(self, nodes: list[int]) -> bool:
        codes = set(map(self._column.codes.__getitem__, nodes))
        states = (self._column.values[code] for code in codes)
        return any(self._has_room(devices.emptied() if devices else None) for devices in states)

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        return tuple(by_importance(DEVICE_RESOURCES.intersection(self._fit.request)))

    def explain(self, tried: list[int], kept: list[int]) -> str:
        fit, wanted = self._fit, describe(self._request)
        if self._request.error:
            return self._request.error
        if kept:
            return f"{nodes_that(len(tried) - len(kept), 'does', 'do')} not have {wanted}."
        if not self.could_ever_fit(fit.resources.large_enough(fit.eligibility.nodes)):
            return f"The pod needs {wanted}, which no node that it may use has even when empty, so it can never fit."
        first = f"No node with room for the request has {wanted}."
        gpus = self._request.gpus
        if not gpus:
            return first
        if gpus.shared:
            return f"{first} What is free is spread over too many cards, and a share must fit on one."
        free = [devices.free_cards for node in tried if (devices := self.seen(node))]
        if (most := max(free, default=0)) >= gpus.count:
            return first
        return f"{first} The most on one of them is {most}, as a card that is shared or unhealthy is not free."
