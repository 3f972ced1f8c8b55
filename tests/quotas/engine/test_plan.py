from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quotas.engine import records
from tests.quotas.engine.changes import (
    KEY_GATE,
    PLAIN,
    ROOMY,
    PodLocations,
    difference,
    errors,
    full_tree,
    group,
    leaf,
    planned,
    random_walk,
)

DEPT = {"dept": group(cpu=10, memory=10), "a": leaf("dept", cpu=6, memory=4), "b": leaf("dept", cpu=4, memory=6)}
WITH_GPU = ROOMY | {"gpu": 8}
seeds = st.integers(0, 2**32).map(Random)
quick = settings(max_examples=100, derandomize=True, deadline=None)


def names(steps):
    return [step.name for step in steps]


def test_the_giver_goes_before_the_taker():
    change = {"a": leaf("dept", cpu=8, memory=4), "b": leaf("dept", cpu=2, memory=6)}
    assert names(planned(DEPT, change)) == ["b", "a"]


def test_opposite_shifts_patch_one_quota_twice():
    change = {"a": leaf("dept", cpu=4, memory=6), "b": leaf("dept", cpu=6, memory=4)}
    steps = planned(DEPT, change)
    assert names(steps) == ["a", "b", "a"]
    assert steps[0].after.min == {"cpu": 4, "memory": 4}


def test_a_parent_grows_before_its_children_and_shrinks_after_them():
    grown = DEPT | {"dept": group(cpu=20, memory=10), "a": leaf("dept", cpu=16, memory=4)}
    assert names(planned(DEPT, difference(DEPT, grown))) == ["dept", "a"]
    assert names(planned(grown, difference(grown, DEPT))) == ["a", "dept"]


def test_a_subtree_is_created_from_the_top_and_deleted_from_the_leaves():
    assert names(planned({}, DEPT)) == ["dept", "a", "b"]
    assert names(planned(DEPT, dict.fromkeys(DEPT))) == ["a", "b", "dept"]


def test_two_quotas_swap_namespaces():
    before = {"a": leaf(namespaces=["x"]), "b": leaf(namespaces=["y"])}
    assert len(planned(before, {"a": leaf(namespaces=["y"]), "b": leaf(namespaces=["x"])})) == 3


def test_a_parent_and_its_child_trade_places_without_a_cycle():
    before = {"a": group(), "b": group("a")}
    assert names(planned(before, {"a": group("b"), "b": group()})) == ["b", "a"]


def test_a_leaf_hands_over_its_busy_namespace_before_it_becomes_a_parent():
    change = {"a": group(), "child": leaf("a", namespaces=["x"])}
    assert names(planned({"a": leaf(namespaces=["x"])}, change, occupied=PodLocations(namespaces={"x"}))) == [
        "a",
        "a",
        "child",
    ]


def test_a_subtree_takes_its_min_along_inside_a_full_parent():
    before = {
        "org": group(cpu=10),
        "east": group("org", cpu=10),
        "west": group("org", cpu=0),
        "team": group("east", cpu=10),
        "squad": leaf("team", cpu=7),
    }
    steps = planned(before, {"east": group("org", cpu=0), "west": group("org", cpu=10), "team": group("west", cpu=10)})
    assert names(steps) == ["squad", "team", "east", "west", "team", "squad"]


def test_no_min_dips_where_an_order_of_whole_writes_exists():
    before = {
        "org": group(cpu=10),
        "east": group("org", cpu=5),
        "west": group("org", cpu=0),
        "idle": leaf("org", cpu=0),
        "team": leaf("east", cpu=5),
    }
    change = {
        "east": group("org", cpu=0),
        "west": group("org", cpu=5),
        "idle": leaf("org", cpu=5),
        "team": leaf("west", cpu=5),
    }
    assert names(planned(before, change)) == ["west", "team", "east", "idle"]


def test_a_new_key_needs_the_gate():
    change = {
        "dept": group(max=WITH_GPU, cpu=10, memory=10),
        "a": leaf("dept", max=WITH_GPU),
        "b": leaf("dept", max=WITH_GPU),
    }
    assert names(planned(DEPT, change, KEY_GATE)) == ["dept", "a", "b"]
    problems = errors(DEPT, change)
    assert {(problem.code, problem.field) for problem in problems} == {("no_order", "max.gpu")}
    assert "ElasticQuotaEnableUpdateResourceKey" in problems[0].message


def test_without_the_gate_leaves_can_move_to_a_new_parent_with_the_new_key():
    change = {"dept": None, "new": group(max=WITH_GPU), "a": leaf("new", max=WITH_GPU), "b": leaf("new", max=WITH_GPU)}
    assert names(planned(DEPT, change)) == ["new", "a", "b", "dept"]


def test_a_forced_write_waits_for_those_it_would_block():
    forced = leaf("dept", cpu=50, labels={records.ALLOW_FORCE_UPDATE: "true"})
    assert names(planned(DEPT, {"a": forced, "b": leaf("dept", cpu=3)})) == ["b", "a"]


def test_a_quota_is_recreated_in_another_namespace():
    steps = planned(DEPT, {"quotas/a": None, "a": leaf("dept", namespace="other")})
    assert [(bool(step.before), bool(step.after)) for step in steps] == [(True, False), (False, True)]


def test_a_long_chain_of_namespace_handovers():
    before = {f"q{i}": leaf(namespaces=[f"n{i}"]) for i in range(150)}
    assert len(planned(before, {f"q{i}": leaf(namespaces=[f"n{i + 1}"]) for i in range(150)})) < 300


@pytest.mark.parametrize("config", [PLAIN, KEY_GATE], ids=["plain", "gate"])
@quick
@given(random=seeds)
def test_any_valid_tree_can_become_any_other(config, random):
    before, after = (full_tree(random, drop_keys=config is KEY_GATE) for _ in range(2))
    change = difference(before, after)
    assert set(names(planned(before, change, config))) >= set(change)


@quick
@given(random=seeds, config=st.sampled_from([PLAIN, KEY_GATE]))
def test_accepted_writes_to_distinct_quotas_are_planned_with_one_step_each(random, config):
    before = full_tree(random)
    change = difference(before, random_walk(random, before, 60, config, once=True, force=True))
    assert sorted(names(planned(before, change, config))) == sorted(change)
