"""What reaches the API server, and what happens when it or another writer gets in the way."""

import threading

import pytest
from msgspec.structs import replace

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Step
from koordui.cluster.client import api_for
from koordui.cluster.connection import ApiError
from koordui.core.problems import Invalid
from koordui.sandbox.client import Client
from quotas.changes import client, handler
from quotas.changes.operations import quota_operation
from quotas.engine import records
from tests.builders import pod, quota
from tests.people import API, rest, user
from tests.quotas.changes.helpers import admit_only, change, codes, cpu, create, delete, names, stored, update
from tests.stack import eventually

pytestmark = pytest.mark.usefixtures("org")
RUNTIME = "quota.scheduling.koordinator.sh/runtime"


def patch(kube, name, body):
    return kube.patch("ElasticQuota", name, body, "default")


def test_a_write_leaves_foreign_keys_and_untouched_values_as_they_were(stack, kube, api):
    annotations = {"note": "a <b> & c", records.NAMESPACES: '[ "ads-prod" ]', RUNTIME: '{"cpu":"1"}'}
    metadata = {"labels": {"koord-queue/priority": "7"}, "annotations": annotations, "finalizers": []}
    patch(kube, "ads", {"metadata": metadata, "spec": {"max": {"cpu": 50}}, "status": {"used": {"cpu": "3"}}})
    stack.settle()
    before = stored(kube, "ads")

    assert change(api, update("ads", min={"cpu": 25})).status_code == 201

    after = stored(kube, "ads")
    assert after["spec"] == {"min": {"cpu": "25"}, "max": {"cpu": 50}}
    assert after["status"] == before["status"]
    for section in ("labels", "annotations", "uid"):
        assert after["metadata"][section] == before["metadata"][section]
    entry = AuditEntry.objects.filter(actor="admin").get()
    assert (entry.action, entry.outcome, entry.scope) == ("quota.update", "applied", "/holding/dept/ads/")
    assert (entry.before["min"], entry.after["min"]) == ({"cpu": "20"}, {"cpu": "25"})


@pytest.mark.parametrize(
    "meddling",
    [
        {"spec": {"min": {"memory": "1Gi"}}},
        {"metadata": {"labels": {records.ALLOW_LENT: "false"}}},
        {"metadata": {"annotations": {records.SHARED_WEIGHT: "{}"}}},
    ],
)
def test_a_request_fails_if_an_owned_key_was_added_since_the_read(kube, cluster, meddling):
    api = api_for(cluster)
    for name in ("ads", "search"):
        live = client.read(api, "default", name)
        patch(kube, name, meddling)
        with pytest.raises(ApiError):
            client.update(api, live, replace(live.record.spec, max={"cpu": "49"}))
        with pytest.raises(ApiError):
            client.delete(api, live)
        assert cpu(kube, name, "max") == "50"


def test_a_request_fails_on_another_object_of_the_same_name(kube, cluster):
    api = api_for(cluster)
    live = client.read(api, "default", "search")
    kube.delete("ElasticQuota", "search", "default")
    kube.create(quota("search", min=10, max=50, parent="dept"))
    with pytest.raises(ApiError):
        client.update(api, live, replace(live.record.spec, max={"cpu": "49"}))
    with pytest.raises(ApiError):
        client.delete(api, live)
    assert cpu(kube, "search", "max") == "50"


def test_a_quota_with_no_spec_labels_or_annotations_can_gain_them(stack, kube, api):
    bare = quota("bare")
    del bare["spec"]
    kube.create(bare)
    stack.settle()
    assert change(api, update("bare", max={"cpu": 1}, allow_lent=False, namespaces=["spare"])).status_code == 201
    assert records.ELASTIC_QUOTA.read(stored(kube, "bare")).spec == records.Spec(
        "default", {}, {"cpu": "1"}, {records.ALLOW_LENT: "false"}, {records.NAMESPACES: '["spare"]'}
    )


def test_the_schedulers_write_back_is_neither_a_conflict_nor_an_outside_edit(stack, kube, api):
    scheduler, stop = Client(stack.plane.kubeconfig, "koord-scheduler"), threading.Event()
    outside = Change.objects.filter(source="outside").count()

    def write_back(used=0):
        while not stop.wait(0.002) and "ads" in names(kube):
            used += 1
            body = {"metadata": {"annotations": {RUNTIME: f'{{"cpu":"{used}"}}'}}, "status": {"used": {"cpu": used}}}
            try:
                patch(scheduler, "ads", body)
            except OSError:
                return

    writer = threading.Thread(target=write_back)
    writer.start()
    try:
        statuses = [change(api, update("ads", min={"cpu": amount})).status_code for amount in (21, 22, 23)]
        statuses.append(change(api, delete("ads")).status_code)
    finally:
        stop.set()
        writer.join()
    stack.settle()
    assert statuses == [201] * 4
    assert Change.objects.filter(source="outside").count() == outside


