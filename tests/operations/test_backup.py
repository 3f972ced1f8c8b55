import contextlib
import gzip
import json
import sqlite3
from collections import defaultdict

import pytest
from django.conf import settings

from koordui.changes.models import Change, Pin
from koordui.sandbox.postgres import Postgres
from tests import people
from tests.builders import quota
from tests.changes.timing import repeat
from tests.quotas.changes.helpers import update
from tests.stack import eventually

# A restore adds to the history, holds the clusters, and records the migrations afresh.
CHANGED_BY_A_RESTORE = ("audit_entry", "cluster_cluster")


@pytest.fixture
def running():
    """The arguments and settings that lead a command to the test run's own koordui."""
    return ("--data-dir", settings.SCRATCH), {"DATABASE_URL": settings.ENVIRONMENT["DATABASE_URL"]}


@pytest.fixture
def back_up(stack, kube, api, cluster, finished, running, tmp_path):
    kube.create(quota("team", min=1, max=10))
    stack.settle()
    assert api.patch(f"{people.API}/quotas/team/?reason=naïve 😀", {"min": {"cpu": 2}}).status_code == 200
    Pin.objects.create(cluster=cluster, kind="quota", name="team", document={"text": "\0", "big": 10**30}, stopped="-")
    price = {"resource": "cpu", "since": "2027-01-01", "price": "0.000000001"}
    assert api.patch(f"{people.API}/prices/", {"currency": "EUR", "prices": [price]}).status_code == 200
    people.session(people.user("viewer", "viewer", quota="team"))

    def take():
        finished("backup", tmp_path / "backup", *running[0], **running[1])
        return tmp_path / "backup"

    yield take
    Pin.objects.all().delete()


def tables(file):
    found = defaultdict(list)
    for batch in map(json.loads, gzip.decompress(file.read_bytes()).splitlines()[1:]):
        found[batch["table"]] += [dict(zip(batch["columns"], row, strict=True)) for row in batch["rows"]]
    return found


def query(data, statement):
    with contextlib.closing(sqlite3.connect(data / "koordui.sqlite3")) as database:
        return database.execute(statement).fetchall()


def test_a_backup_moves_to_postgresql_and_on_to_sqlite_with_every_row(back_up, finished, tmp_path):
    first, second, third = back_up(), tmp_path / "second", tmp_path / "third"
    assert first.stat().st_mode & 0o777 == 0o600
    with Postgres() as postgres:
        there = "--data-dir", tmp_path / "postgresql"
        finished("restore", first, "--keep-access", *there, DATABASE_URL=postgres.url)
        finished("restore", first, "--replace", "--keep-access", *there, DATABASE_URL=postgres.url)
        finished("backup", second, *there, DATABASE_URL=postgres.url)
    finished("restore", second, "--keep-access", "--data-dir", tmp_path / "sqlite")
    finished("backup", third, "--data-dir", tmp_path / "sqlite")

    before, after = tables(first), tables(third)
    assert {"auth_user", "accounts_token", "accounts_grant", "changes_step", "changes_pin"} <= before.keys()
    assert "usage_pricelist" in before
    assert "django_session" not in before
    for table in before.keys() - CHANGED_BY_A_RESTORE:
        assert after[table] == before[table], table
    assert after["audit_entry"][: len(before["audit_entry"])] == before["audit_entry"]
    assert [entry["action"] for entry in after["audit_entry"][len(before["audit_entry"]) :]] == 2 * ["cluster.hold"]


def test_a_restored_database_leaves_the_cluster_alone(back_up, stack, kube, api, koordui, finished, tmp_path):
    stack.stop("apply")
    assert repeat(api, update("team", max={"cpu": 99}), query="confirm=true").status_code == 201
    assert api.patch(f"{people.API}/quotas/team/", {"min": {"cpu": 3}}).status_code == 202
    file, data = back_up(), tmp_path / "restored"
    Change.objects.all().delete()
    finished("restore", file, "--data-dir", data)
    assert query(data, "SELECT state FROM changes_change ORDER BY id DESC LIMIT 1") == [("failed",)]
    assert query(data, "SELECT state, time_zone FROM changes_schedule") == [("suspended", "UTC")]
    version = kube.get("ElasticQuota", "team", "default")["metadata"]["resourceVersion"]

    restored = koordui("up", "--data-dir", data, "--kubeconfig", stack.plane.kubeconfig).serving().synced()
    eventually(lambda: restored.cluster()["generation"])
    assert restored.cluster()["held"]
    assert "Another koordui" in finished("restore", file, "--replace", "--data-dir", data, status=1)
    assert restored.end(15) == 0
    assert kube.get("ElasticQuota", "team", "default")["metadata"]["resourceVersion"] == version


def test_nothing_is_overwritten_unasked_or_by_a_bad_file(back_up, finished, running, tmp_path):
    file, data = back_up(), tmp_path / "data"
    assert "exists already" in finished("backup", file, *running[0], **running[1], status=1)
    assert "koordui is running" in finished("restore", file, "--replace", *running[0], **running[1], status=1)
    finished("restore", file, "--data-dir", data)
    history = query(data, "SELECT * FROM audit_entry")
    assert "--replace" in finished("restore", file, "--data-dir", data, status=1)

    later = gzip.decompress(file.read_bytes()).replace(b'"migrations":[', b'"migrations":[["quotas","9999_later"],', 1)
    for content, cause in (
        (file.read_bytes()[:-20], "not a complete backup"),
        (gzip.compress(later), "a later version of koordui"),
    ):
        (tmp_path / "bad").write_bytes(content)
        assert cause in finished("restore", tmp_path / "bad", "--replace", "--data-dir", data, status=1)
    assert query(data, "SELECT * FROM audit_entry") == history


def test_a_restore_into_a_shared_folder_is_refused_in_a_sentence(finished, tmp_path):
    (file := tmp_path / "backup").touch()
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o1777)
    assert "is shared between users" in finished("restore", file, "--data-dir", shared, status=1)
