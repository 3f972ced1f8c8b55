"""A quota's spec as the fields that REST, forms and the history use, and back."""

from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec.structs import replace

from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import Quantity, QuantityError, parse_quantity, parse_user_quantity
from quotas.engine.records import (
    ALLOW_LENT,
    BUDGETS,
    IS_PARENT,
    NAMESPACES,
    OWNED_ANNOTATIONS,
    OWNED_LABELS,
    PARENT,
    ROOT,
    SHARED_WEIGHT,
    Spec,
    is_users_key,
    names_annotation,
    resource_annotation,
)

LABEL_FIELDS = {"parent": PARENT, "is_parent": IS_PARENT, "allow_lent": ALLOW_LENT}
ANNOTATION_FIELDS = {"shared_weight": SHARED_WEIGHT, "namespaces": NAMESPACES, "budgets": BUDGETS}

_LIST = (dict[str, Quantity | None], 'an object of quantities, such as {"cpu": "8"}')
_TEXTS = (dict[str, str | None], "an object of strings")
_FLAG = (bool, "true or false")
_TEXT = (str, "a string")
_TYPES: dict[str, tuple[Any, str]] = {
    "name": _TEXT,
    "namespace": _TEXT,
    "parent": _TEXT,
    "is_parent": _FLAG,
    "min": _LIST,
    "max": _LIST,
    "shared_weight": _LIST,
    "allow_lent": _FLAG,
    "namespaces": (list[str], "an array of names"),
    "budgets": _LIST,
    "labels": _TEXTS,
    "annotations": _TEXTS,
}
WRITABLE = tuple(_TYPES)


def present(name: str, spec: Spec) -> dict[str, Any]:
    """Quantities are strings, spelt as stored.

    ``labels`` and ``annotations`` hold the keys that no other field shows: the users' own, and malformed ones too.
    """
    labels, annotations = dict(spec.labels), dict(spec.annotations)
    return {
        "name": name,
        "namespace": spec.namespace,
        "parent": labels.pop(PARENT, "") or ("" if name == ROOT else ROOT),
        "is_parent": _take_flag(labels, IS_PARENT) == "true",
        "min": _strings(spec.min),
        "max": _strings(spec.max),
        "shared_weight": _take_list(annotations, SHARED_WEIGHT),
        "allow_lent": _take_flag(labels, ALLOW_LENT) != "false",
        "namespaces": _take_names(annotations),
        "budgets": _take_list(annotations, BUDGETS),
        "labels": labels,
        "annotations": annotations,
    }


def _strings(quantities: Mapping[str, Quantity | None]) -> dict[str, str]:
    return {key: str(quantities[key] or 0) for key in sorted(quantities)}


def _take_flag(labels: dict[str, str], key: str) -> str:
    return labels.pop(key) if labels.get(key) in ("true", "false") else ""


def _take_list(annotations: dict[str, str], key: str) -> dict[str, str]:
    if key not in annotations:
        return {}
    try:
        resource_annotation(annotations[key])
    except ValueError:
        return {}
    return _strings(msgspec.json.decode(annotations.pop(key) or "null") or {})


def _take_names(annotations: dict[str, str]) -> list[str]:
    try:
        names = names_annotation(annotations.get(NAMESPACES, ""))
    except ValueError:
        return []
    annotations.pop(NAMESPACES, None)
    return list(names)


def merge(name: str, spec: Spec, patch: Mapping[str, Any]) -> Spec:
    """Apply a JSON merge patch of the fields of `present`. Whatever keeps its value stays exactly as written.

    Raises Invalid.
    """
    if problems := [problem for field, value in patch.items() for problem in _problems(name, field, value)]:
        raise Invalid(problems)
    return patched(name, spec, patch)


def amount_at(path: str, value: Any) -> object:
    """The amount, if `path` is that of a quantity among the fields of `present`. Any other value stays as it is."""
    field, dot, _ = path.partition(".")
    with suppress(QuantityError):
        return parse_quantity(value) if dot and _TYPES[field] is _LIST else value
    return value


def patched(name: str, spec: Spec, patch: Mapping[str, Any]) -> Spec:
    """`merge`, for a patch that was made from stored quotas and so needs no checks."""
    shown = present(name, spec)
    edited = {
        field: new for field, value in patch.items() if (new := _merged(field, shown[field], value)) != shown[field]
    }
    labels = _rest(spec.labels, shown["labels"], edited.get("labels"))
    annotations = _rest(spec.annotations, shown["annotations"], edited.get("annotations"))
    for field, value in edited.items():
        if field in LABEL_FIELDS:
            _put(labels, LABEL_FIELDS[field], (value or ROOT) if field == "parent" else _json(value))
        elif field in ANNOTATION_FIELDS:
            _put(annotations, ANNOTATION_FIELDS[field], _json(value or None))
    bounds = {
        side: {key: stored[key] if shown[side].get(key) == text else text for key, text in edited[side].items()}
        for side, stored in (("min", spec.min), ("max", spec.max))
        if side in edited
    }
    namespace = edited.get("namespace") or spec.namespace
    return replace(spec, namespace=namespace, labels=labels, annotations=annotations, **bounds)


def _merged(field: str, shown: Any, value: Any) -> Any:
    if not isinstance(shown, dict):
        return value
    merged = {} if value is None else shown | value
    kept = {key: inner for key, inner in merged.items() if inner is not None}
    return kept if _TYPES[field] is _TEXTS else {key: str(quantity).strip() for key, quantity in kept.items()}


def _rest(stored: dict[str, str], shown: dict[str, str], edited: dict[str, str] | None) -> dict[str, str]:
    return {key: text for key, text in stored.items() if edited is None or key not in shown} | (edited or {})


def _json(value: Any) -> str | None:
    return None if value is None else msgspec.json.encode(value, order="sorted").decode()


def _put(target: dict[str, str], key: str, text: str | None) -> None:
    if text is None:
        target.pop(key, None)
    else:
        target[key] = text


def _problems(name: str, field: str, value: Any) -> list[Problem]:
    if field not in _TYPES:
        close = get_close_matches(field, WRITABLE, n=1)
        advice = f"Write {close[0]}." if close else f"The writable fields are {', '.join(WRITABLE)}."
        return [Problem("unknown_field", name, field, f"A quota has no field {field}. {advice}")]
    expected, wording = _TYPES[field]
    try:
        msgspec.convert(value, expected | None)
    except msgspec.ValidationError:
        return [Problem("invalid", name, field, f"{field} must be {wording}.")]
    if field == "name" and value != name:
        return [Problem("immutable", name, field, "A quota cannot be renamed. Create another, and delete this one.")]
    entries = value.items() if isinstance(value, dict) else ()
    return [problem for key, inner in entries if inner is not None and (problem := _entry(name, field, key, inner))]


def _entry(name: str, field: str, key: str, value: Quantity) -> Problem | None:
    if field in ("labels", "annotations"):
        if is_users_key(key) or key in (OWNED_LABELS if field == "labels" else OWNED_ANNOTATIONS):
            return None
        message = f"{key} belongs to a controller and is no setting of a quota, so koordui does not write it."
        return Problem("not_owned", name, f"{field}.{key}", message)
    try:
        parse_user_quantity(value)
    except QuantityError as error:
        return Problem("invalid_quantity", name, f"{field}.{key}", str(error))
    return None
