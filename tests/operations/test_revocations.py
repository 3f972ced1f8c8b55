"""What a restore does with access that was taken away after the backup."""

import contextlib
import re
import sqlite3

import pytest
from django.conf import settings
from django.contrib.auth.hashers import check_password

from tests import people

USERS = "/api/v1/users/"


@pytest.fixture
def back_up(stack, finished, tmp_path):
    def take(name):
        database = settings.ENVIRONMENT["DATABASE_URL"]
        finished("backup", tmp_path / name, "--data-dir", settings.SCRATCH, DATABASE_URL=database)
        return tmp_path / name

    return take


@pytest.fixture
def restore(finished, tmp_path):
    return lambda *arguments: finished("restore", *arguments, "--data-dir", tmp_path / "data")


@pytest.fixture
def rows(tmp_path):
    def query(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "data" / "koordui.sqlite3")) as database:
            return sorted(database.execute(statement).fetchall())

    return query


HOLDERS = "SELECT username FROM accounts_token JOIN auth_user ON auth_user.id = user_id"
ROLES = "SELECT username, role FROM accounts_grant JOIN auth_user ON auth_user.id = user_id"


def test_replacing_a_later_database_gives_back_nothing_that_it_took_away(api, back_up, restore, rows):
    team = {name: people.user(name, "editor") for name in ("leaked", "lowered", "revoked", "left", "deleted")}
    for name in ("leaked", "deleted"):
        people.rest(team[name])
    api.post("/api/v1/groups/", {"name": "platform"})
    api.patch(f"{USERS}revoked/", {"groups": ["platform"]})
    earlier = back_up("earlier")
    api.delete(f"/api/v1/tokens/{team['leaked'].tokens.get().pk}/")
    password = api.post(f"{USERS}leaked/password/").json()["password"]
    api.post("/api/v1/grants/", {"user": "lowered", "role": "viewer"})
    api.delete(f"/api/v1/grants/{team['revoked'].grants.get().pk}/")
    api.patch(f"{USERS}revoked/", {"groups": []})
    api.patch(f"{USERS}left/", {"is_active": False})
    api.delete(f"{USERS}deleted/")
    restore(back_up("later"), "--keep-access")

    said = restore(earlier, "--replace")
    assert "tokens revoked: 2, roles revoked or lowered: 3, users deactivated: 2" in said
    assert rows(HOLDERS) == [("admin",)]
    assert rows(ROLES) == [("admin", 3), ("leaked", 2), ("left", 2), ("lowered", 1)]
    assert rows("SELECT username FROM auth_user WHERE NOT is_active") == [("deleted",), ("left",)]
    assert rows("SELECT * FROM auth_user_groups") == []
    assert check_password(password, rows("SELECT password FROM auth_user WHERE username = 'leaked'")[0][0])
    assert rows("SELECT object FROM audit_entry WHERE action = 'token.revoke'") == [("deleted",), ("leaked",)]

    assert "even those that were revoked" in restore(earlier, "--replace", "--keep-access")
    assert rows(HOLDERS) == [("admin",), ("deleted",), ("leaked",)]


def test_a_database_that_cannot_know_what_was_revoked_gets_no_token(api, back_up, restore, rows):
    earlier = back_up("earlier")
    assert "every API token is revoked (1 in all)" in restore(earlier)
    assert (rows(HOLDERS), rows(ROLES)) == ([], [("admin", 3)])

    # Nor does one that is older than the backup. It does not take the newcomer for deleted.
    people.rest(people.user("newcomer", "viewer"))
    later = back_up("later")
    restore(earlier, "--replace", "--keep-access")
    assert "every API token is revoked (2 in all)" in restore(later, "--replace")
    assert (rows(HOLDERS), rows(ROLES)) == ([], [("admin", 3), ("newcomer", 1)])


def test_a_restore_that_leaves_no_admin_makes_one(api, back_up, restore, rows):
    earlier = back_up("earlier")
    assert people.rest(people.user("successor", "admin")).delete(f"{USERS}admin/").status_code == 204
    restore(back_up("later"), "--keep-access")

    password = re.search(r"Sign in as admin-2, with the password (\S+)", restore(earlier, "--replace"))[1]
    assert rows(ROLES) == [("admin-2", 3)]
    assert check_password(password, rows("SELECT password FROM auth_user WHERE is_active")[0][0])
