import re
from copy import deepcopy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import POD, QUOTA_LABEL
from koordui.core.quantity import UNIT
from koordui.core.resources import format_resources
from quotas.engine.admission_inputs import COLOCATION_PROFILE, AdmissionInputs
from quotas.engine.demand import is_pending
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE, POD_GROUP, POD_GROUP_LABEL
from quotas.engine.plan import plan_change
from quotas.engine.records import ELASTIC_QUOTA, PROFILE
from quotas.engine.serialization import answer_json
from quotas.engine.start.answer import answer
from quotas.engine.start.scheduler import start_pending
from quotas.engine.webhook import PodLocations
from quotas.engine.workload_manifests import read_workload
from quotas.engine.workloads import group_pods
from tests import builders
from tests.builders import node, pod, quota
from tests.quotas.engine.worlds import GPU, inputs_of, quick, read

KOORD = {"schedulerName": "koord-scheduler"}


def queue_of(manifests, **options):
    inputs = inputs_of(manifests, **options)
    return inputs, start_pending(inputs, group_pods(filter(is_pending, read(POD, manifests))))


def is_mine(workload):
    return workload.pods[0].name.startswith("mine")


def ask(*manifests, visible=None, **options):
    """The answer for the pending pods that `mine` made."""
    inputs, queue = queue_of(manifests, **options)
    workload = next(workload for workload, _ in queue if is_mine(workload))
    return answer(inputs, workload, [other for other, start in queue if start.pods], visible=visible)


def plan(manifest, *manifests, **options):
    inputs = inputs_of(manifests, **options)
    return answer(inputs, read_workload(manifest, AdmissionInputs(inputs.quotas)))


def mine(count=1, quota="a", **fields):
    return [pod(f"mine-{index}", quota=quota, owner="Job/mine", **fields) for index in range(count)]


def job(count, spec=KOORD, **fields):
    return builders.job("mine", count, pod("", spec=spec | {"restartPolicy": "Never"}, **fields))


def machine(name, allocatable, labels=None, **spec):
    return node(name, allocatable=allocatable, labels=labels) | {"spec": spec}


def gpus(count):
    return {GPU: count}


def holders(node_name, *cards, quota="b"):
    return [pod(f"{node_name}-{n}", quota=quota, node=node_name, requests=gpus(held)) for n, held in enumerate(cards)]


def offered(found):
    return [(advice.code, advice.starts) for advice in found.advice]


BIG = machine("n", 100)
GPU_NODES = [machine(name, gpus(8)) for name in ("g1", "g2", "g3")]
GPU_QUOTAS = [quota("a", min=gpus(8), max=gpus(24)), quota("b", min=gpus(16), max=gpus(24))]
GANG = {POD_GROUP_LABEL: "train"}


# The situations in which advice used to be wrong


def test_fragmented_cards_name_the_pods_that_keep_a_node_from_being_free():
    running = [*holders("g1", 5), *holders("g2", 1, 2, 2), *holders("g3", 2, 2)]
    running[0]["metadata"]["ownerReferences"] = pod("", owner="DaemonSet/agent")["metadata"]["ownerReferences"]
    found = ask(*GPU_NODES, *GPU_QUOTAS, *running, *mine(requests=gpus(8)))
    free, smaller = found.advice
    assert (free.code, free.starts, free.pods) == ("free_node", 1, ("default/g3-0", "default/g3-1"))
    assert "These 2 pods are all that keep g3 from having room" in free.message
    assert (smaller.requests, smaller.outcome) == (gpus(4 * UNIT), "Then the pod starts.")
    assert found.explanation.suggestion is None
    assert found.explanation.summary.endswith("Quota is not what blocks it.")


def test_a_gang_without_its_pod_group_gets_the_manifest_and_no_quota_change():
    found = ask(BIG, quota("a", max=50), *mine(4, requests=2, labels=GANG))
    [advice] = found.advice
    assert (advice.code, advice.starts, found.explanation.suggestion) == ("create_pod_group", 4, None)
    created = POD_GROUP.read(yaml.safe_load(advice.yaml))
    assert (created.key, created.min_member) == ("default/train", 4)


