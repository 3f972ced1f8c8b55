from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.notifications.finding_events import debounce


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30))))
def test_a_finding_turns_only_after_it_has_been_steady(runs):
    checks = [present for present, length in runs for _ in range(length)]
    states, announced = {}, False
    for index, present in enumerate(checks):
        states, turned = debounce(states, {"code": "Title"} if present else {}, 30.0 * index)
        needed = 5 if present else 21
        assert bool(turned) == (present != announced and checks[: index + 1][-needed:] == [present] * needed)
        announced ^= bool(turned)
