import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from koordui.cluster.client import api_for
from koordui.cluster.connection import MERGE_PATCH, ApiError
from koordui.cluster.models import STALE_AFTER, Cluster
from koordui.core.problems import Invalid
from koordui.sandbox.certificates import self_signed
from koordui.sandbox.resources import manifest
from noderesources import tasks
from noderesources.engine.names import AMPLIFICATION_RATIO
from noderesources.engine.records import GPU_MODEL
from noderesources.models import Node, NodeWrite
from noderesources.reconcile import control_mode, writer
from tests.cluster.test_discovery import deployment
from tests.noderesources.machines import (
    BATCH_CPU,
    GPU,
    add_gpus,
    add_node,
    offered,
    report,
    set_mode,
    set_policy,
    versions,
)
from tests.stack import eventually

STATUS_WRITES = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes/status"]}


@pytest.fixture
def controlled(stack, kube, cluster):
    """Nodes a and b, which koordui has brought to their values."""
    set_policy(kube)
    add_node(kube, "a", {"pool": "x"}, {"example.com/dongle": 2})
    add_node(kube, "b")
    stack.settle()
    set_mode(cluster, "control")
    eventually(lambda: offered(kube, "a") == offered(kube, "b") == "12k")
    eventually(lambda: not NodeWrite.objects.filter(due__isnull=False).exists())
    return cluster


def run_writer(stack, cluster):
    """Whatever koordui would write now has been written once this returns."""
    stack.settle()
    tasks.sweep_node_writes()
    writer.write_due(cluster.pk)
    cluster.refresh_from_db()
    eventually(lambda: not writer.due_writes(cluster).exists())


def test_observe_mode_computes_and_writes_nothing(stack, kube, cluster):
    set_policy(kube)
    add_node(kube, "a")
    add_node(kube, "silent", metric=False)
    before = versions(kube)
    run_writer(stack, cluster)
    assert Node.objects.values_list("mid_cpu", "batch_cpu", "agrees").get(name="a") == (12, 57, False)
    assert versions(kube) == before
    assert list(versions(kube, "NodeMetric")) == ["a"]


def test_figures_reach_nodes_and_other_keys_stay(controlled, kube):
    assert offered(kube, "a", BATCH_CPU) == "57k"
    assert offered(kube, "a", "example.com/dongle") == "2"
    assert kube.get("Node", "a")["metadata"]["labels"]["pool"] == "x"
    assert not Node.objects.filter(agrees=False).exists()


def test_a_policy_reaches_its_nodes_however_small_and_leaves_the_rest(controlled, stack, kube):
    before = versions(kube)
    set_policy(kube, nodeConfigs=[{"nodeSelector": {"matchLabels": {"pool": "x"}}, "midUnallocatedPercent": 1}])
    eventually(lambda: offered(kube, "a") == "12970")
    run_writer(stack, controlled)
    assert versions(kube)["b"] == before["b"]


def test_a_small_drift_waits_for_the_time_threshold_and_a_large_one_does_not(controlled, stack, kube):
    kube.patch_status("NodeMetric", "a", report("12500m"))
    kube.patch_status("NodeMetric", "b", report("20"))
    run_writer(stack, controlled)
    eventually(lambda: offered(kube, "b") == "20k")
    assert offered(kube, "a") == "12k"

    set_policy(kube, updateTimeThresholdSeconds=3)
    eventually(lambda: offered(kube, "a") == "12500")
    kube.patch_status("NodeMetric", "a", report("12600m"))
    eventually(lambda: offered(kube, "a") == "12600")


def test_stale_metrics_withdraw_mid_and_batch_on_the_timer(controlled, stack, kube):
    kube.patch_status("NodeMetric", "a", report("30", age=15 * 60 - 6))
    eventually(lambda: offered(kube, "a") == "30k")
    eventually(lambda: offered(kube, "a") is None)
    assert offered(kube, "a", BATCH_CPU) is None
    assert offered(kube, "b") == "12k"


def test_gpus_and_ratios_come_and_go_and_allocatable_is_never_amplified(controlled, kube, stack):
    controlled.update(overrides={"NodeMutatingWebhook": True})
    add_gpus(kube, "a", True, True, False)
    set_policy(kube, "amplification", resourceAmplificationRatio={"cpu": 1.5})
    eventually(lambda: offered(kube, "a", GPU) == "200")
    eventually(lambda: kube.get("Node", "a")["metadata"]["annotations"].get(AMPLIFICATION_RATIO) == '{"cpu":1.50}')
    node = kube.get("Node", "a")
    assert (node["status"]["allocatable"]["cpu"], node["metadata"]["labels"][GPU_MODEL]) == ("98", "A100")

    kube.delete("Device", "a")
    set_policy(kube, "amplification", enable=False)
    eventually(lambda: offered(kube, "a", GPU) is None)
    eventually(lambda: AMPLIFICATION_RATIO not in kube.get("Node", "a")["metadata"]["annotations"])


