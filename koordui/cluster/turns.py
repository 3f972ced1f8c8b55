"""The order in which the threads of one compute worker run the reconcilers that are asked for.

Python runs one thread at a time, so each further pass slows all the others. Routine passes therefore take turns, and
leave room for the urgent ones, whose result someone is waiting for.
"""

import threading
import time
from typing import NamedTuple

TURN_SECONDS = 1
"""A pass that has run for longer no longer holds up other clusters."""


class Pass(NamedTuple):
    cluster_id: int
    reconciler: str
    urgent: bool


class Turns:
    """A cluster has at most one pass at a time, so a slow cluster takes only one thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[tuple[int, str], Pass] = {}
        self._started: dict[int, float] = {}
        """When each cluster's running pass began."""

    def request(self, wanted: Pass) -> Pass | None:
        """Returns the pass that this thread must now run, if any. That need not be the one it asked for."""
        with self._lock:
            key = wanted.cluster_id, wanted.reconciler
            if wanted.urgent or key not in self._waiting:
                self._waiting[key] = wanted
            return self._start_next()

    def finish(self, ended: Pass) -> Pass | None:
        """Returns the pass that this thread must run next, if any."""
        with self._lock:
            del self._started[ended.cluster_id]
            return self._start_next()

    def _start_next(self) -> Pass | None:
        now = time.monotonic()
        free = all(now - started > TURN_SECONDS for started in self._started.values())
        ready = [one for one in self._waiting.values() if one.cluster_id not in self._started and (one.urgent or free)]
        if chosen := max(ready, key=lambda one: one.urgent, default=None):
            del self._waiting[chosen.cluster_id, chosen.reconciler]
            self._started[chosen.cluster_id] = now
        return chosen
