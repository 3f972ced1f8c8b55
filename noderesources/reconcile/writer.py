"""Sends control mode's writes to the API server, several at a time and at a limited rate."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import F, Q, QuerySet

from koordui.cluster.client import ApiClient, api_for
from koordui.cluster.connection import JSON_PATCH, MERGE_PATCH, ApiError
from koordui.cluster.leases import HeldLease, lease
from koordui.cluster.models import Cluster
from koordui.core.nodes import NODE
from koordui.db.bulk import upsert
from koordui.db.fields import to_json
from noderesources.engine.patches import withdrawal_patch
from noderesources.engine.records import NODE_METRIC, TOPOLOGY
from noderesources.models import Node, NodeWrite
from noderesources.reconcile.write_plan import WRITE_KEY, Target, with_uid

MAX_IN_FLIGHT = 16
CLAIMED_AT_ONCE = 100
RECHECK_SECONDS = 0.25
"""How often the writer checks that it is still allowed to write."""
RETRY_SECONDS = (5, 5, 10, 20, 40, 60, 120)
"""The wait after each attempt. The first gives the mirror time to show a write that succeeded."""
LONGEST_PAUSE = 60


def writable_targets(cluster: Cluster) -> tuple[Target, ...]:
    if cluster.controls_nodes:
        return Target.NODE, Target.METRIC, Target.TOPOLOGY
    observing = cluster.manager == Cluster.KoordManager.ABSENT and cluster.mode == Cluster.Mode.OBSERVE
    return (Target.WITHDRAWAL,) if observing and cluster.may_automate else ()


def due_writes(cluster: Cluster) -> QuerySet[NodeWrite]:
    now = time.time()
    # A new body does not wait for the mirror to show the last one, but it does wait after a failure.
    ready = Q(retry_at__lte=now) | (Q(error="") & ~Q(sent=F("body")))
    # Only a write that follows a recent one waits until it is `due`.
    is_due = Q(due__lte=now) | Q(due__isnull=False, written=None)
    # A time this far ahead means that the clock was set back, so the write does not wait for it.
    ready |= Q(retry_at__gt=now + max(RETRY_SECONDS) + LONGEST_PAUSE)
    is_due |= Q(due__isnull=False, written__gt=now + LONGEST_PAUSE)
    return NodeWrite.objects.filter(ready, is_due, cluster=cluster, target__in=writable_targets(cluster))


def write_due(cluster_id: int) -> None:
    # Check again after releasing the lease: another task may have found it taken, and left its work undone.
    while due_writes(cluster := Cluster.objects.get(pk=cluster_id)).exists():
        with lease(f"control/{cluster_id}") as held:
            if not held:
                return
            _WriteLoop(cluster, held).run()


def _send(api: ApiClient, write: NodeWrite) -> None:
    body = msgspec.Raw(write.body.encode())
    if write.target == Target.TOPOLOGY:
        api.write("PATCH", TOPOLOGY.path(name=write.name), body, JSON_PATCH)
    elif write.target != Target.METRIC:
        api.write("PATCH", NODE.path(name=write.name) + "/status", body, MERGE_PATCH)
    elif "kind" in msgspec.json.decode(body):
        api.write("POST", NODE_METRIC.path(), body)
    else:
        api.write("PATCH", NODE_METRIC.path(name=write.name), body, MERGE_PATCH)


class _WriteLoop:
    """Runs until nothing is due or `writable_targets` changes, and then waits for its last response."""

    def __init__(self, cluster: Cluster, held: HeldLease) -> None:
        self.cluster, self.held, self.api = cluster, held, api_for(cluster)
        self.targets = writable_targets(cluster)
        self.in_flight: dict[Future[None], NodeWrite] = {}
        self.checked_at = self.next_start = time.monotonic()
        self.rate: float = settings.NODE_WRITES_PER_SECOND

    def run(self) -> None:
        with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
            while self._wait_for_slot() and ((writes := self._claim()) or self.in_flight):
                for write in writes:
                    if not self._wait_for_slot():
                        break
                    self.in_flight[pool.submit(_send, self.api, write)] = write
                    # Sleeping overshoots, and the next request may make up for that.
                    self.next_start = max(self.next_start, time.monotonic() - 0.1) + (self.rate and 1 / self.rate)
                if not writes:
                    self._collect(RECHECK_SECONDS)
        self._collect(0)

    def _wait_for_slot(self) -> bool:
        """Wait until another request may start. Return False if koordui is no longer allowed to write."""
        while self._may_write():
            self._collect(RECHECK_SECONDS if len(self.in_flight) >= MAX_IN_FLIGHT else 0)
            if (pause := self.next_start - time.monotonic()) > 0:
                time.sleep(min(pause, RECHECK_SECONDS))
            elif len(self.in_flight) < MAX_IN_FLIGHT:
                return True
        return False

    def _may_write(self) -> bool:
        if time.monotonic() - self.checked_at > RECHECK_SECONDS:
            self.cluster.refresh_from_db()
            self.checked_at = time.monotonic()
        return writable_targets(self.cluster) == self.targets

    def _claim(self) -> list[NodeWrite]:
        """Mark up to one second's worth of writes as sent. If the process crashes, they become due again."""
        count = max(1, int(min(self.rate or CLAIMED_AT_ONCE, CLAIMED_AT_ONCE)))
        with transaction.atomic():
            self.held.renew()
            # With this lock, a switch of mode sees every write that was claimed before it.
            self.cluster = Cluster.objects.select_for_update(no_key=True).get(pk=self.cluster.pk)
            waiting = due_writes(self.cluster).filter(target__in=self.targets)
            waiting = waiting.exclude(pk__in=[write.pk for write in self.in_flight.values()])
            writes = list(waiting.select_for_update(skip_locked=True).order_by("target", "attempts")[:count])
            now, rows = time.time(), []
            for write in writes:
                attempts = write.attempts if write.error or write.sent == write.body else 0
                retry_at = now + RETRY_SECONDS[min(attempts, len(RETRY_SECONDS) - 1)]
                rows.append((self.cluster.pk, write.name, write.target, write.body, now, attempts + 1, retry_at))
            upsert(NodeWrite, WRITE_KEY, ("sent", "written", "attempts", "retry_at"), rows)
        return self._withdrawals(writes) if Target.WITHDRAWAL in self.targets else writes

    def _withdrawals(self, writes: list[NodeWrite]) -> list[NodeWrite]:
        rows = Node.objects.filter(cluster=self.cluster, name__in=[write.name for write in writes])
        nodes = {inputs.node.name: inputs.node for inputs in rows.values_list("inputs", flat=True)}
        for write in writes:
            if node := nodes.get(write.name):
                write.body = to_json(with_uid(node, withdrawal_patch(node)))
            else:
                write.delete()
        return [write for write in writes if write.name in nodes]

    def _collect(self, timeout: float) -> None:
        for future in wait(self.in_flight, timeout, FIRST_COMPLETED).done:
            write = self.in_flight.pop(future)
            try:
                future.result()
            except ApiError as error:
                self._failed(write, error)
            else:
                self._succeeded(write)

    def _succeeded(self, write: NodeWrite) -> None:
        if write.target == Target.WITHDRAWAL:
            write.delete()
        elif write.error:
            NodeWrite.objects.filter(pk=write.pk).update(error="")

    def _failed(self, write: NodeWrite, error: ApiError) -> None:
        row = NodeWrite.objects.filter(pk=write.pk, due__isnull=False)
        if error.status == 429:
            # The API server is overloaded, so all writes pause, not just this one.
            pause = min(max(error.retry_after, 1), LONGEST_PAUSE)
            self.next_start = max(self.next_start, time.monotonic() + pause)
            row.update(written=None, retry_at=time.time() + pause)
        elif write.target == Target.METRIC and error.status == 409:
            self._succeeded(write)
        else:
            row.update(written=None, error=error.explained)
