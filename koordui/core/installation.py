"""Reads a cluster's Koordinator configuration from the objects that Koordinator's chart installs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct, field

from koordui.core.components import APP_LABEL, MANAGER, KoordinatorDeployment
from koordui.core.configmaps import SCHEDULER_CONFIG, SLO_CONFIG, ConfigMap, ObjectName
from koordui.core.feature_gates import CONFIG_MAP_WEBHOOK_GATE, NODE_WEBHOOK_GATE, gate_options
from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds
from koordui.core.koordinator_config import usable_options
from koordui.core.problems import Problem
from koordui.core.scheduler_profiles import SCHEDULER
from koordui.core.selectors import Selector

NODE_WEBHOOK = "mnode-status.koordinator.sh"
CONFIG_MAP_WEBHOOK = "vconfigmap.koordinator.sh"


class Locations(Struct, frozen=True):
    """Where one cluster has those of Koordinator's objects that an installation is free to name."""

    policies: ObjectName
    scheduler_config: ObjectName
    scheduler_pods: dict[str, str]
    """Their labels."""
    scheduler_lease: str = SCHEDULER
    detected: bool = False
    """Whether a Deployment showed them. Otherwise they follow from koordui's setting."""


class Components(NamedTuple):
    """The Deployments of the two programs, where they were found."""

    manager: KoordinatorDeployment | None = None
    scheduler: KoordinatorDeployment | None = None

    @classmethod
    def among(cls, deployments: Iterable[KoordinatorDeployment]) -> "Components":
        """Of several for one program, one that has replicas counts first, and then one with the chart's name."""
        ranked = sorted(deployments, key=lambda one: (one.scaled_to_zero, not one.key.endswith(f"/{one.app}"), one.key))
        return cls(*(next((one for one in ranked if one.app == app), None) for app in (MANAGER, SCHEDULER)))

    def locations(self, namespace: str, scheduler_lease: str = SCHEDULER) -> Locations:
        """What the Deployments do not show is taken to be in `namespace`, under the chart's names."""
        manager, scheduler = self
        return Locations(
            (manager and manager.config_map) or ObjectName(namespace, SLO_CONFIG),
            (scheduler and scheduler.config_map) or ObjectName(namespace, SCHEDULER_CONFIG),
            (scheduler and scheduler.pod_labels) or {APP_LABEL: SCHEDULER},
            scheduler_lease,
            any(component and component.config_map for component in self),
        )

    def scheduler_text(self, config_map: ConfigMap | None) -> str | None:
        key = self.scheduler.config_key if self.scheduler else SCHEDULER_CONFIG
        return config_map.data.get(key, "") if config_map else None

    def options(self) -> dict[str, object]:
        """The releases and feature gates, as `KoordinatorConfig` options."""
        options = gate_options(*(component.gates if component else None for component in self))
        manager, scheduler = (component.version if component else "" for component in self)
        if scheduler or manager:
            options["version"] = scheduler or manager
        if manager and scheduler and manager != scheduler:
            options["managerVersion"] = manager
        return usable_options(options)

    def notes(self, locations: Locations) -> Iterator[Problem]:
        """What koordui has to assume, because the Deployments do not show it."""
        manager, scheduler = self
        if manager and manager.config_map_hidden:
            message = (
                f"The Deployment {manager.key} takes --config-namespace or --slo-config-name from a value that koordui "
                f"cannot read, such as a Secret. koordui assumes that koord-manager reads {locations.policies}. "
                "Write both flags out in the Deployment."
            )
            yield Problem("config_map_unknown", manager.key, "", message)
        if scheduler and scheduler.config_map_hidden:
            message = (
                f"The Deployment {scheduler.key} does not show a ConfigMap as the source of its --config file. "
                f"koordui uses {locations.scheduler_config} if that exists, and otherwise the chart's defaults."
            )
            yield Problem("config_map_unknown", scheduler.key, "", message)
        if manager and manager.is_ack:
            basis = f"Its tag says that it is based on {manager.version}, so koordui computes as that release does"
            message = (
                f"The Deployment {manager.key} runs Alibaba's own build of koord-manager. "
                f"{basis if manager.version else 'Its tag names no release'}. "
                "koordui cannot know what Alibaba has changed, so its results may differ."
            )
            yield Problem("vendor_build", manager.key, "", message)


class LeaderLease(Struct, frozen=True):
    key: str
    expires: float
    """Seconds since the epoch, or 0 if nobody holds the Lease."""


class LeaseHolder(Struct, frozen=True):
    """It has no time, so a renewal changes nothing."""

    identity: str


class WebhookNames(Struct, frozen=True, omit_defaults=True):
    names: tuple[str, ...]
    config_maps: Selector | None = None
    """Which ConfigMaps the API server sends to the ConfigMap webhook. None if that webhook is not among them."""


def webhook_options(
    mutating: WebhookNames | None, validating: WebhookNames | None, policies: ConfigMap | None
) -> dict[str, object]:
    """A webhook acts only if it is registered, whatever its gate says. None is a configuration that was not found."""
    options: dict[str, object] = {}
    if mutating:
        options[NODE_WEBHOOK_GATE] = NODE_WEBHOOK in mutating.names
    if validating:
        selector = validating.config_maps
        options[CONFIG_MAP_WEBHOOK_GATE] = bool(selector and selector.matches(policies.labels if policies else {}))
    return options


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


def _holder_record(lease: _Lease) -> LeaseHolder:
    return LeaseHolder(lease.spec.holder_identity)


class _Webhook(ApiStruct):
    name: str
    object_selector: Selector = field(default_factory=Selector)


class _WebhookConfiguration(ApiStruct):
    metadata: Metadata
    webhooks: list[_Webhook] = []


def _webhooks_record(configuration: _WebhookConfiguration) -> WebhookNames:
    selectors = {webhook.name: webhook.object_selector for webhook in configuration.webhooks}
    return WebhookNames(tuple(selectors), selectors.get(CONFIG_MAP_WEBHOOK))


LEASE = Kind("Lease", "coordination.k8s.io/v1", "leases", _Lease, LeaderLease, _lease_record)
LEASE_HOLDER = Kind("Lease", "coordination.k8s.io/v1", "leases", _Lease, LeaseHolder, _holder_record)
MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS = (
    Kind(
        name,
        "admissionregistration.k8s.io/v1",
        f"{name.lower()}s",
        _WebhookConfiguration,
        WebhookNames,
        _webhooks_record,
    )
    for name in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
)
MUTATING_CONFIGURATION = "koordinator-mutating-webhook-configuration"
VALIDATING_CONFIGURATION = "koordinator-validating-webhook-configuration"
