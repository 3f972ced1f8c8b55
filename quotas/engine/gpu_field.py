"""The GPUs field: one amount in cards, which stands for every key that is needed to limit a quota's GPUs."""

from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import UNIT, QuantityError, format_quantity, parse_user_quantity
from koordui.core.resources import GPU, Resources, parse_resources
from noderesources.engine.cards import PER_CARD
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO
from noderesources.engine.scheduling.device_requests import WHOLE_CARDS
from quotas.engine import fields
from quotas.engine.gpu_limits import is_limited, sorted_gpu_names
from quotas.engine.records import ROOT, Quota, Spec

FIELD = "gpu_cards"
SIDES = ("min", "max", "shared_weight")
MOST_CARDS = 1_000_000
FIXED_KEYS = (
    "Koordinator's webhook lets a parent and its children add a resource to their max only if koord-manager has the "
    "feature gate ElasticQuotaEnableUpdateResourceKey on. Turn it on, or move the quota to a new parent that limits "
    "GPUs under every name."
)

_PER_CARD = dict.fromkeys(WHOLE_CARDS, 1) | dict.fromkeys((GPU, GPU_CORE, GPU_MEMORY_RATIO), PER_CARD)
MEASURED_NAMES = frozenset((*_PER_CARD, GPU_MEMORY))
"""The keys that the field can write. ``gpu.shared`` is not one, because it counts a tenth of a card as a whole one."""

CardsBySide = Mapping[str, int | None]
"""The cards for each of `SIDES` that is set. None removes the side's GPU keys."""


