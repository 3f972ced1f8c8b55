"""Reads a cluster's Koordinator configuration from the objects that Koordinator's chart installs."""

import re
from collections.abc import Iterable

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds
from koordui.core.koordinator_config import usable_options
from koordui.core.scheduler_profiles import SCHEDULER

MANAGER = "koord-manager"
NODE_WEBHOOK = "mnode-status.koordinator.sh"

# Only koord-manager reads these feature gates. For every other gate, koordui uses the scheduler's value.
_MANAGER_GATES = (
    "ElasticQuotaEnableUpdateResourceKey",
    "SupportParentQuotaSubmitPod",
    "EnableQuotaAdmission",
    "ElasticQuotaEvaluationTransformPod",
    "ColocationProfileSkipMutatingResources",
    "ValidatePodDeviceResource",
    "NodeMutatingWebhook",
    "EnableSyncGPUSharedResource",
)


class KoordinatorDeployment(Struct, frozen=True):
    """The Deployment of koord-manager or koord-scheduler."""

    key: str
    app: str
    version: str
    gates: dict[str, bool]


class LeaderLease(Struct, frozen=True):
    key: str
    expires: float
    """Seconds since the epoch, or 0 if nobody holds the Lease."""


class WebhookNames(Struct, frozen=True):
    names: tuple[str, ...]


def component_options(components: Iterable[KoordinatorDeployment]) -> dict[str, object]:
    """The version and feature gates, as `KoordinatorConfig` options."""
    options: dict[str, object] = {}
    for component in sorted(components, key=lambda component: component.app == SCHEDULER):
        is_manager = component.app == MANAGER
        options |= {gate: on for gate, on in component.gates.items() if (gate in _MANAGER_GATES) == is_manager}
        if component.version:
            options["version"] = component.version
    return usable_options(options)


class _ComponentContainer(ApiStruct):
    image: str = ""
    command: list[str] = []
    args: list[str] = []


class _ComponentPodSpec(ApiStruct):
    containers: list[_ComponentContainer]


class _ComponentPodTemplate(ApiStruct):
    spec: _ComponentPodSpec


class _DeploymentSpec(ApiStruct):
    template: _ComponentPodTemplate


class _Deployment(ApiStruct):
    metadata: Metadata
    spec: _DeploymentSpec


def _deployment_record(deployment: _Deployment) -> KoordinatorDeployment:
    meta, containers = deployment.metadata, deployment.spec.template.spec.containers
    app = meta.labels.get("koord-app", meta.name)
    container = next((container for container in containers if app in container.image), containers[0])
    flags = re.findall(r"-feature-gates[= ](\S*)", " ".join(container.command + container.args))
    gates = {name: value.lower() in ("1", "t", "true") for name, value in re.findall(r"(\w+)=(\w+)", ",".join(flags))}
    version = re.search(r":(v[0-9]+\.[0-9]+(\.[0-9]+)?)[^/]*$", container.image)
    return KoordinatorDeployment(meta.key, app, version[1] if version else "", gates)


class _LeaseSpec(ApiStruct):
    holder_identity: str = ""
    renew_time: Time = None
    lease_duration_seconds: int = 0


class _Lease(ApiStruct):
    metadata: Metadata
    spec: _LeaseSpec = field(default_factory=_LeaseSpec)


def _lease_record(lease: _Lease) -> LeaderLease:
    renewed = epoch_seconds(lease.spec.renew_time) if lease.spec.holder_identity else None
    return LeaderLease(lease.metadata.key, renewed + lease.spec.lease_duration_seconds if renewed else 0)


class _Webhook(ApiStruct):
    name: str


class _WebhookConfiguration(ApiStruct):
    metadata: Metadata
    webhooks: list[_Webhook] = []


def _webhooks_record(configuration: _WebhookConfiguration) -> WebhookNames:
    return WebhookNames(tuple(webhook.name for webhook in configuration.webhooks))


DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments", _Deployment, KoordinatorDeployment, _deployment_record)
LEASE = Kind("Lease", "coordination.k8s.io/v1", "leases", _Lease, LeaderLease, _lease_record)
MUTATING_WEBHOOKS = Kind(
    "MutatingWebhookConfiguration",
    "admissionregistration.k8s.io/v1",
    "mutatingwebhookconfigurations",
    _WebhookConfiguration,
    WebhookNames,
    _webhooks_record,
)
