"""The REST endpoints of usage history."""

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
from koordui.core.units import unit_of
from koordui.usage import charts
from koordui.usage.forms import TimelineForm, UsageReportForm
from koordui.usage.reports import UsageReport
from koordui.usage.sampling import CAPACITY
from koordui.usage.serializers import TimelineSerializer, UsageLineSerializer
from koordui.web.forms import require_valid
from koordui.web.rest import Pagination
from quotas.scope import QuotaScope


def _parameters(form: type[forms.Form]) -> list[OpenApiParameter]:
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


def _timeline_response(view: ClusterView, key: str, measures: tuple[charts.Measure, ...]) -> Response:
    require_valid(form := TimelineForm(view.request.query_params))
    timeline = form.timeline(view.cluster, key)
    if timeline.resource != form.cleaned_data["resource"]:
        raise ValidationError({"resource": f"There are samples only of {', '.join(timeline.resources)}."})
    points = [
        {"start": point.start, "end": point.end, "coverage": point.coverage}
        | {measure.name: point.average(index) for index, measure in enumerate(measures)}
        for point in timeline.points
    ]
    return Response({"resource": timeline.resource, "unit": unit_of(timeline.resource), "points": points})


class UsageReportPagination(Pagination):
    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        page = super().get_paginated_response_schema(schema)
        day = {"type": "string", "format": "date"}
        coverage = {"hours": {"type": "number"}, "sampled_hours": {"type": "number"}}
        gap = {"type": "object", "properties": {"date": day, **coverage}, "required": ["date", *coverage]}
        period = {"start": day, "end": day, **coverage, "gaps": {"type": "array", "items": gap}}
        return page | {"properties": period | page["properties"], "required": [*period, *page["required"]]}


class UsageReportView(ClusterView):
    pagination_class = UsageReportPagination
    filter_backends = ()

    @extend_schema(parameters=_parameters(UsageReportForm), responses=UsageLineSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Resource-hours of each quota, with the period's `hours`, its `sampled_hours` and the days with `gaps`."""
        report = _report(self)
        page = self.get_paginated_response(self.paginate_queryset(report.rows)).data
        coverage = {"hours": report.hours, "sampled_hours": report.sampled_hours, "gaps": report.gaps}
        return Response({"start": report.start, "end": report.end, **coverage, **page})


class UsageCsvView(ClusterView):
    @extend_schema(parameters=_parameters(UsageReportForm), responses={(200, "text/csv"): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        """The usage report as CSV."""
        return _report(self).csv_download(self.cluster)


class QuotaUsageView(ClusterView):
    @extend_schema(parameters=_parameters(TimelineForm), responses=TimelineSerializer)
    def get(self, request: Request, name: str) -> Response:
        """A quota's own and borrowed usage, its runtime and its min, over time."""
        quota = QuotaScope(self.access, self.cluster).quota(name)
        return _timeline_response(self, QuotaIdentity.of(self.cluster, quota.name).key, charts.QUOTA_MEASURES)


class CapacityUsageView(ClusterView):
    role = Role.VIEWER

    @extend_schema(parameters=_parameters(TimelineForm), responses=TimelineSerializer)
    def get(self, request: Request) -> Response:
        """What the cluster's pods requested and used, and what was allocatable, over time."""
        return _timeline_response(self, CAPACITY, charts.CLUSTER_MEASURES)
