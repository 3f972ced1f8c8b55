"""Replays what siblings asked for, hour by hour, through the scheduler's division of their parent's runtime."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from koordui.core.capabilities import Capability
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import step_of
from koordui.core.resources import Resources
from noderesources.engine.cards import cards_of
from quotas.engine.records import BUILT_IN
from quotas.engine.shares import divide, scale_mins, to_steps
from quotas.engine.status import QuotaStatus


class Moment(Struct, frozen=True, gc=False):
    """One resource at one time. The lists are in the order of the siblings."""

    room: int
    """The most that the siblings could share."""
    demand: Sequence[int | None]
    """None if it was not recorded. The sibling then asks for today's min, so it neither lends nor borrows."""
    stuck: Sequence[int]
    """What pods that cannot start ask for. It takes runtime, but a quota is not short for lack of it."""


class Replay(Struct, frozen=True):
    config: KoordinatorConfig
    parent: QuotaStatus | None
    """None at the top level."""
    siblings: list[QuotaStatus]
    """Sorted by name. At the top level they include the built-in quotas, which compete for a share."""
    hours: list[Mapping[str, Moment]]
    """By resource. GPUs have one for each of their names, since the scheduler divides each by itself."""
    in_cards: bool = False


class Shortage(Struct, gc=False):
    hours: int = 0
    """In how many hours the runtime was below the demand, up to the max."""
    amount: int = 0
    """What was missing, summed over those hours."""


def back_test(replay: Replay, mins: Mapping[str, Resources]) -> list[Shortage]:
    """Each sibling's shortage, if those in `mins` had had those mins, and all had had today's other settings."""
    pools = {resource: _Pool(replay, resource, mins) for resource in (replay.hours[0] if replay.hours else ())}
    found = [Shortage() for _ in replay.siblings]
    for hour in replay.hours:
        missing: dict[int, Resources] = {}
        for resource, moment in hour.items():
            for index, amount in pools[resource].missing(moment):
                missing.setdefault(index, {})[resource] = amount
        for index, amounts in missing.items():
            found[index].hours += 1
            found[index].amount += cards_of(amounts) if replay.in_cards else sum(amounts.values())
    return found


class _Pool:
    """The inputs for one resource that are the same in every hour."""

    def __init__(self, replay: Replay, resource: str, mins: Mapping[str, Resources]) -> None:
        quotas, parent, config = [status.quota for status in replay.siblings], replay.parent, replay.config
        self.step = step_of(resource)
        self.todays_mins = [0 if quota.name in BUILT_IN else quota.min.get(resource, 0) for quota in quotas]
        self.mins = [
            mins.get(quota.name, {}).get(resource, today) for quota, today in zip(quotas, self.todays_mins, strict=True)
        ]
        self.maxes = [quota.max.get(resource) for quota in quotas]
        self.has_runtime = [resource in quota.max and quota.name not in BUILT_IN for quota in quotas]
        self.weights = to_steps([status.weight.get(resource, 0) for status in replay.siblings], self.step)
        self.lends = [status.lends for status in replay.siblings]
        self.scales = config.in_effect.enable_min_quota_scale
        self.exact = config.scheduler.has(Capability.LARGEST_REMAINDER)
        self.parent = parent
        self.parent_least = parent.quota.min.get(resource, 0) if parent and not parent.lends else 0
        self.parent_most = parent.quota.max.get(resource) if parent else None

    def missing(self, moment: Moment) -> list[tuple[int, int]]:
        """The index of each sibling that is short, and what it lacks."""
        step, requests = self.step, []
        columns = moment.demand, moment.stuck, self.todays_mins, self.mins, self.maxes, self.lends
        for demand, stuck, today, low, high, lends in zip(*columns, strict=True):
            request = today if demand is None else demand + stuck
            if request < low and not lends:
                request = low
            requests.append(request if high is None or request < high else high)
        available = moment.room
        if self.parent:
            # A parent gets no more than it asks for.
            asked = max(sum(requests), self.parent_least)
            available = min(available, asked if self.parent_most is None else min(asked, self.parent_most))
            available = -(-available // step) * step
        floors = scale_mins(self.mins, available, step) if self.scales else self.mins
        counts = to_steps(requests, step), to_steps(floors, step)
        runtimes = divide(-(-available // step), *counts, self.weights, self.lends, exact=self.exact)
        return [
            (index, lacking)
            for index, (demand, runtime) in enumerate(zip(moment.demand, runtimes, strict=True))
            if demand
            and demand > runtime * step
            and self.has_runtime[index]
            and (lacking := min(demand, requests[index]) - runtime * step) > 0
        ]
