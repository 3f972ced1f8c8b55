"""The version, scheduler arguments and feature gates of a Koordinator installation that affect koordui's results."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from koordui.core.capabilities import KNOWN_RELEASES, Capability, Release, is_version, release_of
from koordui.core.feature_gates import SHARED_GATES
from koordui.core.gojson import parse_duration
from koordui.core.problems import Invalid, Problem
from koordui.core.resources import Quantities, parse_resources
from koordui.core.selectors import is_dns_label

UNLIMITED_MAX = "1844674407370955161"


def _unlimited() -> Quantities:
    return {"cpu": UNLIMITED_MAX, "memory": UNLIMITED_MAX}


def _gate(name: str) -> bool:
    gate: bool = field(default=False, name=name)
    return gate


_SCHEDULER_NEEDS = {
    "enable_min_quota_scale": Capability.OPTIONAL_MIN_SCALING,
    "disable_default_quota_preemption": Capability.SPARES_DEFAULT_QUOTA,
    "replace_resources": Capability.REPLACES_RESOURCES,
    "ignore_terminating_pod": Capability.IGNORES_TERMINATING_PODS,
    "immediate_ignore_terminating_pod": Capability.IGNORES_TERMINATING_PODS,
    "priority_transformer": Capability.PRIORITY_TRANSFORMERS,
    "preemption_policy_transformer": Capability.PRIORITY_TRANSFORMERS,
}
_MANAGER_NEEDS = {
    "enable_update_resource_key": Capability.MAX_KEYS_GATE,
    "enable_quota_admission": Capability.QUOTA_ADMISSION,
    "evaluation_transform_pod": Capability.ADMISSION_TRANSFORMS_POD,
    "validate_pod_device_resource": Capability.GPU_VALIDATION_GATE,
}
"""The fields that only some releases of each program read."""


class SharedGates(NamedTuple):
    multi_quota_tree: bool
    guarantee_usage: bool
    disable_default_quota: bool


class KoordinatorConfig(Struct, frozen=True, dict=True, rename="camel"):
    """In JSON, and in `with_options`, every field goes by its Koordinator name.

    The fields hold what is set. Read those that an older release lacks from `in_effect`.
    """

    version: str = "v1.8"
    """koord-scheduler's release, and by default koord-manager's too: ``main``, or such as ``v1.8`` or ``v1.7.0``."""
    manager_version: str = ""
    """koord-manager's release, if it differs from `version`."""

    enable_runtime_quota: bool = True
    enable_min_quota_scale: bool = True
    enable_check_parent_quota: bool = False
    disable_default_quota_preemption: bool = True
    monitor_all_quotas: bool = False
    delay_evict_time: str = "120s"
    revoke_pod_interval: str = "1s"
    default_quota_group_max: Quantities = field(default_factory=_unlimited)
    system_quota_group_max: Quantities = field(default_factory=_unlimited)
    quota_group_namespace: str = "koordinator-system"

    multi_quota_tree: bool = _gate("MultiQuotaTree")
    guarantee_usage: bool = _gate("ElasticQuotaGuaranteeUsage")
    disable_default_quota: bool = _gate("DisableDefaultQuota")
    replace_resources: bool = _gate("ReplaceResourcesTransformer")
    ignore_pod_overhead: bool = _gate("ElasticQuotaIgnorePodOverhead")
    ignore_terminating_pod: bool = _gate("ElasticQuotaIgnoreTerminatingPod")
    immediate_ignore_terminating_pod: bool = _gate("ElasticQuotaImmediateIgnoreTerminatingPod")
    priority_transformer: bool = _gate("PriorityTransformer")
    preemption_policy_transformer: bool = _gate("PreemptionPolicyTransformer")
    enable_update_resource_key: bool = _gate("ElasticQuotaEnableUpdateResourceKey")
    support_parent_quota_submit_pod: bool = _gate("SupportParentQuotaSubmitPod")
    enable_quota_admission: bool = _gate("EnableQuotaAdmission")
    evaluation_transform_pod: bool = _gate("ElasticQuotaEvaluationTransformPod")
    profiles_keep_resources: bool = _gate("ColocationProfileSkipMutatingResources")
    validate_pod_device_resource: bool = _gate("ValidatePodDeviceResource")
    node_mutating_webhook: bool = _gate("NodeMutatingWebhook")
    config_map_webhook: bool = _gate("ConfigMapValidatingWebhook")
    sync_gpu_shared_resource: bool | None = field(default=None, name="EnableSyncGPUSharedResource")
    """None leaves it at the release's default. Read `offers_gpu_shared`."""

    manager_multi_quota_tree: bool | None = None
    """This and the next two are koord-manager's gates, where they differ from the scheduler's. Read `in_manager`."""
    manager_guarantee_usage: bool | None = field(default=None, name="managerElasticQuotaGuaranteeUsage")
    manager_disable_default_quota: bool | None = None

    def __post_init__(self) -> None:
        if not (is_version(self.version) and is_version(self.manager_version or self.version)):
            raise ValueError("Expected main, or a release such as v1.8")
        for text in (self.delay_evict_time, self.revoke_pod_interval):
            if (nanoseconds := parse_duration(text)) is None or nanoseconds < 0:
                raise ValueError("Expected a duration that is not negative, such as 120s or 1h30m")
        for quantities in (self.default_quota_group_max, self.system_quota_group_max):
            if any(amount < 0 for amount in parse_resources(quantities).values()):
                raise ValueError("Expected amounts that are not negative")
        if not is_dns_label(self.quota_group_namespace):
            raise ValueError("Expected the name of a namespace, such as koordinator-system")

    @property
    def revoking(self) -> bool:
        """Whether the scheduler evicts pods of a quota that uses more than its runtime."""
        return self.monitor_all_quotas and self.enable_runtime_quota

    @classmethod
    def from_stored(cls, detected: Mapping[str, object], overrides: Mapping[str, object]) -> "KoordinatorConfig":
        """Ignores the options that are invalid, because an earlier release may have accepted and stored them."""
        try:
            return cls().with_options({**detected, **overrides})
        except Invalid:
            return cls().with_options(usable_options(detected) | usable_options(overrides))

    @property
    def scheduler(self) -> Release:
        return release_of(self.version)

    @property
    def manager(self) -> Release:
        return release_of(self.manager_version or self.version)

    @property
    def upgrades(self) -> tuple[str, ...]:
        """The known releases that are newer than one program's release, and not older than the other's."""
        newer = {*self.scheduler.newer, *self.manager.newer}
        return tuple(version for version in self._not_older() if version in newer)

    def _not_older(self) -> list[str]:
        scheduler, manager = ((release.computed_as, *release.newer) for release in (self.scheduler, self.manager))
        return [version for version in KNOWN_RELEASES if version in scheduler and version in manager]

    def upgraded(self, version: str) -> "KoordinatorConfig":
        """The same settings, with both programs at this release. Raises Invalid if it is unknown or older."""
        known = release_of(version).computed_as if is_version(version) and release_of(version).is_known else ""
        if known in self._not_older():
            return msgspec.structs.replace(self, version=version, manager_version="")
        message = f"koordui can preview an upgrade to {', '.join(KNOWN_RELEASES)}, but not to {version[:40]!r}."
        if known in KNOWN_RELEASES:
            runs = " and ".join(dict.fromkeys((self.scheduler.version, self.manager.version)))
            message = f"The cluster runs Koordinator {runs}, so {version} would be a downgrade."
        raise Invalid([Problem("invalid_option", "", "to", message)])

    @cached_property
    def in_effect(self) -> "KoordinatorConfig":
        """How the programs behave: a gate or argument that a release lacks is off, except that mins always scale."""
        programs = (self.scheduler, _SCHEDULER_NEEDS), (self.manager, _MANAGER_NEEDS)
        lacking = (name for release, needs in programs for name, needed in needs.items() if not release.has(needed))
        return msgspec.structs.replace(self, **{name: name == "enable_min_quota_scale" for name in lacking})

    @property
    def approximation(self) -> str:
        """Why koordui's results for this cluster are approximate. Empty if it knows both programs' releases."""
        return self.manager.approximation or self.scheduler.approximation

    @property
    def offers_gpu_shared(self) -> bool:
        """Whether koord-manager derives a node's ``koordinator.sh/gpu.shared`` from the number of its cards."""
        if self.sync_gpu_shared_resource is None:
            return self.manager.has(Capability.GPU_SHARED_BY_DEFAULT)
        return self.sync_gpu_shared_resource and self.manager.has(Capability.GPU_SHARED_GATE)

    @property
    def in_manager(self) -> SharedGates:
        """The gates that both programs read, as koord-manager's webhooks have them."""
        pairs = (
            (self.manager_multi_quota_tree, self.multi_quota_tree),
            (self.manager_guarantee_usage, self.guarantee_usage),
            (self.manager_disable_default_quota, self.disable_default_quota),
        )
        return SharedGates(*(scheduler if manager is None else manager for manager, scheduler in pairs))

    def options(self) -> dict[str, Any]:
        """Every option, by its Koordinator name."""
        shared = {f"manager{gate}": on for gate, on in zip(SHARED_GATES, self.in_manager, strict=True)}
        return dict(msgspec.to_builtins(self), EnableSyncGPUSharedResource=self.offers_gpu_shared, **shared)

    def with_options(self, options: Mapping[str, object]) -> "KoordinatorConfig":
        """A copy with these options set. A boolean may be given as text."""
        config, problems = self, []
        for name, value in options.items():
            try:
                if name not in OPTIONS:
                    raise ValueError(f"There is no such option. The options are {', '.join(OPTIONS)}")
                config = msgspec.convert(msgspec.to_builtins(config) | {name: value}, KoordinatorConfig, strict=False)
            except ValueError as error:
                reason = str(error).split(" - at ")[0].rstrip(".").replace("`", "")
                problems.append(Problem("invalid_option", "", name, f"{name}: {reason}."))
        if problems:
            raise Invalid(problems)
        return config


OPTIONS = KoordinatorConfig.__struct_encode_fields__


def usable_options(options: Mapping[str, object]) -> dict[str, object]:
    """The options that koordui knows and whose values are valid."""
    usable = {}
    for name in options.keys() & OPTIONS:
        with suppress(Invalid):
            KoordinatorConfig().with_options({name: options[name]})
            usable[name] = options[name]
    return usable
