"""The samples in the file were taken, and thinned, by the last code that had no statements.

``team`` held 10 cores with a min of 1.5, and 2 cards under two names with a min of 1, for the 10 hours that were
sampled. It moved from ``north`` to ``south`` on 2 October. ``short`` held 3 cores for 6 hours, and was then deleted.
"""

import base64
import gzip
import json
from importlib import import_module
from pathlib import Path

import pytest
from django.apps import apps
from django.db import connection

from koordui.usage import running_totals, sampling
from koordui.usage.models import Sample, SampleShard
from koordui.usage.running_totals import Levels
from tests import builders
from tests.people import API, PAGES, session
from tests.usage.conftest import csv_rows, minute_of, set_prices

RECORDED = json.loads(gzip.decompress(Path(__file__).with_name("samples_before_statements.json.gz").read_bytes()))
PERIOD = "start=2026-09-29&end=2026-10-15"


def migrate(cluster, samples):
    for fields in samples:
        sample = Sample.objects.create(cluster=cluster, **{name: fields[name] for name in fields.keys() - {"shards"}})
        for shard, data in fields["shards"].items():
            SampleShard.objects.create(sample=sample, shard=shard, data=base64.b64decode(data))
    import_module("koordui.usage.migrations.0004_quota_totals").migrate(apps, connection.schema_editor())


@pytest.fixture
def migrated(cluster, clock, api):
    migrate(cluster, RECORDED)
    set_prices(api, ("cpu", "2026-01-01", "1"), ("gpu", "2026-01-01", "100"), ("gpu:H100", "2026-01-01", "1000"))


def test_every_hour_is_kept_once_and_the_rows_add_up(migrated, api):
    report = api.get(f"{API}/usage/?{PERIOD}&resource=cpu").json()

    assert [(row["quota"], row["parent"], row["own"], row["borrowed"], row["direct"]) for row in report["results"]] == [
        ("north", "", 9, 51, 0),
        ("team", "north", 9, 51, 60),
        ("south", "", 24, 34, 0),
        ("short", "south", 18, 0, 18),
        ("team", "south", 6, 34, 40),
    ]
    assert (report["sampled_hours"], report["migrated_until"]) == (10, "2026-10-14T11:00:00Z")
    for resource in "gpu", "gpu:", "nvidia.com/gpu", "koordinator.sh/gpu":
        assert sum(float(row["direct_hours"]) for row in csv_rows(api, f"usage.csv?{PERIOD}&resource={resource}")) == 20


def test_old_cards_are_billed_once_with_no_model_and_the_statement_says_so(migrated, api, admin):
    september, october = (api.get(f"{API}/statement/?month=2026-{month}").json() for month in ("09", "10"))

    assert (september["total"], october["total"]) == ("1065.00", "1053.00")
    assert [(row["resource"], row["model"]) for row in october["resources"]] == [("cpu", ""), ("gpu", "")]
    assert {row["note"] for row in csv_rows(api, "statement.csv?month=2026-10")} == {"migrated"}
    assert "no labels and no GPU models" in session(admin).get(f"{PAGES}/usage/statement/?month=2026-10").text


def test_a_month_in_another_zone_names_the_sample_at_which_it_is_divided(migrated, api):
    statement = api.get(f"{API}/statement/?month=2026-09&time_zone=Europe/Berlin").json()

    assert statement["boundaries"] == [{"wanted": "2026-10-01T00:00:00+02:00", "used": "2026-10-01T02:00:00+02:00"}]
    assert (statement["end"], statement["total"]) == ("2026-10-01T02:00:00+02:00", "1065.00")


def test_sampling_goes_on_after_the_migration_and_ignores_a_worker_of_the_old_release(
    migrated, mirror, cluster, clock, api
):
    mirror.create(builders.quota("team", max=10))
    mirror.create(builders.pod("work", quota="team", node="n1", requests=2))
    mirror.settle()
    Sample.objects.create(cluster=cluster, minute=minute_of("2026-10-14T11:01Z"), sampled_minutes=601)

    clock.sample("2026-10-14T11:03Z", 57)

    statement = api.get(f"{API}/statement/").json()
    assert (statement["total"], statement["sampled_hours"]) == ("1055.00", 6)
    assert "team" in sampling.latest(cluster).series()


@pytest.mark.parametrize(
    ("parents", "cores_of_c"), [(("", "a", "b"), 0), (("a", "b", "c"), 0), (("a", "b", "a"), 0), (("a", "a", "b"), 2)]
)
def test_a_quota_that_moved_between_two_kept_samples_is_charged_once(cluster, clock, api, parents, cores_of_c):
    """``team`` holds 10 cores, and has these parents before a day and in its two halves."""
    samples, series, midnight = [], {}, minute_of("2026-10-01T00:00Z")
    direct = {"a": 0, "b": 0, "c": cores_of_c}
    for half, parent in enumerate(parents):
        levels = {"team": Levels(f"/{parent}/team/", {"cpu": [0, 10, 10, 0]})} if parent else {}
        for name in direct:
            levels[f"idle-{name}"] = Levels(f"/{name}/idle-{name}/", {"cpu": [0, 0, 0, 0]})
        for name, cores in direct.items():
            levels[name] = Levels(f"/{name}/", {"cpu": [0, cores + 10 * (name == parent), 0, 0]})
        series = running_totals.advance(series, levels, midnight + half * 720, 720 if half else 0)
        shards = {0: base64.b64encode(running_totals.compress(series))}
        samples.append({"minute": midnight + half * 720, "sampled_minutes": half * 720, "tier": 1440, "shards": shards})
    migrate(cluster, samples[::2])

    rows = api.get(f"{API}/usage/?resource=cpu").json()["results"]

    expected = {"team": 240} | {name: cores * 24 for name, cores in direct.items() if cores}
    assert {row["quota"]: row["direct"] for row in rows if row["direct"]} == expected


def test_the_totals_of_the_oldest_sample_are_not_charged_to_its_day(cluster, clock, api):
    """Earlier releases kept 100 days, and their oldest sample has the totals of all the time before."""
    samples, series = [], {}
    for day, minutes in ("2026-09-01", 10**6), ("2026-09-02", 1440):
        minute = minute_of(f"{day}T00:00Z")
        series = running_totals.advance(series, {"team": Levels("/team/", {"cpu": [1, 0, 1, 1]})}, minute, minutes)
        shards = {running_totals.shard_of("team"): base64.b64encode(running_totals.compress(series))}
        sampled = minutes + sum(sample["sampled_minutes"] for sample in samples)
        samples.append({"minute": minute, "sampled_minutes": sampled, "tier": 1440, "shards": shards})
    migrate(cluster, samples)

    report = api.get(f"{API}/usage/?start=2026-01-01").json()

    assert ([row["used"] for row in report["results"]], report["sampled_hours"]) == ([24], 24)
