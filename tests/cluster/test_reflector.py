"""When a reflector resumes, lists again and waits. Its server follows a script, and its waits take no time."""

import json
import threading
from collections import deque
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from django.test import override_settings

from koordui.cluster import client, reflector, watches
from koordui.cluster.client import ApiClient
from koordui.cluster.leases import lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.reflector import Reflector
from tests.cluster.servers import LoopbackServer, QuietHandler


def node(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


def listing(version, *names, more=""):
    items = [node(name, version) for name in names]
    return 200, json.dumps({"metadata": {"resourceVersion": str(version), "continue": more}, "items": items})


def stream(*events, tail=""):
    return 200, "".join(json.dumps({"type": kind, "object": body}) + "\n" for kind, body in events) + tail


def added(name, version):
    return "ADDED", node(name, version)


def error_event(code, **status):
    return stream(("ERROR", {"code": code, "message": "No.", **status}))


def refusal(status, message="No.", retry_after=None):
    return status, json.dumps({"message": message}), [("Retry-After", retry_after)] if retry_after else []


HANG_UP = (0, "")


class Scripted(QuietHandler):
    def do_GET(self):
        if self.path.endswith("/kube-system"):
            return self.answer(200, json.dumps({"metadata": {"uid": self.server.uid}}).encode())
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        kind = "peek" if query.get("limit") == "1" else f"list {query.get('continue', '')}".strip()
        self.server.seen.append(f"watch {query['resourceVersion']}" if "watch" in query else kind)
        status, body, *headers = self.server.script.popleft()
        return status and self.answer(status, body.encode(), *headers)


@pytest.fixture
def play(cluster, tmp_path):
    """Runs a reflector until the server has given all its answers. `on_wait(server)` is called at each wait."""

    def play(*script, on_wait=lambda server: None):
        def wait(seconds):
            waits.append(seconds)
            on_wait(server)

        waits = []
        with LoopbackServer(Scripted, script=deque(script), uid="first") as server, lease("reflector") as held:
            config = {
                "contexts": [{"name": "c", "context": {"cluster": "c"}}],
                "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            cluster.update(context="c", uid="")
            stop = SimpleNamespace(is_set=lambda: not server.script, wait=wait)
            nodes = Reflector(ApiClient(cluster), Mirror(cluster, watches.NODES, held), stop, threading.Event())
            with override_settings(KUBECONFIG=str(tmp_path / "config")):
                nodes.run()
            nodes.flush()
        names = sorted(watches.NODES.records(cluster))
        return SimpleNamespace(requests=server.seen, waits=waits, names=names, reflector=nodes)

    return play


END = stream(added("unread", 99))


@pytest.mark.parametrize(
    "fault",
    [refusal(429), refusal(500), refusal(503), refusal(401), error_event(429), error_event(500), stream(tail='{"ty')],
)
def test_it_resumes_from_the_last_event(play, fault):
    played = play(listing(5, "a"), stream(added("b", 6)), fault, stream(added("c", 7)), END)
    assert played.requests == ["list", "watch 5", "watch 6", "watch 6", "watch 7"]
    assert (played.names, len(played.waits)) == (["a", "b", "c"], 1)
    assert played.reflector.current
    assert played.reflector.status.state == "watching"


@pytest.mark.parametrize(
    ("kind", "change", "hurries"),
    [
        ("MODIFIED", {"status": {"allocatable": {"cpu": "4"}}}, False),
        ("MODIFIED", {"spec": {"unschedulable": True}}, True),
        ("MODIFIED", {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}, True),
        ("MODIFIED", {"metadata": {"name": "a", "resourceVersion": "6", "labels": {"pool": "big"}}}, True),
        ("DELETED", {}, True),
    ],
)
def test_only_an_edit_of_a_node_asks_for_an_early_tick(play, monkeypatch, kind, change, hurries):
    asked, flush = [], Reflector.flush
    monkeypatch.setattr(Reflector, "flush", lambda self: asked.append(self.has_edits) or flush(self))
    played = play(listing(5, "a"), stream((kind, node("a", 6) | change)), END)
    assert (asked[-1], played.reflector.has_edits) == (hurries, False)


def test_it_resumes_after_a_lost_connection(play):
    played = play(listing(5, "a"), HANG_UP, HANG_UP, listing(8), stream(added("b", 6)), END)
    assert played.requests == ["list", "watch 5", "peek", "peek", "watch 5", "watch 6"]
    assert played.names == ["a", "b"]


def test_it_lists_a_cluster_that_was_restored_from_a_backup(play):
    played = play(listing(5, "a"), HANG_UP, listing(3), listing(3, "old"), END)
    assert (played.requests[-2:], played.names) == (["list", "watch 3"], ["old"])


def test_it_lists_a_cluster_that_was_rebound(play, cluster):
    def rebuild(server):
        server.uid = "second"
        cluster.update(uid="")

    played = play(listing(5, "a"), HANG_UP, listing(8), listing(8, "new"), END, on_wait=rebuild)
    assert played.names == ["new"]


@pytest.mark.parametrize(
    "faults",
    [
        [refusal(410)],
        [error_event(410)],
        [refusal(403)],
        [refusal(504, "Timeout: Too large resource version: 5, current: 3")],
        [error_event(500)] * reflector.STREAM_ERRORS,
    ],
)
def test_it_lists_again_if_it_cannot_resume(play, faults):
    played = play(listing(5, "a"), *faults, listing(9, "b"), END)
    assert (played.requests[-2:], played.names) == (["list", "watch 9"], ["b"])


@pytest.mark.parametrize("fault", [stream(), stream(("BOOKMARK", node("", 5))), refusal(429)])
def test_waits_double_up_to_a_limit_with_jitter_and_start_over_after_a_good_watch(play, fault):
    played = play(listing(5), *[fault] * 10, stream(added("a", 6)), refusal(429), refusal(429))
    shortest = [0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30, 30, 0.4, 0.8]
    assert all(least <= wait <= 2 * least for least, wait in zip(shortest, played.waits, strict=True))
    assert len(set(played.waits)) == len(shortest)
    assert played.requests.count("list") == 1


def test_watches_that_close_at_once_are_reported(play):
    played = play(listing(5), stream(), stream())
    assert "ends as soon as it starts" in played.reflector.status.message


def test_a_version_that_is_always_gone_backs_off(play):
    waits = play(*[listing(5), error_event(410)] * 4, listing(5)).waits
    assert waits == sorted(waits)
    assert (waits[0], waits[-1] >= 3.2) == (0, True)


@pytest.mark.parametrize("fault", [refusal(429, retry_after=40), error_event(429, details={"retryAfterSeconds": 40})])
def test_it_waits_as_long_as_the_server_asks(play, fault):
    assert 40 < play(listing(5), fault, END).waits[0] < 41


def test_a_refused_page_does_not_restart_the_list(play, monkeypatch):
    slept = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=slept.append, monotonic=client.time.monotonic))
    played = play(listing(5, "a", more="2"), refusal(429, retry_after=3), listing(5, "b"), END)
    assert (played.requests, played.names, slept) == (["list", "list 2", "list 2", "watch 5"], ["a", "b"], [3])
