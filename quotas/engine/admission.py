"""Whether the scheduler's quota check lets pods through."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.resources import Resources, add_to, mask
from quotas.engine.amounts import format_amounts
from quotas.engine.demand import demand_key, request_of
from quotas.engine.records import ROOT
from quotas.engine.status import QuotaStatus, SchedulerState, recompute_lineage
from quotas.engine.tree import Placement, PlacementRule

LimitKind = Literal["runtime", "max", "min", "budget"]


class Shortfall(Struct, frozen=True, gc=False):
    """One limit that a request does not fit under."""

    check: LimitKind
    """``min`` bounds non-preemptible pods, which alone are then counted. ``budget`` is a cap that a decorator set."""
    quota: str
    resource: str
    limit: int
    used: int
    asked: int

    @property
    def need(self) -> int:
        return self.used + self.asked

    @property
    def missing(self) -> int:
        return self.need - self.limit

    def sentence(self) -> str:
        limit, used, asked, missing = format_amounts(self.resource, self.limit, self.used, self.asked, self.missing)
        has = f"{self.quota} has a {self.check} of {limit} for {self.resource}"
        if self.check == "min":
            has, used = f"Non-preemptible pods must fit within min. {has}", f"{used} for them"
        if not self.asked:
            return f"{has} and already uses {used}, which holds back even pods that ask for none."
        return f"{has} and uses {used}, so a request for {asked} is {missing} short."


class PodAdmission(Struct, frozen=True, gc=False):
    quota: str | None
    rule: PlacementRule
    admitted: bool
    reason: str
    charge: Resources = {}
    """The part of the request that the quota counts."""
    shortfalls: list[Shortfall] = []
    """Every limit that is in the way, in the order that the scheduler tests them."""


class QuotaCharge(Struct, frozen=True, gc=False):
    """What some pods of one quota need together."""

    placement: Placement
    charge: Resources
    non_preemptible: Resources | None
    """The part of `charge` that must fit within min; None if every pod is preemptible."""
    new: bool
    """Whether the pods are yet to be created, and so are not part of the quota's request."""


def admit(state: SchedulerState, pod: Pod) -> PodAdmission:
    """The verdict on a pending pod that `state` already counts, judged alone."""
    ask = charge_for(state, [pod])
    return check_charge(state, ask, lineage_statuses(state, ask))


def admit_new(state: SchedulerState, pod: Pod, replicas: int = 1) -> PodAdmission:
    """The verdict on all the replicas of a pod that does not exist yet. Their request moves the runtime."""
    ask = charge_for(state, [pod], replicas, new=True)
    return check_charge(state, ask, lineage_statuses(state, ask))


def charge_for(state: SchedulerState, pods: Sequence[Pod], replicas: int = 1, *, new: bool = False) -> QuotaCharge:
    """The pods must share a namespace and a quota label."""
    placement = state.tree.place(demand_key(pods[0]))
    counted = state.counted(placement.quota) if placement.quota else {}
    charge: Resources = {}
    non_preemptible: Resources | None = None
    for pod in pods:
        request = {name: amount * replicas for name, amount in mask(request_of(pod, state.setup), counted).items()}
        add_to(charge, request)
        if not pod.preemptible:
            non_preemptible = non_preemptible or {}
            add_to(non_preemptible, request)
    return QuotaCharge(placement, charge, non_preemptible, new)


def lineage_statuses(state: SchedulerState, ask: QuotaCharge) -> list[QuotaStatus]:
    """The figures of the pods' quota and its ancestors, nearest first, once the pods exist."""
    name = ask.placement.quota
    if name is None:
        return []
    if ask.new:
        return recompute_lineage(state, name, ask.charge, {}, state.statuses[name].runtime.keys() | ask.charge.keys())
    return [state.statuses[each] for each in state.tree.lineage(name)]


def check_charge(state: SchedulerState, ask: QuotaCharge, lineage: list[QuotaStatus]) -> PodAdmission:
    name, rule = ask.placement.quota, ask.placement.rule
    if name is None:
        return PodAdmission(None, rule, True, "No quota applies, so none limits it.")
    if found := shortfalls(state, ask, lineage):
        return PodAdmission(name, rule, False, first_failure(found), ask.charge, found)
    if name not in state.tree.detached:
        limited = name != ROOT and state.limit(lineage[0])
        reason = f"It fits within {name}." if limited else f"The scheduler sets no limit on {name}."
        return PodAdmission(name, rule, True, reason, ask.charge)
    admitted = not state.setup.enable_check_parent_quota
    outcome = "it has no runtime to hold the pod back" if admitted else "the check of its ancestors fails"
    reason = f"{name} is cut off from the root by a missing parent or a cycle, so {outcome}."
    return PodAdmission(name, rule, admitted, reason, ask.charge)


def first_failure(found: list[Shortfall]) -> str:
    """In words, the test that ends the scheduler's check."""
    return " ".join(each.sentence() for each in found if (each.check, each.quota) == (found[0].check, found[0].quota))


def shortfalls(state: SchedulerState, ask: QuotaCharge, lineage: list[QuotaStatus]) -> list[Shortfall]:
    own, charge = lineage[0], ask.charge
    check: LimitKind = "runtime" if state.setup.enable_runtime_quota else "max"
    # The pod's own quota is tested on every resource, its ancestors only on those that the pod asks for.
    found = _over(check, own, state.limit(own), own.used, charge)
    if ask.non_preemptible is not None:
        found += _over("min", own, own.quota.min, own.non_preemptible_used, ask.non_preemptible)
    if state.setup.enable_check_parent_quota:
        for above in lineage[1:]:
            found += _over(check, above, mask(state.limit(above), charge), above.used, charge)
    if state.capped:
        for each in lineage:
            found += _over("budget", each, mask(each.quota.caps, charge), each.used, charge)
    return found


def _over(
    check: LimitKind, figures: QuotaStatus, limits: Resources, used: Resources, asked: Resources
) -> list[Shortfall]:
    return [
        Shortfall(check, figures.quota.name, resource, limit, used.get(resource, 0), asked.get(resource, 0))
        for resource, limit in sorted(limits.items())
        if used.get(resource, 0) + asked.get(resource, 0) > limit and (resource in used or resource in asked)
    ]
