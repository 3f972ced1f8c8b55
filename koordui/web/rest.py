"""What every REST endpoint shares: JSON, pagination and ordering."""

from typing import IO, Any

import msgspec
from django.db.models import QuerySet
from rest_framework import exceptions, parsers, renderers, serializers
from rest_framework.filters import OrderingFilter
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.pagination import LimitOffsetPagination
from rest_framework.request import Request

from koordui.web.tables import ordered

MAX_DEPTH = 32

_encoder = msgspec.json.Encoder(enc_hook=str)


class JSONRenderer(renderers.JSONRenderer):
    """Also renders msgspec structs, and ``msgspec.Raw`` for JSON that was rendered when it was stored."""

    def render(self, data: Any, accepted_media_type: str | None = None, renderer_context: Any = None) -> bytes:
        return b"" if data is None else _encoder.encode(data)


class IgnoreAccept(DefaultContentNegotiation):
    """The `content_negotiation_class` of a view that returns something other than JSON, and so must not return 406."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class JSONParser(parsers.JSONParser):
    def parse(self, stream: IO[bytes], media_type: str | None = None, parser_context: Any = None) -> Any:
        try:
            # Django's own body, unlike the stream, is limited in size and can be read again.
            data = msgspec.json.decode(parser_context["request"].body.decode("utf-8-sig"))
        except RecursionError:
            data = None
        except ValueError as error:
            raise exceptions.ParseError(f"The body is not JSON: {error}.") from error
        if not isinstance(data, dict) or _depth_exceeds(data, MAX_DEPTH):
            raise exceptions.ParseError(f"The body must be a JSON object, nested at most {MAX_DEPTH} deep.")
        return data


def _depth_exceeds(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_depth_exceeds(item, depth - 1) for item in items)


class MergePatchParser(JSONParser):
    media_type = "application/merge-patch+json"


class StrictSerializer(serializers.Serializer[Any]):
    """Refuses unknown fields: a misspelt `quota` or `read_only` would otherwise grant more than was meant."""

    def to_internal_value(self, data: Any) -> Any:
        if unknown := [name for name in data if name not in self.fields]:
            raise serializers.ValidationError(dict.fromkeys(unknown, "There is no such field."), "unknown_field")
        return super().to_internal_value(data)


class Pagination(LimitOffsetPagination):
    default_limit = 100
    max_limit = 1000


class StableOrdering(OrderingFilter):
    """Breaks ties with the view's default ordering, which must be unique, so that pages never overlap."""

    def filter_queryset(self, request: Request, queryset: QuerySet[Any], view: Any) -> QuerySet[Any]:
        return ordered(request, queryset, view.ordering_fields, *view.ordering)
