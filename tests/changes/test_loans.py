from datetime import timedelta
from random import Random

import pytest
from django.utils import timezone
from django.utils.html import strip_tags
from playwright.sync_api import expect

from koordui.changes.models import Change, Pin
from koordui.changes.tasks import automate
from tests import builders, people
from tests.browsing import assert_accessible
from tests.people import API, PAGES
from tests.quotas.changes.helpers import QUOTAS, admit_only
from tests.stack import eventually, refusal_of_probe

pytestmark = pytest.mark.usefixtures("family")


def lend(api, name="team-a", query="", **fields):
    monday = f"{timezone.now() + timedelta(days=3):%Y-%m-%dT%H:%MZ}"
    return api.patch(f"{API}/quotas/{name}/?expires_at={monday}{query}", fields or {"max": {"cpu": "40"}})


def fall_due():
    loans = Change.objects.filter(loan="running")
    ids = list(loans.values_list("pk", flat=True))
    loans.update(expires_at=timezone.now())
    return Change.objects.filter(pk__in=ids)


def test_a_loan_comes_back_by_itself_although_pods_use_it(stack, kube, api, spec):
    warnings = lend(api, query="&dry_run=true").json()["warnings"]
    assert any("Running pods stay" in warning["message"] for warning in warnings)
    assert lend(api).status_code == 200
    kube.create(builders.pod("big", requests=35, quota="team-a", node="n1"))
    stack.settle()

    loan = fall_due()

    eventually(lambda: loan.get().loan == "ended")
    assert spec("team-a")["max"] == {"cpu": "20"}
    assert (loan.get().reverted_by.get().source, loan.get().reverted_by.get().actor) == ("loan", "(koordui)")


def test_stacked_loans_unwind(api, cluster, spec):
    lend(api)
    lend(api, max={"cpu": "45"})
    loans = fall_due()
    automate(cluster.pk)

    eventually(lambda: [loan.loan for loan in loans.all()] == ["ended", "ended"])
    assert spec("team-a")["max"] == {"cpu": "20"}


def test_a_loan_that_cannot_come_back_is_a_finding(api, cluster, spec):
    lend(api, min={"cpu": "1"})
    warnings = api.patch(f"{API}/quotas/team-b/?dry_run=true", {"min": {"cpu": "19"}}).json()["warnings"]
    assert "blocks_return" in [warning["code"] for warning in warnings]
    assert api.patch(f"{API}/quotas/team-b/", {"min": {"cpu": "19"}}).status_code == 200
    before = spec("team-a")
    loan = fall_due()
    automate(cluster.pk)

    eventually(lambda: loan.get().loan == "stuck")
    assert spec("team-a") == before
    assert "stuck_loans" in {finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]}
    assert api.post(f"{API}/changes/{loan.get().pk}/keep/").json()["loan"] == "kept"
    assert "stuck_loans" not in {finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]}


@pytest.mark.parametrize("pause", ["held", "frozen"])
def test_a_due_loan_waits_for_an_admin(api, cluster, spec, pause):
    lend(api)
    cluster.update(**{pause: True})
    loan = fall_due()
    automate(cluster.pk)
    assert (loan.get().loan, spec("team-a")["max"]) == ("running", {"cpu": "40"})

    assert api.patch(f"{API}/?confirm=true", {pause: False}).status_code == 200
    automate(cluster.pk)

    eventually(lambda: spec("team-a")["max"] == {"cpu": "20"})


def test_a_loan_ends_in_the_future_and_only_a_second_person_keeps_it(api, cluster):
    past = api.patch(f"{API}/quotas/team-a/?expires_at=2020-01-01T00:00Z", {"max": {"cpu": "40"}})
    assert (past.status_code, past.json()["errors"][0]["field"]) == (400, "expires_at")

    lend(api)
    cluster.update(require_approval=True)
    keep = f"{API}/changes/{Change.objects.get(loan='running').pk}/keep/"

    assert api.post(keep).status_code == 403
    assert people.rest(people.user("viewer", "viewer")).post(keep).status_code == 403
    assert people.rest(people.user("editor", "editor")).post(keep).status_code == 200


