"""Steps that are sent together, and what a crash, a refusal or another writer does to them."""

import contextlib
from collections import Counter

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from koordui.audit.models import AuditEntry
from koordui.changes import apply, concurrency
from koordui.changes.models import Change, Step
from koordui.cluster.connection import ApiError
from quotas.changes import client
from quotas.changes.audit import audit_scopes
from quotas.watches import QUOTAS
from tests.builders import quota
from tests.people import API
from tests.quotas.changes.helpers import admit_only, change, cpu, create, names, stored, update
from tests.stack import eventually

TEAMS = [f"team-{number:02}" for number in range(40)]


class Crash(BaseException):
    pass


def new(teams=TEAMS):
    return [create(name, max={"cpu": 5}) for name in teams]


def chain():
    return [
        create(name, parent=parent, is_parent=True, max={"cpu": 5})
        for name, parent in zip(TEAMS, [None, *TEAMS], strict=False)
    ]


def steps(state):
    return set(Step.objects.filter(state=state).values_list("name", flat=True))


def ended(number):
    return eventually(Change.objects.filter(pk=number).exclude(state__in=Change.IN_PROGRESS).first)


@pytest.fixture
def apply_here(stack, api, cluster, monkeypatch):
    """Applies a change in this process, with `intercept(name, send)` in place of each call of `client.create`."""
    stack.stop("apply", grace=0)
    monkeypatch.setattr(concurrency, "START_SECONDS", 60)
    real = client.create

    def run(operations, intercept=lambda name, send: send()):
        number = change(api, *operations, query="propose=true").json()["id"]
        Change.objects.filter(pk=number).update(state=Change.State.QUEUED)
        monkeypatch.setattr(client, "create", lambda api, name, spec: intercept(name, lambda: real(api, name, spec)))
        with contextlib.suppress(Crash):
            apply.apply_pending(cluster.pk)
        return Change.objects.get(pk=number)

    return run


def test_every_write_of_a_batch_belongs_to_its_change_in_the_history(stack, kube, api):
    departments = [create(name, is_parent=True, min={"cpu": 20}, max={"cpu": 50}) for name in ("even", "odd")]
    teams = [
        create(name, parent=("even", "odd")[number % 2], min={"cpu": 1}, max={"cpu": 5})
        for number, name in enumerate(TEAMS)
    ]
    for operations in (departments + teams, [update(name, max={"cpu": 6}) for name in TEAMS]):
        made = change(api, *operations)
        assert made.status_code == 201
        entries = AuditEntry.objects.filter(change=made.json()["id"], outcome="applied")
        assert {entry.object for entry in entries} == {operation["name"] for operation in operations}
    assert {api.get(f"{API}/quotas/{name}/").json()["max"]["cpu"] for name in TEAMS} == {"6"}
    stack.settle()
    assert not Change.objects.filter(source="outside").exists()
    assert not Step.objects.filter(awaiting_watch=True).exists()


def test_a_refusal_in_a_batch_reports_exactly_the_steps_that_were_written(stack, kube, apply_here):
    admit_only(kube, "object.metadata.name != 'team-20'", "Not this one")

    made = apply_here(new())

    assert (made.state, [problem.object for problem in made.problems]) == ("partial", ["team-20"])
    assert (steps("done"), steps("refused"), steps("sent")) == (names(kube), {"team-20"}, set())
    assert set(TEAMS[28:]) <= steps("planned")
    stack.settle()
    assert not Step.objects.filter(awaiting_watch=True).exists()


def test_a_cluster_that_refuses_the_first_step_gets_no_other(kube, api):
    admit_only(kube, "object.metadata.name != 'team-00'", "Not this one")
    assert (change(api, *new()).json()["state"], names(kube)) == ("failed", set())


def crash_in_a_batch(name, send):
    """The batch is team-19 to team-27."""
    result = None if name in ("team-21", "team-22") else send()
    if name in ("team-20", "team-21", "team-22"):
        raise Crash
    return result


def test_a_crash_in_a_batch_neither_loses_nor_repeats_a_step(stack, kube, cluster, apply_here, monkeypatch):
    real, sent_again = client.create, []
    number = apply_here(new(), crash_in_a_batch).pk
    written = names(kube)
    assert steps("sent") == set(TEAMS[19:28]) and "team-20" in written and "team-21" not in written

    monkeypatch.setattr(client, "create", lambda *request: sent_again.append(request[1]) or real(*request))
    apply.apply_pending(cluster.pk)

    assert (ended(number).state, sorted(sent_again)) == ("applied", sorted(set(TEAMS) - written))
    stack.settle()
    assert not Change.objects.filter(source="outside").exists()


@pytest.mark.parametrize("failure", [Crash(), ApiError(403, "No")], ids=["crash", "refusal"])
def test_no_step_of_a_batch_overtakes_one_that_it_depends_on(stack, kube, apply_here, failure):
    def fail(name, send):
        assert names(kube) == set(TEAMS[: TEAMS.index(name)])
        if name == "team-22":
            raise failure
        return send()

    number = apply_here(chain(), fail).pk
    assert names(kube) == set(TEAMS[:22])
    stack.start("apply")
    state, written = ("applied", TEAMS) if isinstance(failure, Crash) else ("partial", TEAMS[:22])
    assert (ended(number).state, steps("done"), names(kube)) == (state, set(written), set(written))
    assert not steps("sent")


