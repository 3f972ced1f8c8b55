"""The arithmetic of usage history.

A sample holds running totals since sampling began, not levels. So the usage in any period is the difference of two
samples, and rolling up is no more than deleting the samples in between. Times are whole minutes since the epoch.

A total is in thousandths of a core, GiB or card, times minutes.
"""

import zlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import msgspec
from msgspec import Struct

HOUR, DAY = 60, 24 * 60
TIERS = {1: 2 * HOUR, 10: 26 * HOUR, HOUR: 8 * DAY, DAY: 100 * DAY}
"""How long samples are kept, by the minutes between them."""
LONGEST_STEP = 3
"""Minutes. A sample speaks for the time since the one before, unless that is longer than this: then it is a gap."""
SHARDS = 32
"""A sample is split by name, so that one quota's chart reads a small part of it."""
_HIGHEST_LEVEL = 10**12

Totals = dict[str, list[int]]
"""Several measures of each resource."""


class Series(Struct, array_like=True, gc=False):
    path: str
    """A scope: the keys of the quota and its ancestors."""
    born: int
    seen: int
    totals: Totals


class Levels(NamedTuple):
    """What a series measures now, in cores, GiB or cards."""

    path: str
    values: Mapping[str, Sequence[float]]


Shard = dict[str, Series]
_decode = msgspec.msgpack.Decoder(Shard).decode


def shard_of(name: str) -> int:
    return zlib.crc32(name.encode()) % SHARDS


def packed(shard: Shard) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(shard), 1)


def unpacked(data: bytes) -> Shard:
    return _decode(zlib.decompress(data))


def counted_minutes(previous: int, now: int) -> int:
    return now - previous if now - previous <= LONGEST_STEP else 0


def tier_of(minute: int, following: int) -> int:
    """The coarsest tier for which a sample is the last one up to a boundary, given when the next was taken."""
    return max(step for step in TIERS if -(-minute // step) * step < following)


def advance(series: Shard, levels: Mapping[str, Levels], now: int, minutes: int) -> Shard:
    """Add `minutes` at these levels. A series that has ended is dropped once no sample that is kept saw it grow."""
    series = {name: old for name, old in series.items() if now - old.seen <= TIERS[DAY] + DAY}
    for name, (path, values) in levels.items():
        old = series.get(name) or Series(path, now, now, {})
        totals = dict(old.totals)
        for resource, measures in values.items():
            # An earlier release may have kept fewer measures.
            before = totals.get(resource, [])
            totals[resource] = [
                total + round(min(max(level * 1000, 0), _HIGHEST_LEVEL)) * minutes
                for total, level in zip_longest(before, measures, fillvalue=0)
            ]
        series[name] = Series(path, old.born, now, totals)
    return series


def growth(start: Series | None, end: Series | None, resource: str) -> list[int] | None:
    """Of a resource's totals between two samples. None if the series never had that resource.

    It has only the measures that both samples kept.
    """
    after = end.totals.get(resource) if end else None
    before = start.totals.get(resource) if start and end and start.born == end.born else None
    return [new - old for new, old in zip(after, before, strict=False)] if after and before else after
