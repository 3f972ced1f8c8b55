"""The generated cluster, as koordui's own engines read it."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from msgspec.structs import replace

from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.quantity import MILLI, UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, format_resources, total
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.cache import CACHED_KINDS, ClusterCache
from koordui.sandbox.demo.fill import manifests
from koordui.sandbox.demo.informer import key_of
from koordui.sandbox.demo.layout import CARDS, Layout
from koordui.sandbox.demo.scheduler import decide
from koordui.sandbox.demo.size import Size
from koordui.sandbox.resources import PRIORITY_CLASSES, manifest
from noderesources.engine.calculation import calculate_node
from noderesources.engine.inputs import build_inputs
from noderesources.engine.policies import read_policies
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.admission import admit
from quotas.engine.decorators import Decorators
from quotas.engine.defects import defects
from quotas.engine.enforcement import BUDGET_GATE, Enforcement
from quotas.engine.gpu_holes import holes
from quotas.engine.owed import owed_quotas
from quotas.engine.reclaim.review import review
from quotas.engine.reclaim.search import choose_victims
from quotas.engine.reclaim.trials import Goal, Trials
from quotas.engine.records import BUILT_IN, ELASTIC_QUOTA
from quotas.engine.start.answer import answer
from quotas.engine.start.releases import releases
from quotas.engine.start.scheduler import start_of, start_pending
from quotas.engine.status import compute_from
from quotas.engine.workload_manifests import read_workload
from quotas.engine.workloads import group_pods

NOW = 1_800_000_000
CONFIG = KoordinatorConfig(node_mutating_webhook=True, sync_gpu_shared_resource=True)
SIZES = {
    "default": Size(),
    "smallest": Size(nodes=10, pods=80, seed=2),
    "crowded": Size(nodes=10, pods=1000, seed=3),
    "deep": Size(nodes=60, quotas=300, seed=4),
    "flat": Size(nodes=60, quotas=300, seed=5, shape="flat"),
    "backlog": Size(nodes=200, pods=2000, quotas=100, seed=6),
}


def by_kind(size):
    objects = defaultdict(list)
    for item in manifests(size, NOW):
        objects[item["kind"]].append(item)
    return objects


def settled(size):
    """The cluster once control mode has written to its nodes."""
    objects = by_kind(size)
    objects["PriorityClass"] = [
        manifest("PriorityClass", name, value=value) for name, value in PRIORITY_CLASSES.items()
    ]
    pods, nodes, quotas = ([kind.read(item) for item in objects[kind.name]] for kind in (POD, NODE, ELASTIC_QUOTA))
    reports = [
        {item["metadata"]["name"]: kind.read(item) for item in objects[kind.name]}
        for kind in (NODE_METRIC, DEVICE, TOPOLOGY)
    ]
    policies = read_policies(objects["ConfigMap"][0]["data"], NEWEST_RELEASE)
    placed = {node.name: [pod for pod in pods if pod.node == node.name] for node in nodes}
    results = {}
    for node in nodes:
        inputs = build_inputs(node, placed[node.name], *(report.get(node.name) for report in reports))
        results[node.name] = calculate_node(inputs, policies, CONFIG, NOW)
        node.allocatable.update(results[node.name].resources)
    pending = {team: [pod for pod in pods if not pod.node and pod.name.startswith(team)] for team in WAITING}
    state = compute_from(quotas, pods, nodes, CONFIG, NOW)
    for item, node in zip(objects["Node"], nodes, strict=True):
        item["status"]["allocatable"] = format_resources(node.allocatable)
    cache = cached(objects)
    inputs = cache.start_inputs(NOW)
    answers = start_pending(inputs, group_pods(cache.pending.values()))
    starts = {workload.pods[0].labels["app.kubernetes.io/part-of"]: start for workload, start in answers}
    decisions = decide(inputs, cache.pending.values())
    return SimpleNamespace(**locals())


def cached(objects):
    cache = ClusterCache()
    for kind in CACHED_KINDS:
        for item in objects[kind]:
            cache.store(kind, key_of(item), item)
    return cache


def started_after(cluster, *changed, deleted=()):
    """The pods that the simulator binds once these objects are stored and these pods are deleted, with their nodes."""
    cache = cached(cluster.objects)
    cache.start_inputs(NOW)
    for item in changed:
        cache.store(item["kind"], key_of(item), item)
    for pod in deleted:
        cache.store("Pod", pod.key, None)
    decisions = decide(cache.start_inputs(NOW), cache.pending.values())
    assert decisions.victims == []
    return {pod.name: assignment.node for pod, assignment in decisions.bindings}


def raised(cluster, name, resource, amount, *sides):
    """The quota, with `amount` more of the resource in its min, its max or both."""
    [item] = (item for item in cluster.objects["ElasticQuota"] if item["metadata"]["name"] == name)
    quota = cluster.state.tree.quotas[name]
    limits = {side: format_resources(total((getattr(quota, side), {resource: amount}))) for side in sides}
    return item | {"spec": item["spec"] | limits}


WAITING = (
    *(teams.GANG, teams.BEYOND_MIN, teams.OVER_LIMIT, teams.WAITS_FOR_VOLUME),
    *(teams.FRAGMENTED, teams.WAITING_LENDER, teams.LACKS_POD_GROUP),
)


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


def test_no_gpu_pod_gets_past_its_quota(cluster):
    """In a large cluster's backlog, a team with no GPU max asks for cards, and that is rightly reported."""
    found = holes(cluster.state, cluster.inputs.nodes.profiles)
    assert [hole for hole in found if hole.cards or cluster.size.nodes < 200] == []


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
        (teams.WAITING_LENDER, set(), "Insufficient nvidia.com/gpu"),
    ],
)
def test_a_pending_pod_waits_for_the_reason_that_its_condition_gives(cluster, team, checks, said):
    [pod] = cluster.pending[team]
    assert {shortfall.check for shortfall in admit(cluster.state, pod).shortfalls} == checks
    assert said in {waiting.key: message for waiting, message in cluster.decisions.messages}[pod.key]


