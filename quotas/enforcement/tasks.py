from functools import partial

from celery import shared_task
from django.db import transaction

from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from quotas.enforcement import worker
from quotas.enforcement.models import EnforcementStatus


@shared_task
def enforce(cluster_id: int) -> None:
    worker.work(cluster_id)


@shared_task
def sweep() -> None:
    """Start the periodic checks, and the work that the broker lost or a crash interrupted."""
    for cluster in Cluster.objects.filter(configured=True):
        if worker.has_work(EnforcementStatus.of(cluster)):
            wake(enforce, cluster.pk)


def request_pass(status: EnforcementStatus, **fields: object) -> None:
    """Save the fields, and have the worker look at the cluster once they are committed."""
    status.update(due=True, **fields)
    transaction.on_commit(partial(wake, enforce, status.cluster.pk))
