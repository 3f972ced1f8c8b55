"""Explains the quota check for a workload: how many of its pods fit, and which setting limits the others."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from heapq import nlargest
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.resources import total
from koordui.core.units import humanize
from quotas.engine.admission import (
    PodAdmission,
    QuotaCharge,
    Shortfall,
    charge_for,
    charge_of_sets,
    check_charge,
    lineage_statuses,
    shortfalls,
)
from quotas.engine.amounts import format_amounts
from quotas.engine.demand import demand_key
from quotas.engine.derivation import QuotaAmount
from quotas.engine.records import BUILT_IN
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.suggestions import Suggestion

Binding = Literal["own_max", "ancestor", "sibling", "weight", "min", "cluster", "budget"]
"""The kind of setting that is the limit."""
_MAX_RIVALS = 5


class Cause(Struct, frozen=True):
    """The setting that is behind one shortfall."""

    shortfall: Shortfall
    binding: Binding
    quota: str
    """The quota that has the setting. Empty if the size of the cluster is the limit."""
    message: str
    rivals: list[QuotaAmount] = []
    """The quotas with the largest shares of the same resource. No message names them, so a caller can hide them."""


class Explanation(Struct, frozen=True):
    admission: PodAdmission
    """The result for all the pods together."""
    pods: int
    fitting: int
    """How many of the pods the quota would admit, one after another."""
    summary: str
    causes: list[Cause] = []
    suggestion: Suggestion | None = None
    remedy: str = ""
    """This and `suggestion` depend on more than quota, so only `answer` fills them in."""


def explain(state: SchedulerState, pods: Sequence[Pod]) -> Explanation:
    """Explains one pending pod, or the pods of a `Workload`."""
    return _explain_sets(state, [(pod, 1) for pod in pods])


def explain_planned(before: SchedulerState, state: SchedulerState, pod_sets: Sequence[tuple[Pod, int]]) -> Explanation:
    """Explains pods that do not exist yet, each with its number of replicas. `state` counts them, and `before` not.

    If they are in several quotas, `admission` is that of the first quota that refuses its pods.
    """
    by_quota = grouped((state.tree.quota_of(pod), (pod, count)) for pod, count in pod_sets)
    parts = [_explain_sets(state, own_sets) for own_sets in by_quota.values()]
    main = next((part for part in parts if not part.admission.admitted), parts[0])
    count, fitting = sum(part.pods for part in parts), sum(part.fitting for part in parts)
    summary = _summary(main.admission, count, fitting)
    if _runtime_rises(before, state, main.admission):
        summary += " The runtime here counts the new pods' own request, so it is higher than the present one."
    return Explanation(main.admission, count, fitting, summary, [cause for part in parts for cause in part.causes])


def _runtime_rises(before: SchedulerState, state: SchedulerState, admission: PodAdmission) -> bool:
    """Whether the answer quotes a runtime that is higher than the one on the quota's page."""
    return any(
        short.limit > before.statuses[short.quota].runtime.get(short.resource, short.limit)
        for short in admission.shortfalls
        if short.check == "runtime" and short.quota == admission.quota
    )


def _explain_sets(state: SchedulerState, pod_sets: Sequence[tuple[Pod, int]]) -> Explanation:
    charge, count = charge_of_sets(state, pod_sets), sum(replicas for _, replicas in pod_sets)
    lineage = lineage_statuses(state, charge)
    admission = check_charge(state, charge, lineage)
    fitting = count if admission.admitted else 0
    if admission.shortfalls:
        fitting = _fitting(state, pod_sets, lineage)
    causes = [_cause(state, lineage, shortfall) for shortfall in admission.shortfalls]
    return Explanation(admission, count, fitting, _summary(admission, count, fitting), causes)


def _summary(admission: PodAdmission, count: int, fitting: int) -> str:
    if admission.admitted or count <= 1:
        return admission.reason
    return f"{fitting:,} of {count:,} pods would fit. {admission.reason}"


def _fitting(state: SchedulerState, pod_sets: Sequence[tuple[Pod, int]], lineage: list[QuotaStatus]) -> int:
    """How many of the pods the quota admits, one after another."""
    count, admitted = 0, QuotaCharge(state.tree.place(demand_key(pod_sets[0][0])), {}, None)

    def with_more(pod: Pod, replicas: int) -> QuotaCharge:
        more = charge_for(state, [pod], replicas)
        non_preemptible = total((admitted.non_preemptible or {}, more.non_preemptible or {})) or None
        return replace(admitted, request=total((admitted.request, more.request)), non_preemptible=non_preemptible)

    def refuses(pod: Pod, replicas: int) -> bool:
        return bool(shortfalls(state, with_more(pod, replicas), lineage))

    for pod, replicas in pod_sets:
        if taken := bisect_left(range(1, replicas + 1), True, key=partial(refuses, pod)):
            count, admitted = count + taken, with_more(pod, taken)
    return count


