"""Like client-go's Reflector: lists one resource, watches it, and lists it again if the watch cannot be resumed."""

import logging
import random
import threading
import time
from collections import deque
from typing import Generic, TypeVar

import msgspec
from django.db import connection
from msgspec import Raw, Struct

from koordui.cluster import client
from koordui.cluster.client import ApiClient, UnreadableObject
from koordui.cluster.connection import ApiError
from koordui.cluster.mirror import Mirror, Update
from koordui.cluster.models import WatchStatus
from koordui.cluster.preflight import diagnose
from koordui.core.kinds import Metadata

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Struct)
State = WatchStatus.State

FIRST_BACKOFF_SECONDS = 0.4
LONGEST_BACKOFF_SECONDS = 30
LONGEST_RECONNECT_SECONDS = 3
"""The backoff stops growing here for attempts that cost the API server nothing, such as while it is down."""
UNAVAILABLE_RETRY_SECONDS = 10
"""For a resource that the cluster lacks, or that koordui may not read."""
SHORT_WATCH_SECONDS = 1
"""A watch counts as working once it has been open for this long, or has ended after bringing something new."""
STREAM_ERRORS = 5
"""After this many server errors in a row inside a watch, the server may be unable to replay its events."""


class Backoff:
    """Waits that double. Each is lengthened at random by up to as much again, so that clients do not retry in step."""

    def __init__(self, longest: float) -> None:
        self.longest, self.failures = longest, 0

    def next_wait(self) -> float:
        self.failures += 1
        return min(FIRST_BACKOFF_SECONDS * 2.0 ** min(self.failures - 1, 16), self.longest) * random.uniform(1, 2)


class _ShortWatch(ApiError):
    """A watch ended at once, and brought nothing."""


def _release_connection() -> None:
    """Each resource of each cluster has a thread, and that needs the database only while it lists."""
    if not connection.in_atomic_block:
        connection.close()


