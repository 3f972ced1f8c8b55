"""The watcher: for each cluster, one holder of a lease keeps the mirror equal to the cluster."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.core.cache import cache
from django.db import connection, transaction
from django.utils import timezone
from redis import RedisError

from koordui import heartbeat
from koordui.audit.actors import KOORDUI
from koordui.cluster import survey, tasks
from koordui.cluster.client import ApiError, api_for
from koordui.cluster.computations import COMPUTATIONS, EVERYTHING, due, mark
from koordui.cluster.follower import Follower
from koordui.cluster.leases import Held, lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.models import Cluster, ClusterRow, Computed, Dirty, Lease, Mirrored, Pod
from koordui.cluster.sources import SOURCES
from koordui.db.bulk import analyze

log = logging.getLogger(__name__)

LONGEST_TICK_SECONDS = 3
"""Events wait to be stored and computed together, longer where a pass costs more. An edit does not wait."""
OBJECTS_A_SECOND = 60_000
PING_SECONDS = 3
STANDBY_SECONDS = 2
LONG_ABSENCE = timedelta(hours=1)
TOLERATED_SKEW_SECONDS = 30
NAMED_UNREADABLE = 20


def _lease_name(cluster_id: int) -> str:
    return f"watch/{cluster_id}"


def is_watched(cluster: Cluster) -> bool:
    return Lease.objects.filter(name=_lease_name(cluster.pk), expires__gt=timezone.now()).exists()


def watch(cluster_id: int, shutdown: threading.Event) -> None:
    """Until `shutdown`, watch the cluster whenever no other process does."""
    while not shutdown.is_set():
        heartbeat.touch()
        try:
            with lease(_lease_name(cluster_id)) as held:
                if held:
                    _Term(Cluster.objects.get(pk=cluster_id), held).run(shutdown)
        except Exception:
            log.exception("The watcher starts over")
            connection.close()
        shutdown.wait(STANDBY_SECONDS)


class _Term:
    """One holding of the lease. Any fault ends it, and the next begins with fresh lists."""

    def __init__(self, cluster: Cluster, held: Held) -> None:
        self.cluster, self.held, self.api = cluster, held, api_for(cluster)
        self.stop, self.urgent = threading.Event(), threading.Event()
        self.followers: list[Follower[Any]] = [
            Follower(self.api, Mirror(cluster, source, held), self.stop, self.urgent) for source in SOURCES.values()
        ]
        self.unreachable, self.redis_down = "", False
        self.computed_until = dict.fromkeys(COMPUTATIONS, cluster.as_of or timezone.now())
        cluster.update(listed=False, synced=False)

    def run(self, shutdown: threading.Event) -> None:
        for work in (self._ping, self._ping_redis, *(follower.run for follower in self.followers)):
            threading.Thread(target=self._work, args=(work,), daemon=True).start()
        try:
            next_tick = 0.0
            while not shutdown.is_set() and not self.stop.is_set():
                self.urgent.wait(next_tick - time.monotonic())
                self.urgent.clear()
                edited = sum(follower.flush() for follower in self.followers if follower.source.observer)
                tick = time.monotonic() >= next_tick or (not self.cluster.listed and self._current())
                if tick:
                    next_tick = time.monotonic() + self._pause()
                    self._tick()
                if (tick or edited) and self.cluster.listed:
                    for name in due(self.cluster):
                        tasks.nudge(tasks.compute, self.cluster.pk, name)
        finally:
            self.stop.set()

    def _pause(self) -> float:
        objects = sum(len(follower.mirror.stored) for follower in self.followers)
        return max(min(objects / OBJECTS_A_SECOND, LONGEST_TICK_SECONDS), settings.TICK_SECONDS)

    def _work(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            if not self.stop.is_set():
                log.exception("The watcher of %s starts over", self.cluster.name)
            self.stop.set()
        finally:
            connection.close()

    def _ping(self) -> None:
        """A quiet watch and a dead one look alike, so ask."""
        while not self.stop.wait(PING_SECONDS):
            try:
                self.api.ping()
                self.unreachable = ""
            except ApiError as error:
                self.unreachable = str(error) if error.transient else ""

    def _ping_redis(self) -> None:
        """Without Redis no worker hears of anything, so it is for the watcher to tell."""
        while not self.stop.wait(PING_SECONDS):
            try:
                cache.get("ping")
                self.redis_down = False
            except RedisError as error:
                if not self.redis_down:
                    log.warning("Redis does not answer, so all work on %s waits: %s", self.cluster.name, error)
                self.redis_down = True

    def _current(self) -> bool:
        return not self.unreachable and all(follower.current for follower in self.followers)

    def _tick(self) -> None:
        heartbeat.touch()
        cluster, current = self.cluster, self._current()
        for follower in self.followers:
            # A follower that is listing writes for itself, and waiting for it would hold up edits.
            if follower.current:
                follower.flush()
        cluster.refresh_from_db()
        survey.detect_setup(cluster)
        survey.guard(cluster, self.api.server_time())
        error = self.unreachable or next((follower.problem for follower in self.followers if follower.problem), "")
        if error != cluster.error:
            log.warning("Cluster %s: %s", cluster.name, error or "in touch again")
            cluster.update(error=error)
        reasons = (reason for follower in self.followers for reason in follower.unreadable.copy().values())
        unreadable = sorted(reasons)[:NAMED_UNREADABLE]
        if (unreadable, self.redis_down) != (cluster.unreadable, cluster.redis_down):
            cluster.update(unreadable=unreadable, redis_down=self.redis_down)
        if current:
            self._heartbeat()

    def _clock_skew(self, now: datetime) -> int:
        server_time = self.api.server_time()
        skew = round(now.timestamp() - server_time) if server_time else 0
        skew = skew if abs(skew) > TOLERATED_SKEW_SECONDS else 0
        if skew and not self.cluster.clock_skew:
            log.warning("Cluster %s: this machine's clock is %+d s from the API server's", self.cluster.name, skew)
        return skew

    def _behind_since(self, now: datetime) -> datetime | None:
        """A computation was last current when it had nothing to do, or else when its latest finished run began."""
        behind = due(self.cluster)
        runs = dict(Computed.objects.filter(cluster=self.cluster).values_list("computation", "until"))
        for name, until in self.computed_until.items():
            self.computed_until[name] = min(max(until, runs.get(name, until)), now) if name in behind else now
        return min((self.computed_until[name] for name in behind), default=None)

    def _heartbeat(self) -> None:
        cluster, now = self.cluster, timezone.now()
        skew = self._clock_skew(now)
        if first := not cluster.listed:
            # Before the marks: a follower that stores an event from here on marks it itself.
            cluster.listed = True
            for follower in self.followers:
                follower.flush()
            analyze([Mirrored, Pod])
        computed = (
            not first and not cluster.synced and not Dirty.objects.filter(cluster=cluster, topic=EVERYTHING).exists()
        )
        if computed:
            analyze(set(ClusterRow.__subclasses__()) - {Mirrored, Pod})
        with transaction.atomic():
            self.held.confirm()
            if first:
                mark(cluster, EVERYTHING)
            if cluster.seen and now - cluster.seen > LONG_ABSENCE and not cluster.held:
                cluster.update(held=True)
                since = f"{cluster.seen:%Y-%m-%d %H:%M} UTC"
                reason = f"koordui had not seen the cluster since {since}, or its clock was set forward."
                KOORDUI.record("cluster.hold", cluster=cluster.name, object=cluster.name, reason=reason)
            synced, behind_since = cluster.synced or computed, self._behind_since(now)
            cluster.update(seen=now, clock_skew=skew, listed=True, synced=synced, behind_since=behind_since)
