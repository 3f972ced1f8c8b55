from typing import Any

from django.http import HttpResponseBase
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.access import access_of
from koordui.audit.filters import EntryFilter
from koordui.audit.history import COUNTED_AHEAD, History
from koordui.audit.models import AuditEntry
from koordui.db.bulk import batches
from koordui.db.fields import to_json
from koordui.web.downloads import csv_download, download
from koordui.web.rest import IgnoreAccept, Pagination

FIELDS = (
    *("id", "time", "actor", "action", "cluster", "object", "before", "after", "reason", "outcome", "detail"),
    *("source", "change", "token", "address", "approver"),
)


class EntrySerializer(serializers.ModelSerializer[AuditEntry]):
    before = serializers.JSONField(allow_null=True)
    after = serializers.JSONField(allow_null=True)

    class Meta:
        model = AuditEntry
        fields = read_only_fields = FIELDS


class CappedPagination(Pagination):
    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        self.request, self.limit, self.offset = request, self.get_limit(request), self.get_offset(request)
        entries, self.count, self.capped = queryset.page(self.offset, self.limit)
        return list(entries)

    def get_paginated_response(self, data: Any) -> Response:
        return Response(super().get_paginated_response(data).data | {"count_capped": self.capped})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        response_schema = super().get_paginated_response_schema(schema)
        description = f"Whether there are more than `count`. Counting stops {COUNTED_AHEAD:,} entries past this page."
        response_schema["properties"]["count_capped"] = {"type": "boolean", "description": description}
        return response_schema


class HistoryView(GenericAPIView[AuditEntry]):
    queryset = AuditEntry.objects.none()
    filter_backends = [DjangoFilterBackend]
    filterset_class = EntryFilter

    def history(self) -> History:
        return History(access_of(self.request), self.request.query_params)


class AuditListView(HistoryView):
    """The audit entries that you may read, newest first."""

    serializer_class = EntrySerializer
    pagination_class = CappedPagination

    @extend_schema(responses=EntrySerializer(many=True))
    def get(self, request: Request) -> Response:
        pagination = CappedPagination()
        return pagination.get_paginated_response(list(map(_row, pagination.paginate_queryset(self.history(), request))))


def _row(entry: AuditEntry) -> dict[str, Any]:
    return {field: getattr(entry, field) for field in FIELDS}


def _csv_row(entry: AuditEntry) -> list[object]:
    row = _row(entry)
    documents = {side: to_json(row[side]) for side in ("before", "after") if row[side] is not None}
    return [*(row | documents | {"time": entry.time.isoformat()}).values()]


class AuditCsvView(HistoryView):
    """Every entry that matches, as CSV. `before` and `after` hold JSON."""

    content_negotiation_class = IgnoreAccept

    @extend_schema(operation_id="audit_export_csv", filters=True, responses={(200, "text/csv"): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        return csv_download("audit.csv", FIELDS, map(_csv_row, self.history()))


class AuditJsonLinesView(HistoryView):
    """Every entry that matches, as JSON Lines."""

    content_negotiation_class = IgnoreAccept
    media_type = "application/jsonl"

    @extend_schema(operation_id="audit_export_jsonl", filters=True, responses={(200, media_type): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        chunks = ("".join(f"{to_json(_row(entry))}\n" for entry in batch) for batch in batches(self.history()))
        return download("audit.jsonl", self.media_type, chunks)
