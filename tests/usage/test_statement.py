from datetime import UTC, date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.usage import calendars, quota_totals, sampling
from koordui.usage.models import QuotaVersion, ResourceTotals, Sample, SampleShard
from koordui.usage.running_totals import BOUNDARY, DAY, Levels
from quotas.engine.records import PARENT
from tests import people
from tests.builders import node, pod, quota
from tests.people import API, PAGES
from tests.usage.conftest import csv_rows, minute_of, set_prices

NVIDIA, SHARED = "nvidia.com/gpu", "koordinator.sh/gpu"


@pytest.fixture
def tree(mirror):
    """``team`` is under ``north``, and holds 10 cores with a min of 1.5."""
    for name, model in ("a", "A100"), ("h", "H100"):
        mirror.create(node(name, allocatable={"cpu": 100, NVIDIA: 8}, labels={"node.koordinator.sh/gpu-model": model}))
    for name, centre in ("north", "cc-north"), ("south", "cc-south"):
        mirror.create(quota(name, is_parent=True, min=50, max=100, labels={"cost-centre": centre}))
    mirror.create(quota("team", parent="north", min="1500m", max={"cpu": 20, NVIDIA: 0}))
    mirror.create(pod("work", quota="team", node="a", requests=10))
    mirror.settle()


def edit(mirror, name, labels):
    mirror.patch("ElasticQuota", name, {"metadata": {"labels": labels}}, "default")
    mirror.settle()


def statement(client, query=""):
    response = client.get(f"{API}/statement/?{query}")
    assert response.status_code == 200, response.text
    return response.json()


def amounts(client, query=""):
    return [(group["name"], group["amount_with_descendants"]) for group in statement(client, query)["results"]]


def report(client, query="resource=cpu"):
    rows = client.get(f"{API}/usage/?{query}").json()["results"]
    return [(row["quota"], row["parent"], row["own"], row["borrowed"]) for row in rows]


def hours_by_resource(client):
    rows = statement(client)["resources"]
    return {(row["resource"], row["model"]): (row["own_hours"], row["borrowed_hours"]) for row in rows}


def test_cards_count_under_any_name_once_and_other_resources_whatever_the_max_lists(tree, mirror, clock, api, admin):
    shares = {"koordinator.sh/gpu-core": 50, "koordinator.sh/gpu-memory-ratio": 50}
    mirror.create(pod("whole", quota="team", node="h", requests={SHARED: 200, "memory": "100Mi"}))
    mirror.create(pod("half", quota="team", node="a", requests=shares))
    mirror.create(pod("waiting", quota="team", requests={SHARED: 400}))
    mirror.settle()
    clock.sample("2026-10-15T10:00Z", 60)

    assert hours_by_resource(api) == {
        ("cpu", ""): (1.5, 8.5),
        ("memory", ""): (0, 0.097656),
        ("gpu", "A100"): (0, 0.5),
        ("gpu", "H100"): (0, 2),
    }
    assert report(api, "resource=gpu") == [("north", "", 0, 2.5), ("team", "north", 0, 2.5)]
    assert report(api, "resource=gpu:H100&search=team") == [("team", "north", 0, 2)]
    point = api.get(f"{API}/quotas/team/usage/?resource=gpu").json()["points"][-1]
    assert (point["borrowed"], point["runtime"]) == (2.5, None)
    assert "has the cards under every name" in people.session(admin).get(f"{PAGES}/usage/?resource={NVIDIA}").text


def test_a_min_in_cards_is_spread_over_the_models_and_counts_once_for_all_its_names(tree, mirror, clock, api):
    limits = {NVIDIA: 2, SHARED: 200, "koordinator.sh/gpu-memory": "900Gi"}
    mirror.create(quota("lab", min=limits, max=limits))
    mirror.create(pod("three", quota="lab", node="a", requests={NVIDIA: 3}))
    mirror.create(pod("one", quota="lab", node="h", requests={SHARED: 100}))
    mirror.settle()
    clock.sample("2026-10-15T10:00Z", 60)
    set_prices(api, ("gpu", "2026-10-01", "2", "1"), ("gpu:H100", "2026-10-01", "10"))

    assert hours_by_resource(api) == {("cpu", ""): (1.5, 8.5), ("gpu", "A100"): (1.5, 1.5), ("gpu", "H100"): (0.5, 0.5)}
    assert amounts(api) == [("lab", "14.50"), ("north", None), ("team", None)]
    assert (statement(api)["total"], statement(api)["unpriced"]) == ("14.50", True)
    assert {(row["amount"], row["note"]) for row in csv_rows(api, "statement.csv?quota=north")} == {("", "unpriced")}


def test_a_parent_has_what_its_child_borrowed_and_its_own_pods_get_only_its_unassigned_min(tree, mirror, clock, api):
    clock.sample("2026-10-15T10:00Z", 60)
    assert report(api) == [("north", "", 1.5, 8.5), ("team", "north", 1.5, 8.5), ("south", "", 0, 0)]
    assert api.get(f"{API}/quotas/north/usage/").json()["points"][-1]["borrowed"] == 8.5

    mirror.create(pod("direct", quota="north", node="h", requests=50))
    mirror.settle()
    clock.sample("2026-10-15T11:00Z", 60)
    assert report(api)[0] == ("north", "", 3 + 48.5, 17 + 1.5)


