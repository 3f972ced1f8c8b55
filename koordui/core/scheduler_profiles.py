"""Reads koord-scheduler's KubeSchedulerConfiguration: which plug-ins each profile runs, and with which arguments."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from koordui.core.capabilities import NEWEST_RELEASE, Capability, Release
from koordui.core.constraints import NodeSelector
from koordui.core.kinds import ApiStruct
from koordui.core.koordinator_config import usable_options
from koordui.core.pods import Pod
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY
from koordui.core.selectors import is_dns_subdomain

SCHEDULER = "koord-scheduler"
DEFAULT_SCHEDULER = "default-scheduler"
SCHEDULER_LABEL = "scheduling.koordinator.sh/scheduler-name"
UNREADABLE = "scheduler configuration"
"""In `SchedulerProfile.unknown_plugins` if the ConfigMap is malformed, so that koordui had to assume the chart's."""

T = TypeVar("T")


class _Arguments(Struct, frozen=True, rename="camel"):
    """A plug-in's arguments. The defaults are the scheduler's own, not the chart's."""


class ResourceWeight(_Arguments, frozen=True):
    name: str = ""
    weight: int = 1


class ScoringStrategy(_Arguments, frozen=True, cache_hash=True):
    type: str = "LeastAllocated"
    resources: tuple[ResourceWeight, ...] = ()


def _least_allocated(*names: str) -> ScoringStrategy:
    return ScoringStrategy(resources=tuple(map(ResourceWeight, names)))


class NodeResourcesFitArgs(_Arguments, frozen=True):
    ignored_resources: frozenset[str] = frozenset()
    ignored_resource_groups: frozenset[str] = frozenset()
    scoring_strategy: ScoringStrategy = ScoringStrategy()

    def __post_init__(self) -> None:
        if not self.scoring_strategy.resources:
            strategy = ScoringStrategy(self.scoring_strategy.type, _least_allocated("cpu", "memory").resources)
            msgspec.structs.force_setattr(self, "scoring_strategy", strategy)


class AggregatedArgs(_Arguments, frozen=True):
    usage_thresholds: dict[str, int] = {}
    usage_aggregation_type: str = ""
    usage_aggregated_duration: str = ""
    score_aggregation_type: str = ""
    score_aggregated_duration: str = ""


class LoadAwareArgs(_Arguments, frozen=True):
    filter_expired_node_metrics: bool = True
    node_metric_expiration_seconds: int = 180
    enable_schedule_when_node_metrics_expired: bool = False
    resource_weights: dict[str, int] = {}
    dominant_resource_weight: int = 0
    usage_thresholds: dict[str, int] = {}
    prod_usage_thresholds: dict[str, int] = {}
    prod_usage_include_sys: bool = False
    score_according_prod_usage: bool = False
    estimated_scaling_factors: dict[str, int] = {}
    estimated_seconds_after_pod_scheduled: int = 0
    estimated_seconds_after_initialized: int = 0
    allow_customize_estimation: bool = False
    aggregated: AggregatedArgs = field(default_factory=AggregatedArgs)
    supported_resources: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.resource_weights and not self.dominant_resource_weight:
            self.resource_weights.update(cpu=1, memory=1)
        if not self.usage_thresholds:
            self.usage_thresholds.update(cpu=65, memory=95)
        self.estimated_scaling_factors.setdefault("cpu", 85)
        self.estimated_scaling_factors.setdefault("memory", 70)


class CoschedulingArgs(_Arguments, frozen=True):
    default_timeout: str = "600s"
    enable_preemption: bool = False
    aware_network_topology: bool = False
    default_match_policy: str = "once-satisfied"


class VendorAndModel(_Arguments, frozen=True):
    vendor: str = ""
    model: str = ""


class DeviceShareArgs(_Arguments, frozen=True, cache_hash=True):
    scoring_strategy: ScoringStrategy = _least_allocated(
        "koordinator.sh/gpu-memory-ratio", "koordinator.sh/gpu-memory", "koordinator.sh/rdma", "koordinator.sh/fpga"
    )
    gpu_share_unsupported_models: tuple[VendorAndModel, ...] = ()


class ReservationArgs(_Arguments, frozen=True):
    enable_preemption: bool = False


