"""`koordui up` against a cluster that is not its own."""

import contextlib
import json
import shutil
import signal
import socket
import sqlite3

import pytest

from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.fill import fill
from koordui.sandbox.demo.size import Size
from koordui.sandbox.processes import free_ports
from koordui.sandbox.resources import CUSTOM_RESOURCES


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane"), context="team@prod") as plane:
        fill(plane.client, Size(nodes=10))
        yield plane


@pytest.fixture(scope="module")
def migrated(koordui, plane, tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated")
    assert koordui("migrate", "--data-dir", folder, KOORDUI_KUBECONFIG=str(plane.kubeconfig)).end() == 0
    return folder


@pytest.fixture
def data(migrated, tmp_path):
    """A data folder of the test's own. Copying one is quicker than migrating one."""
    return shutil.copytree(migrated, tmp_path / "data")


@pytest.fixture
def refusal(koordui, data):
    """The output of a start that fails."""

    def start(*arguments):
        failed = koordui("up", "--data-dir", data, *arguments)
        assert failed.end() == 1
        assert "Traceback" not in failed.output
        return failed.output

    return start


def test_a_missing_crd_is_named(refusal, tmp_path):
    with ControlPlane(tmp_path / "plane", without=["ElasticQuota"]) as bare:
        output = refusal("--kubeconfig", bare.kubeconfig)
    assert "no CRD elasticquotas.scheduling.sigs.k8s.io. Install Koordinator" in output


def test_a_refused_credential_is_named(refusal, plane):
    assert "credential" in refusal("--kubeconfig", plane.api_server.write_kubeconfig("revoked", "revoked"))


def test_a_missing_permission_is_named(refusal, plane):
    resources = ["nodes", "namespaces", "configmaps", *(item.plural for item in CUSTOM_RESOURCES.values())]
    kubeconfig = plane.kubeconfig_for("no-pods", [{"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}])
    assert "get, list and watch on pods" in refusal("--kubeconfig", kubeconfig)


def test_an_unreachable_server_is_named(refusal, plane, tmp_path):
    config = json.loads(plane.kubeconfig.read_text())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config["clusters"][0]["cluster"]["server"] = server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "config").write_text(json.dumps(config))
        assert server in refusal("--kubeconfig", tmp_path / "config")


def test_an_unknown_context_is_answered_with_the_known_ones(refusal, plane):
    assert "--context: team@prod" in refusal("--kubeconfig", plane.kubeconfig, "--context", "staging")


def test_a_missing_kubeconfig_is_named(refusal, tmp_path):
    assert f"no kubeconfig file at {tmp_path}/none" in refusal("--kubeconfig", tmp_path / "none")


def test_a_taken_port_is_named_with_the_remedy(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = refusal("--listen", f"127.0.0.1:{port}")
    assert f"Port {port} on 127.0.0.1 is already in use" in output
    assert "--listen" in output


def test_a_rebuilt_cluster_is_refused_until_it_is_rebound(refusal, koordui, plane, data):
    refusal("--kubeconfig", plane.api_server.write_kubeconfig("revoked", "revoked"))
    with contextlib.closing(sqlite3.connect(data / "koordui.sqlite3")) as database, database:
        database.execute("UPDATE cluster_cluster SET uid = 'of-an-earlier-cluster', mode = 'control'")
    assert "koordui rebind team-prod" in refusal("--kubeconfig", plane.kubeconfig)
    rebind = koordui("rebind", "team-prod", "--data-dir", data)
    assert rebind.end() == 0
    assert rebind.cluster().items() >= {"uid": "", "mode": "observe", "held": 1}.items()


def versions(plane):
    kinds = [*CUSTOM_RESOURCES, "Node", "Pod", "ConfigMap", "Namespace"]
    listed = [item["metadata"] for kind in kinds for item in plane.client.list(kind)]
    listed += [
        item["metadata"] for item in plane.client.list("Lease") if item["metadata"]["namespace"] != "kube-system"
    ]
    return {item["uid"]: item["resourceVersion"] for item in listed}


def test_it_keeps_the_password_of_a_failed_start_writes_nothing_and_survives_being_killed(koordui, plane, tmp_path):
    before = versions(plane)
    revoked = plane.api_server.write_kubeconfig("revoked", "revoked")
    assert koordui("up", "--data-dir", tmp_path, "--kubeconfig", revoked).end() == 1

    arguments = "--data-dir", tmp_path, "--kubeconfig", plane.kubeconfig, "--listen", f"127.0.0.1:{free_ports()[0]}"
    first = koordui("up", *arguments, KOORDUI_LEASE_SECONDS="4").serving()
    assert first.password
    first.end(signal.SIGKILL)

    second = koordui("up", *arguments, KOORDUI_LEASE_SECONDS="4").serving().synced()
    assert second.cluster().items() >= {"name": "team-prod", "mode": "observe"}.items()
    assert second.end(signal.SIGTERM) == 0
    assert second.password is None
    assert versions(plane) == before
    assert not any(first.password.encode() in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