def last_loan():
    return Change.objects.exclude(expires_at=None).latest("pk")


def end(cluster, loan):
    Change.objects.filter(pk=loan.pk).update(expires_at=timezone.now())
    automate(cluster.pk)
    eventually(lambda: Change.objects.get(pk=loan.pk).loan == "ended")


@pytest.fixture
def borrower(family):
    return people.rest(people.user("borrower", "editor", quota="dept"))


def test_a_loan_needs_the_role_for_its_return(api, borrower, spec):
    lend(api, "dept", min={"cpu": 40})
    refused = lend(borrower, "dept", min={"cpu": 20})
    assert (refused.status_code, spec("dept")["min"]) == (403, {"cpu": "40"})
    assert "be allowed to undo it" in refused.json()["detail"]
    assert lend(borrower, "team-a").status_code == 200


def test_the_earlier_of_two_loans_can_end_first(api, cluster, spec):
    lend(api)
    first = last_loan()
    lend(api, max={"cpu": "45"})
    end(cluster, first)
    assert spec("team-a")["max"] == {"cpu": "45"}
    end(cluster, last_loan())
    assert spec("team-a")["max"] == {"cpu": "20"}


def test_a_permanent_edit_of_one_lent_field_stays_and_the_rest_returns(api, cluster, spec):
    lend(api, min={"cpu": 9}, max={"cpu": 40})
    warnings = api.patch(f"{API}/quotas/team-a/?dry_run=true", {"max": {"cpu": 30}}).json()["warnings"]
    assert [(warning["code"], warning["field"]) for warning in warnings] == [("ends_loan", "max.cpu")]
    api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": 30}})
    end(cluster, last_loan())
    assert spec("team-a") == {"min": {"cpu": "5"}, "max": {"cpu": "30"}}


def test_what_a_borrower_does_with_a_loan_ends_with_it(api, borrower, cluster, spec):
    lend(api, "dept", min={"cpu": 40}, max={"cpu": 90})
    loan = last_loan()
    for name, edit in (("dept", "39999m"), ("team-a", "20")):
        assert borrower.patch(f"{API}/quotas/{name}/", {"min": {"cpu": edit}}).status_code == 200
        assert last_loan().ends_with == loan
        for verb in ("keep/", f"extend/?expires_at={later(9)}"):
            assert borrower.post(f"{API}/changes/{last_loan().pk}/{verb}").status_code == 403
    assert borrower.patch(f"{API}/quotas/team-b/", {"min": {"cpu": 4}}).status_code == 200
    outlasting = borrower.patch(f"{API}/quotas/team-b/?expires_at={later(9)}", {"min": {"cpu": 19}})
    assert outlasting.json()["errors"][0]["code"] == "outlasts_loan"

    end(cluster, loan)

    assert spec("dept") == {"min": {"cpu": "20"}, "max": {"cpu": "50"}}
    assert [spec(name)["min"]["cpu"] for name in ("team-a", "team-b")] == ["5", "4"]
    assert not Change.objects.filter(loan__in=Change.OPEN_LOAN).exists()


def later(days):
    return f"{timezone.now() + timedelta(days=days):%Y-%m-%dT%H:%MZ}"


def test_another_try_and_an_approval_keep_the_end_time(api, kube):
    viewer = people.rest(people.user("viewer", "viewer"))
    proposal = viewer.patch(f"{API}/quotas/other/?propose=true", {"max": {"cpu": 21}})["Location"]
    assert api.post(f"{proposal}approve/?expires_at={later(2)}").json()["loan"] == "running"
    lent = lend(viewer, "team-b", "&propose=true")
    assert api.post(f"{lent['Location']}approve/").json()["expires_at"] == lent.json()["expires_at"]

    admit_only(kube, "object.metadata.name != 'team-a'", "Not now.")
    failed = api.get(lend(api)["Location"]).json()
    kube.delete("ValidatingAdmissionPolicyBinding")
    eventually(lambda: not refusal_of_probe(kube))
    again = api.post(f"{API}/changes/{failed['id']}/resume/").json()
    assert (again["loan"], again["expires_at"]) == ("running", failed["expires_at"])


