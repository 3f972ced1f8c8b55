"""Which pods pass the gate for budgets, and how they are narrowed."""

import contextlib
import json
import random
from collections import Counter

import pytest

from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from noderesources.engine.records import GPU_MODEL
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.enforcement import releasing
from quotas.engine.decorators import Decorator
from quotas.engine.enforcement import BUDGET_GATE, NARROWED_LABEL, BudgetedKeys, Keys, budgeted_keys
from quotas.engine.records import DEFAULT, ELASTIC_QUOTA, SYSTEM
from quotas.engine.start.releases import preview_enforcement
from tests.quotas.engine.budget_worlds import GANG, SPOT_CPU, Spot, World, machine, team, worker, workers
from tests.quotas.engine.worlds import GPU, NOW, read

NODES = [machine("a1", "A100"), machine("h1", "H100"), machine("cpu1", cards=0)]


def affinity(*terms, preferred=None):
    def term(operator, *values):
        return {"matchExpressions": [{"key": GPU_MODEL, "operator": operator, "values": list(values)}]}

    rules = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term(*one) for one in terms]}}
    if preferred:
        rules = {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term("In", preferred)}]
        }
    return {"affinity": {"nodeAffinity": rules}}


def decorated(world):
    records = (read(kind, world.manifests) for kind in (ELASTIC_QUOTA, POD, NODE))
    return world.decorators.compute(*records, world.inputs.quotas.config, NOW)


def test_a_pod_is_narrowed_first_and_let_go_only_afterwards():
    world = World(*NODES, team(budgets={"H100": 0}), worker("p"))
    [first] = world.releases()
    [narrowing] = first.narrowings
    assert (narrowing.node_selector, narrowing.absent) == ({GPU_MODEL: "A100"}, ())
    world.narrow(narrowing)
    [second] = world.releases()
    assert ([one.name for one in second.pods], second.narrowings) == (["p"], ())


def test_a_burst_fills_each_budget_and_no_more():
    world = World(*NODES, team(budgets={"A100": 3, "H100": 2}), worker("old", node="h1"), *workers(9, owner="Job/j"))
    assert Counter(world.work().values()) == {"A100": 3, "H100": 1}
    assert world.work() == {}
    world.remove("old")
    assert list(world.work().values()) == ["H100"]


def test_the_budgets_of_ancestors_are_shared_by_their_children():
    org = team("org", {"A100": 3, "H100": 0}, is_parent=True)
    children = team("left", {"A100": 1}, parent="org"), team("right", parent="org")
    world = World(*NODES, org, *children, *workers(3, "l", quota="left", age=1), *workers(3, "r", quota="right"))
    assert world.work() == dict.fromkeys(("l0", "r0", "r1"), "A100")


def test_a_model_needs_room_as_well_as_budget():
    neighbour = worker("full", 8, quota="other", node="a1")
    world = World(*NODES, team(budgets={"H100": 1}), team("other"), neighbour, *workers(2))
    assert world.work() == {"p0": "H100"}
    assert world.pods["p1"].node_selector == {}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "H100"}, {"p": "H100"}),
        ({"model": "H100", "cards": 2}, {}),
        ({"spec": affinity(("In", "H100", "T4"))}, {"p": "H100"}),
        ({"spec": affinity(("NotIn", "A100")), "cards": 2}, {}),
        ({"spec": affinity(preferred="H100")}, {"p": "H100"}),
        ({"spec": affinity(preferred="H100"), "cards": 2}, {"p": "A100"}),
        ({}, {"p": "A100"}),
    ],
)
def test_the_pods_own_selection_holds_and_scarce_budget_goes_last(fields, expected):
    assert World(*NODES, team(budgets={"A100": 4, "H100": 1}), worker("p", **fields)).work() == expected


