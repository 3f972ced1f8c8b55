"""The filters of the quota, pod and pending lists. Each page shares its filter set with its REST endpoint."""

from typing import Any

import django_filters
from django.db.models import OrderBy, Q, QuerySet, TextField, Value
from django.db.models.functions import Concat
from django_filters.widgets import BooleanWidget

from koordui.accounts.access import access_of
from koordui.cluster.models import Pod
from koordui.web.filters import WordSearchFilter
from quotas.engine.records import ROOT
from quotas.engine.start.results import BLOCKER_CODES
from quotas.models import PendingWorkloadQuerySet, QuotaQuerySet
from quotas.scope import QuotaScope

STATES = {
    "over": "Over runtime",
    "over_budget": "Over budget",
    "owed": "Is owed",
    "starved": "Gets less than min",
    "blocked": "Blocks pods",
    "defective": "Has a defect",
    "differs": "Scheduler differs",
    "borrowing": "Borrows",
    "lending": "Lends",
}
CHECK_RESULTS = {"quota": "Blocked by quota", "budget": "Over budget", "other": "Passes the quota check"}
CHECK_CONDITIONS = {
    "quota": Q(admitted=False),
    "budget": Q(admitted=True, within_budget=False),
    "other": Q(admitted=True),
}
NO_CAUSE = "none"
_FEW_PODS = 2000
_NO_TEXT = Value("", TextField())


class ScopedFilterSet(django_filters.FilterSet):
    @property
    def scope(self) -> QuotaScope:
        return QuotaScope(access_of(self.request), self.request.cluster)

    @property
    def applied(self) -> dict[str, Any]:
        """The filters that are in effect. A page ignores a value that is not valid, while REST returns 400."""
        self.is_valid()
        return {name: value for name, value in self.form.cleaned_data.items() if value not in ("", None)}


class QuotaFilter(ScopedFilterSet):
    search = WordSearchFilter(["name"], help_text="Part of the name.")
    parent = django_filters.CharFilter()
    namespace = django_filters.CharFilter()
    state = django_filters.ChoiceFilter(choices=list(STATES.items()), method="filter_state")

    def filter_state(self, quotas: QuotaQuerySet, _: str, state: str) -> QuotaQuerySet:
        return quotas.in_state(state)


class PodFilter(ScopedFilterSet):
    pending = django_filters.BooleanFilter(
        method="filter_pending", widget=BooleanWidget, help_text="Whether the pod is unfinished and has no node."
    )
    quota = django_filters.CharFilter(method="filter_quota", help_text="The quota that the pod is charged to directly.")
    node = django_filters.CharFilter(method="filter_node")
    namespace = django_filters.CharFilter()
    # Filters apply in this order, so the search reads only the pods that pass the others.
    search = django_filters.CharFilter(method="filter_search", help_text="Part of `namespace/name`.")

    def filter_search(self, pods: QuerySet[Pod], _: str, text: str) -> QuerySet[Pod]:
        # Kubernetes names are in lower case, so the database does not have to convert each one.
        matching = pods.filter(key__contains=text.lower())
        # Counting and paging would each have to read every name. If few pods match, once is enough.
        ids = list(matching.values_list("pk", flat=True)[:_FEW_PODS])
        return pods.filter(pk__in=ids) if len(ids) < _FEW_PODS else matching

    def filter_pending(self, pods: QuerySet[Pod], _: str, pending: bool) -> QuerySet[Pod]:
        is_pending = self._subquery(node="", finished=False)
        return pods.filter(is_pending if pending else ~is_pending)

    def filter_node(self, pods: QuerySet[Pod], _: str, node: str) -> QuerySet[Pod]:
        return pods.filter(self._subquery(node=node))

    def filter_quota(self, pods: QuerySet[Pod], _: str, quota: str) -> QuerySet[Pod]:
        return self.scope.pod_request_sums().filter(quota=quota).filter_pods(pods)

    def _subquery(self, **lookups: object) -> Q:
        """In a subquery, a condition on the node still uses its index when the list is sorted by another column."""
        return Q(pk__in=Pod.objects.filter(cluster=self.request.cluster, **lookups).values("pk"))

    def sort_last(self, pods: QuerySet[Any], subtree: str = ROOT) -> QuerySet[Any]:
        """If the ordered `pods` are only a part of the cluster's, this has the database find them before it sorts them.

        PostgreSQL would walk an index until the page is full, which can take most of it, since such pods lie together.
        """
        by_index = any(self.applied.get(name) for name in ("pending", "quota", "node", "namespace"))
        if self.scope.whole and subtree == ROOT and not by_index:
            return pods
        terms = map(str, pods.query.order_by)
        return pods.order_by(*(OrderBy(Concat(term.removeprefix("-"), _NO_TEXT), term[0] == "-") for term in terms))


class PendingWorkloadFilter(ScopedFilterSet):
    search = WordSearchFilter(["namespace", "name", "quota"], help_text="Part of the namespace, name or quota.")
    quota = django_filters.CharFilter(help_text="The quota that the pods are charged to directly.")
    subtree = django_filters.CharFilter(method="filter_subtree", help_text="A quota, together with its descendants.")
    namespace = django_filters.CharFilter()
    verdict = django_filters.ChoiceFilter(
        choices=list(CHECK_RESULTS.items()), method="filter_result", help_text="The result of the quota check."
    )
    cause = django_filters.ChoiceFilter(
        choices=[(code, code) for code in (*BLOCKER_CODES, NO_CAUSE)],
        method="filter_cause",
        help_text=f"The main reason why pods wait, or `{NO_CAUSE}` for workloads whose pods all start.",
    )
    starts = django_filters.BooleanFilter(
        method="filter_starts", widget=BooleanWidget, help_text="Whether at least one of the pods starts."
    )
    never_fits = django_filters.BooleanFilter(
        method="filter_never_fits",
        widget=BooleanWidget,
        help_text="Whether at least one of the pods is too large for every node that it selects, even an empty one.",
    )

    def filter_never_fits(self, workloads: PendingWorkloadQuerySet, _: str, never: bool) -> PendingWorkloadQuerySet:
        return workloads.filter(oversized__gt=0) if never else workloads.filter(oversized=0)

    def filter_cause(self, workloads: PendingWorkloadQuerySet, _: str, cause: str) -> PendingWorkloadQuerySet:
        return workloads.filter(cause="" if cause == NO_CAUSE else cause)

    def filter_starts(self, workloads: PendingWorkloadQuerySet, _: str, starts: bool) -> PendingWorkloadQuerySet:
        return workloads.filter(starting__gt=0) if starts else workloads.filter(starting=0)

    def filter_subtree(self, workloads: PendingWorkloadQuerySet, _: str, name: str) -> PendingWorkloadQuerySet:
        return workloads.filter(self.scope.in_subtree(name))

    def filter_result(self, workloads: PendingWorkloadQuerySet, _: str, result: str) -> PendingWorkloadQuerySet:
        return workloads.filter(CHECK_CONDITIONS[result])
