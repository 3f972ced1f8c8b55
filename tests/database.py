"""A koordui that is only a database. Manifests go to the real mirror and reconcilers, and no other process runs."""

import contextlib
import uuid
from datetime import UTC, datetime

from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone

from koordui.cluster import discovery, workqueue
from koordui.cluster.leases import lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.models import Cluster, WatchStatus
from koordui.cluster.watches import WATCHED_RESOURCES
from koordui.db import schema
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, PRIORITY_CLASSES, manifest

CLUSTER = "test"
STACK_DATABASE = settings.DATABASES["default"]["NAME"]


def use_database(name):
    """Point every thread of this process at that database."""
    if connection.settings_dict["NAME"] != name:
        connection.close()
        connection.settings_dict["NAME"] = name


class Database:
    """It is not the stack's database, so that the stack's watcher and workers never see what a test puts here."""

    def __init__(self):
        self.name = "unwatched" if settings.POSTGRES else settings.SCRATCH / "unwatched.sqlite3"
        if settings.POSTGRES:
            with connection.cursor() as cursor:
                cursor.execute(f"CREATE DATABASE {self.name}")
        use_database(self.name)
        schema.create_if_empty()
        call_command("migrate", verbosity=0, skip_checks=True)
        self._add_cluster()

    @contextlib.contextmanager
    def emptied_afterwards(self):
        """The block runs in a transaction that is rolled back, so other threads do not see its writes."""
        use_database(self.name)
        with transaction.atomic():
            cluster = Cluster.objects.get(name=CLUSTER)
            cluster.update(seen=timezone.now())
            yield DirectMirror(cluster)
            transaction.set_rollback(True)

    def _add_cluster(self):
        """An empty one, as the watcher leaves it after the first sync."""
        cluster = Cluster.objects.create(name=CLUSTER, context=CLUSTER, listed=True, synced=True)
        WatchStatus.objects.bulk_create(
            WatchStatus(cluster=cluster, resource=name, state=WatchStatus.State.WATCHING, listed=True)
            for name in WATCHED_RESOURCES
        )
        workqueue.enqueue(cluster, workqueue.EVERYTHING)
        mirror = DirectMirror(cluster)
        for namespace in ("default", "kube-system", KOORDINATOR_NAMESPACE):
            mirror.create(manifest("Namespace", namespace))
        for name, value in PRIORITY_CLASSES.items():
            mirror.create(manifest("PriorityClass", name, value=value))
        mirror.settle()


class DirectMirror:
    """Stores manifests as the watcher stores events. No API server validates them or fills in defaults."""

    def __init__(self, cluster):
        self.cluster, self._manifests = cluster, {}

    def create(self, manifest):
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        metadata = {"uid": str(uuid.uuid4()), "creationTimestamp": now} | manifest["metadata"]
        identity = manifest["kind"], metadata["name"], metadata.get("namespace", "")
        assert identity not in self._manifests, f"{identity} already exists"
        self._manifests[identity] = manifest | {"metadata": metadata}
        self._store(*identity)

    def ensure(self, manifest):
        metadata = manifest["metadata"]
        if (manifest["kind"], metadata["name"], metadata.get("namespace", "")) not in self._manifests:
            self.create(manifest)

    def patch(self, kind, name, patch, namespace=""):
        self._manifests[kind, name, namespace] = _merge_patch(self._manifests[kind, name, namespace], patch)
        self._store(kind, name, namespace)

    def patch_status(self, kind, name, status, namespace=""):
        self.patch(kind, name, {"status": status}, namespace)

    def delete(self, kind, name, namespace=""):
        del self._manifests[kind, name, namespace]
        self._store(kind, name, namespace)

    def settle(self):
        """Do what the watcher does at a tick, and then what the compute worker does."""
        self.cluster.refresh_from_db()
        discovery.update_cluster(self.cluster)
        if discovery.has_moved(self.cluster):
            self._list_again()
        self.cluster.update(seen=timezone.now())
        for name in workqueue.RECONCILERS:
            assert workqueue.reconcile(self.cluster.pk, name)

    def _list_again(self):
        discovery.relocate(self.cluster)
        for identity in self._manifests:
            self._store(*identity, listed=False)
        WatchStatus.objects.filter(cluster=self.cluster).update(listed=True)
        discovery.update_cluster(self.cluster)
        workqueue.enqueue(self.cluster, workqueue.EVERYTHING)

    def _store(self, kind, name, namespace, listed=True):
        manifest = self._manifests.get((kind, name, namespace))
        key = f"{namespace}/{name}" if namespace else name
        resources = [resource.at(self.cluster) for resource in WATCHED_RESOURCES.values() if resource.kind.name == kind]
        assert resources, f"koordui watches no {kind}"
        with lease("direct-mirror") as held:
            for resource in resources:
                record = resource.kind.read(manifest) if manifest and _selects(resource, manifest) else None
                Mirror(self.cluster, resource, held).store([(key, record)], listed)


def _selects(resource, manifest):
    metadata = manifest["metadata"]
    labels = {f"{key}={value}" for key, value in (metadata.get("labels") or {}).items()}
    return (
        resource.namespace in ("", metadata.get("namespace"))
        and resource.object_name in ("", metadata["name"])
        and labels.issuperset(filter(None, resource.query.get("labelSelector", "").split(",")))
    )


def _merge_patch(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    target = target if isinstance(target, dict) else {}
    merged = target | {key: _merge_patch(target.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}
