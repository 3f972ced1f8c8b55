import logging
import time
from typing import Any

from celery import Task, shared_task
from django.db import close_old_connections
from kombu.exceptions import OperationalError

from koordui.cluster import workqueue
from koordui.cluster.turns import Pass, Turns

log = logging.getLogger(__name__)

REDIS_PAUSE_SECONDS = 5
"""After Redis fails, this process does not try it again for this long."""
LEASE_WAIT_SECONDS = 2
"""Another worker's run may have begun before an edit, which would then have to wait for the watcher's next tick."""

_redis_failed = float("-inf")
_turns = Turns()


def wake(task: "Task[..., Any]", *ids: int | str) -> None:
    """Tell a worker that there is work in the database. If this fails, a periodic sweep starts the work later."""
    global _redis_failed
    if time.monotonic() - _redis_failed < REDIS_PAUSE_SECONDS:
        return
    try:
        # The task has no expiry, since a worker whose clock is ahead would drop every task.
        task.apply_async(ids, retry=False)
    except OperationalError as error:
        _redis_failed = time.monotonic()
        log.warning("Redis is unreachable, so %s waits for the next sweep: %s", task.name, error)


def wake_subscribers(cluster_id: int, topic: str) -> None:
    """Start the reconcilers of a topic now. Otherwise its items wait for the watcher's next tick."""
    for name in workqueue.subscribers(topic):
        wake(reconcile, cluster_id, name)


@shared_task
def reconcile(cluster_id: int, name: str, urgent: bool = False) -> None:
    """`urgent` means that the work includes an edit."""
    turn = _turns.request(Pass(cluster_id, name, urgent))
    while turn:
        try:
            if not workqueue.can_wait(turn.cluster_id, turn.reconciler):
                workqueue.reconcile(turn.cluster_id, turn.reconciler, LEASE_WAIT_SECONDS if turn.urgent else 0)
        except Exception:
            log.exception("The reconciler for %s failed, and will run again", turn.reconciler)
            close_old_connections()
        turn = _turns.finish(turn)
