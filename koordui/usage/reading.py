"""Averages over time for one series, and resource-hours over a period for all quotas."""

import time
from bisect import bisect_right
from collections.abc import Iterable
from datetime import UTC, date, datetime
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.units import by_importance, unit_of
from koordui.usage import counters
from koordui.usage.counters import DAY, HOUR
from koordui.usage.models import Part, Sample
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
    kept = Sample.objects.filter(cluster=cluster).order_by("minute").values_list("minute", "pk", "covered")
    rows = list(kept)
    times = [row[0] for row in rows]
    found = (rows[index - 1] if (index := bisect_right(times, minute)) else (minute, None, 0) for minute in minutes)
    return [Sample(minute=minute, pk=pk, covered=covered) for minute, pk, covered in found]


class Point(Struct):
    start: datetime
    end: datetime
    coverage: float
    """The share of the interval that was sampled."""
    averages: list[float] | None
    """Over the time that was sampled; None in a gap."""


class Timeline(Struct):
    resource: str
    resources: list[str]
    points: list[Point]


def timeline(cluster: Cluster, name: str, resource: str, span: Span) -> Timeline:
    """Of `resource` or, if the series lacks it, of the first that it has."""
    now = _now()
    edges = [*range((now - span.minutes) // span.step * span.step, now, span.step), now]
    samples = _as_of(cluster, edges)
    parts = Part.objects.filter(sample__in={sample.pk for sample in samples}, shard=counters.shard_of(name))
    series = {pk: counters.unpacked(bytes(data)).get(name) for pk, data in parts.values_list("sample", "data")}
    newest = series.get(samples[-1].pk)
    resources = by_importance(newest.totals) if newest else []
    resource = resource if resource in resources or not resources else resources[0]
    points = []
    for (start, first), (end, last) in pairwise(zip(edges, samples, strict=True)):
        covered = last.covered - first.covered
        grown = counters.growth(series.get(first.pk), series.get(last.pk), resource)
        averages = [round(total / covered / 1000, 3) for total in grown] if covered and grown else None
        points.append(Point(moment(start), moment(end), round(min(covered / (end - start), 1), 3), averages))
    return Timeline(resource, resources, points)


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
        Day(moment(begins).date(), round((ends - begins) / HOUR, 3), round((after.covered - before.covered) / HOUR, 3))
        for (begins, before), (ends, after) in pairwise(zip(edges, samples, strict=True))
        if begins < now
    ]
    old, new = (series_of(sample if sample.pk else None) for sample in (samples[0], samples[-1]))
    new.pop(CAPACITY, None)
    everything = access.has(Role.VIEWER, cluster)
    shown = sorted(
        (series.path.split("/"), name)
        for name, series in new.items()
        if series.seen > start and (everything or access.has(Role.VIEWER, cluster, series.path))
    )
    units = {each: unit_of(each) for each in {each for _, name in shown for each in new[name].totals}}
    lines = []
    for _, name in shown:
        for each in [resource] if resource else sorted(new[name].totals):
            if grown := counters.growth(old.get(name), new[name], each):
                own, borrowed, _, least = grown
                hours = [(total + HOUR // 2) // HOUR / 1000 for total in (own, borrowed, own + borrowed, least)]
                lines.append(Line(name, new[name].path.count("/") - 2, each, units[each], *hours))
    return Report(days, by_importance(units), lines)
