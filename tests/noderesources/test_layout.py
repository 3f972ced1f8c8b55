"""At 1280 px, with long names, nothing on the node and policy pages is cut off."""

import pytest
from playwright.sync_api import expect

from koordui.sandbox.resources import manifest
from noderesources.engine.records import CPU_BASIC_INFO
from tests import builders
from tests.noderesources.machines import BATCH_CPU, add_gpus, add_node, set_policy
from tests.people import API, PAGES

NODE = "ip-10-142-217-203.ap-southeast-2.compute.internal.gputraining"
STALE_NODE = "gkeproductioneuropewest4generalpurposehighmemory5f8c2a1b9xkq"
LABEL = "node.platform.example.com/capacity-reservation-pool"
POOL = "gpu-training-a100-80gb-reserved-until-the-end-of-next-quarter"
CPU_MODEL = "Intel(R) Xeon(R) Platinum 8269CY CPU @ 2.50GHz"

FIND_CLIPPED = """() => {
  const boxes = [...document.querySelectorAll("html, main :is(.card, .scroll, h1, h2, h3, th, legend, .cells span)")];
  return boxes.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.outerHTML.slice(0, 120));
}"""


@pytest.fixture
def long_names(stack, kube):
    rule = {"name": POOL, "nodeSelector": {"matchLabels": {LABEL: POOL}}}
    set_policy(kube, nodeConfigs=[rule | {"cpuReclaimThresholdPercent": 70}])
    set_policy(kube, "amplification", nodeConfigs=[rule | {"resourceAmplificationRatio": {"cpu": 1.2}}])
    set_policy(kube, "cpu-normalization", ratioModel={CPU_MODEL: {"baseRatio": 1.5}})
    add_node(kube, NODE, {LABEL: POOL})
    add_node(kube, STALE_NODE, offers={BATCH_CPU: "57k"}, age=3600)
    add_gpus(kube, NODE, True, True, False, model="NVIDIA-A100-SXM4-80GB-MIG-7g.80gb-SHARED-with-a-long-suffix")
    cpu_info = {CPU_BASIC_INFO: f'{{"cpuModel": "{CPU_MODEL}"}}'}
    kube.create(manifest("NodeResourceTopology", NODE, annotations=cpu_info, zones=[]))
    large = {"memory": "2047.5Gi"}
    kube.patch_status("Node", STALE_NODE, {"capacity": large, "allocatable": large})
    taints = [{"key": LABEL, "value": POOL, "effect": "NoSchedule"}]
    kube.patch("Node", NODE, {"spec": {"unschedulable": True, "taints": taints}})
    kube.create(builders.pod(f"{STALE_NODE}-worker-0", node=NODE, requests={"cpu": 4, "nvidia.com/gpu": 1}))
    kube.create(builders.pod("job", node=STALE_NODE, requests={BATCH_CPU: "8k"}, priority_class="koord-batch"))
    stack.settle()


def pages(page):
    """Open each page in turn, and each editor again with a preview."""
    paths = ["nodes/", f"nodes/?group={LABEL}", f"nodes/{NODE}/", f"nodes/{STALE_NODE}/", "gpus/", "policies/"]
    for path in [*paths, "policies/amplification/", "policies/colocation/history/"]:
        page.goto(f"{PAGES}/{path}")
        yield path
    for kind, label, value in (("colocation", "Unallocated share", "20"), ("cpu-normalization", "Base", "2")):
        page.goto(f"{PAGES}/policies/{kind}/")
        page.get_by_label(label).fill(value)
        expect(page.locator("#policy-preview")).to_contain_text(NODE)
        yield f"the preview of {kind}"
    page.get_by_role("button", name="JSON").click()
    expect(page.locator(".gutter")).to_be_visible()
    yield "the JSON view"


def test_no_table_or_heading_is_cut_off(long_names, admin, visit):
    page = visit(admin, viewport={"width": 1280, "height": 900})
    assert {name: clipped for name in pages(page) if (clipped := page.evaluate(FIND_CLIPPED))} == {}


def test_the_node_page_and_rest_explain_the_ratio_the_taints_and_stale_metrics(long_names, api, admin, visit):
    page = visit(admin)
    page.goto(f"{PAGES}/nodes/{NODE}/")
    expect(page.locator("#amplification")).to_contain_text("Normalization 1.50 × amplification 1.20 = 1.80")
    expect(page.locator("#scheduling")).to_contain_text("This node is cordoned")
    expect(page.locator("#scheduling")).to_contain_text(f"{LABEL}={POOL}:NoSchedule")
    expect(page.locator("#gpus .bad")).to_contain_text("The Device does not say why it is unhealthy")
    page.goto(f"{PAGES}/nodes/{STALE_NODE}/")
    batch = page.locator("#stale-metrics").get_by_role("row", name="Batch CPU").get_by_role("cell")
    expect(batch).to_have_text(["57 cores", "57 cores", "8 cores"])

    node = api.get(f"{API}/nodes/{NODE}/").json()
    assert {"key": LABEL, "value": POOL, "effect": "NoSchedule"} in node["taints"]
    assert "1.50 × amplification 1.20 = 1.80" in node["derivation"]["cpu_ratio_explanation"]
    cost = api.get(f"{API}/nodes/{STALE_NODE}/").json()["derivation"]["stale_metrics_cost"]
    assert {"resource": BATCH_CPU, "if_fresh": "57k", "offered": "57k", "requested": "8k"} in cost


def test_badges_and_inputs_line_up(long_names, admin, visit):
    page = visit(admin, viewport={"width": 1280, "height": 900})
    page.goto(f"{PAGES}/nodes/")
    assert len({badge.bounding_box()["x"] for badge in page.locator("#nodes .badge").all()}) == 1
    page.goto(f"{PAGES}/policies/colocation/")
    page.locator("[for=f0-memoryReclaimThresholdPercent]").evaluate("label => label.append(' that wraps to two lines')")
    inputs = [page.locator(f"#f0-{resource}ReclaimThresholdPercent") for resource in ("cpu", "memory")]
    assert len({field.bounding_box()["y"] for field in inputs}) == 1
