"""What a pod asks of the DeviceShare plug-in, and the requests that the plug-in refuses for every node."""

from functools import lru_cache
from typing import Any

from msgspec import Struct

from koordui.core import gojson
from koordui.core.kinds import ApiStruct
from koordui.core.pods import Pod
from koordui.core.quantity import UNIT, Quantity, parse_quantity, whole
from koordui.core.resources import GPU, Resources
from koordui.core.units import humanize
from koordui.core.wording import counted, listed
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, NPU_NAMES, PLUGIN_GPU, RDMA

FPGA = "koordinator.sh/fpga"
ISOLATION_PROVIDER = "koordinator.sh/gpu-isolation-provider"
ALLOCATE_HINT = "scheduling.koordinator.sh/device-allocate-hint"
JOINT_ALLOCATE = "scheduling.koordinator.sh/device-joint-allocate"
PARTITION_SPEC = "scheduling.koordinator.sh/gpu-partition-spec"

CARD_RESOURCES = {"gpu": (GPU_CORE, GPU_MEMORY_RATIO, GPU_MEMORY), "rdma": (RDMA,), "fpga": (FPGA,)}
"""What a card of each type is divided in. `CardAmounts` follow this order."""
CardAmounts = tuple[int, ...]
"""Whole units, in which the plug-in divides and rounds: percent, and bytes of GPU memory."""

AMD_GPU = "amd.com/gpu"
_NPU_CORE, _NPU_CPU, _NPU_DVPP = NPU_NAMES
WHOLE_CARDS = (PLUGIN_GPU, AMD_GPU, "dcu.com/gpu")
_GPU_COMBINATIONS = {
    *(frozenset((name,)) for name in (*WHOLE_CARDS, GPU)),
    *(
        frozenset((memory, *others))
        for memory in (GPU_MEMORY, GPU_MEMORY_RATIO)
        for others in ((), (GPU_CORE,), (GPU_SHARED,), (GPU_SHARED, GPU_CORE))
    ),
    frozenset((_NPU_CORE, GPU_MEMORY_RATIO)),
    frozenset((GPU_SHARED, _NPU_CORE, _NPU_CPU, GPU_MEMORY)),
    frozenset((GPU_SHARED, _NPU_CORE, _NPU_CPU, _NPU_DVPP, GPU_MEMORY)),
}
DEVICE_RESOURCES = frozenset((RDMA, FPGA)).union(*_GPU_COMBINATIONS)


class CardRequest(Struct, frozen=True, gc=False):
    type: str
    count: int
    amounts: CardAmounts
    """What the pod needs free on each card. A GPU request has either a memory ratio or an amount of memory."""

    @property
    def shared(self) -> bool:
        """Whether the scheduler counts this as a share of a GPU card. Only the memory decides that."""
        return self.type == "gpu" and self.amounts[1] < 100


class PartitionSpec(Struct, frozen=True, gc=False):
    restricted: bool = False
    bandwidth: int = 0


class DeviceRequest(Struct, frozen=True, cache_hash=True):
    cards: tuple[CardRequest, ...] = ()
    error: str = ""
    """Why the plug-in refuses the pod for every node, as a sentence."""
    unchecked: tuple[str, ...] = ()
    scope: str = ""
    """The ``requiredTopologyScope`` that all its GPU cards must lie in, such as ``PCIe`` or ``NUMANode``."""
    partition: PartitionSpec | None = None
    """Set if its GPU cards must form one of the node's partitions."""
    isolation_provider: str = ""

    @property
    def gpus(self) -> CardRequest | None:
        return next((cards for cards in self.cards if cards.type == "gpu"), None)


class _DeviceHint(ApiStruct):
    selector: dict[str, Any] | None = None
    vf_selector: dict[str, Any] | None = None
    allocate_strategy: str = ""
    required_topology_scope: str = ""


class _JointAllocate(ApiStruct):
    device_types: list[str] = []


class _PartitionSpec(ApiStruct):
    allocate_policy: str = ""
    ring_bus_bandwidth: Quantity = 0


def device_request(pod: Pod, requested: Resources | None = None) -> DeviceRequest | None:
    """None if the pod needs no device. `requested` replaces the pod's own request."""
    requested = pod.request.with_overhead if requested is None else requested
    if DEVICE_RESOURCES.isdisjoint(requested):
        return None
    amounts = {name: whole(amount) for name, amount in requested.items() if name in DEVICE_RESOURCES and amount > 0}
    if not amounts:
        return None
    texts = map(pod.annotations.get, (ALLOCATE_HINT, JOINT_ALLOCATE, PARTITION_SPEC))
    return _request(tuple(sorted(amounts.items())), pod.labels.get(ISOLATION_PROVIDER, ""), *texts)


