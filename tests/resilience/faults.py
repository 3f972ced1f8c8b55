"""What can go wrong. Each fault is a context manager: entering it does the damage, and leaving it ends the outage."""

import contextlib
import threading

import redis

from koordui.sandbox.processes import stop
from tests.resilience.gateway import Exchange
from tests.resilience.installation import PATIENCE
from tests.stack import eventually

DENIAL = 'admission webhook "vquota.koordinator.sh" denied the request: not today'


def _killed(process):
    @contextlib.contextmanager
    def fault(koordui):
        koordui.kill(process)
        yield
        koordui.start(process)

    return fault


@contextlib.contextmanager
def _redis_emptied(koordui):
    with redis.Redis.from_url(koordui.redis.url) as client:
        client.flushall()
    yield


@contextlib.contextmanager
def _server_down(server):
    server.stop()
    yield
    server.start()


@contextlib.contextmanager
def _redis_killed(koordui):
    stop([koordui.redis.child], grace=0)
    yield
    koordui.redis.start()


@contextlib.contextmanager
def _etcd_compacted(koordui):
    koordui.site.plane.etcd.compact()
    koordui.site.gateway.cut_watches()
    yield


@contextlib.contextmanager
def _credential_expired(koordui):
    """A token dies with its service account, once the API server has forgotten that it was good."""
    site = koordui.site
    earlier = len(site.gateway.statuses)
    site.kube.delete("ServiceAccount", site.account, "default")
    eventually(lambda: 401 in site.gateway.statuses[earlier:], PATIENCE)
    yield
    site.issue_credential()
    koordui.write_kubeconfig()


@contextlib.contextmanager
def _meddling(koordui, meddle):
    """`meddle(exchange)` answers whether it dealt with the request. The outage lasts until it has met one."""
    gateway, met = koordui.site.gateway, threading.Event()
    usual = gateway.meddle

    def handle(exchange):
        if meddle(exchange):
            met.set()
        else:
            usual(exchange)

    gateway.meddle = handle
    yield
    assert met.wait(PATIENCE)
    gateway.meddle = usual


def _answering(status, message, writes_only):
    def meddle(exchange):
        if refused := exchange.writes or not writes_only:
            exchange.refuse(status, message)
        return refused

    return lambda koordui: _meddling(koordui, meddle)


def _after_the_write(misanswer):
    def meddle(exchange):
        if exchange.writes:
            exchange.forward()
            misanswer(exchange)
        return exchange.writes

    return lambda koordui: _meddling(koordui, meddle)


FAULTS = {
    "apply worker killed": _killed("apply"),
    "watcher killed": _killed("watcher"),
    "web server killed": _killed("web"),
    "Redis emptied": _redis_emptied,
    "Redis killed": _redis_killed,
    "PostgreSQL restarted": lambda koordui: _server_down(koordui.postgres),
    "API server restarted": lambda koordui: _server_down(koordui.site.plane.api_server),
    "etcd compacted": _etcd_compacted,
    "credential expired": _credential_expired,
    "429": _answering(429, "Too many requests, please try again later.", writes_only=False),
    "500": _answering(500, "Internal error occurred: etcdserver: leader changed", writes_only=False),
    "webhook refusal": _answering(400, DENIAL, writes_only=True),
    "500 after the write": _after_the_write(lambda exchange: exchange.refuse(500, "etcdserver: request timed out")),
    "answer lost": _after_the_write(Exchange.hang_up),
}
