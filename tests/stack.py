"""A whole koordui for tests, of real parts: API server, Redis, watcher, Celery workers, beat and web server."""

import contextlib
import os
import signal
import time
from pathlib import Path

from django.conf import settings
from django.contrib.auth.models import Group, User
from django.core.cache import cache
from django.db import connection, transaction

from koordui import bootstrap
from koordui.accounts.models import LoginAttempt, QuotaIdentity
from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Pin, Schedule
from koordui.cli.supervisor import commands
from koordui.cluster import discovery, workqueue
from koordui.cluster.connection import ApiError
from koordui.cluster.leases import lease
from koordui.cluster.models import Cluster, MirroredObject, Pod, WorkItem
from koordui.cluster.watches import COMPONENTS, WATCHED_RESOURCES
from koordui.core.pods import POD
from koordui.notifications.models import Destination
from koordui.sandbox import resources
from koordui.sandbox.client import Client
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.processes import Child, free_ports, stop
from koordui.sandbox.redis import Redis
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from koordui.usage.models import PriceList, QuotaVersion, Sample
from quotas.enforcement.models import EnforcementStatus
from quotas.engine.enforcement import NARROWED_LABEL
from quotas.engine.records import ELASTIC_QUOTA
from quotas.evictions.models import Eviction
from quotas.watches import NAMESPACES, PRIORITY_CLASSES
from tests.builders import pod, quota
from tests.database import CLUSTER, STACK_DATABASE, use_database

_OWN_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease", KOORDINATOR_NAMESPACE}
_OWN_PRIORITY_CLASSES = {"system-cluster-critical", "system-node-critical", *resources.PRIORITY_CLASSES}
_NEVER_EMPTY = (NAMESPACES, PRIORITY_CLASSES)
_ADMISSION = ("ValidatingAdmissionPolicyBinding", "ValidatingAdmissionPolicy", "ValidatingWebhookConfiguration")


def eventually(check, timeout=30, pause=0.05):
    """Retry until `check` returns something true without a failed assertion, and return that."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError):
            if result := check():
                return result
        time.sleep(pause)
    result = check()
    assert result, f"still {result!r} after {timeout} s"
    return result


def refusal_of_probe(kube):
    """The API server takes up a new admission policy, and drops a deleted one, a moment after it is told."""
    try:
        kube.request("POST", ELASTIC_QUOTA.path("default") + "?dryRun=All", quota("probe"))
    except ApiError as error:
        return str(error)
    return ""


def is_gating(kube):
    """Whether the API server applies koordui's policy, which removes this label from every new pod."""
    probe = pod("probe", labels={NARROWED_LABEL: "1"})
    return "labels" not in kube.request("POST", POD.path("default") + "?dryRun=All", probe)["metadata"]


