"""Times that repeat every week, such as ``daily 20:00-08:00, weekends``, and the windows that they give in a zone."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, time, timedelta, tzinfo
from itertools import count, pairwise
from typing import NamedTuple, TypeVar

MAX_LENGTH = 300
EXAMPLE = "daily 20:00-08:00, weekends"

_DAY, _WEEK = 1440, 7 * 1440
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"daily": range(7), "weekdays": range(5), "weekends": range(5, 7)}
_PART = re.compile(r"(?P<days>[a-z][a-z -]*?)(?: ?(?P<start>\d[\d:.]*)-(?P<end>\d[\d:.]*))?", re.ASCII)
_TIME = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)|(24):(00)", re.ASCII)

Span = tuple[int, int]
"""A start and an end on the wall clock, in minutes since Monday 00:00. The end can be in the next week."""
T = TypeVar("T", int, datetime)


class Window(NamedTuple):
    start: datetime
    end: datetime


def parse_weekly(text: str) -> list[Span]:
    """Commas separate the parts. Each has days, and times unless it lasts all day. Raises ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"The weekly times can have at most {MAX_LENGTH} characters.")
    plain = re.sub(" ?[-\N{EN DASH}] ?", "-", " ".join(text.lower().split()))
    parts = [part.strip() for part in re.split("[,;]", plain) if part.strip()]
    if not parts:
        raise ValueError(f"Give the days and times, such as “{EXAMPLE}”.")
    matches = [_match(part) for part in parts]
    for match, following in pairwise(matches):
        # Someone who writes "Mon, Wed 09:00-17:00" does not mean all of Monday.
        if following["start"] and not match["start"]:
            raise ValueError(
                f"“{match[0]}” has no times, but the part after it has. To give both the same times, separate the days "
                "with a space, as in “Mon Wed 09:00-17:00”. For whole days, put them last or add 00:00-24:00."
            )
    spans = sorted(span for match in matches for span in _spans(match))
    two_weeks = [(start + shift, end + shift) for shift in (0, _WEEK) for start, end in spans]
    if any(end - start >= _WEEK for start, end in _joined(two_weeks)):
        raise ValueError("These times cover the whole week, so the change would never end. Make it permanent instead.")
    return list(_joined(spans))


def _match(part: str) -> re.Match[str]:
    if match := _PART.fullmatch(part):
        return match
    raise ValueError(f"“{part}” is not days followed by times. Write it like “Mon-Fri 20:00-08:00” or “weekends”.")


def _spans(match: re.Match[str]) -> list[Span]:
    start, end = (_minute(match["start"]), _minute(match["end"])) if match["start"] else (0, _DAY)
    if start in (end, _DAY):
        raise ValueError(f"“{match[0]}” must start before 24:00, and end at another time than it starts.")
    end += _DAY if end < start else 0
    return [(day * _DAY + start, day * _DAY + end) for word in match["days"].split() for day in _days(word)]


def _minute(text: str) -> int:
    if not _TIME.fullmatch(text):
        raise ValueError(f"“{text}” is not a time from 00:00 to 24:00. Write it like 08:00 or 20:30.")
    hours, minutes = text.split(":")
    return int(hours) * 60 + int(minutes)


def _days(word: str) -> Iterable[int]:
    if word in _GROUPS:
        return _GROUPS[word]
    first, dash, last = word.partition("-")
    start, end = _day(first), _day(last if dash else first)
    return [(start + offset) % 7 for offset in range((end - start) % 7 + 1)]


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(f"“{word}” is not a day. Write Mon to Sun, a range such as Mon-Fri, daily, weekdays or weekends.")


def _joined(spans: Iterable[tuple[T, T]]) -> Iterator[tuple[T, T]]:
    """Joins the spans that touch or overlap. They must come in the order of their starts."""
    current = None
    for start, end in spans:
        if current and start <= current[1]:
            current = current[0], max(current[1], end)
            continue
        if current:
            yield current
        current = start, end
    if current:
        yield current


def windows(spans: list[Span], zone: tzinfo, after: datetime) -> Iterator[Window]:
    """Every window that ends after this time, in order and in UTC. One that is open then starts at `after`."""
    today = after.astimezone(zone).date()
    monday = datetime.combine(today - timedelta(days=today.weekday()), time())
    moments = (
        [_first_moment(monday + timedelta(weeks=week, minutes=minute), zone) for minute in span]
        for week in count(-1)
        for span in spans
    )
    for start, end in _joined((start, end) for start, end in moments if start < end):
        if end > after:
            yield Window(max(start, after), end)


def _first_moment(wall: datetime, zone: tzinfo) -> datetime:
    """When the clocks first show this time or a later one. For a time that they skip, that is when they jump."""
    moment, other = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    if moment <= other:
        return moment
    candidates = [other + timedelta(minutes=n) for n in range((moment - other) // timedelta(minutes=1) + 1)]
    return candidates[bisect_left(candidates, wall, key=lambda utc: utc.astimezone(zone).replace(tzinfo=None))]
