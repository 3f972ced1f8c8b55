"""A machine's Node, and what its koordlet reports: NodeMetric, Device and NodeResourceTopology."""

import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime

from koordui.core.quantity import MILLI, UNIT, milli
from koordui.core.resources import Resources, format_resources, subtract
from koordui.sandbox.demo.layout import CARDS, GI, MI, PROD, Machine, NodePool, PlannedPod
from koordui.sandbox.resources import Manifest, manifest
from noderesources.engine.names import AMPLIFICATION_RATIO, NORMALIZATION_RATIO, RAW_ALLOCATABLE

_NODE = "node.koordinator.sh/"
GPU_MODEL = _NODE + "gpu-model"
POOL_LABEL = "pool"
GPU_TAINT = {"key": CARDS, "effect": "NoSchedule"}
_KUBE_RESERVED = {"cpu": 2 * UNIT, "memory": 8 * GI}
_STALE_SECONDS = 47 * 60
_WAVE_SECONDS = 1800


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def amplified(raw: Resources, ratios: dict[str, float]) -> Resources:
    """Allocatable cpu and memory as the Node webhook rewrites them."""
    return {
        name: int(milli(amount) * ratios[name]) * MILLI if ratios.get(name, 1) > 1 else amount
        for name, amount in raw.items()
    }


def card(pool: NodePool) -> dict[str, str]:
    """One whole card, as koordlet reports it."""
    memory = f"{pool.card_gibibytes}Gi"
    return {
        "koordinator.sh/gpu-core": "100",
        "koordinator.sh/gpu-memory": memory,
        "koordinator.sh/gpu-memory-ratio": "100",
    }


def machine_manifests(machine: Machine, now: float) -> Iterator[Manifest]:
    yield node(machine, now)
    policy = {"metricCollectPolicy": {"aggregateDurationSeconds": 300, "reportIntervalSeconds": 60}}
    reported = now - _STALE_SECONDS if machine.stale else now
    yield manifest("NodeMetric", machine.name, spec=policy, status=metric_status(machine, reported))
    yield _topology(machine)
    if machine.pool.cards:
        yield _device(machine)


def _capacity(pool: NodePool) -> Resources:
    return {"cpu": pool.cores * UNIT, "memory": pool.gibibytes * GI}


def _gpu_labels(pool: NodePool) -> dict[str, str]:
    labels = {GPU_MODEL: pool.gpu_model, _NODE + "gpu-vendor": "nvidia", _NODE + "gpu-driver-version": "550.127.08"}
    return labels if pool.cards else {}


def address(machine: Machine) -> str:
    return f"10.0.{machine.index // 250}.{machine.index % 250 + 1}"


def node(machine: Machine, now: float) -> Manifest:
    pool = machine.pool
    labels = {
        "kubernetes.io/hostname": machine.name,
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "topology.kubernetes.io/zone": f"zone-{'abc'[machine.index % 3]}",
        POOL_LABEL: pool.name,
        **_gpu_labels(pool),
    }
    raw = subtract(_capacity(pool), _KUBE_RESERVED)
    annotations = {NORMALIZATION_RATIO: "1.00"}
    if pool.ratio > 1:
        annotations |= {
            AMPLIFICATION_RATIO: f'{{"cpu":{pool.ratio:.2f}}}',
            RAW_ALLOCATABLE: compact(format_resources(raw)),
        }
    capacity = _capacity(pool) | {"pods": 110 * UNIT, "ephemeral-storage": 900 * GI}
    allocatable = capacity | amplified(raw, {"cpu": pool.ratio})
    if pool.cards:
        capacity[CARDS], allocatable[CARDS] = pool.cards * UNIT, machine.healthy_cards * UNIT
    ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": timestamp(now)}
    status = {
        "capacity": format_resources(capacity),
        "allocatable": format_resources(allocatable),
        "conditions": [ready],
        "addresses": [{"type": "InternalIP", "address": address(machine)}],
        "nodeInfo": {"kubeletVersion": "v1.34.3", "operatingSystem": "linux", "architecture": "amd64"},
    }
    spec = {"taints": [GPU_TAINT]} if pool.cards else {}
    return manifest("Node", machine.name, "", labels, annotations, spec=spec, status=status)


def _usage(planned: PlannedPod, now: float, machine: Machine) -> tuple[int, int]:
    """Millicores and mebibytes. A machine's pods swell together, and each also ripples on its own."""
    wave = math.sin(2 * math.pi * now / _WAVE_SECONDS + machine.index) + 0.4 * math.sin(now / 47 + planned.serial)
    appetite = planned.serial * 7 % 11 / 100
    return int(planned.millicores * (0.3 + appetite + 0.06 * wave)), int(
        planned.mebibytes * (0.5 + appetite + 0.02 * wave)
    )


def _resources(millicores: float, mebibytes: float) -> Manifest:
    return {"resources": format_resources({"cpu": int(millicores) * MILLI, "memory": int(mebibytes) * MI})}


def metric_status(machine: Machine, now: float) -> Manifest:
    usages = [(planned, _usage(planned, now, machine)) for planned in machine.pods]
    system = 900 + 25 * len(usages), 4096 + 40 * len(usages)
    used = map(sum, zip(system, *(usage for _, usage in usages), strict=True))
    idle = [
        (planned.millicores - cpu, planned.mebibytes - mem)
        for planned, (cpu, mem) in usages
        if planned.priority_class == PROD
    ]
    return {
        "updateTime": timestamp(now),
        "nodeMetric": {"nodeUsage": _resources(*used), "systemUsage": _resources(*system)},
        "podsMetric": [
            {"namespace": planned.team.namespace, "name": planned.name, "priority": planned.priority_class}
            | {"podUsage": _resources(*usage)}
            for planned, usage in usages
        ],
        "prodReclaimableMetric": {"resource": _resources(*(0.4 * sum(part) for part in zip(*idle, strict=True)))},
    }


_XID_ERROR = {
    "type": "Healthy",
    "status": "False",
    "reason": "XidCriticalError",
    "message": "Xid 79: the GPU has fallen off the bus",
    "lastTransitionTime": "2026-01-01T00:00:00Z",
}


def _device(machine: Machine) -> Manifest:
    pool = machine.pool
    devices: list[Manifest] = [
        {
            "type": "gpu",
            "id": f"GPU-{machine.index:08x}-{minor:04x}",
            "minor": minor,
            "health": minor < machine.healthy_cards,
            "resources": card(pool),
        }
        for minor in range(pool.cards)
    ]
    for device in devices[machine.healthy_cards :]:
        device["conditions"] = [_XID_ERROR]
    if pool.gpu_model == "H100":
        rdma = {"type": "rdma", "health": True, "resources": {"koordinator.sh/rdma": "100"}}
        devices += [rdma | {"id": f"0000:{minor + 1:02x}:00.0", "minor": minor} for minor in range(4)]
    return manifest("Device", machine.name, labels=_gpu_labels(pool), spec={"devices": devices})


def _topology(machine: Machine) -> Manifest:
    half = format_resources({name: amount // 2 for name, amount in _capacity(machine.pool).items()})
    resources = [{"name": name, "capacity": q, "allocatable": q, "available": q} for name, q in half.items()]
    cpu = {"cpuModel": machine.pool.cpu_model, "hyperThreadEnabled": True, "turboEnabled": machine.pool.cards > 0}
    return manifest(
        "NodeResourceTopology",
        machine.name,
        annotations={_NODE + "cpu-basic-info": compact(cpu)},
        topologyPolicies=["None"],
        zones=[{"name": f"node-{zone}", "type": "Node", "resources": resources} for zone in range(2)],
    )
