"""Reading Koordinator's setup, and whether koord-manager runs, from the objects that its chart installs."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import yaml
from msgspec import Struct, field

from koordui.core.configmaps import SCHEDULER_CONFIG, ConfigMap
from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds
from koordui.core.koordinator_config import usable_options

MANAGER = "koord-manager"
SCHEDULER = "koord-scheduler"
NODE_WEBHOOK = "mnode-status.koordinator.sh"

# The gates that only koord-manager reads. Of a gate that both read, the scheduler's value decides the figures.
_MANAGER_GATES = (
    "ElasticQuotaEnableUpdateResourceKey",
    "SupportParentQuotaSubmitPod",
    "EnableQuotaAdmission",
    "ElasticQuotaEvaluationTransformPod",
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


class WebhookNames(Struct, frozen=True):
    names: tuple[str, ...]


class _Plugin(ApiStruct):
    name: str = ""
    args: dict[str, Any] | None = None


class _Profile(ApiStruct):
    scheduler_name: str = ""
    plugin_config: list[_Plugin] = []


class _SchedulerConfiguration(ApiStruct):
    profiles: list[_Profile] = []


def _scheduler_profiles(config: ConfigMap) -> list[_Profile]:
    try:
        document = msgspec.convert(yaml.safe_load(config.data.get(SCHEDULER_CONFIG, "{}")), _SchedulerConfiguration)
    except (yaml.YAMLError, ValueError, RecursionError):
        return []
    return document.profiles


def scheduler_names(config: ConfigMap) -> list[str]:
    """The values of a pod's ``schedulerName`` that the configuration says koord-scheduler answers to."""
    return [profile.scheduler_name for profile in _scheduler_profiles(config) if profile.scheduler_name]


def scheduler_arguments(config: ConfigMap) -> dict[str, object]:
    """The ElasticQuota plugin's arguments, as `Setup` options. Empty if a scheduler could not read them either."""
    plugins = (plugin for profile in _scheduler_profiles(config) for plugin in profile.plugin_config)
    return usable_options(next((plugin.args or {} for plugin in plugins if plugin.name == "ElasticQuota"), {}))


def component_options(components: Iterable[KoordinatorDeployment]) -> dict[str, object]:
    """The version and feature gates, as `Setup` options."""
    options: dict[str, object] = {}
    for component in sorted(components, key=lambda component: component.app == SCHEDULER):
        is_manager = component.app == MANAGER
        options |= {gate: on for gate, on in component.gates.items() if (gate in _MANAGER_GATES) == is_manager}
        if component.version:
            options["version"] = component.version
    return usable_options(options)


class _Container(ApiStruct):
    image: str = ""
    command: list[str] = []
    args: list[str] = []


class _PodSpec(ApiStruct):
    containers: list[_Container]


class _Template(ApiStruct):
    spec: _PodSpec


class _DeploymentSpec(ApiStruct):
    template: _Template


class _Deployment(ApiStruct):
    metadata: Metadata
    spec: _DeploymentSpec


def _slim_deployment(deployment: _Deployment) -> KoordinatorDeployment:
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


def _slim_lease(lease: _Lease) -> LeaderLease:
    renewed = epoch_seconds(lease.spec.renew_time) if lease.spec.holder_identity else None
    return LeaderLease(lease.metadata.key, renewed + lease.spec.lease_duration_seconds if renewed else 0)


class _Webhook(ApiStruct):
    name: str


class _WebhookConfiguration(ApiStruct):
    metadata: Metadata
    webhooks: list[_Webhook] = []


def _slim_webhooks(configuration: _WebhookConfiguration) -> WebhookNames:
    return WebhookNames(tuple(webhook.name for webhook in configuration.webhooks))


DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments", _Deployment, KoordinatorDeployment, _slim_deployment)
LEASE = Kind("Lease", "coordination.k8s.io/v1", "leases", _Lease, LeaderLease, _slim_lease)
MUTATING_WEBHOOKS = Kind(
    "MutatingWebhookConfiguration",
    "admissionregistration.k8s.io/v1",
    "mutatingwebhookconfigurations",
    _WebhookConfiguration,
    WebhookNames,
    _slim_webhooks,
)
