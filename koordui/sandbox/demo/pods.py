"""Pod manifests, with the bulk of real ones: environment, probes, volumes and a full status."""

import hashlib
import uuid

from koordui.core.pods import PREEMPTIBLE_LABEL, QUOTA_LABEL
from koordui.core.resources import format_resources
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.layout import BATCH, GANG_MEMBERS, Machine, PlannedPod
from koordui.sandbox.demo.nodes import GPU_MODEL, GPU_TAINT, POOL_LABEL, address, card, compact, timestamp
from koordui.sandbox.resources import PRIORITY_CLASSES, Manifest, manifest
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.gangs import POD_GROUP_LABEL
from quotas.engine.records import DEFAULT

_GANG = "gang.scheduling.koordinator.sh/"
_TOLERATIONS = [GPU_TAINT | {"operator": "Exists"}]
_NEXT_TO_A_MISSING_POD = {
    "labelSelector": {"matchLabels": {"app.kubernetes.io/name": "coordinator"}},
    "topologyKey": "topology.kubernetes.io/zone",
}
_OBSTACLES: dict[str | None, Manifest] = {
    "selector": {"nodeSelector": {"kubernetes.io/arch": "arm64"}},
    "taint": {"nodeSelector": {POOL_LABEL: "gpu-h100"}},
    "pod_affinity": {
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_NEXT_TO_A_MISSING_POD]}}
    },
    "gated": {"schedulingGates": [{"name": "example.com/approval"}]},
}
"""What a pod's spec needs in order to wait for each of these reasons."""
_ENVIRONMENT = [
    {"name": name, "value": value}
    for name, value in {
        "LOG_LEVEL": "info",
        "LOG_FORMAT": "json",
        "HTTP_LISTEN_ADDRESS": "0.0.0.0:8080",
        "CONFIG_PATH": "/etc/service/config.yaml",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.observability.svc.cluster.local:4317",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment=production,k8s.cluster.name=demo",
        "FEATURE_FLAGS_URL": "http://flags.platform.svc.cluster.local/api/v1/evaluate",
        "MESSAGE_BROKERS": ",".join(f"broker-{i}.streaming.svc.cluster.local:9092" for i in range(3)),
        "SHUTDOWN_GRACE_SECONDS": "25",
    }.items()
] + [
    {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
    for name, path in {"POD_NAME": "metadata.name", "POD_IP": "status.podIP", "NODE_NAME": "spec.nodeName"}.items()
]
_CONTAINER = {
    "args": ["--config=/etc/service/config.yaml", "--metrics-address=:9090"],
    "env": _ENVIRONMENT,
    "ports": [{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}],
    "livenessProbe": {"httpGet": {"path": "/healthz", "port": "http"}, "initialDelaySeconds": 10},
    "readinessProbe": {"httpGet": {"path": "/readyz", "port": "http"}, "periodSeconds": 5},
    "securityContext": {"runAsNonRoot": True, "allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True},
    "volumeMounts": [{"name": "config", "mountPath": "/etc/service"}, {"name": "scratch", "mountPath": "/tmp"}],
}


def running_pod(planned: PlannedPod, machine: Machine, now: float) -> Manifest:
    pod = pod_manifest(planned, machine.name)
    if machine.pool.cards:
        pod["spec"]["tolerations"] = _TOLERATIONS
    if planned.cards:
        cards = [{"minor": minor, "resources": card(machine.pool)} for minor in planned.cards]
        pod["metadata"]["annotations"]["scheduling.koordinator.sh/device-allocated"] = compact({"gpu": cards})
    pod["status"] = running_status(pod, now - 600 - planned.serial * 7919 % 500_000) | {"hostIP": address(machine)}
    return pod


def running_status(pod: Manifest, since: float) -> Manifest:
    """The status that a kubelet gives a pod once all its containers are ready."""
    started, digest = timestamp(since), hashlib.sha256(pod["metadata"]["name"].encode()).hexdigest()
    containers = [
        {
            "name": container["name"],
            "image": container["image"],
            "imageID": f"{container['image']}@sha256:{digest}",
            "containerID": f"containerd://{digest[::-1]}",
            "ready": True,
            "restartCount": 0,
            "state": {"running": {"startedAt": started}},
        }
        for container in pod["spec"]["containers"]
    ]
    conditions = ("PodScheduled", "Initialized", "ContainersReady", "Ready")
    return {
        "phase": "Running",
        "startTime": started,
        "conditions": [{"type": name, "status": "True", "lastTransitionTime": started} for name in conditions],
        "containerStatuses": containers,
    }


def pending_pod(planned: PlannedPod, enforced: bool = False) -> Manifest:
    """Without a status, since the simulator writes the scheduler's message."""
    pod = pod_manifest(planned)
    pod["spec"] |= _OBSTACLES.get(planned.waits_for, {})
    if planned.cards:
        pod["spec"]["tolerations"] = _TOLERATIONS
    if planned.cards and enforced:
        pod["spec"]["schedulingGates"] = [{"name": BUDGET_GATE}]
    if planned.waits_for == "gang":
        pod["metadata"]["labels"][POD_GROUP_LABEL] = f"{planned.team.name}-{planned.app}"
    if planned.team.name == teams.GANG:
        gang = {"name": planned.app, "min-available": GANG_MEMBERS, "total-number": GANG_MEMBERS, "mode": "Strict"}
        pod["metadata"]["annotations"] |= {_GANG + key: str(value) for key, value in gang.items()}
    if planned.team.name == teams.WAITS_FOR_VOLUME:
        pod["spec"]["volumes"].append({"name": "data", "persistentVolumeClaim": {"claimName": planned.app}})
    return pod


def _labels(planned: PlannedPod) -> dict[str, str]:
    labels = {
        "app.kubernetes.io/name": planned.app,
        "app.kubernetes.io/part-of": planned.team.name,
        "koordinator.sh/priority-class": planned.priority_class,
        "koordinator.sh/qosClass": "BE" if planned.priority_class == BATCH else "LS",
    }
    if planned.team.labels_pods and planned.team.name != DEFAULT:
        labels[QUOTA_LABEL] = planned.team.name
    if planned.team.name in teams.NON_PREEMPTIBLE:
        labels[PREEMPTIBLE_LABEL] = "false"
    return labels


def pod_manifest(planned: PlannedPod, node: str = "") -> Manifest:
    """Without a status."""
    workload, request = planned.name.rpartition("-")[0], format_resources(planned.request)
    # The API server wants a limit equal to the request for every extended resource.
    limits = {name: quantity for name, quantity in request.items() if name != "cpu"}
    container = {
        "name": planned.app,
        "image": f"images.example/{planned.team.name}/{planned.app}:2.14.0",
        "resources": {"requests": request, "limits": limits},
    }
    spec = {
        "nodeName": node,
        "schedulerName": "koord-scheduler",
        "priority": PRIORITY_CLASSES[planned.priority_class],
        "priorityClassName": planned.priority_class,
        "nodeSelector": {GPU_MODEL: planned.gpu_model} if planned.cards else {},
        "containers": [container | _CONTAINER],
        "volumes": [{"name": "config", "configMap": {"name": workload}}, {"name": "scratch", "emptyDir": {}}],
    }
    annotations = {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"}
    pod = manifest("Pod", planned.name, planned.team.namespace, _labels(planned), annotations, spec=spec)
    api, kind = ("batch/v1", "Job") if planned.cards or planned.priority_class == BATCH else ("apps/v1", "ReplicaSet")
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, workload))
    pod["metadata"]["ownerReferences"] = [
        {"apiVersion": api, "kind": kind, "name": workload, "uid": uid, "controller": True}
    ]
    return pod
