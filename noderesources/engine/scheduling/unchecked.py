"""Names what a pod's start depends on and the filters here do not model."""

from collections.abc import Iterator

from msgspec.structs import replace

from koordui.core.capabilities import Capability
from koordui.core.grouping import grouped
from koordui.core.pods import NETWORK_TOPOLOGY_SPEC, Pod, PodRequest
from koordui.core.scheduler_profiles import SCHEDULER_LABEL
from noderesources.engine.names import GPU_SHARED, NPU_NAMES
from noderesources.engine.scheduling.device_requests import AMD_GPU
from noderesources.engine.scheduling.load import estimate, exceeded_thresholds
from noderesources.engine.scheduling.pod_fit import PodFit

NUMA_SPEC = "scheduling.koordinator.sh/numa-topology-spec"
OPERATING_MODE = "scheduling.koordinator.sh/operating-mode"
RESERVATION_LOAD = "whether the scheduler counts Reservations as load"


def unchecked(pod: Pod, fit: PodFit) -> list[str]:
    profile, needs, snapshot = fit.profile, fit.needs, fit.snapshot
    found = [*pod.unchecked, *(needs.devices.unchecked if needs.devices else ()), *profile.unknown_plugins]
    if profile.enabled("filter", "NodeNUMAResource") and _depends_on_numa(pod, fit):
        found.append("numa")
    if profile.coscheduling.aware_network_topology and NETWORK_TOPOLOGY_SPEC in pod.annotations:
        found.append("network topology")
    if profile.enabled("filter", "Reservation"):
        if pod.labels.get(OPERATING_MODE) == "Reservation":
            found.append("pods that act as Reservations")
        if any(record.pre_allocation and record.name in needs.reservations for record in snapshot.reservations):
            found.append("pre-allocation of Reservations")
    found += (f"how Koordinator {snapshot.config.version} treats {what}" for what in _newer_than_scheduler(pod, fit))
    if _reservations_may_overload(fit):
        found.append(RESERVATION_LOAD)
    return list(dict.fromkeys(found))


def _newer_than_scheduler(pod: Pod, fit: PodFit) -> Iterator[str]:
    """What the pod uses that koordui judges as v1.8 does, although the cluster's scheduler does not know it yet."""
    has, needs = fit.snapshot.config.scheduler.has, fit.needs
    if devices := needs.devices:
        if not has(Capability.MORE_GPU_REQUESTS):
            yield from (name for name in (GPU_SHARED, AMD_GPU) if name in fit.request)
        if not has(Capability.NPU_REQUESTS):
            yield from (name for name in NPU_NAMES if name in fit.request)
        if not has(Capability.GPU_TOPOLOGY) and (devices.scope or devices.partition):
            yield "GPU partitions and topology scopes"
    uses_reservations = needs.reservations or needs.requires_reservation or needs.ignores_reservations
    if not has(Capability.RESERVATION_RULES) and uses_reservations and fit.profile.enabled("filter", "Reservation"):
        yield "Reservations"
    if not has(Capability.SCHEDULER_NAME_LABEL) and pod.labels.get(SCHEDULER_LABEL, pod.scheduler) != pod.scheduler:
        yield f"the label {SCHEDULER_LABEL}"


def _reservations_may_overload(fit: PodFit) -> bool:
    """The scheduler that placed a Reservation counts it as load, like a pod with no metric yet, until it restarts."""
    snapshot, profile = fit.snapshot, fit.profile
    for name, records in grouped((record.node, record) for record in snapshot.reservations).items():
        load = snapshot.infos[name].load
        if load is None or snapshot.index.positions[name] not in fit.eligibility.members:
            continue
        if exceeded_thresholds(load, fit.needs.load, profile, snapshot.now):
            continue
        for record in records:
            load = load.plus(estimate(replace(record.pod, request=PodRequest(record.allocatable)), profile))
        if exceeded_thresholds(load, fit.needs.load, profile, snapshot.now):
            return True
    return False


def _depends_on_numa(pod: Pod, fit: PodFit) -> bool:
    if len(fit.request) == 1:
        return False  # The plug-in skips a pod that requests nothing but its place among the node's pods.
    nodes = fit.snapshot.numa_nodes | fit.snapshot.pinning_nodes if "cpu" in fit.request else fit.snapshot.numa_nodes
    return fit.needs.pins_cpu or NUMA_SPEC in pod.annotations or not nodes.isdisjoint(fit.eligibility.members)
