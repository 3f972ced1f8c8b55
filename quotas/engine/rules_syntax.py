"""What the API server requires of names and quantities, before the webhook sees them."""

import re
from collections.abc import Iterator

import msgspec

from koordui.core.problems import Problem
from koordui.core.quantity import QuantityError, parse_user_quantity
from quotas.engine import records
from quotas.engine.records import Quota, Spec

MAX_RESOURCES = 100
MAX_BYTES = 64 * 1024
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(?:\.{_LABEL})*"
_VALUE = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{_SUBDOMAIN}/)?{_VALUE}"
_ENDS = "and starts and ends with a letter or digit."
_LABEL_FIELDS = {records.PARENT: "parent", records.TREE_ID: "tree"}


def _matches(pattern: str, text: str, length: int) -> bool:
    return len(text) <= length and re.fullmatch(pattern, text) is not None


def _namespace(name: str, field: str, namespace: str) -> Iterator[Problem]:
    if not _matches(_LABEL, namespace, 63):
        rule = f"It has up to 63 lower-case letters, digits and dashes, {_ENDS}"
        yield Problem("invalid_name", name, field, f"{namespace[:80]!r} is not a namespace name. {rule}")


def unreadable_quantities(name: str, spec: Spec, stored: Spec | None) -> Iterator[Problem]:
    for side, quantities in (("min", spec.min), ("max", spec.max)):
        for key, quantity in quantities.items():
            try:
                if stored and getattr(stored, side).get(key) == quantity:
                    continue
                parse_user_quantity(quantity)
                # Kubernetes' parser reads a bare suffix as zero, but the schema of ElasticQuota refuses it.
                if not re.match(r"\s*[-+]?\.?[0-9]", str(quantity)):
                    raise QuantityError(f"{quantity!r} is not a quantity. Start it with a number.")
            except QuantityError as error:
                yield Problem("invalid_quantity", name, f"{side}.{key}", str(error))


def oversize(name: str, spec: Spec, stored: Spec | None) -> Iterator[Problem]:
    """A quota that is beyond a limit already may stay as large as it is."""

    def resources(of: Spec | None) -> int:
        return len(of.min.keys() | of.max.keys()) if of else 0

    def size(of: Spec | None) -> int:
        return len(msgspec.json.encode(of))

    if (count := resources(spec)) > max(MAX_RESOURCES, resources(stored)):
        yield Problem("too_large", name, "max", f"A quota limits at most {MAX_RESOURCES} resources, not {count:,}.")
    elif size(spec) > max(MAX_BYTES, size(stored)):
        message = f"The limits, labels and annotations of a quota may take at most {MAX_BYTES // 1024} KiB together."
        yield Problem("too_large", name, "", message)


def syntax(quota: Quota) -> Iterator[Problem]:
    name, spec = quota.name, quota.spec
    if not _matches(_SUBDOMAIN, name, 253):
        rule = f"It has up to 253 lower-case letters, digits, dashes and dots, {_ENDS}"
        yield Problem("invalid_name", name, "name", f"{name[:80]!r} is not a quota name. {rule}")
    yield from _namespace(name, "namespace", spec.namespace)
    for namespace in quota.namespaces:
        yield from _namespace(name, "namespaces", namespace)
    for key, value in spec.labels.items():
        if value and not _matches(_VALUE, value, 63):
            rule = f"A label has up to 63 letters, digits, dashes, dots and underscores, {_ENDS}"
            message = f"{value[:80]!r} cannot be the label {key}. {rule}"
            yield Problem("invalid_name", name, _LABEL_FIELDS.get(key, f"labels.{key}"), message)
    for section, entries in (("labels", spec.labels), ("annotations", spec.annotations)):
        for key in entries:
            if not _matches(_KEY, key.lower() if section == "annotations" else key, 317):
                message = f"{key[:80]!r} cannot be the key of one of the {section}. Write one such as example.com/team."
                yield Problem("invalid_name", name, f"{section}.{key}", message)
    for side, keys in (("min", spec.min), ("max", spec.max)):
        for key in keys:
            if not _matches(_KEY, key, 317):
                message = f"{key[:80]!r} is not a resource name. Write one such as cpu, memory or nvidia.com/gpu."
                yield Problem("invalid_name", name, f"{side}.{key}", message)
