import json

import msgspec
import pytest

from noderesources.engine.scheduling.devices import allocation_of
from noderesources.engine.scheduling.node_info import RESERVATION_ALLOCATED
from noderesources.engine.scheduling.reservations import (
    EXACT_MATCH,
    RESERVATION_AFFINITY,
    RESERVATION_IGNORED,
    RESERVATION_ORDER,
    ReservationRecord,
)
from tests.noderesources.scheduling.scene import (
    GPU,
    REQUIRED,
    away,
    causes,
    cluster,
    device,
    holding,
    node,
    placed,
    pod,
    reservation,
    term,
)

MINE = {"app": "mine"}


def reserved(*reservations, pods=()):
    return cluster([node("a")], pods, reservations=reservations)


def taken_from(assignment):
    return json.loads(assignment.annotations.get(RESERVATION_ALLOCATED, "{}")).get("name")


def requiring_reservation(cpu=1, **affinity):
    return pod({"cpu": cpu}, labels=MINE, annotations={RESERVATION_AFFINITY: json.dumps(affinity)})


def test_a_reservation_holds_room_and_is_named_as_the_cause():
    simulation, replica = reserved(reservation("r", "a", {"cpu": 6})), pod({"cpu": 1})
    assert placed(simulation, replica) == ["a", "a"]
    assert causes(simulation, replica) == {
        "resources": "The pod requests 1 core of cpu, and no node has any free.",
        "reserved": "The pod would fit on 1 node, but 1 Reservation holds the room there. "
        "A Reservation keeps its room for the pods that match its owners.",
    }
    assert list(causes(simulation, pod({"cpu": 7}))) == ["resources"]


@pytest.mark.parametrize("fields", [{"labels": {RESERVATION_IGNORED: "true"}}, {"schedulerName": "default-scheduler"}])
def test_pods_that_ignore_reservations(fields):
    assignment = reserved(reservation("r", "a", {"cpu": 8})).place(pod({"cpu": 8}, **fields))
    assert (assignment.node, assignment.annotations) == ("a", {})


@pytest.mark.parametrize(
    ("fields", "holds"),
    [
        ({"ttl": "2h"}, True),
        ({"ttl": "30m"}, False),
        ({"ttl": "2h", "expires": "2027-01-15T07:30:00Z"}, False),
        ({"ttl": "0s", "expires": "2027-01-15T07:30:00Z"}, True),
        ({"phase": "Succeeded"}, False),
    ],
)
def test_only_an_available_reservation_that_has_not_expired_holds_room(fields, holds):
    assert reserved(reservation("r", "a", {"cpu": 8}, **fields)).fits(pod({"cpu": 1}), "a") != holds


@pytest.mark.parametrize(
    ("owners", "matches"),
    [
        ([], False),
        ([{}], True),
        ([{"object": {"namespace": "apps", "name": "new"}}], True),
        ([{"object": {"namespace": "other"}}, {"controller": {"kind": "Job", "name": "train"}}], True),
        ([{"controller": {"kind": "StatefulSet", "name": "train"}}], False),
        ([{"controller": {"name": "train"}, "labelSelector": {"matchLabels": {"app": "other"}}}], False),
        ([{}, {"labelSelector": {"matchExpressions": [{"key": "app", "operator": "Like"}]}}], False),
    ],
)
def test_owners(owners, matches):
    replica = pod({"cpu": 1}, meta={"ownerReferences": [{"kind": "Job", "name": "train", "controller": True}]})
    assert reserved(reservation("r", "a", {"cpu": 8}, owners=owners)).fits(replica, "a") == matches


@pytest.mark.parametrize(("once", "left_for_others"), [(True, 7), (False, 2)])
def test_allocate_once_frees_the_rest(once, left_for_others):
    simulation, other = reserved(reservation("r", "a", {"cpu": 6}, allocateOnce=once)), pod({"cpu": 1})
    before = placed(simulation, other)
    assert taken_from(simulation.place(pod({"cpu": 1}, labels=MINE))) == "r"
    assert len(before + placed(simulation, other)) == left_for_others


def test_a_pod_in_a_reservation_is_not_counted_twice():
    old = pod({"cpu": 4}, name="old", on="a", labels=MINE, annotations={RESERVATION_ALLOCATED: '{"name": "r"}'})
    simulation = reserved(reservation("r", "a", {"cpu": 6}, allocateOnce=False), pods=[old])
    assert len(placed(simulation, pod({"cpu": 1}))) == 2
    assert len(placed(simulation, pod({"cpu": 1}, labels=MINE))) == 2
    simulation.evict(old)
    assert (simulation.fits(pod({"cpu": 4}, labels=MINE), "a"), simulation.fits(pod({"cpu": 1}), "a")) == (True, False)


