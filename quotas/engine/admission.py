"""The scheduler's quota check, which decides whether a pending pod may be scheduled."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.capabilities import Capability
from koordui.core.pods import Pod, request_of
from koordui.core.quantity import step_of
from koordui.core.resources import Resources, add_to, mask
from quotas.engine.amounts import excess_over, format_amounts
from quotas.engine.demand import demand_key
from quotas.engine.records import ROOT
from quotas.engine.status import QuotaStatus, SchedulerState, recompute_lineage
from quotas.engine.tree import Placement, PlacementRule, tree_id

LimitKind = Literal["runtime", "max", "min", "budget"]
_CUT_OFF = "is cut off from the root by a missing parent or a cycle"


class Shortfall(Struct, frozen=True, gc=False):
    """One limit that a request would exceed."""

    check: LimitKind
    """``min`` limits non-preemptible pods, and then only those are counted. ``budget`` is a decorator's cap."""
    quota: str
    resource: str
    limit: int
    used: int
    asked: int
    rounded_down: bool = False
    """Whether the request would fit if the scheduler did not round the runtime."""
    simulated: bool = False
    """Whether `used` includes pods that have not started yet, but will."""

    @property
    def need(self) -> int:
        return self.used + self.asked

    @property
    def missing(self) -> int:
        return self.need - self.limit

    def message(self) -> str:
        # The need is not shown, but the limit must not be rounded up to it.
        amounts = self.limit, self.used, self.asked, self.missing, self.need
        limit, used, asked, missing, _ = format_amounts(self.resource, *amounts)
        cause = ", because the scheduler rounds down" if self.rounded_down else ""
        fact = f"The {self.resource} {self.check} of {self.quota} is {limit}{cause}."
        usage = f"With the pods ahead of this one, it would use {used}" if self.simulated else f"It already uses {used}"
        if self.check == "min":
            fact = f"Non-preemptible pods must fit within min. {fact}"
            usage = f"Its non-preemptible pods {'would' if self.simulated else 'already'} use {used}"
        if not self.asked:
            return f"{fact} {usage}, so even pods that request no {self.resource} must wait."
        request = f"{usage}, so a request" if self.used else "A request"
        return f"{fact} {request} for {asked} would exceed that limit by {missing}."


class PodAdmission(Struct, frozen=True, gc=False):
    """The result of the quota check for one pod, or for several pods together."""

    quota: str | None
    rule: PlacementRule
    admitted: bool
    reason: str
    charge: Resources = {}
    """The part of the request that the quota counts."""
    shortfalls: list[Shortfall] = []
    """Every limit that the request exceeds, in the order in which the scheduler tests them."""


class QuotaCharge(Struct, frozen=True, gc=False):
    """What some pods of one quota request together, counting only the resources that the quota limits."""

    placement: Placement
    request: Resources
    non_preemptible: Resources | None
    """The part of `request` that must fit within min. None if every pod is preemptible."""


def admit(state: SchedulerState, *pods: Pod) -> PodAdmission:
    """Checks pending pods that `state` already counts, together and as if no other pod were waiting."""
    charge = charge_for(state, pods)
    return check_charge(state, charge, lineage_statuses(state, charge))


def charge_for(state: SchedulerState, pods: Sequence[Pod], replicas: int = 1) -> QuotaCharge:
    """The pods must share a namespace and a quota label."""
    return charge_of_sets(state, [(pod, replicas) for pod in pods])


def charge_of_sets(state: SchedulerState, pod_sets: Sequence[tuple[Pod, int]]) -> QuotaCharge:
    """Each pod comes with its number of replicas. They must all be charged to the same quota."""
    placement = state.tree.place(demand_key(pod_sets[0][0]))
    counted = state.counted(placement.quota) if placement.quota else {}
    together: Resources = {}
    non_preemptible: Resources | None = None
    for pod, replicas in pod_sets:
        each = request_of(pod, state.config)
        request = {name: amount * replicas for name, amount in each.items() if counted is None or name in counted}
        add_to(together, request)
        if not pod.preemptible:
            non_preemptible = non_preemptible or {}
            add_to(non_preemptible, request)
    return QuotaCharge(placement, together, non_preemptible)


def lineage_statuses(state: SchedulerState, charge: QuotaCharge) -> list[QuotaStatus]:
    """The status of the pods' quota and of its ancestors, nearest first."""
    name = charge.placement.quota
    if name is None:
        return []
    return [state.statuses[member] for member in state.tree.lineage(name)]


