"""Batch resources by NUMA zone, which koord-manager writes to the NodeResourceTopology."""

import math
from collections.abc import Iterable

from msgspec import Struct

from koordui.core import gojson
from koordui.core.kinds import ApiStruct
from koordui.core.pods import Pod
from koordui.core.quantity import MILLI, UNIT, milli
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Resources
from noderesources.engine import formulas
from noderesources.engine.calculation import NodeValues, batch_ratio
from noderesources.engine.formulas import CPU, MEMORY, Dimension
from noderesources.engine.go_arithmetic import to_int64
from noderesources.engine.inputs import HighPriorityPod, NodeInputs, ResourceInputs, high_priority_pods
from noderesources.engine.policies import Policies
from noderesources.engine.records import NodeMetric, NodeResourceTopology, Zone

RESOURCE_STATUS = "scheduling.koordinator.sh/resource-status"

_Terms = tuple[int, int, int]


class _Placement(ApiStruct):
    node: int = 0


class _ResourceStatus(ApiStruct):
    numa_node_resources: list[_Placement] = []


class ZoneInputs(Struct, frozen=True, gc=False, array_like=True):
    """Like a node's inputs, it depends on neither policy nor time."""

    zone: Zone
    cpu: ResourceInputs
    memory: ResourceInputs


def build_zone_inputs(
    inputs: NodeInputs, pods: Iterable[Pod], metric: NodeMetric | None, topology: NodeResourceTopology | None
) -> list[ZoneInputs]:
    """Empty unless a zone lists cpu or memory."""
    if not topology or not any(zone.allocatable for zone in topology.zones):
        return []
    count = len(topology.zones)
    shares: list[tuple[list[_Terms], list[_Terms]]] = [([], []) for _ in range(count)]
    for consumer in high_priority_pods(pods, metric):
        positions = _positions(consumer.pod, count)
        part = _part(consumer, len(positions))
        cpu, memory = part.counted(0), part.counted(1)
        for position in set(positions):
            shares[position][0].append(cpu)
            shares[position][1].append(memory)
    return [
        ZoneInputs(
            zone,
            _load(zone.allocatable.get("cpu", 0), _split(inputs.cpu.system_batch, count), cpus),
            _load(zone.allocatable.get("memory", 0), _split(inputs.memory.system_batch, count), memories),
        )
        for zone, (cpus, memories) in zip(topology.zones, shares, strict=True)
    ]


def zone_batch(
    inputs: NodeInputs, result: NodeValues, policies: Policies, loads: list[ZoneInputs]
) -> dict[str, Resources]:
    """Batch cpu and memory by zone name. Empty unless the node is active."""
    if result.state != "active":
        return {}
    settings, ratio = policies.colocation.strategy(inputs.node).values, batch_ratio(result)

    def batch(of: Dimension, whole: ResourceInputs, part: ResourceInputs) -> int:
        reserved = _split(formulas.reserved(whole, result.allocatable.get(of.name, 0)), len(loads))
        return formulas.batch(of, part, reserved, settings).capped

    zones = {}
    for load in loads:
        cpu = milli(batch(CPU, inputs.cpu, load.cpu))
        zones[load.zone.name] = {
            BATCH_CPU: to_int64(cpu * 1000 * ratio) * MILLI if ratio > 1 else cpu * UNIT,
            BATCH_MEMORY: batch(MEMORY, inputs.memory, load.memory),
        }
    return zones


def _load(capacity: int, system: int, counted: list[_Terms]) -> ResourceInputs:
    return ResourceInputs(
        capacity=capacity,
        system_batch=system,
        high_request=sum(request for request, _, _ in counted),
        high_used=sum(used for _, used, _ in counted),
        # Unlike the node's sum, a zone's includes the requests of pods without metrics.
        high_max=sum(max(request, larger) for request, _, larger in counted),
    )


def _positions(pod: Pod | None, count: int) -> list[int]:
    """The zones that a pod is bound to, or else all of them."""
    text = pod.annotations.get(RESOURCE_STATUS) if pod else None
    try:
        placements = gojson.decode(text, _ResourceStatus).numa_node_resources if text else []
    except ValueError:
        placements = []
    return [entry.node for entry in placements if 0 <= entry.node < count] or list(range(count))


def _split(amount: int, parts: int) -> int:
    return math.ceil(float(milli(amount)) / parts) * MILLI


def _part(consumer: HighPriorityPod, parts: int) -> HighPriorityPod:
    key, pod, request, usage = consumer
    used = usage and (_split(usage[0], parts), _split(usage[1], parts))
    return HighPriorityPod(key, pod, (_split(request[0], parts), _split(request[1], parts)), used)
