from hypothesis import given
from hypothesis import strategies as st

from quotas.engine import tree
from quotas.engine.records import ROOT
from tests.quotas.engine.worlds import quick

# Two healthy trees, an orphan with a child, and a cycle with a quota below it.
PARENTS = {
    **{"org": ROOT, "web": "org", "ml": "org", "train": "ml", "ops": ROOT},
    **{"orphan": "gone", "stray": "orphan"},
    **{"x": "y", "y": "x", "below": "y"},
}
CHILDREN = tree.children_by_parent(PARENTS)


def test_a_lineage_stops_at_the_root_a_missing_parent_or_a_cycle():
    assert tree.lineage("train", PARENTS) == ["train", "ml", "org"]
    assert tree.lineage("stray", PARENTS) == ["stray", "orphan"]
    assert tree.lineage("below", PARENTS) == ["below", "y", "x"]
    assert tree.with_ancestors(["train", "below", "gone"], PARENTS) == {"train", "ml", "org", "below", "x", "y"}


def test_descendants_follow_their_parents():
    assert tree.with_descendants(["org"], CHILDREN) == ["org", "ml", "web", "train"]
    assert tree.with_descendants(["x"], CHILDREN) == ["x", "y", "below"]
    assert list(tree.depth_first("org", CHILDREN).items()) == [("org", 0), ("ml", 1), ("train", 2), ("web", 1)]
    assert tree.depth_first("x", CHILDREN) == {"x": 0, "y": 1, "below": 2}


def test_depths_mark_the_quotas_in_and_below_a_cycle():
    looping = dict.fromkeys(("below", "x", "y"), tree.IN_CYCLE)
    assert tree.depths(["ml", "stray", "below"], PARENTS) == {"org": 1, "ml": 2, "orphan": 1, "stray": 2} | looping


def test_ancestors_are_loaded_once_per_level():
    calls = []

    def read(names):
        calls.append(names)
        return {name: PARENTS[name] for name in names if name in PARENTS}

    loaded = tree.load_ancestors({"train": "ml", "stray": "orphan", "below": "y"}, read)
    assert loaded == {name: parent for name, parent in PARENTS.items() if name not in ("web", "ops")}
    assert calls == [{"ml", "orphan", "y"}, {"org", "gone", "x"}]


@quick
@given(st.dictionaries(st.sampled_from("abcdef"), st.sampled_from([*"abcdefg", ROOT])))
def test_the_members_of_a_cycle_are_their_own_ancestors(parents):
    looping = {name for name in parents if parents[tree.lineage(name, parents)[-1]] == name}
    assert tree.cycle_members(parents) == looping
