"""The Kubernetes resources that the watcher mirrors. Each app adds its own with `register`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
from django.conf import settings
from django.db.models import QuerySet
from msgspec import Struct

from koordui.cluster.models import Cluster, MirroredObject, Pod
from koordui.core import installation
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG, SLO_CONFIG
from koordui.core.kinds import Kind
from koordui.core.memo import Memo
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.db.bulk import batches

R = TypeVar("R", bound=Struct)

Observer = Callable[[Cluster, R | None, R | None, bool], bool]
"""Called for each changed object, inside the transaction that stores it.

It gets the old record, the new record, and whether the resource was ever listed in full. It returns True if someone
edited the object, and the reconcilers then run at once.
"""


@dataclass(eq=False)
class WatchedResource(Generic[R]):
    name: str
    kind: Kind[R]
    namespace: str = ""
    query: dict[str, str] = field(default_factory=dict)
    required: bool = False
    """koordui cannot work on a cluster that lacks the kind."""
    optional: bool = False
    """koordui can work without permission to read it."""
    urgent: bool = False
    """Each event is stored at once, and does not wait for the watcher's next tick."""
    observer: Observer[R] | None = field(default=None, init=False)
    """Set by `register`."""

    def __post_init__(self) -> None:
        self.decode: Callable[[str], R] = msgspec.json.Decoder(self.kind.record).decode
        self._decoded = Memo[str, R]()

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
        texts = dict(self.rows(cluster).order_by("key").values_list("key", "record"))
        return self._decoded.get_many(cluster.pk, texts, self.decode)

    def named(self, cluster: Cluster, names: Iterable[str]) -> list[R]:
        """The records with these names, in any namespace. It does not work for pods."""
        rows = self.rows(cluster).values_list("record", flat=True)
        return [self.decode(record) for batch in batches(names) for record in rows.filter(name__in=batch)]

    def first(self, cluster: Cluster) -> R | None:
        """The record of a resource whose query selects a single object."""
        return next(iter(self.records(cluster).values()), None)


WATCHED_RESOURCES: dict[str, WatchedResource[Any]] = {}


def register(resource: WatchedResource[R], observer: Observer[R] | None = None) -> None:
    """Have the watcher mirror a resource. Call it from the app's ``ready()``."""
    WATCHED_RESOURCES[resource.name] = resource
    resource.observer = observer


def _by_name(name: str) -> dict[str, str]:
    return {"fieldSelector": f"metadata.name={name}"}


_NAMESPACE = settings.KOORDINATOR_NAMESPACE

NODES = WatchedResource("nodes", NODE)
PODS = WatchedResource("pods", POD)
SLO = WatchedResource(SLO_CONFIG, CONFIG_MAP, _NAMESPACE, _by_name(SLO_CONFIG), urgent=True)
SCHEDULER = WatchedResource(SCHEDULER_CONFIG, CONFIG_MAP, _NAMESPACE, _by_name(SCHEDULER_CONFIG), optional=True)
# koordui looks for koord-manager in every namespace: by the chart's label, by name and by its Lease.
COMPONENTS = WatchedResource("components", installation.DEPLOYMENT, query={"labelSelector": "koord-app"}, optional=True)
MANAGERS = WatchedResource("managers", installation.DEPLOYMENT, query=_by_name(installation.MANAGER), optional=True)
MANAGER_LEASES = WatchedResource(
    "manager-leases", installation.LEASE, query=_by_name("koordinator-manager"), optional=True
)
WEBHOOKS = WatchedResource(
    "webhooks",
    installation.MUTATING_WEBHOOKS,
    query=_by_name("koordinator-mutating-webhook-configuration"),
    optional=True,
)
KOORDINATOR_INSTALLATION: tuple[WatchedResource[Any], ...] = (SCHEDULER, COMPONENTS, MANAGERS, MANAGER_LEASES, WEBHOOKS)
"""The resources from which `discovery` learns how Koordinator is installed."""
