"""The usage report: the resource-hours of every quota over a period."""

from datetime import date
from itertools import pairwise

from django.http import StreamingHttpResponse
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity, Role
from koordui.cluster.models import Cluster
from koordui.core.units import by_importance, unit_of
from koordui.usage import running_totals
from koordui.usage.models import Sample
from koordui.usage.running_totals import DAY, HOUR, current_minute, to_datetime
from koordui.usage.sampling import CAPACITY
from koordui.web.downloads import csv_download


class UsageRow(Struct, gc=False):
    """The resource-hours of one resource in one quota, including its descendants."""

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


class DayCoverage(Struct):
    date: date
    hours: float
    sampled_hours: float


class UsageReport(Struct):
    start: date
    end: date
    days: list[DayCoverage]
    resources: list[str]
    rows: list[UsageRow]

    @property
    def hours(self) -> float:
        return round(sum(day.hours for day in self.days), 2)

    @property
    def sampled_hours(self) -> float:
        return round(sum(day.sampled_hours for day in self.days), 2)

    @property
    def gaps(self) -> list[DayCoverage]:
        # The sample of the current minute may not have been taken yet.
        return [day for day in self.days if day.hours - day.sampled_hours > 1.5 / HOUR]

    def csv_download(self, cluster: Cluster) -> StreamingHttpResponse:
        header = ["start", "end", "period_hours", "sampled_hours", "quota", "resource", "unit"]
        header += ["own_hours", "borrowed_hours", "used_hours", "min_hours", "deleted"]
        period = [self.start, self.end, self.hours, self.sampled_hours]
        rows = (
            [*period, row.quota, row.resource, row.unit, row.own, row.borrowed, row.used, row.min, row.deleted]
            for row in self.rows
        )
        return csv_download(f"usage-{cluster.name}-{self.start}-{self.end}.csv", header, rows)


def report(access: Access, cluster: Cluster, start: date, end: date, resource: str = "") -> UsageReport:
    """Covers whole days in UTC, including `start` and `end`, for one resource or all of them. Parents come first."""
    first_midnight, last_midnight = ((day - date(1970, 1, 1)).days * DAY for day in (start, end))
    now = current_minute()
    edges = [min(edge, now) for edge in range(first_midnight, last_midnight + DAY + 1, DAY)]
    samples = Sample.objects.as_of(cluster, edges)
    days = []
    for (begins, before), (ends, after) in pairwise(zip(edges, samples, strict=True)):
        if begins < now:
            hours, sampled = (ends - begins) / HOUR, (after.sampled_minutes - before.sampled_minutes) / HOUR
            days.append(DayCoverage(to_datetime(begins).date(), round(hours, 3), round(sampled, 3)))
    old, new = samples[0].series(), samples[-1].series()
    new.pop(CAPACITY, None)
    sees_all, granted_keys = access.has(Role.VIEWER, cluster), access.subtree_keys(Role.VIEWER, cluster)
    visible = sorted(
        (series.path.split("/"), key)
        for key, series in new.items()
        if series.last_minute > first_midnight and (sees_all or not granted_keys.isdisjoint(series.path.split("/")))
    )
    ended = QuotaIdentity.objects.filter(cluster=cluster).exclude(current=True, deleted=None)
    deleted = set(ended.values_list("key", flat=True))
    units = {name: unit_of(name) for name in {name for _, key in visible for name in new[key].totals}}
    rows = []
    for _, key in visible:
        quota, depth = QuotaIdentity.name_in(key), new[key].path.count("/") - 2
        for name in [resource] if resource else sorted(new[key].totals):
            if growth := running_totals.growth(old.get(key), new[key], name):
                own, borrowed, _, minimum = growth
                totals = _hours(own), _hours(borrowed), _hours(own + borrowed), _hours(minimum)
                rows.append(UsageRow(quota, depth, name, units[name], *totals, key in deleted))
    return UsageReport(start, end, days, by_importance(units), rows)


def _hours(total: int) -> float:
    return (total + HOUR // 2) // HOUR / 1000
