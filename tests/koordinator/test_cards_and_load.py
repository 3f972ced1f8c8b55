"""Pod by pod, the real scheduler takes the cards that koordui takes, and refuses the same pods for a node's load."""

import json
import time
from random import Random

import pytest

from koordui.core.configmaps import SCHEDULER_CONFIG
from koordui.core.nodes import NODE, RESERVATION
from koordui.core.pods import POD
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY
from koordui.core.scheduler_profiles import SCHEDULER, read_profiles
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import manifest
from noderesources.engine import records
from noderesources.engine.names import (
    GPU_CORE,
    GPU_MEMORY,
    GPU_MEMORY_RATIO,
    GPU_SHARED,
    PLUGIN_GPU,
    RAW_ALLOCATABLE,
    RDMA,
)
from noderesources.engine.scheduling import load
from noderesources.engine.scheduling.device_requests import ALLOCATE_HINT, PARTITION_SPEC, device_request
from noderesources.engine.scheduling.devices import allocate, allocation_of, node_devices
from tests import builders
from tests.koordinator import programs
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.live_cluster import LiveCluster, node_of, scheduler_message
from tests.stack import eventually

SEEDS = 4
NODES = [f"n{index}" for index in range(12)]
ROUNDS = 8
HOST = "kubernetes.io/hostname"
PLENTY = dict.fromkeys(
    (
        PLUGIN_GPU,
        GPU,
        GPU_CORE,
        GPU_MEMORY,
        GPU_MEMORY_RATIO,
        GPU_SHARED,
        RDMA,
        BATCH_CPU,
        BATCH_MEMORY,
        MID_CPU,
        MID_MEMORY,
    ),
    "1Pi",
)
"""So much that only the plug-in under test can refuse a pod."""


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        programs.prepare(plane)
        yield plane


@pytest.fixture
def live(plane, tmp_path):
    live = LiveCluster(programs.KoordScheduler(plane, tmp_path))
    yield live
    live.clear()


def as_texts(annotations):
    return {key: json.dumps(value) for key, value in annotations.items()}


def roomy_node(name, labels=None, annotations=None):
    offered = {"cpu": 64, "memory": "256Gi", "pods": 110} | PLENTY
    return builders.node(name, allocatable=offered, labels={HOST: name} | (labels or {}), annotations=annotations)


def start(live, objects, **arguments):
    """Returns the profile that koordui reads. `arguments` are the whole arguments of plug-ins, by name."""
    config_map = scheduler_config_map()
    configuration = json.loads(config_map["data"][SCHEDULER_CONFIG])
    configuration["profiles"][0]["pluginConfig"] = [{"name": name, "args": args} for name, args in arguments.items()]
    config_map["data"][SCHEDULER_CONFIG] = json.dumps(configuration)
    live.create([config_map, *objects])
    live.scheduler.start()
    return read_profiles(config_map["data"][SCHEDULER_CONFIG])[SCHEDULER]


def schedule_one_on_each_node(live, number, make_pod):
    """Yields each node with its pod once the scheduler has decided. A pod that is refused is deleted again."""
    for node in NODES:
        spec = {"schedulerName": SCHEDULER, "nodeSelector": {HOST: node}}
        live.kube.create(make_pod(f"{node}-{number}", spec))

    def decided():
        pods = live.pods()
        return pods if all(node_of(pod) or scheduler_message(pod) for pod in pods.values()) else None

    pods = eventually(decided)
    for node in NODES:
        pod = pods[f"default/{node}-{number}"]
        if not node_of(pod):
            live.kube.delete("Pod", pod["metadata"]["name"], "default")
        yield node, POD.read(pod)


