"""The real scheduler starts what koordui releases, even if a part of the gang stays behind the gate."""

from collections import Counter

import pytest

from koordui.sandbox.client import concurrently
from quotas.engine.gangs import MIN_AVAILABLE
from tests.enforcement.scene import add_gpu_node, enforce, gang, gates_of, team
from tests.koordinator.live_cluster import node_of

ROUNDS = 6


def places(kube):
    return Counter("gated" if gates_of(pod) else node_of(pod) for pod in kube.list("Pod"))


@pytest.mark.parametrize("budget", [3, 4])
def test_a_gang_that_is_larger_than_its_budget_starts_as_far_as_that_goes(stack, kube, api, scheduler, budget):
    add_gpu_node(kube, "a100", "A100")
    add_gpu_node(kube, "h100", "H100")
    kube.create(team(budgets={"H100": 0, "A100": budget}))
    scheduler.start()
    enforce(stack, api)
    seen = []
    for number in range(ROUNDS):
        pods = gang(f"g{number}", 6)
        for pod in pods:
            pod["metadata"]["annotations"][MIN_AVAILABLE] = "3"
        concurrently(kube.create, pods)
        import time

        for _ in range(60):
            time.sleep(0.25)
            if places(kube) == {"a100": budget, "gated": 6 - budget}:
                break
        seen.append((_, dict(places(kube))))
        kube.delete("Pod", namespace="default")
    print(seen)
    assert 0
