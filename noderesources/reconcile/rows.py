"""From a node's inputs to the values of its row."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, Resources, format_resources
from koordui.core.units import scaled
from koordui.db.fields import to_json
from noderesources.amounts import AMOUNT_COLUMNS, STORED_COLUMNS, Amounts
from noderesources.engine.calculation import NodeValues
from noderesources.engine.eviction import EvictionRisk, eviction_risk, measured_until
from noderesources.engine.fields import AMPLIFICATION, COLOCATION, NORMALIZATION
from noderesources.engine.gpus import GpuInventory
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import (
    AMPLIFICATION_RATIO,
    COLOCATED_RESOURCES,
    GPU_CORE,
    GPU_MEMORY,
    GPU_MEMORY_RATIO,
    NORMALIZATION_RATIO,
    PLUGIN_GPU,
)
from noderesources.engine.patches import NodeDrift, find_drift
from noderesources.engine.policies import Policies, Policy

AGREEMENT = {
    COLOCATION: "colocation_agrees",
    AMPLIFICATION: "amplification_agrees",
    NORMALIZATION: "normalization_agrees",
}
"""Each kind of policy, and the column that says whether a Node has what it gives."""

_POLICY_OF = {NORMALIZATION_RATIO: NORMALIZATION} | dict.fromkeys((AMPLIFICATION_RATIO, "cpu", "memory"), AMPLIFICATION)


class ObservedNode(Struct, gc=False):
    """What is known of a node before any policy is applied."""

    inputs: NodeInputs
    gpus: GpuInventory
    companions: str


def row(basis: ObservedNode, result: NodeValues, policies: Policies, thresholds: Policy, now: float) -> dict[str, Any]:
    """Database values by column."""
    inputs, gpus, node = basis.inputs, basis.gpus, basis.inputs.node
    amounts = _amounts(basis, result)
    differing, evicting = find_drift(inputs, result, policies), eviction_risk(inputs, thresholds, policies, now)
    degrades_at = measured_until(inputs, policies) if evicting else result.degrades_at
    behind = {_POLICY_OF.get(difference.name, COLOCATION) for difference in differing}
    texts = {
        "rendered": to_json(_rendered(inputs, result, amounts, differing, evicting)),
        "result": to_json(result),
        "gpus": to_json(gpus),
        "inputs": to_json(inputs),
        "companions": basis.companions,
    }
    return {
        "state": result.state,
        "agrees": not differing,
        **{column: kind not in behind for kind, column in AGREEMENT.items()},
        "degrades_at": degrades_at,
        "ready": node.ready,
        "cordoned": node.cordoned,
        "colocated": any(name in node.capacity or name in node.allocatable for name in COLOCATED_RESOURCES),
        "amplified": any(ratio > 1 for ratio in result.amplification.values()),
        "failing": bool(result.failures),
        "at_eviction_threshold": evicting is not None,
        "pods": inputs.pods,
        **{column: figure.value(amounts) for column, figure in AMOUNT_COLUMNS.items()},
        **{column: scaled(node.allocatable.get(name, 0), name) for column, (_, name) in STORED_COLUMNS.items()},
        "gpu_model": gpus.model,
        "gpu_driver": gpus.driver,
        "gpu_memory": scaled(sum(card.memory for card in gpus.cards), GPU_MEMORY),
        "gpu_unhealthy": sum(not card.healthy for card in gpus.cards),
        "gpu_disagreements": len(gpus.disagreements),
        "digest": _digest("".join(texts.values()) + str(degrades_at)),
        "labels_digest": _digest(to_json(node.labels)),
        **texts,
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _amounts(basis: ObservedNode, result: NodeValues) -> Amounts:
    inputs, node = basis.inputs, basis.inputs.node
    if basis.gpus.cards:
        cards, healthy = len(basis.gpus.cards) * UNIT, inputs.gpus * UNIT
    else:
        cards, healthy = node.capacity.get(PLUGIN_GPU, 0), node.allocatable.get(PLUGIN_GPU, 0)
    used = {"cpu": inputs.cpu.used or 0, "memory": inputs.memory.used or 0}
    return Amounts(
        physical={"cpu": inputs.cpu.capacity, "memory": inputs.memory.capacity, GPU: cards * 100},
        allocatable=result.resources | result.allocatable | {GPU: healthy * 100},
        requested=inputs.requested | {GPU: gpu_request(inputs.requested)},
        used={} if result.state == "degraded" or inputs.cpu.used is None else used,
    )


def gpu_request(requested: Resources) -> int:
    """Whole cards and shares, however they are asked for, as an amount of ``koordinator.sh/gpu``."""
    shares = max(requested.get(GPU_CORE, 0), requested.get(GPU_MEMORY_RATIO, 0))
    return requested.get(PLUGIN_GPU, 0) * 100 + requested.get(GPU, 0) + shares


def _rendered(
    inputs: NodeInputs, result: NodeValues, amounts: Amounts, differing: list[NodeDrift], evicting: EvictionRisk | None
) -> dict[str, object]:
    node = inputs.node
    return {
        "name": node.name,
        "state": result.state,
        "reason": result.reason,
        **result.as_json(),
        "physical": format_resources({name: amount for name, amount in amounts.physical.items() if amount}),
        "requested": format_resources(inputs.requested),
        "used": format_resources(amounts.used),
        "pods": inputs.pods,
        "ready": node.ready,
        "cordoned": node.cordoned,
        "reported": None if inputs.updated is None else datetime.fromtimestamp(inputs.updated, UTC),
        "agrees": not differing,
        "differences": differing,
        "eviction": evicting,
        "labels": node.labels,
    }
