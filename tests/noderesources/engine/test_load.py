import json
import random

import msgspec
import pytest
from msgspec.structs import replace

from koordui.core.capabilities import release_of
from koordui.core.nodes import RESERVATION, Node
from koordui.core.resources import BATCH_CPU, MID_CPU, parse_resources
from koordui.core.scheduler_profiles import DEFAULT_PROFILE, SCHEDULER, LoadAwareArgs, read_profiles
from noderesources.engine.names import RAW_ALLOCATABLE
from noderesources.engine.records import NODE_METRIC, NodeMetric
from noderesources.engine.scheduling.load import (
    CUSTOM_THRESHOLDS,
    EXPIRED,
    SCALING_FACTORS,
    SECONDS_AFTER_SCHEDULED,
    LoadEstimate,
    NodeLoad,
    ProfileLoad,
    estimate,
    exceeded_thresholds,
    node_load,
    score,
)
from tests.noderesources.engine.builders import NOW, pod

CHART = read_profiles(None)[SCHEDULER]
MIB = 2**20
TEN_CORES = pod("new", {"cpu": 10})
P95 = {"usageThresholds": {"cpu": 50}, "usageAggregationType": "p95"}


def profile(**arguments):
    return replace(CHART, load_aware=msgspec.convert(arguments, LoadAwareArgs))


def cores(amount):
    return {"resources": {} if amount is None else {"cpu": amount}}


def report(cpu, memory=0, age=10, pods=None, p95=None, priority="koord-prod"):
    usage = {
        "nodeUsage": {"resources": {"cpu": cpu, "memory": memory}},
        "systemUsage": cores(5),
        "aggregatedNodeUsages": [
            {"duration": duration, "usage": {"p95": cores(amount)}} for duration, amount in (p95 or {}).items()
        ],
    }
    listed = [
        {"namespace": "ns", "name": name, "priority": priority, "podUsage": cores(amount)}
        for name, amount in (pods or {}).items()
    ]
    metric = NODE_METRIC.read({"metadata": {"name": "n"}, "status": {"nodeMetric": usage, "podsMetric": listed}})
    return replace(metric, updated=NOW - age)


def loaded(metric, pods=(), under=CHART, annotations=None, release="v1.8"):
    """A node with 100 cores and 100 GiB."""
    texts = {key: json.dumps(value) for key, value in (annotations or {}).items()}
    node = Node("n", annotations=texts, allocatable=parse_resources({"cpu": 100, "memory": "100Gi"}))
    return node_load(node, pods, metric, {under.name: under}, NOW, release_of(release))


def exceeded(metric, new=TEN_CORES, under=CHART, **options):
    return exceeded_thresholds(loaded(metric, under=under, **options), estimate(new, under), under, NOW)


@pytest.mark.parametrize(
    ("requests", "fields", "expected"),
    [
        ({"cpu": 2, "memory": "1000Mi"}, {}, (1700, 700 * MIB)),
        ({"cpu": "10m"}, {}, (9, 200 * MIB)),
        ({"cpu": 1}, {"limits": parse_resources({"cpu": 4})}, (3400, 200 * MIB)),
        ({}, {"qos": "BestEffort"}, (250, 200 * MIB)),
        ({BATCH_CPU: 2000, "cpu": 9}, {"priority": 5500}, (1700, 200 * MIB)),
        ({MID_CPU: 2000}, {"priority": 7500}, (1700, 0)),
        ({"cpu": 2}, {"priority": 3500}, (0, 0)),
    ],
)
def test_a_pods_estimate_scales_the_resources_of_its_class(requests, fields, expected):
    assert estimate(pod("new", requests, **fields), CHART).usage == expected


def test_a_pods_own_factors_count_only_if_the_profile_allows_them_and_never_pass_its_limit():
    new = pod("new", {"cpu": 2}, annotations={SCALING_FACTORS: '{"cpu": 150}'})
    allowing = profile(allowCustomizeEstimation=True)
    assert (estimate(new, CHART).usage[0], estimate(new, allowing).usage[0]) == (1700, 3000)
    assert estimate(replace(new, limits=parse_resources({"cpu": 2})), allowing).usage[0] == 2000


