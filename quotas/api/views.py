"""The REST endpoints for quotas and pods. Each quota's row holds its own JSON, so a list only joins those texts."""

from collections.abc import Iterable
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
from rest_framework.parsers import BaseParser
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.base_views import ClusterView
from koordui.changes.api_base import WriteView, change_write, etag
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.serializers import OperationSerializer
from koordui.cluster.models import Pod
from koordui.core.resources import format_resources
from koordui.core.yaml_documents import dump_yaml
from koordui.web.errors import RequestRefused
from koordui.web.rest import IgnoreAccept, StableOrdering
from koordui.web.schema import ProblemSerializer
from koordui.web.write_options import options_of
from quotas.api import serializers
from quotas.changes.exports import export_scope, export_sheet
from quotas.changes.imports import import_files
from quotas.changes.operations import KIND, QuotaEdit, find_target, operations_for, to_document
from quotas.changes.sheets import import_sheet
from quotas.engine import serialization
from quotas.engine.demand import is_pending
from quotas.engine.fields import WRITABLE
from quotas.engine.start.results import Start
from quotas.engine.start.serialization import start_json
from quotas.engine.workloads import workload_name
from quotas.filters import PendingWorkloadFilter, PodFilter, QuotaFilter
from quotas.models import PendingWorkload, Quota
from quotas.scope import PodDetails, QuotaScope

YAML, JSON, CSV = "application/yaml", "application/json", "text/csv"
_COMPUTED_FIELDS = serializers.QuotaFiguresSerializer().fields.keys() - WRITABLE


class ScopedView(ClusterView):
    filter_backends = [DjangoFilterBackend, StableOrdering]

    @cached_property
    def scope(self) -> QuotaScope:
        return QuotaScope(self.access, self.cluster)

    def page_of(self, rows: QuerySet[Any]) -> list[Any]:
        return list(self.paginate_queryset(self.filter_queryset(rows)) or ())

    def quotas_json(self, rows: Iterable[tuple[str, str]]) -> list[Any]:
        """From each row's name and JSON. That lacks the state `owed`, which a later reconciler decides."""
        owed = set(self.scope.quotas().in_state("owed").values_list("name", flat=True))
        return [_with_state(text, "owed") if name in owed else msgspec.Raw(text) for name, text in rows]


def _with_state(text: str, state: str) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.json.decode(text)
    return fields | {"states": [*fields["states"], state]}


class _QuotaWriteView(ScopedView, WriteView):
    edit: QuotaEdit

    def posted_fields(self) -> dict[str, Any]:
        """Computed fields are ignored, so that the response to a GET can be edited and sent back."""
        return {field: value for field, value in dict(self.request.data).items() if field not in _COMPUTED_FIELDS}

    def quota_response(self, name: str, status: int = 200, headers: dict[str, str] | None = None) -> Response:
        row = self.scope.quota(name)
        headers = {"ETag": etag(KIND, to_document(row.status.quota.spec)), **(headers or {})}
        return Response(self.quotas_json([(name, row.rest_json)])[0], status, headers=headers)


