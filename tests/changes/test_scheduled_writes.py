"""Scheduled changes and weekly schedules, with real workers and a real API server."""

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from koordui.changes.models import Change, Schedule
from koordui.changes.tasks import automate
from tests import builders, people
from tests.browsing import assert_accessible
from tests.changes.timing import later, repeat, window
from tests.people import API, PAGES
from tests.quotas.changes.helpers import change, cpu, update
from tests.stack import eventually

pytestmark = pytest.mark.usefixtures("family")

MORE = update("team-a", max={"cpu": 36})


def end(**which):
    loan = eventually(lambda: Change.objects.filter(loan="running", **which).first())
    Change.objects.filter(pk=loan.pk).update(expires_at=timezone.now())
    eventually(lambda: Change.objects.get(pk=loan.pk).loan == "ended")


def test_a_change_is_made_at_its_start_although_a_loan_ended_meanwhile(api, kube):
    change(api, MORE, query=f"expires_at={later(1)}")
    number = change(api, update("team-a", max={"cpu": 40}), query=f"starts_at={later(2)}").json()["id"]
    assert change(api, update("team-a", min={"cpu": 6})).status_code == 201
    end()
    assert cpu(kube, "team-a", "max") == "20"

    Change.objects.filter(pk=number).update(starts_at=timezone.now())

    eventually(lambda: Change.objects.get(pk=number).state == "applied")
    assert (cpu(kube, "team-a"), cpu(kube, "team-a", "max")) == ("6", "40")


@pytest.mark.parametrize(("also", "proposed"), [({}, False), ({"min": {"cpu": 6}}, False), ({"min": {"cpu": 6}}, True)])
def test_a_permanent_change_outlasts_a_window_that_has_its_value_at_the_start(api, kube, also, proposed):
    author = people.rest(people.user("author", "editor"))
    permanent = update("team-a", max={"cpu": 36}, **also)
    number = change(author, permanent, query=f"starts_at={later(1)}&propose={proposed}").json()["id"]
    repeat(api, MORE)
    eventually(lambda: Change.objects.filter(loan="running").exists())
    if proposed:
        api.post(f"{API}/changes/{number}/approve/")

    Change.objects.filter(pk=number).update(starts_at=timezone.now())
    eventually(lambda: Change.objects.get(pk=number).state == "applied")
    end()

    assert cpu(kube, "team-a", "max") == "36"
    api.post(f"{API}/changes/{number}/revert/")
    assert (cpu(kube, "team-a"), cpu(kube, "team-a", "max")) == ("5", "20")


def test_a_loan_takes_over_from_a_window_that_has_its_value_at_the_start(api, cluster, kube):
    number = change(api, MORE, query=f"starts_at={later(1)}&expires_at={later(70)}").json()["id"]
    repeat(api, MORE)
    eventually(lambda: Change.objects.filter(loan="running").exists())
    Change.objects.filter(pk=number).update(starts_at=timezone.now())
    automate(cluster.pk)

    end(source="schedule")

    eventually(lambda: Change.objects.get(pk=number).loan == "running")
    assert cpu(kube, "team-a", "max") == "36"


def test_a_change_that_depended_on_a_loan_does_not_start_once_that_has_ended(api, kube):
    change(api, MORE, query=f"expires_at={later(9)}")
    lead = people.rest(people.user("lead", "editor", quota="team-a"))
    number = change(lead, update("team-a", max={"cpu": 30}), query=f"starts_at={later(1)}").json()["id"]
    assert Change.objects.get(pk=number).ends_with
    end()

    Change.objects.filter(pk=number).update(starts_at=timezone.now())

    eventually(lambda: Change.objects.get(pk=number).unsuccessful)
    assert "depended on a loan" in Change.objects.get(pk=number).problems[0].message
    assert cpu(kube, "team-a", "max") == "20"


def test_each_window_is_a_loan_on_top_of_the_permanent_value(api, kube):
    repeat(api, MORE)
    eventually(lambda: cpu(kube, "team-a", "max") == "36")
    end(source="schedule")
    assert cpu(kube, "team-a", "max") == "20"

    change(api, update("team-a", max={"cpu": 24}))
    Schedule.objects.update(next_start=timezone.now())

    eventually(lambda: cpu(kube, "team-a", "max") == "40")
    end(source="schedule")
    assert cpu(kube, "team-a", "max") == "24"


