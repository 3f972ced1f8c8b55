"""Manifests that state only what a test cares about. An API server accepts them, and `Kind.read` makes records of them.

A resource list is a dict, or a bare quantity that stands for cpu.
"""

import json

from koordui.core.pods import PREEMPTIBLE_LABEL, QUOTA_LABEL
from koordui.sandbox.resources import PRIORITY_CLASSES
from quotas.engine import records


def resources(value):
    if value is None:
        return {}
    return {name: str(amount) for name, amount in (value if isinstance(value, dict) else {"cpu": value}).items()}


def _present(values):
    return {key: value for key, value in values.items() if value is not None}


def quota(
    name,
    *,
    min=None,
    max=None,
    parent=None,
    is_parent=False,
    lends=True,
    weight=None,
    namespaces=None,
    namespace="default",
    labels=None,
    annotations=None,
):
    own_labels = {
        records.PARENT: parent,
        records.IS_PARENT: "true" if is_parent else None,
        records.ALLOW_LENT: None if lends else "false",
    }
    own_annotations = {
        records.SHARED_WEIGHT: None if weight is None else json.dumps(resources(weight)),
        records.NAMESPACES: None if namespaces is None else json.dumps(namespaces),
    }
    return {
        "apiVersion": records.ELASTIC_QUOTA.api_version,
        "kind": "ElasticQuota",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "labels": _present(own_labels) | (labels or {}),
            "annotations": _present(own_annotations) | (annotations or {}),
        },
        "spec": {"min": resources(min), "max": resources(max)},
    }


def pod(
    name,
    *,
    requests=None,
    quota=None,
    node=None,
    namespace="default",
    preemptible=True,
    priority=None,
    priority_class=None,
    phase=None,
    owner=None,
    labels=None,
    annotations=None,
    spec=None,
):
    """A pod is pending unless it has a `node`. `owner` is ``Kind/name``, and `spec` overrides fields of the spec.

    A real API server refuses a `priority` that is not that of the pod's `priority_class`.
    """
    priority = PRIORITY_CLASSES.get(priority_class) if priority is None else priority
    fields = {"nodeName": node, "priority": priority, "priorityClassName": priority_class}
    own_labels = {QUOTA_LABEL: quota, PREEMPTIBLE_LABEL: None if preemptible else "false"}
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": _present(own_labels) | (labels or {}),
        "annotations": annotations or {},
    }
    if owner:
        kind, owner_name = owner.split("/")
        reference = {"apiVersion": "batch/v1", "kind": kind, "name": owner_name, "uid": owner_name, "controller": True}
        metadata["ownerReferences"] = [reference]
    asked = resources(requests)
    # The API server wants an equal limit for an extended resource.
    limits = {resource: amount for resource, amount in asked.items() if "/" in resource}
    container = {"name": "main", "image": "pause", "resources": {"requests": asked, "limits": limits}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": [container]} | _present(fields) | (spec or {}),
        "status": {"phase": phase or ("Running" if node else "Pending")},
    }


def job(name, count, template, **metadata):
    """A Job that runs `count` pods at once. `template` is a pod or a pod template."""
    spec = {"parallelism": count, "template": {key: template[key] for key in ("metadata", "spec")}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, **metadata}, "spec": spec}


def node(name, *, allocatable=None, capacity=None, ready=True, labels=None, annotations=None):
    """Capacity is allocatable unless it is given."""
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}, "annotations": annotations or {}},
        "spec": {},
        "status": {
            "capacity": resources(allocatable if capacity is None else capacity),
            "allocatable": resources(allocatable),
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def config_map(name, data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
