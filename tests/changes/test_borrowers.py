"""A borrower keeps nothing of a loan, whatever they do while it runs."""

import pytest

from koordui.changes.models import Change
from koordui.changes.submit import wait_for
from koordui.changes.tasks import automate
from koordui.sandbox.resources import manifest
from tests import builders, people
from tests.changes.test_loans import end, last_loan, later, lend
from tests.people import API
from tests.quotas.changes.helpers import QUOTAS, change, codes, create, delete, update
from tests.stack import eventually

pytestmark = pytest.mark.usefixtures("family")


@pytest.fixture
def lead(family):
    return people.rest(people.user("lead", "editor", quota="dept"))


def field(api, name, key):
    return api.get(f"{QUOTAS}{name}/").json()[key]


def test_an_edit_made_while_the_loan_is_still_being_applied_ends_with_it(stack, api, lead, cluster, spec, monkeypatch):
    lend(api, "dept", max={"cpu": 100})
    loan = last_loan()
    # As it is between its last write and its end.
    rows = list(loan.lent.all())
    with stack.paused("apply"), monkeypatch.context() as patch:
        patch.setattr(wait_for, "__defaults__", (0,))
        loan.lent.all().delete()
        assert lead.patch(f"{QUOTAS}dept/", {"max": {"cpu": 99}}).json()["ends_with"] is None
        loan.lent.bulk_create(rows)
    eventually(lambda: last_loan().ends_with == loan and last_loan().loan)
    end(cluster, loan)
    assert spec("dept")["max"] == {"cpu": "50"}


def test_a_lent_namespace_and_a_lent_switch_cannot_be_passed_on_for_good(api, lead, cluster, kube):
    kube.ensure(manifest("Namespace", "prod"))
    lent = [update("team-a", namespaces=["prod"]), update("dept", allow_lent=False)]
    change(api, *lent, query=f"expires_at={later(2)}")
    loan = last_loan()
    assert change(lead, update("team-a", namespaces=[]), update("team-b", namespaces=["prod"])).status_code == 201
    assert change(lead, update("team-b", allow_lent=False)).status_code == 201
    end(cluster, loan)
    assert (field(api, "team-b", "namespaces"), field(api, "team-b", "allow_lent")) == ([], True)


def test_min_that_is_passed_down_twice_or_to_a_new_quota_with_pods_comes_back(stack, kube, api, lead, cluster, spec):
    family = create("unit", parent="dept", is_parent=True, min={"cpu": 5}, max={"cpu": 50})
    change(api, family, create("crew", parent="unit", min={"cpu": 5}, max={"cpu": 50}))
    crew = people.rest(people.user("crew-lead", "editor", quota="crew"))
    lend(api, "dept", min={"cpu": 50})
    loan = last_loan()
    for client, operation in (
        (lead, update("unit", min={"cpu": 25})),
        (lead, update("crew", min={"cpu": 25})),
        (crew, update("crew", min={"cpu": 24})),
        (lead, create("fresh", parent="dept", min={"cpu": 10}, max={"cpu": 50})),
    ):
        assert change(client, operation).json()["ends_with"] == loan.pk
    kube.create(builders.pod("anchor", requests="1m", quota="fresh", node="n1"))
    stack.settle()
    end(cluster, loan)
    assert [spec(name)["min"]["cpu"] for name in ("dept", "unit", "crew", "fresh")] == ["20", "5", "5", "0"]


def test_keeping_one_loan_keeps_nothing_of_another(api, lead, cluster, spec):
    change(api, update("dept", min={"cpu": 21}), query=f"expires_at={later(1)}")
    kept = last_loan()
    lend(api, "dept", max={"cpu": 100})
    other = last_loan()
    assert change(lead, update("dept", min={"cpu": "20999m"}, max={"cpu": 99})).json()["ends_with"] == kept.pk
    assert api.post(f"{API}/changes/{kept.pk}/keep/").status_code == 200
    end(cluster, other)
    assert spec("dept") == {"min": {"cpu": "21"}, "max": {"cpu": "50"}}


def test_an_approval_leaves_a_borrowers_edit_tied_to_the_loan(api, lead, cluster, spec):
    lend(api, "dept", max={"cpu": 100})
    loan = last_loan()
    cluster.update(require_approval=True)
    proposal = lead.patch(f"{QUOTAS}dept/", {"max": {"cpu": 99}})["Location"]
    assert api.post(f"{proposal}approve/").json()["ends_with"] == loan.pk
    end(cluster, loan)
    assert spec("dept")["max"] == {"cpu": "50"}


