"""Why pods wait: the limit that binds, and the change that would lift it."""

from collections.abc import Sequence
from heapq import nlargest
from typing import Literal

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.quantity import format_quantity
from koordui.core.resources import total
from koordui.core.units import humanize
from quotas.engine.admission import (
    PodAdmission,
    QuotaCharge,
    Shortfall,
    charge_for,
    check_charge,
    lineage_statuses,
    shortfalls,
)
from quotas.engine.amounts import format_amounts
from quotas.engine.records import BUILT_IN, SYSTEM
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.suggestions import MAX_DEPTH, Suggestion, suggest

Binding = Literal["own_max", "ancestor", "sibling", "weight", "min", "cluster", "budget"]
_MAX_RIVALS = 5


class CompetingQuota(Struct, frozen=True):
    quota: str
    runtime: int


class Cause(Struct, frozen=True):
    """What is behind one shortfall."""

    shortfall: Shortfall
    binding: Binding
    quota: str
    """The quota whose setting binds; empty for the cluster."""
    message: str
    rivals: list[CompetingQuota] = []
    """The largest other claims on the same resource. Messages do not name them, so a caller may hide them."""


class Explanation(Struct, frozen=True):
    admission: PodAdmission
    """Of all the pods together."""
    pods: int
    fitting: int
    """How many of them the quota would let through, one after another."""
    summary: str
    causes: list[Cause] = []
    suggestion: Suggestion | None = None
    remedy: str = ""
    """The suggestion in words, or that there is none. Empty if the pods are admitted or no search was asked for."""


def explain(state: SchedulerState, pods: Sequence[Pod], *, search: bool = True) -> Explanation:
    """For one pending pod, or those of a `Workload`. Searching for a suggestion is the slow part: lists go without."""
    ask = charge_for(state, pods)
    lineage = lineage_statuses(state, ask)
    admission = check_charge(state, ask, lineage)
    if admission.admitted:
        return Explanation(admission, len(pods), len(pods), f"{admission.reason} {_other_obstacle(pods)}")
    fitting = _fitting(state, pods, lineage) if admission.shortfalls else 0
    return _refusal(state, ask, lineage, admission, (fitting, len(pods)), search)


