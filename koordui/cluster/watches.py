"""The Kubernetes resources that the watcher mirrors. Each app adds its own with `register`."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
from django.db.models import QuerySet
from msgspec import Struct

from koordui.cluster.models import Cluster, MirroredObject, Pod
from koordui.core import installation
from koordui.core.components import DEPLOYMENT
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG, SLO_CONFIG, ObjectName
from koordui.core.installation import Locations
from koordui.core.kinds import Kind
from koordui.core.memo import Memo
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.scheduler_restarts import SCHEDULER_POD
from koordui.db.bulk import batches

R = TypeVar("R", bound=Struct)

Observer = Callable[[Cluster, list[tuple[R | None, R | None]], bool], bool]
"""Called for each batch of changed objects, inside the transaction that stores them.

It gets the old and the new record of each, and whether the resource was ever listed in full. If it returns True, the
reconcilers run at once.
"""
OnMove = Callable[[Cluster, Locations], None]
"""Called with the old locations, inside the transaction in which a resource moves to another one."""
Selection = tuple[str, dict[str, str]]
"""A namespace, or none for all of them, and a query."""


@dataclass(frozen=True)
class BatchObserver(Generic[R]):
    """For a resource that changes too often for an `Observer`. Objects that it does not select cost nothing more."""

    selects: Callable[[R], bool]
    observe: Callable[[Cluster, list[tuple[R | None, R]]], None]
    """Gets the old and the new record of each change that left an object selected, even if the object is gone by now.

    It runs inside the transaction that stores the batch, after the writes. It is not told of the very first list.
    """


@dataclass(eq=False)
class WatchedResource(Generic[R]):
    name: str
    kind: Kind[R]
    namespace: str = ""
    query: dict[str, str] = field(default_factory=dict)
    locate: Callable[[Locations], Selection] | None = None
    """Gives the namespace and the query, if they differ between clusters. Use `at` before you call the cluster."""
    keeps: Callable[[R], bool] | None = None
    """Which records are stored, if no query can select them."""
    required: bool = False
    """koordui cannot work on a cluster that lacks the kind."""
    optional: bool = False
    """koordui can work without permission to read it."""
    urgent: bool = False
    """Each event is stored at once, and does not wait for the watcher's next tick."""
    edited_fields: Callable[[R], object] | None = None
    """Gives the fields that people edit, and then wait to see the effect of. A change to those brings a tick sooner."""
    observer: Observer[R] | None = field(default=None, init=False)
    on_move: OnMove | None = field(default=None, init=False)
    """`register` sets these two."""
    batch_observer: BatchObserver[R] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.decode: Callable[[str], R] = msgspec.json.Decoder(self.kind.record).decode
        self._decoded = Memo[str, R]()

    def at(self, cluster: Cluster) -> "WatchedResource[R]":
        """The resource with the namespace and the query that it has in this cluster."""
        if not self.locate:
            return self
        located = copy(self)
        located.namespace, located.query = self.locate(cluster.located)
        return located

    @property
    def selection(self) -> Selection:
        return self.namespace, self.query

    @property
    def object_name(self) -> str:
        """The name that the query selects, if it selects one."""
        return self.query.get("fieldSelector", "").removeprefix("metadata.name=")

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace)

    def rows(self, cluster: Cluster) -> QuerySet[Any]:
        if self.kind is POD:
            return Pod.objects.filter(cluster=cluster)
        return MirroredObject.objects.filter(cluster=cluster, resource=self.name)

    def records(self, cluster: Cluster, keys: Iterable[str] | None = None) -> dict[str, R]:
        """The mirror's records by key (``name`` or ``namespace/name``): all, or those of `keys` that exist."""
        rows = self.rows(cluster).values_list("key", "record")
        parts = [rows] if keys is None else (rows.filter(key__in=batch) for batch in batches(keys))
        return {key: self.decode(record) for part in parts for key, record in part}

    def shared_records(self, cluster: Cluster) -> dict[str, R]:
        """All `records`, sorted by key. Only those that changed since the last call are decoded, so modify none."""
        texts = dict(sorted(self.rows(cluster).values_list("key", "record")))
        return self._decoded.get_many(cluster.pk, texts, self.decode)

    def named(self, cluster: Cluster, names: Iterable[str]) -> list[R]:
        """The records with these names, in any namespace. It does not work for pods."""
        rows = self.rows(cluster).values_list("record", flat=True)
        return [self.decode(record) for batch in batches(names) for record in rows.filter(name__in=batch)]

    def first(self, cluster: Cluster) -> R | None:
        """The record of a resource whose query selects a single object."""
        return next(iter(self.records(cluster).values()), None)


