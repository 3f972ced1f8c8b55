"""The responses of the usage endpoints, for the OpenAPI schema."""

from typing import Any

from rest_framework import serializers


class UsageLineSerializer(serializers.Serializer[Any]):
    quota = serializers.CharField()
    depth = serializers.IntegerField()
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True, help_text="The numbers are in this unit, multiplied by hours.")
    own = serializers.FloatField(help_text="Usage up to min.")
    borrowed = serializers.FloatField(help_text="Usage above min.")
    used = serializers.FloatField()
    min = serializers.FloatField()
    deleted = serializers.BooleanField(help_text="The quota no longer exists, and another may have its name.")


class TimelineSerializer(serializers.Serializer[Any]):
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True)
    points = serializers.ListField(
        child=serializers.DictField(), help_text="The average over each interval, or null if nothing was measured."
    )
