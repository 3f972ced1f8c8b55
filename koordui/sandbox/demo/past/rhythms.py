"""How much each team asked for in a past hour, as a multiple of what its pods hold now. Times are in UTC."""

import math
import random
from functools import cache
from typing import NamedTuple

from koordui.sandbox.demo import teams

_FADE_HOURS = 5
"""Over this many hours, a rhythm gives way to the present."""


class Rhythm(NamedTuple):
    low: float = 0.55
    high: float = 1.1
    peak_hour: int = 13
    weekend: float = 0.3
    """How much of the day's rise is left on Saturday and Sunday."""


_STEADY, _EVENINGS = Rhythm(0.85, 1.0, weekend=0.7), Rhythm(0.6, 1.05, 19, weekend=1)
_RHYTHMS = {
    teams.KEEPS_ITS_MIN: _STEADY,
    teams.NEEDS_MORE_MIN: Rhythm(0.7, 1.65),
    teams.BORROWER: Rhythm(0.6, 1.15, 17, weekend=0.8),
    teams.LENDER: Rhythm(0.6, 1.3, 3, weekend=1),
    teams.OVER_LIMIT: Rhythm(0.2, 1.2, weekend=0.1),
    teams.GANG: _STEADY,
    teams.GPU_BORROWER: Rhythm(0.8, 1.1, weekend=0.7),
    teams.BEYOND_MIN: Rhythm(0.55, 0.9, 19, weekend=1),
    teams.SCHEDULED: _EVENINGS,
    teams.BATCH_TEAM: Rhythm(0.25, 1.2, 2, weekend=0.8),
    teams.MID_TEAM: _EVENINGS,
}


class Rhythms:
    def __init__(self, seed: int, present: int) -> None:
        """`present` is the hour, counted from the epoch, from which every factor is 1."""
        self._seed, self._present = seed, present

    def factor(self, team: str, hour: int) -> float:
        rhythm, day = _RHYTHMS.get(team, Rhythm()), hour // 24
        rise = (1 + math.cos(2 * math.pi * (hour - rhythm.peak_hour) / 24)) / 2
        # The epoch was a Thursday.
        rise *= rhythm.weekend if (day + 3) % 7 >= 5 else 1
        noise = _noise(self._seed, team, self._present // 24 - day)[hour % 24]
        growth = 1 - (self._present - hour) / 24 * 0.002
        factor = (rhythm.low + (rhythm.high - rhythm.low) * rise) * noise * growth
        return 1 + (factor - 1) * min(max(self._present - hour, 0) / _FADE_HOURS, 1)


@cache
def _noise(seed: int, team: str, days_ago: int) -> list[float]:
    chance = random.Random(f"{seed} {team} {days_ago}")
    whole_day = chance.uniform(0.94, 1.06)
    return [whole_day * chance.uniform(0.97, 1.03) for _ in range(24)]
