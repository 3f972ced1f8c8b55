import json

import pytest
from msgspec import structs

from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.resources import format_resources
from noderesources.engine.calculation import calculate_node
from noderesources.engine.inputs import build_inputs, priority_class
from noderesources.engine.policies import read_policies
from noderesources.engine.records import DEVICE, NODE_METRIC
from noderesources.engine.zones import RESOURCE_STATUS, build_zone_inputs, zone_batch
from tests.noderesources.engine.builders import (
    NK,
    NOW,
    PLAIN,
    WEBHOOK,
    amounts,
    amplifying,
    busy,
    device,
    metric,
    next_pass,
    node,
    offered,
    pod,
    policies,
    topology,
)

NORMALIZED = {"enable": True, "defaultRatio": 1.2}


@pytest.mark.parametrize(
    ("policy", "cpu", "memory"),
    [("usage", "33k", "45311904973"), ("maxUsageRequest", "25k", "38869454029"), ("request", "33k", "37795712205")],
)
def test_batch_under_each_policy(policy, cpu, memory):
    resources = offered(busy(), policies(cpuCalculatePolicy=policy, memoryCalculatePolicy=policy))
    assert (resources["batch-cpu"], resources["batch-memory"]) == (cpu, memory)


def test_mid_adds_the_unallocated_share():
    resources = offered(busy(), policies(midUnallocatedPercent=57))
    assert (resources["mid-cpu"], resources["mid-memory"]) == ("49050", "59700045414")


def test_static_mid_rounds_as_floats_do():
    assert offered(busy(), policies(midReclaimMode="static", midStaticCPUReservedPercent=29))["mid-cpu"] == "28999"


def test_third_party_allocations_come_off_normalized_batch():
    taken = {"allocations": [{"priority": "koord-batch", "resources": {"kubernetes.io/batch-cpu": "3k"}}]}
    inputs = busy(node(annotations={NK + "thirdPartyAllocations": json.dumps(taken)}), topology=topology())
    assert offered(inputs, policies(normalization=NORMALIZED))["batch-cpu"] == "36600"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"priority": 7000}, "koord-mid"),
        ({"priority": 2_000_000_000, "qos": "BestEffort"}, "koord-batch"),
        ({"priority": 5000, "labels": {"koordinator.sh/priority-class": ""}}, "koord-prod"),
        ({"priority": 9000, "labels": {"koordinator.sh/priority-class": "koord-free"}}, "koord-free"),
    ],
)
def test_priority_class(fields, expected):
    assert priority_class(pod("p", {}, **fields)) == expected


def test_a_node_degrades_just_after_its_deadline():
    deadline = calculate_node(busy(), policies(), PLAIN, NOW).degrades_at
    assert deadline == NOW - 10 + 15 * 60
    assert calculate_node(busy(), policies(), PLAIN, deadline).state == "active"
    late = calculate_node(busy(), policies(), PLAIN, deadline + 0.001)
    assert (late.state, late.resources) == ("degraded", {})


def test_disabling_withdraws_mid_and_amplification_and_freezes_gpus():
    stored = node(offers={"kubernetes.io/mid-cpu": "1k", "koordinator.sh/gpu": 100})
    result = calculate_node(
        busy(stored, device=device(True, True)), policies(amplifying(cpu=2), enable=False), PLAIN, NOW
    )
    assert (format_resources(result.resources), result.amplification) == ({"koordinator.sh/gpu": "100"}, {})


@pytest.mark.parametrize(
    ("annotations", "report", "under"),
    [
        ({}, metric(), read_policies({"colocation-config": "{"}, NEWEST_RELEASE)),
        ({}, metric(node_usage=None), policies()),
        ({NK + "colocation-strategy": '{"midCPUThresholdPercent": -5}'}, metric(), policies()),
    ],
)
def test_a_node_that_cannot_be_calculated_keeps_what_it_has(annotations, report, under):
    inputs = busy(node(annotations=annotations, offers={"kubernetes.io/mid-cpu": "1k"}), metric=report)
    assert calculate_node(inputs, under, PLAIN, NOW).state == "untouched"
    assert offered(inputs, under) == {"mid-cpu": "1k"}


