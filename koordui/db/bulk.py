"""Writing many rows at once, without building a model instance for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import TypeVar

from django.db import connection, models, transaction

T = TypeVar("T")
BATCH = 500
"""Rows in one transaction or ``IN`` list. It is small, so that no other writer waits long."""
_VALUES_A_STATEMENT = 200
"""On PostgreSQL, statements of this size store rows twice as fast as either single rows or a whole batch do."""


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def upsert(
    model: type[models.Model], unique: Sequence[str], others: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Insert or overwrite rows. Each row holds database values: first the `unique` columns, then the `others`."""
    quote = connection.ops.quote_name
    columns = [quote(column) for column in (*unique, *others)]
    insert = f"INSERT INTO {quote(model._meta.db_table)} ({', '.join(columns)})"
    placeholders = f"({', '.join(['%s'] * len(columns))})"
    on_conflict = (
        f"ON CONFLICT ({', '.join(columns[: len(unique)])})"
        f" DO UPDATE SET {', '.join(f'{column} = excluded.{column}' for column in columns[len(unique) :])}"
    )
    for batch in batches(rows):
        # PostgreSQL refuses a statement that writes one row twice.
        latest = {tuple(row[: len(unique)]): row for row in batch}
        with transaction.atomic(savepoint=False), connection.cursor() as cursor:
            for count, parts in groupby(batches(latest.values(), _VALUES_A_STATEMENT // len(columns)), len):
                statement = f"{insert} VALUES {', '.join([placeholders] * count)} {on_conflict}"
                cursor.executemany(statement, [list(chain(*part)) for part in parts])  # type: ignore[arg-type]


def analyze(filled: Iterable[type[models.Model]]) -> None:
    """Call it after a bulk load. Otherwise PostgreSQL plans queries for empty tables until autovacuum runs."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"ANALYZE {', '.join(connection.ops.quote_name(model._meta.db_table) for model in filled)}")
