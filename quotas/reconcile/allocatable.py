"""The cluster total, moved by the nodes that changed."""

import secrets
from collections.abc import Collection

from django.db import transaction

from koordui.cluster.models import Cluster
from koordui.cluster.watches import NODES, PODS
from koordui.cluster.workqueue import POD_REQUEST_SUMS, enqueue
from koordui.core.nodes import Node
from koordui.core.resources import Resources
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine.demand import DemandKey, node_share
from quotas.models import Allocatable, ClusterTotals, NodeAllocatable, PodRequestSum
from quotas.snapshot import decorators


def update(cluster: Cluster, totals: ClusterTotals, names: Collection[str]) -> set[DemandKey]:
    """Move the total by what these nodes changed. Answers the groups that decorators must now look at again."""
    stale: set[DemandKey] = set()
    shares = NodeAllocatable.objects.filter(cluster=cluster)
    for batch in batches(names):
        stored = shares.filter(name__in=batch).values_list("name", "allocatable", "labels")
        old = {name: (offer, labels) for name, offer, labels in stored}
        new = {name: (_offer(node), to_json(node.labels)) for name, node in NODES.records(cluster, batch).items()}
        if not (changed := [name for name in batch if old.get(name) != new.get(name)]):
            continue
        absent = Allocatable(), to_json({})
        total, node_counts = _copy(totals.allocatable), _copy(totals.node_counts)
        for name in changed:
            for sign, (offer, _) in ((-1, old.get(name, absent)), (1, new.get(name, absent))):
                _count(total.plain, node_counts.plain, offer.plain, sign)
                _count(total.decorated, node_counts.decorated, offer.decorated, sign)
        totals.allocatable, totals.node_counts = total, node_counts
        groups = _groups_on(cluster, [name for name in changed if old.get(name, absent)[1] != new.get(name, absent)[1]])
        if groups:
            totals.sums_version = secrets.randbits(62)
        rows = [(cluster.pk, name, to_json(new[name][0]), new[name][1]) for name in changed if name in new]
        with transaction.atomic():
            upsert(NodeAllocatable, ("cluster_id", "name"), ("allocatable", "labels"), rows)
            shares.filter(name__in=old.keys() - new.keys()).delete()
            totals.save(update_fields=["allocatable", "node_counts", "sums_version"])
            # Should this pass die, the next could no longer tell that the labels changed.
            enqueue(cluster, POD_REQUEST_SUMS, map("/".join, groups))
        stale |= groups
    return stale


def _offer(node: Node) -> Allocatable:
    return Allocatable(node_share(node), node_share(decorators().node(node)) if decorators() else {})


def _copy(offer: Allocatable) -> Allocatable:
    return Allocatable(dict(offer.plain), dict(offer.decorated))


def _count(total: Resources, node_counts: Resources, share: Resources, sign: int) -> None:
    for resource, amount in share.items():
        total[resource] = total.get(resource, 0) + sign * amount
        node_counts[resource] = node_counts.get(resource, 0) + sign
        if not node_counts[resource]:
            del total[resource], node_counts[resource]


def _groups_on(cluster: Cluster, nodes: list[str]) -> set[DemandKey]:
    # Before the first pass has summed any pods, there is nothing to look at again.
    if not (decorators() and nodes and PodRequestSum.objects.filter(cluster=cluster).exists()):
        return set()
    return set(PODS.rows(cluster).filter(node__in=nodes).values_list("namespace", "quota_label"))


def matters(totals: ClusterTotals) -> bool:
    """Whether the total has moved since the tree was computed, in a resource that some quota limits."""
    before, now = totals.reconciled_allocatable, totals.allocatable
    sides = (before.plain, now.plain), (before.decorated, now.decorated)
    return any(old.get(resource) != new.get(resource) for old, new in sides for resource in totals.limited_resources)
