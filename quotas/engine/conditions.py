"""How a quota stands: the states that lists filter by and findings count. Each ignores the scheduler's rounding."""

from koordui.core.resources import Resources, mask
from quotas.engine.amounts import excess_over
from quotas.engine.status import QuotaStatus, SchedulerState


def starved(figures: QuotaStatus) -> Resources:
    """The min that a quota asks for and does not get."""
    owed = {name: min(amount, figures.limited.get(name, 0)) for name, amount in figures.quota.min.items()}
    return excess_over(owed, figures.runtime)


def borrowing(figures: QuotaStatus) -> Resources:
    """Runtime beyond min."""
    return excess_over(figures.runtime, dict.fromkeys(figures.runtime, 0) | figures.quota.min)


def lending(figures: QuotaStatus) -> Resources:
    """Min that is left to others."""
    least = figures.quota.min
    return excess_over({name: lent(figures, name) for name in least}, dict.fromkeys(least, 0))


def runtime_mismatches(figures: QuotaStatus) -> list[str]:
    """The resources whose runtime the scheduler reports otherwise. It leaves out zeros."""
    if figures.quota.observed.runtime is None:
        return []
    ours = mask(figures.runtime, figures.quota.max)
    theirs = {name: figures.quota.observed.runtime.get(name, 0) for name in ours}
    return sorted(excess_over(ours, theirs) | excess_over(theirs, ours))


def overuse(state: SchedulerState, figures: QuotaStatus) -> Resources:
    """What a quota uses beyond its runtime, or beyond its max with ``enableRuntimeQuota`` off."""
    return excess_over(figures.used, state.limit(figures))


def lent(figures: QuotaStatus, resource: str) -> int:
    """The min that a quota does not ask for, and so leaves to others."""
    if not figures.lends or resource not in figures.runtime:
        return 0
    return max(figures.quota.min.get(resource, 0) - max(figures.limited.get(resource, 0), figures.runtime[resource]), 0)


def borrowed(figures: QuotaStatus, resource: str) -> int:
    """A quota's runtime beyond its min."""
    return max(figures.runtime.get(resource, 0) - figures.quota.min.get(resource, 0), 0)
