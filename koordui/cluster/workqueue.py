"""Work follows what changed: the mirror marks keys dirty, and each reconciler brings its own rows up to date."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from koordui.cluster.leases import lease
from koordui.cluster.models import Cluster, ReconcilerStatus, WorkItem
from koordui.db.bulk import batches, upsert

EVERYTHING = "everything"
"""The topic of a first sync and of a change to Koordinator's setup. Every reconciler hears of it."""
POD_NODES = "pod-nodes"
"""Keys are the names of nodes whose pods changed."""
POD_REQUEST_SUMS = "pod-groups"
"""Keys are ``namespace/quota label`` of pods that changed."""

ChangedKeys = defaultdict[str, set[str]]
"""Dirty keys by topic. Apart from the topics above, a topic is the name of a resource, with its objects' keys."""


@dataclass(frozen=True)
class Reconciler:
    name: str
    topics: Collection[str]
    run: Callable[[Cluster, ChangedKeys], None]
    """Only one runs at a time for a cluster. If it dies, it runs again with at least the same keys."""


RECONCILERS: dict[str, Reconciler] = {}


def register(reconciler: Reconciler) -> None:
    RECONCILERS[reconciler.name] = reconciler


def enqueue(cluster: Cluster, topic: str, keys: Iterable[str] = ("",)) -> None:
    """Call it in the transaction that makes them dirty. The watcher starts the computations at its next tick."""
    names = [name for name, reconciler in RECONCILERS.items() if topic in (EVERYTHING, *reconciler.topics)]
    version = secrets.randbits(62)
    rows = [(cluster.pk, name, topic, key, version) for key in sorted(keys) for name in names]
    upsert(WorkItem, ("cluster_id", "reconciler", "topic", "key"), ("version",), rows)


def reconcilers_with_work(cluster: Cluster) -> list[str]:
    return [name for name in RECONCILERS if WorkItem.objects.filter(cluster=cluster, reconciler=name).exists()]


def reconcile(cluster_id: int, name: str, wait: float = 0) -> bool:
    """Take in all that is dirty now. False if another process was still at it after `wait` seconds."""
    dirty = WorkItem.objects.filter(cluster=cluster_id, reconciler=name)
    if not dirty.exists():
        return True
    with lease(f"compute/{cluster_id}/{name}", wait) as held:
        if not held:
            return False
        started = timezone.now()
        marks = list(dirty.values_list("pk", "version", "topic", "key"))
        cluster = Cluster.objects.get(pk=cluster_id)
        if marks and cluster.listed:
            changed: ChangedKeys = defaultdict(set)
            for _, _, topic, key in marks:
                changed[topic].add(key)
            RECONCILERS[name].run(cluster, changed)
            for batch in batches(marks):
                with transaction.atomic():
                    held.renew()
                    WorkItem.objects.filter(pk__in=[m[0] for m in batch], version__in={m[1] for m in batch}).delete()
            with transaction.atomic():
                Cluster.objects.filter(pk=cluster_id).update(generation=F("generation") + 1)
                ReconcilerStatus.objects.update_or_create({"until": started}, cluster=cluster, reconciler=name)
    return True


def catch_up(cluster: Cluster, topic: str, wait: float) -> bool:
    """Compute what a topic has made dirty, here and now, so that the next read shows it."""
    behind = WorkItem.objects.filter(cluster=cluster, topic__in=(topic, EVERYTHING))
    return all(
        reconcile(cluster.pk, name, wait)
        for name, reconciler in RECONCILERS.items()
        if topic in (EVERYTHING, *reconciler.topics) and behind.filter(reconciler=name).exists()
    )
