import json
import sys

import pytest

from koordui.core.pods import POD, QUOTA_LABEL
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.cache import ClusterCache
from koordui.sandbox.demo.evictions import Revoker
from koordui.sandbox.demo.fill import fill
from koordui.sandbox.demo.informer import key_of
from koordui.sandbox.demo.layout import Layout
from koordui.sandbox.demo.nodes import GPU_TAINT, metric_status, node
from koordui.sandbox.demo.pods import pending_pod
from koordui.sandbox.demo.simulator import amplification_patch
from koordui.sandbox.demo.size import Size
from koordui.sandbox.processes import Program
from koordui.sandbox.resources import manifest
from noderesources.engine.names import AMPLIFICATION_RATIO, RAW_ALLOCATABLE
from quotas.engine.evictions import is_eviction, preemptor_in
from tests import builders
from tests.koordinator.configuration import scheduler_config_map
from tests.stack import eventually

RAW = '{"cpu":"100","memory":"8Gi"}'


def patch_for(cpu, annotations):
    metadata = {"resourceVersion": "1", "annotations": annotations}
    patch = amplification_patch({"metadata": metadata, "status": {"allocatable": {"cpu": cpu, "memory": "8Gi"}}})
    return patch and (patch["status"]["allocatable"]["cpu"], patch["metadata"]["annotations"][RAW_ALLOCATABLE])


def test_a_first_ratio_saves_the_raw_values_and_rounds_as_the_webhook_does():
    assert patch_for("100", {AMPLIFICATION_RATIO: '{"cpu":1.15}'}) == ("114999m", RAW)


def test_a_new_ratio_multiplies_the_raw_values_and_not_the_stored_ones():
    assert patch_for("150", {AMPLIFICATION_RATIO: '{"cpu":2.00}', RAW_ALLOCATABLE: RAW}) == ("200", RAW)


def test_dropping_the_ratio_restores_allocatable():
    assert patch_for("150", {RAW_ALLOCATABLE: RAW}) == ("100", None)


def test_a_settled_node_is_left_alone():
    assert patch_for("150", {AMPLIFICATION_RATIO: '{"cpu":1.50}', RAW_ALLOCATABLE: RAW}) is None
    assert patch_for("100", {}) is None


def test_a_malformed_ratio_changes_nothing():
    assert patch_for("100", {AMPLIFICATION_RATIO: "twice"}) is None


def test_usage_moves_with_time():
    machine = Layout(Size()).machines[0]
    assert metric_status(machine, 0)["nodeMetric"] != metric_status(machine, 60)["nodeMetric"]


def test_only_a_change_that_could_start_a_pod_wakes_the_scheduler():
    layout, cache = Layout(Size()), ClusterCache()
    machine, pod = layout.machines[0], pending_pod(layout.pending[0])

    def wakes(item):
        cache.changed.clear()
        cache.store(item["kind"], item["metadata"]["name"], item)
        return cache.changed.is_set()

    def offering(resource, amount):
        item = node(machine, 0)
        item["status"]["allocatable"][resource] = amount
        return item

    told = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "No room."}]}
    assert wakes(pod)
    assert wakes(node(machine, 0))
    assert not wakes(node(machine, 60))
    assert not wakes(pod | {"status": told})
    assert not wakes(manifest("NodeMetric", machine.name, status=metric_status(machine, 0)))
    assert not wakes(offering("kubernetes.io/batch-cpu", "9000"))
    assert wakes(offering("cpu", "90"))


def test_revoking_waits_until_the_overuse_has_lasted():
    cache, revoker = ClusterCache(), Revoker()
    for item in (
        scheduler_config_map(ElasticQuota={"monitorAllQuotas": True, "delayEvictTime": "60s"}),
        builders.node("n1", allocatable=8),
        builders.quota("team", max=4),
        builders.pod("low", quota="team", requests=3, node="n1", priority=1),
        builders.pod("high", quota="team", requests=3, node="n1", priority=2),
    ):
        cache.store(item["kind"], key_of(item), item)
    chosen = [[pod.name for pod in revoker.victims(cache.start_inputs(now))] for now in (100, 159, 160, 161)]
    assert chosen == [[], [], ["low"], []]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """A client for a generated cluster with a running simulator. The tests share it."""
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        fill(plane.client, Size(nodes=10, pods=80))
        size = '{"nodes": 10, "pods": 80}'
        with Program("simulator", [sys.executable, "-m", "koordui.sandbox.demo.simulator", plane.kubeconfig, size]):
            yield plane.client


def job(name, namespace, count, requests, labels=None, **spec):
    container = {"name": "main", "image": "images.example/main", "resources": {"limits": requests}}
    pod = {"schedulerName": "koord-scheduler", "restartPolicy": "Never", "containers": [container], **spec}
    template = {"metadata": {"labels": labels or {}}, "spec": pod}
    return manifest("Job", name, namespace, spec={"parallelism": count, "template": template})


def pods_of(client, name):
    return client.list("Pod", labelSelector=f"job-name={name}")