def test_outside_edits_are_recorded_with_their_field_manager_even_while_the_watcher_is_down(stack):
    def recorded(manager):
        return eventually(AuditEntry.objects.filter(actor=manager, object="ads").first, timeout=60)

    patch(Client(stack.plane.kubeconfig, "helm"), "ads", {"spec": {"min": {"cpu": "21"}}})
    entry = recorded("helm")
    assert (entry.before["min"], entry.after["min"], entry.scope) == (
        {"cpu": "20"},
        {"cpu": "21"},
        "/holding/dept/ads/",
    )

    stack.stop("watcher")
    patch(Client(stack.plane.kubeconfig, "terraform"), "ads", {"spec": {"min": {"cpu": "22"}}})
    stack.start("watcher")
    entry = recorded("terraform")
    assert (entry.before["min"], entry.after["min"], entry.source) == ({"cpu": "21"}, {"cpu": "22"}, "outside")


def test_a_refusal_by_the_cluster_ends_a_change_failed_or_partial_in_its_own_words(kube, api):
    admit_only(kube, "object.metadata.name != 'search'", "search is off limits")

    refused = change(api, update("search", min={"cpu": 11}))
    assert (refused.status_code, refused.json()["state"]) == (400, "failed")
    assert "search is off limits" in AuditEntry.objects.get(change=refused.json()["change"]).detail

    halfway = change(api, update("search", min={"cpu": 30}), update("ads", min={"cpu": 5}))
    assert (halfway.status_code, halfway.json()["state"]) == (409, "partial")
    assert (cpu(kube, "ads"), cpu(kube, "search")) == ("5", "10")


def test_steps_go_in_an_order_that_keeps_children_within_their_parent(stack, kube, api):
    for item in (
        quota("top", min={"cpu": 10, "memory": 10}, max={"cpu": 99, "memory": 99}, is_parent=True),
        quota("leaf", min={"cpu": 10, "memory": 10}, max={"cpu": 99, "memory": 99}, parent="top"),
    ):
        kube.create(item)
    stack.settle()
    outside, wanted = Change.objects.filter(source="outside").count(), {"cpu": "20", "memory": "5"}
    operations = [update("top", min=wanted), update("leaf", min=wanted)]

    foreseen = change(api, *operations, query="dry_run=true").json()["preview"]["quota"]["steps"]
    made = change(api, *operations).json()

    steps = list(Step.objects.filter(change=made["id"]))
    assert [step.name for step in steps] == [step["name"] for step in foreseen]
    assert len(steps) == 3
    mins = {"top": {"cpu": "10", "memory": "10"}, "leaf": {"cpu": "10", "memory": "10"}}
    for step in steps:
        mins[step.name] = step.operation.after["min"]
        assert all(int(mins["leaf"][key]) <= int(mins["top"][key]) for key in wanted)
    assert stored(kube, "top")["spec"]["min"] == stored(kube, "leaf")["spec"]["min"] == wanted
    assert Change.objects.filter(source="outside").count() == outside


def test_of_two_changes_that_are_valid_only_apart_one_applies(stack, kube, admin):
    answers = {}

    def ask(name, amount):
        answers[name] = change(rest(admin), update(name, min={"cpu": amount}))

    askers = [threading.Thread(target=ask, args=item) for item in (("ads", 28), ("search", 18))]
    with stack.paused("apply"):
        for asker in askers:
            asker.start()
        eventually(lambda: Change.objects.filter(state="queued").count() == 2)
    for asker in askers:
        asker.join()

    assert sorted(answer.status_code for answer in answers.values()) == [201, 409]
    assert int(cpu(kube, "ads")) + int(cpu(kube, "search")) == 38
    lost = Change.objects.get(state="conflict")
    assert [problem.code for problem in lost.problems] == ["min_above_parent"]
    viewer = rest(user("leaf-viewer", "viewer", quota=lost.operations[0].name))
    assert "dept" not in str(viewer.get(f"{API}/changes/{lost.pk}/").json()["problems"])


def test_a_move_never_closes_a_cycle_that_the_mirror_does_not_show_yet(stack, kube, cluster):
    for name in ("left", "right"):
        kube.create(quota(name, max=1, is_parent=True))
    stack.settle()
    left = records.ELASTIC_QUOTA.read(stored(kube, "left")).spec
    move = quota_operation("left", left, replace(left, labels=left.labels | {records.PARENT: "right"}))
    with stack.paused("watcher"):
        patch(kube, "right", {"metadata": {"labels": {records.PARENT: "left"}}})
        for mirror_current in (True, False):
            with pytest.raises(Invalid, match="cycle"):
                handler.QuotaHandler().plan(api_for(cluster), cluster, [move], mirror_current)


