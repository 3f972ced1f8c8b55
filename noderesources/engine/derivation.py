"""Explains a node's calculated values, using the terms of the formulas that gave them."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct

from koordui.core.capabilities import Capability, Release
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, MID_CPU
from noderesources.engine import formulas, ratios
from noderesources.engine.calculation import NodeValues, batch_ratio, calculate_node
from noderesources.engine.cpu_pinning import PinnedPod, pinned_pods, pinning_note
from noderesources.engine.fields import fields_of
from noderesources.engine.formulas import CPU, MEMORY, Dimension
from noderesources.engine.inputs import NodeInputs, ResourceInputs, high_priority_pods
from noderesources.engine.names import (
    AMPLIFICATION_RATIO,
    COLOCATED_RESOURCES,
    NORMALIZATION_ENABLED,
    RAW_ALLOCATABLE,
    RDMA,
    gpu_names,
)
from noderesources.engine.policies import Policies, Policy, PolicySettings
from noderesources.engine.records import CpuAndMemory, NodeMetric

_POD_LABELS = {
    "usage": "Used by prod and mid pods",
    "request": "Requested by prod and mid pods",
    "maxUsageRequest": "Used or requested by prod and mid pods, whichever is larger",
}
_LIMITED_BY_FORECAST = "Limited by koordlet's forecast of what prod pods will not use."


class WaterfallStep(Struct, frozen=True):
    label: str
    amount: int
    """A signed change or, for a ``total``, the sum so far. It is an amount of the waterfall's resource."""
    kind: Literal["total", "change"] = "change"
    setting: str = ""
    """The colocation field behind the step, if there is one."""


class Waterfall(Struct, frozen=True):
    resource: str
    steps: list[WaterfallStep]
    """They lead from capacity to the offered amount, and add up exactly."""
    binding: str
    """A sentence that says what limits the offered amount."""


class EffectiveSetting(Struct, frozen=True):
    kind: str
    name: str
    """A field, or a path such as ``resourceAmplificationRatio.cpu``."""
    value: Any
    layer: str


class ResourceAmplification(Struct, frozen=True):
    """The amplification of cpu or memory, from the policy to the Node. A ratio is None if it is not set."""

    resource: str
    configured: float | None
    expected: float | None
    """The ratio that the Node's annotation should have. For cpu it includes normalization."""
    annotated: float | None
    effective: float | None
    """The Node's allocatable divided by its raw allocatable."""
    raw: int
    allocatable: int
    """As the Node has it now."""


class StaleMetricsCost(Struct, frozen=True):
    """What a node loses of one mid or batch resource because its metrics are too old."""

    resource: str
    if_fresh: int
    """What the node would offer if its last metrics were fresh."""
    offered: int
    """What the Node offers now. This is zero once koord-manager or control mode has withdrawn the resource."""
    requested: int
    """What the node's pods request."""


class NodeDerivation(Struct, frozen=True):
    result: NodeValues
    waterfalls: list[Waterfall]
    """Mid and batch. Empty unless the node is active: `result.reason` then says why."""
    settings: list[EffectiveSetting]
    amplification: list[ResourceAmplification]
    cpu_ratio_explanation: str
    """Such as ``Normalization 1.50 × amplification 1.20 = 1.80.`` Empty unless the product is above 1."""
    stale_metrics_cost: list[StaleMetricsCost]
    """Empty unless the node is degraded and has usable metrics from earlier."""
    webhook: bool
    without_metrics: dict[str, CpuAndMemory]
    """Prod and mid pods that have no metrics, with their requests, which are counted as their usage."""
    without_pods: dict[str, CpuAndMemory]
    """Metrics of pods that no longer run here, whose usage still counts."""
    pinned: list[PinnedPod]
    """On an amplified node, the pods with pinned cores."""
    notes: list[str]
    """Failures, ignored settings, and whatever else would surprise a reader."""


