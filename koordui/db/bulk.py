"""Writing many rows at once, without building a model instance for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from django.db import connection, models, transaction

T = TypeVar("T")
BATCH = 500
"""Rows in one transaction or ``IN`` list. It is small, so that no other writer waits long."""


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
    statement = (
        f"INSERT INTO {quote(model._meta.db_table)} ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))})"
        f" ON CONFLICT ({', '.join(columns[: len(unique)])})"
        f" DO UPDATE SET {', '.join(f'{column} = excluded.{column}' for column in columns[len(unique) :])}"
    )
    for batch in batches(rows):
        with transaction.atomic(savepoint=False), connection.cursor() as cursor:
            cursor.executemany(statement, batch)  # type: ignore[arg-type]


def analyze(filled: Iterable[type[models.Model]]) -> None:
    """Call it after a bulk load. Otherwise PostgreSQL plans queries for empty tables until autovacuum runs."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"ANALYZE {', '.join(connection.ops.quote_name(model._meta.db_table) for model in filled)}")
