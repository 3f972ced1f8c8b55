"""Keeps the cluster's total allocatable current, by adding and subtracting only the nodes that changed."""

import secrets
from collections.abc import Collection
from copy import deepcopy

from django.db import transaction

from koordui.cluster.models import Cluster
from koordui.cluster.watches import NODES, PODS
from koordui.cluster.workqueue import POD_REQUEST_SUMS, enqueue
from koordui.core.nodes import Node
from koordui.core.resources import Resources
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from noderesources.engine.records import GPU_MODEL
from quotas.engine.demand import DemandKey, node_share
from quotas.models import Allocatable, ClusterTotals, NodeAllocatable, PodRequestSum
from quotas.snapshot import decorators


def update(cluster: Cluster, totals: ClusterTotals, names: Collection[str]) -> set[DemandKey]:
    """Returns the keys of the pods to sum again, because their sums depend on the labels of their nodes."""
    stale: set[DemandKey] = set()
    node_rows = NodeAllocatable.objects.filter(cluster=cluster)
    for batch in batches(names):
        stored = node_rows.filter(name__in=batch).values_list("name", "allocatable", "labels")
        old = {name: (allocatable, labels) for name, allocatable, labels in stored}
        new = {name: (_allocatable(node), _labels(node)) for name, node in NODES.records(cluster, batch).items()}
        if not (changed := [name for name in batch if old.get(name) != new.get(name)]):
            continue
        absent = Allocatable(), to_json({})
        total, node_counts = deepcopy(totals.allocatable), deepcopy(totals.node_counts)
        for name in changed:
            for sign, (allocatable, _) in ((-1, old.get(name, absent)), (1, new.get(name, absent))):
                _add(total.plain, node_counts.plain, allocatable.plain, sign)
                _add(total.decorated, node_counts.decorated, allocatable.decorated, sign)
        totals.allocatable, totals.node_counts = total, node_counts
        relabelled = [name for name in changed if old.get(name, absent)[1] != new.get(name, absent)[1]]
        keys = _demand_keys_on(cluster, relabelled)
        if keys:
            totals.sums_version = secrets.randbits(62)
        rows = [(cluster.pk, name, to_json(new[name][0]), new[name][1]) for name in changed if name in new]
        with transaction.atomic():
            upsert(NodeAllocatable, ("cluster_id", "name"), ("allocatable", "labels"), rows)
            node_rows.filter(name__in=old.keys() - new.keys()).delete()
            totals.save(update_fields=["allocatable", "node_counts", "sums_version"])
            # If this pass crashed, the next one could not tell that the labels changed, so the work is queued too.
            enqueue(cluster, POD_REQUEST_SUMS, map("/".join, keys))
        stale |= keys
    return stale


def _allocatable(node: Node) -> Allocatable:
    return Allocatable(node_share(node), node_share(decorators().node(node)))


def _labels(node: Node) -> str:
    """Only the labels that the sums of its pods can depend on, so that a change to another one costs nothing."""
    if decorators().has_plug_ins:
        return to_json(node.labels)
    return to_json({GPU_MODEL: node.labels[GPU_MODEL]} if GPU_MODEL in node.labels else {})


def _add(total: Resources, node_counts: Resources, amounts: Resources, sign: int) -> None:
    """Adds one node to the total, or subtracts it if `sign` is -1."""
    for resource, amount in amounts.items():
        total[resource] = total.get(resource, 0) + sign * amount
        node_counts[resource] = node_counts.get(resource, 0) + sign
        if not node_counts[resource]:
            del total[resource], node_counts[resource]


def _demand_keys_on(cluster: Cluster, nodes: list[str]) -> set[DemandKey]:
    # Before the first pass has summed any pods, there is nothing to sum again.
    if not (nodes and PodRequestSum.objects.filter(cluster=cluster).exists()):
        return set()
    return set(PODS.rows(cluster).filter(node__in=nodes).values_list("namespace", "quota_label"))


def affects_quotas(totals: ClusterTotals) -> bool:
    """Whether the total of a resource that some quota limits has changed since the tree was last computed."""
    before, now = totals.reconciled_allocatable, totals.allocatable
    sides = (before.plain, now.plain), (before.decorated, now.decorated)
    return any(old.get(resource) != new.get(resource) for old, new in sides for resource in totals.limited_resources)
