"""Builds a node's database row from its inputs and from what the engine calculated."""

from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from koordui.core.digests import digest
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, format_resources, mask
from koordui.core.units import scaled
from koordui.db.fields import to_json
from noderesources.engine.calculation import NodeValues
from noderesources.engine.cards import PER_CARD, cards_of
from noderesources.engine.eviction import EvictionRisk, eviction_risk, measured_until
from noderesources.engine.fields import AMPLIFICATION, COLOCATION, NORMALIZATION, unsupported_policy
from noderesources.engine.gpus import GpuInventory
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import (
    AMPLIFICATION_RATIO,
    COLOCATED_RESOURCES,
    GPU_MEMORY,
    NORMALIZATION_RATIO,
    WHOLE_CARD,
)
from noderesources.engine.patches import NodeDrift, find_drift
from noderesources.engine.policies import Policies, Policy
from noderesources.engine.scheduling.device_requests import WHOLE_CARDS
from noderesources.engine.totals import AMOUNT_COLUMNS, STORED_COLUMNS, Amounts
from noderesources.models import AGREEMENT_COLUMNS

_POLICY_OF = {NORMALIZATION_RATIO: NORMALIZATION} | dict.fromkeys((AMPLIFICATION_RATIO, "cpu", "memory"), AMPLIFICATION)


class ObservedNode(Struct, gc=False):
    """What is known of a node before any policy is applied."""

    inputs: NodeInputs
    gpus: GpuInventory
    control_inputs: str
    """`write_plan.ControlInputs` as JSON, or empty in observe mode."""
    info: str
    """The node's `NodeInfo` as JSON."""
    info_digest: str

    @property
    def name(self) -> str:
        return self.inputs.node.name


def build_row(
    observed: ObservedNode, result: NodeValues, policies: Policies, thresholds: Policy, now: float
) -> dict[str, Any]:
    """The value of each column, ready for the database."""
    inputs, gpus, node = observed.inputs, observed.gpus, observed.inputs.node
    amounts = _amounts(observed, result)
    differences, eviction = find_drift(inputs, result, policies), eviction_risk(inputs, thresholds, policies, now)
    degrades_at = measured_until(inputs, policies) if eviction else result.degrades_at
    not_in_effect = {_POLICY_OF.get(difference.name, COLOCATION) for difference in differences}
    if AMPLIFICATION in not_in_effect and unsupported_policy(AMPLIFICATION, policies.amplification.release):
        # In such a release, the amplification ratio comes from normalization alone.
        not_in_effect = (not_in_effect - {AMPLIFICATION}) | {NORMALIZATION}
    texts = {
        "rendered": to_json(_rendered(inputs, result, amounts, differences, eviction)),
        "gpus": to_json(gpus),
        "inputs": to_json(inputs),
        "control_inputs": observed.control_inputs,
    }
    return {
        "state": result.state,
        "agrees": not differences,
        **{column: kind not in not_in_effect for kind, column in AGREEMENT_COLUMNS.items()},
        "degrades_at": degrades_at,
        "ready": node.ready,
        "cordoned": node.cordoned,
        "colocated": any(name in node.capacity or name in node.allocatable for name in COLOCATED_RESOURCES),
        "amplified": any(ratio > 1 for ratio in result.amplification.values()),
        "ratio_fails": bool(result.failures),
        "at_eviction_threshold": eviction is not None,
        "pods": inputs.pods,
        **{name: column.value(amounts) for name, column in AMOUNT_COLUMNS.items()},
        **{column: scaled(node.allocatable.get(name, 0), name) for column, (_, name) in STORED_COLUMNS.items()},
        "gpu_model": gpus.model,
        "gpu_driver": gpus.driver,
        "gpu_memory": scaled(sum(card.memory for card in gpus.cards), GPU_MEMORY),
        "gpu_reserved": gpus.reserved,
        "gpu_unhealthy": sum(not card.healthy for card in gpus.cards),
        "gpu_disagreements": len(gpus.disagreements),
        "info": observed.info,
        "info_digest": observed.info_digest,
        "digest": digest((texts, degrades_at, observed.info_digest)),
        "labels_digest": digest(node.labels),
        **texts,
    }


def _amounts(observed: ObservedNode, result: NodeValues) -> Amounts:
    inputs, node = observed.inputs, observed.inputs.node
    if observed.gpus.cards:
        cards, healthy = len(observed.gpus.cards) * UNIT, inputs.gpus * UNIT
    else:
        cards, healthy = (cards_of(mask(offer, WHOLE_CARDS)) for offer in (node.capacity, node.allocatable))
    used = {"cpu": inputs.cpu.used or 0, "memory": inputs.memory.used or 0}
    return Amounts(
        physical={"cpu": inputs.cpu.capacity, "memory": inputs.memory.capacity, GPU: cards * PER_CARD},
        allocatable=result.offered | {GPU: healthy * PER_CARD},
        requested=inputs.requested | {GPU: round(observed.gpus.allocated * WHOLE_CARD)},
        used={} if result.state == "degraded" or inputs.cpu.used is None else used,
    )


def _rendered(
    inputs: NodeInputs,
    result: NodeValues,
    amounts: Amounts,
    differences: list[NodeDrift],
    eviction: EvictionRisk | None,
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
        "agrees": not differences,
        "differences": differences,
        "eviction": eviction,
        "labels": node.labels,
    }
