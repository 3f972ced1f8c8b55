"""Stores demand. `records` explains what is kept."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from django.db import transaction

from koordui.cluster.models import Cluster
from koordui.db.bulk import upsert
from koordui.usage.demand import records
from koordui.usage.demand.records import HOURS_A_DAY, PERIODS, TOP, Day, Hour, QuotaDay, Readings, Totals, pack, unpack
from koordui.usage.models import DemandDay, DemandHour, DemandSummary
from koordui.usage.running_totals import DAY, HOUR, counted_minutes
from noderesources.engine.cards import GPU_ALIASES

_Days = dict[tuple[str, int, int], Day]
"""By resource, shard and day."""
_Limits = dict[tuple[str, int], dict[str, tuple[int, bool]]]
"""Each quota's min and whether it lends, by resource and shard and then by path."""

SUMMARIES_A_SAMPLE = 1000
"""After the hour, a sample renews about this many, so that it keeps no other work of its worker waiting."""


def first_day(minute: int, period: int) -> int:
    """A period has that many whole days in UTC, and today so far."""
    return minute // DAY - period


def store(cluster: Cluster, minute: int, readings: Readings) -> None:
    """Stores a sample, unless there already is one for this minute or a later one."""
    rows = DemandHour.objects.filter(cluster=cluster)
    previous, data = rows.values_list("minute", "data").first() or (None, b"")
    if previous is not None and previous >= minute:
        return
    hour, days, is_new = unpack(data, Hour) if data else {}, [], previous is None or previous // HOUR != minute // HOUR
    known = _limits(hour)
    if is_new and previous is not None:
        hour, days = {}, _packed(cluster, _with_hour(cluster, previous // HOUR, hour))
    records.advance(hour, readings, minute, 0 if previous is None else counted_minutes(previous, minute))
    data = pack(hour)
    with transaction.atomic():
        # Another worker may be taking the same sample, or the next one.
        Cluster.objects.select_for_update(no_key=True).get(pk=cluster.pk)
        if rows.values_list("minute", flat=True).first() != previous:
            return
        upsert(DemandHour, ("cluster_id",), ("minute", "data"), [(cluster.pk, minute, data)])
        _save_days(days)
    if is_new:
        DemandDay.objects.filter(cluster=cluster, day__lt=first_day(minute, max(PERIODS))).delete()
    limits = _limits(hour)
    _summarize(cluster, minute, limits, _due(cluster, minute, known, limits))


def backfill(cluster: Cluster, hours: Iterable[tuple[int, Readings]]) -> None:
    """Replaces all history with generated hours, which are counted from the epoch and have one sample each."""
    days: _Days = defaultdict(dict)
    latest: tuple[int, Readings] | None = None
    for latest in hours:
        for resource, by_path in latest[1].items():
            for path, reading in by_path.items():
                (totals := Totals()).count(reading, HOUR)
                day = days[resource, records.shard_of(path), latest[0] // HOURS_A_DAY]
                records.add_hour(day, path, latest[0], totals, reading)
    with transaction.atomic():
        for model in (DemandHour, DemandDay, DemandSummary):
            model.objects.filter(cluster=cluster).delete()
        _save_days(_packed(cluster, days))
    if latest:
        minute, hour = (latest[0] + 1) * HOUR, Hour()
        records.advance(hour, latest[1], minute, 0)
        _summarize(cluster, minute, limits := _limits(hour), limits)


def _with_hour(cluster: Cluster, number: int, hour: Hour) -> _Days:
    today = number // HOURS_A_DAY
    rows = DemandDay.objects.filter(cluster=cluster, day=today).values_list("resource", "shard", "data")
    days = {(resource, shard, today): unpack(data, Day) for resource, shard, data in rows}
    for resource, quotas in hour.items():
        for path, quota in quotas.items():
            day = days.setdefault((resource, records.shard_of(path), today), {})
            records.add_hour(day, path, number, quota.totals, quota.moment)
    return days


def _packed(cluster: Cluster, days: _Days) -> list[tuple[object, ...]]:
    return [(cluster.pk, *key, pack(day)) for key, day in days.items()]


def _save_days(rows: list[tuple[object, ...]]) -> None:
    upsert(DemandDay, ("cluster_id", "resource", "shard", "day"), ("data",), rows)


def read(cluster: Cluster, resource: str, paths: Collection[str], since: int) -> dict[str, dict[int, QuotaDay]]:
    """The days of these quotas from the day `since` on, by path and day. It is quick for siblings."""
    found: dict[str, dict[int, QuotaDay]] = {path: {} for path in paths}
    shards = set(map(records.shard_of, paths))
    rows = DemandDay.objects.filter(cluster=cluster, resource=resource, shard__in=shards, day__gte=since)
    for number, data in rows.values_list("day", "data"):
        for path, quota in unpack(data, Day).items():
            if path in found:
                found[path][number] = quota
    return found


def _limits(hour: Hour) -> _Limits:
    found: _Limits = defaultdict(dict)
    for resource in hour.keys() - GPU_ALIASES:
        for path, quota in hour[resource].items():
            if quota.limits and path != TOP:
                found[resource, records.shard_of(path)][path] = quota.limits
    return dict(found)


def _due(cluster: Cluster, minute: int, known: _Limits, limits: _Limits) -> set[tuple[str, int]]:
    """The resources and shards whose quotas have changed, and some of those that lack the last hour."""
    rows = DemandSummary.objects.filter(cluster=cluster).values_list("resource", "shard", "until")
    ends = {(resource, shard): until for resource, shard, until in rows}
    due = {key for key in ends.keys() | limits.keys() if key not in limits or limits[key] != known.get(key)}
    left = SUMMARIES_A_SAMPLE
    for until, key in sorted((ends.get(key, 0), key) for key in limits.keys() - due):
        if left > 0 and until < minute // HOUR * HOUR:
            due.add(key)
            left -= len(limits[key])
    return due


def _summarize(cluster: Cluster, minute: int, limits: _Limits, due: Iterable[tuple[str, int]]) -> None:
    """Reading every hour of 5,000 quotas takes seconds, so a page reads these summaries instead."""
    for resource, shard in due:
        if not (quotas := limits.get((resource, shard))):
            DemandSummary.objects.filter(cluster=cluster, resource=resource, shard=shard).delete()
            continue
        history, rows = read(cluster, resource, quotas, first_day(minute, max(PERIODS))), []
        for period in PERIODS:
            since = first_day(minute, period)
            summaries = [
                records.summarize(path, *quotas[path], [day for number, day in days.items() if number >= since])
                for path, days in history.items()
            ]
            rows.append((cluster.pk, resource, period, shard, minute // HOUR * HOUR, pack(summaries)))
        upsert(DemandSummary, ("cluster_id", "resource", "period", "shard"), ("until", "data"), rows)
