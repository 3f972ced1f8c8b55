"""Filters, which mean the same on a page as in REST."""

from typing import Any

import django_filters
from django.db.models import Q, QuerySet
from django.utils import timezone

from koordui.cluster.models import Cluster
from quotas.models import SCHEDULER_LAG, PendingWorkload
from quotas.scope import in_quotas, named, on_node

STATES = {
    "over": "Over runtime",
    "starved": "Under min with demand",
    "blocked": "Pods wait on quota",
    "defective": "Has defects",
    "differs": "Scheduler differs",
    "borrowing": "Borrowing",
    "lending": "Lending",
}
VERDICTS = {"quota": "Blocked by quota", "budget": "Over budget", "other": "Not blocked by quota"}
BY_VERDICT = {"quota": Q(admitted=False), "budget": Q(admitted=True, within_budget=False), "other": Q(admitted=True)}


def in_state(cluster: Cluster, state: str) -> Q:
    """The quotas in one of `STATES`."""
    if state == "blocked":
        return Q(name__in=PendingWorkload.objects.filter(cluster=cluster, admitted=False).values("quota"))
    if state == "differs":
        return Q(differs_since__lte=timezone.now() - SCHEDULER_LAG)
    return Q(**{state: True})


class QuotaFilter(django_filters.FilterSet):
    parent = django_filters.CharFilter()
    namespace = django_filters.CharFilter()
    state = django_filters.ChoiceFilter(choices=list(STATES.items()), method="by_state")

    def by_state(self, rows: QuerySet[Any], _: str, state: str) -> QuerySet[Any]:
        return rows.filter(in_state(self.request.cluster, state))


class PodFilter(django_filters.FilterSet):
    search = django_filters.CharFilter(method="by_name", help_text="Part of `namespace/name`.")
    pending = django_filters.BooleanFilter(method="by_pending", help_text="Unfinished, and without a node.")
    quota = django_filters.CharFilter(method="by_quota", help_text="The quota that the pod itself lands in.")
    node = django_filters.CharFilter(method="by_node")
    namespace = django_filters.CharFilter()

    def by_name(self, rows: QuerySet[Any], _: str, text: str) -> QuerySet[Any]:
        return rows.filter(named(text))

    def by_pending(self, rows: QuerySet[Any], _: str, pending: bool) -> QuerySet[Any]:
        return (rows.filter if pending else rows.exclude)(on_node(self.request.cluster, ""))

    def by_node(self, rows: QuerySet[Any], _: str, node: str) -> QuerySet[Any]:
        return rows.filter(on_node(self.request.cluster, node))

    def by_quota(self, rows: QuerySet[Any], _: str, quota: str) -> QuerySet[Any]:
        return in_quotas(rows, self.request.cluster, Q(quota=quota))


class PendingWorkloadFilter(django_filters.FilterSet):
    quota = django_filters.CharFilter()
    namespace = django_filters.CharFilter()
    verdict = django_filters.ChoiceFilter(choices=list(VERDICTS.items()), method="by_verdict")

    def by_verdict(self, rows: QuerySet[Any], _: str, verdict: str) -> QuerySet[Any]:
        return rows.filter(BY_VERDICT[verdict])
