"""Keeps the `GpuHole` rows current."""

from koordui.cluster.models import Cluster
from koordui.core.memo import Memo
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from noderesources.snapshot import scheduler_profiles
from quotas.engine.gpu_holes import Hole, holes, what_holes_depend_on, what_is_offered
from quotas.engine.status import SchedulerState
from quotas.models import ClusterTotals, GpuHole

_KEY = ("code", "quota", "subject")
_found: Memo[object, list[Hole]] = Memo()


def update(cluster: Cluster, state: SchedulerState) -> None:
    rows = GpuHole.objects.filter(cluster=cluster)
    stored = {(hole.code, hole.quota, hole.subject): (pk, hole) for pk, hole in rows.values_list("pk", "hole")}
    profiles = scheduler_profiles(cluster)
    found = _found.get(
        cluster.pk,
        (what_holes_depend_on(state), profiles),
        lambda _: [hole for hole in holes(state, profiles) if not hole.harmless],
    )
    wanted = {(hole.code, hole.quota, hole.subject): hole for hole in found}
    changed = (key for key, hole in wanted.items() if key not in stored or stored[key][1] != hole)
    upsert(GpuHole, ("cluster_id", *_KEY), ("hole",), ((cluster.pk, *key, to_json(wanted[key])) for key in changed))
    for batch in batches(stored[key][0] for key in stored.keys() - wanted.keys()):
        rows.filter(pk__in=batch).delete()


def offer_changed(totals: ClusterTotals) -> bool:
    """Whether the nodes have begun or ceased to offer a GPU resource since the rows were last computed."""
    return what_is_offered(totals.reconciled_allocatable.plain) != what_is_offered(totals.allocatable.plain)
