import gzip
import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from rest_framework.test import APIClient

from koordui.operating.metrics import FAMILIES
from tests import people
from tests.builders import pod, quota
from tests.noderesources.machines import MID_CPU, add_gpus, add_node, set_policy
from tests.stack import CLUSTER

PROMETHEUS = "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3"
ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


@pytest.fixture
def scene(mirror):
    set_policy(mirror)
    add_node(mirror, "a")
    add_gpus(mirror, "a", True, False)
    mirror.create(quota("dept", min=40, max=80, is_parent=True))
    mirror.create(quota("team", min=10, max={"cpu": 20, "memory": "1Gi"}, parent="dept"))
    mirror.create(quota("other", min=5, max=5))
    mirror.create(pod("running", requests="1500m", quota="team", node="a"))
    mirror.create(pod("waiting", requests=30, quota="team"))
    mirror.settle()


class Scrape:
    def __init__(self, client):
        response = client.get("/metrics", headers={"Accept": PROMETHEUS, "Accept-Encoding": "gzip"})
        assert response["Content-Type"].startswith("text/plain; version=0.0.4")
        self.text = gzip.decompress(response.content).decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        labels["cluster"] = CLUSTER
        (value,) = [s.value for s in self.samples if (s.name, s.labels) == (f"koordui_{name}", labels)]
        return value


def test_figures_are_in_the_units_of_kubernetes(scene, api):
    value = Scrape(api)
    figures = {
        name: value(f"quota_{name}", quota="team", resource="cpu") for name in ("min", "used", "request", "runtime")
    }
    assert figures == {"min": 10, "used": 1.5, "request": 31.5, "runtime": 20}
    assert value("quota_max", quota="team", resource="memory") == 2**30
    assert (
        value("quota_pending_pods", quota="dept")
        == value("quota_info", quota="team", parent="dept", is_parent="false")
        == 1
    )
    assert value("node_allocatable", node="a", resource="memory") == 124 * 2**30
    assert value("node_allocatable", node="a", resource=MID_CPU) == 12_000
    assert value("node_requested", node="a", resource="cpu") == 1.5
    assert value("node_used", node="a", resource="cpu") == 30
    assert value("node_unhealthy_gpus", node="a") == 1
    assert value("cluster_sync_age_seconds") < 15


def test_a_change_is_counted_in_the_queue_and_then_by_its_outcome(scene, stack, api, cluster):
    applied = Scrape(api)("changes_total", outcome="applied")
    assert api.patch(f"{people.API}/quotas/other/", {"min": {"cpu": 4}}).status_code == 200
    assert Scrape(api)("changes_total", outcome="applied") == applied + 1
    stack.stop("apply")
    assert api.patch(f"{people.API}/quotas/other/", {"min": {"cpu": 3}}).status_code == 202
    value = Scrape(api)
    assert value("queue_depth", queue="apply") == 1
    assert value("change_wait_seconds") > 0


def test_it_shows_only_what_the_user_may_see(scene):
    assert APIClient().get("/metrics", headers={"Accept": PROMETHEUS}).status_code == 401
    assert not Scrape(people.rest(people.user("outsider"))).samples
    narrow = Scrape(people.session(people.user("team-lead", "viewer", quota="team")))
    assert {sample.labels["quota"] for sample in narrow.samples if "quota" in sample.labels} == {"team"}
    others = {sample.name for sample in narrow.samples if "quota" not in sample.labels}
    about_pods = {"koordui_waiting_pods", "koordui_gated_pods", "koordui_gated_pod_wait_seconds"}
    assert others == {"koordui_cluster_synced", "koordui_cluster_sync_age_seconds", *about_pods}
    assert '"dept"' not in narrow.text


def documented_labels():
    """By metric, from the manual's table."""
    rows = re.findall(r"^\| (`koordui_[^|]*)\|([^|]*)\|", (ROOT / "docs/operating.md").read_text(), re.MULTILINE)
    return {
        name: {"cluster", *re.findall(r"`(\w+)`", labels)}
        for names, labels in rows
        for name in re.findall(r"`koordui_(\w+)`", names)
    }


def unknown_names(query, legend=""):
    """The metrics in a PromQL query that koordui lacks, and the labels that those metrics lack."""
    labels = documented_labels()
    selectors = re.findall(r"koordui_(\w+)(?:\{([^}]*)\})?", query)
    unknown = {name for name, _ in selectors if name not in FAMILIES}
    for name, matchers in selectors:
        unknown |= set(re.findall(r'(\w+)[=!~]+"', matchers)) - labels.get(name, set())
    grouped = re.findall(r"\b(?:by|on|without|ignoring) \(([^)]*)\)|^label_values\(.*, (\w+)\)$", query)
    used = {*re.findall(r"\w+", " ".join(map("".join, grouped))), *re.findall(r"\{\{(\w+)\}\}", legend)}
    return unknown | used.difference(*(labels.get(name, ()) for name, _ in selectors))


def test_the_manual_lists_every_metric_with_its_labels(scene, api):
    labels = documented_labels()
    assert set(re.findall(r"`koordui_(\w+)`", (ROOT / "docs/operating.md").read_text())) == FAMILIES.keys()
    assert labels.keys() == FAMILIES.keys()
    for sample in Scrape(api).samples:
        assert sample.labels.keys() == labels[sample.name.removeprefix("koordui_")], sample.name


def test_the_check_of_queries_finds_wrong_names():
    query = 'sum by (team) (koordui_quota_min{node="a"}) / koordui_quota_mim'
    assert unknown_names(query, "{{model}}") == {"team", "node", "quota_mim", "model"}


def test_the_example_alerts_name_real_metrics_and_labels():
    groups = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
    queries = [rule["expr"] for group in groups for rule in group["rules"]]
    assert queries
    assert {query: names for query in queries if (names := unknown_names(query))} == {}


def test_the_dashboard_names_real_metrics_labels_and_variables():
    variables = DASHBOARD["templating"]["list"]
    queries = [(target["expr"], target.get("legendFormat", "")) for target in TARGETS]
    queries += [(variable["query"], "") for variable in variables if variable["type"] == "query"]
    assert all("koordui_" in query for query, _ in queries)
    assert {query: names for query, legend in queries if (names := unknown_names(query, legend))} == {}
    used = set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(DASHBOARD)))
    assert used == {variable["name"] for variable in variables} == {"datasource", "cluster", "quota", "resource"}


def test_the_dashboard_reads_one_cluster_and_never_the_past_of_all_quotas():
    for target in TARGETS:
        for name, matchers in re.findall(r"koordui_(\w+)(\{[^}]*\})?", target["expr"]):
            assert 'cluster="$cluster"' in matchers, target
            assert target["instant"] or not name.startswith("quota_") or 'quota="$quota"' in matchers, target
