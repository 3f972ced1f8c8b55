from playwright.sync_api import expect

from koordui.core.resources import MID_CPU
from noderesources.models import NodeLabel
from tests import builders
from tests.browsing import assert_accessible
from tests.noderesources.machines import add_gpus, add_node, report, set_policy
from tests.people import PAGES

MARKUP = "<b>bold</b>%{x}"


def test_from_capacity_to_a_node_and_its_gpus(stack, kube, admin, visit):
    set_policy(kube, nodeConfigs=[{"name": MARKUP, "nodeSelector": {}, "cpuReclaimThresholdPercent": 70}])
    add_node(kube, "a", {"pool": "gpu"})
    add_node(kube, "b", {"pool": "plain"}, reclaimable="20")
    add_gpus(kube, "a", True, True, False)
    kube.create(builders.pod("web", node="a", requests={"cpu": 4, MID_CPU: "2k"}))
    stack.settle()

    page = visit(admin)
    page.goto(f"{PAGES}/nodes/")
    expect(page.locator("#heat-cells i")).to_have_count(2)
    page.get_by_label("Group by").select_option("pool")
    page.get_by_role("link", name="Mid CPU").click()
    expect(page.locator("#totals tbody tr").first).to_contain_text("12 cores")
    expect(page.locator("#capacity-chart .ytick")).to_have_count(2)
    page.locator("#nodes").get_by_role("link", name="Cores").first.click()
    expect(page.locator("#nodes tbody th a")).to_have_text(["b", "a"])
    assert_accessible(page)

    page.get_by_label("Label selector").fill("pool=gpu")
    expect(page.locator("#heat-cells i")).to_have_count(1)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    assert [line.split(",")[0] for line in download.value.path().read_text().splitlines()] == ["name", "a"]
    page.locator("#heat-cells i").click()

    expect(page.get_by_role("heading", level=1)).to_have_text("a")
    expect(page.locator("#stats")).to_contain_text("2 cards")
    expect(page.locator("#waterfalls")).to_contain_text(f"Safety margin of 30% rule 1 ({MARKUP})")
    expect(page.locator("#pods")).to_contain_text("Counted by request")
    assert_accessible(page)
    kube.patch_status("NodeMetric", "a", report("33"))
    expect(page.locator("#waterfalls header").first).to_contain_text("33 cores")

    page.get_by_role("link", name="GPUs").click()
    page.get_by_role("navigation", name="GPUs").get_by_role("link", name="Nodes").click()
    expect(page.locator(".gpu-cards li")).to_contain_text(["Free", "Free", "Unhealthy"])
    assert_accessible(page)


def test_markup_in_a_group_stays_text(stack, kube, cluster, admin, visit):
    add_node(kube, "a")
    stack.settle()
    # The API server would refuse such a label.
    NodeLabel.objects.create(cluster=cluster, node="a", key="pool", value=MARKUP)
    page = visit(admin)
    page.goto(f"{PAGES}/nodes/?group=pool")
    expect(page.locator("#capacity-chart .ytick")).to_have_text(MARKUP)
    expect(page.locator("#heat-cells span")).to_contain_text(MARKUP)


def test_the_usage_of_a_pod_that_is_gone_is_listed(stack, kube, admin, visit):
    set_policy(kube)
    add_node(kube, "a")
    gone = {"namespace": "default", "name": "gone", "podUsage": {"resources": {"cpu": "3", "memory": "5Gi"}}}
    kube.patch_status("NodeMetric", "a", report() | {"podsMetric": [gone]})
    stack.settle()

    page = visit(admin)
    page.goto(f"{PAGES}/nodes/a/")
    expect(page.locator('[id="pod-default/gone"] .num')).to_have_text(["3 cores", "5 GiB"])
