"""Small clusters for the node filters, built from manifests so that the tests also cover reading them."""

import json

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.scheduler_profiles import SCHEDULER, read_profiles
from noderesources.engine.records import DEVICE
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from noderesources.engine.scheduling.reservations import RESERVATION_KIND
from noderesources.engine.scheduling.simulation import NodeSimulation
from noderesources.engine.scheduling.snapshot import snapshot_from

NOW = 1_800_000_000  # 2027-01-15T08:00:00Z
GPU = "nvidia.com/gpu"
HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_CARD = {"koordinator.sh/gpu-core": 100, "koordinator.sh/gpu-memory-ratio": 100, "koordinator.sh/gpu-memory": "80Gi"}


def node(name, offers=None, *, labels=None, annotations=None, taints=(), cordoned=False):
    """`taints` are written as kubectl takes them: ``key=value:NoSchedule``."""
    parts = [taint.replace("=", ":").split(":") for taint in taints]
    return NODE.read(
        {
            "metadata": {"name": name, "labels": {HOST: name, **(labels or {})}, "annotations": annotations or {}},
            "spec": {
                "unschedulable": cordoned,
                "taints": [{"key": key, "value": value, "effect": effect} for key, value, effect in parts],
            },
            "status": {"allocatable": {"cpu": 8, "memory": "32Gi", "pods": 110, **(offers or {})}},
        }
    )


def pod(
    requests=None, *, name="new", on="", namespace="apps", labels=None, annotations=None, ports=(), meta=None, **spec
):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}, "annotations": annotations or {}}
    container = {"resources": {"requests": requests or {}}, "ports": list(ports)}
    spec = {"nodeName": on, "schedulerName": SCHEDULER, "containers": [container], **spec}
    return POD.read({"metadata": metadata | (meta or {}), "spec": spec})


def device(name, cards):
    entries = [{"type": "gpu", "minor": minor, "health": True, "resources": _CARD} for minor in range(cards)]
    return DEVICE.read({"metadata": {"name": name}, "spec": {"devices": entries}})


def holding(*minors):
    return {DEVICE_ALLOCATED: json.dumps({"gpu": [{"minor": minor, "resources": _CARD} for minor in minors]})}


def reservation(name, on, allocatable, *, labels=None, annotations=None, phase="Available", **spec):
    """Its owners are the pods with the label app=mine, unless `spec` says otherwise."""
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    return RESERVATION_KIND.read(
        {
            "metadata": metadata | {"creationTimestamp": "2027-01-15T07:00:00Z"},
            "spec": {"owners": [{"labelSelector": {"matchLabels": {"app": "mine"}}}], **spec},
            "status": {"phase": phase, "nodeName": on, "allocatable": allocatable},
        }
    )


def profiles(plugins=None, **arguments):
    """The chart's profile with other arguments, or with only `plugins` besides Kubernetes' own."""
    profile = {"schedulerName": SCHEDULER, "pluginConfig": [{"name": key, "args": arguments[key]} for key in arguments]}
    text = json.dumps({"profiles": [profile | ({"plugins": plugins} if plugins else {})]})
    return read_profiles(text)


def cluster(nodes, pods=(), *, devices=(), metrics=None, reservations=(), namespaces=None, under=None):
    by_node = {record.name: record for record in devices}
    return NodeSimulation(
        snapshot_from(
            nodes,
            pods,
            by_node,
            metrics or {},
            reservations,
            namespaces or {},
            under or read_profiles(None),
            KoordinatorConfig(),
            NOW,
        )
    )


def placed(simulation, replica, most=100):
    """The nodes of as many replicas as fit."""
    names = []
    while len(names) < most and (assignment := simulation.place(replica)):
        names.append(assignment.node)
    return names


def causes(simulation, replica):
    return {step.code: step.message for step in simulation.diagnose(replica).filters if step.rejected}


def term(key=HOST, app="web", **more):
    return {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}, **more}


def near(*terms):
    return {"podAffinity": {REQUIRED: list(terms)}}


def away(*terms):
    return {"podAntiAffinity": {REQUIRED: list(terms)}}


def spread(key="zone", skew=1, **more):
    return term(key, maxSkew=skew, whenUnsatisfiable="DoNotSchedule") | more


def requiring(*terms):
    """A node affinity. Each term is a list of ``(key, operator, values...)``."""

    def written(requirements):
        entries = [{"key": key, "operator": operator, "values": values} for key, operator, *values in requirements]
        fields = [entry for entry in entries if entry["key"] == "metadata.name"]
        return {"matchFields": fields, "matchExpressions": [entry for entry in entries if entry not in fields]}

    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [written(requirements) for requirements in terms]}}}