def _cause(state: SchedulerState, lineage: list[QuotaStatus], shortfall: Shortfall) -> Cause:
    name, resource = shortfall.quota, shortfall.resource
    if shortfall.check in ("min", "budget"):
        need, limit = format_amounts(resource, shortfall.need, shortfall.limit)
        if shortfall.check == "min":
            message = f"The non-preemptible pods of {name} would use {need} of {resource}, but its min is {limit}."
            return Cause(shortfall, "min", name, message)
        return Cause(shortfall, "budget", name, f"{name} would use {need} of {resource}, but its budget is {limit}.")
    own = next(status for status in lineage if status.quota.name == name)
    counts_all = state.counted(name) is None
    if counts_all and resource not in own.quota.max and own.weight.get(resource, 0) <= 0:
        message = (
            f"{name} has no max for {resource}. Koordinator {state.config.version} limits that resource all the same, "
            f"and gives {name} none of it. Add a max and a shared weight for {resource}."
        )
        return Cause(shortfall, "weight", name, message)
    available = max(state.top_pool(name).available.get(resource, 0), 0) if shortfall.check == "runtime" else 0
    if shortfall.check == "runtime" and not state.total:
        message = f"There are no nodes, so koordui cannot tell how much {resource} {name} can borrow."
        return exceeded_max(lineage, shortfall) or Cause(shortfall, "cluster", "", message)
    if shortfall.check == "runtime" and shortfall.need > available:
        need, limit = format_amounts(resource, shortfall.need, available)
        message = f"{name} would use {need} of {resource}, but the cluster has only {limit} for all quotas."
        return Cause(shortfall, "cluster", "", message)
    start = lineage.index(own)
    return exceeded_max(lineage, shortfall, start) or _contention(state, lineage[start:], shortfall, available)


def exceeded_max(lineage: list[QuotaStatus], shortfall: Shortfall, start: int = 0) -> Cause | None:
    """The nearest max, from the index `start` upwards, that is lower than the pods need."""
    resource = shortfall.resource
    for status in lineage[start:]:
        if shortfall.need > (maximum := status.quota.max.get(resource, shortfall.need)):
            need, limit = format_amounts(resource, shortfall.need, maximum)
            name = status.quota.name
            whose = "its max" if name == shortfall.quota else f"the max of its ancestor {name}"
            message = f"{shortfall.quota} would use {need} of {resource}, but {whose} is {limit}."
            return Cause(shortfall, "own_max" if status is lineage[0] else "ancestor", name, message)
    return None


def _contention(state: SchedulerState, lineage: list[QuotaStatus], shortfall: Shortfall, available: int) -> Cause:
    """Climbs to the level at which the resource runs out, and notes which other quotas have it on the way."""
    resource, rivals = shortfall.resource, []
    for status, parent in zip(lineage, [*lineage[1:], None], strict=True):
        name = status.quota.name
        if status.weight.get(resource, 0) <= 0 and status.runtime.get(resource, 0) < status.limited.get(resource, 0):
            message = f"{name} has no shared weight for {resource}, so it cannot borrow beyond its min."
            return Cause(shortfall, "weight", name, message)
        siblings = [sibling for sibling in state.pool(name, state.statuses).members if sibling != name]
        rivals += [QuotaAmount(sibling, _share_of(state.statuses[sibling], resource)) for sibling in siblings]
        rivals = nlargest(_MAX_RIVALS, [rival for rival in rivals if rival.amount], key=lambda rival: rival.amount)
        if parent is None:
            break
        parent_name, runtime = parent.quota.name, parent.runtime.get(resource, 0)
        amount = f"{humanize(runtime, resource)} of {resource}"
        if runtime >= parent.child_request.get(resource, 0):
            message = f"{parent_name} has {amount} to share, and the other quotas under it get the rest."
            return Cause(shortfall, "sibling", parent_name, message, rivals)
        if runtime >= parent.quota.max.get(resource, runtime + 1):
            message = f"{parent_name} has reached its max, so its children must share {amount}."
            return Cause(shortfall, "ancestor", parent_name, message, rivals)
    size = f"The cluster has {humanize(available, resource)} of {resource} for all quotas"
    if not rivals:
        return Cause(shortfall, "cluster", "", f"{size}, and pods request more than that.")
    return Cause(shortfall, "sibling", "", f"{size}, and other quotas get the rest by their min and weight.", rivals)


def _share_of(status: QuotaStatus, resource: str) -> int:
    """A built-in quota has no runtime, but its request still takes a share."""
    return (status.limited if status.quota.name in BUILT_IN else status.runtime).get(resource, 0)
