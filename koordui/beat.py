"""The Celery app for beat. It only sends task names, so it does not load Django, which halves its memory."""

import logging.config
import time
from datetime import UTC, datetime
from typing import Any

from celery import Celery, beat, signals
from kombu.exceptions import OperationalError
from redis import RedisError

from koordui import liveness, settings

log = logging.getLogger(__name__)

MAX_QUEUE_LENGTH = 1000
"""A queue this long means that its worker is down, so beat adds no more to it."""

_EPOCH = time.time() - time.monotonic()


class MonotonicCelery(Celery):
    def now(self) -> datetime:
        """A monotonic time, so that the schedule is not affected when the machine's clock is set."""
        return datetime.fromtimestamp(_EPOCH + time.monotonic(), UTC)


class Scheduler(beat.Scheduler):
    def apply_entry(self, entry: beat.ScheduleEntry, producer: Any = None) -> None:
        """Tasks get no expiry, since a worker whose clock is ahead would drop them all."""
        liveness.touch()
        task = str(entry.task)
        queue = app.amqp.router.route({}, task)["queue"]
        try:
            if producer.channel.queue_declare(queue.name).message_count < MAX_QUEUE_LENGTH:
                app.send_task(task, producer=producer, retry=False)
        except (OperationalError, RedisError) as error:
            log.warning("Redis is unreachable, so %s is skipped: %s", task, error)


app = MonotonicCelery("koordui", fixups=[])
app.config_from_object(settings, namespace="CELERY")


@signals.setup_logging.connect
def _configure_logging(**_: object) -> None:
    logging.config.dictConfig(settings.LOGGING)