@pytest.mark.parametrize("mistake", [update("team-a", max={"cpu": 30}), delete("team-a")], ids=["edit", "deletion"])
def test_reverting_an_edit_of_a_lent_field_gives_the_permanent_value(api, spec, mistake):
    lend(api)
    assert api.post(f"{API}/changes/{change(api, mistake).json()['id']}/revert/").status_code == 201
    assert spec("team-a")["max"] == {"cpu": "20"}


def test_a_borrower_cannot_end_their_own_loan_into_lent_room(api, lead):
    lend(lead, min={"cpu": 0})
    own = last_loan()
    lead.patch(f"{QUOTAS}team-b/", {"min": {"cpu": 20}})
    change(api, update("dept", min={"cpu": 50}), query=f"expires_at={later(1)}")
    assert codes(lead.post(f"{API}/changes/{own.pk}/revert/")) == [("outlasts_loan", "expires_at")]


def test_a_stuck_loan_comes_back_once_the_way_is_clear(api, cluster, spec):
    lend(api, min={"cpu": 1})
    loan = last_loan()
    api.patch(f"{QUOTAS}team-b/", {"min": {"cpu": 19}})
    Change.objects.filter(pk=loan.pk).update(expires_at=loan.created)
    eventually(lambda: automate(cluster.pk) or Change.objects.filter(loan="stuck").exists())
    api.patch(f"{QUOTAS}team-b/", {"min": {"cpu": 5}})
    eventually(lambda: automate(cluster.pk) or spec("team-a")["min"] == {"cpu": "5"})


def test_lending_the_lent_value_again_points_to_extending(api):
    lend(api)
    assert codes(api.patch(f"{QUOTAS}team-a/?expires_at={later(9)}", {"max": {"cpu": 40}})) == [
        ("already_lent", "expires_at")
    ]


def test_a_lent_move_to_another_namespace_comes_back(api, kube, cluster):
    kube.ensure(manifest("Namespace", "spare"))
    assert lend(api, query="&confirm=true", namespace="spare").status_code == 200
    end(cluster, last_loan())
    assert field(api, "team-a", "namespace") == "default"


def test_nothing_goes_under_another_quota_that_took_the_parents_name(api, lead, cluster):
    def parent(name, under):
        return create(name, parent=under, is_parent=True, max={"cpu": 50})

    change(api, parent("north", None), parent("ml", "north"), create("secret", parent="ml", max={"cpu": 37}))
    proposal = change(api, create("plan", parent="ml", max={"cpu": 3}), query="propose=true")["Location"]
    lend(api, "secret", parent="north", max={"cpu": 40})
    assert change(api, delete("ml")).status_code == change(lead, parent("ml", "dept")).status_code == 201
    end(cluster, last_loan())
    assert (field(api, "secret", "parent"), field(api, "secret", "max")) == ("north", {"cpu": "37"})
    assert api.get(proposal).json()["state"] == "declined"


def test_a_loan_made_while_the_watcher_is_down_is_no_outside_edit(stack, api, cluster, spec, kubectl_edit):
    stack.stop("watcher")
    kubectl_edit("dept", min={"cpu": "21"})
    lend(api, "dept", max={"cpu": 100})
    eventually(lambda: last_loan().loan == "running")
    assert codes(api.patch(f"{QUOTAS}dept/", {"max": {"cpu": 50}})) == [("not_current", "")]
    stack.start("watcher")
    stack.settle()

    [edit] = Change.objects.filter(source="outside").latest("pk").operations
    assert [(side["min"]["cpu"], side["max"]["cpu"]) for side in (edit.before, edit.after)] == [
        ("20", "100"),
        ("21", "100"),
    ]
    end(cluster, last_loan())
    assert spec("dept") == {"min": {"cpu": "21"}, "max": {"cpu": "50"}}


def test_a_proposal_is_void_once_its_quota_has_left_the_authors_sight(api, lead):
    proposal = lead.patch(f"{QUOTAS}team-b/?propose=true", {"max": {"cpu": 19}})["Location"]
    change(api, create("elsewhere", is_parent=True, max={"cpu": 50}), update("team-b", parent="elsewhere", min=None))
    assert codes(api.post(f"{proposal}approve/")) == [("conflict", "")]
    assert "elsewhere" not in lead.get(proposal).text
