"""The order in which the threads of one compute worker run the reconcilers that are asked for.

Python runs one thread at a time, so each further pass slows all the others. Routine passes therefore take turns, and
leave room for the urgent ones, whose result someone is waiting for.
"""

import threading
from typing import NamedTuple

ROUTINE_AT_ONCE = 2
"""With two, one slow cluster holds up no other."""


class Pass(NamedTuple):
    cluster_id: int
    reconciler: str
    urgent: bool


class Turns:
    """A cluster has at most one pass at a time, so a slow cluster takes only one thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[tuple[int, str], Pass] = {}
        self._running: dict[int, Pass] = {}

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
            del self._running[ended.cluster_id]
            return self._start_next()

    def _start_next(self) -> Pass | None:
        free = sum(not one.urgent for one in self._running.values()) < ROUTINE_AT_ONCE
        ready = [one for one in self._waiting.values() if one.cluster_id not in self._running and (one.urgent or free)]
        if chosen := max(ready, key=lambda one: one.urgent, default=None):
            del self._waiting[chosen.cluster_id, chosen.reconciler]
            self._running[chosen.cluster_id] = chosen
        return chosen
