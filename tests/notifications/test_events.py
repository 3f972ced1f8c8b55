"""Who is told what, and what the outbox does when a destination fails."""

from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from koordui.accounts.tokens import COMMAND_LINE
from koordui.changes import journal
from koordui.changes.models import Change
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.notifications import delivery, destinations, finding_events, outbox, tasks
from koordui.notifications.models import FAILING_AFTER, Destination, FindingState, Message, SeenFindings
from koordui.notifications.recipients import WHOLE
from quotas.models import OwedQuota
from tests import people
from tests.builders import node, pod, quota
from tests.notifications.scene import DESTINATIONS, collect, deliver, mail_server, subscriber, webhook
from tests.operations.test_metrics import Scrape
from tests.people import API
from tests.quotas.changes.helpers import change, create, delete, update
from tests.quotas.scene import KOORD

LINK = "https://console.example.com/koordui/clusters/test"


@pytest.fixture(autouse=True)
def teams(mirror):
    for one in (
        node("n1", allocatable={"cpu": 10, "pods": 110}),
        quota("dept", min=6, max=10, is_parent=True),
        quota("ads", min=5, max=10, parent="dept"),
        quota("hush-team", min=1, max=10),
    ):
        mirror.create(one)
    mirror.settle()


def propose(client, name="ads", cpu=9):
    response = change(client, update(name, max={"cpu": cpu}), query="propose=true&confirm=true&reason=For+a+launch")
    assert response.status_code == 202, response.text
    return Change.objects.get(pk=response.json()["id"])


def types(http):
    return [payload["type"] for payload in http.take()]


def test_approvers_hear_of_a_proposal_and_its_author_of_the_decision(api, smtp, http):
    mail_server(api, smtp)
    webhook(api, http, cluster="test", quota="dept")
    author, approver = subscriber("author", "editor", quota="ads"), subscriber("approver", "editor", quota="dept")
    subscriber("viewer", "viewer")
    subscriber("stranger", "editor", quota="hush-team")
    proposal = propose(people.rest(author))
    deliver()
    [(name, text)] = smtp.take().items()
    assert (name, text.splitlines()[:5]) == (
        "approver",
        [
            f"In test: Change {proposal.pk} waits for approval",
            "It is a change to ads, by author.",
            "Edits of ads: max.cpu becomes 9.",
            "Reason: For a launch",
            f"{LINK}/changes/{proposal.pk}/",
        ],
    )
    assert types(http) == ["approval.waiting"]

    deliver()
    assert not smtp.take() and not http.take()

    assert people.rest(approver).post(f"{API}/changes/{proposal.pk}/decline/?reason=Not+now").status_code == 200
    deliver()
    [(name, text)] = smtp.take().items()
    assert name == "author" and "was declined by approver" in text and "Their comment: Not now" in text
    assert types(http) == ["approval.decided"]


def test_a_proposed_schedule_is_announced_like_a_change(api, smtp):
    mail_server(api, smtp)
    author, approver = subscriber("author", "editor", quota="ads"), subscriber("approver", "editor", quota="dept")
    subscriber("stranger", "editor", quota="hush-team")
    body = {"operations": [update("ads", max={"cpu": 9})], "weekly": "weekends", "time_zone": "UTC"}
    number = people.rest(author).post(f"{API}/schedules/?propose=true&confirm=true", body).json()["id"]
    deliver()
    [(name, text)] = smtp.take().items()
    assert name == "approver" and f"Schedule {number} waits for approval" in text and "max.cpu -1" in text
    people.rest(approver).post(f"{API}/schedules/{number}/approve/?confirm=true&reason=Fine", {"revision": 1})
    deliver()
    [(name, text)] = smtp.take().items()
    assert name == "author" and "was approved by approver" in text and "Their comment: Fine" in text


