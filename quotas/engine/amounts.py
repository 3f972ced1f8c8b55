"""Comparing and printing amounts of resources, so that rounding does not mislead."""

from koordui.core.quantity import format_quantity, is_bytes
from koordui.core.resources import Resources, rounding_margin
from koordui.core.units import UNLIMITED, format_scaled, humanize
from koordui.core.wording import counted


def fits(used: Resources, limit: Resources) -> bool:
    """Compares as the scheduler does, which ignores a resource that has no limit."""
    return all(amount <= limit.get(resource, amount) for resource, amount in used.items())


def excess_over(amounts: Resources, limits: Resources) -> Resources:
    """How far each amount exceeds its limit. An excess within `rounding_margin` does not count."""
    return {
        resource: excess
        for resource, amount in amounts.items()
        if (excess := amount - limits.get(resource, amount)) > 0 and excess >= rounding_margin(resource)
    }


def format_amounts(resource: str, *amounts: int) -> list[str]:
    """Rounds the amounts for reading, but never so far that two different amounts look the same."""
    for describe in (humanize, _precise):
        texts = [describe(amount, resource) for amount in amounts]
        # Just under 1 GiB rounds to 1,024 MiB, which reads as the same amount.
        if len(set(texts)) == len(set(amounts)) and not {"1,024 MiB", "1,024 GiB"}.intersection(texts):
            return texts
    return [format_quantity(amount, resource) for amount in amounts]


def _precise(amount: int, resource: str) -> str:
    """Such as ``9.999 cores``, ``10241Mi`` or ``1,073,741,823 bytes``."""
    if amount >= UNLIMITED:
        return humanize(amount, resource)
    if is_bytes(resource):
        quantity = format_quantity(amount, resource)
        return counted(int(quantity), "byte") if quantity.isdigit() else quantity
    return format_scaled(amount, resource, 3)
