from typing import Any, cast

import msgspec
from django.http import StreamingHttpResponse
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.base_views import ClusterView
from koordui.accounts.models import Role
from koordui.changes.api_base import WriteView, change_write, etag
from koordui.changes.models import Change
from koordui.changes.operations import Document, Operation
from koordui.cluster.watches import NODES
from koordui.core.selectors import Selector
from koordui.core.units import unit_of
from koordui.web.downloads import csv_download
from koordui.web.errors import RequestRefused
from koordui.web.rest import IgnoreAccept, StableOrdering
from noderesources.api import serializers
from noderesources.changes.handler import HANDLER
from noderesources.changes.operations import KIND, replace_policy, text_of
from noderesources.engine.checks import decoding_errors, size_error
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.overlaps import matching_nodes
from noderesources.engine.totals import AMOUNT_COLUMNS
from noderesources.filters import ORDERINGS, GroupedNodeFilter, NodeFilter
from noderesources.models import Node, NodeQuerySet, label_value
from noderesources.policy_status import policy_statuses, require_kind
from noderesources.snapshot import NodeDetail, require_read


class _FilteredNodesView(ClusterView):
    role = Role.VIEWER
    queryset = Node.objects.none()
    filter_backends = [DjangoFilterBackend]
    filterset_class = NodeFilter

    def nodes(self) -> NodeQuerySet:
        return cast(NodeQuerySet, self.filter_queryset(Node.objects.filter(cluster=self.cluster)))

    def page(self, rows: Any) -> list[Any]:
        return list(self.paginate_queryset(rows) or ())

    def label_key(self) -> str:
        """The label to group by, in a view whose filters are `GroupedNodeFilter`."""
        return GroupedNodeFilter(self.request.query_params, Node.objects.none(), request=self.request).label_key


class _OrderedNodesView(_FilteredNodesView):
    filter_backends = [DjangoFilterBackend, StableOrdering]
    ordering_fields = ORDERINGS
    ordering = ("name",)


