import json
import subprocess
import sys

import pytest
import yaml

from koordui.cli import main
from koordui.sandbox.resources import manifest
from noderesources.engine.names import RESOURCE_STATUS
from noderesources.engine.records import GPU_MODEL
from quotas.engine import records
from tests import installations
from tests.builders import config_map, node, pod, quota

NOW = "2027-01-01T12:00:00Z"
BATCH = "kubernetes.io/batch-cpu"
STATE = [
    node("n1", allocatable={"cpu": 100, "memory": "100Gi"}),
    quota("dept", is_parent=True, min=20, max=40),
    quota("a", parent="dept", min=10, max=12),
    quota("b", parent="dept", min=10, max=20),
    pod("running", quota="a", requests=8, node="n1"),
    *(pod(f"job-{i}", quota="a", requests=3, owner="Job/job") for i in range(2)),
]
METRIC = {
    "apiVersion": "slo.koordinator.sh/v1alpha1",
    "kind": "NodeMetric",
    "metadata": {"name": "n1"},
    "status": {"updateTime": NOW, "nodeMetric": {"nodeUsage": {"resources": {"cpu": "1", "memory": "1Gi"}}}},
}


def colocation(**settings):
    return config_map("slo-controller-config", {"colocation-config": json.dumps({"enable": True, **settings})})


def workload(kind, name, cpu, **spec):
    template = pod(name, quota="a", requests=cpu)
    group = "batch" if kind == "Job" else "apps"
    return {
        "apiVersion": f"{group}/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": template, **spec},
    }


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(state, *options, apply=None, output="json"):
        (tmp_path / "state.yaml").write_text(yaml.dump_all(state))
        (tmp_path / "change.yaml").write_text(yaml.dump_all(apply or []))
        change = ["--apply", str(tmp_path / "change.yaml")] if apply else []
        status = main(["evaluate", str(tmp_path / "state.yaml"), "--now", NOW, "-o", output, *change, *options])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if output == "json" else printed.out + printed.err

    return run


def codes(problems):
    return [problem["code"] for problem in problems]


def test_a_job_can_wait_although_each_of_its_pods_fits(evaluate):
    status, result = evaluate(STATE)
    (group,) = result["pending"]
    assert (status, [check["admitted"] for check in result["pods"].values()]) == (0, [True, True])
    assert (group["name"], group["admitted"], group["fitting"]) == ("default/Job/job", False, 1)
    assert group["causes"][0]["binding"] == "own_max"
    assert group["suggestion"] == [{"quota": "a", "field": "max.cpu", "before": "12", "after": "14"}]


def test_a_change_gives_its_steps_and_the_state_after_it(evaluate):
    change = [quota("a", parent="dept", min=14, max=14), quota("b", parent="dept", min=6, max=20)]
    status, result = evaluate(STATE, apply=change)
    assert status == 0
    assert [(step["action"], step["quota"]) for step in result["change"]["steps"]] == [("patch", "b"), ("patch", "a")]
    assert (result["change"]["before"]["a"]["runtime"], result["quotas"]["a"]["runtime"]) == (
        {"cpu": "12"},
        {"cpu": "14"},
    )


def test_a_refused_change_leaves_the_state_as_it_is(evaluate):
    status, result = evaluate(STATE, apply=[quota("a", parent="dept", min=11, max=12)])
    assert (status, codes(result["errors"])) == (1, ["min_above_parent"])
    assert result["quotas"] == evaluate(STATE)[1]["quotas"]


def test_a_harmful_change_has_its_own_status_and_names_the_victims(evaluate):
    status, result = evaluate(STATE, apply=[quota("a", parent="dept", min=1, max=4)])
    assert (status, codes(result["harms"])) == (3, ["under_use", "under_use"])
    assert result["change"]["over_runtime"]["a"]["victims"] == ["default/running"]


def test_editing_what_flux_manages_is_a_harm_unless_the_change_goes_through_it(evaluate):
    state = [quota("a", max=1, labels={"kustomize.toolkit.fluxcd.io/name": "quotas"})]
    assert [evaluate(state, *flag, apply=[quota("a", max=2)])[0] for flag in ([], ["--gitops"])] == [3, 0]


def test_prune_deletes_what_the_files_lack(evaluate):
    status, result = evaluate(STATE, "--prune", apply=STATE[1:3])
    assert (status, "b" in result["quotas"]) == (0, False)


