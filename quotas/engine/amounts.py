"""Comparing and printing amounts of resources, so that rounding does not mislead."""

from koordui.core.quantity import MILLI, UNIT, format_quantity, is_bytes
from koordui.core.resources import BATCH_CPU, MID_CPU, Resources
from koordui.core.units import UNLIMITED, humanize, scaled, unit_of
from koordui.core.wording import counted

_CPU_TOLERANCES = {"cpu": 100 * MILLI, BATCH_CPU: 100 * UNIT, MID_CPU: 100 * UNIT}


def fits(used: Resources, limit: Resources) -> bool:
    """Compares as the scheduler does, which ignores a resource that has no limit."""
    return all(amount <= limit.get(resource, amount) for resource, amount in used.items())


def excess_over(amounts: Resources, limits: Resources) -> Resources:
    """How far each amount exceeds its limit. Less than 100m of cpu or 1Mi of memory counts as rounding, not excess."""
    return {
        resource: excess
        for resource, amount in amounts.items()
        if (excess := amount - limits.get(resource, amount)) > 0
        and excess >= (2**20 * UNIT if is_bytes(resource) else _CPU_TOLERANCES.get(resource, 0))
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
    number, unit = f"{scaled(amount, resource):,.3f}".rstrip("0").rstrip("."), unit_of(resource)
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}".rstrip()
