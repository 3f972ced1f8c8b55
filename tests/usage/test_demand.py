"""Recording what quotas ask for."""

from koordui.usage.demand import history, readings, records
from koordui.usage.demand.records import TOP, Reading, Summary, Totals
from koordui.usage.models import DemandDay, DemandSummary
from koordui.usage.running_totals import DAY, HOUR
from tests.builders import node, pod, quota
from tests.quotas.scene import GPU, KOORD

START = 20_000 * DAY


def summaries(cluster, period=28, resource="cpu"):
    rows = DemandSummary.objects.filter(cluster=cluster, resource=resource, period=period)
    return {one.path: one for row in rows for one in records.unpack(row.data, list[Summary])}


def test_demand_is_what_running_and_waiting_pods_ask_for_without_those_that_cannot_start(mirror, cluster):
    def waiting(name, requests, **spec):
        return pod(name, quota="vision", requests=requests, spec=KOORD | spec)

    for manifest in (
        node("n1", allocatable={"cpu": 50, GPU: 8, "pods": 100}),
        quota("research", is_parent=True, min=30, max={"cpu": 40, GPU: 8}),
        quota("vision", parent="research", min=10, max={"cpu": 20, GPU: 8}),
        quota("speech", parent="research", min=7, max={"cpu": 20, GPU: 8}, lends=False),
        pod("serve", quota="vision", requests={"cpu": 18, GPU: 2}, node="n1"),
        waiting("queued", 6),
        waiting("too-large-for-a-node", {"cpu": 1, GPU: 16}),
        waiting("above-the-max", 21),
        waiting("selects-nothing", 2, nodeSelector={"pool": "gone"}),
        waiting("gated", 4, schedulingGates=[{"name": "example.com/later"}]),
    ):
        mirror.create(manifest)
    mirror.settle()

    found = readings.current(cluster)

    assert found["cpu"]["/research/vision/"] == Reading(24_000, stuck=28_000, held_back=True, min=10_000)
    assert found["gpu"]["/research/vision/"] == Reading(2_000, stuck=16_000)
    assert found["cpu"]["/research/speech/"] == Reading(0, min=7_000, lends=False)
    assert found["cpu"]["/research/"] == Reading(27_000, room=30_000, min=30_000)
    assert found["cpu"][TOP].room == 50_000


def test_a_short_burst_is_the_peak_but_not_typical_and_a_gap_is_not_zero(cluster):
    minutes = [*range(START, START + 3 * HOUR), *range(START + 30 * HOUR, START + 31 * HOUR + 1)]
    for minute in minutes:
        burst = minute - START in (61, 62)
        history.store(cluster, minute, {"cpu": {"/a/": Reading(900 if burst else 40, held_back=burst, min=100)}})

    assert summaries(cluster) == {"/a/": Summary("/a/", 100, True, Totals(900, 0, 0, 2, 0), 4, 40, 40, 60)}


def test_a_job_on_the_hour_is_seen_about_as_often_as_it_runs():
    assert sum(records.moment_of(hour) % HOUR < 6 for hour in range(600)) == 60


def test_a_sample_counts_once_and_a_new_min_counts_at_once(cluster):
    for minute in (START + 58, START + 59, START + 59, START + 60, START + 58):
        history.store(cluster, minute, {"cpu": {"/a/": Reading(40, held_back=True, min=100), "/b/": Reading(1)}})
    history.store(cluster, START + 61, {"cpu": {"/a/": Reading(40, min=50), "/b~2/": Reading(1)}})

    found = summaries(cluster)

    assert (found["/a/"].totals.held_back_minutes, found["/a/"].idle) == (1, 10)
    assert found.keys() == {"/a/", "/b~2/"}
    assert found["/b~2/"].hours == 0


def test_old_days_leave_the_periods_and_are_deleted(cluster):
    first = START // HOUR
    history.backfill(cluster, ((hour, {"cpu": {"/a/": Reading(5)}}) for hour in range(first, first + 40 * 24)))
    history.store(cluster, START + 40 * DAY, {"cpu": {"/a/": Reading(5)}})

    assert DemandDay.objects.count() == 28
    assert (summaries(cluster, 28)["/a/"].hours, summaries(cluster, 7)["/a/"].hours) == (28 * 24, 7 * 24)


def test_the_last_hour_is_summed_up_over_several_samples_but_a_new_min_at_once(cluster, monkeypatch):
    monkeypatch.setattr(history, "SUMMARIES_A_SAMPLE", 1)
    sample = {resource: {"/a/": Reading(5)} for resource in ("cpu", "memory", "pods", "storage")}
    history.store(cluster, START + 59, sample)
    sample["storage"]["/a/"].min = 9

    def hours_after(minute):
        history.store(cluster, START + minute, sample)
        return [summaries(cluster, resource=resource)["/a/"].hours for resource in sample]

    assert list(map(hours_after, (60, 61, 62))) == [[1, 0, 0, 1], [1, 1, 0, 1], [1, 1, 1, 1]]
    history.store(cluster, START + 63, {"cpu": sample["cpu"]})
    assert set(DemandSummary.objects.values_list("resource", flat=True)) == {"cpu"}
