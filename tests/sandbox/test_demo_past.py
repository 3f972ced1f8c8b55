"""The demo's generated past, as pages and REST show it."""

import time
from datetime import timedelta

import pytest
from django.contrib.auth.models import User

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Schedule
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.fill import manifests
from koordui.sandbox.demo.layout import Layout
from koordui.sandbox.demo.past import generate as generator
from koordui.sandbox.demo.past.edits import past_edits, quotas_at
from koordui.sandbox.demo.past.rhythms import Rhythms
from koordui.sandbox.demo.prices import price_list_fields
from koordui.sandbox.demo.quotas import QuotaPlan
from koordui.sandbox.demo.size import Size
from koordui.usage import sampling
from koordui.usage.models import PriceList, QuotaVersion, Sample
from koordui.usage.running_totals import DAY, current_minute, to_datetime
from quotas.engine.defects import defects
from quotas.engine.records import ELASTIC_QUOTA
from tests.people import API
from tests.usage.conftest import csv_rows


@pytest.fixture
def new_demo(mirror, cluster):
    for item in manifests(Size(nodes=10), time.time()):
        if item["kind"] in ("Node", "ElasticQuota", "Pod"):
            mirror.create(item)
    mirror.settle()
    cluster.refresh_from_db()
    PriceList.objects.create(cluster=cluster, **price_list_fields(to_datetime(current_minute()).date()))
    return cluster


def test_everything_shows_a_marked_past_that_joins_the_present(new_demo, api):
    now = current_minute()
    generator.generate(new_demo, 1, now - 1)
    versions = QuotaVersion.objects.count()
    sampling.store(new_demo, now, sampling.levels(new_demo))
    assert QuotaVersion.objects.count() == versions

    def points(span):
        timeline = api.get(f"{API}/quotas/{teams.NEEDS_MORE_MIN}/usage/?span={span}").json()
        assert timeline["generated_until"]
        assert {point["coverage"] for point in timeline["points"][:-1]} == {1}
        return [point["own"] + point["borrowed"] for point in timeline["points"][:-1]]

    assert len(set(points("1h"))) == 1
    assert max(points("7d")) > 1.3 * min(points("7d"))
    assert max(points("30d")) > 1.1 * min(points("30d"))
    assert points("24h")

    month = f"{to_datetime(now).replace(day=1) - timedelta(days=1):%Y-%m}"
    for zone in ("UTC", "Europe/Berlin"):
        statement = api.get(f"{API}/statement/?month={month}&time_zone={zone}").json()
        assert (statement["boundaries"], statement["gaps"], statement["unpriced"]) == ([], [], False)
        assert float(statement["total"]) > 1000
        assert statement["generated_until"]
    assert {row["note"] for row in csv_rows(api, f"statement.csv?month={month}")} == {"generated"}
    assert api.get(f"{API}/usage/").json()["generated_until"]
    assert {row["generated"].lower() for row in csv_rows(api, "usage.csv")} == {"true"}
    assert [row["generated"] for row in api.get(f"{API}/evictions/").json()["results"]] == [True] * 6

    assert api.get(f"{API}/right-sizing/").json()["generated_until"]
    proposal = api.get(f"{API}/quotas/security/right-sizing/?resource=cpu").json()
    assert (proposal["outcome"], bool(proposal["generated_until"])) == ("proposed", True)
    assert proposal["after"]["hours"] < proposal["before"]["hours"] / 2

    made = [*Change.objects.filter(author__isnull=False), Schedule.objects.get(state="active")]
    assert len(made) == 6
    assert {(one.actor, one.reason.split(".")[0]) for one in made} == {("demo-generator", "Generated for the demo")}
    assert AuditEntry.objects.filter(actor="demo-generator", time__lt=to_datetime(now - 40 * DAY)).count() == 3
    assert not User.objects.get(username="demo-generator").has_usable_password()


def test_a_failure_halfway_leaves_nothing_and_a_success_is_final(new_demo, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(generator, "create_schedule", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generator.generate(new_demo, 1, current_minute())
    new_demo.refresh_from_db()
    assert (Sample.objects.count(), Change.objects.filter(actor="demo-generator").count()) == (0, 0)
    assert generator.lacks_past(new_demo, new_demo.uid, current_minute())
    generator.generate(new_demo, 1, current_minute())
    new_demo.refresh_from_db()
    assert not generator.lacks_past(new_demo, new_demo.uid, 0)


def test_another_cluster_never_gets_a_past(cluster):
    cluster.update(uid="real")
    assert not generator.lacks_past(cluster, "demo", 100)
    sampling.store(cluster, 99, sampling.levels(cluster))
    assert generator.lacks_past(cluster, "real", 99)
    assert not generator.lacks_past(cluster, "real", 100)


@pytest.mark.parametrize("size", [Size(), Size(nodes=10, pods=80, seed=2), Size(nodes=200, seed=3)])
def test_each_change_is_valid_and_they_end_at_todays_quotas(size):
    today = {quota.name: quota for quota in map(ELASTIC_QUOTA.read, QuotaPlan(Layout(size)).manifests())}
    edits = past_edits(today, 30_000_000)
    quotas = quotas_at(0, today, edits)
    for edit in edits:
        assert defects(list(quotas.values()), KoordinatorConfig()) == []
        assert edit.before == {name: quotas[name] for name in edit.after} != edit.after
        quotas |= edit.after
    assert quotas == today


def test_the_seed_decides_the_rhythms():
    def week(seed):
        return [Rhythms(seed, 500_000).factor("vision", hour) for hour in range(500_000 - 168, 500_001)]

    assert week(1) == week(1) != week(2)
    assert week(1)[-1] == 1
