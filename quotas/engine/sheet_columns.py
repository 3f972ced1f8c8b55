"""The columns of a spreadsheet of quotas: their headings, and how a cell shows and sets a field."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from koordui.core.quantity import MAX_LENGTH, UNIT, format_quantity, is_bytes, parse_user_quantity
from koordui.core.sheets import readings
from quotas.engine.gpu_field import FIELD as GPU_CARDS
from quotas.engine.gpu_field import SIDES, format_cards

REVISION = "revision"
TEXT_FIELDS = ("name", "parent", "is_parent", "allow_lent", "namespace", "namespaces")
_KEY = re.compile(r"[A-Za-z0-9*][A-Za-z0-9_./*-]*")

_SYNONYMS = {
    **{field.replace("_", ""): field for field in (*TEXT_FIELDS, REVISION)},
    **{"quota": "name", "quotaname": "name", "parentquota": "parent", "lends": "allow_lent"},
}
_WORD = r"min(?:imum)?|max(?:imum)?|(?:shared[ _-]?)?weight|budgets?"
_AMOUNT_HEADINGS = (
    re.compile(rf"(?P<word>{_WORD})[ ._:-]+(?P<key>.+)", re.IGNORECASE),
    re.compile(rf"(?P<key>.+?)[ ._:-]+(?P<word>{_WORD})", re.IGNORECASE),
)
_FIELD_OF_WORD = {"min": "min", "max": "max", "sha": "shared_weight", "wei": "shared_weight", "bud": "budgets"}
_RESOURCE_SYNONYMS = {"cpus": "cpu", "cores": "cpu", "mem": "memory", "ram": "memory"}
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage", "pods")

_BYTES = dict.fromkeys(("b", "byte", "bytes"), Fraction(1)) | {
    f"{letter}i{end}": Fraction(1024**power) for power, letter in enumerate("kmgtpe", 1) for end in ("", "b")
}
_CORES = dict.fromkeys(("core", "cores", "cpu", "cpus"), Fraction(1)) | {"millicores": Fraction(1, 1000)}
_UNITS = {
    "GiB": _BYTES,
    "cores": _CORES,
    "millicores": {name: size * 1000 for name, size in _CORES.items()},
    "cards": dict.fromkeys(("card", "cards", "gpu", "gpus"), Fraction(1)),
    "": {},
}
"""By the unit that an export uses: the size of each unit that a heading or a cell may name instead."""
_LARGEST_PLAIN = 10**9
"""A spreadsheet rounds a number of 12 digits or more when it saves it. No export comes close."""
_LARGEST_GIB = 2**26
"""From here on, a number under GiB is more likely to be bytes (64 MiB) than what it says (64 PiB)."""
_SUFFIXES = {
    "GiB": ("M", "G", "T", "P", "E"),
    "cores": ("n", "u", "m", "k"),
    "millicores": ("k",),
    "cards": ("m", "k"),
}
"""The suffixes of Kubernetes that make sense beside `_UNITS`. Others, as in ``4Gi`` of cpu, are mistakes."""
_CELL = re.compile(r"\+?([0-9.,](?:[0-9.,\s'\u2019]*[0-9.,])?)(?:[eE]([+-]?[0-9]{1,2}))?\s*([A-Za-z]*)")


class Column(NamedTuple):
    """A field as REST names it, such as ``parent``, or one amount in a field, such as ``min`` and ``cpu``."""

    field: str
    key: str = ""

    @property
    def path(self) -> str:
        return f"{self.field}.{self.key}" if self.key else self.field

    @property
    def unit(self) -> str:
        if self.field in (GPU_CARDS, "budgets"):
            return "cards"
        if self.key.endswith(("batch-cpu", "mid-cpu")):
            return "millicores"
        return "GiB" if is_bytes(self.key) else "cores" if self.key == "cpu" else ""

    @property
    def heading(self) -> str:
        return f"{self.path} ({self.unit})" if self.unit and self.field != GPU_CARDS else self.path


def in_sheet_order(columns: Iterable[Column]) -> list[Column]:
    """Each min is beside its max. Budgets follow, and then the weights, which few people edit."""

    def position(column: Column) -> tuple[int, int, str, int]:
        resource, side = column if column.field == GPU_CARDS else column[::-1]
        group = {"budgets": 1, "shared_weight": 2}.get(side, 0)
        return group, {"cpu": 0, "memory": 1, GPU_CARDS: 2}.get(resource, 3), resource, side == "max"

    return sorted(columns, key=position)


class Heading(NamedTuple):
    column: Column
    unit: str = ""
    """The unit of a bare number, as the heading spells it. Without one, it is Kubernetes' own."""


