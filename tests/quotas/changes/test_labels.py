"""The users' own labels and annotations, and exports that are imported after others have edited."""

import pytest
from msgspec.structs import replace

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change
from koordui.changes.tasks import automate
from koordui.db.fields import to_json
from quotas.engine.records import PARENT
from quotas.watches import QUOTAS as QUOTA_SOURCE
from tests import people
from tests.builders import quota
from tests.people import API, PAGES
from tests.quotas.changes.helpers import QUOTAS, change, codes, cpu, delete, names, stored, update
from tests.stack import eventually

pytestmark = pytest.mark.usefixtures("org")
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@pytest.fixture
def labelled(org, stack, kube):
    metadata = {"labels": {"cost-centre": "cc-7"}, "annotations": {"owner": "Search", LAST_APPLIED: "{}"}}
    kube.patch("ElasticQuota", "search", {"metadata": metadata}, "default")
    stack.settle()


def own_keys(kube, namespace="default"):
    metadata = stored(kube, "search", namespace)["metadata"]
    return metadata["labels"].get("cost-centre"), metadata["annotations"].get("owner")


def export(api):
    return api.get(f"{API}/export/", headers={"Accept": "application/json"}).json()


def edited(exported, name, **limits):
    [item] = [item for item in exported["items"] if item["metadata"]["name"] == name]
    for side, amount in limits.items():
        item["spec"][side]["cpu"] = amount
    return item


@pytest.mark.usefixtures("labelled")
class TestLabels:
    def test_survive_a_reverted_deletion_and_a_move_to_another_namespace(self, api, kube):
        deletion = change(api, delete("search")).json()["id"]
        assert api.post(f"{API}/changes/{deletion}/revert/").status_code == 201
        assert own_keys(kube) == ("cc-7", "Search")
        assert LAST_APPLIED not in stored(kube, "search")["metadata"]["annotations"]
        assert change(api, update("search", namespace="spare"), query="confirm=true").status_code == 201
        assert own_keys(kube, "spare") == ("cc-7", "Search")

    def test_survive_an_export_and_an_import_that_lacks_them(self, api, kube):
        exported = export(api)
        change(api, delete("search"))
        assert api.post(f"{API}/import/", exported).status_code == 200
        assert api.post(f"{API}/import/", quota("search", min=9, max=50, parent="dept")).status_code == 200
        assert (cpu(kube, "search"), own_keys(kube)) == ("9", ("cc-7", "Search"))

    def test_come_back_with_a_pinned_quota_even_if_added_after_the_pin(self, stack, api, kube, cluster):
        api.post(f"{API}/pins/", {"kind": "quota", "name": "search"})
        kube.patch("ElasticQuota", "search", {"metadata": {"labels": {"tier": "gold"}}}, "default")
        stack.settle()
        automate(cluster.pk)
        assert not Change.objects.filter(source="pin").exists()
        kube.delete("ElasticQuota", "search", "default")
        eventually(lambda: automate(cluster.pk) or "search" in names(kube))
        assert (own_keys(kube), stored(kube, "search")["metadata"]["labels"]["tier"]) == (("cc-7", "Search"), "gold")

    def test_can_be_edited_but_not_a_controllers_nor_those_on_top_of_a_subtree(self, api, kube):
        lead = people.rest(people.user("lead", "editor", quota="dept"))
        patch = {"labels": {"cost-centre": "cc-8"}, "annotations": {"owner": None}}
        assert lead.patch(f"{QUOTAS}search/", patch).json()["labels"] == {"cost-centre": "cc-8"}
        assert own_keys(kube) == ("cc-8", None)
        assert lead.patch(f"{QUOTAS}dept/", patch).status_code == 403
        for key, code in (("argocd.argoproj.io/instance", "not_owned"), ("no spaces", "invalid_name")):
            assert codes(api.patch(f"{QUOTAS}search/", {"labels": {key: "x"}})) == [(code, f"labels.{key}")]


