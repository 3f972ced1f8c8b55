"""What the real scheduler preempts or revokes is recorded with the right cause, and no other eviction is."""

import pytest

from koordui.core.pods import POD
from koordui.sandbox.demo.evictions import evict
from tests.builders import node, pod, quota
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.live_cluster import LiveCluster, node_of
from tests.people import API
from tests.quotas.scene import KOORD
from tests.stack import eventually


def worker(name, team, priority_class, grace=0):
    spec = KOORD | {"terminationGracePeriodSeconds": grace}
    return pod(name, quota=team, requests=4, priority_class=priority_class, spec=spec)


def fill(stack, scheduler, config_map):
    """`borrower` holds the whole node, half of it borrowed from `lender`. Only `slow` has a grace period."""
    live = LiveCluster(scheduler)
    machine = node("n1", allocatable={"cpu": 8, "memory": "8Gi", "pods": 20})
    live.create([config_map, machine, quota("borrower", min=4, max=8), quota("lender", min=4, max=8)])
    live.create([worker("quick", "borrower", "koord-free"), worker("slow", "borrower", "koord-batch", grace=30)])
    scheduler.start()
    assert all(map(node_of, live.settle().values()))
    stack.settle()
    return live


def recorded(api, *fields):
    return {
        row["name"]: tuple(row[field] for field in fields) for row in api.get(f"{API}/evictions/").json()["results"]
    }


@pytest.mark.parametrize("job_preemption", [True, False])
def test_a_preemption(stack, kube, api, scheduler, job_preemption):
    live = fill(stack, scheduler, scheduler_config_map(job_preemption))
    for name in ("first", "second"):
        kube.create(worker(name, "borrower", "koord-prod"))
        eventually(lambda name=name: node_of(live.settle()[f"default/{name}"]))
    stack.settle()
    assert recorded(api, "cause", "quota", "held", "for_pod") == {
        victim: ("preemption", "borrower", {"cpu": "4"}, f"default/{preemptor}" if job_preemption else None)
        for victim, preemptor in {"quick": "first", "slow": "second"}.items()
    }


def test_a_revocation_and_another_call_of_the_eviction_api(stack, kube, api, scheduler):
    revoking = {"monitorAllQuotas": True, "delayEvictTime": "5s"}
    live = fill(stack, scheduler, scheduler_config_map(ElasticQuota=revoking))
    kube.create(worker("owner", "lender", "koord-free"))
    eventually(lambda: "default/quick" not in live.pods(), timeout=60)
    stack.settle()
    evict(kube, POD.read(kube.get("Pod", "slow", "default")))
    live.settle()
    stack.settle()
    assert recorded(api, "cause", "quota", "overuse") == {
        "quick": ("probable_revocation", "borrower", {"cpu": "4"}),
        "slow": ("eviction_api", "borrower", {}),
    }


def test_an_eviction_from_a_quota_over_its_runtime_while_revoking_is_off(stack, kube, api, scheduler):
    live = fill(stack, scheduler, scheduler_config_map())
    kube.create(worker("owner", "lender", "koord-free"))
    live.settle()
    stack.settle()
    evict(kube, POD.read(kube.get("Pod", "quick", "default")))
    stack.settle()
    assert recorded(api, "cause", "overuse") == {"quick": ("eviction_api", {"cpu": "4"})}
