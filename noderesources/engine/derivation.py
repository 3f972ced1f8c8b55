"""Why a node's figures are what they are. The numbers are the formulas' own terms, laid out for reading."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.core.quantity import UNIT
from noderesources.engine import formulas, ratios
from noderesources.engine.calculation import NodeValues, batch_ratio, calculate_node
from noderesources.engine.fields import FIELDS
from noderesources.engine.formulas import CPU, MEMORY, Dimension
from noderesources.engine.inputs import NodeInputs, ResourceInputs, high_priority_pods
from noderesources.engine.names import AMPLIFICATION_RATIO, COLOCATED_RESOURCES, NORMALIZATION_ENABLED
from noderesources.engine.pinning import PinnedPod, pinned_pods, pinning_note
from noderesources.engine.policies import Policies, Policy, PolicySettings
from noderesources.engine.records import CpuAndMemory, NodeMetric

_PODS = {
    "usage": "Used by prod and mid pods",
    "request": "Requested by prod and mid pods",
    "maxUsageRequest": "Prod and mid pods, by the larger of use and request",
}


class WaterfallStep(Struct, frozen=True):
    label: str
    amount: int
    """A signed change, or for a ``total`` the sum so far. In the unit of the waterfall's resource."""
    kind: Literal["total", "change"] = "change"
    setting: str = ""
    """The colocation field behind the step, if there is one."""


class Waterfall(Struct, frozen=True):
    resource: str
    steps: list[WaterfallStep]
    """From capacity down to the figure. The changes add up exactly."""
    binding: str
    """A sentence that names the term which decides the figure."""


class EffectiveSetting(Struct, frozen=True):
    kind: str
    name: str
    """A field, or a path such as ``resourceAmplificationRatio.cpu``."""
    value: Any
    layer: str


class ResourceAmplification(Struct, frozen=True):
    """Cpu or memory, from the policy to the Node. A ratio of None is not set."""

    resource: str
    configured: float | None
    expected: float | None
    """The ratio that the annotation settles at. For cpu it includes normalization."""
    annotated: float | None
    effective: float | None
    """The Node's allocatable over its raw allocatable."""
    raw: int
    allocatable: int
    """As the Node has it now."""


class UnmatchedPod(Struct, frozen=True):
    pod: str
    amounts: CpuAndMemory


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
    cpu_ratio_product: str
    """Such as ``Normalization 1.50 × amplification 1.20 = 1.80.`` Empty unless the product is above 1."""
    stale_metrics_cost: list[StaleMetricsCost]
    """Empty unless the node is degraded and has usable metrics from earlier."""
    webhook: bool
    without_metrics: list[UnmatchedPod]
    """Prod and mid pods that have no metric, with the requests that stand in for their usage."""
    without_pods: list[UnmatchedPod]
    """Metrics of pods that no longer run here, whose usage still counts."""
    pinned: list[PinnedPod]
    """On an amplified node, the pods with pinned cores."""
    notes: list[str]
    """Failures, ignored settings, and whatever else would surprise a reader."""


def explain_node(
    inputs: NodeInputs,
    policies: Policies,
    setup: KoordinatorConfig,
    now: float,
    pods: Sequence[Pod] = (),
    metric: NodeMetric | None = None,
) -> NodeDerivation:
    """`pods` and `metric` are those that `inputs` was built from. Only the lists of pods need them."""
    result = calculate_node(inputs, policies, setup, now)
    high = sorted(high_priority_pods(pods, metric), key=lambda c: c.key) if result.state == "active" else []
    without_metrics = [UnmatchedPod(c.key, c.request) for c in high if c.usage is None]
    pinned = pinned_pods(inputs.node, pods, result)
    return NodeDerivation(
        result=result,
        waterfalls=_waterfalls(inputs, result, policies.colocation.strategy(inputs.node).values),
        settings=[setting for policy in policies if policy.usable for setting in _settings(inputs, policy)],
        amplification=_amplification(inputs, result, policies),
        cpu_ratio_product=_cpu_ratio_product(inputs, result, policies),
        stale_metrics_cost=_stale_metrics_cost(inputs, result, policies, setup),
        webhook=setup.node_mutating_webhook,
        without_metrics=without_metrics,
        without_pods=[UnmatchedPod(c.key, c.usage) for c in high if c.pod is None and c.usage],
        pinned=pinned,
        notes=_notes(inputs, result, policies, setup, bool(without_metrics), pinned),
    )


