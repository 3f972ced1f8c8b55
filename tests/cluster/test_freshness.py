import threading
import time
from types import SimpleNamespace

from koordui.cluster import leases, tasks, workqueue
from koordui.cluster.leases import HeldLease
from koordui.cluster.models import Cluster, Lease
from quotas.models import Quota
from quotas.watches import QUOTAS
from tests import builders, people
from tests.people import API, PAGES
from tests.stack import eventually


def test_figures_that_lag_are_not_fresh_although_the_mirror_is(stack, kube, cluster, admin, api):
    with stack.paused("compute"):
        kube.create(builders.quota("late", max=1))
        eventually(lambda: not api.get(f"{API}/").json()["fresh"], 60)
        assert "The numbers are from" in people.session(admin).get(f"{PAGES}/status/").text
        eventually(lambda: Cluster.objects.get(pk=cluster.pk).may_automate)
    eventually(lambda: api.get(f"{API}/").json()["fresh"])
    assert api.get(f"{API}/quotas/late/").status_code == 200


def test_a_long_computation_takes_one_thread_and_holds_up_no_other_cluster(monkeypatch):
    ran, begun, finish = [], threading.Event(), threading.Event()

    def compute(cluster_id, name, wait):
        if cluster_id == 1:
            begun.set()
            finish.wait(30)
        ran.append((cluster_id, name))

    monkeypatch.setattr(workqueue, "reconcile", compute)
    slow = threading.Thread(target=tasks.reconcile.run, args=(1, "quotas"))
    slow.start()
    begun.wait()
    for _ in range(20):
        tasks.reconcile.run(1, "quotas")
        tasks.reconcile.run(1, "nodes")
    tasks.reconcile.run(2, "quotas")
    finish.set()
    slow.join()

    assert ran == [(2, "quotas"), (1, "quotas"), (1, "quotas"), (1, "nodes")]


def test_a_worker_that_finds_another_one_running_takes_the_work_that_it_leaves(stack, kube, cluster, monkeypatch):
    stack.settle()
    other_worker = HeldLease(f"compute/{cluster.pk}/quotas")
    with stack.paused("compute"), monkeypatch.context() as patch:
        Lease.objects.filter(name=other_worker.name).delete()
        assert other_worker.acquire()
        kube.create(builders.quota("late", max=1))
        eventually(lambda: QUOTAS.named(cluster, ["late"]))
        patch.setattr(leases, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: other_worker.release()))
        tasks.reconcile.run(cluster.pk, "quotas", True)
        assert Quota.objects.filter(cluster=cluster, name="late").exists()