def test_nodes_without_a_model_come_last_and_are_selected_by_affinity():
    nodes = [*NODES, machine("bare")]
    world = World(
        *nodes, team(budgets={"A100": 1, "H100": 0}), worker("p0"), worker("p1", spec=affinity(("NotIn", "T4")))
    )
    assert world.work() == {"p0": "A100", "p1": None}
    assert NodeSimulation(world.inputs.nodes).feasible_nodes(world.pods["p1"]) == ["bare"]


def test_a_pod_is_kept_off_a_forbidden_model_that_no_node_has_yet():
    world = World(machine("a1", "A100"), team(budgets={"H100": 0}), worker("p"))
    assert world.work() == {"p": "A100"}


@pytest.mark.parametrize(
    ("quota", "fields"),
    [
        (team(), {}),
        (team(), {"cards": 99, "gates": ("kueue.x-k8s.io/admission", BUDGET_GATE)}),
        (team(budgets={"H100": 0}), {"cards": 0}),
        (team(budgets={"H100": 0}), {"model": "A100"}),
        # An autoscaler adds such a node only for a pod that the scheduler has tried.
        (team(budgets={"H100": 0}), {"model": "T4"}),
    ],
)
def test_a_pod_that_no_budget_applies_to_goes_at_once_and_untouched(quota, fields):
    [release] = World(*NODES, quota, worker("p", **fields)).releases()
    assert ([one.name for one in release.pods], release.narrowings) == (["p"], ())


def test_another_gate_must_go_first_and_takes_no_budget_meanwhile():
    queued = worker("queued", age=5, gates=("kueue.x-k8s.io/admission", BUDGET_GATE))
    world = World(*NODES, team(budgets={"A100": 1, "H100": 0}), queued, worker("p"))
    assert world.work() == {"p": "A100"}
    world.remove("p")
    world.manifest("queued")["spec"]["schedulingGates"].pop(0)
    assert world.work() == {"queued": "A100"}


def test_priority_comes_first_and_then_age_even_within_a_workload():
    pods = [
        *(worker("a-new", owner="Job/a"), worker("a-old", owner="Job/a", age=9)),
        *(worker("b", age=5), worker("urgent", priority=10)),
    ]
    for budget, expected in enumerate(([], ["urgent"], ["urgent", "a-old"], ["urgent", "a-old", "b"])):
        assert set(World(*NODES, team(budgets={"A100": budget, "H100": 0}), *pods).work()) == set(expected)


@pytest.mark.parametrize("blocked", [worker("big", 3, age=5), worker("big", 1, cpu=99, age=5)])
def test_a_pod_that_quota_or_nodes_block_is_not_narrowed_and_takes_no_budget(blocked):
    world = World(*NODES, team(budgets={"A100": 3, "H100": 0}, cards=2), blocked, worker("p", 2))
    assert world.work() == {"p": "A100"}
    assert world.pods["big"].node_selector == {}


def test_a_pod_goes_if_it_can_preempt_but_prefers_a_model_with_room():
    low = worker("low", 8, quota="other", node="a1", priority=1)
    quotas = team(budgets={"H100": 4}, min={GPU: 16}), team("other")
    assert World(*NODES, *quotas, low, worker("p", 4, priority=9)).work() == {"p": "H100"}
    assert World(*NODES, *quotas, low, worker("p", 8, priority=9)).work() == {"p": "A100"}
    never = worker("p", 8, priority=9, spec={"preemptionPolicy": "Never"})
    assert World(*NODES, *quotas, low, never).work() == {}


def test_the_budget_of_victims_is_not_spent_before_they_are_gone():
    low = worker("low", 8, node="a1", priority=1)
    assert World(*NODES, team(budgets={"A100": 8, "H100": 0}), low, worker("p", 8, priority=9)).work() == {}


