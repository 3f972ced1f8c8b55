"""Eviction, pinned cores and GPU health reach the pages, the overview and REST."""

import json

from playwright.sync_api import expect

from koordui.core.configmaps import SLO_CONFIG
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from noderesources.engine.eviction import THRESHOLD_KEY
from noderesources.engine.names import RESOURCE_STATUS
from noderesources.models import Node
from tests import builders
from tests.browsing import assert_accessible
from tests.noderesources.machines import add_node, set_policy
from tests.people import API, PAGES


def set_thresholds(kube, text):
    kube.patch("ConfigMap", SLO_CONFIG, {"data": {THRESHOLD_KEY: text}}, KOORDINATOR_NAMESPACE)


def test_eviction_pinned_cores_and_the_cause_of_an_unhealthy_card(stack, kube, api, admin, visit):
    set_policy(kube)
    set_policy(kube, "amplification", resourceAmplificationRatio={"cpu": 1.5})
    add_node(kube, "a", {"pool": "tight"})
    add_node(kube, "b")
    kube.create(builders.pod("db", node="a", requests=2, annotations={RESOURCE_STATUS: '{"cpuset": "4-5"}'}))
    cause = {"reason": "Xid48", "message": "<b>ECC</b> error. " + "The card needs a reset. " * 50}
    condition = {"type": "Healthy", "status": "False", "lastTransitionTime": "2027-01-01T00:00:00Z", **cause}
    resources = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory": "80Gi"}
    cards = [{"type": "gpu", "minor": minor, "health": minor != 1, "resources": resources} for minor in range(4)]
    cards[1]["conditions"] = [condition]
    kube.create(manifest("Device", "a", spec={"devices": cards}))
    stack.settle()
    rule = {"nodeSelector": {"matchLabels": {"pool": "tight"}}, "enable": True, "memoryEvictThresholdPercent": 35}
    set_thresholds(kube, json.dumps({"nodeStrategies": [rule]}))
    stack.settle()

    (listed,) = api.get(f"{API}/nodes/?condition=at_eviction_threshold").json()["results"]
    node = api.get(f"{API}/nodes/a/").json()
    assert listed["eviction"] == node["eviction"]
    assert [node["eviction"][key] for key in ("used_percent", "threshold_percent", "layer")] == [39, 35, "rule 1"]
    assert node["derivation"]["pinned_pods"] == {"default/db": {"cpu": "2", "amplified": "3"}}
    card = node["gpus"]["cards"][1]
    assert (card["reason"], card["message"]) == ("Xid48", cause["message"][:255] + "…")

    page = visit(admin)
    page.goto(f"{PAGES}/")
    expect(page.locator("main")).to_contain_text("1 node has reached the memory eviction threshold")
    page.goto(f"{PAGES}/nodes/a/")
    expect(page.locator("#eviction")).to_contain_text("Memory usage is 39% of capacity")
    expect(page.locator("#pods tbody th")).to_contain_text("Pinned, so it takes 3 cores")
    expect(page.locator("#gpus .bad")).to_contain_text("Xid48: <b>ECC</b> error.")
    assert_accessible(page)
    page.get_by_role("link", name="GPUs").click()
    page.get_by_role("navigation", name="GPUs").get_by_role("link", name="Nodes").click()
    expect(page.locator("#cards .gpu-cards .bad")).to_contain_text("Xid48: <b>ECC</b> error.")

    # With colocation off no node degrades, yet the timer has to take the flag down when the metrics grow old.
    set_policy(kube, enable=False)
    stack.settle()
    assert list(Node.objects.filter(degrades_at__isnull=False).values_list("name", flat=True)) == ["a"]

    set_thresholds(kube, "{")
    stack.settle()
    node = api.get(f"{API}/nodes/a/").json()
    assert node["eviction"] is None
    assert "cannot tell when koordlet evicts" in node["derivation"]["notes"][-1]
    assert api.get(f"{API}/nodes/?condition=at_eviction_threshold").json()["results"] == []