def test_sampled_hours_are_not_rounded_to_hundredths(tree, clock, api):
    clock.sample("2026-10-15T10:00Z", 4, step=1)

    assert api.get(f"{API}/usage/").json()["sampled_hours"] == statement(api)["sampled_hours"] == 0.066667


def test_usage_stays_with_the_parent_and_label_of_its_time(tree, mirror, clock, api):
    set_prices(api, ("cpu", "2026-01-01", "1"))
    clock.sample("2026-09-30T22:00Z", 180)
    september = statement(api, "month=2026-09&label=cost-centre")
    edit(mirror, "team", {PARENT: "south"})
    clock.sample(None, 120)
    edit(mirror, "team", {"cost-centre": "cc-own"})
    clock.sample(None, 240)

    assert statement(api, "month=2026-09&label=cost-centre") == september
    assert amounts(api, "month=2026-09&label=cost-centre") == [("cc-north", "20.00")]
    assert amounts(api, "label=cost-centre") == [("cc-north", "10.00"), ("cc-own", "40.00"), ("cc-south", "20.00")]
    assert amounts(api, "label=cost-centre&value=cc-south") == [("south", "20.00"), ("team", "20.00")]
    assert amounts(api, "label=other") == [("(none)", "70.00")]
    assert report(api) == [
        ("north", "", 1.5, 8.5),
        ("team", "north", 1.5, 8.5),
        ("south", "", 9, 51),
        ("team", "south", 9, 51),
    ]
    assert [(row["parent"], row["start"][11:16], row["end"][11:16]) for row in csv_rows(api, "statement.csv")] == [
        ("north", "00:00", "01:00"),
        ("south", "01:00", "03:00"),
        ("south", "03:00", "07:00"),
    ]
    assert [line["amount"] for line in api.get(f"{API}/statement/lines/").json()["results"]] == [
        "10.00",
        "20.00",
        "40.00",
    ]


def test_a_subtree_sees_a_quota_only_for_the_time_that_it_was_inside(tree, mirror, clock, api):
    north, south, team = (
        people.rest(people.user(f"{name}-lead", "viewer", quota=name)) for name in ("north", "south", "team")
    )
    set_prices(api, ("cpu", "2026-01-01", "1"))
    mirror.create(pod("stray", node="a", requests=7))
    mirror.settle()
    clock.sample("2026-10-15T10:00Z", 30)
    edit(mirror, "team", {PARENT: "south"})
    clock.sample(None, 15)

    assert amounts(api)[-1] == ("(no quota)", "5.25")
    assert amounts(north) == [("north", "5.00"), ("team", "5.00")]
    assert amounts(south) == [("south", "2.50"), ("team", "2.50")]
    assert amounts(team) == [("team", "7.50")]
    assert amounts(south, "quota=north") == amounts(south, "quota=nothing") == []
    assert amounts(team, "label=cost-centre") == [("(none)", "7.50")]
    assert report(south) == [("south", "", 0.375, 2.125), ("team", "south", 0.375, 2.125)]
    points = south.get(f"{API}/quotas/team/usage/").json()["points"]
    assert min(point["start"] for point in points if point["own"]) > "2026-10-15T10:30"
    paths = "usage/", "usage.csv", *(f"statement{end}?label=cost-centre" for end in ("/", "/lines/", ".csv"))
    for client, hidden in (north, ["south"]), (south, ["north"]), (team, ["north", "south"]):
        text = b"".join(client.get(f"{API}/{path}").getvalue() for path in paths).decode()
        assert not [word for word in (*hidden, "no quota") if word in text]

    mirror.delete("ElasticQuota", "team", "default")
    mirror.settle()
    clock.sample(None, 3)
    states = [(group["moved"], group["deleted"]) for client in (north, south) for group in statement(client)["results"]]
    assert states[1::2] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Asia/Kathmandu", "2026-10-01T00:00:00+05:45"),
        ("%2B05:45", "2026-10-01T00:00:00+05:45"),
        ("America/St_Johns", "2026-10-01T00:00:00-02:30"),
        ("Pacific/Kiritimati", "2026-10-01T00:00:00+14:00"),
    ],
)
def test_a_month_begins_exactly_in_any_zone_after_the_samples_are_thinned(tree, clock, api, zone, start):
    set_prices(api, ("cpu", "2026-01-01", "6"))
    clock.minute = minute_of(start) - 7
    clock.sample(None, 20, step=1)
    clock.sample("2027-09-15T00:00Z", 0)

    before, after = (statement(api, f"month=2026-{month}&time_zone={zone}") for month in ("09", "10"))

    assert (before["total"], after["total"]) == ("7.00", "13.00")
    assert before["end"] == after["start"] == start
    assert before["boundaries"] == after["boundaries"] == []
    assert Sample.objects.count() <= 4
    assert not SampleShard.objects.filter(sample__tier=BOUNDARY).exists()


