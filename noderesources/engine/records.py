"""The records of a NodeMetric, a Device and a NodeResourceTopology. Each has the same name as its Node."""

from msgspec import Struct, field

from koordui.core import gojson
from koordui.core.kinds import ApiStruct, Kind, Metadata, StatusCondition, Time, epoch_seconds, failed_condition
from koordui.core.quantity import Quantity, parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Quantities, Resources, parse_resources

CPU_BASIC_INFO = "node.koordinator.sh/cpu-basic-info"
GPU_VENDOR = "node.koordinator.sh/gpu-vendor"
GPU_MODEL = "node.koordinator.sh/gpu-model"
GPU_DRIVER = "node.koordinator.sh/gpu-driver-version"
GPU_LABELS = (GPU_VENDOR, GPU_MODEL, GPU_DRIVER)
PARTITION_POLICY = "node.koordinator.sh/gpu-partition-policy"
GPU_PARTITIONS = "scheduling.koordinator.sh/gpu-partitions"
MAX_REASON, MAX_MESSAGE = 64, 256

CpuAndMemory = tuple[int, int]
"""Amounts of cpu and of memory."""


class ReportedUsage(Struct, frozen=True, gc=False, array_like=True):
    """What one pod or host application uses."""

    priority: str
    """A class such as ``koord-prod``, or empty."""
    amounts: CpuAndMemory


class AggregatedUsage(Struct, frozen=True, gc=False, array_like=True):
    """A statistic of the node's usage over the last `seconds`."""

    type: str
    """Such as ``avg`` or ``p95``."""
    seconds: float
    amounts: CpuAndMemory


