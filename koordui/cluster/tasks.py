import logging
from typing import Any

from celery import Task, shared_task
from kombu.exceptions import OperationalError

from koordui.cluster import computations

log = logging.getLogger(__name__)


def nudge(task: "Task[..., Any]", *ids: int | str) -> None:
    """Ask a worker to look at pending work. It is in the database and will be swept up, so this may fail."""
    try:
        task.apply_async(ids, expires=60, retry=False)
    except OperationalError as error:
        log.warning("Redis is unreachable, so %s waits for the next sweep: %s", task.name, error)


@shared_task
def compute(cluster_id: int, name: str) -> None:
    computations.compute(cluster_id, name)
