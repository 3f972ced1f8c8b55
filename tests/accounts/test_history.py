import csv
import json
from datetime import UTC, datetime, timedelta

import pytest
from django.template.loader import render_to_string
from django.test import RequestFactory
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.audit import search
from koordui.audit.actors import Actor
from koordui.audit.models import AuditEntry
from koordui.audit.views import object_history
from koordui.changes.models import Change
from tests import people
from tests.stack import CLUSTER

AUDIT = "/api/v1/audit/"
EDITOR = Actor("editor", "ci", "192.0.2.7")


def edit(name, scope="", by=EDITOR, action="quota.update", **fields):
    documents = {"before": {"max": {"cpu": "1"}}, "after": {"max": {"cpu": "2"}}}
    by.record(action, **{"cluster": CLUSTER, "object": name, "scope": scope} | documents | fields)


def listed(client, field="object", **query):
    response = client.get(AUDIT, query)
    assert response.status_code == 200, response.content
    return [entry[field] for entry in response.json()["results"] if entry["action"] != "token.create"]


def text(response):
    return b"".join(response.streaming_content).decode()


@pytest.mark.parametrize("few", [2, 10_000])
def test_each_reader_gets_only_what_their_roles_reach(cluster, api, monkeypatch, few):
    monkeypatch.setattr(search, "_MAX_CANDIDATES", few)
    readers = {
        "everywhere": people.user("everywhere", "viewer"),
        "viewer": people.user("viewer", "viewer", cluster=cluster),
        "dept-lead": people.user("dept-lead", "admin", quota="dept"),
        "newcomer": people.user("newcomer"),
    }
    edit("dept", "/dept/")
    edit("team", "/dept/team/")
    edit("dept-2", "/dept-2/")
    edit("colocation", action="policy.update")
    edit("far", "/dept/far/", cluster="elsewhere")
    edit("newcomer", action="user.update", cluster="")
    edit("newcomer", action="user.delete", cluster="", time=timezone.now() - timedelta(days=1))
    here = ["colocation", "dept-2", "team", "dept"]
    expected = {"everywhere": ["far", *here], "viewer": here, "dept-lead": ["team", "dept"], "newcomer": ["newcomer"]}

    assert listed(api) == ["newcomer", "far", *here, "newcomer"]
    for name, user in readers.items():
        client = people.rest(user)
        assert listed(client) == listed(client, search="UPDATE") == expected[name]
        exported = [json.loads(line) for line in text(client.get(f"{AUDIT}export.jsonl?actor=editor")).splitlines()]
        assert [entry["object"] for entry in exported] == expected[name]
        assert people.session(user).get("/audit/?actor=editor").text.count('<tr id="entry-') == len(expected[name])


def test_address_and_token_are_for_admins_and_the_actor(cluster, api):
    editor, viewer = people.user("editor", "editor"), people.user("viewer", "viewer")
    owner, lead = people.user("owner", "admin", cluster=cluster), people.user("dept-lead", "admin", quota="dept")
    edit("team", "/dept/team/", outcome="failed", detail="other was refused")

    for client in (api, people.rest(editor), people.rest(owner)):
        assert (listed(client, "address"), listed(client, "token")) == (["192.0.2.7"], ["ci"])
    for user in (viewer, lead):
        client = people.rest(user)
        assert listed(client, "address") == listed(client, "token") == [""]
        assert listed(client, search="192.0.2") == []
        assert "192.0.2.7" not in text(client.get(f"{AUDIT}export.csv")) + people.session(user).get("/audit/").text
    assert listed(people.rest(viewer), "detail") == ["other was refused"]
    assert listed(people.rest(lead), "detail") == [""]


def test_filters_and_order_follow_the_time_of_the_deed(api, admin):
    edit("late", time=datetime(2026, 3, 3, tzinfo=UTC), reason='OPS-42: 100% "more"', change=7)
    edit("early", by=Actor("helm"), time=datetime(2026, 3, 1, tzinfo=UTC), action="policy.update")
    edit("middle", time=datetime(2026, 3, 2, tzinfo=UTC), outcome="failed", cluster="elsewhere")

    assert listed(api) == ["late", "middle", "early"]
    assert listed(api, ordering="time") == ["early", "middle", "late"]
    assert listed(api, actor="helm") == listed(api, action="policy.update") == ["early"]
    assert listed(api, outcome="failed") == listed(api, cluster="elsewhere") == ["middle"]
    assert listed(api, since="2026-03-02", until="2026-03-03T01:00+01:00") == ["middle"]
    for query in ({"search": "ops-42 editor"}, {"search": '"more"'}, {"search": "%"}, {"change": 7}):
        assert listed(api, **query) == ["late"]
    assert listed(api, search="ops-42", actor="helm") == []
    refused = api.get(AUDIT, {"since": "yesterday", "outcome": "fine"})
    assert (refused.status_code, {error["field"] for error in refused.json()["errors"]}) == (400, {"since", "outcome"})
    assert "Since: Enter a valid date/time." in people.session(admin).get("/audit/?since=yesterday").text


