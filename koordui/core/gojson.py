"""Reads JSON and numbers as Koordinator's Go code does, where that differs from Python.

Struct fields match without regard to case, and unknown fields are skipped. ``null`` unsets a field. Inside a map or a
list it is the zero value. If a key is repeated, the last scalar wins, while maps and structs are merged.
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
D = TypeVar("D")
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)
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
    """The value of a JSON text, and everything that is wrong with it. Paths are like ``nodeConfigs.0.enable``."""

    value: Any = None
    """Plain dicts and lists. A struct has only the fields that are set, under their proper names."""
    errors: list[tuple[str, str]] = []
    """The path and the reason of each error. Go refuses the whole text if there is any."""
    unknown: list[tuple[str, str, tuple[str, ...]]] = []
    """For each skipped field: the path of its struct, its name, and the names that the struct does have."""
    repeated: list[str] = []
    """The path of each field that is written more than once."""

    @property
    def error(self) -> str:
        """The first error, with its path. Empty if there is none."""
        return ": ".join(filter(None, self.errors[0])) if self.errors else ""


def read(text: str, into: Any) -> DecodedJson:
    """Decodes the text as the type `into`. It never raises: errors are part of the result."""
    decoded = DecodedJson()
    try:
        # An object becomes a tuple of pairs, which keeps its repeated keys and tells it from a list.
        tree = json.loads(text, object_pairs_hook=tuple, parse_constant=_refuse_constant)
        decoded.value = _convert(tree, _type_info(into), None, "", decoded)
    except RecursionError:
        decoded.errors.append(("", "The JSON is nested too deeply."))
    except ValueError as error:
        decoded.errors.append(("", f"This is not JSON. {error}."))
    return decoded


def decode(text: str, into: type[T]) -> T:
    """Decodes the text into an instance of `into`. Raises ValueError."""
    decoded = read(text, into)
    if decoded.errors:
        raise ValueError(decoded.error)
    return msgspec.convert(decoded.value, into)


def decode_or(text: str | None, into: type[T], default: D) -> T | D:
    """Like `decode`, but returns `default` for a text that is absent or malformed."""
    decoded = read(text, into) if text else None
    return msgspec.convert(decoded.value, into) if decoded and not decoded.errors else default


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


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _valid_unicode(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _convert(value: Any, info: inspect.Type, earlier: Any, path: str, decoded: DecodedJson) -> Any:
    """Converts a value to the type in `info`. `earlier` is the value of the same key, if that is repeated."""
    if isinstance(info, inspect.UnionType) and info.includes_none:
        info = info.types[0]
    if isinstance(info, inspect.AnyType):
        info = _type_info({tuple: dict[str, Any], list: list[Any], float: float, str: str}.get(type(value), Any))
    expected, zero = _EXPECTED[type(info)]
    value = zero if value is None else value
    match info, value:
        case inspect.StructType(), tuple():
            return _convert_struct(value, info, earlier or {}, path, decoded)
        case inspect.DictType(), tuple():
            pairs = ((_valid_unicode(key), item) for key, item in value)
            items = {key: _convert(item, info.value_type, None, join_path(path, key), decoded) for key, item in pairs}
            return (earlier or {}) | items
        case inspect.ListType(), list():
            return [_convert(item, info.item_type, None, join_path(path, i), decoded) for i, item in enumerate(value)]
        case inspect.StrType() | inspect.UnionType(), str():
            return _valid_unicode(value)
        case (inspect.BoolType(), bool()) | (inspect.AnyType(), _):
            return value
        case _, bool():
            pass
        case (inspect.IntType(), int()) if -(2**63) <= value < 2**63:
            return value
        case (inspect.FloatType() | inspect.UnionType(), int() | float()) if math.isfinite(float(str(value))):
            return float(value) if isinstance(info, inspect.FloatType) else value
        case (inspect.IntType(), int()) | (inspect.FloatType(), int() | float()):
            expected = "a number that fits in 64 bits"
    containers: dict[type, str] = {tuple: "an object", list: "a list"}
    found = containers.get(type(value)) or json.dumps(value)[:40]
    decoded.errors.append((path, f"Expected {expected}, not {found}."))
    return None


def _convert_struct(
    members: tuple[tuple[str, Any], ...],
    info: inspect.StructType,
    result: dict[str, Any],
    path: str,
    decoded: DecodedJson,
) -> dict[str, Any]:
    fields = {field.encode_name.casefold(): field for field in info.fields}
    for key, item in members:
        if not (field := fields.get(key.casefold())):
            decoded.unknown.append((path, _valid_unicode(key), tuple(field.encode_name for field in info.fields)))
            continue
        name = field.encode_name
        if name in result:
            decoded.repeated.append(join_path(path, name))
        if item is not None:
            result[name] = _convert(item, field.type, result.get(name), join_path(path, name), decoded)
        elif not isinstance(field.type, inspect.StrType | inspect.BoolType | inspect.IntType | inspect.FloatType):
            result.pop(name, None)
    return result