def explain_node(
    inputs: NodeInputs,
    policies: Policies,
    config: KoordinatorConfig,
    now: float,
    pods: Sequence[Pod] = (),
    metric: NodeMetric | None = None,
) -> NodeDerivation:
    """`pods` and `metric` are those that `inputs` was built from. Only the lists of pods need them."""
    result = calculate_node(inputs, policies, config, now)
    counted = high_priority_pods(pods, metric, config.manager) if result.state == "active" else ()
    high_priority = sorted(counted, key=attrgetter("key"))
    without_metrics = {entry.key: entry.request for entry in high_priority if entry.usage is None}
    pinned = pinned_pods(inputs.node, pods, result)
    notes = *_notes(inputs, result, policies, config, bool(without_metrics)), pinning_note(pinned, result)
    return NodeDerivation(
        result=result,
        waterfalls=_waterfalls(inputs, result, policies.colocation.strategy(inputs.node).values, config.manager),
        settings=[setting for policy in policies if policy.usable for setting in _settings(inputs, policy)],
        amplification=_amplification(inputs, result, policies),
        cpu_ratio_explanation=_explain_cpu_ratio(inputs, result, policies),
        stale_metrics_cost=_stale_metrics_cost(inputs, result, policies, config),
        webhook=config.node_mutating_webhook,
        without_metrics=without_metrics,
        without_pods={entry.key: entry.usage for entry in high_priority if not entry.pod and entry.usage},
        pinned=pinned,
        notes=list(filter(None, notes)),
    )


class _WaterfallBuilder:
    """Builds a waterfall from amounts of plain cpu or memory."""

    def __init__(self, dimension: Dimension, amounts: ResourceInputs) -> None:
        self.scale = UNIT // dimension.unit
        self.level = amounts.capacity * self.scale
        self.steps = [WaterfallStep("Capacity", self.level, "total")]

    def add(self, label: str, amount: int, setting: str = "") -> None:
        self.level += amount * self.scale
        self.steps.append(WaterfallStep(label, amount * self.scale, "change", setting))

    def reach(self, label: str, amount: int, setting: str = "") -> bool:
        return self.reach_value(label, amount * self.scale, setting)

    def reach_value(self, label: str, value: int, setting: str = "") -> bool:
        """Adds a step to this amount of the waterfall's own resource. Returns False if there is nothing to add."""
        change, self.level = value - self.level, value
        if change:
            self.steps.append(WaterfallStep(label, change, "change", setting))
        return bool(change)

    def total(self, label: str) -> None:
        self.steps.append(WaterfallStep(label, self.level, "total"))


def _waterfalls(inputs: NodeInputs, result: NodeValues, settings: PolicySettings, release: Release) -> list[Waterfall]:
    if result.state != "active":
        return []
    mids, batches = [], []
    cpu, memory = inputs.amounts_in(release)
    for dimension, amounts, ratio in ((CPU, cpu, batch_ratio(result)), (MEMORY, memory, 1.0)):
        allocatable = result.allocatable.get(dimension.name, 0)
        if dimension.mid in result.resources:
            mids.append(_mid_waterfall(dimension, amounts, allocatable, settings, release))
        reserved = formulas.reserved(amounts, allocatable)
        batches.append(_batch_waterfall(dimension, amounts, reserved, settings, ratio))
    return mids + batches


def _held_label(amounts: ResourceInputs, held: int, reserved: int) -> str:
    if held > reserved or not held:
        return "Used by the system and host applications"
    return "Reserved by the node's annotation" if held == amounts.reserved else "Reserved by the kubelet"


def _mid_waterfall(
    dimension: Dimension, amounts: ResourceInputs, allocatable: int, settings: PolicySettings, release: Release
) -> Waterfall:
    terms = formulas.mid(dimension, amounts, allocatable, settings, release)
    builder, reserved = _WaterfallBuilder(dimension, amounts), formulas.reserved(amounts, allocatable)
    base = "capacity" if release.has(Capability.MID_CAP_OF_CAPACITY) else "allocatable"
    cap = f"{settings[dimension.mid_cap]}% of {base}"
    cap_step, cap_limit = f"Held back (the cap is {cap})", f"Limited by the cap of {cap}."
    if terms.static:
        percent = settings[dimension.mid_static]
        builder.reach(f"Held back (only {percent}% of capacity is offered)", terms.uncapped, dimension.mid_static)
        limit = f"Static mode offers {percent}% of capacity."
    elif not release.has(Capability.MID_UNALLOCATED_SHARE):
        builder.reach("Not reclaimable from prod pods", terms.reclaimed)
        builder.total("Reclaimable from prod pods")
        limit = _LIMITED_BY_FORECAST
    else:
        percent, limited = settings["midUnallocatedPercent"], terms.unused < amounts.reclaimable
        builder.add(_held_label(amounts, terms.held, reserved), -terms.held)
        builder.add("Requested by prod pods", -amounts.prod_request)
        builder.reach("Raised to zero", terms.unallocated)
        builder.total("Unallocated")
        label = f"Held back (only {percent}% of unallocated is offered)"
        builder.reach(label, terms.unallocated_share, "midUnallocatedPercent")
        builder.add("Reclaimed from prod pods" + (" (up to what is unused)" if limited else ""), terms.reclaimed)
        on_top = f" On top of that, {percent}% of unallocated is offered." if percent else ""
        limit = _mid_limit(amounts, limited) + on_top
        if not release.has(Capability.MID_CAP_ON_TOTAL):
            cap_step = f"Held back (at most {cap} is reclaimed)"
            cap_limit = f"What is reclaimed from prod pods is limited by the cap of {cap}.{on_top}"
    if builder.reach_value(cap_step, terms.value, dimension.mid_cap):
        limit = cap_limit
    builder.total("Mid")
    return Waterfall(dimension.mid, builder.steps, limit)


