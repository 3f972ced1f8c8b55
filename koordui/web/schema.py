"""Adds the error response to every endpoint of the OpenAPI schema."""

from functools import cache
from typing import Any

from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import PolymorphicProxySerializer
from rest_framework import serializers

from koordui.web.errors import MEDIA_TYPE


class ProblemSerializer(serializers.Serializer[Any]):
    code = serializers.CharField()
    object = serializers.CharField(allow_blank=True)
    field = serializers.CharField(allow_blank=True)
    message = serializers.CharField()
    mentions = serializers.ListField(
        child=serializers.CharField(), required=False, help_text="Other quotas that it concerns. `*` is the cluster."
    )


class SerializerWithErrors(serializers.Serializer[Any]):
    """Has a field named ``errors``, which cannot be declared as usual because serializers have such a property."""

    def get_fields(self) -> dict[str, Any]:
        return {**super().get_fields(), "errors": ProblemSerializer(many=True)}


class ProblemDocumentSerializer(SerializerWithErrors):
    type = serializers.CharField()
    title = serializers.CharField()
    status = serializers.IntegerField()
    detail = serializers.CharField()
    harms = ProblemSerializer(many=True, required=False, help_text="The harmful effects of a refused change.")
    warnings = ProblemSerializer(many=True, required=False)
    preview = serializers.DictField(required=False, allow_null=True, help_text="What a refused change would do.")
    enforcement = serializers.DictField(required=False, allow_null=True, help_text="The budgets of a refused switch.")
    change = serializers.IntegerField(required=False, help_text="The id of a change that failed or was partly applied.")
    state = serializers.CharField(required=False, help_text="The state of that change.")
    text = serializers.CharField(required=False, help_text="The text of a malformed policy.")


@cache
def result_or_dry_run(result: type[serializers.Serializer[Any]]) -> type:
    """The response of a write whose dry run returns the usual result, marked with ``dry_run``."""

    def get_fields(serializer: Any) -> dict[str, Any]:
        dry_run = serializers.BooleanField(required=False, help_text="Present and true if nothing was written.")
        return {**result.get_fields(serializer), "dry_run": dry_run}

    name = result.__name__.removesuffix("Serializer")
    return type(f"{name}OrDryRunSerializer", (result,), {"get_fields": get_fields})


def result_or_preview(result: type[serializers.Serializer[Any]], preview: type[serializers.Serializer[Any]]) -> Any:
    """The response of a write that returns 200 both when it is made and for a dry run."""
    name = result.__name__.removesuffix("Serializer")
    return PolymorphicProxySerializer(f"{name}OrPreview", [result, preview], resource_type_field_name=None)


class Schema(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        if operation := super().get_operation(*args, **kwargs):
            problem = self.resolve_serializer(ProblemDocumentSerializer(), "response").ref
            for status, description in (("4XX", "The request was refused."), ("5XX", "koordui could not serve it.")):
                operation["responses"][status] = {
                    "description": description,
                    "content": {MEDIA_TYPE: {"schema": problem}},
                }
        return operation
