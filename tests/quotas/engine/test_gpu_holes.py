from random import Random

import pytest

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU
from koordui.core.scheduler_profiles import read_profiles
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine.demand import demand_of, merge_demand, sum_demand
from quotas.engine.gpu_holes import holes
from quotas.engine.records import DEFAULT, ELASTIC_QUOTA, SYSTEM
from quotas.engine.status import compute_from
from tests.builders import node, pod, quota
from tests.quotas.engine.changes import KEY_GATE, PLAIN
from tests.quotas.gpus import every_name, gpu_node, share

REQUESTS = [{PLUGIN_GPU: 2}, share(50), share(200), {GPU: 100}, {GPU_MEMORY: "8Gi", GPU_SHARED: 1}, {"cpu": 1}]
OTHER = {"schedulerName": "default-scheduler"}


def found(*manifests, nodes=None, config=PLAIN, scheduler=None):
    quotas = [ELASTIC_QUOTA.read(item) for item in manifests if item["kind"] == "ElasticQuota"]
    pods = [POD.read(item) for item in manifests if item["kind"] == "Pod"]
    state = compute_from(quotas, pods, map(NODE.read, [gpu_node()] if nodes is None else nodes), config, 0)
    return list(holes(state, read_profiles(scheduler)))


def brief(*manifests, **options):
    return [(hole.code, hole.quota, hole.subject, hole.cards / UNIT) for hole in found(*manifests, **options)]


def running(requests, name="p", quota="team", **fields):
    return pod(name, quota=quota, requests=requests, node="n1", **fields)


def test_a_quota_that_limits_every_name_has_no_hole():
    pods = [running(request, f"p{index}") for index, request in enumerate(REQUESTS)]
    assert found(quota("team", max=every_name(8)), *pods, pod("waits", quota="team", requests=share(50))) == []


@pytest.mark.parametrize(
    ("keys", "requests", "expected"),
    [
        ([PLUGIN_GPU], share(50), [(GPU_MEMORY_RATIO, 0.5)]),
        ([GPU_MEMORY_RATIO], {PLUGIN_GPU: 4}, [(PLUGIN_GPU, 4)]),
        # Any one of the names that the webhook writes is enough.
        ([GPU_MEMORY_RATIO], share(200), []),
        ([GPU_CORE], share(200), []),
        ([GPU_SHARED], share(200), []),
        ([GPU_MEMORY_RATIO], {GPU_CORE: 100, GPU_MEMORY_RATIO: 1}, [(GPU_CORE, 1)]),
        ([GPU_CORE], {GPU_CORE: 1, GPU_MEMORY_RATIO: 100}, [(GPU_MEMORY_RATIO, 1)]),
        ([GPU_CORE, GPU_MEMORY_RATIO], {GPU_MEMORY: "80Gi", GPU_SHARED: 1}, [(GPU_MEMORY, 1)]),
        ([GPU_MEMORY_RATIO], {"kubernetes.io/gpu": 100}, [(GPU, 1)]),
        ([PLUGIN_GPU], {PLUGIN_GPU: 1, "nvidia.com/gpumem": 3000}, []),
        ([PLUGIN_GPU], {"gpu.intel.com/i915": 1}, [("gpu.intel.com/i915", 0)]),
        ([], {PLUGIN_GPU: 0}, []),
    ],
)
def test_a_name_that_pods_use_and_the_max_lacks(keys, requests, expected):
    assert brief(quota("team", max=dict.fromkeys(keys, 800)), running(requests)) == [
        ("uncapped_gpu", "team", *hole) for hole in expected
    ]


def test_a_max_that_renaming_defeats_is_a_hole_before_any_pod_uses_it():
    team = quota("team", max={GPU: 100})
    assert brief(team) == [("gpu_cap_renamed", "team", GPU, 0)]
    assert ("gpu_cap_renamed", "team", GPU, 2) in brief(team, running(share(200)))
    assert brief(team, config=KoordinatorConfig(version="v1.5")) == []
    assert brief(quota("team", max={GPU: 100, GPU_MEMORY_RATIO: 100})) == []
    old = "kubernetes.io/gpu-memory-ratio"
    assert brief(quota("team", max={old: 100})) == [("gpu_cap_renamed", "team", old, 0)]


