"""The statement: what the pods of each quota cost in one calendar month.

Each `StatementLine` is rounded to the currency's smallest amount, and every other amount is a sum of lines. So the
total is the same however the lines are grouped, and a quota's amount is the same for everyone who may see it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, datetime, tzinfo
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

from django.http import StreamingHttpResponse
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity
from koordui.cluster.models import Cluster
from koordui.usage import prices, quota_totals
from koordui.usage.calendars import local_time, midnight, next_month
from koordui.usage.models import PriceList, Sample, SampleTime, as_of
from koordui.usage.periods import Path, Period, VisibleVersion, parent_name, parents_first, quota_name
from koordui.usage.quota_totals import UNIT_HOUR, hours, microhours
from koordui.usage.resources import by_importance, is_billed, split, unit_of
from koordui.usage.running_totals import DAY, MAX_STEP, current_minute
from koordui.web.downloads import csv_download

NO_VALUE = "(none)"
"""Stands for the value of a label that neither a quota nor its ancestors have. No label can have this value."""
LINE_FIELDS = (
    *("quota", "parent", "path", "label_value", "resource", "model", "unit", "start", "end"),
    *("own_hours", "borrowed_hours", "price", "borrowed_price", "amount"),
)


class Rate(Struct):
    """A resource or a GPU model during a part of the month in which its prices do not change."""

    resource: str
    start: int
    end: int
    price: Decimal | None
    borrowed_price: Decimal | None
    lines: list["StatementLine"] = []


class StatementLine(Struct, gc=False):
    """What the own pods of one version of a quota held at one rate. `own` and `borrowed` are `quota_totals`."""

    version: int
    own: int
    borrowed: int
    amount: Decimal | None


class Group(Struct, gc=False):
    """The lines of one quota, or of one value of the label."""

    name: str
    parent: str = ""
    depth: int = 0
    amount: Decimal | None = None
    """None if no line has a price."""
    amount_with_descendants: Decimal | None = None
    unpriced: bool = False
    deleted: bool = False
    moved: bool = False


class Boundary(Struct):
    """A moment for which no sample is kept, and the one at which the usage was divided instead."""

    wanted: datetime
    used: datetime


class Gap(Struct):
    """Somewhere between two samples, this many hours were not sampled."""

    start: datetime
    end: datetime
    missing_hours: float


class StatementQuery(Struct, frozen=True):
    month: date
    zone: tzinfo
    label: str = ""
    value: str = ""
    """Only the lines with this value of `label`."""
    quota: str = ""
    """Only the lines of this quota and its descendants."""


class Statement:
    def __init__(self, access: Access, cluster: Cluster, price_list: PriceList, query: StatementQuery) -> None:
        self.cluster, self.price_list, self.query = cluster, price_list, query
        self._times, now = Sample.objects.times(cluster), current_minute()
        self._start, month_end = midnight(query.month, query.zone), midnight(next_month(query.month), query.zone)
        # The sample of the current minute may not have been taken yet.
        newest = self._times[-1].minute if self._times and 0 <= now - self._times[-1].minute <= MAX_STEP else now
        self._end = max(min(month_end, newest), self._start)
        self.complete = self._end == month_end
        self._edges: dict[int, tuple[int, SampleTime]] = {}
        self._period = Period(access, cluster, self._sample(self._start), self._sample(self._end))
        self._values, self.labels = self._label_values()
        with localcontext(prec=80, rounding=ROUND_HALF_UP):
            resources = by_importance(filter(is_billed, self._period.resources))
            self.rates = [rate for resource in resources for rate in self._rates(resource) if rate.lines]

    def _sample(self, minute: int) -> SampleTime:
        return self._edge(minute)[1]

    def _used_minute(self, minute: int) -> int:
        return self._edge(minute)[0]

    def _edge(self, minute: int) -> tuple[int, SampleTime]:
        if minute not in self._edges:
            self._edges[minute] = _nearest_sample(self._times, minute)
        return self._edges[minute]

    def _label_values(self) -> tuple[dict[int, str], list[str]]:
        """The label's value for each version that the query selects, and all the labels that it could have named."""
        query, values, labels = self.query, {}, set[str]()
        known: dict[tuple[str, int], str] = {}
        for pk, version in self._period.versions.items():
            if (value := known.get(key := (version.stored_labels, version.hidden_ancestors))) is None:
                labels.update(own := version.labels)
                value = known[key] = own.get(query.label, NO_VALUE) if query.label else ""
            if query.value in ("", value) and (not query.quota or _is_below(version, query.quota)):
                values[pk] = value
        return values, sorted(labels)

    def _rates(self, resource: str) -> Iterator[Rate]:
        changes: dict[int, tuple[Decimal | None, Decimal | None]] = {self._start: (None, None)}
        for day, pair in prices.schedule(self.price_list.prices, resource).items():
            if (minute := midnight(day, self.price_list.zone)) < self._end:
                changes[max(minute, self._start)] = pair
        edges, step = [*changes, self._end], prices.smallest_amount(self.price_list.currency)
        totals = (self._period.totals(self._sample(edge), resource) for edge in edges)
        for (start, before), (end, after) in pairwise(zip(edges, totals, strict=True)):
            rate = Rate(resource, self._used_minute(start), self._used_minute(end), *changes[start])
            price, borrowed_price = changes[start]
            for pk, measures in quota_totals.growth(before, after).items():
                own, borrowed = measures[0], measures[1]
                if (own or borrowed) and pk in self._values:
                    amount = None
                    if price is not None and borrowed_price is not None:
                        amount = ((own * price + borrowed * borrowed_price) / UNIT_HOUR).quantize(step)
                    rate.lines.append(StatementLine(pk, own, borrowed, amount))
            yield rate

    def _time(self, minute: int) -> datetime:
        return local_time(minute, self.query.zone)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """All but the groups and the lines, as REST returns it."""
        start, end = self._used_minute(self._start), self._used_minute(self._end)
        migrated_until, generated_until = self._period.migrated_until, self.cluster.generated_after(self._time(start))
        resources = [self._resource_row(rate) for rate in self.rates]
        return {
            "month": f"{self.query.month:%Y-%m}",
            "time_zone": str(self.query.zone),
            "start": self._time(start),
            "end": self._time(end),
            "complete": self.complete,
            "hours": hours(end - start),
            "sampled_hours": hours(self._period.end.sampled_minutes - self._period.start.sampled_minutes),
            "gaps": list(self._gaps(start, end)),
            "boundaries": [
                Boundary(self._time(minute), self._time(used))
                for minute in sorted(self._edges)
                if (used := self._used_minute(minute)) != minute
            ],
            "migrated_until": migrated_until and migrated_until.astimezone(self.query.zone),
            "generated_until": generated_until and generated_until.astimezone(self.query.zone),
            "currency": self.price_list.currency,
            "total": _sum([row["amount"] for row in resources]),
            "unpriced": any(rate.price is None for rate in self.rates),
            "label": self.query.label,
            "labels": self.labels,
            "resources": resources,
        }

    def _gaps(self, start: int, end: int) -> Iterator[Gap]:
        points = {start: self._period.start.sampled_minutes}
        for sample in self._times:
            if start < sample.minute < end:
                points[sample.minute] = sample.sampled_minutes
            following = sample.next_minute
            if following and following - sample.minute > MAX_STEP and start < following < end:
                points[following] = sample.sampled_minutes
        points[end] = self._period.end.sampled_minutes
        gaps: list[list[int]] = []
        for (first, before), (last, after) in pairwise(sorted(points.items())):
            if (missing := last - first - (after - before)) > 0:
                if gaps and gaps[-1][1] == first:
                    gaps[-1][1:] = last, gaps[-1][2] + missing
                else:
                    gaps.append([first, last, missing])
        return (Gap(self._time(first), self._time(last), hours(missing)) for first, last, missing in gaps)

    def _resource_row(self, rate: Rate) -> dict[str, Any]:
        own, borrowed = sum(line.own for line in rate.lines), sum(line.borrowed for line in rate.lines)
        line = StatementLine(0, own, borrowed, _sum([line.amount for line in rate.lines]))
        return self._rate_fields(rate, line, rate.start, rate.end)

    def _rate_fields(self, rate: Rate, line: StatementLine, start: int, end: int) -> dict[str, Any]:
        resource, model = split(rate.resource)
        return {
            "resource": resource,
            "model": model,
            "unit": unit_of(rate.resource),
            "start": self._time(start),
            "end": self._time(end),
            "own_hours": microhours(line.own) / 10**6,
            "borrowed_hours": microhours(line.borrowed) / 10**6,
            "price": prices.as_text(rate.price),
            "borrowed_price": prices.as_text(rate.borrowed_price),
            "amount": line.amount,
        }

    @property
    def by_label(self) -> bool:
        """Whether the groups are the label's values. Within one value they are quotas."""
        return bool(self.query.label and not self.query.value)

    def groups(self) -> list[Group]:
        """Their `amount`s add up to the total."""
        amounts: dict[Any, list[Decimal | None]] = defaultdict(list)
        keys = self._values if self.by_label else {pk: self._period.versions[pk].path for pk in self._values}
        for rate in self.rates:
            for line in rate.lines:
                amounts[keys[line.version]].append(line.amount)
        if not self.by_label:
            return self._quota_groups(amounts)
        values = sorted(amounts, key=lambda value: (value == NO_VALUE, value))
        sums = ((value, _sum(amounts[value]), _has_unpriced(amounts[value])) for value in values)
        return [Group(value, "", 0, amount, amount, unpriced) for value, amount, unpriced in sums]

    def _quota_groups(self, amounts: dict[Path, list[Decimal | None]]) -> list[Group]:
        groups: dict[Path, Group] = {}
        for path in amounts:
            while path and path not in groups:
                moved, deleted = self._period.has_moved(path), self._period.is_deleted(path)
                own = amounts.get(path, ())
                amount = _sum(own)
                groups[path] = Group(
                    quota_name(path),
                    parent_name(path),
                    len(path) - 1,
                    amount,
                    amount,
                    _has_unpriced(own),
                    deleted,
                    moved,
                )
                path = path[:-1]
        paths = parents_first(groups)
        for path in reversed(paths):
            if parent := groups.get(path[:-1]):
                child = groups[path]
                parent.amount_with_descendants = _sum((parent.amount_with_descendants, child.amount_with_descendants))
                parent.unpriced |= child.unpriced
        return [groups[path] for path in paths]

    def lines(self) -> list[tuple[Rate, StatementLine]]:
        """By quota, with parents first. `line_fields` presents one."""
        by_path: dict[Path, list[tuple[Rate, StatementLine]]] = defaultdict(list)
        for rate in self.rates:
            for line in rate.lines:
                by_path[self._period.versions[line.version].path].append((rate, line))
        return [pair for path in parents_first(by_path) for pair in by_path[path]]

    def line_fields(self, rate: Rate, line: StatementLine) -> dict[str, Any]:
        """Those of `LINE_FIELDS`."""
        version = self._period.versions[line.version]
        start, end = max(rate.start, version.first_minute), min(rate.end, version.last_minute or rate.end)
        return {
            "quota": quota_name(version.path),
            "parent": parent_name(version.path),
            "path": "/".join(map(QuotaIdentity.name_in, version.path)),
            "label_value": self._values[line.version],
            **self._rate_fields(rate, line, start, end),
        }

    def csv_download(self) -> StreamingHttpResponse:
        """Has no subtotals, so the column ``amount`` adds up to the total."""
        summary = self.summary
        period = {name: summary[name] for name in ("month", "time_zone", "sampled_hours", "currency", "label")}
        period["period_hours"] = summary["hours"]
        header = ["month", "time_zone", "period_hours", "sampled_hours", "label", *LINE_FIELDS, "currency", "note"]

        def row(rate: Rate, line: StatementLine) -> list[object]:
            fields = period | self.line_fields(rate, line)
            is_generated = bool(self.cluster.generated_after(fields["start"]))
            fields |= {name: fields[name].isoformat() for name in ("start", "end")}
            fields |= {name: f"{fields[name]:.6f}" for name in ("own_hours", "borrowed_hours")}
            notes = {"unpriced": line.amount is None, "migrated": not self._period.versions[line.version].stored_labels}
            notes["generated"] = is_generated
            fields["note"] = " ".join(note for note, applies in notes.items() if applies)
            return [fields[name] for name in header]

        rows = (row(rate, line) for rate, line in self.lines())
        return csv_download(f"statement-{self.cluster.name}-{summary['month']}.csv", header, rows)


def _nearest_sample(times: Sequence[SampleTime], minute: int) -> tuple[int, SampleTime]:
    """The minute at which usage is really divided, and the sample that has the totals up to it."""
    sample = as_of(times, minute)
    following = sample.next_minute
    if following is None or (following - sample.minute > MAX_STEP and minute <= following):
        # Nothing was counted between the sample and the minute.
        return minute, sample
    # Of the later samples only a daily one will do, since the statement would change when another is thinned out.
    later = as_of(times, minute + -minute % DAY)
    if later.minute % DAY == 0 and 0 < later.minute - minute < minute - sample.minute:
        sample = later
    return sample.minute, sample


def _is_below(version: VisibleVersion, quota: str) -> bool:
    return quota in map(QuotaIdentity.name_in, version.path)


def _has_unpriced(amounts: Sequence[Decimal | None]) -> bool:
    return any(amount is None for amount in amounts)


def _sum(amounts: Sequence[Decimal | None]) -> Decimal | None:
    """None if nothing has a price, which is not the same as costing nothing."""
    priced = [amount for amount in amounts if amount is not None]
    return sum(priced[1:], priced[0]) if priced else None