class SchedulerProfile(Struct, frozen=True):
    """Profiles are shared between threads, so modify none of their dicts."""

    name: str
    plugins: dict[str, dict[str, int]]
    """For each extension point, such as ``filter``, its plug-ins in the order in which they run, with their weights."""
    unknown_plugins: tuple[str, ...] = ()
    """What can refuse a pod and is not modelled, in words for `unchecked`: plug-ins, extenders and `UNREADABLE`."""
    load_aware: LoadAwareArgs = field(default_factory=LoadAwareArgs)
    fit: NodeResourcesFitArgs = field(default_factory=NodeResourcesFitArgs)
    added_affinity: NodeSelector | None = None
    """What the NodeAffinity plug-in requires of every pod."""
    coscheduling: CoschedulingArgs = CoschedulingArgs()
    device_share: DeviceShareArgs = DeviceShareArgs()
    reservation: ReservationArgs = ReservationArgs()

    def enabled(self, extension_point: str, plugin: str) -> bool:
        return plugin in self.plugins[extension_point]

    def weight(self, plugin: str) -> int:
        """The weight of a plug-in's score, or 0 if it does not score."""
        return self.plugins["score"].get(plugin, 0)


_EXTENSION_POINTS = ("preEnqueue", "preFilter", "filter", "postFilter", "score", "reserve", "permit")
_KUBERNETES_PLUGINS = {
    "SchedulingGates": "preEnqueue",
    "PrioritySort": "",
    "NodeUnschedulable": "filter",
    "NodeName": "filter",
    "TaintToleration": "filter score",
    "NodeAffinity": "preFilter filter score",
    "NodePorts": "preFilter filter",
    "NodeResourcesFit": "preFilter filter score",
    "VolumeRestrictions": "preFilter filter",
    "NodeVolumeLimits": "preFilter filter",
    "VolumeBinding": "preFilter filter score reserve",
    "VolumeZone": "preFilter filter",
    "PodTopologySpread": "preFilter filter score",
    "InterPodAffinity": "preFilter filter score",
    "DynamicResources": "preEnqueue preFilter filter postFilter score reserve",
    "DefaultPreemption": "preEnqueue postFilter",
    "NodeResourcesBalancedAllocation": "score",
    "ImageLocality": "score",
    "DefaultBinder": "",
}
"""The plug-ins that every profile starts with, and which of `_EXTENSION_POINTS` each implements."""
_KUBERNETES_WEIGHTS = {"TaintToleration": 3, "NodeAffinity": 2, "PodTopologySpread": 2, "InterPodAffinity": 2}
_KNOWN_PLUGINS = _KUBERNETES_PLUGINS | {
    "EBSLimits": "preFilter filter",
    "GCEPDLimits": "preFilter filter",
    "AzureDiskLimits": "preFilter filter",
    "CinderLimits": "preFilter filter",
    "SelectorSpread": "score",
    "LoadAwareScheduling": "preFilter filter score reserve",
    "NodeNUMAResource": "preFilter filter score reserve",
    "Reservation": "preFilter filter postFilter score reserve",
    "Coscheduling": "preEnqueue preFilter postFilter score reserve permit",
    "DeviceShare": "preFilter filter score reserve",
    "ElasticQuota": "preFilter postFilter reserve",
    "DefaultPreBind": "",
    "NodeResourcesFitPlus": "score",
    "ScarceResourceAvoidance": "score",
    "SchedulingHint": "preFilter",
}


class _Plugin(ApiStruct):
    name: str = ""
    weight: int = 0


class _PluginSet(ApiStruct):
    enabled: list[_Plugin] = []
    disabled: list[_Plugin] = []


class _PluginConfig(ApiStruct):
    name: str = ""
    args: dict[str, Any] = {}


class _Profile(ApiStruct):
    scheduler_name: str = ""
    plugins: dict[str, _PluginSet] | None = None
    plugin_config: list[_PluginConfig] = []


class _Extender(ApiStruct):
    filter_verb: str = ""


class _LeaderElection(ApiStruct):
    resource_name: str = ""


class _SchedulerConfiguration(ApiStruct):
    leader_election: _LeaderElection = field(default_factory=_LeaderElection)
    profiles: list[_Profile] = []
    extenders: list[_Extender] = []


class _AddedAffinity(ApiStruct):
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")


class _NodeAffinityArgs(ApiStruct):
    added_affinity: _AddedAffinity = field(default_factory=_AddedAffinity)


def _enabling(names: str, *, only: bool = False) -> _PluginSet:
    return _PluginSet([_Plugin(name) for name in names.split()], [_Plugin("*")] if only else [])


