"""What ``evaluate`` refuses or warns of. `REFUSED` and `ACCEPTED` follow a real kubectl and API server, 1.34."""

import json
from unittest.mock import Mock

import pytest
import yaml

from koordui.cli import main
from koordui.core import manifests
from koordui.core.pods import QUOTA_LABEL
from quotas.engine import records
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE
from tests import builders
from tests.builders import config_map, node, pod, quota
from tests.cli.test_evaluate import METRIC, NOW, codes, colocation

NODE = node("n1", allocatable={"cpu": 100, "memory": "100Gi"})
TEAM = quota("team", min=4, max=8)
QUOTA = """\
apiVersion: scheduling.sigs.k8s.io/v1alpha1
kind: ElasticQuota
metadata:
  name: dept
  labels: {a: b}
  annotations: {c: d}
spec:
  max: {cpu: 2}
"""
PROFILE = """\
apiVersion: quota.koordinator.sh/v1alpha1
kind: ElasticQuotaProfile
metadata: {name: pool}
spec: {quotaName: top, nodeSelector: {}, resourceRatio: "0.5"}
"""
CONFIG = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: slo-controller-config}\ndata: {a: b}\n"
JOB = """\
apiVersion: batch/v1
kind: Job
metadata: {name: work}
spec:
  parallelism: 2
  template:
    metadata: {labels: {a: b}}
    spec: {restartPolicy: Never, containers: [{name: main, image: app, resources: {limits: {cpu: 0.5}}}]}
"""
JSON = json.dumps(yaml.safe_load(QUOTA))
REFUSED = [
    *((QUOTA, "a: b", f"a: {text}", "labels.a") for text in ("true", "yes", "N", "1", "1e3", "0x1F", "089", "b c")),
    *((QUOTA, "cpu: 2", f"cpu: {text}", "max.cpu") for text in ("0.5", "1e-3", "9223372036854775808", "' 2'")),
    (QUOTA, "a: b", "a/b/c: d", "labels.a/b/c"),
    (QUOTA, "c: d", "c: 5", "annotations.c"),
    (QUOTA, "c: d", f"c: {'x' * 2**18}", "metadata.annotations"),
    (QUOTA, "name: dept", "name: 123", "metadata.name"),
    (QUOTA, "name: dept", "generateName: dept", "metadata.name"),
    (QUOTA, "v1alpha1", "v1", "apiVersion"),
    (QUOTA, "scheduling.sigs.k8s.io/v1alpha1", "v1", "apiVersion"),
    (QUOTA, "apiVersion: scheduling.sigs.k8s.io/v1alpha1\n", "", "apiVersion"),
    (JSON, '"b"', "true", "labels.a"),
    (JSON, '"cpu": 2', '"cpu": 0.5', "max.cpu"),
    (PROFILE, '"0.5"', "0.5", "spec.resourceRatio"),
    (PROFILE, "resourceRatio", "ratio", "spec.ratio"),
    (PROFILE, "nodeSelector: {}, ", "", "spec.nodeSelector"),
    (CONFIG, "a: b", "a: true", "data.a"),
    (CONFIG, "a: b", "a b: c", "data.a b"),
    (JOB, "a: b", "a: true", "template.metadata.labels.a"),
    (JOB, "parallelism: 2", 'parallelism: "2"', "spec.parallelism"),
    (JOB, "parallelism", "paralelism", "spec.paralelism"),
    (JOB, "limits", "limit", "resources.limit"),
    (JOB, "batch/v1", "batch/v1beta1", "apiVersion"),
]
ACCEPTED = [
    *((QUOTA, "a: b", f"a: {text}") for text in ("'true'", "oFF", "2027-01-01", "1.2.3", "12e4567", "null", "!!str 1")),
    *((QUOTA, "cpu: 2", f"cpu: {text}") for text in ("2.0", "1e3", "'0.5'", "500m", "9223372036854775807")),
    (QUOTA, "a: b", "1: b"),
    (QUOTA, "c: d", "Example.COM/c: d"),
    *((text, "", "") for text in (JSON, PROFILE, CONFIG, JOB)),
]


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(state, apply=None, *options, output="json"):
        arguments = ["evaluate", "--now", NOW, "-o", output, *options]
        for flag, content in (("--apply", apply), ("--", state)):
            if content is not None:
                path = tmp_path / f"{len(flag)}.yaml"
                path.write_text(content if isinstance(content, str) else yaml.dump_all(content))
                arguments += [flag, str(path)]
        status, printed = main(arguments), capsys.readouterr().out
        return status, json.loads(printed) if output == "json" else printed

    return run


