from copy import copy
from typing import Any

from rest_framework import serializers

from koordui.audit.models import AuditEntry
from koordui.changes.handlers import before_and_after
from koordui.changes.models import Change, Step
from koordui.changes.operations import Operation
from koordui.changes.permissions import redact_change
from koordui.changes.preview import ChangePreview
from koordui.web.schema import ProblemSerializer, SerializerWithErrors
from koordui.web.write_options import CommonWriteOptions

LISTED_OPERATIONS = 20


class WriteOptions(CommonWriteOptions):
    propose = serializers.BooleanField(
        default=False, help_text="Store the change as a proposal, for someone else to approve."
    )
    starts_at = serializers.DateTimeField(
        default=None, allow_null=True, help_text="Store the change now, and make it at this time."
    )
    expires_at = serializers.DateTimeField(
        default=None, allow_null=True, help_text="Undo the change automatically at this time."
    )


class OperationSerializer(serializers.Serializer[Any]):
    kind = serializers.CharField()
    name = serializers.CharField()
    action = serializers.ChoiceField(["create", "update", "delete", "evict"])
    before = serializers.JSONField(allow_null=True)
    after = serializers.JSONField(allow_null=True)

    def to_representation(self, instance: Operation) -> dict[str, Any]:
        return {"kind": instance.kind, "name": instance.name, "action": instance.verb, **before_and_after(instance)}


class PreviewSerializer(SerializerWithErrors):
    operations = OperationSerializer(many=True)
    needs_approval = serializers.BooleanField()
    harms = ProblemSerializer(many=True)
    warnings = ProblemSerializer(many=True)
    preview = serializers.DictField(help_text="The effect, for each kind of object that the change touches.")
    ending = serializers.DictField(required=False, help_text="For a loan, the effect of its end, for each kind.")

    def to_representation(self, instance: ChangePreview) -> dict[str, Any]:
        operations = OperationSerializer(instance.operations, many=True).data
        data = {"operations": operations, "needs_approval": instance.needs_approval, "errors": []} | instance.details()
        return data | ({"ending": instance.ending} if instance.ending else {})


class ChangeSerializer(serializers.ModelSerializer[Change]):
    """A change to quotas or node policies, or a reclaim."""

    operations = OperationSerializer(many=True)
    harms = ProblemSerializer(many=True)
    problems = ProblemSerializer(many=True)
    loan = serializers.ChoiceField(Change.Loan.choices, allow_blank=True, help_text="Empty unless it became a loan.")
    loan_problems = ProblemSerializer(many=True)

    class Meta:
        model = Change
        fields = [
            *("id", "state", "created", "actor", "source", "reason", "operations", "harms", "problems"),
            *("decided_by", "decided_at", "reverts", "resumes", "expires_at", "ends_with", "loan", "loan_problems"),
            *("starts_at", "schedule"),
        ]

    def to_representation(self, instance: Change) -> dict[str, Any]:
        # The context must have the reader's access.
        return super().to_representation(redact_change(self.context["access"], instance))


class ListedChangeSerializer(ChangeSerializer):
    operation_count = serializers.IntegerField(
        read_only=True, default=0, help_text=f"A list has only the first {LISTED_OPERATIONS} operations of a change."
    )

    class Meta(ChangeSerializer.Meta):
        fields = [*ChangeSerializer.Meta.fields, "operation_count"]

    def to_representation(self, instance: Change) -> dict[str, Any]:
        listed = copy(instance)
        listed.operations, listed.harms = instance.operations[:LISTED_OPERATIONS], instance.harms[:LISTED_OPERATIONS]
        return super().to_representation(listed) | {"operation_count": len(instance.operations)}


class DecisionSerializer(serializers.ModelSerializer[AuditEntry]):
    class Meta:
        model = AuditEntry
        fields = ["time", "actor", "action", "reason"]


class StepSerializer(serializers.ModelSerializer[Step]):
    operation = OperationSerializer()

    class Meta:
        model = Step
        fields = ["state", "operation"]


class ChangeDetailSerializer(ChangeSerializer):
    steps = StepSerializer(many=True)
    decisions = DecisionSerializer(many=True)

    class Meta(ChangeSerializer.Meta):
        fields = [*ChangeSerializer.Meta.fields, "steps", "decisions"]
