"""One pass: the sums of what is dirty, then the tree, then the rows that differ."""

import secrets

from koordui.cluster.models import Cluster
from koordui.cluster.watches import NODES, PODS
from koordui.cluster.workqueue import EVERYTHING, POD_REQUEST_SUMS, ChangedKeys, Reconciler
from quotas.engine.demand import DemandKey
from quotas.models import ClusterTotals, NodeAllocatable, PodRequestSum
from quotas.reconcile import allocatable, pending_workloads, pod_requests, quota_rows
from quotas.snapshot import Snapshot, decorators
from quotas.watches import QUOTAS


def reconcile(cluster: Cluster, touched: ChangedKeys) -> None:
    everything = EVERYTHING in touched
    totals, _ = ClusterTotals.objects.get_or_create(cluster=cluster)
    if everything:
        totals.sums_version = secrets.randbits(62)
        totals.save(update_fields=["sums_version"])
    dirty_nodes, dirty_groups = _all(cluster) if everything else _dirty(touched)
    dirty_groups |= allocatable.update(cluster, totals, dirty_nodes)
    pod_requests.update(cluster, totals.sums_version, dirty_groups)
    if everything or dirty_groups or QUOTAS.name in touched or allocatable.matters(totals):
        snapshot = Snapshot(cluster)
        pod_requests.place(cluster, snapshot.state.tree)
        quota_rows.update(cluster, snapshot, rewrite=everything)
        pending_workloads.update(cluster, snapshot, dirty_groups)
        states = filter(None, (snapshot.state, snapshot.decorated))
        totals.limited_resources = sorted({name for state in states for name in state.top_pools[""].resources})
        totals.reconciled_allocatable = totals.allocatable
    # Each process knows only its own decorators' failures, so they add up until everything is computed anew.
    failures = [*decorators().problems, *([] if everything else totals.decorator_problems)]
    totals.decorator_problems = list({(each.object, each.field): each for each in failures}.values())
    totals.save(update_fields=["limited_resources", "reconciled_allocatable", "decorator_problems"])


def _dirty(touched: ChangedKeys) -> tuple[set[str], set[DemandKey]]:
    keys = (key.partition("/") for key in touched[POD_REQUEST_SUMS])
    return touched[NODES.name], {(namespace, label) for namespace, _, label in keys}


def _all(cluster: Cluster) -> tuple[set[str], set[DemandKey]]:
    """Those that exist, and those that have left a row behind."""
    names = {*NODES.rows(cluster).values_list("key", flat=True)}
    names.update(NodeAllocatable.objects.filter(cluster=cluster).values_list("name", flat=True))
    keys = {*PODS.rows(cluster).values_list("namespace", "quota_label").distinct()}
    keys.update(PodRequestSum.objects.filter(cluster=cluster).values_list("namespace", "quota_label"))
    return names, keys


RECONCILER = Reconciler("quotas", (QUOTAS.name, NODES.name, POD_REQUEST_SUMS), reconcile)
