"""The watcher keeps the mirror equal to each cluster. A lease lets only one process do that for a cluster."""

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

from koordui import liveness
from koordui.audit.actors import KOORDUI
from koordui.cluster import discovery, tasks
from koordui.cluster.client import api_for
from koordui.cluster.connection import ApiError
from koordui.cluster.leases import HeldLease, lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.models import Cluster, ClusterRow, Lease, MirroredObject, Pod, ReconcilerStatus, WorkItem
from koordui.cluster.reflector import Reflector
from koordui.cluster.watches import WATCHED_RESOURCES
from koordui.cluster.workqueue import EVERYTHING, RECONCILERS, enqueue, reconcilers_with_work, subscribers
from koordui.db.bulk import analyze

log = logging.getLogger(__name__)

LONGEST_TICK_SECONDS = 3
"""Events are stored and reconciled together at each tick. Larger clusters tick less often. Edits do not wait."""
OBJECTS_PER_TICK_SECOND = 30_000
"""Below the longest tick, this keeps routine passes to about a third of a core. Each cluster gets an equal part."""
SYNC_POLL_SECONDS = 0.05
"""How often the watcher looks whether the reconcilers have finished their first run."""
BURST_SECONDS = 0.03
"""If edits arrive while others are being stored, more are given this long to join them in one transaction."""
PING_SECONDS = 3
STANDBY_SECONDS = 2
LONG_ABSENCE = timedelta(hours=1)
TOLERATED_SKEW_SECONDS = 30
MAX_UNREADABLE_MESSAGES = 20


def _lease_name(cluster_id: int) -> str:
    return f"watch/{cluster_id}"


def is_watched(cluster: Cluster) -> bool:
    return Lease.objects.filter(name=_lease_name(cluster.pk), expires__gt=timezone.now()).exists()


def watch(cluster_id: int, shutdown: threading.Event) -> None:
    """Until `shutdown`, watch the cluster whenever no other process does."""
    while not shutdown.is_set():
        liveness.touch()
        try:
            with lease(_lease_name(cluster_id)) as own_lease:
                if own_lease:
                    watcher = ClusterWatcher(Cluster.objects.get(pk=cluster_id), own_lease)
                    watcher.run(shutdown)
                    if watcher.moved:
                        continue
        except Exception:
            log.exception("The watcher failed, and is restarting")
            connection.close()
        shutdown.wait(STANDBY_SECONDS)


