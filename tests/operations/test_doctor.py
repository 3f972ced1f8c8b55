import socket

from django.conf import settings

from koordui.cluster.models import Cluster
from koordui.cluster.watches import WATCHED_RESOURCES
from koordui.operating.rbac import by_level
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from tests import installations, people
from tests.builders import node, pod
from tests.operations import remote
from tests.stack import eventually


def test_a_sound_installation_passes_and_its_koordinator_is_described(stack, kube, finished):
    labels = {"koord-app": "koord-manager"}
    container = {"name": "m", "image": "koord-manager:v1.7.0", "args": ["--feature-gates=EnableQuotaAdmission=true"]}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    kube.create(manifest("Deployment", "koord-manager", KOORDINATOR_NAMESPACE, labels, spec=spec))
    own = {name: settings.ENVIRONMENT[name] for name in ("DATABASE_URL", "REDIS_URL", "KOORDUI_KUBECONFIG")}
    output = finished("doctor", "--access", "control", "--data-dir", settings.SCRATCH, **own)
    for expected in (
        "ok    database",
        "ok    Redis",
        "ok    control access",
        "ok    reclaim access",
        "ok    CRD ElasticQuota:",
        "ok    Koordinator: v1.7.0",
        "EnableQuotaAdmission=true",
        "koord-manager is installed",
    ):
        assert expected in output


def test_each_fault_gets_a_remedy_and_nothing_is_created(finished, tmp_path):
    with ControlPlane(tmp_path / "plane", without=["ElasticQuota", "Device"]) as plane, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"://user:s3cret@127.0.0.1:{closed.getsockname()[1]}/0"
        arguments = "doctor", "--data-dir", tmp_path / "data", "--kubeconfig"
        rules = [{"apiGroups": [""], "resources": ["namespaces", "nodes"], "verbs": ["*"]}]
        broken = {"DATABASE_URL": f"postgres{nowhere}", "REDIS_URL": f"redis{nowhere}"}
        output = finished(*arguments, plane.kubeconfig_for("narrow", rules), status=1, **broken)
        revoked = finished(*arguments, plane.api_server.write_kubeconfig("revoked", "revoked"), status=1)
    for expected in (
        "Check DATABASE_URL",
        "Check REDIS_URL",
        "FAIL  read-only access",
        "list, watch on pods\n",
        "note  editing access",
        "note  reclaim access: Grant koordui's account these permissions, or set reclaim=true in the Helm chart",
        "FAIL  CRD ElasticQuota: The cluster has no CRD",
        "note  CRD Device",
        "cannot tell whether it runs",
        "4 of the checks failed",
    ):
        assert expected in output
    assert "s3cret" not in output
    assert "refused the credential. Renew it" in revoked
    assert not (tmp_path / "data").exists()


def test_an_account_from_before_the_start_engine_gets_a_note_and_keeps_working(stack, koordui, finished, tmp_path):
    new = {"podgroups", "reservations", "clustercolocationprofiles", "priorityclasses"}
    kept = {permission.resource for level in by_level(Cluster()).values() for permission in level} - new
    rules = [{"apiGroups": ["*"], "resources": [*kept, "nodes/status"], "verbs": ["*"]}]
    arguments = "--data-dir", tmp_path, "--kubeconfig", stack.plane.kubeconfig_for("upgraded", rules)
    output = finished("doctor", "--access", "control", *arguments)
    assert "note  read-only access" in output
    assert all(f"list, watch on {resource}." in output for resource in new)
    assert "ok    CRD PodGroup" in output

    stack.plane.client.create(node("n1", allocatable=4))
    server = koordui("up", *arguments).serving().synced()
    send = remote.client(server.url + people.API, finished("token", "admin", "--data-dir", tmp_path).strip())
    start = send("POST", "/admission/", {"pod": pod("new", requests=1)}).json()["start"]
    assert start["pods"] == 1
    assert {"Reservations", "ClusterColocationProfiles"} <= set(start["unchecked"])


def test_on_ack_doctor_and_the_start_name_the_grant_and_never_advise_control_mode(
    stack, kube, koordui, finished, tmp_path
):
    kube.create(installations.ack_manager())
    kinds = {"apiGroups": ["*"], "verbs": ["get", "list", "watch"]}
    others = {resource.kind.plural for resource in WATCHED_RESOURCES.values()} - {"configmaps"}
    usual = {"resources": ["configmaps"], "resourceNames": ["slo-controller-config"]}
    rules = [kinds | {"resources": sorted(others)}, kinds | usual]
    arguments = "--data-dir", tmp_path, "--kubeconfig", stack.plane.kubeconfig_for("ack", rules)

    output = finished("doctor", *arguments, status=1)
    for expected in (
        "list, watch on configmaps named ack-slo-config in namespace kube-system",
        "koordinatorNamespace=kube-system and policyConfigMap=ack-slo-config",
        "koord-manager is installed (Deployment kube-system/ack-koord-manager)",
        "Alibaba's own build",
    ):
        assert expected in output
    assert "control mode" not in output
    assert "configmaps named ack-slo-config in namespace kube-system" in finished("up", *arguments, status=1)

    # The manager appears while koordui runs.
    kube.delete("Deployment", "ack-koord-manager", "kube-system")
    server = koordui("up", *arguments).serving().synced()
    send = remote.client(server.url + people.API, finished("token", "admin", "--data-dir", tmp_path).strip())
    assert "list and watch on configmaps named koord-scheduler-config" in str(send("GET", "/findings/").json())
    kube.create(installations.ack_manager())
    eventually(lambda: "named ack-slo-config" in server.cluster()["error"])
    for path in ("/node-policies/", "/node-policies/colocation/"):
        refused = send("GET", path)
        assert (refused.status, "grant koordui's account" in refused.json()["detail"]) == (409, True)
    assert "ack-koord-manager" in send("PATCH", "/?confirm=true", {"mode": "control"}).json()["detail"]

    kube.patch("ClusterRole", "ack", {"rules": [*rules, kinds | {"resources": ["configmaps"]}]})
    eventually(lambda: server.cluster()["synced"], timeout=60)
    assert send("GET", "/node-policies/colocation/").json() == {}
