import pytest
from django.db import connection

from quotas.models import Quota
from tests import people
from tests.builders import pod, quota
from tests.people import API
from tests.quotas import scene


@pytest.fixture(autouse=True)
def built(mirror):
    scene.build(mirror)


def results(api, path):
    response = api.get(f"{API}/{path}")
    assert response.status_code == 200, response.content
    return response.json()["results"]


def names(api, path):
    return [result["name"] for result in results(api, path)]


def test_quotas_are_listed_with_their_usage_and_without_missing_built_ins(api):
    tree = {result["name"]: result for result in results(api, "quota-tree/")}
    assert list(tree) == ["finance", "ledger", "research", "speech", "vision"]
    vision = tree["vision"]
    assert [vision[key]["cpu"] for key in ("request", "used", "runtime", "non_preemptible_used")] == [
        *("22", "16", "20", "4")
    ]
    assert (vision["parent"], vision["pending_pods"], vision["states"]) == ("research", 3, ["borrowing"])
    assert results(api, "quotas/?search=vis") == [vision]
    assert names(api, "quotas/?ordering=-name&limit=2") == ["vision", "speech"]
    assert names(api, "quotas/?state=over") == ["finance", "ledger"]
    assert names(api, "quotas/?state=blocked") == ["vision"]
    assert api.get(f"{API}/quotas/?state=happy").status_code == 400
    assert api.get(f"{API}/quotas/koordinator-default-quota/").status_code == 404


def test_pods_are_filtered_and_pending_ones_carry_both_checks(api):
    assert names(api, "pods/?node=n1&ordering=-name") == ["serve", "pinned", "books"]
    assert names(api, "pods/?quota=ledger") == ["books"]
    assert names(api, "pods/?pending=false&search=PIN") == ["pinned"]
    assert names(api, "pods/?pending=1") == names(api, "pods/?pending=true") != names(api, "pods/")
    admissions = {
        result["name"]: (result["quota"], result["admitted"], result["within_budget"])
        for result in results(api, "pods/?pending=true")
    }
    assert admissions == {
        "render": ("vision", True, False),
        "stray": ("koordinator-default-quota", True, True),
        "train-0": ("vision", True, True),
        "train-1": ("vision", True, True),
    }


def test_a_pod_search_gives_the_same_pods_however_many_match(api, monkeypatch):
    query = "pods/?search=rain-&ordering=-name"
    assert names(api, query) == ["train-1", "train-0"]
    monkeypatch.setattr("quotas.filters._FEW_PODS", 1)
    assert names(api, query) == ["train-1", "train-0"]


@pytest.mark.skipif(connection.vendor != "sqlite", reason="Only SQLite has the index.")
def test_sqlite_finds_a_subtree_without_reading_rows(cluster):
    """A migration that rebuilds the table drops that index, and must create it again."""
    plan = Quota.objects.filter(cluster=cluster).subtree("research").values("name").explain()
    assert "COVERING INDEX quota_paths" in plan


def test_a_job_whose_pods_each_fit_is_explained_as_a_whole(api):
    [job] = results(api, "pending/?verdict=quota")
    assert (job["name"], job["count"], job["admitted"]) == ("Job/train", 2, False)
    detail = api.get(f"{API}/pending/{job['id']}/").json()
    assert (detail["fitting"], detail["pods"]) == (1, ["train-0", "train-1"])
    assert [(cause["binding"], cause["missing"]) for cause in detail["causes"]] == [("own_max", "2")]
    assert detail["suggestion"] == [{"quota": "vision", "field": "max.cpu", "before": "20", "after": "22"}]


def test_a_read_only_token_can_ask_whether_a_workload_would_be_admitted(admin):
    api, template = people.rest(admin, read_only=True), pod("new", quota="speech", requests=10)
    deployment = {"kind": "Deployment", "metadata": {"name": "web"}, "spec": {"replicas": 30, "template": template}}

    def ask(**body):
        return api.post(f"{API}/admission/", body).json()

    assert (ask(pod=template)["quota"], ask(pod=template)["admitted"]) == ("speech", True)
    assert ask(pod=template, replicas=30)["admitted"] is False
    assert (ask(pod=deployment)["count"], ask(pod=deployment)["admitted"]) == (30, False)
    assert "Service" in ask(pod={"kind": "Service"})["detail"]
    assert ask(pod=template, replicas=0)["errors"][0]["field"] == "replicas"


def test_a_runtime_is_derived_from_the_top_and_defects_are_listed(mirror, api):
    top, own = api.get(f"{API}/quotas/vision/derivation/").json()["resources"]["cpu"]
    assert (top["quota"], top["available"]) == ("research", scene.TOTAL)
    assert (own["runtime"], own["lenders"], own["borrowers"]) == ("20", {"speech": "10"}, {"vision": "10"})
    mirror.create(quota("orphan", parent="gone", max=1))
    mirror.settle()
    assert [(result["object"], result["code"]) for result in results(api, "quota-defects/")] == [
        ("orphan", "parent_missing")
    ]
    assert api.get(f"{API}/quotas/orphan/derivation/").json() == {"resources": {}}
