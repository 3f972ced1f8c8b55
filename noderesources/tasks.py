from celery import shared_task

from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.cluster.workqueue import enqueue
from noderesources import snapshot
from noderesources.models import Node, NodeWrite
from noderesources.reconcile import writer
from noderesources.watches import OVERDUE


@shared_task
def expire_metrics() -> None:
    """A koordlet that stops reporting causes no event, so only a timer can notice."""
    for cluster in Cluster.objects.filter(configured=True, listed=True):
        overdue = Node.objects.filter(cluster=cluster, degrades_at__lt=snapshot.clock(cluster))
        enqueue(cluster, OVERDUE, overdue.values_list("name", flat=True))


@shared_task
def write_nodes(cluster_id: int) -> None:
    writer.write_due(cluster_id)


@shared_task
def sweep_node_writes() -> None:
    """Start what time has made due, and whatever the broker lost or a crash interrupted."""
    for cluster in Cluster.objects.filter(configured=True):
        if cluster.manager == Cluster.KoordManager.PRESENT:
            # The Nodes are its own now, so a withdrawal must not resume if it goes away again.
            NodeWrite.objects.filter(cluster=cluster, target=NodeWrite.Target.WITHDRAWAL).delete()
        elif writer.due(cluster).exists():
            wake(write_nodes, cluster.pk)
