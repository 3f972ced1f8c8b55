"""The GPU inventory."""

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.web.tables import ordered, paged
from noderesources import capacity
from noderesources.filters import ORDERINGS, WITH_GPUS
from noderesources.views.selection import select

NODES_A_PAGE = 25


@cluster_page(Role.VIEWER)
def gpus(request: ClusterRequest) -> HttpResponse:
    selected, context = select(request)
    nodes = ordered(request, selected.filter(WITH_GPUS), ORDERINGS, "-gpu_unhealthy", "-gpu_disagreements", "name")
    context |= {
        "models": [capacity.read_gpu_model(sums) for sums in capacity.gpu_models(selected)],
        "page": paged(request, nodes.values("name", "gpus", "gpu_physical", "gpu_requested"), NODES_A_PAGE),
    }
    return render(request, "noderesources/gpus.html", context)
