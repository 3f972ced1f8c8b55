import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.configmaps import SLO_CONFIG, ConfigMap
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.problems import MAX_PROBLEMS
from koordui.core.quantity import UNIT
from koordui.core.selectors import Selector
from noderesources.engine.inputs import build_inputs
from noderesources.engine.policies import read_policies
from noderesources.engine.records import NODE_METRIC
from quotas.engine import start_preview
from quotas.engine.assessment import ClusterChange, assess
from quotas.engine.demand import sum_demand
from quotas.engine.records import ELASTIC_QUOTA, QuotaProfile
from quotas.engine.status import compute_from
from quotas.engine.webhook import PodLocations
from quotas.engine.workloads import group_pods
from tests.builders import node, pod, quota
from tests.quotas.engine.worlds import inputs_of, read

BATCH = "kubernetes.io/batch-cpu"
KEY = "colocation-config"
NOW = 1798804800
N1 = NODE.read(node("n1", allocatable={"cpu": 100, "memory": "100Gi", BATCH: 60000}))
USAGE = {"nodeUsage": {"resources": {"cpu": "1", "memory": "1Gi"}}}
METRIC = NODE_METRIC.read(
    {"metadata": {"name": "n1"}, "status": {"updateTime": "2027-01-01T12:00:00Z", "nodeMetric": USAGE}}
)
PODS = [POD.read(pod("p", quota="batch", requests={BATCH: 50000}, node="n1", priority=5000))]
BATCH_QUOTA = quota("batch", max={BATCH: 100000})


def colocation(**settings):
    return {KEY: json.dumps({"enable": True, **settings})}


def unread(*_):
    pytest.fail("The change does not need this.")


def cluster(*manifests, gitops="", counted_nodes=(N1,), **overrides):
    quotas = [ELASTIC_QUOTA.read(manifest) for manifest in manifests]
    config_map = ConfigMap("koordinator-system", SLO_CONFIG, data=colocation(), gitops=gitops)
    fields = {
        "config": KoordinatorConfig(),
        "now": NOW,
        "quotas": quotas,
        "pod_locations": PodLocations(),
        "enforces_budgets": False,
        "pods": lambda keys, selection: PODS,
        "scheduler_state": lambda: compute_from(quotas, PODS, counted_nodes, KoordinatorConfig(), NOW),
        "demand": lambda: sum_demand(PODS, KoordinatorConfig(), NOW),
        "start_inputs": unread,
        "starting_workloads": unread,
        "slo_config": lambda: config_map,
        "policies": lambda: read_policies(config_map.data, NEWEST_RELEASE),
        "nodes": lambda: [build_inputs(N1, PODS, METRIC)],
        "profiles": list,
    }
    return SimpleNamespace(**fields | overrides)


def spec(name, **fields):
    return {name: ELASTIC_QUOTA.read(quota(name, **fields)).spec}


def codes(problems):
    return [problem.code for problem in problems]


def test_a_policy_that_leaves_a_quota_under_its_use_is_harmful():
    result = assess(cluster(BATCH_QUOTA), ClusterChange(policies=colocation(cpuReclaimThresholdPercent=30)))
    assert codes(result.validation.harms) == ["below_requested", "under_use"]
    assert result.quotas.after.statuses["batch"].runtime[BATCH] == 30000 * UNIT


def test_only_the_difference_is_added_to_a_total_that_was_summed_at_another_moment():
    other = NODE.read(node("n2", allocatable={BATCH: 5000}))
    present = cluster(BATCH_QUOTA, counted_nodes=[N1, other])
    result = assess(present, ClusterChange(policies=colocation(cpuReclaimThresholdPercent=30)))
    assert result.quotas.after.total[BATCH] == 35000 * UNIT


def test_a_resource_that_no_node_offers_any_more_leaves_the_total():
    assert BATCH not in assess(cluster(BATCH_QUOTA), ClusterChange(policies={KEY: None})).quotas.after.total


def test_the_top_quota_of_a_profile_follows_what_a_policy_does_to_its_nodes():
    profile = QuotaProfile("default", "pool", "top", Selector(), resource_keys=json.dumps([BATCH]))
    present = cluster(quota("top", min={BATCH: 60000}, max={BATCH: 10**6}), profiles=lambda: [profile])
    result = assess(present, ClusterChange(policies=colocation(cpuReclaimThresholdPercent=30)))
    assert result.quotas.after.statuses["top"].quota.min == {BATCH: 30000 * UNIT}


