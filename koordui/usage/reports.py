"""Averages over time for one series, and resource-hours over a period for all quotas."""

import time
from bisect import bisect_right
from collections.abc import Iterable
from datetime import UTC, date, datetime
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity, Role
from koordui.cluster.models import Cluster
from koordui.core.units import by_importance, unit_of
from koordui.usage import running_totals
from koordui.usage.models import Sample, SampleShard
from koordui.usage.running_totals import DAY, HOUR
from koordui.usage.sampling import CAPACITY, series_of


class Span(NamedTuple):
    minutes: int
    step: int


SPANS = {
    "1h": Span(HOUR, 1),
    "24h": Span(DAY, 10),
    "7d": Span(7 * DAY, HOUR),
    "30d": Span(30 * DAY, DAY),
    "90d": Span(90 * DAY, DAY),
}


def moment(minute: int) -> datetime:
    return datetime.fromtimestamp(minute * 60, UTC)


def _now() -> int:
    return int(time.time() // 60)


def _as_of(cluster: Cluster, minutes: Iterable[int]) -> list[Sample]:
    """For each time, the last sample up to it. Before the very first, totals and coverage are zero."""
    kept = Sample.objects.filter(cluster=cluster).order_by("minute").values_list("minute", "pk", "sampled_minutes")
    rows = list(kept)
    times = [row[0] for row in rows]
    found = (rows[index - 1] if (index := bisect_right(times, minute)) else (minute, None, 0) for minute in minutes)
    return [Sample(minute=minute, pk=pk, sampled_minutes=sampled_minutes) for minute, pk, sampled_minutes in found]


class Point(Struct):
    start: datetime
    end: datetime
    coverage: float
    """The share of the interval that was sampled."""
    averages: list[float | None] | None
    """Over the time that was sampled; None in a gap. One of them is None if it alone was not measured."""


class Timeline(Struct):
    resource: str
    resources: list[str]
    points: list[Point]


def timeline(cluster: Cluster, key: str, resource: str, span: Span) -> Timeline:
    """Of `resource` or, if the series lacks it, of the first that it has."""
    now = _now()
    edges = [*range((now - span.minutes) // span.step * span.step, now, span.step), now]
    samples = _as_of(cluster, edges)
    parts = SampleShard.objects.filter(sample__in={sample.pk for sample in samples}, shard=running_totals.shard_of(key))
    series = {pk: running_totals.unpacked(bytes(data)).get(key) for pk, data in parts.values_list("sample", "data")}
    newest = series.get(samples[-1].pk)
    resources = by_importance(newest.totals) if newest else []
    resource = resource if resource in resources or not resources else resources[0]
    points = []
    for (start, first), (end, last) in pairwise(zip(edges, samples, strict=True)):
        sampled_minutes = last.sampled_minutes - first.sampled_minutes
        grown = running_totals.growth(series.get(first.pk), series.get(last.pk), resource)
        averages = _averages(key, grown, sampled_minutes) if sampled_minutes and grown else None
        points.append(Point(moment(start), moment(end), round(min(sampled_minutes / (end - start), 1), 3), averages))
    return Timeline(resource, resources, points)


def _averages(key: str, grown: list[int], minutes: int) -> list[float | None]:
    whole = minutes * 1000
    if key != CAPACITY:
        return [round(total / whole, 3) for total in grown]
    # Samples of 0.1.0 do not say for how long use was measured.
    requested, used, allocatable, measured = [*grown, whole][:4]
    return [
        round(requested / whole, 3),
        round(used / measured, 3) if used and measured else None,
        round(allocatable / whole, 3),
    ]


class Line(Struct, gc=False):
    """Hours of one resource in one quota, its descendants included."""

    quota: str
    depth: int
    resource: str
    unit: str
    own: float
    borrowed: float
    used: float
    min: float
    deleted: bool
    """The quota no longer exists, and another may have its name."""


class Day(Struct):
    date: date
    hours: float
    sampled_hours: float


class Report(Struct):
    days: list[Day]
    resources: list[str]
    lines: list[Line]

    @property
    def hours(self) -> float:
        return round(sum(day.hours for day in self.days), 2)

    @property
    def sampled_hours(self) -> float:
        return round(sum(day.sampled_hours for day in self.days), 2)

    @property
    def gaps(self) -> list[Day]:
        # The sample of the current minute may not have been taken yet.
        return [day for day in self.days if day.hours - day.sampled_hours > 1.5 / HOUR]


def report(access: Access, cluster: Cluster, first: date, last: date, resource: str = "") -> Report:
    """For whole days in UTC, both included, and one resource or all. Parents come first."""
    start, end = ((day - date(1970, 1, 1)).days * DAY for day in (first, last))
    now = _now()
    edges = [min(edge, now) for edge in range(start, end + DAY + 1, DAY)]
    samples = _as_of(cluster, edges)
    days = [
        Day(
            moment(begins).date(),
            round((ends - begins) / HOUR, 3),
            round((after.sampled_minutes - before.sampled_minutes) / HOUR, 3),
        )
        for (begins, before), (ends, after) in pairwise(zip(edges, samples, strict=True))
        if begins < now
    ]
    old, new = (series_of(sample if sample.pk else None) for sample in (samples[0], samples[-1]))
    new.pop(CAPACITY, None)
    everything, own_keys = access.has(Role.VIEWER, cluster), access.subtree_keys(Role.VIEWER, cluster)
    shown = sorted(
        (series.path.split("/"), key)
        for key, series in new.items()
        if series.seen > start and (everything or not own_keys.isdisjoint(series.path.split("/")))
    )
    ended = QuotaIdentity.objects.filter(cluster=cluster).exclude(current=True, deleted=None)
    deleted = set(ended.values_list("key", flat=True))
    units = {name: unit_of(name) for name in {name for _, key in shown for name in new[key].totals}}
    lines = []
    for _, key in shown:
        quota, depth = QuotaIdentity.name_in(key), new[key].path.count("/") - 2
        for name in [resource] if resource else sorted(new[key].totals):
            if grown := running_totals.growth(old.get(key), new[key], name):
                own, borrowed, _, least = grown
                own_hours, borrowed_hours, used_hours, min_hours = map(_hours, (own, borrowed, own + borrowed, least))
                lines.append(
                    Line(
                        quota,
                        depth,
                        name,
                        units[name],
                        own_hours,
                        borrowed_hours,
                        used_hours,
                        min_hours,
                        key in deleted,
                    )
                )
    return Report(days, by_importance(units), lines)


def _hours(total: int) -> float:
    return (total + HOUR // 2) // HOUR / 1000
