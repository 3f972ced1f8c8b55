from contextlib import ExitStack

import pytest

from koordui.cli.supervisor import commands
from koordui.cluster.thread_limits import request_thread_limit


def granted(exits, cluster_id, requests):
    return sum(exits.enter_context(request_thread_limit(cluster_id)) for _ in range(requests))


def test_writes_that_wait_leave_threads_for_reads_and_slots_for_another_cluster():
    web = commands("127.0.0.1:1")["web"]
    threads = int(web[web.index("--threads") + 1])
    with ExitStack() as exits:
        first, second, third = (granted(exits, cluster_id, 75) for cluster_id in (1, 2, 3))
    assert first >= 8
    assert second >= 4
    assert first + second + third <= threads - 6


def test_a_slot_is_given_back_even_after_an_error():
    with ExitStack() as exits:
        before = granted(exits, 1, 75)
    with pytest.raises(KeyError), request_thread_limit(1):
        raise KeyError
    with ExitStack() as exits:
        assert granted(exits, 1, 75) == before
