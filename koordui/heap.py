"""Keeps glibc's allocator from holding on to memory. With another C library, this does nothing."""

import ctypes
import os
from contextlib import suppress

_LIBC = ctypes.CDLL(None)
_OPTIONS = (("MALLOC_ARENA_MAX", -8, 1), ("MALLOC_MMAP_THRESHOLD_", -3, 2**20))
"""Each has a variable, which glibc reads when a program starts, a number for `mallopt`, and koordui's default."""


def configure() -> None:
    """glibc would give each thread a heap of its own, and never return the memory of large responses.

    This applies to this process, its forks and the programs that it starts.
    """
    for variable, option, value in _OPTIONS:
        if variable not in os.environ:
            os.environ[variable] = str(value)
            with suppress(AttributeError):
                _LIBC.mallopt(option, value)
