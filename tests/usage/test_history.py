import csv
import time

import pytest
from playwright.sync_api import expect

from koordui.usage import sampling, tasks
from koordui.usage.models import Sample
from koordui.usage.running_totals import DAY, HOUR, TIERS, Levels, to_datetime
from tests import builders, people
from tests.browsing import assert_accessible
from tests.people import API, PAGES


@pytest.fixture
def busy(stack, kube):
    """``team`` uses its min of 4 cores and 6 more. The test takes the samples."""
    stack.stop("beat")
    kube.create(builders.node("n1", allocatable=100))
    kube.create(builders.quota("team", min=4, max=20))
    kube.create(builders.quota("other", min=1, max=20))
    kube.create(builders.pod("work", requests=10, quota="team", node="n1"))
    stack.settle()
    Sample.objects.all().delete()


def sample(cluster, minutes):
    levels = sampling.levels(cluster)
    for minute in minutes:
        sampling.store(cluster, minute, levels)


def test_the_report_counts_own_and_borrowed_hours_and_names_the_gap(busy, cluster, api):
    midnight = int(time.time() // 60) // DAY * DAY - 5 * DAY
    # An hour on either side of midnight, then nothing for two days.
    sample(cluster, [*range(midnight - HOUR, midnight + HOUR + 1, 3), midnight + 2 * DAY + 5])
    day = to_datetime(midnight).date()
    period = f"start={day}&end={day}"

    report = api.get(f"{API}/usage/?{period}&search=team").json()

    assert report["results"] == [
        {"quota": "team", "depth": 0, "resource": "cpu", "unit": "cores", "deleted": False}
        | {"own": 4, "borrowed": 6, "used": 10, "min": 4, "direct": 10, "parent": "", "moved": False}
    ]
    assert report["gaps"] == [{"date": str(day), "hours": 24, "sampled_hours": 1}]
    rows = list(csv.DictReader(api.get(f"{API}/usage.csv?{period}").getvalue().decode().splitlines()))
    assert [(row["quota"], row["borrowed_hours"], row["sampled_hours"]) for row in rows] == [
        ("other", "0.0", "1.0"),
        ("team", "6.0", "1.0"),
    ]
    lead = people.rest(people.user("other-lead", "viewer", quota="other"))
    assert [line["quota"] for line in lead.get(f"{API}/usage/?{period}").json()["results"]] == ["other"]
    assert lead.get(f"{API}/quotas/team/usage/").status_code == 404
    assert "kept for 400 days" in api.get(f"{API}/usage/?start=2020-01-01").json()["detail"]


def test_a_gap_in_a_timeline_is_null(busy, cluster, api):
    now = int(time.time() // 60)
    sample(cluster, [*range(now - 50, now - 39), *range(now - 20, now - 9)])

    points = api.get(f"{API}/quotas/team/usage/").json()["points"]
    capacity = api.get(f"{API}/capacity/usage/?span=24h").json()["points"]

    assert [point["borrowed"] for point in points if point["coverage"]] == [6] * 20
    assert {point["own"] for point in points if not point["coverage"]} == {None}
    assert {(point["requested"], point["allocatable"]) for point in capacity} == {(None, None), (10, 100)}


def test_samples_stay_bounded(busy, cluster):
    levels = {"team": Levels("/team/", {"cpu": [1, 0, 1, 1]})}
    for minute in [*range(0, 430 * DAY, DAY), *range(430 * DAY, 430 * DAY + 200)]:
        sampling.store(cluster, minute, levels)

    assert Sample.objects.filter(tier=1).count() <= TIERS[1]
    assert Sample.objects.filter(tier=DAY).count() == 401


def test_no_sample_is_taken_of_a_stale_cluster(busy, stack, cluster):
    stack.stop("watcher")
    cluster.update(error="It cannot be reached.")
    tasks.sample()
    assert not Sample.objects.exists()

    cluster.update(error="")
    tasks.sample()
    assert "team" in sampling.latest(cluster).series()


def test_the_chart_marks_a_change_and_the_report_downloads(busy, cluster, api, admin, visit):
    now = int(time.time() // 60)
    sample(cluster, range(now - 30, now + 1))
    api.patch(f"{API}/quotas/team/", {"max": {"cpu": "30"}})
    page = visit(admin)

    page.goto(f"{PAGES}/usage/?start={to_datetime(now - 30).date()}")
    expect(page.locator("#usage-team")).to_contain_text("3.0")
    assert_accessible(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert "team,cpu,cores,2.0,3.0" in download.value.path().read_text()

    page.get_by_role("link", name="team").click()
    expect(page.locator("#timeline-chart .scatterlayer .point")).to_have_count(2)
    assert_accessible(page)


def test_use_that_was_not_measured_is_a_gap_and_does_not_dilute_the_average(busy, cluster, api):
    now = int(time.time() // 60)
    sample(cluster, range(now - 50, now - 39))
    assert {point["used"] for point in api.get(f"{API}/capacity/usage/").json()["points"]} == {None}

    # 0.1.0 stored three measures. Then come metrics for every other minute.
    Sample.objects.all().delete()
    start = now // 10 * 10 - 40
    for minute in range(start, start + 41):
        measures = [10, 8, 100] if minute <= start + 20 else [10, 8, 100, 1] if minute % 2 else [10, 0, 100, 0]
        sampling.store(cluster, minute, {sampling.CAPACITY: Levels("", {"cpu": measures})})
    points = [point for point in api.get(f"{API}/capacity/usage/?span=24h").json()["points"] if point["coverage"]]
    assert [points[index]["used"] for index in (0, 1, 3)] == [8, 8, 8]


@pytest.mark.parametrize(
    ("start", "end", "status"),
    [("0001-01-01", "", 400), ("", "0001-01-01", 400), ("9999-12-31", "9999-12-31", 200), ("", "9999-12-31", 200)],
)
def test_the_report_takes_dates_at_the_ends_of_the_calendar(api, start, end, status):
    assert api.get(f"{API}/usage/?start={start}&end={end}").status_code == status


def test_a_bad_parameter_is_refused_by_rest_and_explained_or_ignored_by_the_page(api, admin):
    for path, field in (
        ("usage/?start=soon", "start"),
        ("usage/?ordering=x", "ordering"),
        ("capacity/usage/?span=x", "span"),
    ):
        response = api.get(f"{API}/{path}")
        assert (response.status_code, response.json()["errors"][0]["field"]) == (400, field)
    browser = people.session(admin)
    assert "Enter a valid date" in browser.get(f"{PAGES}/usage/?start=soon").text
    assert 'aria-current="true">1h<' in browser.get(f"{PAGES}/?span=x").text
    assert not browser.get(f"{PAGES}/usage/?csv=false").streaming
