"""Resources, host ports, pinned cores, cards and load, the choice of a node, and preemption."""

import gc
import json
import weakref

import msgspec
import pytest

from koordui.core.nodes import RESERVATION
from koordui.core.pods import PREEMPTIBLE_LABEL
from koordui.core.quantity import UNIT
from koordui.core.resources import BATCH_CPU, parse_resources
from noderesources.engine.cpu_pinning import NODE_BIND_POLICY, RESOURCE_SPEC
from noderesources.engine.names import AMPLIFICATION_RATIO, RESOURCE_STATUS
from noderesources.engine.records import NodeMetric
from noderesources.engine.scheduling.devices import allocation_of
from noderesources.engine.scheduling.node_info import RESERVATION_ALLOCATED, NodeInfo
from noderesources.engine.scheduling.simulation import FreeRoom
from noderesources.engine.scheduling.snapshot import NUMA_POLICY
from tests.noderesources.scheduling.scene import (
    GPU,
    NOW,
    away,
    causes,
    cluster,
    device,
    holding,
    near,
    node,
    placed,
    pod,
    profiles,
    term,
)

PINNED = {"koordinator.sh/qosClass": "LSR", "koordinator.sh/priority-class": "koord-prod"}
SHARE = "koordinator.sh/gpu-memory-ratio"


def fragmented():
    """Three nodes of eight cards, with 3, 3 and 4 free."""
    used = {"a": 5, "b": 5, "c": 4}
    pods = [pod({GPU: count}, name=name, on=name, annotations=holding(*range(count))) for name, count in used.items()]
    return cluster([node(name, {GPU: 8}) for name in used], pods, devices=[device(name, 8) for name in used])


def test_free_cards_that_are_spread_over_nodes():
    simulation, replica = fragmented(), pod({GPU: 8})
    diagnosis = simulation.diagnose(replica)
    assert causes(simulation, replica) == {
        "resources": "No node has 8 cards of nvidia.com/gpu free. "
        "The cluster has 10 cards free, but the most on one node is 4 cards."
    }
    assert (diagnosis.never_fits, diagnosis.filters[0].resources) == (False, (GPU,))
    assert [(cards.node, cards.used.count(0)) for cards in diagnosis.cards] == [("c", 4), ("a", 3), ("b", 3)]
    assert simulation.free_room(replica, GPU) == FreeRoom(4 * UNIT, 10 * UNIT, 8 * UNIT)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ({GPU: 16}, "16 cards of nvidia.com/gpu, but the largest node has 8 cards"),
        ({"example.com/dongle": 1}, "1 example.com/dongle, but no node offers that resource"),
        ({"cpu": "16001m"}, "16 cores of cpu, but the largest node has slightly less"),
        ({"cpu": 12, GPU: 1}, "12 cores of cpu and 1 card of nvidia.com/gpu, but no single node has all of that"),
    ],
)
def test_a_pod_that_can_never_fit(requests, message):
    simulation = cluster([node("a", {GPU: 8}), node("b", {"cpu": 16})])
    assert causes(simulation, pod(requests)) == {"resources": f"The pod requests {message}, so it can never fit."}
    assert simulation.diagnose(pod(requests)).never_fits


def test_batch_resources_can_grow_up_to_the_size_of_the_node():
    simulation = cluster([node("a", {BATCH_CPU: 1000})])
    assert [simulation.diagnose(pod({BATCH_CPU: amount})).never_fits for amount in (4000, 9000)] == [False, True]
    assert placed(simulation, pod({"koordinator.sh/batch-cpu": 400})) == ["a", "a"]


@pytest.mark.parametrize(
    ("offers", "requests", "count"),
    [
        ({"pods": 3}, {}, 3),
        ({"ephemeral-storage": "10Gi"}, {"ephemeral-storage": "4Gi"}, 2),
        ({"cpu": "3m"}, {"cpu": "1100u"}, 1),
        ({"memory": 3}, {"memory": "1100m"}, 1),
    ],
)
def test_how_many_fit(offers, requests, count):
    assert len(placed(cluster([node("a", offers)]), pod(requests))) == count


def test_an_overcommitted_resource_stops_only_the_pods_that_request_it():
    simulation = cluster([node("a")], [pod({"cpu": 9}, name="old", on="a")])
    assert simulation.fits(pod({"memory": "1Gi", "cpu": 0}), "a")
    assert causes(simulation, pod({"cpu": 1})) == {
        "resources": "The pod requests 1 core of cpu, and no node has any free."
    }


