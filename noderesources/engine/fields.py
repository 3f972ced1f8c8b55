"""The fields of the three policy documents. Decoding, validation and the forms all use this one table."""

from functools import lru_cache
from itertools import chain
from typing import Any

from msgspec import Struct, structs

from koordui.core.capabilities import Capability, Release

COLOCATION = "colocation"
AMPLIFICATION = "amplification"
NORMALIZATION = "cpu-normalization"
CONFIG_KEYS = {
    COLOCATION: "colocation-config",
    AMPLIFICATION: "resource-amplification-config",
    NORMALIZATION: "cpu-normalization-config",
}
"""Each kind of policy, and its key in the ConfigMap."""


class AggregatePolicy(Struct):
    durations: list[str] = []


class ModelRatios(Struct, rename="camel"):
    base_ratio: float | None = None
    hyper_thread_enabled_ratio: float | None = None
    turbo_enabled_ratio: float | None = None
    hyper_thread_turbo_enabled_ratio: float | None = None


class PolicyField(Struct, frozen=True):
    name: str
    type: Any
    """`bool`, `int`, `float`, `str`, `AggregatePolicy`, or a dict of floats, of `ModelRatios` or of anything."""
    default: Any
    """None if the field is unset by default."""
    label: str
    help: str
    group: str = "General"
    minimum: float | None = None
    """This and `maximum` are the range that koord-manager accepts. In a map, it applies to each number."""
    maximum: float | None = None
    above_minimum: bool = False
    """Whether the minimum itself is refused."""
    usual_maximum: float | None = None
    """koord-manager accepts a higher value, but that is probably a mistake."""
    choices: tuple[str, ...] = ()
    needs: Capability | None = None
    """A release without this ignores the field."""

    def accepts(self, number: float) -> bool:
        low = self.minimum is not None and (number <= self.minimum if self.above_minimum else number < self.minimum)
        return not low and (self.maximum is None or number <= self.maximum)

    @property
    def range(self) -> str:
        """Such as ``from 0 to 100``; empty if there is none."""
        if self.minimum is None:
            return ""
        if self.maximum is not None:
            return f"from {self.minimum:g} to {self.maximum:g}"
        return f"{'above' if self.above_minimum else 'at least'} {self.minimum:g}"


def _percent(
    name: str,
    default: int | None,
    group: str,
    label: str,
    help: str,
    maximum: int | None = None,
    needs: Capability | None = None,
) -> PolicyField:
    return PolicyField(
        name, int, default, label, help, group, minimum=0, maximum=maximum, usual_maximum=100, needs=needs
    )


def _per_resource(resource: str, title: str, reclaim: int, policies: tuple[str, ...]) -> tuple[PolicyField, ...]:
    """The five settings that cpu and memory each have."""
    noun = "CPU" if resource == "cpu" else resource
    return (
        _percent(
            f"{resource}ReclaimThresholdPercent",
            reclaim,
            "Batch",
            f"{title} reclaim threshold (%)",
            f"The share of {noun} capacity that the system and all pods may fill. The rest is a safety margin.",
        ),
        PolicyField(
            f"{resource}CalculatePolicy",
            str,
            "usage",
            f"Count {noun} by",
            f"How the {noun} of prod and mid pods is counted. What they leave is offered as batch.",
            "Batch",
            choices=policies,
        ),
        _percent(
            f"batch{title}ThresholdPercent",
            None,
            "Batch",
            f"Batch {noun} cap (%)",
            f"The most batch {noun} that a node offers, as a share of capacity. Unset means no cap.",
            needs=Capability.BATCH_CAP,
        ),
        _percent(
            f"mid{title}ThresholdPercent",
            100,
            "Mid",
            f"Mid {noun} cap (%)",
            f"The most mid {noun} that a node offers, as a share of capacity.",
            maximum=100,
        ),
        _percent(
            f"midStatic{title}ReservedPercent",
            0,
            "Mid",
            f"Static mid {noun} (%)",
            f"In static mode, the share of {noun} capacity that is offered as mid.",
            needs=Capability.MID_STATIC_MODE,
        ),
    )