def test_a_pending_pod_without_the_gate_counts_on_every_model_that_it_can_get():
    quota = team(budgets={"A100": 2, "H100": 2})
    assert World(*NODES, quota, worker("early", 2, gates=()), worker("p")).work() == {}
    assert World(*NODES, quota, worker("early", 2, gates=(), model="A100"), worker("p")).work() == {"p": "H100"}
    assert World(*NODES, quota, worker("never-fits", 9, gates=()), worker("p")).work() == {"p": "A100"}


def test_a_narrowed_pod_keeps_its_budget_after_a_crash():
    world = World(*NODES, team(budgets={"A100": 1, "H100": 0}), worker("p"))
    world.narrow(world.releases()[0].narrowings[0])
    world.manifests.append(worker("urgent", priority=10))
    assert world.work() == {"p": "A100"}


def test_a_lagging_mirror_lets_only_the_first_of_two_narrowed_pods_go():
    world = World(*NODES, team(budgets={"A100": 1, "H100": 0}), worker("early"))
    lagging = world.copy()
    world.narrow(world.releases()[0].narrowings[0])
    for one in (world, lagging):
        one.manifests.append(worker("urgent", priority=10))
    world.narrow(lagging.releases()[0].narrowings[0])
    assert world.work() == {"early": "A100"}


def test_a_workload_on_which_the_engine_fails_keeps_no_other_gated(monkeypatch, caplog):
    def place(simulation, pod, place=NodeSimulation.place):
        if pod.name == "bad":
            raise ValueError
        return place(simulation, pod)

    monkeypatch.setattr(NodeSimulation, "place", place)
    world = World(*NODES, team(budgets={"H100": 0}), worker("bad"), worker("good"))
    [release], [undecided] = releasing._releases(world.inputs, world.pending)
    assert undecided.name == "bad"
    assert [one.name for one in release.pods] == ["good"]
    assert "default/Pod/bad" in caplog.text


def test_a_copied_label_does_not_get_a_pod_past_its_budget():
    copies = workers(3, model="A100", labels={NARROWED_LABEL: "1"})
    world = World(*NODES, team(budgets={"A100": 2, "H100": 0}), *copies, worker("free", labels={NARROWED_LABEL: "x"}))
    assert set(world.work()) == {"p0", "p1"}
    assert world.starts()["p2"].cause == "budget"


def test_a_pod_of_another_scheduler_goes_if_there_is_budget_and_room():
    world = World(*NODES, team(budgets={"A100": 1, "H100": 0}), *workers(2, spec={"schedulerName": "volcano"}))
    assert world.work() == {"p0": "A100"}
    assert [blocker.code for blocker in world.starts()["p1"].blockers] == ["budget", "scheduler"]


# Gangs


def test_a_gang_gets_one_model_that_has_budget_for_it():
    gang = workers(3, gang=("g", 3))
    assert World(*NODES, team(budgets={"A100": 2, "H100": 2}), *gang).work() == {}
    world = World(*NODES, team(budgets={"A100": 2, "H100": 3}), *gang)
    [release] = world.releases()
    assert len(release.narrowings) == 3
    assert set(world.work().values()) == {"H100"}


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [({"H100": 5}, ["H100"] * 5), ({"H100": 4}, ["A100"] * 5), ({"A100": 4, "H100": 4}, [])],
)
def test_a_gang_needs_room_for_its_minimum_and_budget_for_all_and_takes_the_roomiest_model(budgets, expected):
    neighbour = worker("n", 6, quota="other", node="a1")
    world = World(*NODES, team(budgets=budgets), team("other"), neighbour, *workers(5, gang=("g", 2)))
    assert list(world.work().values()) == expected


def test_the_members_that_wait_for_room_keep_their_budget():
    pods = *workers(3, cards=4, gang=("g", 2), age=5), worker("later")
    assert set(World(machine("a1", "A100", 9), team(budgets={"A100": 12}), *pods).work()) == {"p0", "p1", "p2"}


