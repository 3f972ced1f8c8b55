"""The rows that one user may see."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from django.db.models import BooleanField, Q, QuerySet
from django.db.models.expressions import RawSQL
from django.http import Http404

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.cluster.sources import PODS
from quotas.engine.records import ROOT
from quotas.models import PodGroup, Quota, Waiting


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
        raise Http404("There is no such quota, or you have no role on it.")

    @cached_property
    def _names(self) -> set[str]:
        return set(self.quotas().values_list("name", flat=True))

    def sees(self, name: str | None) -> bool:
        return self.whole or name in self._names

    def linked(self, names: Iterable[str | None]) -> set[str]:
        """Those of a few names that have a page for this user. A built-in quota whose object is missing has none."""
        return set(self.quotas().filter(name__in=set(names)).values_list("name", flat=True))

    def may_edit(self, row: Quota) -> bool:
        return self.access.has(Role.EDITOR, self.cluster, row.path)

    def _in_sight(self) -> Q:
        return Q() if self.whole else Q(quota__in=self.quotas().values("name"))

    def waiting(self) -> QuerySet[Waiting]:
        return Waiting.objects.filter(self._in_sight(), cluster=self.cluster)

    def groups(self) -> QuerySet[PodGroup]:
        return PodGroup.objects.filter(self._in_sight(), cluster=self.cluster)

    def pods(self) -> QuerySet[Any]:
        return in_quotas(PODS.rows(self.cluster), self.cluster, self._in_sight())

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
    groups = PodGroup.objects.filter(quotas, cluster=cluster).values("namespace", "label")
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
