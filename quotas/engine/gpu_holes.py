"""Finds how pods get GPUs past their quotas, or cannot get them at all. It reads only the sums of pods."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from koordui.core.capabilities import Capability
from koordui.core.grouping import grouped
from koordui.core.problems import Problem
from koordui.core.resources import GPU, Resources
from koordui.core.scheduler_profiles import SchedulerProfile
from koordui.core.wording import counted
from noderesources.engine.cards import humanize_cards
from noderesources.engine.names import GPU_SHARED, PLUGIN_GPU
from quotas.engine.gpu_field import FIXED_KEYS, MEASURED_NAMES
from quotas.engine.gpu_limits import SHARE_NAMES, GpuRequests, defeated_keys, gpu_names_in, stored_names
from quotas.engine.records import BUILT_IN, ROOT, Quota
from quotas.engine.status import SchedulerState

HoleCode = Literal["uncapped_gpu", "gpu_cap_renamed", "gpu_outside_quota", "gpu_other_scheduler", "gpu_not_offered"]
_SHARED = (*SHARE_NAMES, GPU_SHARED)


class Hole(Struct, frozen=True, gc=False, omit_defaults=True):
    """Its text names no other quota, so everyone who sees the quota may read it."""

    code: HoleCode
    quota: str
    """Empty for pods that no quota is charged for."""
    subject: str
    """The resource, scheduler or namespace that it is about."""
    fact: str
    remedy: str
    cards: int = 0
    """What the pods hold or, under ``gpu_not_offered``, what they wait for."""
    missing_key: str = ""
    """The key that closes it, if the GPUs field of the editor can add that."""
    harmless: bool = False
    """Whether no pod uses it or can, because no Node offers the resource."""

    @property
    def problem(self) -> Problem:
        field = f"max.{self.subject}" if self.code in ("uncapped_gpu", "gpu_cap_renamed") else ""
        return Problem(self.code, self.quota, field, f"{self.fact} {self.remedy}")


def holes(state: SchedulerState, profiles: Mapping[str, SchedulerProfile]) -> Iterator[Hole]:
    """`profiles` are koord-scheduler's."""
    requests = _requests_by_quota(state)
    # A cluster that has no quotas of its own does not mean to limit anything.
    has_quotas = len(state.tree.quotas) > len(BUILT_IN)
    yield from _holes_in_max(state, state.tree.quotas if has_quotas else (), requests)
    for name, by_namespace in requests.items():
        sums = [sums for _, sums in by_namespace]
        if _is_enforced(state, name):
            yield from _other_schedulers(name, sums, profiles)
        elif has_quotas:
            yield from _outside_quotas(name, by_namespace)
        # Without nodes, what the cluster offers is unknown.
        if state.total:
            yield from _not_offered(state, name, sums, profiles)


def what_holes_depend_on(state: SchedulerState) -> object:
    """All that `holes` reads of the state. It stays equal while only pods without GPUs come and go."""
    requests = [(demand.key, demand.gpu_requests) for demand in state.demand if demand.gpu_requests]
    specs = [(quota.name, quota.spec) for quota in state.tree.quotas.values()]
    return requests, specs, state.config, what_is_offered(state.total)


def what_is_offered(total: Resources) -> object:
    return bool(total), gpu_names_in(total)


def holes_in_max(state: SchedulerState, names: Collection[str]) -> Iterator[Hole]:
    """The holes that these quotas have because of the keys in their max."""
    return _holes_in_max(state, names, _requests_by_quota(state) if names else {})


_Requests = Mapping[str, list[tuple[str, GpuRequests]]]
"""By quota, each namespace with its sums."""


def _requests_by_quota(state: SchedulerState) -> _Requests:
    return grouped(
        (state.tree.place(demand.key).quota or "", (demand.namespace, sums))
        for demand in state.demand
        for sums in demand.gpu_requests
    )


def _is_enforced(state: SchedulerState, name: str) -> bool:
    """The default and system quotas have no runtime, so their max counts only where runtimes are off."""
    return bool(name) and not (name in BUILT_IN and state.config.enable_runtime_quota)


def _holes_in_max(state: SchedulerState, names: Iterable[str], requests: _Requests) -> Iterator[Hole]:
    for name in names:
        quota = state.tree.quotas[name]
        if (quota.is_parent and name not in requests) or not _is_enforced(state, name):
            continue
        uncapped = grouped(
            (sums.limited_by[0], sums)
            for _, sums in requests.get(name, ())
            if quota.max.keys().isdisjoint(sums.limited_by)
        )
        for resource in sorted(uncapped):
            yield _uncapped(state, quota, resource, uncapped[resource])
        for resource in defeated_keys(quota.max, state.config):
            yield _renamed(state, quota, resource, uncapped)


def _uncapped(state: SchedulerState, quota: Quota, resource: str, sums: list[GpuRequests]) -> Hole:
    effect = "the quota neither counts nor limits that resource"
    if state.counted(quota.name) is None:
        effect = f"the quota has no max for it, so Koordinator {state.config.version} may refuse them"
    fact = f"Pods of {quota.name} request {resource}, but {effect}. {_usage(sums)}"
    remedy, key = _how_to_add(state, quota, resource)
    harmless = not any(one.running for one in sums) and not state.total.get(resource)
    return Hole("uncapped_gpu", quota.name, resource, fact, remedy, _held(sums), key, harmless)


