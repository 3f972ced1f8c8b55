"""Amounts of a resource as they read in a sentence."""

from koordui.core.quantity import spell
from koordui.core.units import human


def amounts(resource: str, *values: int) -> list[str]:
    """Rounded for reading, unless rounding would make different values look the same."""
    rounded = [human(value, resource) for value in values]
    return rounded if len(set(rounded)) == len(set(values)) else [spell(value, resource) for value in values]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
