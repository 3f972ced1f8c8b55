import json
from random import Random

import pytest

from koordui.core.nodes import NODE
from koordui.core.problems import Invalid
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, parse_resources
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine import gpu_field
from quotas.engine.fields import spec_to_fields
from quotas.engine.records import SHARED_WEIGHT, quota_from
from tests.quotas.engine.changes import KEY_GATE, PLAIN, group, leaf, planned
from tests.quotas.gpus import every_name, gpu_node


def offer(*nodes):
    return gpu_field.offer_of(NODE.read(node).allocatable for node in nodes)


OFFER = offer(gpu_node())


def write(spec, typed, parent=None, has_children=False, offered=OFFER, config=PLAIN):
    quota, above = quota_from("team", spec), parent and quota_from("dept", parent)
    names = gpu_field.writable_names(quota, above, has_children, offered, config)
    return gpu_field.with_cards(spec, quota, gpu_field.read_cards("team", typed), names, above, offered)


def weighted(weights, **fields):
    return leaf(annotations={SHARED_WEIGHT: json.dumps(weights)}, **fields)


def weights_of(spec):
    return spec_to_fields("team", spec)["shared_weight"]


def test_it_writes_every_name_that_the_nodes_offer_and_no_other():
    spec = write(leaf(max={"cpu": 8}), {"min": 2, "max": "4"})
    assert (spec.min, spec.max) == (every_name(2), {"cpu": 8} | every_name(4))
    assert SHARED_WEIGHT not in spec.annotations
    plugin_only = gpu_field.offer_of([{PLUGIN_GPU: 8 * UNIT, GPU_CORE: 0}])
    assert write(leaf(max={}), {"max": 4}, offered=plugin_only).max == {PLUGIN_GPU: "4"}


def test_part_of_a_card_is_rounded_down_for_whole_cards_and_reads_back():
    spec = write(leaf(max={}), {"max": 2.5})
    assert (spec.max[PLUGIN_GPU], spec.max[GPU_CORE], spec.max[GPU_MEMORY]) == ("2", "250", "200Gi")
    assert gpu_field.format_cards(gpu_field.cards_in(parse_resources(spec.max), "max")) == "2.5"


def test_memory_allows_the_largest_cards_and_promises_the_smallest():
    spec = write(leaf(max={}), {"min": 2, "max": 2}, offered=offer(gpu_node(), gpu_node("l4", 4, 24)))
    assert (spec.min[GPU_MEMORY], spec.max[GPU_MEMORY]) == ("48Gi", "160Gi")


def test_completing_adds_names_and_leaves_the_present_ones_as_written():
    own = {PLUGIN_GPU: 4, GPU_MEMORY: "100Gi", GPU_SHARED: 30}
    spec = write(weighted({"cpu": 1, PLUGIN_GPU: 3}, max=own, **{PLUGIN_GPU: 1}), {})
    assert spec.max == every_name(4) | own
    assert spec.min == every_name(1) | {PLUGIN_GPU: 1}
    assert weights_of(spec)[GPU_MEMORY_RATIO] == "300"


def test_a_max_that_rises_from_zero_gets_a_weight_so_that_the_quota_can_borrow():
    spec = write(weighted({"cpu": 1, PLUGIN_GPU: 0}, max={PLUGIN_GPU: 0}), {"max": 4})
    assert weights_of(spec) == {"cpu": "1"} | every_name(4)
    chosen = write(weighted({"cpu": 1} | every_name(0), max=every_name(2)), {"max": 4})
    assert weights_of(chosen) == {"cpu": "1"} | every_name(0)


def test_a_side_whose_names_disagree_is_kept_unless_it_is_typed():
    uneven = leaf(max={PLUGIN_GPU: 8, GPU_MEMORY_RATIO: 200})
    assert gpu_field.cards_in(parse_resources(uneven.max), "max") is None
    spec = write(uneven, {"min": 1})
    assert (spec.max, spec.min) == (uneven.max, {PLUGIN_GPU: "1", GPU_MEMORY_RATIO: "100"})


def test_null_removes_the_keys():
    spec = write(weighted({"cpu": 1} | every_name(4), max={"cpu": 8} | every_name(4), **every_name(1)), None)
    assert (spec.min, spec.max, weights_of(spec)) == ({}, {"cpu": 8}, {"cpu": "1"})


def test_a_family_keeps_its_keys_unless_the_feature_gate_is_on():
    dept, team = group(max={PLUGIN_GPU: 8}), leaf("dept", max={PLUGIN_GPU: 4})
    assert write(team, {"max": 2}, dept).max == write(dept, {"max": 2}, has_children=True).max == {PLUGIN_GPU: "2"}
    assert write(dept, {"max": 2}, has_children=True, config=KEY_GATE).max == every_name(2)
    assert write(team, {"max": 2}, dept, config=KEY_GATE).max == {PLUGIN_GPU: "2"}


def test_a_child_gets_a_min_only_where_its_parent_has_one():
    dept = group(max=every_name(8), **{PLUGIN_GPU: 4})
    assert write(leaf("dept", max={}), {"min": 1, "max": 2}, dept).min == {PLUGIN_GPU: "1"}


@pytest.mark.parametrize(
    ("typed", "code", "field"),
    [
        *(
            ({"max": text}, "invalid_quantity", ".max")
            for text in ("x", "", -1, "4Gi", 0.001, "1e9", True, [], "1e999")
        ),
        (4, "invalid", ""),
        ({"maximum": 4}, "invalid", ""),
        ({"min": 3, "max": 2}, "min_above_max", ".min"),
        ({"min": 3}, "min_without_max", ".min"),
        ({"shared_weight": 3}, "invalid", ".shared_weight"),
        ({}, "required", ".max"),
    ],
)
def test_bad_input_is_named(typed, code, field):
    with pytest.raises(Invalid) as refusal:
        write(leaf(), typed)
    assert [(problem.code, problem.field) for problem in refusal.value.problems] == [(code, f"gpu_cards{field}")]


def test_what_a_partial_max_leaves_open():
    assert gpu_field.unlimited_names(every_name(1), OFFER, PLAIN) == ()
    assert gpu_field.unlimited_names([GPU_SHARED], OFFER, PLAIN) == (PLUGIN_GPU,)
    assert GPU in gpu_field.unlimited_names([GPU, PLUGIN_GPU], OFFER, PLAIN)


@pytest.mark.parametrize("seed", range(30))
def test_cards_that_add_up_pass_the_webhook_under_every_name(seed):
    random = Random(seed)
    offered = offer(gpu_node(gibibytes=random.choice((24, 80))), gpu_node("b", gibibytes=141))
    mins = {f"team{index}": random.randrange(400) for index in range(random.randint(1, 4))}
    before = {"dept": group()} | dict.fromkeys(mins, leaf("dept"))
    total = sum(mins.values()) / 100
    dept = write(before["dept"], {"min": total, "max": total}, None, True, offered, KEY_GATE)
    change = {"dept": dept}
    for name, percent in mins.items():
        change[name] = write(before[name], {"min": percent / 100, "max": total}, dept, False, offered, KEY_GATE)
        assert gpu_field.cards_in(parse_resources(change[name].min), "min") == percent * UNIT // 100
        assert gpu_field.unlimited_names(change[name].max, offered, KEY_GATE) == ()
    assert planned(before, change, KEY_GATE)