def test_a_quota_cannot_be_both_applied_and_deleted(evaluate):
    assert codes(evaluate(STATE, "--delete", "b", apply=[STATE[3]])[1]["errors"]) == ["contradiction"]


def test_a_quota_of_another_api_group_is_skipped_aloud(evaluate):
    foreign = quota("c") | {"apiVersion": "scheduling.x-k8s.io/v1alpha1"}
    assert codes(evaluate(STATE, apply=[foreign])[1]["warnings"]) == ["skipped"]


def test_an_empty_state_is_pointed_out(evaluate):
    assert codes(evaluate([], apply=[quota("a")])[1]["warnings"]) == ["empty_state"]


def test_a_broken_tree_is_still_evaluated(evaluate):
    state = [quota("x", parent="x", is_parent=True), quota("y", parent="gone", max={"memory": "500m"})]
    status, result = evaluate(state)
    assert (status, codes(result["warnings"])) == (0, ["cycle", "parent_missing", "suspicious_quantity"])
    assert "form a cycle" in evaluate(state, output="table")[1]


def test_an_applied_job_gets_a_verdict_on_all_its_pods(evaluate):
    (result,) = evaluate(STATE, apply=[workload("Job", "more", 1, parallelism=5)])[1]["workloads"]
    assert (result["quota"], result["admitted"], result["fitting"], result["count"]) == ("a", False, 4, 5)


def test_an_applied_deployment_replaces_its_own_pods(evaluate):
    state = [*STATE[:4], pod("web-1", quota="a", requests=8, node="n1", owner="ReplicaSet/web-5d8f")]
    assert evaluate(state, apply=[workload("Deployment", "web", 6, replicas=2)])[1]["workloads"][0]["admitted"]


def test_scheduler_arguments_come_from_its_config_map_unless_they_are_set(evaluate):
    plugin = {"name": "ElasticQuota", "args": {"enableRuntimeQuota": False}}
    name = "koord-scheduler-config"
    state = [*STATE, config_map(name, {name: yaml.dump({"profiles": [{"pluginConfig": [plugin]}]})})]
    assert evaluate(state)[1]["quotas"]["a"]["runtime"] == {}
    assert evaluate(state, "--set", "enableRuntimeQuota=true")[1]["quotas"]["a"]["runtime"] == {"cpu": "12"}


def test_a_profile_makes_the_top_of_a_tree_that_the_same_change_can_fill(evaluate):
    profile = {
        "apiVersion": "quota.koordinator.sh/v1alpha1",
        "kind": "ElasticQuotaProfile",
        "metadata": {"name": "pool"},
        "spec": {
            "quotaName": "top",
            "nodeSelector": {},
            "resourceRatio": "0.5",
            "quotaLabels": {records.IS_PARENT: "true"},
        },
    }
    child = quota("team", parent="top", min=50, max={"cpu": 50, "memory": "1Gi"})
    status, result = evaluate(STATE[:1], "--set", "MultiQuotaTree=true", "--prune", apply=[child, profile])
    assert (status, result["quotas"]["top"]["min"]) == (0, {"cpu": "50", "memory": "50Gi"})


def test_a_node_policy_change_carries_through_to_the_quotas(evaluate):
    state = [
        node("n1", allocatable={"cpu": 100, "memory": "100Gi", BATCH: 60000}),
        METRIC,
        colocation(),
        quota("batch", max={BATCH: 100000}),
        pod("p", quota="batch", requests={BATCH: 50000}, node="n1", priority=5000),
    ]
    status, result = evaluate(state, apply=[colocation(cpuReclaimThresholdPercent=30)])
    assert result["nodes"]["n1"]["resources"][BATCH] == result["quotas"]["batch"]["runtime"][BATCH] == "30k"
    assert (status, codes(result["harms"])) == (3, ["below_requested", "under_use"])
    table = evaluate(state, apply=[colocation(cpuReclaimThresholdPercent=30)], output="table")[1]
    assert f"n1    {BATCH}  60 cores  30 cores" in table


def test_a_bad_node_policy_is_refused(evaluate):
    status, result = evaluate([*STATE, colocation()], apply=[colocation(cpuReclaimThresholdPercent=-1)])
    assert (status, result["errors"][0]["field"]) == (1, "cpuReclaimThresholdPercent")


