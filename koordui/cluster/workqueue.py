"""The work queue: the mirror enqueues the keys of what changed, and each reconciler brings its rows up to date."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from koordui.cluster.leases import lease
from koordui.cluster.models import Cluster, ReconcilerStatus, WorkItem
from koordui.db.bulk import batches, upsert

EVERYTHING = "everything"
"""The topic for a first sync, or a change to Koordinator's configuration. Every reconciler gets it."""
POD_NODES = "pod-nodes"
"""Its keys are the names of nodes whose pods changed."""
POD_REQUEST_SUMS = "pod-groups"
"""Its keys are the ``namespace/quota label`` of each pod that changed."""

ChangedKeys = defaultdict[str, set[str]]
"""Keys by topic. Besides the topics above, each watched resource is a topic, with the keys of its objects."""


@dataclass(frozen=True)
class Reconciler:
    name: str
    topics: Collection[str]
    run: Callable[[Cluster, ChangedKeys], None]
    """Only one runs at a time for a cluster. If it dies, it runs again with at least the same keys."""
    after: Collection[str] = ()
    """The reconcilers whose rows it reads. They are brought up to date before it runs."""
    pauses: Mapping[str, float] = field(default_factory=dict)
    """For topics that never stop changing: how long the worker lets their items wait, in multiples of the last run."""


RECONCILERS: dict[str, Reconciler] = {}
LONGEST_PAUSE_SECONDS = 6
"""Pages say that their numbers are out of date if work waits much longer."""

_last_runs: dict[tuple[int, str], tuple[float, float]] = {}
"""By cluster and reconciler: when its last run in this process ended, and the CPU seconds that it took."""


def register(reconciler: Reconciler) -> None:
    """Call it from the app's ``ready()``."""
    RECONCILERS[reconciler.name] = reconciler


def enqueue(cluster: Cluster, topic: str, keys: Iterable[str] = ("",)) -> None:
    """Call it in the transaction that changes the objects. The watcher starts the reconcilers at its next tick."""
    names, version = subscribers(topic), secrets.randbits(62)
    rows = [(cluster.pk, name, topic, key, version) for key in sorted(keys) for name in names]
    upsert(WorkItem, ("cluster_id", "reconciler", "topic", "key"), ("version",), rows)


def reconcilers_with_work(cluster: Cluster) -> list[str]:
    return [name for name in RECONCILERS if WorkItem.objects.filter(cluster=cluster, reconciler=name).exists()]


def can_wait(cluster_id: int, name: str) -> bool:
    """Whether all of a reconciler's work is for topics whose `pauses` have not ended. It stays in the queue."""
    if (cluster_id, name) not in _last_runs or not (pauses := RECONCILERS[name].pauses):
        return False
    ended, cost = _last_runs[cluster_id, name]
    waited = time.monotonic() - ended
    paused = [topic for topic, factor in pauses.items() if waited < min(factor * cost, LONGEST_PAUSE_SECONDS)]
    return not WorkItem.objects.filter(cluster=cluster_id, reconciler=name).exclude(topic__in=paused).exists()


def reconcile(cluster_id: int, name: str, wait: float = 0) -> bool:
    """Run a reconciler on all of its work items. Returns False if another process still runs it after `wait` s."""
    if not all(reconcile(cluster_id, earlier, wait) for earlier in RECONCILERS[name].after):
        return False
    queue = WorkItem.objects.filter(cluster=cluster_id, reconciler=name)
    if not queue.exists():
        return True
    with lease(f"compute/{cluster_id}/{name}", wait) as own_lease:
        if not own_lease:
            return False
        started, cpu_before = timezone.now(), time.thread_time()
        items = list(queue.values_list("pk", "version", "topic", "key"))
        cluster = Cluster.objects.get(pk=cluster_id)
        if items and cluster.listed:
            changed: ChangedKeys = defaultdict(set)
            for _, _, topic, key in items:
                changed[topic].add(key)
            RECONCILERS[name].run(cluster, changed)
            _last_runs[cluster_id, name] = time.monotonic(), time.thread_time() - cpu_before
            for batch in batches(items):
                ids, versions = [pk for pk, *_ in batch], {version for _, version, *_ in batch}
                with transaction.atomic():
                    own_lease.renew()
                    WorkItem.objects.filter(pk__in=ids, version__in=versions).delete()
            with transaction.atomic():
                Cluster.objects.filter(pk=cluster_id).update(generation=F("generation") + 1)
                ReconcilerStatus.objects.update_or_create({"until": started}, cluster=cluster, reconciler=name)
    return True


def catch_up(cluster: Cluster, topic: str, wait: float) -> bool:
    """Run, in this process, the reconcilers that have work for a topic, so that the next read shows the result."""
    items = WorkItem.objects.filter(cluster=cluster, topic__in=(topic, EVERYTHING))
    return all(
        reconcile(cluster.pk, name, wait) for name in subscribers(topic) if items.filter(reconciler=name).exists()
    )


def subscribers(topic: str) -> list[str]:
    return [name for name, reconciler in RECONCILERS.items() if topic in (EVERYTHING, *reconciler.topics)]