SCALED = [
    quota("a", min=10, max=20),
    *(quota(f"other{index}", min=10, max=20, lends=False) for index in range(9)),
    pod("system", requests="10m", node="n"),
]
"""The scheduler scales the min of a down to 9.999 cores."""


def test_a_rounding_is_cured_by_one_small_round_raise():
    found = ask(BIG, *SCALED, *mine(requests=10))
    assert found.explanation.causes[0].shortfall.missing == UNIT // 1000
    assert offered(found) == [("change_quota", 1)]
    assert found.explanation.remedy == "Raise the cpu min of a to 11 cores."


def test_two_obstacles_get_both_steps_and_no_quota_change_on_its_own():
    found = ask(BIG, *SCALED, *mine(5, requests=2, labels=GANG))
    [advice] = found.advice
    assert (advice.code, advice.starts, advice.suggestion) == ("create_pod_group", 5, None)
    assert advice.message.endswith("also do this: Raise the cpu min of a to 11 cores.")


def test_no_quota_change_is_offered_when_every_card_is_in_use():
    running = [holder for name in ("g1", "g2", "g3") for holder in holders(name, 8, quota="a" if name == "g1" else "b")]
    found = ask(*GPU_NODES, *GPU_QUOTAS, *running, *mine(2, requests=gpus(4)))
    assert not found.explanation.admission.admitted
    assert offered(found) == [("no_room", None), ("free_node", 2)]
    assert found.explanation.remedy.startswith("No quota change starts more pods")
    assert found.explanation.suggestion is None


INFLATED = [
    *GPU_NODES,
    quota("dept", is_parent=True, min=gpus(24), max=gpus(24)),
    quota("a", parent="dept", min=gpus(4), max=gpus(24)),
    quota("b", parent="dept", min=gpus(20), max=gpus(24)),
    *holders("g1", 4),
    pod("giant", quota="b", requests=gpus(16)),
    *mine(requests=gpus(8)),
]


def test_a_pod_that_can_never_fit_is_named_when_it_takes_the_runtime():
    found = ask(*INFLATED)
    [advice] = found.advice
    assert (advice.code, advice.starts, advice.pods) == ("delete_pending_pods", 1, ("default/giant",))
    assert "default/giant" in found.explanation.remedy
    assert found.explanation.suggestion is None


def test_a_pod_that_can_never_fit_is_told_the_largest_size():
    smaller, never = ask(*GPU_NODES, *GPU_QUOTAS, *mine(requests=gpus(16))).advice
    assert (never.code, never.starts) == ("never_fits", None)
    assert "at most 8 GPU cards" in never.message
    assert (smaller.starts, smaller.requests) == (1, gpus(8 * UNIT))


def test_a_resource_that_no_node_offers_is_not_cured_by_a_smaller_pod():
    [advice] = ask(BIG, quota("a", max=9), *mine(requests={"example.com/fpga": 1})).advice
    assert advice.message.startswith("No node that the pod may use offers example.com/fpga.")


CARD_SHARES = {"koordinator.sh/gpu-core": 100, "koordinator.sh/gpu-memory-ratio": 100}
GPU_TAINT = {"key": GPU, "effect": "NoSchedule"}


@pytest.mark.parametrize("visible", [None, {"a"}])
@pytest.mark.parametrize(
    ("allocatable", "requests", "words"),
    [
        (CARD_SHARES, CARD_SHARES | {"koordinator.sh/gpu.shared": 1}, "EnableSyncGPUSharedResource"),
        ({"cpu": 9}, CARD_SHARES | {"koordinator.sh/gpu.shared": 1}, "have such a Device"),
        ({"cpu": 9}, {"kubernetes.io/batch-cpu": 1000}, "colocation policy"),
        (gpus(8), {"nvidia.com/gpus": 1}, "Check how the name is spelt"),
    ],
)
def test_the_advice_says_what_makes_nodes_offer_a_resource(allocatable, requests, words, visible):
    [advice] = ask(machine("n", allocatable), quota("a", max=9), *mine(requests=requests), visible=visible).advice
    assert advice.code == "never_fits"
    assert words in advice.message


