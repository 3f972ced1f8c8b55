"""What a quantity means, and values that are valid but surely not what their author meant."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from koordui.core.problems import Problem
from koordui.core.quantity import UNIT, Quantity, QuantityError, format_quantity, is_bytes, parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, BATCH_RENAMES, GPU, MID_CPU, MID_MEMORY, RENAMES
from koordui.core.units import humanize, scaled, unit_of
from quotas.engine import records
from quotas.engine.records import Quota, Spec, quota_from

_BOOLEANS = {records.IS_PARENT: "is_parent", records.ALLOW_LENT: "allow_lent"}
_NVIDIA_GPU = "nvidia.com/gpu"
_KNOWN = {"cpu", "memory", "ephemeral-storage", "pods", MID_CPU, MID_MEMORY, _NVIDIA_GPU, *RENAMES.values()}
_OWN_PREFIXES = ("", "kubernetes.io", "koordinator.sh", "koordinator.io", "koordinator")
_MEANT = {name.rpartition("/")[2]: name for name in _KNOWN} | {
    "gpu": f"{_NVIDIA_GPU} (in cards) or {GPU} (100 to a card)",
    "core": "cpu",
    "vcpu": "cpu",
    "mem": "memory",
    "ram": "memory",
    "batch-mem": BATCH_MEMORY,
    "batchcpu": BATCH_CPU,
    "nvidia-gpu": _NVIDIA_GPU,
}
"""By a name without its prefix, the resource that pods request."""


def spelling(quota: Quota) -> Iterator[Problem]:
    for resource in quota.spec.max | quota.spec.min:
        if meant := _meant_resource(resource):
            field = f"{'max' if resource in quota.spec.max else 'min'}.{resource}"
            message = f"{quota.name} limits {resource}, which pods do not request by that name. Did you mean {meant}?"
            yield Problem("suspicious_resource", quota.name, field, message)
    for side, quantities in (("min", quota.spec.min), ("max", quota.spec.max)):
        for resource, quantity in quantities.items():
            if doubt := _doubt(BATCH_RENAMES.get(resource, resource), str(quantity).strip()):
                words = meaning(resource, quantity)
                message = f"The {resource} {side} of {quota.name} is {quantity}, which means {words}. {doubt}"
                yield Problem("suspicious_quantity", quota.name, f"{side}.{resource}", message)
    for label, field in _BOOLEANS.items():
        if (value := quota.spec.labels.get(label, "true")) not in ("true", "false"):
            read = str(getattr(quota, field)).lower()
            message = f"Koordinator reads {value!r} in the label {label} as {read}. Write true or false."
            yield Problem("suspicious_label", quota.name, field, message)


def spelling_in(specs: Mapping[str, Spec | None]) -> Iterator[Problem]:
    """For a change that may be refused, since a typing mistake is often the reason."""
    for name, spec in specs.items():
        with suppress(QuantityError):
            yield from spelling(quota_from(name, spec)) if spec else ()


def meaning(resource: str, quantity: Quantity) -> str:
    """Such as ``64 bytes`` or ``0.04 cards``. Raises QuantityError."""
    resource, amount = BATCH_RENAMES.get(resource, resource), parse_quantity(quantity)
    if is_bytes(resource) and not _in_bytes(resource):
        return humanize(amount, "")
    words = humanize(amount, resource)
    if words.endswith(" B"):
        return f"{humanize(amount, '')} {'byte' if amount == UNIT else 'bytes'}"
    return f"less than 0.001 {unit_of(resource)}".rstrip() if amount > 0 and words.split()[0] == "0" else words


def _in_bytes(resource: str) -> bool:
    """Other vendors count their devices' memory in units of their own."""
    return is_bytes(resource) and (resource in _KNOWN or "/" not in resource)


def _meant_resource(resource: str) -> str:
    if resource in _KNOWN or resource in BATCH_RENAMES:
        return ""
    # A ResourceQuota's names have these beginnings.
    name = resource.lower().replace("_", "-").removeprefix("requests.").removeprefix("limits.")
    if name in _KNOWN:
        return name
    prefix, _, name = name.rpartition("/")
    if prefix in ("nvidia", "nvidia.com", "nvidia.io"):
        return _NVIDIA_GPU if name in ("gpu", "gpus") else ""
    return _MEANT.get(name) or _MEANT.get(name.removesuffix("s"), "") if prefix in _OWN_PREFIXES else ""


def _doubt(resource: str, text: str) -> str:
    """What to write instead, if the quantity is in all likelihood a mistake."""
    amount, thing = parse_quantity(text), unit_of(resource).removesuffix("s")
    if amount <= 0:
        return ""
    if is_bytes(resource):
        if amount >= 2**20 * UNIT or not _in_bytes(resource) or text.endswith(("Ki", "k")):
            return ""
        if text.endswith("m"):
            return f"Did you mean {text[:-1]}Mi?"
        number = format_quantity(amount) if text[-1].isalpha() or "e" in text.lower() else text
        return f"Did you mean {number}Gi or {number}Mi?" if number[-1].isdigit() else "Add a unit, such as Gi."
    if not thing:
        return ""
    if text.endswith(("Mi", "Gi", "Ti")):
        return f"{text[-2:]} is a unit of memory."
    if resource == "cpu":
        return f"Did you mean {text[:-1]}m?" if text.endswith("M") else ""
    parts = round(1 / scaled(UNIT, resource))
    if parts == 1:
        return "Pods request it in whole cards." if amount < UNIT else ""
    # Round shares, such as a tenth, a quarter or a half, are what people do give on purpose.
    twentieths, rest = divmod(amount * 20, parts * UNIT)
    if twentieths < 2 or (twentieths < 20 and rest):
        meant = amount * parts
        written = str(meant // UNIT) if meant % UNIT == 0 else format_quantity(meant)
        return f"One {thing} is {parts}, so for {humanize(meant, resource)} write {written}."
    return ""