def test_an_import_changes_only_what_was_edited_in_the_export(api, kube):
    exported = export(api)
    assert change(api, update("search", min={"cpu": 11}), update("ads", min={"cpu": 21})).status_code == 201

    for amount in ("44", "44", "45", "50"):
        edited(exported, "ads", max=amount)
        answer = api.post(f"{API}/import/", exported).json()
        assert [cpu(kube, "search"), cpu(kube, "ads"), cpu(kube, "ads", "max")] == ["11", "21", amount]
        assert [warning["code"] for warning in answer["warnings"]] == ["changed_since_export"]


def test_an_import_that_overwrites_a_later_edit_needs_confirming(api, kube):
    backup, exported = export(api), export(api)
    change(api, update("search", min={"cpu": 11}))
    edited(exported, "search", min="12")
    for file, amount in ((exported, "12"), (backup, "10")):
        client = people.rest(people.user(f"editor-{amount}", "editor"))
        assert codes(client.post(f"{API}/import/", file)) == [("overwrites", "")]
        assert client.post(f"{API}/import/?confirm=true", file).status_code == 200
        assert cpu(kube, "search") == amount


def test_a_misspelt_field_of_the_metadata_is_refused(api, kube):
    manifest = quota("search", min=10, max=50, parent="dept")
    manifest["metadata"]["lables"] = manifest["metadata"].pop("labels")
    answer = api.post(f"{API}/import/?confirm=true", manifest)
    assert codes(answer) == [("unknown_field", "metadata.lables")]
    assert "Write labels." in answer.json()["detail"]


def test_a_name_that_another_namespace_holds_is_refused_with_that_namespace(api, admin):
    answer = api.post(QUOTAS, {"name": "search", "namespace": "spare", "max": {"cpu": 1}})
    assert (answer.status_code, codes(answer)) == (409, [("duplicate_name", "name")])
    assert "already exists in namespace default" in answer.json()["detail"]
    page = people.session(admin).post(f"{PAGES}/quotas/-/new/", {"name": "search", "namespace": "spare"}).text
    assert ("already exists in namespace default" in page, f'href="{PAGES}/quotas/search/"' in page) == (True, True)


def test_deleting_a_pinned_quota_says_that_the_pin_goes_too(api):
    api.post(f"{API}/pins/", {"kind": "quota", "name": "search"})
    assert [w["code"] for w in api.delete(f"{QUOTAS}search/?dry_run=true").json()["warnings"]] == ["unpins"]
    assert api.delete(f"{QUOTAS}search/").status_code == 204
    assert AuditEntry.objects.get(action="quota.unpin").actor == "admin"


@pytest.mark.usefixtures("labelled")
def test_labels_that_an_earlier_release_did_not_mirror_are_no_outside_edit(stack, kube, api, cluster):
    stack.stop("watcher")
    record = QUOTA_SOURCE.records(cluster)["default/search"]
    bare = replace(record.spec, labels={PARENT: "dept"}, annotations={})
    old = replace(record, spec=bare, observed=replace(record.observed, has_users_keys=False))
    QUOTA_SOURCE.rows(cluster).filter(name="search").update(record=to_json(old))
    edits = Change.objects.count()
    stack.start("watcher")
    stack.settle()
    assert (Change.objects.count(), api.get(f"{QUOTAS}search/").json()["labels"]) == (edits, {"cost-centre": "cc-7"})


def test_an_old_change_is_not_reverted_on_another_quota_that_has_its_name(stack, kube, api):
    edit, deletion = (
        change(api, operation).json()["id"] for operation in (update("search", max={"cpu": 49}), delete("search"))
    )
    kube.create(quota("search", max=49, parent="holding"))
    stack.settle()
    for number in (edit, deletion):
        assert codes(api.post(f"{API}/changes/{number}/revert/?confirm=true")) == [("replaced", "")]
