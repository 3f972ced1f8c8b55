"""Every option against every write in the OpenAPI schema: it is honoured, or the request is a 400 that names it."""

import contextlib
import json
import re
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
from django.apps import apps
from django.db import transaction
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.changes import journal
from koordui.changes.models import Change, Schedule
from koordui.core.problems import Problem
from koordui.web.models import IdempotentRequest
from tests.builders import pod, quota
from tests.people import API
from tests.quotas.changes.helpers import update
from tests.urls.visitor import Visitor

pytestmark = pytest.mark.usefixtures("unhurried")

LATER = f"{timezone.now() + timedelta(days=2):%Y-%m-%dT%H:%M:%SZ}"
# A request that succeeds for each write. A name in braces is one of the world's ids, and C is the cluster.
SAMPLES = {
    "PATCH C/": {"frozen": True},
    "POST C/quotas/": {"name": "fresh", "parent": "dept", "max": {"cpu": 1}},
    "PATCH C/quotas/search/": {"max": {"cpu": 12}},
    "DELETE C/quotas/search/": None,
    "POST C/quotas/hush-owed/reclaim/": lambda ids: {"pods": {"default/hush-borrowed": ids["borrowed"]}},
    "POST C/import/": quota("fresh", parent="dept", max=1),
    "PUT C/node-policies/cpu-normalization/": {"enable": True},
    "POST C/changes/": {"operations": [update("search", max={"cpu": 12})]},
    "POST C/changes/{proposal}/approve/": None,
    "POST C/changes/{proposal}/decline/": None,
    "POST C/changes/{loan}/keep/": None,
    "POST C/changes/{loan}/extend/": {"expires_at": LATER},
    "POST C/changes/{queued}/cancel/": None,
    "POST C/changes/{harmful}/revert/": None,
    "POST C/changes/{failed}/resume/": None,
    "POST C/schedules/": {"operations": [update("search", max={"cpu": 12})], "weekly": "Sun", "time_zone": "UTC"},
    "PATCH C/schedules/{schedule}/": {"weekly": "Sat"},
    "DELETE C/schedules/{schedule}/": None,
    "POST C/schedules/{proposed_schedule}/approve/": {"revision": 1},
    "POST C/schedules/{proposed_schedule}/decline/": None,
    "POST C/schedules/{schedule}/pause/": None,
    "POST C/schedules/{paused_schedule}/resume/": None,
    "PATCH C/prices/": {"currency": "EUR"},
    "POST C/pins/": {"kind": "quota", "name": "ads"},
    "DELETE C/pins/quota/hush-origin/": None,
    "POST /api/v1/destinations/": {"name": "new", "kind": "email", "address": "new@example.com"},
    "PATCH /api/v1/destinations/{destination}/": {"enabled": False},
    "POST /api/v1/destinations/{destination}/test/": None,
    "DELETE /api/v1/destinations/{destination}/": None,
    "PATCH /api/v1/notifications/": {"events": ["loan.stuck"]},
    "POST /api/v1/notifications/test/": None,
    "POST /api/v1/users/": {"username": "new"},
    "PATCH /api/v1/users/colleague/": {"is_active": False},
    "DELETE /api/v1/users/colleague/": None,
    "POST /api/v1/users/colleague/password/": {},
    "POST /api/v1/groups/": {"name": "new"},
    "DELETE /api/v1/groups/{group}/": None,
    "POST /api/v1/grants/": {"user": "nobody", "role": "viewer"},
    "DELETE /api/v1/grants/{grant}/": None,
    "POST /api/v1/tokens/": {"name": "new"},
    "DELETE /api/v1/tokens/{their_token}/": None,
}
# These are POSTs only because they need a body.
QUESTIONS = {
    "POST C/admission/": {"pod": pod("new", requests=1, namespace="ads-prod")},
    "POST C/node-selector/": {"matchLabels": {}},
    "POST C/what-if/": {"drain": ["shared"]},
}
every_write = pytest.mark.parametrize("write", SAMPLES, indirect=True)


class Write(NamedTuple):
    method: str
    path: str
    body: object
    declared: set
    """The parameters that the schema gives it."""
    visitor: Visitor

    def send(self, query=(), headers=None, body=None, visitor=None):
        visitor, body = visitor or self.visitor, body or self.body
        pairs = list(query.items() if isinstance(query, dict) else query)
        url = f"{self.path}?{urlencode([('confirm', 'true'), *pairs])}"
        text = "" if body is None else json.dumps(body)
        return visitor.client.generic(
            self.method, url, text, "application/json", headers=visitor.token | (headers or {})
        )

    def assert_refused(self, name, **request):
        with undone():
            before = AuditEntry.objects.count()
            answer = self.send(**request)
            assert answer.status_code == 400, (request, answer.text)
            assert name in [error["field"] for error in answer.json()["errors"]]
            assert AuditEntry.objects.count() == before
        return answer.json()["detail"]


