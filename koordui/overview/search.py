"""Finding quotas, nodes, namespaces, pods and evicted pods by a part of their name."""

from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.db.models.functions import Length
from django.urls import reverse

from koordui.cluster.models import Pod
from noderesources.models import Node
from quotas.evictions.reading import named_like
from quotas.scope import QuotaScope


class SearchResult(NamedTuple):
    name: str
    url: str
    note: str = ""


def find_by_name(scope: QuotaScope, text: str, limit: int) -> dict[str, list[SearchResult]]:
    """At most `limit` results of each kind, by the kind's heading. Shorter names come first."""
    # Kubernetes names are in lower case.
    text, cluster = text.lower(), scope.cluster

    def names(rows: QuerySet[Any], field: str = "name") -> QuerySet[Any]:
        matching = rows.filter(**{f"{field}__contains": text}).order_by(Length(field), field)
        return matching.values_list(field, flat=True).distinct()[:limit]

    def url(route: str, *args: str, **query: str) -> str:
        return reverse(route, args=[cluster.name, *args], query=query)

    nodes = Node.objects.filter(cluster=cluster) if scope.whole else Node.objects.none()
    namespaces = names(scope.pod_request_sums(), "namespace")
    # This reads only the index of keys, in no order, so that the scan of all pods can stop at the first few matches.
    pod_ids = list(scope.pods().filter(key__contains=text).values_list("pk", flat=True)[:limit])
    pods = sorted(Pod.objects.filter(pk__in=pod_ids).values_list("key", "node"))
    evicted = named_like(scope, text, limit)
    results = {
        "Quotas": [SearchResult(name, url("quota", name)) for name in names(scope.quotas())],
        "Nodes": [SearchResult(name, url("node", name)) for name in names(nodes)],
        "Namespaces": [SearchResult(name, url("pods", namespace=name)) for name in namespaces],
        "Pods": [SearchResult(key, url("pods", search=key), f"on {node}" if node else "pending") for key, node in pods],
        "Evicted pods": [SearchResult(key, url("evictions", pod=key), cause) for key, cause in evicted.items()],
    }
    return {kind: found for kind, found in results.items() if found}
