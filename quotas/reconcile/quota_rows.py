"""Keeps the `Quota` rows current. Only the rows whose inputs changed are rendered and written."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from django.db import connection
from django.utils import timezone
from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import quota_path
from koordui.cluster.models import Cluster
from koordui.core.capabilities import Capability
from koordui.core.digests import digest
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.memo import Memo
from koordui.core.problems import Problem
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_resources
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine import conditions, records, serialization
from quotas.engine.defects import defects
from quotas.engine.fields import spec_to_fields
from quotas.engine.gpu_account import GpuAccount, account_json, quota_accounts
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.tree import build_tree
from quotas.models import STATE_FIELDS, BudgetUsage, ClusterTotals, Quota
from quotas.snapshot import Snapshot

_COLUMNS = (
    *("namespace", "parent", "path", "depth", "is_parent", *STATE_FIELDS, "differs_since", "over_since"),
    *("digest", "defects", "budgets", "gpus", "rest_json", "status"),
)


class _RowInputs(Struct, frozen=True, gc=False):
    status: QuotaStatus
    path: str
    defects: list[Problem]
    budgets: list[BudgetUsage]
    gpus: GpuAccount


_paths_and_defects = Memo[object, tuple[dict[str, str], dict[str, list[Problem]]]]()
"""These follow from the quotas' specs, so they do not change with pods or with what the scheduler writes."""
_digests = Memo[_RowInputs, str]()


def update(cluster: Cluster, snapshot: Snapshot, *, rewrite: bool) -> None:
    """With `rewrite`, every row is written, because Koordinator's configuration or koordui's code may have changed."""
    rows = Quota.objects.filter(cluster=cluster)
    stored = dict(rows.values_list("name", "digest"))
    inputs = dict(_inputs(cluster, snapshot))
    digests = _digests.get_many(cluster.pk, inputs, digest)
    values: Iterable[tuple[object, ...]] = ()
    if changed := [name for name in inputs if rewrite or stored.get(name) != digests[name]]:
        differing = dict(rows.filter(differs_since__isnull=False).values_list("name", "differs_since"))
        over = dict(rows.filter(over=True).values_list("name", "over_since"))
        values = (
            (cluster.pk, *_row(snapshot.state, inputs[name], digests[name], differing.get(name), over.get(name)))
            for name in changed
        )
    if not rewrite:
        # Rendering them first shortens the time in which the rows come from two passes.
        values = list(values)
    totals = ClusterTotals.objects.filter(cluster=cluster)
    if digests != stored or rewrite:
        totals.update(available=None)
    upsert(Quota, ("cluster_id", "name"), _COLUMNS, values)
    for batch in batches(stored.keys() - inputs.keys()):
        rows.filter(name__in=batch).delete()
    totals.update(available={tree: pool.available for tree, pool in snapshot.state.top_pools.items()})


def _inputs(cluster: Cluster, snapshot: Snapshot) -> Iterator[tuple[str, _RowInputs]]:
    specs = cluster.config, [_fields_that_defects_depend_on(quota) for quota in snapshot.quotas]
    paths, defects_by_name = _paths_and_defects.get(
        cluster.pk, specs, lambda _: (_paths(snapshot, cluster.config), _defects(snapshot, cluster.config))
    )
    terminating = {quota.name: QuotaStatus(quota) for quota in snapshot.quotas if quota.observed.deleting}
    accounts = quota_accounts(snapshot.state, snapshot.gpus_by_quota, snapshot.decorated)
    for name, path in paths.items():
        status = snapshot.state.statuses.get(name) or terminating[name]
        decorated = snapshot.decorated and snapshot.decorated.statuses.get(name)
        budgets = _budgets(decorated) if decorated and decorated.quota.caps else []
        yield name, _RowInputs(status, path, defects_by_name.get(name, []), budgets, accounts.get(name, []))


def _budgets(status: QuotaStatus) -> list[BudgetUsage]:
    return [BudgetUsage(name, limit, status.used.get(name, 0)) for name, limit in sorted(status.quota.caps.items())]


