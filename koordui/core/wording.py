"""Counts and lists of names, as they read in a sentence."""

from collections.abc import Iterable
from heapq import nsmallest

_MAX_NAMED = 3


def listed(names: Iterable[str]) -> str:
    """The first three names in alphabetical order, and a count of the rest: ``a, b, c and 2 more``."""
    names = list(names)
    first = ", ".join(nsmallest(_MAX_NAMED, names))
    return f"{first} and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else first


def counted(number: int, noun: str) -> str:
    """Such as ``1 pod`` or ``1,200 pods``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
