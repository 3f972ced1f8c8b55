"""Proposes a new division of min among siblings: those that leave theirs idle give to those that ask for more.

Min moves in whole `Steps`, so the sum under every key stays as it is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import nlargest
from typing import Literal

from msgspec import Struct

from koordui.core.quantity import UNIT
from koordui.core.resources import Resources
from koordui.core.units import unit_of, whole_unit
from quotas.engine.back_test import Replay, Shortage, back_test
from quotas.engine.gpu_field import MEASURED_NAMES, GpuOffer, cards_in
from quotas.engine.records import Quota
from quotas.engine.shares import divide
from quotas.engine.status import QuotaStatus

MOST_MOVERS = 10
"""At most this many siblings give, and this many receive, so that one page of the editor holds the change."""
_ROUNDING = 1000
"""Rounding alone can make the summed shortage differ by up to about one part in this many."""

Outcome = Literal["proposed", "nothing_idle", "needed_at_peaks", "nothing_wanted", "worse"]
Keep = Literal["peak", "busy"]
"""The demand for which a giver keeps enough min."""


class Steps(Struct, frozen=True):
    """The round amount in which min moves."""

    size: int
    """In the resource, or in cards."""
    keys: Resources
    """The same under each key that is written."""
    offer: GpuOffer | None = None
    """Only for cards."""

    def min_of(self, quota: Quota) -> int | None:
        """None if the quota does not write its limits under these keys, or if its GPU keys disagree."""
        if not self.keys or any(key not in quota.spec.max for key in self.keys):
            return None
        if self.offer is None:
            return quota.min.get(next(iter(self.keys)), 0)
        cards = cards_in(quota.min, "min") or 0
        written = {key: amount for key, amount in quota.min.items() if key in MEASURED_NAMES and amount}
        wanted = {key: amount for key in self.keys if (amount := self.offer.amount(key, "min", cards))}
        return cards if written == wanted else None

    def between(self, low: Resources, high: Resources) -> int:
        """How many steps fit between the two under every key."""
        return min((high.get(key, 0) - low.get(key, 0)) // amount for key, amount in self.keys.items())


def resource_steps(resource: str, quotas: Iterable[Quota]) -> Steps:
    """One core or GiB, or a quarter of one if the siblings have few."""
    size = whole_unit(resource)
    if unit_of(resource) in ("cores", "GiB") and sum(quota.min.get(resource, 0) for quota in quotas) < 10 * size:
        size //= 4
    return Steps(size, {resource: size})


def card_steps(quotas: Iterable[Quota], offer: GpuOffer) -> Steps:
    """One card, under the keys that most of the siblings have in their min."""
    written = (offer.measurable(key for key, amount in quota.min.items() if amount) for quota in quotas)
    names = next((names for names, _ in Counter(filter(None, written)).most_common(1)), ())
    return Steps(UNIT, {name: offer.amount(name, "min", UNIT) for name in names}, offer)


class Mover(Struct, frozen=True):
    """A sibling whose min may change. Its figures are in the unit of `Steps.size`."""

    status: QuotaStatus
    min: int
    typical: int
    busy: int
    peak: int
    non_preemptible_peak: int = 0
    children_min: Resources = {}

    @property
    def aim(self) -> int:
        """The demand up to which it receives min.

        If it does not lend, its idle min is also lost to quotas outside the siblings, and no back-test shows that.
        """
        return self.busy if self.status.lends else self.typical

    def spare(self, steps: Steps, kept: int) -> int:
        """The steps that it can give, if it keeps enough for a demand of `kept`. It always keeps one."""
        status = self.status
        floors = (self.children_min, status.non_preemptible_request, status.used)
        by_demand = (self.min - max(kept, self.non_preemptible_peak, steps.size)) // steps.size
        return max(min(by_demand, *(steps.between(floor, status.quota.min) for floor in floors)), 0)

    def wanted(self, steps: Steps, demand: int) -> int:
        quota = self.status.quota
        return max(min(-((self.min - demand) // steps.size), steps.between(quota.min, quota.max)), 0)


class Division(Struct, frozen=True):
    outcome: Outcome
    before: list[Shortage]
    after: list[Shortage]
    """If the outcome is ``worse``, this is for the division that was rejected."""
    moves: dict[str, int] = {}
    """The steps by which each min changes. It is empty unless the outcome is ``proposed``."""
    mins: dict[str, Resources] = {}
    """Only the keys that change."""


def propose(replay: Replay, movers: Sequence[Mover], steps: Steps, keep: Keep) -> Division:
    """Only the operator can choose to go below a peak: a job that runs once a night may be what the min is for."""
    before = back_test(replay, {})
    if not any(mover.wanted(steps, mover.aim) for mover in movers):
        return Division("nothing_wanted", before, before)
    if not (moves := _moves(movers, steps, [mover.peak if keep == "peak" else mover.busy for mover in movers])):
        at_peaks = any(mover.spare(steps, mover.busy) for mover in movers)
        return Division("needed_at_peaks" if at_peaks else "nothing_idle", before, before)
    mins = {
        quota.name: {key: quota.min.get(key, 0) + moves[quota.name] * size for key, size in steps.keys.items()}
        for quota in (mover.status.quota for mover in movers)
        if quota.name in moves
    }
    after = back_test(replay, mins)
    if is_worse(before, after):
        return Division("worse", before, after)
    return Division("proposed", before, after, moves, mins)


def summed(shortages: Sequence[Shortage]) -> Shortage:
    return Shortage(sum(one.hours for one in shortages), sum(one.amount for one in shortages))


def is_worse(before: Sequence[Shortage], after: Sequence[Shortage]) -> bool:
    was, now = summed(before), summed(after)
    return now.hours > was.hours or now.amount > was.amount + was.amount // _ROUNDING


def _moves(movers: Sequence[Mover], steps: Steps, kept: Sequence[int]) -> dict[str, int]:
    """Typical demand is covered before busy demand. No more is taken than is wanted."""
    spare = _largest([mover.spare(steps, amount) for mover, amount in zip(movers, kept, strict=True)])
    wanted = _largest([mover.wanted(steps, mover.aim) for mover in movers])
    typical = [min(mover.wanted(steps, mover.typical), most) for mover, most in zip(movers, wanted, strict=True)]
    moved = min(sum(spare), sum(wanted))
    first = _in_proportion(min(moved, sum(typical)), typical)
    second = _in_proportion(moved - sum(first), [most - got for most, got in zip(wanted, first, strict=True)])
    changes = zip(movers, first, second, _in_proportion(moved, spare), strict=True)
    return {mover.status.quota.name: one + two - given for mover, one, two, given in changes if one + two - given}


def _largest(counts: list[int]) -> list[int]:
    kept = set(nlargest(MOST_MOVERS, range(len(counts)), key=counts.__getitem__))
    return [count if index in kept else 0 for index, count in enumerate(counts)]


def _in_proportion(count: int, limits: list[int]) -> list[int]:
    return divide(count, limits, [0] * len(limits), limits, [True] * len(limits), exact=True)
