"""A team with a budget of 0 for H100s is reported. Once budgets are enforced, the real scheduler gives it none."""

from collections import Counter

from koordui.core.pods import QUOTA_LABEL
from koordui.sandbox.client import concurrently
from koordui.sandbox.resources import manifest
from noderesources.engine.records import GPU_MODEL
from tests.enforcement.scene import add_gpu_node, enforce, findings, gang, gates_of, gpu_pod, metric, switch, team
from tests.koordinator.live_cluster import node_of
from tests.stack import eventually

ROUNDS = 15
ON_H100 = {"nodeSelector": {GPU_MODEL: "H100"}}


def places(kube):
    return Counter(map(node_of, kube.list("Pod")))


def test_a_budget_of_zero_is_reported_and_then_holds(stack, kube, api, scheduler, start_manager):
    add_gpu_node(kube, "a100", "A100")
    for name in "h100", "h100-2":
        add_gpu_node(kube, name, "H100")
    kube.create(team(budgets={"H100": 0, "A100": 6}))
    scheduler.start()
    start_manager()

    concurrently(kube.create, [gpu_pod(f"free-{index}", spec=ON_H100) for index in range(4)])
    eventually(lambda: None not in places(kube))
    stack.settle()
    assert "team" in findings(api)["over_budget"]["detail"]
    assert metric(api, "quota_over_budget") == 1
    kube.delete("Pod", namespace="default")

    enforce(stack, api)
    for number in range(ROUNDS):
        # Two gangs fit the budget, and the third must wait whole.
        concurrently(kube.create, [pod for name in "xyz" for pod in gang(f"{name}{number}")])
        eventually(lambda: places(kube)[None] <= 3)
        stack.settle()
        assert places(kube) == {"a100": 6, None: 3}
        assert len({pod["metadata"]["name"][0] for pod in kube.list("Pod") if gates_of(pod)}) == 1
        kube.delete("Pod", namespace="default")

    profile = {"selector": {"matchLabels": {"app": "train"}}, "labels": {QUOTA_LABEL: "team"}}
    kube.create(manifest("ClusterColocationProfile", "train", spec=profile))
    by_profile = gpu_pod("by-profile", None, labels={"app": "train"})
    eventually(lambda: gates_of(kube.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", by_profile)))
    kube.create(by_profile)
    kube.create(gpu_pod("half", requests={"koordinator.sh/gpu": 50}))
    kube.create(gpu_pod("insists", spec=ON_H100))
    eventually(lambda: places(kube) == {"a100": 2, None: 1})
    stack.settle()
    assert "over_budget" not in findings(api)
    assert (metric(api, "gated_pods"), metric(api, "gated_pods_stuck")) == (1, 0)

    switch(api, False)
    eventually(lambda: node_of(kube.get("Pod", "insists", "default")))