class Stack:
    def __init__(self, exits):
        use_database(STACK_DATABASE)
        self.redis = exits.enter_context(Redis(settings.SCRATCH))
        self.plane = exits.enter_context(ControlPlane(settings.SCRATCH / "cluster", context=CLUSTER))
        bootstrap.prepare_database()
        address = f"127.0.0.1:{free_ports()[0]}"
        self.url, self.commands, self.children = f"http://{address}", commands(address), {}
        exits.callback(lambda: stop(self.children.values(), grace=0))
        for name in self.commands:
            self.start(name)

    def start(self, name):
        """Start one of `commands`. What it logs appears with a failing test's output."""
        self.children[name] = Child(self.commands[name], env=settings.ENVIRONMENT, cwd=Path(__file__).parents[1])

    def stop(self, name, grace=10):
        """With no grace, it is killed. The next test finds it running again."""
        stop([self.children.pop(name)], grace)

    @contextlib.contextmanager
    def paused(self, name):
        process = self.children[name].process
        # A process that stopped inside a write would lock SQLite for everyone.
        with transaction.atomic():
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def _listed(self, source):
        located = source.at(Cluster.objects.get(name=CLUSTER))
        return self.plane.client.list(source.kind.name, located.namespace, **located.query)

    def settle(self):
        """Wait until the mirror equals the cluster, and the figures are computed from it."""
        cluster = Cluster.objects.get(name=CLUSTER)

        def mirrored(source):
            expected = [source.kind.read(manifest) for manifest in self._listed(source)]
            expected = list(filter(source.keeps, expected))
            stored = list(source.records(cluster).values())
            return len(stored) == len(expected) and all(record in stored for record in expected)

        def synced():
            now = Cluster.objects.get(name=CLUSTER)
            return now.synced and now.fresh and discovery.current_locations(now) == now.located

        # The Deployments decide where some of the other resources are.
        eventually(lambda: mirrored(COMPONENTS), timeout=90)
        eventually(synced, timeout=90)
        for source in WATCHED_RESOURCES.values():
            eventually(lambda source=source: mirrored(source))
        for name in workqueue.RECONCILERS:
            assert workqueue.reconcile(cluster.pk, name, wait=30)

    def reset(self):
        """An empty cluster in observe mode, and no users or history."""
        use_database(STACK_DATABASE)
        for name in self.commands.keys() - self.children.keys():
            self.start(name)
        cluster = Cluster.objects.get(name=CLUSTER)
        cluster.update(mode="observe", frozen=False, held=False, require_approval=False, overrides={})
        cluster.update(restore_after_helm=True)
        self._stop_enforcing(cluster)
        self._forget()
        for kind in _ADMISSION:
            self.plane.client.delete(kind)
        eventually(lambda: not refusal_of_probe(self.plane.client))
        for source in (source for source in WATCHED_RESOURCES.values() if source not in _NEVER_EMPTY):
            for namespace in {item["metadata"].get("namespace", "") for item in self._listed(source)}:
                self.plane.client.delete(source.kind.name, namespace=namespace)
        self._delete_namespaces()
        for name in {item["metadata"]["name"] for item in self._listed(PRIORITY_CLASSES)} - _OWN_PRIORITY_CLASSES:
            self.plane.client.delete("PriorityClass", name)
        if (
            MirroredObject.objects.exclude(resource__in=[source.name for source in _NEVER_EMPTY]).exists()
            or Pod.objects.exists()
            or WorkItem.objects.exists()
        ):
            workqueue.enqueue(cluster, workqueue.EVERYTHING)
        self.settle()
        self._forget()

    def _stop_enforcing(self, cluster):
        with lease(f"budgets/{cluster.pk}", wait=60):
            cluster.update(enforce_budgets=False)
            EnforcementStatus.objects.all().delete()
            if policies := self.plane.client.list("MutatingAdmissionPolicy"):
                self.plane.client.delete("MutatingAdmissionPolicyBinding")
                self.plane.client.delete("MutatingAdmissionPolicy")
        eventually(lambda: not policies or not is_gating(self.plane.client))

    def _delete_namespaces(self):
        kube = self.plane.client
        for name in {namespace["metadata"]["name"] for namespace in kube.list("Namespace")} - _OWN_NAMESPACES:
            path = f"/api/v1/namespaces/{name}"
            # No controller runs that would remove the finalizer.
            kube.request("PUT", f"{path}/finalize", kube.request("DELETE", path) | {"spec": {}})

    def _forget(self):
        for model in (
            Destination,
            Schedule,
            Change,
            Pin,
            Sample,
            QuotaVersion,
            PriceList,
            User,
            Group,
            LoginAttempt,
            QuotaIdentity,
            Eviction,
        ):
            model.objects.all().delete()
        with connection.cursor() as cursor:
            cursor.execute(f"DELETE FROM {AuditEntry._meta.db_table}")
        cache.clear()


class WatchedMirror(Client):
    """The `mirror` fixture of a test that has the stack."""

    def __init__(self, stack):
        super().__init__(stack.plane.kubeconfig)
        self.settle = stack.settle
