"""The REST endpoints of right-sizing."""

from typing import Any

from drf_spectacular.utils import extend_schema
from msgspec.structs import asdict
from rest_framework.exceptions import ValidationError
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.base_views import ClusterView
from koordui.usage.api import parameters_of
from koordui.usage.demand.forms import ProposalForm, RankingForm
from koordui.usage.demand.serializers import DemandSerializer, ProposalSerializer
from koordui.web.forms import require_valid
from koordui.web.rest import Pagination


def _require_resource(resource: str, resources: list[str]) -> None:
    if resources and resource not in resources:
        raise ValidationError({"resource": f"These quotas limit only {', '.join(resources)}."})


class RankingPagination(Pagination):
    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        page, text = super().get_paginated_response_schema(schema), {"type": "string"}
        time = {"type": "string", "format": "date-time", "nullable": True}
        period = {"resource": text, "unit": text, "days": {"type": "integer"}, "start": time, "end": time}
        period["generated_until"] = time
        properties = period | {"resources": {"type": "array", "items": text}}
        return page | {"properties": properties | page["properties"], "required": [*properties, *page["required"]]}


class RankingView(ClusterView):
    pagination_class = RankingPagination
    filter_backends = ()

    @extend_schema(parameters=parameters_of(RankingForm), responses=DemandSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Each quota's demand against its min, with the largest idle min first."""
        require_valid(form := RankingForm(request.query_params))
        found = asdict(form.ranking(self.access, self.cluster))
        _require_resource(found["resource"], found["resources"])
        page = self.get_paginated_response(self.paginate_queryset(found.pop("rows"))).data
        return Response(found | page)


class ProposalView(ClusterView):
    @extend_schema(parameters=parameters_of(ProposalForm), responses=ProposalSerializer)
    def get(self, request: Request, name: str) -> Response:
        """A new division of min among the quota's children, with its back-test. It writes nothing."""
        require_valid(form := ProposalForm(request.query_params))
        found = form.proposal(self.access, self.cluster, name)
        _require_resource(found.resource, found.resources)
        return Response(found)
