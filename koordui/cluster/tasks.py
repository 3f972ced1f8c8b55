import logging
import threading
import time
from typing import Any

from celery import Task, shared_task
from django.db import close_old_connections
from kombu.exceptions import OperationalError

from koordui.cluster import workqueue

log = logging.getLogger(__name__)

REDIS_PAUSE_SECONDS = 5
"""After Redis fails, this process does not try it again for this long."""
LEASE_WAIT_SECONDS = 2
"""Another worker's run may have begun before an edit, which would then have to wait for the watcher's next tick."""

_redis_failed = float("-inf")
_requested: dict[int, list[str]] = {}
"""For each cluster that a thread of this worker is reconciling, the reconcilers that are to run next."""
_requested_lock = threading.Lock()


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
def reconcile(cluster_id: int, name: str) -> None:
    """Each cluster uses at most one thread, so a slow cluster does not delay the others."""
    with _requested_lock:
        running = cluster_id in _requested
        if name not in _requested.setdefault(cluster_id, []):
            _requested[cluster_id].append(name)
    while not running and (name := _next_reconciler(cluster_id)):
        try:
            if not workqueue.can_wait(cluster_id, name):
                # A reconciler with pauses is in no hurry.
                workqueue.reconcile(cluster_id, name, 0 if workqueue.RECONCILERS[name].pauses else LEASE_WAIT_SECONDS)
        except Exception:
            log.exception("The reconciler for %s failed, and will run again", name)
            close_old_connections()


def _next_reconciler(cluster_id: int) -> str:
    with _requested_lock:
        if _requested[cluster_id]:
            return _requested[cluster_id].pop(0)
        del _requested[cluster_id]
        return ""