class QuotaListView(_QuotaWriteView):
    queryset = Quota.objects.none()
    filterset_class = QuotaFilter
    ordering_fields = ["name", "namespace", "parent"]
    ordering = ["name"]

    @extend_schema(responses=serializers.QuotaFiguresSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the quotas that you may see, with their request, used and runtime."""
        page = self.page_of(self.scope.quotas().values_list("name", "rest_json"))
        return self.get_paginated_response(self.quotas_json(page))

    @change_write(serializers.QuotaFieldsSerializer, {201: serializers.QuotaFiguresSerializer})
    def post(self, request: Request) -> Response:
        """Create a quota."""
        fields = self.posted_fields()
        if not isinstance(name := fields.get("name"), str) or not name:
            raise RequestRefused.because(400, "required", "A new quota needs a name, as a string.", field="name")
        self.edit = QuotaEdit("create", name, fields=fields)
        return self.make_change()

    def get_operations(self) -> list[Operation]:
        return operations_for(self.scope, [self.edit])

    def get_success_response(self, change: Change | None) -> Response:
        location = reverse("api-quota", args=[self.cluster.name, self.edit.name])
        return self.quota_response(self.edit.name, 201, {"Location": location})


class QuotaDetailView(_QuotaWriteView):
    @extend_schema(responses=serializers.QuotaFiguresSerializer)
    def get(self, request: Request, name: str) -> Response:
        """Get one quota. Its `ETag` is the revision that `If-Match` takes."""
        return self.quota_response(name)

    @change_write(serializers.QuotaFieldsSerializer, {200: serializers.QuotaFiguresSerializer}, if_match=True)
    def patch(self, request: Request, name: str) -> Response:
        """Apply a JSON merge patch. A dry run returns the preview instead of the quota."""
        self.edit = QuotaEdit("update", name, fields=self.posted_fields())
        return self.make_change()

    @change_write(None, {204: None}, serializers.DeleteOptions, if_match=True)
    def delete(self, request: Request, name: str) -> Response:
        """Delete a quota."""
        options = options_of(request)
        self.edit = QuotaEdit("delete", name, namespace=options["namespace"], recursive=options["recursive"])
        return self.make_change()

    def get_operations(self) -> list[Operation]:
        quota = find_target(self.scope, self.edit, self.scope.named([self.edit.name]))
        self.require_match(KIND, to_document(quota.spec))
        operations = operations_for(self.scope, [self.edit])
        return [self.with_if_match(op) if op.name == quota.name else op for op in operations]

    def get_success_response(self, change: Change | None) -> Response:
        return Response(status=204) if self.edit.action == "delete" else self.quota_response(self.edit.name)


class QuotaTreeView(ScopedView):
    @extend_schema(responses=serializers.QuotaTreeSerializer)
    def get(self, request: Request) -> Response:
        """List every quota that you may see. Each parent is followed by its subtree."""
        return Response({"results": self.quotas_json(self.scope.quotas().rest_json_parents_first())})


class DerivationView(ScopedView):
    @extend_schema(responses=serializers.RuntimeDerivationSerializer)
    def get(self, request: Request, name: str) -> Response:
        """Explain how a quota's runtime is calculated, and who lends and borrows at each level."""
        return Response({"resources": serialization.derivation_json(self.scope.derivation(self.scope.quota(name)))})


class DefectListView(ScopedView):
    filter_backends = []

    @extend_schema(responses=ProblemSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List what is wrong with the stored quotas: missing parents, cycles, duplicates and broken rules."""
        rows = self.scope.quotas().filter(defective=True).only("parent", "defects").order_by("name")
        problems = [problem for row in rows for problem in self.scope.redact(row.defects)]
        return self.get_paginated_response(self.paginate_queryset(problems))


class _RawBodyParser(BaseParser):
    """Leaves the body to the manifest reader, whatever its content type is. JSON is valid YAML too."""

    media_type = "*/*"

    def parse(self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None) -> Any:
        return {}


class ImportView(ScopedView, WriteView):
    parser_classes = [_RawBodyParser]

    @change_write(
        {YAML: OpenApiTypes.STR, JSON: OpenApiTypes.OBJECT, CSV: OpenApiTypes.STR},
        {200: serializers.ImportedSerializer},
        serializers.ImportOptions,
    )
    def post(self, request: Request) -> Response:
        """Apply ElasticQuota manifests or the rows of a sheet as one change. A dry run returns the preview."""
        return self.make_change()

    def get_operations(self) -> list[Operation]:
        source, body, prune = "the request body", self.request.body, options_of(self.request)["prune"]
        if self.request.content_type.lower().startswith(CSV):
            operations, self.input_warnings = import_sheet(self.scope, source, body, prune)
        else:
            operations, self.input_warnings = import_files(self.scope, {source: body}, prune)
        return operations

    def get_success_response(self, change: Change | None) -> Response:
        operations = OperationSerializer(change.operations if change else [], many=True).data
        return Response({"change": change and change.pk, "operations": operations, "warnings": self.input_warnings})


class ExportView(ScopedView):
    content_negotiation_class = IgnoreAccept

    @extend_schema(
        responses={(200, YAML): OpenApiTypes.STR, (200, JSON): OpenApiTypes.OBJECT, (200, CSV): OpenApiTypes.STR}
    )
    def get(self, request: Request) -> HttpResponseBase:
        """Export the quotas that you may see, parents first, as manifests that `kubectl apply` accepts or as CSV."""
        wanted = request.get_preferred_type([YAML, JSON, CSV, f"{CSV}; charset=utf-8"]) or YAML
        if wanted.startswith(CSV):
            return export_sheet(self.scope)
        manifests = export_scope(self.scope)
        if wanted == JSON:
            return Response({"apiVersion": "v1", "kind": "List", "items": manifests})
        return HttpResponse(dump_yaml(manifests), f"{YAML}; charset=utf-8")


class PodListView(ScopedView):
    queryset = Pod.objects.none()
    filterset_class = PodFilter
    ordering_fields = ["name", "namespace", "node"]
    ordering = ["key"]

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        filters = PodFilter(self.request.GET, queryset, request=self.request)
        return filters.sort_last(super().filter_queryset(queryset))

    @extend_schema(responses=serializers.PodSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the pods of the quotas that you may see."""
        rows = self.scope.pods().alias(name=Substr("key", StrIndex("key", Value("/")) + 1))
        page = self.scope.pod_details(self.page_of(rows.values_list("pk", flat=True)))
        workloads = {details.workload.pk: details.workload.start for details in page if details.workload}
        starts = dict(zip(workloads, map(start_json, self.scope.redact_starts(list(workloads.values()))), strict=True))
        return self.get_paginated_response(
            [self._pod_json(details) | {"start": details.workload and starts[details.workload.pk]} for details in page]
        )

    def _pod_json(self, details: PodDetails) -> dict[str, Any]:
        pod, admission = details.pod, details.admission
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
                serialization.admission_json(admission, details.budget)
                if admission
                else {"admitted": None, "reason": ""}
            ),
            "scheduler_message": self.scope.outside_text(pod.unscheduled),
        }