def test_a_resource_that_only_other_nodes_offer_points_to_the_selector():
    pods = mine(requests=gpus(1), spec=KOORD | {"nodeSelector": {"pool": "web"}})
    found = ask(machine("n", 9, {"pool": "web"}), *GPU_NODES, *GPU_QUOTAS, *pods)
    assert offered(found) == [("drop_selector", 1), ("never_fits", None)]
    assert "Other nodes do" in found.advice[1].message


def test_a_pod_that_is_too_large_for_the_tainted_gpu_nodes_is_told_their_size():
    found = ask(BIG, machine("g", gpus(8), taints=[GPU_TAINT]), *GPU_QUOTAS, *mine(requests=gpus(16)))
    assert "the largest node has 8 cards, so it can never fit" in found.start.summary
    assert "at most 8 GPU cards" in found.advice[-1].message


@pytest.mark.parametrize(("fields", "tolerates"), [({"requests": 4}, False), ({"requests": 40}, True)])
def test_a_pod_without_gpus_is_sent_to_the_gpu_nodes_only_if_it_fits_no_others(fields, tolerates):
    nodes = machine("n", 4), machine("g", gpus(8) | {"cpu": 90}, taints=[GPU_TAINT])
    found = ask(*nodes, quota("a", max=90), *mine(2, **fields))
    assert (("add_toleration", 2) in offered(found)) == tolerates


def test_advice_is_for_the_pods_as_the_webhooks_rewrite_them():
    batch, ratio = "kubernetes.io/batch-cpu", "koordinator.sh/gpu-memory-ratio"
    inputs = inputs_of([machine("n", {"cpu": 9, batch: 50000}), quota("a", max={"cpu": 1, batch: 2000})])
    spec = {"selector": {"matchLabels": {QUOTA_LABEL: "a"}}, "qosClass": "BE", "priorityClassName": "koord-batch"}
    profile = COLOCATION_PROFILE.read({"metadata": {"name": "batch"}, "spec": spec})
    found = answer(inputs, read_workload(job(2, quota="a", requests=3), AdmissionInputs(inputs.quotas, [profile])))
    assert found.explanation.remedy == f"Raise the {batch} max of a to 6000 (6 cores)."

    gpu = "koordinator.sh/gpu"
    cards = machine("n", {gpu: 800, ratio: 800, "koordinator.sh/gpu-core": 800})
    renamed = plan(job(1, quota="a", requests={gpu: 200}), cards, quota("a", max={gpu: 100}))
    assert renamed.explanation.admission.admitted
    assert "change_quota" not in dict(offered(renamed))


def test_a_gang_that_starts_with_its_minimum_is_told_only_how_to_start_the_rest():
    gang = {GANG_ANNOTATION: "g", MIN_AVAILABLE: "3"}
    found = plan(job(6, quota="a", requests=2, annotations=gang), BIG, quota("a", max=6))
    assert (found.start.pods, found.explanation.fitting, offered(found)) == (3, 3, [("change_quota", 6)])


@pytest.mark.parametrize(("least", "warned"), [("3", True), ("6", False)])
def test_a_fix_for_a_waiting_gang_says_that_pods_beyond_the_minimum_may_need_creating_again(least, warned):
    found = ask(BIG, quota("a", max=2), *mine(6, requests=2, annotations={GANG_ANNOTATION: "g", MIN_AVAILABLE: least}))
    assert offered(found) == [("change_quota", 6), ("lower_min_available", 1)]
    assert ("delete them so that they are created again" in found.advice[0].message) == warned


def test_pods_in_a_parent_quota_are_sent_to_a_leaf_in_which_they_start():
    tree = [quota("d", is_parent=True, max=50), quota("small", parent="d", max=1), quota("wide", parent="d", max=9)]
    [advice] = plan(job(2, quota="d", requests=2), BIG, *tree).advice
    assert (advice.code, advice.starts) == ("use_leaf_quota", 2)
    assert yaml.safe_load(advice.yaml) == {"labels": {QUOTA_LABEL: "wide"}}


