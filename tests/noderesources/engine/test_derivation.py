import json

import pytest
from msgspec import structs

from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import UNIT
from koordui.core.resources import BATCH_CPU, MID_CPU
from noderesources.engine.derivation import explain_node
from noderesources.engine.gpus import gpu_inventory
from noderesources.engine.inputs import build_inputs
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from tests.noderesources.engine.builders import (
    BUSY_METRIC,
    BUSY_PODS,
    NK,
    NOW,
    PLAIN,
    amplifying,
    busy,
    device,
    metric,
    node,
    pod,
    policies,
    topology,
)


def waterfall(resource, **settings):
    derivation = explain_node(busy(), policies(**settings), PLAIN, NOW)
    return next(w for w in derivation.waterfalls if w.resource.endswith(resource))


def holding(name, minor, core):
    allocation = {"gpu": [{"minor": minor, "resources": {"koordinator.sh/gpu-core": core}}]}
    return pod(name, {}, annotations={DEVICE_ALLOCATED: json.dumps(allocation)})


def test_batch_falls_from_capacity():
    assert [step.amount // UNIT for step in waterfall("batch-cpu").steps] == [100000, -40000, -3000, -24000, 33000]


@pytest.mark.parametrize(
    ("resource", "settings", "words"),
    [
        ("batch-cpu", {}, "Limited by the reclaim threshold of 60%"),
        ("batch-cpu", {"batchCPUThresholdPercent": 10}, "cap of 10%"),
        ("batch-cpu", {"cpuReclaimThresholdPercent": 5}, "already take more"),
        ("mid-cpu", {}, "Limited by koordlet's forecast"),
        ("mid-cpu", {"midCPUThresholdPercent": 5}, "cap of 5%"),
        ("mid-memory", {"midReclaimMode": "static"}, "Static"),
    ],
)
def test_what_limits_the_amount_is_named(resource, settings, words):
    assert words in waterfall(resource, **settings).binding


def test_pods_without_metrics_and_metrics_without_pods_are_listed():
    derivation = explain_node(busy(), policies(), PLAIN, NOW, BUSY_PODS, BUSY_METRIC)
    assert [*derivation.without_metrics, *derivation.without_pods] == ["ns/unmeasured", "ns/gone"]


def test_a_degraded_node_has_a_reason_and_no_waterfall():
    derivation = explain_node(busy(metric=metric(age=1000)), policies(), PLAIN, NOW)
    assert (derivation.waterfalls, derivation.result.reason) == ([], "Its metrics are more than 15 minutes old.")


def test_a_ratio_without_the_webhook_is_shown_to_do_nothing():
    stored = node(annotations={NK + "resource-amplification-ratio": '{"cpu":1.20}'})
    derivation = explain_node(busy(stored), policies(amplifying(cpu=1.5)), PLAIN, NOW)
    cpu = derivation.amplification[0]
    assert (cpu.configured, cpu.annotated, cpu.effective) == (1.5, 1.2, 1)
    assert "webhook is off" in derivation.notes[0]


@pytest.mark.parametrize(
    ("normalization", "amplification", "product"),
    [
        (1.5, 1.2, "Normalization 1.50 × amplification 1.20 = 1.80."),
        (1.15, 1.15, "Normalization 1.15 × amplification 1.15 = 1.3225, which Koordinator rounds to 1.32."),
        (1.499, 1.151, "Normalization 1.50 × amplification 1.151 = 1.7265, which Koordinator rounds to 1.73."),
        (1.5, None, "Normalization 1.50 × amplification 1.00 = 1.50."),
        (1, 1, ""),
        (1.5, 0.5, ""),
    ],
)
def test_the_cpu_ratio_is_written_out_as_a_product(normalization, amplification, product):
    under = policies(amplification and amplifying(cpu=amplification), {"enable": True, "defaultRatio": normalization})
    assert explain_node(busy(topology=topology(cpuModel="M")), under, PLAIN, NOW).cpu_ratio_explanation == product


def test_stale_metrics_cost_what_the_node_would_offer_if_they_were_fresh():
    stale = busy(node(offers={BATCH_CPU: "5k"}), metric=structs.replace(BUSY_METRIC, updated=NOW - 1000))
    costs = {cost.resource: cost for cost in explain_node(stale, policies(), PLAIN, NOW).stale_metrics_cost}
    fresh = explain_node(busy(), policies(), PLAIN, NOW)
    assert {name: cost.if_fresh for name, cost in costs.items()} == fresh.result.resources
    assert structs.astuple(costs[BATCH_CPU])[1:] == (33000 * UNIT, 5000 * UNIT, 20000 * UNIT)
    assert (costs[MID_CPU].offered, fresh.stale_metrics_cost) == (0, [])


@pytest.mark.parametrize("reported", [None, metric(age=1000, node_usage=None)])
def test_the_cost_of_stale_metrics_is_unknown_without_any_usage(reported):
    assert explain_node(busy(metric=reported), policies(), PLAIN, NOW).stale_metrics_cost == []


@pytest.mark.parametrize(
    ("version", "words"),
    [("v1.8", ""), ("v1.7.0", ""), ("v1.5", ""), ("main", ""), ("v1.4.1", "treats it as v1.5"), ("v1.9", "is newer")],
)
def test_only_a_release_that_koordui_does_not_know_is_said_to_be_approximate(version, words):
    config = KoordinatorConfig(version=version)
    notes = explain_node(busy(), policies(release=config.manager), config, NOW).notes
    assert [words in note and "only approximate" in note for note in notes] == [True] * bool(words)


def test_each_card_sums_what_pods_hold_of_it():
    cards = device(True, True)
    offers = {"koordinator.sh/gpu": 200, "koordinator.sh/gpu-core": 200, "koordinator.sh/gpu-memory": "160Gi"}
    pods = [holding("a", 1, 30), holding("b", 1, 50), pod("broken", {}, annotations={DEVICE_ALLOCATED: "{"})]
    inventory = gpu_inventory(build_inputs(node(offers=offers), device=cards), cards, NEWEST_RELEASE, pods)
    assert [(card.allocated_core // UNIT, list(card.pods)) for card in inventory.cards] == [
        (0, []),
        (80, ["ns/a", "ns/b"]),
    ]
    assert inventory.disagreements == []


def test_disagreements_between_node_device_and_pods_are_found():
    cards = device(True, False, labels={NK + "gpu-model": "A100"})
    inputs = build_inputs(node(offers={"koordinator.sh/gpu": 200, "nvidia.com/gpu": 2}), device=cards)
    inventory = gpu_inventory(
        inputs, cards, NEWEST_RELEASE, [holding("a", 0, 150), holding("b", 1, 100), holding("c", 7, 100)]
    )
    assert {problem.code for problem in inventory.disagreements} == {
        "gpu_resource_differs",
        "gpu_count_differs",
        "gpu_label_differs",
        "gpu_overallocated",
        "gpu_unhealthy_in_use",
        "gpu_missing",
    }