def random_device(random, name):
    per_switch, memory = random.choice([None, 1, 2, 4]), random.choice(["24Gi", "81559Mi"])
    cards = [
        {
            "type": "gpu",
            "minor": minor,
            "health": random.random() < 0.93,
            "resources": builders.resources({GPU_CORE: 100, GPU_MEMORY_RATIO: 100, GPU_MEMORY: memory}),
        }
        | (
            {"topology": {"socketID": 0, "nodeID": minor // 4, "pcieID": str(minor // per_switch)}}
            if per_switch
            else {}
        )
        for minor in range(random.choice([2, 4, 8, 8, 8]))
    ]
    cards += [{"type": "rdma", "minor": minor, "health": True, "resources": {RDMA: "100"}} for minor in range(3)]
    device = manifest("Device", name, spec={"devices": cards})
    if random.random() < 0.25:
        table = {
            size: [
                {"minors": random.sample(range(8), size), "allocationScore": random.randint(1, 2)}
                | random.choice([{}, {"ringBusBandwidth": "400Gi"}])
                for _ in range(5)
            ]
            for size in (1, 2, 4)
        }
        device["metadata"]["annotations"] = as_texts({records.GPU_PARTITIONS: table})
        device["metadata"]["labels"] = {records.PARTITION_POLICY: random.choice(["Honor", "Prefer"])}
    return device


def random_gpu_pod(random, name, spec):
    count, percent = random.choice([1, 1, 1, 2, 2, 3, 4]), random.choice([10, 25, 33, 50, 70, 100])
    memory = f"{random.randint(1, 30)}Gi"
    anything = {resource: random.choice([2, 50, 150, 200]) for resource in random.sample(sorted(PLENTY), 2)}
    requests = random.choice(
        [
            {PLUGIN_GPU: count},
            {PLUGIN_GPU: count},
            {GPU: percent},
            {GPU_MEMORY: memory},
            {GPU_CORE: percent, GPU_MEMORY: memory},
            {GPU_CORE: percent * count, GPU_MEMORY_RATIO: 100 * count},
            {GPU_SHARED: count, GPU_CORE: percent * count, GPU_MEMORY_RATIO: percent * count},
            {GPU_SHARED: count, GPU_MEMORY: memory},
            {GPU: percent, RDMA: random.choice([percent, 200])},
            anything,
        ]
    )
    partition = random.choice([{}, {"allocatePolicy": "Restricted"}, {"ringBusBandwidth": "200Gi"}])
    hint = {"gpu": {"requiredTopologyScope": random.choice(["PCIe", "NUMANode"])}}
    annotations = random.choice([{PARTITION_SPEC: partition}, {ALLOCATE_HINT: hint}, *[{}] * 5])
    return builders.pod(name, requests=requests, annotations=as_texts(annotations), spec=spec)


def test_the_scheduler_takes_the_same_cards(seed, live):
    random = Random(seed)
    hopper = {records.GPU_MODEL: "H100"}
    labels = [{}, {}, {}, hopper, hopper | {records.PARTITION_POLICY: "Honor"}]
    nodes = {name: roomy_node(name, random.choice(labels)) for name in NODES}
    devices = {name: random_device(random, name) for name in NODES[1:]}
    packing = {
        "type": "MostAllocated",
        "resources": [{"name": GPU_CORE, "weight": 2}, {"name": GPU_MEMORY, "weight": 1}],
    }
    profile = start(
        live, [*nodes.values(), *devices.values()], DeviceShare={"scoringStrategy": packing} if seed % 2 else {}
    )

    device_records = {name: records.DEVICE.read(device) for name, device in devices.items()}
    bound = {name: [] for name in NODES}
    for number in range(ROUNDS):
        for name, pod in schedule_one_on_each_node(live, number, lambda *args: random_gpu_pod(random, *args)):
            if request := device_request(pod):
                before = node_devices(device_records.get(name), bound[name], NODE.read(nodes[name]))
                predicted = allocate(before, request, profile)
                observed = set(allocation_of(pod.annotations).shares) if pod.node else None
                assert (None if predicted is None else set(predicted.shares)) == observed, (pod, before)
                bound[name] += [pod] if pod.node else []
    assert 0 < sum(map(len, bound.values())) < ROUNDS * len(NODES)


def random_thresholds(random):
    return {resource: random.randint(15, 60) for resource in random.sample(["cpu", "memory"], random.randint(1, 2))}


def random_limits(random, aggregated_key):
    aggregated = {"usageThresholds": random_thresholds(random), "usageAggregationType": random.choice(["p95", "avg"])}
    limits = {
        "usageThresholds": random_thresholds(random),
        "prodUsageThresholds": random_thresholds(random),
        aggregated_key: aggregated | random.choice([{}, {"usageAggregatedDuration": random.choice(["5m", "1h"])}]),
    }
    return {key: value for key, value in limits.items() if random.random() < 0.45}


def random_pod(random, name, spec):
    cores, memory = random.randint(1, 3000), f"{random.randint(1, 12000)}Mi"
    class_name, requests = random.choice(
        [
            *[(None, {"cpu": f"{cores}m", "memory": memory})] * 3,
            (None, {}),
            ("koord-batch", {BATCH_CPU: cores, BATCH_MEMORY: memory}),
            ("koord-mid", {MID_CPU: cores, MID_MEMORY: memory}),
            ("koord-free", {"cpu": 1}),
        ]
    )
    labels = {"koordinator.sh/priority-class": class_name} if class_name else {}
    annotations = random.choice([{}, {}, {load.SCALING_FACTORS: {"cpu": 130}}, {load.SECONDS_AFTER_SCHEDULED: 9000}])
    owner = "DaemonSet/agent" if random.random() < 0.05 else None
    pod = builders.pod(
        name, requests=requests, labels=labels, annotations=as_texts(annotations), owner=owner, spec=spec
    )
    if "cpu" in requests and random.random() < 0.5:
        pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] = str(random.randint(3, 8))
    return pod


def random_node_metric(random, name, pods, now):
    def usage(cores):
        return {
            "resources": {"cpu": f"{random.randint(0, cores * 1000)}m", "memory": f"{random.randint(0, cores * 4)}Gi"}
        }

    periods = [{"duration": duration, "usage": {"p95": usage(15)}} for duration in ("5m0s", "30m0s")]
    reported = [
        {
            "namespace": "default",
            "name": pod["metadata"]["name"],
            "priority": random.choice(["koord-prod", "koord-prod", "koord-batch"]),
            "podUsage": usage(2) if random.random() < 0.9 else {},
        }
        for pod in pods
        if random.random() < 0.8
    ]
    status = {
        "updateTime": timestamp(now - random.choice([0, 0, 0, 0, 0, 700])),
        "nodeMetric": {"nodeUsage": usage(15), "systemUsage": usage(4), "aggregatedNodeUsages": periods},
        "podsMetric": reported,
    }
    policy = {"metricCollectPolicy": {"reportIntervalSeconds": random.choice([20, 60])}}
    return manifest("NodeMetric", name, spec=policy, status=status)


def test_the_scheduler_refuses_the_same_pods_for_load(seed, live):
    random, now = Random(seed), time.time()
    nodes, earlier, metrics = {}, {}, {}
    for name in NODES:
        annotations = {
            load.CUSTOM_THRESHOLDS: random_limits(random, "aggregatedUsage"),
            RAW_ALLOCATABLE: {"cpu": "48"},
            RESERVATION: {"resources": {"cpu": "4", "memory": "32Gi"}},
        }
        nodes[name] = roomy_node(
            name, annotations=as_texts(dict(random.sample(list(annotations.items()), random.randint(1, 3))))
        )
        earlier[name] = [random_pod(random, f"{name}-earlier-{index}", {"nodeName": name}) for index in range(4)]
        for pod in earlier[name]:
            scheduled = now - random.choice([10, 40, 100, 3000])
            times = {"PodScheduled": scheduled, "Initialized": scheduled + 5}
            conditions = [
                {"type": key, "status": "True", "lastTransitionTime": timestamp(at)} for key, at in times.items()
            ]
            pod["status"] = {"phase": "Running", "conditions": conditions}
        metrics[name] = random_node_metric(random, name, earlier[name], now)
    options = {
        "filterExpiredNodeMetrics": False,
        "enableScheduleWhenNodeMetricsExpired": True,
        "prodUsageIncludeSys": True,
        "allowCustomizeEstimation": True,
        "estimatedScalingFactors": {"memory": 100},
        "estimatedSecondsAfterPodScheduled": 200,
        "estimatedSecondsAfterInitialized": 50,
    }
    arguments = {key: value for key, value in options.items() if random.random() < 0.4}
    arguments |= {"nodeMetricExpirationSeconds": 600, "usageThresholds": {"cpu": 35}} | random_limits(
        random, "aggregated"
    )
    objects = [*nodes.values(), *(pod for pods in earlier.values() for pod in pods), *metrics.values()]
    profile = start(live, objects, LoadAwareScheduling=arguments)

    stored, loads, outcomes = [POD.read(pod) for pod in live.pods().values()], {}, set()
    for name in NODES:
        pods, metric = [pod for pod in stored if pod.node == name], records.NODE_METRIC.read(metrics[name])
        loads[name] = load.node_load(NODE.read(nodes[name]), pods, metric, {SCHEDULER: profile}, now)
    for number in range(ROUNDS):
        for name, pod in schedule_one_on_each_node(live, number, lambda *args: random_pod(random, *args)):
            estimate = load.estimate(pod, profile)
            exceeded = load.exceeded_thresholds(loads[name], estimate, profile, now)
            assert bool(exceeded) == (not pod.node), (pod, loads[name])
            if exceeded:
                assert exceeded[0] in pod.unscheduled
            else:
                loads[name] = loads[name].plus(estimate)
            outcomes.add(bool(exceeded))
    assert outcomes == {True, False}
