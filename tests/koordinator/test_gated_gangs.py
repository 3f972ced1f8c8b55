"""The real scheduler cannot start a gang while some of its pods are gated, so koordui releases all of them or none."""

import time
from collections import Counter

from quotas.enforcement.releasing import GANG_QUIET_SECONDS
from quotas.engine.gangs import MIN_AVAILABLE
from tests.enforcement.scene import add_gpu_node, enforce, gang, gates_of, set_budgets, team
from tests.koordinator.live_cluster import node_of
from tests.stack import eventually


def places(kube):
    return Counter("gated" if gates_of(pod) else node_of(pod) for pod in kube.list("Pod"))


def test_a_gang_that_arrives_slowly_waits_for_budget_for_all_its_pods(stack, kube, api, scheduler):
    add_gpu_node(kube, "a100", "A100")
    add_gpu_node(kube, "h100", "H100")
    kube.create(team(budgets={"H100": 0, "A100": 4}))
    scheduler.start()
    enforce(stack, api)
    *first, late = pods = gang("g", 7)
    for pod in pods:
        pod["metadata"]["annotations"][MIN_AVAILABLE] = "3"
    for pod in first:
        kube.create(pod)
        time.sleep(0.25)
    time.sleep(GANG_QUIET_SECONDS + 1)
    assert places(kube) == {"gated": 6}

    set_budgets(kube, {"H100": 0, "A100": 6})
    # The scheduler may forget the pods beyond the minimum.
    eventually(lambda: places(kube)["a100"] >= 3 and not places(kube)["gated"])
    set_budgets(kube, {"H100": 8, "A100": 7})
    kube.create(late)
    assert eventually(lambda: node_of(kube.get("Pod", "g-6", "default"))) == "a100"
    assert "h100" not in places(kube)
