from django.db import models

from koordui.cluster.models import ClusterRow


class Sample(ClusterRow):
    minute = models.IntegerField()
    """Since the epoch."""
    sampled_minutes = models.IntegerField()
    """The running total of minutes that were sampled. Where it falls behind the clock, there is a gap."""
    tier = models.IntegerField(default=1)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "minute"], name="one_sample")]

    def __str__(self) -> str:
        return f"minute {self.minute}"


class SampleShard(models.Model):
    """One `counters.Shard` of a sample."""

    sample = models.ForeignKey(Sample, models.CASCADE, related_name="shards", db_index=False)
    shard = models.IntegerField()
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["sample", "shard"], name="one_sample_shard")]

    def __str__(self) -> str:
        return f"shard {self.shard}"