def check_charge(state: SchedulerState, charge: QuotaCharge, lineage: list[QuotaStatus]) -> PodAdmission:
    """`lineage` comes from `lineage_statuses`."""
    name, rule = charge.placement.quota, charge.placement.rule
    if name is None:
        return PodAdmission(None, rule, True, "No quota applies to this pod, so there is no limit.")
    if found := shortfalls(state, charge, lineage):
        found = [_note_rounding(state, name, shortfall) for shortfall in found]
        return PodAdmission(name, rule, False, first_failure(found), charge.request, found)
    if reason := parent_check_error(state, name):
        return PodAdmission(name, rule, False, reason, charge.request)
    if name in state.tree.detached:
        reason = f"{name} {_CUT_OFF}, so it has no runtime to limit its pods."
    elif name != ROOT and state.limit(lineage[0]):
        reason = f"The request fits within {name}."
    else:
        reason = f"The scheduler sets no limit on {name}."
    return PodAdmission(name, rule, True, reason, charge.request)


def parent_check_error(state: SchedulerState, name: str) -> str:
    """Why ``enableCheckParentQuota`` fails for every pod of the quota, whatever it requests. Empty if it does not."""
    config, needed = state.config, Capability.PARENT_CHECK_IN_EVERY_TREE
    if not config.enable_check_parent_quota:
        return ""
    if name in state.tree.detached:
        return f"{name} {_CUT_OFF}, so the scheduler's check of its ancestors fails."
    if not config.scheduler.has(needed) and tree_id(state.tree.quotas[name], config):
        return (
            f"{name} is not in the default tree, and Koordinator {config.scheduler.version} can check ancestors only "
            f"there. Turn enableCheckParentQuota off, or upgrade to {needed.since}."
        )
    return ""


def first_failure(found: list[Shortfall]) -> str:
    """Describes the first test that fails, since the scheduler stops there."""
    first = found[0].check, found[0].quota
    return " ".join(shortfall.message() for shortfall in found if (shortfall.check, shortfall.quota) == first)


def shortfalls(state: SchedulerState, charge: QuotaCharge, lineage: list[QuotaStatus]) -> list[Shortfall]:
    own, request = lineage[0], charge.request
    check: LimitKind = "runtime" if state.config.enable_runtime_quota else "max"
    # Ancestors are tested only on the resources that the pod requests. Before v1.6, so is its own quota.
    limits, mins = state.limit(own), own.quota.min
    if not state.config.scheduler.has(Capability.CHECKS_EVERY_RESOURCE):
        limits, mins = mask(limits, request), mask(mins, charge.non_preemptible or {})
    found = _exceeded(check, own, limits, own.used, request)
    if charge.non_preemptible is not None:
        found += _exceeded("min", own, mins, own.non_preemptible_used, charge.non_preemptible)
    if state.config.enable_check_parent_quota:
        for ancestor in lineage[1:]:
            found += _exceeded(check, ancestor, mask(state.limit(ancestor), request), ancestor.used, request)
    if state.capped:
        for status in lineage:
            found += _exceeded("budget", status, mask(status.quota.caps, request), status.used, request)
    return found


def _exceeded(
    check: LimitKind, status: QuotaStatus, limits: Resources, used: Resources, asked: Resources
) -> list[Shortfall]:
    return [
        Shortfall(check, status.quota.name, resource, limit, used.get(resource, 0), asked.get(resource, 0))
        for resource, limit in sorted(limits.items())
        if used.get(resource, 0) + asked.get(resource, 0) > limit and (resource in used or resource in asked)
    ]


def _note_rounding(state: SchedulerState, name: str, shortfall: Shortfall) -> Shortfall:
    """If a runtime is only just too low, computes it again with finer rounding to see whether rounding is the cause."""
    resource, need = shortfall.resource, shortfall.need
    # Each level of the tree rounds the scaled min and the share, and so loses at most about two steps.
    close = shortfall.missing <= 2 * step_of(resource) * state.tree.depths[shortfall.quota]
    if shortfall.check != "runtime" or not close or excess_over({resource: need}, {resource: shortfall.limit}):
        return shortfall
    lineage = recompute_lineage(state, name, {}, [resource], precision=1000)
    runtime = next(status.runtime[resource] for status in lineage if status.quota.name == shortfall.quota)
    # The finer computation rounds too, so it may miss by a small part of a step.
    return replace(shortfall, rounded_down=need - runtime <= step_of(resource) // 50)
