"""Days and months in a time zone, as minutes since the epoch."""

from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache

from koordui.core.zones import parse_zone, zone_names
from koordui.usage.running_totals import DAY, to_datetime


def midnight(day: date, zone: tzinfo) -> int:
    """The first minute of the day, also where the clocks skip midnight or pass it twice."""
    return int(datetime.combine(day, time(), zone).timestamp() // 60)


def local_time(minute: int, zone: tzinfo) -> datetime:
    return to_datetime(minute).astimezone(zone)


def month_of(minute: int, zone: tzinfo) -> date:
    """A month is given as its first day."""
    return local_time(minute, zone).date().replace(day=1)


def next_month(month: date) -> date:
    return (month + timedelta(days=31)).replace(day=1)


def has_boundary(start: int, end: int, zone: tzinfo) -> bool:
    """Whether a day begins in `zone`, or a month begins in any zone, at a minute from `start` to just before `end`."""
    for day in (to_datetime(minute).date() for minute in range(start - DAY, end + 2 * DAY, DAY)):
        if start <= midnight(day, zone) < end:
            return True
        if day.day == 1 and any(start <= minute < end for minute in _month_starts(day)):
            return True
    return False


@lru_cache(maxsize=32)
def _month_starts(month: date) -> frozenset[int]:
    """The world's zones have about 40 different offsets at a time."""
    return frozenset(midnight(month, parse_zone(name)) for name in zone_names())