# Quota changes


@pytest.mark.parametrize(
    ("others", "remedy"),
    [
        ([quota("a", max=20)], "Raise the cpu max of a to 30 cores."),
        (
            [quota("a", parent="d", max=50), quota("d", is_parent=True, max="20.5")],
            "Raise the cpu max of d to 30 cores.",
        ),
        ([quota("a", max=50, weight={"memory": 1})], "Raise the cpu shared weight of a to 50."),
        (
            [
                quota("a", max=50, weight=1),
                quota("b", max=100, weight=9999),
                pod("r", quota="b", requests=100, spec={"schedulingGates": [{"name": "hold"}]}),
            ],
            "Raise the cpu min of a to 30 cores.",
        ),
    ],
)
def test_the_smallest_round_change_is_the_remedy(others, remedy):
    assert ask(BIG, *others, *mine(requests="29.5")).explanation.remedy == remedy


def test_a_quota_change_is_sized_for_the_pods_that_the_nodes_have_room_for():
    nodes = [machine(f"n{index}", 10) for index in range(5)]
    found = ask(*nodes, quota("a", max=6), *mine(8, requests=6))
    assert (found.advice[0].message, found.advice[0].outcome) == (
        "Raise the cpu max of a to 30 cores.",
        "Then 5 of 8 pods start.",
    )


def test_a_quota_change_covers_the_pods_that_are_earlier_in_the_queue():
    found = ask(BIG, quota("a", max=2), pod("earlier", quota="a", requests=4, priority=1), *mine(requests=4))
    assert found.explanation.remedy == "Raise the cpu max of a to 8 cores."


def test_workloads_that_are_planned_together_share_the_quota_change_in_their_order():
    inputs = inputs_of([BIG, quota("a", max=5)])
    manifests = [job(2, quota="a", requests=4) | {"metadata": {"name": name}} for name in ("first", "second")]
    both = [read_workload(manifest, AdmissionInputs(inputs.quotas)) for manifest in manifests]
    assert [answer(inputs, workload, both).explanation.remedy for workload in both] == [
        "Raise the cpu max of a to 8 cores.",
        "Raise the cpu max of a to 16 cores.",
    ]


def test_batch_cpu_is_raised_in_whole_cores_and_written_as_it_must_be_typed():
    batch = "kubernetes.io/batch-cpu"
    found = ask(machine("n", {batch: 50000}), quota("a", max={batch: 1000}), *mine(requests={batch: 17500}))
    assert found.explanation.remedy == f"Raise the {batch} max of a to 18000 (18 cores)."


def test_a_cut_of_another_guarantee_comes_last_and_is_never_the_suggestion():
    found = ask(BIG, quota("a", min=10, max=50), quota("b", min=90, max=90, lends=False), *mine(requests=30))
    assert [(advice.code, advice.takes_guarantee) for advice in found.advice] == [
        ("no_quota_fix", False),
        ("change_quota", True),
    ]
    assert found.explanation.suggestion is None
    assert answer_json(found, None)["suggestion"] == []
    assert answer_json(found, None)["advice"][1]["suggestion"]


def test_a_higher_weight_is_preferred_to_a_min_that_the_cluster_cannot_guarantee():
    rival = pod("r", quota="b", requests=100, spec={"schedulingGates": [{"name": "hold"}]})
    tree = [quota("a", max=100, weight=10), quota("b", max=100, weight=90), quota("idle", min=100, max=100)]
    found = ask(BIG, *tree, rival, *mine(requests=20))
    assert found.explanation.remedy == "Raise the cpu shared weight of a to 30."


def test_a_change_that_the_preview_would_refuse_is_not_offered():
    broken = [quota("d", is_parent=True, max={"cpu": 50, "memory": "1Gi"}), quota("a", parent="d", max=2)]
    assert offered(ask(BIG, *broken, *mine(requests=4))) == [("no_quota_fix", None)]


