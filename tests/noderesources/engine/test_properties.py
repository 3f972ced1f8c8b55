import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from koordui.core import gojson
from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.quantity import UNIT
from koordui.core.resources import MID_CPU, format_resources
from koordui.core.selectors import Selector
from noderesources.engine import ratios
from noderesources.engine.calculation import calculate_node
from noderesources.engine.checks import check_document
from noderesources.engine.derivation import explain_node
from noderesources.engine.fields import CONFIG_KEYS, FIELDS
from noderesources.engine.inputs import NodeInputs, build_inputs
from noderesources.engine.names import AMPLIFICATION_RATIO, RAW_ALLOCATABLE
from noderesources.engine.patches import find_drift
from noderesources.engine.policies import read_policies
from tests.noderesources.engine.builders import (
    NK,
    NOW,
    PLAIN,
    WEBHOOK,
    amplifying,
    busy,
    device,
    due_patch,
    metric,
    next_pass,
    node,
    patched,
    pod,
    policies,
    topology,
)

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)

cores = st.integers(0, 40 * UNIT).map("{}n".format)
sizes = st.integers(0, 2**36)
percents = st.integers(0, 100)
ratio = st.floats(0.9, 3)
names = st.sampled_from("abcde")
pods = st.lists(
    st.builds(
        pod,
        names,
        st.fixed_dictionaries({"cpu": cores, "memory": sizes}),
        st.sampled_from(["Running", "Pending", "Failed"]),
        priority=st.sampled_from([None, 5000, 7000, 9000]),
    ),
    unique_by=lambda pod: pod.name,
)
metrics = st.builds(metric, st.dictionaries(names, st.tuples(cores, sizes)), st.sampled_from([10, 10, 10, 1000]))
nodes = st.builds(
    node,
    labels=st.fixed_dictionaries({}, optional={NK + "cpu-reclaim-ratio": st.sampled_from(["0.3", "60", "NaN"])}),
    annotations=st.fixed_dictionaries({}, optional={NK + "cpu-normalization-ratio": st.sampled_from(["1.25", "x"])}),
    offers=st.dictionaries(st.sampled_from([MID_CPU, "koordinator.sh/gpu", "huawei.com/npu-core"]), percents),
)
devices = st.lists(st.booleans(), max_size=3).map(lambda health: device(*health))
inputs = st.builds(build_inputs, nodes, pods, metrics, devices, st.sampled_from([topology(), None]))
policy_sets = st.builds(
    policies,
    st.builds(amplifying, cpu=ratio, memory=ratio),
    st.fixed_dictionaries({"enable": st.booleans(), "defaultRatio": ratio}),
    enable=st.sampled_from([True, True, True, False]),
    midReclaimMode=st.sampled_from([None, "static"]),
    cpuCalculatePolicy=st.sampled_from(["usage", "maxUsageRequest"]),
    memoryCalculatePolicy=st.sampled_from(["usage", "request", "maxUsageRequest"]),
    **{name: percents for name in FIELDS["colocation"] if name.endswith("Percent")},
)
keys = st.sampled_from(
    [
        *(name for fields in FIELDS.values() for name in fields),
        *("nodeConfigs", "nodeSelector", "matchLabels", "matchExpressions", "values", "durations", "cpu", "\ud800"),
    ]
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=6)
sections = st.dictionaries(keys, values, max_size=2)
documents = values | sections | st.builds(lambda entry: {"enable": True, "nodeConfigs": [entry]}, sections)
texts = st.text(max_size=8) | documents.map(json.dumps)


@seeded
@given(inputs, policy_sets)
def test_nothing_is_negative_and_mid_is_within_its_cap(inputs, under):
    result = calculate_node(inputs, under, WEBHOOK, NOW)
    assert all(amount >= 0 for amount in result.resources.values())
    if result.state == "active":
        assert result.resources[MID_CPU] <= under.colocation.values["midCPUThresholdPercent"] * 1000 * UNIT


@seeded
@given(pods, metrics, st.data())
def test_inputs_ignore_pod_order_and_survive_storage(pods, report, data):
    stored = msgspec.json.encode(build_inputs(node(), data.draw(st.permutations(pods)), report))
    assert msgspec.json.decode(stored, type=NodeInputs) == build_inputs(node(), pods, report)


@seeded
@given(inputs, policy_sets)
def test_every_waterfall_adds_up_to_its_figure(inputs, under):
    derivation = explain_node(inputs, under, WEBHOOK, NOW)
    for waterfall in derivation.waterfalls:
        first, *_, last = waterfall.steps
        changes = sum(step.amount for step in waterfall.steps if step.kind == "change")
        assert first.amount + changes == last.amount == derivation.result.resources[waterfall.resource]


@seeded
@given(inputs, policy_sets)
def test_a_patched_node_agrees_and_needs_no_other_patch(inputs, under):
    patch = due_patch(inputs, calculate_node(inputs, under, PLAIN, NOW), under, NOW)
    inputs = structs.replace(inputs, node=patched(inputs.node, patch or {}))
    result = calculate_node(inputs, under, PLAIN, NOW)
    assert (due_patch(inputs, result, under, NOW), find_drift(inputs, result, under)) == (None, [])


@seeded
@given(nodes, policy_sets)
def test_repeated_passes_come_to_rest_at_the_settled_result(stored, under):
    def read(stored):
        return busy(stored, topology=topology())

    expected = calculate_node(read(stored), under, WEBHOOK, NOW)
    raw = {RAW_ALLOCATABLE: json.dumps(format_resources(ratios.raw_allocatable(read(stored))))}
    for _ in range(3):
        stored = patched(
            stored, due_patch(read(stored), next_pass(read(stored), under, WEBHOOK, NOW), under, NOW) or {}
        )
        amplified = ratios.amplified(read(stored), ratios.read_ratios(stored.annotations.get(AMPLIFICATION_RATIO)))
        stored = structs.replace(
            stored, allocatable=stored.allocatable | amplified, annotations=stored.annotations | raw
        )
    assert next_pass(read(stored), under, WEBHOOK, NOW).as_json() == expected.as_json()
    assert calculate_node(read(stored), under, WEBHOOK, NOW).as_json() == expected.as_json()


@seeded
@given(texts)
def test_the_decoder_raises_only_value_errors(text):
    try:
        assert isinstance(gojson.decode(text, Selector), Selector)
    except ValueError:
        assert gojson.read(text, Selector).errors


@settings(seeded, max_examples=200)
@given(st.sampled_from(list(CONFIG_KEYS)), texts, texts)
def test_any_text_can_be_judged_and_an_accepted_one_is_usable(kind, text, stored):
    validation = check_document(kind, text, {CONFIG_KEYS[kind]: stored}, NEWEST_RELEASE, [node()])
    under = read_policies({"colocation-config": '{"enable": true}', CONFIG_KEYS[kind]: text}, NEWEST_RELEASE)
    assert validation.errors or under.of(kind).usable
    annotated = node(annotations={NK + "colocation-strategy": stored})
    assert msgspec.json.encode([validation, explain_node(busy(annotated, topology=topology()), under, WEBHOOK, NOW)])
