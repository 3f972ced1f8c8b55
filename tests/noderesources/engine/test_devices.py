import json
import random

import msgspec
import pytest
from msgspec.structs import replace

from koordui.core.scheduler_profiles import SCHEDULER, DeviceShareArgs, ResourceWeight, ScoringStrategy, read_profiles
from noderesources.engine.records import DEVICE, GPU_MODEL, GPU_PARTITIONS, GPU_VENDOR, PARTITION_POLICY
from noderesources.engine.scheduling.device_requests import (
    ALLOCATE_HINT,
    ISOLATION_PROVIDER,
    JOINT_ALLOCATE,
    PARTITION_SPEC,
    describe,
    device_request,
)
from noderesources.engine.scheduling.devices import (
    DEVICE_ALLOCATED,
    NodeDevices,
    allocate,
    allocation_of,
    can_allocate,
    device_score,
    node_devices,
)
from tests.noderesources.engine.builders import node, pod

PROFILE = read_profiles(None)[SCHEDULER]
GIB = 2**30
NAMES = {
    "cards": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "gpu": "koordinator.sh/gpu",
    "core": "koordinator.sh/gpu-core",
    "memory": "koordinator.sh/gpu-memory",
    "ratio": "koordinator.sh/gpu-memory-ratio",
    "shared": "koordinator.sh/gpu.shared",
    "rdma": "koordinator.sh/rdma",
    "npu": "huawei.com/npu-core",
    "npu_cpu": "huawei.com/npu-cpu",
}
HONOR = {GPU_MODEL: "H100", PARTITION_POLICY: "Honor"}


def quantities(**amounts):
    return {NAMES[name]: amount for name, amount in amounts.items()}


def asking(annotations=None, labels=None, **amounts):
    texts = {key: json.dumps(value) for key, value in (annotations or {}).items()}
    return device_request(pod("new", quantities(**amounts), annotations=texts, labels=labels or {}))


