"""The usage report: the resource-hours of every quota over a period."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime
from itertools import pairwise

from django.http import StreamingHttpResponse
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.cluster.models import Cluster
from koordui.usage import quota_totals
from koordui.usage.calendars import midnight
from koordui.usage.models import Sample
from koordui.usage.periods import Path, Period, parent_name, parents_first, quota_name
from koordui.usage.quota_totals import TotalsByVersion, hours, microhours
from koordui.usage.resources import by_importance, is_model, unit_of
from koordui.usage.running_totals import DAY, HOUR, current_minute, to_datetime
from koordui.web.downloads import csv_download


class UsageRow(Struct, gc=False):
    """The resource-hours of one resource in one quota, including its descendants, while it had this place."""

    quota: str
    parent: str
    depth: int
    resource: str
    unit: str
    own: float
    borrowed: float
    used: float
    direct: float
    """The part of `used` that the quota's own pods held."""
    min: float
    deleted: bool
    """The quota no longer exists, and another may have its name."""
    moved: bool


class DayCoverage(Struct):
    date: date
    hours: float
    sampled_hours: float


class UsageReport(Struct):
    start: date
    end: date
    hours: float
    sampled_hours: float
    days: list[DayCoverage]
    resources: list[str]
    rows: list[UsageRow]
    migrated_until: datetime | None
    """Up to then, the history is from a release that counted only the resources in a quota's max."""
    generated_until: datetime | None

    @property
    def gaps(self) -> list[DayCoverage]:
        # The sample of the current minute may not have been taken yet.
        return [day for day in self.days if day.hours - day.sampled_hours > 1.5 / HOUR]

    def csv_download(self, cluster: Cluster) -> StreamingHttpResponse:
        header = ["start", "end", "period_hours", "sampled_hours", "quota", "resource", "unit"]
        header += ["own_hours", "borrowed_hours", "used_hours", "min_hours", "deleted"]
        header += ["parent", "direct_hours", "moved", "generated"]
        period = [self.start, self.end, self.hours, self.sampled_hours]
        rows = (
            [
                *(*period, row.quota, row.resource, row.unit, row.own, row.borrowed, row.used, row.min, row.deleted),
                *(row.parent, row.direct, row.moved, bool(self.generated_until)),
            ]
            for row in self.rows
        )
        return csv_download(f"usage-{cluster.name}-{self.start}-{self.end}.csv", header, rows)


def report(access: Access, cluster: Cluster, start: date, end: date, resource: str = "") -> UsageReport:
    """Covers whole days in UTC, including `start` and `end`, for one resource or all of them. Parents come first."""
    first_midnight, now = midnight(start, UTC), current_minute()
    edges = [min(edge, now) for edge in range(first_midnight, midnight(end, UTC) + DAY + 1, DAY)]
    samples = Sample.objects.with_series().as_of(cluster, edges)
    days = [
        DayCoverage(to_datetime(begins).date(), hours(ends - begins), hours(after.sampled_minutes - sampled))
        for (begins, (_, _, sampled, _)), (ends, after) in pairwise(zip(edges, samples, strict=True))
        if begins < now
    ]
    first, last = samples[0], samples[-1]
    period = Period(access, cluster, first, last)
    ends = {name: period.totals(last, name) for name in period.resources} if last.minute > first_midnight else {}
    resources = by_importance(name for name in ends if ends[name])
    rows: dict[Path, list[UsageRow]] = defaultdict(list)
    for name in sorted(name for name in resources if (name == resource if resource else not is_model(name))):
        for path, row in _rows(period, name, quota_totals.growth(period.totals(first, name), ends[name])):
            rows[path].append(row)
    coverage = hours(edges[-1] - edges[0]), hours(last.sampled_minutes - first.sampled_minutes)
    ordered = [row for path in parents_first(rows) for row in rows[path]]
    generated_until = cluster.generated_after(to_datetime(first_midnight))
    return UsageReport(start, end, *coverage, days, resources, ordered, period.migrated_until, generated_until)


class _Sums(Struct, gc=False):
    depth: int = 0
    own: int = 0
    borrowed: int = 0
    direct: int = 0
    min: int = 0


def _rows(period: Period, resource: str, growth: TotalsByVersion) -> Iterator[tuple[Path, UsageRow]]:
    sums: dict[Path, _Sums] = defaultdict(_Sums)
    for pk, measures in growth.items():
        version, (own, borrowed, minimum) = period.versions[pk], map(microhours, measures)
        sums[version.path].direct += own + borrowed
        sums[version.path].min += minimum
        for length in range(1, len(version.path) + 1):
            above = sums[version.path[:length]]
            above.depth = version.hidden_ancestors + length - 1
            above.own += own
            above.borrowed += borrowed
    unit = unit_of(resource)
    for path, total in sums.items():
        row = UsageRow(
            quota=quota_name(path),
            parent=parent_name(path),
            depth=total.depth,
            resource=resource,
            unit=unit,
            own=total.own / 10**6,
            borrowed=total.borrowed / 10**6,
            used=(total.own + total.borrowed) / 10**6,
            direct=total.direct / 10**6,
            min=total.min / 10**6,
            deleted=period.is_deleted(path),
            moved=period.has_moved(path),
        )
        yield path, row