def test_running_pods_pass_the_schedulers_filters(cluster):
    """Without the load filter, which judges a new pod by an estimate and not by what it uses."""
    simulation = NodeSimulation(cached(cluster.objects | {"NodeMetric": []}).start_inputs(NOW).nodes)
    for pod in (pod for pod in cluster.pods if pod.node):
        simulation.evict(pod)
        assert simulation.fits(pod, pod.node), pod.key
        simulation.restore(pod)
        assert (pod.scheduler, pod.priority) == ("koord-scheduler", PRIORITY_CLASSES[pod.priority_class_name])


def test_the_simulator_starts_and_preempts_nothing_at_first(cluster):
    assert (cluster.decisions.bindings, cluster.decisions.victims) == ([], [])
    told = {pod.key for pod, _ in cluster.decisions.messages}
    assert told == {key for key, pod in cluster.cache.pending.items() if not pod.gated}


@pytest.mark.parametrize(
    ("team", "cause"),
    [
        (teams.GANG, "quota"),
        (teams.BEYOND_MIN, "quota"),
        (teams.OVER_LIMIT, "quota"),
        (teams.WAITING_LENDER, "borrowed"),
        (teams.LACKS_POD_GROUP, "gang"),
    ],
)
def test_each_story_has_its_cause(cluster, team, cause):
    assert (cluster.starts[team].pods, cluster.starts[team].cause) == (0, cause)


def test_one_team_is_owed_cards_that_nothing_takes_back(cluster):
    owed = owed_quotas(cluster.inputs, start_pending(cluster.inputs, group_pods(cluster.cache.pending.values())))
    assert {name: one.amounts for name, one in owed.items()} == {teams.WAITING_LENDER: {"gpu": 2 * UNIT}}
    assert [(one.quota, one.outlook) for one in owed[teams.WAITING_LENDER].holders] == [
        (teams.GPU_BORROWER, "revoking_off")
    ]


def test_a_reclaim_starts_the_team_that_is_owed(cluster):
    trials = Trials(cluster.inputs, Goal(teams.WAITING_LENDER))
    [victim] = choose_victims(trials)
    assert victim.namespace == teams.GPU_BORROWER
    assert [harm.code for harm in review(trials, [victim]).harms] == ["evicts", "may_be_taken"]
    assert started_after(cluster, deleted=[victim]) == {"vision-detector-0": victim.node}


def test_only_its_volume_keeps_one_pod_waiting(cluster):
    start = cluster.starts[teams.WAITS_FOR_VOLUME]
    assert (start.pods, start.unchecked) == (1, ["volumes"])


def test_ten_free_cards_do_not_make_room_for_eight(cluster):
    if cluster.size.nodes < 26:
        assert teams.FRAGMENTED not in cluster.starts
        return
    start = cluster.starts[teams.FRAGMENTED]
    assert (start.pods, start.blockers[0].resources, start.diagnosis.never_fits) == (0, (CARDS,), False)
    assert "quota" not in {blocker.code for blocker in start.blockers}
    assert sorted(filter(None, (node.used.count(0) for node in start.diagnosis.cards))) == [3, 3, 4]
    first = min(node.name for node in cluster.nodes if node.name.startswith("gpu-a100"))
    in_the_way = [pod for pod in cluster.placed[first] if CARDS in pod.request.containers]
    assert started_after(cluster, deleted=in_the_way)["llm-finetuning-sft-70b-0"] == first


def test_a_higher_max_starts_the_pod_of_the_first_task(cluster):
    [pod] = cluster.pending[teams.OVER_LIMIT]
    [short] = admit(cluster.state, pod).shortfalls
    assert started_after(cluster, raised(cluster, teams.OVER_LIMIT, "cpu", short.missing, "max")).keys() == {pod.name}


def test_more_cards_in_its_quota_start_the_whole_gang(cluster):
    gang = cluster.pending[teams.GANG]
    [short] = admit(cluster.state, *gang).shortfalls
    lineage = cluster.state.tree.lineage(teams.GANG)
    quotas = [raised(cluster, name, CARDS, short.missing, "max") for name in lineage]
    assert started_after(cluster, *quotas).keys() == {pod.name for pod in gang}


