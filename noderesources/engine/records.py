"""The slim records of NodeMetric, Device and NodeResourceTopology. Each carries the name of its Node."""

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds
from koordui.core.quantity import Quantity, parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Quantities, Resources, parse_resources

CPU_BASIC_INFO = "node.koordinator.sh/cpu-basic-info"
GPU_VENDOR = "node.koordinator.sh/gpu-vendor"
GPU_MODEL = "node.koordinator.sh/gpu-model"
GPU_DRIVER = "node.koordinator.sh/gpu-driver-version"
GPU_LABELS = (GPU_VENDOR, GPU_MODEL, GPU_DRIVER)
MAX_REASON, MAX_MESSAGE = 64, 256

CpuAndMemory = tuple[int, int]
"""Amounts of cpu and of memory."""


class ReportedUsage(Struct, frozen=True, gc=False, array_like=True):
    """What one pod or host application uses."""

    priority: str
    """A class such as ``koord-prod``, or empty."""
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


class DeviceInfo(Struct, frozen=True, gc=False, omit_defaults=True):
    type: str
    """``gpu``, ``rdma`` or ``fpga``."""
    minor: int | None = None
    id: str = ""
    health: bool = False
    resources: Resources = {}
    reason: str = ""
    """Why it is unhealthy, from its ``Healthy`` condition, as `message` is. Each is one line of bounded length."""
    message: str = ""


class Device(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    labels: dict[str, str] = {}
    """Those of `GPU_LABELS` only."""
    cards: tuple[DeviceInfo, ...] = ()


class Zone(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    allocatable: Resources = {}
    """Cpu and memory."""
    listed: tuple[str, ...] = ()
    """The names of all its resources, in their order."""
    batch: dict[str, tuple[int, int, int]] = {}
    """The capacity, allocatable and available of each batch resource."""


class NodeResourceTopology(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    cpu_info: str = ""
    """The annotation, as written."""
    zones: tuple[Zone, ...] = ()


def pair(resources: Resources) -> CpuAndMemory:
    return resources.get("cpu", 0), resources.get("memory", 0)


class _Amounts(ApiStruct):
    resources: Quantities | None = None

    def read(self) -> Resources:
        return parse_resources(self.resources or {})


class _NodeUsage(ApiStruct):
    node_usage: _Amounts = field(default_factory=_Amounts)
    system_usage: _Amounts = field(default_factory=_Amounts)


class _PodUsage(ApiStruct):
    namespace: str = ""
    name: str = ""
    priority: str = ""
    pod_usage: _Amounts = field(default_factory=_Amounts)


class _HostUsage(ApiStruct):
    priority: str = ""
    usage: _Amounts = field(default_factory=_Amounts)


class _Reclaimable(ApiStruct):
    resource: _Amounts = field(default_factory=_Amounts)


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


def _slim_metric(metric: _NodeMetric) -> NodeMetric:
    status, node = metric.status, metric.status.node_metric
    return NodeMetric(
        name=metric.metadata.name,
        updated=epoch_seconds(status.update_time),
        node_usage=node.node_usage.read() if node else None,
        system_usage=pair(node.system_usage.read()) if node else (0, 0),
        reclaimable=pair(status.prod_reclaimable_metric.resource.read()),
        pods={
            f"{p.namespace}/{p.name}": ReportedUsage(p.priority, pair(p.pod_usage.read())) for p in status.pods_metric
        },
        host_applications=tuple(
            ReportedUsage(a.priority, pair(a.usage.read())) for a in status.host_application_metric
        ),
        collect_policy=metric.spec.metric_collect_policy,
    )


class _Condition(ApiStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class _Card(_Amounts):
    type: str = ""
    minor: int | None = None
    id: str = ""
    health: bool = False
    conditions: list[_Condition] = []


class _DeviceSpec(ApiStruct):
    devices: list[_Card] = []


class _Device(ApiStruct):
    metadata: Metadata
    spec: _DeviceSpec = field(default_factory=_DeviceSpec)


def _line(text: str, limit: int) -> str:
    kept = " ".join("".join(char if char.isprintable() else " " for char in text[:limit]).split())
    return kept[: limit - 1] + "…" if len(text) > limit else kept


def _slim_card(card: _Card) -> DeviceInfo:
    failed = (c for c in card.conditions if not card.health and c.type == "Healthy" and c.status != "True")
    condition = next(failed, _Condition())
    reason, message = _line(condition.reason, MAX_REASON), _line(condition.message, MAX_MESSAGE)
    return DeviceInfo(card.type, card.minor, card.id, card.health, card.read(), reason, message)


def _slim_device(device: _Device) -> Device:
    labels = device.metadata.labels
    return Device(
        name=device.metadata.name,
        labels={key: labels[key] for key in GPU_LABELS if key in labels},
        cards=tuple(map(_slim_card, device.spec.devices)),
    )


class _ZoneResource(ApiStruct):
    name: str = ""
    capacity: Quantity = 0
    allocatable: Quantity = 0
    available: Quantity = 0


class _Zone(ApiStruct):
    name: str = ""
    resources: list[_ZoneResource] = []


class _Topology(ApiStruct):
    metadata: Metadata
    zones: list[_Zone] | None = None


def _slim_zone(zone: _Zone) -> Zone:
    batch = [r for r in zone.resources if r.name in (BATCH_CPU, BATCH_MEMORY)]
    return Zone(
        name=zone.name,
        allocatable={r.name: parse_quantity(r.allocatable) for r in zone.resources if r.name in ("cpu", "memory")},
        listed=tuple(r.name for r in zone.resources),
        batch={
            r.name: (parse_quantity(r.capacity), parse_quantity(r.allocatable), parse_quantity(r.available))
            for r in batch
        },
    )


def _slim_topology(topology: _Topology) -> NodeResourceTopology:
    return NodeResourceTopology(
        name=topology.metadata.name,
        cpu_info=topology.metadata.annotations.get(CPU_BASIC_INFO, ""),
        zones=tuple(map(_slim_zone, topology.zones or ())),
    )


NODE_METRIC = Kind("NodeMetric", "slo.koordinator.sh/v1alpha1", "nodemetrics", _NodeMetric, NodeMetric, _slim_metric)
DEVICE = Kind("Device", "scheduling.koordinator.sh/v1alpha1", "devices", _Device, Device, _slim_device)
TOPOLOGY = Kind(
    "NodeResourceTopology",
    "topology.node.k8s.io/v1alpha1",
    "noderesourcetopologies",
    _Topology,
    NodeResourceTopology,
    _slim_topology,
)
