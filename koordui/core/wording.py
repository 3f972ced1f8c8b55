"""Counts and lists of names, as they read in a sentence."""

from collections.abc import Iterable
from heapq import nsmallest


def listed(names: Iterable[str]) -> str:
    """At most three names, and a count of the rest."""
    names = list(names)
    first = ", ".join(nsmallest(3, names))
    return f"{first} and {len(names) - 3} more" if len(names) > 3 else first


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
