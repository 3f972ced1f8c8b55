"""Finds what ``kubectl apply`` or the API server would refuse in a manifest that koordui can read.

Quotas, profiles and ConfigMaps are checked against their whole schema. Other objects are checked only in their
metadata, and workloads also in the fields that decide their quota check.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any

import msgspec

from koordui.cli.evaluate.objects import KINDS, is_used, is_workload
from koordui.core.gojson import join_path
from koordui.core.manifests import Manifest
from koordui.core.problems import MAX_PROBLEMS, Problem
from quotas.engine.manifests import METADATA_FIELDS, unknown_field_message
from quotas.engine.plan import ANNOTATION_KEY, LABEL_KEY, LABEL_VALUE, NAMESPACE_NAME, OBJECT_NAME, NameRule
from quotas.engine.workload_manifests import served_versions

MAX_ANNOTATION_BYTES = 256 * 1024
MAX_CONFIG_BYTES = 1024 * 1024
_BUILT_IN_GROUPS = ("", "apps", "batch", "extensions")

FieldErrors = Iterator[tuple[str, str, str]]
"""A code, a path and a message for each error."""
Schema = Callable[[Any, str], FieldErrors]
"""Checks the value at a path."""


def kubectl_errors(manifests: Iterable[Manifest], config_maps: Collection[str]) -> list[Problem]:
    """The manifests must have been read with ``typed=True``."""
    problems = (problem for manifest in manifests for problem in _manifest_errors(manifest, config_maps))
    return list(islice(problems, MAX_PROBLEMS))


def bare_lists(manifests: Iterable[Manifest]) -> Iterator[Problem]:
    """A plain array of objects gets only a warning, because scripts pass objects to ``evaluate`` in that form."""
    for source in dict.fromkeys(manifest.source for manifest in manifests if manifest.in_bare_list):
        message = f"{source}: kubectl takes a list of objects only with kind: List and apiVersion: v1."
        yield Problem("bare_list", source, "", message)


def _manifest_errors(manifest: Manifest, config_maps: Collection[str]) -> Iterator[Problem]:
    try:
        content = msgspec.json.decode(manifest.json)
    except (ValueError, RecursionError) as error:
        yield manifest.problem("invalid_field", "", f"{error}.")
        return
    used = is_used(manifest, config_maps)
    # Files such as kustomization.yaml are kept among manifests but never reach the API server.
    if used or "metadata" in content:
        yield from _api_version_errors(manifest)
        schema = (
            _WORKLOAD if is_workload(manifest) else _SCHEMAS.get(manifest.kind, _ANY_OBJECT) if used else _ANY_OBJECT
        )
        yield from (manifest.problem(*error) for error in schema(content, ""))


def _api_version_errors(manifest: Manifest) -> Iterator[Problem]:
    written = manifest.api_version
    kind = KINDS.get(manifest.kind)
    served = kind.api_version if kind else next(iter(served_versions(written, manifest.kind)), "")
    groups = (*_BUILT_IN_GROUPS, served.rpartition("/")[0]) if kind else _BUILT_IN_GROUPS
    if not written:
        advice = f" Add apiVersion: {served}." if served else ""
        yield manifest.problem("invalid_api_version", "apiVersion", f"kubectl needs this field.{advice}")
    # Another API group may have a kind of the same name, and an operator may serve several versions.
    elif served and written != served and written.rpartition("/")[0] in groups:
        message = f"The API server has no {manifest.kind} in {written[:320]}. Write {served}."
        yield manifest.problem("invalid_api_version", "apiVersion", message)


def _anything(value: Any, path: str) -> FieldErrors:
    yield from ()


def _text(value: Any, path: str) -> FieldErrors:
    if isinstance(value, dict | list):
        yield "invalid_field", path, "This must be text. Put it in quotes."
    elif not isinstance(value, str):
        read = f"the boolean {str(value).lower()}" if isinstance(value, bool) else "a number"
        yield "invalid_field", path, f"kubectl reads this as {read}, but it must be text. Quote it."


def _is_integer(value: Any) -> bool:
    """kubectl sends 2.0 as 2."""
    return type(value) in (int, float) and abs(value) < 2**63 and value == int(value)


def _integer(value: Any, path: str) -> FieldErrors:
    if not _is_integer(value):
        yield "invalid_field", path, "This must be a whole number, without quotes."


def _quantity(value: Any, path: str) -> FieldErrors:
    """A quantity in a custom resource. Built-in kinds also accept an unquoted fraction."""
    if isinstance(value, str):
        if value != value.strip():
            yield "invalid_quantity", path, "The API server refuses spaces around a quantity. Remove them."
    elif not _is_integer(value):
        message = f'Without quotes, the API server takes only a 64-bit whole number. Write "{value}".'
        yield "invalid_quantity", path, message


def _name(rule: NameRule, *, may_be_empty: bool = False) -> Schema:
    def check(value: Any, path: str) -> FieldErrors:
        yield from _text(value, path)
        if isinstance(value, str) and (value or not may_be_empty) and (message := rule.error(value)):
            yield "invalid_name", path, message

    return check


def _config_map_key(key: str, path: str) -> FieldErrors:
    if not re.fullmatch(r"[-._a-zA-Z0-9]{1,253}", key):
        message = f"{key[:80]!r} is not a valid key. Write up to 253 letters, digits, dashes, dots and underscores."
        yield "invalid_name", path, message


def _list_of(item_schema: Schema) -> Schema:
    def check(value: Any, path: str) -> FieldErrors:
        if not isinstance(value, list):
            yield "invalid_field", path, "This must be a list."
            return
        for index, item in enumerate(value):
            yield from () if item is None else item_schema(item, f"{path}[{index}]")

    return check


def _entries(value: Any, path: str) -> Iterator[tuple[str, Any, str]]:
    """Each key with its value and path. ``kubectl apply`` drops nulls."""
    for key, item in value.items():
        if item is not None:
            yield key, item, f"{path}.{key[:320]}".lstrip(".")


def _map_of(value_schema: Schema, key_schema: Schema = _anything, max_bytes: int | None = None) -> Schema:
    def check(value: Any, path: str) -> FieldErrors:
        if not isinstance(value, dict):
            yield "invalid_field", path, "This must be a mapping of keys to values."
            return
        for key, item, here in _entries(value, path):
            yield from key_schema(key, here)
            yield from value_schema(item, here)
        if max_bytes and sum(len(f"{key}{item}".encode()) for key, item in value.items()) > max_bytes:
            yield "too_large", path, f"The API server takes at most {max_bytes // 1024:,} KiB here."

    return check


@dataclass(frozen=True)
class _ObjectSchema:
    fields: Mapping[str, Schema]
    required: tuple[str, ...] = ()
    partial: bool = False
    """Whether it has more fields than these. If so, an unknown field is an error only if it looks like a typo."""

    def __call__(self, value: Any, path: str) -> FieldErrors:
        if not isinstance(value, dict):
            yield "invalid_field", path, "This must be a mapping of fields to values."
            return
        for key, item, here in _entries(value, path):
            if key in self.fields:
                yield from self.fields[key](item, here)
            elif not self.partial or get_close_matches(key[:64], self.fields, 1, 0.9):
                yield "unknown_field", here, unknown_field_message(key, self.fields)
        for key in self.required:
            if value.get(key) is None:
                yield "missing_field", join_path(path, key), "The API server needs this field."


_LABELS = _map_of(_name(LABEL_VALUE), _name(LABEL_KEY))
_METADATA_FIELDS: dict[str, Schema] = {
    **dict.fromkeys(METADATA_FIELDS, _text),
    **dict.fromkeys(("generation", "deletionGracePeriodSeconds"), _integer),
    **dict.fromkeys(("ownerReferences", "managedFields"), _list_of(_anything)),
    "namespace": _name(NAMESPACE_NAME, may_be_empty=True),
    "labels": _LABELS,
    "annotations": _map_of(_text, _name(ANNOTATION_KEY), MAX_ANNOTATION_BYTES),
    "finalizers": _list_of(_text),
}
_HEADER: dict[str, Schema] = {
    "apiVersion": _text,
    "kind": _text,
    "metadata": _ObjectSchema(_METADATA_FIELDS | {"name": _name(OBJECT_NAME)}, required=("name",)),
}
_METADATA = _ObjectSchema(_METADATA_FIELDS)
_ANY_OBJECT = _ObjectSchema({"metadata": _METADATA}, partial=True)

_QUANTITIES = _map_of(_quantity)
_QUOTA_SPEC = _ObjectSchema({"min": _QUANTITIES, "max": _QUANTITIES})
_EXPRESSION = _ObjectSchema({"key": _text, "operator": _text, "values": _list_of(_text)}, required=("key", "operator"))
_SELECTOR = _ObjectSchema({"matchLabels": _map_of(_text), "matchExpressions": _list_of(_EXPRESSION)})
_PROFILE_SPEC = _ObjectSchema(
    {"quotaName": _text, "nodeSelector": _SELECTOR, "quotaLabels": _map_of(_text), "resourceRatio": _text},
    required=("quotaName", "nodeSelector"),
)

_CONTAINER = _ObjectSchema(
    {
        "resources": _ObjectSchema({"requests": _map_of(_anything), "limits": _map_of(_anything), "claims": _anything}),
        "env": _list_of(_ObjectSchema({"value": _text}, partial=True)),
        **dict.fromkeys(("command", "args"), _list_of(_text)),
    },
    partial=True,
)
_POD_SPEC = _ObjectSchema(
    {
        **dict.fromkeys(("containers", "initContainers"), _list_of(_CONTAINER)),
        "nodeSelector": _LABELS,
        "schedulerName": _text,
        "priority": _integer,
    },
    partial=True,
)
_WORKLOAD_FIELDS: dict[str, Schema] = {
    **dict.fromkeys(("replicas", "parallelism", "completions"), _integer),
    "selector": _SELECTOR,
    "template": _ObjectSchema({"metadata": _METADATA, "spec": _POD_SPEC}, partial=True),
}
_JOB_TEMPLATE = _ObjectSchema({"metadata": _METADATA, "spec": _ObjectSchema(_WORKLOAD_FIELDS, partial=True)})
# A Job is often made with generateName and kubectl create, so it needs no name.
_WORKLOAD_HEADER: dict[str, Schema] = _HEADER | {
    "metadata": _ObjectSchema(_METADATA_FIELDS | {"name": _name(OBJECT_NAME)}),
    "status": _anything,
}
_WORKLOAD = _ObjectSchema(
    _WORKLOAD_HEADER | {"spec": _ObjectSchema(_WORKLOAD_FIELDS | {"jobTemplate": _JOB_TEMPLATE}, partial=True)}
)

_CONFIG_FIELDS: dict[str, Schema] = {
    "data": _map_of(_text, _config_map_key, MAX_CONFIG_BYTES),
    "binaryData": _map_of(_text),
    "immutable": _anything,
}

_SCHEMAS: dict[str, Schema] = {
    "ElasticQuota": _ObjectSchema(_HEADER | {"spec": _QUOTA_SPEC, "status": _ObjectSchema({"used": _QUANTITIES})}),
    "ElasticQuotaProfile": _ObjectSchema(_HEADER | {"spec": _PROFILE_SPEC, "status": _ObjectSchema({})}),
    "ConfigMap": _ObjectSchema(_HEADER | _CONFIG_FIELDS),
    "Pod": _ObjectSchema(_WORKLOAD_HEADER | {"spec": _POD_SPEC}),
}
