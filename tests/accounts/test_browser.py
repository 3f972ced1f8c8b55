import re

from django.contrib.auth.models import Group
from playwright.sync_api import expect

from koordui.audit.actors import Actor
from koordui.changes.models import Change
from tests import people
from tests.browsing import assert_accessible
from tests.stack import CLUSTER


def test_an_admin_makes_a_user_who_signs_in_and_manages_a_token(visit, admin, tree):
    page = visit(admin)
    page.goto("/access/")
    page.get_by_label("Username").fill("dept-lead")
    page.get_by_role("button", name="Create user").click()
    password = page.locator("#secret").inner_text()
    assert_accessible(page)
    page.get_by_role("link", name="dept-lead").first.click()
    assert_accessible(page)
    page.get_by_role("link", name="Grant or revoke").click()
    page.get_by_label("Role", exact=True).select_option("admin")
    page.get_by_label("Quota", exact=True).fill("dept")
    page.get_by_role("button", name="Grant", exact=True).click()
    expect(page.get_by_role("row", name="dept-lead")).to_contain_text(f"dept in {CLUSTER}")
    assert_accessible(page)

    page = visit(color_scheme="dark")
    page.goto("/tokens/")
    assert_accessible(page)
    page.get_by_label("Username").fill("dept-lead")
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")
    page.get_by_label("Name", exact=True).fill("<b>reports</b>")
    page.get_by_role("button", name="Create token").click()
    expect(page.locator("#secret")).to_have_text(re.compile("^kui_"))
    page.get_by_role("button", name="Revoke <b>reports</b>").click()
    assert_accessible(page)
    page.get_by_role("dialog").get_by_role("button", name="Revoke").click()
    expect(page.get_by_text("No tokens yet")).to_be_visible()
    page.get_by_role("link", name="Roles").click()
    expect(page.locator("#grants tbody tr")).to_have_count(1)


def test_the_history_filters_in_place_and_shows_a_diff(visit, admin, cluster):
    number = Change.objects.create(cluster=cluster, state="applied", operations=[]).pk
    sides = {"before": {"max": {"cpu": "4"}}, "after": {"max": {"cpu": "8"}}}
    for name in ("team", "other"):
        Actor("editor").record(
            "quota.update", cluster=CLUSTER, object=name, reason="<i>launch</i>", change=number, **sides
        )
    page = visit(admin)
    page.goto("/audit/")
    page.get_by_label("Object").fill("team")

    expect(page.locator("#history summary")).to_have_text(["max.cpu 4 → 8 <i>launch</i>"])
    page.locator("#history summary").click()
    expect(page.locator("#history ins")).to_have_text("8")
    expect(page.get_by_role("link", name=f"Change {number}")).to_have_attribute(
        "href", f"{people.PAGES}/changes/{number}/"
    )
    expect(page.get_by_role("link", name="CSV")).to_have_attribute("href", "/api/v1/audit/export.csv?object=team")
    assert_accessible(page)


def test_the_api_reference_makes_requests_under_the_csp(visit, admin):
    page = visit(admin)
    page.goto("/api/docs/")
    page.locator("#operations-groups-groups_create .opblock-summary-control").click()
    page.get_by_role("button", name="Try it out").click()
    with page.expect_response("**/api/v1/groups/?*") as answer:
        page.get_by_role("button", name="Execute").click()
    assert answer.value.status == 201


def test_saving_groups_changes_only_what_its_author_ticked(visit, admin):
    bob = people.user("bob")
    admins, _, _, old = (Group.objects.create(name=name) for name in ("admins", "auditors", "readers", "old"))
    bob.groups.set([admins, old])
    first, second = visit(admin), visit(admin)
    for page in (first, second):
        page.goto("/access/users/bob/")

    def save(page, says="The groups of bob are saved."):
        page.get_by_role("button", name="Save groups").click()
        expect(page.get_by_text(says)).to_be_visible()
        return {group.name for group in bob.groups.all()}

    second.get_by_label("admins").uncheck()
    second.get_by_label("auditors").check()
    assert save(second) == {"auditors", "old"}
    old.delete()
    first.get_by_label("readers").check()
    assert save(first) == {"auditors", "readers"}

    first.get_by_label("admins").check()
    admins.delete()
    assert save(first, "There is no group named admins") == {"auditors", "readers"}


def test_going_back_to_a_form_that_was_refused_opens_its_page(visit, admin):
    page = visit(admin)
    page.goto("/access/")
    page.get_by_label("Username").fill("admin")
    page.get_by_role("button", name="Create user").click()
    expect(page.get_by_text("There already is a user")).to_be_visible()
    page.get_by_role("link", name="Audit history").click()
    page.go_back()
    expect(page.get_by_role("button", name="Create user")).to_be_visible()


def test_the_history_shows_a_whole_edit_and_says_that_an_approval_came_later(cluster, admin, visit):
    documents = {
        "before": {"overrides": {"monitorAllQuotas": True}},
        "after": {"overrides": {"monitorAllQuotas": False}},
    }
    name, reason = "machine-learning-platform-experimental-workloads-europe-west-01", "Need more for launch on Monday"
    Actor("tina").record(
        "quota.update", cluster=cluster.name, object=name, reason=reason, outcome="approved", **documents
    )
    page = visit(admin, viewport={"width": 1280, "height": 900})
    page.goto("/audit/")
    row = page.get_by_role("row", name=name)
    expect(row.locator(".badge")).to_have_text("Proposed, later approved")
    assert row.locator("summary").evaluate("summary => summary.scrollWidth <= summary.clientWidth")
    assert row.locator(".object").bounding_box()["width"] > 190
