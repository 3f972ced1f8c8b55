from celery import shared_task

from koordui.cluster.leases import lease
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.cluster.workqueue import enqueue
from noderesources.changes import helm
from noderesources.models import Node, NodeWrite
from noderesources.reconcile import writer
from noderesources.watches import STALE_METRICS


@shared_task
def expire_metrics() -> None:
    """Reconcile the nodes whose metrics have become too old. No watch event tells of a koordlet that has stopped."""
    for cluster in Cluster.objects.filter(configured=True, listed=True):
        overdue = Node.objects.filter(cluster=cluster, degrades_at__lt=cluster.clock)
        enqueue(cluster, STALE_METRICS, overdue.values_list("name", flat=True))


@shared_task
def mend_for_helm() -> None:
    for cluster in filter(helm.needs_mending, Cluster.objects.filter(configured=True)):
        wake(mend_cluster_for_helm, cluster.pk)


@shared_task
def mend_cluster_for_helm(cluster_id: int) -> None:
    with lease(f"automate/{cluster_id}") as own_lease:
        if own_lease and helm.needs_mending(cluster := Cluster.objects.get(pk=cluster_id)):
            helm.mend(cluster)


@shared_task
def write_nodes(cluster_id: int) -> None:
    writer.write_due(cluster_id)


@shared_task
def sweep_node_writes() -> None:
    """Start the writes that have become due, including those that the broker lost or a crash interrupted."""
    for cluster in Cluster.objects.filter(configured=True):
        if cluster.manager == Cluster.KoordManager.PRESENT:
            # koord-manager owns the Nodes now. If it goes away again, an old withdrawal must not resume.
            NodeWrite.objects.filter(cluster=cluster, target=NodeWrite.Target.WITHDRAWAL).delete()
        elif writer.due_writes(cluster).exists():
            wake(write_nodes, cluster.pk)