def _renamed(state: SchedulerState, quota: Quota, resource: str, uncapped: Mapping[str, list[GpuRequests]]) -> Hole:
    new_names = [name for name in stored_names(resource, state.config) if name != GPU_SHARED]
    renamer = "Koordinator's pod webhook" if resource == GPU else "the scheduler"
    fact = (
        f"The max of {quota.name} for {resource} does not limit its pods, because {renamer} turns that request into "
        f"{' and '.join(new_names)} before the quota is checked."
    )
    remedy, key = _how_to_add(state, quota, new_names[0])
    held = _held(sums for name in new_names for sums in uncapped.get(name, ()))
    harmless = not held and not state.total.get(new_names[0])
    return Hole("gpu_cap_renamed", quota.name, resource, fact, remedy, held, key, harmless)


def _how_to_add(state: SchedulerState, quota: Quota, resource: str) -> tuple[str, str]:
    """A hole's `remedy` and `missing_key`. They say nothing of the parent's max, which the reader may not see."""
    in_family = quota.parent != ROOT or quota.name in state.tree.children
    if in_family and not state.config.in_effect.enable_update_resource_key:
        return FIXED_KEYS, ""
    remedy = f"Add a max for {resource}{', first to each quota above it that has none' * (quota.parent != ROOT)}."
    return remedy, resource if resource in MEASURED_NAMES and state.total.get(resource) else ""


def _outside_quotas(name: str, by_namespace: list[tuple[str, GpuRequests]]) -> Iterator[Hole]:
    place = f"are charged to {name}, whose max the scheduler does not enforce" if name else "are charged to no quota"
    for namespace, sums in grouped(pair for pair in by_namespace if pair[1].running).items():
        fact = f"GPU pods in namespace {namespace} {place}. {_holding(sums)}"
        remedy = "Give them the label of an existing quota that limits GPUs"
        remedy += ", or add the namespace to such a quota." if name else "."
        yield Hole("gpu_outside_quota", name, namespace, fact, remedy, _held(sums))


def _other_schedulers(name: str, sums: list[GpuRequests], profiles: Mapping[str, SchedulerProfile]) -> Iterator[Hole]:
    enforcing = [profile.name for profile in profiles.values() if profile.enabled("preFilter", "ElasticQuota")]
    unchecked = grouped((one.scheduler, one) for one in sums if one.running and one.scheduler not in enforcing)
    for scheduler, placed in unchecked.items():
        fact = f"GPU pods of {name} were placed by {scheduler}, which does not check quotas. {_holding(placed)}"
        remedy = "Enable the ElasticQuota plug-in in a profile of koord-scheduler, and send the pods there."
        if enforcing:
            remedy = f"Set schedulerName: {enforcing[0]} in their workloads, or with a ClusterColocationProfile."
        yield Hole("gpu_other_scheduler", name, scheduler, fact, remedy, _held(placed))


def _not_offered(
    state: SchedulerState, name: str, sums: list[GpuRequests], profiles: Mapping[str, SchedulerProfile]
) -> Iterator[Hole]:
    missing = grouped(
        (resource, one) for one in sums if one.pending and (resource := _first_missing(state, one, profiles))
    )
    for resource, blocked in missing.items():
        cards = sum(one.waiting for one in blocked)
        fact = (
            f"Pods {f'of {name}' if name else 'without a quota'} request {resource}, which no Node offers, so "
            f"{counted(sum(one.pending for one in blocked), 'pod')} cannot start."
        )
        remedy = (
            "A Node offers it once koordlet has reported its cards in a Device object. Until then, ask for whole "
            f"cards with a device plug-in's resource, such as {PLUGIN_GPU}."
        )
        if resource == GPU_SHARED and state.config.manager.has(Capability.GPU_SHARED_GATE):
            remedy = (
                "Koordinator's pod webhook adds it to every request for a share of a GPU. Turn on the feature gate "
                "EnableSyncGPUSharedResource of koord-manager or, in control mode, in koordui's options."
            )
        yield Hole("gpu_not_offered", name, resource, fact, remedy, cards)


def _first_missing(state: SchedulerState, sums: GpuRequests, profiles: Mapping[str, SchedulerProfile]) -> str:
    """Only koord-scheduler's profiles are known. Another scheduler may ignore a resource or hand it out itself."""
    profile = profiles.get(sums.scheduler)
    if profile is None or "koordinator.sh" in profile.fit.ignored_resource_groups:
        return ""
    checked = (name for name in sums.names if name in _SHARED and name not in profile.fit.ignored_resources)
    return next((name for name in checked if not state.total.get(name)), "")


def _held(sums: Iterable[GpuRequests]) -> int:
    return sum(one.held for one in sums)


def _holding(sums: list[GpuRequests]) -> str:
    running, held = sum(one.running for one in sums), _held(sums)
    pods = f"{counted(running, 'such pod')} {'holds' if running == 1 else 'hold'}"
    return f"{pods} {humanize_cards(held) if held else 'GPUs'}."


def _usage(sums: list[GpuRequests]) -> str:
    if any(one.running for one in sums):
        return _holding(sums)
    pending = sum(one.pending for one in sums)
    return f"{counted(pending, 'such pod')} {'is' if pending == 1 else 'are'} pending."
