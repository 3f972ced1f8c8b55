"""Timing, and the table that a run prints."""

import math
import statistics
import time
from collections.abc import Callable, Sequence


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def samples(action: Callable[[], object], count: int) -> list[float]:
    """Seconds for each of `count` runs, after two that warm both web processes."""
    return [timed(action) for _ in range(count + 2)][2:]


def median(action: Callable[[], object], count: int) -> float:
    return statistics.median(samples(action, count))


def p95(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def heading(title: str) -> None:
    print(f"\n{title}", flush=True)


def line(work: str, value: float, unit: str, limit: float | None = None, note: str = "") -> None:
    result = "" if limit is None else f"{'met' if value <= limit else 'MISSED':6} ≤ {limit:,.4g}"
    print(f"  {work:66} {value:9,.{0 if value >= 100 else 1}f} {unit:3} {result:16} {note}".rstrip(), flush=True)


def duration(work: str, seconds: float, limit: float | None = None, note: str = "") -> None:
    factor, unit = (1, "s") if seconds >= 2 else (1000, "ms")
    line(work, seconds * factor, unit, limit and limit * factor, note)


def spread(work: str, values: Sequence[float], limit: float | None = None) -> None:
    duration(f"{work}, p95", p95(values), limit, f"median {statistics.median(values) * 1000:,.0f} ms")
