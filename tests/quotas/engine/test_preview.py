import pytest
from hypothesis import given

from koordui.core.pods import POD
from koordui.core.resources import parse_resources
from quotas.engine.admission import admit
from quotas.engine.records import ELASTIC_QUOTA
from tests.builders import pod, quota
from tests.quotas.engine.worlds import clusters, preview, quick, read, state_of

RUNNING = pod("r", quota="a", requests=8, node="n")


def effect(before, after, pods, total=None, **options):
    state = state_of(*before, *pods, **options)
    return preview(state, read(ELASTIC_QUOTA, after), lambda groups, which: read(POD, pods), total)


def harms(result):
    return [(harm.code, harm.object) for harm in result.harms]


def test_a_higher_max_admits_a_waiting_pod():
    result = effect([quota("a", max=10)], [quota("a", max=12)], [RUNNING, pod("p", quota="a", requests=4)])
    assert ([move.quota for move in result.status_changes], [flip.pod for flip in result.admitted]) == (
        ["a"],
        ["default/p"],
    )
    assert not result.harms


def test_a_runtime_below_use_is_a_harm_with_victims():
    result = effect([quota("a", max=10)], [quota("a", max=5)], [RUNNING], monitorAllQuotas=True)
    assert (harms(result), result.overuse[0].victims, result.revoking) == ([("under_use", "a")], ["default/r"], True)


@pytest.mark.parametrize(("before", "after"), [(10, "7901m"), (7, 6)])
def test_rounding_and_an_old_shortfall_are_no_harm(before, after):
    assert not effect([quota("a", max=before)], [quota("a", max=after)], [RUNNING]).harms


def test_a_smaller_cluster_is_previewed():
    result = effect([quota("a", max=10)], [quota("a", max=10)], [RUNNING], parse_resources({"cpu": 6}))
    assert harms(result) == [("under_use", "a")]


def test_dropping_a_namespace_lets_its_pods_escape():
    result = effect([quota("a", max=9, namespaces=["ml"])], [quota("a", max=9)], [pod("p", namespace="ml")])
    assert harms(result) == [("pods_escape", "a")]


@pytest.mark.parametrize(("request_", "expected"), [(30, [("parent_request_miscounted", "a")]), (10, [])])
def test_moving_a_quota_that_asks_beyond_its_max_is_a_harm(request_, expected):
    rest = [quota("d", max=90), quota("b", parent="d", max=50)]
    pods = [pod("p", quota="a", requests=request_), pod("q", quota="b", requests=25)]
    assert harms(effect([*rest, quota("a", parent="d", max=10)], [*rest, quota("a", max=10)], pods)) == expected


def test_pods_are_fetched_only_where_a_limit_moved():
    pods = [pod(name, quota=name, requests=20) for name in "ab"]
    state, fetched = state_of(quota("a", max=10), quota("b", max=10), *pods), []
    after = read(ELASTIC_QUOTA, [quota("a", max=20), quota("b", max=10)])
    preview(state, after, lambda *call: fetched.append(call) or [])
    assert fetched == [([("default", "a")], "pending")]


@quick
@given(clusters(), clusters())
def test_a_preview_finds_every_verdict_that_changes(one, other):
    (manifests, options), pods = one, read(POD, one[0])
    before = state_of(*manifests, **options)
    result = preview(before, read(ELASTIC_QUOTA, other[0]), lambda groups, which: pods)
    applied = state_of(
        *(m for m in manifests if m["kind"] != "ElasticQuota"),
        *(m for m in other[0] if m["kind"] == "ElasticQuota"),
        **options,
    )
    changed = {
        waiting.key
        for waiting in pods
        if not waiting.node and admit(before, waiting).admitted != admit(applied, waiting).admitted
    }
    assert result.after.statuses == applied.statuses
    assert {flip.pod for flip in result.admitted + result.refused} == changed


@pytest.mark.parametrize(("after", "expected"), [(6, [("under_use", "a")]), ("6950m", []), ("7500m", [])])
def test_going_further_over_the_runtime_is_a_harm_if_the_scheduler_evicts(after, expected):
    assert harms(effect([quota("a", max=7)], [quota("a", max=after)], [RUNNING], monitorAllQuotas=True)) == expected
