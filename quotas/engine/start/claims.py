"""What waiting pods are owed under their quota's min, and who holds it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.resources import Resources
from koordui.core.units import by_importance, humanize, unit_of
from koordui.core.wording import listed
from noderesources.engine.cards import CARDS, humanize_cards

Outlook = Literal[
    "revoked", "revoking_off", "runtime_off", "not_preemptible", "revoking_misses", "not_limited", "within_runtime"
]
_OUTLOOKS: dict[Outlook, str] = {
    "revoked": "The scheduler evicts the excess once it has lasted for {delay}.",
    "revoking_off": "The scheduler does not take that back, because monitorAllQuotas is off.",
    "runtime_off": "The scheduler does not take that back, because enableRuntimeQuota is off.",
    "not_preemptible": "The scheduler does not take all of that back, because non-preemptible pods hold it.",
    "revoking_misses": (
        "Revoking is on, but a bug in the scheduler leaves some of that in place. It stops at the least important pod "
        "that does not request the resource."
    ),
    "not_limited": "The scheduler does not take that back, because no runtime limits what those pods request.",
    "within_runtime": (
        "The scheduler does not take that back, because it is within the holder's runtime. Runtimes also count room "
        "that is cordoned, reserved, or in use under another resource name."
    ),
}
"""Whether the scheduler takes back what a holder has, and if not, why."""


class Holder(Struct, frozen=True, gc=False):
    """A quota whose own pods hold more of one resource than its share."""

    quota: str
    """Empty for pods outside any quota."""
    resource: str
    excess: int
    """What it holds beyond its runtime. If `outlook` says that no runtime is exceeded, what it holds beyond its min."""
    outlook: Outlook

    @property
    def name(self) -> str:
        return self.quota or "pods outside any quota"


class Claim(Struct, frozen=True, gc=False):
    """Waiting pods that are within their quota's min, and that would start if the holders' pods left."""

    quota: str
    pods: int
    amounts: Resources
    """What those pods request together, of the resources that the holders keep from them."""
    room: Resources
    """How much of its min the quota does not use yet."""
    together: bool
    """Whether the pods are the minimum of a gang, and so start only all at once."""
    holders: tuple[Holder, ...]
    """The nearest in the tree come first. Any more are left out once these hold all that the quota is short of."""


def amount_in_words(amount: int, resource: str) -> str:
    """Such as ``8 GPU cards`` or ``4 cores of cpu``."""
    if resource == CARDS:
        return humanize_cards(amount).replace(" card", " GPU card")
    return f"{humanize(amount, resource)} {'of ' if unit_of(resource) else ''}{resource}"


def amounts_in_words(amounts: Resources) -> str:
    return " and ".join(amount_in_words(amounts[resource], resource) for resource in cards_first(amounts))


def cards_first(amounts: Resources) -> list[str]:
    return sorted(by_importance(amounts), key=lambda resource: resource != CARDS)


def outlook_in_words(outlook: Outlook, config: KoordinatorConfig) -> str:
    return _OUTLOOKS[outlook].format(delay=config.delay_evict_time)


def holders_in_words(holders: Sequence[Holder], config: KoordinatorConfig) -> str:
    """Who holds more than their share, and whether the scheduler takes it back, in whole sentences."""
    excess: dict[str, Resources] = {}
    for holder in holders:
        excess.setdefault(holder.name, {})[holder.resource] = holder.excess
    amounts = listed(f"{name} by {amounts_in_words(over)}" for name, over in excess.items())
    by_outlook = grouped((outlook_in_words(holder.outlook, config), holder.name) for holder in holders)
    sentences = [
        text if len(by_outlook) == 1 else f"For {listed(set(names))}, {text[0].lower()}{text[1:]}"
        for text, names in by_outlook.items()
    ]
    return " ".join((f"Others are over their share: {amounts}.", *sentences))
