"""The Reservation plug-in's filters, for pods that may or must take their room from a Reservation."""

from koordui.core.wording import counted
from noderesources.engine.scheduling.eligibility import nodes_that
from noderesources.engine.scheduling.filters import FilterPlugin, IncurableFilter, PodView
from noderesources.engine.scheduling.node_info import PODS
from noderesources.engine.scheduling.reservations import Hold


class ReservationAffinityFilter(IncurableFilter):
    plugin, code, label = "Reservation", "reserved", "have a Reservation that matches"
    runs_first = True

    def __init__(self, view: PodView) -> None:
        self._view = view

    def keep(self, nodes: list[int]) -> list[int]:
        reserved = self._view.reserved_nodes
        return [node for node in nodes if node in reserved and self._view.usable_holds(node)]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        first = "The pod's reservation affinity requires a Reservation"
        if not any(map(self._view.usable_holds, self._view.reserved_nodes)):
            return f"{first}, but none is available that matches both that affinity and, by its owners, the pod."
        return f"{first}, and {nodes_that(len(tried) - len(kept), 'has', 'have')} none that matches."


class ReservationFilter(FilterPlugin):
    """NodeResourcesFit counts all the pod's Reservations on a node as free, but the pod can use only one of them."""

    plugin = "Reservation"

    def __init__(self, view: PodView) -> None:
        self._view = view
        self._required = view.needs.requires_reservation
        self.code = "reserved" if self._required else "resources"
        self.label = "have a matching Reservation with room" if self._required else "have room with one Reservation"

    def _fits_node(self, node: int, hold: Hold | None) -> bool:
        free = self._view.table.free
        return all(
            amount <= free[name][node] + (hold.available(name) if hold else 0)
            for name, amount in self._view.request.items()
            if name != PODS
        )

    def _is_relevant(self, hold: Hold) -> bool:
        return self._required or any(
            name in self._view.request for name in hold.reservation.resource_names if name != PODS
        )

    def fits(self, node: int, hold: Hold) -> bool:
        request, restricted = self._view.request, hold.reservation.restricted
        within = not restricted or all(request.get(name, 0) <= hold.available(name) for name in (*restricted, PODS))
        return within and self._is_relevant(hold) and self._fits_node(node, hold)

    def _passes(self, node: int) -> bool:
        holds = self._view.usable_holds(node)
        if not holds or any(self.fits(node, hold) for hold in holds):
            return True
        return not self._required and self._fits_node(node, None)

    def keep(self, nodes: list[int]) -> list[int]:
        reserved = self._view.reserved_nodes
        return [node for node in nodes if node not in reserved or self._passes(node)]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        nodes = counted(len(tried) - len(kept), "node")
        if self._required:
            return f"The pod's reservation affinity requires a Reservation, and on {nodes} none has room for the pod."
        return f"On {nodes}, the pod fits neither with one of its Reservations nor in the room outside them."
