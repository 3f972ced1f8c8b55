"""Amounts of a resource as they read in a sentence."""

from koordui.core.quantity import format_quantity
from koordui.core.units import humanize


def amounts(resource: str, *values: int) -> list[str]:
    """Rounded for reading, unless rounding would make different values look the same."""
    rounded = [humanize(value, resource) for value in values]
    return rounded if len(set(rounded)) == len(set(values)) else [format_quantity(value, resource) for value in values]
