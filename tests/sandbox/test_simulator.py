import sys

from koordui.sandbox.demo.layout import Layout
from koordui.sandbox.demo.nodes import metric_status
from koordui.sandbox.demo.simulator import amplification_patch
from koordui.sandbox.demo.size import Size
from koordui.sandbox.processes import Program
from koordui.sandbox.resources import manifest
from noderesources.engine.names import AMPLIFICATION_RATIO, RAW_ALLOCATABLE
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


def test_the_running_simulator_follows_the_ratio_annotation(stack, kube):
    kube.create(manifest("Node", "n1", status={"allocatable": {"cpu": "100", "memory": "8Gi"}}))
    command = [sys.executable, "-m", "koordui.sandbox.demo.simulator", stack.plane.kubeconfig, "{}"]
    with Program("simulator", command):
        for ratio, cpu in ('{"cpu":1.50}', "150"), ('{"cpu":2.00}', "200"), (None, "100"):
            kube.patch("Node", "n1", {"metadata": {"annotations": {AMPLIFICATION_RATIO: ratio}}})
            eventually(lambda cpu=cpu: kube.get("Node", "n1")["status"]["allocatable"]["cpu"] == cpu)
