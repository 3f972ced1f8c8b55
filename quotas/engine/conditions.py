"""The conditions that a quota can be in, such as starved or borrowing. Lists filter by them, and findings count them.

Each function that returns `Resources` ignores differences that are only the scheduler's rounding.
"""

from koordui.core.resources import Resources, mask
from quotas.engine.amounts import excess_over
from quotas.engine.status import QuotaStatus, SchedulerState


def starved(status: QuotaStatus) -> Resources:
    """The part of its min that a quota requests but does not get."""
    requested_min = {name: min(amount, status.limited.get(name, 0)) for name, amount in status.quota.min.items()}
    return excess_over(requested_min, status.runtime)


def borrowing(status: QuotaStatus) -> Resources:
    """The part of a quota's runtime that is above its min."""
    return excess_over(status.runtime, dict.fromkeys(status.runtime, 0) | status.quota.min)


def lending(status: QuotaStatus) -> Resources:
    """The part of a quota's min that other quotas may use."""
    mins = status.quota.min
    return excess_over({name: lent(status, name) for name in mins}, dict.fromkeys(mins, 0))


def runtime_mismatches(status: QuotaStatus) -> list[str]:
    """The resources for which the scheduler reports another runtime than koordui computes. It does not report zeros."""
    if status.quota.observed.runtime is None:
        return []
    computed = mask(status.runtime, status.quota.max)
    reported = {name: status.quota.observed.runtime.get(name, 0) for name in computed}
    return sorted(excess_over(computed, reported) | excess_over(reported, computed))


def overuse(state: SchedulerState, status: QuotaStatus) -> Resources:
    """What a quota uses beyond its runtime, or beyond its max with ``enableRuntimeQuota`` off."""
    return excess_over(status.used, state.limit(status))


def lent(status: QuotaStatus, resource: str) -> int:
    """The exact part of its min that a quota does not request, and so leaves to others."""
    if not status.lends or resource not in status.runtime:
        return 0
    return max(status.quota.min.get(resource, 0) - max(status.limited.get(resource, 0), status.runtime[resource]), 0)


def borrowed(status: QuotaStatus, resource: str) -> int:
    """The exact part of a quota's runtime that is above its min."""
    return max(status.runtime.get(resource, 0) - status.quota.min.get(resource, 0), 0)
