from typing import Any

import msgspec
from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.generics import ListAPIView
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.access import access_of
from koordui.accounts.base_views import ClusterView
from koordui.accounts.models import Role
from koordui.accounts.rest_writes import idempotent, write
from koordui.cluster.models import Cluster
from koordui.core.capabilities import KNOWN_RELEASES, NEWEST_RELEASE
from koordui.overview import cluster_settings
from koordui.overview.findings import all_findings
from koordui.web.rest import StrictSerializer
from koordui.web.schema import ProblemSerializer, SerializerWithErrors, result_or_preview
from koordui.web.write_options import options_of
from quotas.changes.upgrade import preview_upgrade
from quotas.enforcement.models import EnforcementStatus


class ClusterSerializer(StrictSerializer, serializers.ModelSerializer[Cluster]):
    fresh = serializers.BooleanField(
        read_only=True,
        help_text="koordui's copy of the cluster, and all that it computes from it, is at most 15 s old.",
    )
    error = serializers.SerializerMethodField()
    setup = serializers.SerializerMethodField(
        help_text="Koordinator's version, scheduler arguments and feature gates, with the overrides applied."
    )
    policy_config_map = serializers.CharField(
        read_only=True, help_text="The ConfigMap that holds the node policies, as `namespace/name`."
    )
    enforcement = serializers.SerializerMethodField(
        help_text="How far koordui has got with `enforce_budgets`. It is `unmanaged` if that is false, and the cluster "
        "still has the policy that gates pods."
    )
    overrides = serializers.DictField(
        required=False, help_text="The options that an admin has set in place of the detected ones. Null removes one."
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
            "restore_after_helm",
            "held",
            "enforce_budgets",
            "enforcement",
            "setup",
            "policy_config_map",
            "overrides",
        ]

    def get_error(self, cluster: Cluster) -> str:
        access = access_of(self.context["request"])
        return cluster.error and (
            cluster.error if access.has(Role.VIEWER, cluster) else "koordui cannot read this cluster."
        )

    @extend_schema_field(serializers.ChoiceField(EnforcementStatus.State.values))
    def get_enforcement(self, cluster: Cluster) -> str:
        return EnforcementStatus.of(cluster).state

    @extend_schema_field(serializers.DictField())
    def get_setup(self, cluster: Cluster) -> dict[str, Any]:
        return cluster.config.options()


class SettingsPreviewSerializer(SerializerWithErrors):
    after = serializers.DictField(help_text="The new values of the settings that would change.")
    harms = ProblemSerializer(many=True)
    warnings = ProblemSerializer(many=True)
    preview = serializers.DictField(allow_null=True, help_text="The Nodes that koordui would then write.")
    enforcement = serializers.DictField(allow_null=True, help_text="The budgets that koordui would then enforce.")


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
        """The state and the settings of one cluster."""
        return Response(self.get_serializer(self.cluster).data)

    @write(ClusterSerializer, {200: result_or_preview(ClusterSerializer, SettingsPreviewSerializer)})
    @idempotent
    def patch(self, request: Request) -> Response:
        """Switch mode, enforce budgets, freeze, require approval, resume automation, or override detected options."""
        options, body = options_of(request), ClusterSerializer(data=request.data, partial=True)
        body.is_valid(raise_exception=True)
        update = cluster_settings.plan_update(self.access, self.cluster, dict(body.validated_data))
        if options["dry_run"]:
            update.check()
            return Response({"after": update.fields, "errors": [], **update.details()})
        update.save(self.access, options["confirm"], options["reason"])
        return self.get(request)


class FindingSerializer(serializers.Serializer[Any]):
    code = serializers.CharField()
    severity = serializers.IntegerField(
        help_text="0 means that work is blocked or at risk, 1 is a warning, and 2 is a notice."
    )
    count = serializers.IntegerField()
    title = serializers.CharField()
    detail = serializers.CharField()
    url = serializers.CharField()
    remedy = serializers.CharField(allow_blank=True, help_text="What you can do about it, if anything.")
    remedy_url = serializers.CharField(allow_blank=True)


class FindingListView(ClusterView):
    filter_backends = ()

    @extend_schema(responses=FindingSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The problems in the cluster, with the most severe first."""
        return self.get_paginated_response(self.paginate_queryset(all_findings(self.access, self.cluster)))


class OptionChangeSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    before = serializers.BooleanField()
    after = serializers.BooleanField()
    message = serializers.CharField()


class BehaviourChangeSerializer(serializers.Serializer[Any]):
    release = serializers.CharField(help_text="The release that brings the change.")
    message = serializers.CharField()


class ReleaseDifferencesSerializer(serializers.Serializer[Any]):
    scheduler_version = serializers.CharField()
    manager_version = serializers.CharField()
    to = serializers.CharField()
    policies = ProblemSerializer(many=True, help_text="Stored policies and settings that would be read differently.")
    refused_edits = ProblemSerializer(many=True, help_text="Why the webhook would refuse edits that it accepts now.")
    options = OptionChangeSerializer(many=True, help_text="Feature gates and arguments whose effect changes.")
    behaviours = BehaviourChangeSerializer(many=True)


class UpgradePreviewSerializer(serializers.Serializer[Any]):
    release = ReleaseDifferencesSerializer()
    harms = ProblemSerializer(many=True)
    warnings = ProblemSerializer(many=True)
    nodes = serializers.DictField(help_text="The effect on nodes, as in the preview of a policy change.")
    quotas = serializers.DictField(help_text="The effect on quotas and pods, as in the preview of a quota change.")


class UpgradeView(ClusterView):
    role = Role.VIEWER
    filter_backends = ()

    @extend_schema(
        parameters=[OpenApiParameter("to", enum=KNOWN_RELEASES, description="The default is the newest release.")],
        responses=UpgradePreviewSerializer,
    )
    def get(self, request: Request) -> Response:
        """What would change in the cluster under a newer release of Koordinator, with the same objects."""
        version = request.query_params.get("to") or NEWEST_RELEASE.version
        return Response(msgspec.to_builtins(preview_upgrade(self.cluster, version)))
