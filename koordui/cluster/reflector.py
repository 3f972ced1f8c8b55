"""Like client-go's Reflector: lists one resource, watches it, and lists it again if the watch cannot be resumed."""

import logging
import threading
from collections import deque
from typing import Generic, TypeVar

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

RETRY_SECONDS = (0.5, 1, 2, 2, 3, 5)
UNAVAILABLE_RETRY_SECONDS = 10
"""For a resource that the cluster lacks, or that koordui may not read."""


class Reflector(Generic[R]):
    """`run` needs a thread of its own. Events are queued until `flush`, so that they are written in batches."""

    def __init__(self, api: ApiClient, mirror: Mirror[R], stop: threading.Event, urgent: threading.Event) -> None:
        self.api, self.mirror, self.resource, self.stop, self.urgent = api, mirror, mirror.resource, stop, urgent
        self.status, _ = WatchStatus.objects.get_or_create(cluster=mirror.cluster, resource=self.resource.name)
        self.problem = ""
        """Why this resource is out of date in the mirror, or empty."""
        self.unreadable: dict[str, str] = {}
        """Why an object cannot be read, by key. The mirror keeps its last good record, if there was one."""
        self._events: deque[Update[R]] = deque()
        self._writing = threading.Lock()
        self._failures = 0
        self._update_status(state=State.LISTING)

    @property
    def current(self) -> bool:
        return self.status.state != State.LISTING and not self.problem

    def run(self) -> None:
        while not self.stop.is_set():
            try:
                self._watch(self._list())
            except ApiError as error:
                self.stop.wait(self._failed(error))

    def flush(self) -> bool:
        """Store the queued events. Returns whether one of them was an edit."""
        with self._writing:
            events = [self._events.popleft() for _ in range(len(self._events))]
            return self.mirror.store(events, self.status.listed)

    def _list(self) -> str:
        keys: set[str] = set()
        version = ""
        for page in self.api.pages(self.resource.path, self.resource.query):
            if self.stop.is_set():
                return ""
            records = {metadata.key: record for metadata, record in map(self._read, page.items)}
            keys.update(records)
            self._store([(key, record) for key, record in records.items() if record is not None])
            self.problem, version = "", page.metadata.resource_version
            expected = len(keys) + page.metadata.remaining_item_count
            self._update_status(state=State.LISTING, message="", count=len(keys), expected=expected)
        self._delete_all_except(keys)
        self._update_status(state=State.WATCHING, listed=True)
        return version

    def _watch(self, version: str) -> None:
        while not self.stop.is_set():
            opened = False
            try:
                for event in self.api.watch(self.resource.path, self.resource.query, version):
                    if self.stop.is_set():
                        return
                    if event is None:
                        opened = True
                    else:
                        version = self._handle_event(event)
                self._failures = 0
            except ApiError as error:
                # Resume a stream that was only cut off. After any other error, the resourceVersion may be invalid.
                if error.status or not opened:
                    raise
                self.stop.wait(RETRY_SECONDS[0])

    def _handle_event(self, event: client.WatchEvent) -> str:
        if event.type == "BOOKMARK":
            return client.metadata(event.object).resource_version
        metadata, record = self._read(event.object)
        if event.type == "DELETED":
            self.unreadable.pop(metadata.key, None)
            self._events.append((metadata.key, None))
        elif record is not None:
            self._events.append((metadata.key, record))
        if self.resource.urgent:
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

    def _store(self, updates: list[Update[R]]) -> None:
        self._events.extend(updates)
        self.flush()

    def _delete_all_except(self, keys: set[str]) -> None:
        self.unreadable = {key: reason for key, reason in self.unreadable.items() if key in keys}
        self.flush()
        self._store([(key, None) for key in self.mirror.stored.keys() - keys])

    def _failed(self, error: ApiError) -> float:
        """Record a failure, and return how many seconds to wait."""
        self._failures += 1
        wait = max(RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS)) - 1], error.retry_after)
        if error.status == 410:
            self._update_status(state=State.LISTING)
            return wait if self._failures > 1 else 0
        problem = diagnose(self.resource, error)
        self.problem = problem.message if problem else ""
        if not problem:
            self._delete_all_except(set())
        state = {403: State.FORBIDDEN, 404: State.ABSENT}.get(error.status, State.FAILING)
        self._update_status(state=state, message=self.problem or str(error))
        return wait if error.transient else UNAVAILABLE_RETRY_SECONDS

    def _update_status(self, **fields: object) -> None:
        if not fields.items() <= vars(self.status).items():
            WatchStatus.objects.filter(pk=self.status.pk).update(**fields)
            vars(self.status).update(fields)
            self.urgent.set()
