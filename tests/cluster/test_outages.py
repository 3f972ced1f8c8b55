"""Redis that does not answer, and a database that is full or out of service."""

import contextlib
import signal
import sqlite3

import psycopg
import pytest
import urllib3
from django.core.signals import request_started
from django.db import OperationalError, connection

from koordui.accounts import tokens
from koordui.audit.actors import KOORDUI
from koordui.changes.models import Change
from koordui.web import outages
from tests import builders, people
from tests.people import API, PAGES
from tests.stack import eventually


@pytest.fixture(autouse=True)
def _forget_full_disks(monkeypatch):
    monkeypatch.setattr(outages, "_last_full", float("-inf"))


def test_a_paused_redis_hangs_no_request_and_is_reported_and_work_resumes(stack, kube, admin, api):
    kube.create(builders.quota("team", max=5))
    stack.settle()
    headers = {"Authorization": f"Bearer {tokens.issue(admin, 'tests')}"}

    def banners():
        return people.session(admin).get(f"{PAGES}/status/").text

    stack.redis.child.process.send_signal(signal.SIGSTOP)
    try:
        kube.create(builders.quota("meanwhile", max=1))
        url, body = f"{stack.url}{API}/quotas/team/", {"max": {"cpu": "6"}}
        assert urllib3.request("PATCH", url, json=body, headers=headers, timeout=60, retries=False).status == 202
        eventually(lambda: "cannot reach its Redis" in banners())
        assert 'koordui_redis_down{cluster="test"} 1' in api.get("/metrics").text
    finally:
        stack.redis.child.process.send_signal(signal.SIGCONT)

    eventually(lambda: api.get(f"{API}/quotas/team/").json()["max"] == {"cpu": "6"}, 60)
    eventually(lambda: api.get(f"{API}/quotas/meanwhile/").status_code == 200)
    eventually(lambda: "Redis" not in banners())


@contextlib.contextmanager
def database_that_cannot_grow():
    connection.cursor().execute("PRAGMA max_page_count = 1")
    try:
        yield
    finally:
        connection.close()


def test_a_full_database_is_named_and_nothing_is_written(stack, kube, admin, api):
    if connection.vendor != "sqlite":
        pytest.skip("Only SQLite can be made full from a test.")
    api.raise_request_exception = False
    with connection.cursor() as cursor:
        cursor.execute("VACUUM")
    manifests = [builders.quota(f"team-{number}", max=1) for number in range(200)]

    with database_that_cannot_grow():
        answer = api.post(f"{API}/import/", {"apiVersion": "v1", "kind": "List", "items": manifests})
        health = api.get("/healthz")

    assert (answer.status_code, answer.json()["errors"][0]["code"]) == (507, "disk_full")
    assert "Nothing was written." in answer.json()["detail"]
    assert (health.status_code, health.json()) == (503, {"status": "the disk is full"})
    assert not Change.objects.exists()
    assert api.post(f"{API}/quotas/", {"name": "team", "namespace": "default", "max": {"cpu": 1}}).status_code == 201


def test_a_page_says_that_the_database_is_out_of_service(stack, admin):
    session = people.session(admin)
    session.raise_request_exception = False

    def refuse(*_):
        raise OperationalError from psycopg.errors.AdminShutdown()

    with connection.execute_wrapper(refuse):
        answer = session.get(f"{PAGES}/")
    assert answer.status_code == 503
    assert "database is unreachable" in answer.text


def caused_by(cause):
    error = OperationalError()
    error.__cause__ = cause
    return error


def test_a_fault_in_a_query_is_no_outage():
    with contextlib.closing(sqlite3.connect(":memory:")) as database, pytest.raises(sqlite3.Error) as caught:
        database.execute("SELECT nothing FROM nowhere")
    assert outages.outage(caused_by(caught.value)) is None
    assert outages.outage(caused_by(psycopg.errors.ProgramLimitExceeded())) is None
    assert outages.outage(caused_by(psycopg.OperationalError()))[0] == 503


def test_a_request_that_was_saved_before_the_disk_filled_is_not_called_unwritten(stack):
    request_started.send(None)
    KOORDUI.record("cluster.update")
    status, problem = outages.outage(caused_by(psycopg.errors.DiskFull()))
    assert status == 507
    assert "was saved" in problem.message
