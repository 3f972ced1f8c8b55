"""The Celery app of beat. It only sends the names of tasks, so it does without Django and half the memory."""

import logging.config

from celery import Celery, signals

from koordui import heartbeat, settings

app = Celery("koordui", fixups=[])
app.config_from_object(settings, namespace="CELERY")


@signals.setup_logging.connect
def _log_as_the_others_do(**_: object) -> None:
    logging.config.dictConfig(settings.LOGGING)


signals.after_task_publish.connect(heartbeat.touch)
