"""The chart's output on the real API server, and a real koordui under its service account."""

import contextlib
import json
import sqlite3
import subprocess
from itertools import product
from pathlib import Path

import pytest
import yaml

from koordui.cluster.models import Cluster
from koordui.operating.rbac import Permission, by_level
from koordui.sandbox import programs
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, RESOURCES, manifest
from tests import people
from tests.builders import quota
from tests.noderesources.machines import add_node, offered
from tests.operations import remote
from tests.stack import eventually

CHART = Path(__file__).parents[2] / "deploy/helm/koordui"
NEEDED = {"image.repository": "registry.example/koordui", "secretName": "koordui"}


def template(**values):
    options = [f"--set={name}={value}" for name, value in values.items()]
    command = [programs.find("helm"), "template", "koordui", CHART, "--namespace", "console", *options]
    return subprocess.run(command, capture_output=True, text=True)


def install(plane, access):
    """Any warning fails it, such as that of a pod which the restricted profile would refuse."""
    plane.client.ensure(manifest("Namespace", "console", labels={"pod-security.kubernetes.io/warn": "restricted"}))
    output = template(**NEEDED, access=access, url="https://ops.example/koordui", **{"ingress.enabled": "true"})
    command = [programs.find("kubectl"), "--kubeconfig", plane.kubeconfig, "--cache-dir", plane.folder / "kubectl"]
    subprocess.run([*command, "--warnings-as-errors", "apply", "-f", "-"], input=output.stdout, text=True, check=True)


def granted(role):
    for rule in role["rules"]:
        for verb, group, resource, name in product(
            rule["verbs"], rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""])
        ):
            resource, _, subresource = resource.partition("/")
            yield Permission(verb, group, resource, subresource, role["metadata"].get("namespace", ""), name)


def test_each_level_grants_no_more_than_koordui_asks_for():
    needed = set()
    for level, added in by_level(Cluster()).items():
        needed.update(added)
        objects = list(filter(None, yaml.safe_load_all(template(**NEEDED, access=level).stdout)))
        assert {permission for item in objects if "rules" in item for permission in granted(item)} <= needed
        assert "Secret" not in {item["kind"] for item in objects}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image.repository": "koordui"}, "Set secretName"),
        (NEEDED | {"access": "admin"}, "access must be"),
        (NEEDED | {"ingress.enabled": "true"}, "The Ingress needs url"),
    ],
)
def test_a_missing_or_wrong_value_is_named(values, cause):
    assert cause in template(**values).stderr


def test_each_level_is_enough_and_what_it_lacks_is_reported(stack, kube, koordui, finished, tmp_path):
    kube.create(quota("team", min=1, max=10))
    add_node(kube, "a")
    add_node(kube, "silent", metric=False)
    zones = [
        {
            "name": "node-0",
            "type": "Node",
            "resources": [{"name": "cpu", "capacity": "98", "allocatable": "98", "available": "98"}],
        }
    ]
    kube.create(manifest("NodeResourceTopology", "a", topologyPolicies=["None"], zones=zones))
    install(stack.plane, "read-only")
    token = kube.request("POST", RESOURCES["ServiceAccount"].path("console", "koordui/token"), {})["status"]["token"]
    arguments = "--data-dir", tmp_path, "--kubeconfig", stack.plane.api_server.write_kubeconfig("chart", token)
    server = koordui("up", *arguments).serving().synced()
    send = remote.client(server.url + people.API, finished("token", "admin", "--data-dir", tmp_path).strip())

    def raise_to(level):
        assert f"FAIL  {level} access" in finished("doctor", "--access", level, *arguments, status=1)
        install(stack.plane, level)
        assert f"ok    {level} access" in finished("doctor", "--access", level, *arguments)

    def write_errors():
        with contextlib.closing(sqlite3.connect(tmp_path / "koordui.sqlite3")) as database:
            return " ".join(error for (error,) in database.execute("SELECT error FROM noderesources_nodewrite"))

    assert "ok    read-only access" in finished("doctor", *arguments)
    assert send("GET", "/quotas/team/").json()["max"] == {"cpu": "10"}
    assert server.cluster()["manager"] == "absent"
    held = {"holderIdentity": "m", "renewTime": "2999-01-01T00:00:00.000000Z", "leaseDurationSeconds": 15}
    kube.create(manifest("Lease", "koordinator-manager", "default", spec=held))
    eventually(lambda: server.cluster()["manager"] == "present")
    kube.delete("Lease", "koordinator-manager", "default")
    refused = send("PATCH", "/quotas/team/", {"min": {"cpu": 2}})
    assert refused.status == 400
    assert "Grant koordui's account get on elasticquotas, or raise `access`" in refused.json()["detail"]

    raise_to("editing")
    assert send("PATCH", "/quotas/team/", {"min": {"cpu": 2}}).status == 200
    assert send("POST", "/quotas/", {"name": "brief", "namespace": "default", "max": {"cpu": 1}}).status == 201
    assert send("DELETE", "/quotas/brief/").status == 204
    for percent in 50, 60:
        policy = {"enable": True, "cpuReclaimThresholdPercent": percent}
        assert send("PUT", "/node-policies/colocation/?confirm=true", policy).status in (200, 201)
    stored = kube.get("ConfigMap", "slo-controller-config", KOORDINATOR_NAMESPACE)["data"]["colocation-config"]
    assert json.loads(stored) == policy
    assert send("PATCH", "/?confirm=true", {"mode": "control"}).status == 200
    eventually(lambda: "Grant koordui's account patch on nodes/status" in write_errors())

    raise_to("control")
    eventually(lambda: offered(kube, "a") == "12k", timeout=90)
    eventually(lambda: len(kube.list("NodeMetric")) == 2, timeout=90)
    eventually(lambda: "batch-cpu" in str(kube.get("NodeResourceTopology", "a")["zones"]), timeout=90)
    eventually(lambda: not write_errors().strip(), timeout=90)
    assert server.end(15) == 0