def test_a_quota_that_a_profile_manages_is_not_edited():
    assert offered(ask(BIG, quota("a", max=2, labels={PROFILE: "p"}), *mine(requests=4))) == [("no_quota_fix", None)]


def test_pods_of_another_scheduler_get_no_quota_change():
    found = plan(job(1, spec={}, quota="a", requests=16), BIG, quota("a", max=4))
    assert (found.explanation.admission.admitted, found.start.pods, found.advice) == (False, 1, [])


def test_each_quota_of_a_workload_with_several_roles_is_checked_and_fixed():
    roles = [
        {"name": name, "replicas": 1, "template": {"spec": job(2, quota=name, requests=3)["spec"]}} for name in "ab"
    ]
    manifest = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "mine"}}
    found = plan(manifest | {"spec": {"replicatedJobs": roles}}, BIG, quota("a", max=4), quota("b", max=1))
    assert (found.explanation.pods, found.explanation.fitting) == (4, 1)
    assert found.explanation.remedy == "Raise the cpu max of a to 6 cores. Raise the cpu max of b to 6 cores."


def test_the_runtime_of_a_planned_workload_is_said_to_count_its_own_request():
    assert "own request" in plan(job(3, quota="a", requests=4), BIG, quota("a", max=10)).explanation.summary


LENDER = [
    machine("n", 64),
    quota("dept", is_parent=True, min=12, max=12),
    quota("a", parent="dept", min=8, max=12),
    quota("borrower", parent="dept", min=4, max=12),
    pod("hog", quota="borrower", requests=12, node="n"),
    *mine(requests=8),
]


@pytest.mark.parametrize(
    ("spec", "node_spec", "pods", "cause", "words"),
    [
        ({"nodeName": "absent"}, {}, 0, "selector", "the cluster has no such node"),
        ({}, {}, 2, "resources", "requests 3 cores of cpu and the node has 2 cores free"),
        ({}, {"unschedulable": True, "taints": [{"key": "k", "effect": "NoSchedule"}]}, 2, "resources", "kubelet of n"),
        ({}, {"taints": [{"key": "k", "effect": "NoExecute"}]}, 0, "taint", "does not tolerate k:NoExecute"),
        ({"nodeSelector": {"pool": "other"}}, {}, 0, "selector", "does not match its node selector"),
    ],
)
def test_only_the_kubelet_checks_a_pod_with_a_node_name(spec, node_spec, pods, cause, words):
    nodes = machine("n", {"cpu": 8}, **node_spec), machine("other", {"cpu": 16}, {"pool": "other"})
    found = plan(job(3, KOORD | {"nodeName": "n"} | spec, requests=3), *nodes)
    assert (found.start.pods, found.start.cause, found.start.victims) == (pods, cause, [])
    assert words in found.start.summary
    assert offered(found)[0] == ("remove_node_name", 3)


def test_a_planned_pod_with_a_node_name_is_charged_once():
    found = plan(job(1, KOORD | {"nodeName": "n"}, requests=6, quota="a"), BIG, quota("a", max=10))
    assert found.explanation.admission.admitted


def test_a_lender_can_raise_the_max_or_take_back_what_it_lent():
    larger, reclaim = ask(*LENDER, enableCheckParentQuota=True).advice
    assert larger.message == "Raise the cpu max of dept to 20 cores."
    assert (reclaim.starts, reclaim.pods) == (1, ("default/hog",))
    assert "monitorAllQuotas" in reclaim.message
    revoking = ask(*LENDER, enableCheckParentQuota=True, monitorAllQuotas=True)
    assert revoking.advice[1].message.startswith("Wait. Revoking is on")


def test_without_nodes_borrowing_cannot_be_judged():
    found = plan(job(1, quota="a", requests=6), quota("a", min=4, max=8))
    assert offered(found) == [("no_nodes", None)]
    assert "no nodes" in found.explanation.causes[0].message


# The pods' own settings, and the nodes

