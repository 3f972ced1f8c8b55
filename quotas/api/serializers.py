"""Requests and responses, for the OpenAPI schema. For speed, the views build responses without these classes."""

from typing import Any, get_args

from rest_framework import serializers
from rest_framework.fields import (
    BooleanField,
    CharField,
    ChoiceField,
    DateTimeField,
    DictField,
    FloatField,
    IntegerField,
    ListField,
)

from koordui.changes.serializers import OperationSerializer, WriteOptions
from koordui.web.schema import ProblemSerializer
from quotas.engine.explanations import Binding
from quotas.engine.start.results import BLOCKER_CODES
from quotas.engine.tree import PLACEMENT_RULES
from quotas.engine.workload_manifests import MAX_PODS, WORKLOAD_KINDS


def _text(**options: Any) -> CharField:
    return CharField(allow_blank=True, **options)


def _string_map(help_text: str = "", **options: Any) -> DictField:
    return DictField(child=_text(), help_text=help_text, **options)


class ModelAccountSerializer(serializers.Serializer[Any]):
    model = _text(help_text="Empty for nodes with no model label, and for pending pods that select no single model.")
    held = FloatField(help_text="The cards of pods on nodes.")
    waiting = FloatField(help_text="The cards that pending pods ask for.")
    budget = FloatField(allow_null=True, help_text="In cards. It is null if the quota sets none for this model.")


class QuotaFiguresSerializer(serializers.Serializer[Any]):
    name = CharField()
    namespace = CharField()
    is_parent = BooleanField()
    min = _string_map("What the quota has first claim to. What it leaves idle may be lent to others.")
    max = _string_map("The most that it can get.")
    shared_weight = _string_map()
    allow_lent = BooleanField()
    namespaces = ListField(child=_text())
    budgets = _string_map("Cards by GPU model.")
    labels = _string_map()
    annotations = _string_map()
    request = _string_map("What its scheduled and pending pods request.")
    used = _string_map("What its scheduled pods request.")
    runtime = _string_map("What it may use now.")
    non_preemptible_request = _string_map()
    non_preemptible_used = _string_map()
    pods = IntegerField()
    pending_pods = IntegerField()
    states = ListField(
        child=CharField(), help_text="Any of over, over_budget, starved, owed, borrowing, lending and defective."
    )
    budget_used = _string_map("Use of each resource that a decorator caps.")
    gpus = ModelAccountSerializer(many=True, help_text="The cards of its subtree, whatever its max lists.")
    scheduler_runtime = _string_map("The runtime that the scheduler last wrote to the quota.", allow_null=True)
    scheduler_differs_since = DateTimeField(allow_null=True)

    def get_fields(self) -> dict[str, Any]:
        # This field is added here, because Serializer already has an attribute named "parent".
        return {**super().get_fields(), "parent": _text()}


class GpuAccountSerializer(serializers.Serializer[Any]):
    quota = CharField()
    over_budget = BooleanField()
    gpus = ModelAccountSerializer(many=True, help_text="The cards of the quota and its descendants.")

    def get_fields(self) -> dict[str, Any]:
        # This field is added here, because Serializer already has an attribute named "parent".
        return {**super().get_fields(), "parent": _text(help_text="It is empty if you may not see the parent.")}


class GpuTotalsSerializer(serializers.Serializer[Any]):
    total = ModelAccountSerializer(many=True, help_text="The cards of all the pods that you may see.")
    outside_quotas = ModelAccountSerializer(
        many=True, help_text="The part that no team's quota has. It is empty without a role on the whole cluster."
    )


class QuotaTreeSerializer(serializers.Serializer[Any]):
    results = QuotaFiguresSerializer(many=True)


class ShareSerializer(serializers.Serializer[Any]):
    quota = CharField()
    available = CharField(
        allow_null=True, help_text="The amount that it shares with its siblings. It is null if you may not see it."
    )
    min = CharField()
    scaled_min = CharField()
    max = CharField(allow_null=True)
    request = CharField()
    weight = CharField()
    runtime = CharField()
    lenders = _string_map("By quota.")
    borrowers = _string_map("By quota.")
    message = CharField()


