"""How a quota stands: the states that lists filter by and findings count. Each ignores the scheduler's rounding."""

from koordui.core.resources import Resources, mask
from quotas.engine.derivation import lent
from quotas.engine.figures import Figures
from quotas.engine.harms import beyond


def starved(figures: Figures) -> Resources:
    """The min that a quota asks for and does not get."""
    owed = {name: min(amount, figures.limited.get(name, 0)) for name, amount in figures.quota.min.items()}
    return beyond(owed, figures.runtime)


def borrowing(figures: Figures) -> Resources:
    """Runtime beyond min."""
    return beyond(figures.runtime, dict.fromkeys(figures.runtime, 0) | figures.quota.min)


def lending(figures: Figures) -> Resources:
    """Min that is left to others."""
    least = figures.quota.min
    return beyond({name: lent(figures, name) for name in least}, dict.fromkeys(least, 0))


def disputed(figures: Figures) -> list[str]:
    """The resources whose runtime the scheduler reports otherwise. It leaves out zeros."""
    if figures.quota.observed.runtime is None:
        return []
    ours = mask(figures.runtime, figures.quota.max)
    theirs = {name: figures.quota.observed.runtime.get(name, 0) for name in ours}
    return sorted(beyond(ours, theirs) | beyond(theirs, ours))
