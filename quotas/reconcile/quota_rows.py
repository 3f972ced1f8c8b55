"""The `Quota` rows. Only those whose inputs changed are rendered and written."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.db import connection
from django.utils import timezone
from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import quota_path
from koordui.cluster.models import Cluster
from koordui.core.digests import digest
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Problem
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_resources
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine import conditions, records, serialization
from quotas.engine.conditions import overuse
from quotas.engine.defects import defects
from quotas.engine.fields import present
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.tree import build_tree
from quotas.models import STATE_FIELDS, BudgetUsage, Quota
from quotas.snapshot import Snapshot

_COLUMNS = (
    *("namespace", "parent", "path", "depth", "is_parent", *STATE_FIELDS, "differs_since"),
    *("digest", "defects", "budgets", "rest_json", "status"),
)


class _Inputs(Struct, frozen=True, gc=False):
    figures: QuotaStatus
    path: str
    defects: list[Problem]
    budgets: list[BudgetUsage]


class _Shape(Struct, frozen=True):
    """What follows from the quotas as operators wrote them, and so outlasts pods and the scheduler's write-back."""

    basis: object
    paths: dict[str, str]
    defects: dict[str, list[Problem]]


# By cluster, what this process last worked out. Each is compared with the present inputs before it is used.
_shapes: dict[int, _Shape] = {}
_digests: dict[int, dict[str, tuple[_Inputs, str]]] = {}


def update(cluster: Cluster, snapshot: Snapshot, *, rewrite: bool) -> None:
    """With `rewrite`, every row is written: the setup, or koordui itself, may have changed."""
    rows = Quota.objects.filter(cluster=cluster)
    stored = dict(rows.values_list("name", "digest"))
    known, fresh = _digests.get(cluster.pk, {}), {}
    for name, inputs in _inputs(cluster, snapshot):
        old = known.get(name)
        fresh[name] = inputs, old[1] if old and old[0] == inputs else digest(inputs)
    _digests[cluster.pk] = fresh
    if changed := [each for name, each in fresh.items() if rewrite or stored.get(name) != each[1]]:
        since = dict(rows.filter(differs_since__isnull=False).values_list("name", "differs_since"))
        values = ((cluster.pk, *_row(snapshot.state, *each, since)) for each in changed)
        upsert(Quota, ("cluster_id", "name"), _COLUMNS, values)
    for batch in batches(stored.keys() - fresh.keys()):
        rows.filter(name__in=batch).delete()


def _inputs(cluster: Cluster, snapshot: Snapshot) -> Iterator[tuple[str, _Inputs]]:
    """The engine adds the built-in quotas that a cluster lacks. Only those that exist get a row."""
    shape, decorated = _shape(cluster, snapshot), snapshot.decorated
    leaving = {quota.name: QuotaStatus(quota) for quota in snapshot.quotas if quota.observed.deleting}
    for name, path in shape.paths.items():
        figures = snapshot.state.statuses.get(name) or leaving[name]
        capped = decorated.statuses.get(name) if decorated else None
        budgets = _budgets(capped) if capped and capped.quota.caps else []
        yield name, _Inputs(figures, path, shape.defects.get(name, []), budgets)


def _budgets(figures: QuotaStatus) -> list[BudgetUsage]:
    return [BudgetUsage(name, limit, figures.used.get(name, 0)) for name, limit in sorted(figures.quota.caps.items())]


def _shape(cluster: Cluster, snapshot: Snapshot) -> _Shape:
    basis = cluster.setup, [_authored(quota) for quota in snapshot.quotas]
    shape = _shapes.get(cluster.pk)
    if shape is None or shape.basis != basis:
        found: dict[str, list[Problem]] = {}
        for problem in (*defects(snapshot.quotas, cluster.setup), *_deletions(snapshot.quotas)):
            found.setdefault(problem.object, []).append(problem)
        shape = _shapes[cluster.pk] = _Shape(basis, _paths(snapshot, cluster.setup), found)
    return shape


def _authored(quota: records.Quota) -> tuple[object, ...]:
    seen = quota.observed
    checked = seen.used if records.STRICT_KEYS in quota.spec.annotations else None
    return quota.name, quota.spec, seen.deleting, seen.malformed, checked


def _deletions(quotas: list[records.Quota]) -> Iterator[Problem]:
    for quota in quotas:
        if quota.observed.deleting:
            message = (
                f"{quota.name} is being deleted, and a finalizer holds it back. A scheduler that starts now ignores "
                "it, and gives no runtime to any quota under it. Remove the finalizer with kubectl."
            )
            yield Problem("being_deleted", quota.name, "", message)


def _paths(snapshot: Snapshot, setup: KoordinatorConfig) -> dict[str, str]:
    """A quota that is being deleted keeps its place, and so stays in sight of whoever has its subtree."""
    tree = snapshot.state.tree
    if leaving := [quota for quota in snapshot.quotas if quota.name not in tree.quotas]:
        tree = build_tree(
            [*tree.quotas.values(), *(replace(quota, observed=records.Observed()) for quota in leaving)], setup
        )
    paths: dict[str, str] = {}
    for name in tree.quotas:
        parent = tree.parents.get(name, records.ROOT)
        paths[name] = quota_path([name]) if parent == records.ROOT else f"{paths[parent]}{name}/"
    exist = {quota.name for quota in snapshot.quotas}
    return {name: path for name, path in paths.items() if name in exist}


def _row(state: SchedulerState, inputs: _Inputs, stamp: str, since: dict[str, datetime | None]) -> tuple[object, ...]:
    figures, quota = inputs.figures, inputs.figures.quota
    found = (
        overuse(state, figures),
        conditions.starved(figures),
        conditions.borrowing(figures),
        conditions.lending(figures),
    )
    flags = [bool(each) for each in (*found, inputs.defects)]
    differs = (since.get(quota.name) or timezone.now()) if conditions.runtime_mismatches(figures) else None
    rendered = _rendered(inputs, [name for name, flag in zip(STATE_FIELDS, flags, strict=True) if flag], differs)
    depth = 0 if quota.name == records.ROOT else inputs.path.count("/") - 1
    return (
        *(quota.name, quota.namespace, quota.parent, inputs.path, depth, quota.is_parent, *flags),
        connection.ops.adapt_datetimefield_value(differs),
        *(stamp, to_json(inputs.defects), to_json(inputs.budgets), to_json(rendered), to_json(figures)),
    )


def _rendered(inputs: _Inputs, states: list[str], differs: datetime | None) -> dict[str, Any]:
    """Everyone who may see the quota gets this, so it says nothing about any other."""
    figures, quota = inputs.figures, inputs.figures.quota
    reported = quota.observed.runtime
    return {
        **present(quota.name, quota.spec),
        **serialization.status_json(figures),
        "pods": figures.pods,
        "pending_pods": figures.pending,
        "states": states,
        "budget_used": {each.resource: format_quantity(each.used, each.resource) for each in inputs.budgets},
        "scheduler_runtime": None if reported is None else format_resources(reported),
        "scheduler_differs_since": differs,
    }