def test_a_change_of_quotas_reads_no_nodes_and_no_policies():
    present = cluster(quota("a", max=1), nodes=unread, profiles=unread, slo_config=unread, policies=unread)
    result = assess(present, ClusterChange(quotas=spec("a", max=2)))
    assert ([move.quota for move in result.quotas.status_changes], result.nodes) == (["a"], None)


def test_a_policy_that_moves_nothing_that_a_quota_limits_needs_no_figures():
    present = cluster(quota("a", max=1), scheduler_state=unread)
    result = assess(present, ClusterChange(policies=colocation(cpuReclaimThresholdPercent=70)))
    assert ([change.name for change in result.nodes.changes], result.quotas) == (["n1"], None)


def test_a_refusal_has_the_errors_of_both_kinds_and_no_preview():
    change = ClusterChange(quotas=spec("a", min=2, max=1), policies=colocation(cpuReclaimThresholdPercent=-1))
    result = assess(cluster(), change)
    assert [error.object for error in result.validation.errors] == ["colocation", "a"]
    assert (result.plan, result.quotas, result.nodes) == (None, None, None)


@pytest.mark.parametrize(
    ("text", "side"), [('{"enable": true, "enabled": 1}', "warnings"), ("{", "harms"), ("null", "errors")]
)
def test_flawed_text_may_be_put_back_but_not_written_anew(text, side):
    errors = assess(cluster(), ClusterChange(policies={KEY: text})).validation.errors
    restored = assess(cluster(), ClusterChange(policies={KEY: text}, restored={KEY})).validation
    assert errors
    assert getattr(restored, side) == errors
    assert side == "errors" or not restored.errors


def test_the_problems_of_a_policy_are_capped():
    flawed = colocation(**{f"field{number}": 1 for number in range(150)})
    assert len(assess(cluster(), ClusterChange(policies=flawed)).validation.errors) == MAX_PROBLEMS


def test_each_object_that_a_gitops_tool_manages_is_one_harm():
    present = cluster(quota("a", max=1, labels={"argocd.argoproj.io/instance": "x"}), gitops="Flux")
    edits = {"quotas": spec("a", max=2), "policies": colocation(cpuReclaimThresholdPercent=70)}
    harms = assess(present, ClusterChange(**edits)).validation.harms
    assert [(harm.code, harm.object) for harm in harms] == [("gitops", "a"), ("gitops", "colocation")]
    assert assess(present, ClusterChange(**edits, through_gitops=True)).validation.harms == []


def test_moving_a_quota_to_another_namespace_is_harmful():
    change = ClusterChange(quotas={"default/a": None} | spec("a", max=1, namespace="other"))
    assert codes(assess(cluster(quota("a", max=1)), change).validation.harms) == ["recreated"]


def test_a_name_is_taken_while_a_finalizer_holds_its_quota():
    held = quota("a", max=1)
    held["metadata"]["deletionTimestamp"] = "2027-01-01T11:00:00Z"
    assert codes(assess(cluster(held), ClusterChange(quotas=spec("a", max=2))).validation.errors) == ["terminating"]


def test_the_harms_to_an_edited_quota_come_before_those_to_its_ancestors():
    parent = quota("dept", max={BATCH: 100000}, is_parent=True)
    present = cluster(parent, quota("batch", max={BATCH: 100000}, parent="dept"))
    harms = assess(present, ClusterChange(quotas=spec("batch", max={BATCH: 1000}, parent="dept"))).validation.harms
    assert [harm.object for harm in harms] == ["batch", "dept"]


def test_a_refusal_still_tells_of_typing_mistakes():
    present = cluster(quota("dept", max={"memory": "9Gi"}, is_parent=True))
    result = assess(present, ClusterChange(quotas=spec("ml", max={"memory": 64, "gpu": 1}, parent="dept"))).validation
    assert codes(result.errors) == ["max_keys_differ"]
    assert codes(result.warnings) == ["suspicious_resource", "suspicious_quantity"]