def test_the_profile_can_ignore_only_extended_resources():
    under = profiles(NodeResourcesFit={"ignoredResources": ["cpu", "a.com/x"], "ignoredResourceGroups": ["b.com"]})
    simulation = cluster([node("a")], under=under)
    assert simulation.fits(pod({"a.com/x": 1, "b.com/y": 1}), "a")
    assert not simulation.fits(pod({"cpu": 9}), "a")


@pytest.mark.parametrize(("scheduler", "count"), [("koord-scheduler", 5), ("default-scheduler", 8)])
def test_only_koord_scheduler_subtracts_what_the_node_reserves(scheduler, count):
    simulation = cluster([node("a", annotations={RESERVATION: '{"resources": {"cpu": "3"}}'})])
    assert len(placed(simulation, pod({"cpu": 1}, schedulerName=scheduler))) == count


@pytest.mark.parametrize(
    ("spec", "fits"),
    [
        ({"ports": [{"containerPort": 80}]}, True),
        ({"ports": [{"containerPort": 80}], "hostNetwork": True}, False),
        ({"ports": [{"hostPort": 80, "protocol": "UDP"}]}, True),
        ({"ports": [{"hostPort": 80, "hostIP": "10.0.0.2"}]}, True),
        ({"ports": [{"hostPort": 80, "hostIP": "10.0.0.1"}]}, False),
        ({"initContainers": [{"ports": [{"hostPort": 80}]}]}, True),
        ({"initContainers": [{"ports": [{"hostPort": 80}], "restartPolicy": "Always"}]}, False),
    ],
)
def test_host_ports(spec, fits):
    simulation = cluster([node("a")], [pod(name="old", on="a", ports=[{"hostPort": 80, "hostIP": "10.0.0.1"}])])
    assert simulation.fits(pod(**spec), "a") == fits


def test_replicas_with_a_host_port_take_a_node_each():
    simulation, replica = cluster([node("a"), node("b")]), pod(ports=[{"hostPort": 80}])
    assert placed(simulation, replica) == ["a", "b"]
    assert causes(simulation, replica) == {"ports": "The host port 80/TCP is already taken on 2 nodes."}


@pytest.mark.parametrize(("labels", "count"), [({}, 4), (PINNED, 2)])
def test_pinned_cores_are_amplified(labels, count):
    amplified = node("a", {"cpu": 16}, annotations={AMPLIFICATION_RATIO: '{"cpu": 2}'})
    old = pod({"cpu": 4}, name="old", on="a", annotations={RESOURCE_STATUS: '{"cpuset": "0-3"}'})
    simulation, replica = cluster([amplified], [old]), pod({"cpu": 2}, labels=labels)
    assert len(placed(simulation, replica)) == count
    assert "amplified" in causes(simulation, replica)["resources"]


def test_pinning_needs_whole_cores_and_a_readable_annotation():
    simulation = cluster([node("a"), node("b", labels={NODE_BIND_POLICY: "FullPCPUsOnly"})])
    assert simulation.feasible_nodes(pod({"cpu": 1.5})) == ["a"]
    assert "but it requests 1500m of cpu" in causes(simulation, pod({"cpu": 1.5}, labels=PINNED))["resources"]
    assert RESOURCE_SPEC in causes(simulation, pod({"cpu": 1}, annotations={RESOURCE_SPEC: "{"}))["resources"]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"nodeSelector": {"plain": "yes"}, "volumes": [{"emptyDir": {}}]}, []),
        ({}, ["numa"]),
        ({"nodeSelector": {"plain": "yes"}, "labels": PINNED}, ["numa"]),
        ({"schedulerName": "default-scheduler", "volumes": [{"persistentVolumeClaim": {}}]}, ["volumes"]),
        ({"schedulerName": "default-scheduler", "resourceClaims": [{"name": "gpu"}]}, ["dra"]),
    ],
)
def test_what_is_unchecked(spec, expected):
    simulation = cluster([node("a", labels={"plain": "yes"}), node("b", labels={NUMA_POLICY: "SingleNUMANode"})])
    assert simulation.unchecked(pod({"cpu": 2}, **spec)) == expected


def test_replicas_get_different_cards():
    simulation, replica = fragmented(), pod({GPU: 2})
    assignments = [simulation.place(replica) for _ in range(4)]
    cards = {(each.node, share.minor) for each in assignments for share in allocation_of(each.annotations).shares}
    assert len(cards) == 8
    assert simulation.place(replica) is None


def test_a_share_must_fit_on_one_card():
    simulation, replica = cluster([node("a", {SHARE: 200})], devices=[device("a", 2)]), pod({SHARE: 60})
    assert placed(simulation, replica) == ["a", "a"]
    assert list(causes(simulation, replica)) == ["devices"]
    assert simulation.diagnose(replica).cards[0].used == (60, 60)