def parse_heading(text: str) -> Heading | None:
    """Accepts ``min.cpu``, ``CPU min`` and ``Max memory (GiB)``. The key is as it was typed."""
    if len(text) > 400 or text.startswith("#"):
        return None
    text = " ".join(text.split()).rstrip(":")
    if field := _SYNONYMS.get(re.sub(r"[ _?-]", "", text.lower())):
        return Heading(Column(field))
    unit = ""
    if match := re.fullmatch(r"(.+?)(?: ?[(\[](.*)[)\]]|[ _](?:in )?([kmgt]i?b|[kmgt]i))", text, re.IGNORECASE):
        text, unit = match[1], (match[2] or match[3] or "").replace(" ", "")
    if not (match := _AMOUNT_HEADINGS[0].fullmatch(text) or _AMOUNT_HEADINGS[1].fullmatch(text)):
        return None
    field, key = _FIELD_OF_WORD[match["word"][:3].lower()], match["key"]
    if field in SIDES and re.fullmatch(r"gpus?|(gpu[ _-]?)?cards", key.lower()):
        return Heading(Column(GPU_CARDS, field), unit)
    return Heading(Column(field, key), unit)


@lru_cache(maxsize=4096)
def column_for(field: str, key: str) -> Column | None:
    """None for a resource or GPU model with so odd a name that its heading would be read as another."""
    column = Column(field, key)
    return column if _KEY.fullmatch(key) and parse_heading(column.heading) == Heading(column, column.unit) else None


def checked_heading(heading: Heading, known: Iterable[Column]) -> Heading:
    """Spells the key as the cluster does, whatever its letter case in the sheet. Raises ValueError."""
    field, key = column = heading.column
    if key and field != GPU_CARDS:
        kind = ("budgets",) if field == "budgets" else SIDES
        keys = {other.key for other in known if other.field in kind}
        column = Column(field, key if key in keys else _spelling(field, key, keys))
    if heading.unit and heading.unit.lower() not in _UNITS[column.unit]:
        advice = "Write GiB, MiB, TiB or bytes" if column.unit == "GiB" else f"Write {column.heading}"
        raise ValueError(f"{column.path} cannot be given in {heading.unit[:40]}. {advice}.")
    return Heading(column, heading.unit)


def _spelling(field: str, key: str, keys: set[str]) -> str:
    lower = key.lower()
    if same := sorted(other for other in keys if other.lower() == lower):
        return same[0]
    if field == "budgets":
        if _KEY.fullmatch(key):
            return key
    elif (resource := _RESOURCE_SYNONYMS.get(lower, lower)) in _STANDARD_RESOURCES:
        return resource
    elif _KEY.fullmatch(key) and ("/" in key or key.startswith("hugepages-")):
        return lower if key.isupper() else key
    raise ValueError(
        f"There is no {'GPU model' if field == 'budgets' else 'resource'} named {key[:80]!r}. Write a heading such as "
        "min.cpu, max.memory (GiB), gpu_cards.max or budgets.A100. To have a column ignored, begin its heading with #."
    )


