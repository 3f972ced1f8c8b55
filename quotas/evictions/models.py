"""Unlike the rows in `quotas.models`, these cannot be rebuilt from the cluster."""

from django.db import models

from koordui.cluster.models import ClusterRow
from koordui.core.pods import Disruption
from koordui.core.resources import Resources
from koordui.db.fields import StructField
from quotas.engine.evictions import Circumstances
from quotas.engine.gpu_account import CardsByModel


class Eviction(ClusterRow):
    """A pod that was evicted. Views get these through `QuotaScope.evictions`."""

    uid = models.TextField()
    time = models.DateTimeField()
    key = models.TextField()
    """The pod's ``namespace/name``."""
    workload = models.TextField()
    node = models.TextField()
    priority = models.IntegerField(null=True)
    held: StructField[Resources] = StructField(Resources)
    """Its request. It is empty if the pod had no node."""
    cards: StructField[CardsByModel] = StructField(CardsByModel)
    quota = models.TextField()
    scope = models.TextField()
    """The path of its quota at the time, by `QuotaIdentity.key`. Both are empty if it had no quota."""

    cause = models.TextField()
    mark: StructField[Disruption] = StructField(Disruption)
    """koordui did not write this text."""
    circumstances: StructField[Circumstances | None] = StructField(Circumstances | None)
    """Only for the Eviction API, and only if koordui was up to date at the time."""
    for_pod = models.TextField()
    """The key of the preemptor, if the scheduler named it."""
    for_quota = models.TextField()
    """The preemptor's quota, or the quota that a reclaim was for."""
    for_scope = models.TextField()
    change = models.BigIntegerField(null=True)
    """The id of a reclaim's change."""
    generated = models.BooleanField(default=False, db_default=False)
    """The demo made it up."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "uid"], name="one_eviction")]
        indexes = [
            # With this index, a list filters, counts and sorts without reading the rows.
            models.Index(
                fields=["cluster", "time", "scope", "cause", "key", "workload", "node", "quota"],
                name="evictions_by_time",
            ),
        ]

    def __str__(self) -> str:
        return self.key
