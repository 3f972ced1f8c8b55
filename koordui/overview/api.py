from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.generics import ListAPIView
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.access import access_of
from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.models import Role
from koordui.accounts.rest_writes import idempotent, write
from koordui.cluster.models import Cluster
from koordui.overview import cluster_settings
from koordui.overview.findings import ranked
from koordui.web.rest import StrictSerializer
from koordui.web.write_options import options_of


class ClusterSerializer(StrictSerializer, serializers.ModelSerializer[Cluster]):
    fresh = serializers.BooleanField(read_only=True, help_text="The mirror and the figures are at most 15 s old.")
    error = serializers.SerializerMethodField()
    setup = serializers.SerializerMethodField(help_text="Koordinator's version, arguments and gates, as in force.")
    overrides = serializers.DictField(
        required=False, help_text="Options that an admin set over those that were detected. Null removes one."
    )

    class Meta:
        model = Cluster
        read_only_fields = ["name", "synced", "seen", "manager"]
        fields = [
            *read_only_fields,
            "fresh",
            "error",
            "mode",
            "frozen",
            "require_approval",
            "held",
            "setup",
            "overrides",
        ]

    def get_error(self, cluster: Cluster) -> str:
        access = access_of(self.context["request"])
        return cluster.error and (cluster.error if access.has(Role.VIEWER, cluster) else "It cannot be read.")

    @extend_schema_field(serializers.DictField())
    def get_setup(self, cluster: Cluster) -> dict[str, Any]:
        return cluster.setup.options()


class ClusterListView(ListAPIView[Cluster]):
    """The clusters in which you have a role."""

    serializer_class = ClusterSerializer
    queryset = Cluster.objects.none()
    search_fields = ordering_fields = ordering = ["name"]

    def get_queryset(self) -> QuerySet[Cluster]:
        return access_of(self.request).clusters()


class ClusterDetailView(ClusterView):
    serializer_class = ClusterSerializer

    def get(self, request: Request) -> Response:
        """One cluster."""
        return Response(self.get_serializer(self.cluster).data)

    @write(ClusterSerializer, {200: ClusterSerializer})
    @idempotent
    def patch(self, request: Request) -> Response:
        """Switch mode, freeze or thaw, require approval, resume held automation, or override detected options."""
        options, body = options_of(request), ClusterSerializer(data=request.data, partial=True)
        body.is_valid(raise_exception=True)
        update = cluster_settings.plan(self.access, self.cluster, dict(body.validated_data))
        if options["dry_run"]:
            update.check()
            return Response({"after": update.fields, "errors": [], **update.details()})
        update.make(self.access, options["confirm"], options["reason"])
        return self.get(request)


class FindingSerializer(serializers.Serializer[Any]):
    code = serializers.CharField()
    severity = serializers.IntegerField(help_text="0: work is blocked or at risk; 1: a warning; 2: for information.")
    count = serializers.IntegerField()
    title = serializers.CharField()
    detail = serializers.CharField()
    url = serializers.CharField()


class FindingListView(ClusterView):
    filter_backends = ()

    @extend_schema(responses=FindingSerializer(many=True))
    def get(self, request: Request) -> Response:
        """What is wrong, the worst first."""
        return self.get_paginated_response(self.paginate_queryset(ranked(self.access, self.cluster)))
