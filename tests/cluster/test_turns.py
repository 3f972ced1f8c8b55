import random
from types import SimpleNamespace

import pytest

from koordui.cluster import turns
from koordui.cluster.turns import TURN_SECONDS, Pass, Turns


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(turns, "time", clock)
    return clock


def routine(cluster_id, name="nodes"):
    return Pass(cluster_id, name, False)


def edit(cluster_id, name="quotas"):
    return Pass(cluster_id, name, True)


def test_routine_passes_take_turns_in_the_order_in_which_they_were_asked_for(clock):
    worker = Turns()
    assert [worker.request(routine(number)) for number in (1, 2, 3, 2)] == [routine(1), None, None, None]
    assert [worker.finish(routine(number)) for number in (1, 2, 3)] == [routine(2), routine(3), None]


def test_an_edit_waits_only_for_the_running_pass_of_its_own_cluster(clock):
    worker = Turns()
    assert worker.request(routine(1)) == routine(1)
    assert worker.request(edit(2)) == edit(2)
    waiting = routine(3), routine(1, "quotas"), edit(1), routine(1, "quotas")
    assert [worker.request(one) for one in waiting] == [None] * 4
    assert worker.finish(routine(1)) == edit(1)
    assert worker.finish(edit(2)) is None
    assert worker.finish(edit(1)) == routine(3)
    assert worker.finish(routine(3)) is None


def test_a_slow_cluster_holds_up_the_others_only_for_one_turn(clock):
    worker = Turns()
    assert [worker.request(routine(1)), worker.request(routine(2))] == [routine(1), None]
    clock.now += 2 * TURN_SECONDS
    assert worker.request(routine(1)) == routine(2)
    assert worker.finish(routine(2)) is None
    assert worker.finish(routine(1)) == routine(1)


@pytest.mark.parametrize("seed", range(20))
def test_every_request_is_followed_by_its_pass_and_no_cluster_has_two_at_once(clock, seed):
    chance, worker, running, owed = random.Random(seed), Turns(), [], set()

    def start(turn):
        if turn:
            assert turn.cluster_id not in {one.cluster_id for one in running}
            owed.remove(turn[:2])
            running.append(turn)

    for _ in range(200):
        clock.now += chance.expovariate(5)
        if running and chance.random() < 0.4:
            start(worker.finish(running.pop(chance.randrange(len(running)))))
        else:
            wanted = Pass(chance.randrange(5), chance.choice(["nodes", "quotas"]), chance.random() < 0.2)
            owed.add(wanted[:2])
            start(worker.request(wanted))
    while running:
        start(worker.finish(running.pop()))
    assert not owed