def said(result, code):
    return " ".join(warning["message"] for warning in result["warnings"] if warning["code"] == code)


def job(cpu, count=1, *, in_quota="team", scheduler="koord-scheduler", own_labels=None, **fields):
    template = pod("work", quota=in_quota, requests=cpu, spec={"schedulerName": scheduler}, **fields)
    return builders.job("work", count, template, labels=own_labels or {})


@pytest.mark.parametrize(("text", "old", "new", "field"), REFUSED, ids=lambda text: text[-24:])
def test_what_kubectl_refuses_is_refused(evaluate, text, old, new, field):
    status, result = evaluate([NODE], text.replace(old, new))
    assert (status, result["change"]) == (1, None)
    assert [error["field"].endswith(field) for error in result["errors"]] == [True]


@pytest.mark.parametrize(("text", "old", "new"), ACCEPTED, ids=lambda text: text[-24:])
def test_what_kubectl_accepts_is_accepted(evaluate, text, old, new):
    status, result = evaluate([NODE], text.replace(old, new))
    assert (status, result["errors"]) == (0, [])


def test_the_present_state_may_leave_out_quotes(evaluate):
    status, result = evaluate(QUOTA.replace("a: b", f"{records.IS_PARENT}: true").replace("cpu: 2", "cpu: 0.5"))
    assert (status, result["quotas"]["dept"]["is_parent"], result["quotas"]["dept"]["max"]) == (
        0,
        True,
        {"cpu": "500m"},
    )


def test_an_empty_file_is_no_order_to_prune_everything(evaluate):
    status, result = evaluate([NODE, TEAM], "", "--prune")
    assert (status, result["errors"][0]["message"].startswith("The --apply files have no objects")) == (2, True)


def test_an_array_is_read_with_a_warning(evaluate):
    assert codes(evaluate([NODE], f"[{JSON}]")[1]["warnings"]) == ["bare_list"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (JSON.replace('"cpu": 2', '"cpu": 2, "cpu": 3'), "The key 'cpu' appears twice"),
        (QUOTA.replace("c: d", "c: {cpu:2, memory: 1Gi}"), """Quote it: '{"cpu":2,"memory":"1Gi"}'."""),
        (QUOTA.replace("cpu: 2", "cpu:2, memory: 1Gi"), "Put a space after the colon: cpu: 2."),
        (CONFIG.replace("a: b", "a: {enable: true, b: 1.5, c: '1'}"), """'{"enable":true,"b":1.5,"c":"1"}'"""),
    ],
    ids=["repeated key", "paste", "colon", "types"],
)
def test_advice_loses_nothing_that_was_written(evaluate, text, expected):
    status, result = evaluate([NODE], text)
    assert status == 2
    assert expected in result["errors"][0]["message"]


def test_skipped_kinds_are_named(evaluate):
    def other(api_version, kind):
        return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}}

    applied = [other("ray.io/v9", "RayJob"), other("example.com/v1", "Job"), other("v1", "ConfigMap")]
    status, result = evaluate([NODE, other("v1", "Service"), other("v1", "ConfigMap")], applied)
    assert status == 0
    assert "ConfigMap x; Job (example.com) x; RayJob (ray.io) x." in said(result, "skipped")
    assert said(result, "skipped").endswith("skipped: 1 Service.")


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (quota("a", labels={records.PARENT.replace("rent", "rnet"): "b"}), f"Did you mean {records.PARENT}?"),
        (quota("a", labels={"quota.koordinator.sh/parent": "b"}), f"Did you mean {records.PARENT}?"),
        (quota("a", annotations={records.PARENT: "b"}), "Move it to labels."),
        (quota("a", labels={QUOTA_LABEL: "a"}), "does not read this label here."),
        (job(1, labels={"koordinator.sh/qosclass": "BE"}), "Did you mean koordinator.sh/qosClass?"),
        (job(1, labels={"quota.koordinator.sh/name": "a"}), f"Did you mean {QUOTA_LABEL}?"),
        (job(1, annotations={QUOTA_LABEL: "a"}), "Move it to labels."),
    ],
)
def test_a_key_that_koordinator_does_not_read_is_pointed_out(evaluate, manifest, expected):
    assert expected in said(evaluate([NODE], [manifest])[1], "unread_metadata")