def test_either_of_two_quotas_with_one_name_can_be_deleted(stack, kube, api):
    for doomed, kept in (("spare", "default"), ("default", "spare")):
        kube.create(quota("search", max=5, parent="dept", namespace="spare"))
        stack.settle()
        assert codes(change(api, delete("search"))) == [("duplicate_name", "namespace")]
        assert change(api, delete("search", namespace=doomed)).status_code == 201
        homes = [q["metadata"]["namespace"] for q in kube.list("ElasticQuota") if q["metadata"]["name"] == "search"]
        assert homes == [kept]


def test_malformed_annotations_can_be_repaired(stack, kube, api):
    patch(kube, "search", {"metadata": {"annotations": {RUNTIME: "{<", records.SHARED_WEIGHT: "a&b"}}})
    stack.settle()

    assert change(api, update("search")).status_code == 201
    assert stored(kube, "search")["metadata"]["annotations"] == {records.SHARED_WEIGHT: "a&b"}
    stack.settle()
    assert change(api, update("search")).status_code == 204
    assert change(api, update("search", shared_weight={"cpu": 3})).status_code == 201
    assert stored(kube, "search")["metadata"]["annotations"] == {records.SHARED_WEIGHT: '{"cpu":"3"}'}


def test_another_namespace_means_a_confirmed_recreation_that_never_starts_without_the_namespace(kube, api):
    assert codes(change(api, update("search", namespace="spare"))) == [("recreated", "namespace")]
    nowhere = change(api, update("search", namespace="nowhere"), query="confirm=true")
    assert (nowhere.status_code, cpu(kube, "search")) == (400, "10")
    assert "Namespace nowhere does not exist" in nowhere.json()["detail"]

    assert change(api, update("search", namespace="spare"), query="confirm=true").status_code == 201
    assert stored(kube, "search", "spare")["spec"]["min"] == {"cpu": "10"}
    assert len(kube.list("ElasticQuota")) == 5


def test_a_quota_that_a_finalizer_holds_counts_as_deleted_and_keeps_its_name(stack, kube, api):
    patch(kube, "search", {"metadata": {"finalizers": ["example.com/hold"]}})
    stack.settle()
    try:
        assert change(api, delete("search")).status_code == 201
        assert codes(change(api, create("search", max={"cpu": 1}))) == [("terminating", "name")]
    finally:
        patch(kube, "search", {"metadata": {"finalizers": None}})
    stack.settle()
    assert AuditEntry.objects.filter(object="search", action="quota.delete").count() == 1


def test_one_change_builds_a_family_in_any_order_and_deletes_what_was_not_moved_out(kube, api):
    family = [
        create("young", parent="middle", max={"cpu": 5}),
        create("middle", parent="old", is_parent=True, max={"cpu": 5}),
        create("old", namespace="spare", is_parent=True, max={"cpu": 5}),
    ]
    assert change(api, *family).status_code == 201
    assert stored(kube, "young", "spare")["metadata"]["annotations"] == {records.SHARED_WEIGHT: '{"cpu":"5"}'}

    assert change(api, delete("dept", recursive=True), update("search", parent=None)).status_code == 201
    assert names(kube) == {"holding", "secret", "search", "old", "middle", "young"}


def test_operations_that_cannot_be_read_or_are_stale_are_refused(api):
    assert codes(change(api, update("ads") | {"action": "rename"})) == [("invalid", "operations")]
    assert codes(change(api, update("gone"), update("ads", mni={}))) == [("not_found", ""), ("unknown_field", "mni")]
    assert change(api, update("ads", min={"cpu": 1}) | {"revision": "0ld"}).status_code == 409


def test_the_preview_is_the_state_after_applying(stack, kube, api):
    for item in (
        pod("busy", requests=45, namespace="ads-prod", node="n1"),
        pod("hog", requests=50, namespace="vault-prod", node="n1"),
        pod("waiting", requests=25, quota="search"),
    ):
        kube.create(item)
    stack.settle()
    shift = [update("ads", min={"cpu": 5}), update("search", min={"cpu": 35})]

    foreseen = change(api, *shift, query="dry_run=true").json()["preview"]["quota"]
    assert change(api, *shift, query="confirm=true").status_code == 201

    assert [item["pod"] for item in foreseen["admitted"]] == ["default/waiting"]
    assert [(item["quota"], item["victims"]) for item in foreseen["overuse"]] == [("ads", ["ads-prod/busy"])]
    assert {item["name"] for item in foreseen["quotas"]} == {"ads", "search"}
    for moved in foreseen["quotas"]:
        now = api.get(f"{API}/quotas/{moved['name']}/").json()
        assert {key: now[key] for key in moved["after"]} == moved["after"]
    assert api.get(f"{API}/pods/?pending=true").json()["results"][0]["admitted"]
