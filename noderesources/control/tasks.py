from celery import shared_task

from koordui.cluster.models import Cluster
from koordui.cluster.tasks import nudge
from noderesources.control import writer
from noderesources.models import NodeWrite


@shared_task
def write(cluster_id: int) -> None:
    writer.write_due(cluster_id)


@shared_task
def sweep() -> None:
    """Start what time has made due, and whatever the broker lost or a crash interrupted."""
    for cluster in Cluster.objects.filter(configured=True):
        if cluster.manager == Cluster.Manager.PRESENT:
            # The Nodes are its own now, so a withdrawal must not resume if it goes away again.
            NodeWrite.objects.filter(cluster=cluster, target=NodeWrite.Target.WITHDRAWAL).delete()
        elif writer.due(cluster).exists():
            nudge(write, cluster.pk)
