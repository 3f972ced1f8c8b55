"""Sums up one node's pods, metrics and devices. The result depends on neither the policies nor the time.

It does not depend on Koordinator's release either, so that another release can be previewed from stored inputs.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from koordui.core import gojson
from koordui.core.capabilities import Capability, Release
from koordui.core.kinds import ApiStruct
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node, reservation
from koordui.core.pods import Pod
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, Quantities, Resources, mask, parse_resources, total
from noderesources.engine import records
from noderesources.engine.names import (
    GPU_CORE,
    GPU_NAMES,
    MANAGED_RESOURCES,
    PLUGIN_GPU,
    RAW_ALLOCATABLE,
    THIRD_PARTY,
    gpu_names,
)
from noderesources.engine.records import CpuAndMemory, Device, NodeMetric, NodeResourceTopology

PROD, MID, BATCH, FREE = "koord-prod", "koord-mid", "koord-batch", "koord-free"
QOS_LABEL = "koordinator.sh/qosClass"
PRIORITY_CLASS_LABEL = "koordinator.sh/priority-class"
_CLASS_BY_THOUSANDS = {9: PROD, 7: MID, 5: BATCH, 3: FREE}
_CLASS_PRIORITIES = {PROD: 9500, MID: 7500, BATCH: 5500, FREE: 3500}
_QOS = {"Guaranteed": "LSR", "BestEffort": "BE"}
_WITH_PAGE_CACHE = ("usageWithPageCache", "usageWithHotPageCache")
_REQUESTED = frozenset(("cpu", "memory", PLUGIN_GPU, *MANAGED_RESOURCES))


class ResourceInputs(Struct, frozen=True, gc=False, array_like=True):
    """A node's amounts of either cpu or memory. *High-priority* pods are those of class prod or mid."""

    capacity: int = 0
    reserved: int = 0
    """What the reservation annotation reserves."""
    system_mid: int = 0
    """What the system and prod host applications use. Mid is calculated from this."""
    system_batch: int = 0
    """The same plus what mid host applications use. Batch is calculated from this."""
    high_request: int = 0
    """This and the next two are sums over high-priority pods: of requests, of usage, and of the larger of the two."""
    high_used: int = 0
    high_max: int = 0
    prod_request: int = 0
    reclaimable: int = 0
    """koordlet's forecast of what prod pods will not use."""
    used: int | None = None
    """The whole node's usage, if both cpu and memory are reported."""
    third_party: int = 0
    """Batch that another scheduler has taken, as an amount of the batch resource."""
    raw: int | None = None
    """Allocatable before amplification, if the Node webhook has saved it."""
    unranked_hosts: int = 0
    """What host applications with no priority, or an unknown one, use."""