def test_a_loan_can_be_extended_and_shows_wherever_the_quota_does(api, admin):
    lend(api)
    extended = api.post(
        f"{API}/changes/{last_loan().pk}/extend/", {"expires_at": later(9), "reason": "Not done"}
    ).json()
    assert last_loan().expires_at > timezone.now() + timedelta(days=8)
    assert [(decision["action"], decision["reason"]) for decision in extended["decisions"]] == [
        ("change.extend", "Not done")
    ]

    viewer = people.user("viewer", "viewer", quota="team-a")
    for page in ("", "edit/", "history/"):
        assert "goes from 40 back to 20" in people.session(viewer).get(f"{PAGES}/quotas/team-a/{page}").text
    assert "A loan of max.cpu ends at" in people.rest(viewer).get(f"{API}/export/").text


def test_a_loan_of_a_pinned_quota_survives_another_tools_edit(api, cluster, spec, kubectl_edit, stack):
    api.post(f"{API}/pins/", {"kind": "quota", "name": "team-a"})
    lend(api)
    kubectl_edit("team-a", max={"cpu": "33"})
    eventually(lambda: automate(cluster.pk) or Change.objects.filter(source="pin", state="applied").exists())
    end(cluster, last_loan())
    assert spec("team-a")["max"] == Pin.objects.get().document["max"] == {"cpu": "20"}


@pytest.mark.parametrize("seed", range(4))
def test_once_all_loans_have_ended_a_field_holds_the_last_permanent_edit(api, borrower, cluster, spec, seed):
    """The borrower may only lower what `dept` has, so only an edit below the permanent value can be permanent."""
    random = Random(seed)
    permanent = {("dept", "min"): 20, ("dept", "max"): 50, ("team-a", "max"): 20}
    ranges = {("dept", "min"): range(12, 30), ("dept", "max"): range(40, 70), ("team-a", "max"): range(10, 30)}

    def running():
        return list(Change.objects.filter(loan="running", ends_with=None).order_by("pk"))

    for _ in range(25):
        client, (name, side) = random.choice([api, borrower]), random.choice(list(permanent))
        value = random.choice([value for value in ranges[name, side] if str(value) != spec(name)[side]["cpu"]])
        match random.choice(["lend", "lend", "edit", "end"]):
            case "lend":
                answer = client.patch(
                    f"{API}/quotas/{name}/?expires_at={later(random.randint(1, 9))}", {side: {"cpu": value}}
                )
                assert answer.status_code == (403 if client is borrower and name == "dept" else 200), answer.json()
            case "edit":
                answer = client.patch(f"{API}/quotas/{name}/", {side: {"cpu": value}})
                assert answer.status_code in ((200, 403) if client is borrower else (200,)), answer.json()
                if answer.status_code == 200 and (client is api or name != "dept" or value <= permanent[name, side]):
                    permanent[name, side] = value
            case "end" if loans := running():
                end(cluster, random.choice(loans))
    while loans := running():
        end(cluster, random.choice(loans))

    assert {(name, side): int(spec(name)[side]["cpu"]) for name, side in permanent} == permanent


def test_a_loan_does_not_undo_the_same_edit_that_someone_made_permanently_first(api, cluster, spec):
    proposal = lend(people.rest(people.user("viewer", "viewer")), query="&propose=true")["Location"]
    api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "40"}})
    assert api.post(f"{proposal}approve/").json()["state"] == "applied"
    end(cluster, last_loan())
    assert spec("team-a")["max"] == {"cpu": "40"}