def _mid_limit(amounts: ResourceInputs, limited: bool) -> str:
    if amounts.used is None:
        return "Nothing is reclaimed, because the node does not report both its cpu and its memory usage."
    if limited:
        return "Limited by what is unused on the node. koordlet's forecast for prod pods would allow more."
    return _LIMITED_BY_FORECAST


def _batch_waterfall(
    dimension: Dimension, amounts: ResourceInputs, reserved: int, settings: PolicySettings, ratio: float
) -> Waterfall:
    terms = formulas.batch(dimension, amounts, reserved, settings, ratio)
    builder = _WaterfallBuilder(dimension, amounts)
    threshold, cap = settings[dimension.reclaim], f"{settings[dimension.batch_cap]}% of capacity"
    builder.add(f"Safety margin of {100 - threshold}%", -terms.margin, dimension.reclaim)
    builder.add(_held_label(amounts, terms.held, reserved), -terms.held)
    builder.add(_POD_LABELS[terms.policy], -terms.pods, dimension.policy)
    limit = f"Limited by the reclaim threshold of {threshold}%. Batch gets what the system and pods leave below it."
    if builder.reach("Raised to zero", terms.uncapped):
        limit = f"The system and pods already take more than the reclaim threshold of {threshold}%."
    if builder.reach(f"Held back (the cap is {cap})", terms.capped, dimension.batch_cap):
        limit = f"Limited by the cap of {cap}."
    builder.reach_value(f"CPU normalization (× {ratio:.2f})" if ratio > 1 else "Rounded up", terms.origin)
    if builder.reach_value("Taken by other schedulers", terms.value) and not terms.value:
        limit = "Other schedulers have taken all of it."
    builder.total("Batch")
    return Waterfall(dimension.batch, builder.steps, limit)


def _settings(inputs: NodeInputs, policy: Policy) -> Iterable[EffectiveSetting]:
    strategy = policy.strategy(inputs.node)
    for name in fields_of(policy.kind, policy.release):
        value, layer = strategy.values[name], strategy.layers[name]
        if name in ("resourceAmplificationRatio", "ratioModel") and value:
            for key, entry in value.items():
                yield EffectiveSetting(policy.kind, f"{name}.{key}", entry, strategy.layers[f"{name}.{key}"])
        elif name != "extensions":
            yield EffectiveSetting(policy.kind, name, value, layer)


def _amplification(inputs: NodeInputs, result: NodeValues, policies: Policies) -> list[ResourceAmplification]:
    configured = ratios.configured_ratios(inputs, policies.amplification)
    annotated = ratios.read_ratios(inputs.node.annotations.get(AMPLIFICATION_RATIO))
    stored = inputs.node.allocatable
    return [
        ResourceAmplification(
            resource=name,
            configured=configured.get(name),
            expected=result.amplification.get(name),
            annotated=annotated.get(name),
            effective=round(stored[name] / raw, 2) if raw else None,
            raw=raw,
            allocatable=stored[name],
        )
        for name, raw in ratios.raw_allocatable(inputs).items()
    ]


def _explain_cpu_ratio(inputs: NodeInputs, result: NodeValues, policies: Policies) -> str:
    if result.state == "untouched" or (ratio := result.amplification.get("cpu")) is None:
        return ""
    configured = ratios.configured_ratios(inputs, policies.amplification)
    normalization, amplification = ratios.cpu_factors(configured, result.normalization_text)
    if (product := normalization * amplification) <= 1:
        return ""
    rounding = "" if _ratio_text(product) == _ratio_text(ratio) else f", which Koordinator rounds to {ratio:.2f}"
    factors = f"Normalization {_ratio_text(normalization)} × amplification {_ratio_text(amplification)}"
    return f"{factors} = {_ratio_text(product)}{rounding}."


def _ratio_text(ratio: float) -> str:
    """With two decimals, or up to six if it has more."""
    text = f"{ratio:.6f}"
    return text[:-4] + text[-4:].rstrip("0")


