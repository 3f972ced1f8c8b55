"""What the capacity and GPU pages share."""

from django.db.models import QuerySet

from koordui.accounts.cluster_views import ClusterRequest
from noderesources.filters import NodeFilter
from noderesources.models import Node

_WITHOUT_CONTROL = {"disagrees": "Lacks policy", "gpu_model": "GPU model", "gpu_driver": "GPU driver"}


def select(request: ClusterRequest) -> tuple[QuerySet[Node], dict[str, object]]:
    """The nodes that the query string selects, and the context of ``noderesources/filters.html``."""
    filters = NodeFilter(request.GET, Node.objects.filter(cluster=request.cluster), request=request)
    chips = []
    for name, label in _WITHOUT_CONTROL.items():
        if value := request.GET.get(name):
            rest = request.GET.copy()
            del rest[name]
            chips.append((label, value, rest.urlencode()))
    filtered = any(request.GET.get(name) for name in filters.filters)
    nodes = filters.qs if filters.is_valid() else Node.objects.none()
    return nodes, {"form": filters.form, "chips": chips, "filtered": filtered}


def percent(part: float, whole: float) -> int | None:
    return round(100 * part / whole) if whole else None
