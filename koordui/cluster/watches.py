"""What the watcher mirrors. The apps add their own sources with `register`."""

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
    """koordui can do without permission to read it."""
    urgent: bool = False
    """Each event is stored at once, and does not wait for the watcher's next tick."""
    observer: Observer[R] | None = field(default=None, init=False)
    """Set by `register`."""

    def __post_init__(self) -> None:
        self.decode: Callable[[str], R] = msgspec.json.Decoder(self.kind.record).decode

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

    def named(self, cluster: Cluster, names: Iterable[str]) -> list[R]:
        """The records with these names, in whichever namespace. Not for pods."""
        rows = self.rows(cluster).values_list("record", flat=True)
        return [self.decode(record) for batch in batches(names) for record in rows.filter(name__in=batch)]

    def first(self, cluster: Cluster) -> R | None:
        """For a resource that selects one object."""
        return next(iter(self.records(cluster).values()), None)


WATCHED_RESOURCES: dict[str, WatchedResource[Any]] = {}


def register(resource: WatchedResource[R], observer: Observer[R] | None = None) -> None:
    """Have the watcher mirror a resource. Call it from the app's ``ready()``."""
    WATCHED_RESOURCES[resource.name] = resource
    resource.observer = observer


def _named(name: str) -> dict[str, str]:
    return {"fieldSelector": f"metadata.name={name}"}


_HOME = settings.KOORDINATOR_NAMESPACE

NODES = WatchedResource("nodes", NODE)
PODS = WatchedResource("pods", POD)
SLO = WatchedResource(SLO_CONFIG, CONFIG_MAP, _HOME, _named(SLO_CONFIG), urgent=True)
SCHEDULER = WatchedResource(SCHEDULER_CONFIG, CONFIG_MAP, _HOME, _named(SCHEDULER_CONFIG), optional=True)
# koord-manager is looked for in every namespace: by the chart's label, by name and by its Lease.
COMPONENTS = WatchedResource("components", installation.DEPLOYMENT, query={"labelSelector": "koord-app"}, optional=True)
MANAGERS = WatchedResource("managers", installation.DEPLOYMENT, query=_named(installation.MANAGER), optional=True)
MANAGER_LEASES = WatchedResource(
    "manager-leases", installation.LEASE, query=_named("koordinator-manager"), optional=True
)
WEBHOOKS = WatchedResource(
    "webhooks",
    installation.MUTATING_WEBHOOKS,
    query=_named("koordinator-mutating-webhook-configuration"),
    optional=True,
)