def test_the_usage_with_the_pod_is_rounded_to_a_percent_and_may_equal_the_threshold():
    assert (exceeded(report("56999m")), exceeded(report(57))) == ((), ("cpu",))
    assert exceeded(report(90, "96Gi")) == ("cpu", "memory")


def test_before_v1_6_only_measured_usage_counts_and_must_stay_below_the_threshold():
    unmeasured = [pod("old", {"cpu": 40})]
    assert exceeded(report("64499m"), pods=unmeasured, release="v1.5") == ()
    assert exceeded(report("64500m"), release="v1.5") == ("cpu",)
    assert exceeded(report(90), under=profile(aggregated=P95), release="v1.5") == ()
    under = profile(prodUsageThresholds={"cpu": 30})
    outcomes = [exceeded(report(90, pods={"old": n}), under=under, pods=unmeasured, release="v1.5") for n in (29, 30)]
    assert outcomes == [(), ("cpu",)]


def test_nothing_is_refused_without_usage_or_the_plugin_and_a_daemon_set_never_is():
    assert exceeded(None) == exceeded(NodeMetric("n", NOW), pod("huge", {"cpu": 99})) == ()
    assert exceeded(report(99), under=DEFAULT_PROFILE) == ()
    assert exceeded(report(99), replace(TEN_CORES, owner="DaemonSet/agent")) == ()


def test_an_old_report_counts_refuses_or_is_ignored_as_the_profile_says():
    assert exceeded(report(99, age=3600)) == ("cpu",)
    assert (exceeded(report(1, age=179), under=profile()), exceeded(report(1, age=180), under=profile())) == (
        (),
        (EXPIRED,),
    )
    assert exceeded(NodeMetric("n"), under=profile()) == (EXPIRED,)
    assert exceeded(report(99, age=180), under=profile(enableScheduleWhenNodeMetricsExpired=True)) == ()


@pytest.mark.parametrize(
    ("measured", "fields", "arguments", "expected"),
    [
        ({"old": 2}, {"scheduled": NOW - 70}, {}, 20000),
        ({"old": 2}, {"scheduled": NOW - 69}, {}, 26500),
        ({"old": 9}, {"scheduled": NOW - 69}, {}, 20000),
        ({"old": 2}, {}, {}, 26500),
        ({}, {"scheduled": NOW - 900}, {}, 28500),
        ({"old": None}, {"scheduled": NOW - 900}, {}, 28500),
        ({"old": 2}, {"scheduled": NOW - 900}, {"estimatedSecondsAfterPodScheduled": 900}, 26500),
        (
            {"old": 2},
            {"scheduled": NOW - 900, "initialized": NOW - 50},
            {"estimatedSecondsAfterInitialized": 60},
            26500,
        ),
        (
            {"old": 2},
            {"scheduled": NOW - 900, "annotations": {SECONDS_AFTER_SCHEDULED: "0"}},
            {"estimatedSecondsAfterPodScheduled": 900, "allowCustomizeEstimation": True},
            20000,
        ),
    ],
)
def test_a_pod_counts_with_its_estimate_until_it_is_measured(measured, fields, arguments, expected):
    load = loaded(report(20, pods=measured), [pod("old", {"cpu": 10}, **fields)], profile(**arguments))
    assert load.profiles[0].usage[0] == expected


def test_a_nodes_annotation_replaces_the_thresholds_unless_it_is_malformed():
    assert exceeded(report(70, "99Gi"), annotations={CUSTOM_THRESHOLDS: {"usageThresholds": {"cpu": 80}}}) == ()
    assert exceeded(report(70), annotations={CUSTOM_THRESHOLDS: {"usageThresholds": {"cpu": "80"}}}) == ("cpu",)


def test_the_node_counts_before_amplification_and_without_what_it_reserves():
    assert exceeded(report(30)) == ()
    assert exceeded(report(30), annotations={RAW_ALLOCATABLE: {"cpu": "50"}}) == ("cpu",)
    assert exceeded(report(30), annotations={RESERVATION: {"resources": {"cpu": "50"}}}) == ("cpu",)