def _fields_that_defects_depend_on(quota: records.Quota) -> tuple[object, ...]:
    observed = quota.observed
    used = observed.used if records.STRICT_KEYS in quota.spec.annotations else None
    return quota.name, quota.spec, observed.deleting, observed.malformed, used


def _defects(snapshot: Snapshot, config: KoordinatorConfig) -> dict[str, list[Problem]]:
    found = list(defects(snapshot.quotas, config))
    for quota in snapshot.quotas:
        if quota.observed.deleting:
            message = (
                f"{quota.name} is being deleted, but a finalizer keeps it. After a restart, the scheduler ignores it "
                "and gives no runtime to any quota under it. Remove the finalizer with kubectl."
            )
            found.append(Problem("being_deleted", quota.name, "", message))
    return grouped((problem.object, problem) for problem in found)


def _paths(snapshot: Snapshot, config: KoordinatorConfig) -> dict[str, str]:
    """A quota that is being deleted keeps its path, so that users with a role above it can still see it."""
    tree = snapshot.state.tree
    if terminating := [quota for quota in snapshot.quotas if quota.name not in tree.quotas]:
        as_if_kept = (replace(quota, observed=records.Observed()) for quota in terminating)
        tree = build_tree([*tree.quotas.values(), *as_if_kept], config)
    # The engine adds the built-in quotas that a cluster lacks, and those get no row.
    return {quota.name: quota_path(reversed(tree.lineage(quota.name))) for quota in snapshot.quotas}


def _row(
    state: SchedulerState,
    inputs: _RowInputs,
    inputs_digest: str,
    differs_since: datetime | None,
    over_since: datetime | None,
) -> tuple[object, ...]:
    """The name, followed by the values of `_COLUMNS`."""
    status, quota = inputs.status, inputs.status.quota
    found = {
        "over": conditions.overuse(state, status),
        "starved": conditions.starved(status),
        "borrowing": conditions.borrowing(status),
        "lending": conditions.lending(status),
        "defective": inputs.defects,
        "over_budget": any(budget.used > budget.limit for budget in inputs.budgets),
    }
    # Before v1.7, the scheduler updates a quota's runtime annotation only while it tries to place one of its pods.
    is_current = state.config.scheduler.has(Capability.REFRESHES_RUNTIME) or (status.pending and not quota.is_parent)
    differs_since = (differs_since or timezone.now()) if is_current and conditions.runtime_mismatches(status) else None
    rest_fields = _rest_fields(inputs, [name for name in STATE_FIELDS if found[name]], differs_since)
    depth = 0 if quota.name == records.ROOT else inputs.path.count("/") - 1
    return (
        *(quota.name, quota.namespace, quota.parent, inputs.path, depth, quota.is_parent),
        *(bool(found[name]) for name in STATE_FIELDS),
        connection.ops.adapt_datetimefield_value(differs_since),
        connection.ops.adapt_datetimefield_value((over_since or timezone.now()) if found["over"] else None),
        inputs_digest,
        *map(to_json, (inputs.defects, inputs.budgets, inputs.gpus, rest_fields, status)),
    )


def _rest_fields(inputs: _RowInputs, states: list[str], differs_since: datetime | None) -> dict[str, Any]:
    """Everyone who may see the quota gets this, so it must reveal nothing about other quotas."""
    status, quota = inputs.status, inputs.status.quota
    reported = quota.observed.runtime
    return {
        **spec_to_fields(quota.name, quota.spec),
        **serialization.status_json(status),
        "pods": status.pods,
        "pending_pods": status.pending,
        "states": states,
        "budget_used": {budget.resource: format_quantity(budget.used, budget.resource) for budget in inputs.budgets},
        "gpus": account_json(inputs.gpus),
        "scheduler_runtime": None if reported is None else format_resources(reported),
        "scheduler_differs_since": differs_since,
    }
