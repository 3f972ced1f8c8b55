"""The LoadAwareScheduling plug-in: a node's estimated usage, the thresholds that keep pods off it, and its score.

The plug-in does not take part in preemption: evicting pods does not lower a node's load until koordlet reports again.
"""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec import Struct, field
from msgspec.structs import replace

from koordui.core import gojson
from koordui.core.kinds import ApiStruct
from koordui.core.nodes import Node, reservation
from koordui.core.pods import Pod
from koordui.core.quantity import milli, whole
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY
from koordui.core.scheduler_profiles import AggregatedArgs, LoadAwareArgs, SchedulerProfile
from noderesources.engine.inputs import BATCH, MID, PROD, priority_class, raw_allocatable
from noderesources.engine.records import CpuAndMemory, NodeMetric, cpu_and_memory

PLUGIN = "LoadAwareScheduling"
EXPIRED = "expired"
"""`exceeded_thresholds` gives this instead of resources if the node's NodeMetric is too old."""
CUSTOM_THRESHOLDS = "scheduling.koordinator.sh/usage-thresholds"
SCALING_FACTORS = "scheduling.koordinator.sh/load-estimated-scaling-factors"
SECONDS_AFTER_SCHEDULED = "scheduling.koordinator.sh/load-estimated-seconds-after-pod-scheduled"
SECONDS_AFTER_INITIALIZED = "scheduling.koordinator.sh/load-estimated-seconds-after-initialized"

Usage = tuple[int, int]
"""Millicores and bytes, in which the plug-in rounds."""
Percents = tuple[int, int]
"""Thresholds for cpu and memory. Zero turns one off."""

_NAMES = ("cpu", "memory")
_NAMES_BY_CLASS = {PROD: _NAMES, MID: (MID_CPU, MID_MEMORY), BATCH: (BATCH_CPU, BATCH_MEMORY)}
_WITHOUT_REQUEST = {"cpu": 250, BATCH_CPU: 250, "memory": 200 * 2**20, BATCH_MEMORY: 200 * 2**20}
_DEFAULT_REPORT_SECONDS = 60
_NOTHING = (0, 0)


class LoadEstimate(Struct, frozen=True, gc=False):
    """What the scheduler expects a pod to use."""

    usage: Usage
    prod: bool
    exempt: bool
    """Whether the thresholds do not apply, which is so for a DaemonSet's pod."""


class ProfileLoad(Struct, frozen=True, gc=False, array_like=True):
    """A node as one scheduler profile sees it. Each usage includes the estimates of pods that are not yet measured."""

    profile: str
    thresholds: Percents
    usage: Usage
    prod_thresholds: Percents
    prod_usage: Usage
    scored_usage: Usage


class NodeLoad(Struct, frozen=True, gc=False, omit_defaults=True):
    allocatable: Usage
    updated: float | None = None
    """When the NodeMetric was last reported, in seconds since the epoch."""
    has_usage: bool = False
    profiles: tuple[ProfileLoad, ...] = ()
    """Those that run the plug-in."""
    assumed: Usage = _NOTHING
    """This and `assumed_prod` are the estimates of the pods that a simulation has placed."""
    assumed_prod: Usage = _NOTHING

    def plus(self, pod: LoadEstimate) -> "NodeLoad":
        return self._with(pod.usage, pod.prod)

    def minus(self, pod: LoadEstimate) -> "NodeLoad":
        """Undoes `plus`. It is not for a pod that exists, whose usage stays in the NodeMetric."""
        return self._with((-pod.usage[0], -pod.usage[1]), pod.prod)

    def _with(self, usage: Usage, prod: bool) -> "NodeLoad":
        assumed_prod = _add(self.assumed_prod, usage) if prod else self.assumed_prod
        return replace(self, assumed=_add(self.assumed, usage), assumed_prod=assumed_prod)

    def seen_by(self, profile: SchedulerProfile) -> ProfileLoad | None:
        for seen in self.profiles:
            if seen.profile == profile.name:
                return seen
        return None

    def is_expired(self, args: LoadAwareArgs, now: float) -> bool:
        return self.updated is None or 0 < args.node_metric_expiration_seconds <= now - self.updated


def _add(left: Usage, right: Usage) -> Usage:
    return left[0] + right[0], left[1] + right[1]


def _excess(estimated: Usage, measured: Usage) -> Usage:
    return max(estimated[0] - measured[0], 0), max(estimated[1] - measured[1], 0)


def _usage(amounts: CpuAndMemory) -> Usage:
    return milli(amounts[0]), whole(amounts[1])


