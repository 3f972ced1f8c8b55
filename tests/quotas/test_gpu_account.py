import time

import pytest
from playwright.sync_api import expect

from koordui.accounts.access import Access
from koordui.accounts.models import Grant, Role
from koordui.cluster import workqueue
from koordui.cluster.watches import NODES, PODS
from noderesources.engine.records import GPU_MODEL
from quotas import snapshot
from quotas.engine.decorators import Decorator, Decorators
from quotas.engine.records import BUDGETS
from quotas.findings import findings
from quotas.models import ClusterTotals, PodRequestSum, Quota
from quotas.snapshot import Snapshot
from quotas.watches import QUOTAS
from tests import people
from tests.browsing import assert_accessible
from tests.builders import node, pod, quota
from tests.people import API, PAGES

GPU, SHARE = "nvidia.com/gpu", "koordinator.sh/gpu"


@pytest.fixture(autouse=True)
def built(mirror):
    """`vision` has an H100 budget of 0 and holds four. `speech` has a max of 0 and holds 2.5 under another name."""
    for manifest in (
        *(
            node(model.lower(), allocatable={"cpu": 64, GPU: 8}, labels={GPU_MODEL: model})
            for model in ("A100", "H100")
        ),
        quota("research", is_parent=True, max={"cpu": 60, GPU: 16}),
        quota("vision", parent="research", max={"cpu": 20, GPU: 8}, annotations={BUDGETS: '{"H100": 0, "A100": 2}'}),
        quota("speech", parent="research", max={"cpu": 20, GPU: 0}),
        quota("finance", max=20),
        quota("web", max=20),
        pod("train", quota="vision", requests={GPU: 4}, node="h100"),
        pod("done", quota="vision", requests={GPU: 4}, node="h100", phase="Succeeded"),
        pod("next", quota="vision", requests={GPU: 1}, spec={"nodeSelector": {GPU_MODEL: "H100"}}),
        pod("two", quota="speech", requests={SHARE: 200}, node="a100"),
        pod("half", quota="speech", requests={SHARE: 50}, node="a100"),
        pod("anywhere", quota="speech", requests={SHARE: 25}),
        pod("risk", quota="finance", requests={GPU: 1}, node="h100"),
        pod("stray", requests={GPU: 3}, node="a100"),
    ):
        mirror.create(manifest)
    mirror.settle()


def brief(account):
    return {row["model"]: (row["held"], row["waiting"], row["budget"]) for row in account}


def accounts(client, query=""):
    return {row["quota"]: brief(row["gpus"]) for row in client.get(f"{API}/gpu-account/?{query}").json()["results"]}


def over_budget(admin, cluster):
    return [finding for finding in findings(Access(admin), cluster) if finding.code == "over_budget"]


def test_cards_are_counted_whatever_the_max_lists(api):
    assert accounts(api) == {
        "finance": {"H100": (1, 0, None)},
        "research": {"A100": (2.5, 0, None), "H100": (4, 1, None), "": (0, 0.25, None)},
        "speech": {"A100": (2.5, 0, None), "": (0, 0.25, None)},
        "vision": {"A100": (0, 0, 2), "H100": (4, 1, 0)},
    }
    speech = api.get(f"{API}/quotas/speech/").json()
    assert (brief(speech["gpus"])["A100"][0], speech["used"].get(GPU, "0")) == (2.5, "0")
    totals = api.get(f"{API}/gpu-account/totals/").json()
    assert brief(totals["total"]) == {"A100": (5.5, 0, None), "H100": (5, 1, None), "": (0, 0.25, None)}
    assert brief(totals["outside_quotas"]) == {"A100": (3, 0, None)}


def test_an_exceeded_budget_is_a_state_a_finding_and_a_metric_until_the_pod_goes(mirror, api, admin, cluster):
    assert list(accounts(api, "state=over_budget")) == ["vision"]
    assert "over_budget" in api.get(f"{API}/quotas/vision/").json()["states"]
    (finding,) = over_budget(admin, cluster)
    assert finding.detail.startswith("vision holds 4 cards of H100, with a budget of 0 cards.")
    here = f'cluster="{cluster.name}"'
    assert {
        f'koordui_quota_over_budget{{{here},quota="vision"}} 1',
        f'koordui_quota_gpus_held{{{here},quota="vision",model="H100"}} 4.0',
        f'koordui_quota_gpu_budget{{{here},quota="vision",model="H100"}} 0.0',
        f'koordui_gpus_held_outside_quotas{{{here},model="A100"}} 3.0',
    } <= set(api.get("/metrics").text.splitlines())

    mirror.delete("Pod", "train", "default")
    mirror.settle()
    assert not over_budget(admin, cluster)
    assert f'koordui_quota_over_budget{{{here},quota="vision"}} 0' in api.get("/metrics").text


