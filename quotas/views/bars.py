"""The geometry of a quota's bar, and the badges beside it."""

from typing import NamedTuple

from koordui.core.units import UNLIMITED, humanize
from quotas.engine import conditions
from quotas.engine.amounts import excess_over
from quotas.engine.status import QuotaStatus
from quotas.models import Quota

_FAR = 5
"""A max this many times every other figure is left off the scale, since it would squeeze them out of sight."""


class Bar(NamedTuple):
    segments: list[tuple[str, float]]
    """Kinds of use and their widths in percent, from left to right."""
    marks: list[tuple[str, float]]
    far: bool
    description: str


def bar(figures: QuotaStatus, resource: str) -> Bar:
    """The scale always reaches what is used, so use beyond max is never clipped."""
    quota = figures.quota
    used, pinned = figures.used.get(resource, 0), figures.non_preemptible_used.get(resource, 0)
    least, most, runtime = quota.min.get(resource, 0), quota.max[resource], figures.runtime.get(resource)
    reach = max(used, least, runtime or 0, 0)
    far = most >= UNLIMITED or 0 < reach * _FAR < most
    scale = (reach * 5 / 4 if far else max(reach, most)) or 1
    within = min(used, max(most if runtime is None else runtime, 0))
    fixed = min(pinned, within)
    own = within if runtime is None else max(min(least, within), fixed)
    parts = {"fixed": fixed, "own": own - fixed, "borrowed": within - own, "over": used - within}
    marks = {"runtime": runtime, "min": least or None, "max": None if far else most}
    words = {"used": used, "non-preemptible": pinned or None, "min": least, "runtime": runtime, "max": most}
    return Bar(
        [(kind, 100 * amount / scale) for kind, amount in parts.items() if amount > 0],
        [(kind, 100 * max(amount, 0) / scale) for kind, amount in marks.items() if amount is not None],
        far,
        ", ".join(f"{word} {humanize(amount, resource)}" for word, amount in words.items() if amount is not None),
    )


class Badge(NamedTuple):
    tone: str
    words: str
    resources: list[str]


def badges(row: Quota) -> dict[str, Badge]:
    """By state, worst first."""
    figures, found = row.status, {}
    if row.defective:
        found["defective"] = Badge("bad", "Defect", [])
    if row.over:
        limit, word = (figures.runtime, "runtime") if figures.runtime else (figures.quota.max, "max")
        found["over"] = Badge("bad", f"Over {word}", sorted(excess_over(figures.used, limit)))
    if row.starved:
        found["starved"] = Badge("warn", "Under min", sorted(conditions.starved(figures)))
    if row.differs:
        found["differs"] = Badge("warn", "Scheduler differs", conditions.runtime_mismatches(figures))
    if row.borrowing:
        found["borrowing"] = Badge("info", "Borrowing", sorted(conditions.borrowing(figures)))
    if row.lending:
        found["lending"] = Badge("", "Lending", sorted(conditions.lending(figures)))
    return found
