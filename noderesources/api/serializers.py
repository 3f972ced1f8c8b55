"""The JSON of the node endpoints.

The serializers describe the responses for the OpenAPI schema. For speed, the responses themselves are plain
dictionaries from the functions at the end, or JSON that was rendered when the node was reconciled.
"""

from typing import Any, get_args

import msgspec
from msgspec import Struct, structs
from msgspec.structs import asdict
from rest_framework import serializers
from rest_framework.serializers import BooleanField, CharField, DictField, FloatField, IntegerField

from koordui.core.nodes import Taint
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_fields, format_resources
from koordui.web.schema import ProblemSerializer
from noderesources.engine.cpu_pinning import format_pinned_pods
from noderesources.engine.derivation import EffectiveSetting, ResourceAmplification, Waterfall, WaterfallStep
from noderesources.engine.eviction import EvictionRisk
from noderesources.engine.gpus import GpuCard, GpuInventory
from noderesources.engine.names import GPU_CORE, GPU_MEMORY
from noderesources.engine.patches import NodeDrift
from noderesources.engine.records import CpuAndMemory
from noderesources.engine.totals import Amounts, CapacityTotals
from noderesources.models import Node
from noderesources.snapshot import NodeDetail

MAX_EXAMPLES = 100


def _quantities(help_text: str = "") -> DictField:
    return DictField(child=CharField(), help_text=help_text)


_PLAIN_FIELDS = {str: CharField, bool: BooleanField, int: IntegerField, float: FloatField}


class _StructSerializer(serializers.Serializer[Any]):
    # As a ModelSerializer does with a model, this adds the fields of `struct` that the class does not declare.
    struct: type[Struct]

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        for field in structs.fields(self.struct):
            if field.name not in fields:
                plain, *optional = get_args(field.type) or [field.type]
                fields[field.name] = _PLAIN_FIELDS[plain](allow_null=bool(optional))
        return fields


class NodeDifferenceSerializer(_StructSerializer):
    struct = NodeDrift
    name = CharField(help_text="A resource, label or annotation.")


class NodeEvictionSerializer(_StructSerializer):
    struct = EvictionRisk
    used_percent = IntegerField(help_text="Memory use as a share of capacity, rounded down.")
    layer = CharField(help_text="Where the threshold comes from: `default`, `cluster` or a rule.")


class NodeSerializer(serializers.Serializer[Any]):
    name = CharField()
    state = CharField(help_text=f"One of {', '.join(Node.State.values)}.")
    reason = CharField(help_text="Why the node is not active.")
    resources = _quantities("The mid, batch, GPU and RDMA resources that the policies give the node.")
    amplification = DictField(child=FloatField())
    allocatable = _quantities("Cpu and memory.")
    physical = _quantities()
    requested = _quantities()
    used = _quantities("Empty if the node has no current metrics.")
    pods = IntegerField()
    ready = BooleanField()
    cordoned = BooleanField()
    reported = serializers.DateTimeField(allow_null=True)
    agrees = BooleanField()
    differences = NodeDifferenceSerializer(many=True)
    eviction = NodeEvictionSerializer(allow_null=True, help_text="Set if memory use is at the eviction threshold.")
    labels = DictField(child=CharField())


class WaterfallStepSerializer(_StructSerializer):
    struct = WaterfallStep
    amount = CharField(help_text="A signed change or, for a total, the sum so far.")
    kind = CharField(help_text="`total` or `change`.")


class WaterfallSerializer(serializers.Serializer[Any]):
    resource = CharField()
    steps = WaterfallStepSerializer(many=True)
    binding = CharField(help_text="A sentence that says what limits the amount.")


class NodeSettingSerializer(_StructSerializer):
    struct = EffectiveSetting
    value = serializers.JSONField(allow_null=True)
    layer = CharField(help_text="Where the value comes from: `default`, `cluster`, a rule, `annotation` or `label`.")