def test_a_long_count_is_capped_and_paging_still_reaches_the_end(api, admin):
    AuditEntry.objects.bulk_create(EDITOR.entry("quota.update", cluster=CLUSTER, object=str(n)) for n in range(1250))

    page = api.get(AUDIT, {"actor": "editor", "limit": 200}).json()
    assert (page["count"], page["count_capped"]) == (1200, True)
    seen = page["results"]
    while page["next"]:
        page = api.get(page["next"]).json()
        seen += page["results"]
    assert (page["count"], page["count_capped"]) == (1250, False)
    assert [entry["object"] for entry in seen] == [str(n) for n in reversed(range(1250))]
    assert "of more than 1,025" in people.session(admin).get("/audit/").text
    assert api.get(AUDIT, {"offset": 10**30}).json()["errors"][0]["code"] == "too_deep"


def test_csv_keeps_text_as_text(api):
    edit("team", reason='=1+1, "quoted"\nsecond line')

    response = api.get(f"{AUDIT}export.csv?object=team", headers={"Accept": "text/csv"})
    (row,) = csv.DictReader(text(response).splitlines(keepends=True))
    assert row["reason"] == '\'=1+1, "quoted"\nsecond line'
    assert json.loads(row["after"]) == {"max": {"cpu": "2"}}
    assert datetime.fromisoformat(row["time"]).tzinfo == UTC


def test_an_objects_history_has_only_that_object(cluster, admin):
    edit("colocation", "/colocation/", reason="the quota")
    edit("colocation", reason="the policy", action="policy.update")
    edit("colocation", reason="another cluster", cluster="elsewhere")
    request = RequestFactory().get("/")
    request.access, request.cluster = Access(admin), cluster

    html = render_to_string("audit/parts/entry_table.html", object_history(request, "quota", "colocation"), request)
    assert "the quota" in html and "the policy" not in html and "another cluster" not in html


def test_the_history_is_append_only(api):
    entry = AuditEntry.objects.get()
    for method in (api.post, api.put, api.patch, api.delete):
        assert method(AUDIT).status_code == 405
    for write in (entry.delete, AuditEntry.objects.all().delete, lambda: AuditEntry.objects.update(actor="nobody")):
        with pytest.raises(TypeError):
            write()
    AuditEntry.objects.all().settle("failed")
    assert AuditEntry.objects.get().outcome == "applied"


def test_the_clusters_own_words_are_withheld_even_from_the_author(cluster, api):
    author = people.user("editor", "editor", quota="team")
    edit("team", "/team/", outcome="failed", detail="the webhook counted 37 cores")

    assert listed(people.rest(author), "detail") == [""]
    assert "37 cores" not in people.session(author).get("/audit/").text
    assert listed(api, "detail") == ["the webhook counted 37 cores"]


def test_the_approver_is_shown_everywhere_and_every_outcome_can_be_asked_for(api, admin):
    edit("team", approver="second-person")
    for outcome in ("approved", "expired", *Change.State.values):
        edit(outcome, outcome=outcome)
        assert listed(api, outcome=outcome)[0] == outcome

    assert listed(api, "approver", object="team") == ["second-person"]
    for ending in ("csv", "jsonl"):
        assert "second-person" in text(api.get(f"{AUDIT}export.{ending}"))
    assert "Approved by second-person" in people.session(admin).get("/audit/?object=team").text


def test_a_borrower_sees_the_loan_without_seeing_the_change(cluster):
    borrower = people.session(people.user("borrower", "viewer", quota="team"))
    end = datetime(2099, 3, 1, tzinfo=UTC)
    loan = Change.objects.create(
        cluster=cluster, operations=[], scope="/", state="applied", expires_at=end, loan="running"
    )
    edit("team", "/team/", change=loan.pk)

    page = borrower.get("/audit/").text
    assert "Loan until 2099-03-01 00:00:00 UTC" in page and "Running" in page and f"Change {loan.pk}" not in page
    Change.objects.update(loan="ended")
    assert "Ended" in borrower.get("/audit/").text


@pytest.mark.parametrize("query", [{"since": "0001-01-01T00:00:00+12:00"}, {"until": "9999-12-31T23:59:59-12:00"}])
def test_a_time_beyond_the_calendar_is_refused(api, admin, query):
    for path in (AUDIT, f"{AUDIT}export.csv", f"{AUDIT}export.jsonl"):
        refused = api.get(path, query)
        assert (refused.status_code, [error["field"] for error in refused.json()["errors"]]) == (400, [*query])
    assert "between the years 1 and 9999" in people.session(admin).get("/audit/", query).text
