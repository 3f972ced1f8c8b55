from itertools import islice, permutations
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Invalid
from quotas.engine import records
from quotas.engine.independence import group_sizes
from quotas.engine.ordering import QuotaDiff
from quotas.engine.plan import plan_change
from quotas.engine.records import quota_from
from tests.quotas.engine.changes import (
    KEY_GATE,
    NO_PODS,
    PLAIN,
    difference,
    full_tree,
    group,
    leaf,
    random_walk,
    refusal,
    stored,
)

TEAMS = {name: leaf("dept", cpu=3) for name in "abc"}
DEPT = {"dept": group(cpu=12), **TEAMS}


def groups(specs, change, config=PLAIN):
    steps = plan_change(stored(specs), change, NO_PODS, config).steps
    diffs = [
        QuotaDiff(step.name, *(side and quota_from(step.name, side) for side in (step.before, step.after)))
        for step in steps
    ]
    remaining = iter(steps)
    return [list(islice(remaining, size)) for size in group_sizes(diffs, config)]


def names(specs, change, config=PLAIN):
    return ["".join(step.name for step in steps) for steps in groups(specs, change, config)]


def with_min(cpu):
    return {name: leaf("dept", cpu=cpu) for name in TEAMS}


def test_new_quotas_go_level_by_level():
    departments = {name: group(cpu=12) for name in "pq"}
    teams = {name: leaf(parent, cpu=2) for name, parent in zip("abcdefg", "pqpqpqp", strict=True)}
    assert names({}, departments | teams) == ["pq", "abcdefg"]


def test_siblings_grow_or_go_together():
    assert names(DEPT, with_min(4)) == ["abc"]
    assert names(DEPT, dict.fromkeys(DEPT)) == ["abc", "dept"]


def test_the_first_sibling_that_shrinks_is_not_overtaken():
    assert names(DEPT, with_min(2)) == ["a", "bc"]


def test_a_namespace_is_given_up_before_it_is_taken():
    before = {"a": leaf(), "b": leaf(namespaces=["x"])}
    assert names(before, {"a": leaf(namespaces=["x"]), "b": leaf()}) == ["b", "a"]


def test_each_move_goes_alone():
    assert names(DEPT, {name: leaf(cpu=3) for name in TEAMS}) == ["a", "b", "c"]


def test_quotas_whose_guarantee_is_checked_go_alone():
    in_tree = {name: leaf(labels={records.TREE_ID: "t"}) for name in "ab"}
    assert names({}, in_tree) == ["ab"]
    assert names({}, in_tree, KoordinatorConfig(guarantee_usage=True)) == ["a", "b"]


def test_a_duplicate_is_deleted_after_all_writes():
    quotas = [*stored({"a": leaf()}), *stored({"a": leaf(namespace="other")})]
    steps = [QuotaDiff("b", None, quota_from("b", leaf())), QuotaDiff("a", quotas[1], None)]
    assert list(group_sizes(steps, PLAIN)) == [1, 1]


def resized(random, specs):
    """The same tree with other mins, which may exceed their parent's, and without some of its leaves."""
    parents = {spec.labels[records.PARENT] for spec in specs.values()}
    step = random.choice([(-2, 0), (0, 2), (-2, 2)])
    return {
        name: replace(spec, min={key: max(amount + random.randint(*step), 0) for key, amount in spec.min.items()})
        for name, spec in specs.items()
        if name in parents or random.random() < 0.85
    }


@pytest.mark.parametrize("kind", ["any", "walk", "resized"])
@settings(max_examples=200, derandomize=True, deadline=None)
@given(random=st.integers(0, 2**32).map(Random), config=st.sampled_from([PLAIN, KEY_GATE]))
def test_every_order_within_a_group_passes_the_webhook(kind, random, config):
    state = after = full_tree(random, "abcdefghijkl", drop_keys=config is KEY_GATE)
    if kind == "any":
        after = full_tree(random, "ghijklmnopqr")
    elif kind == "walk":
        after = random_walk(random, state, 60, config, names="abcdefghijklmn", force=True)
    else:
        state, after = resized(random, state) if random.random() < 0.5 else state, resized(random, state)
    try:
        planned = groups(state, difference(state, after), config)
    except Invalid:
        return
    for steps in planned:
        start = state
        for order in permutations(steps) if len(steps) < 4 else (random.sample(steps, len(steps)) for _ in range(12)):
            state = start
            for step in order:
                assert refusal(state, step.name, step.after, config) is None
                state = {name: spec for name, spec in (state | {step.name: step.after}).items() if spec}
