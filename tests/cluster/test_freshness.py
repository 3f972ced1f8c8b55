import threading

from koordui.cluster import tasks, workqueue
from koordui.cluster.models import Cluster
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

    def compute(cluster_id, name):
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