def test_a_stored_misspelling_is_pointed_out_until_the_change_corrects_it(evaluate):
    state = [NODE, quota("a", labels={records.ALLOW_LENT + "s": "false"})]
    assert codes(evaluate(state)[1]["warnings"]) == ["unread_metadata"]
    assert evaluate(state, [quota("a", lends=False)])[1]["warnings"] == []


def test_keys_that_are_read_or_are_the_users_own_get_no_warning(evaluate):
    own = quota("a", max=1, labels={"cost-centre": "x"}, annotations={records.WRITTEN_BACK[0]: "{}"})
    labels = {"koordinator.sh/enable-colocation": "true", "koordinator.sh/priority": "1"}
    assert evaluate([NODE, TEAM], [own, job(1, labels=labels)])[1]["warnings"] == []


def test_a_config_map_with_one_key_is_told_what_it_lacks(evaluate):
    partial = config_map("slo-controller-config", {"system-config": "{}"})
    result = evaluate([NODE, METRIC, colocation()], [partial])[1]
    assert "lacks colocation-config, and evaluate replaces the whole object" in said(result, "keys_dropped")
    assert result["harms"][0]["message"].startswith("The file lacks colocation-config. If it replaces")


@pytest.mark.parametrize(("text", "code"), [('{"a": 1,}', "malformed"), ("{}", "unchecked_key")])
def test_another_key_of_the_config_map_does_not_pass_in_silence(evaluate, text, code):
    applied = config_map("slo-controller-config", {"resource-qos-config": text})
    assert codes(evaluate([NODE], [applied])[1]["warnings"]) == [code]


def test_without_nodes_nobody_is_told_to_add_capacity(evaluate):
    result = evaluate([TEAM], [job(6)])[1]
    assert codes(result["warnings"]) == ["no_nodes"]
    assert result["workloads"][0]["remedy"].endswith("add the cluster's nodes to them.")
    assert result["workloads"][0]["start"]["summary"].startswith("koordui cannot tell whether")


def test_without_pods_the_use_in_a_quotas_status_is_pointed_out(evaluate):
    result = evaluate([NODE, TEAM | {"status": {"used": {"cpu": "7"}}}], [quota("team", min=4, max=5)])[1]
    assert codes(result["warnings"]) == ["no_pods", "below_reported_use"]


@pytest.mark.parametrize(("tier", "warned"), [("offline", True), ("online", False)])
def test_a_matching_colocation_profile_is_applied_and_named(evaluate, tier, warned):
    profile = {
        "apiVersion": "config.koordinator.sh/v1alpha1",
        "kind": "ClusterColocationProfile",
        "metadata": {"name": "batch"},
        "spec": {"selector": {"matchLabels": {"tier": "offline"}}, "labels": {QUOTA_LABEL: "other"}},
    }
    result = evaluate([NODE, TEAM, quota("other", max=4), profile], [job(1, labels={"tier": tier})])[1]
    assert result["workloads"][0]["quota"] == ("other" if warned else "team")
    assert ("colocation_profile" in codes(result["warnings"])) == warned


def test_a_quota_label_on_the_job_alone_is_pointed_out(evaluate):
    result = evaluate([NODE, TEAM], [job(16, in_quota=None, own_labels={QUOTA_LABEL: "team"})])[1]
    assert (result["workloads"][0]["quota"], codes(result["warnings"])) == (records.DEFAULT, ["label_not_on_pods"])


def test_another_scheduler_needs_no_larger_quota(evaluate):
    result = evaluate([NODE, TEAM], [job(16, scheduler=None)])[1]
    assert "default-scheduler, which does not enforce quota" in said(result, "other_scheduler")
    assert (result["workloads"][0]["start"]["pods"], result["workloads"][0]["suggestion"]) == (1, [])
    name = "koord-scheduler-config"
    renamed = config_map(name, {name: '{"profiles": [{"schedulerName": "default-scheduler"}]}'})
    assert evaluate([NODE, TEAM, renamed], [job(16, scheduler=None)])[1]["warnings"] == []


