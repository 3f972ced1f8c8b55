"""Each quota's demand against its min, within the reader's scope."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity, Role
from koordui.cluster.models import Cluster
from koordui.core.quantity import UNIT
from koordui.core.units import whole_unit
from koordui.usage.demand.history import first_day
from koordui.usage.demand.records import Summary, grain_of, parent_path, unpack
from koordui.usage.models import DemandSummary
from koordui.usage.quota_totals import hours
from koordui.usage.resources import by_importance, unit_of
from koordui.usage.running_totals import DAY, to_datetime
from noderesources.engine.cards import CARDS
from quotas.engine.records import BUILT_IN, ROOT


class DemandRow(Struct, gc=False):
    """`serializers.DemandSerializer` explains the fields. A figure is None if no demand was recorded."""

    quota: str
    parent: str
    is_parent: bool
    lends: bool
    min: float
    recorded_hours: int
    typical: float | None = None
    busy: float | None = None
    peak: float | None = None
    idle: float | None = None
    unlent: float | None = None
    held_back_hours: float | None = None
    cannot_start: float | None = None
    cannot_start_hours: float | None = None


class Ranking(Struct):
    resource: str
    unit: str
    days: int
    start: datetime | None
    end: datetime | None
    resources: list[str]
    rows: list[DemandRow]
    generated_until: datetime | None


def _unit(resource: str) -> int:
    return UNIT if resource == CARDS else whole_unit(resource)


def in_units(amount: int, resource: str) -> float:
    """In cores, GiB or cards."""
    return round(amount / _unit(resource), 3)


def row_of(summary: Summary, resource: str, parent: str, is_parent: bool) -> DemandRow:
    name, totals = QuotaIdentity.name_in(summary.path.split("/")[-2]), summary.totals
    unit = _unit(resource) / grain_of(resource)
    known = name, parent, is_parent, summary.lends, round(summary.min / unit, 3), summary.hours
    if not summary.hours:
        return DemandRow(*known)
    typical, busy, peak, idle, stuck = (
        round(amount / unit, 3)
        for amount in (summary.typical, summary.busy, totals.peak, summary.idle, totals.stuck_peak)
    )
    times = hours(totals.held_back_minutes), stuck, hours(totals.stuck_minutes)
    return DemandRow(*known, typical, busy, peak, idle, 0 if summary.lends else idle, *times)


def ranking(access: Access, cluster: Cluster, resource: str, days: int) -> Ranking:
    """The rows are in no order. With no `resource`, it is for the first that the reader's quotas have."""
    granted = None if access.has(Role.VIEWER, cluster) else access.subtree_keys(Role.VIEWER, cluster)
    stored = DemandSummary.objects.filter(cluster=cluster, period=days)

    def visible(name: str) -> Iterator[tuple[Summary, list[str]]]:
        for data in stored.filter(resource=name).values_list("data", flat=True):
            for summary in unpack(data, list[Summary]):
                keys = summary.path.split("/")[1:-1]
                if keys[-1] not in BUILT_IN and (granted is None or not granted.isdisjoint(keys)):
                    yield summary, keys

    names = by_importance(stored.values_list("resource", flat=True).distinct())
    resources = [name for name in names if next(visible(name), None)]
    resource = resource or next(iter(resources), "cpu")
    found = list(visible(resource)) if resource in resources else []
    parents, rows = {parent_path(summary.path) for summary, _ in found}, []
    for summary, keys in found:
        is_hidden = granted is not None and granted.isdisjoint(keys[:-1])
        parent = "" if is_hidden else QuotaIdentity.name_in(keys[-2]) if len(keys) > 1 else ROOT
        rows.append(row_of(summary, resource, parent, summary.path in parents))
    until = stored.order_by("until").values_list("until", flat=True).last() if rows else None
    start, end = (None, None) if until is None else (to_datetime(first_day(until, days) * DAY), to_datetime(until))
    return Ranking(resource, unit_of(resource), days, start, end, resources, rows, cluster.generated_after(start))
