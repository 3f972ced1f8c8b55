from typing import Any

import msgspec
from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.models import Role
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_resources
from koordui.core.selectors import is_qualified_name
from koordui.core.units import unit_of
from koordui.web.downloads import csv_download
from koordui.web.errors import Refused
from koordui.web.rest import StableOrdering
from noderesources import capacity, detail
from noderesources.api import serializers
from noderesources.engine.names import GPU_MEMORY
from noderesources.figures import FIGURES, Amounts
from noderesources.filters import ORDERINGS, WITH_GPUS, NodeFilter
from noderesources.models import Node


class _Selection(ClusterView):
    role = Role.VIEWER
    queryset = Node.objects.none()
    filter_backends = [DjangoFilterBackend]
    filterset_class = NodeFilter

    def selected(self) -> QuerySet[Node]:
        return self.filter_queryset(Node.objects.filter(cluster=self.cluster))

    def page(self, rows: QuerySet[Any, Any]) -> list[Any]:
        return list(self.paginate_queryset(rows) or ())


class _OrderedSelection(_Selection):
    filter_backends = [DjangoFilterBackend, StableOrdering]
    ordering_fields = ORDERINGS
    ordering = ("name",)


class Nodes(_OrderedSelection):
    @extend_schema(operation_id="nodes_list", responses=serializers.NodeSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Each node, with the values that it settles at."""
        keys = self.page(self.selected().values_list("pk", flat=True))
        # Fetched apart, so that sorting does not carry the long texts of every node.
        texts = dict(Node.objects.filter(pk__in=keys).values_list("pk", "rendered"))
        return self.get_paginated_response([msgspec.Raw(texts[key]) for key in keys if key in texts])


class NodeDetail(ClusterView):
    role = Role.VIEWER
    serializer_class = serializers.NodeDetailSerializer

    def get(self, request: Request, name: str) -> Response:
        """One node, and how its figures come about."""
        return Response(detail.presented(detail.load(self.cluster, name)))


class NodesCsv(_OrderedSelection):
    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        return super().perform_content_negotiation(request, force=True)

    @extend_schema(operation_id="nodes_csv", tags=["nodes"], filters=True, responses={(200, "text/csv"): str})
    def get(self, request: Request) -> StreamingHttpResponse:
        """Every selected node, in cores, GiB and cards."""
        plain = ["name", "state", "agrees", "ready", "cordoned", "pods", "gpu_model", "gpu_driver", "gpu_unhealthy"]
        figures = sorted(FIGURES)
        header = plain + [f"{column}_{unit_of(FIGURES[column].resource).lower()}" for column in figures]
        rows = self.selected().values_list(*plain, *figures)
        rounded = [[round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in rows]
        return csv_download(f"{self.cluster.name}-nodes.csv", header, rounded)


class Capacity(_Selection):
    @extend_schema(
        tags=["nodes"],
        parameters=[OpenApiParameter("group", str, description="A label key: one result for each of its values.")],
        responses=serializers.CapacitySerializer(many=True),
    )
    def get(self, request: Request) -> Response:
        """Totals of the selected nodes, the largest group first."""
        key = request.query_params.get("group", "")
        if key and not is_qualified_name(key):
            raise Refused.because(400, "invalid", f"{key[:100]!r} is not a valid label key.", field="group")
        groups = self.page(capacity.grouped(self.cluster, self.selected(), key))
        return self.get_paginated_response([self._presented(group) for group in groups])

    def _presented(self, group: dict[str, Any]) -> dict[str, Any]:
        totals = msgspec.structs.asdict(capacity.read_totals(group))
        del totals["stored"]
        return {
            "value": group["value"],
            **totals,
            **{p: format_resources(totals[p]) for p in Amounts.__struct_fields__},
        }


class Gpus(_OrderedSelection):
    @extend_schema(tags=["nodes"], responses=serializers.NodeGpusSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The cards of each node that has GPUs, and where its Node and Device disagree."""
        rows = self.page(self.selected().filter(WITH_GPUS).values_list("name", "gpus"))
        return self.get_paginated_response([detail.presented_gpus(*row) for row in rows])


class GpuModels(_Selection):
    @extend_schema(tags=["nodes"], responses=serializers.GpuModelSerializer(many=True))
    def get(self, request: Request) -> Response:
        """GPUs by model and driver."""
        models = map(capacity.read_gpu_model, self.page(capacity.gpu_models(self.selected())))
        return self.get_paginated_response(
            [model | {"memory": format_quantity(model["memory"], GPU_MEMORY)} for model in models]
        )
