"""One pass of the reconciler: it sums the nodes and pods that changed, computes the tree, and updates the rows."""

import secrets

from koordui.cluster.models import Cluster
from koordui.cluster.watches import NODES, PODS, SCHEDULER
from koordui.cluster.workqueue import EVERYTHING, POD_REQUEST_SUMS, ChangedKeys, Reconciler
from quotas.enforcement import reconcile as enforcement
from quotas.engine.demand import DemandKey
from quotas.engine.gpu_account import cluster_account
from quotas.models import ClusterTotals, NodeAllocatable, PodRequestSum
from quotas.reconcile import allocatable, gpu_holes, pending_workloads, pod_requests, quota_rows
from quotas.snapshot import Snapshot, decorators
from quotas.watches import QUOTAS


def reconcile(cluster: Cluster, changed: ChangedKeys) -> None:
    everything = EVERYTHING in changed
    totals, _ = ClusterTotals.objects.get_or_create(cluster=cluster)
    if everything:
        totals.sums_version = secrets.randbits(62)
        totals.save(update_fields=["sums_version"])
    node_names, demand_keys = _all_keys(cluster) if everything else _changed_keys(changed)
    demand_keys |= allocatable.update(cluster, totals, node_names)
    pod_requests.update(cluster, totals.sums_version, demand_keys)
    affects_holes = SCHEDULER.name in changed or gpu_holes.offer_changed(totals)
    if everything or demand_keys or QUOTAS.name in changed or allocatable.affects_quotas(totals) or affects_holes:
        snapshot = Snapshot(cluster)
        pod_requests.assign_quotas(cluster, snapshot.state.tree)
        quota_rows.update(cluster, snapshot, rewrite=everything)
        gpu_holes.update(cluster, snapshot.state)
        pending_workloads.update(cluster, snapshot, demand_keys)
        enforcement.update(cluster, snapshot, quotas_changed=everything or QUOTAS.name in changed)
        states = filter(None, (snapshot.state, snapshot.decorated))
        totals.limited_resources = sorted({name for state in states for name in state.top_pools[""].resources})
        totals.reconciled_allocatable = totals.allocatable
        totals.available = {tree: pool.available for tree, pool in snapshot.state.top_pools.items()}
        totals.gpus = cluster_account(snapshot.state, snapshot.gpus_by_key)
    # A process knows only the decorator failures that it saw itself, so stored ones are kept until a full pass.
    failures = [*decorators().problems, *([] if everything else totals.decorator_problems)]
    totals.decorator_problems = list({(problem.object, problem.field): problem for problem in failures}.values())
    totals.save(
        update_fields=["limited_resources", "reconciled_allocatable", "available", "decorator_problems", "gpus"]
    )


def _changed_keys(changed: ChangedKeys) -> tuple[set[str], set[DemandKey]]:
    keys = (key.partition("/") for key in changed[POD_REQUEST_SUMS])
    return changed[NODES.name], {(namespace, label) for namespace, _, label in keys}


def _all_keys(cluster: Cluster) -> tuple[set[str], set[DemandKey]]:
    """The keys of the nodes and pods that exist, and of those that are gone but still have a row."""
    names = {*NODES.rows(cluster).values_list("key", flat=True)}
    names.update(NodeAllocatable.objects.filter(cluster=cluster).values_list("name", flat=True))
    keys = {*PODS.rows(cluster).values_list("namespace", "quota_label").distinct()}
    keys.update(PodRequestSum.objects.filter(cluster=cluster).values_list("namespace", "quota_label"))
    return names, keys


RECONCILER = Reconciler("quotas", (QUOTAS.name, NODES.name, SCHEDULER.name, POD_REQUEST_SUMS), reconcile)