class CpuInfo(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    cpu_model: str = ""
    hyper_thread_enabled: bool = False
    turbo_enabled: bool = False


class NodeInputs(Struct, frozen=True, gc=False, omit_defaults=True):
    """Store this as JSON, because amounts do not fit in MessagePack's 64 bits."""

    node: Node
    cpu: ResourceInputs
    memory: ResourceInputs
    has_metric: bool = False
    updated: float | None = None
    """When the NodeMetric was last reported, in seconds since the epoch."""
    has_usage: bool = False
    counts_page_cache: bool = False
    """Whether koordlet is told to report memory use with page cache in it."""
    cpu_info: CpuInfo | None = None
    gpus: int = 0
    """The number of healthy GPU cards. `rdma` counts healthy RDMA cards."""
    gpu_resources: Resources = {}
    """The sums over the healthy cards. `gpu_resources_in` gives what a release makes of them."""
    gpu_labels: dict[str, str] = {}
    """The Device's. `gpu_labels_in` gives those that a release copies to the Node."""
    rdma: int = 0
    requested: Resources = {}
    """What the node's pods request of cpu, memory, mid, batch, GPUs and RDMA."""
    pods: int = 0
    has_device: bool = False
    lacks_reclaimable: bool = False
    without_sidecars: tuple[ResourceInputs, ResourceInputs] | None = None
    """`cpu` and `memory` with each pod's `PodRequest.without_sidecars`. None if that makes no difference."""

    def amounts_in(self, release: Release) -> tuple[ResourceInputs, ResourceInputs]:
        """`cpu` and `memory` as this release of koord-manager counts them."""
        cpu, memory = self.cpu, self.memory
        if self.without_sidecars and not release.has(Capability.NODE_SIDECAR_REQUESTS):
            cpu, memory = self.without_sidecars
        if (cpu.unranked_hosts or memory.unranked_hosts) and not release.has(Capability.HOST_APPS_BY_PRIORITY):
            return _with_unranked_hosts(cpu), _with_unranked_hosts(memory)
        return cpu, memory

    def updates_gpus_in(self, release: Release) -> bool:
        """If not, koord-manager removes the Node's GPU resources, and leaves its labels."""
        return bool(self.gpus) or (self.has_device and not release.has(Capability.GPU_RESET_WHEN_UNHEALTHY))

    def gpu_resources_in(self, release: Release) -> Resources:
        if not self.updates_gpus_in(release):
            return {}
        resources = mask(self.gpu_resources, gpu_names(release))
        if self.gpu_labels.get(records.GPU_VENDOR, "") in ("", "nvidia") or not release.has(Capability.GPU_VENDORS):
            resources[GPU] = resources.get(GPU_CORE, 0)
        return resources

    def gpu_labels_in(self, release: Release) -> dict[str, str]:
        if not self.updates_gpus_in(release):
            return {}
        if release.has(Capability.GPU_VENDORS):
            return self.gpu_labels
        return {key: value for key, value in self.gpu_labels.items() if key != records.GPU_VENDOR}


def _with_unranked_hosts(amounts: ResourceInputs) -> ResourceInputs:
    return structs.replace(amounts, system_batch=amounts.system_batch + amounts.unranked_hosts)


class HighPriorityPod(NamedTuple):
    """A prod or mid pod. `pod` is None for a pod that is gone but still in the NodeMetric, whose usage counts."""

    key: str
    pod: Pod | None
    request: CpuAndMemory
    usage: CpuAndMemory | None

    def terms(self, index: int) -> tuple[int, int, int]:
        """Its request, its usage and the larger of the two, for cpu (index 0) or memory (index 1)."""
        request = self.request[index]
        if self.usage is None:
            # koord-manager leaves a pod without metrics out of the third sum.
            return request, request, 0
        usage = self.usage[index]
        exclusive = index == 0 and self.pod is not None and qos(self.pod) == "LSE"
        return request, request if exclusive else usage, max(request, usage)


def qos(pod: Pod) -> str:
    label = pod.labels.get(QOS_LABEL, "")
    return label if label in ("LSE", "LSR", "LS", "BE", "SYSTEM") else _QOS.get(pod.qos, "LS")


def stated_priority_class(pod: Pod) -> str:
    """The class that the pod's label names, or else the one whose range has its priority. It may be empty."""
    label = pod.labels.get(PRIORITY_CLASS_LABEL)
    return _CLASS_BY_THOUSANDS.get((pod.priority or 0) // 1000, "") if label is None else label


def priority_class(pod: Pod) -> str:
    if (label := stated_priority_class(pod)) in (PROD, MID, BATCH, FREE):
        return label
    return BATCH if qos(pod) == "BE" else PROD


def priority_of(pod: Pod, config: KoordinatorConfig) -> int:
    """The priority that the scheduler sees. Under ``PriorityTransformer``, a pod without one gets that of its class."""
    if pod.priority or not config.in_effect.priority_transformer:
        return pod.priority or 0
    by_qos = _CLASS_PRIORITIES[BATCH if qos(pod) == "BE" else PROD]
    return _CLASS_PRIORITIES.get(pod.labels.get(PRIORITY_CLASS_LABEL, ""), by_qos)


def active_pods(pods: Iterable[Pod]) -> list[Pod]:
    return [pod for pod in pods if pod.phase in ("Running", "Pending")]


def high_priority_pods(pods: Iterable[Pod], metric: NodeMetric | None, release: Release) -> Iterator[HighPriorityPod]:
    return _high_priority_pods(pods, metric, release.has(Capability.NODE_SIDECAR_REQUESTS))


def _request(pod: Pod, sidecars: bool) -> CpuAndMemory:
    if sidecars or (plain := pod.request.without_sidecars) is None:
        return records.cpu_and_memory(pod.request.with_overhead)
    overhead = records.cpu_and_memory(pod.request.overhead)
    return plain[0] + overhead[0], plain[1] + overhead[1]


def _high_priority_pods(pods: Iterable[Pod], metric: NodeMetric | None, sidecars: bool) -> Iterator[HighPriorityPod]:
    unowned = dict(metric.pods) if metric else {}
    for pod in active_pods(pods):
        usage = unowned.pop(pod.key, None)
        if priority_class(pod) in (PROD, MID):
            yield HighPriorityPod(pod.key, pod, _request(pod, sidecars), usage.amounts if usage else None)
    for key, usage in unowned.items():
        if usage.priority not in (BATCH, FREE):
            yield HighPriorityPod(key, None, (0, 0), usage.amounts)


def build_inputs(
    node: Node,
    pods: Iterable[Pod] = (),
    metric: NodeMetric | None = None,
    device: Device | None = None,
    topology: NodeResourceTopology | None = None,
) -> NodeInputs:
    """`pods` are those bound to the node, in any phase and order."""
    running, report = active_pods(pods), metric or NodeMetric(node.name)
    cpu, memory = _resource_inputs(node, running, report, sidecars=True)
    without_sidecars = None
    if any(pod.request.without_sidecars for pod in running):
        plain_cpu, plain_memory = _resource_inputs(node, running, report, sidecars=False)
        without_sidecars = None if (plain_cpu, plain_memory) == (cpu, memory) else (plain_cpu, plain_memory)
    healthy = [card for card in device.cards if card.health] if device else []
    gpus = [card.resources for card in healthy if card.type == "gpu"]
    collected = metric.collect_policy.get("nodeMemoryCollectPolicy") if metric else None
    return NodeInputs(
        node=node,
        cpu=cpu,
        memory=memory,
        has_metric=metric is not None,
        updated=metric.updated if metric else None,
        has_usage=metric is not None and metric.node_usage is not None,
        counts_page_cache=collected in _WITH_PAGE_CACHE,
        cpu_info=gojson.decode_or(topology.cpu_info, CpuInfo, None) if topology else None,
        gpus=len(gpus),
        gpu_resources=mask(total(gpus), GPU_NAMES),
        gpu_labels=device.labels if device else {},
        rdma=sum(card.type == "rdma" for card in healthy),
        requested=mask(total(pod.request.with_overhead for pod in running), _REQUESTED),
        pods=len(running),
        has_device=device is not None,
        lacks_reclaimable=report.lacks_reclaimable,
        without_sidecars=without_sidecars,
    )


def _resource_inputs(node: Node, pods: list[Pod], metric: NodeMetric, sidecars: bool) -> Iterator[ResourceInputs]:
    high_priority = list(_high_priority_pods(pods, metric, sidecars))
    prod = [entry.request for entry in high_priority if entry.pod and priority_class(entry.pod) == PROD]
    reserved, third_party, raw = reservation(node).resources, _third_party(node), raw_allocatable(node)
    usage = metric.node_usage or {}
    for index, name in enumerate(("cpu", "memory")):
        pod_terms = [entry.terms(index) for entry in high_priority]
        hosts = total({app.priority: app.amounts[index]} for app in metric.host_applications)
        system = metric.system_usage[index] + hosts.get(PROD, 0)
        yield ResourceInputs(
            capacity=node.capacity.get(name, 0),
            reserved=reserved.get(name, 0),
            system_mid=system,
            system_batch=system + hosts.get(MID, 0),
            high_request=sum(terms[0] for terms in pod_terms),
            high_used=sum(terms[1] for terms in pod_terms),
            high_max=sum(terms[2] for terms in pod_terms),
            prod_request=sum(request[index] for request in prod),
            reclaimable=metric.reclaimable[index],
            used=usage[name] if "cpu" in usage and "memory" in usage else None,
            third_party=third_party.get((BATCH_CPU, BATCH_MEMORY)[index], 0),
            raw=raw.get(name),
            unranked_hosts=sum(used for priority, used in hosts.items() if priority not in _CLASS_PRIORITIES),
        )


class _ThirdPartyAllocation(ApiStruct):
    name: str = ""
    priority: str = ""
    resources: Quantities = {}


class _ThirdPartyAllocations(ApiStruct):
    allocations: list[_ThirdPartyAllocation] = []


def _third_party(node: Node) -> Resources:
    try:
        allocations = gojson.decode(node.annotations[THIRD_PARTY], _ThirdPartyAllocations).allocations
        parsed = [(entry.priority, parse_resources(entry.resources)) for entry in allocations]
    except (KeyError, ValueError):
        return {}
    return total(resources for priority, resources in parsed if priority == BATCH)


def raw_allocatable(node: Node) -> Resources:
    try:
        return parse_resources(gojson.decode(node.annotations[RAW_ALLOCATABLE], Quantities))
    except (KeyError, ValueError):
        return {}
