"""Takes samples, and thins out the old ones."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from django.db import IntegrityError, transaction
from django.db.models import Q

from koordui.accounts.access import quota_path
from koordui.accounts.models import QuotaIdentity
from koordui.cluster.models import Cluster
from koordui.core.units import scaled
from koordui.usage import running_totals
from koordui.usage.models import Sample, SampleShard
from koordui.usage.running_totals import Levels, Shard
from noderesources.models import ClusterCapacity
from quotas.models import Quota

CAPACITY = "/"
"""The key of the cluster's own series. Its measures are requested, used, allocatable, and 1 while usage is measured.
A quota's series has the key of its `QuotaIdentity`. Its measures are usage up to min and above it, runtime and min."""


def levels(cluster: Cluster) -> dict[str, Levels]:
    """The current values of every series."""
    capacity = ClusterCapacity.objects.totals(cluster).offered()
    parts = (capacity.requested, capacity.used, capacity.allocatable)
    totals = {}
    for resource in capacity.allocatable:
        requested, in_use, allocatable = (scaled(part.get(resource, 0), resource) for part in parts)
        if requested or in_use or allocatable:
            totals[resource] = [requested, in_use, allocatable, 1 if in_use else 0]
    found = {CAPACITY: Levels("", totals)}
    keys = _identity_keys(cluster)
    for name, path, status in Quota.objects.filter(cluster=cluster).values_list("name", "path", "status").iterator():
        values = {}
        for resource in status.quota.max:
            used, minimum = status.used.get(resource, 0), status.quota.min.get(resource, 0)
            amounts = min(used, minimum), max(used - minimum, 0), status.runtime.get(resource, 0), minimum
            values[resource] = [scaled(amount, resource) for amount in amounts]
        found[keys.get(name, name)] = Levels(quota_path(keys.get(part, part) for part in path.split("/")[1:-1]), values)
    # If a new quota took over a name in the meantime, its usage may be under the old quota's key, so read again.
    return found if keys.items() <= _identity_keys(cluster).items() else levels(cluster)


def _identity_keys(cluster: Cluster) -> dict[str, str]:
    return dict(QuotaIdentity.objects.filter(cluster=cluster, current=True).values_list("name", "key"))


def latest(cluster: Cluster) -> Sample | None:
    return Sample.objects.filter(cluster=cluster).order_by("minute").last()


def store(cluster: Cluster, minute: int, current: Mapping[str, Levels]) -> None:
    """Stores a sample, unless there already is one for this minute or a later one."""
    previous = latest(cluster)
    if previous and previous.minute >= minute:
        return
    minutes = running_totals.counted_minutes(previous.minute, minute) if previous else 0
    shards: dict[int, Shard] = defaultdict(dict)
    for name, series in running_totals.advance(previous.series() if previous else {}, current, minute, minutes).items():
        shards[running_totals.shard_of(name)][name] = series
    compressed = {number: running_totals.compress(shard) for number, shard in shards.items()}
    # Another worker may be taking the same sample.
    with suppress(IntegrityError), transaction.atomic():
        sampled_minutes = minutes + (previous.sampled_minutes if previous else 0)
        sample = Sample.objects.create(cluster=cluster, minute=minute, sampled_minutes=sampled_minutes)
        SampleShard.objects.bulk_create(
            SampleShard(sample=sample, shard=number, data=data) for number, data in compressed.items()
        )
        if previous:
            Sample.objects.filter(pk=previous.pk).update(tier=running_totals.tier_of(previous.minute, minute))
    _thin(cluster, minute)


def _thin(cluster: Cluster, minute: int) -> None:
    tiers = (Q(tier=step, minute__lt=minute - kept) for step, kept in running_totals.TIERS.items())
    expired = Q(*tiers, _connector=Q.OR)
    # Of the samples that are too old for every tier, the newest is kept, because later ones are measured from it.
    too_old = Sample.objects.filter(cluster=cluster, minute__lt=minute - running_totals.TIERS[running_totals.DAY])
    base = too_old.order_by("-minute").values("pk")[:1]
    Sample.objects.filter(expired, cluster=cluster).exclude(pk__in=base).delete()
