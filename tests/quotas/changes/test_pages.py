"""The editors, in Chromium."""

import pytest
import yaml
from playwright.sync_api import expect

from koordui.accounts.access import Access
from koordui.audit.models import AuditEntry
from koordui.cluster.models import Cluster
from quotas.engine import records
from quotas.forms.suggestions import suggestion_url
from quotas.scope import QuotaScope
from tests import people
from tests.browsing import assert_accessible
from tests.builders import pod, quota
from tests.people import PAGES
from tests.quotas.changes.helpers import cpu, names, stored
from tests.quotas.scene import KOORD

pytestmark = pytest.mark.usefixtures("org")
QUOTAS = f"{PAGES}/quotas"


@pytest.fixture
def page(visit, admin):
    return visit(admin)


def field(page, label):
    return page.get_by_label(label, exact=True)


def save(page):
    page.click("#save")
    expect(page.locator("main")).to_contain_text("Saved and applied")


def test_someone_signs_in_edits_a_quota_and_finds_it_in_the_cluster_and_the_history(kube, visit):
    people.user("editor", "editor", password="a long pass phrase")
    page = visit()
    page.goto(f"{QUOTAS}/ads/")
    page.fill("[name=login]", "editor")
    page.fill("[name=password]", "a long pass phrase")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Edit", exact=True).click()
    field(page, "cpu min").fill("24")
    field(page, "Reason").fill("More for the launch")
    save(page)

    assert cpu(kube, "ads") == "24"
    entry = AuditEntry.objects.get(actor="editor", action="quota.update")
    assert (entry.after["min"], entry.outcome, entry.source) == ({"cpu": "24"}, "applied", "console")
    for history in ("/audit/", f"{QUOTAS}/ads/history/"):
        page.goto(history)
        expect(page.locator("main")).to_contain_text("More for the launch")


def test_typing_shows_the_room_errors_and_effects_and_a_harm_needs_its_tick(stack, kube, page):
    kube.create(pod("busy", requests=45, namespace="ads-prod", node="n1"))
    stack.settle()
    page.goto(f"{QUOTAS}/ads/edit/")
    least, review = field(page, "cpu min"), page.locator("#review")
    expect(least).to_have_accessible_description("The cpu min of dept has 10 cores left for its children.")

    least.fill("31")
    expect(least).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#resources")).to_contain_text("can be at most 30")
    assert_accessible(page)
    least.fill("26")
    expect(least).to_have_accessible_description("The cpu min of dept has 4 cores left for its children.")

    field(page, "cpu max").fill("30")
    for words in ("This change has harmful effects", "changes for 3 quotas", "Revoking is off", "ads-prod/busy"):
        expect(review).to_contain_text(words)
    assert_accessible(page)
    page.click("#save")
    assert cpu(kube, "ads", "max") == "50"
    page.check("[name=confirm]")
    save(page)
    assert stored(kube, "ads")["spec"] == {"min": {"cpu": "26"}, "max": {"cpu": "30"}}


def type_cells(page, *texts):
    for text in texts:
        page.keyboard.type(text)
        page.keyboard.press("Tab")


def test_rows_come_and_go_and_untouched_values_are_never_rounded(stack, kube, page):
    odd = {"cpu": "1001m", "memory": "1073741825"}
    kube.create(quota("solo", max=odd | {"pods": 9}, annotations={records.NAMESPACES: "[oops"}))
    stack.settle()
    page.goto(f"{QUOTAS}/solo/edit/")
    field(page, "Remove pods").click()
    page.get_by_role("button", name="Add a resource").click()
    type_cells(page, "nvidia.com/gpu", "", "8")
    page.get_by_role("button", name="Add a model").click()
    type_cells(page, "A100", "2")
    page.get_by_label("Does not parse").fill("")
    save(page)

    after = stored(kube, "solo")
    assert after["spec"]["max"] == odd | {"nvidia.com/gpu": "8"}
    assert after["metadata"]["annotations"] == {records.BUDGETS: '{"A100":"2"}'}