def test_a_gang_waits_for_its_minimum_and_later_members_follow_its_model():
    world = World(*NODES, team(budgets={"A100": 3, "H100": 4}), worker("p0", gang=("g", 2)))
    assert world.work() == {}
    world.manifests.append(worker("p1", gang=("g", 2)))
    assert world.work() == {"p0": "H100", "p1": "H100"}
    world.manifests.append(worker("p2", gang=("g", 2)))
    assert world.work() == {"p2": "H100"}
    for name in ("p0", "p1", "p2"):
        world.bind(name, "h1")
    world.manifests += [worker("p3", gang=("g", 2)), worker("p4", gang=("g", 2))]
    assert world.work() == {"p3": "H100"}


def test_a_gang_keeps_its_launcher_and_the_models_that_its_members_insist_on():
    launcher, quota = worker("launcher", 0, gates=(), gang=("g", 3)), team(budgets={"A100": 8, "H100": 2})
    members = worker("x", model="H100", gang=("g", 3)), worker("y", gang=("g", 3))
    assert World(*NODES, quota, launcher, *members).work() == {"x": "H100", "y": "H100"}
    members = members[0], worker("y", model="A100", gang=("g", 3))
    assert World(*NODES, quota, launcher, *members).work() == {"x": "H100", "y": "A100"}


def test_a_gang_group_goes_together_or_not_at_all():
    group = {f"{GANG}groups": json.dumps(["default/g", "default/h"])}
    pods = [*workers(2, "g", gang=("g", 2), annotations=group), *workers(2, "h", gang=("h", 2), annotations=group)]
    assert World(*NODES, team(budgets={"A100": 3, "H100": 1}), *pods).work() == {}
    assert set(World(*NODES, team(budgets={"A100": 3, "H100": 4}), *pods).work().values()) == {"H100"}
    world = World(*NODES, team(budgets={"A100": 2, "H100": 2}), *pods)
    assert [len(release.pods) for release in world.releases()] == [4]
    assert world.work() == {"g0": "A100", "g1": "A100", "h0": "H100", "h1": "H100"}


def test_a_gang_that_a_crash_left_half_narrowed_is_completed_before_anything_else():
    world = World(*NODES, team(budgets={"A100": 3, "H100": 0}), *workers(3, gang=("g", 3)))
    world.narrow(world.releases()[0].narrowings[0])
    world.manifests.append(worker("urgent", priority=10))
    [release] = world.releases()
    assert [one.pod.name for one in release.narrowings] == ["p1", "p2"]
    assert world.work() == dict.fromkeys(("p0", "p1", "p2"), "A100")


def test_a_half_narrowed_gang_keeps_all_its_gates_while_the_rest_has_no_room():
    world = World(*NODES, team(budgets={"H100": 0}), team("other"), *workers(3, gang=("g", 3)))
    world.narrow(world.releases()[0].narrowings[0])
    world.manifests.append(worker("n", 6, quota="other", node="a1"))
    assert world.work() == {}


def test_a_gang_that_a_crash_left_half_lifted_loses_its_other_gates():
    world = World(*NODES, team(budgets={"A100": 3, "H100": 0}), *workers(3, gang=("g", 3)))
    for narrowing in world.releases()[0].narrowings:
        world.narrow(narrowing)
    world.lift(world.pods["p0"])
    world.manifests.append(worker("urgent", priority=10))
    assert set(world.work()) == {"p1", "p2"}


# Plug-ins


class ReadsEveryLabel(Spot):
    def decorate_pod(self, pod, node_labels):
        return super().decorate_pod(pod, dict(node_labels))


