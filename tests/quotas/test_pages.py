import json
import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from playwright.sync_api import expect

from koordui.accounts.access import Access
from quotas.engine.records import BUDGETS
from quotas.findings import findings
from quotas.models import PendingWorkload, Quota
from tests import people
from tests.browsing import assert_accessible
from tests.builders import pod, quota
from tests.people import API, PAGES
from tests.quotas import scene

MARKUP = "<img src=x onerror=alert(1)>"
RUNTIME = "quota.scheduling.koordinator.sh/runtime"


@pytest.fixture(autouse=True)
def built(mirror):
    scene.build(mirror)


def rows(client, query=""):
    return re.findall(r'<tr id="quota-([^"]+)"', client.get(f"{PAGES}/quotas/?{query}").text)


def every_read(name):
    job = PendingWorkload.objects.get(name="Job/train").pk
    tabs = [f"quotas/{name}/{tab}" for tab in ("", "runtime/", "pods/", "history/")]
    pages = ["quotas/", "quotas/?state=over", *tabs, "pending/", f"pending/{job}/"]
    lists = ["quota-tree/", "quotas/", "quota-defects/", "pods/", "pending/"]
    answers = [*lists, f"quotas/{name}/", f"quotas/{name}/derivation/", f"pending/{job}/"]
    return [f"{PAGES}/{path}" for path in pages] + [f"{API}/{path}" for path in answers]


def test_an_operator_follows_the_tree_to_a_waiting_job_and_its_remedy(stack, kube, visit, admin):
    scene.say_unschedulable(kube, "train-0", MARKUP)
    page = visit(admin)
    page.goto(f"{PAGES}/quotas/")
    expect(page.locator("#icicle")).to_contain_text("research")
    expect(page.locator("#quota-ledger .usage-bar b.max")).to_have_attribute("style", "--at:72.73%")
    assert_accessible(page)

    page.get_by_label("Children of finance").click()
    expect(page.locator("#quota-ledger")).to_have_count(0)
    kube.patch("ElasticQuota", "speech", {"spec": {"max": {"cpu": "123"}}}, "default")
    expect(page.locator("#quota-speech")).to_contain_text("123")
    expect(page.locator("#quota-ledger")).to_have_count(0)

    page.get_by_label("Filter quotas by name").fill("vis")
    expect(page.locator("#tree tbody th")).to_have_text(["research", "vision"])
    page.locator("#quota-vision").get_by_role("link", name="vision").click()
    expect(page.locator("#gpu-account")).to_contain_text("A100")
    assert_accessible(page)
    page.get_by_role("link", name="Why this runtime").click()
    expect(page.locator("#step-vision")).to_contain_text("gets its max")
    assert_accessible(page)
    page.get_by_role("link", name="Pending pods").click()
    expect(page.locator("#workloads")).to_contain_text(MARKUP)
    expect(page.locator("tr", has_text="Pod/render")).to_contain_text("Over budget")
    assert_accessible(page)
    page.locator("tr", has_text="Job/train").get_by_role("link", name="See why, and what to do").click()
    expect(page.locator("#workload")).to_contain_text("1 of 2 pods would fit")
    assert_accessible(page)
    page.get_by_role("link", name="Preview it in the editor").click()
    expect(page.locator('input[value="22"]')).to_be_visible()


def test_no_table_is_cut_off_at_1280_px_with_long_names(stack, kube, visit, admin):
    def amounts(cores):
        gpus = {scene.GPU: 8, "koordinator.sh/gpu-memory-ratio": 800}
        return {"cpu": cores, "memory": f"{cores}Gi", "kubernetes.io/batch-cpu": cores * 1000, **gpus}

    department, team = "machine-learning-platform-research-and-development-emea", "x" * 63
    annotations = {BUDGETS: '{"NVIDIA-A100-SXM4-80GB": 2}', RUNTIME: '{"cpu": "3"}'}
    kube.create(quota(department, is_parent=True, min=amounts(1500), max=amounts(3000)))
    kube.create(quota(team, parent=department, min=amounts(100), max=amounts(1200), annotations=annotations))
    kube.create(pod(f"{team}-0", quota=team, requests=amounts(1250), node="n1", preemptible=False))
    kube.create(pod(f"{team}-1", quota=team, requests=amounts(1250), owner=f"Job/{team}"))
    stack.settle()
    job = PendingWorkload.objects.get(quota=team)
    page = visit(admin, viewport={"width": 1280, "height": 800})
    tabs = [f"quotas/{team}/{tab}" for tab in ("", "runtime/", "pods/")]
    for path in ("quotas/", f"quotas/{department}/", *tabs, "pods/", "pending/", f"pending/{job.pk}/"):
        page.goto(f"{PAGES}/{path}")
        expect(page.locator("main")).to_contain_text(team)
        hidden = page.locator("html, .scroll").evaluate_all(
            "boxes => boxes.map(box => box.scrollWidth - box.clientWidth)"
        )
        assert not any(hidden), path


