"""The cluster total, moved by the nodes that changed."""

import secrets
from collections.abc import Collection

from django.db import transaction

from koordui.cluster.computations import POD_GROUPS, mark
from koordui.cluster.models import Cluster
from koordui.cluster.sources import NODES, PODS
from koordui.core.nodes import Node
from koordui.core.resources import Resources
from koordui.db.bulk import batches, upsert
from koordui.db.fields import pack
from quotas.engine.demand import Group, node_share
from quotas.models import NodeShare, Offer, PodGroup, Summary
from quotas.snapshot import decorators


def update(cluster: Cluster, summary: Summary, names: Collection[str]) -> set[Group]:
    """Move the total by what these nodes changed. Answers the groups that decorators must now look at again."""
    stale: set[Group] = set()
    shares = NodeShare.objects.filter(cluster=cluster)
    for batch in batches(names):
        stored = shares.filter(name__in=batch).values_list("name", "offer", "labels")
        old = {name: (offer, labels) for name, offer, labels in stored}
        new = {name: (_offer(node), pack(node.labels)) for name, node in NODES.records(cluster, batch).items()}
        if not (changed := [name for name in batch if old.get(name) != new.get(name)]):
            continue
        absent = Offer(), pack({})
        total, offering = _copy(summary.total), _copy(summary.offering)
        for name in changed:
            for sign, (offer, _) in ((-1, old.get(name, absent)), (1, new.get(name, absent))):
                _count(total.plain, offering.plain, offer.plain, sign)
                _count(total.decorated, offering.decorated, offer.decorated, sign)
        summary.total, summary.offering = total, offering
        groups = _groups_on(cluster, [name for name in changed if old.get(name, absent)[1] != new.get(name, absent)[1]])
        if groups:
            summary.epoch = secrets.randbits(62)
        rows = [(cluster.pk, name, pack(new[name][0]), new[name][1]) for name in changed if name in new]
        with transaction.atomic():
            upsert(NodeShare, ("cluster_id", "name"), ("offer", "labels"), rows)
            shares.filter(name__in=old.keys() - new.keys()).delete()
            summary.save(update_fields=["total", "offering", "epoch"])
            # Should this pass die, the next could no longer tell that the labels changed.
            mark(cluster, POD_GROUPS, map("/".join, groups))
        stale |= groups
    return stale


def _offer(node: Node) -> Offer:
    return Offer(node_share(node), node_share(decorators().node(node)) if decorators() else {})


def _copy(offer: Offer) -> Offer:
    return Offer(dict(offer.plain), dict(offer.decorated))


def _count(total: Resources, offering: Resources, share: Resources, sign: int) -> None:
    for resource, amount in share.items():
        total[resource] = total.get(resource, 0) + sign * amount
        offering[resource] = offering.get(resource, 0) + sign
        if not offering[resource]:
            del total[resource], offering[resource]


def _groups_on(cluster: Cluster, nodes: list[str]) -> set[Group]:
    # Before the first pass has summed any pods, there is nothing to look at again.
    if not (decorators() and nodes and PodGroup.objects.filter(cluster=cluster).exists()):
        return set()
    return set(PODS.rows(cluster).filter(node__in=nodes).values_list("namespace", "quota_label"))


def matters(summary: Summary) -> bool:
    """Whether the total has moved since the tree was computed, in a resource that some quota limits."""
    before, now = summary.computed_total, summary.total
    sides = (before.plain, now.plain), (before.decorated, now.decorated)
    return any(old.get(resource) != new.get(resource) for old, new in sides for resource in summary.resources)
