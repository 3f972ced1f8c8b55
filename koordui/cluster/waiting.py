"""A request that waits for a cluster holds a thread of the web server, so only some may wait at once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

WEB_THREADS = 20
"""Of each web process."""
MOST_WAITING = 14
MOST_WAITING_FOR_ONE_CLUSTER = 10

_waiting: Counter[int] = Counter()
_counting = threading.Lock()


@contextmanager
def waiting_slot(cluster_id: int) -> Iterator[bool]:
    """Gives whether this request may wait during the block. One that may not must answer at once."""
    with _counting:
        granted = _waiting.total() < MOST_WAITING and _waiting[cluster_id] < MOST_WAITING_FOR_ONE_CLUSTER
        _waiting[cluster_id] += granted
    try:
        yield granted
    finally:
        with _counting:
            _waiting[cluster_id] -= granted
