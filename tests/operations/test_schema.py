"""An empty database gets its tables from the models, and an older one from migrations. Both must end up the same."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
from django.conf import settings

from koordui.sandbox.postgres import Postgres

CREATE = "import django; django.setup(); from koordui.db import schema; schema.create_if_empty()"
MIGRATIONS = "SELECT app, name FROM django_migrations"
# Django makes these names from the first names of a table and its columns, and finds them again by introspection.
GENERATED_NAME = re.compile(r"\w+_[0-9a-f]{8}\w*|\w+_(pkey|key)\b")


def build(folder, url="", from_models=False):
    options = {"env": settings.ENVIRONMENT | {"DATABASE_URL": url, "KOORDUI_DATA_DIR": str(folder)}, "check": True}
    if from_models:
        subprocess.run([sys.executable, "-c", CREATE], **options)
        subprocess.run([sys.executable, "-m", "django", "migrate", "--skip-checks", "--check"], **options)
    subprocess.run([sys.executable, "-m", "django", "migrate", "--skip-checks", "-v0"], **options)


def rows(database, *queries):
    return sorted(GENERATED_NAME.sub("", repr(row)) for query in queries for row in database.execute(query))


def definitions(create_table):
    """The order of columns does not matter, nor that of NOT NULL and DEFAULT."""
    return sorted(sorted(re.findall(r"[^\s\"()]+", part)) for part in re.split(r", | \(", create_table))


def of_sqlite(folder, **options):
    build(folder, **options)
    with closing(sqlite3.connect(folder / "koordui.sqlite3")) as database:
        tables = database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
        parts = {name: definitions(sql) for name, sql in tables}
        others = "SELECT tbl_name, sql FROM sqlite_master WHERE type != 'table'"
        return parts, rows(database, others, "SELECT * FROM sqlite_stat1", MIGRATIONS)


def of_postgresql(folder, **options):
    with Postgres() as postgres:
        build(folder, postgres.url, **options)
        with psycopg.connect(postgres.url) as database:
            return rows(
                database,
                "SELECT table_name, column_name, udt_name, character_maximum_length, collation_name, is_nullable,"
                " column_default, is_identity, generation_expression"
                " FROM information_schema.columns WHERE table_schema = 'public'",
                "SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint",
                "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
                "SELECT relname, relpersistence, reloptions FROM pg_class"
                " WHERE relkind IN ('r', 'v', 'm') AND relnamespace = 'public'::regnamespace",
                "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal",
                "SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext",
                MIGRATIONS,
            )


def test_on_sqlite(tmp_path):
    """If it fails after a new migration with SQL of its own, name that migration in koordui/db/schema.py."""
    assert of_sqlite(tmp_path / "created", from_models=True) == of_sqlite(tmp_path / "migrated")


def test_on_postgresql(tmp_path):
    assert of_postgresql(tmp_path, from_models=True) == of_postgresql(tmp_path)
