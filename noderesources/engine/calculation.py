"""Calculates the values that koord-manager gives one node."""

from typing import Literal

from msgspec import Struct

from koordui.core.capabilities import Capability, Release
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY, Resources, format_resources
from koordui.core.wording import counted
from noderesources.engine import formulas, names, ratios
from noderesources.engine.formulas import CPU, MEMORY
from noderesources.engine.go_arithmetic import INT64, wrap_int64
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import AMPLIFICATION_RATIO, NORMALIZATION_RATIO, WHOLE_CARD
from noderesources.engine.policies import Policies, PolicySettings
from noderesources.engine.records import CpuAndMemory, cpu_and_memory

NodeState = Literal["active", "degraded", "disabled", "untouched"]


class NodeValues(Struct, gc=False, omit_defaults=True):
    state: NodeState
    """Mid and batch are calculated only for an ``active`` node. An ``untouched`` Node is not written at all."""
    reason: str = ""
    """Why the node is not active."""
    resources: Resources = {}
    """Mid, batch, GPU and RDMA. A zero is written to the Node, while a missing name is removed from it."""
    kept: tuple[str, ...] = ()
    """The resources that are not calculated, but left as the Node has them."""
    allocatable: Resources = {}
    """Cpu and memory."""
    amplification_text: str | None = None
    """The text of the ratio annotation, or None if the Node should not have one."""
    normalization_text: str | None = None
    origin: CpuAndMemory = (0, 0)
    """Batch cpu and memory before third-party allocations."""
    degrades_at: float | None = None
    """The time after which the node's metrics are too old, unless new ones arrive."""
    failures: dict[str, str] = {}
    """Why a ratio cannot be calculated, under the key ``normalization`` or ``amplification``."""
    labels: dict[str, str] = {}
    """The GPU labels that are copied from the Device."""

    @property
    def amplification(self) -> ratios.Ratios:
        return dict(ratios.read_ratios(self.amplification_text))

    @property
    def offered(self) -> Resources:
        """`resources` and `allocatable` together."""
        return self.resources | self.allocatable

    def as_json(self) -> dict[str, object]:
        """The node as ``koordui evaluate`` and REST give it."""
        return {
            "resources": format_resources(self.resources),
            "amplification": self.amplification,
            "allocatable": format_resources(self.allocatable),
        }


def calculate_node(inputs: NodeInputs, policies: Policies, config: KoordinatorConfig, now: float) -> NodeValues:
    """The node's values once koord-manager has nothing more to change. `now` is in seconds since the epoch.

    `policies` must have been read for the release `config.manager`.

    koord-manager needs up to three passes, because each reads what the last one stored: normalization affects
    amplification, which affects allocatable, which affects mid and batch. One pass in that order gives the same values.
    """
    node = inputs.node
    release = config.manager
    webhook = config.node_mutating_webhook and not ratios.webhook_skips(inputs, release)
    if not policies.colocation.usable:
        return _untouched(inputs, webhook, f"koord-manager refuses the colocation policy. {policies.colocation.error}")
    if not node.capacity or not node.allocatable:
        return _untouched(inputs, webhook, "The Node has no capacity or no allocatable.")
    strategy = policies.colocation.strategy(node)
    result = NodeValues("active", normalization_text=node.annotations.get(NORMALIZATION_RATIO))
    if not strategy.values["enable"]:
        result.state, result.reason = "disabled", f"Colocation is off {strategy.source('enable')}."
        result.allocatable = _allocatable(inputs, webhook, None)
        _keep(result, inputs, names.DEVICE_NAMES)
        return result
    _add_ratios(result, inputs, policies)
    result.allocatable = _allocatable(inputs, webhook, result.amplification_text)
    obstacle = _add_mid_and_batch(result, inputs, strategy.values, release, now) or _add_devices(result, inputs, config)
    if obstacle:
        return _untouched(inputs, webhook, obstacle, result.degrades_at)
    return result


def stored_values(inputs: NodeInputs) -> NodeValues:
    """The values that the Node has now."""
    return _untouched(inputs, False, "")


def batch_ratio(result: NodeValues) -> float:
    """What batch cpu is multiplied by. If normalization fails, the old ratio on the Node is not used."""
    return 1.0 if "normalization" in result.failures else float(result.normalization_text or 1)


def metrics_deadline(inputs: NodeInputs, settings: PolicySettings) -> float | None:
    """The time after which the node's metrics are too old under these colocation settings. None if it has none."""
    if inputs.updated is None:
        return None
    minutes: int = settings["degradeTimeMinutes"]
    return inputs.updated + wrap_int64(minutes * 60 * 10**9) / 10**9


