"""The nodes as columns, so that a filter is one comparison for each node. A node is its position in the table."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from operator import sub
from typing import Generic, TypeVar

from koordui.core.resources import Resources, total
from noderesources.engine.scheduling.devices import NodeDevices
from noderesources.engine.scheduling.node_info import NodeInfo
from noderesources.engine.scheduling.reservations import Hold, ReservationRecord, holds_on

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Lazy(dict[Key, Value]):
    """A dict that computes each missing value once. In a loop over nodes, it is much faster than a cached function."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self._compute(key)
        return value


class CodedColumn(Generic[Key]):
    """A column in which few values are distinct, so that a rule runs once for each value and not for each node."""

    def __init__(self, values: Sequence[Key] = ()) -> None:
        self._code_of: dict[Key, int] = {}
        self.codes = [self._code_of.setdefault(value, len(self._code_of)) for value in values]
        self.values = list(self._code_of)

    def __getitem__(self, node: int) -> Key:
        return self.values[self.codes[node]]

    def __setitem__(self, node: int, value: Key) -> None:
        self.codes[node] = self._code_of.setdefault(value, len(self.values))
        if self.codes[node] == len(self.values):
            self.values.append(value)

    def copy(self) -> "CodedColumn[Key]":
        copy: CodedColumn[Key] = CodedColumn()
        copy._code_of, copy.codes, copy.values = dict(self._code_of), list(self.codes), list(self.values)
        return copy

    def mapped(self, rule: Callable[[Key], Value]) -> Mapping[int, Value]:
        """The rule's result for each code."""
        return Lazy(lambda code: rule(self.values[code]))


Holds = Mapping[int, list[Hold]]


def _free_on(infos: list[NodeInfo], holds: Holds, resource: str, node: int) -> int:
    info = infos[node]
    free = info.allocatable.get(resource, 0) - info.requested.get(resource, 0)
    if node in holds:
        free -= sum(hold.left.get(resource, 0) for hold in holds[node])
    return free


def _free_columns(
    draft: Callable[[str], list[int]], infos: list[NodeInfo], holds: Holds, differing: Iterable[int]
) -> Mapping[str, list[int]]:
    """`draft` makes a column that is right for all the nodes except the `differing` ones."""

    def corrected(resource: str) -> list[int]:
        column = draft(resource)
        for node in differing:
            column[node] = _free_on(infos, holds, resource, node)
        return column

    return Lazy(corrected)


class NodeTable:
    """What is free on each node for a pod that no Reservation matches. Columns are made when they are first read.

    Here and in the snapshot, no cache refers back to its owner. A reference cycle would keep tens of megabytes alive
    until Python's rare full collection.
    """

    def __init__(self, infos: list[NodeInfo], reservations: Mapping[int, list[ReservationRecord]]) -> None:
        self.infos, self.reservations = infos, reservations
        self.holds = holds = {node: self._holds_on(node) for node in reservations}
        self.allocatable = sizes = Lazy[str, list[int]](lambda name: [info.allocatable.get(name, 0) for info in infos])

        def unrequested(resource: str) -> list[int]:
            return list(map(sub, sizes[resource], [info.requested.get(resource, 0) for info in infos]))

        self.free: Mapping[str, list[int]] = _free_columns(unrequested, infos, holds, holds)

    @cached_property
    def devices(self) -> CodedColumn[NodeDevices | None]:
        column = CodedColumn([info.devices for info in self.infos])
        for node in self.holds:
            column[node] = self.devices_on(node)
        return column

    @cached_property
    def requested(self) -> Resources:
        """What the pods of all the nodes request. Ask an `EditableTable` what is `taken` instead."""
        return total(info.requested for info in self.infos)

    def devices_on(self, node: int, released: Sequence[Hold] = ()) -> NodeDevices | None:
        """The node's cards, with those in use that Reservations other than `released` hold."""
        devices = self.infos[node].devices
        for hold in self.holds.get(node, ()):
            if devices and hold.devices and not any(hold is other for other in released):
                devices = devices.plus(hold.devices)
        return devices

    def _holds_on(self, node: int) -> list[Hold]:
        return holds_on(self.infos[node], self.reservations[node])


class EditableTable(NodeTable):
    """A copy of a table. It copies each column from the original, which has often made it already."""

    def __init__(self, original: NodeTable) -> None:
        infos, holds, changed = list(original.infos), dict(original.holds), set[int]()
        self.infos, self.reservations, self.holds = infos, original.reservations, holds
        self.allocatable, self._original, self._changed = original.allocatable, original, changed
        self.free = _free_columns(lambda resource: list(original.free[resource]), infos, holds, changed)

    def __setitem__(self, node: int, info: NodeInfo) -> None:
        before, self.infos[node] = self.infos[node], info
        self._changed.add(node)
        if node in self.holds:
            self.holds[node] = self._holds_on(node)
        for resource, column in self.free.items():
            column[node] = _free_on(self.infos, self.holds, resource, node)
        if "devices" in self.__dict__ and (info.devices is not before.devices or node in self.holds):
            self.devices[node] = self.devices_on(node)

    def taken(self, resource: str, left_out: Set[int]) -> int:
        """What pods and Reservations have of a resource, on all the nodes but some."""
        differing, original = self._changed.union(self.holds, left_out), self._original
        rest = original.requested.get(resource, 0) - sum(
            original.infos[n].requested.get(resource, 0) for n in differing
        )
        return rest + sum(
            self.infos[node].allocatable.get(resource, 0) - _free_on(self.infos, self.holds, resource, node)
            for node in differing - left_out
        )

    @cached_property
    def devices(self) -> CodedColumn[NodeDevices | None]:
        column = self._original.devices.copy()
        for node in self._changed:
            column[node] = self.devices_on(node)
        return column
