"""The averages of one series over time, for a chart."""

from collections.abc import Container
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.usage import running_totals
from koordui.usage.models import Sample, SampleShard
from koordui.usage.resources import by_importance
from koordui.usage.running_totals import DAY, HOUR, Series, current_minute, to_datetime
from koordui.usage.sampling import CAPACITY


class TimeSpan(NamedTuple):
    minutes: int
    step: int
    """The minutes that each point covers."""


SPANS = {
    "1h": TimeSpan(HOUR, 1),
    "24h": TimeSpan(DAY, 10),
    "7d": TimeSpan(7 * DAY, HOUR),
    "30d": TimeSpan(30 * DAY, DAY),
    "90d": TimeSpan(90 * DAY, DAY),
    "400d": TimeSpan(400 * DAY, DAY),
}


class TimelinePoint(Struct):
    start: datetime
    end: datetime
    coverage: float
    """The share of the interval that was sampled."""
    averages: list[float | None] | None
    """The average of each measure over the sampled time, or None in a gap. A single measure can be missing too."""

    def average(self, index: int) -> float | None:
        return self.averages[index] if self.averages else None


class Timeline(Struct):
    resource: str
    resources: list[str]
    """All the resources that the series has."""
    points: list[TimelinePoint]
    generated_until: datetime | None


def timeline(
    access: Access, cluster: Cluster, key: str, resource: str, span: TimeSpan, limited: Container[str] = ()
) -> Timeline:
    """If the series with this key does not have the `resource`, the timeline shows the first one that it has.

    A quota has a runtime only for the resources that are `limited` by its max.
    A user with a role on a subtree gets no averages for the time before the quota moved into that subtree.
    """
    now = current_minute()
    edges = [*range((now - span.minutes) // span.step * span.step, now, span.step), now]
    samples = Sample.objects.with_series().as_of(cluster, edges)
    shards = SampleShard.objects.filter(
        sample__in={sample.pk for sample in samples}, shard=running_totals.shard_of(key)
    )
    series: dict[int | None, Series | None] = {
        pk: running_totals.decompress(bytes(data)).get(key) for pk, data in shards.values_list("sample", "data")
    }
    newest = series.get(samples[-1].pk)
    resources = by_importance(newest.totals) if newest else []
    resource = resource if resource in resources or not resources else resources[0]
    hidden = set()
    if not access.has(Role.VIEWER, cluster):
        granted = access.subtree_keys(Role.VIEWER, cluster)
        hidden = {pk for pk, found in series.items() if found and granted.isdisjoint(found.path.split("/"))}
    points = []
    for (start, first), (end, last) in pairwise(zip(edges, samples, strict=True)):
        minutes = last.sampled_minutes - first.sampled_minutes
        growth = running_totals.growth(series.get(first.pk), series.get(last.pk), resource)
        shown = hidden.isdisjoint((first.pk, last.pk))
        averages = _averages(key, growth, minutes, resource in limited) if minutes and growth and shown else None
        coverage = round(min(minutes / (end - start), 1), 3)
        points.append(TimelinePoint(to_datetime(start), to_datetime(end), coverage, averages))
    return Timeline(resource, resources, points, cluster.generated_after(points[0].start))


def _averages(key: str, growth: list[int], minutes: int, is_limited: bool) -> list[float | None]:
    divisor = minutes * 1000
    if key != CAPACITY:
        own, borrowed, runtime, minimum = (round(total / divisor, 3) for total in growth)
        return [own, borrowed, runtime if runtime or is_limited else None, minimum]
    # Samples from release 0.1.0 do not say how long usage was measured, so they count as measured throughout.
    requested, used, allocatable, measured = [*growth, divisor][:4]
    return [
        round(requested / divisor, 3),
        round(used / measured, 3) if used and measured else None,
        round(allocatable / divisor, 3),
    ]