class ClusterWatcher:
    """Runs while this process holds the lease. Any error ends it, and the next one lists everything again."""

    def __init__(self, cluster: Cluster, own_lease: HeldLease) -> None:
        self.cluster, self.lease, self.api = cluster, own_lease, api_for(cluster)
        self.stop, self.urgent = threading.Event(), threading.Event()
        # Nothing is computed or written by itself until the new locations have been listed.
        cluster.update(listed=False, synced=False)
        discovery.relocate(cluster)
        self.moved = False
        """It ended because Koordinator now reads other objects."""
        self.reflectors: list[Reflector[Any]] = [
            Reflector(self.api, Mirror(cluster, resource.at(cluster), own_lease), self.stop, self.urgent)
            for resource in WATCHED_RESOURCES.values()
        ]
        self.unreachable, self.redis_down = "", False
        self.cluster_count = max(Cluster.objects.filter(configured=True).count(), 1)
        self.reconciled_until = dict.fromkeys(RECONCILERS, cluster.as_of or timezone.now())

    def run(self, shutdown: threading.Event) -> None:
        for work in (self._ping, self._ping_redis, *(reflector.run for reflector in self.reflectors)):
            threading.Thread(target=self._run_thread, args=(work,), daemon=True).start()
        try:
            last_tick = next_tick = 0.0
            while not shutdown.is_set() and not self.stop.is_set():
                until_tick, computing = next_tick - time.monotonic(), self.cluster.listed and not self.cluster.synced
                self.urgent.wait(min(until_tick, SYNC_POLL_SECONDS) if computing else until_tick)
                self.urgent.clear()
                edited = [one.resource.name for one in self.reflectors if one.resource.urgent and one.flush()]
                tick = time.monotonic() >= next_tick or self._has_sync_advanced()
                if tick:
                    last_tick = time.monotonic()
                    next_tick = last_tick + self._tick_interval()
                    self._tick()
                if (tick or edited) and self.cluster.listed:
                    self._wake_reconcilers(edited)
                if any(reflector.has_edits for reflector in self.reflectors):
                    next_tick = min(next_tick, last_tick + settings.TICK_SECONDS)
                if self.urgent.is_set() and not tick:
                    shutdown.wait(BURST_SECONDS)
        finally:
            self.stop.set()

    def _wake_reconcilers(self, edited: list[str]) -> None:
        """Those that have work for one of the `edited` resources go first."""
        urgent = {name for topic in edited for name in subscribers(topic)}
        for name in sorted(reconcilers_with_work(self.cluster), key=lambda name: name not in urgent):
            tasks.wake(tasks.reconcile, self.cluster.pk, name, name in urgent)

    def _has_sync_advanced(self) -> bool:
        """Whether a tick would now record that the cluster is listed, or that it is synced."""
        return self._current() and (not self.cluster.listed or (not self.cluster.synced and self._is_computed()))

    def _is_computed(self) -> bool:
        return not WorkItem.objects.filter(cluster=self.cluster, topic=EVERYTHING).exists()

    def _tick_interval(self) -> float:
        objects = self.cluster_count * sum(len(reflector.mirror.stored) for reflector in self.reflectors)
        return max(min(objects / OBJECTS_PER_TICK_SECOND, LONGEST_TICK_SECONDS), settings.TICK_SECONDS)

    def _run_thread(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            if not self.stop.is_set():
                log.exception("The watcher of %s failed, and is restarting", self.cluster.name)
            self.stop.set()
        finally:
            connection.close()

    def _ping(self) -> None:
        """A watch with no events looks the same as a dead one, so check the API server separately."""
        while not self.stop.wait(PING_SECONDS):
            try:
                self.api.ping()
                self.unreachable = ""
            except ApiError as error:
                self.unreachable = str(error) if error.transient else ""

    def _ping_redis(self) -> None:
        """The watcher must report a Redis outage, since no worker gets any task during one."""
        while not self.stop.wait(PING_SECONDS):
            try:
                cache.get("ping")
                self.redis_down = False
            except RedisError as error:
                if not self.redis_down:
                    log.warning("Redis is unreachable, so all work on %s waits: %s", self.cluster.name, error)
                self.redis_down = True

    def _current(self) -> bool:
        return not self.unreachable and all(reflector.current for reflector in self.reflectors)

    def _tick(self) -> None:
        liveness.touch()
        cluster, current = self.cluster, self._current()
        for reflector in self.reflectors:
            # A reflector flushes by itself while it lists, and waiting for it here would delay edits.
            # `run` flushes the urgent ones, because it must learn of their edits.
            if reflector.current and not reflector.resource.urgent:
                reflector.flush()
        cluster.refresh_from_db()
        discovery.update_cluster(cluster, self.api.server_time())
        if discovery.has_moved(cluster):
            log.info("Cluster %s: Koordinator reads other objects now, so the watcher is restarting", cluster.name)
            self.moved = True
            self.stop.set()
            return
        error = self.unreachable or next((reflector.problem for reflector in self.reflectors if reflector.problem), "")
        if error != cluster.error:
            log.warning("Cluster %s: %s", cluster.name, error or "koordui can read it again.")
            cluster.update(error=error)
        reasons = (reason for reflector in self.reflectors for reason in reflector.unreadable.copy().values())
        unreadable = sorted(reasons)[:MAX_UNREADABLE_MESSAGES]
        if (unreadable, self.redis_down) != (cluster.unreadable, cluster.redis_down):
            cluster.update(unreadable=unreadable, redis_down=self.redis_down)
        if current:
            self._record_progress()

    def _clock_skew(self, now: datetime) -> int:
        server_time = self.api.server_time()
        skew = round(now.timestamp() - server_time) if server_time else 0
        skew = skew if abs(skew) > TOLERATED_SKEW_SECONDS else 0
        if skew and not self.cluster.clock_skew:
            log.warning(
                "Cluster %s: this machine's clock differs from the API server's by %+d s", self.cluster.name, skew
            )
        return skew

    def _behind_since(self, now: datetime) -> datetime | None:
        """A reconciler was last up to date when it had no work, or else when its last finished run began."""
        behind = reconcilers_with_work(self.cluster)
        runs = dict(ReconcilerStatus.objects.filter(cluster=self.cluster).values_list("reconciler", "until"))
        for name, until in self.reconciled_until.items():
            self.reconciled_until[name] = min(max(until, runs.get(name, until)), now) if name in behind else now
        return min((self.reconciled_until[name] for name in behind), default=None)

    def _record_progress(self) -> None:
        cluster, now = self.cluster, timezone.now()
        skew = self._clock_skew(now)
        if first := not cluster.listed:
            # Set before EVERYTHING is enqueued, so that the mirror enqueues each later event itself.
            cluster.listed = True
            for reflector in self.reflectors:
                reflector.flush()
            analyze([MirroredObject, Pod])
        computed = not first and not cluster.synced and self._is_computed()
        if computed:
            analyze(set(ClusterRow.__subclasses__()) - {MirroredObject, Pod})
        with transaction.atomic():
            self.lease.renew()
            if first:
                enqueue(cluster, EVERYTHING)
            if cluster.seen and now - cluster.seen > LONG_ABSENCE and not cluster.held:
                cluster.update(held=True)
                since = f"{cluster.seen:%Y-%m-%d %H:%M} UTC"
                reason = f"koordui had not seen the cluster since {since}, or its clock was set forward."
                KOORDUI.record("cluster.hold", cluster=cluster.name, object=cluster.name, reason=reason)
            synced, behind_since = cluster.synced or computed, self._behind_since(now)
            cluster.update(seen=now, clock_skew=skew, listed=True, synced=synced, behind_since=behind_since)