@lru_cache(maxsize=4096)
def _request(
    pairs: tuple[tuple[str, int], ...], provider: str, hint_text: str | None, joint_text: str | None, spec: str | None
) -> DeviceRequest:
    amounts = dict(pairs)
    if error := _refusal(amounts):
        return DeviceRequest(error=error)
    others = [
        _percent_request(kind, amounts.pop(name)) for kind, name in (("rdma", RDMA), ("fpga", FPGA)) if name in amounts
    ]
    gpus = _gpu_request(amounts) if amounts else None
    cards = (gpus, *others) if gpus else tuple(others)
    annotation = ALLOCATE_HINT
    try:
        hints = {} if hint_text is None else gojson.decode(hint_text, dict[str, _DeviceHint])
        annotation = JOINT_ALLOCATE
        joint = [] if joint_text is None else gojson.decode(joint_text, _JointAllocate).device_types
        annotation = PARTITION_SPEC
        partition = _partition_spec(spec) if gpus and spec is not None else None
    except ValueError:
        return DeviceRequest(error=f"The pod's annotation {annotation} is malformed.")
    gpu_hint = hints.get("gpu", _DeviceHint()) if gpus else _DeviceHint()
    is_shared = gpus is not None and gpus.shared
    depends_on = {
        "device selectors": gpu_hint.selector is not None or gpu_hint.vf_selector is not None,
        "npu templates": is_shared and _NPU_CORE in amounts,
        # One node without the provider fails the whole scheduling cycle, if the scheduler happens to look at it.
        "gpu isolation provider": is_shared and bool(provider),
        **{
            other.type: hints.get(other.type, _DeviceHint()) != _DeviceHint() or other.type in joint for other in others
        },
    }
    return DeviceRequest(
        cards=cards,
        unchecked=tuple(word for word, applies in depends_on.items() if applies),
        scope=gpu_hint.required_topology_scope,
        partition=partition,
        isolation_provider=provider if is_shared else "",
    )


def _partition_spec(text: str) -> PartitionSpec:
    spec = gojson.decode(text, _PartitionSpec)
    return PartitionSpec(spec.allocate_policy == "Restricted", whole(parse_quantity(spec.ring_bus_bandwidth)))


def _refusal(amounts: dict[str, int]) -> str:
    gpu_names = frozenset(amounts.keys() - {RDMA, FPGA})
    if gpu_names and gpu_names not in _GPU_COMBINATIONS:
        asked = f"{listed(sorted(gpu_names))} {'together' if len(gpu_names) > 1 else 'alone'}"
        return (
            f"The scheduler does not accept {asked}. Ask for whole cards with {PLUGIN_GPU}, or for a share with "
            f"{GPU_CORE} and either {GPU_MEMORY_RATIO} or {GPU_MEMORY}."
        )
    count = amounts.get(GPU_SHARED, 0)
    if count and _NPU_CORE in amounts and (count > 1 or amounts.get(_NPU_DVPP, 0) > 100):
        return f"A pod can share only one NPU card: {GPU_SHARED} must be 1, and {_NPU_DVPP} at most 100."
    for name in (GPU, GPU_CORE, GPU_MEMORY_RATIO, RDMA, FPGA):
        percent = amounts.get(name, 0)
        if count and name in gpu_names:
            if percent % count or percent > 100 * count:
                return (
                    f"The pod asks for {percent:,} of {name} on {counted(count, 'card')} ({GPU_SHARED}). "
                    "That must divide evenly, into at most 100 for each card."
                )
        elif percent > 100 and percent % 100:
            return f"The pod asks for {percent:,} of {name}. Above 100, that must be a multiple of 100."
    return ""


def _percent_request(kind: str, percent: int) -> CardRequest:
    return CardRequest(kind, max(percent // 100, 1), (min(percent, 100),))


def _gpu_request(amounts: dict[str, int]) -> CardRequest:
    percent = amounts.get(GPU) or 100 * sum(amounts.get(name, 0) for name in WHOLE_CARDS)
    core, ratio = amounts.get(GPU_CORE, percent), amounts.get(GPU_MEMORY_RATIO, percent)
    count = amounts.get(GPU_SHARED) or max(ratio // 100, 1)
    return CardRequest("gpu", count, (core // count, ratio // count, amounts.get(GPU_MEMORY, 0) // count))


def describe(request: DeviceRequest) -> str:
    """What a node must have, such as ``8 free GPU cards`` or ``a GPU card with 50% of its cores and 40 GiB free``."""
    return " and ".join(_describe_cards(cards, request) for cards in request.cards) or "the devices that it asks for"


def _describe_cards(cards: CardRequest, request: DeviceRequest) -> str:
    noun = f"{cards.type.upper()} card"
    if set(cards.amounts[:2]) == {100}:
        text = f"a free {noun}" if cards.count == 1 else counted(cards.count, f"free {noun}")
    else:
        subject, whose = (f"a {noun}", "its") if cards.count == 1 else (counted(cards.count, noun), "their")
        if cards.type != "gpu":
            return f"one {noun} with {cards.amounts[0]}% free"
        core, ratio, memory = cards.amounts
        parts = [f"{core}% of {whose} cores"] if core else []
        parts.append(f"{ratio}% of {whose} memory" if ratio else humanize(memory * UNIT, GPU_MEMORY))
        text = f"{subject} with {' and '.join(parts)} free"
    if cards.type != "gpu":
        return text
    places = {"PCIe": " on one PCIe switch", "NUMANode": " in one NUMA node"}
    return (
        text + places.get(request.scope, "") + (" in one partition" if request.partition and not cards.shared else "")
    )
