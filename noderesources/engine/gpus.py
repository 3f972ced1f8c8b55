"""The GPUs of one node: each card, the pods that use it, and where the Node and the Device disagree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from koordui.core.capabilities import Release
from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.quantity import UNIT
from koordui.core.resources import Resources, total
from koordui.core.units import humanize
from koordui.core.wording import counted, listed
from noderesources.engine.cards import cards_of, cards_of_pod
from noderesources.engine.inputs import NodeInputs, active_pods
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_SHARED, PLUGIN_GPU, WHOLE_CARD, gpu_names
from noderesources.engine.records import GPU_DRIVER, GPU_MODEL, GPU_VENDOR, Device
from noderesources.engine.scheduling.devices import allocation_of
from noderesources.engine.scheduling.reservations import Hold


class GpuCard(Struct, frozen=True):
    minor: int | None
    id: str
    healthy: bool
    memory: int
    core: int
    """An amount of ``koordinator.sh/gpu-core``: 100 is a whole card."""
    allocated_memory: int
    allocated_core: int
    pods: dict[str, Resources]
    """Each pod's share of the card, by ``namespace/name``."""
    reason: str = ""
    """This and `message` say why the card is unhealthy, in the Device's words."""
    message: str = ""
    reservations: list[str] = []
    """The Reservations that hold a part of the card which no pod has taken."""

    @property
    def cause(self) -> str:
        return ": ".join(filter(None, (self.reason, self.message)))


class GpuInventory(Struct, frozen=True):
    vendor: str
    model: str
    driver: str
    cards: list[GpuCard]
    disagreements: list[Problem]
    allocated: float = 0
    """The cards that pods hold, under any resource name. Not every such pod says which cards it has."""
    reserved: float = 0
    """The cards that Reservations hold and no pod has taken."""


def gpu_inventory(
    inputs: NodeInputs, device: Device | None, release: Release, pods: Iterable[Pod] = (), holds: Sequence[Hold] = ()
) -> GpuInventory:
    """`pods` are those bound to the node. A node without GPUs has no cards and no disagreements."""
    active = active_pods(pods)
    pods_by_card = _pods_by_card(active)
    reservations_by_card = grouped(
        (share.minor, hold.reservation.name)
        for hold in holds
        for share in (hold.devices.shares if hold.devices else ())
        if share.type == "gpu"
    )
    cards = []
    for card in device.cards if device else ():
        if card.type == "gpu":
            shares = pods_by_card.pop(card.minor, {})
            amounts = *_amounts(card.resources), *_amounts(total(shares.values()))
            reservations = reservations_by_card.get(card.minor or 0, [])
            cards.append(
                GpuCard(card.minor, card.id, card.health, *amounts, shares, card.reason, card.message, reservations)
            )
    cards.sort(key=lambda card: card.minor or 0)
    labels = inputs.node.labels | (device.labels if device else {})
    found = [*_node_disagreements(inputs, device, release), *_card_disagreements(cards, pods_by_card)]
    return GpuInventory(
        vendor=labels.get(GPU_VENDOR, ""),
        model=labels.get(GPU_MODEL, ""),
        driver=labels.get(GPU_DRIVER, ""),
        cards=cards,
        disagreements=[Problem(code, inputs.node.name, field, message) for code, field, message in found],
        allocated=sum(cards_of_pod(pod, pod.request.with_overhead) for pod in active) / UNIT,
        reserved=sum(map(_cards_left, holds)) / UNIT,
    )


def _cards_left(hold: Hold) -> int:
    """A Reservation and its pods can ask under different resource names, so its allocated cards count if it has any."""
    if hold.devices is None:
        return cards_of({name: amount for name, amount in hold.left.items() if amount > 0})
    return sum(cards_of(share.resources) for share in hold.devices.shares)


def health_note(card: GpuCard) -> str:
    name = "A GPU card" if card.minor is None else f"GPU card {card.minor}"
    return (
        f"{name} is unhealthy ({card.cause})." if card.cause else f"{name} is unhealthy. Its Device does not say why."
    )


def _amounts(resources: Resources) -> tuple[int, int]:
    return resources.get(GPU_MEMORY, 0), resources.get(GPU_CORE, 0)


def _pods_by_card(pods: Iterable[Pod]) -> dict[int | None, dict[str, Resources]]:
    pods_by_card: dict[int | None, dict[str, Resources]] = defaultdict(dict)
    for pod in sorted(pods, key=lambda pod: pod.key):
        for share in allocation_of(pod.annotations).shares:
            if share.type == "gpu":
                shares = pods_by_card[share.minor]
                shares[pod.key] = total((shares.get(pod.key, {}), share.resources))
    return pods_by_card


def _node_disagreements(inputs: NodeInputs, device: Device | None, release: Release) -> Iterator[tuple[str, str, str]]:
    node = inputs.node
    reported = inputs.gpu_resources_in(release)
    if GPU_SHARED in node.allocatable:
        reported.setdefault(GPU_SHARED, inputs.gpus * WHOLE_CARD)
    source = "its Device's healthy cards add up to" if device else "without a Device it should offer"
    for name in gpu_names(release):
        if (offered := node.allocatable.get(name, 0)) != (expected := reported.get(name, 0)):
            message = f"The Node offers {humanize(offered, name)} of {name}, but {source} {humanize(expected, name)}."
            yield "gpu_resource_differs", name, message
    if device and (plugin := node.allocatable.get(PLUGIN_GPU, inputs.gpus * UNIT)) != inputs.gpus * UNIT:
        message = (
            f"The device plugin offers {humanize(plugin, PLUGIN_GPU)} of {PLUGIN_GPU}, "
            f"but the Device lists {counted(inputs.gpus, 'healthy card')}."
        )
        yield "gpu_count_differs", PLUGIN_GPU, message
    for key, value in inputs.gpu_labels_in(release).items():
        if (stored := node.labels.get(key)) != value:
            has = "has no such label" if stored is None else f"says {stored!r}"
            yield "gpu_label_differs", key, f"The Device's {key} is {value!r}, but the Node {has}."


def _card_disagreements(
    cards: list[GpuCard], missing: dict[int | None, dict[str, Resources]]
) -> Iterator[tuple[str, str, str]]:
    for card in cards:
        if card.pods and not card.healthy:
            message = f"Card {card.minor} is unhealthy, but is allocated to {listed(card.pods)}."
            yield "gpu_unhealthy_in_use", "", message
        elif card.allocated_core > card.core or card.allocated_memory > card.memory:
            yield "gpu_overallocated", "", f"More of card {card.minor} is allocated to pods than it has."
    for minor, pods in missing.items():
        yield "gpu_missing", "", f"Card {minor} is allocated to {listed(pods)}, but the Device does not list it."