def test_its_pod_group_starts_the_other_gang(cluster):
    group = manifest("PodGroup", "experimentation-sweep", teams.LACKS_POD_GROUP, spec={"minMember": 3})
    assert started_after(cluster, group).keys() == {pod.name for pod in cluster.pending[teams.LACKS_POD_GROUP]}


def test_the_lender_starts_where_the_borrower_leaves(cluster):
    held = next(pod for pod in cluster.pods if pod.namespace == teams.GPU_BORROWER and CARDS in pod.request.containers)
    assert started_after(cluster, deleted=[held]) == {"vision-detector-0": held.node}


BACKLOG_BLOCKERS = {
    "quota": {"quota"},
    "cpu": {"resources", "taint"},
    "cards": {"resources", "selector"},
    "selector": {"selector", "taint"},
    "taint": {"taint", "selector"},
    "gang": {"gang"},
    "pod_affinity": {"pod_affinity", "taint"},
    "gated": {"gated"},
}


def test_the_backlog_waits_for_the_planned_reasons(cluster):
    planned = {pod.team.name: pod.waits_for for pod in Layout(cluster.size).pending if pod.team.name not in WAITING}
    assert len(planned) == min(cluster.size.nodes // 25, cluster.size.quotas - teams.FIXED_QUOTAS)
    for team, reason in planned.items():
        start = cluster.starts[team]
        assert (start.pods, {blocker.code for blocker in start.blockers}) == (0, BACKLOG_BLOCKERS[reason])


def test_the_largest_cluster_has_a_backlog_of_200_shapes():
    backlog = [pod for pod in Layout(Size(5000, 40_000, 5000)).pending if pod.team.name not in WAITING]
    assert (len(backlog), len({(pod.millicores, pod.mebibytes) for pod in backlog})) == (2000, 200)


def test_the_manuals_job_becomes_a_batch_job_and_starts(cluster):
    manual = (Path(__file__).parents[2] / "docs/demo.md").read_text()
    job = yaml.safe_load(manual.split("```yaml")[1].split("```")[0])
    planned = read_workload(job, cluster.cache.admission_inputs(NOW))
    assert planned.pod_sets[0].pod.request.containers.keys() == {BATCH_CPU, BATCH_MEMORY}
    assert start_of(cluster.inputs, planned).pods == 3


def test_pods_that_request_half_of_a_card_start(cluster):
    half = {"koordinator.sh/gpu": "50"}
    spec = {
        "schedulerName": "koord-scheduler",
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "serve", "resources": {"limits": half}}],
    }
    job = manifest("Job", "serve", "vision", spec={"parallelism": 2, "template": {"spec": spec}})
    assert start_of(cluster.inputs, read_workload(job, cluster.cache.admission_inputs(NOW))).pods == 2


@pytest.fixture(scope="module")
def enforced(cluster):
    """The same cluster as `koordui demo` runs it."""
    found, chain = settled(replace(cluster.size, enforced=True)), Decorators({})
    enforcement = Enforcement(chain, chain.compute([], found.pods, found.nodes, CONFIG, NOW).demand)
    found.inputs = replace(found.inputs, enforcement=enforcement)
    found.answers = start_pending(found.inputs, group_pods(found.cache.pending.values()))
    found.starts = {workload.pods[0].labels["app.kubernetes.io/part-of"]: start for workload, start in found.answers}
    return found


def test_enforced_budgets_change_no_other_story(cluster, enforced):
    causes = {team: start.cause for team, start in enforced.starts.items()}
    assert causes == {team: start.cause for team, start in cluster.starts.items()} | {teams.LACKS_BUDGET: "budget"}
    assert owed_quotas(enforced.inputs, enforced.answers).keys() == {teams.WAITING_LENDER}
    assert len(enforced.pods) == cluster.size.pods
    assert defects(enforced.quotas, CONFIG) == []
    if cluster.size == Size():
        # docs/first-task.md has the numbers of this quota.
        assert enforced.state.statuses[teams.OVER_LIMIT] == cluster.state.statuses[teams.OVER_LIMIT]


def test_gated_pods_are_left_alone_at_first(enforced):
    pending = enforced.cache.pending.values()
    assert {BUDGET_GATE in pod.gates for pod in pending if CARDS in pod.request.containers} == {True}
    assert releases(enforced.inputs, pending) == []
    assert (enforced.decisions.bindings, enforced.decisions.victims) == ([], [])
    assert not any(pod.gated for pod, _ in enforced.decisions.messages)


def test_one_more_card_of_budget_starts_the_pod_that_lacks_it(enforced):
    [workload] = [workload for workload, start in enforced.answers if start.cause == "budget"]
    advice = answer(enforced.inputs, workload).advice[0]
    assert (advice.message, advice.starts) == ("Raise the H100 budget of model-evaluation to 1 card.", 1)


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
