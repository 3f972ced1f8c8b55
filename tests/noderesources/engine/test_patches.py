from msgspec import structs

from koordui.core.resources import BATCH_CPU, GPU, MID_CPU
from noderesources.engine.calculation import calculate_node
from noderesources.engine.names import AMPLIFICATION_RATIO, COLOCATED_RESOURCES, ORIGIN
from noderesources.engine.patches import NodeDrift, find_drift, node_metric_spec, withdrawal_patch
from tests.noderesources.engine.builders import (
    NK,
    NOW,
    PLAIN,
    WEBHOOK,
    amplifying,
    busy,
    device,
    due_patch,
    metric,
    node,
    patched,
    policies,
)


def patch_for(inputs, under, last_written=None, config=PLAIN):
    return due_patch(inputs, calculate_node(inputs, under, config, NOW), under, NOW, last_written)


def differing(inputs, under, config=PLAIN):
    return find_drift(inputs, calculate_node(inputs, under, config, NOW), under)


def written(under=None):
    return patched(node(), patch_for(busy(), under or policies()))


def test_a_patch_has_only_what_changed_in_capacity_and_allocatable():
    patch = patch_for(busy(written()), policies(cpuReclaimThresholdPercent=70), NOW)
    origin = '{"resources":{"kubernetes.io/batch-cpu":"43k","kubernetes.io/batch-memory":"45311904973"}}'
    assert patch == {
        "metadata": {"annotations": {ORIGIN: origin}},
        "status": {"capacity": {BATCH_CPU: "43k"}, "allocatable": {BATCH_CPU: "43k"}},
    }


def test_a_small_difference_waits_for_the_time_threshold_unless_forced():
    inputs, under = busy(written()), policies(cpuReclaimThresholdPercent=61)
    assert differing(inputs, under) == []
    assert [patch_for(inputs, under, last) is not None for last in (NOW - 299, NOW - 301, None)] == [False, True, True]


def test_a_large_difference_is_named():
    assert differing(busy(written()), policies(cpuReclaimThresholdPercent=70)) == [NodeDrift(BATCH_CPU, "33k", "43k")]


def test_a_node_disagrees_until_the_webhook_has_amplified_it():
    under = policies(amplifying(cpu=2))
    assert differing(busy(written(under)), under, WEBHOOK) == [NodeDrift("cpu", "98", "196")]


def test_stale_metrics_withdraw_with_explicit_nulls():
    patch = patch_for(busy(written(), metric=metric(age=1000)), policies(), NOW)
    assert patch["status"] == {
        "capacity": dict.fromkeys(COLOCATED_RESOURCES),
        "allocatable": dict.fromkeys(COLOCATED_RESOURCES),
    }


def test_amplified_cpu_and_memory_are_never_written():
    patch = patch_for(busy(), policies(amplifying(cpu=1.5, memory=1.2)), config=WEBHOOK)
    assert patch["metadata"]["annotations"][AMPLIFICATION_RATIO] == '{"cpu":1.50,"memory":1.20}'
    assert patch["status"]["allocatable"].keys() == set(COLOCATED_RESOURCES)


def test_a_value_missing_from_capacity_is_restored():
    stored = structs.replace(written(), capacity=node().capacity)
    assert patch_for(busy(stored), policies(), NOW)["status"]["capacity"].keys() == set(COLOCATED_RESOURCES)


def test_gpus_come_with_their_labels_and_go_with_their_device():
    patch = patch_for(busy(written(), device=device(True, labels={NK + "gpu-model": "A100"})), policies(), NOW)
    assert patch["metadata"] == {"labels": {NK + "gpu-model": "A100"}}
    assert patch_for(busy(patched(written(), patch)), policies(), NOW)["status"]["capacity"][GPU] is None


def test_withdrawal_leaves_gpus_alone():
    stored = node(offers={MID_CPU: "1k", GPU: 100})
    patch = withdrawal_patch(stored)
    after = patched(stored, patch)
    assert stored.capacity.keys() - after.capacity.keys() == {MID_CPU}
    assert stored.allocatable.keys() - after.allocatable.keys() == {MID_CPU}


def test_a_node_metric_gets_the_policy_unless_colocation_is_off():
    specs = [node_metric_spec(node(), policies(enable=on, metricReportIntervalSeconds=5)) for on in (True, False)]
    assert [spec["metricCollectPolicy"]["reportIntervalSeconds"] for spec in specs] == [5, 60]
