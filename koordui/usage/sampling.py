"""Takes samples, and thins out the old ones."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from itertools import pairwise

from django.db import IntegrityError, transaction

from koordui.cluster.models import Cluster
from koordui.core.units import scaled
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from koordui.usage import calendars, quota_totals, running_totals
from koordui.usage.demand.readings import identity_keys
from koordui.usage.models import InheritedLabels, PriceList, QuotaVersion, ResourceTotals, Sample, SampleShard
from koordui.usage.quota_levels import NO_QUOTA, quota_levels
from koordui.usage.quota_totals import TotalsByVersion
from koordui.usage.resources import is_model
from koordui.usage.running_totals import BOUNDARY, DAY, HOUR, TIERS, Levels, Shard
from noderesources.models import ClusterCapacity

CAPACITY = "/"
"""The key of the cluster's own series. Its measures are requested, used, allocatable, and 1 while usage is measured.
A quota's series has the key of its `QuotaIdentity`. Its measures are usage up to min and above it, runtime and min."""


def levels(cluster: Cluster) -> dict[str, Levels]:
    """The current values of every series. A quota's usage here is that of its own pods, without its descendants."""
    keys = identity_keys(cluster)
    found = {CAPACITY: _capacity(cluster), **quota_levels(cluster, keys)}
    # If a new quota took over a name in the meantime, its usage may be under the old quota's key, so read again.
    return found if keys.items() <= identity_keys(cluster).items() else levels(cluster)


def _capacity(cluster: Cluster) -> Levels:
    capacity = ClusterCapacity.objects.totals(cluster).offered()
    parts = (capacity.requested, capacity.used, capacity.allocatable)
    totals = {}
    for resource in capacity.allocatable:
        requested, in_use, allocatable = (scaled(part.get(resource, 0), resource) for part in parts)
        if requested or in_use or allocatable:
            totals[resource] = [requested, in_use, allocatable, 1 if in_use else 0]
    return Levels("", totals)


def latest(cluster: Cluster) -> Sample | None:
    return Sample.objects.filter(cluster=cluster, has_quota_totals=True).order_by("minute").last()


def store(cluster: Cluster, minute: int, current: Mapping[str, Levels]) -> None:
    """Stores a sample, unless there already is one for this minute or a later one."""
    previous = latest(cluster)
    if previous and previous.minute >= minute:
        return
    minutes = running_totals.counted_minutes(previous.minute, minute) if previous else 0
    series = running_totals.advance(previous.series() if previous else {}, _with_descendants(current), minute, minutes)
    compressed = _compressed_shards(series)
    totals = _QuotaTotals(cluster, previous, current, minutes)
    # Another worker may be taking the same sample, or the next one.
    with suppress(IntegrityError), transaction.atomic():
        Cluster.objects.select_for_update(no_key=True).get(pk=cluster.pk)
        if latest(cluster) != previous:
            return
        Sample.objects.filter(cluster=cluster, has_quota_totals=False).delete()
        sampled_minutes = minutes + (previous.sampled_minutes if previous else 0)
        sample = Sample.objects.create(
            cluster=cluster, minute=minute, sampled_minutes=sampled_minutes, has_quota_totals=True
        )
        SampleShard.objects.bulk_create(
            SampleShard(sample=sample, shard=number, data=data) for number, data in compressed.items()
        )
        totals.save(sample)
        if previous:
            tier = running_totals.tier_of(previous.minute, minute)
            Sample.objects.filter(pk=previous.pk).update(tier=tier, next_minute=minute)
    _thin(cluster, minute)


def kept_minutes(first: int, now: int) -> list[int]:
    """The samples from `first` on that thinning would have left by now, if months began only on whole hours."""
    minutes = {first}
    for step, lifetime in TIERS.items():
        minutes.update(range(now - now % step, max(first, now - lifetime - 1), -step))
    hours = range(now - now % HOUR, first, -HOUR)
    return sorted(minutes.union(minute for minute in hours if calendars.has_boundary(minute, minute + 1, UTC)))


def backfill(cluster: Cluster, samples: Sequence[tuple[int, Mapping[str, Levels]]]) -> None:
    """Replaces all history with generated samples, as if those in between had been thinned out.

    Each has its minute, and the average levels since the one before. All must have the same quotas and labels.
    """
    (first, start), last = samples[0], samples[-1][0]
    with transaction.atomic():
        Cluster.objects.select_for_update(no_key=True).get(pk=cluster.pk)
        for model in (Sample, QuotaVersion):
            model.objects.filter(cluster=cluster).delete()
        versions = {
            key: QuotaVersion.objects.create(
                cluster=cluster, path=quota.path, labels=_labels(quota, start), first_minute=first
            ).pk
            for key, quota in start.items()
            if key != CAPACITY
        }
        rows = Sample.objects.bulk_create(
            Sample(
                cluster=cluster,
                minute=minute,
                sampled_minutes=minute - first,
                tier=running_totals.tier_of(minute, minute + 1),
                next_minute=minute + 1 if minute < last else None,
                has_quota_totals=True,
            )
            for minute, _ in samples
        )
        series, totals, previous = Shard(), dict[str, TotalsByVersion](), first
        for row, (minute, current) in zip(rows, samples, strict=True):
            series = running_totals.advance(series, _with_descendants(current), minute, minute - previous)
            _advance_totals(totals, {pk: current[key] for key, pk in versions.items()}, minute - previous)
            shards = ((row.pk, *shard) for shard in _compressed_shards(series).items())
            upsert(SampleShard, ("sample_id", "shard"), ("data",), shards)
            _save_totals(row.pk, totals)
            previous = minute


