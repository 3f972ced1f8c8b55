"""Which quotas hold more than their share of a resource, and whether the scheduler takes that back.

A quota's share is its runtime. But runtimes also count room that nobody can use, such as cordoned nodes, and cards
that are in use under another resource name. So once a resource is used up, a quota's share is only its min.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from koordui.core.grouping import grouped
from koordui.core.pods import Pod, request_of
from koordui.core.resources import GPU, Resources, mask, rounding_margin, subtract, total
from noderesources.engine.cards import CARD_NAMES, CARDS, GPU_ALIASES, cards_of
from noderesources.engine.names import GPU_MEMORY
from noderesources.engine.scheduling.device_requests import WHOLE_CARDS
from noderesources.engine.scheduling.kubelet import CRITICAL_PRIORITY
from quotas.engine import revoking
from quotas.engine.conditions import overuse
from quotas.engine.demand import Demand, DemandKey
from quotas.engine.records import BUILT_IN, DEFAULT, ROOT, SYSTEM
from quotas.engine.start.claims import Outlook
from quotas.engine.start.usage import QuotaUsage

Share = Literal["runtime", "min"]
_OUTSIDE_QUOTAS = ""

_SEPARATE_NAMES = (*WHOLE_CARDS, GPU)
"""A pod that asks for cards with one of these names uses no other name."""
_LIMITED_CARDS = CARD_NAMES - {GPU_MEMORY}


class Holding(NamedTuple):
    """A `Holder` without its outlook, which can need its pods."""

    quota: str
    resource: str
    excess: int


def amounts_of(request: Resources) -> Resources:
    """A request, or a sum of requests, with `CARDS` in place of the resource names of GPUs."""
    if GPU_ALIASES.isdisjoint(request):
        return request
    amounts = {name: amount for name, amount in request.items() if name not in GPU_ALIASES}
    return amounts | {CARDS: _amount(request, CARDS)}


def _amount(request: Resources, resource: str) -> int:
    """One resource of `amounts_of`."""
    if resource != CARDS:
        return request.get(resource, 0)
    return 0 if GPU_ALIASES.isdisjoint(request) else _cards_requested(*mask(request, GPU_ALIASES).items())


@lru_cache(maxsize=1024)
def _cards_requested(*request: tuple[str, int]) -> int:
    shares = {name: amount for name, amount in request if name not in _SEPARATE_NAMES}
    return sum(cards_of({name: amount}) for name, amount in request if name in _SEPARATE_NAMES) + cards_of(shares)


def limits_of(limits: Resources) -> Resources:
    """The same for a min, a max or an allocatable, which lists the same cards under several names."""
    amounts = {name: amount for name, amount in limits.items() if name not in GPU_ALIASES}
    return amounts if _LIMITED_CARDS.isdisjoint(limits) else amounts | {CARDS: limit_of(limits, CARDS)}


def limit_of(limits: Resources, resource: str, default: int = 0) -> int:
    """One resource of `limits_of`."""
    if resource != CARDS:
        return limits.get(resource, default)
    return default if _LIMITED_CARDS.isdisjoint(limits) else _cards_allowed(*mask(limits, _LIMITED_CARDS).items())


@lru_cache(maxsize=1024)
def _cards_allowed(*limits: tuple[str, int]) -> int:
    return cards_of(dict(limits))


def is_overhead(pod: Pod) -> bool:
    """Whether the pod belongs to its node or to the control plane. Such a pod has borrowed from nobody."""
    return pod.belongs_to_node or (pod.priority or 0) >= CRITICAL_PRIORITY


class Holdings:
    """It holds for one `QuotaUsage.state`, so make another when pods are created or deleted."""

    def __init__(self, usage: QuotaUsage, now: float) -> None:
        self.usage, self.state, self._now = usage, usage.state, now
        self._held: dict[str, dict[str, int]] = {}
        self._over: dict[tuple[str, str, Share], dict[str, int]] = {}
        self._pods: dict[tuple[DemandKey, str, bool], list[Pod]] = {}
        self._revoked: dict[str, Resources] = {}

    @cached_property
    def _demand(self) -> dict[str, list[Demand]]:
        """By quota, the sums that have running pods. They have every resource, even those that it does not limit."""
        place = self.state.tree.place
        return grouped((place(sums.key).quota or _OUTSIDE_QUOTAS, sums) for sums in self.state.demand if sums.used)

    def own(self, quota: str) -> Resources:
        """What the quota's own pods hold, now that the simulation has started or preempted some."""
        return total((*(amounts_of(sums.used) for sums in self._demand.get(quota, ())), self._simulated(quota)))

    def _simulated(self, quota: str) -> Resources:
        change = self.usage.added_use(quota)
        gained = {name: amount for name, amount in change.items() if amount > 0}
        lost = {name: -amount for name, amount in change.items() if amount < 0}
        return subtract(amounts_of(gained), amounts_of(lost))

    def holders(self, owed: str, resource: str, beyond: Share) -> Iterator[Holding]:
        """The quotas that may hold what `owed` is owed: the nearest in the tree first, and then the furthest over.

        What a quota has borrowed inside a department that keeps to its own share is no concern of other departments.
        """
        lineage = self.state.tree.lineage(owed)
        seen = {*lineage, SYSTEM}
        for ancestor in (*lineage, ROOT):
            for name, over in self._over_below(ancestor, resource, beyond).items():
                if name not in seen:
                    seen.add(name)
                    preempted = min(self._simulated(name).get(resource, 0), 0)
                    excess = min(over + preempted, self.own(name).get(resource, 0))
                    if excess >= rounding_margin(resource):
                        yield Holding(name, resource, excess)

    def _over_below(self, ancestor: str, resource: str, beyond: Share) -> dict[str, int]:
        """The holders below a quota whose ancestors in between are all over their share too, and by how much.

        The furthest over comes first. An excess that is only rounding does not count.
        """
        if (key := (ancestor, resource, beyond)) not in self._over:
            tree, held, margin = self.state.tree, self.held_by_subtree(resource), rounding_margin(resource)
            names, over = list(tree.children.get(ancestor, ())), {}
            if ancestor == ROOT:
                names += _OUTSIDE_QUOTAS, ROOT, *(tree.detached - tree.parents.keys())
            for name in names:
                if name in held and (excess := self._excess(name, resource, held[name], beyond)) >= margin:
                    over[name] = excess
                    names += tree.children.get(name, ()) if name != ROOT else ()
            ranked = sorted(over.keys() & self._demand.keys(), key=lambda name: (-over[name], name))
            self._over[key] = {name: over[name] for name in ranked}
        return self._over[key]

    def held_by_subtree(self, resource: str) -> dict[str, int]:
        if resource not in self._held:
            held, parents = dict[str, int](), self.state.tree.parents
            for name, demand in self._demand.items():
                for sums in demand:
                    if amount := _amount(sums.used, resource):
                        held[name] = held.get(name, 0) + amount
            for name in reversed(self.state.tree.quotas):
                if name in held and (parent := parents.get(name, ROOT)) != ROOT:
                    held[parent] = held.get(parent, 0) + held[name]
            self._held[resource] = held
        return self._held[resource]

    def _excess(self, name: str, resource: str, held: int, beyond: Share) -> int:
        if name == _OUTSIDE_QUOTAS or name in BUILT_IN:
            return held if beyond == "min" else 0
        status = self.state.statuses[name]
        if beyond == "min":
            return held - limit_of(status.quota.min, resource)
        over = _amount(overuse(self.state, status), resource)
        # Cards that are taken under a name which the quota does not cap are in no runtime, but its max shows them up.
        return max(over, held - limit_of(status.quota.max, CARDS, held)) if resource == CARDS else over

    def pods(self, holder: Holding) -> Iterator[list[Pod]]:
        """The holder's pods that hold its excess, read a namespace at a time. Pods within its min keep their place."""
        config, protected = self.state.config, self._protected(holder) > 0
        for sums in self._demand.get(holder.quota, ()):
            if (key := (sums.key, holder.resource, protected)) not in self._pods:
                running = self.usage.assigned_with(sums.key) if _amount(sums.used, holder.resource) else ()
                self._pods[key] = [
                    pod
                    for pod in running
                    if (pod.preemptible or protected)
                    and _amount(request_of(pod, config), holder.resource)
                    and not is_overhead(pod)
                ]
            yield self._pods[key]

    def _protected(self, holder: Holding) -> int:
        """The part of the holder's excess that its preemptible pods do not cover."""
        demand = self._demand.get(holder.quota, ())
        preemptible = (subtract(sums.used, sums.non_preemptible_used) for sums in demand)
        uncovered = holder.excess - sum(_amount(used, holder.resource) for used in preemptible)
        return uncovered if uncovered >= rounding_margin(holder.resource) else 0

    def outlook(self, holder: Holding) -> Outlook:
        state, name, resource = self.state, holder.quota, holder.resource
        if name in (_OUTSIDE_QUOTAS, DEFAULT) or name in state.tree.detached:
            return "not_limited"
        if not state.config.enable_runtime_quota:
            return "runtime_off"
        status = state.statuses[name]
        over = _amount(overuse(state, status), resource)
        if over < holder.excess:
            limited = _amount(mask(status.used, status.runtime), resource)
            return "not_limited" if limited < self.held_by_subtree(resource)[name] else "within_runtime"
        if self._protected(holder):
            return "not_preemptible"
        if not state.config.revoking:
            return "revoking_off"
        left = holder.excess - self._revoked_from(name).get(resource, 0)
        return "revoked" if left < rounding_margin(resource) else "revoking_misses"

    def _revoked_from(self, name: str) -> Resources:
        if name not in self._revoked:
            victims = revoking.victims(self.state, self.usage.assigned_pods(name), self._now).get(name, ())
            self._revoked[name] = total(amounts_of(request_of(pod, self.state.config)) for pod in victims)
        return self._revoked[name]
