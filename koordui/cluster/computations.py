"""Work follows what changed: the mirror marks keys dirty, and each computation brings its own rows up to date."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from koordui.cluster.leases import lease
from koordui.cluster.models import Cluster, Computed, Dirty
from koordui.db.bulk import batches, upsert

EVERYTHING = "everything"
"""The topic of a first sync and of a change to Koordinator's setup. Every computation hears of it."""
POD_NODES = "pod-nodes"
"""Keys are the names of nodes whose pods changed."""
POD_GROUPS = "pod-groups"
"""Keys are ``namespace/quota label`` of pods that changed."""

Touched = defaultdict[str, set[str]]
"""Dirty keys by topic. Apart from the topics above, a topic is the name of a source, with its objects' keys."""


@dataclass(frozen=True)
class Computation:
    name: str
    topics: Collection[str]
    run: Callable[[Cluster, Touched], None]
    """Only one runs at a time for a cluster. If it dies, it runs again with at least the same keys."""


COMPUTATIONS: dict[str, Computation] = {}


def register(computation: Computation) -> None:
    COMPUTATIONS[computation.name] = computation


def mark(cluster: Cluster, topic: str, keys: Iterable[str] = ("",)) -> None:
    """Call it in the transaction that makes them dirty. The watcher starts the computations at its next tick."""
    names = [name for name, computation in COMPUTATIONS.items() if topic in (EVERYTHING, *computation.topics)]
    stamp = secrets.randbits(62)
    rows = [(cluster.pk, name, topic, key, stamp) for key in sorted(keys) for name in names]
    upsert(Dirty, ("cluster_id", "computation", "topic", "key"), ("stamp",), rows)


def due(cluster: Cluster) -> list[str]:
    return [name for name in COMPUTATIONS if Dirty.objects.filter(cluster=cluster, computation=name).exists()]


def compute(cluster_id: int, name: str, wait: float = 0) -> bool:
    """Take in all that is dirty now. False if another process was still at it after `wait` seconds."""
    dirty = Dirty.objects.filter(cluster=cluster_id, computation=name)
    if not dirty.exists():
        return True
    with lease(f"compute/{cluster_id}/{name}", wait) as held:
        if not held:
            return False
        started = timezone.now()
        marks = list(dirty.values_list("pk", "stamp", "topic", "key"))
        cluster = Cluster.objects.get(pk=cluster_id)
        if marks and cluster.listed:
            touched: Touched = defaultdict(set)
            for _, _, topic, key in marks:
                touched[topic].add(key)
            COMPUTATIONS[name].run(cluster, touched)
            for batch in batches(marks):
                with transaction.atomic():
                    held.confirm()
                    Dirty.objects.filter(pk__in=[m[0] for m in batch], stamp__in={m[1] for m in batch}).delete()
            with transaction.atomic():
                Cluster.objects.filter(pk=cluster_id).update(pulse=F("pulse") + 1)
                Computed.objects.update_or_create({"until": started}, cluster=cluster, computation=name)
    return True


def catch_up(cluster: Cluster, topic: str, wait: float) -> bool:
    """Compute what a topic has made dirty, here and now, so that the next read shows it."""
    behind = Dirty.objects.filter(cluster=cluster, topic__in=(topic, EVERYTHING))
    return all(
        compute(cluster.pk, name, wait)
        for name, computation in COMPUTATIONS.items()
        if topic in (EVERYTHING, *computation.topics) and behind.filter(computation=name).exists()
    )
