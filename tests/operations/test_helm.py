"""The chart's output on the real API server, and a real koordui under its service account."""

import contextlib
import json
import re
import socket
import sqlite3
import subprocess
from itertools import product
from pathlib import Path

import pytest
import urllib3
import yaml
from django.conf import settings

from koordui.accounts import tokens
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.operating.rbac import Permission, by_level, by_switch
from koordui.sandbox import programs
from koordui.sandbox.processes import free_ports
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, RESOURCES, definition, manifest
from tests import people
from tests.builders import quota
from tests.noderesources.machines import add_node, offered
from tests.operations import remote
from tests.stack import eventually

CHART = Path(__file__).parents[2] / "deploy/helm/koordui"
NEEDED = {"image.repository": "registry.example/koordui", "secretName": "koordui"}


def template(*arguments, **values):
    options = [*arguments] + [f"--set={name}={value}" for name, value in values.items()]
    command = [programs.find("helm"), "template", "koordui", CHART, "--namespace", "console", *options]
    return subprocess.run(command, capture_output=True, text=True)


def kubectl(plane, text, *arguments):
    command = [programs.find("kubectl"), "--kubeconfig", plane.kubeconfig, "--cache-dir", plane.folder / "kubectl"]
    return subprocess.check_output([*command, *arguments], input=text, text=True)


def apply(plane, manifests, *options):
    """Any warning fails it, such as that of a pod which the restricted profile would refuse."""
    plane.client.ensure(manifest("Namespace", "console", labels={"pod-security.kubernetes.io/warn": "restricted"}))
    return kubectl(plane, manifests, "--warnings-as-errors", "apply", "-f", "-", *options)


def install(plane, access):
    output = template(**NEEDED, access=access, url="https://ops.example/koordui", **{"ingress.enabled": "true"})
    apply(plane, output.stdout)


def granted(role):
    for rule in role["rules"]:
        yield from (Permission(verb, "", url) for verb, url in product(rule["verbs"], rule.get("nonResourceURLs", ())))
        for verb, group, resource, name in product(
            rule["verbs"], rule.get("apiGroups", ()), rule.get("resources", ()), rule.get("resourceNames", [""])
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


@pytest.mark.parametrize("switch", by_switch())
def test_a_switch_is_off_by_default_and_grants_exactly_what_koordui_asks_for(switch):
    def permissions(*arguments):
        objects = filter(None, yaml.safe_load_all(template(*arguments, **NEEDED).stdout))
        return {permission for item in objects if "rules" in item for permission in granted(item)}

    default = permissions()
    assert permissions(f"--set={switch}=true") == default | set(by_switch()[switch]) != default
    assert permissions(f"--set-string={switch}=false") == default


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image.repository": "koordui"}, "Set secretName"),
        (NEEDED | {"access": "admin"}, "access must be"),
        (NEEDED | {"ingress.enabled": "true"}, "The Ingress needs url"),
        (NEEDED | {"serviceMonitor.enabled": "true"}, "Set serviceMonitor.tokenSecretName"),
    ],
)
def test_a_missing_or_wrong_value_is_named(values, cause):
    assert cause in template(**values).stderr


