"""Finding text in a long history, through an index of its three-letter runs (the migration makes it).

The index never decides what matches. It only spares the database from reading entries that cannot.
"""

from collections.abc import Sequence
from typing import NamedTuple

from django.db import connection
from django.db.models import Q, QuerySet
from django.db.models.expressions import RawSQL

from koordui.audit.models import AuditEntry

SEARCHED = ("actor", "action", "object", "reason")
_FEW = 10_000
"""Up to this many candidates are fetched one by one. With more, walking back in time soon fills a page."""


class Partition(NamedTuple):
    """The entries that meet `condition` and, if there are `scopes`, whose scope holds one of them."""

    condition: Q
    scopes: Sequence[str] = ()


def matching(
    entries: QuerySet[AuditEntry], part: Partition, words: Sequence[str], known: Sequence[str]
) -> QuerySet[AuditEntry]:
    """Those of `entries` that are in `part`, and have each of `words` in a searched column.

    `known` are values that all of `entries` have in searched columns.
    """
    entries = entries.filter(
        part.condition,
        Q(*(Q(scope__contains=scope) for scope in part.scopes), _connector=Q.OR),
        *(Q(*((f"{column}__icontains", word) for column in SEARCHED), _connector=Q.OR) for word in words),
    )
    # PostgreSQL finds its index by itself.
    if connection.vendor == "sqlite" and (words or part.scopes):
        return entries.filter(_candidates([*words, *known], part.scopes))
    return entries


def _runs(text: str) -> str:
    runs = {text[start : start + 3] for start in range(len(text) - 2)}
    return " AND ".join('"' + run.replace('"', '""') + '"' for run in sorted(runs))


def _candidates(words: Sequence[str], scopes: Sequence[str]) -> Q:
    terms = [*map(_runs, words), " OR ".join(map(_runs, scopes))]
    if not (query := " AND ".join(f"({term})" for term in terms if term)):
        return Q()
    found = f"SELECT rowid FROM audit_text WHERE audit_text MATCH %s ORDER BY rowid DESC LIMIT {_FEW}"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT count(*), max(rowid), json_group_array(rowid) FROM ({found})", [query])
        count, last, ids = cursor.fetchone()
    if count < _FEW:
        return Q(pk__in=RawSQL("SELECT value FROM json_each(%s)", [ids]))
    return Q(pk__lte=last)