@pytest.mark.parametrize(("policy", "fits"), [("", True), ("Aligned", True), ("Restricted", False)])
def test_a_restricted_reservation_must_hold_the_whole_request(policy, fits):
    simulation = reserved(reservation("r", "a", {"cpu": 4}, allocatePolicy=policy))
    assert simulation.fits(pod({"cpu": 5}, labels=MINE), "a") == fits


def test_a_pod_uses_only_one_reservation():
    simulation = reserved(reservation("r1", "a", {"cpu": 4}), reservation("r2", "a", {"cpu": 4}))
    assert list(causes(simulation, pod({"cpu": 5}, labels=MINE))) == ["resources", "reserved"]


def test_the_first_by_order_wins_and_then_the_fullest():
    reservations = [
        reservation("large", "a", {"cpu": 4}),
        reservation("snug", "b", {"cpu": 1}),
        reservation("second", "a", {"cpu": 2}, labels={RESERVATION_ORDER: "2"}),
        reservation("first", "b", {"cpu": 4}, labels={RESERVATION_ORDER: "1"}),
    ]
    simulation = cluster([node("a"), node("b"), node("empty", {"cpu": 64})], reservations=reservations)
    replica = pod({"cpu": 1}, labels=MINE)
    assert [taken_from(simulation.place(replica)) for _ in range(5)] == ["first", "second", "snug", "large", None]


@pytest.mark.parametrize(
    ("fields", "affinity", "fits"),
    [
        ({}, {"name": "r"}, True),
        ({}, {"name": "other"}, False),
        ({"labels": {"size": "s"}}, {"reservationSelector": {"size": "s", "kubernetes.io/hostname": "a"}}, True),
        ({}, {"reservationSelector": {"size": "s"}}, False),
        (
            {"labels": {"size": "s"}},
            {REQUIRED: {"reservationSelectorTerms": [{"matchExpressions": [{"key": "size", "operator": "Exists"}]}]}},
            True,
        ),
        (
            {},
            {REQUIRED: {"reservationSelectorTerms": [{"matchExpressions": [{"key": "size", "operator": "Exists"}]}]}},
            False,
        ),
        ({"unschedulable": True}, {}, False),
        ({"unschedulable": True}, {"name": "r"}, True),
        ({"taints": [{"key": "k", "effect": "NoSchedule"}]}, {}, False),
        (
            {"taints": [{"key": "k", "effect": "NoSchedule"}]},
            {"tolerations": [{"key": "k", "operator": "Exists"}]},
            True,
        ),
        ({}, {"name": 7}, False),
    ],
)
def test_reservation_affinity(fields, affinity, fits):
    simulation, replica = reserved(reservation("r", "a", {"cpu": 2}, **fields)), requiring_reservation(**affinity)
    assert placed(simulation, replica) == ["a"] * fits
    assert list(causes(simulation, replica)) == ["reserved"]


def test_an_exact_match():
    simulation, exact = reserved(reservation("r", "a", {"cpu": 8})), {EXACT_MATCH: '{"resourceNames": ["cpu"]}'}
    assert [simulation.fits(pod({"cpu": cpu}, labels=MINE, annotations=exact), "a") for cpu in (4, 8)] == [False, True]


def test_a_reservation_holds_its_cards():
    held = reservation("r", "a", {GPU: 2}, annotations=holding(0, 1), allocateOnce=False)
    simulation = cluster([node("a", {GPU: 4})], devices=[device("a", 4)], reservations=[held])

    def minor(labels):
        return allocation_of(simulation.place(pod({GPU: 1}, labels=labels)).annotations).shares[0].minor

    assert [minor({}), minor(MINE), minor({}), minor(MINE)] == [2, 0, 3, 1]


def test_a_reservation_holds_its_ports_and_stands_for_its_pod():
    spec = {"containers": [{"ports": [{"hostPort": 80}]}], "affinity": away(term(app="mine"), term(app="web"))}
    record = reservation(
        "r", "a", {"cpu": 1}, template={"metadata": {"namespace": "apps", "labels": MINE}, "spec": spec}
    )
    simulation = reserved(record)
    assert list(causes(simulation, pod(ports=[{"hostPort": 80}]))) == ["ports", "reserved"]
    assert not simulation.fits(pod(labels={"app": "web"}), "a")
    assert not simulation.fits(pod(affinity=away(term(app="mine"))), "a")
    assert simulation.place(pod({"cpu": 1}, labels=MINE, ports=[{"hostPort": 80}], affinity=away(term(app="mine"))))
    assert simulation.fits(pod(labels={"app": "web"}), "a")
    assert msgspec.json.decode(msgspec.json.encode(record), type=ReservationRecord) == record


def test_pre_allocation_is_unchecked_for_its_owners():
    simulation = reserved(reservation("r", "a", {"cpu": 1}, preAllocation=True))
    assert (simulation.unchecked(pod(labels=MINE)), simulation.unchecked(pod())) == (
        ["pre-allocation of Reservations"],
        [],
    )
