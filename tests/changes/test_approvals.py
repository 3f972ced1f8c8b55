import pytest
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from tests import builders, people
from tests.browsing import assert_accessible
from tests.people import API, PAGES

pytestmark = pytest.mark.usefixtures("family")


def propose(client, name="team-a", **fields):
    answer = client.patch(f"{API}/quotas/{name}/?propose=true&reason=more", fields or {"max": {"cpu": "30"}})
    assert answer.status_code == 202, answer.json()
    assert answer.json()["state"] == "proposed"
    return answer["Location"]


def test_a_viewer_proposes_and_an_editor_approves(spec):
    viewer, editor = people.rest(people.user("viewer", "viewer")), people.rest(people.user("editor", "editor"))
    assert viewer.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "30"}}).status_code == 403
    change = propose(viewer)
    assert spec("team-a")["max"] == {"cpu": "20"}

    preview = editor.post(f"{change}approve/?dry_run=true").json()
    assert preview["operations"][0]["after"]["max"] == {"cpu": "30"}
    assert spec("team-a")["max"] == {"cpu": "20"}
    approved = editor.post(f"{change}approve/", {"reason": "fine"}).json()

    assert (approved["state"], approved["actor"], approved["decided_by"]) == ("applied", "viewer", "editor")
    assert spec("team-a")["max"] == {"cpu": "30"}
    history = AuditEntry.objects.filter(change=approved["id"]).order_by("pk").values_list("action", "actor", "outcome")
    assert list(history) == [
        ("quota.update", "viewer", "approved"),
        ("change.approve", "editor", "applied"),
        ("quota.update", "viewer", "applied"),
    ]
    assert editor.post(f"{change}approve/").status_code == 409


def test_only_someone_who_may_make_it_decides(spec):
    lead = people.rest(people.user("dept-lead", "editor", quota="dept"))
    change = propose(lead, "dept", max={"cpu": "80"})
    peer = people.rest(people.user("dept-deputy", "editor", quota="dept"))
    outsider = people.rest(people.user("other-lead", "editor", quota="other"))
    reader = people.rest(people.user("editor", "editor"), read_only=True)

    for decision in ("approve", "decline"):
        assert peer.post(f"{change}{decision}/").status_code == 403
        assert outsider.post(f"{change}{decision}/").status_code == 404
        assert reader.post(f"{change}{decision}/").status_code == 403
    assert reader.post(f"{change}decline/?dry_run=true").json()["dry_run"]
    assert outsider.get(f"{API}/changes/").json()["count"] == 1  # The creation of their own quota.

    assert lead.post(f"{change}decline/").json()["state"] == "declined"
    assert AuditEntry.objects.get(object="dept", action="quota.update").outcome == "declined"
    assert spec("dept")["max"] == {"cpu": "50"}


def test_a_second_person_is_required_even_of_an_admin(api, spec):
    assert api.patch(f"{API}/", {"require_approval": True}).json()["require_approval"]

    waiting = api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "30"}})
    assert waiting.status_code == 202
    assert api.post(f"{waiting['Location']}approve/").json()["errors"][0]["code"] == "own_change"
    assert spec("team-a")["max"] == {"cpu": "20"}

    assert people.rest(people.user("editor", "editor")).post(f"{waiting['Location']}approve/").status_code == 200
    assert spec("team-a")["max"] == {"cpu": "30"}


def test_approval_checks_the_present_state(stack, kube, api, spec, kubectl_edit):
    viewer = people.rest(people.user("viewer", "viewer"))
    outgrown = propose(viewer, min={"cpu": "15"})
    overtaken = propose(viewer, "team-b")
    now_harmful = propose(viewer, "other", max={"cpu": "6"})
    kubectl_edit("team-b", min={"cpu": "10"}, max={"cpu": "25"})
    kube.create(builders.pod("busy", requests=10, quota="other", node="n1"))
    stack.settle()

    assert api.post(f"{outgrown}approve/").status_code == 400
    assert api.post(f"{overtaken}approve/").json()["errors"][0]["code"] == "conflict"
    assert api.post(f"{now_harmful}approve/").json()["errors"][0]["code"] == "under_use"
    assert api.post(f"{now_harmful}approve/?confirm=true").status_code == 200
    assert [spec(name)["max"]["cpu"] for name in ("team-a", "team-b", "other")] == ["20", "25", "6"]


def test_a_frozen_cluster_refuses_every_change_until_unfrozen(api, spec):
    change = propose(people.rest(people.user("viewer", "viewer")))
    api.patch(f"{API}/?reason=incident", {"frozen": True})

    refusals = [
        api.patch(f"{API}/quotas/team-b/", {"max": {"cpu": "30"}}),
        api.put(f"{API}/node-policies/colocation/", {"enable": True}),
        api.post(f"{change}approve/"),
        api.patch(f"{API}/", {"mode": "control"}),
    ]
    assert [(refusal.status_code, refusal.json()["errors"][-1]["code"]) for refusal in refusals] == [
        (409, "frozen")
    ] * 4
    assert api.patch(f"{API}/quotas/team-b/?dry_run=true", {"max": {"cpu": "30"}}).status_code == 200

    api.patch(f"{API}/", {"frozen": False})
    assert api.post(f"{change}approve/").status_code == 200
    assert spec("team-a")["max"] == {"cpu": "30"}
    assert AuditEntry.objects.get(reason="incident").after == {"frozen": True}


def test_approving_in_the_browser(visit, admin, spec):
    propose(people.rest(people.user("viewer", "viewer")))
    page = visit(admin)
    page.goto(f"{PAGES}/")

    page.get_by_role("link", name="Review").click()
    expect(page.locator(".diff ins")).to_have_text("30")
    assert_accessible(page)
    page.get_by_role("button", name="Approve and apply").click()

    expect(page.locator("#change .badge").first).to_have_text("Applied")
    assert spec("team-a")["max"] == {"cpu": "30"}