@contextlib.contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def tables():
    """Without what the running processes, and the use of a token, write by themselves."""
    models = [m for m in apps.get_models(include_auto_created=True) if m._meta.app_label != "cluster"]
    found = {model: list(model.objects.order_by("pk").values()) for model in models}
    found["clusters"] = list(apps.get_model("cluster.Cluster").objects.values("mode", "frozen", "overrides"))
    return found


def address(sample, ids):
    method, path = sample.split()
    return method, re.sub("^C", API, path).format_map(ids)


@pytest.fixture(scope="module")
def admin(ids):
    return Visitor("global-admin")


@pytest.fixture(scope="module")
def schema(admin):
    """The parameters of each operation that is not a GET, by method and the pattern of its path."""
    paths = json.loads(admin.ask("GET", "/api/schema/", headers={"Accept": "application/json"}).text)["paths"]
    return {
        (method.upper(), re.sub(r"\{\w+\}", "[^/]+", path)): {p["name"] for p in operation.get("parameters", ())}
        for path, operations in paths.items()
        for method, operation in operations.items()
        if method != "get"
    }


def operation_of(schema, method, path):
    [found] = [key for key in schema if key[0] == method and re.fullmatch(key[1], path)]
    return found


@pytest.fixture
def write(request, ids, schema, admin):
    method, path = address(request.param, ids)
    body = (SAMPLES | QUESTIONS)[request.param]
    return Write(method, path, body(ids) if callable(body) else body, schema[operation_of(schema, method, path)], admin)


def test_a_proposed_reclaim_cannot_be_approved_for_later(ids, admin):
    path = f"{API}/changes/{ids['reclaim']}/approve/"
    assert "cannot start later" in Write("POST", path, None, set(), admin).assert_refused(
        "starts_at", query={"starts_at": LATER}
    )


def test_every_write_in_the_schema_has_a_sample(ids, schema):
    assert {operation_of(schema, *address(sample, ids)) for sample in SAMPLES | QUESTIONS} == schema.keys()


@every_write
def test_a_dry_run_changes_no_table_and_shows_no_secret(write):
    with undone():
        reader = Visitor("read-only")
        assert write.send(visitor=reader).status_code == 403
        write.send({"dry_run": "true"})  # Notes the token's use.
        before = tables()
        for visitor in (write.visitor, reader):
            answer = write.send({"dry_run": "true", "reason": "why"}, {"Idempotency-Key": "a"}, visitor=visitor)
            assert answer.status_code == 200, answer.text
            assert not {"password", "token"} & answer.json().keys()
        assert tables() == before
        last = AuditEntry.objects.latest("pk").pk
        assert write.send().status_code < 300
        assert AuditEntry.objects.filter(pk__gt=last).exists()


@every_write
def test_a_misspelt_unknown_or_contradictory_option_is_refused(write):
    for name, value in {"dryRun": "All", "dryrun": "true", "dry-run": "true"}.items():
        assert "Did you mean dry_run?" in write.assert_refused(name, query={name: value})
    for name in ("force", "limit"):
        write.assert_refused(name, query={name: LATER})
    for name in {"propose", "starts_at", "expires_at", "recursive", "prune", "namespace"} - write.declared:
        write.assert_refused(name, query={name: LATER if name.endswith("_at") else "true"})
    write.assert_refused("dry_run", query={"dry_run": "perhaps"})
    write.assert_refused("dry_run", query=[("dry_run", "true"), ("dry_run", "false")])
    write.assert_refused("dry_run", query={"dry_run": "false"}, body=(write.body or {}) | {"dry_run": True})
    write.assert_refused("dryRun", body=(write.body or {}) | {"dryRun": True})
    for name in {"If-Match", "If-None-Match", "If-Unmodified-Since"} - write.declared:
        write.assert_refused(name, headers={name: '"old"'})
    if write.body is None:
        write.assert_refused("force", body={"force": True})


@every_write
def test_a_dry_run_in_the_body_writes_nothing(write):
    with undone():
        before = AuditEntry.objects.count()
        answer = write.send(body=(write.body or {}) | {"dry_run": True})
        assert answer.status_code == (200 if "/changes/" in write.path else 400)
        assert AuditEntry.objects.count() == before


@every_write
def test_the_reason_goes_into_the_history(write):
    with undone():
        last = AuditEntry.objects.latest("pk").pk
        assert write.send({"reason": "Ticket 7"}).status_code < 300
        # An approval also enters the edit itself, under its author and with their reason.
        own = AuditEntry.objects.filter(pk__gt=last, actor="global-admin")
        assert set(own.values_list("reason", flat=True)) == {"Ticket 7"}