def _workload_json(scope: QuotaScope, row: PendingWorkload, start: Start) -> dict[str, Any]:
    """`start` must be redacted."""
    admission, budget = scope.redact_admission(row.admission), scope.redact_budget(row.budget)
    return {
        "id": row.pk,
        "namespace": row.namespace,
        "name": row.name,
        "count": row.pod_count,
        "since": datetime.fromtimestamp(row.since, UTC) if row.since else None,
        **serialization.admission_json(admission, budget),
        "scheduler_message": scope.outside_text(row.scheduler_message),
        "start": start_json(start),
    }


class PendingListView(ScopedView):
    queryset = PendingWorkload.objects.none()
    filterset_class = PendingWorkloadFilter
    ordering_fields = ["namespace", "name", "quota", "since"]
    ordering = ["namespace", "name", "quota_label"]

    @extend_schema(responses=serializers.PendingGroupSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List pending pods, grouped by gang or owner, with how many of each group start and what stops the others."""
        page = self.page_of(self.scope.pending_workloads().defer("pod_sets"))
        rows = zip(page, self.scope.redact_starts([row.start for row in page]), strict=True)
        return self.get_paginated_response([_workload_json(self.scope, row, start) for row, start in rows])


class PendingDetailView(ScopedView):
    @extend_schema(responses=serializers.PendingExplanationSerializer)
    def get(self, request: Request, id: int) -> Response:
        """Explain why a group is pending: what stops its pods, and what would start them."""
        row, check = self.scope.check_pending(id)
        pods = sorted(name for pod_set in row.pod_sets for name in pod_set.pods)
        answer = serialization.answer_json(check.answer, check.budget)
        return Response(_workload_json(self.scope, row, check.answer.start) | answer | {"pods": pods})


class AdmissionView(ScopedView):
    writes_nothing = True

    @extend_schema(request=serializers.AdmissionQuestionSerializer, responses=serializers.ExplanationSerializer)
    def post(self, request: Request) -> Response:
        """Check whether a workload that does not exist yet would start. This writes nothing."""
        body = serializers.AdmissionQuestionSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        check = self.scope.check_new(body.validated_data["pod"], body.validated_data.get("replicas"))
        return Response(serialization.answer_json(check.answer, check.budget))
