"""What the start engine says and advises while budgets are enforced."""

import gc
import json
import weakref

import pytest
from msgspec.structs import replace

from koordui.cli import main
from koordui.core.quantity import UNIT
from quotas import redact
from quotas.engine.enforcement import BUDGET_GATE, POLICY_NAME
from quotas.engine.owed import owed_quotas
from quotas.engine.reclaim.search import choose_victims
from quotas.engine.reclaim.trials import Goal, Trials
from quotas.engine.start.answer import answer
from quotas.engine.start.scheduler import start_pending
from quotas.engine.workloads import group_pods
from tests.builders import job
from tests.quotas.engine.budget_worlds import World, machine, team, worker, workers
from tests.quotas.engine.worlds import GPU

NODES = [machine("a1", "A100"), machine("h1", "H100"), machine("cpu1", cards=0)]
POLICY = {
    "apiVersion": "admissionregistration.k8s.io/v1beta1",
    "kind": "MutatingAdmissionPolicy",
    "metadata": {"name": POLICY_NAME},
}


def codes(start):
    return [blocker.code for blocker in start.blockers]


def advice_for(world, name, visible=None):
    starts = start_pending(world.inputs, group_pods(world.pending))
    [workload] = [workload for workload, _ in starts if workload.name.endswith(f"/{name}")]
    found = answer(world.inputs, workload, [other for other, start in starts if start.pods], visible=visible)
    return {advice.code: advice for advice in found.advice}


def test_a_pod_with_no_budget_left_names_each_budget_and_what_is_held():
    org = team("org", {"A100": 4}, is_parent=True)
    quotas = org, team(budgets={"H100": 0}, parent="org"), team("other", parent="org")
    start = World(*NODES, *quotas, worker("old", 3, quota="other", node="a1"), *workers(2, owner="Job/j")).starts()["j"]
    assert (start.pods, start.held, start.releasing, codes(start)) == (1, 2, 1, ["budget"])
    assert start.blockers[0].message == (
        "The A100 budget of org is 4 cards. Running pods hold 3 cards and pending pods that are ahead take 1 card, so "
        "there is no room for 1 card more. The H100 budget of team is 0 cards."
    )
    assert set(start.blockers[0].mentions) == {"org", "team"}
    [hidden] = redact.start(start, {"team"}, set()).blockers
    assert "org" not in repr(hidden)
    assert hidden.message == (
        "The H100 budget of team is 0 cards. A budget outside your subtree leaves too little A100 for it."
    )


def test_a_pod_behind_the_gate_shows_the_real_cause():
    full, quotas = worker("full", 8, quota="other", node="a1"), (team(budgets={"H100": 0}), team("other"))
    start = World(*NODES, *quotas, full, worker("p")).starts()["p"]
    assert codes(start) == ["resources", "budget"]
    assert not any("asks for" in step.message for step in start.diagnosis.filters)
    assert World(*NODES, team(budgets={"H100": 0}, cards=1), worker("p", 2)).starts()["p"].cause == "quota"
    assert World(*NODES, *quotas, worker("p", 9)).starts()["p"].never_fits
    queued = World(*NODES, *quotas, worker("p", gates=("kueue", BUDGET_GATE)))
    [blocker] = queued.starts()["p"].blockers
    assert "gate kueue holds" in blocker.message
    assert "gate kueue from" in advice_for(queued, "p")["remove_gate"].message


def test_room_is_judged_on_all_the_models_that_have_budget():
    others = [worker(name, 7, quota="other", node=name) for name in ("a1", "l1")]
    world = World(*NODES, machine("l1", "L4"), team(budgets={"H100": 0}), team("other"), *others, worker("p", 2))
    start = world.starts()["p"]
    assert (codes(start), start.blockers[0].nodes) == (["resources", "budget"], 2)


