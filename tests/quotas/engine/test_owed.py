"""What a quota is owed and who holds it. Pods that wait for another reason are owed nothing."""

import random

import pytest

from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from noderesources.engine.records import GPU_MODEL
from quotas.engine.decorators import load
from quotas.engine.demand import is_pending
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.owed import owed_quotas
from quotas.engine.records import BUDGETS, DEFAULT
from quotas.engine.start.answer import answer
from quotas.engine.start.claim_search import ClaimSearch
from quotas.engine.start.scheduler import start_pending
from quotas.engine.workloads import group_pods
from tests.builders import node, pod, quota
from tests.quotas.engine.test_start import gang
from tests.quotas.engine.worlds import GPU, inputs_of, read, uneven_cluster

CARDS = {"cpu": 64, GPU: 8}


def machines(count=1, size=CARDS, **spec):
    return [
        node(f"n{index}", allocatable=size, labels={"host": f"n{index}"}) | {"spec": spec} for index in range(count)
    ]


def team(name, least, most=16, **more):
    return quota(name, min={GPU: least}, max={GPU: most}, **more)


def pods(owner, count, cards=1, node=None, *, name=None, requests=None, **more):
    names = (f"{name or owner}-{node or 'waits'}-{index}" for index in range(count))
    return [pod(name, quota=owner, requests=requests or {GPU: cards}, node=node, **more) for name in names]


def run(manifests, **options):
    inputs = inputs_of(manifests, **options)
    return inputs, start_pending(inputs, group_pods(filter(is_pending, read(POD, manifests))))


def owed(*manifests, **options):
    """By quota: the amounts, and each holder's excess and outlook."""
    return {
        name: (
            {resource: amount / UNIT for resource, amount in one.amounts.items()},
            {holder.quota: (holder.excess / UNIT, holder.outlook) for holder in one.holders},
        )
        for name, one in owed_quotas(*run(manifests, **options)).items()
    }


LENT = [*machines(), team("a", 4), team("b", 4), *pods("b", 8, node="n0")]
HELD_BY_B = {"a": ({"gpu": 4}, {"b": (4, "revoking_off")})}


def test_a_lender_is_owed_no_more_than_its_min_however_many_workloads_wait():
    assert owed(*LENT, *pods("a", 7)) == HELD_BY_B
    assert owed(*LENT, *pods("a", 2, cards=3)) == {"a": ({"gpu": 3}, {"b": (4, "revoking_off")})}


def test_the_answer_names_the_holder_and_does_not_clear_quota():
    inputs, [(workload, start)] = run([*LENT, *pods("a", 1, cards=4)])
    assert start.summary.endswith(
        "The pod is within the min of a, which is owed 4 GPU cards for it. Others are over their share: b by 4 GPU "
        "cards. The scheduler does not take that back, because monitorAllQuotas is off."
    )
    assert "Quota is not what" not in answer(inputs, workload).explanation.summary


@pytest.mark.parametrize(
    "waiting",
    [
        pods("a", 1, cards=5),
        pods("a", 1, requests={GPU: 1, "cpu": 65}),
        pods("a", 1, spec={"schedulingGates": [{"name": "queue"}]}),
        pods("a", 1, spec={"nodeSelector": {"host": "gone"}}),
        pods("a", 1, spec={"schedulerName": "unknown"}),
        pods("a", 2, annotations=gang(3)),
        pods("a", 5, annotations=gang(5)),
    ],
    ids=["beyond min", "never fits", "gate", "selector", "scheduler", "incomplete gang", "gang beyond min"],
)
def test_a_pod_that_waits_for_another_reason_is_owed_nothing(waiting):
    assert owed(*LENT, *waiting) == {}


def test_a_pod_that_does_not_tolerate_the_holders_node_is_owed_nothing():
    tainted = machines(taints=[{"key": "k", "effect": "NoSchedule"}])
    assert owed(*tainted, *LENT[1:], *pods("a", 1)) == {}


def test_a_holder_of_cards_is_not_blamed_for_a_lack_of_cpu():
    hog = pods("b", 1, node="n0", requests={GPU: 6, "cpu": 64})
    assert owed(*machines(), team("a", 4), team("b", 0, 2), *hog, *pods("a", 1, requests={GPU: 1, "cpu": 1})) == {}