def holder(minor, percent):
    share = {"minor": minor, "resources": quantities(core=percent, ratio=percent, memory=80 * GIB * percent // 100)}
    return pod(f"holder-{minor}", {}, annotations={DEVICE_ALLOCATED: json.dumps({"gpu": [share]})})


def cards(*percents, labels=None, topology=False, rdma=0, **metadata):
    """Cards of 80 GiB with this much allocated. None is an unhealthy one. With a topology, pairs share a switch."""
    entries = [
        {
            "type": "gpu",
            "minor": minor,
            "health": percent is not None,
            "resources": quantities(core=100, ratio=100, memory="80Gi"),
            "topology": {"nodeID": minor // 4, "pcieID": f"pci{minor // 2}"} if topology else None,
        }
        for minor, percent in enumerate(percents)
    ]
    entries += [{"type": "rdma", "minor": n, "health": True, "resources": quantities(rdma=100)} for n in range(rdma)]
    device = DEVICE.read({"metadata": {"name": "n", **metadata}, "spec": {"devices": entries}})
    holders = [holder(minor, percent) for minor, percent in enumerate(percents) if percent]
    return node_devices(device, holders, node(labels=labels))


def minors(devices, request, profile=PROFILE, **options):
    allocation = allocate(devices, request, profile, **options)
    return None if allocation is None else [share.minor for share in allocation.shares]


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [
        ({"cards": 8}, "8 free GPU cards"),
        ({"amd": 1}, "a free GPU card"),
        ({"gpu": 200}, "2 free GPU cards"),
        ({"gpu": 30}, "a GPU card with 30% of its cores and 30% of its memory free"),
        ({"core": 50, "memory": "40Gi"}, "a GPU card with 50% of its cores and 40 GiB free"),
        ({"ratio": 200}, "2 GPU cards with 100% of their memory free"),
        ({"shared": 2, "core": 60, "memory": "20Gi"}, "2 GPU cards with 30% of their cores and 10 GiB free"),
        ({"cards": 1, "rdma": 200}, "a free GPU card and 2 free RDMA cards"),
        ({"rdma": 1}, "one RDMA card with 1% free"),
    ],
)
def test_a_request_is_divided_among_its_cards(amounts, expected):
    request = asking(**amounts)
    assert (describe(request), request.error, request.unchecked) == (expected, "", ())


@pytest.mark.parametrize(
    ("amounts", "words"),
    [
        ({"core": 50}, "gpu-core alone"),
        ({"shared": 1}, "gpu.shared alone"),
        ({"cards": 1, "memory": "1Gi"}, "together"),
        ({"memory": "1Gi", "ratio": 10}, "together"),
        ({"gpu": 150}, "multiple of 100"),
        ({"core": 50, "ratio": 250}, "multiple of 100"),
        ({"cards": 1, "rdma": 101}, "multiple of 100"),
        ({"shared": 2, "ratio": 51}, "divide evenly"),
        ({"shared": 2, "core": 300, "ratio": 100}, "at most 100"),
        ({"shared": 2, "npu": 2, "npu_cpu": 2, "memory": "2Gi"}, "only one NPU card"),
    ],
)
def test_an_invalid_request_fits_nowhere(amounts, words):
    request = asking(**amounts)
    assert words in request.error
    for devices in (None, cards(0, 0, 0)):
        assert (allocate(devices, request, PROFILE), can_allocate(devices, request, PROFILE)) == (None, False)


@pytest.mark.parametrize("annotation", [ALLOCATE_HINT, JOINT_ALLOCATE, PARTITION_SPEC])
def test_a_malformed_annotation_is_named(annotation):
    assert annotation in asking({annotation: [1]}, cards=1).error


def test_a_pod_without_devices_has_no_request():
    assert device_request(pod("plain", {"cpu": 1, "nvidia.com/gpu": 0})) is None


def test_only_what_the_pod_depends_on_is_unchecked():
    joint, hint = {JOINT_ALLOCATE: {"deviceTypes": ["gpu", "rdma"]}}, {ALLOCATE_HINT: {"rdma": {"vfSelector": {}}}}
    assert asking(joint, cards=1, rdma=1).unchecked == asking(hint, cards=1, rdma=1).unchecked == ("rdma",)
    assert asking(joint | hint, cards=1).unchecked == ()
    assert asking({ALLOCATE_HINT: {"gpu": {"selector": {}}}}, cards=1).unchecked == ("device selectors",)
    assert asking(shared=1, npu=2, npu_cpu=1, memory="1Gi").unchecked == ("npu templates",)


def test_a_whole_card_must_be_healthy_and_untouched():
    devices = cards(0, 1, None, 100, 0)
    assert (devices.used_percent(), devices.free_cards) == ((0, 1, None, 100, 0), 2)
    assert (minors(devices, asking(cards=2)), minors(devices, asking(cards=3))) == ([0, 4], None)
    assert devices.emptied().used_percent() == (0, 0, None, 0, 0)


def test_a_share_cannot_span_cards():
    assert minors(cards(60, 60), asking(gpu=50)) is None
    assert minors(cards(60, 60), asking(shared=2, core=80, ratio=80)) == [0, 1]
    assert minors(cards(0, 100), asking(shared=2, core=20, ratio=20)) is None


def test_the_scoring_strategy_chooses_the_card_of_a_share():
    packing = DeviceShareArgs(ScoringStrategy("MostAllocated", (ResourceWeight(NAMES["ratio"]),)))
    assert minors(cards(50, 20, 80), asking(gpu=30)) == [1]
    assert minors(cards(50, 20, 80), asking(gpu=30), replace(PROFILE, device_share=packing)) == [0]


def test_the_emptier_node_scores_higher():
    scores = [device_score(devices, asking(cards=1), PROFILE) for devices in (cards(0, 0), cards(100, 0), None)]
    assert scores == [75, 25, 0]


def test_the_other_measure_of_memory_is_rounded_down():
    def allocated(**amounts):
        return json.loads(allocate(cards(0), asking(**amounts), PROFILE).annotation())["gpu"][0]["resources"]

    assert allocated(memory="30Gi") == quantities(ratio="37", memory="30Gi")
    assert allocated(core=10, ratio=25) == quantities(core="10", ratio="25", memory="20Gi")


def test_a_node_without_a_device_passes_until_a_pod_there_holds_a_card():
    unmarked = pod("old", quantities(cards=1), annotations={DEVICE_ALLOCATED: "{"})
    assert node_devices(None, [unmarked], node()) is None
    assert minors(None, asking(cards=8)) == []
    assert minors(node_devices(None, [holder(0, 100)], node()), asking(cards=1)) is None


def test_every_type_of_device_must_have_room():
    assert minors(cards(0, rdma=2), asking(cards=1, rdma=200)) == [0, 0, 1]
    assert minors(cards(0, rdma=1), asking(cards=1, rdma=200)) is None


def test_some_nodes_cannot_share_their_cards():
    unsupported = cards(0, labels={GPU_VENDOR: "huawei", GPU_MODEL: "Ascend-310P3-300I-DUO"})
    assert (minors(unsupported, asking(gpu=50)), minors(unsupported, asking(gpu=100))) == (None, [0])
    hami = {ISOLATION_PROVIDER: "HAMi-core"}
    request = asking(labels=hami, gpu=50)
    assert (minors(cards(0), request), minors(cards(0, labels=hami), request)) == (None, [0])


def test_the_topology_keeps_cards_together_and_fills_switches_that_are_in_use():
    devices = cards(0, 0, 0, 0, 0, 0, 0, 100, topology=True)
    assert [minors(devices, asking(cards=count)) for count in (1, 2, 3, 5)] == [[6], [4, 5], [4, 5, 6], [0, 1, 2, 3, 4]]
    assert minors(cards(0, 0, 30, 0, topology=True), asking(gpu=30)) == [3]


def test_a_required_scope_refuses_scattered_cards():
    def within(scope):
        return asking({ALLOCATE_HINT: {"gpu": {"requiredTopologyScope": scope}}}, cards=2)

    devices = cards(0, 100, 0, 100, topology=True)
    assert (minors(devices, within("PCIe")), minors(devices, within("NUMANode"))) == (None, [0, 2])
    assert minors(cards(0, 0), within("Node")) is None
    assert describe(within("PCIe")) == "2 free GPU cards on one PCIe switch"


def test_hopper_nodes_prefer_partitions_and_can_insist_on_them():
    assert minors(cards(0, 0, 0, 0, 0, 0, 100, 0, labels={GPU_MODEL: "H100"}), asking(cards=2)) == [4, 5]
    scattered = (0, 100, 0, 100, 0, 100, 100, 100)
    assert minors(cards(*scattered, labels={GPU_MODEL: "H100"}), asking(cards=2)) == [0, 2]
    assert minors(cards(*scattered, labels={GPU_MODEL: "H100"}), asking({PARTITION_SPEC: {}}, cards=2)) is None
    assert minors(cards(*scattered, labels=HONOR), asking(cards=2)) is None
    assert minors(cards(*[0] * 8, labels=HONOR), asking(cards=3)) is None
    assert minors(cards(*scattered, labels=HONOR), asking(gpu=50)) == [0]


def test_a_devices_own_partition_table_is_used():
    fast = {"minors": [0, 3], "allocationScore": 2, "ringBusBandwidth": "400Gi"}
    table = {GPU_PARTITIONS: json.dumps({"2": [fast, {"minors": [1, 2], "allocationScore": 1}]})}
    assert minors(cards(0, 0, 0, 0, annotations=table), asking(cards=2)) == [1, 2]
    wide = asking({PARTITION_SPEC: {"ringBusBandwidth": "200Gi"}}, cards=2)
    assert minors(cards(0, 0, 0, 0, annotations=table), wide) == [0, 3]
    restricted = asking({PARTITION_SPEC: {"allocatePolicy": "Restricted"}}, cards=2)
    assert minors(cards(0, 100, 0, 0, annotations=table), restricted) is None


def test_a_pod_prefers_its_reservations_cards_and_a_restricted_one_allows_no_others():
    reserved, devices = allocation_of(holder(1, 50).annotations), cards(0, 0)
    assert minors(devices, asking(gpu=60), reserved=reserved) == [1]
    assert minors(devices, asking(gpu=60), reserved=reserved, restricted=True) is None
    taken = allocate(devices, asking(gpu=20), PROFILE, reserved, restricted=True)
    assert reserved.without(taken) == allocation_of(holder(1, 30).annotations)
    assert not reserved.without(reserved)


def random_request(chance):
    count, percent = chance.choice([1, 1, 2, 3, 4]), chance.choice([10, 25, 33, 50, 100])
    annotations = chance.choice(
        [{}, {}, {PARTITION_SPEC: {}}, {ALLOCATE_HINT: {"gpu": {"requiredTopologyScope": "PCIe"}}}]
    )
    choices = [
        {"cards": count},
        {"gpu": percent},
        {"core": percent, "memory": f"{chance.randint(1, 60)}Gi"},
        {"shared": count, "core": count * percent, "ratio": count * percent},
        {"gpu": percent, "rdma": percent},
    ]
    return asking(annotations, **chance.choice(choices))


@pytest.mark.parametrize("seed", range(20))
def test_allocations_never_exceed_a_card_and_can_be_undone(seed):
    chance = random.Random(seed)
    percents = [chance.choice([0, 0, 0, 30, 100, None]) for _ in range(8)]
    labels = chance.choice([{}, {GPU_MODEL: "H100"}, HONOR])
    devices, placed = cards(*percents, labels=labels, topology=chance.random() < 0.5, rdma=2), 0
    for _ in range(40):
        request = random_request(chance)
        allocation = allocate(devices, request, PROFILE)
        assert can_allocate(devices, request, PROFILE) == (allocation is not None)
        if allocation is None:
            continue
        assert len({(share.type, share.minor) for share in allocation.shares}) == sum(c.count for c in request.cards)
        assert allocation_of({DEVICE_ALLOCATED: allocation.annotation()}) == allocation
        assert devices.plus(allocation).minus(allocation) == devices
        devices, placed = devices.plus(allocation), placed + 1
        assert all(used <= size for card in devices.cards for used, size in zip(card.used, card.total, strict=True))
    stored = msgspec.json.decode(msgspec.json.encode(devices), type=NodeDevices)
    assert placed
    assert (stored, hash(stored)) == (devices, hash(devices))
