"""REST for importing and exporting quotas as manifests."""

from typing import IO, Any

from django.http import HttpResponse, HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import parsers, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.changes.api_base import WriteView, change_write
from koordui.changes.models import Change
from koordui.changes.serializers import OperationSerializer, WriteOptions
from koordui.core.manifests_yaml import dump
from koordui.web.options import options_of
from koordui.web.schema import ProblemSerializer
from quotas.changes.exports import exported
from quotas.changes.imports import ManifestImport
from quotas.scope import QuotaScope

YAML, JSON = "application/yaml", "application/json"


class _Unparsed(parsers.BaseParser):
    """The manifest reader takes the body's bytes, whatever they are said to be: JSON is YAML too."""

    media_type = "*/*"

    def parse(self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None) -> Any:
        return {}


class ImportOptions(WriteOptions):
    prune = serializers.BooleanField(default=False, help_text="Also delete the quotas that the manifests lack.")


class ImportedSerializer(serializers.Serializer[Any]):
    change = serializers.IntegerField(allow_null=True, help_text="Null if there was nothing to change.")
    operations = OperationSerializer(many=True)
    warnings = ProblemSerializer(many=True)


class ImportView(WriteView):
    parser_classes = [_Unparsed]

    @change_write({YAML: OpenApiTypes.STR, JSON: OpenApiTypes.OBJECT}, {200: ImportedSerializer}, ImportOptions)
    def post(self, request: Request) -> Response:
        """Apply ElasticQuota manifests, in any order, as one change. A dry run answers with the preview."""
        job = ManifestImport(self.access, self.cluster, prune=options_of(request)["prune"])
        response = self.write(lambda: job.operations({"the request body": request.body}), _imported)
        if "warnings" in response.data:
            response.data["warnings"] += job.warnings
        return response


def _imported(change: Change | None) -> Response:
    operations = OperationSerializer(change.operations if change else [], many=True).data
    return Response({"change": change and change.pk, "operations": operations, "warnings": []})


class ExportView(ClusterView):
    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """A request for YAML is met, and its errors are still problem documents."""
        return super().perform_content_negotiation(request, force=True)

    @extend_schema(responses={(200, YAML): OpenApiTypes.STR, (200, JSON): OpenApiTypes.OBJECT})
    def get(self, request: Request) -> HttpResponseBase:
        """The quotas that you may see, parents first, as manifests that `kubectl apply` accepts."""
        manifests = exported(QuotaScope(self.access, self.cluster))
        if request.get_preferred_type([YAML, JSON]) == JSON:
            return Response({"apiVersion": "v1", "kind": "List", "items": manifests})
        return HttpResponse(dump(manifests), f"{YAML}; charset=utf-8")
