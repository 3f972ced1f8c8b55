"""The mirror is koordui's copy of the cluster. This module writes one resource's objects to it."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from django.db import transaction
from msgspec import Struct

from koordui.cluster.leases import HeldLease
from koordui.cluster.models import Cluster, MirroredObject, Pod
from koordui.cluster.watches import PODS, WatchedResource
from koordui.cluster.workqueue import POD_NODES, POD_REQUEST_SUMS, enqueue
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json

R = TypeVar("R", bound=Struct)

Update = tuple[str, R | None]
"""A key, and its record or None if the object is gone."""


class Mirror(Generic[R]):
    def __init__(self, cluster: Cluster, resource: WatchedResource[R], lease: HeldLease) -> None:
        self.cluster, self.resource, self.lease = cluster, resource, lease
        rows = resource.rows(cluster).values_list("key", "record")
        self.stored = {key: hash(record) for key, record in rows.iterator()}
        """A hash of each stored record, by key."""

    def store(self, updates: Sequence[Update[R]], listed: bool) -> bool:
        """Store the updates that change a field that koordui keeps. Returns whether the observer saw an edit."""
        edited = False
        if keeps := self.resource.keeps:
            updates = [(key, record if record is not None and keeps(record) else None) for key, record in updates]
        for batch in batches(updates):
            texts = {key: None if record is None else to_json(record) for key, record in batch}
            changed = {key: text for key, text in texts.items() if self.stored.get(key) != (text and hash(text))}
            selected = self._selected_changes(batch) if listed else []
            # One batch can hold an edit and its reversal. The observer must still see both.
            if not changed and not selected and not (self.resource.observer and len(texts) < len(batch)):
                continue
            with transaction.atomic():
                self.lease.renew()
                edited |= self._observe(batch, listed)
                self._write(changed, dict(batch))
                if selected and self.resource.batch_observer:
                    self.resource.batch_observer.observe(self.cluster, selected)
            for key, text in changed.items():
                if text is None:
                    del self.stored[key]
                else:
                    self.stored[key] = hash(text)
        return edited

    def _observe(self, updates: list[Update[R]], listed: bool) -> bool:
        if not self.resource.observer or not (changes := list(self._changes(updates))):
            return False
        return self.resource.observer(self.cluster, changes, listed)

    def _selected_changes(self, updates: list[Update[R]]) -> list[tuple[R | None, R]]:
        if not (observer := self.resource.batch_observer):
            return []
        keys = {key for key, record in updates if record is not None and observer.selects(record)}
        changes = self._changes([update for update in updates if update[0] in keys]) if keys else ()
        return [(old, new) for old, new in changes if new is not None and observer.selects(new)]

    def _changes(self, updates: list[Update[R]]) -> Iterator[tuple[R | None, R | None]]:
        """The old and the new record of each update that changes its object. Call it before they are written."""
        current: dict[str, R | None] = {**self.resource.records(self.cluster, {key for key, _ in updates})}
        for key, record in updates:
            if current.get(key) != record:
                yield current.get(key), record
                current[key] = record

    def _write(self, changed: dict[str, str | None], records: dict[str, Any]) -> None:
        kept = {key: text for key, text in changed.items() if text}
        if self.resource is PODS:
            self._write_pods(changed, {key: records[key] for key in kept})
        else:
            rows = [
                (self.cluster.pk, self.resource.name, key, key.rpartition("/")[2], text) for key, text in kept.items()
            ]
            upsert(MirroredObject, ("cluster_id", "resource", "key"), ("name", "record"), rows)
            self._enqueue(self.resource.name, set(changed))
        if gone := changed.keys() - kept.keys():
            self.resource.rows(self.cluster).filter(key__in=gone).delete()

    def _write_pods(self, texts: dict[str, str | None], pods: dict[str, Any]) -> None:
        replaced = PODS.rows(self.cluster).filter(key__in=texts.keys() & self.stored.keys())
        places = {*replaced.values_list("namespace", "quota_label", "node")}
        rows = [
            (self.cluster.pk, key, pod.namespace, pod.quota_label, pod.node, pod.finished, texts[key])
            for key, pod in pods.items()
        ]
        upsert(Pod, ("cluster_id", "key"), ("namespace", "quota_label", "node", "finished", "record"), rows)
        places.update(row[2:5] for row in rows)
        self._enqueue(POD_REQUEST_SUMS, {f"{namespace}/{label}" for namespace, label, _ in places})
        self._enqueue(POD_NODES, {node for _, _, node in places if node})

    def _enqueue(self, topic: str, keys: set[str]) -> None:
        # During the first sync there is no need: its end enqueues everything.
        if self.cluster.listed:
            enqueue(self.cluster, topic, keys)
