import time

from celery import shared_task

from koordui.cluster.models import Cluster
from koordui.usage import sampling


@shared_task
def sample() -> None:
    """Once a minute for each cluster, and not at all while its figures are stale: that time shows as a gap."""
    minute = int(time.time() // 60)
    for cluster in Cluster.objects.filter(configured=True, synced=True):
        previous = sampling.latest(cluster)
        if cluster.fresh and (previous is None or previous.minute < minute):
            sampling.store(cluster, minute, sampling.levels(cluster))
