"""The generated cluster, as koordui's own engines read it."""

import json
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.quantity import MILLI, UNIT
from koordui.core.resources import total
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.fill import manifests
from koordui.sandbox.demo.size import Size
from noderesources.engine.calculation import calculate_node
from noderesources.engine.inputs import build_inputs
from noderesources.engine.policies import read_policies
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY
from quotas.engine.admission import admit
from quotas.engine.defects import defects
from quotas.engine.records import BUILT_IN, ELASTIC_QUOTA
from quotas.engine.status import compute_from

NOW = 1_800_000_000
CONFIG = KoordinatorConfig(node_mutating_webhook=True)
SIZES = {
    "default": Size(),
    "smallest": Size(nodes=10, pods=80, seed=2),
    "crowded": Size(nodes=10, pods=1000, seed=3),
    "deep": Size(nodes=60, quotas=300, seed=4),
    "flat": Size(nodes=60, quotas=300, seed=5, shape="flat"),
}


def by_kind(size):
    objects = defaultdict(list)
    for manifest in manifests(size, NOW):
        objects[manifest["kind"]].append(manifest)
    return objects


def settled(size):
    """The cluster once control mode has written to its nodes."""
    objects = by_kind(size)
    pods, nodes, quotas = ([kind.read(item) for item in objects[kind.name]] for kind in (POD, NODE, ELASTIC_QUOTA))
    reports = [
        {item["metadata"]["name"]: kind.read(item) for item in objects[kind.name]}
        for kind in (NODE_METRIC, DEVICE, TOPOLOGY)
    ]
    policies = read_policies(objects["ConfigMap"][0]["data"])
    placed = {node.name: [pod for pod in pods if pod.node == node.name] for node in nodes}
    results = {}
    for node in nodes:
        inputs = build_inputs(node, placed[node.name], *(report.get(node.name) for report in reports))
        results[node.name] = calculate_node(inputs, policies, CONFIG, NOW)
        node.allocatable.update(results[node.name].resources)
    pending = {team: [pod for pod in pods if not pod.node and pod.name.startswith(team)] for team in WAITING}
    state = compute_from(quotas, pods, nodes, CONFIG, NOW)
    return SimpleNamespace(**locals())


WAITING = (teams.GANG, teams.BEYOND_MIN, teams.OVER_LIMIT, teams.WAITS_FOR_VOLUME)


@pytest.fixture(scope="module", params=SIZES)
def cluster(request):
    return settled(SIZES[request.param])


def test_a_seed_decides_the_cluster():
    assert by_kind(Size(seed=7)) == by_kind(Size(seed=7))
    assert by_kind(Size(seed=7))["Pod"] != by_kind(Size(seed=8))["Pod"]


@pytest.mark.parametrize("sizes", [{"nodes": 9}, {"nodes": 5001}, {"pods": 41}, {"pods": 5000}, {"quotas": 3}])
def test_a_size_out_of_range_is_refused_by_name(sizes):
    with pytest.raises(ValueError, match=f"number of {next(iter(sizes))} must be from"):
        Size(**sizes)


def test_it_has_the_size_asked_for_with_unique_names(cluster):
    assert len({node.name for node in cluster.nodes}) == cluster.size.nodes
    assert len({pod.key for pod in cluster.pods}) == cluster.size.pods
    assert len({quota.name for quota in cluster.quotas}) == cluster.size.quotas


def test_quotas_break_no_webhook_rule(cluster):
    assert defects(cluster.quotas, CONFIG) == []


def test_pods_fit_their_nodes(cluster):
    for node in cluster.nodes:
        asked = total(pod.request.containers for pod in cluster.placed[node.name])
        assert {name for name, amount in asked.items() if amount > node.allocatable[name]} == set(), node.name


def test_nodes_start_at_the_amplification_they_settle_at(cluster):
    for node in cluster.nodes:
        assert cluster.results[node.name].allocatable.items() <= node.allocatable.items()
    assert {result.amplification_text for result in cluster.results.values()} == {None, '{"cpu":1.50}'}


def test_one_node_has_stale_metrics(cluster):
    states = Counter(result.state for result in cluster.results.values())
    assert states == {"active": cluster.size.nodes - 1, "degraded": 1}


def test_one_card_is_unhealthy_and_no_pod_holds_it(cluster):
    cards = {
        (device["metadata"]["name"], card["minor"]): card["health"]
        for device in cluster.objects["Device"]
        for card in device["spec"]["devices"]
        if card["type"] == "gpu"
    }
    held = [
        (pod.node, card["minor"])
        for pod in cluster.pods
        for card in json.loads(pod.annotations.get("scheduling.koordinator.sh/device-allocated", "{}")).get("gpu", [])
    ]
    assert list(cards.values()).count(False) == 1
    assert len(held) == len(set(held)) > 0
    assert all(cards[card] for card in held)


def test_one_team_borrows_and_another_lends(cluster):
    borrower, lender = cluster.state.statuses[teams.BORROWER], cluster.state.statuses[teams.LENDER]
    assert borrower.used["cpu"] > borrower.quota.min["cpu"]
    assert lender.runtime["cpu"] < lender.quota.min["cpu"]


def test_only_two_teams_are_over_their_limits(cluster):
    over = {
        name
        for name, figures in cluster.state.statuses.items()
        for resource, limit in figures.runtime.items()
        if figures.used.get(resource, 0) - limit > 100 * MILLI + (UNIT * 2**20 if "memory" in resource else 0)
    }
    assert over - {"infrastructure", "platform"} == {teams.OVER_LIMIT, teams.GPU_BORROWER}


def test_each_member_of_the_gang_fits_but_the_job_does_not(cluster):
    gang = cluster.pending[teams.GANG]
    assert [admit(cluster.state, pod).admitted for pod in gang] == [True] * 4
    assert not admit(cluster.state, *gang).admitted


@pytest.mark.parametrize(
    ("team", "checks", "said"),
    [
        (teams.BEYOND_MIN, {"min"}, "Insufficient non-preemptible quotas"),
        (teams.OVER_LIMIT, {"runtime"}, "Insufficient quotas"),
        (teams.WAITS_FOR_VOLUME, set(), "PersistentVolumeClaims"),
    ],
)
def test_a_pending_pod_waits_for_the_reason_that_its_condition_gives(cluster, team, checks, said):
    [pod] = cluster.pending[team]
    assert {shortfall.check for shortfall in admit(cluster.state, pod).shortfalls} == checks
    assert said in pod.unscheduled


def test_shape_decides_the_depth_of_the_tree():
    depths = {shape: settled(Size(quotas=400, shape=shape)).state.tree.depths for shape in ("deep", "flat")}
    assert max(depths["flat"].values()) == 3
    assert max(depths["deep"].values()) == 5


def test_running_pods_weigh_what_real_ones_do():
    running = [pod for pod in by_kind(Size())["Pod"] if pod["spec"]["nodeName"]]
    assert min(len(json.dumps(pod, separators=(",", ":"))) for pod in running) >= 3000


def test_written_back_quotas_carry_their_runtime_and_use():
    cluster = settled(Size(written_back=True))
    for quota in cluster.quotas:
        if quota.name not in BUILT_IN:
            figures = cluster.state.statuses[quota.name]
            assert (quota.observed.runtime["cpu"], quota.observed.used) == (figures.runtime["cpu"], figures.used)