class AmplifiedSerializer(_StructSerializer):
    struct = ResourceAmplification
    raw = CharField()
    allocatable = CharField()


class StaleMetricsCostSerializer(serializers.Serializer[Any]):
    resource = CharField()
    if_fresh = CharField(help_text="What the node would offer if its last metrics were current.")
    offered = CharField(help_text="What the Node object offers now.")
    requested = CharField(help_text="What the node's pods request.")


class NodeDerivationSerializer(serializers.Serializer[Any]):
    waterfalls = WaterfallSerializer(many=True)
    settings = NodeSettingSerializer(many=True)
    amplification = AmplifiedSerializer(many=True)
    cpu_ratio_explanation = CharField(
        help_text="Normalization times amplification, as a sentence. Empty unless above 1."
    )
    stale_metrics_cost = StaleMetricsCostSerializer(many=True, help_text="Empty unless the node is degraded.")
    webhook = BooleanField(help_text="Whether Koordinator's Node webhook is on.")
    without_metrics = DictField(
        child=_quantities(), help_text="Pods that have no metrics, so their requests count as their usage."
    )
    without_pods = DictField(child=_quantities(), help_text="The last usage of pods that are gone, which still counts.")
    pinned_pods = DictField(
        child=_quantities(), help_text="On an amplified node, each pinned `cpu` and its `amplified` amount."
    )
    notes = serializers.ListField(child=CharField())


class GpuCardSerializer(_StructSerializer):
    struct = GpuCard
    reason = CharField(help_text="Why the card is unhealthy, from the Device. This and `message` may be empty.")
    memory = CharField()
    core = CharField(help_text="100 is a whole card.")
    allocated_memory = CharField()
    allocated_core = CharField()
    pods = DictField(child=_quantities())
    reservations = serializers.ListField(child=CharField())


class NodeGpusSerializer(_StructSerializer):
    struct = GpuInventory
    node = CharField()
    cards = GpuCardSerializer(many=True)
    disagreements = ProblemSerializer(many=True)


class WriteErrorSerializer(serializers.Serializer[Any]):
    kind = CharField()
    message = CharField()


class TaintSerializer(_StructSerializer):
    struct = Taint


class NodeDetailSerializer(NodeSerializer):
    taints = TaintSerializer(many=True)
    derivation = NodeDerivationSerializer()
    gpus = NodeGpusSerializer()
    write_errors = WriteErrorSerializer(many=True)


class CapacitySerializer(serializers.Serializer[Any]):
    value = CharField(allow_null=True, help_text="The label's value. Null for nodes without it, or without `group`.")
    nodes = IntegerField()
    degraded = IntegerField()
    agreeing = IntegerField()
    physical = _quantities()
    allocatable = _quantities("Amplified cpu and memory, mid, batch and healthy GPUs.")
    requested = _quantities()
    used = _quantities()
    measured = IntegerField(help_text="How many nodes count in `used`.")


class GpuModelSerializer(serializers.Serializer[Any]):
    model = CharField()
    driver = CharField()
    nodes = IntegerField()
    cards = FloatField()
    healthy = FloatField()
    allocated = FloatField(help_text="The cards that pods hold, under any resource name.")
    reserved = FloatField(help_text="The cards that Reservations hold and no pod has taken.")
    unschedulable = FloatField(help_text="The healthy cards that nothing holds, on cordoned or unready nodes.")
    free = FloatField(help_text="The healthy cards that nothing holds, on the other nodes.")
    memory = CharField()
    disagreeing = IntegerField(help_text="Nodes that disagree with their Device.")


