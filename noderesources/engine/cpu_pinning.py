"""Pods with pinned cores on an amplified node. The scheduler multiplies those cores by the node's cpu ratio."""

import math
from collections.abc import Iterable

from msgspec import Struct, field

from koordui.core import gojson
from koordui.core.kinds import ApiStruct
from koordui.core.nodes import Node, count_cpus
from koordui.core.pods import Pod
from koordui.core.quantity import MILLI, UNIT, milli
from koordui.core.resources import format_fields
from koordui.core.scheduler_profiles import DEFAULT_SCHEDULER
from koordui.core.units import humanize
from koordui.core.wording import listed
from noderesources.engine.calculation import NodeValues
from noderesources.engine.go_arithmetic import INT64
from noderesources.engine.inputs import PROD, QOS_LABEL, active_pods, priority_class
from noderesources.engine.names import RESOURCE_STATUS

RESOURCE_SPEC = "scheduling.koordinator.sh/resource-spec"
NODE_BIND_POLICY = "node.koordinator.sh/cpu-bind-policy"
PINNING_POLICIES = ("FullPCPUsOnly", "SpreadByPCPUs")
"""On a node with one of these, the scheduler pins the cores of every pod."""


class PinnedPod(Struct, frozen=True):
    pod: str
    cpu: int
    """The cores that it is pinned to."""
    amplified: int
    """How much of the node's allocatable cpu those cores take."""


class _ResourceSpec(ApiStruct):
    required: str = field(default="", name="requiredCPUBindPolicy")
    preferred: str = field(default="", name="preferredCPUBindPolicy")


class _CpusetStatus(ApiStruct):
    cpuset: str = ""


def pinned_pods(node: Node, pods: Iterable[Pod], result: NodeValues) -> list[PinnedPod]:
    """Sorted by name. Empty unless the node's calculated cpu ratio is above 1."""
    if (ratio := result.amplification.get("cpu", 1)) <= 1:
        return []
    pinned = sorted((pod.key, cpu) for pod in active_pods(pods) if (cpu := pinned_cpu(node, pod)))
    return [PinnedPod(key, cpu, amplified_cpu(cpu, ratio)) for key, cpu in pinned]


def amplified_cpu(cpu: int, ratio: float) -> int:
    """How much of a node's allocatable cpu these pinned cores take."""
    return math.ceil(min(milli(cpu) * ratio, INT64)) * MILLI


def pinning_note(pinned: list[PinnedPod], result: NodeValues) -> str:
    if not pinned:
        return ""
    names = listed(entry.pod for entry in pinned)
    subject = f"The pod {names} has" if len(pinned) == 1 else f"The pods {names} have"
    cpu, amplified = sum(entry.cpu for entry in pinned), sum(entry.amplified for entry in pinned)
    return (
        f"{subject} {humanize(cpu, 'cpu')} pinned. The scheduler amplifies pinned cores too, so that takes "
        f"{humanize(amplified, 'cpu')} of the node's {humanize(result.allocatable.get('cpu', 0), 'cpu')}."
    )


def format_pinned_pods(pinned: list[PinnedPod]) -> dict[str, dict[str, str | None]]:
    """The pods as ``koordui evaluate`` and REST return them."""
    return {entry.pod: format_fields(entry, "cpu", "cpu", "amplified") for entry in pinned}


def pinned_cpu(node: Node, pod: Pod) -> int:
    """The cpuset that the scheduler recorded. If it recorded nothing, the cores that it would pin."""
    try:
        if RESOURCE_STATUS in pod.annotations:
            cpuset = gojson.decode(pod.annotations[RESOURCE_STATUS], _CpusetStatus).cpuset
            return count_cpus(cpuset) * UNIT if cpuset else 0
        cpu = pod.request.with_overhead.get("cpu", 0)
        return cpu if cpu % UNIT == 0 and _would_pin(node, pod) else 0
    except ValueError:
        return 0


def _would_pin(node: Node, pod: Pod) -> bool:
    """Raises ValueError for a malformed annotation, as the scheduler refuses such a pod."""
    if pod.scheduler in ("", DEFAULT_SCHEDULER):
        return False
    return asks_for_pinning(pod) or node.labels.get(NODE_BIND_POLICY) in PINNING_POLICIES


def asks_for_pinning(pod: Pod) -> bool:
    """Whether koord-scheduler pins the pod's cores on any node. Raises ValueError for a malformed annotation."""
    text = pod.annotations.get(RESOURCE_SPEC)
    spec = _ResourceSpec() if text is None else gojson.decode(text, _ResourceSpec)
    pins = (spec.required or spec.preferred) in ("", "Default", "FullPCPUs", "SpreadByPCPUs")
    return pins and pod.labels.get(QOS_LABEL) in ("LSE", "LSR") and priority_class(pod) == PROD
