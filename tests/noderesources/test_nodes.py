import csv
import io

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from koordui.accounts.access import Access
from noderesources import snapshot
from noderesources.findings import findings
from noderesources.models import ClusterCapacity, Node, NodeLabel, NodePolicy
from tests import builders, people
from tests.noderesources.machines import GPU, MID_CPU, add_gpus, add_node, offered, set_mode, set_policy
from tests.people import API, PAGES
from tests.stack import eventually

ENDPOINTS = ["nodes/", "nodes/a/", "nodes.csv", "capacity/?group=pool", "gpus/", "gpu-models/"]
PAGE_PATHS = ["nodes/", "nodes/?group=pool&selector=pool", "nodes/a/", "gpus/"]


@pytest.fixture
def fleet(mirror):
    set_policy(mirror)
    add_node(mirror, "a", {"pool": "gpu"})
    add_gpus(mirror, "a", True, True, False)
    add_node(mirror, "b", {"pool": "GPU"}, reclaimable="20")
    add_node(mirror, "c", age=3600)
    mirror.create(builders.pod("web", node="a", requests={"cpu": 4, "nvidia.com/gpu": 1}))
    mirror.settle()


def names(api, query):
    return [node["name"] for node in api.get(f"{API}/nodes/?{query}").json()["results"]]


def test_nodes_are_filtered_and_sorted(fleet, api):
    first = api.get(f"{API}/nodes/").json()["results"][0]
    assert (first["resources"][MID_CPU], first["resources"][GPU]) == ("12k", "200")
    assert (first["allocatable"], first["amplification"]) == ({"cpu": "98", "memory": "124Gi"}, {})
    expected = {
        "ordering=-mid_cpu": ["b", "a", "c"],
        "ordering=-mid_cpu&limit=1&offset=1": ["a"],
        "state=degraded": ["c"],
        "search=B": ["b"],
        "selector=pool=gpu": ["a"],
        "selector=pool!=gpu": ["b", "c"],
        "selector=pool in (gpu, GPU), kubernetes.io/hostname notin (a)": ["b"],
        "selector=!pool": ["c"],
        "agrees=true": ["c"],
        "disagrees=colocation": ["a", "b"],
        "condition=gpu_unhealthy": ["a"],
    }
    assert {query: names(api, query) for query in expected} == expected


def test_bad_filters_are_refused_with_their_field(fleet, api, admin):
    for query in ("selector=pool>3", "selector=a=b c", "state=asleep", "agrees=maybe", "group=a b"):
        response = api.get(f"{API}/capacity/?{query}")
        assert (response.status_code, response.json()["errors"][0]["field"]) == (400, query.partition("=")[0])
    assert (
        "is not a label selector. Write one such as pool=gpu"
        in people.session(admin).get(f"{PAGES}/nodes/?selector=a b").text
    )
    assert api.get(f"{API}/nodes/nowhere/").status_code == 404


def test_the_detail_explains_each_value(fleet, api):
    node = api.get(f"{API}/nodes/a/").json()
    batch = node["derivation"]["waterfalls"][2]
    assert [step["amount"] for step in batch["steps"]] == ["100k", "-40k", "-3k", "-4k", "53k"]
    assert node["derivation"]["without_metrics"] == {"default/web": {"cpu": "4", "memory": "0"}}
    assert {"name": MID_CPU, "stored": None, "expected": "12k"} in node["differences"]
    assert [card["healthy"] for card in node["gpus"]["cards"]] == [True, True, False]


def test_capacity_gpus_and_csv_add_up(fleet, api, cluster):
    (whole,) = api.get(f"{API}/capacity/").json()["results"]
    assert (whole["nodes"], whole["degraded"], whole["used"]["cpu"]) == (3, 1, "60")
    assert (whole["physical"][GPU], whole["allocatable"][GPU], whole["requested"][GPU]) == ("300", "200", "100")
    assert ClusterCapacity.objects.totals(cluster).allocatable[MID_CPU] == 32_000 * 10**9
    groups = api.get(f"{API}/capacity/?group=pool").json()["results"]
    assert {g["value"]: g["allocatable"][MID_CPU] for g in groups} == {"gpu": "12k", "GPU": "20k", None: "0"}

    (model,) = api.get(f"{API}/gpu-models/").json()["results"]
    assert (model["model"], model["cards"], model["healthy"], model["memory"]) == ("A100", 3, 2, "240Gi")
    (inventory,) = api.get(f"{API}/gpus/").json()["results"]
    assert "gpu_resource_differs" in {problem["code"] for problem in inventory["disagreements"]}

    export = api.get(f"{API}/nodes.csv?state=active&ordering=-name", headers={"Accept": "text/csv"})
    rows = csv.DictReader(io.StringIO(export.getvalue().decode()))
    assert [(row["name"], row["mid_cpu_cores"]) for row in rows] == [("b", "20.0"), ("a", "12.0")]


