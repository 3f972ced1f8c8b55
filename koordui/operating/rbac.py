"""The RBAC permissions that koordui needs at each level of access. The Helm chart grants exactly these."""

from typing import Any

from koordui.cluster import watches
from koordui.cluster.models import Cluster
from koordui.cluster.permissions import Permission
from koordui.cluster.watches import WatchedResource
from noderesources.watches import METRICS, TOPOLOGIES
from quotas.enforcement import policy
from quotas.watches import QUOTAS


def _on(resource: WatchedResource[Any], *verbs: str, subresource: str = "", name: str = "") -> list[Permission]:
    group = resource.kind.api_version.rpartition("/")[0]
    return [Permission(verb, group, resource.kind.plural, subresource, resource.namespace, name) for verb in verbs]


def to_mirror(resource: WatchedResource[Any]) -> list[Permission]:
    return _on(resource, "list", "watch", name=resource.object_name)


def by_level(cluster: Cluster) -> dict[str, list[Permission]]:
    """The permissions that each level adds to the levels before it."""
    resources, policies = watches.WATCHED_RESOURCES.values(), watches.SLO.at(cluster)
    # The permission to watch all pods covers the scheduler's.
    mirroring = [
        permission
        for resource in resources
        if resource is not watches.SCHEDULER_PODS
        for permission in to_mirror(resource.at(cluster))
    ]
    return {
        "read-only": [Permission("get", "", "namespaces", name="kube-system"), *mirroring],
        "editing": [
            Permission("get", "", "namespaces"),
            *_on(QUOTAS, "get", "create", "patch", "delete"),
            *_on(policies, "get", "patch", name=policies.object_name),
            *_on(policies, "create"),
        ],
        "control": [
            *_on(watches.NODES, "patch", subresource="status"),
            *_on(METRICS, "create", "patch"),
            *_on(TOPOLOGIES, "patch"),
        ],
    }


def by_switch() -> dict[str, list[Permission]]:
    """The permissions that each of the chart's switches adds, at any level. A switch is off by default."""
    return {
        "reclaim": [
            *_on(watches.PODS, "get"),
            *_on(watches.PODS, "create", subresource="eviction"),
            Permission("list", "policy", "poddisruptionbudgets"),
        ],
        "enforceBudgets": [*policy.PERMISSIONS, policy.READ_METRICS],
    }
