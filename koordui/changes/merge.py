"""Comparing JSON values field by field, and merging one person's edit of a value with another's."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from koordui.core.gojson import join_path

_ABSENT: Any = object()

Versions = list[Any]
"""Three values: what the author saw, what they changed it to, and what is there now."""


class Merge:
    """A three-way merge. `value` has both edits. `conflicts` lists the fields that both changed, where the author wins.

    A list counts as one field, unless `keyed` has a function for its path that identifies its items. `normalize`
    returns equal results for two ways of writing the same value.
    """

    def __init__(
        self,
        versions: Versions,
        keyed: Mapping[str, Callable[[dict[str, Any]], str]] | None = None,
        normalize: Callable[[str, Any], object] = lambda path, value: value,
    ) -> None:
        self.keyed, self.normalize = keyed or {}, normalize
        self.conflicts: list[str] = []
        self.value = self._merge(versions, "")

    def _merge(self, versions: Versions, path: str) -> Any:
        base, mine, theirs = (value if value is _ABSENT else self.normalize(path, value) for value in versions)
        if mine in (base, theirs):
            return versions[2]
        if theirs == base:
            return versions[1]
        if path in self.keyed and (items := _by_key(versions, self.keyed[path])):
            return self._items(items, path)
        if isinstance(mine, dict) and isinstance(theirs, dict):
            return self._members([base if isinstance(base, dict) else {}, mine, theirs], path)
        self.conflicts.append(path)
        return versions[1]

    def _members(self, versions: Versions, path: str) -> dict[str, Any]:
        _, mine, theirs = versions
        merged = {
            key: self._merge([version.get(key, _ABSENT) for version in versions], join_path(path, key))
            for key in theirs | mine
        }
        return {key: value for key, value in merged.items() if value is not _ABSENT}

    def _items(self, versions: Versions, path: str) -> list[Any]:
        base, mine, theirs = versions

        def reorders(items: dict[str, Any]) -> bool:
            kept = [key for key in base if key in items]
            return list(items)[: len(kept)] != kept

        if reorders(mine) and reorders(theirs):
            self.conflicts.append(f"the order of {path}")
        merged = self._members(versions, path)
        return [merged[key] for key in (mine | theirs if reorders(mine) else theirs | mine) if key in merged]


def _by_key(versions: Versions, key_of: Callable[[dict[str, Any]], str]) -> Versions | None:
    """Each list as a mapping. None if the keys do not tell the items apart."""
    keyed = []
    for version in versions:
        items = [] if version is _ABSENT else version
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            return None
        keyed.append({key_of(item): item for item in items})
        if len(keyed[-1]) < len(items):
            return None
    return keyed


def merge_patch(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON merge patch that turns one object into the other."""
    patch = {}
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if was != now:
            patch[key] = merge_patch(was, now) if isinstance(was, dict) and isinstance(now, dict) else now
    return patch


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


def json_pointer(*keys: str) -> str:
    """The path to a nested member, for a JSON Patch."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