def explain_new(state: SchedulerState, pod: Pod, replicas: int = 1, *, search: bool = True) -> Explanation:
    """For pods that do not exist yet, such as those that `pod_of` finds in a manifest."""
    ask = charge_for(state, [pod], replicas, new=True)
    lineage = lineage_statuses(state, ask)
    admission = check_charge(state, ask, lineage)
    if admission.admitted:
        return Explanation(admission, replicas, replicas, admission.reason)
    # Every shortfall grows by the same amount with each replica.
    room = [(each.limit - each.used) * replicas // each.asked if each.asked else 0 for each in admission.shortfalls]
    return _refusal(state, ask, lineage, admission, (max(min(room, default=0), 0), replicas), search)


def _refusal(
    state: SchedulerState,
    ask: QuotaCharge,
    lineage: list[QuotaStatus],
    admission: PodAdmission,
    share: tuple[int, int],
    search: bool,
) -> Explanation:
    fitting, pods = share
    summary = f"{fitting:,} of {pods:,} pods would fit. {admission.reason}" if pods > 1 else admission.reason
    causes = [_cause(state, lineage, shortfall) for shortfall in admission.shortfalls]
    if not search:
        return Explanation(admission, pods, fitting, summary, causes)
    suggestion = suggest(state, ask, admission.shortfalls)
    return Explanation(admission, pods, fitting, summary, causes, suggestion, _remedy(suggestion, causes, lineage))


def _fitting(state: SchedulerState, pods: Sequence[Pod], lineage: list[QuotaStatus]) -> int:
    asks = [charge_for(state, [pod]) for pod in pods]
    count, taken = 0, QuotaCharge(asks[0].placement, {}, None, False)
    for ask in asks:
        non_preemptible = total((taken.non_preemptible or {}, ask.non_preemptible or {})) or None
        together = QuotaCharge(ask.placement, total((taken.charge, ask.charge)), non_preemptible, False)
        if not shortfalls(state, together, lineage):
            count, taken = count + 1, together
    return count


def _other_obstacle(pods: Sequence[Pod]) -> str:
    if any(pod.gated for pod in pods):
        return "Quota is not what blocks it: a scheduling gate holds it back."
    return "Quota is not what blocks it: look at node capacity, affinity, taints and the scheduler's own message."


def _cause(state: SchedulerState, lineage: list[QuotaStatus], short: Shortfall) -> Cause:
    name, resource = short.quota, short.resource
    if short.check == "min":
        need, limit = format_amounts(resource, short.need, short.limit)
        return Cause(
            short, "min", name, f"Non-preemptible pods need {need} of {resource}; {name} has a min of {limit}."
        )
    if short.check == "budget":
        need, limit = format_amounts(resource, short.need, short.limit)
        return Cause(short, "budget", name, f"{name} would use {need} of {resource}, and its budget is {limit}.")
    available = max(state.top_pool(name).available.get(resource, 0), 0) if short.check == "runtime" else 0
    if short.check == "runtime" and short.need > available:
        need, limit = format_amounts(resource, short.need, available)
        return Cause(short, "cluster", "", f"It takes {need} of {resource}, and the cluster has {limit} for quotas.")
    start = next(index for index, each in enumerate(lineage) if each.quota.name == name)
    return exceeded_max(lineage, short, start) or _contention(state, lineage[start:], short, available)


def exceeded_max(lineage: list[QuotaStatus], short: Shortfall, start: int = 0) -> Cause | None:
    """The nearest max, from `start` upwards, that is below what is needed."""
    for figures in lineage[start:]:
        if short.need > (ceiling := figures.quota.max.get(short.resource, short.need)):
            need, limit = format_amounts(short.resource, short.need, ceiling)
            binding: Binding = "own_max" if figures is lineage[0] else "ancestor"
            message = f"It takes {need} of {short.resource}, and the max of {figures.quota.name} is {limit}."
            return Cause(short, binding, figures.quota.name, message)
    return None


def _contention(state: SchedulerState, lineage: list[QuotaStatus], short: Shortfall, available: int) -> Cause:
    """Climb to the level at which the resource runs out, noting who else holds it on the way."""
    resource, rivals = short.resource, []
    for own, parent in zip(lineage, [*lineage[1:], None], strict=True):
        name = own.quota.name
        if own.weight.get(resource, 0) <= 0 and own.runtime.get(resource, 0) < own.limited.get(resource, 0):
            message = f"{name} has no shared weight for {resource}, so it cannot borrow beyond its min."
            return Cause(short, "weight", name, message)
        others = [other for other in state.pool(name, state.statuses).members if other != name]
        rivals += [CompetingQuota(other, _claim(state.statuses[other], resource)) for other in others]
        rivals = nlargest(_MAX_RIVALS, [rival for rival in rivals if rival.runtime], key=lambda rival: rival.runtime)
        if parent is None:
            break
        above, shared = parent.quota.name, parent.runtime.get(resource, 0)
        if shared >= parent.child_request.get(resource, 0):
            message = f"Other quotas under {above} hold the rest of its {humanize(shared, resource)} of {resource}."
            return Cause(short, "sibling", above, message, rivals)
        if shared >= parent.quota.max.get(resource, shared + 1):
            message = f"{above} is at its max of {humanize(shared, resource)} for {resource}, which its children share."
            return Cause(short, "ancestor", above, message, rivals)
    have = f"The cluster has {humanize(available, resource)} of {resource} for quotas"
    if not rivals:
        return Cause(short, "cluster", "", f"{have}, and more than that is asked for.")
    return Cause(short, "sibling", "", f"{have}, and others claim the rest by their min and weight.", rivals)


def _claim(figures: QuotaStatus, resource: str) -> int:
    """A built-in quota has no runtime, but its request still takes a share."""
    return (figures.limited if figures.quota.name in BUILT_IN else figures.runtime).get(resource, 0)


def _remedy(suggestion: Suggestion | None, causes: list[Cause], lineage: list[QuotaStatus]) -> str:
    if suggestion:
        return " ".join(
            f"{'Lower' if each.after < (each.before or 0) else 'Raise'} the {each.field.replace('_', ' ')} "
            f"of {each.quota} for {each.resource} to {format_quantity(each.after, each.resource)}."
            for each in suggestion.adjustments
        )
    if not causes:
        return "Move the quota under a parent that exists and is not its descendant."
    if any(cause.binding == "budget" for cause in causes):
        return "Raise the budget, or ask for less."
    if any(cause.binding == "cluster" for cause in causes):
        return "No quota change can admit it. Ask for less, or add capacity."
    if lineage[0].quota.name == SYSTEM:
        return f"{SYSTEM} cannot be edited. Ask for less, or use another quota."
    if len(lineage) > MAX_DEPTH:
        return f"koordui does not search for a change more than {MAX_DEPTH} levels deep."
    return (
        "No quota change was found that admits it without taking min from non-preemptible pods or editing a profile's "
        "quota. Ask for less, or add capacity."
    )