WATCHED_RESOURCES: dict[str, WatchedResource[Any]] = {}


def register(resource: WatchedResource[R], observer: Observer[R] | None = None, on_move: OnMove | None = None) -> None:
    """Have the watcher mirror a resource. Call it from the app's ``ready()``."""
    WATCHED_RESOURCES[resource.name] = resource
    resource.observer, resource.on_move = observer, on_move


def records_of(
    cluster: Cluster, resources: Iterable[WatchedResource[Any]]
) -> dict[WatchedResource[Any], dict[str, Any]]:
    """The `records` of each of these resources, in one query. It does not work for pods."""
    by_name = {resource.name: resource for resource in resources}
    found: dict[WatchedResource[Any], dict[str, Any]] = {resource: {} for resource in by_name.values()}
    rows = MirroredObject.objects.filter(cluster=cluster, resource__in=by_name)
    for name, key, record in rows.values_list("resource", "key", "record"):
        found[by_name[name]][key] = by_name[name].decode(record)
    return found


def _by_name(name: str) -> dict[str, str]:
    return {"fieldSelector": f"metadata.name={name}"}


def _only(object_name: ObjectName) -> Selection:
    return object_name.namespace, _by_name(object_name.name)


def _scheduler_pods(located: Locations) -> Selection:
    labels = ",".join(f"{key}={value}" for key, value in sorted(located.scheduler_pods.items()))
    return located.scheduler_config.namespace, {"labelSelector": labels}


NODES = WatchedResource("nodes", NODE, edited_fields=attrgetter("labels", "taints", "cordoned"))
PODS = WatchedResource("pods", POD)
SLO = WatchedResource(SLO_CONFIG, CONFIG_MAP, locate=lambda located: _only(located.policies), urgent=True)
SCHEDULER = WatchedResource(
    SCHEDULER_CONFIG, CONFIG_MAP, locate=lambda located: _only(located.scheduler_config), optional=True
)
SCHEDULER_PODS = WatchedResource("scheduler-pods", SCHEDULER_POD, locate=_scheduler_pods, optional=True)
SCHEDULER_LEASES = WatchedResource(
    "scheduler-leases",
    installation.LEASE_HOLDER,
    locate=lambda located: ("", _by_name(located.scheduler_lease)),
    optional=True,
)
# koordui looks for koord-manager in every namespace: among all Deployments, and by its Lease.
COMPONENTS = WatchedResource("components", DEPLOYMENT, keeps=lambda deployment: bool(deployment.app), optional=True)
MANAGER_LEASES = WatchedResource(
    "manager-leases", installation.LEASE, query=_by_name("koordinator-manager"), optional=True
)
WEBHOOKS = WatchedResource(
    "webhooks", installation.MUTATING_WEBHOOKS, query=_by_name(installation.MUTATING_CONFIGURATION), optional=True
)
VALIDATING_WEBHOOKS = WatchedResource(
    "validating-webhooks",
    installation.VALIDATING_WEBHOOKS,
    query=_by_name(installation.VALIDATING_CONFIGURATION),
    optional=True,
)
KOORDINATOR_INSTALLATION: tuple[WatchedResource[Any], ...] = (
    *(SCHEDULER, SCHEDULER_PODS, SCHEDULER_LEASES),
    *(COMPONENTS, MANAGER_LEASES, WEBHOOKS, VALIDATING_WEBHOOKS),
)
"""The resources from which `discovery` learns how Koordinator is installed."""
