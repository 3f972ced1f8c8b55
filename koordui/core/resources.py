"""Resource lists: maps of resource names to amounts. A missing name counts as zero unless a function says otherwise."""

from collections.abc import Container, Iterable, Mapping

from koordui.core.quantity import MILLI, UNIT, Quantity, format_quantity, is_bytes, parse_quantity

Resources = dict[str, int]
Quantities = dict[str, Quantity]
"""A resource list as it appears in JSON."""

BATCH_CPU = "kubernetes.io/batch-cpu"
BATCH_MEMORY = "kubernetes.io/batch-memory"
MID_CPU = "kubernetes.io/mid-cpu"
MID_MEMORY = "kubernetes.io/mid-memory"
GPU = "koordinator.sh/gpu"
GPU_MODEL_PREFIX = "gpu-model/"
"""The gpu-model decorator adds one resource for each model, with this prefix. As for `GPU`, 100 is one card."""

BATCH_RENAMES = {"koordinator.sh/batch-cpu": BATCH_CPU, "koordinator.sh/batch-memory": BATCH_MEMORY}
RENAMES = BATCH_RENAMES | {
    f"kubernetes.io/{name}": f"koordinator.sh/{name}"
    for name in ("rdma", "fpga", "gpu", "gpu-core", "gpu-memory", "gpu-memory-ratio")
}


_CPU_MARGINS = {"cpu": 100 * MILLI, BATCH_CPU: 100 * UNIT, MID_CPU: 100 * UNIT}


def is_extended(resource: str) -> bool:
    """Whether Kubernetes counts it as an extended resource. Batch and mid resources are not."""
    return "/" in resource and "kubernetes.io/" not in resource


def parse_resources(quantities: Mapping[str, Quantity]) -> Resources:
    return {name: parse_quantity(quantity) for name, quantity in quantities.items()}


def format_resources(resources: Mapping[str, int]) -> dict[str, str]:
    return {name: format_quantity(resources[name], name) for name in sorted(resources)}


def format_fields(record: object, resource: str, *names: str) -> dict[str, str | None]:
    """These fields of a record, which hold amounts of one resource or None, as quantities."""
    amounts = {name: getattr(record, name) for name in names}
    return {name: None if amount is None else format_quantity(amount, resource) for name, amount in amounts.items()}


def rounding_margin(resource: str) -> int:
    """The smallest difference that is more than the scheduler's rounding: 100m of cpu, or 1Mi of memory."""
    return 2**20 * UNIT if is_bytes(resource) else _CPU_MARGINS.get(resource, 1)


def add_to(target: Resources, more: Mapping[str, int]) -> None:
    for name, amount in more.items():
        target[name] = target.get(name, 0) + amount


def total(lists: Iterable[Mapping[str, int]]) -> Resources:
    remaining = iter(lists)
    result = dict(next(remaining, ()))
    for resources in remaining:
        add_to(result, resources)
    return result


def subtract(left: Mapping[str, int], right: Mapping[str, int]) -> Resources:
    return {**left, **{name: left.get(name, 0) - amount for name, amount in right.items()}}


def max_resources(left: Mapping[str, int], right: Mapping[str, int]) -> Resources:
    return {**left, **{name: max(left.get(name, amount), amount) for name, amount in right.items()}}


def mask(resources: Mapping[str, int], names: Container[str]) -> Resources:
    return {name: amount for name, amount in resources.items() if name in names}


def with_current_names(resources: Resources, renames: Mapping[str, str] = RENAMES) -> Resources:
    """Replaces each deprecated name with its current one, as the scheduler does, unless the list has both."""
    if renames.keys().isdisjoint(resources):
        return resources
    return {
        name if (new := renames.get(name, name)) in resources else new: amount for name, amount in resources.items()
    }
