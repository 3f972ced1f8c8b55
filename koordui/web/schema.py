"""Adds the error response to every endpoint of the OpenAPI schema."""

from typing import Any

from drf_spectacular.openapi import AutoSchema
from rest_framework import serializers

from koordui.web.errors import MEDIA_TYPE


class ProblemSerializer(serializers.Serializer[Any]):
    code = serializers.CharField()
    object = serializers.CharField(allow_blank=True)
    field = serializers.CharField(allow_blank=True)
    message = serializers.CharField()


class ProblemDocumentSerializer(serializers.Serializer[Any]):
    type = serializers.CharField()
    title = serializers.CharField()
    status = serializers.IntegerField()
    detail = serializers.CharField()

    def get_fields(self) -> dict[str, Any]:
        # It cannot be a class attribute, since every serializer has a property named `errors`.
        return {**super().get_fields(), "errors": ProblemSerializer(many=True)}


class Schema(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        if operation := super().get_operation(*args, **kwargs):
            problem = self.resolve_serializer(ProblemDocumentSerializer(), "response").ref
            operation["responses"]["4XX"] = {
                "description": "The request was refused.",
                "content": {MEDIA_TYPE: {"schema": problem}},
            }
        return operation
