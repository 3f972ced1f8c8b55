"""The kubelet's admission, which is all that checks a pod that is created with a nodeName."""

from msgspec import Struct

from koordui.core.constraints import untolerated
from koordui.core.pods import Pod
from koordui.core.units import by_importance, humanize
from koordui.core.wording import listed
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.diagnosis import FilterCode
from noderesources.engine.scheduling.eligibility import selector_of, tolerations_of
from noderesources.engine.scheduling.node_info import PODS, NodeInfo, fit_request
from noderesources.engine.scheduling.resource_filters import amount_of
from noderesources.engine.scheduling.snapshot import NodeSnapshot

CRITICAL_PRIORITY = 2_000_000_000
"""From this priority on, the kubelet evicts other pods to make room."""


class KubeletRejection(Struct, frozen=True):
    code: FilterCode
    message: str
    resources: tuple[str, ...] = ()


def rejection(pod: Pod, info: NodeInfo | None, snapshot: NodeSnapshot) -> KubeletRejection | None:
    """`info` is the pod's node. A kubelet ignores cordons, NoSchedule taints, Reservations and the node's load."""
    if info is None:
        message = (
            f"The nodeName is {pod.node}, but the cluster has no such node. The pod stays pending until Kubernetes "
            "deletes it."
        )
        return KubeletRejection("selector", message)

    def because(code: FilterCode, reason: str, *resources: str) -> KubeletRejection:
        message = f"The kubelet of {pod.node} rejects the pod, because {reason}. The pod fails, and does not wait."
        return KubeletRejection(code, message, resources)

    index = snapshot.index
    matching = index.meeting(selector_of(pod), index.find([pod.node]))
    if not (index.matching(pod.node_affinity, matching) if pod.node_affinity else matching):
        return because("selector", "the node does not match its node selector and node affinity")
    if taints := untolerated([taint for taint in info.node.taints if taint.effect == "NoExecute"], tolerations_of(pod)):
        return because("taint", f"it does not tolerate {listed(map(str, taints))}")
    if ports := [str(port) for port in pod.host_ports if any(map(port.conflicts, info.ports))]:
        return because("ports", f"the host port {ports[0]} is taken")
    if priority_of(pod, snapshot.config) >= CRITICAL_PRIORITY:
        return None
    request, allocatable = fit_request(pod, snapshot.config), info.allocatable | info.node.allocatable
    for name in by_importance(request):
        # The kubelet skips an extended resource that its node does not list.
        is_skipped = "/" in name and "kubernetes.io/" not in name and name not in allocatable
        if not is_skipped and (free := allocatable.get(name, 0) - info.requested.get(name, 0)) < request[name]:
            reason = (
                f"it requests {amount_of(request[name], name)} and the node has {humanize(max(free, 0), name)} free"
            )
            return because("resources", "the node has as many pods as it allows" if name == PODS else reason, name)
    return None
