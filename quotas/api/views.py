"""Reading quotas. Each row holds its own JSON, so a list only joins them."""

from datetime import UTC, datetime
from functools import cached_property
from typing import IO, Any

import msgspec
from django.db.models import QuerySet, Value
from django.db.models.functions import StrIndex, Substr
from django.http import HttpResponse, HttpResponseBase
from django.urls import reverse
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import parsers, serializers
from rest_framework.fields import BooleanField, CharField, DictField, ListField
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.changes.api_base import WriteView, change_write, etag
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.serializers import OperationSerializer, WriteOptions
from koordui.cluster.models import Pod
from koordui.core.resources import format_resources
from koordui.core.yaml_documents import dump_yaml
from koordui.web.errors import RequestRefused
from koordui.web.rest import IgnoreAccept, StableOrdering
from koordui.web.schema import ProblemSerializer
from koordui.web.write_options import options_of
from quotas.api import serializers as schemas
from quotas.api.serializers import QuotaFiguresSerializer
from quotas.changes.exports import exported
from quotas.changes.imports import ManifestImport
from quotas.changes.operations import KIND, QuotaEdit, find_target, operations_for, to_document
from quotas.engine import serialization
from quotas.engine.demand import is_pending
from quotas.engine.fields import WRITABLE
from quotas.engine.workloads import pod_from_manifest, workload_name
from quotas.filters import PendingWorkloadFilter, PodFilter, QuotaFilter
from quotas.models import PendingWorkload, Quota
from quotas.scope import PodDetails, QuotaScope


class ReadView(ClusterView):
    @cached_property
    def scope(self) -> QuotaScope:
        return QuotaScope(self.access, self.cluster)

    def page_of(self, rows: QuerySet[Any]) -> list[Any]:
        return list(self.paginate_queryset(self.filter_queryset(rows)) or ())


def quota_response(row: Quota, status: int = 200) -> Response:
    revision = etag("quota", msgspec.to_builtins(row.status.quota.spec))
    return Response(msgspec.Raw(row.rest_json), status, headers={"ETag": revision})