def _chart_plugins(release: Release) -> dict[str, _PluginSet]:
    """What the release's chart enables with its default values."""
    jobs = release.has(Capability.JOB_PREEMPTION)
    scoring = "LoadAwareScheduling NodeNUMAResource DeviceShare"
    scoring += " Coscheduling" if release.has(Capability.NETWORK_TOPOLOGY_SCORE) else ""
    first, last = ("SchedulingHint", "") if jobs else ("", "DefaultPreemption")
    return {
        "preEnqueue": _enabling("Coscheduling" if jobs else ""),
        "preFilter": _enabling(f"{first} Coscheduling Reservation NodeNUMAResource DeviceShare ElasticQuota"),
        "filter": _enabling("Reservation LoadAwareScheduling NodeNUMAResource DeviceShare"),
        "postFilter": _enabling(f"Reservation Coscheduling ElasticQuota {last}", only=True),
        "score": _PluginSet([*_enabling(scoring).enabled, _Plugin("Reservation", 5000)]),
        "reserve": _enabling("Reservation LoadAwareScheduling NodeNUMAResource DeviceShare Coscheduling ElasticQuota"),
        "permit": _enabling("Coscheduling"),
    }


def _chart_arguments(release: Release) -> dict[str, dict[str, Any]]:
    strategy = _least_allocated("cpu", "memory", BATCH_CPU, BATCH_MEMORY)
    arguments: dict[str, dict[str, Any]] = {
        "NodeResourcesFit": {"scoringStrategy": msgspec.to_builtins(strategy)},
        "LoadAwareScheduling": {"filterExpiredNodeMetrics": False, "nodeMetricExpirationSeconds": 300},
    }
    if release.has(Capability.JOB_PREEMPTION):
        arguments["Coscheduling"] = {"enablePreemption": True, "awareNetworkTopology": True}
    if release.has(Capability.UNSHARED_GPU_MODELS):
        arguments["DeviceShare"] = {
            "gpuShareUnsupportedModels": [{"vendor": "huawei", "model": "Ascend-310P3-300I-DUO"}]
        }
    return arguments


def read_profiles(text: str | None, release: Release = NEWEST_RELEASE) -> dict[str, SchedulerProfile]:
    """koord-scheduler's profiles by ``schedulerName``. Without a text, that is the one of the release's chart."""
    return dict(_profiles(text, release))


def upgraded_profiles(
    profiles: Mapping[str, SchedulerProfile], old: Release, new: Release
) -> Mapping[str, SchedulerProfile]:
    """An upgrade replaces the older chart's profiles with the newer one's. Edited profiles are taken to stay."""
    return read_profiles(None, new) if profiles == read_profiles(None, old) else profiles


def scheduler_name(pod: Pod) -> str:
    """Who schedules the pod. The API server fills in a name, so only a hand-written state has a pod without one."""
    return pod.labels.get(SCHEDULER_LABEL, pod.scheduler or SCHEDULER)


def lease_name(text: str | None) -> str:
    """The Lease that the scheduler's leader holds."""
    name = (_configuration(text or "") or _SchedulerConfiguration()).leader_election.resource_name
    return name if is_dns_subdomain(name) else SCHEDULER


def scheduler_arguments(text: str | None) -> dict[str, object]:
    """The ElasticQuota plugin's arguments, as `KoordinatorConfig` options. Empty if the text is malformed."""
    configuration = _configuration(text or "") or _SchedulerConfiguration()
    plugins = (plugin for profile in configuration.profiles for plugin in profile.plugin_config)
    return usable_options(next((plugin.args for plugin in plugins if plugin.name == "ElasticQuota"), {}))


def _without_nulls(value: Any, budget: Iterator[int]) -> Any:
    """Go reads a null as a field that is left out. The budget ends a text whose YAML aliases multiply."""
    if next(budget, None) is None:
        raise ValueError("The configuration is too large.")
    if isinstance(value, dict):
        return {key: _without_nulls(item, budget) for key, item in value.items() if item is not None}
    return [_without_nulls(item, budget) for item in value] if isinstance(value, list) else value


@lru_cache(maxsize=64)
def _configuration(text: str) -> _SchedulerConfiguration | None:
    try:
        return msgspec.convert(_without_nulls(yaml.safe_load(text), iter(range(100_000))), _SchedulerConfiguration)
    except (yaml.YAMLError, ValueError, RecursionError):
        return None