def test_gpus_are_counted_and_budgets_checked_with_no_option(evaluate):
    state = [
        node("n1", allocatable={"cpu": 8, "nvidia.com/gpu": 8}, labels={GPU_MODEL: "H100"}),
        quota("a", max=8, annotations={records.BUDGETS: '{"H100": 0}'}),
        pod("half", quota="a", requests={"koordinator.sh/gpu": 50}, node="n1"),
        pod("next", quota="a", requests={"nvidia.com/gpu": 1}, spec={"nodeSelector": {GPU_MODEL: "H100"}}),
        pod("stray", requests={"nvidia.com/gpu": 2}, node="n1"),
    ]
    result = evaluate(state)[1]
    assert result["quotas"]["a"]["gpus"] == [{"model": "H100", "held": 0.5, "waiting": 1, "budget": 0}]
    assert [result["gpus"][part][0]["held"] for part in ("total", "outside_quotas")] == [2.5, 2]
    assert result["pods"]["default/next"]["within_budget"] is False
    lines = [" ".join(line.split()) for line in evaluate(state, output="table")[1].splitlines()]
    assert {"a H100 0.5 cards 1 card 0 cards over budget", "(outside any quota) H100 2 cards 0 cards"} <= set(lines)


def test_a_decorator_adds_a_second_verdict(evaluate):
    gpu = "nvidia.com/gpu"
    state = [
        node("n1", allocatable={gpu: 8}, labels={GPU_MODEL: "A100"}),
        quota("a", max={gpu: 8}, annotations={records.BUDGETS: '{"A100": 1}'}),
        pod("p", quota="a", requests={gpu: 2}, spec={"nodeSelector": {GPU_MODEL: "A100"}}),
    ]
    result = evaluate(state, "--decorator", "gpu-model")[1]["pods"]["default/p"]
    assert (result["admitted"], result["within_budget"]) == (True, False)


def test_explain_derives_a_runtime_from_the_top(evaluate):
    steps = evaluate(STATE, "--explain", "a")[1]["derivations"]["a"]["cpu"]
    assert [(step["quota"], step["runtime"]) for step in steps] == [("dept", "12"), ("a", "12")]


def test_the_table_shows_only_what_moves(evaluate):
    table = evaluate(STATE, apply=[quota("a", parent="dept", min=10, max=14)], output="table")[1]
    assert "12 → 14 cores" in table
    assert "1. patch a: max.cpu 12 → 14" in table
    assert "\n  b " not in table


def test_names_cannot_steer_the_terminal(evaluate):
    assert "\x1b" not in evaluate([quota("a\x1b[2J", max=1)], output="table")[1]


@pytest.mark.parametrize(
    ("state", "options", "expected"),
    [
        ([quota("a", max={"memory": "4GB"})], [], "Write 4Gi"),
        ([pod("p") | {"kind": "pods"}], [], "Write Pod."),
        (STATE, ["--apply", "missing.yaml"], "missing.yaml: No such file"),
        (STATE, ["--set", "monitorAllQuotas"], "KEY=VALUE"),
        (STATE, ["--set", "typo=true"], "There is no such option"),
        (STATE, ["--now", "noon"], "is not a time"),
        (STATE, ["--explain", "nobody"], "neither a quota"),
    ],
)
def test_unreadable_input_has_its_own_status(evaluate, state, options, expected):
    status, text = evaluate(state, *options, output="table")
    assert status == 2
    assert expected in text
    assert expected in evaluate(state, *options)[1]["errors"][0]["message"]


