import json

import pytest

from koordui.changes.models import Change
from koordui.sandbox.resources import manifest
from quotas.engine import records
from tests import people
from tests.builders import pod, quota
from tests.people import API, PAGES, rest
from tests.quotas.changes.helpers import QUOTAS, codes, cpu, names, stored

pytestmark = pytest.mark.usefixtures("org")


def test_a_created_quota_is_in_the_cluster_with_its_defaults_and_can_be_read_at_once(kube, api):
    made = api.post(QUOTAS, {"name": "new", "parent": "dept", "min": {"cpu": 0.5}, "max": {"cpu": 8}})

    assert made.status_code == 201
    assert stored(kube, "new")["spec"] == {"min": {"cpu": "500m"}, "max": {"cpu": "8"}}
    assert (made.json()["namespace"], made.json()["shared_weight"]) == ("default", {"cpu": "8"})
    read = api.get(made["Location"])
    assert (read.json(), read["ETag"]) == (made.json(), made["ETag"])
    assert api.post(QUOTAS, {"name": "new", "max": {"cpu": 9}}).status_code == 409
    assert api.post(QUOTAS, {"name": "new", "namespace": "spare"}).status_code == 409


def test_a_patch_merges_and_what_a_get_gave_can_be_sent_back(kube, api):
    read = api.get(f"{QUOTAS}ads/").json()
    assert api.patch(f"{QUOTAS}ads/", read).json() == read
    assert not Change.objects.filter(source="api").exists()

    body = '{"min": {"cpu": null}, "allow_lent": false, "namespaces": null, "budgets": {"A100": 2}}'
    patched = api.patch(f"{QUOTAS}ads/", body, content_type="application/merge-patch+json")

    assert (patched.status_code, patched.json()["min"], patched.json()["max"]) == (200, {}, {"cpu": "50"})
    metadata = stored(kube, "ads")["metadata"]
    assert metadata["labels"] == {records.PARENT: "dept", records.ALLOW_LENT: "false"}
    assert metadata["annotations"] == {records.BUDGETS: '{"A100":"2"}'}


def test_bad_input_is_refused_with_its_field(kube, api):
    for body, expected in [
        ({"min": {"cpu": 31}}, ("min_above_parent", "min.cpu")),
        ({"max": {"cpu": "4GB"}}, ("invalid_quantity", "max.cpu")),
        ({"max": {"cpu": True}}, ("invalid", "max")),
        ({"min": 4}, ("invalid", "min")),
        ({"is_parent": "yes"}, ("invalid", "is_parent")),
        ({"maks": {}}, ("unknown_field", "maks")),
        ({"name": "other"}, ("immutable", "name")),
        ({"labels": {"koordinator.sh/team": "x"}}, ("not_owned", "labels.koordinator.sh/team")),
        ({"parent": "gone"}, ("parent_missing", "parent")),
        ({"parent": "a\0b"}, ("invalid_name", "parent")),
        ({"namespace": "../x"}, ("invalid_name", "namespace")),
    ]:
        answer = api.patch(f"{QUOTAS}ads/", body)
        assert (answer.status_code, codes(answer)[0]) == (400, expected)
    assert codes(api.patch(f"{QUOTAS}holding/", {"parent": "dept"})) == [("cycle", "parent")]
    assert codes(api.post(QUOTAS, {"max": {}})) == [("required", "name")]
    assert codes(api.post(QUOTAS, {"name": "A/b\0"})) == [("invalid_name", "name")]
    assert api.post(QUOTAS, {"name": "lost", "namespace": "nowhere"}).status_code == 400
    assert api.patch(f"{QUOTAS}gone/", {}).status_code == api.delete(f"{QUOTAS}gone/").status_code == 404
    assert (cpu(kube, "ads"), len(names(kube))) == ("20", 5)


