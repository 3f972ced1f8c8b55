"""Kubernetes quantities as exact integers.

An *amount* is a whole number of nano-units, the finest that Kubernetes keeps: one core is ``UNIT``, and so is one byte.
"""

import math
import re
from decimal import MAX_EMAX, MIN_EMIN, ROUND_UP, Context, Decimal
from functools import lru_cache

UNIT = 10**9
MILLI = 10**6
MAX_LENGTH = 64
MAX_EXPONENT = 64
"""These two limits apply to what people enter. A quantity that a cluster has stored is read whatever its size."""
_LARGEST_POWER = 128
LARGEST = 10**_LARGEST_POWER * UNIT
"""A larger quantity is read as this. Sums and products of such amounts still fit a float."""

Quantity = str | int | float
"""A quantity as it appears in JSON."""

_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50, "Ei": 2**60}
_BINARY_CAP = (2**63 - 1) * UNIT
_ROUNDING_UP = Context(prec=2 * _LARGEST_POWER, rounding=ROUND_UP, Emin=MIN_EMIN, Emax=MAX_EMAX)
_GRAMMAR = re.compile(r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE]i|[numkMGTPE]?)|[eE]([+-]?[0-9]+))")


class QuantityError(ValueError):
    """Text that is not a quantity. The message suggests the right spelling where there is an obvious one."""


def parse_quantity(quantity: Quantity) -> int:
    """The amount of a quantity, rounded away from zero as Kubernetes does. It is at most `LARGEST`."""
    text = str(quantity)
    return _cached_amount(text) if len(text) <= MAX_LENGTH else _amount(text)


def parse_user_quantity(quantity: Quantity) -> int:
    """Parses a quantity that koordui is asked to write. It refuses a huge exponent, which can stall Go's parser."""
    text = str(quantity).strip()
    if len(text) > MAX_LENGTH:
        raise QuantityError(f"A quantity can have at most {MAX_LENGTH} characters.")
    if abs(_exponent(_parts(text)[-1])) > MAX_EXPONENT:
        raise QuantityError(f"{text!r} is out of range. The exponent can be at most {MAX_EXPONENT}.")
    return parse_quantity(text)


def _parts(text: str) -> tuple[str, ...]:
    if not text or not (match := _GRAMMAR.fullmatch(text)):
        raise QuantityError(f"{text[:MAX_LENGTH]!r} is not a quantity. {_advice(text[:MAX_LENGTH])}")
    return match.groups("")


def _exponent(text: str) -> int:
    """Reads only the first ten digits, which are enough to put any number out of range."""
    size = int(text.lstrip("+-0")[:10] or 0)
    return -size if text.startswith("-") else size


def _amount(text: str) -> int:
    sign, whole, fraction, suffix, exponent = _parts(text.strip())
    power = 9 + (_exponent(exponent) if exponent else _DECIMAL.get(suffix, 0))
    # A Decimal keeps its exponent apart, so no huge number is built before it is compared.
    nanos = _ROUNDING_UP.multiply(Decimal(f"0{whole}.{fraction}e{power}"), _BINARY.get(suffix, 1))
    amount = math.ceil(min(nanos, _BINARY_CAP if suffix in _BINARY else LARGEST))
    return -amount if sign == "-" else amount


_cached_amount = lru_cache(maxsize=16384)(_amount)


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


def step_of(resource: str) -> int:
    """The smallest amount that Koordinator counts: a millicore of cpu, or a whole unit of any other resource."""
    return MILLI if resource == "cpu" else UNIT


def milli(amount: int) -> int:
    """Thousandths of a unit, rounded up: Kubernetes' ``MilliValue()``."""
    return -(-amount // MILLI)


@lru_cache(maxsize=1024)
def is_bytes(resource: str) -> bool:
    """Whether a resource is counted in bytes, and so reads best with binary suffixes."""
    return resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")


@lru_cache(maxsize=16384)
def format_quantity(amount: int, resource: str = "") -> str:
    """The exact quantity for an amount, with the largest suffix that loses nothing."""
    if amount == 0:
        return "0"
    if abs(amount) >= 10**36 * UNIT and amount % (1000 * UNIT) == 0:
        digits = str(amount // UNIT)
        return f"{digits.rstrip('0')}e{len(digits) - len(digits.rstrip('0'))}"
    if is_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if amount % (size * UNIT) == 0:
                return f"{amount // (size * UNIT)}{suffix}"
    for suffix, power in reversed(_DECIMAL.items()):
        if amount % 10 ** (power + 9) == 0:
            return f"{amount // 10 ** (power + 9)}{suffix}"
    raise AssertionError("every amount is a whole number of nano-units")
