"""A node and the sums of its pods, which is what the scheduler's filters read."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from sys import intern
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core import gojson
from koordui.core.constraints import HostPort, PodAffinityTerm
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import RESERVATION, Node, schedulable
from koordui.core.pods import Pod, node_request_of
from koordui.core.quantity import UNIT, step_of
from koordui.core.resources import Resources, add_to, subtract, total
from koordui.core.scheduler_profiles import SchedulerProfile
from noderesources.engine.cpu_pinning import pinned_cpu
from noderesources.engine.inputs import priority_of
from noderesources.engine.names import AMPLIFICATION_RATIO
from noderesources.engine.ratios import read_ratios
from noderesources.engine.records import Device, NodeMetric
from noderesources.engine.scheduling.devices import DeviceAllocation, NodeDevices, allocation_of, node_devices
from noderesources.engine.scheduling.load import LoadEstimate, NodeLoad, node_load

PODS = "pods"
"""Each pod requests one of this resource, so the pod count needs no rule of its own."""
RESERVATION_ALLOCATED = "scheduling.koordinator.sh/reservation-allocated"
DISABLE_PREEMPTIBLE = "scheduling.koordinator.sh/disable-preemptible"
_NO_POD_LIMIT = 10**9 * UNIT

T = TypeVar("T")


class ReservationAllocated(Struct, frozen=True, omit_defaults=True):
    """The annotation with which the scheduler records that a pod took its room from a Reservation."""

    name: str = ""
    uid: str = ""


class PodUsage(Struct, frozen=True, gc=False, omit_defaults=True):
    """What one pod takes from its node."""

    request: Resources
    ports: tuple[HostPort, ...] = ()
    pinned_cpu: int = 0
    """It is counted only on a node whose cpu is amplified."""
    devices: DeviceAllocation | None = None
    reservation: ReservationAllocated | None = None


class PriorityGroup(Struct, frozen=True, gc=False, array_like=True):
    """The pods of one priority on a node."""

    priority: int
    protected: bool
    """Whether a label exempts them from Koordinator's preemption."""
    requested: Resources


class NodeInfo(Struct, frozen=True, gc=False, omit_defaults=True):
    node: Node
    """Without its capacity, and with only the annotations that the filters read."""
    adjusted: Resources | None = None
    """The allocatable as koord-scheduler sees it, if that differs from the Node's."""
    requested: Resources = {}
    ports: tuple[HostPort, ...] = ()
    pinned_cpu: int = 0
    devices: NodeDevices | None = None
    """Without the cards that Reservations hold."""
    load: NodeLoad | None = None
    reserved_pods: tuple[PodUsage, ...] = ()
    """The pods that took their room from a Reservation."""
    priorities: tuple[PriorityGroup, ...] = ()
    """`with_pod` and `without_pods` leave this and the next field as they are."""
    anti_affinity: tuple[tuple[PodAffinityTerm, int], ...] = ()
    """Each required anti-affinity term of the node's pods, and how many pods have it."""

    @property
    def allocatable(self) -> Resources:
        return self.node.allocatable if self.adjusted is None else self.adjusted

    def with_node(self, node: Node) -> "NodeInfo":
        """The same pods on an edited Node."""
        # A kubelet always reports how many pods it takes. Only a hand-written Node does not.
        allocatable = {PODS: _NO_POD_LIMIT} | rounded(schedulable(node))
        annotations = {
            key: node.annotations[key] for key in (RESERVATION, AMPLIFICATION_RATIO) if key in node.annotations
        }
        return replace(
            self,
            node=replace(node, capacity={}, annotations=annotations),
            adjusted=None if allocatable == node.allocatable else allocatable,
        )

    def compacted(self, earlier: "NodeInfo | None" = None) -> "NodeInfo":
        """An equal value that shares its parts with other nodes, and with an `earlier` value for the same node."""
        node = self.node
        if earlier and earlier.node == node:
            node = earlier.node
        else:
            labels = {intern(key): intern(value) for key, value in node.labels.items()}
            allocatable = _shared_resources(*node.allocatable.items())
            node = replace(node, labels=labels, allocatable=allocatable, taints=_shared(node.taints))
        return replace(self, node=node, devices=self.devices and _shared(self.devices))

    def with_pod(self, usage: PodUsage, expected: LoadEstimate | None = None) -> "NodeInfo":
        requested = dict(self.requested)
        add_to(requested, usage.request)
        return replace(
            self,
            requested=requested,
            ports=self.ports + usage.ports,
            pinned_cpu=self.pinned_cpu + usage.pinned_cpu,
            devices=self.devices.plus(usage.devices) if self.devices and usage.devices else self.devices,
            load=self.load.plus(expected) if self.load and expected else self.load,
            reserved_pods=(*self.reserved_pods, usage) if usage.reservation else self.reserved_pods,
        )

    def without_pods(self, usages: Sequence[PodUsage]) -> "NodeInfo":
        """The load stays, because the scheduler sees it fall only when koordlet next reports."""
        shares = tuple(share for usage in usages if usage.devices for share in usage.devices.shares)
        return replace(
            self,
            requested=subtract(self.requested, total([usage.request for usage in usages])),
            ports=self.ports and _without(self.ports, (port for usage in usages for port in usage.ports)),
            pinned_cpu=self.pinned_cpu and max(self.pinned_cpu - sum(usage.pinned_cpu for usage in usages), 0),
            devices=self.devices and self.devices.minus(DeviceAllocation(shares)),
            reserved_pods=self.reserved_pods and _without(self.reserved_pods, usages),
        )


