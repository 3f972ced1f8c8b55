"""Batch resources by NUMA zone, which koord-manager writes to the NodeResourceTopology."""

import math
from collections.abc import Iterable

from koordui.core import gojson
from koordui.core.kinds import Wire
from koordui.core.pods import Pod
from koordui.core.quantity import MILLI, UNIT, milli
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Resources
from noderesources.engine import formulas
from noderesources.engine.arithmetic import trunc
from noderesources.engine.formulas import CPU, MEMORY
from noderesources.engine.inputs import Consumer, Inputs, Load, consumers
from noderesources.engine.policies import Policies
from noderesources.engine.records import NodeMetric, Pair, Topology
from noderesources.engine.settle import Result, batch_ratio

RESOURCE_STATUS = "scheduling.koordinator.sh/resource-status"


class _Placement(Wire):
    node: int = 0


class _ResourceStatus(Wire):
    numa_node_resources: list[_Placement] = []


def zone_batch(
    inputs: Inputs,
    result: Result,
    policies: Policies,
    pods: Iterable[Pod],
    metric: NodeMetric | None,
    topology: Topology | None,
) -> dict[str, Resources]:
    """Batch cpu and memory by zone name. Empty unless the node is active and a zone lists cpu or memory."""
    if result.state != "active" or not topology or not any(zone.allocatable for zone in topology.zones):
        return {}
    count = len(topology.zones)
    settings = policies.colocation.strategy(inputs.node).values
    placed = [(consumer, _positions(consumer.pod, count)) for consumer in consumers(pods, metric)]
    zones = {}
    for position, zone in enumerate(topology.zones):
        here = [_part(consumer, len(positions)) for consumer, positions in placed if position in positions]
        amounts = []
        for index, (of, whole) in enumerate(((CPU, inputs.cpu), (MEMORY, inputs.memory))):
            load = _load(zone.allocatable.get(of.name, 0), _split(whole.system_batch, count), here, index)
            reserved = _split(formulas.reserved(whole, result.allocatable.get(of.name, 0)), count)
            amounts.append(formulas.batch(of, load, reserved, settings).capped)
        cpu, ratio = milli(amounts[0]), batch_ratio(result)
        zones[zone.name] = {
            BATCH_CPU: trunc(cpu * 1000 * ratio) * MILLI if ratio > 1 else cpu * UNIT,
            BATCH_MEMORY: amounts[1],
        }
    return zones


def _load(capacity: int, system: int, here: list[Consumer], index: int) -> Load:
    counted = [consumer.counted(index) for consumer in here]
    return Load(
        capacity=capacity,
        system_batch=system,
        high_request=sum(request for request, _, _ in counted),
        high_used=sum(used for _, used, _ in counted),
        # Unlike the node's sum, a zone's includes the requests of pods without metrics.
        high_max=sum(max(request, larger) for request, _, larger in counted),
    )


def _positions(pod: Pod | None, count: int) -> list[int]:
    """The zones that a pod is bound to, or else all of them."""
    try:
        status = gojson.decode(pod.annotations.get(RESOURCE_STATUS, "{}") if pod else "{}", _ResourceStatus)
    except ValueError:
        status = _ResourceStatus()
    return [entry.node for entry in status.numa_node_resources if 0 <= entry.node < count] or list(range(count))


def _split(amount: int, parts: int) -> int:
    return math.ceil(float(milli(amount)) / parts) * MILLI


def _part(consumer: Consumer, parts: int) -> Consumer:
    def split(amounts: Pair) -> Pair:
        return _split(amounts[0], parts), _split(amounts[1], parts)

    return consumer._replace(request=split(consumer.request), usage=consumer.usage and split(consumer.usage))
