from celery import shared_task

from koordui.changes.apply import apply_pending
from koordui.changes.models import Change
from koordui.cluster.tasks import nudge


@shared_task(queue="apply")
def apply(cluster_id: int) -> None:
    apply_pending(cluster_id)


@shared_task(queue="apply")
def sweep() -> None:
    """Restart whatever the broker lost, a crash interrupted or an unreachable cluster held up."""
    for cluster_id in set(Change.objects.filter(state__in=Change.UNDER_WAY).values_list("cluster", flat=True)):
        nudge(apply, cluster_id)
