"""The resources, labels and annotations of a Node that Koordinator's node resource controller reads and writes."""

from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY

GPU_CORE = "koordinator.sh/gpu-core"
GPU_MEMORY = "koordinator.sh/gpu-memory"
GPU_MEMORY_RATIO = "koordinator.sh/gpu-memory-ratio"
GPU_SHARED = "koordinator.sh/gpu.shared"
RDMA = "koordinator.sh/rdma"
PLUGIN_GPU = "nvidia.com/gpu"

COLOCATED_RESOURCES = (MID_CPU, MID_MEMORY, BATCH_CPU, BATCH_MEMORY)
GPU_NAMES = (
    GPU,
    GPU_CORE,
    GPU_MEMORY,
    GPU_MEMORY_RATIO,
    GPU_SHARED,
    "huawei.com/npu-core",
    "huawei.com/npu-cpu",
    "huawei.com/npu-dvpp",
)
DEVICE_NAMES = (*GPU_NAMES, RDMA)
MANAGED_RESOURCES = COLOCATED_RESOURCES + DEVICE_NAMES

_N = "node.koordinator.sh/"
AMPLIFICATION_RATIO = _N + "resource-amplification-ratio"
NORMALIZATION_RATIO = _N + "cpu-normalization-ratio"
NORMALIZATION_ENABLED = _N + "cpu-normalization-enabled"
COLOCATION_STRATEGY = _N + "colocation-strategy"
ORIGIN = _N + "originExtendedAllocatable"
RAW_ALLOCATABLE = _N + "raw-allocatable"
THIRD_PARTY = _N + "thirdPartyAllocations"
RATIO_LABELS = {
    _N + "cpu-reclaim-ratio": "cpuReclaimThresholdPercent",
    _N + "memory-reclaim-ratio": "memoryReclaimThresholdPercent",
    _N + "mid-static-cpu-reserved-ratio": "midStaticCPUReservedPercent",
    _N + "mid-static-memory-reserved-ratio": "midStaticMemoryReservedPercent",
}
"""Each label, and the colocation field that it overrides."""
