"""What the API server requires of names and quantities, before the webhook sees them."""

import re
from collections.abc import Iterator

from koordui.core.problems import Problem
from koordui.core.quantity import QuantityError, parse
from quotas.engine import records
from quotas.engine.records import Quota, Spec

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(?:\.{_LABEL})*"
_VALUE = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_ENDS = "and starts and ends with a letter or digit."
_LABEL_FIELDS = {records.PARENT: "parent", records.TREE_ID: "tree"}


def _matches(pattern: str, text: str, length: int) -> bool:
    return len(text) <= length and re.fullmatch(pattern, text) is not None


def _namespace(name: str, field: str, namespace: str) -> Iterator[Problem]:
    if not _matches(_LABEL, namespace, 63):
        rule = f"It has up to 63 lower-case letters, digits and dashes, {_ENDS}"
        yield Problem("invalid_name", name, field, f"{namespace[:80]!r} is not a namespace name. {rule}")


def unreadable_quantities(name: str, spec: Spec) -> Iterator[Problem]:
    for side, quantities in (("min", spec.min), ("max", spec.max)):
        for key, quantity in quantities.items():
            try:
                parse(quantity)
                # Kubernetes' parser reads a bare suffix as zero, but the schema of ElasticQuota refuses it.
                if not re.match(r"\s*[-+]?\.?[0-9]", str(quantity)):
                    raise QuantityError(f"{quantity!r} is not a quantity. Start it with a number.")
            except QuantityError as error:
                yield Problem("invalid_quantity", name, f"{side}.{key}", str(error))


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
            yield Problem("invalid_name", name, _LABEL_FIELDS.get(key, "labels"), message)
    for side, keys in (("min", spec.min), ("max", spec.max)):
        for key in keys:
            if not _matches(rf"(?:{_SUBDOMAIN}/)?{_VALUE}", key, 317):
                message = f"{key[:80]!r} is not a resource name. Write one such as cpu, memory or nvidia.com/gpu."
                yield Problem("invalid_name", name, f"{side}.{key}", message)
