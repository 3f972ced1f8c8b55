"""All the filters that look only at one node and its pods, put together for pods with equal needs."""

from koordui.core.scheduler_profiles import SchedulerProfile
from noderesources.engine.scheduling.device_filter import DeviceFilter
from noderesources.engine.scheduling.filters import AnnotationFilter, LoadFilter, PodView, PortFilter
from noderesources.engine.scheduling.needs import PodNeeds
from noderesources.engine.scheduling.node_table import NodeTable
from noderesources.engine.scheduling.reservation_filters import ReservationAffinityFilter, ReservationFilter
from noderesources.engine.scheduling.reservations import Hold, order_of
from noderesources.engine.scheduling.resource_filters import PinnedCpuFilter, ResourceFilter
from noderesources.engine.scheduling.snapshot import NodeSnapshot


class PodFit(PodView):
    """`filters` holds those that the pods are subject to and that their scheduler profile enables."""

    def __init__(self, snapshot: NodeSnapshot, table: NodeTable, profile: SchedulerProfile, needs: PodNeeds) -> None:
        super().__init__(snapshot, table, profile, needs)
        view = PodView(snapshot, table, profile, needs)  # Giving the filters `self` would make a reference cycle.
        self.resources = ResourceFilter(view)
        self.devices = DeviceFilter(view, self.resources, needs.devices) if needs.devices else None
        self.reservations = ReservationFilter(view)
        numa = needs.pins_cpu or ("cpu" in self.request and (snapshot.cpu_ratios or snapshot.pinning_nodes))
        candidates = (
            AnnotationFilter(needs.malformed) if needs.malformed else None,
            ReservationAffinityFilter(view) if needs.requires_reservation else None,
            PortFilter(view) if needs.ports else None,
            self.resources,
            self.reservations if needs.reservations else None,
            LoadFilter(view) if snapshot.has_metrics and not needs.load.exempt else None,
            PinnedCpuFilter(view, self.resources) if numa else None,
            self.devices,
        )
        self.filters = [found for found in candidates if found and profile.enabled("filter", found.plugin)]

    def nominated_hold(self, node: int) -> Hold | None:
        """The Reservation that the pod would take its room from: the first by order, and then the fullest."""
        if node not in self.reserved_nodes or self.needs.ignores_reservations:
            return None
        holds = [
            hold
            for hold in self.usable_holds(node)
            if self.reservations.fits(node, hold) and (not self.devices or self.devices.fits_hold(node, hold))
        ]
        return min(holds, key=lambda hold: (order_of(hold.reservation), -self.hold_score(hold)), default=None)

    def hold_score(self, hold: Hold) -> int:
        """From 0 to 100: how much of the Reservation is used with the pod in it."""
        sizes = {name: size for name, size in hold.reservation.allocatable.items() if size > 0}
        used = ((size - hold.left[name] + self.request.get(name, 0), size) for name, size in sizes.items())
        return sum(100 * amount // size for amount, size in used if amount <= size) // max(len(sizes), 1)