def test_an_approver_is_told_of_a_deletion_and_that_it_is_a_loan(api, http):
    webhook(api, http)
    operations = delete("hush-team"), create("new", max={"cpu": 1}), update("ads", max={"cpu": 9})
    ends = timezone.now() + timedelta(days=2)
    change(api, *operations, query=f"propose=true&confirm=true&expires_at={ends:%Y-%m-%dT%H:%MZ}")
    deliver()
    [payload] = http.take()
    lines = payload["data"]["text"].splitlines()
    assert set(lines[1:4]) == {"It deletes hush-team.", "It creates new.", "Edits of ads: max.cpu becomes 9."}
    assert lines[4].startswith("It is a loan until ") and f"{ends:%H:%M}" in lines[4]


def test_a_failed_undo_is_not_told_apart_from_its_loan(api, http):
    webhook(api, http)
    undo = propose(api)
    Change.objects.update(source=Change.Source.LOAN)
    journal.finish(undo, Change.State.CONFLICT, [])
    deliver()
    assert not http.take()


def test_a_failure_is_redacted_for_a_subtree(api, smtp):
    mail_server(api, smtp)
    subscriber("lead", "viewer", quota="dept")
    subscriber("operator", "viewer")
    problem = Problem("refused", "ads", "", "It clashes with hush-team.", (WHOLE_CLUSTER,))
    journal.finish(propose(api), Change.State.FAILED, [problem])
    journal.finish(propose(api, "hush-team"), Change.State.CONFLICT, [])
    deliver()
    texts = smtp.take()
    assert texts["operator"].count(" failed") == 2 and "Cause: It clashes with hush-team." in texts["operator"]
    assert texts["lead"].count(" failed") == 1 and "hush" not in texts["lead"]


@pytest.mark.parametrize("loss", ["role", "account", "name", "domain", "nothing"])
def test_access_is_judged_when_the_message_is_sent(api, smtp, mirror, http, loss):
    server, hook = mail_server(api, smtp), webhook(api, http, cluster="test", quota="ads")
    user = subscriber("lead", "editor", quota="ads")
    propose(api)
    collect()
    assert Message.objects.count() == 2
    if loss == "role":
        user.grants.all().delete()
    elif loss == "account":
        api.patch("/api/v1/users/lead/", {"is_active": False})
    elif loss == "domain":
        api.patch(f"{DESTINATIONS}{server.pk}/", {"domains": ["example.org"]})
    elif loss == "name":
        mirror.delete("ElasticQuota", "ads", "default")
        mirror.settle()
        mirror.create(quota("ads", max=10, namespace="kube-system"))
        mirror.settle()
        assert api.patch(f"{DESTINATIONS}{hook.pk}/", {"quota": "ads"}).json()["lapsed"]
        propose(api, cpu=8)
    deliver()
    assert (bool(smtp.take()), bool(http.take())) == (loss == "nothing", loss != "name")
    assert not Message.objects.exists()


def test_nothing_is_sent_that_is_older_than_the_subscription_or_no_longer_true(api, http):
    propose(api)
    webhook(api, http, events=["approval.waiting"])
    withdrawn = propose(api, cpu=8)
    collect()
    api.post(f"{API}/changes/{withdrawn.pk}/decline/")
    deliver()
    assert not http.take() and not Message.objects.exists()


def test_a_loan_is_announced_once_for_each_end_and_when_it_is_stuck(api, http):
    webhook(api, http)
    now, loan = timezone.now(), Change.objects.filter(pk=propose(api).pk)
    Destination.objects.update(since=now - timedelta(days=1))
    loan.update(state="applied", loan="running", progressed=now - timedelta(hours=5))
    for minutes, expected in ((90, []), (50, ["loan.ending"]), (50, []), (300, []), (55, ["loan.ending"])):
        loan.update(expires_at=now + timedelta(minutes=minutes))
        deliver()
        assert types(http) == expected
    loan.update(source="schedule", expires_at=now + timedelta(minutes=30))
    deliver()
    assert not http.take()
    loan.update(loan="stuck", expires_at=now, loan_problems=[Problem("in_use", "ads", "", "It is in use.")])
    deliver()
    [payload] = http.take()
    assert payload["type"] == "loan.stuck" and "Cause: It is in use." in payload["data"]["text"]