def test_the_csv_has_the_label_that_it_is_grouped_by(fleet, mirror, api):
    def column(query, heading):
        export = api.get(f"{API}/nodes.csv?{query}").getvalue().decode()
        return {row["name"]: row[heading] for row in csv.DictReader(io.StringIO(export))}

    plain, grouped = (
        api.get(f"{API}/nodes.csv?{query}").getvalue().decode().splitlines()[0] for query in ("", "group=pool")
    )
    assert grouped == f"{plain},pool"
    assert column("group=pool", "pool") == {"a": "gpu", "b": "GPU", "c": ""}
    mirror.patch("Node", "a", {"metadata": {"labels": {"state": "new"}}})
    mirror.settle()
    assert column("group=state&search=a", "label:state") == {"a": "new"}
    assert column("group=state&search=a", "state") == {"a": "active"}
    assert api.get(f"{API}/nodes.csv?group=a b").status_code == 400


def test_a_page_refuses_the_group_that_rest_refuses_and_links_to_each_group(fleet, admin):
    client = people.session(admin)
    assert "is not a valid label key" in client.get(f"{PAGES}/nodes/?group=a b").text
    page = client.get(f"{PAGES}/nodes/?group=pool&selector=pool&gpu_model=A100&page=2&measure=unknown").text
    assert 'href="?selector=pool%2Cpool%3Dgpu&amp;gpu_model=A100&amp;measure=unknown"' in page
    assert 'href="?group=pool&amp;selector=pool&amp;measure=unknown" aria-label="Remove the filter GPU model' in page


def test_rows_follow_labels_pods_and_deletions(fleet, mirror, api):
    mirror.patch("Node", "b", {"metadata": {"labels": {"pool": "gpu"}}})
    mirror.delete("Pod", "web", "default")
    mirror.delete("Node", "c")
    mirror.settle()
    assert names(api, "selector=pool=gpu") == ["a", "b"]
    assert list(Node.objects.order_by("name").values_list("name", "batch_cpu")) == [("a", 57), ("b", 57)]
    assert not NodeLabel.objects.filter(node="c").exists()


def test_a_malformed_policy_leaves_the_last_good_one_in_force(fleet, mirror, cluster):
    set_policy(mirror, midUnallocatedPercent=50)
    mirror.settle()
    set_policy(mirror, text='{"enable": "yes"}')
    mirror.settle()
    policy = NodePolicy.objects.get(kind="colocation")
    assert ("enable" in policy.error, policy.nodes, policy.agreeing) == (True, 3, 1)
    assert snapshot.policies(cluster).colocation.values["midUnallocatedPercent"] == 50
    assert Node.objects.get(name="b").mid_cpu == 68.5


def test_a_policy_put_over_rest_reaches_the_node(fleet, kube, cluster, api):
    set_mode(cluster, "control")
    eventually(lambda: offered(kube, "a") == "12k")
    response = api.put(f"{API}/node-policies/colocation/", {"enable": True, "midUnallocatedPercent": 10})
    assert response.status_code == 200
    assert api.get(f"{API}/nodes/a/").json()["resources"][MID_CPU] == "21300"
    eventually(lambda: offered(kube, "a") == "21300")


def test_findings_name_each_problem_for_those_who_may_see_nodes(fleet, mirror, cluster, admin):
    set_policy(mirror, "amplification", resourceAmplificationRatio={"cpu": 2})
    set_policy(mirror, "cpu-normalization", text="{")
    mirror.settle()
    found = {finding.code: finding for finding in findings(Access(admin), cluster)}
    assert {code: finding.count for code, finding in found.items()} == {
        "gpu_unhealthy": 1,
        "node_degraded": 1,
        "gpu_disagrees": 1,
        "webhook_off": 3,
        "policy_not_in_effect": 2,
        "policy_malformed": 1,
    }
    assert all(people.session(admin).get(finding.url).status_code == 200 for finding in found.values())
    assert not any(finding.remedy for finding in findings(Access(people.user("viewer", "viewer")), cluster))
    assert findings(Access(people.user("dept-lead", "admin", quota="dept")), cluster) == []


def test_everything_needs_a_role_on_the_whole_cluster(fleet):
    for user, status in ((people.user("viewer", "viewer"), 200), (people.user("lead", "admin", quota="dept"), 403)):
        client = people.session(user)
        paths = [f"{API}/{path}" for path in ENDPOINTS] + [f"{PAGES}/{path}" for path in PAGE_PATHS]
        assert {path: client.get(path).status_code for path in paths} == dict.fromkeys(paths, status)


def test_query_counts_do_not_grow_with_the_cluster(fleet, mirror, admin):
    client = people.session(admin)

    def count(path):
        with CaptureQueriesContext(connection) as queries:
            client.get(path).getvalue()
        return len(queries)

    paths = [f"{API}/{path}" for path in ENDPOINTS] + [f"{PAGES}/{path}" for path in PAGE_PATHS]
    before = list(map(count, paths))
    for index in range(8):
        add_node(mirror, f"n{index}", {"pool": f"p{index}"})
        add_gpus(mirror, f"n{index}", True, model=f"M{index}")
        mirror.create(builders.pod(f"p{index}", node="a", requests=1))
    mirror.settle()
    assert list(map(count, paths)) == before


def test_the_node_page_explains_an_unknown_version_a_dead_webhook_and_degradation(fleet, mirror, cluster, admin):
    cluster.update(overrides={"version": "v1.9"})
    set_policy(mirror, "amplification", resourceAmplificationRatio={"cpu": 2})
    mirror.settle()
    page = people.session(admin).get(f"{PAGES}/nodes/c/").text
    for words in (
        "v1.9 is newer than any release that koordui knows",
        "The Node webhook is off",
        "more than 15 minutes old",
    ):
        assert words in page