ROOMY = quota("a", max=100)
DEDICATED = {"key": "pool", "value": "ml", "effect": "NoSchedule"}
ZONE = {"key": "zone", "operator": "In", "values": ["east"]}
APART = {"topologyKey": "host", "labelSelector": {"matchLabels": {QUOTA_LABEL: "a"}}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def test_a_toleration_is_for_the_taint_of_nodes_that_have_room():
    nodes = [
        *(machine(f"small{index}", 1, taints=[DEDICATED | {"value": "web"}]) for index in range(2)),
        machine("sick", 50, taints=[{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]),
        machine("large", 50, taints=[DEDICATED]),
    ]
    [advice] = ask(*nodes, ROOMY, *mine(2, requests=4)).advice
    assert (advice.starts, yaml.safe_load(advice.yaml)) == (2, {"tolerations": [DEDICATED | {"operator": "Equal"}]})


def test_only_as_many_nodes_are_uncordoned_as_the_pods_need():
    nodes = [machine(f"n{index}", 8, unschedulable=True) for index in range(4)]
    [advice] = ask(*nodes, ROOMY, *mine(3, requests=4)).advice
    assert (advice.code, advice.starts, advice.nodes) == ("uncordon", 3, ("n0", "n1"))


@pytest.mark.parametrize(
    ("spec", "code", "words"),
    [
        ({"nodeSelector": {"host": "n", "disk": "ssd"}}, "drop_selector", "remove disk=ssd from the node selector"),
        (
            {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [ZONE]}]}}}},
            "drop_selector",
            "remove zone=east from the node affinity",
        ),
        ({"affinity": {"podAntiAffinity": {REQUIRED: [APART]}}}, "relax_pod_anti_affinity", "preferred"),
        ({"schedulingGates": [{"name": "example.com/hold"}]}, "remove_gate", "gate example.com/hold"),
        ({"schedulerName": "koord"}, "set_scheduler", "set schedulerName to koord-scheduler"),
    ],
)
def test_a_setting_of_the_pods_is_named(spec, code, words):
    advice = ask(machine("n", 50, {"host": "n"}), ROOMY, *mine(2, requests=1, spec=spec)).advice[0]
    assert (advice.code, advice.starts) == (code, 2)
    assert words in advice.message


def test_a_gang_that_is_too_large_can_lower_its_minimum():
    gang = {GANG_ANNOTATION: "g", MIN_AVAILABLE: "6"}
    [advice] = ask(machine("n", 9), ROOMY, *mine(6, requests=2, annotations=gang)).advice
    assert (advice.code, advice.starts) == ("lower_min_available", 4)
    assert "from 6 to 4" in advice.message


def test_a_fix_that_is_needed_but_not_enough_promises_nothing():
    full = [machine("n", 4), pod("agent", requests=4, node="n", owner="DaemonSet/agent")]
    [advice] = ask(*full, ROOMY, *mine(requests=2, labels=GANG)).advice
    assert (advice.code, advice.starts) == ("create_pod_group", None)
    assert "not enough" in advice.message


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ("", "has not reported an attempt"),
        ("0/1 nodes are available: Insufficient quotas, quotaName: a", "the quota was too small"),
        ("0/1 nodes are available: 1 Insufficient cpu.", "when a node changes"),
    ],
)
def test_a_pod_that_fits_now_is_told_when_the_scheduler_tries_again(refusal, words):
    [waiting] = mine(requests=1)
    waiting["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": refusal}]
    [advice] = ask(BIG, ROOMY, waiting).advice
    assert advice.code == "retry"
    assert words in advice.message


