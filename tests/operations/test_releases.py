import gzip
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from django.conf import settings
from django.core.management import call_command

from koordui.sandbox.postgres import Postgres

RELEASES = Path(__file__).with_name("releases")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def migrate(finished, folder):
    kubeconfig = {"current-context": "test", "contexts": [{"name": "test", "context": {}}], "clusters": [], "users": []}
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    finished("migrate", "--data-dir", folder, KOORDUI_KUBECONFIG=str(folder / "kubeconfig"))


@pytest.mark.parametrize("release", re.findall(r"^## (\d\S+)", CHANGELOG.read_text(), re.MULTILINE))
def test_the_database_of_each_release_opens_whole(release, finished, tmp_path):
    """If it fails for a missing column, a released migration was edited. Add a new one instead."""
    (tmp_path / "koordui.sqlite3").write_bytes(gzip.decompress((RELEASES / f"{release}.sqlite3.gz").read_bytes()))
    migrate(finished, tmp_path)
    # A backup reads every column of every table.
    finished("backup", tmp_path / "backup", "--data-dir", tmp_path)

    environment = settings.ENVIRONMENT | {"DATABASE_URL": "", "KOORDUI_DATA_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, RELEASES / "contents.py"], env=environment)
    assert json.loads(output) == {
        "identity": ["team", "", ["default"], True],
        "the lead's subtrees": ["team"],
        "the lead's history": ["quota.update", "quota.create"],
        "the lead's changes": 2,
        "the lead's usage": [["team", 0.1, False]],
        "the lead's statement": [["team", "2.10"]],
        "users": {"admin": True, "team-lead": False},
        "token": "admin",
        "grants": {"admin": ["Admin", ""], "team-lead": ["Editor", "team"]},
        "change": ["applied", "For the launch", [["team", {"cpu": "2"}]]],
        "steps": [["update team", "done"]],
        "pins": [["quota team", {"cpu": "2"}]],
        "entry": ["admin", "quota.update", {"cpu": "1"}, {"cpu": "2"}, "applied"],
        "history": ["quota.create", "token.create", "quota.update", "quota.pin"],
        "usage": {"1000": [0, 0, 0, 0], "1001": [2000, 1000, 4000, 2000], "1002": [4000, 2000, 8000, 4000]},
    }


def test_a_backup_of_0_1_0_replaces_a_database_of_0_1_0_and_moves_to_postgresql(finished, tmp_path):
    """Tables and columns have been renamed since, both in the backup and in the database that is replaced."""
    data, backup = tmp_path / "data", tmp_path / "backup"
    data.mkdir()
    (data / "koordui.sqlite3").write_bytes(gzip.decompress((RELEASES / "0.1.0.sqlite3.gz").read_bytes()))
    finished("backup", backup, "--data-dir", data)
    assert b'"table":"cluster_mirrored"' in gzip.decompress(backup.read_bytes())

    def contents(url):
        environment = settings.ENVIRONMENT | {"DATABASE_URL": url, "KOORDUI_DATA_DIR": str(data)}
        return json.loads(subprocess.check_output([sys.executable, RELEASES / "contents.py"], env=environment))

    assert "No access was revoked" in finished("restore", backup, "--replace", "--data-dir", data)
    restored = contents("")
    assert (restored["token"], restored["steps"]) == ("admin", [["update team", "done"]])
    assert restored["the lead's statement"] == [["team", "2.10"]]
    with Postgres() as postgres:
        finished("restore", backup, "--keep-access", "--data-dir", data, DATABASE_URL=postgres.url)
        assert contents(postgres.url) == restored


def test_a_quota_that_0_1_0_saw_deleted_keeps_its_name_and_parent(finished, tmp_path):
    """So its roles lapse if the name is used elsewhere after the upgrade."""
    path = tmp_path / "koordui.sqlite3"
    path.write_bytes(gzip.decompress((RELEASES / "0.1.0.sqlite3.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM cluster_mirrored")
        database.execute(
            "UPDATE audit_entry SET action = 'quota.delete', after = NULL,"
            " before = json_set(before, '$.parent', 'north') WHERE action = 'quota.update'"
        )
    migrate(finished, tmp_path)

    with closing(sqlite3.connect(path)) as database:
        found = database.execute("SELECT key, parent_key, current, deleted IS NOT NULL FROM accounts_quotaidentity")
        assert found.fetchall() == [("team", "north", True, True)]


def test_a_loan_and_a_refusal_that_0_1_0_stored_stay_a_loan_and_stay_withheld(finished, tmp_path):
    path = tmp_path / "koordui.sqlite3"
    path.write_bytes(gzip.decompress((RELEASES / "0.1.0.sqlite3.gz").read_bytes()))
    refusal = {"code": "refused", "object": "", "field": "", "message": "It clashes with another team."}
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "UPDATE changes_change SET loan = 'running', expires_at = created, problems = ? WHERE source = 'api'",
            [json.dumps([refusal])],
        )
    migrate(finished, tmp_path)

    with closing(sqlite3.connect(path)) as database:
        [(name, undo)] = database.execute("SELECT name, undo FROM changes_lentobject")
        [(problems,)] = database.execute("SELECT problems FROM changes_change WHERE source = 'api'")
    undo = json.loads(undo)
    assert (name, undo["before"]["min"], undo["after"]["min"]) == ("team", {"cpu": "2"}, {"cpu": "1"})
    assert json.loads(problems) == [refusal | {"mentions": ["*"]}]


@pytest.mark.parametrize(
    ("mode", "overrides", "held"),
    [("control", {}, True), ("control", {"version": "v1.8"}, False), ("observe", {}, False)],
)
def test_control_mode_waits_for_an_admin_if_nodes_would_get_an_older_releases_values(
    finished, tmp_path, mode, overrides, held
):
    path = tmp_path / "koordui.sqlite3"
    path.write_bytes(gzip.decompress((RELEASES / "0.1.0.sqlite3.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:
        values = [mode, json.dumps({"version": "v1.5.0"}), json.dumps(overrides)]
        database.execute("UPDATE cluster_cluster SET held = 0, mode = ?, detected = ?, overrides = ?", values)
    migrate(finished, tmp_path)

    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT held FROM cluster_cluster").fetchall() == [(held,)]


def test_the_migrations_describe_the_models(stack):
    call_command("makemigrations", check_changes=True, dry_run=True)
