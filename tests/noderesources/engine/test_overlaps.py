import re
from itertools import product

import pytest

from koordui.core.capabilities import NEWEST_RELEASE
from noderesources.engine.overlaps import check_rules
from noderesources.engine.policies import read_rule
from tests.noderesources.engine.builders import node, rule

NODES = [node(name, {"pool": pool, "zone": zone}) for name, pool, zone in ("aax", "bbx", "cby")]
POOL_A, POOL_B, ZONE_X = {"pool": "a"}, {"pool": "b"}, {"zone": "x"}


def warnings(selectors, nodes=NODES):
    rules = [read_rule("colocation", index, rule(labels), NEWEST_RELEASE) for index, labels in enumerate(selectors)]
    return list(check_rules("colocation", rules, nodes))


def shadowed(selectors, nodes=NODES):
    return [warning for warning in warnings(selectors, nodes) if warning.code == "shadowed_rule"]


def following(warning, selectors):
    """The selectors after doing what the warning's last sentence says."""
    edited = list(selectors)
    moved = edited.pop(int(warning.field.split(".")[1]))
    if above := re.search(r"Move it above rule (\d)\.$", warning.message):
        edited.insert(int(above[1]) - 1, moved)
    else:
        assert warning.message.endswith(f"delete {warning.message[:6].lower()}.")
    return edited


@pytest.mark.parametrize(
    ("selectors", "advice"),
    [
        ([{}, POOL_A], "Move it above rule 1."),
        ([ZONE_X, POOL_A], "Move it above rule 1."),
        ([POOL_A, POOL_A], "Copy any settings that you need into rule 1, and delete rule 2."),
        ([POOL_A, POOL_A | ZONE_X], "Copy any settings that you need into rule 1, and delete rule 2."),
        ([POOL_A, POOL_B, {}], "Copy any settings that you need into rule 1, rule 2, and delete rule 3."),
    ],
)
def test_following_the_advice_on_a_shadowed_rule_leaves_no_warning(selectors, advice):
    [warning] = warnings(selectors)
    assert warning.message.endswith(advice)
    assert warnings(following(warning, selectors)) == []


@pytest.mark.parametrize("nodes", [NODES, []])
def test_the_advice_never_shadows_another_rule(nodes):
    choices = [{}, POOL_A, POOL_B, ZONE_X, POOL_A | ZONE_X, POOL_B | ZONE_X, {"pool": "none"}]
    followed = 0
    for selectors in product(choices, repeat=4):
        before = shadowed(selectors, nodes)
        for warning in before:
            assert len(shadowed(following(warning, selectors), nodes)) < len(before), (selectors, warning)
            followed += 1
    assert followed > 1000


def test_rules_that_share_some_nodes_are_not_told_to_swap():
    [warning] = warnings([POOL_B, ZONE_X])
    assert warning.message.startswith("Rule 2 does not apply to node b, because rule 1 matches first. If that is not")
