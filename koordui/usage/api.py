"""The REST endpoints of usage history."""

from collections.abc import Container
from typing import Any

from django import forms
from django.http import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.exceptions import ValidationError
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.base_views import ClusterView
from koordui.accounts.models import QuotaIdentity, Role
from koordui.accounts.rest_writes import idempotent, write
from koordui.changes.api_base import require_etag
from koordui.usage import charts, prices
from koordui.usage.forms import StatementForm, TimelineForm, UsageReportForm
from koordui.usage.models import PriceList
from koordui.usage.price_forms import PriceForm, PriceListForm, price_list_from
from koordui.usage.reports import UsageReport
from koordui.usage.resources import unit_of
from koordui.usage.sampling import CAPACITY
from koordui.usage.serializers import (
    PriceListResultSerializer,
    PriceListSerializer,
    StatementLineSerializer,
    StatementSerializer,
    TimelineSerializer,
    UsageLineSerializer,
)
from koordui.usage.statements import Statement
from koordui.web.forms import require_valid
from koordui.web.rest import Pagination
from koordui.web.write_options import options_of
from quotas.scope import QuotaScope


def parameters_of(form: type[forms.Form]) -> list[OpenApiParameter]:
    """Describes a form's fields as query parameters."""
    return [
        OpenApiParameter(
            name,
            OpenApiTypes.DATE if isinstance(field, forms.DateField) else str,
            description=field.help_text,
            default=field.initial,
            enum=[value for value, _ in getattr(field, "choices", ())] or None,
        )
        for name, field in form.base_fields.items()
    ]


def _report(view: ClusterView) -> UsageReport:
    require_valid(form := UsageReportForm(view.request.query_params))
    return form.report(view.access, view.cluster)


def _timeline_response(
    view: ClusterView, key: str, measures: tuple[charts.Measure, ...], limited: Container[str] = ()
) -> Response:
    require_valid(form := TimelineForm(view.request.query_params))
    timeline = form.timeline(view.access, view.cluster, key, limited)
    if timeline.resource != form.cleaned_data["resource"]:
        raise ValidationError({"resource": f"There are samples only of {', '.join(timeline.resources)}."})
    points = [
        {"start": point.start, "end": point.end, "coverage": point.coverage}
        | {measure.name: point.average(index) for index, measure in enumerate(measures)}
        for point in timeline.points
    ]
    about = {"resource": timeline.resource, "unit": unit_of(timeline.resource)}
    return Response(about | {"generated_until": timeline.generated_until, "points": points})


class UsageReportPagination(Pagination):
    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        page = super().get_paginated_response_schema(schema)
        day = {"type": "string", "format": "date"}
        coverage = {"hours": {"type": "number"}, "sampled_hours": {"type": "number"}}
        gap = {"type": "object", "properties": {"date": day, **coverage}, "required": ["date", *coverage]}
        period = {"start": day, "end": day, **coverage, "gaps": {"type": "array", "items": gap}}
        period["migrated_until"] = period["generated_until"] = {
            "type": "string",
            "format": "date-time",
            "nullable": True,
        }
        return page | {"properties": period | page["properties"], "required": [*period, *page["required"]]}


class UsageReportView(ClusterView):
    pagination_class = UsageReportPagination
    filter_backends = ()

    @extend_schema(parameters=parameters_of(UsageReportForm), responses=UsageLineSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Resource-hours of each quota, with the period's `hours`, its `sampled_hours` and the days with `gaps`."""
        report = _report(self)
        page = self.get_paginated_response(self.paginate_queryset(report.rows)).data
        coverage = {"hours": report.hours, "sampled_hours": report.sampled_hours, "gaps": report.gaps}
        origin = {"migrated_until": report.migrated_until, "generated_until": report.generated_until}
        return Response({"start": report.start, "end": report.end, **coverage, **origin, **page})


class UsageCsvView(ClusterView):
    @extend_schema(parameters=parameters_of(UsageReportForm), responses={(200, "text/csv"): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        """The usage report as CSV."""
        return _report(self).csv_download(self.cluster)


class QuotaUsageView(ClusterView):
    @extend_schema(parameters=parameters_of(TimelineForm), responses=TimelineSerializer)
    def get(self, request: Request, name: str) -> Response:
        """A quota's own and borrowed usage, its runtime and its min, over time."""
        quota = QuotaScope(self.access, self.cluster).quota(name)
        return _timeline_response(
            self, QuotaIdentity.of(self.cluster, quota.name).key, charts.QUOTA_MEASURES, quota.max
        )


class CapacityUsageView(ClusterView):
    role = Role.VIEWER

    @extend_schema(parameters=parameters_of(TimelineForm), responses=TimelineSerializer)
    def get(self, request: Request) -> Response:
        """What the cluster's pods requested and used, and what was allocatable, over time."""
        return _timeline_response(self, CAPACITY, charts.CLUSTER_MEASURES)


def _statement(view: ClusterView) -> Statement:
    require_valid(form := StatementForm(view.cluster, view.request.query_params))
    return form.statement(view.access)


class StatementView(ClusterView):
    filter_backends = ()

    @extend_schema(
        parameters=[*parameters_of(StatementForm), OpenApiParameter("limit", int), OpenApiParameter("offset", int)],
        responses=StatementSerializer,
    )
    def get(self, request: Request) -> Response:
        """What a month's usage costs: the total, the sum of each resource, and a page of quotas or label values."""
        statement = _statement(self)
        page = self.get_paginated_response(self.paginate_queryset(statement.groups())).data
        return Response(statement.summary | page)


class StatementLinesView(ClusterView):
    filter_backends = ()

    @extend_schema(parameters=parameters_of(StatementForm), responses=StatementLineSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The lines of a statement, one for each quota, resource and price. Their amounts add up to its total."""
        statement = _statement(self)
        page = self.paginate_queryset(statement.lines()) or ()
        return self.get_paginated_response([statement.line_fields(rate, line) for rate, line in page])


class StatementCsvView(ClusterView):
    @extend_schema(parameters=parameters_of(StatementForm), responses={(200, "text/csv"): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        """The lines of a statement as CSV."""
        return _statement(self).csv_download()


class PricesView(ClusterView):
    role = Role.VIEWER
    filter_backends = ()

    @extend_schema(responses=PriceListSerializer)
    def get(self, request: Request) -> Response:
        """The prices from which statements are made."""
        return _prices_response(PriceList.of(self.cluster))

    @write(PriceListSerializer, {200: PriceListResultSerializer}, if_match=True)
    @idempotent
    def patch(self, request: Request) -> Response:
        """Set the currency, the time zone or the whole list of prices. This needs the admin role on the cluster."""
        self.access.require(Role.ADMIN, self.cluster)
        options, body = options_of(request), PriceListSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        stored = PriceList.of(self.cluster)
        fields, seen = prices.document(stored) | body.validated_data, prices.revision(stored)
        require_etag(request, f'"{seen}"')
        wanted = price_list_from(self.cluster, PriceListForm(fields), dict(enumerate(map(PriceForm, fields["prices"]))))
        harms = prices.save(self.access, wanted, seen, confirm=options["confirm"], dry_run=options["dry_run"])
        if options["dry_run"]:
            return Response(prices.document(wanted) | {"harms": harms, "dry_run": True})
        return _prices_response(wanted, harms=harms)


def _prices_response(price_list: PriceList, **more: object) -> Response:
    return Response(prices.document(price_list) | more, headers={"ETag": f'"{prices.revision(price_list)}"'})
