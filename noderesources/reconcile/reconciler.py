"""Keeps the rows of nodes, policies and the cluster's totals up to date with the mirror."""

from collections.abc import Iterator, Mapping
from typing import Any

from django.db import transaction
from django.db.models import Count, Q

from koordui.changes import moves
from koordui.cluster.models import PENDING_PODS, Cluster
from koordui.cluster.tasks import wake, wake_subscribers
from koordui.cluster.watches import NODES, PODS, SCHEDULER, SLO
from koordui.cluster.workqueue import EVERYTHING, POD_NODES, ChangedKeys, Reconciler, enqueue
from koordui.core.digests import digest
from koordui.core.grouping import grouped
from koordui.core.installation import Locations
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from noderesources import snapshot, tasks
from noderesources.engine.calculation import calculate_node
from noderesources.engine.eviction import read_thresholds
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.gpus import gpu_inventory
from noderesources.engine.inputs import build_inputs
from noderesources.engine.policies import Policies, Policy
from noderesources.engine.scheduling.node_info import build_node_info
from noderesources.engine.scheduling.reservations import ReservationRecord, holds_on
from noderesources.engine.totals import CapacityTotals
from noderesources.models import AGREEMENT_COLUMNS, ClusterCapacity, Node, NodeLabel, NodePolicy, NodeWrite
from noderesources.reconcile import write_plan
from noderesources.reconcile.node_rows import ObservedNode, build_row
from noderesources.watches import DEVICES, METRICS, NODE_INFOS, NODE_LOADS, RESERVATIONS, STALE_METRICS, TOPOLOGIES

_BY_NODE = (NODES.name, POD_NODES, METRICS.name, DEVICES.name, TOPOLOGIES.name, STALE_METRICS)
_LOAD_TOPICS = (METRICS.name, STALE_METRICS)
_OBSERVED_COLUMNS = ObservedNode.__struct_fields__
_NODES_AT_ONCE = 100
"""All their pods are in memory together, and a process seldom gets such a peak back."""


def leave_config_map(cluster: Cluster, old: Locations) -> None:
    """koord-manager has restarted with another ConfigMap, so it has lost the last valid policies of the old one."""
    NodePolicy.objects.filter(cluster=cluster).delete()
    moves.leave_config_map(cluster, old.policies)


def reconcile(cluster: Cluster, changed_keys: ChangedKeys) -> None:
    """Read the nodes that changed from the mirror. If a policy changed, recalculate the others from their rows."""
    everything = EVERYTHING in changed_keys
    policies_changed = everything or SLO.name in changed_keys
    data = snapshot.config_map_data(cluster)
    policies, thresholds = snapshot.policies(cluster, data), read_thresholds(data)
    if policies_changed:
        _store_policies(cluster, policies, data)
    dirty = {name for topic in _BY_NODE for name in changed_keys[topic]}
    reservations = [
        record for record in RESERVATIONS.shared_records(cluster).values() if record.is_active(cluster.clock)
    ]
    all_dirty = everything or SCHEDULER.name in changed_keys
    only_load = not all_dirty and not any(changed_keys[topic] for topic in _BY_NODE if topic not in _LOAD_TOPICS)
    rows = Node.objects.filter(cluster=cluster)
    if keys := changed_keys[RESERVATIONS.name]:
        # A deleted Reservation no longer says which node it was on.
        dirty.update(rows.filter(gpu_reserved__gt=0).values_list("name", flat=True))
        dirty.update(record.node for record in reservations if record.name in keys)
    known = set(rows.values_list("name", flat=True)) if policies_changed or all_dirty else set()
    if all_dirty:
        dirty |= known | set(NODES.rows(cluster).values_list("key", flat=True))
    if everything:
        write_plan.discard_writes_in_observe_mode(cluster)
    reservations_by_node = grouped((record.node, record) for record in reservations)
    for names in batches(sorted(dirty), _NODES_AT_ONCE):
        nodes = list(_from_mirror(cluster, names, reservations_by_node))
        _store_nodes(cluster, policies, thresholds, nodes, policies_changed)
        _delete_nodes(cluster, set(names) - {node.name for node in nodes})
    for names in batches(sorted(known - dirty), _NODES_AT_ONCE):
        stored = rows.filter(name__in=names).values_list(*_OBSERVED_COLUMNS)
        _store_nodes(cluster, policies, thresholds, [ObservedNode(*values) for values in stored], policies_changed)
    _store_totals(cluster)
    if dirty and PODS.rows(cluster).filter(PENDING_PODS).exists():
        enqueue(cluster, NODE_LOADS if only_load else NODE_INFOS)
        if changed_keys[NODES.name]:
            wake_subscribers(cluster.pk, NODE_INFOS)