class QuotaListBase(ReadView, WriteView):
    queryset = Quota.objects.none()
    filterset_class = QuotaFilter
    filter_backends = [DjangoFilterBackend, StableOrdering]
    ordering_fields = ["name", "namespace", "parent"]
    ordering = ["name"]

    @extend_schema(responses=schemas.QuotaFiguresSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The quotas that you may see, with their figures."""
        page = self.page_of(self.scope.quotas().values_list("rest_json", flat=True))
        return self.get_paginated_response(list(map(msgspec.Raw, page)))


class QuotaDetailBase(ReadView, WriteView):
    @extend_schema(responses=schemas.QuotaFiguresSerializer)
    def get(self, request: Request, name: str) -> Response:
        """One quota. Its `ETag` is the revision that `If-Match` takes."""
        return quota_response(self.scope.quota(name))


class QuotaTree(ReadView):
    @extend_schema(responses=schemas.QuotaTreeSerializer)
    def get(self, request: Request) -> Response:
        """Every quota that you may see, parents first, details followed by its subtree."""
        return Response({"results": list(map(msgspec.Raw, self.scope.quotas().rest_json_parents_first()))})


class Derivation(ReadView):
    @extend_schema(responses=schemas.RuntimeDerivationSerializer)
    def get(self, request: Request, name: str) -> Response:
        """Why a quota's runtime is what it is, and who lends and borrows at details level."""
        return Response({"resources": serialization.derivation_json(self.scope.derivation(self.scope.quota(name)))})


class Defects(ReadView):
    filter_backends = []

    @extend_schema(responses=ProblemSerializer(many=True))
    def get(self, request: Request) -> Response:
        """What is wrong with the quotas as they are stored: orphans, cycles, duplicates and broken rules."""
        rows = self.scope.quotas().filter(defective=True).only("parent", "defects").order_by("name")
        problems = [problem for row in rows for problem in self.scope.redact(row.defects)]
        return self.get_paginated_response(self.paginate_queryset(problems))


COMPUTED = QuotaFiguresSerializer().fields.keys() - WRITABLE


def _entries(help_text: str) -> DictField:
    return DictField(child=CharField(allow_null=True), required=False, allow_null=True, help_text=help_text)


class QuotaFieldsSerializer(serializers.Serializer[Any]):
    """A quota's writable fields. A quantity may be a number, and in a patch null removes."""

    name = CharField()
    namespace = CharField(required=False, help_text="By default its parent's, or else `default`.")
    is_parent = BooleanField(required=False, allow_null=True)
    min = _entries("What the quota is guaranteed, if it asks for it.")
    max = _entries("The most that it can get.")
    shared_weight = _entries("Its share of what siblings borrow. A new quota gets its max.")
    allow_lent = BooleanField(required=False, allow_null=True)
    namespaces = ListField(child=CharField(), required=False, allow_null=True)
    budgets = _entries("Cards by GPU model.")
    labels = _entries("Your own labels, and Koordinator's other labels for a quota.")
    annotations = _entries("Your own annotations, Koordinator's other ones, and any that does not parse.")

    def get_fields(self) -> dict[str, Any]:
        # Declared here, since a serializer has an attribute of this name.
        return {**super().get_fields(), "parent": CharField(required=False, allow_null=True, allow_blank=True)}


class DeleteOptions(WriteOptions):
    recursive = BooleanField(default=False, help_text="Also delete every quota below it.")
    namespace = CharField(default="", help_text="Picks one of two quotas that share the name.")


def _written(request: Request) -> dict[str, Any]:
    """What a GET answered can be edited and sent back."""
    return {field: value for field, value in dict(request.data).items() if field not in COMPUTED}


class QuotaList(QuotaListBase):
    @change_write(QuotaFieldsSerializer, {201: QuotaFiguresSerializer})
    def post(self, request: Request) -> Response:
        """Create a quota."""
        fields = _written(request)
        if not isinstance(name := fields.get("name"), str) or not name:
            raise RequestRefused.because(400, "required", "A new quota needs a name, as a string.", field="name")
        wish = QuotaEdit("create", name, fields=fields)
        return self.write(lambda: operations_for(self.access, self.cluster, [wish]), lambda _: self._created(name))

    def _created(self, name: str) -> Response:
        response = quota_response(self.scope.quota(name), 201)
        response["Location"] = reverse("api-quota", args=[self.cluster.name, name])
        return response


class QuotaDetail(QuotaDetailBase):
    @change_write(QuotaFieldsSerializer, {200: QuotaFiguresSerializer}, if_match=True)
    def patch(self, request: Request, name: str) -> Response:
        """Apply a JSON merge patch. A dry run answers with the preview instead of the quota."""
        wish = QuotaEdit("update", name, fields=_written(request))
        return self.write(lambda: self._operations(wish), lambda _: quota_response(self.scope.quota(name)))

    @change_write(None, {204: None}, DeleteOptions, if_match=True)
    def delete(self, request: Request, name: str) -> Response:
        """Delete a quota."""
        options = options_of(request)
        wish = QuotaEdit("delete", name, namespace=options["namespace"], recursive=options["recursive"])
        return self.write(lambda: self._operations(wish), lambda _: Response(status=204))

    def _operations(self, wish: QuotaEdit) -> list[Operation]:
        quota = find_target(wish, self.scope.named([wish.name]), self.scope.whole)
        self.require_match(KIND, to_document(quota.spec))
        operations = operations_for(self.access, self.cluster, [wish])
        return [self.matched(operation) if operation.name == wish.name else operation for operation in operations]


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
    content_negotiation_class = IgnoreAccept

    @extend_schema(responses={(200, YAML): OpenApiTypes.STR, (200, JSON): OpenApiTypes.OBJECT})
    def get(self, request: Request) -> HttpResponseBase:
        """The quotas that you may see, parents first, as manifests that `kubectl apply` accepts."""
        manifests = exported(QuotaScope(self.access, self.cluster))
        if request.get_preferred_type([YAML, JSON]) == JSON:
            return Response({"apiVersion": "v1", "kind": "List", "items": manifests})
        return HttpResponse(dump_yaml(manifests), f"{YAML}; charset=utf-8")


class PodList(ReadView):
    queryset = Pod.objects.none()
    filterset_class = PodFilter
    filter_backends = [DjangoFilterBackend, StableOrdering]
    ordering_fields = ["name", "namespace", "node"]
    ordering = ["key"]

    @extend_schema(responses=schemas.PodSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The pods of the quotas that you may see."""
        rows = self.scope.pods().alias(name=Substr("key", StrIndex("key", Value("/")) + 1))
        page = self.scope.pod_details(self.page_of(rows.values_list("pk", flat=True)))
        return self.get_paginated_response([self._pod(details) for details in page])

    def _pod(self, details: PodDetails) -> dict[str, Any]:
        pod = details.pod
        return {
            "namespace": pod.namespace,
            "name": pod.name,
            "node": pod.node,
            "phase": pod.phase,
            "pending": is_pending(pod),
            "preemptible": pod.preemptible,
            "workload": workload_name(pod),
            "request": format_resources(details.request),
            "quota": details.quota or None,
            **(
                serialization.admission_json(details.admission, details.budget)
                if details.admission
                else {"admitted": None, "reason": ""}
            ),
            "scheduler_message": self.scope.outside_text(pod.unscheduled),
        }


def _group(scope: QuotaScope, row: PendingWorkload) -> dict[str, Any]:
    return {
        "id": row.pk,
        "namespace": row.namespace,
        "name": row.name,
        "count": row.pod_count,
        "since": datetime.fromtimestamp(row.since, UTC) if row.since else None,
        **serialization.admission_json(
            scope.redact_admission(row.admission), row.budget and scope.redact_admission(row.budget)
        ),
        "scheduler_message": scope.outside_text(row.scheduler_message),
    }


class PendingList(ReadView):
    queryset = PendingWorkload.objects.none()
    filterset_class = PendingWorkloadFilter
    filter_backends = [DjangoFilterBackend, StableOrdering]
    ordering_fields = ["namespace", "name", "quota", "since"]
    ordering = ["namespace", "name", "quota_label"]

    @extend_schema(responses=schemas.PendingGroupSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Pending pods by gang or owner, details group judged as a whole."""
        page = self.page_of(self.scope.pending_workloads().defer("pod_sets"))
        return self.get_paginated_response([_group(self.scope, row) for row in page])


class PendingDetail(ReadView):
    @extend_schema(responses=schemas.PendingExplanationSerializer)
    def get(self, request: Request, id: int) -> Response:
        """Why a group waits: the limits that bind, and the smallest change that would admit it."""
        row, answer = self.scope.check_pending(id)
        pods = sorted(name for verdict in row.pod_sets for name in verdict.pods)
        return Response(
            _group(self.scope, row) | serialization.explanation_json(answer.explanation, answer.budget) | {"pods": pods}
        )


class Admission(ReadView):
    def writes_nothing(self, request: Request) -> bool:
        return True

    @extend_schema(request=schemas.AdmissionQuestionSerializer, responses=schemas.ExplanationSerializer)
    def post(self, request: Request) -> Response:
        """Whether quota would admit a workload that does not exist yet. This writes nothing."""
        question = schemas.AdmissionQuestionSerializer(data=request.data)
        question.is_valid(raise_exception=True)
        pod, replicas = pod_from_manifest(question.validated_data["pod"])
        answer = self.scope.check_new(pod, question.validated_data.get("replicas", replicas))
        return Response(serialization.explanation_json(answer.explanation, answer.budget))
