"""Forms whose session ended before they were sent."""

from urllib.parse import parse_qs, urlsplit

import pytest
from django.contrib.sessions.models import Session
from django.test import Client
from playwright.sync_api import expect

from koordui.changes.models import Change
from tests import people

PASSWORD = "correct horse battery"


@pytest.mark.parametrize("noticed_by", ["poll", "button"])
def test_a_decision_is_not_made_and_its_author_returns_to_it_with_their_comment(visit, api, tree, noticed_by):
    number = api.delete(f"{people.API}/quotas/other/?propose=true").json()["id"]
    page = visit(people.user("editor", "editor", password=PASSWORD))
    page.goto(f"{people.PAGES}/changes/{number}/")
    page.get_by_label("Comment").fill("Agreed on Monday")
    Session.objects.all().delete()
    if noticed_by == "poll":
        expect(page.locator("#offline")).to_be_visible()
        expect(page.get_by_label("Comment")).to_have_value("Agreed on Monday")
        page.reload()
    else:
        page.get_by_role("button", name="Approve and apply").click()
        expect(page.get_by_text("nothing was done")).to_be_visible()
    page.get_by_label("Username").fill("editor")
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")

    expect(page.get_by_label("Comment")).to_have_value("Agreed on Monday")
    assert Change.objects.get(pk=number).state == "proposed"
    page.get_by_role("button", name="Approve and apply").click()
    expect(page.get_by_role("button", name="Approve and apply")).to_have_count(0)
    assert Change.objects.get(pk=number).decided_by == "editor"


def test_a_page_on_which_nothing_was_typed_goes_to_the_sign_in_by_itself(visit, admin):
    page = visit(admin)
    page.goto("/tokens/")
    Session.objects.all().delete()
    expect(page).to_have_url("/sign-in/?next=/tokens/")


@pytest.mark.parametrize("referer", ["", "nonsense", "http://testserver//elsewhere.example/"])
def test_without_a_page_to_return_to_the_sign_in_leads_home(mirror, referer):
    location = Client().post("/tokens/1/revoke/", headers={"Referer": referer}).url
    assert parse_qs(urlsplit(location).query) == {"next": ["/"]}
