from celery import shared_task

from koordui.cluster.computations import mark
from koordui.cluster.models import Cluster
from noderesources import state
from noderesources.computation import OVERDUE
from noderesources.models import Node


@shared_task
def expire_metrics() -> None:
    """A koordlet that stops reporting causes no event, so only a timer can notice."""
    for cluster in Cluster.objects.filter(configured=True, listed=True):
        overdue = Node.objects.filter(cluster=cluster, degrades_at__lt=state.clock(cluster))
        mark(cluster, OVERDUE, overdue.values_list("name", flat=True))