def test_if_match_refuses_a_write_that_is_based_on_an_old_read(kube, api):
    read = {"If-Match": api.get(f"{QUOTAS}search/")["ETag"]}
    first = api.patch(f"{QUOTAS}search/", {"min": {"cpu": 11}}, headers=read)

    assert first.status_code == 200
    assert api.patch(f"{QUOTAS}search/", {"min": {"cpu": 12}}, headers=read).status_code == 412
    assert api.delete(f"{QUOTAS}search/", headers=read).status_code == 412
    assert cpu(kube, "search") == "11"
    assert api.delete(f"{QUOTAS}search/", headers={"If-Match": first["ETag"]}).status_code == 204


def test_a_parent_is_deleted_only_with_its_subtree(kube, api):
    assert codes(api.delete(f"{QUOTAS}dept/")) == [("has_children", "")]
    assert api.delete(f"{QUOTAS}dept/?recursive=true").status_code == 204
    assert names(kube) == {"holding", "secret"}
    assert api.get(f"{QUOTAS}ads/").status_code == 404


def test_a_harm_needs_confirming_and_a_dry_run_writes_nothing(stack, kube, api, admin):
    kube.create(pod("busy", requests=30, namespace="ads-prod", node="n1"))
    kube.patch("ElasticQuota", "ads", {"metadata": {"labels": {"argocd.argoproj.io/instance": "x"}}}, "default")
    stack.settle()
    smaller, reader = {"max": {"cpu": 25}}, rest(admin, read_only=True)

    foreseen = reader.patch(f"{QUOTAS}ads/?dry_run=true", smaller).json()
    assert [harm["code"] for harm in foreseen["harms"]] == ["under_use", "gitops", "under_use", "under_use"]
    assert reader.patch(f"{QUOTAS}ads/?confirm=true", smaller).status_code == 403
    assert api.patch(f"{QUOTAS}ads/", smaller).status_code == 409
    assert cpu(kube, "ads", "max") == "50"
    assert api.patch(f"{QUOTAS}ads/?confirm=true", smaller).json()["runtime"] == {"cpu": "25"}


def test_a_write_repeated_with_its_idempotency_key_is_made_once(api):
    for _ in range(2):
        assert api.post(QUOTAS, {"name": "once"}, headers={"Idempotency-Key": "a"}).status_code == 201
    assert api.post(QUOTAS, {"name": "twice"}, headers={"Idempotency-Key": "a"}).status_code == 409
    for _ in range(2):
        assert api.delete(f"{QUOTAS}once/", headers={"Idempotency-Key": "b"}).status_code == 204
    assert Change.objects.filter(source="api").count() == 2


def test_a_missing_namespace_fails_the_preview_and_a_new_one_can_be_used_at_once(kube, api):
    body = {"name": "lab", "namespace": "just-made", "max": {"cpu": 1}}
    assert codes(api.post(f"{QUOTAS}?dry_run=true", body)) == [("namespace_missing", "namespace")]
    kube.ensure(manifest("Namespace", "just-made"))
    assert api.post(QUOTAS, body).status_code == 201


def test_a_huge_quantity_is_refused_unless_the_quota_has_it_already(stack, kube, api):
    kube.create(quota("huge", min=1, max="1e99"))
    stack.settle()
    assert api.patch(f"{QUOTAS}huge/", {"min": {"cpu": 2}}).status_code == 200
    for field in ("max", "shared_weight"):
        assert codes(api.patch(f"{QUOTAS}huge/", {field: {"cpu": "1e999999999"}})) == [
            ("invalid_quantity", f"{field}.cpu")
        ]
    assert codes(api.post(f"{API}/import/", quota("other", max="1e999"))) == [("invalid_quantity", "max.cpu")]


def test_a_name_with_a_slash_is_an_error_in_the_forms_too(admin):
    form = {"name": "a/b", "namespace": "default", "resource": "cpu", "max": "1"}
    for page, body in (("new", form), ("import", {"text": json.dumps(quota("a/b", max=1))})):
        answer = people.session(admin).post(f"{PAGES}/quotas/-/{page}/", body)
        assert (answer.status_code, "is not a valid name" in answer.text) == (200, True)
