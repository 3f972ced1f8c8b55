import json

import pytest

from koordui.core.capabilities import NEWEST_RELEASE
from noderesources.engine.checks import (
    check_document,
    ineffective_settings,
    range_errors_of_readable_fields,
    unread_keys,
)
from noderesources.engine.fields import CONFIG_KEYS
from tests.noderesources.engine.builders import amplifying, node, rule

ENABLED = {"colocation-config": '{"enable": true}'}
NODES = [node(name, {"pool": pool, "zone": zone}) for name, pool, zone in ("aax", "bbx", "cby")]


def check(document, kind="colocation", data=ENABLED):
    return check_document(
        kind, document if isinstance(document, str) else json.dumps(document), data, NEWEST_RELEASE, NODES
    )


def found(problems):
    return [(problem.code, problem.field) for problem in problems]


def test_a_sound_document_passes_in_silence():
    validation = check(
        {"enable": True, "extensions": {"x": {"y": 1}}, "nodeConfigs": [rule({"pool": "a"}, enable=False)]}
    )
    assert validation.errors + validation.warnings == []


@pytest.mark.parametrize(
    ("kind", "document", "code", "field"),
    [
        ("colocation", "null", "malformed", ""),
        ("colocation", "", "malformed", ""),
        ("colocation", {"nodeConfigs": [rule({}, enable="yes")]}, "malformed", "nodeConfigs.0.enable"),
        ("colocation", {"midUnallocatedPercent": 101}, "out_of_range", "midUnallocatedPercent"),
        ("colocation", {"cpuCalculatePolicy": "request"}, "unknown_choice", "cpuCalculatePolicy"),
        ("colocation", {"nodeConfigs": [rule({"a b": "c"})]}, "invalid_selector", "nodeConfigs.0.nodeSelector"),
        (
            "colocation",
            {"nodeConfigs": [{"nodeSelector": {"a": "b"}}]},
            "unknown_field",
            "nodeConfigs.0.nodeSelector.a",
        ),
        ("colocation", {"nodeConfigs": [{}] * 501}, "too_large", "nodeConfigs"),
        ("colocation", {"extensions": {"a": "x" * 300_000}}, "too_large", ""),
        ("colocation", "[" * 33, "too_large", ""),
        ("amplification", amplifying(cpu=0.5), "out_of_range", "resourceAmplificationRatio.cpu"),
        ("amplification", amplifying(cpu=None), "out_of_range", "resourceAmplificationRatio.cpu"),
        ("amplification", amplifying(CPU=2), "unknown_resource", "resourceAmplificationRatio.CPU"),
        ("cpu-normalization", {"ratioModel": {"M": {"baseRatio": 6}}}, "out_of_range", "ratioModel.M.baseRatio"),
    ],
)
def test_a_mistake_is_an_error_at_its_field(kind, document, code, field):
    assert found(check(document, kind).errors) == [(code, field)]


def test_every_typo_gets_a_suggestion():
    messages = [problem.message for problem in check({"enabled": True, "midReclaimMode": "Static"}).errors]
    assert "Did you mean enable?" in messages[0]
    assert "Did you mean static?" in messages[1]


def test_an_unknown_field_that_was_stored_is_only_a_warning_even_if_its_rule_moves():
    old = rule({"pool": "a"}, future=1)
    stored = {"colocation-config": json.dumps({"nodeConfigs": [old]})}
    validation = check({"nodeConfigs": [rule({"pool": "b"}), old]}, data=stored)
    assert (validation.errors, found(validation.warnings)) == ([], [("unknown_field", "nodeConfigs.1.future")])
    assert len(check({"nodeConfigs": [old, old]}, data=stored).errors) == 1


def test_a_stored_value_for_which_the_document_is_refused_stays_an_error():
    text = '{"midUnallocatedPercent": 150}'
    assert found(check(text, data={"colocation-config": text}).errors) == [("out_of_range", "midUnallocatedPercent")]


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        ({"pool": "a"}, {"pool": "c"}, "matches_nothing"),
        ({"pool": "b"}, {"zone": "x"}, "overlapping_rules"),
        ({"zone": "x"}, {"pool": "a"}, "shadowed_rule"),
        ({"pool": "a"}, {"pool": "a", "disk": "ssd"}, "shadowed_rule"),
    ],
)
def test_a_rule_that_misses_nodes_is_a_warning(first, second, code):
    assert found(check({"nodeConfigs": [rule(first), rule(second)]}).warnings) == [(code, "nodeConfigs.1.nodeSelector")]


def test_amplification_without_colocation_is_said_to_do_nothing():
    assert found(check(amplifying(cpu=2), "amplification", {}).warnings) == [("no_effect", "enable")]


def test_each_amplification_rule_needs_a_switch_of_its_own_or_of_the_cluster():
    ratios = {"resourceAmplificationRatio": {"cpu": 2}}
    rules = [rule({"pool": "a"}, enable=True, **ratios), rule({"pool": "b"}, **ratios)]
    assert found(check({"nodeConfigs": rules}, "amplification").warnings) == [("no_effect", "nodeConfigs.1.enable")]
    assert check({"enable": True, "nodeConfigs": rules}, "amplification").warnings == []


@pytest.mark.parametrize(
    ("kind", "document", "expected"),
    [
        ("colocation", {"enabled": True}, ["unknown_field"]),
        ("colocation", {"enable": True, "nodeConfigs": [rule({}, cpuReclaimThresholdPercent=-1)]}, ["out_of_range"]),
        ("colocation", {"enable": False, "nodeConfigs": [rule({}, enable=True)]}, []),
        ("colocation", {"enable": "yes"}, []),
        ("amplification", {"resourceAmplificationRatio": {"cpu": 2}}, ["no_effect"]),
        ("amplification", {"enable": False, "resourceAmplificationRatio": {"cpu": 2}}, []),
        ("amplification", {"nodeConfigs": [rule({}, enable=False, resourceAmplificationRatio={"cpu": 2})]}, []),
    ],
)
def test_a_stored_flaw_is_what_koord_manager_accepts_and_nobody_meant(kind, document, expected):
    assert [
        flaw.code
        for flaw in ineffective_settings(kind, ENABLED | {CONFIG_KEYS[kind]: json.dumps(document)}, NEWEST_RELEASE)
    ] == expected


def test_a_key_that_nothing_reads_is_traced_to_its_policy():
    data = ENABLED | dict.fromkeys(("amplification-config", "cpu-burst-config", "resource-qos-confg", "notes"), "{}")
    assert unread_keys(data) == {"amplification-config": "amplification"}
    assert found(check({}, "amplification", data).warnings) == [("unread_key", "")]


def test_type_and_range_errors_name_their_fields():
    errors = check({"enable": "yes", "defaultRatio": []}, "cpu-normalization").errors
    assert [problem.message for problem in errors] == [
        'enable: Expected true or false, not "yes".',
        "defaultRatio: Expected a number, not a list.",
    ]
    (error,) = check({"resourceAmplificationRatio": {"cpu": 0.5}}, "amplification").errors
    assert error.message.startswith("resourceAmplificationRatio.cpu must be")


def test_range_errors_are_found_beside_type_errors():
    text = json.dumps({"enable": 1, "nodeConfigs": [7, {"nodeSelector": [], "midUnallocatedPercent": 150}]})
    errors = range_errors_of_readable_fields("colocation", text, ENABLED, NEWEST_RELEASE)
    assert found(errors) == [("out_of_range", "nodeConfigs.1.midUnallocatedPercent")]
