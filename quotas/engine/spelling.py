"""Values that are valid, but surely not what their author meant."""

from collections.abc import Iterator

from koordui.core.problems import Problem
from koordui.core.quantity import UNIT, is_bytes
from koordui.core.resources import parse_list
from quotas.engine import records
from quotas.engine.records import Quota

_BOOLEANS = {records.IS_PARENT: "is_parent", records.ALLOW_LENT: "allow_lent"}


def spelling(quota: Quota) -> Iterator[Problem]:
    for side, quantities in (("min", quota.spec.min), ("max", quota.spec.max)):
        for key, amount in parse_list(quantities).items():
            text = str(quantities[key])
            if is_bytes(key) and text.endswith("m") and 0 < amount < 2**20 * UNIT:
                message = f"A {key} {side} of {text} means thousandths of a byte. Did you mean {text[:-1]}Mi?"
                yield Problem("suspicious_quantity", quota.name, f"{side}.{key}", message)
    for label, field in _BOOLEANS.items():
        if (value := quota.spec.labels.get(label, "true")) not in ("true", "false"):
            read = str(getattr(quota, field)).lower()
            message = f"Koordinator reads {value!r} in the label {label} as {read}. Write true or false."
            yield Problem("suspicious_label", quota.name, field, message)
