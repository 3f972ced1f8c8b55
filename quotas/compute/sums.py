"""The stored sums of nodes and pods, which spare every other reader from looking at either."""

import time
from collections.abc import Collection

import msgspec
from django.db import transaction

from koordui.cluster.computations import POD_GROUPS, mark
from koordui.cluster.models import Cluster
from koordui.cluster.sources import NODES, PODS
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.resources import Resources
from koordui.db.bulk import batches, upsert
from koordui.db.fields import pack
from quotas.engine.demand import Group, group_of, node_share, sum_demand
from quotas.engine.tree import Tree
from quotas.models import NodeShare, Offer, PodGroup, Summary, Sums
from quotas.state import decorators, pods_of

_GROUP_KEY = ("cluster_id", "namespace", "label")
_decode_labels = msgspec.json.Decoder(dict[str, str]).decode


def update_nodes(cluster: Cluster, summary: Summary, names: Collection[str]) -> set[Group]:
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
        rows = [(cluster.pk, name, pack(new[name][0]), new[name][1]) for name in changed if name in new]
        with transaction.atomic():
            upsert(NodeShare, ("cluster_id", "name"), ("offer", "labels"), rows)
            shares.filter(name__in=old.keys() - new.keys()).delete()
            summary.save(update_fields=["total", "offering"])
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


def matters(before: Offer, summary: Summary) -> bool:
    """Whether the total has moved in a resource that some quota limits."""
    sides = (before.plain, summary.total.plain), (before.decorated, summary.total.decorated)
    return any(old.get(resource) != new.get(resource) for old, new in sides for resource in summary.resources)


def update_groups(cluster: Cluster, groups: Collection[Group]) -> None:
    labels: dict[str, dict[str, str]] = {}
    for batch in batches(sorted(groups), 200):
        members: dict[Group, list[Pod]] = {}
        for pod in pods_of(cluster, batch):
            members.setdefault(group_of(pod), []).append(pod)
        if decorators():
            labels |= _node_labels(cluster, {pod.node for pods in members.values() for pod in pods} - labels.keys())
        rows = [(cluster.pk, *group, pack(_sum(cluster, pods, labels))) for group, pods in members.items()]
        upsert(PodGroup, _GROUP_KEY, ("sums",), rows)
        for namespace, label in set(batch) - members.keys():
            PodGroup.objects.filter(cluster=cluster, namespace=namespace, label=label).delete()


def _node_labels(cluster: Cluster, names: set[str]) -> dict[str, dict[str, str]]:
    rows = NodeShare.objects.filter(cluster=cluster).values_list("name", "labels")
    return {name: _decode_labels(text) for batch in batches(names) for name, text in rows.filter(name__in=batch)}


def _sum(cluster: Cluster, pods: list[Pod], labels: dict[str, dict[str, str]]) -> Sums:
    now, active = time.time(), decorators()
    live = [pod for pod in pods if not pod.finished]
    decorated = [active.pod(pod, labels.get(pod.node)) for pod in live] if active else live
    return Sums(
        sum_demand(live, cluster.setup, now), None if decorated == live else sum_demand(decorated, cluster.setup, now)
    )


def place_groups(cluster: Cluster, tree: Tree) -> None:
    rows = PodGroup.objects.filter(cluster=cluster).values_list("namespace", "label", "quota")
    moved = [
        (cluster.pk, namespace, label, quota)
        for namespace, label, old in rows
        if (quota := tree.place((namespace, label)).quota or "") != old
    ]
    upsert(PodGroup, _GROUP_KEY, ("quota",), moved)