@lru_cache(maxsize=64)
def _profiles(text: str | None, release: Release) -> dict[str, SchedulerProfile]:
    configuration = _SchedulerConfiguration() if text is None else _configuration(text)
    unknown = [] if configuration else [UNREADABLE]
    configuration = configuration or _SchedulerConfiguration()
    if any(extender.filter_verb for extender in configuration.extenders):
        unknown.append("scheduler extenders")
    written = configuration.profiles or [_Profile()]
    # No installation runs koord-scheduler without its plug-ins, so this is an excerpt of the chart's configuration.
    is_excerpt = all(profile.plugins is None for profile in written)
    profiles = {}
    for profile in written:
        name = profile.scheduler_name or (SCHEDULER if is_excerpt else DEFAULT_SCHEDULER)
        arguments = _chart_arguments(release) if is_excerpt else {}
        for plugin in profile.plugin_config:
            arguments[plugin.name] = arguments.get(plugin.name, {}) | plugin.args
        plugin_sets = _chart_plugins(release) if is_excerpt else profile.plugins or {}
        profiles[name] = _profile(name, plugin_sets, arguments, unknown, release)
    return profiles


def _profile(
    name: str,
    plugin_sets: Mapping[str, _PluginSet],
    arguments: Mapping[str, Any],
    unknown_so_far: list[str],
    release: Release,
) -> SchedulerProfile:
    plugins = _enabled_plugins(plugin_sets)
    deciding = (plugin for point, names in plugins.items() if point != "score" for plugin in names)
    unknown = [*unknown_so_far, *(f"plug-in {plugin}" for plugin in deciding if plugin not in _KNOWN_PLUGINS)]

    def read(plugin: str, into: type[T]) -> T:
        try:
            return msgspec.convert(arguments.get(plugin, {}), into)
        except ValueError:
            unknown.append(UNREADABLE)
            return msgspec.convert(_chart_arguments(release).get(plugin, {}), into)

    load_aware = read("LoadAwareScheduling", LoadAwareArgs)
    if "LoadAwareScheduling" in plugins["filter"]:
        limited = (
            load_aware.usage_thresholds | load_aware.prod_usage_thresholds | load_aware.aggregated.usage_thresholds
        )
        unknown += [f"load threshold for {resource}" for resource in limited if resource not in ("cpu", "memory")]
    return SchedulerProfile(
        name=name,
        plugins=plugins,
        load_aware=load_aware,
        fit=read("NodeResourcesFit", NodeResourcesFitArgs),
        added_affinity=read("NodeAffinity", _NodeAffinityArgs).added_affinity.required,
        coscheduling=read("Coscheduling", CoschedulingArgs),
        device_share=read("DeviceShare", DeviceShareArgs),
        reservation=read("Reservation", ReservationArgs),
        unknown_plugins=tuple(dict.fromkeys(unknown)),
    )


def _merged(inherited: Mapping[str, int], plugin_set: _PluginSet) -> tuple[dict[str, int], dict[str, int]]:
    """The inherited plug-ins that the set does not disable, and those that it enables, with their weights."""
    disabled = {plugin.name for plugin in plugin_set.disabled}
    kept = {name: weight for name, weight in inherited.items() if not disabled & {name, "*"}}
    return kept, {plugin.name: plugin.weight or 1 for plugin in plugin_set.enabled}


def _enabled_plugins(plugin_sets: Mapping[str, _PluginSet]) -> dict[str, dict[str, int]]:
    defaults = {name: _KUBERNETES_WEIGHTS.get(name, 1) for name in _KUBERNETES_PLUGINS}
    kept, added = _merged(defaults, plugin_sets.get("multiPoint", _PluginSet()))
    multi_point, plugins = kept | added, {}
    for point in _EXTENSION_POINTS:
        # A plug-in that koordui does not know may implement any extension point.
        inherited = {
            name: weight for name, weight in multi_point.items() if point in _KNOWN_PLUGINS.get(name, point).split()
        }
        kept, added = _merged(inherited, plugin_sets.get(point, _PluginSet()))
        # A plug-in that is in both runs first, with the weight that the extension point gives it.
        plugins[point] = {name: weight for name, weight in added.items() if name in kept} | kept | added
    return plugins


DEFAULT_PROFILE = _profile(DEFAULT_SCHEDULER, {}, {}, [], NEWEST_RELEASE)
"""kube-scheduler without a configuration."""
