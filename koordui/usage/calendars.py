"""Days and months in a time zone, as minutes since the epoch."""

import difflib
import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from koordui.usage.running_totals import DAY, to_datetime

_OFFSET = re.compile(r"(?:UTC)?([+-])(0\d|1[0-4]):([0-5]\d)", re.ASCII)


@cache
def zone_names() -> tuple[str, ...]:
    return tuple(sorted((available_timezones() | {"UTC"}) - {"localtime", "Factory"}))


def parse_zone(name: str) -> tzinfo:
    """Takes a name such as ``Europe/Berlin``, or an offset such as ``+05:45``. Raises ValueError with the remedy."""
    if name == "UTC":
        return UTC
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups()
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    if name in zone_names():
        return ZoneInfo(name)
    # A city alone is a common slip.
    spellings = {text.lower(): known for known in zone_names() for text in (known.rpartition("/")[2], known)}
    if meant := difflib.get_close_matches(name.lower(), spellings, 1, 0.85):
        raise ValueError(f"There is no time zone “{name}”. Did you mean {spellings[meant[0]]}?")
    raise ValueError(
        f"There is no time zone “{name}”. Give a name such as Europe/Berlin, or an offset such as +05:45. "
        "In a URL, write + as %2B."
    )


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
