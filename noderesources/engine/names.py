"""The resources, labels and annotations that Koordinator's node resource controller reads and writes."""

from koordui.core.capabilities import Capability, Release
from koordui.core.quantity import UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY

GPU_CORE = "koordinator.sh/gpu-core"
GPU_MEMORY = "koordinator.sh/gpu-memory"
GPU_MEMORY_RATIO = "koordinator.sh/gpu-memory-ratio"
GPU_SHARED = "koordinator.sh/gpu.shared"
RDMA = "koordinator.sh/rdma"
PLUGIN_GPU = "nvidia.com/gpu"

COLOCATED_RESOURCES = (MID_CPU, MID_MEMORY, BATCH_CPU, BATCH_MEMORY)
_KOORDINATOR_GPU_NAMES = (GPU, GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED)
NPU_NAMES = ("huawei.com/npu-core", "huawei.com/npu-cpu", "huawei.com/npu-dvpp")
GPU_NAMES = _KOORDINATOR_GPU_NAMES + NPU_NAMES
DEVICE_NAMES = (*GPU_NAMES, RDMA)
MANAGED_RESOURCES = COLOCATED_RESOURCES + DEVICE_NAMES

WHOLE_CARD = 100 * UNIT
"""One card, as an amount of `GPU`, `GPU_CORE`, `GPU_SHARED` or `RDMA`."""

RESOURCE_STATUS = "scheduling.koordinator.sh/resource-status"
"""On a pod: the cores and NUMA zones that the scheduler gave it."""

_PREFIX = "node.koordinator.sh/"
AMPLIFICATION_RATIO = _PREFIX + "resource-amplification-ratio"
NORMALIZATION_RATIO = _PREFIX + "cpu-normalization-ratio"
NORMALIZATION_ENABLED = _PREFIX + "cpu-normalization-enabled"
COLOCATION_STRATEGY = _PREFIX + "colocation-strategy"
ORIGIN = _PREFIX + "originExtendedAllocatable"
RAW_ALLOCATABLE = _PREFIX + "raw-allocatable"
THIRD_PARTY = _PREFIX + "thirdPartyAllocations"
RATIO_LABELS = {
    _PREFIX + "cpu-reclaim-ratio": "cpuReclaimThresholdPercent",
    _PREFIX + "memory-reclaim-ratio": "memoryReclaimThresholdPercent",
    _PREFIX + "mid-static-cpu-reserved-ratio": "midStaticCPUReservedPercent",
    _PREFIX + "mid-static-memory-reserved-ratio": "midStaticMemoryReservedPercent",
}
"""Each label, and the colocation field that it overrides."""


def gpu_names(release: Release) -> tuple[str, ...]:
    """Those of `GPU_NAMES` that this release of koord-manager writes and removes."""
    return GPU_NAMES if release.has(Capability.GPU_VENDORS) else _KOORDINATOR_GPU_NAMES