def estimate(pod: Pod, profile: SchedulerProfile) -> LoadEstimate:
    args, class_name = profile.load_aware, priority_class(pod)
    factors = args.estimated_scaling_factors
    if args.allow_customize_estimation and SCALING_FACTORS in pod.annotations:
        factors = factors | gojson.decode_or(pod.annotations[SCALING_FACTORS], dict[str, int], {})
    requested, limits, usage = pod.request.with_overhead, pod.limits, _NOTHING
    if class_name in _NAMES_BY_CLASS:
        cpu, memory = _NAMES_BY_CLASS[class_name]
        usage = (
            _estimated(cpu, requested.get(cpu, 0), limits.get(cpu, 0), factors["cpu"]),
            _estimated(memory, requested.get(memory, 0), limits.get(memory, 0), factors["memory"]),
        )
    return LoadEstimate(usage, class_name == PROD, pod.owner.startswith("DaemonSet/"))


@lru_cache(maxsize=4096)
def _estimated(resource: str, request: int, limit: int, percent: int) -> int:
    if not request and not limit:
        return _WITHOUT_REQUEST.get(resource, 0)
    in_units = milli if resource == "cpu" else whole
    scaled = math.floor(float(in_units(max(request, limit))) * percent / 100 + 0.5)
    return min(scaled, in_units(limit)) if limit > 0 else scaled


def node_load(
    node: Node, pods: Iterable[Pod], metric: NodeMetric | None, profiles: Mapping[str, SchedulerProfile], now: float
) -> NodeLoad | None:
    """`pods` are bound to the node and unfinished. None without a NodeMetric: the plug-in then lets any pod by."""
    if metric is None:
        return None
    reserved = reservation(node)
    trimmed = cpu_and_memory(reserved.resources) if reserved.apply_policy in ("", "Default") else _NOTHING
    allocatable = dict(zip(_NAMES, _excess(cpu_and_memory(node.allocatable), trimmed), strict=True))
    pods = list(pods)
    seen = tuple(
        _profile_load(node, pods, metric, profile, now)
        for profile in profiles.values()
        if profile.enabled("filter", PLUGIN) or profile.weight(PLUGIN)
    )
    before_amplification = _usage(cpu_and_memory(allocatable | raw_allocatable(node)))
    return NodeLoad(before_amplification, metric.updated, metric.node_usage is not None, seen)


class _CustomAggregatedUsage(ApiStruct):
    usage_thresholds: dict[str, int] = {}
    usage_aggregation_type: str = ""
    usage_aggregated_duration: str = "0"


class _CustomThresholds(ApiStruct):
    usage_thresholds: dict[str, int] = {}
    prod_usage_thresholds: dict[str, int] = {}
    aggregated_usage: _CustomAggregatedUsage = field(default_factory=_CustomAggregatedUsage)


@lru_cache(maxsize=256)
def _custom_thresholds(text: str | None) -> _CustomThresholds:
    custom = gojson.decode_or(text, _CustomThresholds, _CustomThresholds())
    is_valid = gojson.parse_duration(custom.aggregated_usage.usage_aggregated_duration) is not None
    return custom if is_valid else _CustomThresholds()


def _percents(thresholds: Mapping[str, int]) -> Percents:
    return thresholds.get("cpu", 0), thresholds.get("memory", 0)


def _profile_load(
    node: Node, pods: list[Pod], metric: NodeMetric, profile: SchedulerProfile, now: float
) -> ProfileLoad:
    args = profile.load_aware
    all_estimated = unreported = _NOTHING
    prod_usage = _usage(metric.system_usage) if args.prod_usage_include_sys else _NOTHING
    for pod in pods:
        expected, key = estimate(pod, profile), pod.key
        report = None if key in metric.unmeasured else metric.pods.get(key)
        measured = _usage(report.amounts) if report else _NOTHING
        excess = _NOTHING if report and _is_settled(pod, metric, args, now) else _excess(expected.usage, measured)
        all_estimated, unreported = _add(all_estimated, expected.usage), _add(unreported, excess)
        if expected.prod:
            prod_usage = _add(
                prod_usage, _add(measured, excess) if report and report.priority == PROD else expected.usage
            )

    def usage(aggregation: str = "", duration: str = "") -> Usage:
        reported = _reported_usage(metric, aggregation, duration)
        return all_estimated if reported is None else _add(_usage(reported), unreported)

    custom = _custom_thresholds(node.annotations.get(CUSTOM_THRESHOLDS))
    thresholds, filtered_usage = custom.usage_thresholds or args.usage_thresholds, usage()
    choices: tuple[_CustomAggregatedUsage | AggregatedArgs, ...] = (custom.aggregated_usage, args.aggregated)
    for aggregated in choices:
        if aggregated.usage_thresholds and aggregated.usage_aggregation_type:
            thresholds = aggregated.usage_thresholds
            filtered_usage = usage(aggregated.usage_aggregation_type, aggregated.usage_aggregated_duration)
            break
    return ProfileLoad(
        profile=profile.name,
        thresholds=_percents(thresholds),
        usage=filtered_usage,
        prod_thresholds=_percents(custom.prod_usage_thresholds or args.prod_usage_thresholds),
        prod_usage=prod_usage,
        scored_usage=usage(args.aggregated.score_aggregation_type, args.aggregated.score_aggregated_duration),
    )


