import random
from types import SimpleNamespace

import pytest

from koordui.cluster import turns
from koordui.cluster.turns import LONGEST_WAIT_SECONDS, Pass, Turns


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(turns, "time", clock)
    return clock


def routine(cluster_id, name="nodes"):
    return Pass(cluster_id, name, False)


def edit(cluster_id, name="quotas"):
    return Pass(cluster_id, name, True)


def test_routine_passes_run_two_at_a_time_in_the_order_in_which_they_were_asked_for():
    worker = Turns()
    assert [worker.request(routine(number)) for number in (1, 2, 3, 4, 3)] == [routine(1), routine(2), None, None, None]
    assert [worker.finish(routine(number)) for number in (2, 3, 4, 1)] == [routine(3), routine(4), None, None]


def test_an_edit_waits_only_for_the_running_pass_of_its_own_cluster():
    worker = Turns()
    assert [worker.request(one) for one in (routine(1), routine(2), edit(3))] == [routine(1), routine(2), edit(3)]
    waiting = routine(4), routine(1, "quotas"), edit(1), routine(1, "quotas")
    assert [worker.request(one) for one in waiting] == [None] * 4
    assert worker.finish(routine(1)) == edit(1)
    assert worker.finish(edit(3)) == routine(4)
    assert [worker.finish(one) for one in (edit(1), routine(2), routine(4))] == [None] * 3


def test_edits_that_never_stop_do_not_starve_the_other_reconcilers(clock):
    worker, ran = Turns(), []
    turn = worker.request(edit(1))
    for _ in range(3 * LONGEST_WAIT_SECONDS):
        assert [worker.request(one) for one in (edit(1), routine(1, "nodes"), routine(1, "starts"))] == [None] * 3
        clock.now += 1
        ran.append((turn := worker.finish(turn)).reconciler)
    assert ran[:7] == ["quotas", "quotas", "quotas", "nodes", "starts", "quotas", "quotas"]
    assert ran.count("starts") == 2


def test_two_slow_clusters_hold_up_a_third_only_until_it_is_overdue(clock):
    worker = Turns()
    assert [worker.request(routine(number)) for number in (1, 2, 3)] == [routine(1), routine(2), None]
    clock.now += LONGEST_WAIT_SECONDS
    assert worker.request(routine(3)) == routine(3)


@pytest.mark.parametrize("seed", range(20))
def test_every_request_is_followed_by_its_pass_and_no_cluster_has_two_at_once(clock, seed):
    chance, worker, running, owed = random.Random(seed), Turns(), [], set()

    def start(turn):
        if turn:
            assert turn.cluster_id not in {one.cluster_id for one in running}
            owed.remove(turn[:2])
            running.append(turn)

    for _ in range(200):
        clock.now += chance.expovariate(2)
        if running and chance.random() < 0.4:
            start(worker.finish(running.pop(chance.randrange(len(running)))))
        else:
            wanted = Pass(chance.randrange(5), chance.choice(["nodes", "quotas"]), chance.random() < 0.2)
            owed.add(wanted[:2])
            start(worker.request(wanted))
    while running:
        start(worker.finish(running.pop()))
    assert not owed