def test_extending_a_loan_in_the_browser(api, admin, visit):
    lend(api)
    page = visit(admin, timezone_id="Asia/Tokyo")
    page.goto(f"{PAGES}/changes/{last_loan().pk}/")
    page.get_by_label("New end of the loan").fill(f"{later(9)[:10]}T09:00")
    page.get_by_label("Comment").fill("The run needs a week more")
    page.get_by_role("button", name="Change the end").click()

    expect(page.locator("#change")).to_contain_text("The run needs a week more")
    assert f"{last_loan().expires_at:%Y-%m-%dT%H:%M}" == f"{later(9)[:10]}T00:00"
    assert_accessible(page)


def page_text(user, path):
    return " ".join(strip_tags(people.session(user).get(f"{PAGES}/{path}").text).split())


@pytest.fixture
def boss():
    return people.user("boss", "admin")


def test_the_notice_says_what_each_end_will_write(api, boss):
    api.patch(f"{QUOTAS}team-a/?expires_at={later(1)}", {"max": {"cpu": 25}})
    api.patch(f"{QUOTAS}team-a/?expires_at={later(3)}", {"max": {"cpu": 28}})
    text = page_text(boss, "quotas/team-a/")
    assert text.index("Nothing changes when it ends") < text.index("goes from 28 back to 20")
    assert text.count("back to") == 1


def test_the_notice_counts_a_borrowers_edit_as_part_of_the_loan(api, boss):
    lend(api, "dept", max={"cpu": 80})
    people.rest(people.user("lead", "editor", quota="dept")).patch(f"{QUOTAS}dept/", {"max": {"cpu": 75}})
    text = page_text(boss, "quotas/dept/")
    assert "goes from 75 back to 50" in text
    assert text.count("has a loan until") == 1


def test_a_loan_that_has_ended_has_nothing_to_revert(api, boss, spec):
    lend(api)
    loan = last_loan()
    api.patch(f"{QUOTAS}team-a/", {"max": {"cpu": 30}})
    answer = people.session(boss).post(f"{PAGES}/changes/{loan.pk}/revert/", follow=True)
    assert "The loan has ended" in answer.text
    assert "/revert/" not in answer.text
    assert api.post(f"{API}/changes/{loan.pk}/revert/?confirm=true").status_code == 204
    assert spec("team-a")["max"] == {"cpu": "30"}


def test_a_proposed_loan_whose_end_has_passed_is_approved_with_another(api, boss, spec):
    api.patch(f"{QUOTAS}team-a/?propose=true&expires_at={later(1)}", {"max": {"cpu": 25}})
    proposal = Change.objects.get(state="proposed")
    past = timezone.now() - timedelta(days=1)
    Change.objects.filter(pk=proposal.pk).update(expires_at=past, created=past - timedelta(days=2))
    browser, page = people.session(boss), f"{PAGES}/changes/{proposal.pk}/"
    opened = browser.get(page)
    assert "The proposed end of the loan has passed" in opened.text
    assert " disabled" not in opened.text
    offered = opened.context["new_end"].initial
    assert offered > timezone.now() + timedelta(days=1)
    browser.post(f"{page}decide/", {"decision": "approve", "expires_at": offered.isoformat()})
    eventually(lambda: last_loan().pk == proposal.pk and last_loan().loan == "running")
    assert (last_loan().expires_at, spec("team-a")["max"]) == (offered, {"cpu": "25"})


def test_an_overtaken_proposal_shows_the_value_that_it_would_overwrite(api, boss):
    api.patch(f"{QUOTAS}team-a/?propose=true", {"max": {"cpu": 22}})
    api.patch(f"{QUOTAS}team-a/", {"max": {"cpu": 19}})
    text = page_text(boss, f"changes/{Change.objects.get(state='proposed').pk}/")
    assert "This cannot be approved" in text
    assert "19" in text.partition("What it would overwrite now")[2]
