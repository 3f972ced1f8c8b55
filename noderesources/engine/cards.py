"""How many GPU cards a request takes, whatever resource name it asks with. One card is `UNIT`."""

from koordui.core.pods import Pod
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, RENAMES, Resources, with_current_names
from koordui.core.units import humanize
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from noderesources.engine.scheduling.device_requests import WHOLE_CARDS
from noderesources.engine.scheduling.devices import allocation_of

PER_CARD = 100
_PERCENT_NAMES = (GPU, GPU_CORE, GPU_MEMORY_RATIO)
_CURRENT_NAMES = frozenset((*WHOLE_CARDS, *_PERCENT_NAMES, GPU_MEMORY))
CARD_NAMES = _CURRENT_NAMES | {old for old, new in RENAMES.items() if new in _CURRENT_NAMES}
"""A request holds cards only if it has one of these resources."""
GPU_ALIASES = CARD_NAMES | {GPU_SHARED}
"""All the resources with which pods ask for cards."""
CARDS = "gpu"
"""Stands for all the `GPU_ALIASES`, because they describe the same cards. No pod can request this name."""


def cards_of(request: Resources) -> int:
    """How many cards a request takes. For a pod that may be on a node, use `cards_of_pod`.

    Bytes of GPU memory do not say what part of a card they are, so each card that they touch counts in full.
    """
    if CARD_NAMES.isdisjoint(request):
        return 0
    request = with_current_names(request)
    whole = sum(request.get(name, 0) for name in WHOLE_CARDS)
    # These resources describe the same cards, so take the largest and not the sum.
    share = max(request.get(name, 0) for name in _PERCENT_NAMES) // PER_CARD
    return max(whole, share, (request.get(GPU_SHARED) or UNIT) if _asks_in_bytes(request) else 0)


def cards_of_pod(pod: Pod, request: Resources) -> int:
    """`cards_of`, but for a request in bytes it reads the share that the scheduler has allocated, if there is one."""
    if pod.node and _asks_in_bytes(request):
        shares = (share.amounts for share in allocation_of(pod.annotations).shares if share.type == "gpu")
        # The scheduler rounds the memory ratio down, even to zero.
        if percent := sum(max(core, ratio, 1) for core, ratio, _ in shares):
            return percent * UNIT // PER_CARD
    return cards_of(request)


def humanize_cards(cards: int) -> str:
    """Such as ``2.5 cards``."""
    return humanize(cards, PLUGIN_GPU)


def _asks_in_bytes(request: Resources) -> bool:
    return request.get(GPU_MEMORY, 0) > 0 and not request.get(GPU_MEMORY_RATIO)
