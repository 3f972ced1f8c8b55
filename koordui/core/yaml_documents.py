"""Reads and writes YAML documents, with limits on nesting and on what aliases expand to.

Scalars stay text, so ``0.1`` and a twenty-digit label keep every digit. Whoever reads a field knows its type. With
`typed`, scalars get the types that kubectl gives them instead. Nulls are dropped, as ``kubectl apply`` drops them.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000
MAX_ALIASED_CHARACTERS = 16 * 2**20
TOO_DEEP = f"The document is nested too deeply. The limit is {MAX_DEPTH} levels."
RESOURCE_LISTS = frozenset({"min", "max", "used", "requests", "limits", "overhead", "allocatable", "capacity"})
TEXT_MAPS = frozenset({"labels", "annotations", "data"})

_BOOLEANS = {
    spelling: word in ("true", "yes", "y", "on")
    for word in ("true", "yes", "y", "on", "false", "no", "n", "off")
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]{1,22}|0[bB][01]{1,64}|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float")}
_PLAIN: dict[str, str | None] = {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_PLAIN |= dict.fromkeys(("", "~", "null", "Null", "NULL"))
_ADVICE = {
    "nesting": TOO_DEEP,
    "document start": "Put a line with --- between documents.",
    r"\btab\b|cannot start any": "Indent with spaces and not tabs, and remove or quote a stray ` or @.",
    "mapping values": "Check the indentation, and that an ordinary space follows each colon. JSON has no comments.",
}
_KEY = "\0key"
"""Passed as the name of the field while a mapping's key is read."""
_UNSPACED = re.compile(r"([^:]+):(.+)")
_OCTAL = re.compile(r"0+[1-7][0-7]{1,20}")


class YamlError(ValueError):
    """The message starts with the line, where there is one."""


def load_yaml(data: bytes, *, typed: bool = False, unique_keys: bool = True) -> Iterator[Any]:
    """Yields each document, or None for an empty one. The encoding is detected. Raises YamlError.

    Without `unique_keys`, a key may be repeated, and its last value counts.
    """
    try:
        yield from _YamlBuilder(data, typed, unique_keys).documents()
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise YamlError(f"{line}This is not valid YAML or JSON: {error.problem}. {_advice(error)}".rstrip()) from None
    except yaml.YAMLError:
        raise YamlError("This is not text in UTF-8, or in UTF-16 with a byte order mark. Save it as UTF-8.") from None


def _advice(error: yaml.MarkedYAMLError) -> str:
    return next((advice for words, advice in _ADVICE.items() if re.search(words, str(error.problem))), "")


def _error_at(event: Any, message: str) -> YamlError:
    return YamlError(f"line {event.start_mark.line + 1}: {message}")


