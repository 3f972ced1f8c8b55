"""What a pod needs of one node. Pods with equal needs share the work of finding nodes."""

from msgspec import Struct

from koordui.core.constraints import HostPort, PreferredTerm
from koordui.core.pods import Pod
from koordui.core.scheduler_profiles import DEFAULT_PROFILE, SchedulerProfile, scheduler_name
from noderesources.engine.cpu_pinning import RESOURCE_SPEC, asks_for_pinning
from noderesources.engine.scheduling.device_requests import DeviceRequest, device_request
from noderesources.engine.scheduling.eligibility import NodeRules, rules_of
from noderesources.engine.scheduling.load import LoadEstimate, estimate
from noderesources.engine.scheduling.node_info import fit_request
from noderesources.engine.scheduling.reservations import ReservationMatcher
from noderesources.engine.scheduling.snapshot import NodeSnapshot


class PodNeeds(Struct, frozen=True):
    rules: NodeRules
    request: tuple[tuple[str, int], ...]
    ports: tuple[HostPort, ...]
    devices: DeviceRequest | None
    load: LoadEstimate
    pins_cpu: bool
    preferred_nodes: tuple[PreferredTerm, ...]
    reservations: frozenset[str]
    """The names of the Reservations that the pod may use."""
    requires_reservation: bool
    ignores_reservations: bool
    malformed: str
    """An annotation that the scheduler cannot parse, so that it places the pod nowhere."""


def profile_of(pod: Pod, snapshot: NodeSnapshot) -> SchedulerProfile:
    return snapshot.profiles.get(scheduler_name(pod), DEFAULT_PROFILE)


def needs_of(pod: Pod, profile: SchedulerProfile, snapshot: NodeSnapshot) -> PodNeeds:
    request = fit_request(pod, snapshot.config)
    # kube-scheduler does not know Reservations, so it gives away the room that they hold.
    owned, required, ignores, malformed = frozenset[str](), False, profile is DEFAULT_PROFILE, ""
    if profile.enabled("filter", "Reservation"):
        matcher = ReservationMatcher(pod, request)
        required, ignores, malformed = matcher.required, matcher.ignores, matcher.malformed
        owned = frozenset(
            record.name
            for record in snapshot.reservations
            if not ignores and matcher.matches(record, snapshot.infos[record.node].node)
        )
    try:
        pins_cpu = profile.enabled("filter", "NodeNUMAResource") and asks_for_pinning(pod) and "cpu" in request
    except ValueError:
        pins_cpu, malformed = False, RESOURCE_SPEC
    return PodNeeds(
        rules=rules_of(pod, profile),
        request=tuple(request.items()),
        ports=pod.host_ports,
        devices=device_request(pod, request) if profile.enabled("filter", "DeviceShare") else None,
        load=estimate(pod, profile),
        pins_cpu=pins_cpu,
        preferred_nodes=pod.preferred_nodes,
        reservations=owned,
        requires_reservation=required,
        ignores_reservations=ignores,
        malformed=malformed,
    )
