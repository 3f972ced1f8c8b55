"""Resources and amounts as people read them. The amounts are rounded, so never write them back to an object.

A heading, tab, column or row label names a resource with `title_of`. A sentence, a form field, a CSV file and REST use
its exact Kubernetes name. Nothing shortens a name: ``nvidia.com/gpu`` and ``koordinator.sh/gpu`` must not read alike.
"""

from collections.abc import Iterable
from functools import lru_cache

from koordui.core.quantity import UNIT, is_bytes
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, GPU_MODEL_PREFIX, MID_CPU, MID_MEMORY

UNLIMITED = 4611686018427387 * UNIT
"""The max that the profile controller gives a tree. The built-in quotas have a larger one."""

# The unit that people count a resource in, and how many of Kubernetes' units make one.
_DISPLAY_UNITS = {
    "cpu": (1, "core"),
    BATCH_CPU: (1000, "core"),
    MID_CPU: (1000, "core"),
    GPU: (100, "card"),
    "koordinator.sh/gpu-core": (100, "card"),
    "koordinator.sh/gpu-memory-ratio": (100, "card"),
    "koordinator.sh/rdma": (100, "card"),
    **dict.fromkeys(("nvidia.com/gpu", "amd.com/gpu", "dcu.com/gpu"), (1, "card")),
}
_SIZES = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_TITLES = {
    "cpu": "CPU",
    "memory": "Memory",
    MID_CPU: "Mid CPU",
    MID_MEMORY: "Mid memory",
    BATCH_CPU: "Batch CPU",
    BATCH_MEMORY: "Batch memory",
}


def title_of(resource: str) -> str:
    """Such as ``Batch CPU``. GPUs and all other resources go by their exact Kubernetes name."""
    if resource in _TITLES.values():
        return f'"{resource}"'  # A resource named CPU is not cpu.
    return _TITLES.get(resource, resource)


def by_importance(resources: Iterable[str]) -> list[str]:
    """Sorts cpu first, then memory, then the rest by name."""
    return sorted(resources, key=lambda name: (name != "cpu", name != "memory", name))


def _display_unit(resource: str) -> tuple[int, str]:
    return _DISPLAY_UNITS.get(GPU if resource.startswith(GPU_MODEL_PREFIX) else resource, (1, ""))


def unit_of(resource: str) -> str:
    """The unit of `scaled`, in the plural; empty for a plain count."""
    if is_bytes(resource):
        return "GiB"
    unit = _display_unit(resource)[1]
    return unit and f"{unit}s"


@lru_cache(maxsize=1024)
def whole_unit(resource: str) -> int:
    """One core, GiB or card."""
    return UNIT * (2**30 if is_bytes(resource) else _display_unit(resource)[0])


def scaled(amount: int, resource: str) -> float:
    """The amount in the resource's one fixed unit, for charts, sorting and CSV."""
    return amount / whole_unit(resource)


def humanize(amount: int, resource: str) -> str:
    """Such as ``12 cores``, ``1.5 TiB`` or ``2 cards``."""
    if amount >= UNLIMITED:
        return "unlimited"
    if is_bytes(resource):
        power = min(max((abs(amount) // UNIT).bit_length() - 1, 0) // 10, len(_SIZES) - 1)
        return f"{_trimmed(amount / (UNIT * 1024**power), 1)} {_SIZES[power]}"
    size = abs(scaled(amount, resource))
    return format_scaled(amount, resource, 3 if size < 1 else 2 if size < 100 else 1)


def format_scaled(amount: int, resource: str, places: int) -> str:
    """The result of `scaled` with its unit, rounded to this many decimal places."""
    number, unit = _trimmed(scaled(amount, resource), places), unit_of(resource)
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}".rstrip()


def _trimmed(value: float, places: int) -> str:
    return f"{value:,.{places}f}".rstrip("0").rstrip(".")
