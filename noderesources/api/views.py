from typing import Any

import msgspec
from django.db.models import QuerySet
from django.http import Http404, StreamingHttpResponse
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.models import Role
from koordui.changes.api_base import WriteView, change_write, etag
from koordui.changes.operations import Document, Operation
from koordui.cluster.watches import NODES
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_resources
from koordui.core.selectors import Selector, is_qualified_name
from koordui.core.units import unit_of
from koordui.web.downloads import csv_download
from koordui.web.errors import RequestRefused
from koordui.web.rest import IgnoreAccept, StableOrdering
from noderesources import capacity, detail
from noderesources.amounts import AMOUNT_COLUMNS, Amounts
from noderesources.api import serializers
from noderesources.changes.handler import HANDLER
from noderesources.changes.operations import KIND, malformations, replace_policy, text_of
from noderesources.engine.checks import size_error
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.names import GPU_MEMORY
from noderesources.engine.overlaps import matching_nodes
from noderesources.engine.policies import PolicyRule
from noderesources.filters import ORDERINGS, WITH_GPUS, NodeFilter
from noderesources.models import Node
from noderesources.status import policy_statuses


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


class NodeListView(_OrderedSelection):
    @extend_schema(operation_id="nodes_list", responses=serializers.NodeSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Each node, with the values that it settles at."""
        keys = self.page(self.selected().values_list("pk", flat=True))
        # Fetched apart, so that sorting does not carry the long texts of every node.
        texts = dict(Node.objects.filter(pk__in=keys).values_list("pk", "rendered"))
        return self.get_paginated_response([msgspec.Raw(texts[key]) for key in keys if key in texts])


class NodeDetailView(ClusterView):
    role = Role.VIEWER
    serializer_class = serializers.NodeDetailSerializer

    def get(self, request: Request, name: str) -> Response:
        """One node, and how its figures come about."""
        return Response(detail.presented(detail.load(self.cluster, name)))


class NodeCsvView(_OrderedSelection):
    content_negotiation_class = IgnoreAccept

    @extend_schema(operation_id="nodes_csv", tags=["nodes"], filters=True, responses={(200, "text/csv"): str})
    def get(self, request: Request) -> StreamingHttpResponse:
        """Every selected node, in cores, GiB and cards."""
        plain = ["name", "state", "agrees", "ready", "cordoned", "pods", "gpu_model", "gpu_driver", "gpu_unhealthy"]
        figures = sorted(AMOUNT_COLUMNS)
        header = plain + [f"{column}_{unit_of(AMOUNT_COLUMNS[column].resource).lower()}" for column in figures]
        rows = self.selected().values_list(*plain, *figures)
        rounded = [[round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in rows]
        return csv_download(f"{self.cluster.name}-nodes.csv", header, rounded)


class CapacityView(_Selection):
    @extend_schema(
        tags=["nodes"],
        parameters=[OpenApiParameter("group", str, description="A label key: one result for each of its values.")],
        responses=serializers.CapacitySerializer(many=True),
    )
    def get(self, request: Request) -> Response:
        """Totals of the selected nodes, the largest group first."""
        key = request.query_params.get("group", "")
        if key and not is_qualified_name(key):
            raise RequestRefused.because(400, "invalid", f"{key[:100]!r} is not a valid label key.", field="group")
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


class GpuListView(_OrderedSelection):
    @extend_schema(tags=["nodes"], responses=serializers.NodeGpusSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The cards of each node that has GPUs, and where its Node and Device disagree."""
        rows = self.page(self.selected().filter(WITH_GPUS).values_list("name", "gpus"))
        return self.get_paginated_response([detail.presented_gpus(*row) for row in rows])


class GpuModelListView(_Selection):
    @extend_schema(tags=["nodes"], responses=serializers.GpuModelSerializer(many=True))
    def get(self, request: Request) -> Response:
        """GPUs by model and driver."""
        models = map(capacity.read_gpu_model, self.page(capacity.gpu_models(self.selected())))
        return self.get_paginated_response(
            [model | {"memory": format_quantity(model["memory"], GPU_MEMORY)} for model in models]
        )


_KIND = OpenApiParameter("kind", str, "path", enum=list(CONFIG_KEYS))


class PolicyListView(ClusterView):
    role = Role.VIEWER
    serializer_class = serializers.NodePolicySerializer
    filter_backends = ()

    @extend_schema(operation_id="node_policies_list", responses=serializers.NodePolicySerializer(many=True))
    def get(self, request: Request) -> Response:
        """How each of the three node policies stands."""
        page = self.paginate_queryset(list(policy_statuses(self.cluster).values()))
        return self.get_paginated_response(serializers.NodePolicySerializer(page, many=True).data)


class PolicyDetailView(WriteView):
    role = Role.VIEWER

    @extend_schema(parameters=[_KIND], responses=OpenApiTypes.OBJECT)
    def get(self, request: Request, kind: str) -> Response:
        """Koordinator's own document, or `{}` if there is none. A malformed one is a 409 with its `text`."""
        document = self._stored(kind)
        text, headers = text_of(kind, document), {"ETag": etag(KIND, document)}
        if problems := malformations(kind, text):
            raise RequestRefused(409, problems, headers, text=text)
        return Response(msgspec.Raw(text), headers=headers)

    @change_write(OpenApiTypes.OBJECT, {200: OpenApiTypes.OBJECT}, if_match=True, parameters=[_KIND])
    def put(self, request: Request, kind: str) -> Response:
        """Replace the document. The body is stored exactly as it is sent."""
        before = self._stored(kind)

        def operations() -> list[Operation]:
            self.require_match(KIND, before)
            try:
                return [self.matched(replace_policy(kind, before, request.body.decode("utf-8-sig")))]
            except UnicodeDecodeError as error:
                raise RequestRefused.because(400, "malformed", "The body is not UTF-8 text.", object=kind) from error

        return self.write(operations, lambda change: self.get(request, kind))

    def _stored(self, kind: str) -> Document:
        if kind not in CONFIG_KEYS:
            raise Http404(f"There is no such policy. The policies are {', '.join(CONFIG_KEYS)}.")
        return HANDLER.stored(self.cluster, [kind])[kind]


class _StrictSelector(Selector, frozen=True, forbid_unknown_fields=True):
    """A misspelled member would leave an empty selector, which matches every node."""


class SelectorMatchesView(ClusterView):
    role = Role.VIEWER

    def writes_nothing(self, request: Request) -> bool:
        return True

    @extend_schema(request=serializers.SelectorSerializer, responses=serializers.MatchesSerializer)
    def post(self, request: Request) -> Response:
        """The nodes that a label selector matches. Writes nothing."""
        try:
            selector = msgspec.convert(request.data, _StrictSelector)
            error = size_error(msgspec.json.encode(selector).decode()) or selector.error()
        except ValueError as invalid:
            error = f"This is not a label selector: {invalid}."
        if error:
            raise RequestRefused.because(400, "invalid_selector", error)
        nodes = NODES.records(self.cluster).values()
        [names] = matching_nodes([PolicyRule("", selector, {})], nodes)
        return Response({"count": len(names), "total": len(nodes), "nodes": sorted(names)[: serializers.MAX_EXAMPLES]})
