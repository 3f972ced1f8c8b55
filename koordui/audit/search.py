"""Text search in a long audit history, through a trigram index that `migrate` creates where it can.

The index never decides what matches. It only lets the database skip the entries that cannot match.
"""

from collections.abc import Sequence
from typing import NamedTuple

from django.db import connection
from django.db.models import Q, QuerySet
from django.db.models.expressions import RawSQL

from koordui.audit.models import AuditEntry

SEARCHED_COLUMNS = ("actor", "action", "object", "reason")
_MAX_CANDIDATES = 10_000
"""Up to this many candidates are fetched by id. If there are more, a scan from the newest entry soon fills a page."""


class Partition(NamedTuple):
    """The entries that meet `condition` and, if there are `scopes`, whose scope contains one of them."""

    condition: Q
    scopes: Sequence[str] = ()


def matching(
    entries: QuerySet[AuditEntry], partition: Partition, words: Sequence[str], known: Sequence[str]
) -> QuerySet[AuditEntry]:
    """The `entries` that are in `partition` and have each of `words` in a searched column.

    `known` are values that `entries` is already filtered by. They only narrow the lookup in the index.
    """
    entries = entries.filter(
        partition.condition,
        Q(*(Q(scope__contains=scope) for scope in partition.scopes), _connector=Q.OR),
        *(Q(*((f"{column}__icontains", word) for column in SEARCHED_COLUMNS), _connector=Q.OR) for word in words),
    )
    # PostgreSQL finds its index by itself.
    if connection.vendor == "sqlite" and (words or partition.scopes):
        return entries.filter(_candidates([*words, *known], partition.scopes))
    return entries


def _trigrams(text: str) -> str:
    trigrams = {text[start : start + 3] for start in range(len(text) - 2)}
    return " AND ".join('"' + trigram.replace('"', '""') + '"' for trigram in sorted(trigrams))


def _candidates(words: Sequence[str], scopes: Sequence[str]) -> Q:
    terms = [*map(_trigrams, words), " OR ".join(map(_trigrams, scopes))]
    if not (query := " AND ".join(f"({term})" for term in terms if term)):
        return Q()
    found = f"SELECT rowid FROM audit_text WHERE audit_text MATCH %s ORDER BY rowid DESC LIMIT {_MAX_CANDIDATES}"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT count(*), max(rowid), json_group_array(rowid) FROM ({found})", [query])
        count, last, ids = cursor.fetchone()
    if count < _MAX_CANDIDATES:
        return Q(pk__in=RawSQL("SELECT value FROM json_each(%s)", [ids]))
    return Q(pk__lte=last)
