import contextlib
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise, takewhile

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from koordui.core.weekly import parse_weekly, windows
from koordui.core.zones import parse_zone, zone_names

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
QUARTER = timedelta(minutes=15)


def first(text, zone, after, count=1):
    zone = parse_zone(zone)
    found = islice(windows(parse_weekly(text), zone, datetime.fromisoformat(after)), count)
    return [tuple(f"{time.astimezone(zone):%a %H:%M%z}" for time in window) for window in found]


def test_nights_and_the_weekend_join():
    assert first("daily 20:00-08:00, weekends", "Europe/Berlin", "2027-01-07T12:00Z", 3) == [
        ("Thu 20:00+0100", "Fri 08:00+0100"),
        ("Fri 20:00+0100", "Mon 08:00+0100"),
        ("Mon 20:00+0100", "Tue 08:00+0100"),
    ]


def test_an_open_window_starts_now_and_a_closed_one_never():
    assert first("Sun 20:00-08:00", "UTC", "2027-01-04T07:59Z") == [("Mon 07:59+0000", "Mon 08:00+0000")]
    assert first("Sun 20:00-08:00", "UTC", "2027-01-04T08:00Z") == [("Sun 20:00+0000", "Mon 08:00+0000")]


def test_a_skipped_time_is_when_the_clocks_jump_and_a_repeated_one_is_the_first():
    assert first("Sun 02:30-05:00", "Europe/Berlin", "2027-03-27T12:00Z") == [("Sun 03:00+0200", "Sun 05:00+0200")]
    assert first("daily 02:10-02:50", "Europe/Berlin", "2027-03-27T12:00Z") == [("Mon 02:10+0200", "Mon 02:50+0200")]
    assert first("daily 02:10-02:50", "Europe/Berlin", "2027-10-30T12:00Z", 2) == [
        ("Sun 02:10+0200", "Sun 02:50+0200"),
        ("Mon 02:10+0100", "Mon 02:50+0100"),
    ]


@pytest.mark.parametrize(
    "text",
    ["sat-sun", "Saturday Sunday", "WEEKENDS 0:00 – 24:00", "Sat; Sun,", "Sat 00:00-12:00, Sat 06:00-00:00, Sun"],
)
def test_spellings_of_the_weekend(text):
    assert parse_weekly(text) == parse_weekly("weekends")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (" , ", "Give the days and times"),
        ("20:00-08:00", "is not days followed by times"),
        ("Mon 8pm-9pm", "is not days followed by times"),
        ("Mo 20:00-21:00", "“mo” is not a day"),
        ("Mon- 20:00-21:00", "is not a day"),
        ("Mon 25:00-08:00", "“25:00” is not a time"),
        ("Mon 20-08", "“20” is not a time"),
        ("Mon 08:00-08:00", "end at another time"),
        ("Mon, Wed 09:00-17:00", "separate the days with a space"),
        ("daily", "whole week"),
        ("daily 20:00-08:00, daily 08:00-20:00", "whole week"),
        ("Mon," * 100, "at most 300"),
    ],
)
def test_bad_times_name_their_cause(text, says):
    with pytest.raises(ValueError, match=says):
        parse_weekly(text)


@given(st.text("monsuatdly 0123456789:-,;.\0é", max_size=30))
def test_any_text_gives_windows_or_a_message(text):
    with contextlib.suppress(ValueError):
        spans = parse_weekly(text)
        assert next(windows(spans, UTC, datetime(2027, 1, 1, tzinfo=UTC))).end.year == 2027


def clock_changes(zone):
    days = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day) for day in range(365)]
    return [b for a, b in pairwise(days) if a.astimezone(zone).utcoffset() != b.astimezone(zone).utcoffset()] or days[
        :1
    ]


ODD_ZONES = ["Europe/Berlin", "America/Havana", "America/Santiago", "Australia/Lord_Howe", "Antarctica/Troll"]
quarters = st.integers(0, 95) | st.integers(0, 16)
parts = st.tuples(st.integers(0, 6) | st.just(6), quarters, quarters).filter(lambda part: part[1] != part[2])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(ODD_ZONES) | st.sampled_from(zone_names()), st.lists(parts, min_size=1, max_size=5), st.data())
def test_a_window_is_open_exactly_while_the_latest_time_shown_is_in_it(name, parts, data):
    zone = parse_zone(name)
    since = data.draw(st.sampled_from(clock_changes(zone))) - timedelta(days=3)
    until = since + timedelta(days=5)
    text = ", ".join(f"{DAYS[d]} {a // 4}:{a % 4 * 15:02}-{b // 4}:{b % 4 * 15:02}" for d, a, b in parts)
    wanted = {(day * 96 + a + step) % 672 for day, a, b in parts for step in range((b - a) % 96)}
    assume(len(wanted) < 672)

    found = list(takewhile(lambda window: window.start < until, windows(parse_weekly(text), zone, since)))

    assert all(a < b for a, b in pairwise(time for window in found for time in window))
    latest = datetime.min
    for time in (since + step * QUARTER for step in range((until - since) // QUARTER)):
        latest = max(latest, time.astimezone(zone).replace(tzinfo=None))
        is_open = latest.weekday() * 96 + latest.hour * 4 + latest.minute // 15 in wanted
        assert any(start <= time < end for start, end in found) == is_open, time
