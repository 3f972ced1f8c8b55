"""JSON and numbers read the way Koordinator's Go code reads them, where that differs from Python.

Struct fields match without regard to case, and unknown ones are skipped. ``null`` unsets a field, and is the zero value
inside a map or a list. A repeated scalar takes its last value, while a repeated map or struct is merged.
"""

import json
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct, inspect

T = TypeVar("T")
_shape: Callable[[Any], inspect.Type] = cache(inspect.type_info)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)
_SPECIAL = re.compile(r"[+-]?inf(inity)?|nan", re.IGNORECASE | re.ASCII)
_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "μs": 1e3, "ms": 1e6, "s": 1e9, "m": 60e9, "h": 3600e9}
_SPAN = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_NANOSECONDS)})"
_EXPECTED: dict[type, tuple[str, Any]] = {
    inspect.BoolType: ("true or false", False),
    inspect.IntType: ("a whole number, with no point or exponent", 0),
    inspect.FloatType: ("a number", 0.0),
    inspect.StrType: ("a string", ""),
    inspect.UnionType: ("a quantity", 0),
    inspect.ListType: ("a list", []),
    inspect.DictType: ("an object", ()),
    inspect.StructType: ("an object", ()),
    inspect.AnyType: ("anything", None),
}


class DecodedJson(Struct):
    """All that one text holds. Paths are dotted, as in ``nodeConfigs.0.enable``."""

    value: Any = None
    """Plain dicts and lists. A struct has only the fields that are set, under their proper names."""
    errors: list[tuple[str, str]] = []
    """Each path that makes Go refuse the whole text, with the reason."""
    unknown: list[tuple[str, str, tuple[str, ...]]] = []
    """Each skipped field: the path of its struct, its name, and the names that the struct has."""
    repeated: list[str] = []


def read(text: str, into: Any) -> DecodedJson:
    """Never raises: whatever is wrong is in the reading."""
    reading = DecodedJson()
    try:
        # An object becomes a tuple of pairs, which keeps its repeated keys and tells it from a list.
        tree = json.loads(text, object_pairs_hook=tuple, parse_constant=_refuse)
        reading.value = _fold(tree, _shape(into), None, "", reading)
    except RecursionError:
        reading.errors.append(("", "The JSON is nested too deeply."))
    except ValueError as error:
        reading.errors.append(("", f"This is not JSON. {error}."))
    return reading


def decode(text: str, into: type[T]) -> T:
    """Raises ValueError."""
    reading = read(text, into)
    for path, reason in reading.errors:
        raise ValueError(f"{path}: {reason}" if path else reason)
    return msgspec.convert(reading.value, into)


def parse_float(text: str) -> float | None:
    """A label or annotation as a number, or None. Python's `float` would also take spaces and underscores."""
    if _SPECIAL.fullmatch(text) or (_DECIMAL.fullmatch(text) and math.isfinite(float(text))):
        return float(text)
    return None


def parse_duration(text: str) -> float | None:
    """The nanoseconds in a duration such as ``1h30m``, or None if Go would refuse it."""
    if not re.fullmatch(rf"[+-]?(0|({_SPAN})+)", text):
        return None
    nanoseconds = sum(float(number) * _NANOSECONDS[unit] for number, unit in re.findall(_SPAN, text))
    if nanoseconds >= 2**63:
        return None
    return -nanoseconds if text.startswith("-") else nanoseconds


def join_path(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _text(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _fold(value: Any, shape: inspect.Type, earlier: Any, path: str, reading: DecodedJson) -> Any:
    if isinstance(shape, inspect.UnionType) and shape.includes_none:
        shape = shape.types[0]
    if isinstance(shape, inspect.AnyType):
        shape = _shape({tuple: dict[str, Any], list: list[Any], float: float, str: str}.get(type(value), Any))
    expected, zero = _EXPECTED[type(shape)]
    value = zero if value is None else value
    match shape, value:
        case inspect.StructType(), tuple():
            return _fold_struct(value, shape, earlier or {}, path, reading)
        case inspect.DictType(), tuple():
            items = {_text(k): _fold(v, shape.value_type, None, join_path(path, _text(k)), reading) for k, v in value}
            return (earlier or {}) | items
        case inspect.ListType(), list():
            return [_fold(item, shape.item_type, None, join_path(path, i), reading) for i, item in enumerate(value)]
        case inspect.StrType() | inspect.UnionType(), str():
            return _text(value)
        case (inspect.BoolType(), bool()) | (inspect.AnyType(), _):
            return value
        case _, bool():
            pass
        case (inspect.IntType(), int()) if -(2**63) <= value < 2**63:
            return value
        case (inspect.FloatType() | inspect.UnionType(), int() | float()) if math.isfinite(float(str(value))):
            return float(value) if isinstance(shape, inspect.FloatType) else value
        case (inspect.IntType(), int()) | (inspect.FloatType(), int() | float()):
            expected = "a number that fits in 64 bits"
    containers: dict[type, str] = {tuple: "an object", list: "a list"}
    found = containers.get(type(value)) or json.dumps(value)[:40]
    reading.errors.append((path, f"Expected {expected}, not {found}."))
    return None


def _fold_struct(
    members: tuple[tuple[str, Any], ...],
    shape: inspect.StructType,
    result: dict[str, Any],
    path: str,
    reading: DecodedJson,
) -> dict[str, Any]:
    fields = {field.encode_name.casefold(): field for field in shape.fields}
    for key, item in members:
        if not (field := fields.get(key.casefold())):
            reading.unknown.append((path, _text(key), tuple(field.encode_name for field in shape.fields)))
            continue
        name = field.encode_name
        if name in result:
            reading.repeated.append(join_path(path, name))
        if item is not None:
            result[name] = _fold(item, field.type, result.get(name), join_path(path, name), reading)
        elif not isinstance(field.type, inspect.StrType | inspect.BoolType | inspect.IntType | inspect.FloatType):
            result.pop(name, None)
    return result