def test_prod_thresholds_hold_prod_pods_against_prod_usage_alone():
    under, old = profile(prodUsageThresholds={"cpu": 30}), [pod("old", {"cpu": 40}, scheduled=NOW - 900)]
    metric = report(90, pods={"old": 20})
    assert exceeded(metric, under=under, pods=old) == ()
    assert exceeded(metric, pod("new", {BATCH_CPU: 1}, priority=5500), under, pods=old) == ("cpu",)
    assert exceeded(metric, under=profile(prodUsageThresholds={"cpu": 30}, prodUsageIncludeSys=True), pods=old) == (
        "cpu",
    )
    assert exceeded(report(90, pods={"old": 20}, priority="koord-mid"), under=under, pods=old) == ("cpu",)


def test_aggregated_thresholds_use_the_named_period_or_else_the_longest():
    metric = report(90, p95={"5m0s": 60, "30m0s": 20})
    assert exceeded(metric, under=profile(aggregated=P95)) == ()
    assert exceeded(metric, annotations={CUSTOM_THRESHOLDS: {"aggregatedUsage": P95}}) == ()
    assert exceeded(metric, under=profile(aggregated=P95 | {"usageAggregatedDuration": "300s"})) == ("cpu",)
    assert exceeded(report(90), under=profile(aggregated=P95)) == ("cpu",)


def test_a_period_that_is_not_reported_leaves_only_the_estimates():
    under = profile(aggregated=P95 | {"usageAggregatedDuration": "1h"})
    assert exceeded(report(90), under=under) == ()
    assert exceeded(report(1, pods={"old": 1}), under=under, pods=[pod("old", {"cpu": 50}, scheduled=0)]) == ("cpu",)


def test_the_score_is_the_weighted_share_that_stays_free():
    def scored(metric, under=CHART):
        new = estimate(pod("new", {"cpu": 20, "memory": "10Gi"}), under)
        return score(loaded(metric, under=under), new, under, NOW)

    assert scored(report(33, "3Gi")) == (50 + 90) // 2
    assert scored(report(33, "3Gi"), profile(dominantResourceWeight=1)) == 50
    assert scored(report(33, "3Gi"), profile(scoreAccordingProdUsage=True)) == (83 + 93) // 2
    assert scored(report(33, age=300)) == scored(None) == 0


@pytest.mark.parametrize("seed", range(10))
def test_assuming_a_pod_is_the_same_as_binding_it_and_can_be_undone(seed):
    chance = random.Random(seed)
    under = profile(**chance.choice([{}, {"prodUsageThresholds": {"cpu": 40}}, {"aggregated": P95}]))
    metric, bound = report(chance.randint(0, 50), p95={"5m": chance.randint(0, 40)}), []
    load = loaded(metric, under=under)
    for number in range(15):
        requests = {
            "cpu": chance.randint(1, 9),
            BATCH_CPU: chance.randint(1, 9000),
            "memory": f"{chance.randint(1, 20)}Gi",
        }
        new = pod(f"pod-{number}", requests, priority=chance.choice([0, 5500]))
        expected, rebuilt = estimate(new, under), loaded(metric, bound, under)
        for check in (exceeded_thresholds, score):
            assert check(load, expected, under, NOW) == check(rebuilt, expected, under, NOW)
        assert load.plus(expected).minus(expected) == load
        assert score(load.plus(expected), expected, under, NOW) <= score(load, expected, under, NOW)
        load, bound = load.plus(expected), [*bound, new]
    assert msgspec.json.decode(msgspec.json.encode(load), type=NodeLoad) == load


@pytest.mark.parametrize("measured_only", [False, True])
@pytest.mark.parametrize("size", [1, 7, 1000, 62_000, 100_000, 200 * 2**30, 266_287_972_353, 2**43])
def test_a_nodes_room_ends_exactly_where_the_schedulers_floating_point_says(size, measured_only):
    for threshold in range(1, 120):
        limit = threshold + (-0.5 if measured_only else 0.5)
        for used in range(max(int(size * limit / 100) - 1, 0), int(size * limit / 100) + 3):
            seen = ProfileLoad(CHART.name, (threshold, 0), (used, 0), (0, 0), (0, 0), (0, 0))
            load = NodeLoad((size, size), NOW, True, measured_only, (seen,))
            found = exceeded_thresholds(load, LoadEstimate((0, 0), False, False), CHART, NOW)
            assert found == ("cpu",) * (used / size * 100 >= limit)
