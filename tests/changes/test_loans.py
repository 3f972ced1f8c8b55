from datetime import timedelta

import pytest
from django.utils import timezone

from koordui.changes.models import Change
from koordui.changes.tasks import automate
from tests import builders, people
from tests.people import API
from tests.stack import eventually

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


@pytest.mark.parametrize(
    ("name", "edit"), [("team-b", {"min": {"cpu": "19"}}), ("team-a", {"min": {"cpu": "2"}})], ids=["no room", "edited"]
)
def test_a_loan_that_cannot_come_back_is_a_finding(api, cluster, spec, name, edit):
    lend(api, min={"cpu": "1"})
    assert api.patch(f"{API}/quotas/{name}/", edit).status_code == 200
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

    api.patch(f"{API}/", {pause: False})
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
