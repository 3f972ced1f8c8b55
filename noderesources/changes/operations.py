"""Builds the operations that change a policy, and reads the documents in them.

A document has the exact ``text`` of one ConfigMap key, and the ``kind`` of policy to read it as. A document that was
read from the cluster also has ``stored``, and ``from_helm`` if Helm wrote it. An operation names a policy by its kind,
such as ``colocation``. It names a misspelled key, which Koordinator does not read, as ``unread:KEY``.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from koordui.changes.operations import FROM_HELM, Document, Operation
from koordui.core.capabilities import NEWEST_RELEASE, Release
from koordui.core.problems import Invalid
from noderesources.engine.checks import decoding_errors, size_error, unread_keys
from noderesources.engine.fields import COLOCATION, CONFIG_KEYS
from noderesources.engine.policies import read_document

KIND = "policy"
UNREAD = "unread:"
RULES = "nodeConfigs"


def config_map_key(name: str) -> str:
    return CONFIG_KEYS.get(name) or name.removeprefix(UNREAD)


def documents_in(data: Mapping[str, str], from_helm: Collection[str] = ()) -> dict[str, Document]:
    kinds = {kind: kind for kind, key in CONFIG_KEYS.items() if key in data}
    kinds |= {UNREAD + key: kind for key, kind in unread_keys(data).items()}
    documents: dict[str, Document] = {}
    for name, kind in kinds.items():
        key = config_map_key(name)
        marks = {FROM_HELM: True} if key in from_helm else {}
        documents[name] = {"kind": kind, "text": data[key], "stored": True, **marks}
    return documents


def text_of(kind: str, document: Document) -> str:
    """The document's text, or ``{}`` if it is missing or empty in a way that makes Koordinator use the defaults."""
    return "{}" if document is None or (kind == COLOCATION and not document["text"]) else document["text"]


def parse_object(text: str) -> dict[str, Any] | None:
    """The JSON object in a text, or None if the text is anything else."""
    try:
        return None if size_error(text) else msgspec.json.decode(text, type=dict[str, Any])
    except ValueError:
        return None


def format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def normalize(kind: str, text: str) -> object:
    """Equal for texts that mean the same. A ratio of ``2.0`` is ``2``, but an integer cannot be ``60.0``."""
    if parse_object(text) is None or (decoded := read_document(kind, text, NEWEST_RELEASE)).errors:
        return text
    return decoded.value, decoded.repeated, json.loads(text, parse_float=_plain_number)


def _plain_number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def replace_policy(kind: str, before: Document, text: str, release: Release) -> Operation:
    """The operation that gives a policy this text. Raises Invalid if it is empty, or malformed and stored already."""
    if text in ("", text_of(kind, before)) and (problems := decoding_errors(kind, text, release)):
        raise Invalid(problems)
    still_unset = text_of(kind, before) == "{}" and parse_object(text) == {}
    return Operation(KIND, kind, before, before if still_unset else {"kind": kind, "text": text})
