"""Reading quotas. Each row holds its own JSON, so a list only joins them."""

from functools import cached_property
from typing import Any

import msgspec
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.changes.api_base import WriteView, etag
from koordui.web.schema import ProblemSerializer
from quotas.api import serializers
from quotas.engine import answers
from quotas.filters import QuotaFilter
from quotas.models import Quota
from quotas.reading import reasons
from quotas.scope import QuotaScope, parents_first


class ReadView(ClusterView):
    @cached_property
    def scope(self) -> QuotaScope:
        return QuotaScope(self.access, self.cluster)

    def page_of(self, rows: QuerySet[Any]) -> list[Any]:
        return list(self.paginate_queryset(self.filter_queryset(rows)) or ())


def quota_response(row: Quota, status: int = 200) -> Response:
    revision = etag("quota", msgspec.to_builtins(row.figures.quota.spec))
    return Response(msgspec.Raw(row.rendered), status, headers={"ETag": revision})


class QuotaList(ReadView, WriteView):
    queryset = Quota.objects.none()
    filterset_class = QuotaFilter
    search_fields = ["name"]
    ordering_fields = ["name", "namespace", "parent"]
    ordering = ["name"]

    @extend_schema(responses=serializers.QuotaFiguresSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The quotas that you may see, with their figures."""
        page = self.page_of(self.scope.quotas().values_list("rendered", flat=True))
        return self.get_paginated_response(list(map(msgspec.Raw, page)))


class QuotaDetail(ReadView, WriteView):
    @extend_schema(responses=serializers.QuotaFiguresSerializer)
    def get(self, request: Request, name: str) -> Response:
        """One quota. Its `ETag` is the revision that `If-Match` takes."""
        return quota_response(self.scope.quota(name))


class QuotaTree(ReadView):
    @extend_schema(responses=serializers.QuotaTreeSerializer)
    def get(self, request: Request) -> Response:
        """Every quota that you may see, parents first, each followed by its subtree."""
        rows = sorted(self.scope.quotas().values_list("path", "rendered"), key=lambda row: parents_first(row[0]))
        return Response({"results": [msgspec.Raw(rendered) for _, rendered in rows]})


class Derivation(ReadView):
    @extend_schema(responses=serializers.RuntimeDerivationSerializer)
    def get(self, request: Request, name: str) -> Response:
        """Why a quota's runtime is what it is, and who lends and borrows at each level."""
        return Response({"resources": answers.derived(reasons.derivation(self.scope, self.scope.quota(name).name))})


class Defects(ReadView):
    filter_backends = []

    @extend_schema(responses=ProblemSerializer(many=True))
    def get(self, request: Request) -> Response:
        """What is wrong with the quotas as they are stored: orphans, cycles, duplicates and broken rules."""
        rows = self.scope.quotas().filter(defective=True).only("parent", "defects").order_by("name")
        problems = [problem for row in rows for problem in self.scope.redact(row.defects)]
        return self.get_paginated_response(self.paginate_queryset(problems))
