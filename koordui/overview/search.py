"""Finding quotas, nodes, namespaces and pods by a part of their name."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.db.models import QuerySet
from django.db.models.functions import Length
from django.urls import reverse

from koordui.accounts.access import Access
from koordui.cluster.models import Cluster, Pod
from noderesources.models import Node
from quotas.scope import QuotaScope

MAX_LENGTH = 320


class SearchResult(NamedTuple):
    name: str
    note: str
    url: str


def find_by_name(access: Access, cluster: Cluster, text: str, most: int) -> dict[str, list[SearchResult]]:
    """At most `most` hits of each kind."""
    # Kubernetes names are in lower case.
    text = text.strip().lower()[:MAX_LENGTH]
    if not text:
        return {}

    def best(rows: QuerySet[Any], field: str) -> QuerySet[Any]:
        return rows.filter(**{f"{field}__contains": text}).order_by(Length(field), field)

    def url(route: str, *args: str, **query: str) -> str:
        return reverse(route, args=[cluster.name, *args]) + (f"?{urlencode(query)}" if query else "")

    scope = QuotaScope(access, cluster)
    quotas, groups, pods = scope.quotas(), scope.pod_request_sums(), scope.pods()
    nodes = Node.objects.filter(cluster=cluster) if scope.whole else Node.objects.none()
    namespaces = best(groups, "namespace").values_list("namespace", flat=True).distinct()
    # Unordered and from the index of keys alone, so that the scan of all pods is light and can stop at the first few.
    found = list(pods.filter(key__contains=text).values_list("pk", flat=True)[:most])
    some_pods = Pod.objects.filter(pk__in=found).values_list("key", "node")
    hits = {
        "Quotas": [
            SearchResult(name, "", url("quota", name))
            for name in best(quotas, "name").values_list("name", flat=True)[:most]
        ],
        "Nodes": [
            SearchResult(name, "", url("node", name))
            for name in best(nodes, "name").values_list("name", flat=True)[:most]
        ],
        "Namespaces": [SearchResult(name, "", url("pods", namespace=name)) for name in namespaces[:most]],
        "Pods": [SearchResult(key, node or "pending", url("pods", search=key)) for key, node in sorted(some_pods)],
    }
    return {kind: some for kind, some in hits.items() if some}
