import json
from datetime import UTC, datetime

import pytest

from koordui.core.configmaps import SLO_CONFIG
from tests import builders

HOME = "koordinator-system"


class Config:
    """Koordinator's ConfigMap, as kubectl sees it."""

    def __init__(self, stack):
        self.stack, self.kube = stack, stack.plane.client

    def create(self, data, **metadata):
        metadata |= {"name": SLO_CONFIG, "namespace": HOME}
        self.kube.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        self.stack.settle()

    def edit(self, data):
        self.kube.patch("ConfigMap", SLO_CONFIG, {"data": data}, HOME)
        self.stack.settle()

    def get(self):
        return self.kube.get("ConfigMap", SLO_CONFIG, HOME)

    @property
    def data(self):
        return self.get().get("data", {})

    @property
    def colocation(self):
        return json.loads(self.data["colocation-config"])


@pytest.fixture
def config(stack):
    return Config(stack)


@pytest.fixture
def nodes(stack, kube):
    """Three idle nodes of 100 cores, so 60 of batch each by default. A pod on big-1 requests 50 of those."""
    idle = {"resources": {"cpu": "0", "memory": "0"}}
    status = {"updateTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "nodeMetric": {"nodeUsage": idle}}
    for name in ("big-1", "big-2", "small-1"):
        kube.create(builders.node(name, allocatable={"cpu": 100, "memory": "100Gi"}, labels={"pool": name[:-2]}))
        metric = {"apiVersion": "slo.koordinator.sh/v1alpha1", "kind": "NodeMetric", "metadata": {"name": name}}
        kube.create(metric | {"status": status})
    kube.create(
        builders.pod("job", node="big-1", requests={"kubernetes.io/batch-cpu": "50k"}, priority_class="koord-batch")
    )
    stack.settle()
