"""Kubernetes quantities as exact integers.

An *amount* is a whole number of nano-units, the finest that Kubernetes keeps: one core is ``UNIT``, and so is one byte.
"""

import re
from functools import lru_cache

UNIT = 10**9
MILLI = 10**6
MAX_LENGTH = 64
MAX_EXPONENT = 64

Quantity = str | int | float
"""A quantity as JSON spells it."""

_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50, "Ei": 2**60}
_BINARY_CAP = (2**63 - 1) * UNIT
_GRAMMAR = re.compile(r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE]i|[numkMGTPE]?)|[eE]([+-]?[0-9]+))")


class QuantityError(ValueError):
    """Text that is not a quantity. The message suggests the right spelling where there is an obvious one."""


@lru_cache(maxsize=16384, typed=True)
def parse(quantity: Quantity) -> int:
    """The amount that a quantity stands for, rounded away from zero as Kubernetes does."""
    text = str(quantity).strip()
    if len(text) > MAX_LENGTH:
        raise QuantityError(f"A quantity has at most {MAX_LENGTH} characters.")
    match = _GRAMMAR.fullmatch(text)
    if not match or not text:
        raise QuantityError(f"{text!r} is not a quantity. {_advice(text)}")
    sign, whole, fraction, suffix, exponent = match.groups("")
    if exponent and abs(int(exponent)) > MAX_EXPONENT:
        raise QuantityError(f"{text!r} is out of range: an exponent is at most {MAX_EXPONENT}.")
    digits = int(whole + fraction or 0) * _BINARY.get(suffix, 1)
    shift = 9 - len(fraction) + (int(exponent) if exponent else _DECIMAL.get(suffix, 0))
    amount: int = digits * 10**shift if shift >= 0 else -(-digits // 10**-shift)
    if suffix in _BINARY:
        amount = min(amount, _BINARY_CAP)
    return -amount if sign == "-" else amount


def _advice(text: str) -> str:
    if match := re.fullmatch(r"([0-9]+),([0-9]{3})(\D*)", text):
        return "Leave the comma out ({}{}{}), or write a point if it marks a fraction.".format(*match.groups())
    if match := re.fullmatch(r"([0-9]+),([0-9]+)(\D*)", text):
        return "Write a point, not a comma: {}.{}{}.".format(*match.groups())
    if match := re.fullmatch(r"([0-9.]+)\s*(m)|([0-9.]+)\s*(?:cores?|cpus?|gpus?|)", text):
        number = match[3] or match[1] + match[2]
        if number != text:
            return f"Write {number}."
    if match := re.fullmatch(r"([0-9.]+)\s*([KMGTPE])(i?)B?", text, re.IGNORECASE):
        number, letter = match[1], match[2].upper()
        if match[3]:
            return f"Write {number}{letter}i."
        return f"Write {number}{letter}i (powers of 1024) or {number}{letter.replace('K', 'k')} (powers of 1000)."
    return "Write a number with an optional suffix, such as 8, 500m or 16Gi."


def whole(amount: int) -> int:
    """Whole units, rounded up: Kubernetes' ``Value()``."""
    return -(-amount // UNIT)


def milli(amount: int) -> int:
    """Thousandths of a unit, rounded up: Kubernetes' ``MilliValue()``."""
    return -(-amount // MILLI)


@lru_cache(maxsize=1024)
def is_bytes(resource: str) -> bool:
    """Whether a resource is counted in bytes, and so reads best with binary suffixes."""
    return resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")


@lru_cache(maxsize=16384)
def spell(amount: int, resource: str = "") -> str:
    """The exact quantity for an amount, with the largest suffix that loses nothing."""
    if amount == 0:
        return "0"
    if is_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if amount % (size * UNIT) == 0:
                return f"{amount // (size * UNIT)}{suffix}"
    for suffix, power in reversed(_DECIMAL.items()):
        if amount % 10 ** (power + 9) == 0:
            return f"{amount // 10 ** (power + 9)}{suffix}"
    raise AssertionError("every amount is a whole number of nano-units")