def test_node_metrics_are_created_and_follow_the_policy(controlled, kube):
    add_node(kube, "new", metric=False)
    eventually(lambda: "new" in versions(kube, "NodeMetric"))
    assert kube.get("NodeMetric", "new")["metadata"]["ownerReferences"][0]["name"] == "new"
    set_policy(kube, metricReportIntervalSeconds=20)
    eventually(lambda: kube.get("NodeMetric", "new")["spec"]["metricCollectPolicy"]["reportIntervalSeconds"] == 20)


def test_numa_zones_get_their_batch(controlled, kube):
    def zone(name, **amounts):
        entries = [{"name": n, "capacity": q, "allocatable": q, "available": q} for n, q in amounts.items()]
        return {"name": name, "type": "Node", "resources": entries}

    def zones():
        found = kube.get("NodeResourceTopology", "a")["zones"]
        return [[(entry["name"].split("/")[-1], entry["available"]) for entry in z["resources"]] for z in found]

    halves = [zone("node-0", cpu="50", memory="64Gi"), zone("node-1", cpu="50"), zone("socket")]
    kube.create(manifest("NodeResourceTopology", "a", zones=halves))
    eventually(lambda: ("batch-cpu", "29k") in zones()[0])
    assert [name for name, _ in zones()[0]] == ["cpu", "batch-cpu", "batch-memory", "memory"]
    set_policy(kube, cpuReclaimThresholdPercent=80)
    eventually(lambda: [dict(z)["batch-cpu"] for z in zones()] == ["39k", "39k", "0"])
    assert [len(z) for z in zones()] == [4, 3, 2]


def test_a_patch_for_a_replaced_node_is_refused(controlled, stack, kube):
    controlled.update(frozen=True)
    set_policy(kube, midUnallocatedPercent=50)
    stack.settle()
    body = msgspec.Raw(NodeWrite.objects.get(name="a", target=NodeWrite.Target.NODE).body)
    kube.delete("Node", "a")
    add_node(kube, "a", metric=False)
    with pytest.raises(ApiError, match="uid"):
        api_for(controlled).write("PATCH", "/api/v1/nodes/a/status", body, MERGE_PATCH)
    assert offered(kube, "a") is None


def is_refused(kube, name):
    try:
        kube.patch_status("Node", name, {})
    except OSError:
        return True
    return False


def refuse_node(kube, name):
    validation = {"expression": f"object.metadata.name != '{name}'", "message": "Under repair."}
    spec = {"matchConstraints": {"resourceRules": [STATUS_WRITES]}, "validations": [validation]}
    kube.create(manifest("ValidatingAdmissionPolicy", "repair", spec=spec))
    binding = {"policyName": "repair", "validationActions": ["Deny"]}
    kube.create(manifest("ValidatingAdmissionPolicyBinding", "repair", spec=binding))
    eventually(lambda: is_refused(kube, name))


def test_a_refused_node_backs_off_holds_up_no_other_and_recovers(controlled, kube):
    refuse_node(kube, "a")
    set_policy(kube, midUnallocatedPercent=50)
    eventually(lambda: offered(kube, "b") == "60500")
    failed = eventually(lambda: NodeWrite.objects.exclude(error="").first())
    assert (failed.name, offered(kube, "a")) == ("a", "12k")
    assert "Under repair." in failed.error
    assert failed.attempts <= 2

    kube.delete("ValidatingAdmissionPolicyBinding")
    eventually(lambda: offered(kube, "a") == "60500")
    eventually(lambda: not NodeWrite.objects.exclude(error="").exists())


@pytest.fixture
def busy_webhook(controlled, kube, tmp_path):
    """Makes the API server answer koordui's first write with a 429. Gives the times of its writes."""
    times = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            ours = request["options"].get("fieldManager") == "koordui"
            times.extend([time.monotonic()] if ours else [])
            status = {"code": 429, "message": "Busy.", "details": {"retryAfterSeconds": 3}}
            review["response"] = {"uid": request["uid"], "allowed": ours and len(times) > 1, "status": status}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

    certificate, key = self_signed(tmp_path, "webhook")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        trust = base64.b64encode(certificate.read_bytes()).decode()
        hook = {
            "name": "busy.koordui.test",
            "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": trust},
            "rules": [STATUS_WRITES],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        kube.create(manifest("ValidatingWebhookConfiguration", "busy", webhooks=[hook]))
        eventually(lambda: is_refused(kube, "a"))
        yield times
        kube.delete("ValidatingWebhookConfiguration")
        server.shutdown()


