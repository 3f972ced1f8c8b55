"""Batch resources by NUMA zone, which koord-manager writes to the NodeResourceTopology."""

import math
from collections.abc import Iterable

from msgspec import Struct

from koordui.core import gojson
from koordui.core.capabilities import Release
from koordui.core.kinds import ApiStruct
from koordui.core.pods import Pod
from koordui.core.quantity import MILLI, UNIT, milli
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Resources
from noderesources.engine import formulas
from noderesources.engine.calculation import NodeValues, batch_ratio
from noderesources.engine.formulas import CPU, MEMORY, Dimension
from noderesources.engine.go_arithmetic import to_int64
from noderesources.engine.inputs import HighPriorityPod, NodeInputs, ResourceInputs, high_priority_pods
from noderesources.engine.names import RESOURCE_STATUS
from noderesources.engine.policies import Policies
from noderesources.engine.records import NodeMetric, NodeResourceTopology, Zone

_Terms = tuple[int, int, int]


class _NumaNodeResource(ApiStruct):
    node: int = 0


class _NumaStatus(ApiStruct):
    numa_node_resources: list[_NumaNodeResource] = []


class ZoneInputs(Struct, frozen=True, gc=False, array_like=True):
    """One zone's share of its node's inputs. It depends on neither the policies nor the time."""

    zone: Zone
    cpu: ResourceInputs
    memory: ResourceInputs


def build_zone_inputs(
    inputs: NodeInputs,
    pods: Iterable[Pod],
    metric: NodeMetric | None,
    topology: NodeResourceTopology | None,
    release: Release,
) -> list[ZoneInputs]:
    """Empty unless a zone lists cpu or memory."""
    if not topology or not any(zone.allocatable for zone in topology.zones):
        return []
    count = len(topology.zones)
    shares: list[tuple[list[_Terms], list[_Terms]]] = [([], []) for _ in range(count)]
    for entry in high_priority_pods(pods, metric, release):
        indexes = _zone_indexes(entry.pod, count)
        part = _share_of(entry, len(indexes))
        cpu, memory = part.terms(0), part.terms(1)
        for index in set(indexes):
            shares[index][0].append(cpu)
            shares[index][1].append(memory)
    system_cpu, system_memory = (_split(amounts.system_batch, count) for amounts in inputs.amounts_in(release))
    return [
        ZoneInputs(
            zone,
            _resource_inputs(zone.allocatable.get("cpu", 0), system_cpu, cpus),
            _resource_inputs(zone.allocatable.get("memory", 0), system_memory, memories),
        )
        for zone, (cpus, memories) in zip(topology.zones, shares, strict=True)
    ]


def zone_batch(
    inputs: NodeInputs, result: NodeValues, policies: Policies, zone_inputs: list[ZoneInputs]
) -> dict[str, Resources]:
    """Batch cpu and memory by zone name. Empty unless the node is active."""
    if result.state != "active":
        return {}
    settings, ratio = policies.colocation.strategy(inputs.node).values, batch_ratio(result)

    def batch(dimension: Dimension, whole: ResourceInputs, part: ResourceInputs) -> int:
        reserved = _split(formulas.reserved(whole, result.allocatable.get(dimension.name, 0)), len(zone_inputs))
        return formulas.batch(dimension, part, reserved, settings).capped

    zones = {}
    for entry in zone_inputs:
        cpu = milli(batch(CPU, inputs.cpu, entry.cpu))
        zones[entry.zone.name] = {
            BATCH_CPU: to_int64(cpu * 1000 * ratio) * MILLI if ratio > 1 else cpu * UNIT,
            BATCH_MEMORY: batch(MEMORY, inputs.memory, entry.memory),
        }
    return zones


def _resource_inputs(capacity: int, system: int, pod_terms: list[_Terms]) -> ResourceInputs:
    return ResourceInputs(
        capacity=capacity,
        system_batch=system,
        high_request=sum(request for request, _, _ in pod_terms),
        high_used=sum(used for _, used, _ in pod_terms),
        # Unlike the node's sum, a zone's includes the requests of pods without metrics.
        high_max=sum(max(request, larger) for request, _, larger in pod_terms),
    )


def _zone_indexes(pod: Pod | None, count: int) -> list[int]:
    """The zones that a pod is bound to, or else all of them."""
    text = pod.annotations.get(RESOURCE_STATUS) if pod else None
    placements = gojson.decode_or(text, _NumaStatus, _NumaStatus()).numa_node_resources
    return [entry.node for entry in placements if 0 <= entry.node < count] or list(range(count))


def _split(amount: int, parts: int) -> int:
    return math.ceil(float(milli(amount)) / parts) * MILLI


def _share_of(entry: HighPriorityPod, parts: int) -> HighPriorityPod:
    key, pod, request, usage = entry
    used = usage and (_split(usage[0], parts), _split(usage[1], parts))
    return HighPriorityPod(key, pod, (_split(request[0], parts), _split(request[1], parts)), used)
