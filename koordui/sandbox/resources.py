"""The kinds that the sandbox can write, and small CRDs with the names, scopes and subresources of Koordinator's."""

from typing import Any, NamedTuple

from koordui.core import configmaps

Manifest = dict[str, Any]
KOORDINATOR_NAMESPACE = configmaps.KOORDINATOR_NAMESPACE
PRIORITY_CLASSES = {"koord-prod": 9000, "koord-mid": 7000, "koord-batch": 5000, "koord-free": 3000}
"""Those that Koordinator's chart installs."""


class Resource(NamedTuple):
    api_version: str
    plural: str
    namespaced: bool = False
    status: bool = False
    """Whether `status` is a subresource, which a write to the object itself leaves alone."""

    def path(self, namespace: str = "", name: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = f"namespaces/{namespace}" if namespace and self.namespaced else ""
        return "/" + "/".join(filter(None, [root, self.api_version, scope, self.plural, name]))


CUSTOM_RESOURCES = {
    "ElasticQuota": Resource("scheduling.sigs.k8s.io/v1alpha1", "elasticquotas", namespaced=True),
    "ElasticQuotaProfile": Resource("quota.koordinator.sh/v1alpha1", "elasticquotaprofiles", namespaced=True),
    "NodeMetric": Resource("slo.koordinator.sh/v1alpha1", "nodemetrics", status=True),
    "Device": Resource("scheduling.koordinator.sh/v1alpha1", "devices"),
    "NodeResourceTopology": Resource("topology.node.k8s.io/v1alpha1", "noderesourcetopologies"),
    "PodGroup": Resource("scheduling.sigs.k8s.io/v1alpha1", "podgroups", namespaced=True),
    "Reservation": Resource("scheduling.koordinator.sh/v1alpha1", "reservations", status=True),
    "ClusterColocationProfile": Resource("config.koordinator.sh/v1alpha1", "clustercolocationprofiles", status=True),
}
_ADMISSION, _RBAC = "admissionregistration.k8s.io/v1", "rbac.authorization.k8s.io/v1"
RESOURCES = CUSTOM_RESOURCES | {
    "ClusterRole": Resource(_RBAC, "clusterroles"),
    "ClusterRoleBinding": Resource(_RBAC, "clusterrolebindings"),
    "ConfigMap": Resource("v1", "configmaps", namespaced=True),
    "CustomResourceDefinition": Resource("apiextensions.k8s.io/v1", "customresourcedefinitions", status=True),
    "Deployment": Resource("apps/v1", "deployments", namespaced=True, status=True),
    "Job": Resource("batch/v1", "jobs", namespaced=True, status=True),
    "Lease": Resource("coordination.k8s.io/v1", "leases", namespaced=True),
    "MutatingAdmissionPolicy": Resource(f"{_ADMISSION}beta1", "mutatingadmissionpolicies"),
    "MutatingAdmissionPolicyBinding": Resource(f"{_ADMISSION}beta1", "mutatingadmissionpolicybindings"),
    "MutatingWebhookConfiguration": Resource(_ADMISSION, "mutatingwebhookconfigurations"),
    "Namespace": Resource("v1", "namespaces", status=True),
    "Node": Resource("v1", "nodes", status=True),
    "Pod": Resource("v1", "pods", namespaced=True, status=True),
    "PriorityClass": Resource("scheduling.k8s.io/v1", "priorityclasses"),
    "Role": Resource(_RBAC, "roles", namespaced=True),
    "RoleBinding": Resource(_RBAC, "rolebindings", namespaced=True),
    "ServiceAccount": Resource("v1", "serviceaccounts", namespaced=True),
    "ValidatingAdmissionPolicy": Resource(_ADMISSION, "validatingadmissionpolicies", status=True),
    "ValidatingAdmissionPolicyBinding": Resource(_ADMISSION, "validatingadmissionpolicybindings"),
    "ValidatingWebhookConfiguration": Resource(_ADMISSION, "validatingwebhookconfigurations"),
}

_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_QUANTITIES = {
    "type": "object",
    "additionalProperties": {
        "x-kubernetes-int-or-string": True,
        "pattern": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
    },
}
_QUOTA = {
    "type": "object",
    "properties": {
        "spec": {"type": "object", "properties": {"min": _QUANTITIES, "max": _QUANTITIES}},
        "status": {"type": "object", "properties": {"used": _QUANTITIES}},
    },
}


def manifest(
    kind: str,
    name: str,
    namespace: str = "",
    labels: dict[str, str] | None = None,
    annotations: dict[str, str] | None = None,
    **fields: Any,
) -> Manifest:
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    present = {key: value for key, value in metadata.items() if value}
    return {"apiVersion": RESOURCES[kind].api_version, "kind": kind, "metadata": present, **fields}


def definition(kind: str) -> Manifest:
    resource = CUSTOM_RESOURCES[kind]
    group, version = resource.api_version.split("/")
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": _QUOTA if kind == "ElasticQuota" else _OPEN},
        "subresources": {"status": {}} if resource.status else {},
    }
    spec = {
        "group": group,
        "scope": "Namespaced" if resource.namespaced else "Cluster",
        "names": {"kind": kind, "plural": resource.plural, "singular": kind.lower()},
        "versions": [served],
    }
    # The API server refuses a group under k8s.io without this annotation.
    approval = {"api-approved.kubernetes.io": "unapproved, for a local sandbox"} if group.endswith(".k8s.io") else {}
    return manifest("CustomResourceDefinition", f"{resource.plural}.{group}", annotations=approval, spec=spec)
