"""The protocol that all editors share, seen through those of quotas."""

import json
import re
from datetime import UTC, datetime, timedelta
from html import unescape
from zoneinfo import ZoneInfo

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from koordui.changes.models import Change
from tests import people
from tests.browsing import assert_accessible
from tests.builders import pod, quota
from tests.people import PAGES
from tests.quotas.changes.helpers import admit_only, cpu, names, stored
from tests.stack import eventually

pytestmark = pytest.mark.usefixtures("org")
QUOTAS = f"{PAGES}/quotas"
ADS = f"{QUOTAS}/ads/edit/"
PASSWORD = "a long pass phrase"


@pytest.fixture
def page(visit, admin):
    return visit(admin)


def field(page, label):
    return page.get_by_label(label, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def save(page):
    page.click("#save")
    expect(page.locator("main")).to_contain_text("Saved and applied")


def type_min(page, text):
    field(page, "cpu min").fill(text)
    expect(page.locator("#effects ins")).to_have_text(text)


def on_preview(page, handle):
    page.route("**/edit/", lambda route: handle(route) if "hx-request" in route.request.headers else route.fallback())


def expect_failed_loads(visit):
    assert all("Failed to load resource" in fault or "htmx" in fault for fault in visit.faults)
    visit.faults.clear()


def drafts(page):
    return [key for key in page.evaluate("Object.keys(sessionStorage)") if "draft" in key]


def posted_value(response, name):
    return unescape(re.search(f'name="{name}" value="([^"]*)"', response.text)[1])


class TestPreview:
    @pytest.mark.parametrize(
        ("fail", "words"),
        [
            (lambda route: route.fulfill(status=500, body="<p data-failure>It broke.</p>"), "It broke."),
            (lambda route: route.fulfill(status=413, body="Too large"), "returned status 413"),
            (lambda route: route.abort(), "koordui is not responding"),
        ],
        ids=["500", "413", "network"],
    )
    def test_one_that_fails_takes_the_old_one_away(self, visit, page, fail, words):
        page.goto(ADS)
        type_min(page, "22")
        on_preview(page, fail)
        field(page, "cpu min").fill("23")

        expect(page.locator("#editor-notice")).to_contain_text(words)
        expect(page.locator("#review")).not_to_contain_text("min.cpu")
        expect(page.locator("#resources")).not_to_contain_text(re.compile("left for its children|22 cores"))
        page.unroute("**/edit/")
        press(page, "Try again")
        expect(page.locator("#effects ins")).to_have_text("23")
        expect(page.locator("#editor-notice")).to_be_hidden()
        expect_failed_loads(visit)

    @pytest.mark.parametrize("noticed_by", ["preview", "save"])
    def test_an_ended_session_loses_nothing(self, kube, visit, noticed_by):
        page = visit(people.user("editor", "editor", password=PASSWORD))
        page.goto(ADS)
        type_min(page, "22")
        Session.objects.all().delete()
        if noticed_by == "preview":
            field(page, "cpu max").fill("49")
            expect(page.locator("#editor-notice")).to_contain_text("Your session has ended")
            expect(page.locator("[name=password]")).to_have_count(0)
            press(page, "Sign in again")
        else:
            page.click("#save")
        page.fill("[name=login]", "editor")
        page.fill("[name=password]", PASSWORD)
        page.keyboard.press("Enter")

        expect(field(page, "cpu min")).to_have_value("22")
        save(page)
        assert cpu(kube, "ads") == "22"

    def test_each_amount_says_what_it_means(self, page):
        page.goto(f"{QUOTAS}/-/new/")
        field(page, "Name").fill("new")
        field(page, "memory max").fill("64")
        press(page, "Add a resource")
        page.locator("[name=resource]").last.fill("koordinator.sh/gpu")
        page.locator("[name=max]").last.fill("4")

        expect(page.locator("#resources .meaning")).to_have_text(["64 bytes", "0.04 cards"])
        expect(field(page, "memory max")).to_have_accessible_description(re.compile("Did you mean 64Gi"))
        assert_accessible(page)
        page.goto(f"{QUOTAS}/dept/rebalance/")
        field(page, "ads min.cpu").fill("500m")
        expect(page.locator('[name="ads min.cpu"] + .meaning')).to_have_text("0.5 cores")


class TestDrafts:
    def test_one_survives_a_link_in_the_preview_and_a_reload_until_it_is_saved(self, kube, page):
        page.goto(ADS)
        press(page, "Add a model")
        page.fill("[name=model]", "A100")
        page.fill("[name=budgets]", "2")
        field(page, "Reason").fill("For the launch")
        field(page, "cpu min").fill("22")
        expect(page.locator("#effects")).to_contain_text("min.cpu")
        page.locator("#effects h2").get_by_role("link", name="ads").click()
        page.wait_for_url(f"{QUOTAS}/ads/")

        for come_back in (page.go_back, page.reload):
            come_back()
            expect(page.locator("#editor-notice")).to_contain_text("This is your draft")
            expect(field(page, "A100 budgets")).to_have_value("2")
        assert cpu(kube, "ads") == "20"
        field(page, "cpu min").fill("23")
        expect(page.locator("#effects tr", has_text="min.cpu")).to_contain_text("23")
        save(page)
        assert (cpu(kube, "ads"), Change.objects.get(source="console").reason) == ("23", "For the launch")
        assert not drafts(page)
        page.go_back()
        expect(page.locator("#save")).to_be_enabled()

    def test_a_form_that_is_opened_anew_offers_it_and_cancel_drops_it(self, page):
        page.goto(ADS)
        type_min(page, "22")
        page.goto(f"{QUOTAS}/")
        page.goto(ADS)
        expect(field(page, "cpu min")).to_have_value("20")
        press(page, "Restore it")
        expect(field(page, "cpu min")).to_have_value("22")
        assert_accessible(page)

        page.get_by_role("link", name="Cancel").click()
        page.wait_for_url(f"{QUOTAS}/ads/")
        assert not drafts(page)

    def test_one_is_kept_if_its_change_is_slow_and_so_may_yet_fail(self, stack, page):
        page.goto(ADS)
        type_min(page, "22")
        with stack.paused("apply"):
            page.click("#save")
            expect(page.locator("#change progress")).to_be_visible()
            page.wait_for_load_state()
            page.goto(ADS)
            expect(page.locator("#editor-notice")).to_contain_text("was still in progress")
            press(page, "Restore it")
            expect(field(page, "cpu min")).to_have_value("22")
        eventually(Change.objects.filter(source="console", state="applied").exists)


class TestSaving:
    def test_a_proposal_that_overtakes_its_preview_can_be_sent_again(self, visit):
        page = visit(people.user("dept-lead", "editor", quota="dept"))
        page.goto(f"{QUOTAS}/dept/edit/")
        on_preview(page, lambda route: route.fulfill(status=204))
        field(page, "cpu min").fill("42")
        page.click("#save")
        expect(page.locator("#review")).to_contain_text("Send it again to propose it")
        page.click("#save")
        expect(page.locator("main")).to_contain_text("Awaiting approval")
        assert Change.objects.get(source="console").state == "proposed"

    def test_a_change_that_the_cluster_refuses_brings_the_form_back(self, kube, page):
        admit_only(kube, "object.metadata.name != 'banned'", "That name is not allowed here")
        page.goto(f"{QUOTAS}/-/new/?parent=dept")
        field(page, "Name").fill("banned")
        field(page, "cpu min").fill("3")
        page.click("#save")
        expect(page.locator("#problems")).to_contain_text("That name is not allowed here")
        expect(field(page, "cpu min")).to_have_value("3")

        page.reload()
        expect(field(page, "Name")).to_have_value("banned")
        assert Change.objects.filter(source="console").count() == 1
        field(page, "Name").fill("allowed")
        save(page)
        assert cpu(kube, "allowed") == "3"

    def test_a_missing_namespace_brings_the_form_back(self, kube, admin):
        form = {"name": "new", "namespace": "nowhere", "resource": "cpu", "max": "7"}
        response = people.session(admin).post(f"{QUOTAS}/-/new/", form)
        assert re.search(r"[Nn]amespace nowhere", response.text)
        assert (posted_value(response, "max"), "new" in names(kube)) == ("7", False)

    def test_the_button_is_off_while_a_save_is_under_way(self, page):
        page.goto(ADS)
        type_min(page, "22")
        # With no content the browser stays on the page, as it does while it waits.
        page.route(f"**{ADS}", lambda route: route.fulfill(status=204))
        disabled = """async () => {
            const button = document.getElementById("save");
            button.click();
            await new Promise((resolve) => new MutationObserver(resolve).observe(button, { attributes: true }));
            return button.disabled;
        }"""
        assert page.evaluate(disabled)
        page.evaluate("dispatchEvent(new Event('pageshow'))")
        expect(page.locator("#save")).to_be_enabled()

    def test_a_tick_for_cpu_does_not_cover_a_later_memory_cut(self, stack, kube, admin):
        kube.create(quota("solo", max={"cpu": 10, "memory": "10Gi"}))
        kube.patch_status("Node", "n1", {"allocatable": {"memory": "100Gi"}})
        kube.create(pod("busy", quota="solo", requests={"cpu": 8, "memory": "8Gi"}, node="n1"))
        stack.settle()
        client, url = people.session(admin), f"{QUOTAS}/solo/edit/"
        form = {"resource": ["cpu", "memory"], "max": ["4", "10Gi"], "allow_lent": "on"}
        tick = posted_value(client.post(url, form, headers={"HX-Request": "true"}), "confirm")

        form["max"] = ["4", "1Gi"]
        refused = client.post(url, form | {"confirm": tick})
        assert "Nothing was saved yet" in refused.text
        assert cpu(kube, "solo", "max") == "10"
        assert client.post(url, form | {"confirm": posted_value(refused, "confirm")}).status_code == 302
        assert stored(kube, "solo")["spec"]["max"] == {"cpu": "4", "memory": "1Gi"}

    def test_the_button_is_below_the_harms_and_folded_ones_are_counted(self, stack, kube, page):
        managed = {"kustomize.toolkit.fluxcd.io/name": "x"}
        for number in range(22):
            kube.create(quota(f"team-{number}", max=1, parent="dept", labels=managed))
        stack.settle()
        page.goto(f"{QUOTAS}/dept/delete/?recursive")
        expect(page.locator("#problems summary")).to_have_text("Show 2 more, of 22 in all")
        assert page.locator("[name=confirm]").bounding_box()["y"] < page.locator("#save").bounding_box()["y"]

    def test_an_uploaded_file_is_fixed_and_sent_again(self, kube, page, tmp_path):
        file = tmp_path / "quota.json"
        file.write_text(json.dumps(quota("new", min=9, max=1)))
        page.goto(f"{QUOTAS}/-/import/")
        page.set_input_files("#file", file)
        expect(page.locator("#review")).to_contain_text("This cannot be saved")

        file.write_text(json.dumps(quota("new", min=9, max=100)))
        with page.expect_navigation():
            page.click("#save")
        expect(page.locator("#kept")).to_have_text("Use quota.json")
        page.set_input_files("#file", file)
        expect(page.locator("#effects")).to_contain_text("max.cpu")
        save(page)
        assert cpu(kube, "new", "max") == "100"


class TestOtherEdits:
    def test_one_of_another_field_is_shown_and_needs_no_tick(self, kube, page, api):
        page.goto(ADS)
        api.patch(f"{people.API}/quotas/ads/", {"max": {"cpu": 44}})
        type_min(page, "22")
        expect(page.locator("#meanwhile tr", has_text="max.cpu")).to_contain_text("Theirs stays")
        save(page)
        assert stored(kube, "ads")["spec"] == {"min": {"cpu": "22"}, "max": {"cpu": "44"}}

    def test_a_quota_named_in_base_tells_nothing_unless_it_is_in_scope(self, stack, kube):
        kube.create(pod("vault", requests=73, namespace="vault-prod", node="n1"))
        stack.settle()

        def refusal(client, name):
            base = json.dumps({name: {"namespace": "default", "max": {"cpu": "1"}}})
            page = client.post(f"{QUOTAS}/-/adjust/?suggest={{}}", {"base": base, f"{name} max.cpu": "0"}).text
            main = page[page.index("<main") :].replace(name, "NAME")
            return re.sub(r'type="hidden" name="[^"]*" value="[^"]*"', "", main)

        assert "73 cores" in refusal(people.session(people.user("reader", "viewer")), "secret")
        lead = people.session(people.user("dept-lead", "editor", quota="dept"))
        assert refusal(lead, "secret") == refusal(lead, "absent")

    def test_a_garbled_base_or_link_is_refused(self, admin):
        client = people.session(admin)
        base = json.dumps({"ads": {"namespace": "default", "max": {"cpu": "many"}}})
        assert client.post(ADS, {"base": base}).status_code == 400
        for query in ('suggest={"ads":{"labels":{}}}', 'suggest={"ads":{}}&from={"ads":{"max":{"cpu":"many"}}}'):
            assert client.get(f"{QUOTAS}/-/adjust/?{query}").status_code == 404


class TestAnotherQuotaOfTheSameName:
    @pytest.fixture(autouse=True)
    def ml(self, org, stack, kube):
        kube.create(quota("ml", max=50, parent="dept", is_parent=True))
        stack.settle()

    @pytest.fixture
    def recreate(self, stack, kube):
        def under(parent):
            kube.delete("ElasticQuota", "ml", "default")
            kube.create(quota("ml", max=50, parent=parent, is_parent=True))
            stack.settle()

        return under

    def test_no_open_editor_writes_to_it(self, kube, visit, admin, recreate):
        typed = {
            "ml/edit/": {"cpu max": "1"},
            "ml/delete/": {},
            "dept/rebalance/": {"ml max.cpu": "1"},
            '-/adjust/?suggest={"ml":{"max":{"cpu":"1"}}}': {},
            "-/new/?parent=ml": {"Name": "new"},
            "search/edit/": {"cpu min": "0", "Parent": "ml"},
        }
        pages = {path: visit(admin) for path in typed}
        for path, page in pages.items():
            page.goto(f"{QUOTAS}/{path}")
            for label, text in typed[path].items():
                field(page, label).fill(text)
            expect(page.locator("#effects .diff")).to_be_visible()
            expect(page.locator("[name=identities]")).to_have_value(re.compile('"ml"'))
        recreate("holding")

        for page in pages.values():
            page.click("#save")
            expect(page.locator("#problems")).to_contain_text("Another quota has taken the name ml")
        assert not Change.objects.filter(source="console").exists()

    def test_a_draft_is_not_for_it_either_but_one_can_start_again(self, kube, page, recreate):
        page.goto(f"{QUOTAS}/ml/edit/")
        field(page, "cpu max").fill("1")
        recreate("holding")
        page.reload()
        expect(page.locator("#problems")).to_contain_text("Another quota has taken the name ml")

        page.get_by_role("link", name="Start again").click()
        expect(field(page, "Parent")).to_have_value("holding")
        field(page, "cpu max").fill("2")
        save(page)
        assert cpu(kube, "ml", "max") == "2"

    def test_one_that_came_back_or_was_moved_is_the_same(self, kube, page, api, recreate):
        page.goto(f"{QUOTAS}/ml/edit/")
        field(page, "cpu max").fill("1")
        recreate("dept")
        moved = api.patch(f"{people.API}/quotas/ml/?confirm=true", {"parent": "holding", "namespace": "spare"})
        assert moved.status_code == 200
        save(page)
        assert stored(kube, "ml", "spare")["spec"]["max"] == {"cpu": "1"}

    def test_a_deleted_one_is_said_not_to_exist(self, stack, kube, admin):
        clients = [people.session(user) for user in (admin, people.user("dept-lead", "editor", quota="dept"))]
        form = {"base": posted_value(clients[0].get(f"{QUOTAS}/ml/edit/"), "base")}
        kube.delete("ElasticQuota", "ml", "default")
        stack.settle()
        whole, subtree = (client.post(f"{QUOTAS}/ml/edit/", form).text for client in clients)
        assert "The quota ml does not exist." in whole
        assert "The quota ml does not exist, or you have no role on it." in subtree


class TestTypingMistakes:
    def test_a_save_waits_until_their_warning_was_shown(self, kube, admin):
        client, url = people.session(admin), f"{QUOTAS}/-/new/"
        form = {"name": "new", "resource": "memory", "max": "64"}
        held = client.post(url, form)
        assert "Did you mean 64Gi" in held.text
        warned = {"warned": posted_value(held, "warned")}
        assert "Nothing was saved yet" in client.post(url, form | warned | {"max": "32"}).text
        assert "new" not in names(kube)
        assert client.post(url, form | warned).status_code == 302
        assert client.post(url, form | {"name": "other", "max": "64Gi"}).status_code == 302

    def test_their_advice_stands_beside_errors(self, page):
        page.goto(f"{QUOTAS}/-/new/?parent=dept")
        field(page, "Name").fill("new")
        for resource, text in (("gpu", "1"), ("memory", "64")):
            press(page, "Add a resource")
            page.locator("[name=resource]").last.fill(resource)
            page.locator("[name=max]").last.fill(text)
        expect(field(page, "gpu max")).to_have_accessible_description(re.compile("dept.*Did you mean nvidia.com/gpu"))
        expect(field(page, "memory max")).to_have_accessible_description(re.compile("Did you mean 64Gi"))
        field(page, "cpu max").fill("many")
        expect(page.locator("#problems")).to_contain_text("many")
        expect(field(page, "memory max")).to_have_accessible_description(re.compile("Did you mean 64Gi"))


def test_the_button_says_when_it_proposes(visit):
    page = visit(people.user("reader", "viewer"))
    for path in ("ads/edit", "ads/delete", "dept/rebalance"):
        page.goto(f"{QUOTAS}/{path}/")
        expect(page.locator("#save")).to_have_text("Propose")
    page = visit(people.user("dept-lead", "editor", quota="dept"))
    page.goto(f"{QUOTAS}/dept/edit/")
    for text, verb in (("42", "Propose"), ("39", "Save")):
        type_min(page, text)
        expect(page.locator("#save")).to_have_text(verb)


def test_tables_fit_a_laptop_screen(visit, admin, api):
    page = visit(admin, viewport={"width": 1280, "height": 800})
    page.goto(f"{QUOTAS}/dept/rebalance/")
    assert page.locator(".scroll:has(.rebalance)").evaluate("box => box.scrollWidth <= box.clientWidth")
    (amount := page.get_by_label("ads max.cpu", exact=True)).fill("122880Gi")
    assert amount.evaluate("input => input.scrollWidth <= input.clientWidth")
    page.goto(ADS)
    api.patch(f"{people.API}/quotas/ads/", {"min": {"cpu": "20500m"}, "labels": {"cost-centre-of-the-team": "7"}})
    type_min(page, "22")
    assert page.locator("#meanwhile ins", has_text="20500m").evaluate("amount => amount.getClientRects().length") == 1


def test_labels_and_annotations_are_added_edited_and_removed(stack, kube, page):
    labels = {"cost-centre": "7", "old": "x", "marker": ""}
    kube.create(quota("solo", max=1, labels=labels, annotations={"note": "two\nlines\n"}))
    stack.settle()
    page.goto(f"{QUOTAS}/solo/edit/")
    field(page, "Label cost-centre").fill("8")
    field(page, "Remove old").check()
    press(page, "Add a label or annotation")
    field(page, "Label or annotation").select_option("Annotation")
    field(page, "Key").fill("note")
    expect(page.locator("#metadata")).to_contain_text("Two rows are for note")
    field(page, "Key").fill("example.com/owner")
    field(page, "Value").fill("Ada")
    expect(page.locator("#effects")).to_contain_text("Ada")
    assert_accessible(page)
    save(page)

    metadata = stored(kube, "solo")["metadata"]
    assert {key: text for key, text in metadata["labels"].items() if "/" not in key} == {
        "cost-centre": "8",
        "marker": "",
    }
    assert metadata["annotations"].items() >= {"note": "two\nlines\n", "example.com/owner": "Ada"}.items()


def test_a_script_that_posts_no_labels_removes_none(stack, kube, admin):
    kube.create(quota("solo", max=1, labels={"cost-centre": "7"}))
    stack.settle()
    people.session(admin).post(f"{QUOTAS}/solo/edit/", {"resource": "cpu", "max": "2", "allow_lent": "on"})
    assert (cpu(kube, "solo", "max"), stored(kube, "solo")["metadata"]["labels"]["cost-centre"]) == ("2", "7")


class TestEndTime:
    def test_it_is_typed_in_the_browsers_zone_and_shows_its_duration(self, visit, admin):
        page = visit(admin, timezone_id="Asia/Tokyo")
        page.goto(ADS)
        end = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(days=3, hours=2)
        local = f"{end.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%dT%H:%M}"
        type_min(page, "22")
        field(page, "Undo automatically at…").fill(local)
        expect(page.locator("end-time:has(#expires_at)")).to_contain_text(
            "in Asia/Tokyo. The change lasts for 3 days 2 hours."
        )
        expect(page.locator("#problems")).to_contain_text(f"{end:%Y-%m-%d %H:%M}")

        page.reload()
        expect(field(page, "Undo automatically at…")).to_have_value(local)
        save(page)
        assert Change.objects.get(source="console").expires_at == end

    def test_one_without_a_zone_is_utc(self, admin):
        end = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(days=1)
        form = {"ads min.cpu": "22", "expires_at": f"{end:%Y-%m-%dT%H:%M}"}
        client, url = people.session(admin), f"{QUOTAS}/dept/rebalance/"
        assert "not a date and time" in client.post(url, form | {"expires_at": "soon"}).text
        client.post(url, form)
        assert Change.objects.get(source="console").expires_at == end

    def test_trying_a_loan_again_keeps_its_end(self, kube, admin, api):
        end = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
        admit_only(kube, "object.metadata.name != 'ads'", "Not now")
        api.patch(f"{people.API}/quotas/ads/?expires_at={end:%Y-%m-%dT%H:%M:%SZ}", {"min": {"cpu": 22}})
        failed = Change.objects.get(source="api", state="failed")
        people.session(admin).post(f"{PAGES}/changes/{failed.pk}/resume/", {"expires_at": ""})
        assert Change.objects.get(resumes=failed).expires_at == end

    def test_an_edit_that_ends_with_a_loan_is_not_called_permanent(self, stack, visit, api):
        end = datetime.now(UTC) + timedelta(days=1)
        api.patch(f"{people.API}/quotas/dept/?expires_at={end:%Y-%m-%dT%H:%M:%SZ}", {"min": {"cpu": 43}})
        stack.settle()
        page = visit(people.user("dept-lead", "editor", quota="dept"))
        page.goto(ADS)
        for text, words in (("33", "the change ends with the loan"), ("22", "make the change permanent")):
            type_min(page, text)
            expect(page.locator("end-time:has(#expires_at)")).to_contain_text(words)

    def test_the_editors_show_a_running_loan(self, admin, api):
        end = datetime.now(UTC) + timedelta(days=1)
        api.patch(f"{people.API}/quotas/ads/?expires_at={end:%Y-%m-%dT%H:%M:%SZ}", {"min": {"cpu": 22}})
        link = f'href="{PAGES}/changes/{Change.objects.get(source="api").pk}/"'
        for path in ("ads/edit", "ads/delete", "dept/rebalance"):
            assert link in people.session(admin).get(f"{QUOTAS}/{path}/").text