def _compressed_shards(series: Shard) -> dict[int, bytes]:
    shards: dict[int, Shard] = defaultdict(dict)
    for key in series:
        shards[running_totals.shard_of(key)][key] = series[key]
    return {number: running_totals.compress(shard) for number, shard in shards.items()}


def _with_descendants(current: Mapping[str, Levels]) -> dict[str, Levels]:
    """The levels of the charts, in which a quota's own and borrowed usage include those of its descendants."""
    found = {
        key: {resource: list(measures) for resource, measures in quota.values.items() if not is_model(resource)}
        for key, quota in current.items()
        if key != NO_QUOTA
    }
    for key in found:
        ancestors = [found[ancestor] for ancestor in current[key].path.split("/")[1:-2] if ancestor in found]
        for resource, (own, borrowed, *_) in current[key].values.items():
            for values in ancestors if (own or borrowed) and not is_model(resource) else ():
                measures = values.setdefault(resource, [0, 0, 0, 0])
                measures[0] += own
                measures[1] += borrowed
    return {key: Levels(current[key].path, values) for key, values in found.items()}


class _QuotaTotals:
    """The next sample's `ResourceTotals`. All that needs no new id is computed before the transaction."""

    def __init__(self, cluster: Cluster, previous: Sample | None, current: Mapping[str, Levels], minutes: int) -> None:
        self.cluster, self.previous, self.minutes = cluster, previous, minutes
        self.new = {(quota.path, _labels(quota, current)): quota for key, quota in current.items() if key != CAPACITY}
        self.totals = ResourceTotals.objects.filter(sample=previous).by_resource() if previous else {}
        self.ended: list[tuple[object, ...]] = []
        lasting = {}
        versions = QuotaVersion.objects.filter(cluster=cluster, last_minute=None)
        for pk, path, labels, first in versions.values_list("pk", "path", "labels", "first_minute") if previous else ():
            if quota := self.new.pop((path, labels), None):
                lasting[pk] = quota
            else:
                final = {resource: totals.pop(pk) for resource, totals in self.totals.items() if pk in totals}
                self.ended.append((pk, cluster.pk, path, labels, first, previous and previous.minute, to_json(final)))
        _advance_totals(self.totals, lasting, minutes)

    def save(self, sample: Sample) -> None:
        if not self.previous:
            QuotaVersion.objects.filter(cluster=self.cluster).delete()
        columns = ("cluster_id", "path", "labels", "first_minute", "last_minute", "final")
        upsert(QuotaVersion, ("id",), columns, self.ended)
        created = QuotaVersion.objects.bulk_create(
            QuotaVersion(cluster=self.cluster, path=path, labels=labels, first_minute=sample.minute - self.minutes)
            for path, labels in self.new
        )
        begun = {version.pk: self.new[version.path, version.labels] for version in created}
        _advance_totals(self.totals, begun, self.minutes)
        _save_totals(sample.pk, self.totals)


def _advance_totals(totals: dict[str, TotalsByVersion], quotas: Mapping[int, Levels], minutes: int) -> None:
    by_resource: dict[str, dict[int, tuple[float, ...]]] = defaultdict(dict)
    for pk, quota in quotas.items():
        for resource, (own, borrowed, _, minimum) in quota.values.items():
            by_resource[resource][pk] = own, borrowed, minimum
    for resource, values in by_resource.items():
        totals[resource] = quota_totals.advance(totals.get(resource, {}), values, minutes)


def _labels(quota: Levels, current: Mapping[str, Levels]) -> str:
    """A label with an empty value counts as not set."""
    labels: InheritedLabels = {}
    for key in filter(current.__contains__, quota.path.split("/")[1:-1]):
        labels |= {label: (value, key) for label, value in current[key].labels.items() if value}
    return to_json(dict(sorted(labels.items())))


def _save_totals(sample: int, totals: Mapping[str, TotalsByVersion]) -> None:
    rows = ((sample, name, quota_totals.compress(by_version)) for name, by_version in totals.items() if by_version)
    upsert(ResourceTotals, ("sample_id", "resource"), ("data",), rows)


def _thin(cluster: Cluster, now: int) -> None:
    samples = Sample.objects.filter(cluster=cluster)
    # Of the samples that are too old for every tier, the newest is kept, because later ones are measured from it.
    if base := samples.filter(tier=DAY, minute__lt=now - TIERS[DAY]).order_by("minute").last():
        samples.filter(minute__lt=base.minute).delete()
        QuotaVersion.objects.filter(cluster=cluster, last_minute__lte=base.minute).delete()
    zone, expired = PriceList.of(cluster).zone, []
    # The first sample stays too, since it says when the history begins.
    rows = samples.order_by("minute").values_list("pk", "minute", "tier")[1:]
    for (pk, minute, tier), (_, following, _) in pairwise(rows):
        if tier not in (BOUNDARY, DAY) and minute < now - TIERS[tier]:
            if calendars.has_boundary(minute, following, zone):
                _keep_as_boundary(pk)
            else:
                expired.append(pk)
    for batch in batches(expired):
        samples.filter(pk__in=batch).delete()


def _keep_as_boundary(sample: int) -> None:
    """Drops all that a statement does not read, which is most of the sample."""
    rows = ResourceTotals.objects.filter(sample=sample)
    totals = {resource: quota_totals.without_mins(by_version) for resource, by_version in rows.by_resource().items()}
    with transaction.atomic():
        if Sample.objects.filter(pk=sample).with_series().update(tier=BOUNDARY):
            SampleShard.objects.filter(sample=sample).delete()
            rows.delete()
            _save_totals(sample, totals)