@every_write
def test_a_write_repeated_with_its_key_is_made_once(write):
    key = {"Idempotency-Key": "a"}
    with undone():
        first = write.send(headers=key)
        made = AuditEntry.objects.count()
        second = write.send(headers=key)
        assert first.status_code == second.status_code < 300
        assert first.text == second.text
        assert write.send({"reason": "another"}, key).json()["errors"][0]["code"] == "key_reused"
        assert AuditEntry.objects.count() == made
        for secret in re.findall(r'"(?:password|token)":"(.+?)"', first.text):
            assert secret not in str(list(IdempotentRequest.objects.values()))


@every_write
def test_the_options_that_only_some_writes_declare_are_honoured(write):
    def latest(query):
        with undone():
            answer = write.send(query)
            assert answer.status_code < 300, answer.text
            return (Schedule if "/schedules/" in write.path else Change).objects.get(pk=answer.json()["id"])

    assert {"dry_run", "confirm", "reason", "Idempotency-Key"} <= write.declared
    if "propose" in write.declared:
        assert latest({"propose": "true"}).state == "proposed"
    if "starts_at" in write.declared:
        assert latest({"starts_at": LATER}).state == "scheduled"
    if "expires_at" in write.declared:
        assert f"{latest({'expires_at': LATER}).expires_at:%Y-%m-%dT%H:%M:%SZ}" == LATER
    if "If-Match" in write.declared:
        read = f"{API}/quotas/search/" if write.path.endswith("/changes/") else write.path
        with undone():
            current = write.visitor.client.get(read, headers=write.visitor.token)["ETag"]
            assert write.send(headers={"If-Match": '"old"'}).status_code == 412
            made = write.send(headers={"If-Match": current})
            if write.path.endswith("/prices/"):
                assert (made.status_code, made["ETag"] != current) == (200, True)
            else:
                assert [operation.exact for operation in Change.objects.get(pk=made.json()["id"]).operations] == [True]


@pytest.mark.parametrize("write", QUESTIONS, indirect=True)
def test_a_question_takes_no_option(write):
    answer = write.visitor.ask(write.method, write.path, write.body, headers={"Idempotency-Key": "a"})
    assert (answer.status, answer.wrote) == (200, False)
    write.assert_refused("reason", query={"reason": "why"})


@pytest.mark.parametrize("write", ["POST C/changes/"], indirect=True)
def test_several_operations_take_revisions_and_not_if_match(write):
    revision = write.visitor.client.get(f"{API}/quotas/ads/", headers=write.visitor.token)["ETag"]
    body = {"operations": [update("ads", max={"cpu": 89}) | {"revision": revision}, update("search", max={"cpu": 12})]}
    write.assert_refused("If-Match", body=body, headers={"If-Match": revision})
    with undone():
        made = Change.objects.get(pk=write.send(body=body).json()["id"])
        assert {operation.name: operation.exact for operation in made.operations} == {"ads": True, "search": False}


@pytest.mark.parametrize("write", ["PATCH C/quotas/search/"], indirect=True)
def test_a_change_that_the_worker_finds_stale_fails_its_precondition(write, monkeypatch):
    def overtaken(change):
        journal.finish(change, Change.State.CONFLICT, [Problem("stale", "search", "", "Another edit came first.")])

    monkeypatch.setattr("koordui.changes.api_base.wait_for", overtaken)
    current = write.visitor.client.get(write.path, headers=write.visitor.token)["ETag"]
    for headers, status in (({"If-Match": current}, 412), ({}, 409)):
        with undone():
            assert write.send(headers=headers).status_code == status


@pytest.mark.parametrize("write", ["DELETE C/quotas/search/"], indirect=True)
def test_a_body_that_cannot_be_read_is_refused(write):
    assert write.visitor.ask("DELETE", write.path, "dry_run=true", "application/x-www-form-urlencoded").status == 400
    assert write.visitor.ask("DELETE", write.path, headers={"Transfer-Encoding": "chunked"}).status == 411


@pytest.mark.parametrize("path", [f"{API}/quotas/", f"{API}/changes/", "/api/v1/grants/", "/api/v1/audit/"])
def test_a_search_of_too_many_words_is_refused(admin, path):
    answer = admin.ask("GET", f"{path}?search={'+'.join(['a'] * 1500)}")
    assert (answer.status, json.loads(answer.text)["errors"][0]["field"]) == (400, "search")
    assert admin.ask("GET", f"{path}?search={'+'.join(['a'] * 50)}").status == 200
