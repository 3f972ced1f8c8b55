"""Reading the audit history: which entries a user may read, and which of their fields."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import Q

from koordui.accounts.access import Access, quota_path
from koordui.accounts.models import QuotaIdentity, Role
from koordui.audit.filters import EntryFilter
from koordui.audit.models import AuditEntry
from koordui.audit.search import SEARCHED_COLUMNS, Partition, matching
from koordui.core.problems import Invalid, Problem
from koordui.web.forms import form_problems

COUNTED_AHEAD = 1000
"""Counting stops this far past the end of a page, because counting a million entries is slow."""
MAX_OFFSET = 100_000


class HistoryPage(NamedTuple):
    entries: list[AuditEntry]
    total: int
    capped: bool
    """Whether counting stopped at `total`, and there are more entries."""


class History:
    """The entries that match a query and that the user may read. Raises Invalid for a bad query."""

    def __init__(self, access: Access, query: Mapping[str, Any], *conditions: Q) -> None:
        filterset = EntryFilter(query, AuditEntry.objects.filter(*conditions))
        if problems := form_problems(filterset.form):
            # A page lists these apart from its form, so each message names its field.
            raise Invalid(
                Problem("invalid", "", problem.field, f"{problem.field.capitalize()}: {problem.message}")
                for problem in problems
            )
        self.access, self.clusters = access, {cluster.name: cluster for cluster in access.clusters()}
        self.newest_first = filterset.form.cleaned_data["ordering"] != "time"
        entries = filterset.qs.order_by(*(("-time", "-id") if self.newest_first else ("time", "id")))
        words = filterset.form.cleaned_data["search"].split()
        known = [filterset.form.cleaned_data.get(column, "") for column in SEARCHED_COLUMNS]
        # With a query of its own, each partition can use an index that is already in order.
        self.partitions = [matching(entries, partition, words, known) for partition in self._readable()]

    def _readable(self) -> list[Partition]:
        """The entries that the user may read, in partitions that do not overlap."""
        access, user = self.access, self.access.user
        if access.has(Role.ADMIN):
            return [Partition(Q())]
        # Entries about accounts have no cluster. A deleted user may have had the same name.
        accounts = Q(cluster="", time__gte=user.date_joined)
        about_user = Q(object=user.username)
        partitions = [Partition(accounts & about_user), Partition(accounts & Q(actor=user.username) & ~about_user)]
        if access.has(Role.VIEWER):
            return [*partitions, Partition(~Q(cluster=""))]
        for cluster in self.clusters.values():
            keys = () if access.has(Role.VIEWER, cluster) else access.subtree_keys(Role.VIEWER, cluster)
            partitions.append(Partition(Q(cluster=cluster.name), [quota_path([key]) for key in keys]))
        return partitions

    def page(self, offset: int, limit: int) -> HistoryPage:
        if offset > MAX_OFFSET:
            message = f"Paging ends after {MAX_OFFSET:,} entries. Narrow the time range, or export the history."
            raise Invalid([Problem("too_deep", "", "offset", message)])
        counted = offset + limit + COUNTED_AHEAD
        found = (partition.values_list("time", "id")[: counted + 1] for partition in self.partitions)
        ids = [pk for _, pk in islice(heapq.merge(*found, reverse=self.newest_first), counted + 1)]
        shown = ids[offset : offset + limit]
        entries = AuditEntry.objects.in_bulk(shown)
        return HistoryPage([self._redacted(entries[pk]) for pk in shown], min(len(ids), counted), len(ids) > counted)

    def __iter__(self) -> Iterator[AuditEntry]:
        partitions = (partition.iterator() for partition in self.partitions)
        merged = heapq.merge(*partitions, key=lambda entry: (entry.time, entry.pk), reverse=self.newest_first)
        return map(self._redacted, merged)

    def _redacted(self, entry: AuditEntry) -> AuditEntry:
        user, cluster = self.access.user, self.clusters.get(entry.cluster)
        own = entry.actor == user.username and entry.time >= user.date_joined
        if not own and not self.access.has(Role.ADMIN, cluster):
            entry.address = entry.token = ""
        if entry.cluster and not self.access.has(Role.VIEWER, cluster):
            # The detail can be the cluster's own message, which may name any quota.
            entry.detail = ""
        return entry


def entries_of_quota(quota: QuotaIdentity) -> Q:
    """The entries of one quota, without those of other quotas that had its name. A pin's entries have no scope."""
    unscoped = Q(scope="") if quota.key == quota.name else Q(scope="", time__gte=quota.created)
    return Q(object=quota.name, action__startswith="quota.") & (Q(scope__endswith=f"/{quota.key}/") | unscoped)


def distinct_actions() -> list[str]:
    """Every action in the history. The query skips through the index, where DISTINCT would read all of it."""
    skip_scan = """
        WITH RECURSIVE found(name) AS (
            SELECT min(action) FROM audit_entry
            UNION ALL
            SELECT (SELECT min(action) FROM audit_entry WHERE action > name) FROM found WHERE name IS NOT NULL
        ) SELECT name FROM found WHERE name IS NOT NULL
    """
    with connection.cursor() as cursor:
        cursor.execute(skip_scan)
        return [name for (name,) in cursor.fetchall()]