def test_a_pasted_manifest_is_checked_and_its_markup_stays_text(visit, admin):
    page = visit(admin)
    page.goto(f"{PAGES}/pending/")
    page.get_by_text("Would it start?").click()
    spec = {"parallelism": 3, "template": pod("p", quota="ledger", requests=1, spec=scene.KOORD)}
    job, odd = (json.dumps({"kind": "Job", "metadata": {"name": name}, "spec": spec}) for name in ("etl", MARKUP))
    for text, answer in ((odd, f"'{MARKUP}' is not a valid"), (job, "Raise the cpu max of ledger"), ("a: [", "line")):
        page.get_by_label("Manifest, as YAML").fill(text)
        page.get_by_role("button", name="Check").click()
        expect(page.locator("#checked")).to_contain_text(answer)
        expect(page.get_by_label("Manifest, as YAML")).to_have_value(text)

    page.route("**/pending/check/", lambda route: route.abort())
    page.get_by_role("button", name="Check").click()
    expect(page.locator("#checked")).to_have_text("The check failed. koordui is not responding.")
    visit.faults[:] = [fault for fault in visit.faults if not re.search("ERR_FAILED|htmx:", fault)]


def test_the_url_says_which_rows_of_the_tree_are_shown(admin):
    client = people.session(admin)
    assert rows(client) == ["finance", "ledger", "research", "speech", "vision"]
    assert rows(client, "expand=none&toggle=finance") == ["finance", "ledger", "research"]
    assert rows(client, "state=blocked") == ["research", "vision"]
    assert rows(client, "root=finance") == ["finance", "ledger"]
    assert rows(client, "search=nothing&resource=x&measure=x&page=x") == []
    assert "default/books" in client.get(f"{PAGES}/quotas/ledger/").text


def test_a_filter_shows_a_match_inside_a_collapsed_parent(admin):
    client = people.session(admin)
    for collapsed in ("expand=none", "toggle=research"):
        assert "vision" not in rows(client, collapsed)
        assert rows(client, f"{collapsed}&search=vis") == ["research", "vision"]
        assert rows(client, f"{collapsed}&state=blocked") == ["research", "vision"]


def test_the_tree_links_to_rebalancing_for_those_who_may_do_it(admin):
    def links(user, query=""):
        return re.findall(r'href="([^"]+/rebalance/)"', people.session(user).get(f"{PAGES}/quotas/?{query}").text)

    lead = people.user("dept-lead", "editor", quota="research")
    assert links(admin) == [f"{PAGES}/quotas/koordinator-root-quota/rebalance/"]
    assert "finance" in people.session(admin).get(links(admin)[0]).text
    assert links(lead) == links(people.user("viewer", "viewer")) == []
    assert links(lead, "root=research") == [f"{PAGES}/quotas/research/rebalance/"]


def test_badges_say_what_a_quota_borrows_and_mention_lending_only_when_asked(admin):
    def badges(path):
        return re.findall(r">((?:Lends|Borrows) [^<]+)</span>", people.session(admin).get(f"{PAGES}/{path}").text)

    assert badges("quotas/?root=research") == ["Borrows 10 cores"]
    assert badges("quotas/?search=speech&state=lending")[-1] == "Lends 10 cores"
    assert badges("quotas/speech/") == ["Lends CPU"]


@pytest.mark.parametrize("query", ["pending=false", "pending=true", "node=n1", "quota=ledger", "search=TRAIN"])
def test_the_pods_page_and_rest_filter_alike(admin, api, query):
    on_page = re.findall(r'<tr id="pod-default/([^"]+)"', people.session(admin).get(f"{PAGES}/pods/?{query}").text)
    assert on_page == [pod["name"] for pod in api.get(f"{API}/pods/?{query}").json()["results"]]
    assert 0 < len(on_page) < 7


def test_the_pending_page_and_rest_filter_alike(admin):
    def names(user, query):
        client = people.session(user)
        on_page = re.findall(r'<tr id="workload-(\d+)"', client.get(f"{PAGES}/pending/?{query}").text)
        results = client.get(f"{API}/pending/?{query}").json()["results"]
        assert set(map(int, on_page)) == {workload["id"] for workload in results}
        return [workload["name"] for workload in results]

    assert names(admin, "subtree=research") == names(admin, "quota=vision") == ["Job/train", "Pod/render"]
    assert names(admin, "quota=research") == names(admin, "namespace=elsewhere") == []
    assert names(admin, "search=VISION+job") == names(admin, "verdict=quota") == ["Job/train"]
    # The filter does not confirm a guess at a hidden ancestor.
    assert names(people.user("team-lead", "viewer", quota="vision"), "subtree=research") == []