def test_a_team_hears_that_it_is_owed_but_not_by_whom(api, smtp, mirror, cluster):
    mail_server(api, smtp)
    for name, where in {"lead": "ads", "operator": "", "holder": "hush-team"}.items():
        subscriber(name, "viewer", quota=where)
    mirror.create(pod("held", quota="hush-team", requests=10, node="n1", spec=KOORD))
    mirror.create(pod("waits", quota="ads", requests=3, spec=KOORD))
    mirror.settle()
    deliver()
    assert not smtp.take()

    Destination.objects.update(since=F("since") - timedelta(hours=1))
    OwedQuota.objects.update(since=F("since") - timedelta(minutes=3))
    cluster.update(synced=False)
    deliver()
    assert not smtp.take()

    cluster.update(synced=True)
    deliver()
    texts = smtp.take()
    assert texts.keys() == {"lead", "operator"}
    assert "Quota ads is owed 3 cores" in texts["lead"] and f"{LINK}/quotas/ads/" in texts["lead"]
    assert "hush" not in texts["lead"] and "hush-team" in texts["operator"]
    assert not {"quota_owed", "waiting_on_borrowed"} & finding_events.findings_of(WHOLE, cluster).keys()
    for synced in (False, True):
        cluster.update(synced=synced)
        deliver()
        assert not smtp.take()


def check_findings(minutes_later=0):
    for row in SeenFindings.objects.all():
        row.states = {
            code: FindingState(one.title, one.announced, one.differs_since and one.differs_since - 60 * minutes_later)
            for code, one in row.states.items()
        }
        row.save()
    collect()
    finding_events.collect()


def test_a_finding_appears_and_clears_for_those_who_see_it(api, http, smtp, mirror, cluster):
    mail_server(api, smtp)
    webhook(api, http)
    subscriber("lead", "viewer", quota="dept")
    mirror.create(pod("old", quota="ads", requests=1, spec=KOORD | {"nodeSelector": {"no": "such"}}))
    mirror.settle()
    check_findings()
    mirror.create(pod("new", quota="hush-team", requests=1, spec=KOORD | {"schedulingGates": [{"name": "a"}]}))
    mirror.settle()
    check_findings()
    check_findings(1)
    cluster.update(error="It is unreachable.")
    check_findings(5)
    assert not Message.objects.exists()

    cluster.update(error="")
    check_findings()
    deliver()
    [payload] = http.take()
    assert (payload["type"], payload["data"]["url"]) == ("finding.appeared", f"{LINK}/pending/?cause=gated")
    assert not smtp.take()

    mirror.delete("Pod", "new", "default")
    mirror.settle()
    check_findings()
    check_findings(11)
    deliver()
    [payload] = http.take()
    assert payload["data"]["text"] == "It was: 1 pod waits behind a scheduling gate."


def test_a_finding_that_clears_before_it_was_sent_is_never_sent(api, http, mirror):
    webhook(api, http)
    check_findings()
    mirror.create(pod("new", quota="ads", requests=1, spec=KOORD | {"schedulingGates": [{"name": "a"}]}))
    mirror.settle()
    check_findings()
    check_findings(3)
    mirror.delete("Pod", "new", "default")
    mirror.settle()
    deliver()
    assert Message.objects.count() == 1
    check_findings()
    check_findings(11)
    deliver()
    assert not http.take() and not Message.objects.exists()