def test_only_healthy_cards_count():
    inputs = build_inputs(node(), device=device(True, False, True))
    expected = {"gpu": "200", "gpu-core": "200", "gpu-memory": "160Gi", "gpu.shared": "200"}
    assert offered(inputs, policies(), KoordinatorConfig(sync_gpu_shared_resource=True)) == expected


def test_another_vendor_gets_no_whole_gpu_resource():
    inputs = build_inputs(node(), device=device(True, labels={NK + "gpu-vendor": "huawei"}))
    assert offered(inputs, policies()).keys() == {"gpu-core", "gpu-memory"}


def test_rdma_counts_cards_whatever_they_report():
    cards = [{"type": "rdma", "health": True}, {"type": "rdma"}, {"type": "fpga", "health": True}]
    record = DEVICE.read({"metadata": {"name": "n"}, "spec": {"devices": cards}})
    assert offered(build_inputs(node(), device=record), policies()) == {"rdma": "100"}


def test_the_last_of_a_repeated_pod_metric_counts():
    entries = [{"namespace": "a", "name": "p", "podUsage": {"resources": {"cpu": cpu}}} for cpu in ("1", "2")]
    record = NODE_METRIC.read({"metadata": {"name": "n"}, "status": {"podsMetric": entries}})
    assert record.pods["a/p"].amounts == amounts(2, 0)


def test_the_webhook_amplifies_by_the_two_decimal_ratio():
    values = calculate_node(busy(), policies(amplifying(memory=1.151)), WEBHOOK, NOW).as_json()
    assert values["amplification"] == {"memory": 1.15}
    assert values["allocatable"] == {"cpu": "98", "memory": "153115584102400m"}


def test_normalization_reaches_amplification_only_on_a_later_pass():
    arguments = busy(topology=topology()), policies(amplifying(cpu=1.5), NORMALIZED), PLAIN, NOW
    assert (next_pass(*arguments).amplification, calculate_node(*arguments).amplification) == (
        {"cpu": 1.5},
        {"cpu": 1.8},
    )


def test_one_ratio_below_one_voids_them_all():
    result = calculate_node(busy(), policies(amplifying(cpu=2, memory=0.9)), PLAIN, NOW)
    assert (result.amplification, list(result.failures)) == ({}, ["amplification"])


def test_a_failed_normalization_leaves_its_ratio_but_does_not_scale_batch():
    inputs = busy(node(annotations={NK + "cpu-normalization-ratio": "1.25"}))
    under = policies(normalization=NORMALIZED)
    assert calculate_node(inputs, under, PLAIN, NOW).amplification == {"cpu": 1.25}
    assert offered(inputs, under)["batch-cpu"] == "33k"


def test_the_ratio_of_a_cpu_model_depends_on_its_features():
    document = NORMALIZED | {"ratioModel": {"M": {"baseRatio": 1.1, "turboEnabledRatio": 1.4}}}
    ratios = [
        calculate_node(
            busy(topology=topology(cpuModel="M", **flags)), policies(None, document), PLAIN, NOW
        ).normalization_text
        for flags in ({}, {"turboEnabled": True}, {"hyperThreadEnabled": True})
    ]
    assert ratios == ["1.10", "1.40", "1.20"]


def test_a_zone_bears_its_own_pods_and_a_part_of_the_others():
    bound = pod("bound", {"cpu": 10}, annotations={RESOURCE_STATUS: '{"numaNodeResources": [{"node": 1}]}'})
    records = [bound, pod("spread", {"cpu": 4})], metric(), topology([{"cpu": 50, "memory": "64Gi"}] * 2)
    inputs = build_inputs(node(), records[0], records[1], None, records[2])
    under = policies(cpuCalculatePolicy="maxUsageRequest", memoryReclaimThresholdPercent=50)
    result = calculate_node(inputs, under, PLAIN, NOW)
    zones = zone_batch(inputs, result, under, build_zone_inputs(inputs, *records, NEWEST_RELEASE))
    assert [list(format_resources(zone).values()) for zone in zones.values()] == [["26500", "30Gi"], ["16500", "30Gi"]]
    assert (
        zone_batch(
            inputs,
            structs.replace(result, state="degraded"),
            under,
            build_zone_inputs(inputs, *records, NEWEST_RELEASE),
        )
        == {}
    )