def test_a_gang_that_exceeds_every_budget_is_told_of_all_of_them():
    start = World(*NODES, team(budgets={"A100": 2, "H100": 1}), *workers(3, gang=("g", 3))).starts()["g"]
    assert start.summary == (
        "No pod starts. A gang passes koordui's gate as a whole, so it needs budget for 3 pods at once. The A100 "
        "budget of team is 2 cards, which is too little for 3 cards. The H100 budget of team is 1 card, which is too "
        "little for 3 cards."
    )


def test_a_rolling_update_at_the_budget_is_told_what_lets_it_go_on():
    old, new = worker("old", node="a"), worker("new", owner="ReplicaSet/web-2", labels={"pod-template-hash": "2"})
    world = World(machine("a", "A100"), team(budgets={"A100": 1}), old, new, worker("other"))
    notes = {name: [note.code for note in start.notes] for name, start in world.starts().items()}
    assert notes == {"web-2": ["rolling_update"], "other": []}
    world.remove("old")
    world.remove("other")
    assert world.work() == {"new": "A100"}


def test_without_enforcement_the_gate_is_like_any_other():
    world = World(*NODES, team(budgets={"A100": 0, "H100": 0}), worker("gated"), worker("plain", gates=()))
    starts = start_pending(replace(world.inputs, enforcement=None), group_pods(world.pending))
    assert [(start.cause, start.held, start.notes) for _, start in starts] == [("gated", 0, []), ("", 0, [])]
    assert [note.code for note in world.starts()["plain"].notes] == ["not_gated"]


