"""The record as one user may see it, for pages and REST."""

from collections.abc import Sequence
from datetime import datetime

import django_filters
from django.db.models import Q, QuerySet
from msgspec import Struct

from koordui.accounts.models import QuotaIdentity, Role
from koordui.core.resources import Resources
from koordui.web.filters import WordSearchFilter
from quotas.engine.evictions import CAUSES, explain
from quotas.engine.gpu_account import CardsByModel
from quotas.engine.records import ROOT
from quotas.evictions.models import Eviction
from quotas.filters import ScopedFilterSet
from quotas.scope import QuotaScope

NEWEST_FIRST = ("-time", "-pk")


class EvictionDetails(Struct, frozen=True):
    """`EvictionSerializer` describes the fields."""

    id: int
    time: datetime
    namespace: str
    name: str
    uid: str
    workload: str
    node: str
    priority: int | None
    held: Resources
    gpus: CardsByModel
    quota: str | None
    quota_exists: bool
    cause: str
    explanation: str
    overuse: Resources | None
    for_pod: str | None
    for_quota: str | None
    change: int | None
    condition: str
    generated: bool


def eviction_details(scope: QuotaScope, ids: Sequence[int]) -> list[EvictionDetails]:
    """For one page of `QuotaScope.evictions`. Lists page through ids only, so that they read only an index."""
    rows = Eviction.objects.in_bulk(ids)
    names = scope.linkable(row.quota for row in rows.values())
    identities = QuotaIdentity.objects.filter(cluster=scope.cluster, name__in=names, current=True)
    existing = set(identities.values_list("key", flat=True))
    granted = scope.access.subtree_keys(Role.VIEWER, scope.cluster)

    def details(row: Eviction) -> EvictionDetails:
        sees_other = scope.whole or not granted.isdisjoint(row.for_scope.split("/"))
        for_pod, for_quota = (row.for_pod, row.for_quota) if sees_other else ("", "")
        namespace, _, name = row.key.partition("/")
        return EvictionDetails(
            id=row.pk,
            time=row.time,
            namespace=namespace,
            name=name,
            uid=row.uid,
            workload=row.workload,
            node=row.node,
            priority=row.priority,
            held=row.held,
            gpus=row.cards,
            quota=row.quota or None,
            quota_exists=row.scope.rstrip("/").rpartition("/")[2] in existing,
            cause=row.cause,
            explanation=explain(row.cause, row.mark, row.circumstances, for_pod, for_quota),
            overuse=row.circumstances.overuse if row.circumstances else None,
            for_pod=for_pod or None,
            for_quota=for_quota or None,
            change=row.change if scope.whole else None,
            generated=row.generated,
            condition=scope.outside_text(": ".join(filter(None, (row.mark.reason, row.mark.message)))),
        )

    return [details(rows[pk]) for pk in ids if pk in rows]


def in_subtree(scope: QuotaScope, name: str) -> Q:
    """The evictions of the quota that has this name now, and of those that were below it at the time."""
    return Q() if name == ROOT and scope.whole else _by_identity(scope, name, "contains")


def _by_identity(scope: QuotaScope, name: str, lookup: str) -> Q:
    """A name with no quota that the user sees matches by name, so a hidden quota acts like a deleted one."""
    if not scope.linkable([name]):
        return Q(quota=name)
    return Q(**{f"scope__{lookup}": f"/{QuotaIdentity.of(scope.cluster, name).key}/"})


def named_like(scope: QuotaScope, text: str, limit: int) -> dict[str, str]:
    """The latest evicted pods whose ``namespace/name`` has this text, each with the label of its latest cause."""
    rows = scope.evictions().filter(key__contains=text).order_by(*NEWEST_FIRST).values_list("key", "cause")
    found: dict[str, str] = {}
    for key, cause in rows[:limit]:
        found.setdefault(key, CAUSES[cause])
    return found


class EvictionFilter(ScopedFilterSet):
    search = WordSearchFilter(
        ["key", "workload", "node", "quota"], help_text="Part of `namespace/name`, the workload, the node or the quota."
    )
    pod = django_filters.CharFilter(method="filter_pod", help_text="The pod's exact `name` or `namespace/name`.")
    namespace = django_filters.CharFilter(method="filter_namespace")
    node = django_filters.CharFilter()
    quota = django_filters.CharFilter(
        method="filter_quota", help_text="The quota that the pod was charged to directly."
    )
    subtree = django_filters.CharFilter(method="filter_subtree", help_text="A quota, together with its descendants.")
    cause = django_filters.ChoiceFilter(choices=list(CAUSES.items()))

    def filter_pod(self, rows: QuerySet[Eviction], _: str, pod: str) -> QuerySet[Eviction]:
        return rows.filter(key=pod) if "/" in pod else rows.filter(key__endswith=f"/{pod}")

    def filter_namespace(self, rows: QuerySet[Eviction], _: str, namespace: str) -> QuerySet[Eviction]:
        return rows.filter(key__startswith=f"{namespace}/")

    def filter_quota(self, rows: QuerySet[Eviction], _: str, name: str) -> QuerySet[Eviction]:
        return rows.filter(_by_identity(self.scope, name, "endswith"))

    def filter_subtree(self, rows: QuerySet[Eviction], _: str, name: str) -> QuerySet[Eviction]:
        return rows.filter(in_subtree(self.scope, name))