class RuntimeDerivationSerializer(serializers.Serializer[Any]):
    resources = DictField(
        child=ShareSerializer(many=True),
        help_text="For each resource, how it is shared at every level, from the root down.",
    )


class _AdmissionSerializer(serializers.Serializer[Any]):
    quota = CharField(allow_null=True)
    rule = ChoiceField(list(PLACEMENT_RULES), required=False, help_text="Why the pod belongs to that quota.")
    admitted = BooleanField(help_text="Whether it passes the scheduler's quota check.")
    reason = CharField()
    within_budget = BooleanField(
        required=False,
        help_text="Whether it passes the check with budgets, if the cluster has any or a decorator is named.",
    )
    budget_reason = CharField(required=False)


class BlockerSerializer(serializers.Serializer[Any]):
    code = ChoiceField(BLOCKER_CODES)
    nodes = IntegerField(help_text="How many nodes it rules out. It is 0 without a role on the whole cluster.")
    message = CharField()


class StartNoteSerializer(serializers.Serializer[Any]):
    code = CharField()
    message = CharField()


class FunnelStepSerializer(serializers.Serializer[Any]):
    code = CharField(help_text="The code of the blocker for this filter.")
    rejected = IntegerField()
    remaining = IntegerField()

    def get_fields(self) -> dict[str, Any]:
        # This field is added here, because Serializer already has an attribute named "label".
        return {**super().get_fields(), "label": CharField(help_text="What the remaining nodes have in common.")}


class StartSerializer(serializers.Serializer[Any]):
    count = IntegerField(help_text="How many of the workload's pods have no node.")
    pods = IntegerField(help_text="How many of those get a node if nothing else changes, after any preemption.")
    held = IntegerField(help_text="How many of the pods are behind koordui's scheduling gate for budgets.")
    releasing = IntegerField(help_text="How many of those koordui is about to let go.")
    refused = BooleanField(help_text="Whether an admission webhook denies the pods.")
    preempts = BooleanField()
    victims = ListField(child=CharField(), help_text="The pods that would be preempted, of those that you may see.")
    unchecked = ListField(child=CharField(), help_text="What the workload depends on and koordui does not check.")
    summary = CharField(help_text="The outcome and its main cause.")
    blockers = BlockerSerializer(many=True, help_text="What stops the next pod, with the main cause first.")
    notes = StartNoteSerializer(many=True, help_text="What else matters, such as how a webhook rewrites the pods.")
    funnel = FunnelStepSerializer(
        many=True, help_text="How many nodes each filter leaves. It is empty without a role on the whole cluster."
    )
    cards = DictField(
        child=ListField(child=IntegerField(allow_null=True)),
        help_text="For the nodes with the most free GPU cards, the allocated percentage of each card, or null for an "
        "unhealthy one. It is empty without a role on the whole cluster.",
    )


class PodSerializer(_AdmissionSerializer):
    namespace = CharField()
    name = CharField()
    node = _text()
    phase = _text()
    pending = BooleanField()
    preemptible = BooleanField()
    workload = CharField()
    request = _string_map()
    admitted = BooleanField(
        allow_null=True,
        help_text="Whether this pod alone passes the quota check. It is null unless the pod is pending.",
    )
    reason = _text()
    scheduler_message = _text()
    start = StartSerializer(allow_null=True, help_text="For the pod's whole workload. It is null unless it is pending.")


class PendingGroupSerializer(_AdmissionSerializer):
    id = IntegerField()
    namespace = CharField()
    name = CharField(help_text="Gang/name, the owner's Kind/name, or Pod/name.")
    count = IntegerField()
    since = DateTimeField(allow_null=True)
    scheduler_message = _text()
    start = StartSerializer()


class CauseSerializer(serializers.Serializer[Any]):
    binding = ChoiceField(get_args(Binding))
    quota = _text()
    resource = CharField()
    limit = CharField()
    used = CharField()
    asked = CharField()
    missing = CharField()
    message = CharField()


class AdjustmentSerializer(serializers.Serializer[Any]):
    quota = CharField()
    field = CharField()
    before = CharField(allow_null=True)
    after = CharField()