class NodeListView(_OrderedNodesView):
    @extend_schema(operation_id="nodes_list", responses=serializers.NodeSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the nodes, with the values that the policies give each one."""
        keys = self.page(self.nodes().values_list("pk", flat=True))
        # A second query, so that the database does not have to sort the long JSON of every node.
        texts = dict(Node.objects.filter(pk__in=keys).values_list("pk", "rendered"))
        return self.get_paginated_response([msgspec.Raw(texts[key]) for key in keys if key in texts])


class NodeDetailView(ClusterView):
    role = Role.VIEWER
    serializer_class = serializers.NodeDetailSerializer

    def get(self, request: Request, name: str) -> Response:
        """Get one node, with an explanation of each of its values."""
        return Response(serializers.serialize_node_detail(NodeDetail(self.cluster, name)))


class NodeCsvView(_OrderedNodesView):
    filterset_class = GroupedNodeFilter
    content_negotiation_class = IgnoreAccept

    @extend_schema(operation_id="nodes_csv", tags=["nodes"], filters=True, responses={(200, "text/csv"): str})
    def get(self, request: Request) -> StreamingHttpResponse:
        """Export all selected nodes, with amounts in cores, GiB and cards."""
        facts = ["name", "state", "agrees", "ready", "cordoned", "pods", "gpu_model", "gpu_driver", "gpu_unhealthy"]
        amounts = sorted(AMOUNT_COLUMNS)
        header = facts + [f"{column}_{unit_of(AMOUNT_COLUMNS[column].resource).lower()}" for column in amounts]
        columns: list[Any] = facts + amounts
        if key := self.label_key():
            header.append(f"label:{key}" if key in header else key)
            columns.append(label_value(key))
        rows = self.nodes().values_list(*columns)
        rounded = [[round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in rows]
        return csv_download(f"{self.cluster.name}-nodes.csv", header, rounded)


class CapacityView(_FilteredNodesView):
    filterset_class = GroupedNodeFilter

    @extend_schema(tags=["nodes"], responses=serializers.CapacitySerializer(many=True))
    def get(self, request: Request) -> Response:
        """Get the totals of the selected nodes. With `group`, the largest group comes first."""
        groups = self.page(self.nodes().sums_by_label(self.label_key()))
        return self.get_paginated_response([serializers.serialize_capacity(sums) for sums in groups])


class GpuListView(_OrderedNodesView):
    @extend_schema(tags=["nodes"], responses=serializers.NodeGpusSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the cards of each node that has GPUs, and where its Node and its Device disagree."""
        rows = self.page(self.nodes().with_gpus().values_list("name", "gpus"))
        return self.get_paginated_response([serializers.serialize_gpus(*row) for row in rows])


class GpuModelListView(_FilteredNodesView):
    @extend_schema(tags=["nodes"], responses=serializers.GpuModelSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the totals of each GPU model and driver."""
        models = self.page(self.nodes().gpu_models())
        return self.get_paginated_response([serializers.serialize_gpu_model(sums) for sums in models])


_KIND = OpenApiParameter("kind", str, "path", enum=list(CONFIG_KEYS))


class PolicyListView(ClusterView):
    role = Role.VIEWER
    serializer_class = serializers.NodePolicySerializer
    filter_backends = ()

    @extend_schema(operation_id="node_policies_list", responses=serializers.NodePolicySerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the three node policies, with the status of each."""
        require_read(self.cluster)
        page = self.paginate_queryset(list(policy_statuses(self.cluster).values()))
        return self.get_paginated_response(serializers.NodePolicySerializer(page, many=True).data)


class PolicyDetailView(WriteView):
    role = Role.VIEWER

    @extend_schema(parameters=[_KIND], responses=OpenApiTypes.OBJECT)
    def get(self, request: Request, kind: str) -> Response:
        """Get the policy's document, or `{}` if there is none. A malformed document returns 409 with its `text`."""
        document = self._stored(kind)
        text, headers = text_of(kind, document), {"ETag": etag(KIND, document)}
        if problems := decoding_errors(kind, text, self.cluster.config.manager):
            raise RequestRefused(409, problems, headers, text=text)
        return Response(msgspec.Raw(text), headers=headers)

    @change_write(OpenApiTypes.OBJECT, {200: OpenApiTypes.OBJECT}, if_match=True, parameters=[_KIND])
    def put(self, request: Request, kind: str) -> Response:
        """Replace the document. The body is stored exactly as it is sent."""
        self.before = self._stored(kind)
        return self.make_change()

    def get_operations(self) -> list[Operation]:
        kind = self.kwargs["kind"]
        self.require_match(KIND, self.before)
        try:
            text = self.request.body.decode("utf-8-sig")
            return [self.with_if_match(replace_policy(kind, self.before, text, self.cluster.config.manager))]
        except UnicodeDecodeError as error:
            raise RequestRefused.because(400, "malformed", "The body is not UTF-8 text.", object=kind) from error

    def get_success_response(self, change: Change | None) -> Response:
        return self.get(self.request, self.kwargs["kind"])

    def _stored(self, kind: str) -> Document:
        require_kind(kind)
        require_read(self.cluster)
        return HANDLER.stored(self.cluster, [kind])[kind]


class _StrictSelector(Selector, frozen=True, forbid_unknown_fields=True):
    """Rejects unknown fields. Otherwise a misspelled one would leave an empty selector, which matches every node."""


class SelectorMatchesView(ClusterView):
    role = Role.VIEWER
    writes_nothing = True

    @extend_schema(request=serializers.SelectorSerializer, responses=serializers.MatchesSerializer)
    def post(self, request: Request) -> Response:
        """List the nodes that a label selector matches. This changes nothing."""
        try:
            selector = msgspec.convert(request.data, _StrictSelector)
            error = size_error(msgspec.json.encode(selector).decode()) or selector.error()
        except ValueError as invalid:
            error = f"This is not a label selector: {invalid}."
        if error:
            raise RequestRefused.because(400, "invalid_selector", error)
        nodes = NODES.records(self.cluster).values()
        [names] = matching_nodes([selector], nodes)
        return Response({"count": len(names), "total": len(nodes), "nodes": sorted(names)[: serializers.MAX_EXAMPLES]})
