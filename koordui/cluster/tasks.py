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
"""After a failure, nobody in this process waits for Redis for so long."""

_redis_failed = float("-inf")
_asked: dict[int, list[str]] = {}
"""For each cluster that a thread of this worker is computing: the computations that were asked for meanwhile."""
_asking = threading.Lock()


def wake(task: "Task[..., Any]", *ids: int | str) -> None:
    """Ask a worker to look at pending work. It is in the database and will be swept up, so this may fail."""
    global _redis_failed
    if time.monotonic() - _redis_failed < REDIS_PAUSE_SECONDS:
        return
    try:
        # It has no expiry, since a worker whose clock is ahead would drop every task.
        task.apply_async(ids, retry=False)
    except OperationalError as error:
        _redis_failed = time.monotonic()
        log.warning("Redis is unreachable, so %s waits for the next sweep: %s", task.name, error)


@shared_task
def reconcile(cluster_id: int, name: str) -> None:
    """A cluster takes one thread however often it asks, which leaves the others to other clusters."""
    with _asking:
        running = cluster_id in _asked
        if name not in _asked.setdefault(cluster_id, []):
            _asked[cluster_id].append(name)
    while not running and (name := _next_computation(cluster_id)):
        try:
            workqueue.reconcile(cluster_id, name)
        except Exception:
            log.exception("The reconciler of %s failed, and will run again", name)
            close_old_connections()


def _next_computation(cluster_id: int) -> str:
    with _asking:
        if _asked[cluster_id]:
            return _asked[cluster_id].pop(0)
        del _asked[cluster_id]
        return ""