def _stale_metrics_cost(
    inputs: NodeInputs, result: NodeValues, policies: Policies, config: KoordinatorConfig
) -> list[StaleMetricsCost]:
    if result.state != "degraded" or inputs.updated is None:
        return []
    fresh = calculate_node(inputs, policies, config, now=inputs.updated)
    if fresh.state != "active":
        return []
    offered, requested = inputs.node.allocatable, inputs.requested
    return [
        StaleMetricsCost(name, fresh.resources[name], offered.get(name, 0), requested.get(name, 0))
        for name in COLOCATED_RESOURCES
        if name in fresh.resources
    ]


def _notes(
    inputs: NodeInputs, result: NodeValues, policies: Policies, config: KoordinatorConfig, unmeasured: bool
) -> Iterator[str]:
    yield config.approximation
    yield from (f"{part.capitalize()} fails on this node. {reason}" for part, reason in result.failures.items())
    for policy in policies:
        yield from policy.strategy(inputs.node).ignored
        if (error := policy.error) and policy.usable:
            yield f"koord-manager refuses the stored {policy.kind} policy, so its last valid version applies. {error}"
    if result.state in ("active", "degraded") and "normalization" not in result.failures:
        yield " ".join(_normalization_notes(inputs, policies.normalization))
    if result.state == "disabled":
        yield "With colocation off, nothing is amplified, and GPU and RDMA resources are no longer updated."
    if result.amplification_text and not config.node_mutating_webhook:
        yield "The Node webhook is off, so the ratio is only an annotation and allocatable stays as it is."
    yield from _release_notes(inputs, result, config)
    if result.state == "active":
        settings = policies.colocation.strategy(inputs.node).values
        raw, capacity = ratios.raw_allocatable(inputs), inputs.node.capacity
        if any(raw[name] < min(amount, capacity.get(name, 0)) for name, amount in result.allocatable.items()):
            yield (
                "Amplification can raise mid and batch on this node. koord-manager takes capacity minus allocatable "
                "as the kubelet's reservation, and an amplified allocatable makes that reservation look smaller."
            )
        if unmeasured and "maxUsageRequest" in (settings[CPU.policy], settings[MEMORY.policy]):
            yield "Under maxUsageRequest, koord-manager counts a pod without metrics as zero."


def _release_notes(inputs: NodeInputs, result: NodeValues, config: KoordinatorConfig) -> Iterator[str]:
    """Where an older koord-manager treats this node in a way that its page does not make obvious."""
    release = config.manager
    name = f"Koordinator {release.version}"
    if result.amplification and config.node_mutating_webhook and ratios.webhook_skips(inputs, release):
        yield (
            f"The Node webhook of {name} does not amplify this Node, because its allocatable equals the raw "
            f"allocatable that was saved earlier. Remove the annotation {RAW_ALLOCATABLE} to have it amplified."
        )
    if result.state not in ("active", "degraded"):
        return
    if inputs.rdma and not release.has(Capability.RDMA_RESOURCE):
        yield release.ignores(f"this node's RDMA cards and the resource {RDMA}", Capability.RDMA_RESOURCE)
    if not inputs.gpus and inputs.updates_gpus_in(release) and set(result.kept) & set(gpu_names(release)):
        yield f"The Device lists no healthy GPU. {name} sets {GPU} to 0, but leaves the Node's other GPU resources."
    if result.state != "active":
        return
    if MID_CPU not in result.resources:
        yield f"This node offers no mid resources. {name} removes them if koordlet has no forecast for prod pods."
    if inputs.without_sidecars and not release.has(Capability.NODE_SIDECAR_REQUESTS):
        yield (
            f"{name} counts a sidecar as a plain init container and ignores pod-level resources, so the requests "
            "that it calculates with differ from those of the pods."
        )
    if (inputs.cpu.unranked_hosts or inputs.memory.unranked_hosts) and not release.has(
        Capability.HOST_APPS_BY_PRIORITY
    ):
        yield f"{name} also subtracts the usage of host applications without a known priority from batch."


def _normalization_notes(inputs: NodeInputs, policy: Policy) -> Iterator[str]:
    ratio, source = ratios.normalize(inputs, policy)
    if (label := inputs.node.labels.get(NORMALIZATION_ENABLED)) is not None:
        yield f"The label {NORMALIZATION_ENABLED}={label} overrides the policy's enable setting."
    if source != "enable":
        yield f"The normalization ratio {ratio} comes from {source} {policy.strategy(inputs.node).source(source)}."
