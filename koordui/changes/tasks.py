from celery import shared_task

from koordui.changes import loan_expiry, loans, outside_edits, pins, proposals
from koordui.changes.apply import apply_pending, is_mirror_current, retry_waiting
from koordui.changes.models import Change, Pin
from koordui.changes.schedules import starts
from koordui.cluster.leases import lease
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake


@shared_task
def sweep() -> None:
    """Restarts any work that the broker lost, that a crash interrupted or that an unreachable cluster delayed."""
    outside_edits.forget_unseen_steps()
    for cluster_id in set(Change.objects.in_progress().values_list("cluster", flat=True)):
        wake(apply_pending, cluster_id)
        wake(retry_waiting, cluster_id)
    starts.ask_for_approval()
    due = {*loans.due().values_list("cluster", flat=True), *starts.due_clusters()}
    for cluster_id in {*due, *Pin.objects.values_list("cluster", flat=True)}:
        wake(automate, cluster_id)
    proposals.prune()


@shared_task
def automate(cluster_id: int) -> None:
    """Restores pins, undoes due loans and makes due starts, one at a time, each from a mirror that is up to date."""
    starts.record_missed(Cluster.objects.get(pk=cluster_id))
    while _queue_next(Cluster.objects.get(pk=cluster_id)):
        apply_pending(cluster_id)


def _queue_next(cluster: Cluster) -> bool:
    if not cluster.may_automate:
        return False
    if not (
        loans.due().filter(cluster=cluster).exists() or cluster.pk in starts.due_clusters() or pins.drifted(cluster)
    ):
        return False
    with lease(f"automate/{cluster.pk}") as own_lease:
        return bool(
            own_lease
            and is_mirror_current(cluster)
            and (pins.restore_drifted(cluster) or loan_expiry.undo_due_loan(cluster) or starts.start_due(cluster))
        )
