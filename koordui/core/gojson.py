"""JSON read the way Koordinator's Go code reads it, where that differs from Python."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")
_shape: Callable[[type], inspect.Type] = cache(inspect.type_info)


def decode(text: str, into: type[T]) -> T:
    """Struct fields match without regard to case, and ``null`` leaves one unset. Raises ValueError."""
    try:
        return msgspec.convert(_fold(msgspec.json.decode(text), _shape(into)), into)
    except RecursionError:
        raise ValueError("The JSON is nested too deeply") from None


def _fold(value: Any, shape: inspect.Type) -> Any:
    match shape, value:
        case inspect.UnionType(), _:
            for member in shape.types:
                value = _fold(value, member)
        case inspect.StructType(), dict() | None:
            fields = {field.encode_name.lower(): field for field in shape.fields}
            return {
                field.encode_name: _fold(item, field.type)
                for key, item in (value or {}).items()
                if item is not None and (field := fields.get(key.lower()))
            }
        case inspect.ListType(), list():
            return [_fold(item, shape.item_type) for item in value]
        case inspect.DictType(), dict():
            return {key: _fold(item, shape.value_type) for key, item in value.items()}
    return value