@pytest.mark.parametrize("plugin", [Spot, ReadsEveryLabel])
def test_a_plug_ins_cap_is_enforced_by_the_label_that_it_reads(plugin):
    nodes = machine("spot1", cards=0, pool="spot"), machine("spot2", "A100", pool="spot")
    nodes += machine("steady1", cards=0, cpu=2, pool="steady"), machine("steady2", cards=0, cpu=1, pool="steady")
    world = World(*nodes, team(min={"cpu": 4}), *workers(9, cards=0), plugins={"spot": plugin})
    world.work()
    selectors = Counter(json.dumps(one.node_selector) for one in world.pending if not one.gated)
    assert selectors == {'{"pool": "steady"}': 3, '{"pool": "spot"}': 4}
    [budget] = [blocker for blocker in world.starts()["p8"].blockers if blocker.code == "budget"]
    assert budget.resources == (SPOT_CPU,)


def test_a_budget_and_a_plug_ins_cap_hold_together():
    nodes = [
        machine(f"{model}-{pool}", model, 2, pool=pool) for model in ("A100", "H100") for pool in ("spot", "steady")
    ]
    world = World(*nodes, team(budgets={"H100": 0}, min={"cpu": 1}), *workers(8), plugins={"spot": Spot})
    assert list(world.work().values()) == ["A100"] * 3
    assert Counter(one.node_selector["pool"] for one in world.pending if not one.gated) == {"steady": 2, "spot": 1}


def test_a_plug_in_that_fails_leaves_the_budgets_in_force():
    class Broken(Decorator):
        def decorate_pod(self, pod, node_labels):
            raise RuntimeError

    world = World(*NODES, team(budgets={"A100": 1, "H100": 0}), *workers(2), plugins={"broken": Broken})
    assert world.work() == {"p0": "A100"}


# Which pods get the gate, and the preview


def test_only_the_subtrees_below_a_cap_get_the_gate():
    org, child = team("org", {"H100": 0}, is_parent=True), team("child", parent="org", namespaces=["ml"])
    quotas = org, child, team("free", namespaces=["web"])
    assert budgeted_keys(None) == BudgetedKeys()
    assert budgeted_keys(decorated(World(*quotas))) == BudgetedKeys(Keys(("child", "org"), ("ml",)))
    with_default = budgeted_keys(decorated(World(*quotas, team(DEFAULT, {"H100": 1})))).gpu_pods
    assert (with_default.inverted, with_default.namespaces) == (True, ("web",))
    assert "free" in with_default.labels
    assert "child" not in with_default.labels
    by_plugin = budgeted_keys(decorated(World(*quotas, team(SYSTEM), plugins={"spot": Spot})))
    assert by_plugin.all_pods == Keys(("child", "free", "org"), ("ml", "web"))


def test_a_plug_in_does_not_gate_the_pods_of_no_team_such_as_koorduis_own():
    own, gpu = worker("own", 0, quota=None, gates=()), worker("gpu", quota=None, gates=())
    world = World(*NODES, team(), team(DEFAULT, {"H100": 0}), own, gpu, plugins={"spot": Spot})
    keys = budgeted_keys(decorated(world))
    assert (keys.all_pods, keys.gpu_pods.inverted) == (Keys(("team",)), True)
    assert {name: world.inputs.as_created(one).gated for name, one in world.pods.items()} == {"own": False, "gpu": True}


def test_a_gated_pod_without_cards_goes_even_if_no_node_is_large_enough():
    assert World(*NODES, team(budgets={"H100": 0}), worker("p", 0, cpu=5000)).work() == {"p": None}


def test_the_preview_names_exceeded_budgets_and_the_pods_that_would_wait():
    pending = worker("wants-h100", model="H100", gates=()), worker("any", gates=())
    world = World(*NODES, team(budgets={"H100": 0}), worker("running", 4, node="h1"), *pending)
    preview = preview_enforcement(world.inputs, decorated(world), world.pending)
    assert [(over.quota, over.resource, over.used) for over in preview.over] == [("team", "gpu-model/H100", 400 * UNIT)]
    assert [workload.name for workload, _ in preview.waiting] == ["Pod/wants-h100"]


# Properties


class Crash(Exception):
    pass