def _store_policies(cluster: Cluster, policies: Policies, data: dict[str, str]) -> None:
    for policy in policies:
        fields: dict[str, Any] = {"error": policy.error, "usable": policy.usable}
        if not policy.error:
            fields["document"] = data.get(CONFIG_KEYS[policy.kind])
        NodePolicy.objects.update_or_create(fields, cluster=cluster, kind=policy.kind)


def _from_mirror(
    cluster: Cluster, names: list[str], reservations: Mapping[str, list[ReservationRecord]]
) -> Iterator[ObservedNode]:
    pods_by_node = snapshot.pods_on(cluster, names)
    metrics, devices = METRICS.records(cluster, names), DEVICES.records(cluster, names)
    topologies, in_control = TOPOLOGIES.records(cluster, names), cluster.mode == Cluster.Mode.CONTROL
    profiles, now = snapshot.scheduler_profiles(cluster), cluster.clock
    release = cluster.config.manager
    for name, node in NODES.records(cluster, names).items():
        pods, metric = pods_by_node.get(name, []), metrics.get(name)
        device, topology = devices.get(name), topologies.get(name)
        inputs = build_inputs(node, pods, metric, device, topology)
        control_inputs = write_plan.control_inputs(inputs, pods, metric, topology, release) if in_control else ""
        node_info = build_node_info(node, pods, device, metric, cluster.config, profiles, now)
        gpus = gpu_inventory(inputs, device, release, pods, holds_on(node_info, reservations.get(name, ())))
        info = to_json(node_info)
        # A NodeSnapshot remembers which pods match a selector, so it must be rebuilt when a pod's labels change.
        info_digest = digest((info, {pod.key: pod.labels for pod in pods}))
        yield ObservedNode(inputs, gpus, control_inputs, info, info_digest)


def _store_nodes(
    cluster: Cluster, policies: Policies, thresholds: Policy, nodes: list[ObservedNode], policies_changed: bool
) -> None:
    now = cluster.clock
    calculated = {node.name: (node, calculate_node(node.inputs, policies, cluster.config, now)) for node in nodes}
    stored = Node.objects.filter(cluster=cluster, name__in=calculated).values_list("name", "digest", "labels_digest")
    digests = {name: pair for name, *pair in stored}
    changed, relabelled = {}, {}
    for name, (observed, result) in calculated.items():
        values = build_row(observed, result, policies, thresholds, now)
        row_digest, labels_digest = digests.get(name, ("", ""))
        if values["digest"] != row_digest:
            changed[name] = values
        if values["labels_digest"] != labels_digest:
            relabelled[name] = observed.inputs.node.labels
    if changed:
        columns = list(next(iter(changed.values())))
        rows = [(cluster.pk, name, *values.values()) for name, values in changed.items()]
        with transaction.atomic():
            upsert(Node, ("cluster_id", "name"), columns, rows)
            _store_labels(cluster, relabelled)
    if write_plan.plan_writes(cluster, policies, calculated, policies_changed):
        wake(tasks.write_nodes, cluster.pk)


def _store_labels(cluster: Cluster, labels: dict[str, dict[str, str]]) -> None:
    NodeLabel.objects.filter(cluster=cluster, node__in=labels).delete()
    rows = [(cluster.pk, name, key, value) for name, pairs in labels.items() for key, value in pairs.items()]
    upsert(NodeLabel, ("cluster_id", "node", "key"), ("value",), rows)


def _delete_nodes(cluster: Cluster, names: set[str]) -> None:
    if names:
        with transaction.atomic():
            NodeLabel.objects.filter(cluster=cluster, node__in=names).delete()
            NodeWrite.objects.filter(cluster=cluster, name__in=names).delete()
            Node.objects.filter(cluster=cluster, name__in=names).delete()


def _store_totals(cluster: Cluster) -> None:
    counts = {f"count_{column}": Count(column, filter=Q(**{column: True})) for column in AGREEMENT_COLUMNS.values()}
    sums = Node.objects.filter(cluster=cluster).sums(stored=True, **counts)
    with transaction.atomic():
        upsert(ClusterCapacity, ("cluster_id",), ("totals",), [(cluster.pk, to_json(CapacityTotals.from_sums(sums)))])
        for kind, column in AGREEMENT_COLUMNS.items():
            agreement = {"nodes": sums["nodes"], "agreeing": sums[f"count_{column}"]}
            NodePolicy.objects.filter(cluster=cluster, kind=kind).exclude(**agreement).update(**agreement)


RECONCILER = Reconciler("nodes", (SLO.name, SCHEDULER.name, RESERVATIONS.name, *_BY_NODE), reconcile)
