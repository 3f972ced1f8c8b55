"""The DeviceShare plug-in: what is allocated of a node's GPU, RDMA and FPGA cards, and which of them a pod gets.

The plug-in knows only what the pods' ``device-allocated`` annotations say. A pod without one, such as a GPU pod that
kube-scheduler placed, takes no card here, and counts only against the node's allocatable resources.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from koordui.core import gojson
from koordui.core.grouping import grouped
from koordui.core.kinds import ApiStruct
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.quantity import UNIT, whole
from koordui.core.resources import Quantities, Resources, format_resources, parse_resources, with_current_names
from koordui.core.scheduler_profiles import DeviceShareArgs, SchedulerProfile, ScoringStrategy, VendorAndModel
from noderesources.engine.records import GPU_MODEL, GPU_VENDOR, PARTITION_POLICY, Device
from noderesources.engine.scheduling import gpu_topology
from noderesources.engine.scheduling.device_requests import (
    CARD_RESOURCES,
    ISOLATION_PROVIDER,
    CardAmounts,
    CardRequest,
    DeviceRequest,
    PartitionSpec,
)
from noderesources.engine.scheduling.gpu_topology import GpuPartition

DEVICE_ALLOCATED = "scheduling.koordinator.sh/device-allocated"


class CardShare(Struct, frozen=True, gc=False, array_like=True):
    type: str
    minor: int
    amounts: CardAmounts

    @property
    def resources(self) -> Resources:
        pairs = zip(CARD_RESOURCES[self.type], self.amounts, strict=True)
        return {name: amount * UNIT for name, amount in pairs if amount}


class DeviceAllocation(Struct, frozen=True, gc=False, array_like=True):
    """What one pod or Reservation holds of a node's cards."""

    shares: tuple[CardShare, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.shares)

    def annotation(self) -> str:
        """The value of `DEVICE_ALLOCATED`."""
        entries = (
            (share.type, {"minor": share.minor, "resources": format_resources(share.resources)})
            for share in self.shares
        )
        return json.dumps(grouped(entries), separators=(",", ":"))

    def without(self, other: "DeviceAllocation") -> "DeviceAllocation":
        """What is left of a Reservation's cards after a pod has taken `other`."""
        left = (replace(share, amounts=_changed(share.amounts, share, other.shares, -1)) for share in self.shares)
        return DeviceAllocation(tuple(share for share in left if any(share.amounts)))


class Card(Struct, frozen=True, gc=False, array_like=True):
    type: str
    minor: int
    total: CardAmounts
    """All zero for an unhealthy card."""
    used: CardAmounts
    place: tuple[int, int] | None = None
    """Its NUMA node, and the rank of its PCIe switch among the node's."""

    @property
    def healthy(self) -> bool:
        return any(self.total)


