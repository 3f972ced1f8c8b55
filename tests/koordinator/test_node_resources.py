"""koord-manager writes to Nodes the mid, batch and GPU amounts that koordui computes."""

import json
import time
from random import Random

from koordui.core.resources import parse_resources
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import manifest
from noderesources.engine.names import AMPLIFICATION_RATIO
from tests import builders
from tests.noderesources.machines import set_policy
from tests.people import API
from tests.stack import eventually

SEEDS = 4
NODES = 12


def random_settings(random):
    choices = {
        "cpuReclaimThresholdPercent": range(30, 101),
        "memoryReclaimThresholdPercent": range(30, 101),
        "cpuCalculatePolicy": ["usage", "maxUsageRequest"],
        "memoryCalculatePolicy": ["usage", "request", "maxUsageRequest"],
        "batchCPUThresholdPercent": range(10, 80),
        "midReclaimMode": ["static"],
        "midCPUThresholdPercent": range(5, 101),
        "midMemoryThresholdPercent": range(5, 101),
        "midUnallocatedPercent": range(101),
        "midStaticCPUReservedPercent": range(60),
        "midStaticMemoryReservedPercent": range(60),
    }
    return {field: random.choice(values) for field, values in choices.items() if random.random() < 0.4}


def random_policy(random):
    """With so small a threshold, koord-manager writes every difference at once."""
    rule = {"name": "red", "nodeSelector": {"matchLabels": {"pool": "red"}}, **random_settings(random)}
    return {"enable": True, "resourceDiffThreshold": 1e-15, "nodeConfigs": [rule], **random_settings(random)}


def random_node(random, name):
    """A Node with its pods, and usually a NodeMetric and a Device."""
    cores = random.choice([8, 32, 96, 100])

    def amounts(percent):
        cpu, memory = random.randint(0, cores * percent * 10), random.randint(0, cores * percent * 40)
        return {"cpu": f"{cpu}m", "memory": f"{memory}Mi"}

    capacity = {"cpu": cores, "memory": f"{cores * 4}Gi"}
    allocatable = {"cpu": f"{cores * 1000 - random.choice([0, 500, 2000])}m", "memory": f"{cores * 4 - 2}Gi"}
    reserved = {"node.koordinator.sh/reservation": json.dumps({"resources": amounts(10)})}
    labels, annotations = {"pool": random.choice(["red", "blue"])}, reserved if random.random() < 0.3 else {}
    objects = [builders.node(name, capacity=capacity, allocatable=allocatable, labels=labels, annotations=annotations)]
    measured = []
    for index in range(random.randint(0, 4)):
        priority_class, qos = random.choice([("koord-prod", "LS"), ("koord-mid", "LS"), ("koord-batch", "BE")])
        labels = {"koordinator.sh/priority-class": priority_class, "koordinator.sh/qosClass": qos}
        objects.append(builders.pod(f"{name}-{index}", requests=amounts(15), node=name, labels=labels))
        if random.random() < 0.8:
            usage = {"resources": amounts(12)}
            measured.append({"name": f"{name}-{index}", "namespace": "default", "podUsage": usage})
    status = {
        "updateTime": timestamp(time.time() - random.choice([0] * 9 + [3600])),
        "nodeMetric": {"nodeUsage": {"resources": amounts(70)}, "systemUsage": {"resources": amounts(8)}},
        "podsMetric": measured,
        "prodReclaimableMetric": {"resource": {"resources": amounts(30)}},
    }
    if random.random() < 0.9:
        objects.append(manifest("NodeMetric", name, spec={}, status=status))
    card = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
    card["koordinator.sh/gpu-memory"] = random.choice(["24Gi", "81920Mi"])
    devices = [
        {"type": kind, "minor": minor, "health": random.random() < 0.85, "resources": card if kind == "gpu" else {}}
        for kind in ("gpu", "rdma")
        for minor in range(random.choice([0, 2, 8]))
    ]
    return [*objects, manifest("Device", name, spec={"devices": devices})] if devices else objects


def computed(api):
    nodes = api.get(f"{API}/nodes/").json()["results"]
    return {node["name"]: (parse_resources(node["resources"]), node["amplification"]) for node in nodes}


def written(kube):
    def values(node):
        extended = {name: amount for name, amount in node["status"]["allocatable"].items() if "/" in name}
        return parse_resources(extended), json.loads(
            node["metadata"].get("annotations", {}).get(AMPLIFICATION_RATIO, "{}")
        )

    return {node["metadata"]["name"]: values(node) for node in kube.list("Node")}


def assert_written(kube, expected):
    assert written(kube) == expected
    return expected


def test_koord_manager_writes_what_koordui_computed(seed, stack, kube, api, start_manager):
    random = Random(seed)
    set_policy(kube, **random_policy(random))
    set_policy(kube, "amplification", resourceAmplificationRatio={"cpu": random.choice([1, 1.15, 1.5, 2.005])})
    for index in range(NODES):
        for each in random_node(random, f"n{index}"):
            kube.create(each)
    stack.settle()
    # koordui answers before koord-manager runs, so it cannot have read the amounts from the Nodes.
    expected = computed(api)
    assert len(expected) == NODES
    assert expected != written(kube)
    start_manager("noderesource")
    eventually(lambda: assert_written(kube, expected), pause=0.3)

    response = api.put(f"{API}/node-policies/colocation/?confirm=true", random_policy(random))
    assert response.status_code == 200, response.json()
    stack.settle()
    assert computed(api) != expected
    eventually(lambda: assert_written(kube, computed(api)), pause=0.3)
    eventually(lambda: api.get(f"{API}/nodes/?agrees=false").json()["count"] == 0)