@pytest.mark.parametrize("gang", [None, ("g", 2)])
def test_a_pod_behind_the_gate_is_owed_only_what_its_budget_covers(gang):
    def owed(budget):
        quotas = team(budgets={"A100": budget, "H100": 0}, min={GPU: 8}), team("other")
        borrowed = [worker(f"b{index}", 2, quota="other", node=node) for index, node in enumerate(["a1", "h1"] * 4)]
        world = World(*NODES, *quotas, *borrowed, *workers(2, cards=2, owner="Job/j", gang=gang))
        found = owed_quotas(world.inputs, start_pending(world.inputs, group_pods(world.pending)))
        return {name: one.amounts["gpu"] // UNIT for name, one in found.items()}

    assert owed(8) == {"team": 4}
    assert owed(2) == ({} if gang else {"team": 2})
    assert owed(1) == {}


@pytest.mark.parametrize("gang", [None, ("g", 2)])
@pytest.mark.parametrize(("open_model", "closed_model", "node"), [("A100", "H100", "a1"), ("H100", "A100", "h1")])
def test_a_reclaim_clears_only_the_model_that_the_owed_pods_have_budget_for(gang, open_model, closed_model, node):
    quotas = team(budgets={open_model: 4, closed_model: 0}, min={GPU: 8}), team("other")
    borrowed = [
        worker(f"{name}-{index}", 2, quota="other", node=name, owner="Job/b")
        for name in ("a1", "h1")
        for index in range(4)
    ]
    world = World(*NODES, *quotas, *borrowed, *workers(2 if gang else 3, cards=2, owner="Job/j", gang=gang))
    victims = choose_victims(Trials(world.inputs, Goal("team")), ())
    assert [victim.node for victim in victims] == [node, node]
    for victim in victims:
        world.remove(victim.name)
    assert list(world.work().values()) == [open_model] * 2


def test_the_advice_raises_a_budget_by_what_the_nodes_have_room_for():
    quotas = team("org", {"H100": 4}, is_parent=True), team(budgets={"A100": 0, "H100": 2}, parent="org")
    world = World(*NODES, *quotas, worker("old", 2, node="h1"), *workers(9, owner="Job/j"))
    advice = advice_for(world, "j")["raise_budget"]
    assert advice.message == "Raise the H100 budget of team to 8 cards. Raise the H100 budget of org to 8 cards."
    assert advice.starts == 6


def test_the_advice_allows_for_earlier_pods_and_for_the_budget_of_other_models():
    pods = worker("first", 2, model="H100", age=9), *workers(4, owner="Job/j")
    world = World(*NODES, team(budgets={"A100": 0.5, "H100": 1}), *pods)
    advice = advice_for(world, "j")["raise_budget"]
    assert (advice.message, advice.starts) == ("Raise the A100 budget of team to 3 cards.", 4)
    world = World(*NODES, team(budgets={"A100": 0, "H100": 1}), *pods)
    assert advice_for(world, "j")["raise_budget"].message == "Raise the H100 budget of team to 6 cards."


def test_a_budget_and_a_max_that_are_both_too_low_make_two_steps():
    advice = advice_for(World(*NODES, team(budgets={"H100": 1}, cards=1), worker("p", 2, model="H100")), "p")
    assert (advice["raise_budget"].steps, advice["raise_budget"].starts) == (2, 1)


def test_a_pod_that_insists_on_a_model_is_told_that_another_has_budget():
    advice = advice_for(World(*NODES, team(budgets={"H100": 0}), worker("p", model="H100")), "p")
    assert [(code, one.starts) for code, one in advice.items()] == [("raise_budget", 1), ("drop_selector", 1)]


def test_a_subtree_user_gets_no_advice_about_a_hidden_budget():
    quotas = team("org", {"A100": 0, "H100": 0}, is_parent=True), team(budgets={"H100": 0}, parent="org")
    assert list(advice_for(World(*NODES, *quotas, worker("p")), "p", visible={"team"})) == ["wait_for_budget"]


def test_advice_to_create_a_pod_again_allows_for_the_gate_that_it_then_gets():
    early = worker("p", gates=(), spec={"nodeSelector": {"zone": "none"}})
    assert advice_for(World(*NODES, team(budgets={"H100": 0}), early), "p")["drop_selector"].steps == 1
    assert advice_for(World(*NODES, team(budgets={"A100": 0, "H100": 0}), early), "p")["drop_selector"].steps == 2


# evaluate


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(state, applied=(), *options):
        argv = ["evaluate", "-o", "json", *options]
        for flag, items in (([], state), (["--apply"], applied)):
            if items:
                (path := tmp_path / f"{len(flag)}.json").write_text(
                    json.dumps({"kind": "List", "apiVersion": "v1", "items": items})
                )
                argv += [*flag, str(path)]
        main(argv)
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("policy", "options", "starting"),
    [
        ([], [], 3),
        ([POLICY], [], 2),
        ([], ["--set", "enforceBudgets=true"], 2),
        ([POLICY], ["--set", "enforceBudgets=false"], 3),
    ],
)
def test_evaluate_enforces_budgets_if_the_state_has_the_policy_or_it_is_told_to(evaluate, policy, options, starting):
    state = [*NODES, team(budgets={"A100": 2, "H100": 0}), *policy]
    result = evaluate(state, [job("train", 3, worker("template", gates=()))], *options)
    assert result["workloads"][0]["start"]["pods"] == starting
    assert "skipped" not in [warning["code"] for warning in result["warnings"]]
    result = evaluate(state, workers(3, gates=()), *options)
    assert sum(entry["start"]["pods"] for entry in result["pending"]) == starting


def test_evaluate_refuses_another_value_for_enforcement(evaluate):
    [error] = evaluate(NODES, [], "--set", "enforceBudgets=maybe")["errors"]
    assert error["message"] == "enforceBudgets: Use true or false."


def test_a_workload_gets_back_the_budget_of_the_pods_that_it_replaces(evaluate):
    state = [*NODES, team(budgets={"A100": 2, "H100": 0}), POLICY, *workers(2, node="a1", owner="Job/train")]
    result = evaluate(state, [job("train", 3, worker("template", gates=()))])
    assert result["workloads"][0]["start"]["pods"] == 2


def test_no_reference_cycle_keeps_the_nodes_in_memory_after_a_run():
    world = World(*NODES, team(budgets={"H100": 1}), *workers(2, owner="Job/j"))
    inputs = world.inputs
    nodes = weakref.ref(inputs.nodes)
    gc.disable()
    try:
        start_pending(inputs, group_pods(world.pending))
        del inputs
        assert nodes() is None
    finally:
        gc.enable()
