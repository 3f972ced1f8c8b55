"""The ConfigMap's keys as documents of the write path.

A document has the exact ``text`` of one key and the ``kind`` of policy to read it as. One that was read from the
cluster also has ``stored``. A policy goes by its kind, and a key that looks meant for one, but that nothing reads, by
``unread:KEY``.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from koordui.changes.operations import Document, Operation
from koordui.core.problems import Invalid, Problem
from noderesources.engine.checks import size_error, unread_keys
from noderesources.engine.fields import COLOCATION, CONFIG_KEYS
from noderesources.engine.policies import read_document

KIND = "policy"
UNREAD = "unread:"


def key_of(name: str) -> str:
    return CONFIG_KEYS.get(name) or name.removeprefix(UNREAD)


def documents_in(data: Mapping[str, str]) -> dict[str, Document]:
    kinds = {kind: kind for kind, key in CONFIG_KEYS.items() if key in data}
    kinds |= {UNREAD + key: kind for key, kind in unread_keys(data).items()}
    return {name: {"kind": kind, "text": data[key_of(name)], "stored": True} for name, kind in kinds.items()}


def text_of(kind: str, document: Document) -> str:
    """With ``{}`` for each way in which Koordinator is told to use the defaults."""
    return "{}" if document is None or (kind == COLOCATION and not document["text"]) else document["text"]


def malformations(kind: str, text: str) -> list[Problem]:
    return [Problem("malformed", kind, path, reason) for path, reason in read_document(kind, text).errors]


def parse_object(text: str) -> dict[str, Any] | None:
    """The JSON object that a text holds, if it is one."""
    try:
        return None if size_error(text) else msgspec.json.decode(text, type=dict[str, Any])
    except ValueError:
        return None


def pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def meaning(kind: str, text: str) -> object:
    """Equal for two texts that say the same. ``2.0`` is ``2`` in a ratio, but ``60.0`` spoils a whole number."""
    if (value := parse_object(text)) is None or (reading := read_document(kind, text)).errors:
        return text
    return reading.value, reading.repeated, _without_points(value)


def _without_points(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_points(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_points(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def replace_policy(kind: str, before: Document, text: str) -> Operation:
    """The operation that gives a policy this text. Raises Invalid if it is empty, or malformed and stored already."""
    if text in ("", text_of(kind, before)) and (problems := malformations(kind, text)):
        raise Invalid(problems)
    still_unset = text_of(kind, before) == "{}" and parse_object(text) == {}
    return Operation(KIND, kind, before, before if still_unset else {"kind": kind, "text": text})
