"""The pages, REST and control mode on a cluster that runs an older or an unknown release of Koordinator."""

import json

from playwright.sync_api import expect

from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core.configmaps import SLO_CONFIG
from koordui.overview.forms import SettingsForm
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from noderesources.engine.names import GPU_CORE, GPU_SHARED, RDMA
from tests import people
from tests.browsing import assert_accessible
from tests.noderesources.machines import BATCH_CPU, GPU, add_gpus, add_node, offered, set_mode, set_policy
from tests.people import API, PAGES
from tests.stack import eventually


def run_release(cluster, version):
    cluster.update(overrides={"managerVersion": version})
    enqueue(cluster, EVERYTHING)


def test_rest_follows_the_managers_release(mirror, cluster, api):
    set_policy(mirror, batchCPUThresholdPercent=10)
    add_node(mirror, "a")
    for version, batch in (("v1.7", "10k"), ("v1.6", "57k")):
        run_release(cluster, version)
        mirror.settle()
        assert api.get(f"{API}/nodes/a/").json()["resources"][BATCH_CPU] == batch

    colocation = api.get(f"{API}/node-policies/").json()["results"][0]
    assert {"midUnallocatedPercent", "batchCPUThresholdPercent"} & {*colocation["settings"]} == {
        "midUnallocatedPercent"
    }
    assert colocation["ineffective"] == [
        "Koordinator v1.6 ignores batchCPUThresholdPercent, which was introduced in v1.7."
    ]
    url = f"{API}/node-policies/colocation/"
    for added, code in (
        ({"midReclaimMode": "static"}, "unsupported_setting"),
        ({"cpuReclaimThresholdPercent": 0}, "out_of_range"),
    ):
        refusal = api.put(f"{url}?dry_run=true", api.get(url).json() | added).json()
        assert [error["code"] for error in refusal["errors"]] == [code]


def test_only_an_unknown_release_is_called_approximate(mirror, cluster, admin):
    set_policy(mirror)
    add_node(mirror, "a")
    session = people.session(admin)
    for version, approximate in (("v1.4", True), ("v1.5", False), ("v1.9", True)):
        run_release(cluster, version)
        mirror.settle()
        for path in ("", "nodes/", "nodes/a/", "policies/", "policies/colocation/"):
            assert ("only approximate" in session.get(f"{PAGES}/{path}").text) == approximate, (version, path)


def test_the_settings_page_shows_the_releases_default_of_a_gate(cluster):
    for version, default in (("v1.6", "true"), ("v1.7", "false")):
        cluster.update(detected={"version": version})
        rows = {row["field"].name: row["value"] for row in SettingsForm(cluster).option_rows()}
        assert rows["EnableSyncGPUSharedResource"] == default


def test_control_mode_writes_as_the_release_does(stack, kube, cluster):
    run_release(cluster, "v1.5")
    set_policy(kube, midCPUThresholdPercent=10, midUnallocatedPercent=50)
    add_node(kube, "a", offers={RDMA: 200, GPU_CORE: 100})
    add_gpus(kube, "a", False)
    add_node(kube, "b")
    add_gpus(kube, "b", True)
    stack.settle()
    set_mode(cluster, "control")
    eventually(lambda: offered(kube, "a") == offered(kube, "b") == "9800")
    assert [offered(kube, "a", name) for name in (GPU, GPU_CORE, RDMA)] == ["0", "100", "200"]
    assert offered(kube, "b", GPU_SHARED) is None

    # A patch removes only what the mirror shows, so without this wait the removal can take a second patch.
    stack.settle()
    run_release(cluster, "v1.6")
    eventually(lambda: offered(kube, "a") == offered(kube, "b") == "58500")
    assert [offered(kube, "a", name) for name in (GPU, GPU_CORE, RDMA)] == [None] * 3
    assert offered(kube, "b", GPU_SHARED) == "100"


def test_the_editor_offers_what_the_release_reads_and_keeps_the_rest(visit, admin, stack, kube, cluster):
    run_release(cluster, "v1.5")
    set_policy(kube, batchCPUThresholdPercent=10)
    add_node(kube, "a")
    stack.settle()
    page = visit(admin)
    page.goto(f"{PAGES}/policies/amplification/")
    expect(page.get_by_text("This cluster cannot use this policy.")).to_be_visible()
    expect(page.locator("form[data-editor]")).to_have_count(0)

    page.goto(f"{PAGES}/policies/colocation/")
    for label in ("Batch CPU cap (%)", "Mid mode", "Unallocated share (%)", "Static mid CPU (%)"):
        expect(page.get_by_label(label)).to_have_count(0)
    expect(page.locator("#draft")).to_contain_text("which was introduced in v1.7. It stays in the document")
    expect(page.get_by_role("button", name="Rename it")).to_have_count(0)
    assert_accessible(page)
    threshold = page.get_by_label("CPU reclaim threshold (%)")
    threshold.fill("0")
    expect(page.locator("#draft")).to_contain_text("must be above 0, not 0")
    threshold.fill("70")
    expect(page.locator("#draft")).not_to_contain_text("must be above 0, not 0")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_text("Saved and applied")).to_be_visible()
    stored = kube.get("ConfigMap", SLO_CONFIG, KOORDINATOR_NAMESPACE)["data"]["colocation-config"]
    assert json.loads(stored) == {"enable": True, "batchCPUThresholdPercent": 10, "cpuReclaimThresholdPercent": 70}
