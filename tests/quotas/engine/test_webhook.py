import pytest
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Invalid
from koordui.core.quantity import UNIT
from quotas.engine import records
from quotas.engine.defects import defects
from quotas.engine.plan import plan_change
from quotas.engine.records import DEFAULT, SYSTEM, Observed, quota_from
from quotas.engine.webhook import PodLocations
from tests.quotas.engine.changes import NO_PODS, PLAIN, ROOMY, errors, group, leaf, planned, stored

TREE = {
    "dept": group(cpu=20),
    "a": leaf("dept", cpu=8, namespaces=["x"]),
    "busy": leaf(),
    SYSTEM: leaf(),
    DEFAULT: leaf(),
}
PODS = PodLocations(quota_labels={"busy"}, namespaces={"x"})
IN_TREE = {records.TREE_ID: "7"}


@pytest.mark.parametrize(
    ("name", "spec", "code", "field"),
    [
        ("Team_A", leaf(), "invalid_name", "name"),
        ("new", leaf(namespace="a.b"), "invalid_name", "namespace"),
        ("new", leaf(namespaces=["Prod"]), "invalid_name", "namespaces"),
        ("new", leaf(max={"my gpu": 1}), "invalid_name", "max.my gpu"),
        ("new", leaf(cpu="4GB"), "invalid_quantity", "min.cpu"),
        ("new", leaf(memory="Gi"), "invalid_quantity", "min.memory"),
        ("new", leaf(cpu=-1), "negative", "min.cpu"),
        ("new", leaf(cpu=101), "min_above_max", "min.cpu"),
        ("new", leaf(gpu=1), "min_without_max", "min.gpu"),
        ("new", leaf(namespaces=["x"]), "namespace_taken", "namespaces"),
        ("new", leaf("gone"), "parent_missing", "parent"),
        ("new", leaf("busy"), "parent_is_leaf", "parent"),
        ("new", leaf("dept", labels=IN_TREE), "tree_differs", "parent"),
        ("new", leaf("dept", max={"cpu": 1}), "max_keys_differ", "max.memory"),
        ("new", leaf("dept", memory=0), "min_keys_differ", "min.memory"),
        ("new", leaf("dept", cpu=13), "min_above_parent", "min.cpu"),
        ("busy", leaf(annotations={records.SHARED_WEIGHT: '{"cpu": -1}'}), "negative", "shared_weight.cpu"),
        ("busy", leaf(annotations={records.SHARED_WEIGHT: "cpu=1"}), "malformed_annotation", "shared_weight"),
        ("busy", leaf(annotations={records.NAMESPACES: "x,y"}), "malformed_annotation", "namespaces"),
        ("busy", leaf(namespace="other"), "duplicate_name", "name"),
        ("busy", leaf(labels=IN_TREE), "tree_changed", "tree"),
        ("busy", group(), "has_pods", "is_parent"),
        ("a", group("dept", namespaces=["x"]), "has_pods", "is_parent"),
        ("dept", leaf(cpu=20), "has_children", "is_parent"),
        ("dept", group(cpu=7), "min_below_children", "min.cpu"),
        ("dept", group(), "min_keys_differ", "min.cpu"),
        ("dept", group("dept", cpu=20), "cycle", "parent"),
        (SYSTEM, leaf(cpu=1), "built_in", ""),
        (DEFAULT, None, "built_in", ""),
        ("dept", None, "has_children", ""),
        ("busy", None, "has_pods", ""),
        ("gone", None, "not_found", ""),
    ],
)
def test_each_rule_names_its_field(name, spec, code, field):
    assert [(p.code, p.object, p.field) for p in errors(TREE, {name: spec}, occupied=PODS)] == [(code, name, field)]


def test_the_message_gives_the_room_that_is_left():
    (problem,) = errors(TREE, {"a": leaf("dept", cpu=21)})
    assert problem.message == (
        "The cpu min of dept has 12 left for its children, so the min of a can be at most 20, not 21."
    )


def test_the_message_says_when_no_min_is_left():
    (problem,) = errors({"dept": group(cpu=8), "a": leaf("dept", cpu=8)}, {"a": leaf("dept", cpu=9)})
    assert problem.message == (
        "All of dept's cpu min is assigned to its children, so the min of a can be at most 8, not 9."
    )


def test_every_error_is_reported():
    problems = errors(TREE, {"a": leaf("dept", cpu=101), "new": leaf("gone")})
    assert [problem.code for problem in problems] == ["min_above_max", "min_above_parent", "parent_missing"]


def test_a_new_quota_gets_the_tree_of_its_new_parent_and_a_weight_for_each_max():
    child = leaf("top", annotations={records.SHARED_WEIGHT: '{"cpu": "7", "gpu": 1}'})
    spec = planned({}, {"child": child, "top": group(labels=IN_TREE)})[1].after
    assert spec.labels[records.TREE_ID] == "7"
    assert spec.annotations[records.SHARED_WEIGHT] == '{"cpu":"7","memory":"100Gi"}'


def test_a_new_quota_is_spelled_as_the_webhook_stores_it():
    (step,) = planned({}, {"a": leaf(max={"cpu": 4.5, "memory": "2048Mi", "ephemeral-storage": "10G", "gpu": 1000})})
    assert step.after.max == {"cpu": "4500m", "memory": "2Gi", "ephemeral-storage": "10G", "gpu": "1k"}


