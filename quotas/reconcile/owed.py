"""Keeps the `OwedQuota` rows current, with the time at which each quota's wait began."""

from collections.abc import Callable, Mapping
from datetime import timedelta

from django.utils import timezone

from koordui.accounts.access import quota_path
from koordui.cluster.models import Cluster
from quotas.engine.owed import Owed
from quotas.engine.start.holdings import amounts_of
from quotas.engine.status import SchedulerState
from quotas.models import OwedQuota
from quotas.snapshot import Snapshot

LONGEST_BREAK = timedelta(minutes=5)
"""A wait is the same wait after a break this short, as when a controller replaces its pods."""


def update(cluster: Cluster, owed: Mapping[str, Owed], snapshot: Callable[[], Snapshot]) -> None:
    rows, now = OwedQuota.objects.filter(cluster=cluster), timezone.now()
    stored = {}
    for row in rows:
        if (row.ended or row.quota not in owed) and (
            now - (row.ended or now) > LONGEST_BREAK or _is_settled(row.owed, snapshot().state)
        ):
            row.delete()
        else:
            stored[row.quota] = row
    for name, one in owed.items():
        known = stored.get(name)
        if known is None or known.ended or known.owed != one:
            holders = quota_path(sorted({holder.quota for holder in one.holders}))
            fields = {"owed": one, "holders": holders, "since": known.since if known else now, "ended": None}
            rows.update_or_create(fields, cluster=cluster, quota=name)
    if paused := [row.pk for name, row in stored.items() if name not in owed and not row.ended]:
        rows.filter(pk__in=paused).update(ended=now)


def _is_settled(owed: Owed, state: SchedulerState) -> bool:
    """A quota that is gone, or that has since started pods, has not merely paused its wait."""
    if (status := state.statuses.get(owed.quota)) is None:
        return True
    used = amounts_of(status.used)
    return any(used.get(resource, 0) > before for resource, before in owed.used.items())