class GpuOffer(Struct, frozen=True):
    """What the nodes offer.

    A key that no Node offers is never added. Its total is zero, so the runtime could not rise above the min, and the
    min would promise cards that do not exist.
    """

    names: frozenset[str] = frozenset()
    smallest_card: int = 0
    """This and `largest_card` are a card's memory. They are zero if no Node tells it."""
    largest_card: int = 0

    def measurable(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of the names for which `amount` works."""
        return sorted_gpu_names(
            {name for name in names if name in _PER_CARD or (name == GPU_MEMORY and self.largest_card)}
        )

    def amount(self, name: str, side: str, cards: int) -> int:
        """For memory, a max lets the largest cards be used in full, and a min promises only the smallest."""
        per_card = _PER_CARD.get(name) or (self.smallest_card if side == "min" else self.largest_card) // UNIT
        # The scheduler would round a max of 2.5 whole cards up to 3. A weight must not be rounded down to zero.
        return (-(-cards * per_card // UNIT) if side == "shared_weight" else cards * per_card // UNIT) * UNIT


def offer_of(allocatables: Iterable[Resources]) -> GpuOffer:
    names, sizes = set[str](), set[int]()
    for offered in allocatables:
        names.update(name for name in MEASURED_NAMES if offered.get(name, 0) > 0)
        if (memory := offered.get(GPU_MEMORY, 0)) > 0 and (percent := offered.get(GPU_MEMORY_RATIO, 0)) > 0:
            sizes.add(memory * PER_CARD // percent * UNIT)
    return GpuOffer(frozenset(names), min(sizes, default=0), max(sizes, default=0))


def sides_of(quota: Quota) -> dict[str, Resources]:
    return {"min": quota.min, "max": quota.max, "shared_weight": quota.shared_weight}


def cards_by_name(amounts: Resources) -> dict[str, int]:
    return {name: amounts[name] // _PER_CARD[name] for name in sorted_gpu_names(amounts.keys() & _PER_CARD.keys())}


def cards_in(amounts: Resources, side: str) -> int | None:
    """The cards that the field shows for one side. None if the side has no GPU keys, or if they disagree."""
    by_name = cards_by_name(amounts)
    candidates = (cards for cards in sorted(by_name.values()) if 0 <= cards <= MOST_CARDS * UNIT)
    fitting = (
        cards for cards in candidates if all(amounts[name] == GpuOffer().amount(name, side, cards) for name in by_name)
    )
    return next(fitting, None)


def shows_all(amounts: Resources, side: str, offer: GpuOffer) -> bool:
    """Whether `cards_in` says all that there is to say about the side's `MEASURED_NAMES`."""
    names, cards = amounts.keys() & MEASURED_NAMES, cards_in(amounts, side)
    return all(cards is not None and amounts[name] == offer.amount(name, side, cards) for name in names)


def raised_alike(before: Resources, after: Resources, offer: GpuOffer) -> Resources:
    """A max whose GPU keys agreed `before`, and of which some were raised, with the others raised to the same cards."""
    if (was := cards_in(before, "max")) is None or cards_by_name(before) == cards_by_name(after):
        return after
    cards = max(cards_by_name(after).values())
    names = (name for name in offer.measurable(before) if before[name] == offer.amount(name, "max", was))
    return after | {name: max(after[name], offer.amount(name, "max", cards)) for name in names}


def format_cards(cards: int | None) -> str:
    return "" if cards is None else f"{Decimal(cards) / UNIT:f}"


def unlimited_names(maximum: Collection[str], offer: GpuOffer, config: KoordinatorConfig) -> tuple[str, ...]:
    """The names under which the nodes offer cards that a quota with these keys in its max does not limit."""
    return sorted_gpu_names({name for name in offer.names if not is_limited(name, maximum, config)})


def read_cards(quota: str, value: Any) -> CardsBySide:
    """Parses the field as REST and the forms send it. Raises Invalid."""
    if value is None:
        return dict.fromkeys(SIDES)
    if not isinstance(value, dict) or value.keys() - SIDES:
        message = f'{FIELD} must be an object with any of min, max and shared_weight, such as {{"min": 2, "max": 8}}.'
        raise Invalid([Problem("invalid", quota, FIELD, message)])
    cards = {side: None if text is None else _parse_cards(text) for side, text in value.items()}
    advice = f"must be a number of cards from 0 to {MOST_CARDS:,}, with at most two decimals, such as 8 or 0.5."
    if problems := [
        Problem("invalid_quantity", quota, f"{FIELD}.{side}", f"The GPU {_title(side)} of {quota} {advice}")
        for side, amount in cards.items()
        if amount is not None and not (0 <= amount <= MOST_CARDS * UNIT and amount * PER_CARD % UNIT == 0)
    ]:
        raise Invalid(problems)
    return cards


def _parse_cards(text: object) -> int:
    """Negative if it is not a plain number. A suffix such as ``Gi`` is a mistake here."""
    if isinstance(text, bool) or not isinstance(text, str | int | float) or not str(text).strip()[-1:].isdigit():
        return -1
    try:
        return parse_user_quantity(text)
    except QuantityError:
        return -1


def _title(side: str) -> str:
    return side.removeprefix("shared_")


def writable_names(
    quota: Quota, parent: Quota | None, has_children: bool, offer: GpuOffer, config: KoordinatorConfig
) -> tuple[str, ...]:
    """The keys that the field writes: those that the max has, and those that Koordinator's webhook lets it add.

    `parent` is None for a top-level quota, and if the parent is missing or hidden.
    """
    added: Collection[str] = parent.max if parent else ()
    if quota.parent == ROOT and (not has_children or config.in_effect.enable_update_resource_key):
        added = offer.names
    return offer.measurable({*quota.max, *added})


def with_cards(
    before: Spec | None, quota: Quota, typed: CardsBySide, names: Collection[str], parent: Quota | None, offer: GpuOffer
) -> Spec:
    """Writes the `typed` sides under each of the `names`. The other sides only get the names that they lack.

    `quota` has the other edits that were made to `before`. Raises Invalid.
    """
    stored = sides_of(quota)
    cards = {side: typed[side] if side in typed else cards_in(stored[side], side) for side in SIDES}
    _check(quota, typed, cards, stored)

    def written(side: str, keys: Iterable[str]) -> dict[str, int | None]:
        if (count := cards[side]) is None:
            return dict.fromkeys(stored[side].keys() & MEASURED_NAMES if side in typed else ())
        return {key: offer.amount(key, side, count) for key in keys if side in typed or key not in stored[side]}

    patch = {"max": written("max", names)}
    maxes = {key: amount for key, amount in (quota.max | patch["max"]).items() if key in names and amount is not None}
    # A child may have a min only where its parent has one. If that leaves none, the webhook's rule says what is wrong.
    allowed = [key for key in maxes if parent is None or key in parent.min or key in quota.min]
    patch["min"] = written("min", allowed or maxes)
    patch["shared_weight"] = written("shared_weight", maxes)
    if "shared_weight" not in typed:
        patch["shared_weight"] = _default_weights(quota, maxes, patch["max"], patch["shared_weight"])
    _require_one_value(before, quota, patch, typed)
    edits = {
        side: {
            key: None if amount is None else format_quantity(amount, key)
            for key, amount in amounts.items()
            if amount != stored[side].get(key)
        }
        for side, amounts in patch.items()
    }
    return fields.apply_unchecked_patch(quota.name, quota.spec, edits)


def _check(quota: Quota, typed: CardsBySide, cards: CardsBySide, stored: Mapping[str, Resources]) -> None:
    name, low, high = quota.name, cards["min"], cards["max"]
    has = {
        side: cards[side] is not None or (side not in typed and not MEASURED_NAMES.isdisjoint(stored[side]))
        for side in SIDES
    }
    if not has["max"] and (has["min"] or typed.get("shared_weight") is not None):
        side = "min" if has["min"] else "shared_weight"
        message = f"{name} has a GPU {_title(side)} but no GPU max. Give it a max, or remove the {_title(side)}."
        raise Invalid([Problem("min_without_max" if has["min"] else "invalid", name, f"{FIELD}.{side}", message)])
    if low is not None and high is not None and low > high:
        message = f"The GPU min of {name} ({format_cards(low)}) is above its max ({format_cards(high)})."
        raise Invalid([Problem("min_above_max", name, f"{FIELD}.min", message)])
    if not typed and high is None:
        message = f"{name} has no single GPU max to repeat under the other names. Give it a max in cards."
        raise Invalid([Problem("required", name, f"{FIELD}.max", message)])


def _default_weights(
    quota: Quota, maxes: Resources, max_patch: Mapping[str, int | None], repeated: Mapping[str, int | None]
) -> dict[str, int | None]:
    """Without a weight, a quota can never borrow a resource. The webhook fills weights in only for a new quota."""
    weights: dict[str, int | None] = {key: None for key, amount in max_patch.items() if amount is None}
    # A quota without weights uses its max as its weights. Writing one weight would set the others to zero.
    if any(quota.shared_weight.values()):
        for key, amount in maxes.items():
            # The webhook turns a max of zero into a weight of zero, which nobody chose.
            if not quota.shared_weight.get(key) and not quota.max.get(key):
                weights[key] = repeated.get(key) or amount
    return weights


def _require_one_value(
    before: Spec | None, quota: Quota, patch: Mapping[str, Mapping[str, int | None]], typed: CardsBySide
) -> None:
    old, new = (fields.spec_to_fields(quota.name, spec) for spec in (before or Spec(""), quota.spec))
    for side in typed:
        was, now = parse_resources(old[side]), parse_resources(new[side])
        for key, amount in patch[side].items():
            if was.get(key) != now.get(key) != amount:
                message = (
                    f"The GPU {_title(side)} of {quota.name} is set both in cards and under {key}, and the two "
                    "differ. Change only one of them."
                )
                raise Invalid([Problem("contradiction", quota.name, f"{FIELD}.{side}", message)])
