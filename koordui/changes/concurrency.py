"""Making several requests to one API server at once."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_IN_FLIGHT = 8
START_SECONDS = 1
"""Writes that have not started after this long are left out, so that a slow cluster does not delay a cancellation."""


def concurrently(request: Callable[[Item], Result], items: Collection[Item]) -> list[Result]:
    """The results in the order of the items. Raises the first error. With several items, do not use the database."""
    if len(items) <= 1:
        return list(map(request, items))
    with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
        return list(pool.map(request, items))


class Outcome(NamedTuple, Generic[Result]):
    result: Result | None = None
    error: Exception | None = None


def write_until_failure(
    write: Callable[[Item], Result], groups: Iterable[Collection[Item]]
) -> list[Outcome[Result] | None]:
    """Writes one group after another, and the members of each at once. After a write has failed, no more are started.

    Returns the outcome of each write, or None if it was not started.
    """
    failed, deadline = threading.Event(), time.monotonic() + START_SECONDS

    def attempt(item: Item) -> Outcome[Result] | None:
        if failed.is_set() or time.monotonic() > deadline:
            return None
        try:
            return Outcome(write(item))
        except Exception as error:
            failed.set()
            return Outcome(error=error)

    return [outcome for group in groups for outcome in concurrently(attempt, group)]
