"""Names what a pod's start depends on and the filters here do not model."""

from koordui.core.pods import Pod
from noderesources.engine.scheduling.pod_fit import PodFit

NUMA_SPEC = "scheduling.koordinator.sh/numa-topology-spec"
NETWORK_TOPOLOGY_SPEC = "gang.scheduling.koordinator.sh/network-topology-spec"
OPERATING_MODE = "scheduling.koordinator.sh/operating-mode"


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
    return list(dict.fromkeys(found))


def _depends_on_numa(pod: Pod, fit: PodFit) -> bool:
    if len(fit.request) == 1:
        return False  # The plug-in skips a pod that requests nothing but its place among the node's pods.
    nodes = fit.snapshot.numa_nodes | fit.snapshot.pinning_nodes if "cpu" in fit.request else fit.snapshot.numa_nodes
    return fit.needs.pins_cpu or NUMA_SPEC in pod.annotations or not nodes.isdisjoint(fit.eligibility.members)
