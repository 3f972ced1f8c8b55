import pytest

from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.quantity import parse_quantity
from koordui.core.resources import BATCH_CPU, MID_CPU
from noderesources.engine.calculation import calculate_node
from noderesources.engine.inputs import build_inputs
from noderesources.engine.policies import read_policies
from noderesources.engine.preview import MAX_LISTED, preview_control_off, preview_control_on, preview_policies
from tests.noderesources.engine.builders import (
    NOW,
    PLAIN,
    WEBHOOK,
    amplifying,
    busy,
    due_patch,
    metric,
    node,
    patched,
    pod,
    policies,
    rule,
)


def codes(problems):
    return [problem.code for problem in problems]


def test_totals_cover_all_nodes_and_changes_only_those_that_move():
    nodes = [busy(node("a", {"pool": "a"})), busy(node("b"))]
    new = policies(nodeConfigs=[rule({"pool": "a"}, cpuReclaimThresholdPercent=70)])
    preview = preview_policies(nodes, policies(), new, PLAIN, NOW)
    assert (preview.before[BATCH_CPU], preview.after[BATCH_CPU]) == (parse_quantity("66k"), parse_quantity("76k"))
    assert ([change.name for change in preview.changes], preview.validation.harms) == (["a"], [])


@pytest.mark.parametrize(("requested", "harms"), [(10099, []), (10100, ["below_requested"])])
def test_a_shortfall_is_a_harm_unless_it_is_rounding(requested, harms):
    inputs = build_inputs(node(), [pod("p", {BATCH_CPU: requested}, priority=5000)], metric())
    preview = preview_policies([inputs], policies(), policies(batchCPUThresholdPercent=10), PLAIN, NOW)
    assert codes(preview.validation.harms) == harms


def test_a_node_that_was_short_already_is_a_warning():
    old, new = policies(batchCPUThresholdPercent=10), policies(batchCPUThresholdPercent=0)
    validation = preview_policies([busy()], old, new, PLAIN, NOW).validation
    assert (validation.harms, codes(validation.warnings)) == ([], ["falls_to_zero", "further_below_requested"])


def test_lowering_amplification_below_requests_is_a_harm():
    inputs = build_inputs(node(), [pod("p", {"cpu": 150})])
    preview = preview_policies([inputs], policies(amplifying(cpu=2)), policies(amplifying(cpu=1.5)), WEBHOOK, NOW)
    assert [harm.message for harm in preview.validation.harms] == [
        "n would offer 147 cores of cpu, and its pods request 150 cores."
    ]


def test_a_new_ratio_without_the_webhook_is_a_warning():
    preview = preview_policies([busy()], policies(), policies(amplifying(cpu=2)), PLAIN, NOW)
    assert codes(preview.validation.warnings) == ["webhook_off"]


@pytest.mark.parametrize("new", [policies(enable=False), policies(nodeConfigs=[rule({}, enable=False)])])
def test_switching_colocation_off_is_a_harm_even_on_a_node_that_offers_nothing(new):
    assert codes(preview_policies([build_inputs(node())], policies(), new, PLAIN, NOW).validation.harms) == [
        "colocation_off"
    ]


def test_repairing_a_malformed_policy_shows_what_it_withdraws():
    inputs = busy(node(offers={MID_CPU: "9k"}))
    preview = preview_policies(
        [inputs],
        read_policies({"colocation-config": "{"}, NEWEST_RELEASE),
        read_policies({}, NEWEST_RELEASE),
        PLAIN,
        NOW,
    )
    assert preview.changes[0].zeroed == (MID_CPU,)


def test_many_harmed_nodes_are_summarised():
    nodes = [busy(node(f"n{i}")) for i in range(MAX_LISTED + 5)]
    harms = preview_policies(nodes, policies(), policies(batchCPUThresholdPercent=1), PLAIN, NOW).validation.harms
    assert len(harms) == MAX_LISTED + 1
    assert harms[-1].message.startswith("25 nodes would offer less")
    assert "leaves out 5 nodes" in harms[-1].message


def test_control_previews_list_the_nodes_that_would_be_written():
    under, fresh = policies(), busy(node("fresh"))
    written = busy(patched(node("written"), due_patch(fresh, calculate_node(fresh, under, PLAIN, NOW), under, NOW)))
    assert [change.name for change in preview_control_on([fresh, written], under, PLAIN, NOW).changes] == ["fresh"]
    (withdrawn,) = preview_control_off([fresh, written]).changes
    assert (withdrawn.name, withdrawn.below_requested.keys()) == ("written", {MID_CPU, BATCH_CPU})