def test_the_manuals_values_reach_every_container_and_the_api_server_accepts_them(stack, kube, tmp_path):
    values = re.findall(r"```yaml\n(# values.yaml.*?)```", (CHART.parents[2] / "docs/deployment.md").read_text(), re.S)
    (tmp_path / "values.yaml").write_text("".join(values))
    given = {"image.repository": "koordui", "url": "https://ops.example", "ingress.enabled": "true"}
    given |= {"extraEnv[0].name": "KOORDUI_TRUSTED_PROXIES", "extraEnv[0].valueFrom.configMapKeyRef.name": "proxies"}
    given |= {"extraEnv[0].valueFrom.configMapKeyRef.key": "count", "podSecurityContext.fsGroup": 2000}
    output = template("--values", tmp_path / "values.yaml", **given)
    assert not output.stderr
    monitors = definition("PodGroup")
    monitors["metadata"] = {"name": "servicemonitors.monitoring.coreos.com"}
    names = {"kind": "ServiceMonitor", "plural": "servicemonitors"}
    monitors["spec"] |= {"group": "monitoring.coreos.com", "names": names}
    monitors["spec"]["versions"][0]["name"] = "v1"
    kube.ensure(monitors)
    try:
        kubectl(stack.plane, "", "wait", "--for=condition=Established", f"crd/{monitors['metadata']['name']}")
        accepted = json.loads(
            apply(stack.plane, output.stdout, "--server-side", "--force-conflicts", "--dry-run=server", "-ojson")
        )
    finally:
        kube.delete("CustomResourceDefinition", monitors["metadata"]["name"])
    objects = grouped((item["kind"], item) for item in accepted["items"])

    assert len(objects["Deployment"]) == 6
    for deployment in objects["Deployment"]:
        pod = deployment["spec"]["template"]["spec"]
        assert pod["securityContext"].keys() == {"runAsNonRoot", "seccompProfile", "fsGroup"}
        for container in pod["initContainers"] + pod["containers"]:
            mounted = {mount["name"] for mount in container["volumeMounts"]}
            assert mounted == {volume["name"] for volume in pod["volumes"]} == {"tmp", "secrets", "ca", "kubeconfig"}
            variables = {variable["name"]: variable for variable in container["env"]}
            assert variables["DATABASE_URL_FILE"]["value"] == "/etc/koordui/secrets/database-url"
            assert "valueFrom" in variables["KOORDUI_TRUSTED_PROXIES"]
    [ingress], [service], [monitor] = objects["Ingress"], objects["Service"], objects["ServiceMonitor"]
    body_size = ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-body-size"]
    assert body_size == f"{settings.DATA_UPLOAD_MAX_MEMORY_SIZE // 2**20}m"
    assert service["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    [endpoint] = monitor["spec"]["endpoints"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert endpoint["authorization"]["credentials"] == {"name": "koordui-metrics", "key": "token"}


def test_values_that_an_upgrade_reuses_need_none_of_the_newer_keys():
    newer = ["service", "serviceMonitor", "podSecurityContext", "extraEnv", "extraEnvFrom", "extraVolumes"]
    assert template(**NEEDED, **dict.fromkeys(newer, "null")).stdout == template(**NEEDED).stdout != ""


def test_the_web_pod_answers_probes_by_its_address_in_both_families_and_nothing_else(stack, koordui, admin, tmp_path):
    objects = yaml.safe_load_all(template(**NEEDED, url="https://ops.example/koordui").stdout)
    [web] = [item for item in objects if item and item["metadata"]["name"] == "koordui-web"]
    [container] = web["spec"]["template"]["spec"]["containers"]
    [port] = free_ports()
    arguments = [argument.replace("8000", str(port)) for argument in container["command"][1:]]
    environment = {variable["name"]: variable["value"] for variable in container["env"]} | {
        "DATABASE_URL": settings.ENVIRONMENT["DATABASE_URL"] or f"sqlite:///{settings.SCRATCH}/koordui.sqlite3",
        "REDIS_URL": stack.redis.url,
        "KOORDUI_SECRET_KEY": "key",
    }
    server = koordui(*arguments, "--data-dir", tmp_path, **environment)
    bearer = {"Authorization": f"Bearer {tokens.issue(admin, 'prometheus', read_only=True)}"}

    def status(address, path, **headers):
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"http://{address}:{port}{path}", headers=headers, retries=False).status

    eventually(lambda: status("127.0.0.1", "/healthz"), timeout=120)
    for address in ["127.0.0.1", "[::1]"] if socket.has_dualstack_ipv6() else ["127.0.0.1"]:
        for host in "10.1.2.3:8000", "[fd00::3]:8000", "koordui.console.svc":
            assert status(address, "/healthz", Host=host) == status(address, "/metrics", Host=host, **bearer) == 200
            assert status(address, "/metrics", Host=host) == 401
            assert status(address, "/api/v1/clusters/", Host=host, **bearer, **{"X-Forwarded-Proto": "https"}) == 400
    assert status("127.0.0.1", "/healthz", Host="elsewhere.example") == 400
    assert status("127.0.0.1", "/koordui/metrics", Host="ops.example", **bearer) == 301
    server.end(15)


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