@lru_cache(maxsize=512)
def _shared(value: T) -> T:
    return value


@lru_cache(maxsize=256)
def _shared_resources(*amounts: tuple[str, int]) -> Resources:
    return dict(amounts)


def _without(items: tuple[T, ...], removed: Iterable[T]) -> tuple[T, ...]:
    """Removes one occurrence for each."""
    left = list(items)
    for item in removed:
        if item in left:
            left.remove(item)
    return tuple(left)


def rounded(resources: Mapping[str, int]) -> Resources:
    """Rounds up to millicores of cpu and whole units of everything else, as the scheduler does."""
    return {name: amount + -amount % step_of(name) for name, amount in resources.items()}


def fit_request(pod: Pod, config: KoordinatorConfig) -> Resources:
    """What NodeResourcesFit counts for the pod, including one of `PODS`."""
    return dict(_fit_request(tuple(node_request_of(pod, config).items())))


@lru_cache(maxsize=1024)
def _fit_request(request: tuple[tuple[str, int], ...]) -> Resources:
    return {name: amount for name, amount in rounded(dict(request)).items() if amount > 0} | {PODS: UNIT}


def cpu_ratio(node: Node) -> float:
    return read_ratios(node.annotations.get(AMPLIFICATION_RATIO)).get("cpu", 1)


def is_protected(pod: Pod) -> bool:
    return not pod.preemptible or pod.labels.get(DISABLE_PREEMPTIBLE) == "true"


def usage_of(pod: Pod, node: Node, config: KoordinatorConfig) -> PodUsage:
    """What a pod that is bound to the node takes from it."""
    return PodUsage(
        fit_request(pod, config),
        pod.host_ports,
        pinned_cpu(node, pod) if cpu_ratio(node) > 1 else 0,
        allocation_of(pod.annotations) or None,
        gojson.decode_or(pod.annotations.get(RESERVATION_ALLOCATED), ReservationAllocated, None),
    )


def build_node_info(
    node: Node,
    pods: Sequence[Pod],
    device: Device | None,
    metric: NodeMetric | None,
    config: KoordinatorConfig,
    profiles: Mapping[str, SchedulerProfile],
    now: float,
) -> NodeInfo:
    """`pods` are bound to the node and unfinished."""
    ordered = sorted(pods, key=lambda pod: pod.key)  # The same pods then give an equal NodeInfo.
    usages = [usage_of(pod, node, config) for pod in ordered]
    requests = grouped(
        ((priority_of(pod, config), is_protected(pod)), usage.request)
        for pod, usage in zip(ordered, usages, strict=True)
    )
    priorities = tuple(PriorityGroup(*key, total(requests[key])) for key in sorted(requests))
    terms = grouped((msgspec.json.encode(term), term) for pod in ordered for term in pod.pod_anti_affinity)
    return NodeInfo(
        node,
        requested=total(group.requested for group in priorities),
        ports=tuple(port for usage in usages for port in usage.ports),
        pinned_cpu=sum(usage.pinned_cpu for usage in usages),
        devices=node_devices(device, ordered, node),
        load=node_load(node, ordered, metric, profiles, now, config.scheduler),
        reserved_pods=tuple(usage for usage in usages if usage.reservation),
        priorities=priorities,
        anti_affinity=tuple((equal[0], len(equal)) for equal in terms.values()),
    ).with_node(node)