def test_quoting_a_number_is_no_change():
    assert planned(TREE, {"dept": group(cpu="20")}) == []


def test_a_fraction_is_sent_as_text():
    assert planned(TREE, {"busy": leaf(cpu=0.5)})[0].after.min == {"cpu": "0.5"}


def test_an_old_defect_blocks_only_the_writes_that_the_webhook_checks():
    overfull = TREE | {"b": leaf("dept", cpu=50)}
    assert len(planned(overfull, {"b": leaf("dept", cpu=50, labels={records.ALLOW_LENT: "false"})})) == 1
    assert len(planned(overfull, {"busy": leaf(cpu=1)})) == 1
    assert errors(overfull, {"b": leaf("dept", cpu=40)})[0].code == "min_above_parent"


def test_a_strict_key_keeps_max_above_used():
    spec = leaf(annotations={records.STRICT_KEYS: '["cpu"]'})
    quotas = [quota_from("a", spec, Observed(used={"cpu": 50 * UNIT}))]
    assert plan_change(quotas, {"a": replace(spec, max={"cpu": 50})}, NO_PODS, PLAIN).steps
    with pytest.raises(Invalid, match="uses 50 of cpu"):
        plan_change(quotas, {"a": replace(spec, max={"cpu": 49})}, NO_PODS, PLAIN)


def test_with_guaranteed_usage_a_min_must_fit_beside_what_siblings_use():
    def quota(name, spec, guaranteed):
        return quota_from(name, spec, Observed(guaranteed={"cpu": guaranteed * UNIT}))

    quotas = [
        quota("top", group(cpu=20, labels=IN_TREE), 20),
        quota("a", leaf("top", cpu=2, labels=IN_TREE), 2),
        quota("b", leaf("top", cpu=2, labels=IN_TREE), 15),
    ]
    config = KoordinatorConfig(guarantee_usage=True)
    assert plan_change(quotas, {"a": leaf("top", cpu=5, labels=IN_TREE)}, NO_PODS, config).steps
    with pytest.raises(Invalid, match=r"top cannot guarantee the cpu min of a\. It would need 1 more"):
        plan_change(quotas, {"a": leaf("top", cpu=6, labels=IN_TREE)}, NO_PODS, config)


def test_a_sound_tree_has_no_defects():
    assert defects(stored(TREE), PLAIN) == []


@pytest.mark.parametrize(
    ("quotas", "found", "repair"),
    [
        (stored({"a": leaf("gone")}), [("parent_missing", "a")], {"a": leaf()}),
        (stored({"a": leaf("gone")}), [("parent_missing", "a")], {"gone": group()}),
        (stored({"a": leaf(), "b": leaf("a")}), [("parent_is_leaf", "b")], {"a": group()}),
        (
            stored({"a": group("b"), "b": group("a"), "c": leaf("b")}),
            [("cycle", "a"), ("cycle", "b")],
            {"a": group()},
        ),
        (
            stored({"a": leaf(namespaces=["x"]), "b": leaf(namespaces=["x"])}),
            [("namespace_taken", "a"), ("namespace_taken", "b")],
            {"b": leaf()},
        ),
        (stored({"a": group(cpu=1), "b": leaf("a", cpu=2)}), [("min_below_children", "a")], {"a": group(cpu=2)}),
        (
            stored({"a": group(), "b": leaf("a", max=ROOMY | {"gpu": 1})}),
            [("max_keys_differ", "b")],
            {"b": leaf("a")},
        ),
        (stored({"a": leaf(annotations={records.NAMESPACES: "x"})}), [("malformed_annotation", "a")], {"a": leaf()}),
        (stored({"a": leaf()}) + stored({"a": leaf(namespace="b")}), [("duplicate_name", "a")], {"quotas/a": None}),
    ],
)
def test_a_defect_is_named_and_repairable(quotas, found, repair):
    assert [(problem.code, problem.object) for problem in defects(quotas, PLAIN)] == found
    assert defects(plan_change(quotas, repair, NO_PODS, PLAIN).quotas, PLAIN) == []


def test_of_two_duplicates_the_one_named_by_namespace_is_deleted():
    quotas = stored({"a": leaf()}) + stored({"a": leaf(namespace="other")})
    plan = plan_change(quotas, {"quotas/a": None}, NO_PODS, PLAIN)
    assert [(step.before.namespace, step.after) for step in plan.steps] == [("quotas", None)]
    assert [quota.namespace for quota in plan.quotas] == ["other"]
    with pytest.raises(Invalid, match="give its namespace as well as its name"):
        plan_change(quotas, {"a": None}, NO_PODS, PLAIN)


def test_saving_a_quota_clears_a_malformed_annotation_of_the_scheduler():
    key = "quota.scheduling.koordinator.sh/runtime"
    quotas = [quota_from("a", leaf(), Observed(malformed=(key,)))]
    assert [problem.code for problem in defects(quotas, PLAIN)] == ["malformed_status"]
    assert [step.clear for step in plan_change(quotas, {"a": leaf()}, NO_PODS, PLAIN).steps] == [(key,)]