@lru_cache(maxsize=16384)
def format_cell(column: Column, amount: int) -> str:
    """A whole number in the column's unit, or else text with a unit of its own.

    A spreadsheet leaves both alone. It would round a long number, and in many regions it would read 1.5 as a date.
    """
    number, rest = divmod(amount, UNIT * (2**30 if column.unit == "GiB" else 1))
    if not rest and 0 <= number < (_LARGEST_GIB if column.unit == "GiB" else _LARGEST_PLAIN):
        return str(number)
    if column.unit == "cards" and rest and not amount % (UNIT // 100):
        return f"{format_cards(amount)} cards"
    quantity = format_quantity(amount, column.key)
    if "e" in quantity:
        return f"{amount // (UNIT * 10**18)}E"
    if not column.unit:
        return f"{quantity}000m" if quantity[-1].isdigit() else quantity
    if amount % UNIT or (column.unit == "GiB" and quantity.endswith(("i", *_SUFFIXES["GiB"]))):
        return quantity
    return f"{amount // UNIT} {column.unit.replace('GiB', 'bytes')}"


def parse_cell(heading: Heading, text: str, mark: str) -> int:
    """The amount in a cell. `mark` is the sheet's decimal mark, if that is known. Raises ValueError."""
    column, shown = heading.column, repr(text[:MAX_LENGTH])
    match = _CELL.fullmatch(text) if len(text) <= MAX_LENGTH else None
    if not match or not (numbers := readings(match[1])):
        if re.match(r"[-\u2212(][0-9]", text):
            raise ValueError(f"{shown} is negative, and an amount cannot be.")
        example = {"GiB": "64 or 512Mi", "cores": "8, 0.5 or 500m"}.get(column.unit, "8")
        raise ValueError(f"{shown} is not an amount. Write a number such as {example}, or none to remove the value.")
    exponent, suffix = match[2], match[3]
    if exponent:
        mark = "," if "," in match[1] else "."  # A mantissa has no thousands.
    elif suffix:
        mark = ""  # A person typed 2.048Mi, so the spreadsheet's region says nothing about it.
    if len(set(numbers.values())) > 1 and not mark:
        small, large = sorted(numbers.values())
        short = f"{small.normalize():f}"
        clear = f"{short}0" if short == str(small) else short
        unit = text[match.end(1) :]
        raise ValueError(
            f"{shown} can mean {short}{unit} or {large}{unit}, and the sheet does not settle which. Write "
            f"{clear}{unit} or {large}{unit}."
        )
    number = numbers.get(mark, next(iter(numbers.values())))
    if exponent:
        number = _with_exponent(number, int(exponent), shown)
    units = _UNITS[column.unit]
    if suffix and suffix.lower() not in units:
        if (suffix, column.unit) in (("M", "cores"), ("m", "GiB")):
            advice = "m for millicores" if suffix == "M" else "Mi for mebibytes, or M for megabytes"
            raise ValueError(f"The letter case of {shown} is probably a mistake. Write {advice}.")
        _require_fitting_suffix(heading, suffix, shown)
        return parse_user_quantity(f"{number:f}{suffix}")
    if column.unit == "GiB" and not suffix:
        _require_plausible_bytes(heading, number, shown)
    exact = Fraction(number) * units.get((suffix or heading.unit).lower(), 1)
    return math.ceil(exact) * UNIT if column.unit == "GiB" else math.ceil(exact * UNIT)


def _require_fitting_suffix(heading: Heading, suffix: str, shown: str) -> None:
    """A suffix multiplies Kubernetes' unit, so ``2k`` under ``(millicores)`` would not be 2,000 of those."""
    column = heading.column
    if not column.unit or (column.unit == "GiB" and re.fullmatch("[gtp]|[kmgtp]b", suffix.lower())):
        return  # For GB and the like, the parser of quantities has better advice.
    rescaled = suffix == "k" and _UNITS[column.unit].get(heading.unit.lower(), 1) != 1
    if rescaled or suffix not in _SUFFIXES[column.unit]:
        raise ValueError(f"The unit of {shown} does not suit {column.path}. Write an amount such as 8 {column.unit}.")


def _with_exponent(mantissa: Decimal, exponent: int, shown: str) -> Decimal:
    number = mantissa.scaleb(exponent)
    _, digits, last_place = number.as_tuple()
    if len(digits) > 2 and int(last_place) > 0 and number >= _LARGEST_PLAIN:
        raise ValueError(f"A spreadsheet has probably rounded {shown}. Write it with a suffix, such as Gi or k.")
    return number


def _require_plausible_bytes(heading: Heading, number: Decimal, shown: str) -> None:
    if not heading.unit and 0 < number < _LARGEST_PLAIN:
        raise ValueError(
            f"{shown} has no unit, so it would mean bytes. Write {number:f}Gi if that is meant, or add (GiB), (MiB) or "
            "(bytes) to the heading."
        )
    size = _BYTES.get(heading.unit.lower(), 1)
    if size > 2**10 and number >= (_LARGEST_GIB if size >= 2**30 else _LARGEST_PLAIN):
        raise ValueError(f"{shown} looks like bytes, but the column is in {heading.unit}. Write its unit after it.")
