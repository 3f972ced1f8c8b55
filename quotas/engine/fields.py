"""Converts a quota's spec to the fields that REST, the forms and the history use, and applies patches to it."""

from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec.structs import replace

from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import Quantity, QuantityError, parse_quantity, parse_user_quantity
from quotas.engine import records
from quotas.engine.records import ALLOW_LENT, BUDGETS, IS_PARENT, NAMESPACES, PARENT, ROOT, SHARED_WEIGHT, Spec

LABEL_FIELDS = {records.FIELD_NAMES[key]: key for key in (PARENT, IS_PARENT, ALLOW_LENT)}
ANNOTATION_FIELDS = {records.FIELD_NAMES[key]: key for key in (SHARED_WEIGHT, NAMESPACES, BUDGETS)}

_QUANTITIES = (dict[str, Quantity | None], 'an object of quantities, such as {"cpu": "8"}')
_STRING_MAP = (dict[str, str | None], "an object of strings")
_FLAG = (bool, "true or false")
_STRING = (str, "a string")
_TYPES: dict[str, tuple[Any, str]] = {
    "name": _STRING,
    "namespace": _STRING,
    "parent": _STRING,
    "is_parent": _FLAG,
    "min": _QUANTITIES,
    "max": _QUANTITIES,
    "shared_weight": _QUANTITIES,
    "allow_lent": _FLAG,
    "namespaces": (list[str], "an array of names"),
    "budgets": _QUANTITIES,
    "labels": _STRING_MAP,
    "annotations": _STRING_MAP,
}
WRITABLE = tuple(_TYPES)


def spec_to_fields(name: str, spec: Spec) -> dict[str, Any]:
    """Each quantity becomes a string, written as it is stored.

    ``labels`` and ``annotations`` hold the keys that no other field shows: the users' own, and malformed ones too.
    """
    labels, annotations = dict(spec.labels), dict(spec.annotations)
    return {
        "name": name,
        "namespace": spec.namespace,
        "parent": labels.pop(PARENT, "") or ("" if name == ROOT else ROOT),
        "is_parent": _pop_flag(labels, IS_PARENT) == "true",
        "min": _strings(spec.min),
        "max": _strings(spec.max),
        "shared_weight": _pop_quantities(annotations, SHARED_WEIGHT),
        "allow_lent": _pop_flag(labels, ALLOW_LENT) != "false",
        "namespaces": _pop_namespaces(annotations),
        "budgets": _pop_quantities(annotations, BUDGETS),
        "labels": labels,
        "annotations": annotations,
    }


def _strings(quantities: Mapping[str, Quantity | None]) -> dict[str, str]:
    return {key: str(quantities[key] or 0) for key in sorted(quantities)}


def _pop_flag(labels: dict[str, str], key: str) -> str:
    return labels.pop(key) if labels.get(key) in ("true", "false") else ""


def _pop_quantities(annotations: dict[str, str], key: str) -> dict[str, str]:
    if key not in annotations:
        return {}
    try:
        records.resource_annotation(annotations[key])
    except ValueError:
        return {}
    return _strings(msgspec.json.decode(annotations.pop(key) or "null") or {})


def _pop_namespaces(annotations: dict[str, str]) -> list[str]:
    try:
        names = records.names_annotation(annotations.get(NAMESPACES, ""))
    except ValueError:
        return []
    annotations.pop(NAMESPACES, None)
    return list(names)


def apply_patch(name: str, spec: Spec, patch: Mapping[str, Any]) -> Spec:
    """Applies a JSON merge patch of the fields. A value that does not change stays exactly as it was written.

    Raises Invalid.
    """
    if problems := [problem for field, value in patch.items() for problem in _field_errors(name, field, value)]:
        raise Invalid(problems)
    return apply_unchecked_patch(name, spec, patch)


def amount_at(path: str, value: Any) -> object:
    """The amount, if `path` leads to a quantity among the fields. Any other value is returned unchanged."""
    field, dot, _ = path.partition(".")
    with suppress(QuantityError):
        return parse_quantity(value) if dot and _TYPES[field] is _QUANTITIES else value
    return value


def apply_unchecked_patch(name: str, spec: Spec, patch: Mapping[str, Any]) -> Spec:
    """`apply_patch`, for a patch that was made from stored quotas and so needs no checks."""
    current = spec_to_fields(name, spec)
    edited = {
        field: new
        for field, value in patch.items()
        if (new := _merged_value(field, current[field], value)) != current[field]
    }
    labels = _with_edited_entries(spec.labels, current["labels"], edited.get("labels"))
    annotations = _with_edited_entries(spec.annotations, current["annotations"], edited.get("annotations"))
    for field, value in edited.items():
        if field in LABEL_FIELDS:
            _set_or_remove(labels, LABEL_FIELDS[field], (value or ROOT) if field == "parent" else _json(value))
        elif field in ANNOTATION_FIELDS:
            _set_or_remove(annotations, ANNOTATION_FIELDS[field], _json(value or None))
    limits = {
        side: {key: stored[key] if current[side].get(key) == text else text for key, text in edited[side].items()}
        for side, stored in spec.limits.items()
        if side in edited
    }
    namespace = edited.get("namespace") or spec.namespace
    return replace(spec, namespace=namespace, labels=labels, annotations=annotations, **limits)


def _merged_value(field: str, current: Any, value: Any) -> Any:
    if not isinstance(current, dict):
        return value
    merged = {} if value is None else current | value
    kept = {key: inner for key, inner in merged.items() if inner is not None}
    return kept if _TYPES[field] is _STRING_MAP else {key: str(quantity).strip() for key, quantity in kept.items()}


def _with_edited_entries(
    stored: dict[str, str], current: dict[str, str], edited: dict[str, str] | None
) -> dict[str, str]:
    return {key: text for key, text in stored.items() if edited is None or key not in current} | (edited or {})


def _json(value: Any) -> str | None:
    return None if value is None else msgspec.json.encode(value, order="sorted").decode()


def _set_or_remove(target: dict[str, str], key: str, text: str | None) -> None:
    if text is None:
        target.pop(key, None)
    else:
        target[key] = text


def _field_errors(name: str, field: str, value: Any) -> list[Problem]:
    if field not in _TYPES:
        close = get_close_matches(field, WRITABLE, n=1)
        advice = f"Write {close[0]}." if close else f"The writable fields are {', '.join(WRITABLE)}."
        return [Problem("unknown_field", name, field, f"A quota has no field {field}. {advice}")]
    expected, description = _TYPES[field]
    try:
        msgspec.convert(value, expected | None)
    except msgspec.ValidationError:
        return [Problem("invalid", name, field, f"{field} must be {description}.")]
    if field == "name" and value != name:
        return [Problem("immutable", name, field, "A quota cannot be renamed. Create another, and delete this one.")]
    entries = value.items() if isinstance(value, dict) else ()
    return [
        problem for key, inner in entries if inner is not None and (problem := _entry_error(name, field, key, inner))
    ]


def _entry_error(name: str, field: str, key: str, value: Quantity) -> Problem | None:
    if field in ("labels", "annotations"):
        if records.is_users_key(key) or key in (
            records.OWNED_LABELS if field == "labels" else records.OWNED_ANNOTATIONS
        ):
            return None
        message = f"{key} is not a quota setting. A controller manages it, so koordui does not write it."
        return Problem("not_owned", name, f"{field}.{key}", message)
    try:
        parse_user_quantity(value)
    except QuantityError as error:
        return Problem("invalid_quantity", name, f"{field}.{key}", str(error))
    return None