def test_a_failing_destination_backs_off_is_a_finding_and_loses_nothing(api, http, caplog):
    hook = webhook(api, http)
    http.status = 503
    propose(api)
    for attempt in range(FAILING_AFTER):
        deliver()
        deliver(hurry=False)
        hook.refresh_from_db()
        assert (hook.failures, hook.due - hook.last_attempt) == (attempt + 1, timedelta(seconds=10 * 2**attempt))

    def finding(client):
        found = client.get(f"{API}/findings/").json()["results"]
        return next((one["detail"] for one in found if one["code"] == "destinations_failing"), None)

    assert "hook" in finding(api) and "hook" not in finding(people.rest(people.user("operator", "viewer")))
    assert not finding(people.rest(people.user("lead", "admin", quota="dept")))
    assert (Scrape(api)("destinations_failing"), Scrape(api)("notifications_waiting")) == (1, 1)
    assert "returned 503" in caplog.text and "hush" not in caplog.text

    http.status = 204
    deliver()
    assert len(http.received) == FAILING_AFTER + 1 and len({one.headers["webhook-id"] for one in http.received}) == 1
    assert not finding(api) and not Message.objects.exists()


def test_a_crash_while_sending_loses_nothing(api, http, monkeypatch):
    webhook(api, http)
    propose(api)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(delivery, "_send", lambda *_: exit())
        deliver()
    deliver(hurry=False)
    assert not http.take()
    Destination.objects.update(due=F("due") - delivery.CLAIM)
    deliver(hurry=False)
    assert types(http) == ["approval.waiting"]


def test_what_happens_in_a_pause_is_merged_and_a_bad_address_holds_up_no_other(api, smtp):
    server = mail_server(api, smtp)
    subscriber("gone", "editor")
    subscriber("here", "editor")
    smtp.unknown.add("gone@example.com")
    propose(api)
    deliver()
    assert smtp.take().keys() == {"here"}
    for cpu in (6, 7, 8):
        propose(api, cpu=cpu)
        deliver(hurry=False)
    assert not smtp.take()
    deliver()
    assert smtp.take()["here"].count("waits for approval") == 3
    server.refresh_from_db()
    assert not server.error and "code 550" in Destination.objects.get(user__username="gone").error


def test_a_mail_server_that_fails_is_tried_once_for_everyone(api, smtp):
    server = mail_server(api, smtp)
    api.patch(f"{DESTINATIONS}{server.pk}/", {"url": f"smtp+tls://127.0.0.1:{smtp.port}"})
    for name in "abc":
        subscriber(name, "editor")
    propose(api)
    deliver()
    assert dict(Destination.objects.filter(failures__gt=0).values_list("name", "failures")) == {"mail": 1}
    api.patch(f"{DESTINATIONS}{server.pk}/", {"url": f"smtp://127.0.0.1:{smtp.port}"})
    deliver(hurry=False)
    assert smtp.take().keys() == set("abc")


def test_the_outbox_is_bounded_in_size_and_age(api, http, cluster):
    hook = webhook(api, http)
    outbox.add([Message(destination=hook, cluster=cluster, event="loan.stuck", subject=n // 2) for n in range(420)])
    assert sorted(map(int, Message.objects.values_list("subject", flat=True))) == list(range(10, 210))
    Message.objects.filter(subject="10").update(created=timezone.now() - timedelta(hours=25))
    outbox.expire()
    shown = api.get(f"{DESTINATIONS}{hook.pk}/").json()
    assert (shown["waiting"], shown["dropped"]) == (199, 11)


@pytest.mark.parametrize("keep", [False, True])
def test_a_restore_sends_nothing_from_before_it(api, http, keep):
    hook = webhook(api, http)
    propose(api)
    collect()
    journal.finish(propose(api, cpu=8), Change.State.FAILED, [])
    assert bool(destinations.forget_past(COMMAND_LINE, keep_enabled=keep)) != keep
    deliver()
    hook.refresh_from_db()
    assert not http.take() and hook.enabled == keep


def test_with_no_subscriber_the_timers_only_ask_whether_there_is_one(api):
    propose(api)
    with CaptureQueriesContext(connection) as queries:
        tasks.sweep()
        tasks.check_findings()
    assert len(queries) == 3 and all(query["sql"].startswith("SELECT 1 ") for query in queries)