def test_a_change_that_is_cancelled_after_a_crash_knows_every_step_that_was_written(stack, kube, apply_here):
    number = apply_here(new(), crash_in_a_batch).pk
    written = names(kube)
    Change.objects.filter(pk=number).update(cancelled_by="admin")

    stack.start("apply")

    [unconfirmed] = (problem for problem in ended(number).problems if problem.code == "unconfirmed")
    assert (ended(number).state, steps("done"), names(kube)) == ("partial", written, written)
    assert steps("sent") == set(TEAMS[19:28]) - written
    assert f"{len(steps('sent'))} requests, from the one to create {min(steps('sent'))} to" in unconfirmed.message


def test_a_quota_that_another_tool_creates_before_its_step_is_sent_belongs_to_that_tool(cluster, kube, apply_here):
    def overtaken(name, send):
        if name == "team-01":
            kube.create(quota(name, max=9))
            eventually(QUOTAS.rows(cluster).filter(name=name).exists)
        return send()

    made = apply_here(new(), overtaken)

    [outside] = Change.objects.filter(source="outside")
    assert (outside.actor, [(one.verb, one.name) for one in outside.operations]) == ("kubectl", [("create", "team-01")])
    assert (made.state, made.problems[0].code, steps("refused")) == ("partial", "conflict", {"team-01"})


def test_batches_stay_small_on_a_cluster_that_takes_few_steps_at_a_time(kube, apply_here, monkeypatch):
    sizes = []

    def three_in_time(write, groups):
        requests = [request for group in groups for request in group]
        sizes.append(len(requests))
        return [*concurrency.write_until_failure(write, [requests[:3]]), *[None] * len(requests[3:])]

    monkeypatch.setattr(apply, "write_until_failure", three_in_time)
    assert (apply_here(new()).state, names(kube)) == ("applied", set(TEAMS))
    assert max(sizes) <= 6


def test_a_busy_cluster_gets_few_requests_at_once_and_a_throttled_one_again(kube, apply_here):
    attempts, in_flight, counts = Counter(), set(), []

    def throttled(name, send):
        attempts[name] += 1
        if (name, attempts[name]) == ("team-15", 1):
            raise ApiError(429, "Too many requests", retry_after=0.2)
        in_flight.add(name)
        counts.append(len(in_flight))
        try:
            return send()
        finally:
            in_flight.discard(name)

    assert (apply_here(new(), throttled).state, names(kube)) == ("applied", set(TEAMS))
    assert max(counts) <= concurrency.MAX_IN_FLIGHT
    assert attempts == Counter([*TEAMS, "team-15"])


def test_no_write_starts_after_one_has_failed():
    def fail(item):
        raise ApiError(429, "Too many requests")

    started = list(filter(None, concurrency.write_until_failure(fail, [range(100), range(5)])))
    assert len(started) <= concurrency.MAX_IN_FLIGHT


def test_an_edit_made_after_the_plan_is_kept_or_is_a_conflict(stack, kube, apply_here):
    for name in ("x", "y"):
        kube.create(quota(name, min=1, max=10))
    stack.settle()

    def meddle(name, send):
        kube.patch("ElasticQuota", "x", {"spec": {"min": {"cpu": "2"}}}, "default")
        kube.patch("ElasticQuota", "y", {"spec": {"max": {"cpu": "30"}}}, "default")
        return send()

    made = apply_here([*new(["a"]), update("x", max={"cpu": 20})], meddle)
    assert (made.state, stored(kube, "x")["spec"]) == ("applied", {"min": {"cpu": "2"}, "max": {"cpu": "20"}})

    kube.patch("ElasticQuota", "y", {"spec": {"max": {"cpu": "10"}}}, "default")
    stack.settle()
    made = apply_here([*new(["b"]), update("y", max={"cpu": 20})], meddle)
    assert (made.state, made.problems[0].code, cpu(kube, "y", "max")) == ("partial", "conflict", "30")


def test_a_quota_that_the_mirror_lacks_stops_a_large_change_before_it_writes(stack, kube, apply_here):
    with stack.paused("watcher"):
        kube.create(quota("team-39", max=1))
        assert (apply_here(new()).state, names(kube)) == ("conflict", {"team-39"})


def test_the_queries_grow_with_the_batches_and_not_with_the_steps(apply_here):
    def writes_to_steps(teams):
        with CaptureQueriesContext(connection) as queries:
            assert apply_here(new(teams)).state == "applied"
        return sum('"changes_step"' in query["sql"] and not query["sql"].startswith("SELECT") for query in queries)

    assert writes_to_steps(TEAMS) < len(TEAMS)


def test_a_deep_quotas_scope_takes_no_query_for_each_ancestor(stack, kube, api, cluster, django_assert_max_num_queries):
    assert change(api, *chain()).status_code == 201
    with django_assert_max_num_queries(4):
        scopes = audit_scopes(cluster, Change.objects.get().operations[-1:])
    assert scopes == {TEAMS[-1]: f"/{'/'.join(TEAMS)}/"}
