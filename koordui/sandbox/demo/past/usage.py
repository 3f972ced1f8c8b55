"""Past usage and demand: the teams' rhythms, put through the quota engine with the quotas of that time.

Only the four departments and the built-in quotas have a past, so a large demo takes no longer than a small one.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from koordui.cluster.models import Cluster
from koordui.core.quantity import UNIT
from koordui.core.resources import Resources, total
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.layout import CARDS, LENT_CARDS
from koordui.sandbox.demo.past.edits import PRESENT_HOURS, past_edits, quotas_at
from koordui.sandbox.demo.past.rhythms import Rhythms
from koordui.usage import sampling
from koordui.usage.demand import readings
from koordui.usage.demand.records import HOURS_A_DAY, PERIODS, Readings
from koordui.usage.quota_levels import NO_QUOTA, levels_of
from koordui.usage.running_totals import DAY, HOUR, TIERS, Levels, to_datetime
from koordui.usage.sampling import CAPACITY
from quotas.engine.demand import Demand
from quotas.engine.gpu_account import CardsByModel
from quotas.engine.records import BUILT_IN
from quotas.engine.status import SchedulerState, compute
from quotas.snapshot import Snapshot

DAYS = 60
_OLD_STEP = 3
"""Where no chart shows single hours any more, demand changes once in this many hours. That saves time."""


class _Moment(NamedTuple):
    state: SchedulerState
    cards: dict[str, CardsByModel]
    """What each quota's pods asked for."""


class History:
    def __init__(self, cluster: Cluster, seed: int, now: int) -> None:
        snapshot, names = Snapshot(cluster), {*BUILT_IN, *(team.name for team in teams.FIXED_TEAMS)}
        self._now, self._present = now, now // HOUR - PRESENT_HOURS
        self._live, self._keys = snapshot.state, readings.identity_keys(cluster)
        tree = self._live.tree
        self._quotas = {name: quota for name, quota in tree.quotas.items() if name in names}
        self._lineages = {name: tree.lineage(name)[::-1] for name in self._quotas}
        self._demand = [(name, sums) for sums in snapshot.demand if (name := tree.place(sums.key).quota) in names]
        self._cards = {key: sums.held for key, sums in snapshot.gpus_by_key.items()}
        kept = {CAPACITY, NO_QUOTA, *(self._keys.get(name, name) for name in names)}
        self._levels_now = {key: levels for key, levels in sampling.levels(cluster).items() if key in kept}
        self._held_now = total(sums.used for _, sums in self._demand)
        self._rhythms = Rhythms(seed, self._present)
        self._moment, self._levels = cache(self._compute_moment), cache(self._compute_levels)
        self.edits = past_edits(self._quotas, now)

    def samples(self) -> Iterator[tuple[int, dict[str, Levels]]]:
        """For `sampling.backfill`."""
        # Late in a month, 60 days would not reach the start of the month before in every time zone.
        days = max(DAYS, to_datetime(self._now).day + 31)
        for minute in sampling.kept_minutes((self._now // DAY - days) * DAY, self._now):
            hour = (minute - 1) // HOUR
            if hour >= self._present:
                yield minute, self._levels_now
            elif minute > (self._now - TIERS[HOUR]) // DAY * DAY + DAY:
                yield minute, self._levels(hour, 1)
            else:
                yield minute, self._levels(hour - hour % HOURS_A_DAY, HOURS_A_DAY)

    def demand(self) -> Iterator[tuple[int, Readings]]:
        """For `history.backfill`."""
        readings_at = cache(lambda hour: readings.readings_of(self._moment(hour, 1).state, self._keys))
        for hour in range((self._now // DAY - max(PERIODS)) * HOURS_A_DAY, self._now // HOUR):
            is_old = hour * HOUR < self._now - TIERS[HOUR]
            yield hour, readings_at(hour - hour % _OLD_STEP + 1 if is_old else hour)

    def _compute_moment(self, first: int, hours: int) -> _Moment:
        """With the average demand of these hours."""
        demands, cards = [], defaultdict[str, CardsByModel](dict)
        for name, sums in self._demand:
            factor = fmean(self._rhythms.factor(name, hour) for hour in range(first, first + hours))
            # No team had more cards than it has now, so no model is ever overbooked.
            held = self._cards.get(sums.key, {})
            asked = {model: round(amount / UNIT * min(factor, 1)) * UNIT for model, amount in held.items()}
            if name == teams.WAITING_LENDER and factor > 1:
                asked["L4"] = asked.get("L4", 0) + LENT_CARDS * UNIT
            cards[name] = total((cards[name], asked))
            demands.append(_scaled(sums, factor, sum(asked.values()), is_present=first >= self._present))
        quotas = quotas_at(first * HOUR + hours * HOUR // 2, self._quotas, self.edits)
        return _Moment(compute(quotas.values(), demands, self._live.total, self._live.config), cards)

    def _compute_levels(self, first: int, hours: int) -> dict[str, Levels]:
        """Pods ran as far as their quota's runtime allowed."""
        state, asked = self._moment(first, hours)
        held, cards = defaultdict[str, Resources](dict), defaultdict[str, CardsByModel](dict)
        for (name, _), sums in zip(self._demand, state.demand, strict=True):
            runtime, wanted = state.statuses[name].runtime, total((held[name], sums.request))
            held[name] = {resource: min(amount, runtime.get(resource, amount)) for resource, amount in wanted.items()}
        for name, by_model in asked.items():
            if (count := sum(by_model.values())) and held[name][CARDS]:
                cards[name] = {model: amount * held[name][CARDS] // count for model, amount in by_model.items()}
        quotas = {name: (self._lineages[name], status) for name, status in state.statuses.items()}
        return {CAPACITY: self._capacity(total(held.values()))} | levels_of(quotas, held, cards, self._keys)

    def _capacity(self, held: Resources) -> Levels:
        """The whole cluster rose and fell with the departments."""
        values, now = {}, self._levels_now[CAPACITY]
        for resource, (requested, used, allocatable, measured) in now.values.items():
            like = resource if self._held_now.get(resource) else CARDS
            factor = held.get(like, 0) / self._held_now[like]
            values[resource] = [
                min(requested * factor, max(requested, allocatable)),
                used * factor,
                allocatable,
                measured,
            ]
        return Levels(now.path, values)


def _scaled(sums: Demand, factor: float, cards: int, is_present: bool) -> Demand:
    """Today's pending pods were created with the demo, so only the running ones have a past."""
    request = {resource: cards if resource == CARDS else int(amount * factor) for resource, amount in sums.used.items()}
    fixed = {resource: min(amount, request[resource]) for resource, amount in sums.non_preemptible_used.items()}
    gpus = [replace(sums.gpu_requests[0], held=cards, waiting=0, pending=0)] if cards else []
    return Demand(*sums.key, sums.pods - sums.pending, 0, request, request if is_present else {}, fixed, {}, gpus)
