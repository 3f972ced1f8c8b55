"""The arithmetic of usage history.

A sample holds running totals since sampling began, like a Prometheus counter. So the usage in any period is the
difference between two samples, and old history is thinned out by just deleting the samples in between.

Times are whole minutes since the epoch. A total is in thousandths of a core, GiB or card, multiplied by minutes.
"""

import time
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import zip_longest
from typing import NamedTuple

import msgspec
from msgspec import Struct

HOUR, DAY = 60, 24 * 60
TIERS = {1: 2 * HOUR, 10: 26 * HOUR, HOUR: 8 * DAY, DAY: 400 * DAY}
"""Maps the minutes between samples to how many minutes those samples are kept."""
BOUNDARY = 0
"""The tier of a sample that is kept only because a statement may start or end there. It stays as long as daily ones."""
MAX_STEP = 3
"""A sample covers the minutes since the previous one. If there are more than this many, they count as a gap."""
SHARDS = 32
"""A sample is split by quota into this many rows, so that one quota's chart reads only a small part of it."""
_HIGHEST_LEVEL = 10**12

Totals = dict[str, list[int]]
"""For each resource, the totals of several measures. `sampling.CAPACITY` says which."""


class Series(Struct, array_like=True, gc=False):
    """The history of one quota, or of the cluster. It is stored as an array, so keep the fields in this order."""

    path: str
    """The identity keys of the quota and its ancestors."""
    first_minute: int
    last_minute: int
    totals: Totals


class Levels(NamedTuple):
    """The current values of a series' measures, in cores, GiB or cards."""

    path: str
    values: Mapping[str, Sequence[float]]
    labels: Mapping[str, str] = {}
    """The labels that people have put on the quota itself."""


Shard = dict[str, Series]
_decode = msgspec.msgpack.Decoder(Shard).decode


def current_minute() -> int:
    return int(time.time() // 60)


def to_datetime(minute: int) -> datetime:
    return datetime.fromtimestamp(minute * 60, UTC)


def shard_of(name: str) -> int:
    return zlib.crc32(name.encode()) % SHARDS


def compress(shard: Shard) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(shard), 1)


def decompress(data: bytes) -> Shard:
    return _decode(zlib.decompress(data))


def counted_minutes(previous: int, now: int) -> int:
    return now - previous if now - previous <= MAX_STEP else 0


def tier_of(minute: int, following: int) -> int:
    """The coarsest tier in which this sample is the last one before a boundary. `following` is the next sample."""
    return max(step for step in TIERS if -(-minute // step) * step < following)


def advance(series: Shard, levels: Mapping[str, Levels], now: int, minutes: int) -> Shard:
    """Adds `minutes` at these levels. A series that has ended is dropped when its last activity is no longer kept."""
    series = {name: old for name, old in series.items() if now - old.last_minute <= TIERS[DAY] + DAY}
    for name, (path, values, _) in levels.items():
        old = series.get(name) or Series(path, now, now, {})
        totals = dict(old.totals)
        for resource, measures in values.items():
            # An earlier release may have kept fewer measures.
            before = totals.get(resource, [])
            totals[resource] = [
                total + round(min(max(level * 1000, 0), _HIGHEST_LEVEL)) * minutes
                for total, level in zip_longest(before, measures, fillvalue=0)
            ]
        series[name] = Series(path, old.first_minute, now, totals)
    return series


def growth(start: Series | None, end: Series | None, resource: str) -> list[int] | None:
    """How much a resource's totals grew between two samples, or None if the series never had that resource.

    The result has only the measures that both samples have.
    """
    after = end.totals.get(resource) if end else None
    before = start.totals.get(resource) if start and end and start.first_minute == end.first_minute else None
    return [new - old for new, old in zip(after, before, strict=False)] if after and before else after
