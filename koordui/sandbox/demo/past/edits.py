"""The past changes of quotas. Each is derived from what it left behind, so together they end at today's quotas."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from koordui.core.quantity import UNIT
from koordui.core.resources import format_resources
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.layout import CARDS
from koordui.usage.running_totals import DAY, HOUR
from quotas.engine.records import Quota, quota_from

Quotas = Mapping[str, Quota]
_Increases = dict[tuple[str, str, str], int]
"""By quota, ``min`` or ``max``, and resource."""


class Edit(NamedTuple):
    minute: int
    reason: str
    before: Quotas
    after: Quotas


def _whole(amount: float) -> int:
    return int(amount) // UNIT * UNIT


def _migration(quotas: Quotas) -> _Increases:
    team = quotas[teams.KEEPS_ITS_MIN]
    group, cores = quotas[team.parent], _whole(quotas[teams.NEEDS_MORE_MIN].min["cpu"] / 2)
    return {(name, "min", "cpu"): cores for name in (team.name, group.name, group.parent)}


def _reindexing(quotas: Quotas) -> _Increases:
    cores = _whole(quotas[teams.BORROWER].min["cpu"] / 2)
    return {(teams.LENDER, "min", "cpu"): cores, (teams.BORROWER, "min", "cpu"): -cores}


def _more_room(quotas: Quotas) -> _Increases:
    team = quotas[teams.FRAGMENTED]
    return {(team.name, "max", "cpu"): _whole((team.max["cpu"] - team.min["cpu"]) / 2)}


def _one_card(quotas: Quotas) -> _Increases:
    return {(teams.WAITING_LENDER, "min", CARDS): UNIT, (teams.GPU_BORROWER, "min", CARDS): -UNIT}


def _lower_max(quotas: Quotas) -> _Increases:
    return {(teams.OVER_LIMIT, "max", "cpu"): -_whole(quotas[teams.OVER_LIMIT].max["cpu"] / 2 + UNIT)}


PRESENT_HOURS = 2
"""In this many whole hours before now, the cluster was as it is now. The last change was made just before them."""
_STORIES: tuple[tuple[int, str, Callable[[Quotas], _Increases]], ...] = (
    (0, "Limit what builds cost.", _lower_max),
    (11, "Guarantee one more card for detection.", _one_card),
    (19, "Make room for preparing larger data sets.", _more_room),
    (34, "Guarantee cores for rebuilding the index.", _reindexing),
    (47, "Run the old and the new sign-in service side by side.", _migration),
)
"""Newest first, with their age in days."""


def past_edits(quotas: Quotas, now: int) -> list[Edit]:
    """Oldest first. `now` is in minutes since the epoch."""
    edits, earlier = [], dict(quotas)
    for days, reason, story in _STORIES:
        increases = {key: amount for key, amount in story(earlier).items() if amount}
        after = {name: earlier[name] for name, _, _ in increases}
        for (name, side, resource), amount in increases.items():
            quota = earlier[name]
            limits = quota.spec.limits[side] | format_resources({resource: getattr(quota, side)[resource] - amount})
            earlier[name] = quota_from(name, replace(quota.spec, **{side: limits}), quota.observed)
        minute = (now // DAY - days) * DAY + (9 + days % 7) * HOUR if days else (now // HOUR - PRESENT_HOURS) * HOUR
        if after:
            edits.append(Edit(minute, reason, {name: earlier[name] for name in after}, after))
    return edits[::-1]


def quotas_at(minute: int, today: Quotas, edits: list[Edit]) -> Quotas:
    quotas = dict(today)
    for edit in reversed(edits):
        if edit.minute > minute:
            quotas |= edit.before
    return quotas
