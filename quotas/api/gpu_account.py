"""The REST endpoints of the GPU account."""

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.web.errors import RequestRefused
from quotas.api import serializers
from quotas.api.views import ScopedView
from quotas.engine.gpu_account import ClusterAccount, account_json, totals_json
from quotas.filters import QuotaFilter
from quotas.models import Quota
from quotas.scope import QuotaScope


def _counted_totals(scope: QuotaScope) -> ClusterAccount:
    if (totals := scope.gpu_totals()) is None:
        message = (
            "koordui is still reading this cluster, and has not counted its cards. Try again when it has finished."
        )
        raise RequestRefused.because(409, "not_synced", message)
    return totals


class GpuAccountListView(ScopedView):
    queryset = Quota.objects.none()
    filterset_class = QuotaFilter
    ordering_fields = ["name", "parent"]
    ordering = ["name"]

    @extend_schema(responses=serializers.GpuAccountSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the cards that each quota holds, waits for and has a budget for. A parent includes its descendants."""
        _counted_totals(self.scope)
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
        return Response(totals_json(_counted_totals(self.scope)))
