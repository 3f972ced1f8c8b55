"""The responses of the usage endpoints, for the OpenAPI schema."""

from typing import Any

from rest_framework import serializers

from koordui.web.rest import StrictSerializer
from koordui.web.schema import ProblemSerializer

_PARENT = "The parent at the time. It is empty at the top level, and if you have no role on the parent."
_MOVED = "The quota has since left this place in the tree. Its usage in another place has its own row."


def generated_until() -> serializers.DateTimeField:
    text = "The demo made up the history before this time. It is null if the answer has none of that."
    return serializers.DateTimeField(allow_null=True, help_text=text)


class UsageLineSerializer(serializers.Serializer[Any]):
    quota = serializers.CharField(help_text="It is `(no quota)` for the pods that are charged to no quota.")
    parent = serializers.CharField(allow_blank=True, help_text=_PARENT)  # type: ignore[assignment]
    depth = serializers.IntegerField()
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True, help_text="The numbers are in this unit, multiplied by hours.")
    own = serializers.FloatField(help_text="Usage up to min, summed over the quota and its descendants.")
    borrowed = serializers.FloatField(help_text="Usage above min, summed in the same way.")
    used = serializers.FloatField()
    direct = serializers.FloatField(help_text="The part of `used` that the quota's own pods held.")
    min = serializers.FloatField()
    moved = serializers.BooleanField(help_text=_MOVED)
    deleted = serializers.BooleanField(help_text="The quota no longer exists, and another may have its name.")


class TimelineSerializer(serializers.Serializer[Any]):
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True)
    generated_until = generated_until()
    points = serializers.ListField(
        child=serializers.DictField(), help_text="The average over each interval, or null if nothing was measured."
    )


def _money(help_text: str) -> serializers.CharField:
    return serializers.CharField(allow_null=True, help_text=f"{help_text} It is a decimal number, or null if unpriced.")


class PriceSerializer(StrictSerializer):
    resource = serializers.CharField(help_text="Such as `cpu` or `memory`. Cards under every name are `gpu`.")
    model = serializers.CharField(
        default="", allow_blank=True, help_text="A GPU model. Empty means each model that has no price of its own."
    )
    since = serializers.CharField(help_text="The first day, such as `2027-01-31`, in the `time_zone` of the prices.")
    price = serializers.CharField(help_text="For one core, GiB or card for one hour, as a decimal number.")
    borrowed_price = serializers.CharField(
        default=None, allow_null=True, help_text="For usage above the quota's min. Null means `price`."
    )

    def to_internal_value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            raise serializers.ValidationError({"non_field_errors": "Each price must be an object."})
        return super().to_internal_value(data)


class PriceListSerializer(StrictSerializer):
    currency = serializers.CharField(required=False, allow_blank=True, help_text="A code such as `EUR`.")
    time_zone = serializers.CharField(
        required=False, help_text="Prices change at midnight here. It is also the default zone of statements."
    )
    prices = PriceSerializer(many=True, required=False, help_text="A write replaces the whole list.")


class PriceListResultSerializer(PriceListSerializer):
    harms = ProblemSerializer(many=True, help_text="The harmful effects, which need `confirm`.")
    dry_run = serializers.BooleanField(required=False, help_text="Present and true if nothing was written.")


class StatementResourceSerializer(serializers.Serializer[Any]):
    resource = serializers.CharField(help_text="Cards under every name are `gpu`.")
    model = serializers.CharField(allow_blank=True, help_text="The GPU model, if it is known.")
    unit = serializers.CharField(allow_blank=True)
    start = serializers.DateTimeField()
    end = serializers.DateTimeField()
    own_hours = serializers.FloatField(help_text="Usage up to min, in `unit` multiplied by hours.")
    borrowed_hours = serializers.FloatField(help_text="Usage above min.")
    price = _money("The price of own usage.")
    borrowed_price = _money("The price of borrowed usage.")
    amount = _money("What the usage costs.")


class StatementLineSerializer(StatementResourceSerializer):
    quota = serializers.CharField(help_text="It is `(no quota)` for the pods that are charged to no quota.")
    parent = serializers.CharField(allow_blank=True, help_text=_PARENT)  # type: ignore[assignment]
    path = serializers.CharField(help_text="The quota's ancestors at the time, and its name, joined by `/`.")
    label_value = serializers.CharField(allow_blank=True, help_text="The value that `label` had at the time.")


class StatementGroupSerializer(serializers.Serializer[Any]):
    name = serializers.CharField(help_text="A value of `label` or, without `label` or with `value`, a quota.")
    parent = serializers.CharField(allow_blank=True, help_text=_PARENT)  # type: ignore[assignment]
    depth = serializers.IntegerField(help_text="How many of its ancestors are listed above it.")
    amount = _money("What its own pods cost. These add up to `total`.")
    amount_with_descendants = _money("The same for a quota's whole subtree.")
    unpriced = serializers.BooleanField(help_text="Some of its usage, or of its descendants', has no price.")
    deleted = serializers.BooleanField()
    moved = serializers.BooleanField(help_text=_MOVED)


class StatementGapSerializer(serializers.Serializer[Any]):
    start = serializers.DateTimeField()
    end = serializers.DateTimeField()
    missing_hours = serializers.FloatField(help_text="How many hours between `start` and `end` were not sampled.")


class StatementBoundarySerializer(serializers.Serializer[Any]):
    wanted = serializers.DateTimeField()
    used = serializers.DateTimeField()


class StatementSerializer(serializers.Serializer[Any]):
    month = serializers.CharField()
    time_zone = serializers.CharField()
    start = serializers.DateTimeField()
    end = serializers.DateTimeField()
    complete = serializers.BooleanField(help_text="The month has ended.")
    hours = serializers.FloatField()
    sampled_hours = serializers.FloatField()
    gaps = StatementGapSerializer(many=True)
    boundaries = StatementBoundarySerializer(
        many=True, help_text="Each end of the month or change of price that has no sample, with the time used instead."
    )
    migrated_until = serializers.DateTimeField(
        allow_null=True, help_text="Usage before this has no labels or GPU models, since an earlier release sampled it."
    )
    generated_until = generated_until()
    currency = serializers.CharField(allow_blank=True)
    total = _money("The sum of all lines.")
    unpriced = serializers.BooleanField(help_text="Some usage has no price, and is not in `total`.")
    label = serializers.CharField(allow_blank=True)  # type: ignore[assignment]
    labels = serializers.ListField(child=serializers.CharField(), help_text="The labels that you can group by.")
    resources = StatementResourceSerializer(many=True, help_text="The lines, summed for each resource and price.")
    count = serializers.IntegerField()
    next = serializers.CharField(allow_null=True)
    previous = serializers.CharField(allow_null=True)
    results = StatementGroupSerializer(many=True)
