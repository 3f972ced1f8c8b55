"""Keeps the record within its bounds. The quotas that have the most evictions lose their oldest ones first."""

from collections.abc import Collection
from datetime import timedelta

from django.db.models import Count, QuerySet, Window
from django.db.models.functions import RowNumber
from django.utils import timezone

from koordui.cluster.models import Cluster
from koordui.db.bulk import batches
from quotas.evictions.models import Eviction

KEPT_FOR = timedelta(days=30)
MAX_PER_CLUSTER = 50_000


def expire(cluster: Cluster, limit: int = MAX_PER_CLUSTER) -> None:
    rows = Eviction.objects.filter(cluster=cluster)
    _delete(rows.filter(time__lt=timezone.now() - KEPT_FOR))
    if rows.count() > limit:
        counts = dict(rows.values_list("scope").annotate(Count("pk")))
        share = fair_share(counts.values(), limit)
        rank = Window(RowNumber(), partition_by="scope", order_by=("-time", "-pk"))
        _delete(rows.alias(rank=rank).filter(rank__gt=share))


def fair_share(counts: Collection[int], limit: int) -> int:
    """The largest number that each of the `counts` can be cut to, so that they add up to at most `limit`."""
    left = limit
    for position, count in enumerate(sorted(counts)):
        if count > (share := left // (len(counts) - position)):
            return share
        left -= count
    return limit


def _delete(rows: QuerySet[Eviction]) -> None:
    for batch in batches(list(rows.values_list("pk", flat=True))):
        Eviction.objects.filter(pk__in=batch).delete()