def version_note(setup: KoordinatorConfig) -> str:
    """Why an older cluster's mid differs from koordui's; empty from v1.8 on."""
    if setup.release >= (1, 8):
        return ""
    return (
        f"This cluster runs Koordinator {setup.version}, and koordui calculates mid as v1.8 does. Before v1.8 there is "
        "no static mode and the cap leaves out the unallocated share, so the Node's mid may differ."
    )


class _Flow:
    """Builds a waterfall from amounts of plain cpu or memory."""

    def __init__(self, of: Dimension, load: ResourceInputs) -> None:
        self.scale = UNIT // of.unit
        self.level = load.capacity * self.scale
        self.steps = [WaterfallStep("Capacity", self.level, "total")]

    def add(self, label: str, amount: int, setting: str = "") -> None:
        self.level += amount * self.scale
        self.steps.append(WaterfallStep(label, amount * self.scale, "change", setting))

    def reach(self, label: str, amount: int, setting: str = "") -> bool:
        return self.reach_value(label, amount * self.scale, setting)

    def reach_value(self, label: str, value: int, setting: str = "") -> bool:
        """A step to this amount of the waterfall's own resource, if that is a change."""
        change, self.level = value - self.level, value
        if change:
            self.steps.append(WaterfallStep(label, change, "change", setting))
        return bool(change)

    def total(self, label: str) -> None:
        self.steps.append(WaterfallStep(label, self.level, "total"))


def _waterfalls(inputs: NodeInputs, result: NodeValues, settings: PolicySettings) -> list[Waterfall]:
    if result.state != "active":
        return []
    mids, batches = [], []
    for of, load, ratio in ((CPU, inputs.cpu, batch_ratio(result)), (MEMORY, inputs.memory, 1.0)):
        reserved = formulas.reserved(load, result.allocatable.get(of.name, 0))
        mids.append(_mid(of, load, reserved, settings))
        batches.append(_batch(of, load, reserved, settings, ratio))
    return mids + batches


def _held(load: ResourceInputs, held: int, reserved: int) -> str:
    if held > reserved or not held:
        return "Used by the system and host applications"
    return "Reserved by the node's annotation" if held == load.reserved else "Reserved by the kubelet"


def _mid(of: Dimension, load: ResourceInputs, reserved: int, settings: PolicySettings) -> Waterfall:
    terms, flow = formulas.mid(of, load, reserved, settings), _Flow(of, load)
    if terms.static:
        flow.reach(f"Outside the static share of {settings[of.mid_static]}%", terms.uncapped, of.mid_static)
        binding = f"Static mode offers {settings[of.mid_static]}% of capacity."
    else:
        percent = settings["midUnallocatedPercent"]
        flow.add(_held(load, terms.held, reserved), -terms.held)
        flow.add("Requested by prod pods", -load.prod_request)
        flow.reach("Not below zero", terms.unallocated)
        flow.total("Unallocated")
        flow.reach(f"Outside the unallocated share of {percent}%", terms.unallocated_share, "midUnallocatedPercent")
        limited = terms.unused < load.reclaimable
        flow.add("Reclaimable from prod pods" + (", up to what is unused" if limited else ""), terms.reclaimed)
        binding = _mid_binding(load, limited, percent)
    if flow.reach_value(f"Above the cap of {settings[of.mid_cap]}%", terms.value, of.mid_cap):
        binding = f"The cap of {settings[of.mid_cap]}% of capacity binds."
    flow.total("Mid")
    return Waterfall(of.mid, flow.steps, binding)


def _mid_binding(load: ResourceInputs, limited: bool, percent: int) -> str:
    if load.used is None:
        cause = "Nothing is reclaimed, as the node's usage is not fully reported."
    elif limited:
        cause = "What the node leaves unused binds: it is less than prod pods could give up."
    else:
        cause = "koordlet's prediction of what prod pods can give up binds."
    return cause + (f" {percent}% of what is unallocated is added." if percent else "")


