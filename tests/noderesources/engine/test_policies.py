import json

import pytest

from koordui.core.capabilities import NEWEST_RELEASE
from noderesources.engine.policies import read_policies, read_policy
from tests.noderesources.engine.builders import NK, amplifying, node, policies, rule


@pytest.mark.parametrize(
    "text",
    [
        '{"enable": "true"}',
        '{"enable": 1}',
        '{"degradeTimeMinutes": 60.0}',
        '{"degradeTimeMinutes": 6e1}',
        '{"degradeTimeMinutes": true}',
        '{"degradeTimeMinutes": 9223372036854775808}',
        '{"degradeTimeMinutes": "x", "degradeTimeMinutes": 5}',
        '{"resourceDiffThreshold": NaN}',
        '{"resourceDiffThreshold": 1e999}',
        '{"metricAggregatePolicy": {"durations": ["5"]}}',
        '{"metricAggregatePolicy": {"durations": ["9999999h"]}}',
        '{"nodeConfigs": {}}',
        '{"midUnallocatedPercent": 101}',
        '{"resourceDiffThreshold": 0}',
        '{"metricMemoryCollectPolicy": ""}',
        "{} x",
        "[]",
        "null",
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_document_that_koord_manager_refuses_is_unusable(text):
    policy = read_policy("colocation", text, NEWEST_RELEASE)
    assert not policy.usable
    assert policy.error


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('{"ENABLE": true, "other": 1e999}', {"enable": True}),
        ('{"enable": true, "Enable": false}', {"enable": False}),
        ('{"enable": true, "enable": null}', {}),
        ('{"resourceDiffThreshold": 1}', {"resourceDiffThreshold": 1.0}),
        ('{"extensions": {"a": {"b": [1, null]}}}', {"extensions": {"a": {"b": [1, None]}}}),
        ("", {}),
    ],
)
def test_decoding_follows_go(text, values):
    policy = read_policy("colocation", text, NEWEST_RELEASE)
    assert (policy.usable, policy.values) == (True, values)


def test_repeated_maps_merge_and_null_in_one_is_zero():
    text = '{"resourceAmplificationRatio": {"cpu": 2}, "resourceAmplificationRatio": {"memory": null}}'
    assert read_policy("amplification", text, NEWEST_RELEASE).values == {
        "resourceAmplificationRatio": {"cpu": 2, "memory": 0}
    }


def test_an_empty_amplification_document_is_malformed():
    assert not read_policy("amplification", "", NEWEST_RELEASE).usable


def test_the_last_good_version_stands_in_for_a_malformed_one():
    kept = read_policies({"colocation-config": "{"}, NEWEST_RELEASE, policies(midUnallocatedPercent=7)).colocation
    assert (kept.usable, kept.values["midUnallocatedPercent"], bool(kept.error)) == (True, 7, True)


def test_each_setting_names_the_last_layer_that_set_it():
    first = rule({"pool": "a"}, name="big", midUnallocatedPercent=0, degradeTimeMinutes=2)
    under = policies(midUnallocatedPercent=9, nodeConfigs=[first, rule({}, midCPUThresholdPercent=1)])
    annotation = json.dumps({"degradeTimeMinutes": 3, "cpuReclaimThresholdPercent": 90})
    stored = node(
        labels={"pool": "a", NK + "cpu-reclaim-ratio": "0.29"}, annotations={NK + "colocation-strategy": annotation}
    )
    strategy = under.colocation.strategy(stored)
    expected = {
        "midCPUThresholdPercent": (100, "default"),
        "enable": (True, "cluster"),
        "midUnallocatedPercent": (0, "rule 1 (big)"),
        "degradeTimeMinutes": (3, "annotation"),
        "cpuReclaimThresholdPercent": (28, "label"),
    }
    assert {name: (strategy.values[name], strategy.layers[name]) for name in expected} == expected


def test_a_rule_out_of_range_loses_its_fields_and_still_hides_later_rules():
    rules = [rule({}, enable=False, midUnallocatedPercent=150), rule({}, midUnallocatedPercent=5)]
    strategy = policies(nodeConfigs=rules).colocation.strategy(node())
    assert (strategy.values["enable"], strategy.values["midUnallocatedPercent"]) == (True, 0)
    assert "rule 1 is ignored" in strategy.ignored[0]


def test_rules_with_an_absent_or_invalid_selector_are_skipped():
    invalid = {"nodeSelector": {"matchExpressions": [{"key": "a", "operator": "NotIn"}]}}
    assert policies(nodeConfigs=[{}, invalid, rule({})]).colocation.rule_for({}) == 2


def test_a_rule_cannot_enable_colocation_alone():
    assert not policies(enable=False, nodeConfigs=[rule({}, enable=True)]).colocation.strategy(node()).values["enable"]


@pytest.mark.parametrize("text", ["lots", "-0.5", "1_0", "1e999", ""])
def test_an_unusable_ratio_label_is_ignored(text):
    strategy = policies().colocation.strategy(node(labels={NK + "cpu-reclaim-ratio": text}))
    assert (strategy.values["cpuReclaimThresholdPercent"], len(strategy.ignored)) == (60, 1)


def test_maps_merge_by_key():
    document = amplifying(cpu=2, memory=3) | {"nodeConfigs": [rule({}, **amplifying(cpu=4))]}
    strategy = policies(document).amplification.strategy(node())
    assert strategy.values["resourceAmplificationRatio"] == {"cpu": 4, "memory": 3}
    assert strategy.layers["resourceAmplificationRatio.memory"] == "cluster"
