import ssl
import subprocess
import urllib.request

import psutil
import pytest

from koordui.cluster.connection import ApiError
from koordui.sandbox import programs
from koordui.sandbox.client import Client
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.resources import manifest


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane"), without=["Device"]) as plane:
        yield plane


def refusal(action, *arguments):
    with pytest.raises(ApiError) as caught:
        action(*arguments)
    return caught.value.status


def test_kubectl_sees_what_the_client_wrote(plane):
    plane.client.create(manifest("ElasticQuota", "team", "default", spec={"max": {"cpu": "4"}}))
    plane.client.patch("ElasticQuota", "team", {"spec": {"max": {"cpu": "6"}}}, "default")
    kubectl = [programs.find("kubectl"), "--kubeconfig", plane.kubeconfig, "--cache-dir", plane.folder / "cache"]
    assert subprocess.check_output([*kubectl, "get", "elasticquota/team", "-o=jsonpath={.spec.max.cpu}"]) == b"6"


def test_a_quota_with_a_bad_quantity_is_refused(plane):
    assert refusal(plane.client.create, manifest("ElasticQuota", "bad", "default", spec={"max": {"cpu": "1K"}})) == 422


def test_a_kind_that_was_left_out_is_not_served(plane):
    assert refusal(plane.client.list, "Device") == 404


def test_an_account_has_only_its_rules(plane):
    client = Client(plane.kubeconfig_for("reader", [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}]))
    assert refusal(client.list, "Pod") == 403
    assert client.list("Node") == []


def test_it_listens_on_loopback_alone(plane):
    for server in plane.etcd, plane.api_server:
        assert {connection.laddr.ip for connection in psutil.Process(server.child.process.pid).net_connections()} == {
            "127.0.0.1"
        }


def test_neither_server_answers_without_a_credential(plane):
    assert plane.folder.stat().st_mode & 0o077 == 0
    api_url = f"https://127.0.0.1:{plane.api_server.port}"
    for url, server, error in (
        (plane.etcd.url, plane.etcd, "SSL|EOF|reset|pipe|closed"),
        (api_url, plane.api_server, "401"),
    ):
        with pytest.raises(OSError, match=error):
            urllib.request.urlopen(f"{url}/version", context=ssl.create_default_context(cafile=server.certificate))


def test_a_restart_keeps_the_data_and_expires_old_watches(plane):
    first = plane.client.create(manifest("ConfigMap", "kept", "default"))
    plane.client.patch("ConfigMap", "kept", {"data": {"a": "b"}}, "default")
    plane.etcd.compact()
    plane.api_server.start()
    assert plane.client.get("ConfigMap", "kept", "default")["data"] == {"a": "b"}
    assert next(plane.client.watch("ConfigMap", first["metadata"]["resourceVersion"]))["object"]["code"] == 410