def _batch(of: Dimension, load: ResourceInputs, reserved: int, settings: PolicySettings, ratio: float) -> Waterfall:
    terms, flow = formulas.batch(of, load, reserved, settings, ratio), _Flow(of, load)
    flow.add(f"Safety margin of {100 - settings[of.reclaim]}%", -terms.margin, of.reclaim)
    flow.add(_held(load, terms.held, reserved), -terms.held)
    flow.add(_PODS[terms.policy], -terms.pods, of.policy)
    binding = f"The reclaim threshold of {settings[of.reclaim]}% binds: batch is what the system and pods leave of it."
    if flow.reach("Not below zero", terms.uncapped):
        binding = f"The system and pods already take more than the reclaim threshold of {settings[of.reclaim]}%."
    if flow.reach(f"Above the cap of {settings[of.batch_cap]}%", terms.capped, of.batch_cap):
        binding = f"The cap of {settings[of.batch_cap]}% of capacity binds."
    flow.reach_value(f"CPU normalization, × {ratio:.2f}" if ratio > 1 else "Rounded up", terms.origin)
    if flow.reach_value("Taken by other schedulers", terms.value) and not terms.value:
        binding = "Other schedulers have taken all of it."
    flow.total("Batch")
    return Waterfall(of.batch, flow.steps, binding)


def _settings(inputs: NodeInputs, policy: Policy) -> Iterable[EffectiveSetting]:
    strategy = policy.strategy(inputs.node)
    for name in FIELDS[policy.kind]:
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


def _cpu_ratio_product(inputs: NodeInputs, result: NodeValues, policies: Policies) -> str:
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
    inputs: NodeInputs, result: NodeValues, policies: Policies, setup: KoordinatorConfig
) -> list[StaleMetricsCost]:
    if result.state != "degraded" or inputs.updated is None:
        return []
    fresh = calculate_node(inputs, policies, setup, now=inputs.updated)
    if fresh.state != "active":
        return []
    offered, requested = inputs.node.allocatable, inputs.requested
    return [
        StaleMetricsCost(name, fresh.resources[name], offered.get(name, 0), requested.get(name, 0))
        for name in COLOCATED_RESOURCES
    ]


def _notes(
    inputs: NodeInputs,
    result: NodeValues,
    policies: Policies,
    setup: KoordinatorConfig,
    unmeasured: bool,
    pinned: list[PinnedPod],
) -> list[str]:
    notes = [version_note(setup)]
    notes += [f"{part.capitalize()} fails on this node. {reason}" for part, reason in result.failures.items()]
    for policy in policies:
        notes += policy.strategy(inputs.node).ignored
        if policy.error and policy.usable:
            notes.append(
                f"The stored {policy.kind} policy is refused, so its last good version applies. {policy.error}"
            )
    if result.state in ("active", "degraded") and "normalization" not in result.failures:
        notes.append(_normalization_note(inputs, policies.normalization))
    if result.state == "disabled":
        notes.append("With colocation off, nothing is amplified, and GPU and RDMA resources are no longer updated.")
    if result.amplification_text and not setup.node_mutating_webhook:
        notes.append("The Node webhook is off, so the ratio is only an annotation and allocatable stays as it is.")
    if result.state == "active":
        settings = policies.colocation.strategy(inputs.node).values
        raw = ratios.raw_allocatable(inputs)
        if any(
            raw[name] < min(amount, inputs.node.capacity.get(name, 0)) for name, amount in result.allocatable.items()
        ):
            notes.append("Amplified allocatable hides the kubelet's reservation, which can raise mid and batch.")
        if unmeasured and "maxUsageRequest" in (settings[CPU.policy], settings[MEMORY.policy]):
            notes.append("Under maxUsageRequest, koord-manager counts a pod without metrics as zero.")
    return list(filter(None, (*notes, pinning_note(pinned, result))))


def _normalization_note(inputs: NodeInputs, policy: Policy) -> str:
    ratio, source = ratios.normalize(inputs, policy)
    label = inputs.node.labels.get(NORMALIZATION_ENABLED)
    notes = [] if label is None else [f"The label {NORMALIZATION_ENABLED}={label} overrides the policy's switch."]
    if source != "enable":
        notes.append(
            f"The normalization ratio {ratio} comes from {source} ({policy.strategy(inputs.node).layers[source]})."
        )
    return " ".join(notes)