def test_a_gang_is_owed_its_whole_minimum_although_a_part_fits():
    running = pods("b", 6, node="n0")
    found = owed(*machines(), team("a", 4), team("b", 4), *running, *pods("a", 4, annotations=gang(4)))
    assert found == {"a": ({"gpu": 4}, {"b": (2, "revoking_off")})}


def test_a_gang_is_owed_nothing_if_only_a_part_of_it_would_start():
    teams = team("a", 8), team("b", 0), team("c", 8)
    running = *pods("b", 8, node="n0"), *pods("c", 8, node="n1")
    spread = pods("a", 2, cards=4, annotations=gang(2))
    for one in spread:
        one["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    assert owed(*machines(2), *teams, *running, *spread) == {}


def test_the_different_pods_of_one_workload_add_up():
    members = *pods("a", 1, cards=3, name="big", annotations=gang(2)), *pods("a", 1, annotations=gang(2))
    assert owed(*LENT, *members) == HELD_BY_B


def test_a_holder_in_another_department_counts_only_if_that_department_is_over_too():
    tree = [
        *(team(name, 8, 24, is_parent=True) for name in ("north", "south", "west")),
        team("a", 8, parent="north"),
        *(team(name, 4, parent="south") for name in ("inside", "sibling")),
        team("b", 8, parent="west"),
    ]
    running = *pods("inside", 8, node="n0"), *pods("b", 8, node="n1"), *pods("b", 8, node="n2")
    found = owed(*machines(3), *tree, *running, *pods("a", 1, cards=8), *pods("sibling", 1, cards=4))
    assert found == {
        "a": ({"gpu": 8}, {"b": (8, "revoking_off")}),
        "sibling": ({"gpu": 4}, {"inside": (4, "revoking_off")}),
    }


def test_every_holder_is_named_although_one_would_do_for_each_workload():
    running = *pods("b", 4, node="n0"), *pods("c", 4, node="n0")
    found = owed(*machines(), team("a", 8), team("b", 0), team("c", 0), *running, *pods("a", 8))
    assert found == {"a": ({"gpu": 8}, {"b": (4, "revoking_off"), "c": (4, "revoking_off")})}


@pytest.mark.parametrize(
    ("holder", "options", "name"), [(None, {}, DEFAULT), (None, {"DisableDefaultQuota": True}, ""), ("b", {}, "b")]
)
def test_cards_that_no_runtime_limits_are_held_too(holder, options, name):
    running = pods(holder, 8, node="n0", name="stray")
    found = owed(*machines(), team("a", 4), quota("b", max=10), *running, *pods("a", 1, cards=4), **options)
    assert found == {"a": ({"gpu": 4}, {name: (8, "not_limited")})}


def test_the_default_quota_holds_what_it_takes_off_every_runtime():
    tree = *machines(), quota("a", min=60, max=64), *pods("a", 1, requests=60)
    assert owed(*tree, *pods(None, 1, node="n0", name="stray", requests=10)) == {
        "a": ({"cpu": 60}, {DEFAULT: (10, "not_limited")})
    }
    assert owed(*tree, pod("agent", requests=10, node="n0", owner="DaemonSet/agent")) == {}


def test_free_cards_on_different_nodes_are_nobodys_debt():
    running = *pods("b", 4, node="n0"), *pods("b", 4, node="n1")
    assert owed(*machines(2), team("a", 8), team("b", 0), *running, *pods("a", 1, cards=8)) == {}


def test_a_borrower_within_its_runtime_holds_the_share_once_the_rest_is_cordoned():
    nodes = machines()[0], machines(2, unschedulable=True)[1]
    found = owed(*nodes, team("a", 8), team("b", 0), *pods("b", 8, node="n0"), *pods("a", 1, cards=8))
    assert found == {"a": ({"gpu": 8}, {"b": (8, "within_runtime")})}


def test_a_holder_that_is_over_only_by_rounding_is_not_blamed():
    teams = [quota(name, min=10, max=30) for name in "abc"]
    running = *pods("b", 1, node="n0", requests="6667m"), *pods("c", 1, node="n0", requests="6668m")
    inputs, starts = run([*machines(size={"cpu": 20}), *teams, *running, *pods("a", 1, requests="6666m")])
    assert inputs.quotas.statuses["c"].used["cpu"] > inputs.quotas.statuses["c"].runtime["cpu"]
    assert (starts[0][1].cause, owed_quotas(inputs, starts)) == ("resources", {})


def test_non_preemptible_pods_hold_a_share_only_beyond_their_quotas_own():
    waiting = pods("a", 1, cards=4, spec={"nodeSelector": {"host": "n0"}})
    fixed = pods("b", 8, node="n0", preemptible=False)
    found = owed(*machines(), team("a", 4), team("b", 4), *fixed, *waiting, monitorAllQuotas=True)
    assert found == {"a": ({"gpu": 4}, {"b": (4, "not_preemptible")})}
    assert owed(*machines(2), team("a", 4), team("b", 8), *fixed, *pods("b", 8, node="n1"), *waiting) == {}


def test_revoking_takes_it_back_unless_the_least_important_pod_has_no_cards():
    state = *machines(), team("a", 4), team("b", 4), *pods("b", 8, node="n0", priority=5), *pods("a", 1, cards=4)
    assert owed(*state, monitorAllQuotas=True)["a"][1] == {"b": (4, "revoked")}
    helper = pod("helper", quota="b", requests=1, node="n0", priority=1)
    assert owed(*state, helper, monitorAllQuotas=True)["a"][1] == {"b": (4, "revoking_misses")}
    assert owed(*state, monitorAllQuotas=True, enableRuntimeQuota=False)["a"][1] == {"b": (4, "runtime_off")}


def test_a_full_parent_is_held_by_the_sibling_even_on_empty_nodes():
    tree = team("dept", 8, 8, is_parent=True), team("a", 4, 8, parent="dept"), team("b", 4, 8, parent="dept")
    state = *machines(2), *tree, *pods("b", 8, node="n0"), *pods("a", 4, annotations=gang(4))
    assert owed(*state, enableCheckParentQuota=True) == HELD_BY_B
    assert owed(*state) == {}


def test_the_one_node_that_would_do_is_found_among_hundreds():
    others = [pod for index in range(299) for pod in pods("c", 1, cards=7, node=f"n{index}")]
    borrowed = [pod for index in range(299) for pod in pods("b", 1, node=f"n{index}")]
    teams = team("a", 8), team("b", 0, 400), team("c", 2093, 2093)
    found = owed(*machines(300), *teams, *others, *borrowed, *pods("b", 8, node="n299"), *pods("a", 1, cards=8))
    assert found == {"a": ({"gpu": 8}, {"b": (8, "revoking_off")})}


def test_in_any_cluster_a_debt_is_within_min_and_the_search_changes_no_answer(monkeypatch):
    debts = 0
    for seed in range(400):
        manifests, options = uneven_cluster(random.Random(seed))
        inputs, starts = run(manifests, **options)
        for name, one in owed_quotas(inputs, starts).items():
            debts += 1
            assert all(0 < amount <= one.mins[key] - one.used[key] for key, amount in one.amounts.items()), seed
            assert {holder.resource for holder in one.holders} == one.amounts.keys(), seed
            assert all(holder.quota != name and holder.excess > 0 for holder in one.holders), seed
        with monkeypatch.context() as patch:
            patch.setattr(ClaimSearch, "claim", lambda *_: None)
            assert [start.pods for _, start in run(manifests, **options)[1]] == [start.pods for _, start in starts]
    assert debts > 3


@pytest.mark.parametrize(("budget", "expected"), [(4, HELD_BY_B), (0, {})])
def test_a_pod_behind_the_budget_gate_is_owed_only_what_it_has_budget_for(budget, expected):
    h100 = node("n0", allocatable=CARDS, labels={GPU_MODEL: "H100"})
    budgeted = team("a", 4, annotations={BUDGETS: f'{{"H100": {budget}}}'})
    gated = pods("a", 1, cards=4, spec={"schedulingGates": [{"name": BUDGET_GATE}]})
    assert owed(h100, budgeted, *LENT[2:], *gated, enforced=load([])) == expected
