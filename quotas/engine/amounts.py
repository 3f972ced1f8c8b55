"""Comparing and printing amounts of resources, so that rounding does not mislead."""

from koordui.core.quantity import MILLI, UNIT, format_quantity, is_bytes
from koordui.core.resources import BATCH_CPU, MID_CPU, Resources
from koordui.core.units import humanize


def format_amounts(resource: str, *values: int) -> list[str]:
    """Rounded for reading, unless rounding would make different values look the same."""
    rounded = [humanize(value, resource) for value in values]
    return rounded if len(set(rounded)) == len(set(values)) else [format_quantity(value, resource) for value in values]


_CPU_TOLERANCES = {"cpu": 100 * MILLI, BATCH_CPU: 100 * UNIT, MID_CPU: 100 * UNIT}


def excess_over(values: Resources, limits: Resources) -> Resources:
    """By how much each amount exceeds its limit. Under 100m of cpu or 1Mi of memory is rounding, and is left out."""
    return {
        resource: excess
        for resource, amount in values.items()
        if (excess := amount - limits.get(resource, amount)) > 0
        and excess >= (2**20 * UNIT if is_bytes(resource) else _CPU_TOLERANCES.get(resource, 0))
    }


def fits(used: Resources, limit: Resources) -> bool:
    """The scheduler's comparison, which looks only at resources that both lists have."""
    return all(amount <= limit.get(resource, amount) for resource, amount in used.items())
