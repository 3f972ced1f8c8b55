"""The order in which the threads of one compute worker run the reconcilers that are asked for.

Python runs one thread at a time, so each further pass slows all the others. Routine passes therefore take turns, and
leave room for the urgent ones, whose result someone is waiting for.
"""

import threading
import time
from typing import NamedTuple

ROUTINE_AT_ONCE = 2
"""With two, one slow cluster holds up no other."""
LONGEST_WAIT_SECONDS = 4
"""After this, a routine pass goes ahead like an urgent one. So neither endless edits nor slow clusters starve it."""


class Pass(NamedTuple):
    cluster_id: int
    reconciler: str
    urgent: bool


class Turns:
    """A cluster has at most one pass at a time, so a slow cluster takes only one thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[tuple[int, str], tuple[Pass, float]] = {}
        """Each pass and when it is overdue, in the order in which they were first asked for."""
        self._running: dict[int, Pass] = {}

    def request(self, wanted: Pass) -> Pass | None:
        """Returns the pass that this thread must now run, if any. That need not be the one it asked for."""
        with self._lock:
            key = wanted.cluster_id, wanted.reconciler
            earlier, overdue = self._waiting.get(key, (wanted, time.monotonic() + LONGEST_WAIT_SECONDS))
            self._waiting[key] = wanted if wanted.urgent else earlier, overdue
            return self._start_next()

    def finish(self, ended: Pass) -> Pass | None:
        """Returns the pass that this thread must run next, if any."""
        with self._lock:
            del self._running[ended.cluster_id]
            return self._start_next()

    def _start_next(self) -> Pass | None:
        ready = [(one, overdue) for one, overdue in self._waiting.values() if one.cluster_id not in self._running]
        candidates = [one for one, overdue in ready if one.urgent or overdue <= time.monotonic()]
        if sum(not one.urgent for one in self._running.values()) < ROUTINE_AT_ONCE:
            candidates += (one for one, _ in ready)
        if not candidates:
            return None
        chosen = candidates[0]
        self._running[chosen.cluster_id] = chosen
        del self._waiting[chosen.cluster_id, chosen.reconciler]
        return chosen
