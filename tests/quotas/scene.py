"""A small cluster with one of everything that the read side shows."""

from noderesources.engine.records import GPU_MODEL
from quotas.engine.records import BUDGETS
from tests.builders import node, pod, quota

GPU = "nvidia.com/gpu"
KOORD = {"schedulerName": "koord-scheduler"}
"""Without this, an API server gives a pod to kube-scheduler, which ignores quotas."""
TOTAL = "97"
"""Cores in the cluster. No other figure has these digits."""


def limits(cpu):
    return {"cpu": cpu, GPU: 8}


def build(mirror):
    """`vision` is at its max with a job waiting, `speech` lends, and `ledger` is over its runtime."""
    a100 = {GPU_MODEL: "A100"}
    for manifest in (
        node("n1", allocatable=limits(TOTAL), labels=a100),
        quota("research", is_parent=True, min=40, max=limits(60)),
        quota("vision", parent="research", min=10, max=limits(20), annotations={BUDGETS: '{"A100": 1}'}),
        quota("speech", parent="research", min=10, max=limits(200)),
        quota("finance", is_parent=True, min=30, max=limits(50)),
        quota("ledger", parent="finance", min=5, max=limits(8)),
        pod("serve", quota="vision", requests=12, node="n1"),
        pod("pinned", quota="vision", requests=4, node="n1", preemptible=False),
        *(pod(f"train-{index}", quota="vision", requests=3, owner="Job/train", spec=KOORD) for index in range(2)),
        pod("render", quota="vision", requests={GPU: 2}, spec={"nodeSelector": a100}),
        pod("books", quota="ledger", requests=11, node="n1"),
        pod("stray", requests=1),
    ):
        mirror.create(manifest)
    mirror.settle()


def say_unschedulable(kube, name, message):
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    kube.patch_status("Pod", name, {"conditions": [condition]}, "default")


def preempt(kube, victim, by):
    """Create a pod in a real API server, and preempt it as Koordinator's job preemption does."""
    message = f"koord-scheduler: preempting to accommodate higher priority pods, preemptor: {by}, triggerPod: {by}"
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": message}
    metadata = kube.create(victim)["metadata"]
    kube.patch_status("Pod", metadata["name"], {"conditions": [condition]}, metadata["namespace"])
    kube.delete("Pod", metadata["name"], metadata["namespace"])
