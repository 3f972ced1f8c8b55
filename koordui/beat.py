"""The Celery app of beat. It only sends the names of tasks, so it does without Django and half the memory."""

import logging.config
import time
from datetime import UTC, datetime
from typing import Any

from celery import Celery, beat, signals
from kombu.exceptions import OperationalError
from redis import RedisError

from koordui import heartbeat, settings

log = logging.getLogger(__name__)

LONGEST_QUEUE = 1000
"""A worker with so many tasks before it is down, and needs no more when it returns."""

_EPOCH = time.time() - time.monotonic()


class SteadyCelery(Celery):
    def now(self) -> datetime:
        """The schedule goes by this, so it keeps its pace when the machine's clock is set."""
        return datetime.fromtimestamp(_EPOCH + time.monotonic(), UTC)


class Scheduler(beat.Scheduler):
    def apply_entry(self, entry: beat.ScheduleEntry, producer: Any = None) -> None:
        """Tasks get no expiry, since a worker whose clock is ahead would drop them all."""
        heartbeat.touch()
        task = str(entry.task)
        queue = app.amqp.router.route({}, task)["queue"]
        try:
            if producer.channel.queue_declare(queue.name).message_count < LONGEST_QUEUE:
                app.send_task(task, producer=producer, retry=False)
        except (OperationalError, RedisError) as error:
            log.warning("Redis is unreachable, so %s is skipped: %s", task, error)


app = SteadyCelery("koordui", fixups=[])
app.config_from_object(settings, namespace="CELERY")


@signals.setup_logging.connect
def _log_as_the_others_do(**_: object) -> None:
    logging.config.dictConfig(settings.LOGGING)
