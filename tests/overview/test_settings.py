import re
from datetime import timedelta

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from koordui.accounts.access import Access
from koordui.changes.models import Change
from koordui.cluster.models import Cluster
from koordui.core.koordinator_config import OPTIONS
from koordui.overview import cluster_settings
from koordui.overview.forms import SettingsForm
from tests import builders, people
from tests.browsing import assert_accessible
from tests.noderesources.machines import MID_CPU, add_gpus, add_node, offered, report, set_mode, set_policy
from tests.people import API, PAGES
from tests.stack import CLUSTER, eventually

SETTINGS = f"{PAGES}/settings/"
SHARED_GPU = "koordinator.sh/gpu.shared"


def stored():
    return Cluster.objects.get(name=CLUSTER)


def test_every_option_has_help_text():
    fields = SettingsForm(Cluster()).fields
    assert [name for name, field in fields.items() if field.help_text.endswith(".")] == list(OPTIONS)


def test_a_second_tab_changes_only_what_its_author_changed(cluster, admin, api, visit):
    cluster.update(overrides={"version": "v1.7"})
    page = visit(admin)
    page.goto(SETTINGS)
    api.patch(f"{API}/", {"overrides": {"MultiQuotaTree": True, "version": None, "delayEvictTime": "5m"}})

    page.get_by_label("monitorAllQuotas").select_option("true")
    page.get_by_label("revokePodInterval").fill("abc")
    page.get_by_label("delayEvictTime").fill("1m")
    page.get_by_role("button", name="Save options").click()
    expect(page.get_by_text("Expected a duration").first).to_be_visible()
    expect(page.get_by_text("Someone else has since set delayEvictTime to “5m”").first).to_be_visible()
    assert_accessible(page)
    assert stored().overrides == {"MultiQuotaTree": True, "delayEvictTime": "5m"}

    page.get_by_label("revokePodInterval").fill("")
    page.get_by_role("button", name="Save options").click()
    expect(page.get_by_text("Saved.", exact=True)).to_be_visible()
    assert stored().overrides == {"MultiQuotaTree": True, "monitorAllQuotas": True, "delayEvictTime": "1m"}


def test_two_admins_who_save_at_once_keep_both_options(admin):
    access = Access(admin)
    updates = [
        cluster_settings.plan_update(access, stored(), {"overrides": {name: True}})
        for name in ("MultiQuotaTree", "monitorAllQuotas")
    ]
    for update in updates:
        update.save(access, False, "")
    assert stored().overrides == {"MultiQuotaTree": True, "monitorAllQuotas": True}


def test_a_bad_value_from_an_earlier_release_breaks_nothing(cluster, admin, api):
    assert api.patch(f"{API}/", {"overrides": {"delayEvictTime": "abc"}}).status_code == 400
    cluster.update(overrides={"delayEvictTime": "abc"})

    assert "koordui ignores it" in people.session(admin).get(SETTINGS).text
    assert api.patch(f"{API}/", {"overrides": {"version": "main"}}).json()["setup"]["delayEvictTime"] == "120s"
    assert api.patch(f"{API}/", {"overrides": {"delayEvictTime": None}}).json()["overrides"] == {"version": "main"}


def test_options_are_previewed_in_control_mode(stack, kube, cluster, admin, api, visit):
    set_policy(kube)
    add_node(kube, "a")
    add_gpus(kube, "a", True, True)
    stack.settle()
    set_mode(cluster, "control")
    eventually(lambda: offered(kube, "a") == "12k")
    stack.settle()
    preview = api.patch(f"{API}/?dry_run=true", {"overrides": {"EnableSyncGPUSharedResource": True}}).json()["preview"]
    assert (preview["written"], preview["after"][SHARED_GPU]) == (1, "200")

    page = visit(admin)
    page.goto(SETTINGS)
    expect(page.get_by_text("changes nothing in the cluster")).to_have_count(0)
    page.get_by_label("EnableSyncGPUSharedResource").select_option("true")
    page.get_by_role("button", name="Preview", exact=True).click()
    expect(page.get_by_text("would write 1 of 1 Node")).to_be_visible()
    page.get_by_role("link", name="Cancel").click()
    page.go_back()
    expect(page.get_by_text("would write 1 of 1 Node")).to_be_visible()
    assert stored().overrides == {}
    page.get_by_role("button", name="Save options").click()
    eventually(lambda: offered(kube, "a", SHARED_GPU) == "200")


def test_node_writes_that_do_harm_need_confirming_before_a_unfreeze(stack, kube, cluster, api):
    set_policy(kube)
    add_node(kube, "a")
    kube.create(builders.pod("mid", requests={MID_CPU: 10_000}, node="a"))
    stack.settle()
    set_mode(cluster, "control")
    eventually(lambda: offered(kube, "a") == "12k")
    cluster.update(frozen=True)
    kube.patch_status("NodeMetric", "a", report("2"))
    stack.settle()

    for body in ({"frozen": False}, {"overrides": {"version": "main"}}):
        refused = api.patch(f"{API}/", body)
        assert (refused.status_code, refused.json()["harms"][0]["code"]) == (409, "below_requested")
    assert api.patch(f"{API}/?confirm=true", {"frozen": False}).status_code == 200
    eventually(lambda: offered(kube, "a") == "2k")


def cpu_max(kube, name):
    return kube.get("ElasticQuota", name, "default")["spec"]["max"]["cpu"]


