"""The shapes of the node endpoints' answers, for the OpenAPI schema. The answers are built without them."""

from typing import Any

from rest_framework import serializers
from rest_framework.serializers import BooleanField, CharField, DictField, FloatField, IntegerField

from koordui.web.schema import ProblemSerializer
from noderesources.models import Node

Shape = serializers.Serializer[Any]


def _quantities(help_text: str = "") -> DictField:
    return DictField(child=CharField(), help_text=help_text)


class NodeDifferenceSerializer(Shape):
    name = CharField(help_text="A resource, label or annotation.")
    stored = CharField(allow_null=True)
    expected = CharField(allow_null=True)


class NodeEvictionSerializer(Shape):
    used_percent = IntegerField(help_text="Memory use as a share of capacity, rounded down.")
    threshold_percent = IntegerField()
    layer = CharField(help_text="What supplied the threshold: `default`, `cluster` or a rule.")
    message = CharField()


class NodeSerializer(Shape):
    name = CharField()
    state = CharField(help_text=f"One of {', '.join(Node.State.values)}.")
    reason = CharField(help_text="Why the node is not active.")
    resources = _quantities("Mid, batch, GPU and RDMA, as they settle.")
    amplification = DictField(child=FloatField())
    allocatable = _quantities("Cpu and memory.")
    physical = _quantities()
    requested = _quantities()
    used = _quantities("Empty without current metrics.")
    pods = IntegerField()
    ready = BooleanField()
    cordoned = BooleanField()
    reported = serializers.DateTimeField(allow_null=True)
    agrees = BooleanField()
    differences = NodeDifferenceSerializer(many=True)
    eviction = NodeEvictionSerializer(allow_null=True, help_text="Set if memory use is at the eviction threshold.")
    labels = DictField(child=CharField())


class WaterfallStepSerializer(Shape):
    amount = CharField(help_text="A signed change or, for a total, the sum so far.")
    kind = CharField(help_text="`total` or `change`.")
    setting = CharField()

    def get_fields(self) -> dict[str, Any]:
        # Declared here, since every field has an attribute of this name.
        return {"label": CharField(), **super().get_fields()}


class WaterfallSerializer(Shape):
    resource = CharField()
    steps = WaterfallStepSerializer(many=True)
    binding = CharField()


class NodeSettingSerializer(Shape):
    kind = CharField()
    name = CharField()
    value = serializers.JSONField(allow_null=True)
    layer = CharField(help_text="`default`, `cluster`, a rule, `annotation` or `label`.")


class AmplifiedSerializer(Shape):
    resource = CharField()
    configured = FloatField(allow_null=True)
    expected = FloatField(allow_null=True)
    annotated = FloatField(allow_null=True)
    effective = FloatField(allow_null=True)
    raw = CharField()
    allocatable = CharField()


class NodeDerivationSerializer(Shape):
    waterfalls = WaterfallSerializer(many=True)
    settings = NodeSettingSerializer(many=True)
    amplification = AmplifiedSerializer(many=True)
    webhook = BooleanField()
    without_metrics = DictField(child=_quantities(), help_text="Pods that count by their requests.")
    without_pods = DictField(child=_quantities(), help_text="Usage that counts though its pod is gone.")
    pinned_pods = DictField(
        child=_quantities(), help_text="On an amplified node, each pinned `cpu` and its `amplified` amount."
    )
    notes = serializers.ListField(child=CharField())


class GpuCardSerializer(Shape):
    minor = IntegerField(allow_null=True)
    id = CharField()
    healthy = BooleanField()
    reason = CharField(help_text="Why it is unhealthy, in the Device's words. It may be empty, as `message` may.")
    message = CharField()
    memory = CharField()
    core = CharField(help_text="100 is a whole card.")
    allocated_memory = CharField()
    allocated_core = CharField()
    pods = DictField(child=_quantities())


class NodeGpusSerializer(Shape):
    node = CharField()
    vendor = CharField()
    model = CharField()
    driver = CharField()
    cards = GpuCardSerializer(many=True)
    disagreements = ProblemSerializer(many=True)


class WriteErrorSerializer(Shape):
    kind = CharField()
    message = CharField()


class NodeDetailSerializer(NodeSerializer):
    derivation = NodeDerivationSerializer()
    gpus = NodeGpusSerializer()
    write_errors = WriteErrorSerializer(many=True)


class CapacitySerializer(Shape):
    value = CharField(allow_null=True, help_text="Of the label. Null for nodes without it, and when not grouping.")
    nodes = IntegerField()
    degraded = IntegerField()
    agreeing = IntegerField()
    physical = _quantities()
    allocatable = _quantities("Amplified cpu and memory, mid, batch and healthy GPUs.")
    requested = _quantities()
    used = _quantities()
    measured = IntegerField(help_text="The nodes that count in `used`.")


class GpuModelSerializer(Shape):
    model = CharField()
    driver = CharField()
    nodes = IntegerField()
    cards = FloatField()
    healthy = FloatField()
    allocated = FloatField(help_text="In cards.")
    memory = CharField()
    disagreeing = IntegerField(help_text="Nodes that disagree with their Device.")


MAX_EXAMPLES = 100


class NodePolicySerializer(serializers.Serializer[Any]):
    kind = serializers.CharField()
    key = serializers.CharField(help_text="Its key in the ConfigMap.")
    stored = serializers.BooleanField(help_text="Whether the ConfigMap has that key.")
    revision = serializers.CharField()
    enabled = serializers.BooleanField(help_text="The cluster's `enable`, in the version that is in force.")
    rules = serializers.IntegerField()
    error = serializers.CharField(source="policy.error", help_text="Why Koordinator refuses the stored document.")
    unread_keys = serializers.ListField(
        child=serializers.CharField(), help_text="Misnamed keys that seem meant for it."
    )
    nodes = serializers.IntegerField()
    agreeing = serializers.IntegerField(help_text="The Nodes that have what the policy gives them.")


class SelectorSerializer(serializers.Serializer[Any]):
    matchLabels = serializers.DictField(child=serializers.CharField(allow_blank=True), required=False)
    matchExpressions = serializers.ListField(child=serializers.DictField(), required=False)


class MatchesSerializer(serializers.Serializer[Any]):
    count = serializers.IntegerField()
    total = serializers.IntegerField(help_text="All the nodes of the cluster.")
    nodes = serializers.ListField(child=serializers.CharField(), help_text=f"The first {MAX_EXAMPLES}, by name.")