def _allocatable(inputs: NodeInputs, webhook: bool, annotation: str | None) -> Resources:
    if webhook:
        return ratios.amplified(inputs, ratios.read_ratios(annotation))
    stored = inputs.node.allocatable
    return {name: stored[name] for name in ("cpu", "memory") if name in stored}


def _keep(result: NodeValues, inputs: NodeInputs, resources: tuple[str, ...]) -> None:
    stored, capacity = inputs.node.allocatable, inputs.node.capacity
    kept = [name for name in resources if (name in stored or name in capacity) and name not in result.resources]
    result.resources |= {name: stored[name] for name in kept if name in stored}
    result.kept += tuple(kept)


def _untouched(inputs: NodeInputs, webhook: bool, reason: str, degrades_at: float | None = None) -> NodeValues:
    annotations = inputs.node.annotations
    result = NodeValues(
        "untouched",
        reason,
        allocatable=_allocatable(inputs, webhook, annotations.get(AMPLIFICATION_RATIO)),
        amplification_text=annotations.get(AMPLIFICATION_RATIO),
        normalization_text=annotations.get(NORMALIZATION_RATIO),
        degrades_at=degrades_at,
    )
    _keep(result, inputs, names.MANAGED_RESOURCES)
    return result


def _add_ratios(result: NodeValues, inputs: NodeInputs, policies: Policies) -> None:
    try:
        result.normalization_text = ratios.normalize(inputs, policies.normalization)[0]
    except ratios.RatioError as error:
        result.failures["normalization"] = str(error)
    try:
        result.amplification_text = ratios.amplify(inputs, policies.amplification, result.normalization_text)
    except ratios.RatioError as error:
        result.failures["amplification"] = str(error)


def _add_mid_and_batch(
    result: NodeValues, inputs: NodeInputs, settings: PolicySettings, release: Release, now: float
) -> str:
    """Returns the reason why the Node cannot be written, or an empty string."""
    if (deadline := metrics_deadline(inputs, settings)) is None:
        result.state = "degraded"
        result.reason = "koordlet has not reported yet." if inputs.has_metric else "The node has no NodeMetric."
        return ""
    if now > deadline:
        result.state = "degraded"
        result.reason = f"Its metrics are more than {counted(settings['degradeTimeMinutes'], 'minute')} old."
        return ""
    result.degrades_at = deadline
    if not inputs.has_usage:
        return "Its NodeMetric has an update time but no node usage, which koord-manager cannot handle."
    cpu, memory = inputs.amounts_in(release)
    allocatable_cpu, allocatable_memory = cpu_and_memory(result.allocatable)
    batch_cpu = formulas.batch(CPU, cpu, formulas.reserved(cpu, allocatable_cpu), settings, batch_ratio(result))
    batch_memory = formulas.batch(MEMORY, memory, formulas.reserved(memory, allocatable_memory), settings)
    result.origin = batch_cpu.origin, batch_memory.origin
    if not inputs.lacks_reclaimable or release.has(Capability.MID_WITHOUT_RECLAIMABLE):
        result.resources[MID_CPU] = formulas.mid(CPU, cpu, allocatable_cpu, settings, release).value
        result.resources[MID_MEMORY] = formulas.mid(MEMORY, memory, allocatable_memory, settings, release).value
    result.resources |= {BATCH_CPU: batch_cpu.value, BATCH_MEMORY: batch_memory.value}
    for name, amount in result.resources.items():
        if not 0 <= amount < INT64 * UNIT:
            return f"Its settings make {name} negative or too large, so the API server refuses the write."
    return ""


def _add_devices(result: NodeValues, inputs: NodeInputs, config: KoordinatorConfig) -> str:
    """Returns the reason why the Node cannot be written, or an empty string."""
    release = config.manager
    if not release.has(Capability.RDMA_RESOURCE):
        _keep(result, inputs, (names.RDMA,))
    elif inputs.rdma:
        result.resources[names.RDMA] = inputs.rdma * WHOLE_CARD
    if not inputs.updates_gpus_in(release):
        _keep(result, inputs, () if release.has(Capability.GPU_VENDORS) else names.NPU_NAMES)
        return ""
    result.labels = inputs.gpu_labels_in(release)
    if result.labels and not inputs.node.labels:
        return "The Node has no labels at all, so koord-manager fails when it adds the GPU labels."
    result.resources |= inputs.gpu_resources_in(release)
    if config.offers_gpu_shared:
        result.resources[names.GPU_SHARED] = inputs.gpus * WHOLE_CARD
    _keep(result, inputs, names.GPU_NAMES)
    return ""