def test_a_share_larger_than_any_card_can_never_fit():
    memory = "koordinator.sh/gpu-memory"
    simulation = cluster([node("a", {memory: "160Gi"})], devices=[device("a", 2)])
    assert simulation.diagnose(pod({memory: "100Gi"})).never_fits


@pytest.mark.parametrize("devices", [[], [device("a", 4)]])
def test_the_cards_of_pods_without_an_allocation_are_shown_as_used(devices):
    simulation = cluster([node("a", {GPU: 4})], [pod({GPU: 3}, name="old", on="a")], devices=devices)
    assert simulation.diagnose(pod({GPU: 2})).cards[0].used == (100, 100, 100, 0)


def test_placed_pods_raise_the_load_and_evictions_do_not_lower_it():
    metric = NodeMetric("a", updated=NOW, node_usage=parse_resources({"cpu": 3, "memory": "1Gi"}))
    old = pod({"cpu": 1}, name="old", on="a")
    simulation, replica = cluster([node("a")], [old], metrics={"a": metric}), pod({"cpu": 1})
    assert placed(simulation, replica) == ["a"]
    simulation.evict(old)
    assert causes(simulation, replica) == {
        "load": "With this pod, the estimated cpu usage of 1 node would be above the threshold of 65%."
    }


def test_the_choice_of_a_node():
    nodes = [node("busy"), node("idle"), node("soft", taints=["x=y:PreferNoSchedule"])]
    pods = [pod({"cpu": 4, "memory": "16Gi"}, name="old", on="busy")]
    preference = {
        "weight": 1,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["busy"]}]},
    }
    prefers = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}
    packing = profiles({"score": {}}, NodeResourcesFit={"scoringStrategy": {"type": "MostAllocated"}})
    request = {"cpu": 3, "memory": "12Gi"}
    assert placed(cluster(nodes, pods), pod(request)) == ["idle", "idle", "busy", "soft", "soft"]
    assert cluster(nodes, pods).place(pod(request, affinity=prefers)).node == "busy"
    assert cluster(nodes, pods, under=packing).place(pod(request)).node == "busy"
    assert cluster(nodes, pods).place(msgspec.structs.replace(pod(request), nominated_node="soft")).node == "soft"


def test_candidates_for_preemption():
    pods = [
        pod({"cpu": 8}, name="mid", on="a", priority=5),
        pod({"cpu": 8}, name="low", on="b", priority=1),
        pod({"cpu": 8}, name="protected", on="c", priority=0, labels={PREEMPTIBLE_LABEL: "false"}),
        pod({"cpu": 7}, name="equal", on="d", priority=9),
        pod({"cpu": 1}, name="small", on="d", priority=1),
    ]
    simulation, replica = cluster([node(name) for name in "abcd"], pods), pod({"cpu": 4}, priority=9)
    assert simulation.preemption_candidates(replica) == ["c", "b", "a"]
    assert simulation.snapshot.lowest_preemptible_priority == 1
    simulation.evict(pods[1])
    assert simulation.nomination_candidates(replica) == ["a", "b"]
    assert simulation.preemption_candidates(replica) == ["c", "a"]
    assert simulation.pods_on(["a", "b"]) == {"a": [pods[0]], "b": []}


def test_a_node_info_survives_being_stored():
    annotations = holding(0) | {RESERVATION_ALLOCATED: json.dumps({"name": "r", "uid": "u"})}
    old = pod(
        {GPU: 1, "memory": "30Gi"}, on="a", annotations=annotations, ports=[{"hostPort": 80}], affinity=away(term())
    )
    info = cluster([node("a", {GPU: 2})], [old], devices=[device("a", 2)]).snapshot.infos["a"]
    assert info.reserved_pods and info.anti_affinity and info.ports
    assert msgspec.json.decode(msgspec.json.encode(info), type=NodeInfo) == info


def test_no_eviction_brings_a_pod_near_another():
    simulation = cluster([node("a")], [pod({"cpu": 8}, name="old", on="a")])
    assert simulation.preemption_candidates(pod({"cpu": 1}, priority=1)) == ["a"]
    assert simulation.preemption_candidates(pod({"cpu": 1}, priority=1, affinity=near(term()))) == []


def test_a_snapshot_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        simulation, replica = fragmented(), pod({GPU: 2}, priority=1, affinity=away(term()))
        assert placed(simulation, replica) and causes(simulation, replica) and simulation.preemption_candidates(replica)
        parts = [
            weakref.ref(part) for part in (simulation.snapshot, simulation.snapshot.table, simulation.snapshot.index)
        ]
        del simulation
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()
