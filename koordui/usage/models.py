"""The stored samples. `running_totals` explains what they hold."""

from bisect import bisect_right
from collections.abc import Iterable

from django.db import models

from koordui.cluster.models import Cluster, ClusterRow
from koordui.usage.running_totals import Shard, decompress


class SampleQuerySet(models.QuerySet["Sample"]):
    def as_of(self, cluster: Cluster, minutes: Iterable[int]) -> list["Sample"]:
        """The last sample up to each minute. Before the first sample, it gives an empty one that is not saved."""
        rows = list(self.filter(cluster=cluster).order_by("minute").values_list("minute", "pk", "sampled_minutes"))
        times = [row[0] for row in rows]
        found = (rows[index - 1] if (index := bisect_right(times, minute)) else (minute, None, 0) for minute in minutes)
        return [Sample(minute=minute, pk=pk, sampled_minutes=sampled) for minute, pk, sampled in found]


class Sample(ClusterRow):
    """The running totals of a cluster and all its quotas at one minute."""

    minute = models.IntegerField()
    """In minutes since the epoch."""
    sampled_minutes = models.IntegerField()
    """How many minutes have been sampled so far. Where this grows more slowly than the clock, there is a gap."""
    tier = models.IntegerField(default=1)
    """A key of `running_totals.TIERS`, which decides how long the sample is kept."""

    objects = SampleQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "minute"], name="one_sample")]

    def __str__(self) -> str:
        return f"minute {self.minute}"

    def series(self) -> Shard:
        """Every series in the sample, by key."""
        shards = self.shards.values_list("data", flat=True) if self.pk else ()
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
