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
from koordui.core.capabilities import NEWEST_RELEASE, Capability, Release
from koordui.core.kinds import ApiStruct
from koordui.core.nodes import Node, schedulable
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
Room = tuple[float, float]
"""The most `Usage` that may be expected of a pod on a node, if it is to pass the thresholds."""

_UNLIMITED, _EXPIRED = (math.inf, math.inf), (-math.inf, -math.inf)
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
    measured_only: bool = False
    """Before v1.6, the filter uses no estimates, and refuses a node whose usage reaches a threshold."""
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
    node: Node,
    pods: Iterable[Pod],
    metric: NodeMetric | None,
    profiles: Mapping[str, SchedulerProfile],
    now: float,
    release: Release = NEWEST_RELEASE,
) -> NodeLoad | None:
    """`pods` are bound to the node and unfinished. None without a NodeMetric: the plug-in then lets any pod by."""
    if metric is None:
        return None
    pods, measured_only = list(pods), not release.has(Capability.LOAD_FILTER_ESTIMATES)
    return NodeLoad(
        allocatable=_usage(cpu_and_memory(schedulable(node) | raw_allocatable(node))),
        updated=metric.updated,
        has_usage=metric.node_usage is not None,
        measured_only=measured_only,
        profiles=tuple(
            _profile_load(node, pods, metric, profile, now, measured_only)
            for profile in profiles.values()
            if profile.enabled("filter", PLUGIN) or profile.weight(PLUGIN)
        ),
    )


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


class _PodSums(Struct):
    estimated: Usage = _NOTHING
    unreported: Usage = _NOTHING
    """What the pods are expected to use beyond what the NodeMetric shows."""
    prod: Usage = _NOTHING
    """The usage of prod pods, with what is unreported of it."""
    prod_measured: Usage = _NOTHING


def _sum_pods(pods: list[Pod], metric: NodeMetric, profile: SchedulerProfile, now: float) -> _PodSums:
    sums = _PodSums()
    for pod in pods:
        expected, key = estimate(pod, profile), pod.key
        report = None if key in metric.unmeasured else metric.pods.get(key)
        measured = _usage(report.amounts) if report else _NOTHING
        is_settled = report and _is_settled(pod, metric, profile.load_aware, now)
        excess = _NOTHING if is_settled else _excess(expected.usage, measured)
        sums.estimated, sums.unreported = _add(sums.estimated, expected.usage), _add(sums.unreported, excess)
        if expected.prod:
            reported_as_prod = report and report.priority == PROD
            sums.prod = _add(sums.prod, _add(measured, excess) if reported_as_prod else expected.usage)
            sums.prod_measured = _add(sums.prod_measured, measured)
    return sums


def _profile_load(
    node: Node, pods: list[Pod], metric: NodeMetric, profile: SchedulerProfile, now: float, measured_only: bool
) -> ProfileLoad:
    args, sums = profile.load_aware, _sum_pods(pods, metric, profile, now)
    custom = _custom_thresholds(node.annotations.get(CUSTOM_THRESHOLDS))
    thresholds, aggregation, duration = custom.usage_thresholds or args.usage_thresholds, "", ""
    choices: tuple[_CustomAggregatedUsage | AggregatedArgs, ...] = (args.aggregated, custom.aggregated_usage)
    for aggregated in choices:
        if aggregated.usage_thresholds and aggregated.usage_aggregation_type:
            thresholds = aggregated.usage_thresholds
            aggregation, duration = aggregated.usage_aggregation_type, aggregated.usage_aggregated_duration

    def estimated_usage(aggregation: str, duration: str) -> Usage:
        reported = _reported_usage(metric, aggregation, duration)
        if reported is None and not gojson.parse_duration(duration):
            reported = _reported_usage(metric)
        return sums.estimated if reported is None else _add(reported, sums.unreported)

    if measured_only:
        usage, prod_usage = _reported_usage(metric, aggregation, duration) or _NOTHING, sums.prod_measured
    else:
        usage = estimated_usage(aggregation, duration)
        prod_usage = _add(sums.prod, _usage(metric.system_usage)) if args.prod_usage_include_sys else sums.prod
    return ProfileLoad(
        profile=profile.name,
        thresholds=_percents(thresholds),
        usage=usage,
        prod_thresholds=_percents(custom.prod_usage_thresholds or args.prod_usage_thresholds),
        prod_usage=prod_usage,
        scored_usage=estimated_usage(args.aggregated.score_aggregation_type, args.aggregated.score_aggregated_duration),
    )


def _reported_usage(metric: NodeMetric, aggregation: str = "", duration: str = "") -> Usage | None:
    """The latest usage, or a statistic if koordlet reports it. Without a duration, that is for the longest period."""
    if not aggregation:
        return _usage(cpu_and_memory(metric.node_usage or {}))
    by_seconds = {entry.seconds: entry.amounts for entry in metric.aggregated if entry.type == aggregation}
    seconds = (gojson.parse_duration(duration) or 0) / 1e9 or max(by_seconds, default=0)
    return _usage(by_seconds[seconds]) if seconds in by_seconds else None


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
    return () if pod.exempt else exceeded_room(load_room(load, pod.prod, profile, now), pod)


def exceeded_room(room: Room, pod: LoadEstimate) -> tuple[str, ...]:
    if room is _EXPIRED:
        return (EXPIRED,)
    return _NAMES[:1] * (pod.usage[0] > room[0]) + _NAMES[1:] * (pod.usage[1] > room[1])


def load_room(load: NodeLoad | None, prod: bool, profile: SchedulerProfile, now: float, idle: bool = False) -> Room:
    """With `idle`, it is the best that waiting could bring: a node that reports no usage at all."""
    if load is None or not profile.enabled("filter", PLUGIN) or (seen := load.seen_by(profile)) is None:
        return _UNLIMITED
    if prod and seen.prod_thresholds != _NOTHING:
        thresholds, usage, assumed = seen.prod_thresholds, seen.prod_usage, load.assumed_prod
    else:
        thresholds, usage, assumed = seen.thresholds, seen.usage, load.assumed
    args = profile.load_aware
    if args.filter_expired_node_metrics and thresholds != _NOTHING and load.is_expired(args, now):
        if args.enable_schedule_when_node_metrics_expired:
            return _UNLIMITED
        if not idle:
            return _EXPIRED
    if idle:
        usage = assumed = _NOTHING
    if not load.has_usage:
        return _UNLIMITED
    # The scheduler rounds the usage to a whole percent before it compares.
    margin = -0.5 if load.measured_only else 0.5
    cpu = _most_below(load.allocatable[0], thresholds[0], margin) - usage[0]
    memory = _most_below(load.allocatable[1], thresholds[1], margin) - usage[1]
    if load.measured_only:
        return math.copysign(math.inf, cpu), math.copysign(math.inf, memory)
    return cpu - assumed[0], memory - assumed[1]


@lru_cache(maxsize=1024)
def _most_below(size: int, threshold: int, margin: float) -> float:
    """The largest usage whose percentage of `size` is below the threshold plus the margin."""
    if not threshold or size <= 0:
        return math.inf
    reaching = -(-size * (2 * threshold + int(2 * margin)) // 200)
    # The scheduler divides in floating point, which can round a usage that is exactly at the limit to below it.
    return reaching if reaching / size * 100 < threshold + margin else reaching - 1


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
