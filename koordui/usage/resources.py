"""What usage is counted in: Kubernetes' resources, and GPU cards under whatever name they were asked for."""

from collections.abc import Iterable

from koordui.core import units
from koordui.core.resources import RENAMES
from noderesources.engine.cards import CARDS, GPU_ALIASES


def cards_of_model(model: str) -> str:
    """Such as ``gpu:H100``. It is ``gpu:`` for an unknown model. No pod can request a name with a colon."""
    return f"{CARDS}:{model}"


def is_model(resource: str) -> bool:
    return resource.startswith(f"{CARDS}:")


def split(resource: str) -> tuple[str, str]:
    """The resource and the GPU model, which may be empty."""
    name, _, model = resource.partition(":")
    return name, model


def is_billed(resource: str) -> bool:
    """Among the resources for which this is true, each card is counted once."""
    return resource != CARDS and resource not in GPU_ALIASES


def current_name(resource: str) -> str:
    return CARDS if resource in GPU_ALIASES else RENAMES.get(resource, resource)


def unit_of(resource: str) -> str:
    return "cards" if split(resource)[0] == CARDS else units.unit_of(resource)


def title_of(resource: str) -> str:
    if is_model(resource):
        return f"{model} GPUs" if (model := split(resource)[1]) else "GPUs of unknown model"
    return "All GPUs" if resource == CARDS else units.title_of(resource)


def by_importance(resources: Iterable[str]) -> list[str]:
    """Sorts cpu first, then memory, then cards, then the rest by name."""
    return sorted(resources, key=lambda name: (name != "cpu", name != "memory", split(name)[0] != CARDS, name))
