"""Keeps each node's row, the policies' standing and the cluster's totals up to date."""

from collections.abc import Iterator
from typing import Any

from django.db import transaction
from django.db.models import Count, Q

from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.cluster.watches import NODES, SLO
from koordui.cluster.workqueue import EVERYTHING, POD_NODES, ChangedKeys, Reconciler
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from noderesources import capacity, snapshot, tasks
from noderesources.engine.calculation import calculate_node
from noderesources.engine.eviction import read_thresholds
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.gpus import gpu_inventory
from noderesources.engine.inputs import build_inputs
from noderesources.engine.policies import Policies, Policy
from noderesources.models import Capacity, Node, NodeLabel, NodePolicy, NodeWrite
from noderesources.reconcile import write_plan
from noderesources.reconcile.rows import AGREEMENT, ObservedNode, row
from noderesources.watches import DEVICES, METRICS, OVERDUE, TOPOLOGIES

_BY_NODE = (NODES.name, POD_NODES, METRICS.name, DEVICES.name, TOPOLOGIES.name, OVERDUE)
_NODES_AT_ONCE = 200


def run(cluster: Cluster, touched: ChangedKeys) -> None:
    everything = EVERYTHING in touched
    new_policies = everything or SLO.name in touched
    policies = _adopt_policies(cluster) if new_policies else snapshot.policies(cluster)
    thresholds = read_thresholds(snapshot.config_map_data(cluster))
    dirty = {name for topic in _BY_NODE for name in touched[topic]}
    known = set(Node.objects.filter(cluster=cluster).values_list("name", flat=True)) if new_policies else set()
    if everything:
        dirty |= known | set(NODES.rows(cluster).values_list("key", flat=True))
        write_plan.forget_unless_controlling(cluster)
    for names in batches(sorted(dirty), _NODES_AT_ONCE):
        bases = list(_from_mirror(cluster, names))
        _store(cluster, policies, thresholds, bases, new_policies)
        _remove(cluster, set(names) - {basis.inputs.node.name for basis in bases})
    for names in batches(sorted(known - dirty), _NODES_AT_ONCE):
        stored = Node.objects.filter(cluster=cluster, name__in=names).values_list("inputs", "gpus", "companions")
        _store(cluster, policies, thresholds, [ObservedNode(*values) for values in stored], new_policies)
    _sum_up(cluster)


def _adopt_policies(cluster: Cluster) -> Policies:
    data = snapshot.config_map_data(cluster)
    policies = snapshot.policies(cluster, data)
    for policy in policies:
        standing: dict[str, Any] = {"error": policy.error, "usable": policy.usable}
        if not policy.error:
            standing["document"] = data.get(CONFIG_KEYS[policy.kind])
        NodePolicy.objects.update_or_create(standing, cluster=cluster, kind=policy.kind)
    return policies


def _from_mirror(cluster: Cluster, names: list[str]) -> Iterator[ObservedNode]:
    pods = snapshot.pods_on(cluster, names)
    metrics, devices = METRICS.records(cluster, names), DEVICES.records(cluster, names)
    topologies = TOPOLOGIES.records(cluster, names)
    for name, node in NODES.records(cluster, names).items():
        metric, device, topology = metrics.get(name), devices.get(name), topologies.get(name)
        inputs = build_inputs(node, pods[name], metric, device, topology)
        companions = write_plan.companions(cluster, inputs, pods[name], metric, topology)
        yield ObservedNode(inputs, gpu_inventory(inputs, device, pods[name]), companions)


def _store(
    cluster: Cluster, policies: Policies, thresholds: Policy, bases: list[ObservedNode], new_policies: bool
) -> None:
    now = snapshot.clock(cluster)
    settled = {b.inputs.node.name: (b, calculate_node(b.inputs, policies, cluster.setup, now)) for b in bases}
    stored = Node.objects.filter(cluster=cluster, name__in=settled).values_list("name", "digest", "labels_digest")
    digests = {name: pair for name, *pair in stored}
    changed, relabelled = {}, {}
    for name, (basis, result) in settled.items():
        values = row(basis, result, policies, thresholds, now)
        digest, labels_digest = digests.get(name, ("", ""))
        if values["digest"] != digest:
            changed[name] = values
        if values["labels_digest"] != labels_digest:
            relabelled[name] = basis.inputs.node.labels
    if changed:
        columns = list(next(iter(changed.values())))
        with transaction.atomic():
            upsert(Node, ("cluster_id", "name"), columns, [(cluster.pk, n, *v.values()) for n, v in changed.items()])
            _relabel(cluster, relabelled)
    if write_plan.plan_writes(cluster, policies, settled, new_policies):
        wake(tasks.write_nodes, cluster.pk)


def _relabel(cluster: Cluster, labels: dict[str, dict[str, str]]) -> None:
    NodeLabel.objects.filter(cluster=cluster, node__in=labels).delete()
    rows = [(cluster.pk, name, key, value) for name, pairs in labels.items() for key, value in pairs.items()]
    upsert(NodeLabel, ("cluster_id", "node", "key"), ("value",), rows)


def _remove(cluster: Cluster, names: set[str]) -> None:
    if names:
        with transaction.atomic():
            NodeLabel.objects.filter(cluster=cluster, node__in=names).delete()
            NodeWrite.objects.filter(cluster=cluster, name__in=names).delete()
            Node.objects.filter(cluster=cluster, name__in=names).delete()


def _sum_up(cluster: Cluster) -> None:
    counts = {f"count_{column}": Count(column, filter=Q(**{column: True})) for column in AGREEMENT.values()}
    sums = Node.objects.filter(cluster=cluster).aggregate(**capacity.SUMS, **counts)
    sums |= Node.objects.filter(cluster=cluster).aggregate(**capacity.STORED_SUMS)
    with transaction.atomic():
        upsert(Capacity, ("cluster_id",), ("totals",), [(cluster.pk, to_json(capacity.read_totals(sums)))])
        for kind, column in AGREEMENT.items():
            standing = {"nodes": sums["nodes"], "agreeing": sums[f"count_{column}"]}
            NodePolicy.objects.filter(cluster=cluster, kind=kind).exclude(**standing).update(**standing)


RECONCILER = Reconciler("nodes", (SLO.name, *_BY_NODE), run)
