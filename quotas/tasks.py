from celery import shared_task

from koordui.cluster.models import Cluster
from koordui.cluster.workqueue import enqueue
from quotas.evictions import retention
from quotas.models import PendingWorkload
from quotas.watches import STARTS_RECHECK


@shared_task
def recheck_starts() -> None:
    """No watch event tells that a metric has expired, or that koordui may now read a kind that has no objects."""
    for cluster in Cluster.objects.filter(configured=True, listed=True):
        if PendingWorkload.objects.filter(cluster=cluster).exists():
            enqueue(cluster, STARTS_RECHECK)


@shared_task
def expire_evictions() -> None:
    for cluster in Cluster.objects.all():
        retention.expire(cluster)
