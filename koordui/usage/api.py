from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.models import QuotaIdentity, Role
from koordui.core.units import unit_of
from koordui.usage import charts
from koordui.usage.forms import ReportQuery, TimelineQuery, as_csv, run_report, valid
from koordui.usage.reports import SPANS, timeline
from koordui.usage.sampling import CAPACITY
from quotas.scope import QuotaScope


class UsageLineSerializer(serializers.Serializer[Any]):
    quota = serializers.CharField()
    depth = serializers.IntegerField()
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True, help_text="The figures are in this unit, times hours.")
    own = serializers.FloatField(help_text="Use up to min.")
    borrowed = serializers.FloatField(help_text="Use above min.")
    used = serializers.FloatField()
    min = serializers.FloatField()
    deleted = serializers.BooleanField(help_text="The quota no longer exists, and another may have its name.")


class TimelineSerializer(serializers.Serializer[Any]):
    resource = serializers.CharField()
    unit = serializers.CharField(allow_blank=True)
    points = serializers.ListField(
        child=serializers.DictField(), help_text="Averages, null where nothing was measured."
    )


class UsageReportView(ClusterView):
    filter_backends = ()

    @extend_schema(parameters=[ReportQuery], responses=UsageLineSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Resource-hours of each quota, with the period's `hours`, its `sampled_hours` and the days with `gaps`."""
        query = valid(ReportQuery, request.query_params)
        found = run_report(self.access, self.cluster, query)
        response = self.get_paginated_response(self.paginate_queryset(found.lines))
        coverage = {"hours": found.hours, "sampled_hours": found.sampled_hours, "gaps": found.gaps}
        response.data = {"start": query["start"], "end": query["end"], **coverage, **response.data}
        return response


class UsageCsvView(ClusterView):
    @extend_schema(parameters=[ReportQuery], responses={(200, "text/csv"): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        """The usage report as CSV."""
        query = valid(ReportQuery, request.query_params)
        return as_csv(self.cluster, query, run_report(self.access, self.cluster, query))


class _TimelineView(ClusterView):
    def answer(self, key: str, measures: tuple[charts.Measure, ...]) -> Response:
        query = valid(TimelineQuery, self.request.query_params)
        found = timeline(self.cluster, key, query["resource"], SPANS[query["span"]])
        if found.resource != query["resource"]:
            raise serializers.ValidationError({"resource": f"It has samples of {', '.join(found.resources)} only."})
        points = charts.measured(found, measures)
        return Response({"resource": found.resource, "unit": unit_of(found.resource), "points": points})


class QuotaUsageView(_TimelineView):
    @extend_schema(parameters=[TimelineQuery], responses=TimelineSerializer)
    def get(self, request: Request, name: str) -> Response:
        """A quota's own and borrowed use, runtime and min over time."""
        quota = QuotaScope(self.access, self.cluster).quota(name)
        return self.answer(QuotaIdentity.of(self.cluster, quota.name).key, charts.QUOTA)


class CapacityUsageView(_TimelineView):
    role = Role.VIEWER

    @extend_schema(parameters=[TimelineQuery], responses=TimelineSerializer)
    def get(self, request: Request) -> Response:
        """What the cluster's pods requested and used, and what was allocatable, over time."""
        return self.answer(CAPACITY, charts.CLUSTER)
