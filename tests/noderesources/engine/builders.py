"""Records for the node engine's tests. A node has 100 cores and 128Gi, of which 98 and 124Gi are allocatable."""

import json

from msgspec import structs

from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod, PodRequest
from koordui.core.quantity import parse_quantity
from koordui.core.resources import format_resources, parse_resources
from noderesources.engine.calculation import calculate_node
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import build_inputs
from noderesources.engine.patches import node_patch, write_due
from noderesources.engine.policies import read_policies
from noderesources.engine.ratios import RatioError, amplify
from noderesources.engine.records import CPU_BASIC_INFO, TOPOLOGY, Device, DeviceInfo, NodeMetric, ReportedUsage

NOW = 1_800_000_000.0
NK = "node.koordinator.sh/"
PLAIN = KoordinatorConfig()
WEBHOOK = KoordinatorConfig(node_mutating_webhook=True)


def amounts(cpu, memory):
    return parse_quantity(cpu), parse_quantity(memory)


def node(name="n", labels=None, annotations=None, offers=None):
    return Node(
        name,
        labels={"kubernetes.io/hostname": name, **(labels or {})},
        annotations=annotations or {},
        capacity=parse_resources({"cpu": 100, "memory": "128Gi", **(offers or {})}),
        allocatable=parse_resources({"cpu": 98, "memory": "124Gi", **(offers or {})}),
    )


def pod(name, requests, phase="Running", **fields):
    return Pod("ns", name, "n", phase, PodRequest(parse_resources(requests)), **fields)


def metric(usage=None, age=10, **fields):
    defaults = {
        "node_usage": parse_resources({"cpu": 30, "memory": "50Gi"}),
        "system_usage": amounts(3, "2Gi"),
        "reclaimable": amounts(12, "10Gi"),
        "pods": {f"ns/{name}": ReportedUsage("koord-prod", amounts(*used)) for name, used in (usage or {}).items()},
    }
    return NodeMetric("n", NOW - age, **(defaults | fields))


def device(*health, labels=None):
    resources = parse_resources({"koordinator.sh/gpu-core": 100, "koordinator.sh/gpu-memory": "80Gi"})
    return Device(
        "n", labels or {}, tuple(DeviceInfo("gpu", i, f"id{i}", ok, resources) for i, ok in enumerate(health))
    )


def topology(zones=(), **cpu_info):
    return TOPOLOGY.read(
        {
            "metadata": {"name": "n", "annotations": {CPU_BASIC_INFO: json.dumps(cpu_info)}},
            "zones": [
                {"name": f"node-{i}", "resources": [{"name": k, "allocatable": v} for k, v in zone.items()]}
                for i, zone in enumerate(zones)
            ],
        }
    )


def rule(labels, **fields):
    return {"nodeSelector": {"matchLabels": labels}, **fields}


def policies(amplification=None, normalization=None, release=NEWEST_RELEASE, **colocation):
    documents = zip(CONFIG_KEYS.values(), ({"enable": True} | colocation, amplification, normalization), strict=True)
    return read_policies({key: json.dumps(document) for key, document in documents if document is not None}, release)


def amplifying(**ratios):
    return {"enable": True, "resourceAmplificationRatio": ratios}


BUSY_PODS = [
    pod("shared", {"cpu": 20, "memory": "32Gi"}),
    pod("exclusive", {"cpu": 8, "memory": "8Gi"}, labels={"koordinator.sh/qosClass": "LSE"}),
    pod("unmeasured", {"cpu": 4, "memory": "4Gi"}),
    pod("mid", {"kubernetes.io/mid-cpu": "5k"}, priority=7500),
    pod("batch", {"kubernetes.io/batch-cpu": "20k"}, priority=5500),
    pod("done", {"cpu": 50}, phase="Succeeded"),
]
BUSY_METRIC = metric({"shared": (8, "24Gi"), "exclusive": (2, "6Gi"), "mid": (3, "2Gi"), "gone": (1, "1Gi")})


def busy(stored=None, **records):
    return build_inputs(stored or node(), BUSY_PODS, **({"metric": BUSY_METRIC} | records))


def offered(inputs, under, config=PLAIN):
    """The calculated resources as quantities, without their prefixes."""
    return {
        name.split("/")[1]: q
        for name, q in format_resources(calculate_node(inputs, under, config, NOW).resources).items()
    }


def next_pass(inputs, under, config, now):
    """One of koord-manager's passes, which works from the normalization ratio and allocatable that the Node has now."""
    values = calculate_node(inputs, under, structs.replace(config, node_mutating_webhook=False), now)
    if values.state in ("active", "degraded"):
        try:
            stored = inputs.node.annotations.get(NK + "cpu-normalization-ratio")
            values.amplification_text = amplify(inputs, under.amplification, stored)
        except RatioError:
            values.amplification_text = None
    return values


def patched(stored, patch):
    """The Node after a merge patch."""

    def merge(old, new, read=str):
        return {key: value for key, value in old.items() if key not in new} | {
            key: read(value) for key, value in new.items() if value is not None
        }

    metadata, status = patch.get("metadata", {}), patch.get("status", {})
    return structs.replace(
        stored,
        **{part: merge(getattr(stored, part), new) for part, new in metadata.items()},
        **{part: merge(getattr(stored, part), new, parse_quantity) for part, new in status.items()},
    )


def due_patch(inputs, result, under, now, last_written=None):
    """The patch that control mode would send at this time, or None."""
    due = write_due(inputs, result, under, last_written)
    return None if due is None or now < due else node_patch(inputs, result)
