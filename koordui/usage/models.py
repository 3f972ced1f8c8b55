"""The stored samples, which `running_totals` and `quota_totals` explain, and the prices."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from datetime import UTC, date, tzinfo
from decimal import Decimal
from typing import NamedTuple, Self

from django.db import models
from msgspec import Struct

from koordui.cluster.models import Cluster, ClusterRow
from koordui.core.zones import parse_zone
from koordui.db.fields import StructField
from koordui.usage import quota_totals
from koordui.usage.quota_totals import Measures, TotalsByVersion
from koordui.usage.running_totals import BOUNDARY, Shard, decompress


class SampleTime(NamedTuple):
    """The fields of a `Sample` that say which minutes it covers."""

    minute: int
    pk: int | None
    sampled_minutes: int
    next_minute: int | None


class SampleQuerySet(models.QuerySet["Sample"]):
    def with_series(self) -> Self:
        """Leaves out those that are kept only for statements."""
        return self.exclude(tier=BOUNDARY)

    def times(self, cluster: Cluster) -> list[SampleTime]:
        rows = self.filter(cluster=cluster, has_quota_totals=True).order_by("minute").values_list(*SampleTime._fields)
        return list(map(SampleTime._make, rows))

    def as_of(self, cluster: Cluster, minutes: Iterable[int]) -> list[SampleTime]:
        times = self.times(cluster)
        return [as_of(times, minute) for minute in minutes]


def as_of(times: Sequence[SampleTime], minute: int) -> SampleTime:
    """The last sample up to the minute. Before the first sample, it gives an empty one that has no `pk`."""
    if index := bisect_right(times, minute, key=lambda time: time.minute):
        return times[index - 1]
    return SampleTime(minute, None, times[0].sampled_minutes if times else 0, None)


class Sample(ClusterRow):
    """The running totals of a cluster and all its quotas at one minute."""

    minute = models.IntegerField()
    """In minutes since the epoch."""
    sampled_minutes = models.IntegerField()
    """How many minutes have been sampled so far. Where this grows more slowly than the clock, there is a gap."""
    tier = models.IntegerField(default=1)
    """`running_totals.BOUNDARY` or a key of `running_totals.TIERS`, which decides how long the sample is kept."""
    next_minute = models.IntegerField(null=True)
    """When the next sample was taken, even if that one has since been deleted."""
    has_quota_totals = models.BooleanField(db_default=False)
    """False only if a worker of an earlier release took the sample during an upgrade. Such a sample is not used."""

    objects = SampleQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "minute"], name="one_sample")]

    def __str__(self) -> str:
        return f"minute {self.minute}"

    def series(self) -> Shard:
        """Every series in the sample, by key."""
        shards = self.shards.values_list("data", flat=True)
        return {key: series for data in shards for key, series in decompress(bytes(data)).items()}


class SampleShard(models.Model):
    """One compressed `running_totals.Shard` of a sample."""

    sample = models.ForeignKey(Sample, models.CASCADE, related_name="shards", db_index=False)
    shard = models.IntegerField()
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["sample", "shard"], name="one_sample_shard")]

    def __str__(self) -> str:
        return f"shard {self.shard}"


class ResourceTotalsQuerySet(models.QuerySet["ResourceTotals"]):
    def by_resource(self) -> dict[str, TotalsByVersion]:
        return {name: quota_totals.decompress(bytes(data)) for name, data in self.values_list("resource", "data")}


class ResourceTotals(models.Model):
    """A sample's compressed `quota_totals.TotalsByVersion` for one resource. It has only the versions of that time."""

    sample = models.ForeignKey(Sample, models.CASCADE, related_name="totals", db_index=False)
    resource = models.TextField()
    data = models.BinaryField()

    objects = ResourceTotalsQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["sample", "resource"], name="one_resource_totals")]

    def __str__(self) -> str:
        return self.resource


InheritedLabels = dict[str, tuple[str, str]]
"""Each label's value, and the key of the quota that has it: the quota itself, or else its nearest ancestor."""


class QuotaVersion(ClusterRow):
    """A quota for as long as it keeps its ancestors and its labels. A move or a new label starts another version."""

    path = models.TextField()
    """The identity keys of the quota and its ancestors. It is ``/`` for the pods outside any quota."""
    labels = models.TextField()
    """`InheritedLabels` as JSON. It is empty for history from a release that recorded neither labels nor GPU models."""
    first_minute = models.IntegerField()
    last_minute = models.IntegerField(null=True)
    """The minute of its last sample, or None while it lasts."""
    final: StructField[dict[str, Measures]] = StructField(dict[str, Measures], null=True)
    """Its totals at `last_minute`, by resource. They are here so that later samples need not repeat them."""

    class Meta:
        indexes = [models.Index(fields=["cluster", "last_minute"], name="quota_versions_by_end")]

    def __str__(self) -> str:
        return self.path


class DemandHour(ClusterRow):
    """The hour of a cluster's latest sample of demand. When a later hour begins, it is added to the `DemandDay`s."""

    minute = models.IntegerField()
    data = models.BinaryField()
    """A packed `demand.records.Hour`."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_demand_hour")]

    def __str__(self) -> str:
        return f"minute {self.minute}"


class DemandDay(ClusterRow):
    """What some quotas asked for of one resource in one day."""

    resource = models.TextField()
    shard = models.IntegerField()
    day = models.IntegerField()
    """In days since the epoch."""
    data = models.BinaryField()
    """A packed `demand.records.Day`."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "resource", "shard", "day"], name="one_demand_day")]

    def __str__(self) -> str:
        return f"{self.resource} on day {self.day}"


class DemandSummary(ClusterRow):
    """It is computed from the `DemandDay`s each hour, and when a min changes."""

    resource = models.TextField()
    period = models.IntegerField()
    """In days."""
    shard = models.IntegerField()
    until = models.IntegerField()
    """In minutes since the epoch."""
    data = models.BinaryField()
    """A packed list of `demand.records.Summary`."""

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["cluster", "resource", "period", "shard"], name="one_demand_summary")
        ]

    def __str__(self) -> str:
        return f"{self.resource} over {self.period} days"


class Price(Struct, frozen=True):
    """What one core, GiB or card costs for an hour, from the start of a day until the next price for the same thing."""

    resource: str
    model: str
    """A GPU model. The price of cards with no model here is for each model that has no price of its own."""
    since: date
    price: Decimal
    borrowed_price: Decimal | None = None
    """For usage above the quota's min. None means `price`."""


class PriceList(ClusterRow):
    """A cluster has at most one. Only `prices.save` writes it."""

    currency = models.TextField(default="")
    time_zone = models.TextField(default="UTC")
    """Where the days of the prices begin and, unless the reader chooses another zone, the months of statements."""
    prices: StructField[list[Price]] = StructField(list[Price], default=list)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster"], name="one_price_list")]

    def __str__(self) -> str:
        return f"Prices of cluster {self.cluster_id}"

    @property
    def zone(self) -> tzinfo:
        """It is UTC if a backup came from a system that knew more zones. A statement names the zone that it used."""
        try:
            return parse_zone(self.time_zone)
        except ValueError:
            return UTC

    @classmethod
    def of(cls, cluster: Cluster) -> "PriceList":
        """An empty one that is not saved, if no admin has set any price."""
        return cls.objects.filter(cluster=cluster).first() or cls(cluster=cluster)
