"""Why no node takes a pod: how many nodes each filter leaves, and the GPU cards of the nodes that come closest."""

from typing import Literal

from msgspec import Struct

FilterCode = Literal[
    "cordoned", "taint", "selector", "ports", "resources", "reserved", "spread", "pod_affinity", "load", "devices"
]


class FilterResult(Struct, frozen=True, gc=False, omit_defaults=True):
    """One step of the funnel. A node counts only at the first filter that rejects it, as in the scheduler.

    There is one exception. If no node is left, a last ``reserved`` step counts again the nodes that would do if
    Reservations did not hold their room.
    """

    code: FilterCode
    rejected: int
    remaining: int
    label: str
    """What the remaining nodes have in common, to follow their number: ``match the node selector``."""
    message: str = ""
    """Why the others are rejected, in whole sentences. Empty if none is."""
    resources: tuple[str, ...] = ()
    """The resources that the rejected nodes lack."""
    main: bool = False
    """Whether it is the main cause. If no step is, the last one that rejects nodes is."""


class NodeCards(Struct, frozen=True, gc=False, omit_defaults=True):
    node: str
    used: tuple[int | None, ...]
    """For each GPU card, the percentage that is allocated, or None if the card is unhealthy."""


class NodeDiagnosis(Struct, frozen=True, gc=False, omit_defaults=True):
    nodes: int
    """How many nodes the cluster has."""
    filters: list[FilterResult] = []
    """The filters that the pod is subject to, in the scheduler's order."""
    cards: list[NodeCards] = []
    """For a pod that requests GPUs, the nodes that it may use with the most free cards. The list is cut short."""
    never_fits: bool = False
    """Whether the pod is too large for every node that it selects, even if those were empty and open to it."""
    never_passes_load: bool = False
    """Whether that is only because its own estimated usage is above the usage thresholds."""
