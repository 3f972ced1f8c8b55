"""One change holds up nobody, and nobody can store without bound."""

from datetime import timedelta

import pytest
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.changes import proposals
from koordui.changes.handlers import locks_of
from koordui.changes.models import Change
from koordui.changes.operations import locks_conflict
from koordui.changes.submit import wait_for
from koordui.sandbox.processes import free_ports
from koordui.sandbox.resources import manifest
from quotas.changes.operations import quota_operation
from quotas.engine.records import ELASTIC_QUOTA
from tests import people
from tests.builders import quota
from tests.people import API
from tests.quotas.changes.helpers import QUOTAS, change, codes, create, update
from tests.stack import eventually, refusal_of_probe


def edit(name, before, **after):
    sides = (side and ELASTIC_QUOTA.read(quota(name, **side)).spec for side in (before, (before or {}) | after))
    return locks_of([quota_operation(name, *sides)])


CHILD = {"parent": "dept", "min": 1, "max": 9}


@pytest.mark.parametrize(
    ("left", "right", "waits"),
    [
        (edit("a", CHILD, max=8), edit("a", CHILD, lends=False), True),
        (edit("a", CHILD, min=2), edit("b", CHILD, min=2), True),
        (edit("a", CHILD, min=2), edit("dept", {"min": 5, "max": 9}, min=4), True),
        (edit("a", None, parent="dept", max=1), edit("dept", {"is_parent": True}, is_parent=False), True),
        (edit("a", {"max": 1}, parent="x"), edit("b", {"max": 1}, parent="y"), True),
        (edit("a", CHILD, namespaces=["ns"]), edit("z", {"max": 1}, namespaces=["ns"]), True),
        (edit("a", CHILD, max=8), edit("b", None, **CHILD), False),
        (edit("a", None, parent="dept", max=1), edit("b", None, parent="dept", max=1), False),
        (edit("a", {"min": 1, "max": 9}, min=2), edit("b", {"min": 1, "max": 9}, min=2), False),
    ],
)
def test_only_changes_that_the_rules_tie_together_wait_for_each_other(left, right, waits):
    assert locks_conflict(left, right) == locks_conflict(right, left) == waits


@pytest.fixture
def hurried(monkeypatch):
    """A write answers 202 after a second."""
    monkeypatch.setattr(wait_for, "__defaults__", (1,))


@pytest.fixture
def webhook_down(family, kube):
    """Every write of `team-a` gets a 500, as a webhook that it needs does not answer."""
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["elasticquotas"]}
    webhook = {
        "name": "down.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_ports()[0]}/"},
        "rules": [rule],
        "matchConditions": [{"name": "some", "expression": "request.name in ['team-a', 'probe']"}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kube.create(manifest("ValidatingWebhookConfiguration", "down", webhooks=[webhook]))
    eventually(lambda: refusal_of_probe(kube))


def ended(client, answer):
    location = answer["Location"]
    return eventually(lambda: (found := client.get(location).json())["state"] not in Change.IN_PROGRESS and found)


@pytest.mark.usefixtures("webhook_down")
def test_a_stuck_change_holds_up_only_its_own_quota_and_can_be_cancelled(api, spec, monkeypatch):
    leaf = people.rest(people.user("leaf", "editor", quota="team-a"))
    with monkeypatch.context() as patch:
        patch.setattr(wait_for, "__defaults__", (0,))
        stuck, behind = (
            leaf.patch(f"{QUOTAS}team-a/", {side: {"cpu": 4 + 6 * (side == "max")}}) for side in ("max", "min")
        )
    eventually(lambda: api.get(stuck["Location"]).json()["problems"])

    assert api.patch(f"{QUOTAS}team-b/", {"max": {"cpu": 21}}).status_code == 200
    assert api.put(f"{API}/node-policies/colocation/", {"enable": True}).status_code == 200
    assert api.get(behind["Location"]).json()["state"] == "queued"

    assert people.rest(people.user("viewer", "viewer")).post(f"{stuck['Location']}cancel/").status_code == 403
    assert leaf.post(f"{behind['Location']}cancel/").json()["state"] == "cancelled"
    assert api.post(f"{stuck['Location']}cancel/?reason=Stuck").status_code == 200
    assert ended(api, stuck)["state"] == "cancelled"
    assert codes(api.post(f"{stuck['Location']}cancel/")) == [("not_under_way", "")]
    assert spec("team-a") == {"min": {"cpu": "5"}, "max": {"cpu": "20"}}


@pytest.mark.usefixtures("family", "hurried")
@pytest.mark.parametrize("loss", ["deleted", "deactivated", "role"])
def test_a_queued_change_needs_its_author_to_still_have_the_role(stack, api, spec, loss):
    author = people.user("author", "editor", quota="dept")
    with stack.paused("apply"):
        queued = people.rest(author).patch(f"{QUOTAS}team-a/", {"max": {"cpu": 21}})
        if loss == "deactivated":
            api.patch("/api/v1/users/author/", {"is_active": False})
        else:
            (author if loss == "deleted" else author.grants.get()).delete()
    found = ended(api, queued)
    assert (found["state"], found["problems"][0]["code"]) == ("failed", "permission_denied")
    assert spec("team-a")["max"] == {"cpu": "20"}


@pytest.mark.usefixtures("family")
def test_a_quota_has_a_limit_on_its_resources_and_its_size(api):
    many = {f"example.com/key-{number}": 1 for number in range(9000)}
    assert codes(api.patch(f"{QUOTAS}other/", {"max": many})) == [("too_large", "max")]
    assert codes(api.patch(f"{QUOTAS}other/", {"annotations": {"note": "x" * 70_000}})) == [("too_large", "")]


@pytest.mark.usefixtures("family")
def test_proposals_are_bounded_listed_briefly_and_pruned(api):
    viewer = people.rest(people.user("viewer", "viewer"))
    bulky = [create(f"new-{number}", max={"cpu": 1}, annotations={"note": "x" * 30_000}) for number in range(30)]
    answers = [change(viewer, *bulky, query="propose=true") for _ in range(3)]
    assert [answer.status_code for answer in answers] == [202, 202, 400]
    assert codes(answers[2]) == [("too_large", "")]
    listed = api.get(f"{API}/changes/?state=proposed").json()["results"]
    assert [(len(row["operations"]), row["operation_count"]) for row in listed] == [(20, 30)] * 2
    assert [entry.action for entry in AuditEntry.objects.filter(actor="viewer")] == ["change.propose"] * 2

    for remaining in (["declined"] * 2, []):
        Change.objects.filter(actor="viewer").update(progressed=timezone.now() - timedelta(days=31))
        proposals.prune()
        assert list(Change.objects.filter(actor="viewer").values_list("state", flat=True)) == remaining
    assert change(viewer, update("other", max={"cpu": 1}, min=None), query="propose=true").status_code == 202


@pytest.mark.usefixtures("family")
def test_an_approved_change_enters_the_history_when_it_is_approved_and_names_the_approver(api):
    viewer = people.rest(people.user("viewer", "viewer"))
    proposal = viewer.patch(f"{QUOTAS}other/?propose=true", {"max": {"cpu": 21}})["Location"]
    before = timezone.now()
    approved = api.post(f"{proposal}approve/?reason=Agreed").json()

    made, proposed = AuditEntry.objects.filter(object="other", actor="viewer").order_by("-time")
    assert (made.outcome, made.approver, made.time > before) == ("applied", "admin", True)
    assert (proposed.outcome, proposed.approver, proposed.time < before) == ("approved", "", True)
    assert [(decision["actor"], decision["reason"]) for decision in approved["decisions"]] == [("admin", "Agreed")]
