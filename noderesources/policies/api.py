"""Policies over REST."""

from typing import Any

import msgspec
from django.http import Http404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.models import Role
from koordui.changes.api_base import WriteView, change_write, etag
from koordui.changes.operations import Document, Operation
from koordui.cluster.sources import NODES
from koordui.core.selectors import Selector
from koordui.web.errors import Refused
from noderesources.engine.checks import size_error
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.overlaps import matching_nodes
from noderesources.engine.policies import PolicyRule
from noderesources.policies.documents import KIND, malformations, replacement, text_of
from noderesources.policies.handler import HANDLER
from noderesources.policies.standing import standings

MAX_EXAMPLES = 100
_KIND = OpenApiParameter("kind", str, "path", enum=list(CONFIG_KEYS))


class NodePolicySerializer(serializers.Serializer[Any]):
    kind = serializers.CharField()
    key = serializers.CharField(help_text="Its key in the ConfigMap.")
    stored = serializers.BooleanField(help_text="Whether the ConfigMap has that key.")
    revision = serializers.CharField()
    enabled = serializers.BooleanField(help_text="The cluster's `enable`, in the version that is in force.")
    rules = serializers.IntegerField()
    error = serializers.CharField(source="policy.error", help_text="Why Koordinator refuses the stored document.")
    unread_keys = serializers.ListField(
        child=serializers.CharField(), help_text="Misnamed keys that seem meant for it."
    )
    nodes = serializers.IntegerField()
    agreeing = serializers.IntegerField(help_text="The Nodes that have what the policy gives them.")


class PolicyList(ClusterView):
    role = Role.VIEWER
    serializer_class = NodePolicySerializer
    filter_backends = ()

    @extend_schema(operation_id="node_policies_list", responses=NodePolicySerializer(many=True))
    def get(self, request: Request) -> Response:
        """How each of the three node policies stands."""
        page = self.paginate_queryset(list(standings(self.cluster).values()))
        return self.get_paginated_response(NodePolicySerializer(page, many=True).data)


class PolicyDetail(WriteView):
    role = Role.VIEWER

    @extend_schema(parameters=[_KIND], responses=OpenApiTypes.OBJECT)
    def get(self, request: Request, kind: str) -> Response:
        """Koordinator's own document, or `{}` if there is none. A malformed one is a 409 with its `text`."""
        document = self._stored(kind)
        text, headers = text_of(kind, document), {"ETag": etag(KIND, document)}
        if problems := malformations(kind, text):
            raise Refused(409, problems, headers, text=text)
        return Response(msgspec.Raw(text), headers=headers)

    @change_write(OpenApiTypes.OBJECT, {200: OpenApiTypes.OBJECT}, if_match=True, parameters=[_KIND])
    def put(self, request: Request, kind: str) -> Response:
        """Replace the document. The body is stored exactly as it is sent."""
        before = self._stored(kind)

        def operations() -> list[Operation]:
            self.require_match(KIND, before)
            try:
                return [self.matched(replacement(kind, before, request.body.decode("utf-8-sig")))]
            except UnicodeDecodeError as error:
                raise Refused.because(400, "malformed", "The body is not UTF-8 text.", object=kind) from error

        return self.write(operations, lambda change: self.get(request, kind))

    def _stored(self, kind: str) -> Document:
        if kind not in CONFIG_KEYS:
            raise Http404(f"There is no such policy. The policies are {', '.join(CONFIG_KEYS)}.")
        return HANDLER.stored(self.cluster, [kind])[kind]


class SelectorSerializer(serializers.Serializer[Any]):
    matchLabels = serializers.DictField(child=serializers.CharField(allow_blank=True), required=False)
    matchExpressions = serializers.ListField(child=serializers.DictField(), required=False)


class MatchesSerializer(serializers.Serializer[Any]):
    count = serializers.IntegerField()
    total = serializers.IntegerField(help_text="All the nodes of the cluster.")
    nodes = serializers.ListField(child=serializers.CharField(), help_text=f"The first {MAX_EXAMPLES}, by name.")


class _StrictSelector(Selector, frozen=True, forbid_unknown_fields=True):
    """A misspelled member would leave an empty selector, which matches every node."""


class SelectorMatches(ClusterView):
    role = Role.VIEWER

    def writes_nothing(self, request: Request) -> bool:
        return True

    @extend_schema(request=SelectorSerializer, responses=MatchesSerializer)
    def post(self, request: Request) -> Response:
        """The nodes that a label selector matches. Writes nothing."""
        try:
            selector = msgspec.convert(request.data, _StrictSelector)
            error = size_error(msgspec.json.encode(selector).decode()) or selector.error()
        except ValueError as invalid:
            error = f"This is not a label selector: {invalid}."
        if error:
            raise Refused.because(400, "invalid_selector", error)
        nodes = NODES.records(self.cluster).values()
        [names] = matching_nodes([PolicyRule("", selector, {})], nodes)
        return Response({"count": len(names), "total": len(nodes), "nodes": sorted(names)[:MAX_EXAMPLES]})