class _YamlBuilder:
    """Builds values from parser events. A loader would compose the whole input before any limit could apply."""

    def __init__(self, data: bytes, typed: bool, unique_keys: bool) -> None:
        self.typed, self.unique_keys = typed, unique_keys
        self.in_text = False
        """Whether the parser is inside unquoted JSON where text is needed, such as an annotation's value."""
        self.next: Any = yaml.CSafeLoader(data).get_event
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}
        self.values = self.characters = self.deepest = 0
        self.aliased_values = self.aliased_characters = 0

    def documents(self) -> Iterator[Any]:
        while event := self.next():
            if type(event) is yaml.DocumentStartEvent:
                self.anchors.clear()
                yield self.value(self.next(), 1, "")

    def value(self, event: Any, depth: int, field: str) -> Any:
        if type(event) is yaml.AliasEvent:
            return self.alias(event, depth)
        if not event.anchor:
            return self.node(event, depth, field)
        values, characters, deepest = self.values, self.characters, self.deepest
        self.deepest = depth
        value = self.node(event, depth, field)
        self.anchors[event.anchor] = value, self.values - values, self.characters - characters, self.deepest - depth
        self.deepest = max(self.deepest, deepest)
        return value

    def node(self, event: Any, depth: int, field: str) -> Any:
        self.values += 1
        if type(event) is yaml.ScalarEvent:
            self.characters += len(event.value)
            if (self.typed or self.in_text) and field != _KEY and (event.implicit[0] or event.tag in _TYPED_TAGS):
                return _typed(event.value)
            return _PLAIN.get(event.value, event.value) if event.implicit[0] else event.value
        self.descend(event, depth)
        if type(event) is yaml.MappingStartEvent:
            return self.mapping(depth, field)
        items = []
        while type(event := self.next()) is not yaml.SequenceEndEvent:
            if (item := self.value(event, depth + 1, "")) is not None:
                items.append(item)
        return items

    def descend(self, event: Any, depth: int) -> None:
        if depth > self.deepest:
            self.deepest = depth
            if depth > MAX_DEPTH:
                raise _error_at(event, TOO_DEEP)

    def mapping(self, depth: int, field: str) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        while type(event := self.next()) is not yaml.MappingEndEvent:
            key = self.value(event, depth + 1, _KEY)
            if not isinstance(key, str):
                raise _error_at(event, "A key must be text. If this is a template, render it first.")
            if key in entries and self.unique_keys:
                raise _error_at(event, f"The key {key[:80]!r} appears twice. Remove one, or put --- between documents.")
            event, was_in_text = self.next(), self.in_text
            self.in_text |= field in TEXT_MAPS and type(event) is not yaml.ScalarEvent
            value, self.in_text = self.value(event, depth + 1, key), was_in_text
            if value is None and (pair := _UNSPACED.fullmatch(key)):
                # Keep the entry, so that it is in the quoted JSON that the error message suggests.
                if self.in_text:
                    key, value = pair[1], _typed(pair[2])
                elif field in RESOURCE_LISTS or field in TEXT_MAPS:
                    advice = f"Put a space after the colon: {pair[1][:80]}: {pair[2][:80]}."
                    raise _error_at(event, f"YAML reads {key[:80]} as a key with no value. {advice}")
            entries[key] = value
            is_quantity = field in RESOURCE_LISTS and type(event) is yaml.ScalarEvent
            if is_quantity and event.implicit[0] and _OCTAL.fullmatch(text := event.value):
                raise _error_at(event, f"kubectl reads {text} as an octal number. Write {int(text)} or {int(text, 8)}.")
        if "<<" in entries:
            entries = _merged(event, entries.pop("<<")) | entries
        return {key: value for key, value in entries.items() if value is not None}

    def alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise _error_at(event, f"The alias *{event.anchor[:80]} has no anchor before it, or is inside that anchor.")
        value, values, characters, height = self.anchors[event.anchor]
        self.values += values
        self.characters += characters
        self.aliased_values += values
        self.aliased_characters += characters
        if self.aliased_values > MAX_ALIASED_VALUES or self.aliased_characters > MAX_ALIASED_CHARACTERS:
            limit = f"{MAX_ALIASED_VALUES:,} values or {MAX_ALIASED_CHARACTERS >> 20} MiB"
            raise _error_at(event, f"The aliases expand to more than the limit of {limit}.")
        self.descend(event, depth + height)
        return value


def _typed(text: str) -> str | bool | int | float | None:
    """An unquoted scalar as kubectl reads it, which is by YAML 1.1."""
    digits = text if text.startswith("_") else text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return _BOOLEANS.get(text, _PLAIN.get(text, text))


def _merged(event: Any, sources: Any) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for source in reversed(sources) if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise _error_at(event, "Only mappings can be merged with <<.")
        merged |= source
    return merged


class _YamlDumper(yaml.CSafeDumper):
    """Quotes all text that could be a number or a boolean: kubectl knows more spellings of those than PyYAML does."""

    def text(self, value: str) -> yaml.ScalarNode:
        risky = value[:1] in "0123456789+-." or value.lower() in ("y", "n")
        style = "|" if "\n" in value else '"' if risky else None
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_YamlDumper.add_representer(str, _YamlDumper.text)


def dump_yaml(manifests: Iterable[object]) -> str:
    return yaml.dump_all(manifests, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True, width=2**16)
