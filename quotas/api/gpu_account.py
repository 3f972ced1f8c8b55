"""The REST endpoints of the GPU account."""

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from quotas.api import serializers
from quotas.api.views import ScopedView
from quotas.engine.gpu_account import ClusterAccount, account_json, totals_json
from quotas.filters import QuotaFilter
from quotas.models import Quota


class GpuAccountListView(ScopedView):
    queryset = Quota.objects.none()
    filterset_class = QuotaFilter
    ordering_fields = ["name", "parent"]
    ordering = ["name"]

    @extend_schema(responses=serializers.GpuAccountSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the cards that each quota holds, waits for and has a budget for. A parent includes its descendants."""
        page = self.page_of(self.scope.quotas().with_gpus().values_list("name", "parent", "over_budget", "gpus"))
        rows = [
            {
                "quota": name,
                "parent": parent if self.scope.sees(parent) else "",
                "over_budget": over_budget,
                "gpus": account_json(gpus),
            }
            for name, parent, over_budget, gpus in page
        ]
        return self.get_paginated_response(rows)


class GpuTotalsView(ScopedView):
    @extend_schema(responses=serializers.GpuTotalsSerializer)
    def get(self, request: Request) -> Response:
        """Get the cards of all the pods that you may see, by model. No card is counted twice."""
        return Response(totals_json(self.scope.gpu_totals() or ClusterAccount()))
