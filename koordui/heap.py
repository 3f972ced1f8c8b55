"""How koordui's processes use Python's garbage collector and glibc's allocator."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

TRIM_SECONDS = 2

_LIBC = ctypes.CDLL(None)
_OPTIONS = (("MALLOC_ARENA_MAX", -8, 1), ("MALLOC_MMAP_THRESHOLD_", -3, 2**20))
"""Each has a variable, which glibc reads when a program starts, a number for `mallopt`, and koordui's default."""


def configure() -> None:
    """glibc would give each thread a heap of its own, and never return the memory of large responses.

    This applies to this process, its forks and the programs that it starts. Another C library is left as it is.
    """
    for variable, option, value in _OPTIONS:
        if variable not in os.environ:
            os.environ[variable] = str(value)
            with suppress(AttributeError):
                _LIBC.mallopt(option, value)


def trim_regularly() -> None:
    """glibc returns free memory only from the end of its heap, unless it is asked. Call this after the last fork."""

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            _LIBC.malloc_trim(0)

    if hasattr(_LIBC, "malloc_trim"):
        threading.Thread(target=trim, daemon=True).start()


@contextmanager
def permanent() -> Iterator[None]:
    """For imports. The collector neither runs during the block, nor ever visits the objects that exist at its end.

    That saves time, and lets forks keep sharing those objects, since the collector writes to each one that it visits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