def test_a_failed_attempt_is_put_down_to_what_koordui_does_not_check():
    [waiting] = mine(requests=1, spec={"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]})
    waiting["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": "unbound claims"}]
    [advice] = ask(BIG, ROOMY, waiting).advice
    assert advice.code == "unchecked"
    assert "PersistentVolumeClaims" in advice.message


# A user whose role is on a subtree


def test_a_subtree_user_gets_the_same_advice_whatever_hidden_pods_wait():
    without_giant = [one for one in INFLATED if one["metadata"]["name"] != "giant"]
    gated = pod("held", quota="b", requests=gpus(16), spec={"schedulingGates": [{"name": "hold"}]})
    gated["spec"]["containers"][0]["resources"] = {"limits": gpus("8")}
    other = [*without_giant, gated, deepcopy(gated) | {"metadata": gated["metadata"] | {"name": "held-too"}}]
    assert ask(*INFLATED, visible={"a"}).advice == ask(*other, visible={"a"}).advice
    assert offered(ask(*INFLATED, visible={"a"})) == [("no_quota_fix", None)]
    assert offered(ask(*INFLATED, visible={"dept", "a", "b"})) == [("delete_pending_pods", 1)]


def test_a_subtree_user_learns_no_borrower_no_node_and_no_node_size():
    found = [
        ask(*LENDER, visible={"a"}, enableCheckParentQuota=True),
        ask(*GPU_NODES, *GPU_QUOTAS, *mine(requests=gpus(16)), visible={"a"}),
        ask(GPU_NODES[0], *GPU_QUOTAS, *holders("g1", 1), *mine(requests=gpus(8)), visible={"a"}),
    ]
    advice = [one for each in found for one in each.advice]
    assert [one.code for one in advice] == ["wait_for_borrowers", "never_fits", "no_room"]
    assert not re.search(r"[0-9]|dept|hog|\bborrower\b", repr([(one.message, one.pods, one.nodes) for one in advice]))


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [(GPU, "", True), ("team", "a", True), ("team", "vision-team", False), ("example.com/b", "true", False)],
)
def test_a_subtree_user_is_not_shown_a_taint_that_may_name_another_team(key, value, shown):
    tainted = machine("n", 9, taints=[{"key": key, "value": value, "effect": "NoSchedule"}])
    found = ask(tainted, ROOMY, quota("b", max=1), *mine(requests=1), visible={"a"})
    assert offered(found) == [("add_toleration", 1) if shown else ("no_room", None)]


def test_a_lender_is_told_of_its_guarantee_before_any_way_to_give_way():
    nodes = machine("g1", gpus(8), {"model": "new"}), machine("g2", gpus(2), {"model": "old"})
    quotas = quota("a", min=gpus(4), max=gpus(8)), quota("b", min=gpus(1), max=gpus(4))
    pods = mine(requests=gpus(2), spec=KOORD | {"nodeSelector": {"model": "new"}})
    found = ask(*nodes, *quotas, *holders("g1", 4, 4), *pods, visible={"a"})
    assert offered(found) == [("wait_for_borrowers", None), ("drop_selector", 1)]


def test_a_subtree_user_gets_a_change_only_strictly_inside_the_subtree():
    tree = [BIG, quota("d", is_parent=True, max=50), quota("a", parent="d", max=2), *mine(requests=4)]
    assert ask(*tree, visible={"d", "a"}).explanation.remedy == "Raise the cpu max of a to 4 cores."
    assert ask(*tree, visible={"a"}).explanation.suggestion is None


# Following the advice