def test_a_hole_is_harmless_while_no_node_offers_the_name():
    waiting = quota("team", max={GPU: 100}), pod("p", quota="team", requests={PLUGIN_GPU: 1})
    assert [hole.harmless for hole in found(*waiting, nodes=[node("n1", allocatable=8)])] == [True, True]
    assert [hole.harmless for hole in found(*waiting)] == [False, False]


def test_the_editor_is_the_remedy_only_where_the_webhook_lets_a_key_be_added():
    family = quota("dept", max=8, is_parent=True), quota("team", max=8, parent="dept"), running({PLUGIN_GPU: 1})
    (hole,) = found(*family)
    assert not hole.missing_key
    assert "ElasticQuotaEnableUpdateResourceKey" in hole.remedy
    assert [hole.missing_key for hole in found(*family, config=KEY_GATE)] == [PLUGIN_GPU]


def test_cards_outside_any_quota():
    team, stray = quota("team", max=8), running({PLUGIN_GPU: 3}, quota=None, namespace="lab")
    default = quota(DEFAULT, max={PLUGIN_GPU: 0})
    assert brief(team, default, stray) == [("gpu_outside_quota", DEFAULT, "lab", 3)]
    assert brief(team, running(share(50), quota=SYSTEM)) == [("gpu_outside_quota", SYSTEM, "default", 0.5)]
    assert brief(team, stray, config=KoordinatorConfig(disable_default_quota=True)) == [
        ("gpu_outside_quota", "", "lab", 3)
    ]
    # With runtimes off, the default quota's max is a limit like any other.
    by_max = KoordinatorConfig(enable_runtime_quota=False)
    assert brief(team, default, stray, config=by_max) == []
    assert brief(team, stray, config=by_max) == [("uncapped_gpu", DEFAULT, PLUGIN_GPU, 3)]
    assert brief(team, pod("waits", requests={PLUGIN_GPU: 1})) == []


@pytest.mark.parametrize("config", [PLAIN, KoordinatorConfig(enable_runtime_quota=False)])
def test_a_cluster_that_uses_no_quotas_has_no_hole_in_them(config):
    assert brief(running({PLUGIN_GPU: 3}, quota=None), config=config) == []


def test_a_pod_that_another_scheduler_placed():
    team, placed = quota("team", max=every_name(0)), running({PLUGIN_GPU: 2}, spec=OTHER)
    assert brief(team, placed) == [("gpu_other_scheduler", "team", "default-scheduler", 2)]
    assert "schedulerName: koord-scheduler" in found(team, placed)[0].remedy
    assert brief(team, running(1, spec=OTHER), pod("w", quota="team", requests={PLUGIN_GPU: 1}, spec=OTHER)) == []
    assert brief(team, placed, scheduler="profiles: [{schedulerName: default-scheduler}]") == []


def test_shared_cards_that_no_node_offers():
    waiting = quota("team", max=every_name(8)), pod("p", quota="team", requests=share(50))
    without_gate = [gpu_node(shared=False)]
    assert brief(*waiting, nodes=without_gate) == [("gpu_not_offered", "team", GPU_SHARED, 0.5)]
    assert "EnableSyncGPUSharedResource" in found(*waiting, nodes=without_gate)[0].remedy
    plugin_only = [node("n1", allocatable={PLUGIN_GPU: 8})]
    assert brief(*waiting, nodes=plugin_only) == [("gpu_not_offered", "team", GPU_MEMORY_RATIO, 0.5)]
    assert brief(*waiting, nodes=[]) == []
    ignoring = f"profiles: [{{pluginConfig: [{{name: NodeResourcesFit, args: {{ignoredResources: [{GPU_SHARED}]}}}}]}}]"
    assert brief(*waiting, nodes=without_gate, scheduler=ignoring) == []


@pytest.mark.parametrize("seed", range(10))
def test_sums_do_not_depend_on_order_and_can_be_taken_apart(seed):
    random = Random(seed)
    places = [{"node": node, "spec": spec} for node in (None, "n1") for spec in (None, OTHER)]
    pods = [POD.read(pod(f"p{n}", requests=random.choice(REQUESTS), **random.choice(places))) for n in range(20)]
    (whole,) = sum_demand(pods, PLAIN, 0)
    random.shuffle(pods)
    first, rest = sum_demand(pods[:7], PLAIN, 0), sum_demand(pods[7:], PLAIN, 0)
    assert merge_demand(rest + first) == [whole]
    (left,) = merge_demand([whole, *(demand_of(one, -1, PLAIN) for one in pods[:7])])
    assert left.gpu_requests == rest[0].gpu_requests