def test_a_price_that_is_added_months_later_begins_exactly_at_local_midnight(tree, clock, api):
    set_prices(api, time_zone="Asia/Kathmandu")
    clock.sample("2026-10-14T23:50+05:45", 30, step=1)
    clock.sample("2027-02-01T00:00Z", 0)
    set_prices(api, ("cpu", "2026-10-15", "6"))

    found = statement(api, "month=2026-10")

    assert [(row["borrowed_hours"], row["amount"]) for row in found["resources"]] == [
        (1.416667, None),
        (2.833333, "20.00"),
    ]
    assert found["boundaries"] == []
    assert sum(gap["missing_hours"] for gap in found["gaps"]) == pytest.approx(31 * 24 - 0.5)


def test_a_boundary_with_no_sample_is_stated_and_no_minute_is_lost_or_charged_twice(tree, clock, api):
    set_prices(api, ("cpu", "2026-01-01", "6"))
    clock.sample("2026-09-30T23:50Z", 30)

    september, october = (statement(api, f"month=2026-{month}") for month in ("09", "10"))

    assert september["boundaries"] == [{"wanted": "2026-10-01T00:00:00Z", "used": "2026-09-30T23:59:00Z"}]
    assert (september["total"], october["total"], october["start"]) == ("9.00", "21.00", "2026-09-30T23:59:00Z")


@pytest.mark.parametrize(
    ("currency", "each", "total"), [("EUR", "0.01", "0.03"), ("JPY", "0", "0"), ("KWD", "0.005", "0.015")]
)
def test_each_line_is_rounded_half_up_and_the_total_is_their_sum(cluster, clock, api, currency, each, total):
    set_prices(api, ("cpu", "2026-01-01", "0.1"), currency=currency)
    for minute in clock.minute - 3, clock.minute:
        sampling.store(cluster, minute, {name: Levels(f"/{name}/", {"cpu": [1, 0, 1, 1]}) for name in "abc"})

    assert [row["amount"] for row in csv_rows(api, "statement.csv")] == [each] * 3
    assert statement(api)["total"] == total == str(3 * Decimal(each))


def test_ended_versions_leave_the_samples_and_go_with_the_oldest_history(cluster, clock):
    for day in range(0, 900, 100):
        for minute in day * DAY - 1, day * DAY:
            sampling.store(cluster, minute, {"a": Levels("/a/", {"cpu": [1, 0, 1, 1]}, {"day": str(day)})})

    assert len(ResourceTotals.objects.filter(sample=sampling.latest(cluster)).by_resource()["cpu"]) == 1
    assert QuotaVersion.objects.count() == 5


@pytest.mark.parametrize(
    ("query", "field", "words"),
    [
        ("month=2026-11", "month", "November 2026 has not begun in UTC"),
        ("month=2025-09", "month", "the first month is October 2025"),
        ("month=9999-12", "month", "has not begun"),
        ("month=2026-13", "month", "is not a month"),
        ("month=0000-01", "month", "is not a month"),
        ("month=2026-10-01", "month", "is not a month"),
        ("time_zone=Europe/berlin", "time_zone", "Did you mean Europe/Berlin?"),
        ("time_zone=Tokyo", "time_zone", "Did you mean Asia/Tokyo?"),
        ("time_zone=+05:45", "time_zone", "write + as %2B"),
        ("time_zone=-25:00", "time_zone", "no time zone"),
        ("time_zone=Europe", "time_zone", "no time zone"),
        ("label=cost centre", "label", "cannot be a label's key"),
        ("value=cc-1", "value", "Give the label"),
    ],
)
def test_a_bad_query_is_explained(clock, api, admin, query, field, words):
    response = api.get(f"{API}/statement/?{query}")

    assert (response.status_code, response.json()["errors"][0]["field"]) == (400, field)
    assert words in response.json()["detail"]
    assert "This statement cannot be shown" in people.session(admin).get(f"{PAGES}/usage/statement/?{query}").text


def test_a_day_begins_at_its_first_minute_where_the_clocks_skip_or_repeat_midnight():
    skips, repeats = calendars.parse_zone("America/Asuncion"), calendars.parse_zone("America/Havana")

    assert calendars.midnight(date(2023, 10, 1), skips) == minute_of("2023-10-01T01:00-03:00")
    assert calendars.midnight(date(2020, 11, 1), repeats) == minute_of("2020-11-01T00:00-04:00")


@settings(derandomize=True)
@given(st.sampled_from(calendars.zone_names()), st.integers(1, 12), st.integers(0, 3000), st.integers(1, 3000))
def test_the_start_of_a_month_in_any_zone_is_a_boundary(name, month, before, after):
    start = calendars.midnight(date(2026, month, 1), calendars.parse_zone(name))

    assert calendars.has_boundary(start - before, start + after, UTC)
    assert not calendars.has_boundary(start + 1, start + 15, UTC)


@settings(derandomize=True)
@given(st.dictionaries(st.integers(1, 10**9), st.tuples(*[st.integers(0, 10**30)] * 3), min_size=1))
def test_totals_of_any_size_are_stored_exactly(totals):
    assert quota_totals.decompress(quota_totals.compress(totals)) == totals