@pytest.fixture
def waiting(stack, kube, cluster, api):
    """A held cluster with a due loan on ``lent``, and pins on ``pinned``, which has drifted, and on ``steady``."""
    for name in ("lent", "pinned", "steady"):
        kube.create(builders.quota(name, max=10))
    stack.settle()
    until = f"{timezone.now() + timedelta(days=3):%Y-%m-%dT%H:%MZ}"
    assert api.patch(f"{API}/quotas/lent/?expires_at={until}", {"max": {"cpu": "40"}}).status_code == 200
    for name in ("pinned", "steady"):
        api.post(f"{API}/pins/", {"kind": "quota", "name": name})
    cluster.update(held=True)
    Change.objects.filter(loan="running").update(expires_at=timezone.now())
    kube.patch("ElasticQuota", "pinned", {"spec": {"max": {"cpu": "20"}}}, "default")
    stack.settle()


def test_resuming_needs_each_pin_restore_and_due_loan_confirmed(waiting, kube, api):
    refused = api.patch(f"{API}/", {"held": False})
    pin, loan = refused.json()["harms"]
    assert (refused.status_code, pin["code"], loan["code"]) == (409, "pin_restore", "loan_return")
    assert "max.cpu of pinned from 20 to 10" in pin["message"]
    assert "max.cpu of lent from 40 to 10" in loan["message"]
    assert stored().held

    assert api.patch(f"{API}/?confirm=true", {"held": False}).status_code == 200
    eventually(lambda: cpu_max(kube, "lent") == cpu_max(kube, "pinned") == "10")


def test_unfreezing_tells_what_waits_and_a_frozen_cluster_is_no_way_round_confirming(waiting, cluster, api):
    cluster.update(frozen=True)
    assert api.patch(f"{API}/", {"held": False}).status_code == 409
    cluster.update(held=False)
    warnings = api.patch(f"{API}/?dry_run=true", {"frozen": False}).json()["warnings"]
    assert [warning["code"] for warning in warnings] == ["pin_restore", "loan_return"]


def test_resuming_waits_until_the_preview_can_be_true(stack, cluster, api):
    with stack.paused("watcher"):
        cluster.update(held=True, synced=False)
        refused = api.patch(f"{API}/?confirm=true", {"held": False})
    assert (refused.status_code, refused.json()["errors"][0]["code"]) == (409, "not_synced")


def test_going_back_to_a_preview_shows_it_again(waiting, admin, visit):
    page = visit(admin)
    page.goto(SETTINGS)
    page.get_by_role("button", name="Preview resuming").click()
    page.get_by_role("link", name="Make it permanent").click()
    expect(page.get_by_role("button", name="Make it permanent")).to_be_visible()
    page.go_back()
    preview = page.url

    page.get_by_label("I have read this").check()
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_text("Saved.", exact=True)).to_be_visible()
    assert not stored().held
    page.goto(preview)
    expect(page).to_have_url(SETTINGS)


def test_the_address_of_a_preview_saves_nothing_and_carries_nothing_else_along(cluster, admin):
    cluster.update(frozen=True)
    client = people.session(admin)
    assert client.get(f"{SETTINGS}?preview&frozen=false&reviewed=true").status_code == 200
    for query in ("require_approval=true", "frozen=false&require_approval=true"):
        assert client.get(f"{SETTINGS}?preview&{query}").url == SETTINGS
    assert (stored().frozen, stored().require_approval) == (True, False)
    assert people.session(people.user("viewer", "viewer")).get(f"{SETTINGS}?preview&frozen=false").status_code == 403


def test_each_option_name_fits_on_one_line(admin, visit):
    page = visit(admin, viewport={"width": 1280, "height": 800})
    page.goto(SETTINGS)
    assert set(page.locator("label code").evaluate_all("names => names.map(name => name.getClientRects().length)")) == {
        1
    }
    assert page.locator("form .scroll").evaluate("table => table.scrollWidth <= table.clientWidth")


def test_a_confirmation_covers_only_the_harms_that_were_shown(waiting, stack, kube, admin, visit):
    page = visit(admin)
    page.goto(SETTINGS)
    page.get_by_role("button", name="Preview resuming").click()
    expect(page.get_by_role("link", name="Make it permanent")).to_have_attribute("href", re.compile(r"/changes/\d+/$"))
    expect(page.get_by_role("link", name="Unpin it")).to_have_count(1)
    assert_accessible(page)
    page.get_by_label("I have read this").check()
    kube.patch("ElasticQuota", "steady", {"spec": {"max": {"cpu": "20"}}}, "default")
    stack.settle()

    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("link", name="Unpin it")).to_have_count(2)
    assert stored().held

    page.get_by_label("I have read this").check()
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_text("Saved.", exact=True)).to_be_visible()
    assert not stored().held


def test_a_refused_option_leaves_the_other_overrides_in_the_form(cluster, admin):
    """A preview sends only the options that changed."""
    cluster.update(overrides={"delayEvictTime": "5m"})
    page = people.session(admin).post(SETTINGS, {"revokePodInterval": "abc", "reviewed": "true"}).text
    assert "Expected a duration" in page
    assert 'name="delayEvictTime" value="5m"' in page


def test_a_refused_switch_says_that_nothing_was_saved_only_after_a_save(cluster, admin):
    cluster.update(mode="control", frozen=True)
    client = people.session(admin)
    opened = client.get(f"{SETTINGS}observe/").text
    assert "Unfreeze it first" in opened
    assert "Nothing was saved" not in opened
    assert "Nothing was saved" in client.post(f"{SETTINGS}observe/").text
