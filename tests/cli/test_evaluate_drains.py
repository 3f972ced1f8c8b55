import pytest

from tests.builders import job, node, pod, quota
from tests.cli.test_evaluate import codes, evaluate  # noqa: F401
from tests.quotas.scene import KOORD

# ruff: noqa: F811
STATE = [
    *(node(name, allocatable=8, labels={"pool": "blue" if name == "n3" else "red"}) for name in ("n1", "n2", "n3")),
    quota("a", min=8, max=100),
    quota("b", min=8, max=100),
    *(pod(f"a-{index}", quota="a", requests=1, node="n1", owner="Job/a") for index in range(8)),
    *(pod(f"b-{name}", quota="b", requests=8, node=name, owner="Job/b") for name in ("n2", "n3")),
    pod("agent", node="n1", owner="DaemonSet/agent"),
]
WAITING = pod("waits", quota="b", requests=8, owner="Job/waits")


def counts(result):
    return result["change"]["stopped"], result["change"]["started"]


def test_a_drain_names_the_team_that_loses_eight_pods_and_not_the_borrower(evaluate):
    _, workaround = evaluate(STATE, apply=[node("n1", allocatable=0)])
    assert [harm["object"] for harm in workaround["harms"]] == ["b"]
    assert "node_shrinks" in codes(workaround["warnings"])

    status, result = evaluate(STATE, "--drain", "n1")
    assert (status, counts(result)) == (3, ({"a": 8}, {}))
    assert [(harm["code"], harm["object"]) for harm in result["harms"]] == [("pods_stop", "a")]
    assert (result["quotas"]["a"]["used"], len(result["pods"]), len(result["nodes"])) == ({}, 8, 3)


def test_a_deleted_node_leaves_the_total(evaluate):
    _, result = evaluate(STATE, "--delete-node", "n1")
    assert (counts(result), result["quotas"]["b"]["runtime"], list(result["nodes"])) == (
        ({"a": 8}, {}),
        {"cpu": "8"},
        ["n2", "n3"],
    )
    _, result = evaluate(STATE, "--delete-node", "pool=red", "--drain", "n3")
    assert counts(result) == ({"a": 8, "b": 2}, {})
    assert codes(result["warnings"]).count("min_does_not_fit") == 2


def test_an_applied_node_starts_what_waits_or_takes_in_what_is_drained(evaluate):
    status, result = evaluate([*STATE, WAITING], apply=[node("n4", allocatable=8)])
    assert (status, counts(result)) == (0, ({}, {"b": 1}))
    status, result = evaluate(STATE, "--drain", "n1", apply=[node("n4", allocatable=8)])
    assert (status, counts(result), result["change"]["moved"]) == (0, ({}, {}), {"a": 8})
    new = job("new", 3, pod("p", quota="a", requests=4, spec=KOORD))
    assert counts(evaluate(STATE, apply=[node("n4", allocatable=8), new])[1]) == ({}, {"a": 2})


@pytest.mark.parametrize(("effect", "stopped"), [("NoSchedule", {}), ("NoExecute", {"a": 8})])
def test_an_applied_taint_evicts_only_with_no_execute(evaluate, effect, stopped):
    tainted = node("n1", allocatable=8) | {"spec": {"taints": [{"key": "repair", "effect": effect}]}}
    assert counts(evaluate(STATE, apply=[tainted])[1]) == (stopped, {})


def test_the_default_tolerations_do_not_keep_pods_on_an_unreachable_node(evaluate):
    taints = [{"key": "node.kubernetes.io/unreachable", "effect": effect} for effect in ("NoSchedule", "NoExecute")]
    status, result = evaluate(STATE, apply=[node("n1", allocatable=8) | {"spec": {"taints": taints}}])
    assert (status, counts(result)) == (3, ({"a": 8}, {}))
    assert "default/agent" not in result["pods"]


def test_a_node_without_a_status_is_warned_of_and_one_that_grows_is_not(evaluate):
    for applied, warned in (node("n1", allocatable=8) | {"status": {}}, True), (node("n1", allocatable=9), False):
        assert ("node_shrinks" in codes(evaluate(STATE, apply=[applied])[1]["warnings"])) == warned


def test_an_applied_node_does_not_make_the_answer_for_a_workload_set_the_exit_status(evaluate):
    larger = job("a", 8, pod("p", quota="a", requests=2, spec=KOORD))
    status, result = evaluate(STATE, apply=[node("n1", allocatable=8), larger])
    assert (status, counts(result)) == (0, ({"a": 4}, {}))
    assert "pods_stop" in codes(result["warnings"])


def test_replacements_that_do_not_exist_yet_cast_no_doubt_on_the_scheduler(evaluate):
    _, result = evaluate(STATE, "--drain", "n1", apply=[node("n4", allocatable=8)])
    assert [(one["start"]["pods"], one["advice"]) for one in result["pending"]] == [(8, [])]


def test_a_quota_edit_has_the_counts_too(evaluate):
    state = [node("n", allocatable=8), quota("b", max=1), WAITING]
    assert counts(evaluate(state, apply=[quota("b", max=8)])[1]) == ({}, {"b": 1})


def test_an_unknown_node_refuses_the_change(evaluate):
    status, result = evaluate(STATE, "--drain", "n9")
    assert (status, codes(result["errors"]), result["change"], result["pods"]) == (1, ["not_found"], None, {})
    assert evaluate(STATE, "--drain", "n1", "--upgrade-to", "main")[0] == 2


def test_the_table_says_who_stops_and_what_is_not_checked(evaluate):
    _, text = evaluate(STATE, "--drain", "n1", output="table")
    for words in ("Stop for good   8 pods of default/Job/a in a.", "PodDisruptionBudgets", "still counts in the"):
        assert words in text
