import json

import pytest

from koordui.core.resources import parse_resources
from noderesources.engine.eviction import THRESHOLD_KEY, eviction_risk, read_thresholds
from noderesources.engine.inputs import build_inputs
from tests.noderesources.engine.builders import NOW, metric, node, policies, rule

ON = {"enable": True}


def flag(cluster=None, rules=(), used="96Gi", colocation=True, text=None, **reported):
    """The use, threshold and layer of a flagged node. 96Gi is 75% of its capacity."""
    document = json.dumps({"clusterStrategy": cluster, "nodeStrategies": rules}) if text is None else text
    usage = parse_resources({"cpu": 1, "memory": used})
    inputs = build_inputs(node(labels={"pool": "a"}), metric=metric(node_usage=usage, **reported))
    found = eviction_risk(inputs, read_thresholds({THRESHOLD_KEY: document}), policies(enable=colocation), NOW)
    return found and (found.used_percent, found.threshold_percent, found.layer)


def test_the_switch_is_off_and_the_threshold_70_by_default():
    assert flag() is None
    assert flag({"memoryEvictThresholdPercent": 10}) is None
    assert flag(ON) == (75, 70, "default")


def test_use_is_a_share_of_capacity_rounded_down_and_the_threshold_itself_counts():
    cluster = ON | {"memoryEvictThresholdPercent": 75}
    assert flag(cluster) == (75, 75, "cluster")
    assert flag(cluster, used=96 * 2**30 - 1) is None


def test_the_first_matching_rule_lies_over_the_cluster():
    own = rule({"pool": "a"}, name="tight", memoryEvictThresholdPercent=50)
    unmatched = [rule({"pool": "b"}, enable=False), {"enable": False}, rule({"not a key": "a"}, enable=False)]
    assert flag(ON, [*unmatched, own]) == (75, 50, "rule 4 (tight)")
    assert flag(ON, [rule({}), own]) == (75, 70, "default")
    assert flag(ON, [own | {"enable": False}]) is None
    assert flag({"memoryEvictThresholdPercent": 60}, [rule({}, enable=True)]) == (75, 60, "cluster")


def test_koordlet_skips_settings_that_contradict_each_other():
    assert flag(ON | {"memoryEvictLowerPercent": 69})
    assert flag(ON | {"memoryEvictLowerPercent": 70}) is None
    assert flag(ON | {"memoryEvictThresholdPercent": -1}) is None


@pytest.mark.parametrize("colocation", [True, False])
def test_only_current_use_without_page_cache_is_compared(colocation):
    assert flag(ON, colocation=colocation, collect_policy={"nodeMemoryCollectPolicy": "usageWithoutPageCache"})
    assert flag(ON, colocation=colocation, collect_policy={"nodeMemoryCollectPolicy": "usageWithPageCache"}) is None
    assert flag(ON, colocation=colocation, age=901) is None


@pytest.mark.parametrize("text", ["", "[]", '{"clusterStrategy": {"enable": true, "memoryEvictLowerPercent": "5"}}'])
def test_a_malformed_document_flags_nothing_and_says_so(text):
    assert flag(text=text) is None
    assert "cannot tell when koordlet evicts" in read_thresholds({THRESHOLD_KEY: text}).error


@pytest.mark.parametrize("data", [{}, {THRESHOLD_KEY: "null"}, {THRESHOLD_KEY: '{"nodeStrategies": [null]}'}])
def test_an_empty_document_is_not_malformed(data):
    assert not read_thresholds(data).error