def test_a_folder_is_read_whole_and_its_other_files_are_skipped(tmp_path, capsys):
    files = {
        "x/a.yml": yaml.dump(quota("a")),
        "b.json": json.dumps(quota("b")),
        "values.yaml": "n: 1",
        ".git/c.yaml": "{",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert main(["evaluate", str(tmp_path), "-o", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["quotas"].keys() - set(records.BUILT_IN) == {"a", "b"}


def test_it_reads_standard_input_and_imports_no_server_code():
    command = [sys.executable, "-X", "importtime", "-m", "koordui", "evaluate", "-"]
    done = subprocess.run(command, input=yaml.dump_all(STATE), capture_output=True, text=True, check=True)
    assert done.stdout.endswith("3 quotas, 1 node and 2 pending pods.\n")
    assert [name for name in ("django", "celery", "kubernetes") if f" {name}\n" in done.stderr] == []


def with_threshold(percent, **settings):
    config = colocation(**settings)
    strategy = {"enable": True, "memoryEvictThresholdPercent": percent}
    config["data"]["resource-threshold-config"] = json.dumps({"clusterStrategy": strategy})
    return config


def test_the_eviction_threshold_is_flagged_and_moves_no_figure(evaluate):
    plain, flagged = ([STATE[0], METRIC, with_threshold(percent)] for percent in (2, 1))
    under, over = (evaluate(state)[1]["nodes"]["n1"] for state in (plain, flagged))
    assert (over["eviction"]["used_percent"], over["eviction"]["threshold_percent"]) == (1, 1)
    assert over | {"eviction": None} == under
    assert "It has reached the memory eviction threshold." in evaluate(flagged, output="table")[1]

    def is_noted(state, change):
        return "[n1] Memory usage is 1% of capacity" in evaluate(state, apply=[change], output="table")[1]

    assert is_noted(plain, with_threshold(1))
    assert is_noted(flagged, with_threshold(1, midUnallocatedPercent=30))
    assert not is_noted(flagged, quota("new", min=1, max=2))
    assert codes(evaluate([STATE[0], METRIC, with_threshold("1")])[1]["warnings"]) == ["malformed"]


def test_pinned_cores_and_unhealthy_cards_are_noted(evaluate):
    config = colocation()
    config["data"]["resource-amplification-config"] = '{"enable": true, "resourceAmplificationRatio": {"cpu": 1.5}}'
    pinned = pod("db", requests=2, node="n1", annotations={RESOURCE_STATUS: '{"cpuset": "4-5"}'})
    cause = {"reason": "Xid48", "message": "ECC error"}
    cards = [{"type": "gpu", "minor": 3, "id": "x", "conditions": [{"type": "Healthy", "status": "False", **cause}]}]
    state = [STATE[0], config, pinned, manifest("Device", "n1", spec={"devices": cards})]

    result = evaluate(state)[1]["nodes"]["n1"]
    assert result["pinned_pods"] == {"default/db": {"cpu": "2", "amplified": "3"}}
    assert result["unhealthy_gpus"] == [{"minor": 3, "id": "x", **cause}]
    table = " ".join(evaluate(state, "--set", "NodeMutatingWebhook=true", output="table")[1].split())
    assert "takes 3 cores of the node's 150 cores." in table
    assert "[n1] GPU card 3 is unhealthy (Xid48: ECC error)." in table


def test_the_node_table_gives_the_full_name_of_the_gpu_resource(evaluate):
    cards = [{"type": "gpu", "minor": 0, "health": True, "resources": {"koordinator.sh/gpu-core": 100}}]
    table = evaluate([STATE[0], colocation(), manifest("Device", "n1", spec={"devices": cards})], output="table")[1]
    assert table.splitlines()[1].split()[:4] == ["NODE", "CPU", "MEMORY", "koordinator.sh/gpu"]


def test_the_config_maps_are_those_that_koordinators_deployments_name(evaluate):
    def policies(name, namespace, percent):
        text = json.dumps({"enable": True, "cpuReclaimThresholdPercent": percent})
        return manifest("ConfigMap", name, namespace, data={"colocation-config": text})

    def codes(result):
        return {warning["code"] for warning in result["warnings"]}

    state = [STATE[0], METRIC, installations.ack_manager(), policies("ack-slo-config", "default", 11)]
    assert {"config_map_missing", "skipped", "vendor_build"} <= codes(evaluate(state)[1])
    state += [policies("ack-slo-config", "kube-system", 21), colocation(cpuReclaimThresholdPercent=31)]
    assert evaluate(state)[1]["nodes"]["n1"]["resources"][BATCH] == "21k"
    result = evaluate(state, apply=[policies("ack-slo-config", "kube-system", 41)])[1]
    assert result["nodes"]["n1"]["resources"][BATCH] == "41k"

    own = manifest(
        "ConfigMap", "own", "koordinator-system", data={"k": installations.scheduler_text(enableRuntimeQuota=False)}
    )
    with_runtime, without = (
        evaluate([*STATE, own, *found], output="table")[1]
        for found in ([], [installations.scheduler(config_map="own", key="k")])
    )
    overridden = evaluate(STATE, "--set", "enableRuntimeQuota=false", output="table")[1]
    assert without == overridden != with_runtime