def test_a_window_waits_for_a_larger_loan_and_goes_beyond_a_smaller_one(api, cluster, kube):
    cluster.update(held=True)
    repeat(api, MORE)
    change(api, update("team-a", max={"cpu": 25}), query=f"expires_at={later(9)}")
    larger = change(api, update("team-a", max={"cpu": 45}), query=f"expires_at={later(9)}").json()["id"]
    automate(cluster.pk)
    assert not Schedule.objects.get().problems
    assert api.patch(f"{API}/", {"held": False}).json()["errors"][0]["code"] == "schedule_window"
    cluster.update(held=False)
    eventually(lambda: Schedule.objects.get().problems)
    assert cpu(kube, "team-a", "max") == "45"

    end(pk=larger)

    eventually(lambda: cpu(kube, "team-a", "max") == "36")
    end(source="schedule")
    assert cpu(kube, "team-a", "max") == "25"


def test_an_open_window_outlasts_an_edit_and_stays_ended_once_reverted(api, admin, cluster, kube):
    url = repeat(api, MORE)["Location"]
    loan = eventually(lambda: Change.objects.filter(loan="running").first())
    page = people.session(admin).get(loan.schedule.get_absolute_url()).text
    assert "When the open window ends" in page
    assert "could not start" not in page

    assert api.patch(url, {"differences": {"team-a": {"max.cpu": "+20"}}}).status_code == 200
    automate(cluster.pk)
    assert cpu(kube, "team-a", "max") == "36"
    assert api.post(f"{API}/changes/{loan.pk}/revert/").status_code == 201
    automate(cluster.pk)
    assert cpu(kube, "team-a", "max") == "20"


def test_a_queued_start_is_not_written_after_its_end(api, kube):
    number = change(api, MORE, query=f"starts_at={later(1)}&expires_at={later(2)}").json()["id"]
    started = Change.objects.filter(pk=number)
    started.update(state="queued", starts_at=timezone.now(), expires_at=timezone.now())
    eventually(lambda: started.get().state == "failed")
    assert (started.get().problems[0].code, cpu(kube, "team-a", "max")) == ("missed", "20")


def test_a_policy_can_repeat(api):
    repeat(api, {"kind": "policy", "name": "cpu-normalization", "document": {"enable": True}})
    for _ in range(2):
        end(source="schedule")
        Schedule.objects.update(next_start=timezone.now())
    assert not Change.objects.filter(state__in=Change.UNSUCCESSFUL).exists()


def test_scheduling_from_the_editor(stack, kube, admin, visit):
    kube.create(builders.pod("night", requests=30, quota="team-a", spec={"schedulerName": "koord-scheduler"}))
    stack.settle()
    page = visit(admin, timezone_id="Europe/Berlin")
    page.goto(f"{PAGES}/quotas/team-a/edit/")
    page.locator("[name=max]").first.fill("36")
    page.get_by_text("Repeat every week").click()
    expect(page.get_by_label("Time zone")).to_have_value("Europe/Berlin")
    page.get_by_label("Days and times").fill("Funday")
    expect(page.locator("#problems")).to_contain_text("is not a day")
    page.get_by_label("Time zone").fill("UTC")
    page.get_by_label("Days and times").fill(window(3, 12))
    expect(page.locator("#windows")).to_contain_text("+16")
    expect(page.locator("#ending")).to_contain_text("with 1 new pod")
    assert_accessible(page)
    page.locator("#save").click()

    expect(page.locator("h1")).to_contain_text("Schedule")
    assert_accessible(page)
    page.get_by_role("link", name="Edit", exact=True).click()
    page.get_by_label("max.cpu of team-a").fill("+20")
    expect(page.locator("#windows")).to_contain_text("+20")
    page.locator("#save").click()
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("button", name="Pause")).to_be_visible()

    page.goto(f"{PAGES}/quotas/team-a/edit/")
    page.locator("[name=max]").first.fill("22")
    page.get_by_label("Start at…").fill(later(30)[:16])
    expect(page.locator("#problems")).to_contain_text("both change max.cpu")
    page.locator("#save").click()
    expect(page.get_by_role("button", name="Cancel the change")).to_be_visible()
    page.get_by_role("link", name="See the calendar").click()
    expect(page.locator(".calendar")).to_contain_text("Collides")
    assert_accessible(page)
    assert cpu(kube, "team-a", "max") == "20"
