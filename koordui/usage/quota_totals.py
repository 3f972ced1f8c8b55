"""The running totals from which the report and the statement are summed.

Unlike a chart's series, they count only a quota's own pods, and they belong to a `QuotaVersion`. So each pod is counted
once, under the parent and the labels that its quota had at the time.
"""

import zlib
from collections.abc import Mapping, Sequence
from operator import sub

import msgspec

from koordui.usage.running_totals import HOUR

SCALE = 1000 * 1024
"""A total is in these parts of a core, GiB or card, multiplied by minutes. So a millicore and a MiB are exact."""
UNIT_HOUR = SCALE * HOUR

Measures = tuple[int, ...]
"""The totals of usage up to min, of usage above min, and of min. A sample kept only as a boundary lacks the last."""
TotalsByVersion = dict[int, Measures]
"""The totals of one resource, by the id of a `QuotaVersion`."""

_decode = msgspec.json.Decoder(list[list[int]]).decode


def compress(totals: TotalsByVersion) -> bytes:
    """Columns compress better than rows, and JSON has no largest integer."""
    return zlib.compress(msgspec.json.encode([list(totals), *zip(*totals.values(), strict=True)]))


def decompress(data: bytes) -> TotalsByVersion:
    versions, *columns = _decode(zlib.decompress(data))
    return dict(zip(versions, zip(*columns, strict=True), strict=True))


def without_mins(totals: TotalsByVersion) -> TotalsByVersion:
    return {version: measures[:2] for version, measures in totals.items() if any(measures[:2])}


def advance(totals: TotalsByVersion, levels: Mapping[int, Sequence[float]], minutes: int) -> TotalsByVersion:
    """Adds `minutes` at these levels, which are in cores, GiB or cards."""
    totals = dict(totals)
    for version, measures in levels.items():
        before = totals.get(version, (0, 0, 0))
        totals[version] = tuple(
            total + round(max(level, 0) * SCALE) * minutes for total, level in zip(before, measures, strict=True)
        )
    return totals


def growth(start: TotalsByVersion, end: TotalsByVersion) -> TotalsByVersion:
    return {
        version: tuple(map(sub, after, before)) if (before := start.get(version)) else after
        for version, after in end.items()
    }


def microhours(total: int) -> int:
    """In millionths of a core-hour, GiB-hour or card-hour. Rounding before summing makes rows add up exactly."""
    return (total * 10**6 + UNIT_HOUR // 2) // UNIT_HOUR


def hours(minutes: int) -> float:
    return round(minutes / HOUR, 6)
