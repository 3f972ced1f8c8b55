import json
from datetime import timedelta

import psutil
import pytest
import urllib3
from django.conf import settings
from django.test import override_settings
from django.utils import timezone

from koordui.audit.models import AuditEntry
from koordui.cluster import watches
from koordui.cluster.client import KubeconfigConnection, api_for
from koordui.cluster.models import Cluster, Pod, WatchStatus
from tests import builders
from tests.stack import eventually


def now(cluster):
    return Cluster.objects.get(pk=cluster.pk)


def test_mirrors_creations_updates_and_deletions(stack, kube, cluster):
    kube.create(builders.node("n1", allocatable=4))
    kube.create(builders.node("n2", allocatable=4))
    eventually(lambda: watches.NODES.records(cluster).keys() == {"n1", "n2"})

    kube.patch("Node", "n1", {"metadata": {"labels": {"pool": "big"}}})
    kube.delete("Node", "n2")

    eventually(lambda: [node.labels for node in watches.NODES.records(cluster).values()] == [{"pool": "big"}])


def test_keeps_no_pod_environment_or_command(stack, kube):
    container = {"name": "main", "image": "app", "env": [{"name": "KEY", "value": "s3cret"}], "args": ["s3cret"]}
    applied = {"kubectl.kubernetes.io/last-applied-configuration": "s3cret"}
    kube.create(builders.pod("web", spec={"containers": [container]}, annotations=applied))
    stack.settle()

    assert "s3cret" not in Pod.objects.get(key="default/web").record


def test_reports_an_outage_and_catches_up_after_it(stack, kube, cluster):
    kube.create(builders.node("old", allocatable=4))
    stack.settle()

    stack.plane.api_server.stop()
    eventually(lambda: "Cannot reach the API server" in now(cluster).error)
    assert not now(cluster).fresh
    stack.plane.api_server.start()
    kube.delete("Node", "old")
    kube.create(builders.node("new", allocatable=4))

    eventually(lambda: watches.NODES.records(cluster).keys() == {"new"} and now(cluster).fresh)


def test_lists_again_when_its_version_is_gone(stack, kube, cluster):
    kube.create(builders.node("old", allocatable=4))
    stack.settle()

    with stack.paused("watcher"):
        stack.plane.api_server.start()
        kube.delete("Node", "old")
        kube.create(builders.node("new", allocatable=4))
        stack.plane.etcd.compact()
        stack.plane.api_server.start()

    eventually(lambda: watches.NODES.records(cluster).keys() == {"new"} and now(cluster).fresh)


def test_does_without_a_kind_until_it_is_installed(stack, kube, cluster):
    feed = WatchStatus.objects.filter(cluster=cluster, resource="devices")
    try:
        kube.delete("CustomResourceDefinition", "devices.scheduling.koordinator.sh")
        eventually(lambda: feed.get().state == "absent")
        since = timezone.now()
        eventually(lambda: now(cluster).seen > since and now(cluster).fresh)
    finally:
        stack.plane.install("Device")
    eventually(lambda: feed.get().state == "watching")


def test_holds_automation_after_a_long_absence(stack, cluster):
    stack.stop("watcher")
    cluster.update(seen=timezone.now() - timedelta(hours=2))
    stack.start("watcher")

    eventually(lambda: now(cluster).fresh)
    assert now(cluster).held
    assert not now(cluster).may_automate
    assert AuditEntry.objects.filter(action="cluster.hold").count() == 1


def test_a_write_outwaits_the_api_servers_own_timeout(stack, cluster, monkeypatch):
    """A webhook may take 30 s, and the API server gives up on any request after 60 s."""
    limits, timeout = [], urllib3.Timeout
    api = api_for(cluster)
    monkeypatch.setattr(urllib3, "Timeout", lambda **given: limits.append(given["read"]) or timeout(**given))
    api.write("POST", "/api/v1/nodes", builders.node("n1", allocatable=4))
    assert limits[-1] > 60


@pytest.mark.parametrize(("disabled", "encoding"), [(False, "gzip"), (True, None)])
def test_a_large_list_is_compressed_unless_the_kubeconfig_forbids_it(stack, kube, tmp_path, disabled, encoding):
    note = {"example.com/note": "x" * 200_000}
    kube.create(builders.node("n1", allocatable=4, annotations=note))
    config = json.loads(stack.plane.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["disable-compression"] = disabled
    (tmp_path / "config").write_text(json.dumps(config))

    with override_settings(KUBECONFIG=str(tmp_path / "config")):
        connection = KubeconfigConnection(config["current-context"])
    with connection.open("GET", "/api/v1/nodes") as response:
        assert response.headers.get("Content-Encoding") == encoding
        assert note.items() <= json.loads(response.data)["items"][0]["metadata"]["annotations"].items()


def test_the_threads_that_watch_hold_no_database_connection(stack):
    stack.settle()
    watcher = psutil.Process(stack.children["watcher"].process.pid)

    def connections():
        # SQLite keeps the descriptors of the database itself for reuse, but not those of its log.
        files = sum(file.path.endswith("-wal") for file in watcher.open_files())
        port = settings.POSTGRES and settings.POSTGRES.port
        return files + sum(bool(link.raddr) and link.raddr.port == port for link in watcher.net_connections())

    eventually(lambda: 0 < connections() <= 4)
