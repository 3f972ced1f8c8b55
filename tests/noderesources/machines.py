"""Nodes on the real API server. One has 100 cores and 128Gi, of which 98 and 124Gi are allocatable."""

import json
import time

from django.db import transaction

from koordui.core.configmaps import SLO_CONFIG
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.records import GPU_DRIVER, GPU_MODEL
from noderesources.reconcile.control_mode import switch
from tests import builders

MID_CPU, BATCH_CPU, GPU = "kubernetes.io/mid-cpu", "kubernetes.io/batch-cpu", "koordinator.sh/gpu"


def report(reclaimable="12", age=0):
    """Under the default policy it gives 12 cores of mid, and 57 of batch."""
    return {
        "updateTime": timestamp(time.time() - age),
        "nodeMetric": {
            "nodeUsage": {"resources": {"cpu": "30", "memory": "50Gi"}},
            "systemUsage": {"resources": {"cpu": "3", "memory": "2Gi"}},
        },
        "prodReclaimableMetric": {"resource": {"resources": {"cpu": reclaimable, "memory": "10Gi"}}},
    }


def add_node(kube, name, labels=None, offers=None, metric=True, **reported):
    capacity = {"cpu": 100, "memory": "128Gi", **(offers or {})}
    allocatable = capacity | {"cpu": 98, "memory": "124Gi"}
    labels = {"kubernetes.io/hostname": name, **(labels or {})}
    if metric:
        kube.create(manifest("NodeMetric", name, spec={}, status=report(**reported)))
    kube.create(builders.node(name, capacity=capacity, allocatable=allocatable, labels=labels))


def add_gpus(kube, name, *health, model="A100"):
    resources = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory": "80Gi"}
    cards = [
        {"type": "gpu", "id": f"GPU-{minor}", "minor": minor, "health": healthy, "resources": resources}
        for minor, healthy in enumerate(health)
    ]
    kube.create(manifest("Device", name, labels={GPU_MODEL: model, GPU_DRIVER: "550.1"}, spec={"devices": cards}))


def set_policy(kube, kind="colocation", text=None, **settings):
    kube.ensure(manifest("ConfigMap", SLO_CONFIG, KOORDINATOR_NAMESPACE))
    data = {CONFIG_KEYS[kind]: text or json.dumps({"enable": True} | settings)}
    kube.patch("ConfigMap", SLO_CONFIG, {"data": data}, KOORDINATOR_NAMESPACE)


def set_mode(cluster, mode):
    cluster.refresh_from_db()
    with transaction.atomic():
        switch(cluster, mode)


def offered(kube, name, resource=MID_CPU):
    status = kube.get("Node", name)["status"]
    assert status["capacity"].get(resource) == status["allocatable"].get(resource)
    return status["allocatable"].get(resource)


def versions(kube, kind="Node"):
    return {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in kube.list(kind)}
