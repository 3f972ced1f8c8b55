"""Corners of Reservations, affinity and spread that random clusters seldom reach, beside the real scheduler."""

import json
import time
from types import SimpleNamespace

import pytest

from koordui.cli import main
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import manifest
from noderesources.engine.scheduling.reservations import RESERVATION_AFFINITY, RESERVATION_IGNORED
from tests import builders
from tests.conformance.test_recorded import arguments
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.scenarios import GPU, GPU_CORE, GPU_MEMORY, GPU_RATIO, HOST, NAMESPACE, ZONE, pod_template
from tests.koordinator.test_starts import agrees, live, observe, plane  # noqa: F401
from tests.noderesources.scheduling.scene import away, near, requiring, spread, term

MINE, WEB = {"app": "mine"}, {"app": "web"}


def node(name="a", zone="a", **offers):
    allocatable = {"cpu": 8, "memory": "32Gi", "pods": 110, GPU: 4, GPU_RATIO: 400} | offers
    return builders.node(name, allocatable=allocatable, labels={HOST: name, ZONE: zone})


def device():
    resources = {GPU_CORE: "100", GPU_RATIO: "100", GPU_MEMORY: "80Gi"}
    cards = [
        {"type": "gpu", "id": str(minor), "minor": minor, "health": True, "resources": resources} for minor in range(4)
    ]
    return manifest("Device", "a", spec={"devices": cards})


def template(requests, labels=None, annotations=None, port=None, **spec):
    written = pod_template(requests, labels, **spec)
    written["metadata"] |= {"namespace": NAMESPACE, "annotations": annotations or {}}
    if port:
        written["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": port}]
    return written


def reservation(of, name="r", **spec):
    owners = [{"labelSelector": {"matchLabels": MINE}}]
    return manifest("Reservation", name, spec={"template": of, "owners": owners, "allocateOnce": False, **spec})


def pod(of):
    return {"apiVersion": "v1", "kind": "Pod", **of, "metadata": of["metadata"] | {"name": "earlier"}}


def cores(count, labels=None, **more):
    return template({"cpu": count}, labels, **more)


TWO_ZONES = [node(), node("b", zone="b", cpu=2)]
IN_RESERVATION = {RESERVATION_AFFINITY: '{"name": "r"}'}
RESERVED_CARDS = template({GPU: 2})

# The first objects, a pod that is placed after them, and the template of a Job with eight pods.
CASES = {
    "a pod took more than its Reservation has": ([node(), reservation(cores(2))], cores(6, MINE), cores(1)),
    "a pod took part of a Reservation": ([node(), reservation(cores(6))], cores(4, MINE), cores(1)),
    "owners fill a Reservation and the node": ([node(), reservation(cores(3))], None, cores(2, MINE)),
    "two Reservations": ([node(), reservation(cores(4)), reservation(cores(4), "r2")], None, cores(5, MINE)),
    "restricted": ([node(), reservation(cores(5), allocatePolicy="Restricted")], None, cores(2, MINE)),
    "required and aligned": ([node(), reservation(cores(3))], None, cores(2, MINE, annotations=IN_RESERVATION)),
    "required and restricted": (
        [node(), reservation(cores(5), allocatePolicy="Restricted")],
        None,
        cores(2, MINE, annotations=IN_RESERVATION),
    ),
    "ignored": ([node(), reservation(cores(6))], None, cores(2, {RESERVATION_IGNORED: "true"})),
    "a Reservation counts as a pod": ([node(pods=3), reservation(cores(1))], None, cores(1)),
    "but not for its owners": ([node(pods=3), reservation(cores(1))], None, cores(1, MINE)),
    "a held port": ([node(), reservation(cores(1, port=80))], None, cores(1, port=80)),
    "an owner's port": ([node(), reservation(cores(1, port=80))], None, cores(1, MINE, port=80)),
    "a Reservation's labels": ([node(), reservation(cores(1, WEB))], None, cores(1, affinity=away(term()))),
    "a Reservation's anti-affinity": ([node(), reservation(cores(1, affinity=away(term())))], None, cores(1, WEB)),
    "an owner's anti-affinity": (
        [node(), reservation(cores(1, MINE, affinity=away(term(app="mine"))))],
        None,
        cores(1, MINE, affinity=away(term(app="mine"))),
    ),
    "shares of reserved cards": ([node(), device(), reservation(RESERVED_CARDS)], None, template({GPU_RATIO: 60})),
    "an owner's shares": ([node(), device(), reservation(RESERVED_CARDS)], None, template({GPU_RATIO: 60}, MINE)),
    "restricted cards": (
        [node(), device(), reservation(RESERVED_CARDS, allocatePolicy="Restricted")],
        template({GPU: 1}, MINE),
        template({GPU: 1}, MINE, IN_RESERVATION),
    ),
    "an empty spread selector": (TWO_ZONES, None, cores(1, topologySpreadConstraints=[spread(ZONE, labelSelector={})])),
    "too few domains": (TWO_ZONES, None, cores(1, WEB, topologySpreadConstraints=[spread(ZONE, minDomains=3)])),
    "a group that selects itself": (TWO_ZONES, None, cores(3, WEB, affinity=near(term(ZONE)))),
    "a named node": (TWO_ZONES, None, cores(1, affinity=requiring([("metadata.name", "In", "b")]))),
}


def populate(cluster, objects):
    cluster.populate(SimpleNamespace(objects=objects, keeps_pending_pods=True, node_metrics=lambda pods, now: []))
    cluster.scheduler.stop()


@pytest.mark.parametrize("name", CASES)
def test_koordui_says_what_starts(name, live, tmp_path, capsys):  # noqa: F811
    objects, earlier, replica = CASES[name]
    populate(live, [manifest("Namespace", NAMESPACE), scheduler_config_map(True), *objects])
    if earlier:
        populate(live, [pod(earlier)])
    metadata = {"name": "job", "namespace": NAMESPACE}
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {"parallelism": 8, "template": replica},
    }
    main(arguments({"now": timestamp(time.time()), "settings": {}, "objects": live.dump(), "apply": [job]}, tmp_path))
    (workload,) = json.loads(capsys.readouterr().out)["workloads"]
    assert agrees(workload["start"], observed := observe(live, job)), (workload["start"]["summary"], observed)
