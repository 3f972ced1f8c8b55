"""Each healthy card is in use, reserved, unschedulable or free."""

import json

from koordui.sandbox.resources import manifest
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from noderesources.engine.scheduling.node_info import RESERVATION_ALLOCATED
from tests import builders, people
from tests.noderesources.machines import add_gpus, add_node
from tests.people import API, PAGES


def on_cards(*minors):
    resources = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
    return {DEVICE_ALLOCATED: json.dumps({"gpu": [{"minor": minor, "resources": resources} for minor in minors]})}


def reserve(mirror, node, cards, annotations=None):
    status = {"phase": "Available", "nodeName": node, "allocatable": {"nvidia.com/gpu": str(cards)}}
    spec = {"owners": [{"labelSelector": {}}], "allocateOnce": False}
    mirror.create(manifest("Reservation", "kept", annotations=annotations or {}, spec=spec, status=status))


def split(mirror, api):
    mirror.settle()
    (model,) = api.get(f"{API}/gpu-models/").json()["results"]
    return [model[name] for name in ("healthy", "allocated", "reserved", "unschedulable", "free")]


def test_cordoned_nodes_and_reservations_have_no_free_cards(mirror, api, admin):
    for name in "ab":
        add_node(mirror, name)
        add_gpus(mirror, name, True, True, True, True, False)
    mirror.create(builders.pod("half", node="b", requests={"koordinator.sh/gpu": 50}))
    assert split(mirror, api) == [8, 0.5, 0, 0, 7.5]

    mirror.patch("Node", "b", {"spec": {"unschedulable": True}})
    reserve(mirror, "a", 3, on_cards(0, 1, 2))
    assert split(mirror, api) == [8, 0.5, 3, 3.5, 1]

    # The owner asks under another name than its Reservation does.
    annotations = on_cards(0) | {RESERVATION_ALLOCATED: '{"name": "kept"}'}
    mirror.create(builders.pod("owner", node="a", requests={"koordinator.sh/gpu": 100}, annotations=annotations))
    assert split(mirror, api) == [8, 1.5, 2, 3.5, 1]
    cards = api.get(f"{API}/gpus/").json()["results"][0]["cards"]
    assert [card["reservations"] for card in cards] == [[], ["kept"], ["kept"], [], []]
    assert "Reservation kept" in people.session(admin).get(f"{PAGES}/nodes/a/").text

    mirror.delete("Reservation", "kept")
    assert split(mirror, api) == [8, 1.5, 0, 3.5, 3]


def test_cards_of_another_vendor_count_without_a_device(mirror, api):
    add_node(mirror, "a", offers={"amd.com/gpu": 8})
    mirror.create(builders.pod("train", node="a", requests={"amd.com/gpu": 2}))
    assert split(mirror, api) == [8, 2, 0, 0, 6]


def test_pods_that_share_cards_by_different_names_add_up(mirror, api):
    add_node(mirror, "a", offers={"nvidia.com/gpu": 4})
    mirror.create(builders.pod("by-ratio", node="a", requests={"koordinator.sh/gpu-memory-ratio": 50}))
    by_core = {"koordinator.sh/gpu-core": 50, "koordinator.sh/gpu-memory-ratio": 25}
    mirror.create(builders.pod("by-core", node="a", requests=by_core))
    reserve(mirror, "a", 1)
    assert split(mirror, api) == [4, 1, 1, 0, 2]
