"""The GPUs page, with totals by model and the cards of each node."""

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.web.tables import ordered, paged
from noderesources.filters import ORDERINGS, NodeFilter

NODES_PER_PAGE = 25


@cluster_page(Role.VIEWER)
def gpus(request: ClusterRequest) -> HttpResponse:
    filters = NodeFilter.for_page(request)
    nodes = ordered(request, filters.nodes.with_gpus(), ORDERINGS, "-gpu_unhealthy", "-gpu_disagreements", "name")
    page = paged(
        request, nodes.values("name", "cordoned", "ready", "gpus", "gpu_physical", "gpu_requested"), NODES_PER_PAGE
    )
    context = {"filters": filters, "models": filters.nodes.gpu_models(), "page": page}
    return render(request, "noderesources/gpus.html", context)
