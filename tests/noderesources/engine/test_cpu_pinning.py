import json

import pytest

from koordui.core.nodes import count_cpus
from noderesources.engine.cpu_pinning import NODE_BIND_POLICY, RESOURCE_SPEC, RESOURCE_STATUS, format_pinned_pods
from noderesources.engine.derivation import explain_node
from noderesources.engine.inputs import QOS_LABEL, build_inputs
from tests.noderesources.engine.builders import NOW, PLAIN, WEBHOOK, amplifying, node, pod, policies


def lsr(name="p", cpu=2, **fields):
    return pod(name, {"cpu": cpu}, **({"labels": {QOS_LABEL: "LSR"}, "scheduler": "koord-scheduler"} | fields))


def derived(*pods, ratio=1.5, config=WEBHOOK, labels=None):
    return explain_node(build_inputs(node(labels=labels), pods), policies(amplifying(cpu=ratio)), config, NOW, pods)


@pytest.mark.parametrize("config", [WEBHOOK, PLAIN])
def test_pinned_cores_count_at_the_ratio_of_the_annotation(config):
    assert format_pinned_pods(derived(lsr(), config=config).pinned) == {"ns/p": {"cpu": "2", "amplified": "3"}}
    assert derived(lsr(), ratio=1, config=config).pinned == []


def test_the_recorded_cpuset_decides():
    recorded = pod("p", {"cpu": 1}, annotations={RESOURCE_STATUS: '{"cpuset": "0-2,8"}'})
    assert format_pinned_pods(derived(recorded).pinned) == {"ns/p": {"cpu": "4", "amplified": "6"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": {}, "qos": "Guaranteed"},
        {"priority": 7500},
        {"cpu": "1500m"},
        {"scheduler": "default-scheduler"},
        {"phase": "Succeeded"},
        {"annotations": {RESOURCE_SPEC: json.dumps({"preferredCPUBindPolicy": "ConstrainedBurst"})}},
        {"annotations": {RESOURCE_STATUS: '{"numaNodeResources": [{"node": 0}]}'}},
        {"annotations": {RESOURCE_STATUS: '{"cpuset": "many"}'}},
    ],
)
def test_pods_that_the_scheduler_does_not_pin(fields):
    assert derived(lsr(**fields)).pinned == []


def test_a_node_can_have_every_pod_pinned():
    assert [entry.pod for entry in derived(lsr(labels={}), labels={NODE_BIND_POLICY: "FullPCPUsOnly"}).pinned] == [
        "ns/p"
    ]


def test_one_note_sums_up_many_pods():
    note = derived(*map(lsr, "edcba")).notes[-1]
    assert note.startswith("The pods ns/a, ns/b, ns/c and 2 more have 10 cores pinned.")
    assert note.endswith("takes 15 cores of the node's 147 cores.")


@pytest.mark.parametrize(("text", "count"), [("0-3,2-5,4", 6), ("7,0-9", 10), ("5-3,4", 1), ("1,1,3", 2)])
def test_a_cpu_that_is_listed_twice_counts_once(text, count):
    assert count_cpus(text) == count
