"""Which keys of a quota's max really limit which requests for GPUs.

A pod can ask for the same card under several resource names, and the scheduler never converts between them. It charges
a pod only for the names that its own quota has in its max, after the pod webhook and the scheduler have renamed them.
"""

from collections.abc import Collection, Container

from msgspec import Struct

from koordui.core.capabilities import Capability
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.core.resources import GPU, GPU_MODEL_PREFIX, RENAMES, Resources
from koordui.core.scheduler_profiles import scheduler_name
from noderesources.engine.cards import cards_of_pod
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED
from noderesources.engine.scheduling.device_requests import WHOLE_CARDS

SHARE_NAMES = (GPU_MEMORY_RATIO, GPU_CORE, GPU, GPU_MEMORY)
"""Koordinator's names, with which a pod can also ask for a part of a card."""
_RANKS = {name: rank for rank, name in enumerate((*WHOLE_CARDS, *SHARE_NAMES, GPU_SHARED))}


class GpuRequests(Struct, frozen=True, gc=False, omit_defaults=True):
    """The sums of the pods that ask for GPUs with the same names, and have the same scheduler."""

    names: tuple[str, ...]
    """Every GPU resource that they request."""
    limited_by: tuple[str, ...]
    """See `limiting_keys`."""
    scheduler: str
    running: int = 0
    """How many of them have a node."""
    pending: int = 0
    held: int = 0
    """The cards of the pods that have a node. This and `waiting` count only the names that Koordinator knows."""
    waiting: int = 0


def gpu_requests_of(pod: Pod, request: Resources, count: int = 1) -> list[GpuRequests]:
    """The sums of `count` pods like this one, or nothing if it asks for no GPU."""
    if not (names := gpu_names_in(request)):
        return []
    key, cards = (names, limiting_keys(request), scheduler_name(pod)), cards_of_pod(pod, request) * count
    return [GpuRequests(*key, running=count, held=cards) if pod.node else GpuRequests(*key, 0, count, 0, cards)]


def merge_gpu_requests(left: list[GpuRequests], right: list[GpuRequests]) -> list[GpuRequests]:
    """Adds them up. The order is fixed, so that equal pods give equal sums."""
    merged = {(sums.names, sums.limited_by, sums.scheduler): sums for sums in left}
    for sums in right:
        key = sums.names, sums.limited_by, sums.scheduler
        old = merged.get(key) or GpuRequests(*key)
        pods = old.running + sums.running, old.pending + sums.pending
        merged[key] = GpuRequests(*key, *pods, old.held + sums.held, old.waiting + sums.waiting)
    return [sums for _, sums in sorted(merged.items()) if sums.running or sums.pending]


def sorted_gpu_names(names: Collection[str]) -> tuple[str, ...]:
    """The names that count whole cards come first, and those that Koordinator does not know come last."""
    return tuple(sorted(names, key=lambda name: (_RANKS.get(name, len(_RANKS)), name)))


def gpu_names_in(request: Resources) -> tuple[str, ...]:
    """The GPU resources in a request, including those of device plug-ins that Koordinator does not know."""
    names = [name for name in request if "gpu" in name and request[name] and not name.startswith(GPU_MODEL_PREFIX)]
    return sorted_gpu_names(names) if names else ()


def limiting_keys(request: Resources) -> tuple[str, ...]:
    """A max for any one of these limits the cards that a stored pod's request takes. The best choice comes first.

    A pod takes as much of a card as the larger of its cores and its memory, so a max for the smaller does not hold it.
    """
    cores, ratio = request.get(GPU_CORE, 0), request.get(GPU_MEMORY_RATIO, 0)
    smaller = GPU_MEMORY_RATIO if cores > ratio > 0 else GPU_CORE if ratio > cores or request.get(GPU_MEMORY) else ""
    return tuple(name for name in gpu_names_in(request) if name != smaller)


def stored_names(name: str, config: KoordinatorConfig) -> tuple[str, ...]:
    """The names that the quota check sees when a container asks for this GPU resource."""
    if name in SHARE_NAMES and config.manager.has(Capability.GPU_REQUEST_REWRITE):
        return (GPU_MEMORY_RATIO, GPU_CORE, GPU_SHARED) if name == GPU else (name, GPU_SHARED)
    # The scheduler replaces a deprecated name in pods, after the webhook has run, but not in quotas.
    return (RENAMES.get(name, name),)


def is_limited(name: str, maximum: Container[str], config: KoordinatorConfig) -> bool:
    """Whether a quota with these keys in its max limits the pods that are written with this GPU resource."""
    return any(key in maximum for key in stored_names(name, config))


def defeated_keys(maximum: Collection[str], config: KoordinatorConfig) -> list[str]:
    """The GPU keys of a max that limit nothing, because pods that ask for them are renamed to keys that it lacks."""
    return [name for name in maximum if "gpu" in name and not is_limited(name, maximum, config)]
