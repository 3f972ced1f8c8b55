import json

import pytest

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.units import humanize
from noderesources.engine.records import GPU_MODEL
from quotas.engine.admission import admit
from quotas.engine.decorators import Decorator, Decorators, load
from quotas.engine.records import BUDGETS, ELASTIC_QUOTA
from tests.builders import node, pod, quota
from tests.quotas.engine.worlds import GPU, NOW, read, state_of

NODES = [node(model, allocatable={GPU: 16}, labels={GPU_MODEL: model}) for model in ("A100", "H100")]


def budgeted(name, parent=None, **cards):
    return quota(name, parent=parent, max={GPU: 32}, annotations={BUDGETS: json.dumps(cards)})


def wanting(model, requests):
    return pod("p", quota="a", requests=requests, spec={"nodeSelector": {GPU_MODEL: model}})


def within_budget(waiting, *others):
    manifests, decorators = [waiting, *others, *NODES], load(["gpu-model"])
    state = decorators.compute(
        *(read(kind, manifests) for kind in (ELASTIC_QUOTA, POD, NODE)), KoordinatorConfig(), NOW
    )
    assert admit(state_of(*manifests), POD.read(waiting)).admitted
    assert not decorators.problems
    return admit(state, decorators.pod(POD.read(waiting))).admitted


@pytest.mark.parametrize(
    ("model", "requests", "expected"),
    [
        ("A100", {GPU: 2}, True),
        ("A100", {GPU: 3}, False),
        ("H100", {GPU: 3}, True),
        ("A100", {"koordinator.sh/gpu-core": 200, "koordinator.sh/gpu-memory-ratio": 200}, True),
        ("A100", {"koordinator.sh/gpu": 250}, False),
    ],
)
def test_a_budget_can_be_reached_but_not_passed(model, requests, expected):
    others = [budgeted("dept"), budgeted("a", "dept", A100="8"), pod("r", quota="a", requests={GPU: 6}, node="A100")]
    assert within_budget(wanting(model, requests), *others) is expected


def test_a_parents_budget_covers_children_that_have_none():
    tree = [budgeted("dept", A100=4), budgeted("a", "dept"), budgeted("b", "dept")]
    assert not within_budget(wanting("A100", {GPU: 2}), *tree, pod("r", quota="b", requests={GPU: 3}, node="A100"))


def test_a_nodes_cards_are_counted_by_model():
    allocatable = load(["gpu-model"]).node(NODE.read(NODES[0])).allocatable
    assert humanize(allocatable["gpu-model/A100"], "gpu-model/A100") == "16 cards"


class Faulty(Decorator):
    def decorate_node(self, node):
        node.allocatable.clear()
        raise RuntimeError("no inventory")

    def decorate_quota(self, quota):
        return None


def test_a_failing_hook_is_reported_once_and_changes_nothing():
    decorators, stored, team = Decorators({"faulty": Faulty}), NODE.read(NODES[0]), ELASTIC_QUOTA.read(quota("a"))
    assert decorators.node(stored) == decorators.node(stored) == load([]).node(NODE.read(NODES[0]))
    assert decorators.quota(team) == team
    assert [problem.field for problem in decorators.problems] == ["decorate_node", "decorate_quota"]


def test_an_unknown_decorator_is_reported_with_the_choices():
    decorators = load(["gpu"])
    assert not decorators.has_plug_ins
    assert "gpu-model" in decorators.problems[0].message


def test_an_installed_decorator_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plain-1.dist-info").mkdir()
    (tmp_path / "plain-1.dist-info/METADATA").write_text("Name: plain\nVersion: 1\n")
    (tmp_path / "plain-1.dist-info/entry_points.txt").write_text(
        "[koordui.decorators]\nplain = quotas.engine.decorators:Decorator\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load(["plain"]).has_plug_ins
