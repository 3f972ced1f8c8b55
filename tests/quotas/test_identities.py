"""Roles, pins, usage and history belong to a quota, and not to its name."""

import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Grant, QuotaIdentity, Role
from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Pin
from koordui.cluster.models import Cluster
from koordui.sandbox.resources import manifest
from koordui.usage import sampling
from koordui.usage.models import Sample
from koordui.usage.running_totals import to_datetime
from quotas.engine.records import PARENT
from tests import people
from tests.builders import node, pod, quota
from tests.people import API, PAGES
from tests.quotas.changes.helpers import change, create, names
from tests.stack import CLUSTER, eventually

ML, GRANTS, AUDIT = f"{API}/quotas/ml/", "/api/v1/grants/", "/api/v1/audit/"


def ml(parent, **fields):
    return quota("ml", parent=parent, **{"min": 1, "max": 17 if parent == "north" else 23} | fields)


def department(name, **fields):
    return quota(name, min=10, max=50, is_parent=True, **fields)


@pytest.fixture
def editor(stack, kube):
    """An editor of North's ``ml``."""
    for namespace in ("aaa", "zzz"):
        kube.ensure(manifest("Namespace", namespace))
    for created in (node("n1", allocatable=100), department("north"), department("south"), ml("north")):
        kube.create(created)
    stack.settle()
    return people.user("ml-editor", "editor", quota="ml")


@pytest.fixture
def replace(stack, kube):
    def replace(*manifests):
        for created in manifests:
            kube.delete("ElasticQuota", created["metadata"]["name"], "default")
        for created in manifests:
            kube.create(created)

    return replace


@contextmanager
def unwatched(stack):
    stack.stop("watcher")
    yield
    Cluster.objects.update(synced=False)
    stack.start("watcher")
    stack.settle()


def sees_ml(user):
    return people.rest(user).get(ML).status_code == 200


def history(user):
    entries = people.rest(user).get(AUDIT, {"object": "ml", "ordering": "time"}).json()["results"]
    return [(entry["action"], (entry["after"] or entry["before"])["parent"]) for entry in entries]


def last_change():
    return Change.objects.latest("pk").pk


@pytest.mark.parametrize("watched", [True, False])
def test_a_name_used_elsewhere_takes_no_role_or_history_along(stack, editor, replace, admin, watched):
    north, south = (people.user(name, "admin", quota=name) for name in ("north", "south"))
    if watched:
        with stack.paused("watcher"):
            replace(ml("south"))
        stack.settle()
    else:
        with unwatched(stack):
            replace(ml("south"))

    assert people.rest(editor).patch(ML, {"max": {"cpu": 1}}).status_code == 404
    assert history(editor) == []
    assert history(north) == [("quota.create", "north"), ("quota.delete", "north")]
    newcomer = people.user("newcomer")
    given = people.rest(south).post(GRANTS, {"user": "newcomer", "role": "viewer", "cluster": CLUSTER, "quota": "ml"})
    assert given.status_code == 201
    for reader in (south, newcomer):
        assert history(reader) == [("quota.create", "south")]
        changes = people.rest(reader).get(f"{API}/changes/").text
        assert '"23"' in changes and '"17"' not in changes
    assert people.session(admin).get(f"{PAGES}/quotas/ml/history/").text.count('<tr id="entry-') == 1

    def holders(user):
        return [
            grant["user"]
            for grant in people.rest(user).get(GRANTS, {"quota": "ml"}).json()["results"]
            if grant["quota"] == "ml"
        ]

    assert (holders(north), holders(south)) == (["ml-editor"], ["newcomer"])
    assert "Lapsed" in people.session(north).get("/access/roles/").text
    assert "Lapsed" not in people.session(south).get("/access/roles/").text
    assert "Lapsed" in people.session(editor).get("/account/").text
    lapsed = {grant["user"]: grant["lapsed"] for grant in people.rest(admin).get(GRANTS).json()["results"]}
    assert (lapsed["ml-editor"], lapsed["newcomer"], given.json()["lapsed"]) == (True, False, False)
    (lapse,) = people.rest(editor).get(AUDIT, {"action": "grant.lapse"}).json()["results"]
    assert lapse["before"] == {"role": "editor", "cluster": CLUSTER, "quota": "ml"}


