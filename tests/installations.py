"""The objects of Koordinator's own programs, as its chart and other installers write them."""

import json
from datetime import UTC, datetime, timedelta

from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from tests.builders import pod

ACK_IMAGE = "registry.cn-hangzhou.aliyuncs.com/acs/koord-manager:v1.6.1-ack1.18-2f130b1-aliyun"


def deployment(name, *args, namespace=KOORDINATOR_NAMESPACE, image=None, volumes=(), labels=None, **container):
    container = {"name": "main", "image": image or f"example.test:5000/sh/{name}:v1.8.0", "args": args} | container
    pod_labels = {"koord-app": name}
    template = {"metadata": {"labels": pod_labels}, "spec": {"containers": [container], "volumes": volumes}}
    spec = {"selector": {"matchLabels": pod_labels}, "template": template}
    return json.loads(json.dumps(manifest("Deployment", name, namespace, labels, spec=spec)))


def manager(*args, **options):
    return deployment("koord-manager", *args, **options)


def ack_manager():
    return deployment("ack-koord-manager", namespace="kube-system", image=ACK_IMAGE)


def scheduler(*args, config_map="koord-scheduler-config", key="koord-scheduler-config", **options):
    volume = {"name": "config", "configMap": {"name": config_map, "items": [{"key": key, "path": "scheduler.config"}]}}
    mounts = [{"name": "config", "mountPath": "/config"}]
    arguments = "--config=/config/scheduler.config", *args
    return deployment("koord-scheduler", *arguments, volumes=[volume], volumeMounts=mounts, **options)


def scheduler_text(**arguments):
    return json.dumps({"profiles": [{"pluginConfig": [{"name": "ElasticQuota", "args": arguments}]}]})


def scheduler_pod(name, namespace=KOORDINATOR_NAMESPACE):
    made = pod(name, namespace=namespace)
    made["metadata"]["labels"] = {"koord-app": "koord-scheduler"}
    made["spec"]["containers"][0]["name"] = "main"
    return made


def running_since(seconds_ago):
    started = f"{datetime.now(UTC) - timedelta(seconds=seconds_ago):%Y-%m-%dT%H:%M:%SZ}"
    status = {"name": "main", "image": "i", "imageID": "", "ready": True, "restartCount": 0}
    return {"phase": "Running", "containerStatuses": [status | {"state": {"running": {"startedAt": started}}}]}


def config_map_webhook():
    """As the chart registers it, but it is never called."""
    label = {"key": "koordinator.sh/configmap-type", "operator": "In", "values": ["slo-controller-config"]}
    webhook = {
        "name": "vconfigmap.koordinator.sh",
        "objectSelector": {"matchExpressions": [label]},
        "clientConfig": {"service": {"namespace": KOORDINATOR_NAMESPACE, "name": "koordinator-webhook-service"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    return manifest(
        "ValidatingWebhookConfiguration", "koordinator-validating-webhook-configuration", webhooks=[webhook]
    )
