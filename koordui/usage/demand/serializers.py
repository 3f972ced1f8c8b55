"""The responses of the right-sizing endpoints, for the OpenAPI schema."""

from typing import Any

from rest_framework import serializers

from koordui.usage.demand.proposals import OUTCOMES
from koordui.usage.serializers import generated_until


def _figure(help_text: str) -> serializers.FloatField:
    return serializers.FloatField(allow_null=True, help_text=f"{help_text} Null if no demand was recorded.")


class DemandSerializer(serializers.Serializer[Any]):
    quota = serializers.CharField()
    parent = serializers.CharField(allow_blank=True, help_text="Empty if you have no role on it.")  # type: ignore[assignment]
    is_parent = serializers.BooleanField()
    lends = serializers.BooleanField(help_text="Whether other quotas can borrow its idle min.")
    min = serializers.FloatField(help_text="Today's min.")
    recorded_hours = serializers.IntegerField(help_text="In how many of the period's hours its demand was recorded.")
    typical = _figure("Its demand was no higher than this in half of those hours.")
    busy = _figure("Its demand was no higher than this in 95% of those hours.")
    peak = _figure("The highest demand in any minute.")
    idle = _figure("The average part of today's min that it did not ask for.")
    unlent = _figure("The same as `idle` if it does not lend, and otherwise 0.")
    held_back_hours = _figure("How long its pods waited for more runtime, or for min that others held.")
    cannot_start = _figure("The most that was left out of its demand, because no min would start those pods.")
    cannot_start_hours = _figure("How long it had such pods.")


class ShortSerializer(serializers.Serializer[Any]):
    hours = serializers.IntegerField(help_text="The replayed hours in which runtime was below demand, up to the max.")
    amount = serializers.FloatField(help_text="What was missing, in the unit multiplied by hours.")


class SiblingSerializer(serializers.Serializer[Any]):
    demand = DemandSerializer()
    proposed_min = serializers.FloatField()
    before = ShortSerializer(allow_null=True, help_text="With today's mins. Null if there was no back-test.")
    after = ShortSerializer(allow_null=True, help_text="With the proposed mins, or with those that were `worse`.")
    note = serializers.CharField(allow_blank=True, help_text="Why its min does not follow its demand.")
    below_peak = serializers.BooleanField(help_text="Whether it gives min that it needed at its peak.")


class ProposalSerializer(serializers.Serializer[Any]):
    parent = serializers.CharField()  # type: ignore[assignment]
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True)
    days = serializers.IntegerField()
    keep = serializers.CharField(help_text="Whether givers keep their `peak` or only their `busy` demand.")
    resources = serializers.ListField(child=serializers.CharField(), help_text="Those that the children limit.")
    generated_until = generated_until()
    outcome = serializers.CharField(help_text=f"One of {', '.join(f'`{outcome}`' for outcome in OUTCOMES)}.")
    message = serializers.CharField()
    siblings = SiblingSerializer(many=True)
    replayed_hours = serializers.IntegerField()
    before = ShortSerializer(allow_null=True, help_text="The sum over the siblings.")
    after = ShortSerializer(allow_null=True)
    operations = serializers.ListField(
        child=serializers.DictField(), help_text="For `POST changes/`. Empty unless the outcome is `proposed`."
    )
