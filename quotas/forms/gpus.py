"""The inputs of the GPUs field, for one quota in any of the editors."""

from django.http import QueryDict

from koordui.core.resources import Resources
from quotas.engine.gpu_field import FIELD, MEASURED_NAMES, GpuOffer, cards_in, format_cards, shows_all, sides_of
from quotas.engine.records import Spec, quota_from

_PLACEHOLDERS = {"min": "none", "max": "no limit", "shared_weight": "default"}


class GpuInputs:
    """A side whose keys disagree opens empty. Only a side that is typed into is written, so nothing else is lost."""

    def __init__(self, opening: Spec, data: QueryDict, prefix: str = "") -> None:
        self._sides: dict[str, Resources] = sides_of(quota_from("", opening))
        self.cells = [self._cell(side, data, prefix) for side in self._sides]

    def _cell(self, side: str, data: QueryDict, prefix: str) -> dict[str, str]:
        field, was = f"{FIELD}.{side}", format_cards(cards_in(self._sides[side], side))
        varies = not was and not MEASURED_NAMES.isdisjoint(self._sides[side])
        return {
            "name": prefix + field,
            "label": f"{prefix}GPUs {side.removeprefix('shared_')}",
            "side": side,
            "field": field,
            "was": was,
            "value": str(data.get(prefix + field, was)).strip(),
            "placeholder": "varies" if varies else _PLACEHOLDERS[side],
        }

    @property
    def has_keys(self) -> bool:
        return any(not MEASURED_NAMES.isdisjoint(amounts) for amounts in self._sides.values())

    def shows_all(self, offer: GpuOffer) -> bool:
        """Whether the field says all that the quota's GPU keys say."""
        return all(shows_all(amounts, side, offer) for side, amounts in self._sides.items())

    def patch(self, complete: bool) -> dict[str, dict[str, str | None]]:
        """The field, as REST takes it. With `complete`, it adds the missing names even if nothing was typed."""
        typed = {cell["side"]: cell["value"] or None for cell in self.cells if cell["value"] != cell["was"]}
        return {FIELD: typed} if typed or complete else {}