def test_a_subtree_user_sees_only_their_own_account(cluster):
    lead = people.user("lead", "viewer", quota="speech")
    client = people.rest(lead)
    (row,) = client.get(f"{API}/gpu-account/").json()["results"]
    assert (row["quota"], row["parent"]) == ("speech", "")
    assert client.get(f"{API}/gpu-account/totals/").json() == {"total": row["gpus"], "outside_quotas": []}
    page = people.session(lead).get(f"{PAGES}/gpus/teams/").text
    assert "2.5 held" in page
    for text in (page, client.get("/metrics").text):
        assert not any(word in text for word in ("H100", "vision", "research", "Outside any quota", " free"))
    assert not over_budget(lead, cluster)


def test_roles_on_a_quota_and_on_its_parent_count_its_cards_once(cluster):
    lead = people.user("lead", "viewer", quota="research")
    Grant.objects.create(user=lead, role=Role.EDITOR, cluster=cluster, quota="vision")
    assert brief(people.rest(lead).get(f"{API}/gpu-account/totals/").json()["total"])["H100"] == (4, 1, None)


def test_the_account_follows_a_nodes_model_and_no_other_label(mirror, api):
    version = ClusterTotals.objects.get().sums_version
    mirror.patch("Node", "h100", {"metadata": {"labels": {"rack": "7"}}})
    mirror.settle()
    assert ClusterTotals.objects.get().sums_version == version
    mirror.patch("Node", "h100", {"metadata": {"labels": {GPU_MODEL: None}}})
    mirror.settle()
    assert accounts(api)["finance"] == {"": (1, 0, None)}
    assert not accounts(api, "state=over_budget")


@pytest.mark.parametrize("budgets", ['{"": 0}', '{"<b>\\"\\n": 1}', '{"H100": "1e400"}', '{"H100": -1}', "[", "{}"])
def test_an_odd_budget_from_kubectl_breaks_no_page_and_stays_text(mirror, admin, api, budgets):
    mirror.patch("ElasticQuota", "speech", {"metadata": {"annotations": {BUDGETS: budgets}}}, "default")
    mirror.settle()
    assert accounts(api)["speech"][""] == (0, 0.25, None)
    for path in ("", "gpus/teams/", "quotas/speech/"):
        response = people.session(admin).get(f"{PAGES}/{path}")
        assert response.status_code == 200
        assert '<b>"' not in response.text
    assert all(line.startswith(("#", "koordui_")) for line in api.get("/metrics").text.splitlines())


def test_nothing_is_decorated_without_a_budget(mirror, cluster):
    mirror.patch("ElasticQuota", "vision", {"metadata": {"annotations": {BUDGETS: None}}}, "default")
    mirror.settle()
    assert Snapshot(cluster).decorated is None


@pytest.mark.parametrize("case", ["built in", "with a plug-in", "with a model in a max"])
def test_the_stored_sums_give_the_state_of_the_decorated_objects(mirror, cluster, monkeypatch, case):
    if case == "with a plug-in":
        chain = Decorators({"plain": Decorator})
        for module in ("snapshot", "reconcile.pod_requests", "reconcile.allocatable"):
            monkeypatch.setattr(f"quotas.{module}.decorators", lambda: chain)
    if case == "with a model in a max":
        mirror.patch("ElasticQuota", "finance", {"spec": {"max": {"gpu-model/H100": 50}}}, "default")
    workqueue.enqueue(cluster, workqueue.EVERYTHING)
    mirror.settle()
    objects = (list(source.records(cluster).values()) for source in (QUOTAS, PODS, NODES))
    expected = snapshot.decorators().compute(*objects, cluster.config, time.time())
    decorated = Snapshot(cluster).decorated
    assert (decorated.statuses, decorated.total) == (expected.statuses, expected.total)


def test_rows_from_before_the_account_are_not_shown_as_zero_and_are_computed_again(mirror, cluster, admin, api):
    before = accounts(api)
    PodRequestSum.objects.update(sums="{}")
    Quota.objects.update(gpus=[], over_budget=False)
    ClusterTotals.objects.update(gpus=None)
    assert "have not been counted yet" in people.session(admin).get(f"{PAGES}/gpus/teams/").text
    assert api.get(f"{API}/gpu-account/totals/").status_code == 409
    workqueue.enqueue(cluster, workqueue.EVERYTHING)
    mirror.settle()
    assert accounts(api) == before


def test_the_finding_leads_to_the_account_and_on_to_the_quota(visit, admin):
    page = visit(admin)
    page.goto(f"{PAGES}/")
    page.get_by_role("link", name="1 quota holds more than its budget").click()
    expect(page.locator("#teams tbody th")).to_have_text(["research", "vision"])
    page.locator("#state-any").click()
    expect(page.locator("#quota-speech td")).to_contain_text(["2.5", "0.25", f"0 of 0 cards {GPU}"])
    expect(page.locator("#outside-quotas td").first).to_have_text("3")
    assert_accessible(page)
    page.get_by_role("link", name="vision", exact=True).click()
    expect(page.locator("#gpu-account tr", has_text="H100")).to_contain_text("Over budget 4")
    assert_accessible(page)
