"""The upgrade preview, on its page, over REST and in ``evaluate``."""

import json
from datetime import UTC, datetime

import pytest
import yaml
from playwright.sync_api import expect

from koordui.cli import main
from koordui.cluster.models import ReconcilerStatus
from koordui.core.capabilities import Capability
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from tests import builders
from tests.browsing import assert_accessible
from tests.builders import node, quota
from tests.people import API, PAGES, session

GPU, BATCH_CPU = "nvidia.com/gpu", "kubernetes.io/batch-cpu"


def pod(name, spec=None, **options):
    return builders.pod(name, spec={"schedulerName": "koord-scheduler"} | (spec or {}), **options)


def metric(name, cpu):
    usage = {"nodeUsage": {"resources": {"cpu": str(cpu), "memory": "1Gi"}}}
    status = {"updateTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "nodeMetric": usage}
    return manifest("NodeMetric", name, status=status)


def colocation(**settings):
    return manifest(
        "ConfigMap",
        "slo-controller-config",
        KOORDINATOR_NAMESPACE,
        data={"colocation-config": json.dumps({"enable": True, **settings})},
    )


def objects():
    """A cluster in which each part of the preview has something to show between v1.5 and v1.8."""
    return [
        node("n1", allocatable={"cpu": 100, "memory": "100Gi", "pods": 110, GPU: 8, BATCH_CPU: 60_000}),
        metric("n1", 1),
        colocation(batchCPUThresholdPercent=10),
        quota("batch", max={BATCH_CPU: 90_000}),
        pod("etl", quota="batch", requests={BATCH_CPU: 30_000}, node="n1"),
        quota("gpus", max={"cpu": 10, GPU: 1}),
        pod("training", quota="gpus", requests={GPU: 2}, node="n1"),
        pod("notebook", quota="gpus", requests=1),
        quota("cpus", max=10),
        pod("render", quota="cpus", requests={GPU: 1}),
        pod("pod-level", {"resources": {"requests": {"cpu": "6"}}}, quota="cpus", requests=1, node="n1"),
        quota("dept", is_parent=True, max=10),
        quota("team", parent="dept", min=0, max=10),
    ]


def load(mirror, api, manifests, **overrides):
    for item in manifests:
        mirror.create({key: value for key, value in item.items() if key != "status" or item["kind"] != "NodeMetric"})
        if item["kind"] == "NodeMetric":
            mirror.patch_status("NodeMetric", item["metadata"]["name"], item["status"])
    assert api.patch(f"{API}/", {"overrides": overrides}).status_code == 200
    mirror.settle()


def preview(api, query=""):
    response = api.get(f"{API}/upgrade/{query}")
    assert response.status_code == 200, response.content
    return response.json()


def places(problems):
    return [(problem["code"], problem["object"]) for problem in problems]


def pods(workloads):
    return [key for workload in workloads for key in workload["pods"]]


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(manifests, *options):
        (tmp_path / "state.yaml").write_text(yaml.dump_all(manifests))
        status = main(["evaluate", str(tmp_path / "state.yaml"), *options])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "json" in options else " ".join((printed.out + printed.err).split())

    return run


def test_rest_shows_each_effect_of_an_upgrade(mirror, api):
    load(mirror, api, objects(), version="v1.5", EnableQuotaAdmission=True)
    found = preview(api)
    release, quotas = found["release"], found["quotas"]
    assert (release["scheduler_version"], release["to"]) == ("v1.5", "v1.8")
    assert (found["nodes"]["after"][BATCH_CPU], found["nodes"]["short"]) == ("10k", 1)
    assert places(found["harms"]) == [("below_requested", "n1"), ("under_use", "batch")]
    assert places(release["policies"]) == [("setting_read", "colocation")]
    assert places(release["refused_edits"]) == [("min_keys_differ", "dept"), ("min_keys_differ", "team")]
    assert [option["name"] for option in release["options"]] == [
        "disableDefaultQuotaPreemption",
        "EnableQuotaAdmission",
    ]
    assert "is set to on" in release["options"][1]["message"]
    runtimes = {one["name"]: [one[side]["runtime"] for side in ("before", "after")] for one in quotas["quotas"]}
    assert [side["cpu"] for side in runtimes["cpus"]] == ["1", "6"]
    assert (pods(quotas["started"]), pods(quotas["stalled"])) == (["default/render"], ["default/notebook"])
    assert {"release": "v1.7", "message": Capability.BATCH_CAP.description} in release["behaviours"]

    nearer = preview(api, "?to=v1.6")
    assert (nearer["harms"], nearer["release"]["policies"]) == ([], [])
    assert {change["release"] for change in nearer["release"]["behaviours"]} == {"v1.6"}


@pytest.mark.parametrize(
    ("scheduler", "manager", "listed", "left_out"),
    [
        ("v1.7", "v1.6", Capability.GPU_SHARED_BY_DEFAULT.ending, Capability.JOB_PREEMPTION.description),
        ("v1.6", "v1.7", Capability.JOB_PREEMPTION.description, Capability.STRICT_MAX.description),
    ],
)
def test_what_a_program_does_already_is_not_a_change(mirror, api, scheduler, manager, listed, left_out):
    load(mirror, api, [], version=scheduler, managerVersion=manager)
    messages = [change["message"] for change in preview(api)["release"]["behaviours"]]
    assert (listed in messages, left_out in messages) == (True, False)


def test_the_preview_says_what_koordui_computes_after_the_upgrade(mirror, api):
    load(mirror, api, [item for item in objects() if item["kind"] != "ConfigMap"], version="v1.5")
    changes = preview(api)["quotas"]["quotas"]
    load(mirror, api, [], version="v1.8")
    assert changes
    for change in changes:
        actual = api.get(f"{API}/quotas/{change['name']}/").json()
        for field in ("runtime", "used"):
            assert {name: amount for name, amount in change["after"][field].items() if amount != "0"} == {
                name: amount for name, amount in actual[field].items() if amount != "0"
            }
    same = preview(api)
    assert (same["quotas"]["quotas"], same["nodes"]["changed"], same["release"]["behaviours"]) == ([], 0, [])


@pytest.mark.parametrize(
    ("version", "running", "waiting", "usage"),
    [
        ("v1.5", {}, {"requests": 4}, 5),
        ("v1.7", {"spec": {"resources": {"requests": {"cpu": "9"}}}}, {"requests": 2}, None),
    ],
    ids=["the load filter estimates new pods", "a running pod's pod-level request counts"],
)
def test_a_pod_can_stall_on_what_the_newer_scheduler_sees_on_a_node(mirror, api, version, running, waiting, usage):
    machine = node("n1", allocatable={"cpu": 10, "memory": "100Gi", "pods": 110})
    manifests = [machine, pod("running", requests="100m", node="n1", **running), pod("waiting", **waiting)]
    load(mirror, api, manifests + ([metric("n1", usage)] if usage else []), version=version)
    assert pods(preview(api)["quotas"]["stalled"]) == ["default/waiting"]


def test_an_unknown_or_older_release_is_refused(mirror, api, admin):
    load(mirror, api, [], version="v1.7")
    for version, words in ("v1.6", "would be a downgrade"), ("main", "but not to"), ("1.8", "but not to"):
        response = api.get(f"{API}/upgrade/?to={version}")
        assert response.status_code == 400
        assert words in response.json()["errors"][0]["message"]
        assert words in session(admin).get(f"{PAGES}/upgrade/?to={version}").text


def test_there_is_no_preview_before_the_cluster_is_read(cluster, api):
    cluster.update(synced=False)
    ReconcilerStatus.objects.all().delete()
    assert api.get(f"{API}/upgrade/").status_code == 409


def test_the_page_says_when_there_is_no_newer_release(admin):
    assert "already runs Koordinator v1.8" in session(admin).get(f"{PAGES}/upgrade/").text


@pytest.mark.parametrize(
    ("scheduler", "manager", "expected"),
    [("v1.6.1", "", ("v1.7", "v1.8")), ("v1.5", "v1.7", ("v1.7", "v1.8")), ("v1.8", "", ()), ("v1.7", "v1.9", ())],
)
def test_an_upgrade_takes_neither_program_back(scheduler, manager, expected):
    assert KoordinatorConfig(version=scheduler, manager_version=manager).upgrades == expected


def test_evaluate_and_rest_give_one_preview(mirror, api, evaluate):
    load(mirror, api, objects(), version="v1.5")
    served = preview(api)
    status, report = evaluate(objects(), "--set", "version=v1.5", "--upgrade-to", "v1.8", "-o", "json")
    assert (status, report["upgrade"], report["harms"]) == (3, served["release"], served["harms"])
    assert list(report["change"]["before"]) == [change["name"] for change in served["quotas"]["quotas"]]
    for outcome in ("started", "stalled"):
        assert report["change"]["starts"][outcome] == pods(served["quotas"][outcome])
    text = evaluate(objects(), "--set", "version=v1.5", "--upgrade-to", "v1.8")[1]
    assert "would apply batchCPUThresholdPercent in the colocation policy, which has no effect now." in text
    assert "The upgrade to v1.8 has harmful effects." in text


@pytest.mark.parametrize(
    ("version", "settings", "code", "status"),
    [
        ("v1.6", {"cpuReclaimThresholdPercent": 0}, "policy_accepted", 0),
        ("v1.5", {"midCPUThresholdPercent": 150}, "policy_refused", 3),
        ("v1.6", {"nodeConfigs": [{"nodeSelector": {}, "cpuReclaimThresholdPercent": 0}]}, "rule_accepted", 0),
        ("v1.5", {"nodeConfigs": [{"nodeSelector": {}, "midCPUThresholdPercent": 150}]}, "rule_ignored", 3),
    ],
)
def test_a_policy_can_become_valid_or_invalid(evaluate, version, settings, code, status):
    found = evaluate([colocation(**settings)], "--set", f"version={version}", "--upgrade-to", "v1.8", "-o", "json")
    assert (found[0], places(found[1]["upgrade"]["policies"])) == (status, [(code, "colocation")])


def test_a_gate_whose_default_changes_is_named_unless_it_is_set(evaluate):
    options = [], "--set", "version=v1.6", "--upgrade-to", "v1.7"
    assert "EnableSyncGPUSharedResource is on now, and is off by default in v1.7." in evaluate(*options)[1]
    assert "EnableSyncGPUSharedResource" not in evaluate(*options, "--set", "EnableSyncGPUSharedResource=true")[1]


def test_evaluate_refuses_an_upgrade_with_a_change_and_notices_one_that_changes_nothing(evaluate):
    assert evaluate([], "--upgrade-to", "v1.8", "--delete", "a")[0] == 2
    assert evaluate([], "--upgrade-to", "v1.7")[0] == 2
    status, text = evaluate([], "--upgrade-to", "v1.8")
    assert (status, "--set version=VERSION" in text) == (0, True)


def test_the_settings_lead_to_the_page(mirror, api, admin, visit):
    load(mirror, api, objects(), version="v1.5")
    page = visit(admin)
    page.goto(f"{PAGES}/settings/")
    page.get_by_role("link", name="Preview an upgrade").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Upgrading Koordinator to v1.8")
    expect(page.locator("#refused-edits")).to_contain_text("team has a min for cpu")
    expect(page.locator("#policy-preview")).to_contain_text("1 of 1 node changes")
    assert_accessible(page)
    page.get_by_role("link", name="To v1.6").click()
    expect(page.get_by_text("koordui found no harmful effect")).to_be_visible()