class NodePolicySerializer(serializers.Serializer[Any]):
    kind = CharField()
    key = CharField(help_text="Its key in the ConfigMap.")
    stored = BooleanField(help_text="Whether the ConfigMap has that key.")
    revision = CharField()
    enabled = BooleanField(help_text="The cluster's `enable`, in the version that is in effect.")
    rules = IntegerField()
    error = CharField(source="policy.error", help_text="Why Koordinator rejects the stored document.")
    settings = serializers.ListField(
        source="setting_names",
        child=CharField(),
        help_text="The fields that the cluster's koord-manager reads. Empty if it does not read this policy.",
    )
    ineffective = serializers.ListField(
        source="flaw_messages", child=CharField(), help_text="A sentence for each stored setting that has no effect."
    )
    unread_keys = serializers.ListField(
        child=CharField(), help_text="ConfigMap keys that look meant for this policy, but that Koordinator ignores."
    )
    nodes = IntegerField()
    agreeing = IntegerField(help_text="How many Nodes have the values that the policy gives them.")


class SelectorSerializer(serializers.Serializer[Any]):
    matchLabels = DictField(child=CharField(allow_blank=True), required=False)
    matchExpressions = serializers.ListField(child=DictField(), required=False)


class MatchesSerializer(serializers.Serializer[Any]):
    count = IntegerField()
    total = IntegerField(help_text="How many nodes the cluster has.")
    nodes = serializers.ListField(child=CharField(), help_text=f"The first {MAX_EXAMPLES}, by name.")


def serialize_node_detail(detail: NodeDetail) -> dict[str, Any]:
    node, derivation = detail.node, detail.derivation
    listed: dict[str, Any] = msgspec.json.decode(node.rendered)
    return listed | {
        "eviction": detail.eviction,
        "taints": [asdict(taint) for taint in node.taints],
        "derivation": {
            "waterfalls": [_waterfall(waterfall) for waterfall in derivation.waterfalls],
            "settings": derivation.settings,
            "amplification": [
                asdict(entry) | format_fields(entry, entry.resource, "raw", "allocatable")
                for entry in derivation.amplification
            ],
            "cpu_ratio_explanation": derivation.cpu_ratio_explanation,
            "stale_metrics_cost": [
                asdict(cost) | format_fields(cost, cost.resource, "if_fresh", "offered", "requested")
                for cost in derivation.stale_metrics_cost
            ],
            "webhook": derivation.webhook,
            "without_metrics": _pod_amounts(derivation.without_metrics),
            "without_pods": _pod_amounts(derivation.without_pods),
            "pinned_pods": format_pinned_pods(derivation.pinned),
            "notes": derivation.notes,
        },
        "gpus": serialize_gpus(node.name, node.gpus),
        "write_errors": [
            {"kind": write.get_target_display(), "message": write.error} for write in detail.failed_writes
        ],
    }


def serialize_gpus(node: str, inventory: GpuInventory) -> dict[str, Any]:
    return {"node": node, **asdict(inventory), "cards": [_card(card) for card in inventory.cards]}


def serialize_gpu_model(sums: dict[str, Any]) -> dict[str, Any]:
    return sums | {"memory": format_quantity(sums["memory"], GPU_MEMORY)}


def serialize_capacity(sums: dict[str, Any]) -> dict[str, Any]:
    totals = asdict(CapacityTotals.from_sums(sums))
    del totals["stored"]
    amounts = {field: format_resources(totals[field]) for field in Amounts.__struct_fields__}
    return {"value": sums["value"], **totals, **amounts}


def _waterfall(waterfall: Waterfall) -> dict[str, Any]:
    steps = [asdict(step) | format_fields(step, waterfall.resource, "amount") for step in waterfall.steps]
    return asdict(waterfall) | {"steps": steps}


def _card(card: GpuCard) -> dict[str, Any]:
    memory = format_fields(card, GPU_MEMORY, "memory", "allocated_memory")
    core = format_fields(card, GPU_CORE, "core", "allocated_core")
    return asdict(card) | memory | core | {"pods": {pod: format_resources(held) for pod, held in card.pods.items()}}


def _pod_amounts(pods: dict[str, CpuAndMemory]) -> dict[str, dict[str, str]]:
    return {pod: format_resources({"cpu": cpu, "memory": memory}) for pod, (cpu, memory) in pods.items()}