@st.composite
def waits(draw):
    """A small cluster in which the pods named mine probably wait, for one reason or for several."""

    def sometimes(value, otherwise=None):
        return value if draw(st.integers(0, 4)) == 0 else otherwise

    manifests, free = [], {}
    for index in range(draw(st.integers(1, 4))):
        free[f"n{index}"] = size = draw(st.sampled_from([8, 16]))
        spec = {"taints": sometimes([DEDICATED], []), "unschedulable": sometimes(True, False)}
        manifests.append(machine(f"n{index}", size, sometimes({"disk": "ssd"}), **spec))
    mins = {name: draw(st.integers(0, 12)) for name in "abc"}
    top = mins["a"] + mins["b"]
    manifests.append(quota("d", is_parent=True, min=top, max=top + draw(st.integers(0, 30))))
    for name, low in mins.items():
        limits = {"min": low, "max": low + draw(st.integers(0, 20)), "lends": not sometimes(True)}
        manifests.append(quota(name, parent=None if name == "c" else "d", **limits))
    for index in range(draw(st.integers(0, 6))):
        where, size = draw(st.sampled_from([None, *free])), draw(st.sampled_from([1, 2, 4, 6, 20]))
        if where is None or size <= free[where]:
            free |= {where: free[where] - size} if where else {}
            manifests.append(pod(f"other{index}", quota=draw(st.sampled_from("abc")), requests=size, node=where))
            manifests[-1]["metadata"]["creationTimestamp"] = f"2026-01-0{draw(st.sampled_from('13'))}T00:00:00Z"
    count = draw(st.integers(1, 5))
    gang = sometimes({GANG_ANNOTATION: "g", MIN_AVAILABLE: str(count)})
    spec = sometimes({"nodeSelector": {"disk": "ssd"}}, {}) | sometimes({"schedulingGates": [{"name": "hold"}]}, {})
    size = draw(st.sampled_from([1, "2.5", 4, 8, 12, 20]))
    fields = {"annotations": gang, "labels": None if gang else sometimes(GANG), "preemptible": not sometimes(True)}
    for own in mine(count, requests=size, spec=spec, **fields):
        manifests.append(own | {"metadata": own["metadata"] | {"creationTimestamp": "2026-01-02T00:00:00Z"}})
    return manifests, {"enableCheckParentQuota": draw(st.booleans())}


def followed(advice, manifests):
    """The manifests after someone has done what the advice says."""
    named = {one["metadata"]["name"]: one for one in deepcopy(manifests)}
    for field, name, amount in re.findall(r"the cpu (min|max|shared weight) of (\w+) to ([0-9,]+)", advice.message):
        amounts = {"cpu": amount.replace(",", "")}
        if field == "shared weight":
            named[name]["metadata"]["annotations"] = quota(name, weight=amounts)["metadata"]["annotations"]
        else:
            named[name]["spec"][field] = amounts
    for key in advice.pods:
        del named[key.partition("/")[2]]
    for name in advice.nodes:
        named[name]["spec"]["unschedulable"] = False
    documents = list(yaml.safe_load_all(advice.yaml))
    for own in (one for name, one in named.items() if name.startswith("mine")):
        for document in documents:
            own["spec"] |= {} if "kind" in document else document
        if advice.requests:
            own["spec"]["containers"][0]["resources"]["requests"] = format_resources(advice.requests)
        for words, field in (
            ("from the node selector", "nodeSelector"),
            ("the scheduling gate hold", "schedulingGates"),
        ):
            if words in advice.message:
                del own["spec"][field]
        if "create it again" in advice.message:
            own["metadata"]["creationTimestamp"] = "2027-01-01T00:00:00Z"
    groups = [document for document in documents if "kind" in document]
    if lower := re.search(r"lower .* from [0-9]+ to ([0-9]+)", advice.message):
        for group in groups:
            group["spec"]["minMember"] = int(lower[1])
        for own in (one for name, one in named.items() if name.startswith("mine")):
            own["metadata"]["annotations"][MIN_AVAILABLE] = lower[1]
    return [*named.values(), *groups]


@settings(quick, max_examples=200)
@given(waits())
def test_following_any_advice_starts_the_pods_that_it_promises(world):
    manifests, options = world
    found = ask(*manifests, **options)
    assert found.advice
    assert not (found.explanation.suggestion and found.explanation.suggestion.takes_guarantee)
    for advice in found.advice:
        if advice.starts is None:
            continue
        _, queue = queue_of(followed(advice, manifests), **options)
        assert next(start.pods for workload, start in queue if is_mine(workload)) >= advice.starts > found.start.pods
        assert advice.takes_guarantee or "Lower the" not in advice.message
        if advice.suggestion:
            plan_change(read(ELASTIC_QUOTA, manifests), advice.suggestion.specs, PodLocations(), KoordinatorConfig())
            assert all(adjustment.after % UNIT == 0 for adjustment in advice.suggestion.adjustments)