class Reflector(Generic[R]):
    """`run` needs a thread of its own. Events are queued until `flush`, so that they are written in batches."""

    def __init__(self, api: ApiClient, mirror: Mirror[R], stop: threading.Event, urgent: threading.Event) -> None:
        self.api, self.mirror, self.resource, self.stop, self.urgent = api, mirror, mirror.resource, stop, urgent
        self.status, _ = WatchStatus.objects.get_or_create(cluster=mirror.cluster, resource=self.resource.name)
        self.unreadable: dict[str, str] = {}
        """Why an object cannot be read, by key. The mirror keeps its last good record, if there was one."""
        self.has_edits = False
        """Whether a queued event changes the resource's `edited_fields`."""
        self._edited_fields: dict[str, int] = {}
        """A hash of those fields, by key."""
        self._events: deque[Update[R]] = deque()
        self._writing = threading.Lock()
        self._backoff, self._reconnect_backoff = Backoff(LONGEST_BACKOFF_SECONDS), Backoff(LONGEST_RECONNECT_SECONDS)
        self._problem = ""
        self._version = ""
        """The resourceVersion to watch from. Empty if the resource must be listed."""
        self._listed_uid = ""
        self._was_unreachable = False
        self._stream_errors = 0
        self._opened: float | None = None
        """When the current watch opened, by the monotonic clock."""
        self._recovering = threading.Lock()
        self._update_status(state=State.LISTING)

    @property
    def problem(self) -> str:
        """Why this resource is out of date in the mirror, or empty."""
        return "" if self._is_watch_working() else self._problem

    @property
    def current(self) -> bool:
        return self.status.state != State.LISTING and not self.problem

    def run(self) -> None:
        while not self.stop.is_set():
            try:
                if not self._version or (self._was_unreachable and self._is_history_lost()):
                    self._list()
                self._was_unreachable = False
                _release_connection()
                if not self.stop.is_set():
                    self._watch()
            except ApiError as error:
                wait = self._failed(error)
                _release_connection()
                self.stop.wait(wait)

    def flush(self) -> bool:
        """Store the queued events. Returns whether one of them was an edit."""
        # The thread that runs a quiet watch is blocked, so it cannot record that the watch works again.
        with self._recovering:
            if self._is_watch_working():
                self._recovered()
        with self._writing:
            self.has_edits = False
            events = [self._events.popleft() for _ in range(len(self._events))]
            return self.mirror.store(events, self.status.listed)

    def _list(self) -> None:
        keys: set[str] = set()
        version = self._version = ""
        for page in self.api.pages(self.resource.path, self.resource.query):
            if self.stop.is_set():
                return
            records = {metadata.key: record for metadata, record in map(self._read, page.items)}
            keys.update(records)
            self._store([(key, record) for key, record in records.items() if record is not None])
            self._problem, version = "", page.metadata.resource_version
            expected = len(keys) + page.metadata.remaining_item_count
            self._update_status(state=State.LISTING, message="", count=len(keys), expected=expected)
        self._delete_all_except(keys)
        self._update_status(state=State.WATCHING, listed=True)
        self._version, self._listed_uid, self._stream_errors = version, self.api.cluster_uid, 0

    def _is_history_lost(self) -> bool:
        """Whether the cluster was rebuilt or restored. A watch from a version yet to come would just stay silent."""
        document = self.api.read(self.resource.path, self.resource.query | {"limit": 1})
        latest = msgspec.json.decode(document, type=client.ListPage).metadata.resource_version
        went_back = (latest + self._version).isdecimal() and int(latest or 0) < int(self._version)
        return went_back or self.api.cluster_uid != self._listed_uid

    def _watch(self) -> None:
        """Follow one watch to its end. Raises ApiError if it fails or ends at once."""
        start, failure = self._version, None
        try:
            for event in self.api.watch(self.resource.path, self.resource.query, start):
                if self.stop.is_set():
                    return
                if event is None:
                    self._opened = time.monotonic()
                else:
                    self._version = self._handle_event(event) or self._version
        except ApiError as error:
            if self._opened is None:
                raise
            failure = error
        with self._recovering:
            refused = failure is not None and failure.status != 0
            worked = not refused and (self._is_watch_working() or self._version != start)
            if self._version != start:
                self._stream_errors = 0
            if worked:
                self._recovered()
            self._opened = None
        if failure and refused:
            self._stream_errors += failure.status >= 500
            raise failure
        if not worked:
            advice = "Check the proxies and load balancers in front of the API server."
            raise _ShortWatch(0, f"The watch of {self.resource.name} ends as soon as it starts. {advice}")
        self._stream_errors = 0
        if failure:
            self.stop.wait(self._reconnect_backoff.next_wait())

    def _is_watch_working(self) -> bool:
        return (opened := self._opened) is not None and time.monotonic() - opened >= SHORT_WATCH_SECONDS

    def _recovered(self) -> None:
        self._problem, self._backoff.failures, self._reconnect_backoff.failures = "", 0, 0
        self._update_status(state=State.WATCHING, message="")

    def _handle_event(self, event: client.WatchEvent) -> str:
        if event.type == "BOOKMARK":
            return client.metadata(event.object).resource_version
        metadata, record = self._read(event.object)
        if event.type == "DELETED":
            self.unreadable.pop(metadata.key, None)
            self._queue([(metadata.key, None)])
        elif record is not None:
            self._queue([(metadata.key, record)])
        if self.resource.urgent or self.has_edits:
            self.urgent.set()
        return metadata.resource_version

    def _read(self, document: Raw) -> tuple[Metadata, R | None]:
        try:
            live = client.decode(self.resource.kind, document)
        except UnreadableObject as error:
            if self.unreadable.get(error.metadata.key) != str(error):
                log.warning("Cluster %s: %s", self.mirror.cluster.name, error)
            self.unreadable[error.metadata.key] = str(error)
            return error.metadata, None
        self.unreadable.pop(live.metadata.key, None)
        return live.metadata, live.record

    def _queue(self, updates: list[Update[R]]) -> None:
        self._events.extend(updates)
        if fields_of := self.resource.edited_fields:
            for key, record in updates:
                before = self._edited_fields.pop(key, None)
                if record is not None:
                    self._edited_fields[key] = hash(msgspec.json.encode(fields_of(record)))
                if before != self._edited_fields.get(key):
                    self.has_edits = True

    def _store(self, updates: list[Update[R]]) -> None:
        self._queue(updates)
        self.flush()

    def _delete_all_except(self, keys: set[str]) -> None:
        self.unreadable = {key: reason for key, reason in self.unreadable.items() if key in keys}
        self.flush()
        self._store([(key, None) for key in self.mirror.stored.keys() - keys])

    def _failed(self, error: ApiError) -> float:
        """Record a failure, decide whether to list again, and return how many seconds to wait."""
        unreachable = error.status == 0 and not isinstance(error, _ShortWatch)
        self._was_unreachable |= unreachable
        is_cheap = unreachable or error.status in (401, 404)
        wait = (self._reconnect_backoff if is_cheap else self._backoff).next_wait()
        is_version_gone = error.status == 410 or "Too large resource version" in str(error)
        if is_version_gone or not error.transient or self._stream_errors >= STREAM_ERRORS:
            self._version = ""
        if is_version_gone:
            self._update_status(state=State.LISTING)
            return error.retry_after + (wait if self._backoff.failures > 1 else 0)
        problem = diagnose(self.resource, error)
        self._problem = problem.message if problem else ""
        if not problem:
            self._delete_all_except(set())
        state = {403: State.FORBIDDEN, 404: State.ABSENT}.get(error.status, State.FAILING)
        self._update_status(state=state, message=self._problem or str(error))
        return error.retry_after + wait if error.transient else max(wait, UNAVAILABLE_RETRY_SECONDS)

    def _update_status(self, **fields: object) -> None:
        # Once it has been stopped, the row belongs to the next reflector, which may watch another object.
        if not self.stop.is_set() and not fields.items() <= vars(self.status).items():
            WatchStatus.objects.filter(pk=self.status.pk).update(**fields)
            vars(self.status).update(fields)
            self.urgent.set()
