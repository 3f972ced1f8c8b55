import socket

from django.conf import settings

from koordui.operating.rbac import by_level
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from tests import people
from tests.builders import node, pod
from tests.operations import remote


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
    kept = {permission.resource for level in by_level().values() for permission in level} - new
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