def _reported_usage(metric: NodeMetric, aggregation: str, duration: str) -> CpuAndMemory | None:
    """Without a duration, this is the longest one that koordlet reports, or else the latest usage."""
    latest = cpu_and_memory(metric.node_usage or {})
    if not aggregation:
        return latest
    by_seconds = {entry.seconds: entry.amounts for entry in metric.aggregated if entry.type == aggregation}
    if nanoseconds := gojson.parse_duration(duration):
        return by_seconds.get(nanoseconds / 1e9)
    return by_seconds[max(by_seconds)] if by_seconds else latest


def _is_settled(pod: Pod, metric: NodeMetric, args: LoadAwareArgs, now: float) -> bool:
    """Whether the pod had run for so long at the last report that its measured usage replaces its estimate."""
    configured = metric.collect_policy.get("reportIntervalSeconds")
    interval = configured if isinstance(configured, int) else _DEFAULT_REPORT_SECONDS
    scheduled = now if pod.scheduled is None else pod.scheduled
    if metric.updated is None or scheduled > metric.updated - interval:
        return False
    after_initialized = _seconds(pod, SECONDS_AFTER_INITIALIZED, args.estimated_seconds_after_initialized, args)
    if after_initialized > 0 and pod.initialized is not None:
        return pod.initialized + after_initialized <= metric.updated
    after_scheduled = _seconds(pod, SECONDS_AFTER_SCHEDULED, args.estimated_seconds_after_pod_scheduled, args)
    return scheduled + after_scheduled <= metric.updated


def _seconds(pod: Pod, annotation: str, default: int, args: LoadAwareArgs) -> int:
    text = pod.annotations.get(annotation) if args.allow_customize_estimation else None
    return int(text) if text and re.fullmatch(r"\+?[0-9]{1,18}", text) else default


def exceeded_thresholds(
    load: NodeLoad | None, pod: LoadEstimate, profile: SchedulerProfile, now: float
) -> tuple[str, ...]:
    """The plug-in's Filter: the resources whose usage would be above its threshold with the pod, or else `EXPIRED`."""
    if load is None or pod.exempt or not profile.enabled("filter", PLUGIN):
        return ()
    args, seen = profile.load_aware, load.seen_by(profile)
    if seen is None:
        return ()
    if pod.prod and seen.prod_thresholds != _NOTHING:
        thresholds, usage, assumed = seen.prod_thresholds, seen.prod_usage, load.assumed_prod
    else:
        thresholds, usage, assumed = seen.thresholds, seen.usage, load.assumed
    if args.filter_expired_node_metrics and thresholds != _NOTHING and load.is_expired(args, now):
        return () if args.enable_schedule_when_node_metrics_expired else (EXPIRED,)
    if not load.has_usage:
        return ()
    exceeded: tuple[str, ...] = ()
    for index in (0, 1):
        size, threshold = load.allocatable[index], thresholds[index]
        # The scheduler rounds the usage to a whole percent before it compares.
        if threshold and size and (usage[index] + assumed[index] + pod.usage[index]) / size * 100 >= threshold + 0.5:
            exceeded += (_NAMES[index],)
    return exceeded


def score(load: NodeLoad | None, pod: LoadEstimate, profile: SchedulerProfile, now: float) -> int:
    """The plug-in's score, from 0 to 100, before its weight: the less the node would use with the pod, the higher."""
    args, seen = profile.load_aware, load.seen_by(profile) if load else None
    if load is None or seen is None or not load.has_usage or load.is_expired(args, now):
        return 0
    by_prod = pod.prod and args.score_according_prod_usage
    usage, assumed = (seen.prod_usage, load.assumed_prod) if by_prod else (seen.scored_usage, load.assumed)
    cpu = _percent_free(usage[0] + assumed[0] + pod.usage[0], load.allocatable[0])
    memory = _percent_free(usage[1] + assumed[1] + pod.usage[1], load.allocatable[1])
    (cpu_weight, memory_weight), dominant = _percents(args.resource_weights), args.dominant_resource_weight
    weights = cpu_weight + memory_weight + dominant
    return (cpu * cpu_weight + memory * memory_weight + min(cpu, memory) * dominant) // weights if weights > 0 else 0


def _percent_free(used: int, size: int) -> int:
    return (size - used) * 100 // size if size and used < size else 0
