"""The answers of the reads, for the OpenAPI schema. The views build them without these classes, for speed."""

from typing import Any, get_args

from rest_framework import serializers
from rest_framework.fields import (
    BooleanField,
    CharField,
    ChoiceField,
    DateTimeField,
    DictField,
    IntegerField,
    ListField,
)

from quotas.engine.explanations import Binding
from quotas.engine.tree import PLACEMENT_RULES
from quotas.scope import MAX_REPLICAS


def _text(**options: Any) -> CharField:
    return CharField(allow_blank=True, **options)


def _list(help_text: str = "", **options: Any) -> DictField:
    return DictField(child=_text(), help_text=help_text, **options)


class QuotaFiguresSerializer(serializers.Serializer[Any]):
    name = CharField()
    namespace = CharField()
    is_parent = BooleanField()
    min = _list("What the quota is guaranteed, if it asks for it.")
    max = _list("The most that it can get.")
    shared_weight = _list()
    allow_lent = BooleanField()
    namespaces = ListField(child=_text())
    budgets = _list("Cards by GPU model.")
    labels = _list()
    annotations = _list()
    request = _list("What its running and pending pods ask for.")
    used = _list("What its pods on nodes ask for.")
    runtime = _list("What it may use now.")
    non_preemptible_request = _list()
    non_preemptible_used = _list()
    pods = IntegerField()
    pending_pods = IntegerField()
    states = ListField(child=CharField(), help_text="Any of over, starved, borrowing, lending and defective.")
    budget_used = _list("Use of each resource that a decorator caps.")
    scheduler_runtime = _list("The runtime that the scheduler last wrote to the quota.", allow_null=True)
    scheduler_differs_since = DateTimeField(allow_null=True)

    def get_fields(self) -> dict[str, Any]:
        # Declared here, since a serializer has an attribute of this name.
        return {**super().get_fields(), "parent": _text()}


class QuotaTreeSerializer(serializers.Serializer[Any]):
    results = QuotaFiguresSerializer(many=True)


class ShareSerializer(serializers.Serializer[Any]):
    quota = CharField()
    available = CharField(allow_null=True, help_text="What it and its siblings share; null if you may not see that.")
    min = CharField()
    scaled_min = CharField()
    max = CharField(allow_null=True)
    request = CharField()
    weight = CharField()
    runtime = CharField()
    lenders = _list("By quota.")
    borrowers = _list("By quota.")
    message = CharField()


class RuntimeDerivationSerializer(serializers.Serializer[Any]):
    resources = DictField(child=ShareSerializer(many=True), help_text="By resource, each split from the top down.")


class _Verdict(serializers.Serializer[Any]):
    quota = CharField(allow_null=True)
    rule = ChoiceField(list(PLACEMENT_RULES), required=False, help_text="Why it lands in that quota.")
    admitted = BooleanField(help_text="The verdict of the scheduler's quota check.")
    reason = CharField()
    within_budget = BooleanField(required=False, help_text="The verdict with decorators, if any are on.")
    budget_reason = CharField(required=False)


class PodSerializer(_Verdict):
    namespace = CharField()
    name = CharField()
    node = _text()
    phase = _text()
    pending = BooleanField()
    preemptible = BooleanField()
    workload = CharField()
    request = _list()
    admitted = BooleanField(allow_null=True, help_text="The verdict on a pending pod, judged alone.")
    reason = _text()
    scheduler_message = _text()


class PendingGroupSerializer(_Verdict):
    id = IntegerField()
    namespace = CharField()
    name = CharField(help_text="Gang/name, the owner's Kind/name, or Pod/name.")
    count = IntegerField()
    since = DateTimeField(allow_null=True)
    scheduler_message = _text()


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


class ExplanationSerializer(_Verdict):
    count = IntegerField()
    fitting = IntegerField(help_text="How many of the pods the quota would let through.")
    causes = CauseSerializer(many=True)
    remedy = _text()
    suggestion = AdjustmentSerializer(many=True, help_text="The smallest change that would admit all the pods.")


class PendingExplanationSerializer(PendingGroupSerializer, ExplanationSerializer):
    pods = ListField(child=CharField())


class AdmissionQuestionSerializer(serializers.Serializer[Any]):
    pod = DictField(help_text="The manifest of a Pod, Job, CronJob, Deployment, StatefulSet or ReplicaSet.")
    replicas = IntegerField(min_value=1, max_value=MAX_REPLICAS, required=False, help_text="Overrides the manifest.")
