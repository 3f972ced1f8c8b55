"""Which entries a reader gets, and how much of each."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import Q

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity, Role
from koordui.audit.filters import EntryFilter
from koordui.audit.models import AuditEntry
from koordui.audit.search import SEARCHED, matching
from koordui.core.problems import Invalid, Problem

COUNTED_AHEAD = 1000
"""Counting stops this far past the end of a page, since a million entries cannot be counted at once."""
MAX_OFFSET = 100_000


class HistoryPage(NamedTuple):
    entries: list[AuditEntry]
    total: int
    capped: bool
    """There are more than `total`."""


class History:
    """The entries that match a query and that the user may read. Raises Invalid for a bad query."""

    def __init__(self, access: Access, query: Mapping[str, Any], *conditions: Q) -> None:
        chosen = EntryFilter(query, AuditEntry.objects.filter(*conditions))
        if not chosen.is_valid():
            raise Invalid(
                Problem("invalid", "", field, f"{field.capitalize()}: {message}")
                for field, messages in chosen.errors.items()
                for message in messages
            )
        self.access = access
        self.newest_first = chosen.form.cleaned_data["ordering"] != "time"
        entries = chosen.qs.order_by(*(("-time", "-id") if self.newest_first else ("time", "id")))
        words = chosen.form.cleaned_data["search"].split()
        known = [chosen.form.cleaned_data.get(column, "") for column in SEARCHED]
        # Asked one by one, each part can use an index that is already in order.
        self.parts = [matching(entries, part, words, known) for part in access.history()]

    def slice(self, offset: int, limit: int) -> HistoryPage:
        if offset > MAX_OFFSET:
            message = f"Paging ends after {MAX_OFFSET:,} entries. Narrow the time range, or export the history."
            raise Invalid([Problem("too_deep", "", "offset", message)])
        counted = offset + limit + COUNTED_AHEAD
        found = (part.values_list("time", "id")[: counted + 1] for part in self.parts)
        ids = [pk for _, pk in islice(heapq.merge(*found, reverse=self.newest_first), counted + 1)]
        shown = ids[offset : offset + limit]
        entries = AuditEntry.objects.in_bulk(shown)
        return HistoryPage([self._redacted(entries[pk]) for pk in shown], min(len(ids), counted), len(ids) > counted)

    def __iter__(self) -> Iterator[AuditEntry]:
        parts = (part.iterator() for part in self.parts)
        merged = heapq.merge(*parts, key=lambda entry: (entry.time, entry.pk), reverse=self.newest_first)
        return map(self._redacted, merged)

    def _redacted(self, entry: AuditEntry) -> AuditEntry:
        if not self.access.made(entry) and not self.access.has_on_cluster_of(Role.ADMIN, entry):
            entry.address = entry.token = ""
        if entry.cluster and not self.access.has_on_cluster_of(Role.VIEWER, entry):
            # These can be the cluster's own words, which may name any quota.
            entry.detail = ""
        return entry


def entries_of_quota(quota: QuotaIdentity) -> Q:
    """The entries of one quota, and not those of others that have had its name. A pin's entries have no scope."""
    unscoped = Q(scope="") if quota.key == quota.name else Q(scope="", time__gte=quota.created)
    return Q(object=quota.name, action__startswith="quota.") & (Q(scope__endswith=f"/{quota.key}/") | unscoped)


def actions() -> list[str]:
    """Every action that occurs, found by hopping through the index rather than reading all of it."""
    hops = """
        WITH RECURSIVE found(name) AS (
            SELECT min(action) FROM audit_entry
            UNION ALL
            SELECT (SELECT min(action) FROM audit_entry WHERE action > name) FROM found WHERE name IS NOT NULL
        ) SELECT name FROM found WHERE name IS NOT NULL
    """
    with connection.cursor() as cursor:
        cursor.execute(hops)
        return [name for (name,) in cursor.fetchall()]