def random_burst(rng, number):
    fields = {"quota": rng.choice(["left", "right"]), "priority": rng.choice([0, 0, 5]), "age": rng.randrange(9)}
    fields |= {"cards": rng.choice([1, 1, 2]), "model": rng.choice([None, None, None, "A100", "H100"])}
    size = rng.randint(1, 4)
    gang = (f"g{number}", rng.randint(1, size)) if rng.random() < 0.4 else None
    return workers(size, f"b{number}-", gang=gang, **fields)


def crashing_pass(rng, world, mirror, crash):
    """One pass of the worker on a mirror that may lag. A patch applies only to the pod that it was made for."""
    with contextlib.suppress(Crash):
        for release in mirror.releases():
            for step in release.narrowings or release.pods:
                if rng.random() < crash:
                    raise Crash
                name = (step.pod if release.narrowings else step).name
                if not (current := world.pods.get(name)) or current.node:
                    continue
                if not release.narrowings:
                    world.lift(step)
                elif NARROWED_LABEL not in current.labels:
                    world.narrow(step)


def held(world, labels, quotas, resource):
    """Summed from the manifests, without the engine."""
    pods = [one for one in world.pods.values() if one.node and one.quota_label in quotas]
    if resource == "spot":
        return sum(one.request.containers["cpu"] for one in pods if labels[one.node].get("pool") == "spot") / UNIT
    return sum(one.request.containers[GPU] for one in pods if labels[one.node].get(GPU_MODEL) == resource) / UNIT


@pytest.mark.parametrize("seed", range(25))
def test_no_sequence_of_bursts_crashes_and_bindings_overspends(seed):
    rng = random.Random(seed)
    models, plugins = ["A100", "H100", "L4"], {"spot": Spot} if seed % 3 == 0 else {}
    nodes = [
        machine(f"n{index}", model, rng.choice([2, 4, 8]), pool=rng.choice(["spot", "steady"]))
        for index, model in enumerate([*models, *models[:2], rng.choice([None, "L4"])])
    ]
    labels = {one["metadata"]["name"]: one["metadata"]["labels"] for one in nodes}
    members = {"org": ("left", "right"), "left": ("left",), "right": ("right",)}
    budgets = {name: {model: rng.randint(0, 6) for model in models if rng.random() < 0.7} for name in members}
    budgets["org"].setdefault("H100", 3)
    spot = {"org": 6, "left": 2, "right": 4}
    quotas = [
        team(
            name,
            budgets[name],
            min={"cpu": spot[name]},
            **({"is_parent": True} if name == "org" else {"parent": "org"}),
        )
        for name in members
    ]
    world = World(*nodes, *quotas, plugins=plugins)
    history = [world.copy()]
    for step in range(45):
        action = rng.random()
        if action < 0.25:
            world.manifests += random_burst(rng, step)
        elif action < 0.65:
            # The mirror may be any state since the one that the worker saw last.
            del history[: rng.randrange(len(history))]
            crashing_pass(rng, world, history[0], crash=rng.choice([0, 0.3]))
        elif action < 0.92:
            # This scheduler is the worst case. It ignores quotas and gangs, and takes any node that fits.
            for one in world.pending:
                feasible = (
                    [] if one.gated or rng.random() < 0.3 else NodeSimulation(world.inputs.nodes).feasible_nodes(one)
                )
                if feasible:
                    world.bind(one.name, rng.choice(feasible))
        elif world.pods:
            world.remove(rng.choice(sorted(world.pods)))
        history.append(world.copy())
        for name, below in members.items():
            for resource, limit in (budgets[name] | ({"spot": spot[name]} if plugins else {})).items():
                assert held(world, labels, below, resource) <= limit, (step, name, resource)
    # Once the worker has caught up, the pending list agrees with it about every pod.
    expected = sum(start.releasing for start in world.starts().values())
    assert len(world.work()) >= expected
    assert not any(start.releasing or (start.held and not start.blockers) for start in world.starts().values())
