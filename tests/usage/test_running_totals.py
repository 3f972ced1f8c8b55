from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.usage import running_totals
from koordui.usage.running_totals import DAY, HOUR, Levels


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 5), st.none() | st.integers(0, 500)), min_size=2), st.data())
def test_the_difference_of_two_samples_is_the_use_between_them(steps, data):
    now, samples, uses = 0, [{}], []
    for wait, level in steps:
        minutes = running_totals.counted_minutes(now, now + wait)
        now += wait
        levels = {} if level is None else {"team": Levels("/team/", {"cpu": [level]})}
        samples.append(
            running_totals.decompress(
                running_totals.compress(running_totals.advance(samples[-1], levels, now, minutes))
            )
        )
        uses.append((level or 0) * 1000 * (wait if wait <= 3 else 0))
    first = data.draw(st.integers(0, len(steps) - 1))
    last = data.draw(st.integers(first, len(steps)))

    grown = running_totals.growth(samples[first].get("team"), samples[last].get("team"), "cpu")

    assert (grown or [0]) == [sum(uses[first:last])]


def test_the_last_sample_up_to_a_boundary_is_kept_for_it():
    assert [running_totals.tier_of(minute, minute + 1) for minute in (9, 10, HOUR, DAY)] == [1, 10, HOUR, DAY]
    assert running_totals.tier_of(DAY - 7, DAY + 300) == DAY


def test_an_ended_series_is_dropped_and_its_name_can_start_afresh():
    level = {"team": Levels("/team/", {"cpu": [10**30]})}
    old = running_totals.advance({}, level, 0, 1)
    later = running_totals.advance(old, {}, 402 * DAY, 1)
    reborn = running_totals.advance(later, {"team": Levels("/team/", {"cpu": [1]})}, 402 * DAY + 1, 1)

    assert running_totals.decompress(running_totals.compress(old)) == old
    assert later == {}
    assert running_totals.growth(old["team"], reborn["team"], "cpu") == [1000]
