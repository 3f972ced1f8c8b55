"""A clock that is set leaves times in the database that lie far in the future, or far in the past."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from celery import Celery
from django.utils import timezone

from koordui import beat
from koordui.cluster import leases
from koordui.cluster.client import api_for
from koordui.cluster.leases import HeldLease, lease
from koordui.cluster.models import Cluster, Lease
from noderesources.models import NodeWrite
from tests.noderesources.machines import add_node, offered, report, set_mode, set_policy
from tests.stack import eventually

DAY = timedelta(days=1)


@pytest.fixture
def wait(mirror, monkeypatch):
    """Lets seconds pass for those who want a lease, without touching the machine's clock."""
    passed = []
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: sum(passed)))
    monkeypatch.setattr(leases, "_sightings", {})
    yield passed.append
    Lease.objects.filter(name="clock").delete()


@pytest.mark.parametrize("step", [DAY, -DAY])
def test_a_dead_holder_loses_its_lease_within_a_term(wait, step):
    Lease.objects.create(name="clock", holder="dead", expires=timezone.now() + step)
    assert not HeldLease("clock").acquire()
    wait(leases.TERM.total_seconds())
    assert HeldLease("clock").acquire()


@pytest.mark.parametrize("step", [DAY, -DAY])
def test_a_live_holder_keeps_its_lease_whatever_its_clock_says(wait, step):
    assert HeldLease("clock").acquire()
    for _ in range(10):
        Lease.objects.filter(name="clock").update(expires=timezone.now() + step)
        assert not HeldLease("clock").acquire()
        wait(leases.TERM.total_seconds() / 3)
        assert not HeldLease("clock").acquire()


def test_a_lease_that_was_released_before_the_clock_was_set_back_is_free(wait, monkeypatch):
    tomorrow = timezone.now() + DAY
    with monkeypatch.context() as patch:
        patch.setattr(leases, "timezone", SimpleNamespace(now=lambda: tomorrow))
        with lease("clock") as held:
            assert held
    assert HeldLease("clock").acquire()


def test_a_mirror_seen_in_the_future_is_not_fresh():
    assert Cluster(seen=timezone.now()).fresh
    assert not Cluster(seen=timezone.now() + DAY).fresh


def test_beat_keeps_its_pace_when_the_clock_is_set_back(monkeypatch):
    sent, yesterday, later = [], timezone.now() - DAY, time.monotonic() + 30
    scheduler = beat.Scheduler(beat.app, Producer=lambda *_, **__: None)
    monkeypatch.setattr(scheduler, "_ensure_connected", lambda: None)
    monkeypatch.setattr(scheduler, "apply_entry", lambda entry, producer: sent.append(entry.task))
    scheduler.tick()
    monkeypatch.setattr(Celery, "now", lambda _: yesterday)
    monkeypatch.setattr(beat, "time", SimpleNamespace(monotonic=lambda: later))
    while not scheduler.tick():
        pass
    assert {"koordui.changes.tasks.sweep", "noderesources.tasks.sweep_node_writes"} <= set(sent)


def test_the_age_of_metrics_goes_by_the_clusters_clock(stack, cluster):
    api = api_for(cluster)
    api.ping()
    assert api.server_time() == pytest.approx(time.time(), abs=30)
    now = timezone.now()
    assert Cluster(seen=now + DAY, clock_skew=int(DAY.total_seconds())).clock == pytest.approx(now.timestamp())


def test_node_writes_that_waited_from_before_the_clock_was_set_back_are_sent(stack, kube, cluster):
    set_policy(kube)
    add_node(kube, "a")
    stack.settle()
    set_mode(cluster, "control")
    eventually(lambda: offered(kube, "a") == "12k")
    eventually(lambda: not NodeWrite.objects.filter(due__isnull=False).exists())
    stack.settle()
    tomorrow = time.time() + DAY.total_seconds()
    NodeWrite.objects.update(written=tomorrow, retry_at=tomorrow, error="It failed.")

    kube.patch_status("NodeMetric", "a", report("12500m"))

    eventually(lambda: offered(kube, "a") == "12500")