def test_findings_count_each_trouble_and_link_to_it(mirror, cluster, admin):
    mirror.create(quota("garbled", min=900, max=900, annotations={BUDGETS: "{"}))
    mirror.create(pod("greedy", quota="garbled", requests=500))
    mirror.patch("ElasticQuota", "speech", {"metadata": {"annotations": {RUNTIME: '{"cpu": "3"}'}}}, "default")
    mirror.settle()
    assert "scheduler_differs" not in {finding.code for finding in findings(Access(admin), cluster)}
    Quota.objects.exclude(differs_since=None).update(differs_since=timezone.now() - timedelta(minutes=2))
    found = {finding.code: finding for finding in findings(Access(admin), cluster)}
    waiting = {"waiting_on_quota", "waiting_on_resources", "pods_never_fit"}
    assert found.keys() == {*waiting, "quota_defects", "over_runtime", "under_min", "scheduler_differs"}
    assert rows(people.session(admin), found["scheduler_differs"].url.split("?")[1]) == ["research", "speech"]
    assert found["quota_defects"].remedy == "Repair garbled"
    assert not any(finding.remedy for finding in findings(Access(people.user("viewer", "viewer")), cluster))

    mirror.patch("ElasticQuota", "speech", {"metadata": {"annotations": {RUNTIME: "{}"}}}, "default")
    mirror.settle()
    assert Quota.objects.get(name="speech").differs_since is None


def test_a_subtree_user_learns_nothing_of_other_quotas_or_of_the_cluster(mirror, cluster):
    cluster.update(overrides={"enableCheckParentQuota": True})
    mirror.patch("ElasticQuota", "research", {"spec": {"max": {"cpu": "19"}}}, "default")
    mirror.create(quota("team", parent="vision", max=scene.limits(500), namespaces=["shared"]))
    mirror.create(quota("audit", parent="finance", max=scene.limits(1), namespaces=["shared"]))
    scene.say_unschedulable(mirror, "train-0", "Insufficient quotas, quotaNameTopo: [research vision], runtime: cpu:19")
    mirror.settle()
    lead = people.user("dept-lead", "editor", quota="vision")
    client = people.session(lead)
    responses = [client.get(url) for url in (*every_read("vision"), f"{PAGES}/quotas/team/")]
    for cores in (5, 400):
        new = pod("new", quota="vision", requests=cores)
        responses.append(client.post(f"{API}/admission/", {"pod": new}, format="json"))
        responses.append(client.post(f"{PAGES}/pending/check/", {"manifest": json.dumps(new)}, format="multipart"))
    assert {response.status_code for response in responses} == {200}
    own_parent = r'"parent":"research"|<dt>Parent</dt><dd>\s*research|<ins>research'
    for text in (*(response.text for response in responses), repr(findings(Access(lead), cluster))):
        leak = re.search(
            rf"\b(research|speech|finance|ledger|books|stray|{scene.TOTAL} cores)\b|\"{scene.TOTAL}\"|by audit",
            re.sub(own_parent, "", text),
        )
        assert not leak, text[max(leak.start() - 200, 0) : leak.end() + 80]

    stray = PendingWorkload.objects.get(name="Pod/stray").pk
    for path in ("quotas/ledger/", "quotas/research/", f"pending/{stray}/"):
        assert client.get(f"{API}/{path}").status_code == client.get(f"{PAGES}/{path}").status_code == 404
    refused = client.post(f"{API}/admission/", {"pod": pod("new", quota="ledger", requests=1)}, format="json")
    assert (refused.status_code, "ledger" in refused.text) == (403, False)


def test_query_counts_do_not_grow_with_the_cluster(mirror, admin):
    def counts(client):
        found = {}
        for url in every_read("research"):
            with CaptureQueriesContext(connection) as queries:
                assert client.get(url).status_code == 200
            found[url] = len(queries)
        return found

    def grow(indexes):
        for index in indexes:
            mirror.create(quota(f"team-{index}", parent="research", max=1))
            mirror.create(pod(f"idle-{index}", quota=f"team-{index}", requests=2))
        mirror.settle()

    grow([0])
    clients = people.session(admin), people.session(people.user("dept-lead", "viewer", quota="research"))
    before = [counts(client) for client in clients]
    grow(range(1, 12))
    assert [counts(client) for client in clients] == before