def test_a_child_is_created_from_its_parents_limits_and_deleted_with_its_subtree(kube, page):
    page.goto(f"{QUOTAS}/-/new/?parent=dept")
    field(page, "Name").fill("Bad Name")
    expect(field(page, "Name")).to_have_attribute("aria-invalid", "true")
    assert_accessible(page)
    field(page, "Parent").fill("hol")
    expect(page.locator("#parents option")).to_have_attribute("value", "holding")
    field(page, "Parent").fill("dept")
    field(page, "Name").fill("new")
    save(page)
    assert (cpu(kube, "new", "max"), stored(kube, "new")["metadata"]["labels"]) == ("60", {records.PARENT: "dept"})

    page.goto(f"{QUOTAS}/dept/delete/")
    expect(page.locator("#review")).to_contain_text("dept still has children")
    page.get_by_label("Also delete the 3 quotas").check()
    expect(page.locator("#review")).to_contain_text("4 steps")
    assert_accessible(page)
    save(page)
    assert names(kube) == {"holding", "secret"}


def test_a_deletion_does_not_take_a_quota_that_its_preview_lacked(stack, kube, page):
    page.goto(f"{QUOTAS}/dept/delete/?recursive")
    kube.create(quota("newcomer", max=1, parent="dept"))
    stack.settle()
    page.click("#save")
    expect(page.locator("#review")).to_contain_text("Nothing was saved yet")
    expect(page.locator("#review")).to_contain_text("newcomer")
    assert len(names(kube)) == 6


def test_the_second_of_two_editors_sees_the_first_edit_keeps_their_own_and_undoes_nothing(kube, page, api):
    page.goto(f"{QUOTAS}/ads/edit/")
    field(page, "cpu min").fill("22")
    expect(page.locator("#review")).to_contain_text("min.cpu")
    api.patch(f"{people.API}/quotas/ads/", {"min": {"cpu": 21}, "max": {"cpu": 44}})

    page.click("#save")
    expect(page.locator("#meanwhile tr", has_text="min.cpu")).to_contain_text("Yours replaces it")
    expect(page.locator("#meanwhile tr", has_text="max.cpu")).to_contain_text("Theirs stays")
    expect(field(page, "cpu min")).to_have_value("22")
    assert cpu(kube, "ads") == "21"
    assert_accessible(page)
    page.get_by_label("I have seen this").check()
    save(page)
    assert stored(kube, "ads")["spec"] == {"min": {"cpu": "22"}, "max": {"cpu": "44"}}


def test_a_family_is_rebalanced_as_one_change(kube, page):
    page.goto(f"{QUOTAS}/dept/rebalance/")
    field(page, "search min.cpu").fill("38")
    expect(field(page, "search min.cpu")).to_have_attribute("aria-invalid", "true")
    field(page, "ads min.cpu").fill("5")
    field(page, "dept min.cpu").fill("43")
    expect(page.locator("#review")).to_contain_text("3 steps")
    expect(field(page, "dept min.cpu")).to_have_accessible_description(
        "All of dept's cpu min is assigned to its children."
    )
    assert_accessible(page)
    save(page)
    assert [cpu(kube, name) for name in ("dept", "ads", "search")] == ["43", "5", "38"]
    assert len({entry.change for entry in AuditEntry.objects.filter(actor="admin", action="quota.update")}) == 1


def suggested_link(stack, kube):
    """A pod of 55 cores waits in ads, whose max is 50."""
    kube.create(pod("big", requests=55, namespace="ads-prod", spec=KOORD))
    stack.settle()
    scope = QuotaScope(Access(people.user("reader", "viewer")), Cluster.objects.get(name="test"))
    _, check = scope.check_pending(scope.pending_workloads().get().pk)
    return suggestion_url("test", check.answer.explanation.suggestion)


def test_a_suggestion_saves_nothing_by_itself_and_leaves_later_edits_of_other_fields(stack, kube, page):
    link = suggested_link(stack, kube)
    kube.patch("ElasticQuota", "ads", {"spec": {"min": {"cpu": "25"}}}, "default")
    stack.settle()
    page.goto(link)
    expect(field(page, "ads max.cpu")).to_have_value("55")
    assert cpu(kube, "ads", "max") == "50"
    save(page)
    assert stored(kube, "ads")["spec"] == {"min": {"cpu": "25"}, "max": {"cpu": "55"}}


