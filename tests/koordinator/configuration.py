"""What the real programs need in a cluster: their configuration, their webhooks and a few more kinds."""

import json

from koordui.core.configmaps import SCHEDULER_CONFIG
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, RESOURCES, Resource, manifest

SCHEDULER = "koord-scheduler"
UNREAD_KINDS = {
    "ClusterNetworkTopology": Resource("scheduling.koordinator.sh/v1alpha1", "clusternetworktopologies", status=True),
    "NodeSLO": Resource("slo.koordinator.sh/v1alpha1", "nodeslos", status=True),
}
"""koordui reads none of these, but the programs do not start unless the API server serves them."""

_EXTENSION_POINTS = {
    "SchedulingHint": "preFilter",
    "Reservation": "preFilter filter postFilter preScore score reserve preBind bind",
    "LoadAwareScheduling": "filter score reserve",
    "NodeNUMAResource": "preFilter filter score reserve preBind",
    "DeviceShare": "preFilter filter score reserve preBind",
    "Coscheduling": "preEnqueue preFilter postFilter preScore score reserve permit preBind postBind",
    "ElasticQuota": "preFilter postFilter reserve",
    "DefaultPreBind": "preBind",
    "DefaultBinder": "bind",
    "PrioritySort": "queueSort",
}
_WITHOUT_DEFAULT_PLUGINS = ("queueSort", "postFilter", "bind")
_CONFIG_VERSION = "kubescheduler.config.k8s.io/v1"


def _plugins(job_preemption):
    enabled = {}
    for plugin, points in _EXTENSION_POINTS.items():
        for point in points.split():
            weight = {"weight": 5000 if plugin == "Reservation" else 1} if point == "score" else {}
            enabled.setdefault(point, []).append({"name": plugin, **weight})
    if not job_preemption:
        enabled["postFilter"].append({"name": "DefaultPreemption"})
    return {
        point: {"enabled": plugins, "disabled": [{"name": "*"}] if point in _WITHOUT_DEFAULT_PLUGINS else []}
        for point, plugins in enabled.items()
    }


def scheduler_config_map(job_preemption=True, **arguments):
    """By default the scheduler acts as in a standard installation. `arguments` adds to those of a plug-in, by name."""
    scored = ("cpu", "memory", "kubernetes.io/batch-cpu", "kubernetes.io/batch-memory")
    standard = {
        "NodeResourcesFit": {
            "scoringStrategy": {"type": "LeastAllocated", "resources": [{"name": name, "weight": 1} for name in scored]}
        },
        "LoadAwareScheduling": {
            "filterExpiredNodeMetrics": False,
            "nodeMetricExpirationSeconds": 300,
            "usageThresholds": {"cpu": 65, "memory": 95},
        },
        "ElasticQuota": {"quotaGroupNamespace": KOORDINATOR_NAMESPACE},
        "Coscheduling": {"enablePreemption": job_preemption, "awareNetworkTopology": True},
    }
    plugin_config = [
        {"name": name, "args": {"apiVersion": _CONFIG_VERSION, "kind": f"{name}Args"} | args | arguments.get(name, {})}
        for name, args in standard.items()
    ]
    configuration = {
        "apiVersion": _CONFIG_VERSION,
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"schedulerName": SCHEDULER, "plugins": _plugins(job_preemption), "pluginConfig": plugin_config}],
    }
    data = {SCHEDULER_CONFIG: json.dumps(configuration)}
    return manifest("ConfigMap", SCHEDULER_CONFIG, KOORDINATOR_NAMESPACE, data=data)


def webhook_configurations(port):
    """koord-manager adds its certificate to these. A request fails if the webhook cannot be reached."""

    def webhook(verb, kind, *operations):
        resource = RESOURCES[kind]
        group, _, version = resource.api_version.rpartition("/")
        path = "-".join([verb, *([group.replace(".", "-"), version] if group else []), kind.lower()])
        rule = {"apiGroups": [group], "apiVersions": [version], "resources": [resource.plural]}
        return {
            "name": f"{verb[0]}{kind.lower()}.koordinator.sh",
            "clientConfig": {"url": f"https://localhost:{port}/{path}"},
            "rules": [rule | {"operations": operations}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "timeoutSeconds": 30,
        }

    mutating = [webhook("mutate", "Pod", "CREATE"), webhook("mutate", "ElasticQuota", "CREATE")]
    validating = [
        webhook("validate", "Pod", "CREATE", "UPDATE"),
        webhook("validate", "ElasticQuota", "CREATE", "UPDATE", "DELETE"),
    ]
    return [
        manifest("MutatingWebhookConfiguration", "koordinator-mutating-webhook-configuration", webhooks=mutating),
        manifest("ValidatingWebhookConfiguration", "koordinator-validating-webhook-configuration", webhooks=validating),
    ]