def with_pending(*manifests, starting=(), **overrides):
    """A cluster of one node, whose pending pods with the names in `starting` are known to start."""
    pods = read(POD, manifests)
    inputs = inputs_of([node("n1", allocatable={"cpu": 100, "memory": "100Gi", BATCH: 60000}), *manifests])
    fields = {
        "pods": inputs.fetch,
        "demand": lambda: inputs.quotas.demand,
        "scheduler_state": lambda: inputs.quotas,
        "nodes": lambda: [build_inputs(N1, [one for one in pods if one.node], METRIC)],
        "start_inputs": lambda state: replace(inputs, quotas=state),
        "starting_workloads": lambda: group_pods(one for one in pods if one.name in starting),
    }
    return cluster(*(one for one in manifests if one["kind"] == "ElasticQuota"), **fields | overrides)


def names(changes):
    return [key.removeprefix("default/") for change in changes for key in change.pods]


def test_a_preview_tells_the_pods_that_start_from_those_that_only_pass_the_quota_check():
    job = [pod(f"job-{index}", quota="a", requests=8, owner="Job/job") for index in range(3)]
    picky = pod("picky", quota="a", requests=8, spec={"nodeSelector": {"disk": "ssd"}})
    impact = assess(with_pending(quota("a", max=2), *job, picky), ClusterChange(quotas=spec("a", max=20))).quotas
    assert len(impact.admitted) == 4
    assert (names(impact.starts.started), names(impact.starts.stalled)) == (["job-0", "job-1"], [])
    assert [(change.pods, {blocker.code for blocker in change.start.blockers}) for change in impact.starts.waiting] == [
        (["default/job-2"], {"quota"}),
        (["default/picky"], {"quota", "selector"}),
    ]


def test_more_pods_start_even_if_each_passed_the_quota_check_before():
    job = [pod(f"job-{index}", quota="a", requests=8, owner="Job/job") for index in range(3)]
    impact = assess(with_pending(quota("a", max=10), *job), ClusterChange(quotas=spec("a", max=16))).quotas
    assert (impact.admitted, names(impact.starts.started)) == ([], ["job-1"])


def test_a_pod_that_starts_can_take_the_node_of_another_quotas_pod():
    mine = pod("first", quota="a", requests={"cpu": 4, "memory": "60Gi"})
    theirs = pod("second", quota="b", requests={"cpu": 4, "memory": "60Gi"})
    present = with_pending(quota("a", max=2), quota("b", max=9), mine, theirs, starting={"second"})
    starts = assess(present, ClusterChange(quotas=spec("a", max=4))).quotas.starts
    assert (names(starts.started), names(starts.stalled)) == (["first"], ["second"])
    assert starts.stalled[0].start.cause == "resources"


def test_the_nodes_are_not_read_if_no_pending_pod_can_be_affected():
    waiting = [pod("large", quota="a", requests=50), pod("elsewhere", quota="b", requests=1)]
    present = with_pending(quota("a", max=2), quota("b", max=9), *waiting, start_inputs=unread, nodes=unread)
    assert assess(present, ClusterChange(quotas=spec("a", max=40))).quotas.starts == start_preview.StartImpact()


@pytest.mark.parametrize(("asked", "percent", "started", "stalled"), [(65000, 80, ["p"], []), (50000, 30, [], ["p"])])
def test_a_policy_starts_and_stalls_pods_that_no_quota_limits(asked, percent, started, stalled):
    present = with_pending(pod("p", requests={BATCH: asked}, priority=5000))
    starts = assess(present, ClusterChange(policies=colocation(cpuReclaimThresholdPercent=percent))).quotas.starts
    assert (names(starts.started), names(starts.stalled)) == (started, stalled)


def test_a_preview_counts_the_pods_that_it_leaves_out(monkeypatch):
    monkeypatch.setattr(start_preview, "MAX_JUDGED", 2)
    present = with_pending(quota("a", max=1), *(pod(f"p{index}", quota="a", requests=2) for index in range(5)))
    starts = assess(present, ClusterChange(quotas=spec("a", max=20))).quotas.starts
    assert (names(starts.started), starts.unjudged) == (["p0", "p1"], 3)
