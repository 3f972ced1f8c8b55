"""The watcher: for each cluster, one holder of a lease keeps the mirror equal to the cluster."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

from koordui import heartbeat
from koordui.audit.actors import KOORDUI
from koordui.cluster import survey, tasks
from koordui.cluster.client import ApiError, api_for
from koordui.cluster.computations import EVERYTHING, due, mark
from koordui.cluster.follower import Follower
from koordui.cluster.leases import Held, lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.models import Cluster, ClusterRow, Dirty, Lease, Mirrored, Pod
from koordui.cluster.sources import SOURCES
from koordui.db.bulk import analyze

log = logging.getLogger(__name__)

LONGEST_TICK_SECONDS = 3
"""Events wait to be stored and computed together, longer where a pass costs more. An edit does not wait."""
OBJECTS_A_SECOND = 60_000
PING_SECONDS = 3
STANDBY_SECONDS = 2
LONG_ABSENCE = timedelta(hours=1)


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
        self.unreachable = ""
        cluster.update(listed=False, synced=False)

    def run(self, shutdown: threading.Event) -> None:
        for work in (self._ping, *(follower.run for follower in self.followers)):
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
        survey.guard(cluster)
        error = self.unreachable or next((follower.problem for follower in self.followers if follower.problem), "")
        if error != cluster.error:
            log.warning("Cluster %s: %s", cluster.name, error or "in touch again")
            cluster.update(error=error)
        if current:
            self._heartbeat()

    def _heartbeat(self) -> None:
        cluster, now = self.cluster, timezone.now()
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
                reason = f"koordui had not seen the cluster since {cluster.seen:%Y-%m-%d %H:%M} UTC."
                KOORDUI.record("cluster.hold", cluster=cluster.name, object=cluster.name, reason=reason)
            cluster.update(seen=now, listed=True, synced=cluster.synced or computed)
