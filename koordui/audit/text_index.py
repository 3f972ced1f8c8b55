"""On PostgreSQL, the trigram index of the audit history. It needs pg_trgm, and searches work without it."""

import logging

from django.db import DatabaseError, connection, transaction

log = logging.getLogger(__name__)

MISSING = (
    "Searching a long audit history is slower without the extension pg_trgm. To speed it up, have the database's "
    "administrator run `CREATE EXTENSION pg_trgm` in this database, and then run `koordui migrate`."
)
_INDEXED = ("UPPER(actor)", "UPPER(action)", "UPPER(object)", "UPPER(reason)", "scope")
_EXTENSION_SCHEMA = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'pg_trgm'"


def is_missing() -> bool:
    if connection.vendor != "postgresql":
        return False
    with connection.cursor() as cursor:
        cursor.execute("SELECT to_regclass('audit_entry') IS NOT NULL AND to_regclass('audit_text') IS NULL")
        return bool(cursor.fetchone()[0])


def create_if_possible(**_: object) -> None:
    """Runs after every `migrate`, so it also finds an extension that was added later."""
    if not is_missing():
        return
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            # Some services refuse even CREATE EXTENSION IF NOT EXISTS for an extension that exists.
            cursor.execute(_EXTENSION_SCHEMA)
            if not cursor.rowcount:
                cursor.execute("CREATE EXTENSION pg_trgm")
                cursor.execute(_EXTENSION_SCHEMA)
            (schema,) = cursor.fetchone()
            columns = ", ".join(f"{column} {schema}.gin_trgm_ops" for column in _INDEXED)
            # Not CONCURRENTLY, which would deadlock with the replicas that wait for their turn to migrate.
            cursor.execute(f"CREATE INDEX audit_text ON audit_entry USING gin ({columns})")
    except DatabaseError as error:
        log.warning("%s PostgreSQL said: %s", MISSING, str(error).partition("\n")[0])