class NodeDevices(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """It holds no name or id, so nodes whose cards are in the same state are equal."""

    cards: tuple[Card, ...] = ()
    """In the order of their types and minors."""
    model: VendorAndModel = VendorAndModel()
    isolation_provider: str = ""
    partitions: tuple[GpuPartition, ...] = ()
    honors_partitions: bool = False

    def plus(self, allocation: DeviceAllocation) -> "NodeDevices":
        return self._with(allocation.shares, 1)

    def minus(self, allocation: DeviceAllocation) -> "NodeDevices":
        return self._with(allocation.shares, -1)

    def emptied(self) -> "NodeDevices":
        return replace(self, cards=tuple(replace(card, used=(0,) * len(card.used)) for card in self.cards))

    def used_percent(self) -> tuple[int | None, ...]:
        """For each GPU card, the larger of the allocated parts of its cores and its memory. None if it is unhealthy."""
        return tuple(_used_percent(card.total, card.used) for card in self.cards if card.type == "gpu")

    @property
    def free_cards(self) -> int:
        """The healthy GPU cards of which nothing is allocated."""
        return sum(card.type == "gpu" and card.healthy and not any(card.used) for card in self.cards)

    def _with(self, shares: Sequence[CardShare], sign: int) -> "NodeDevices":
        if not shares:
            return self
        by_minor = grouped((share.minor, share) for share in shares)
        cards = [
            replace(card, used=_changed(card.used, card, by_minor[card.minor], sign))
            if card.minor in by_minor
            else card
            for card in self.cards
        ]
        return replace(self, cards=tuple(cards))


def _changed(amounts: CardAmounts, card: Card | CardShare, shares: Iterable[CardShare], sign: int) -> CardAmounts:
    for share in shares:
        if share.minor == card.minor and share.type == card.type:
            amounts = tuple([max(old + sign * new, 0) for old, new in zip(amounts, share.amounts, strict=True)])
    return amounts


@lru_cache(maxsize=4096)
def _used_percent(total: CardAmounts, used: CardAmounts) -> int | None:
    percents = (min(-(-100 * taken // size), 100) for size, taken in zip(total, used, strict=True) if size)
    return max(percents, default=None)


def _card_amounts(kind: str, resources: Resources) -> CardAmounts:
    resources = with_current_names(resources)
    return tuple(max(whole(resources.get(name, 0)), 0) for name in CARD_RESOURCES[kind])


class _AllocatedCard(ApiStruct):
    minor: int = 0
    resources: Quantities = {}


def allocation_of(annotations: Mapping[str, str]) -> DeviceAllocation:
    """What the scheduler gave a pod or a Reservation. That is nothing if the annotation is absent or malformed."""
    text = annotations.get(DEVICE_ALLOCATED)
    return _read_allocation(text) if text else DeviceAllocation()


@lru_cache(maxsize=16384)
def _read_allocation(text: str) -> DeviceAllocation:
    try:
        return DeviceAllocation(
            tuple(
                CardShare(kind, card.minor, _card_amounts(kind, parse_resources(card.resources)))
                for kind, cards in gojson.decode(text, dict[str, list[_AllocatedCard]]).items()
                if kind in CARD_RESOURCES
                for card in cards
            )
        )
    except ValueError:
        return DeviceAllocation()


def node_devices(device: Device | None, pods: Iterable[Pod], node: Node) -> NodeDevices | None:
    """`pods` are bound to the node and unfinished. None if the plug-in does not know the node, and lets pods by."""
    shares = tuple(share for pod in pods for share in allocation_of(pod.annotations).shares)
    if device is None:
        return NodeDevices() if shares else None
    listed = {(card.type, card.minor or 0): card for card in device.cards if card.type in CARD_RESOURCES}
    switches = sorted({card.pcie for card in listed.values()})
    cards = tuple(
        Card(
            type=kind,
            minor=minor,
            total=_card_amounts(kind, card.resources if card.health else {}),
            used=_card_amounts(kind, {}),
            place=None if card.numa is None else (card.numa, switches.index(card.pcie)),
        )
        for (kind, minor), card in sorted(listed.items())
    )
    model = VendorAndModel(node.labels.get(GPU_VENDOR, ""), node.labels.get(GPU_MODEL, ""))
    partitions, honors_partitions = gpu_topology.read_partitions(device.partitions), device.honors_partitions
    if partitions is None:
        is_hopper = model.vendor in ("", "nvidia") and model.model in gpu_topology.HOPPER_MODELS
        partitions = gpu_topology.HOPPER_PARTITIONS if is_hopper else ()
        honors_partitions = node.labels.get(PARTITION_POLICY) == "Honor"
    devices = NodeDevices(cards, model, node.labels.get(ISOLATION_PROVIDER, ""), partitions, honors_partitions)
    return devices.plus(DeviceAllocation(shares))


def can_allocate(devices: NodeDevices | None, request: DeviceRequest, profile: SchedulerProfile) -> bool:
    """The plug-in's Filter: whether `allocate` succeeds. It is quicker, because it seldom has to choose the cards."""
    if request.error or devices is None:
        return not request.error
    for wanted in request.cards:
        room = sum(
            [_has_room(card.total, card.used, wanted.amounts) for card in devices.cards if card.type == wanted.type]
        )
        if room < wanted.count or (wanted.shared and not _can_share(devices, request, profile.device_share)):
            return False
    if request.scope or request.partition or devices.honors_partitions:
        return allocate(devices, request, profile) is not None
    return True


def allocate(
    devices: NodeDevices | None,
    request: DeviceRequest,
    profile: SchedulerProfile,
    reserved: DeviceAllocation | None = None,
    restricted: bool = False,
) -> DeviceAllocation | None:
    """The cards that the pod would get, or None if it does not fit. On a node without a Device it needs none.

    `reserved` is what is left of a Reservation that the pod may use, which must count as free in `devices`.
    The pod prefers those cards, and can have no others if the Reservation is `restricted`.
    """
    if request.error or devices is None:
        return None if request.error else DeviceAllocation()
    if reserved and restricted:
        devices = _restricted_to(devices, reserved)
    return _allocate(devices, request, profile.device_share, reserved or None)


@lru_cache(maxsize=16384)
def _allocate(
    devices: NodeDevices, request: DeviceRequest, args: DeviceShareArgs, reserved: DeviceAllocation | None
) -> DeviceAllocation | None:
    shares = []
    for wanted in request.cards:
        cards = {card.minor: card for card in devices.cards if card.type == wanted.type}
        with_room = [card for card in cards.values() if _has_room(card.total, card.used, wanted.amounts)]
        if len(with_room) < wanted.count or (wanted.shared and not _can_share(devices, request, args)):
            return None
        minors = _pick_gpus(devices, cards, with_room, wanted, request, args) if wanted.type == "gpu" else None
        if minors is None:
            preferred = {share.minor for share in reserved.shares if share.type == wanted.type} if reserved else ()
            scores = {card.minor: _score(args.scoring_strategy, wanted, card.total, _free(card)) for card in with_room}
            minors = sorted(scores, key=lambda minor: (minor not in preferred, -scores[minor]))[: wanted.count]
        if not minors:
            return None
        shares += [CardShare(wanted.type, minor, _with_both_memories(wanted, cards[minor])) for minor in minors]
    return DeviceAllocation(tuple(shares))


def _pick_gpus(
    devices: NodeDevices,
    cards: Mapping[int, Card],
    with_room: list[Card],
    wanted: CardRequest,
    request: DeviceRequest,
    args: DeviceShareArgs,
) -> Sequence[int] | None:
    """The minors that the partitions or the topology choose. Empty if they refuse the pod, None if neither applies."""
    in_use = {minor for minor, card in cards.items() if card.healthy and any(card.used)}
    must_be_partition = request.partition is not None or devices.honors_partitions
    if not wanted.shared and (devices.partitions or must_be_partition):
        idle, spec = {card.minor for card in with_room} - in_use, request.partition or PartitionSpec()
        minors = gpu_topology.pick_partition(devices.partitions, wanted.count, idle, in_use, spec)
        if minors or must_be_partition:
            return minors
    places = {minor: card.place for minor, card in cards.items() if card.place}
    if len(places) < len(cards) or (wanted.shared and wanted.count > 1):
        return () if request.scope else None
    # On this path the scheduler passes a card's free and total amounts to its scorer the wrong way round.
    scores = {
        card.minor: _score(args.scoring_strategy, wanted, _free(card), card.total) if wanted.shared else 0
        for card in with_room
    }
    return gpu_topology.pick_by_topology(places, wanted.count, scores, in_use, request.scope)


def device_score(devices: NodeDevices | None, request: DeviceRequest, profile: SchedulerProfile) -> int:
    """The plug-in's score for a node, before the scheduler scales the highest one to 100."""
    return _node_score(devices, request, profile.device_share.scoring_strategy) if devices else 0


@lru_cache(maxsize=16384)
def _node_score(devices: NodeDevices, request: DeviceRequest, strategy: ScoringStrategy) -> int:
    score = 0
    for wanted in request.cards:
        if cards := [card for card in devices.cards if card.type == wanted.type]:
            total = tuple(map(sum, zip(*[card.total for card in cards], strict=True)))
            free = tuple(map(sum, zip(*map(_free, cards), strict=True)))
            score += _score(strategy, wanted, total, free)
    return score


def _can_share(devices: NodeDevices, request: DeviceRequest, args: DeviceShareArgs) -> bool:
    has_provider = request.isolation_provider in ("", devices.isolation_provider)
    return has_provider and devices.model not in args.gpu_share_unsupported_models


@lru_cache(maxsize=16384)
def _has_room(total: CardAmounts, used: CardAmounts, wanted: CardAmounts) -> bool:
    columns = list(zip(total, used, wanted, strict=True))
    # The scheduler does not compare a resource that the card does not list, until a pod holds some of it.
    fits = all(amount <= max(size - taken, 0) or not (size or taken) for size, taken, amount in columns)
    return fits and any(size > taken for size, taken, _ in columns)


def _free(card: Card) -> CardAmounts:
    return _difference(card.total, card.used)


@lru_cache(maxsize=4096)
def _difference(total: CardAmounts, used: CardAmounts) -> CardAmounts:
    return tuple(max(size - taken, 0) for size, taken in zip(total, used, strict=True))


@lru_cache(maxsize=16384)
def _score(strategy: ScoringStrategy, wanted: CardRequest, total: CardAmounts, free: CardAmounts) -> int:
    weights = {resource.name: resource.weight for resource in strategy.resources}
    score = weight_sum = 0
    for name, size, left, amount in zip(CARD_RESOURCES[wanted.type], total, free, wanted.amounts, strict=True):
        if size and name in weights:
            requested = min(size - left + amount, size) if size >= left else size
            score += weights[name] * (
                (requested if strategy.type == "MostAllocated" else size - requested) * 100 // size
            )
            weight_sum += weights[name]
    return score // weight_sum if weight_sum else 0


def _with_both_memories(wanted: CardRequest, card: Card) -> CardAmounts:
    """A pod asks for GPU memory as a ratio or in bytes. The allocation has both, with the other rounded down."""
    if wanted.type != "gpu":
        return wanted.amounts
    (core, ratio, memory), card_memory = wanted.amounts, card.total[2]
    if ratio:
        return core, ratio, ratio * card_memory // 100
    return core, int(memory / card_memory * 100) if card_memory else 0, memory


def _restricted_to(devices: NodeDevices, reserved: DeviceAllocation) -> NodeDevices:
    """Counts everything outside the Reservation as used, on cards of the types that it holds."""
    types, cards = {share.type for share in reserved.shares}, []
    for card in devices.cards:
        outside = _changed(card.total, card, reserved.shares, -1)
        cards.append(replace(card, used=tuple(map(max, card.used, outside))) if card.type in types else card)
    return replace(devices, cards=tuple(cards))
