from celery import shared_task

from koordui.cluster.models import Cluster
from koordui.usage import sampling
from koordui.usage.demand import history, readings
from koordui.usage.running_totals import current_minute


@shared_task
def sample() -> None:
    """Samples each cluster once a minute. While koordui's copy of a cluster is stale, this leaves a gap."""
    minute = current_minute()
    for cluster in Cluster.objects.filter(configured=True, synced=True):
        previous = sampling.latest(cluster)
        if cluster.fresh and (previous is None or previous.minute < minute):
            sampling.store(cluster, minute, sampling.levels(cluster))
            history.store(cluster, minute, readings.current(cluster))
