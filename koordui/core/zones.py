"""Time zones, by the names that people give them."""

import difflib
import re
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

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
