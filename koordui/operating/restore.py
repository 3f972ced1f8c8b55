"""Restores a backup in one transaction. Afterwards koordui writes nothing by itself until an admin resumes it."""

import gzip
import zlib
from collections.abc import Iterable
from datetime import datetime
from typing import IO, Any

import msgspec
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.management.color import no_style
from django.core.management.commands import migrate
from django.db import connection, models, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from koordui.accounts.tokens import COMMAND_LINE
from koordui.audit.models import AuditEntry
from koordui.changes import journal
from koordui.changes.models import Change, Schedule, Step
from koordui.changes.schedules import actions as schedules
from koordui.cluster.models import Cluster, Lease
from koordui.core.problems import Problem
from koordui.db import schema
from koordui.db.fields import StructField
from koordui.notifications import destinations
from koordui.operating import revocations
from koordui.operating.backup import BackupError, BackupHeader, TableRows, current_names, require_known, tables

_INTERRUPTED = "The database was restored from a backup taken while this change was in progress. Check the cluster."
_SUSPENDED = (
    "The database was restored from a backup, which lacks the windows that started later. "
    "Check that the cluster has its permanent values, and then resume the schedule."
)


class _MigrateInTransaction(migrate.Command):
    """PostgreSQL cannot alter a table while the checks of rows that an earlier migration wrote are still deferred."""

    def migration_progress_callback(self, action: str, migration: Any = None, fake: bool = False) -> None:
        if action == "apply_success" and connection.vendor == "postgresql":
            connection.check_constraints()


def restore(file: IO[bytes], replace: bool, keep_access: bool = False) -> tuple[datetime, list[str]]:
    """Returns when the backup was taken, and messages about its accounts. Raises BackupError."""
    try:
        with gzip.open(file) as lines, connection.constraint_checks_disabled(), transaction.atomic():
            header = msgspec.json.decode(lines.readline(), type=BackupHeader)
            replaced = revocations.snapshot_access()
            _drop_tables(replace)
            _load(_create_tables(header), (msgspec.json.decode(line, type=TableRows) for line in lines))
            call_command(_MigrateInTransaction(), verbosity=0, skip_checks=True)
            if keep_access:
                notes = ["Users, passwords, roles and tokens are as in the backup, even those that were revoked since."]
            elif replaced and revocations.is_later_state(replaced):
                notes = revocations.repeat_revocations(replaced)
            else:
                notes = revocations.revoke_all_tokens()
            _hold_clusters(header.time)
            notes += destinations.forget_past(COMMAND_LINE, keep_enabled=keep_access)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise BackupError(f"This is not a complete backup from `koordui backup`: {error}.") from error
    return header.time, notes


def _drop_tables(replace: bool) -> None:
    present = set(connection.introspection.table_names())
    if Lease._meta.db_table in present and Lease.objects.filter(expires__gt=timezone.now()).exists():
        raise BackupError(
            "koordui is running on this database. "
            f"Stop all of its processes, wait {settings.LEASE_SECONDS:g} s, and try again."
        )
    if not replace and any(model._meta.db_table in present and model.objects.exists() for model in (User, AuditEntry)):
        raise BackupError(
            "The database already holds users or history. Back it up, then give --replace to discard them."
        )
    # The database may be from an earlier release, whose tables had other names.
    loader = MigrationLoader(connection)
    applied = [migration for migration in loader.applied_migrations if migration in loader.graph.nodes]
    ours = {*tables(loader.project_state(applied)), *connection.introspection.django_table_names()}
    # On SQLite, the history's text index is a table without a model.
    ours |= {MigrationRecorder.Migration._meta.db_table, "audit_text"}
    with connection.schema_editor() as editor:
        for table in sorted(present & ours):
            editor.execute(editor.sql_delete_table % {"table": editor.quote_name(table)})


def _create_tables(header: BackupHeader) -> dict[str, type[models.Model]]:
    """Create the tables as they were in the release that took the backup."""
    executor = MigrationExecutor(connection)
    applied = current_names(header.migrations, executor.loader)
    require_known(applied, executor.loader, "The backup")
    everything = executor.migration_plan(executor.loader.graph.leaf_nodes())
    plan = [step for step in everything if (step[0].app_label, step[0].name) in applied]
    return tables(schema.create() if plan == everything else executor.migrate(applied, plan))


def _load(known: dict[str, type[models.Model]], batches: Iterable[TableRows]) -> None:
    quote = connection.ops.quote_name
    with connection.cursor() as cursor:
        for batch in batches:
            by_name = {f.attname: f for f in known[batch.table]._meta.concrete_fields} if batch.table in known else {}
            if by_name.keys() != set(batch.columns):
                raise BackupError(
                    f"The backup's table {batch.table} does not match the migrations that the backup lists."
                )
            fields = [by_name[name] for name in batch.columns]
            columns, placeholders = ", ".join(quote(str(f.column)) for f in fields), ", ".join(["%s"] * len(fields))
            rows = [list(map(_db_value, fields, row)) for row in batch.rows]
            cursor.executemany(f"INSERT INTO {quote(batch.table)} ({columns}) VALUES ({placeholders})", rows)
        connection.check_constraints()
        for statement in connection.ops.sequence_reset_sql(no_style(), list(known.values())):
            cursor.execute(statement)


def _db_value(field: "models.Field[Any, Any]", value: Any) -> Any:
    if value is None or isinstance(field, StructField):
        return value
    return field.get_db_prep_save(field.to_python(value), connection)


def _hold_clusters(taken: datetime) -> None:
    for change in Change.objects.filter(state__in=Change.IN_PROGRESS):
        begun = change.steps.filter(state=Step.State.DONE).exists()
        state = Change.State.PARTIAL if begun else Change.State.FAILED
        journal.finish(change, state, [Problem("restored", "", "", _INTERRUPTED)])
    for schedule in Schedule.objects.filter(state=Schedule.State.ACTIVE):
        schedules.stop(schedule, Schedule.State.SUSPENDED, [Problem("restored", "", "", _SUSPENDED)])
    Step.objects.filter(awaiting_watch=True).update(awaiting_watch=False)
    reason = f"The database was restored from a backup of {taken:%Y-%m-%d %H:%M} UTC."
    for cluster in Cluster.objects.all():
        cluster.update(held=True, listed=False, synced=False)
        COMMAND_LINE.record("cluster.hold", cluster=cluster.name, object=cluster.name, reason=reason)
