"""Limits on the threads that may wait for a cluster, so that one unresponsive cluster cannot take them all."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

WEB_THREADS = 20
"""The threads of each web process."""
APPLY_THREADS = 12


class ThreadLimit:
    """How many threads of this process may wait at once, in all and for one cluster."""

    def __init__(self, total: int, per_cluster: int) -> None:
        self.total, self.per_cluster = total, per_cluster
        self._taken, self._counting = Counter[int](), threading.Lock()

    @contextmanager
    def __call__(self, cluster_id: int) -> Iterator[bool]:
        """Yields whether this thread may wait during the block. If it may not, it must return at once."""
        with self._counting:
            granted = self._taken.total() < self.total and self._taken[cluster_id] < self.per_cluster
            self._taken[cluster_id] += granted
        try:
            yield granted
        finally:
            with self._counting:
                self._taken[cluster_id] -= granted


request_thread_limit = ThreadLimit(total=14, per_cluster=10)
apply_thread_limit = ThreadLimit(total=APPLY_THREADS, per_cluster=6)
