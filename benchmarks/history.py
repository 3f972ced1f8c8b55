"""Times the audit page on a scratch database of a million entries: ``python -m benchmarks.history [--postgresql]``."""

import argparse
import contextlib
import os
import random
import tempfile
import time
from datetime import UTC, datetime, timedelta

import django
import psutil

from koordui.sandbox.postgres import Postgres

ENTRIES = 1_000_000
RUNS = 3
START = datetime(2025, 1, 1, tzinfo=UTC)
COLUMNS = ("time", "actor", "action", "cluster", "object", "scope", "reason", "outcome", "before", "after", "change")
BLANK = ("token", "address", "detail", "source")
READERS = {"admin": "", "viewer": "", "dept-lead": "dept-3", "team-lead": "team-0123", "idle-lead": "dept-idle"}
CASES = [
    *((reader, "") for reader in READERS),
    ("admin", "page=40"),
    ("admin", "actor=user-7"),
    ("admin", "actor=nobody"),
    ("admin", "object=team-0123"),
    ("admin", "action=quota.update&outcome=partial"),
    ("admin", "actor=argocd&action=policy.update"),
    ("admin", "cluster=prod&outcome=failed"),
    ("admin", "until=2025-01-02"),
    ("admin", "search=OPS-12345"),
    ("admin", "search=nowhere"),
    ("admin", "search=team-012"),
    ("admin", "search=training"),
    ("admin", "search=migration"),
    ("admin", "search=training&until=2025-02-01"),
    ("admin", "search=training&actor=argocd"),
    ("admin", "search=zq"),
    ("viewer", "action=quota.update&outcome=partial"),
    ("viewer", "search=OPS-12345"),
    ("dept-lead", "object=team-0123"),
    ("dept-lead", "outcome=failed"),
    ("dept-lead", "actor=argocd"),
    ("dept-lead", "action=policy.update"),
    ("dept-lead", "search=nowhere"),
    ("dept-lead", "search=training"),
]


def entries():
    """A tool makes 30% of them, with no reason. The word "migration" occurs only in the oldest 3%."""
    chance = random.Random(0)
    for number in range(ENTRIES):
        team, user, kind = chance.randrange(5000), f"user-{chance.randrange(200)}", chance.random()
        quota = ("prod" if team % 10 else "staging", f"team-{team:04}", f"/dept-{team % 20}/team-{team:04}/")
        why = "migration" if number < ENTRIES * 0.03 else chance.choice(["training", "launch", "cleanup", "review"])
        outcome = "failed" if chance.random() < 0.01 else "applied"
        documents = ('{"max":{"cpu":"' + cpu + '","memory":"64Gi"},"min":{"cpu":"8"}}' for cpu in ("16", "32"))
        if kind < 0.1:
            what = (user, "user.sign_in", "", user, "", "", outcome, None, None, None)
        elif kind < 0.2:
            what = (user, "policy.update", "prod", "colocation", "", why, outcome, *documents, number)
        elif kind < 0.5:
            what = ("argocd", "quota.update", *quota, "", "applied", *documents, number)
        else:
            what = (user, "quota.update", *quota, f"OPS-{number // 10} {why}", outcome, *documents, number)
        yield (START + timedelta(seconds=30 * number)).replace(tzinfo=None).isoformat(" "), *what


def fill():
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.db import connection, transaction

    from koordui.accounts.models import Grant, Role
    from koordui.cluster.models import Cluster
    from koordui.db.bulk import batches

    call_command("migrate", verbosity=0)
    prod, _ = (Cluster.objects.create(name=name, configured=True) for name in ("prod", "staging"))
    for name, quota in READERS.items():
        role = Role.ADMIN if name == "admin" else Role.VIEWER
        Grant.objects.create(
            user=User.objects.create(username=name), role=role, cluster=(quota and prod) or None, quota=quota
        )
    values = ", ".join(["%s"] * len(COLUMNS) + ["''"] * len(BLANK))
    insert = f"INSERT INTO audit_entry ({', '.join(COLUMNS + BLANK)}) VALUES "
    with connection.cursor() as cursor:
        for chunk in batches(entries(), 50_000):
            with transaction.atomic():
                for rows in batches(chunk, 1000):
                    cursor.execute(insert + ", ".join([f"({values})"] * len(rows)), [v for row in rows for v in row])
        if connection.vendor == "postgresql":
            cursor.execute("VACUUM ANALYZE audit_entry")  # As its autovacuum would have by now.


def measure():
    """CPU time of a page, that of the PostgreSQL session included."""
    from django.contrib.auth.models import User
    from django.db import connection
    from django.test import Client

    from koordui.bootstrap import collect_static

    def spent():
        session = connection.vendor == "postgresql" and psutil.Process(connection.connection.info.backend_pid)
        workers = session and sum(session.parent().cpu_times()[2:4])
        return time.process_time() + (session and sum(session.cpu_times()[:2])) + workers

    collect_static()
    client = Client(headers={"host": "localhost"})
    for reader, query in CASES:
        client.force_login(User.objects.get(username=reader))
        response = client.get(f"/audit/?{query}")
        assert response.status_code == 200
        start = spent()
        for _ in range(RUNS):
            client.get(f"/audit/?{query}")
        rows = response.text.count('<tr id="entry-')
        print(f"{(spent() - start) / RUNS * 1000:5.0f} ms  {rows:2} rows  {reader:10} {query}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgresql", action="store_true")
    with contextlib.ExitStack() as exits:
        os.environ.update(
            DATABASE_URL=exits.enter_context(Postgres()).url if parser.parse_args().postgresql else "",
            KOORDUI_DATA_DIR=exits.enter_context(tempfile.TemporaryDirectory()),
            DJANGO_SETTINGS_MODULE="koordui.settings",
        )
        django.setup()
        fill()
        measure()
