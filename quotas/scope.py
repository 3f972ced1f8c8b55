"""What one user may see of a cluster's quotas: the only way from a request to rows, records, figures and messages."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from django.db.models import BooleanField, Q, QuerySet
from django.db.models.expressions import RawSQL
from django.http import Http404

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.problems import Problem, redact
from quotas.engine.records import ROOT
from quotas.engine.records import Quota as Record
from quotas.engine.status import QuotaStatus
from quotas.engine.tree import subtrees
from quotas.models import PendingWorkload, PodRequestSum, Quota
from quotas.snapshot import Snapshot, exclude_terminating, paths, quotas_by_name

WITHHELD = {
    "cycle": "The ancestors of {} form a cycle, which the scheduler cannot follow.",
    "duplicate_name": "More than one quota is named {}. Names must be unique across the cluster.",
    "max_keys_differ": "{} must cap the same resources as its parent.",
    "min_above_parent": "{} would have more min than its parent has left to assign.",
    "min_keys_differ": "{} can have a min only for resources that its parent has one for.",
    "min_not_guaranteed": "{} would have more min than its tree can guarantee.",
    "namespace_taken": "{} lists a namespace that another quota lists too.",
    "no_order": "{} cannot be changed like this: no order of steps passes the webhook.",
    "parent_is_leaf": "The parent of {} cannot hold other quotas.",
    "parent_request_miscounted": "{} asks for more than its max, so the scheduler would miscount its old parent.",
    "pods_escape": "{} would lose pods to a place where its limits no longer apply.",
    "tree_differs": "{} must be in the same tree as its parent.",
    "under_use": "{} would be left with less than it uses.",
}
"""What a reader is told in place of a problem that mentions a quota outside their scope."""


class QuotaScope:
    def __init__(self, access: Access, cluster: Cluster) -> None:
        self.access, self.cluster = access, cluster
        self.whole = access.has(Role.VIEWER, cluster)
        """Whether they see the whole cluster, and not just subtrees."""

    def quotas(self) -> QuerySet[Quota]:
        rows = Quota.objects.filter(cluster=self.cluster)
        # The root's figures are those of the cluster.
        return rows if self.whole else rows.filter(self.access.within(Role.VIEWER, self.cluster)).exclude(name=ROOT)

    def quota(self, name: str) -> Quota:
        if row := self.quotas().filter(name=name).first():
            return row
        raise Http404(self.no_such_quota)

    @property
    def no_such_quota(self) -> str:
        """For the user of a subtree it is the same whether the quota is hidden or missing."""
        return "There is no such quota." if self.whole else "There is no such quota, or you have no role on it."

    @cached_property
    def _names(self) -> set[str]:
        return set(self.quotas().values_list("name", flat=True))

    def sees(self, name: str | None) -> bool:
        return self.whole or name in self._names

    def redact(self, problems: Iterable[Problem]) -> list[Problem]:
        return list(problems) if self.whole else redact(problems, self.sees, WITHHELD)

    def outside_text(self, text: str) -> str:
        """Such as the scheduler's message, which can name any quota or node."""
        return text if self.whole or not text else "Reading this message needs a role on the whole cluster."

    @cached_property
    def roots(self) -> set[str]:
        """The quotas that the user has a role on by name."""
        return self.access.subtrees(Role.VIEWER, self.cluster)

    def records(self) -> list[Record]:
        """From the mirror, which is never behind the rows."""
        quotas = exclude_terminating(Snapshot(self.cluster).quotas)
        if self.whole:
            return quotas
        inside = subtrees(quotas, self.roots)
        return [quota for quota in quotas if quota.name in self.roots or quota.parent in inside]

    def named(self, names: Iterable[str]) -> dict[str, list[Record]]:
        """Those of `records` that have these names, without reading the others."""
        found = quotas_by_name(self.cluster, names)
        if self.whole:
            return found
        parents = quotas_by_name(self.cluster, {quota.parent for quotas in found.values() for quota in quotas} - {ROOT})
        places = paths(self.cluster, {name: quotas[0].parent for name, quotas in parents.items()})
        inside = {name for name, path in places.items() if self.access.has(Role.VIEWER, self.cluster, path)}
        kept = {name: [q for q in quotas if name in self.roots or q.parent in inside] for name, quotas in found.items()}
        return {name: quotas for name, quotas in kept.items() if quotas}

    @cached_property
    def _figures(self) -> dict[str, QuotaStatus]:
        return Snapshot(self.cluster).state.statuses

    def status(self, name: str) -> QuotaStatus | None:
        return self._figures.get(name) if self.sees(name) else None

    def with_records(self, names: Iterable[str]) -> "QuotaScope":
        """For judging a change: a scope that sees the `records` as they are now, and the new quotas of these names."""
        scope = QuotaScope(self.access, self.cluster)
        if not self.whole:
            scope._names = {*names, *(quota.name for quota in self.records())} - {ROOT}
        return scope

    def linked(self, names: Iterable[str | None]) -> set[str]:
        """Those of a few names that have a page for this user. A built-in quota whose object is missing has none."""
        return set(self.quotas().filter(name__in=set(names)).values_list("name", flat=True))

    def may_edit(self, row: Quota) -> bool:
        return self.access.has(Role.EDITOR, self.cluster, row.path)

    def _in_sight(self) -> Q:
        return Q() if self.whole else Q(quota__in=self.quotas().values("name"))

    def pending_workloads(self) -> QuerySet[PendingWorkload]:
        return PendingWorkload.objects.filter(self._in_sight(), cluster=self.cluster)

    def pod_request_sums(self) -> QuerySet[PodRequestSum]:
        return PodRequestSum.objects.filter(self._in_sight(), cluster=self.cluster)

    def pods(self) -> QuerySet[Any]:
        return in_quotas(PODS.rows(self.cluster), self.cluster, self._in_sight())

    def pods_below(self, row: Quota) -> QuerySet[Any]:
        return in_quotas(PODS.rows(self.cluster), self.cluster, self.below(row))

    def below(self, row: Quota) -> Q:
        """For rows that have a ``quota``: those of this quota's subtree."""
        if row.name == ROOT:
            return Q()
        return Q(quota__in=self.subtree(row.name).values("name")) if row.is_parent else Q(quota=row.name)

    def subtree(self, name: str) -> QuerySet[Quota]:
        return self.quotas().filter(path__contains=f"/{name}/")


def in_quotas(pods: QuerySet[Any], cluster: Cluster, quotas: Q) -> QuerySet[Any]:
    """The pods that land in some quotas, given as a condition on ``quota``."""
    if not quotas:
        return pods
    groups = PodRequestSum.objects.filter(quotas, cluster=cluster).values("namespace", "quota_label")
    inner, parameters = groups.query.sql_with_params()
    # The ORM has no IN on two columns.
    return pods.filter(RawSQL(f"(namespace, quota_label) IN ({inner})", parameters, BooleanField()))


def named(text: str) -> Q:
    """The pods with that in ``namespace/name``. Those are in lower case, so the database need not fold each one."""
    return Q(key__contains=text.lower())


def on_node(cluster: Cluster, node: str) -> Q:
    """The pods on a node, or the pending ones for no node. As a subquery it keeps its index in a sorted list."""
    pods = PODS.rows(cluster).filter(node=node)
    return Q(pk__in=(pods if node else pods.filter(finished=False)).values("pk"))


def parents_first(path: str) -> str:
    """A sort key that keeps each subtree together and siblings by name. Databases differ in how they collate."""
    return "" if path == f"/{ROOT}/" else path.replace("/", " ")
