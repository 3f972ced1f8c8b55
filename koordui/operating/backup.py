"""A backup is gzipped JSON lines: a `BackupHeader`, then each table in batches of `TableRows`.

The header lists the applied migrations, so a later release can restore the backup, to SQLite or to PostgreSQL.
"""

import gzip
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import IO, Any, Literal

import msgspec
from django.db import connection, models
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.state import ProjectState
from django.db.models.functions import Cast
from django.utils import timezone
from msgspec import Struct

from koordui.db.bulk import BATCH, batches
from koordui.db.fields import StructField

# A session's key would let whoever reads the file sign in. Leases and stored responses are short-lived.
# The database may not be migrated yet, so a table's earlier names are here too.
_LEFT_OUT = ("django_session", "cluster_lease", "web_submission", "web_idempotentrequest")


class BackupError(Exception):
    """The message names the cause and the remedy."""


class BackupHeader(Struct):
    format: Literal["koordui backup 1"]
    time: datetime
    migrations: list[tuple[str, str]]


class TableRows(Struct):
    table: str
    columns: list[str]
    rows: list[Any]


def tables(state: ProjectState) -> dict[str, type[models.Model]]:
    return {model._meta.db_table: model for model in state.apps.get_models(include_auto_created=True)}


def current_names(migrations: Iterable[tuple[str, str]], loader: MigrationLoader) -> list[tuple[str, str]]:
    """Earlier databases and backups name migrations that others have replaced, one for one."""
    successors = {old: new for new, migration in loader.replacements.items() for old in migration.replaces}
    return sorted({successors.get(migration, migration) for migration in migrations})


def require_known(migrations: list[tuple[str, str]], loader: MigrationLoader, owner: str) -> None:
    if unknown := sorted(set(migrations) - loader.graph.nodes.keys()):
        raise BackupError(
            f"{owner} is from a later version of koordui: it has the migration {'.'.join(unknown[0])}. Upgrade first."
        )


def write(file: IO[bytes]) -> int:
    """Returns the number of rows."""
    count = 0
    with _snapshot(), gzip.GzipFile("", "wb", 3, file) as compressed:
        loader = MigrationLoader(connection)
        if not (applied := current_names(loader.applied_migrations, loader)):
            raise BackupError("The database is empty. Check DATABASE_URL and --data-dir.")
        require_known(applied, loader, "The database")
        compressed.write(msgspec.json.encode(BackupHeader("koordui backup 1", timezone.now(), applied)) + b"\n")
        for table, model in tables(loader.project_state(applied)).items():
            for batch in _batches(model) if table not in _LEFT_OUT else ():
                compressed.write(msgspec.json.encode(batch) + b"\n")
                count += len(batch.rows)
    file.flush()
    return count


@contextmanager
def _snapshot() -> Iterator[None]:
    """Every read in the block sees the same moment, and no writer is blocked."""
    with connection.cursor() as cursor:
        cursor.execute("BEGIN" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


def _batches(model: type[models.Model]) -> Iterator[TableRows]:
    fields = model._meta.concrete_fields
    values = [Cast(f.attname, models.TextField()) if isinstance(f, StructField) else f.attname for f in fields]
    for rows in batches(model._base_manager.order_by("pk").values_list(*values).iterator(BATCH)):
        yield TableRows(model._meta.db_table, [field.attname for field in fields], rows)