def test_the_role_lapses_with_the_mirrors_write_and_before_any_computation(stack, cluster, editor, replace):
    north = people.user("north", "editor", quota="north")
    for name in [name for name in stack.children if name not in ("watcher", "web")]:
        stack.stop(name)
    replace(ml("south"))
    eventually(AuditEntry.objects.filter(scope="/south/ml~2/").exists)

    assert Access(editor).subtrees(Role.VIEWER, cluster) == set()
    assert not sees_ml(north)


def test_an_edit_does_not_reach_a_new_quota_that_the_watcher_has_not_seen(stack, kube, editor, replace, api):
    north = people.rest(people.user("north", "editor", quota="north"))
    stack.stop("watcher")
    replace(ml("south"))

    for client in (north, api):
        assert client.patch(f"{ML}?confirm=true", {"min": {"cpu": 0}}).status_code == 409
    assert '"23"' not in north.get(f"{API}/changes/").text
    assert kube.get("ElasticQuota", "ml", "default")["spec"]["min"] == {"cpu": "1"}


def test_usage_stays_with_the_quota_that_had_it(stack, kube, cluster, editor, replace, api):
    stack.stop("beat")
    north, south = (people.rest(people.user(name, "viewer", quota=name)) for name in ("north", "south"))
    kube.create(pod("training", requests=6, quota="ml", node="n1"))
    stack.settle()
    Sample.objects.all().delete()
    start = int(time.time() // 60) - 40
    for minute in range(start, start + 11):
        sampling.store(cluster, minute, sampling.levels(cluster))
    kube.delete("Pod", namespace="default")
    replace(ml("south"))
    stack.settle()
    for minute in range(start + 11, start + 21):
        sampling.store(cluster, minute, sampling.levels(cluster))

    def billed(client):
        lines = client.get(f"{API}/usage/", {"start": to_datetime(start).date(), "search": "ml"}).json()["results"]
        return [(line["quota"], line["used"], line["deleted"]) for line in lines]

    assert (billed(north), billed(south)) == ([("ml", 1, True)], [("ml", 0, False)])
    assert billed(api) == billed(north) + billed(south)
    assert {point["borrowed"] for point in south.get(f"{ML}usage/").json()["points"]} == {None, 0}


def test_no_pin_loan_or_proposal_reaches_the_new_quota(stack, kube, editor, replace, api):
    end = (timezone.now() + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    assert api.patch(f"{ML}?expires_at={end}", {"max": {"cpu": 23}}).status_code == 200
    loan = last_change()
    assert people.rest(editor).patch(f"{ML}?propose=true", {"min": {"cpu": 2}}).status_code == 202
    proposal = last_change()
    assert api.post(f"{API}/pins/", {"kind": "quota", "name": "ml"}).status_code == 201
    with unwatched(stack):
        replace(ml("south"))

    assert "Another quota has taken the name" in Pin.objects.get().stopped
    assert AuditEntry.objects.filter(action="quota.restore", outcome="failed").count() == 1
    assert api.post(f"{API}/changes/{proposal}/approve/").status_code == 409
    Change.objects.filter(pk=loan).update(expires_at=timezone.now())
    eventually(Change.objects.filter(pk=loan, loan="ended").exists)
    now = api.get(ML).json()
    assert (now["parent"], now["min"], now["max"]) == ("south", {"cpu": "1"}, {"cpu": "23"})


def test_it_is_the_same_quota_after_a_move_or_a_return_to_its_parent(stack, kube, editor, replace, api):
    replace(ml("north", max=18))
    stack.settle()
    assert sees_ml(editor)

    kube.patch("ElasticQuota", "ml", {"metadata": {"labels": {PARENT: "south"}}}, "default")
    stack.settle()
    assert sees_ml(editor)

    with unwatched(stack):
        kube.delete("ElasticQuota", "ml", "default")
        kube.create(ml("south", namespace="aaa"))
    assert sees_ml(editor)

    assert api.patch(f"{ML}?confirm=true", {"namespace": "zzz", "parent": "north"}).status_code == 200
    assert sees_ml(editor)
    assert len(history(editor)) == AuditEntry.objects.filter(object="ml").count()
    assert QuotaIdentity.objects.filter(name="ml").count() == 1


@pytest.mark.parametrize("watched", [True, False])
def test_a_parent_of_the_same_name_is_not_the_same_parent(stack, editor, replace, watched):
    # The child comes first, as it does in a list by name.
    manifests = ml("north"), department("north", parent="south")
    if watched:
        replace(*manifests)
        stack.settle()
    else:
        with unwatched(stack):
            replace(*manifests)

    assert not sees_ml(editor)
    assert QuotaIdentity.objects.get(name="ml", current=True).parent_key == "north~2"


def test_a_revert_brings_the_quota_back_with_its_roles_even_under_a_new_parent(stack, kube, editor, replace, api):
    assert api.delete(f"{ML}?confirm=true").status_code == 204
    deletion = last_change()
    kube.create(ml("south"))
    stack.settle()
    kube.delete("ElasticQuota", "ml", "default")
    replace(department("north", parent="south"))
    stack.settle()
    assert Grant.objects.get(user=editor).replaced

    assert api.post(f"{API}/changes/{deletion}/revert/?confirm=true").status_code == 201

    assert sees_ml(editor)
    assert {parent for _, parent in history(editor)} == {"north"}
    roles = AuditEntry.objects.filter(action__startswith="grant.").order_by("pk")
    assert [entry.action for entry in roles] == ["grant.lapse", "grant.resume"]


def test_of_two_quotas_with_one_name_a_role_reaches_only_its_own(stack, kube, editor):
    kube.create(ml("south", namespace="zzz"))
    stack.settle()
    assert sees_ml(editor)

    # The row shows the first by namespace.
    kube.create(ml("south", namespace="aaa"))
    stack.settle()
    assert not sees_ml(editor)

    kube.delete("ElasticQuota", "ml", "aaa")
    stack.settle()
    assert sees_ml(editor)
    assert history(editor) == [("quota.create", "north")]


def test_a_proposal_to_create_belongs_to_the_quota_that_it_would_create(stack, kube, editor, api):
    proposer = people.user("proposer", "viewer", quota="north")
    fields = {"min": {"cpu": 1}, "max": {"cpu": 2}}
    assert (
        change(people.rest(proposer), create("web", parent="north", **fields), query="propose=true").status_code == 202
    )
    assert change(api, create("web", parent="south", **fields)).status_code == 201

    reader = people.rest(people.user("reader", "viewer", quota="web"))
    entries = reader.get(AUDIT, {"object": "web"}).json()["results"]
    assert [(entry["action"], entry["after"]["parent"]) for entry in entries] == [("quota.create", "south")]
    assert reader.get(f"{API}/changes/").json()["count"] == 1


def test_a_role_on_a_deleted_quota_reads_its_history_and_creates_nothing(stack, kube, editor):
    kube.delete("ElasticQuota", "ml", "default")
    stack.settle()

    assert history(editor) == [("quota.create", "north"), ("quota.delete", "north")]
    for name, parent in (("ml", "south"), ("ml", "north"), ("child", "ml")):
        assert change(people.rest(editor), create(name, parent=parent, max={"cpu": 1})).status_code in (400, 403, 404)
    assert names(kube) == {"north", "south"}


def test_a_subtree_admins_grant_lapses_when_their_subtree_is_replaced(stack, cluster, editor, replace):
    lead, member = people.user("lead", "admin", quota="north"), people.user("member")
    people.rest(lead).post(GRANTS, {"user": "member", "role": "editor", "cluster": CLUSTER, "quota": "ml"})
    assert sees_ml(member)

    replace(department("north", parent="south"))
    stack.settle()

    assert (sees_ml(lead), sees_ml(member), sees_ml(editor)) == (False, False, True)
