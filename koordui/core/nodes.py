"""The record of a Node, and the reservation annotation that both engines read."""

import re

from msgspec import Struct, field

from koordui.core import gojson
from koordui.core.kinds import ApiStruct, Kind, Metadata, StatusCondition
from koordui.core.quantity import UNIT
from koordui.core.resources import (
    BATCH_CPU,
    BATCH_MEMORY,
    Quantities,
    Resources,
    parse_resources,
    subtract,
    with_current_names,
)

RESERVATION = "node.koordinator.sh/reservation"
_CPU_RANGE = re.compile(r"(\+?[0-9]{1,10})(?:-(\+?[0-9]{1,10}))?")


class Taint(Struct, frozen=True, gc=False, omit_defaults=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        """As kubectl writes it: ``key=value:NoSchedule``."""
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Node(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    """Only Koordinator's annotations are kept."""
    capacity: Resources = {}
    allocatable: Resources = {}
    ready: bool = False
    cordoned: bool = False
    deleting: bool = False
    taints: tuple[Taint, ...] = ()


class Reservation(Struct, frozen=True):
    resources: Resources = {}
    """The cpu is the number of ``reservedCPUs``, if that is set."""
    apply_policy: str = ""


class _ReservationAnnotation(ApiStruct):
    resources: Quantities = {}
    reserved_cpus: str = field(default="", name="reservedCPUs")
    apply_policy: str = ""


def reservation(node: Node) -> Reservation:
    """What the Node's annotation reserves. That is nothing if it is absent, or if any part of it is malformed."""
    if not (text := node.annotations.get(RESERVATION)):
        return Reservation()
    try:
        written = gojson.decode(text, _ReservationAnnotation)
        resources = parse_resources(written.resources)
        if written.reserved_cpus:
            resources["cpu"] = count_cpus(written.reserved_cpus) * UNIT
    except ValueError:
        return Reservation()
    return Reservation(resources, written.apply_policy)


def schedulable(node: Node) -> Resources:
    """The node's allocatable as koord-scheduler sees it, less what its annotation reserves. Do not modify it."""
    reserved = reservation(node)
    if reserved.apply_policy not in ("", "Default") or not any(reserved.resources.values()):
        return with_current_names(node.allocatable)
    left = {name: max(amount, 0) for name, amount in subtract(node.allocatable, reserved.resources).items()}
    # Batch resources are already net of the reservation. The scheduler lists them even where the node has none.
    return with_current_names(left | {name: node.allocatable.get(name, 0) for name in (BATCH_CPU, BATCH_MEMORY)})


def count_cpus(cpu_list: str) -> int:
    """How many CPUs a list such as ``0-3,8`` names. Raises ValueError."""
    spans = []
    for part in cpu_list.split(","):
        match = _CPU_RANGE.fullmatch(part)
        if not match or int(match[2] or 0) > 4096:
            raise ValueError(f"{part!r} is not a CPU id or range")
        spans.append((int(match[1]), int(match[2] or match[1]) + 1))
    count = reached = 0
    for start, end in sorted(spans):
        count += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return count


class _NodeSpec(ApiStruct):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _NodeStatus(ApiStruct):
    capacity: Quantities = {}
    allocatable: Quantities = {}
    conditions: list[StatusCondition] = []


class _Node(ApiStruct):
    metadata: Metadata
    spec: _NodeSpec = field(default_factory=_NodeSpec)
    status: _NodeStatus = field(default_factory=_NodeStatus)


def _to_record(node: _Node) -> Node:
    return Node(
        name=node.metadata.name,
        uid=node.metadata.uid,
        labels=node.metadata.labels,
        annotations=node.metadata.koordinator_annotations(),
        capacity=parse_resources(node.status.capacity),
        allocatable=parse_resources(node.status.allocatable),
        ready=any(condition.type == "Ready" and condition.status == "True" for condition in node.status.conditions),
        cordoned=node.spec.unschedulable,
        deleting=node.metadata.deletion_timestamp is not None,
        taints=node.spec.taints,
    )


NODE = Kind("Node", "v1", "nodes", _Node, Node, _to_record)
