"""The Celery app. Pending work is in the database. A task holds only ids, and periodic sweeps replace lost tasks."""

import os
import sys
import warnings
from typing import Any

from celery import Celery, bootsteps, signals

from koordui import heap, liveness

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "koordui.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "true")
# The warning is about pickled messages, and only JSON is accepted.
warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")

app = Celery("koordui")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()


@signals.setup_logging.connect
def _keep_logging(**_: object) -> None:
    """While this has a receiver, Celery leaves logging as Django set it up."""


@signals.worker_init.connect
def _switch_threads_often(**_: object) -> None:
    """While one thread computes, another waits this long for the GIL after each row that it reads."""
    sys.setswitchinterval(0.0002)


@signals.worker_init.connect
def _return_free_memory(**_: object) -> None:
    heap.trim_regularly()


class _Heartbeat(bootsteps.StartStopStep):
    """The timer runs in the loop that receives tasks, so the heartbeat stops if that loop hangs."""

    requires = ("celery.worker.components:Timer",)

    def start(self, worker: Any) -> None:
        worker.timer.call_repeatedly(2, liveness.touch)


app.steps["worker"].add(_Heartbeat)