def first_deleted(client, version):
    return next(POD.read(event["object"]) for event in client.watch("Pod", version) if event["type"] == "DELETED")


def phases(client, name):
    return sorted(pod["status"]["phase"] for pod in pods_of(client, name))


def test_the_running_simulator_follows_the_ratio_annotation(simulated):
    status = {"allocatable": {"cpu": "100", "memory": "8Gi"}}
    simulated.create(manifest("Node", "n1", spec={"unschedulable": True}, status=status))
    for ratio, cpu in ('{"cpu":1.50}', "150"), ('{"cpu":2.00}', "200"), (None, "100"):
        simulated.patch("Node", "n1", {"metadata": {"annotations": {AMPLIFICATION_RATIO: ratio}}})
        eventually(lambda cpu=cpu: simulated.get("Node", "n1")["status"]["allocatable"]["cpu"] == cpu)


def test_a_raised_max_starts_the_pod_that_waited_for_it(simulated):
    def status():
        return simulated.get("Pod", "ci-runners-build-0", "ci-runners")["status"]

    eventually(lambda: "Insufficient quotas, quotaName: ci-runners" in str(status()))
    simulated.patch("ElasticQuota", "ci-runners", {"spec": {"max": {"cpu": "200"}}}, "ci-runners")
    eventually(lambda: status()["phase"] == "Running")


def test_a_job_gets_as_many_running_pods_as_there_are_free_cards_and_takes_them_away(simulated):
    tolerations, selector = [GPU_TAINT | {"operator": "Exists"}], {"pool": "gpu-h100"}
    requests = {"cpu": "1", "nvidia.com/gpu": "2"}
    simulated.create(job("train", "default", 3, requests, tolerations=tolerations, nodeSelector=selector))
    eventually(lambda: phases(simulated, "train") == ["Pending", "Running", "Running"])
    eventually(lambda: "Insufficient nvidia.com/gpu" in str(pods_of(simulated, "train")))
    running = [pod for pod in pods_of(simulated, "train") if pod["status"]["phase"] == "Running"]
    held = [json.loads(pod["metadata"]["annotations"]["scheduling.koordinator.sh/device-allocated"]) for pod in running]
    assert sorted(card["minor"] for cards in held for card in cards["gpu"]) == [4, 5, 6, 7]

    simulated.patch("Job", "train", {"spec": {"parallelism": 1}}, "default")
    eventually(lambda: phases(simulated, "train") == ["Running"])
    simulated.request("DELETE", "/apis/batch/v1/namespaces/default/jobs/train?propagationPolicy=Background")
    eventually(lambda: not pods_of(simulated, "train"))


def test_a_job_of_higher_priority_preempts(simulated):
    allocatable = {"cpu": "4", "memory": "8Gi", "pods": "10"}
    simulated.create(manifest("Node", "small", labels={"size": "small"}, status={"allocatable": allocatable}))
    version = next(simulated.pages("Pod"))["metadata"]["resourceVersion"]
    for name, priority in ("low", "koord-free"), ("high", "koord-prod"):
        spec = {"priorityClassName": priority, "nodeSelector": {"size": "small"}}
        simulated.create(job(name, "default", 1, {"cpu": "3"}, **spec))
        eventually(lambda name=name: phases(simulated, name) == ["Running"])
    eventually(lambda: phases(simulated, "low") == ["Pending"])
    victim = first_deleted(simulated, version)
    assert is_eviction(None, victim)
    assert preemptor_in(victim.disruption) == POD.read(pods_of(simulated, "high")[0]).key


def test_a_jobs_pods_are_rewritten_as_the_webhook_would(simulated):
    simulated.create(job("etl", "nightly-etl", 1, {"cpu": "2"}))
    eventually(lambda: pods_of(simulated, "etl"))
    [pod] = pods_of(simulated, "etl")
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"kubernetes.io/batch-cpu": "2k"}
    assert (pod["spec"]["priorityClassName"], pod["metadata"]["labels"]["koordinator.sh/qosClass"]) == (
        "koord-batch",
        "BE",
    )


def test_a_job_that_the_webhook_refuses_gets_an_event_and_no_pods(simulated):
    simulated.create(job("misplaced", "vision", 1, {"cpu": "1"}, {QUOTA_LABEL: "perception"}))

    def events():
        return simulated.request("GET", "/api/v1/namespaces/vision/events")["items"]

    eventually(events)
    [event] = events()
    assert (event["reason"], event["involvedObject"]["name"]) == ("FailedCreate", "misplaced")
    assert "perception" in event["message"]
    assert pods_of(simulated, "misplaced") == []


def test_a_pod_that_is_deleted_gracefully_ends(simulated):
    selector = {"fieldSelector": "spec.nodeName=general-01"}
    metadata = simulated.list("Pod", "kube-system", **selector)[0]["metadata"]
    simulated.request("DELETE", f"/api/v1/namespaces/kube-system/pods/{metadata['name']}")
    eventually(lambda: not simulated.list("Pod", "kube-system", **selector))