_CPU = _per_resource("cpu", "CPU", 60, ("usage", "maxUsageRequest"))
_MEMORY = _per_resource("memory", "Memory", 65, ("usage", "request", "maxUsageRequest"))
_COLOCATION = (
    PolicyField(
        "enable",
        bool,
        False,
        "Colocation",
        "Offer mid and batch resources. "
        "Switching this off also removes amplification, and stops GPU, RDMA and normalization updates.",
    ),
    PolicyField(
        "midReclaimMode",
        str,
        None,
        "Mid mode",
        "In static mode, mid is a fixed share of capacity. Otherwise it is what prod pods are forecast not to use.",
        "Mid",
        choices=("static",),
        needs=Capability.MID_STATIC_MODE,
    ),
    _percent(
        "midUnallocatedPercent",
        0,
        "Mid",
        "Unallocated share (%)",
        "Unallocated is the capacity that prod pods do not request. This share of it is added to mid.",
        maximum=100,
        needs=Capability.MID_UNALLOCATED_SHARE,
    ),
    *chain.from_iterable(zip(_CPU, _MEMORY, strict=True)),
    PolicyField(
        "degradeTimeMinutes",
        int,
        15,
        "Degrade after (minutes)",
        "Mid and batch are withdrawn from a node whose metrics are older than this.",
        "Updates",
        minimum=1,
        usual_maximum=525_600,
    ),
    PolicyField(
        "updateTimeThresholdSeconds",
        int,
        300,
        "Write interval (seconds)",
        "A small difference is written to a Node once this long has passed since the last write.",
        "Updates",
        minimum=1,
    ),
    PolicyField(
        "resourceDiffThreshold",
        float,
        0.1,
        "Write threshold",
        "A value that changes by more than this fraction is written to the Node at once. 0.1 is 10%.",
        "Updates",
        minimum=0,
        above_minimum=True,
        usual_maximum=1,
    ),
    PolicyField(
        "metricAggregateDurationSeconds",
        int,
        300,
        "Average over (seconds)",
        "The window over which koordlet averages usage.",
        "Metrics",
        minimum=1,
    ),
    PolicyField(
        "metricReportIntervalSeconds",
        int,
        60,
        "Report every (seconds)",
        "How often koordlet updates the NodeMetric.",
        "Metrics",
        minimum=1,
    ),
    PolicyField(
        "metricAggregatePolicy",
        AggregatePolicy,
        {"durations": ["5m", "10m", "30m"]},
        "Percentile windows",
        "The durations over which koordlet reports usage percentiles, such as 5m or 1h30m.",
        "Metrics",
    ),
    PolicyField(
        "metricMemoryCollectPolicy",
        str,
        "usageWithoutPageCache",
        "Memory usage metric",
        "Whether page cache counts as used memory.",
        "Metrics",
        choices=("usageWithoutPageCache", "usageWithHotPageCache", "usageWithPageCache"),
    ),
    PolicyField(
        "extensions",
        dict[str, Any],
        None,
        "Extensions",
        "Settings for third-party plugins. koordui does not check them.",
    ),
)
_AMPLIFICATION = (
    PolicyField("enable", bool, False, "Amplification", "Let nodes offer more cpu or memory than they have."),
    PolicyField(
        "resourceAmplificationRatio",
        dict[str, float],
        None,
        "Ratios",
        "Allocatable is multiplied by these, rounded to two decimals. If any ratio is below 1, none applies.",
        minimum=1,
        usual_maximum=10,
    ),
)
_NORMALIZATION = (
    PolicyField("enable", bool, False, "CPU normalization", "Count each core of a faster CPU as more than one core."),
    PolicyField(
        "defaultRatio",
        float,
        None,
        "Default ratio",
        "The ratio for any CPU model that has no ratio of its own.",
        minimum=1,
        maximum=5,
        needs=Capability.DEFAULT_NORMALIZATION_RATIO,
    ),
    PolicyField(
        "ratioModel",
        dict[str, ModelRatios],
        None,
        "Ratios by CPU model",
        "A model's name must match exactly. It can have a ratio for each combination of hyper-threading and turbo.",
        minimum=1,
        maximum=5,
    ),
)
FIELDS: dict[str, dict[str, PolicyField]] = {
    kind: {field.name: field for field in fields}
    for kind, fields in ((COLOCATION, _COLOCATION), (AMPLIFICATION, _AMPLIFICATION), (NORMALIZATION, _NORMALIZATION))
}
"""By kind, then by name, as the newest release has them. `fields_of` gives those of one release.

A document has these at its top level, and again in each entry of ``nodeConfigs``.
"""

RECLAIM_THRESHOLDS = ("cpuReclaimThresholdPercent", "memoryReclaimThresholdPercent")
_MID_CAPS = {"midCPUThresholdPercent": "CPU", "midMemoryThresholdPercent": "memory"}


def unsupported_policy(kind: str, release: Release) -> str:
    """A sentence if the release does not read this kind of policy at all. Otherwise empty."""
    if kind != AMPLIFICATION or release.has(Capability.AMPLIFICATION_CONFIG):
        return ""
    return release.ignores(f"the ConfigMap key {CONFIG_KEYS[kind]}", Capability.AMPLIFICATION_CONFIG)


def unsupported_field(kind: str, name: str, release: Release) -> str:
    """A sentence if only later releases read the field, in whatever case its name is written. Otherwise empty."""
    for field in FIELDS[kind].values():
        if field.needs and not release.has(field.needs) and field.name.casefold() == name.casefold():
            return release.ignores(field.name, field.needs)
    return ""


@lru_cache(maxsize=64)
def fields_of(kind: str, release: Release) -> dict[str, PolicyField]:
    """The fields that a release reads, with its ranges and their meaning in it. The result is shared."""
    if unsupported_policy(kind, release):
        return {}
    fields = FIELDS[kind].values()
    return {field.name: _in_release(field, release) for field in fields if not field.needs or release.has(field.needs)}


def _in_release(field: PolicyField, release: Release) -> PolicyField:
    if field.name in RECLAIM_THRESHOLDS and not release.has(Capability.ZERO_RECLAIM_THRESHOLD):
        return structs.replace(field, above_minimum=True)
    if not (noun := _MID_CAPS.get(field.name)):
        return field
    if not release.has(Capability.MID_THRESHOLD_RANGE):
        field = structs.replace(field, minimum=None, maximum=None)
    if not release.has(Capability.MID_CAP_OF_CAPACITY):
        return structs.replace(field, help=f"The most mid {noun} that a node offers, as a share of allocatable.")
    if not release.has(Capability.MID_CAP_ON_TOTAL):
        meaning = f"The most {noun} that is reclaimed from prod pods, as a share of capacity."
        return structs.replace(field, help=f"{meaning} The unallocated share comes on top of it.")
    return field