class AdviceSerializer(serializers.Serializer[Any]):
    code = CharField()
    message = CharField()
    starts = IntegerField(allow_null=True, help_text="How many of the pods start after it. It is null for a hint.")
    takes_guarantee = BooleanField(help_text="Whether it lowers the min of another quota.")
    yaml = _text(help_text="Something to copy, such as a PodGroup or a toleration.")
    suggestion = AdjustmentSerializer(many=True, help_text="The quota change, if that is all that it takes.")
    pods = ListField(child=CharField(), help_text="The pods to delete.")
    nodes = ListField(child=CharField(), help_text="The nodes to uncordon.")
    requests = _string_map("The most that each pod should request.")


class ExplanationSerializer(_AdmissionSerializer):
    count = IntegerField()
    fitting = IntegerField(help_text="How many of the pods pass the quota check.")
    causes = CauseSerializer(many=True)
    remedy = _text()
    suggestion = AdjustmentSerializer(many=True, help_text="The quota change of the best advice, if it has one.")
    start = StartSerializer()
    advice = AdviceSerializer(many=True, help_text="What would start more of the pods, with the best first.")


class PendingExplanationSerializer(PendingGroupSerializer, ExplanationSerializer):
    pods = ListField(child=CharField())


class AdmissionQuestionSerializer(serializers.Serializer[Any]):
    pod = DictField(help_text=f"The manifest of a workload. Its kind is one of {', '.join(WORKLOAD_KINDS)}.")
    replicas = IntegerField(min_value=1, max_value=MAX_PODS, required=False, help_text="Overrides the manifest.")


def _writable_map(help_text: str) -> DictField:
    return DictField(child=CharField(allow_null=True), required=False, allow_null=True, help_text=help_text)


class GpuCardsSerializer(serializers.Serializer[Any]):
    """Numbers of cards, such as 8 or 0.5. Null removes the GPU keys of that side."""

    min = CharField(required=False, allow_null=True)
    max = CharField(required=False, allow_null=True)
    shared_weight = CharField(required=False, allow_null=True)


class QuotaFieldsSerializer(serializers.Serializer[Any]):
    """A quota's writable fields. A quantity may be a number. In a patch, null removes a value."""

    name = CharField()
    namespace = CharField(required=False, help_text="The default is its parent's namespace, or else `default`.")
    is_parent = BooleanField(required=False, allow_null=True)
    min = _writable_map("What the quota has first claim to. What it leaves idle may be lent to others.")
    max = _writable_map("The most that it can get.")
    shared_weight = _writable_map(
        "Its weight when siblings share spare capacity. A new quota gets its max as its weight."
    )
    allow_lent = BooleanField(required=False, allow_null=True)
    namespaces = ListField(child=CharField(), required=False, allow_null=True)
    budgets = _writable_map("Cards by GPU model.")
    gpu_cards = GpuCardsSerializer(
        required=False,
        allow_null=True,
        write_only=True,
        help_text="A shorthand that writes the GPU keys of min, max and shared_weight under every name that the "
        "nodes offer. An empty object repeats the present GPU limits under the names that the quota lacks.",
    )
    labels = _writable_map("Your own labels, and Koordinator's other labels for a quota.")
    annotations = _writable_map("Your own annotations, Koordinator's other ones, and any that does not parse.")

    def get_fields(self) -> dict[str, Any]:
        # This field is added here, because Serializer already has an attribute named "parent".
        return {**super().get_fields(), "parent": CharField(required=False, allow_null=True, allow_blank=True)}


class DeleteOptions(WriteOptions):
    recursive = BooleanField(default=False, help_text="Also delete every quota below it.")
    namespace = CharField(default="", help_text="If two quotas have this name, the namespace of the one to delete.")


class ImportOptions(WriteOptions):
    prune = BooleanField(default=False, help_text="Also delete the quotas that the manifests or the sheet lack.")


class ImportedSerializer(serializers.Serializer[Any]):
    change = IntegerField(allow_null=True, help_text="Null if there was nothing to change.")
    operations = OperationSerializer(many=True)
    warnings = ProblemSerializer(many=True)