class NodeMetric(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    updated: float | None = None
    """Seconds since the epoch."""
    node_usage: Resources | None = None
    """None if the status has no ``nodeMetric``."""
    system_usage: CpuAndMemory = (0, 0)
    reclaimable: CpuAndMemory = (0, 0)
    pods: dict[str, ReportedUsage] = {}
    """By ``namespace/name``."""
    host_applications: tuple[ReportedUsage, ...] = ()
    collect_policy: dict[str, object] = {}
    """``spec.metricCollectPolicy``, as stored."""
    aggregated: tuple[AggregatedUsage, ...] = ()
    unmeasured: tuple[str, ...] = ()
    """The keys of those `pods` that are listed without any usage."""
    lacks_reclaimable: bool = False
    """Whether koordlet reports no forecast at all, rather than one of zero."""


class DeviceInfo(Struct, frozen=True, gc=False, omit_defaults=True):
    type: str
    """``gpu``, ``rdma`` or ``fpga``."""
    minor: int | None = None
    id: str = ""
    health: bool = False
    resources: Resources = {}
    reason: str = ""
    """This and `message` come from the ``Healthy`` condition of an unhealthy card. Each is one short line."""
    message: str = ""
    numa: int | None = None
    """The card's NUMA node, or None if the Device does not give its topology. `pcie` is its PCIe switch."""
    pcie: str = ""


class Device(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    labels: dict[str, str] = {}
    """Only the labels in `GPU_LABELS` are kept."""
    cards: tuple[DeviceInfo, ...] = ()
    partitions: str = ""
    """The text of the `GPU_PARTITIONS` annotation."""
    honors_partitions: bool = False


class Zone(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    allocatable: Resources = {}
    """Cpu and memory."""
    listed: tuple[str, ...] = ()
    """The names of all its resources, in their order."""
    batch: dict[str, tuple[int, ...]] = {}
    """The capacity, allocatable and available of each batch resource."""


class NodeResourceTopology(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    cpu_info: str = ""
    """The text of the `CPU_BASIC_INFO` annotation."""
    zones: tuple[Zone, ...] = ()


def cpu_and_memory(resources: Resources) -> CpuAndMemory:
    return resources.get("cpu", 0), resources.get("memory", 0)


class _ResourceMap(ApiStruct):
    resources: Quantities | None = None

    def read(self) -> Resources:
        return parse_resources(self.resources or {})


class _AggregatedUsage(ApiStruct):
    duration: str = ""
    usage: dict[str, _ResourceMap] = {}


class _NodeUsage(ApiStruct):
    aggregated_node_usages: list[_AggregatedUsage] = []
    node_usage: _ResourceMap = field(default_factory=_ResourceMap)
    system_usage: _ResourceMap = field(default_factory=_ResourceMap)


class _PodUsage(ApiStruct):
    namespace: str = ""
    name: str = ""
    priority: str = ""
    pod_usage: _ResourceMap = field(default_factory=_ResourceMap)


class _HostUsage(ApiStruct):
    priority: str = ""
    usage: _ResourceMap = field(default_factory=_ResourceMap)


class _Reclaimable(ApiStruct):
    resource: _ResourceMap = field(default_factory=_ResourceMap)


class _MetricStatus(ApiStruct):
    update_time: Time = None
    node_metric: _NodeUsage | None = None
    pods_metric: list[_PodUsage] = []
    host_application_metric: list[_HostUsage] = []
    prod_reclaimable_metric: _Reclaimable = field(default_factory=_Reclaimable)


class _MetricSpec(ApiStruct):
    metric_collect_policy: dict[str, object] = {}


class _NodeMetric(ApiStruct):
    metadata: Metadata
    spec: _MetricSpec = field(default_factory=_MetricSpec)
    status: _MetricStatus = field(default_factory=_MetricStatus)


def _metric_record(metric: _NodeMetric) -> NodeMetric:
    status, node = metric.status, metric.status.node_metric
    return NodeMetric(
        name=metric.metadata.name,
        updated=epoch_seconds(status.update_time),
        node_usage=node.node_usage.read() if node else None,
        system_usage=cpu_and_memory(node.system_usage.read()) if node else (0, 0),
        reclaimable=cpu_and_memory(status.prod_reclaimable_metric.resource.read()),
        pods={
            f"{pod.namespace}/{pod.name}": ReportedUsage(pod.priority, cpu_and_memory(pod.pod_usage.read()))
            for pod in status.pods_metric
        },
        host_applications=tuple(
            ReportedUsage(app.priority, cpu_and_memory(app.usage.read())) for app in status.host_application_metric
        ),
        collect_policy=metric.spec.metric_collect_policy,
        aggregated=tuple(
            AggregatedUsage(name, (gojson.parse_duration(period.duration) or 0) / 1e9, cpu_and_memory(usage.read()))
            for period in (node.aggregated_node_usages if node else ())
            for name, usage in period.usage.items()
            if usage.resources
        ),
        unmeasured=tuple(f"{pod.namespace}/{pod.name}" for pod in status.pods_metric if not pod.pod_usage.resources),
        lacks_reclaimable=status.prod_reclaimable_metric.resource.resources is None,
    )


class _DeviceTopology(ApiStruct):
    numa: int = field(default=0, name="nodeID")
    pcie: str = field(default="", name="pcieID")


class _DeviceInfo(_ResourceMap):
    type: str = ""
    minor: int | None = None
    id: str = ""
    health: bool = False
    conditions: list[StatusCondition] = []
    topology: _DeviceTopology | None = None


class _DeviceSpec(ApiStruct):
    devices: list[_DeviceInfo] = []


class _Device(ApiStruct):
    metadata: Metadata
    spec: _DeviceSpec = field(default_factory=_DeviceSpec)


def _one_line(text: str, limit: int) -> str:
    kept = " ".join("".join(char if char.isprintable() else " " for char in text[:limit]).split())
    return kept[: limit - 1] + "…" if len(text) > limit else kept


def _card_record(card: _DeviceInfo) -> DeviceInfo:
    condition = failed_condition(() if card.health else card.conditions, "Healthy")
    reason, message = _one_line(condition.reason, MAX_REASON), _one_line(condition.message, MAX_MESSAGE)
    numa, pcie = (card.topology.numa, card.topology.pcie) if card.topology else (None, "")
    return DeviceInfo(card.type, card.minor, card.id, card.health, card.read(), reason, message, numa, pcie)


def _device_record(device: _Device) -> Device:
    labels = device.metadata.labels
    return Device(
        name=device.metadata.name,
        labels={key: labels[key] for key in GPU_LABELS if key in labels},
        cards=tuple(map(_card_record, device.spec.devices)),
        partitions=device.metadata.annotations.get(GPU_PARTITIONS, ""),
        honors_partitions=labels.get(PARTITION_POLICY) == "Honor",
    )


class _ZoneResource(ApiStruct):
    name: str = ""
    capacity: Quantity = 0
    allocatable: Quantity = 0
    available: Quantity = 0


class _Zone(ApiStruct):
    name: str = ""
    resources: list[_ZoneResource] = []


class _NodeResourceTopology(ApiStruct):
    metadata: Metadata
    zones: list[_Zone] | None = None


def _zone_record(zone: _Zone) -> Zone:
    allocatable, batch = {}, {}
    for entry in zone.resources:
        if entry.name in ("cpu", "memory"):
            allocatable[entry.name] = parse_quantity(entry.allocatable)
        elif entry.name in (BATCH_CPU, BATCH_MEMORY):
            batch[entry.name] = tuple(map(parse_quantity, (entry.capacity, entry.allocatable, entry.available)))
    return Zone(zone.name, allocatable, tuple(entry.name for entry in zone.resources), batch)


def _topology_record(topology: _NodeResourceTopology) -> NodeResourceTopology:
    return NodeResourceTopology(
        name=topology.metadata.name,
        cpu_info=topology.metadata.annotations.get(CPU_BASIC_INFO, ""),
        zones=tuple(map(_zone_record, topology.zones or ())),
    )


NODE_METRIC = Kind("NodeMetric", "slo.koordinator.sh/v1alpha1", "nodemetrics", _NodeMetric, NodeMetric, _metric_record)
DEVICE = Kind("Device", "scheduling.koordinator.sh/v1alpha1", "devices", _Device, Device, _device_record)
TOPOLOGY = Kind(
    "NodeResourceTopology",
    "topology.node.k8s.io/v1alpha1",
    "noderesourcetopologies",
    _NodeResourceTopology,
    NodeResourceTopology,
    _topology_record,
)