def test_a_429_pauses_every_write_for_as_long_as_it_asks(busy_webhook, controlled, stack, kube, settings):
    stack.stop("control")
    set_policy(kube, midUnallocatedPercent=50)
    stack.settle()
    settings.NODE_WRITES_PER_SECOND = 1
    writer.write_due(controlled.pk)
    assert offered(kube, "a") == offered(kube, "b") == "60500"
    assert busy_webhook[1] - busy_webhook[0] >= 3


@pytest.mark.parametrize("guard", ["frozen", "held"])
def test_writes_wait_for_a_guard(controlled, stack, kube, guard):
    controlled.update(**{guard: True})
    set_policy(kube, midUnallocatedPercent=50)
    run_writer(stack, controlled)
    assert offered(kube, "a") == "12k"
    controlled.update(**{guard: False})
    eventually(lambda: offered(kube, "a") == "60500")


def test_nothing_is_written_from_a_stale_mirror(controlled, stack, kube):
    controlled.update(frozen=True)
    set_policy(kube, midUnallocatedPercent=50)
    stack.settle()
    with stack.paused("watcher"):
        controlled.refresh_from_db()
        controlled.update(frozen=False, seen=controlled.seen - STALE_AFTER)
        writer.write_due(controlled.pk)
        assert offered(kube, "a") == "12k"
    eventually(lambda: offered(kube, "a") == "60500")


def test_a_manager_stops_a_roll_out_and_nothing_is_withdrawn(controlled, stack, kube, settings):
    for index in range(30):
        add_node(kube, f"n{index}")
    eventually(lambda: Node.objects.filter(colocated=True).count() == 32)
    stack.stop("control")
    set_policy(kube, midUnallocatedPercent=50)
    stack.settle()
    settings.NODE_WRITES_PER_SECOND = 2
    rolling = threading.Thread(target=writer.write_due, args=(controlled.pk,))
    rolling.start()

    def mids():
        return [node["status"]["allocatable"].get("kubernetes.io/mid-cpu") for node in kube.list("Node")]

    eventually(lambda: "60500" in mids())
    kube.create(deployment("koord-manager"))
    rolling.join()
    run_writer(stack, controlled)
    assert set(mids()) == {"12k", "60500"}
    assert controlled.mode == "observe"
    assert [error.code for error in control_mode.preview(controlled, "control")[0].errors] == ["manager_present"]
    with pytest.raises(Invalid):
        set_mode(controlled, "control")


def test_control_is_refused_while_koordui_cannot_tell(cluster):
    cluster.manager = Cluster.KoordManager.UNKNOWN
    validation, preview = control_mode.preview(cluster, "control")
    assert ([error.code for error in validation.errors], preview) == (["manager_unknown"], None)


def test_turning_control_off_withdraws_mid_and_batch_even_after_a_crash(controlled, stack, kube):
    add_gpus(kube, "a", True)
    eventually(lambda: offered(kube, "a", GPU) == "100")
    _, preview = control_mode.preview(controlled, "observe")
    assert (preview.written, preview.presented()["before"]["kubernetes.io/mid-cpu"]) == (2, "24k")
    stack.stop("control", grace=0)
    set_mode(controlled, "observe")
    stack.start("control")
    eventually(lambda: offered(kube, "a") is offered(kube, "b", BATCH_CPU) is None)
    eventually(lambda: not NodeWrite.objects.exists())
    origin = kube.get("Node", "a")["metadata"]["annotations"]["node.koordinator.sh/originExtendedAllocatable"]
    assert (offered(kube, "a", GPU), json.loads(origin)["resources"][BATCH_CPU]) == ("100", "0")


def test_a_waiting_withdrawal_is_dropped_once_a_manager_is_there(controlled, stack, kube):
    controlled.update(frozen=True)
    set_mode(controlled, "observe")
    kube.create(deployment("koord-manager"))
    eventually(lambda: not NodeWrite.objects.exists())
    controlled.update(frozen=False)
    run_writer(stack, controlled)
    assert offered(kube, "a") == "12k"