def test_a_suggestion_conflicts_with_a_later_edit_of_the_same_field(stack, kube, page):
    link = suggested_link(stack, kube)
    kube.patch("ElasticQuota", "ads", {"spec": {"max": {"cpu": "58"}}}, "default")
    stack.settle()
    page.goto(link)
    expect(page.locator("#meanwhile tr", has_text="max.cpu")).to_contain_text("Yours replaces it")
    page.click("#save")
    expect(page.get_by_label("I have seen this")).to_be_focused()
    assert cpu(kube, "ads", "max") == "58"


def test_the_editor_of_a_gitops_object_leads_with_the_manifest_to_commit(stack, kube, page):
    kube.patch("ElasticQuota", "ads", {"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "x"}}}, "default")
    stack.settle()
    page.goto(f"{QUOTAS}/ads/edit/")
    expect(page.locator("main > .note")).to_contain_text("Flux manages this quota")
    field(page, "cpu min").fill("23")
    expect(page.locator("#manifests")).to_contain_text("23")
    assert yaml.safe_load(page.inner_text("#manifests"))["spec"]["min"] == {"cpu": "23"}


def test_an_exported_file_is_edited_and_uploaded_and_undoes_no_later_edit(kube, page):
    page.goto(f"{QUOTAS}/-/import/")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export YAML").click()
    text = download.value.path().read_text()
    page.fill("#text", text)
    expect(page.locator("#review")).to_contain_text("Importing this changes nothing")
    page.fill("#text", "")

    edited = text.replace('"20"', '"21"').encode("utf-16")
    page.set_input_files("#file", {"name": "quotas.yaml", "mimeType": "text/plain", "buffer": edited})
    expect(page.locator("#review")).to_contain_text("min.cpu")
    assert_accessible(page)
    kube.patch("ElasticQuota", "search", {"spec": {"min": {"cpu": "9"}}}, "default")
    people.rest(people.user("other", "editor")).patch(f"{people.API}/quotas/secret/", {"min": {"cpu": 1}})
    save(page)
    assert [cpu(kube, name) for name in ("ads", "search", "secret")] == ["21", "9", "1"]


def test_an_upload_survives_a_save_that_is_held_because_the_cluster_changed(stack, kube, page):
    page.goto(f"{QUOTAS}/-/import/")
    manifest = yaml.safe_dump(quota("search", min=11, max=50, parent="dept")).encode()
    page.set_input_files("#file", {"name": "search.yaml", "mimeType": "text/plain", "buffer": manifest})
    expect(page.locator("#review")).to_contain_text("min.cpu")
    kube.patch("ElasticQuota", "search", {"spec": {"max": {"cpu": "49"}}}, "default")
    stack.settle()
    page.click("#save")
    expect(page.locator("#review")).to_contain_text("Nothing was saved yet")
    save(page)
    assert stored(kube, "search")["spec"] == {"min": {"cpu": "11"}, "max": {"cpu": "50"}}


def test_a_subtree_editors_pages_name_no_hidden_quota_and_offer_to_propose(kube, visit):
    lead = people.user("dept-lead", "editor", quota="dept")
    client = people.session(lead)
    for path in ("secret/edit", "secret/delete", "secret/rebalance", "holding/rebalance"):
        assert client.get(f"{QUOTAS}/{path}/").status_code == 404
    for path in ("ads/edit/", "-/new/", "-/new/?parent=dept", f"{records.ROOT}/rebalance/"):
        assert not [word for word in ("secret", "holding") if word in client.get(f"{QUOTAS}/{path}").text]

    page = visit(lead)
    page.goto(f"{QUOTAS}/dept/edit/")
    field(page, "cpu min").fill("42")
    expect(page.locator("#review")).to_contain_text("Saving proposes this change")
    assert "holding" not in page.inner_text("main")
    page.click("#save")
    expect(page.locator("main")).to_contain_text("Awaiting approval")
    assert cpu(kube, "dept") == "40"
