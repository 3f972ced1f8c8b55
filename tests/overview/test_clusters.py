from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from koordui.cluster.models import Cluster
from tests import builders, people
from tests.browsing import assert_accessible
from tests.people import API, PAGES
from tests.stack import CLUSTER, eventually


def test_lists_the_clusters_in_which_a_user_has_a_role(api):
    listed = api.get("/api/v1/clusters/").json()["results"]
    stranger = people.rest(people.user("stranger"))

    assert [(cluster["name"], cluster["synced"], cluster["mode"], cluster["frozen"]) for cluster in listed] == [
        (CLUSTER, True, "observe", False)
    ]
    assert stranger.get("/api/v1/clusters/").json()["count"] == 0
    assert stranger.get(f"{API}/").status_code == 404


def test_an_override_changes_the_figures_until_it_is_removed(stack, kube, api):
    kube.create(builders.node("n1", allocatable={"nvidia.com/gpu": 1}))
    for name in "abc":
        kube.create(builders.quota(name, max={"nvidia.com/gpu": 10}))
        kube.create(builders.pod(name, requests={"nvidia.com/gpu": 10}, quota=name))
    stack.settle()

    def runtime():
        return api.get(f"{API}/quotas/a/").json()["runtime"].get("nvidia.com/gpu", "0")

    assert runtime() == "0"
    assert api.patch(f"{API}/", {"overrides": {"version": "main"}}).json()["setup"]["version"] == "main"
    assert runtime() == "1"
    assert api.patch(f"{API}/", {"overrides": {"version": None}}).json()["overrides"] == {}
    assert runtime() == "0"


def test_bad_settings_are_refused_with_their_field(api):
    bodies = [
        {"mode": "auto"},
        {"overrides": {"MultiQuotaTree": "perhaps"}},
        {"overrides": {"typo": 1}},
        {"frozn": True},
    ]
    answers = [api.patch(f"{API}/", body) for body in bodies]

    assert [(answer.status_code, answer.json()["errors"][0]["field"]) for answer in answers] == [
        (400, "mode"),
        (400, "MultiQuotaTree"),
        (400, "typo"),
        (400, "frozn"),
    ]
    assert people.rest(people.user("editor", "editor")).patch(f"{API}/", {"frozen": True}).status_code == 403
    assert api.patch(f"{API}/?dry_run=true", {"frozen": True}).status_code == 200
    assert not Cluster.objects.get(name=CLUSTER).frozen


def test_an_admin_turns_control_on_after_a_preview(stack, kube, admin, visit):
    kube.create(builders.node("n1", allocatable={"cpu": 8, "memory": "16Gi"}))
    stack.settle()
    eventually(lambda: Cluster.objects.get(name=CLUSTER).manager == "absent")
    page = visit(admin)
    page.goto(f"{PAGES}/settings/")
    assert_accessible(page)

    page.get_by_role("link", name="Switch to control mode").click()
    assert_accessible(page)
    page.get_by_label("Reason").fill("no manager here")
    page.get_by_role("button", name="Switch to control mode").click()

    expect(page.locator("#status")).to_contain_text("Control mode")
    entry = AuditEntry.objects.get(action="cluster.update")
    assert (entry.actor, entry.before, entry.after) == ("admin", {"mode": "observe"}, {"mode": "control"})
    assert entry.reason == "no manager here"
