"""DeviceShare's filter, with the cards that Reservations hold."""

from functools import partial

from koordui.core.units import by_importance
from noderesources.engine.scheduling.device_requests import DEVICE_RESOURCES, DeviceRequest, describe
from noderesources.engine.scheduling.devices import DeviceAllocation, NodeDevices, allocate, can_allocate
from noderesources.engine.scheduling.eligibility import nodes_that
from noderesources.engine.scheduling.filters import FilterPlugin, PodView
from noderesources.engine.scheduling.reservations import Hold
from noderesources.engine.scheduling.resource_filters import ResourceFilter


class DeviceFilter(FilterPlugin):
    plugin, code = "DeviceShare", "devices"

    def __init__(self, view: PodView, resources: ResourceFilter, request: DeviceRequest) -> None:
        self._view, self._resources, self._request = view, resources, request
        self.label = f"have {describe(request)}"
        self._column = view.table.devices
        self._has_room = has_room = partial(can_allocate, request=request, profile=view.profile)
        self._passing = self._column.mapped(has_room)
        self._passing_when_empty = self._column.mapped(lambda devices: has_room(devices and devices.emptied()))

    def _from_hold(self, node: int, hold: Hold) -> DeviceAllocation | None:
        devices, restricted = self._view.table.devices_on(node, [hold]), bool(hold.reservation.restricted)
        if restricted and not hold.devices:
            return None
        return allocate(devices, self._request, self._view.profile, hold.devices, restricted)

    def fits_hold(self, node: int, hold: Hold) -> bool:
        return hold.devices is None or self._from_hold(node, hold) is not None

    def seen(self, node: int) -> NodeDevices | None:
        """The node's cards, with those of the pod's own Reservations free."""
        holds = self._view.usable_holds(node)
        return self._view.table.devices_on(node, holds) if holds else self._column[node]

    def allocation(self, node: int, hold: Hold | None) -> DeviceAllocation | None:
        reserved = self._from_hold(node, hold) if hold and hold.devices else None
        return reserved or allocate(self.seen(node), self._request, self._view.profile)

    def _passes_reserved(self, node: int) -> bool:
        needs, holds = self._view.needs, self._view.usable_holds(node)
        with_cards = [hold for hold in holds if hold.devices is not None]
        if with_cards and needs.requires_reservation and not needs.ignores_reservations:
            return any(self.fits_hold(node, hold) for hold in with_cards)
        return self._has_room(self.seen(node))

    def keep(self, nodes: list[int]) -> list[int]:
        codes, passing, reserved = self._column.codes, self._passing, self._view.reserved_nodes
        return [node for node in nodes if (self._passes_reserved(node) if node in reserved else passing[codes[node]])]

    def large_enough(self, nodes: list[int]) -> list[int]:
        codes, passing = self._column.codes, self._passing_when_empty
        return [node for node in nodes if passing[codes[node]]]

    def curable(self, nodes: list[int]) -> list[int]:
        return self.large_enough(nodes)

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        return tuple(by_importance(DEVICE_RESOURCES.intersection(self._view.request)))

    def explain(self, tried: list[int], kept: list[int]) -> str:
        wanted = describe(self._request)
        if self._request.error:
            return self._request.error
        if kept:
            return f"{nodes_that(len(tried) - len(kept), 'does', 'do')} not have {wanted}."
        eligibility = self._view.eligibility
        if not self.large_enough(self._resources.large_enough(eligibility.nodes)):
            elsewhere = self.large_enough(self._resources.large_enough(eligibility.selected))
            never = "" if elsewhere else ", so it can never fit"
            return f"The pod needs {wanted}, which no node that it may use has even when empty{never}."
        first = f"No node with room for the request has {wanted}."
        gpus = self._request.gpus
        if gpus and gpus.shared:
            return f"{first} A share must fit on one card, whatever is free on the others."
        most = max((devices.free_cards for node in tried if (devices := self.seen(node))), default=0)
        if not gpus or most >= gpus.count:
            return first
        if not most:
            return f"{first} Every card there is at least partly in use, or is unhealthy."
        return f"{first} The most on one of them is {most}. A card that is partly in use or unhealthy does not count."
