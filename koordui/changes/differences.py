"""Field by field, how one JSON value differs from another."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec


class Difference(NamedTuple):
    field: str
    before: str | None
    after: str | None


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if value == {} and "[" in path:
        # A rule's empty selector matches every node, and a missing one none.
        yield path, "{}"
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for index, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{index}]")
    elif value not in (None, [], ""):
        yield path or "value", value if isinstance(value, str) else msgspec.json.encode(value).decode()


def differences(before: Any, after: Any) -> list[Difference]:
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return [
        Difference(field, old.get(field), new.get(field)) for field in old | new if old.get(field) != new.get(field)
    ]