def test_pods_in_a_parent_quota_are_said_to_be_denied(evaluate):
    state = [NODE, quota("team", is_parent=True, max=8)]
    assert codes(evaluate(state, [job(1)])[1]["warnings"]) == ["pods_in_parent"]
    assert evaluate(state, [job(1)], "--set=SupportParentQuotaSubmitPod=true")[1]["warnings"] == []


@pytest.mark.parametrize(("least", "starting", "expected"), [(2, 2, ""), (3, 0, "only 2 can."), (9, 0, "has only 5.")])
def test_a_gang_is_held_against_its_minimum(evaluate, least, starting, expected):
    result = evaluate([NODE, TEAM], [job(4, 5, annotations={GANG_ANNOTATION: "g", MIN_AVAILABLE: str(least)})])[1]
    assert result["workloads"][0]["start"]["pods"] == starting
    assert said(result, "gang_minimum").endswith(expected)


def test_a_minimum_without_a_gang_is_pointed_out(evaluate):
    assert "name no gang" in said(
        evaluate([NODE, TEAM], [job(4, 5, annotations={MIN_AVAILABLE: "3"})])[1], "gang_minimum"
    )


def test_a_pod_that_fits_by_now_is_said_to_await_a_retry(evaluate):
    waiting = pod("p", quota="team", requests=1)
    waiting["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": "Insufficient quotas"}]
    remedy = evaluate([NODE, TEAM, waiting])[1]["pending"][0]["remedy"]
    assert "the quota was too small at the scheduler's last attempt. The scheduler will try again" in remedy


FAMILY = [
    NODE,
    quota("dept", is_parent=True, min=6, max=6),
    *(quota(name, parent="dept", min=3, max=6) for name in "ab"),
    pod("hog", quota="a", requests=6, node="n1"),
]


def test_a_parent_over_its_limit_is_explained_by_the_check_that_is_off(evaluate):
    state = [*FAMILY, pod("p", quota="b", requests=1, node="n1")]
    assert codes(evaluate(state)[1]["warnings"]) == ["parent_unchecked"]
    assert "over by 1 core (enableCheckParentQuota is off)" in evaluate(state, output="table")[1]
    assert evaluate(state, None, "--set=enableCheckParentQuota=true")[1]["warnings"] == []


def test_a_lender_that_waits_is_told_of_the_borrower(evaluate):
    state, check = [*FAMILY, pod("p", quota="b", requests=2)], "--set=enableCheckParentQuota=true"
    assert "a by 2 cores" in said(evaluate(state, None, check)[1], "held_by_borrower")
    assert evaluate(state, None, check, "--set=monitorAllQuotas=true")[1]["warnings"] == []


def test_gpus_that_a_quota_does_not_limit_are_pointed_out_without_a_change(evaluate):
    state = [NODE, TEAM, pod("p", quota="team", requests={"nvidia.com/gpu": 1}, node="n1")]
    assert codes(evaluate(state)[1]["warnings"]) == ["uncapped_gpu"]
    assert codes(evaluate(state, [quota("team", min=4, max=9)])[1]["warnings"]) == ["uncapped_gpu"]


def test_an_applied_file_is_parsed_once(evaluate, monkeypatch):
    load_yaml = Mock(wraps=manifests.load_yaml)
    monkeypatch.setattr(manifests, "load_yaml", load_yaml)
    assert evaluate([TEAM], QUOTA)[0] == 0
    assert [call.args[0] for call in load_yaml.call_args_list].count(QUOTA.encode()) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_octal_quantity_in_an_applied_file_is_refused(encoding, tmp_path, capsys):
    (tmp_path / "state.yaml").write_text(yaml.dump(TEAM))
    (tmp_path / "change.yaml").write_text(QUOTA.replace("cpu: 2", "cpu: 010"), encoding)
    assert main(["evaluate", str(tmp_path / "state.yaml"), "--apply", str(tmp_path / "change.yaml")]) == 2
    assert "kubectl reads 010 as an octal number" in capsys.readouterr().err


def test_a_step_gives_an_unquoted_quantity_as_a_string(evaluate):
    [step] = evaluate(QUOTA, QUOTA.replace("cpu: 2", "cpu: 3"))[1]["change"]["steps"]
    assert (step["action"], step["manifest"]["spec"]) == ("patch", {"max": {"cpu": "3"}})
