"""The cluster is the truth: a database that knows nothing of it, or only its past, leads to no write."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from django.conf import settings

from tests.builders import quota
from tests.noderesources.machines import add_node, offered, report, set_policy
from tests.quotas.changes.helpers import cpu, create, delete, names, update
from tests.resilience.gateway import Ambush, Exchange
from tests.resilience.installation import PATIENCE
from tests.stack import eventually

SWEEPS_SECONDS = 2 + 2 * settings.CELERY_BEAT_SCHEDULE["koordui.changes.tasks.sweep"]["schedule"]
"""Long enough for each periodic task that could write to the cluster to run twice."""


@pytest.fixture
def koordui(install):
    koordui = install("prod")
    kube = koordui.site.kube
    set_policy(kube)
    add_node(kube, "a")
    for name in ("pinned", "lent", "doomed", "team-a", "team-b", "team-c"):
        kube.create(quota(name, min=1, max=10))
    return koordui


def write(koordui, method, path, body):
    response = koordui.request(method, path, body)
    assert response.status < 300, response.data
    return response


def age(koordui):
    """Move every time in the database back by a week."""
    columns = koordui.sql(
        "SELECT table_name, column_name FROM information_schema.columns"
        " WHERE table_schema = 'public' AND data_type = 'timestamp with time zone'"
    )
    for table, column in columns:
        koordui.sql(f"""UPDATE "{table}" SET "{column}" = "{column}" - interval '7 days'""")
    week = timedelta(days=7).total_seconds()
    shifted = ", ".join(f"{column} = {column} - {week}" for column in ("due", "written", "retry_at"))
    koordui.sql(f"UPDATE noderesources_nodewrite SET {shifted}")


def test_an_empty_database_changes_nothing(koordui):
    koordui.start_all()
    time.sleep(SWEEPS_SECONDS)

    assert {item["name"] for item in koordui.listed("quotas/")} >= names(koordui.site.kube)
    assert koordui.listed("changes/") == koordui.site.gateway.writes == []


def test_a_week_old_database_changes_nothing_until_an_admin_resumes(koordui):
    kube, gateway = koordui.site.kube, koordui.site.gateway
    koordui.start_all()
    write(koordui, "PATCH", "?confirm=true", {"mode": "control"})
    eventually(lambda: offered(kube, "a") == "12k", PATIENCE)
    write(koordui, "POST", "pins/", {"kind": "quota", "name": "pinned"})
    tomorrow = f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%dT%H:%MZ}"
    write(koordui, "PATCH", f"quotas/lent/?expires_at={tomorrow}", {"max": {"cpu": 40}})
    # One change stops after the cluster has its second step, and another waits behind it.
    gateway.meddle = ambush = Ambush("team", landed=True)
    steps = [update(f"team-{letter}", max={"cpu": 20}) for letter in "abc"]
    with ThreadPoolExecutor() as pool:
        interrupted = pool.submit(write, koordui, "POST", "changes/", {"operations": steps})
        assert ambush.sprung.wait(PATIENCE)
        koordui.kill("apply")
        queued = write(koordui, "POST", "changes/?confirm=true", {"operations": [delete("doomed"), create("new")]})
    koordui.kill_all()
    ambush.released.set()
    gateway.meddle = Exchange.relay

    age(koordui)
    kube.patch("ElasticQuota", "pinned", {"spec": {"max": {"cpu": "30"}}}, "default")
    kube.patch_status("NodeMetric", "a", report("20"))
    kube.create(quota("unknown", max=5))
    gateway.writes.clear()
    koordui.migrate()
    koordui.start_all()

    def ended(response):
        change = koordui.get(response.headers["Location"]).json()
        return change["state"], [problem["code"] for problem in change["problems"]]

    eventually(lambda: ended(queued) == ("failed", ["expired"]), PATIENCE)
    time.sleep(SWEEPS_SECONDS)
    assert gateway.writes == []
    assert ended(interrupted.result()) == ("partial", ["expired"])
    assert koordui.get("").json().items() >= {"held": True, "mode": "control"}.items()

    eventually(lambda: koordui.get("").json().items() >= {"synced": True, "fresh": True}.items(), PATIENCE)
    write(koordui, "PATCH", "?confirm=true", {"held": False})
    eventually(lambda: cpu(kube, "pinned", "max") == cpu(kube, "lent", "max") == "10", PATIENCE)
    eventually(lambda: offered(kube, "a") == "20k", PATIENCE)
    assert names(kube) == {"pinned", "lent", "doomed", "team-a", "team-b", "team-c", "unknown"}
