"""Plays koord-scheduler. The start engine makes every decision, so the demo does what koordui predicts."""

from collections.abc import Iterable
from typing import NamedTuple

from koordui.core.pods import Pod
from koordui.core.scheduler_profiles import DEFAULT_SCHEDULER, scheduler_name
from koordui.sandbox.client import Client
from koordui.sandbox.demo.evictions import preemption_message
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import RESOURCES
from noderesources.engine.scheduling.simulation import Assignment
from quotas.engine.admission import admit
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.results import Blocker, Start
from quotas.engine.start.scheduler import assignments, start_pending
from quotas.engine.workloads import group_pods

_NODE_REASONS = {
    "cordoned": "node(s) were unschedulable",
    "taint": "node(s) had untolerated taint(s)",
    "selector": "node(s) didn't match Pod's node affinity/selector",
    "ports": "node(s) didn't have free ports for the requested pod ports",
    "resources": "Insufficient {resources}",
    "reserved": "node(s) had no usable reservation or unreserved room",
    "spread": "node(s) didn't match pod topology spread constraints",
    "pod_affinity": "node(s) didn't match pod affinity or anti-affinity rules",
    "load": "node(s) {resources} usage exceed threshold",
    "devices": "Insufficient gpu devices",
}
_CLAIM_REASONS = {"volumes": "pod has unbound immediate PersistentVolumeClaims", "dra": "cannot allocate all claims"}
"""Nothing in the demo provides volumes or DRA devices, so a pod that claims one waits for good."""


class SchedulingDecisions(NamedTuple):
    victims: list[tuple[Pod, str]]
    """Each pod that is preempted, with the message of its mark."""
    bindings: list[tuple[Pod, Assignment]]
    messages: list[tuple[Pod, str]]
    """The pods that wait, and do not have the right message yet."""


def decide(inputs: StartInputs, pending: Iterable[Pod]) -> SchedulingDecisions:
    pods = {pod.key: pod for pod in pending if pod.deleted is None}
    reasons = {key: _CLAIM_REASONS[name] for key, pod in pods.items() for name in _CLAIM_REASONS.keys() & pod.unchecked}
    workloads = group_pods(pod for key, pod in pods.items() if key not in reasons)
    starts = start_pending(inputs, workloads)
    placed, victims = assignments(inputs, (workload for workload, start in starts if start.pods or start.victims))
    for workload, start in starts:
        if start.blockers:
            reason = _reason(inputs, workload.pods[0], start)
            reasons |= {pod.key: reason for pod in workload.pods if pod.key not in placed}
    served = {DEFAULT_SCHEDULER, *inputs.nodes.profiles}
    messages = [
        (pods[key], f"0/{len(inputs.nodes.infos)} nodes are available: {reason}.")
        for key, reason in reasons.items()
        if not pods[key].gated and scheduler_name(pods[key]) in served
    ]
    preemptors = {key: workload.pods[0] for workload, start in starts for key in start.victims}
    return SchedulingDecisions(
        [(pod, preemption_message(inputs, preemptors.get(pod.key))) for pod in victims],
        [(pods[key], assignment) for key, assignment in placed.items()],
        [(pod, message) for pod, message in messages if message != pod.unscheduled],
    )


def _reason(inputs: StartInputs, pod: Pod, start: Start) -> str:
    """The blockers in the scheduler's words. It checks the quota first, and then does not look at the nodes."""
    if quota := next((blocker for blocker in start.blockers if blocker.code == "quota"), None):
        admission = admit(inputs.quotas, pod)
        beyond_min = admission.shortfalls and admission.shortfalls[0].check == "min"
        short = "non-preemptible quotas" if beyond_min else "quotas"
        return f"Insufficient {short}, quotaName: {admission.quota}, exceedDimensions: [{' '.join(quota.resources)}]"
    by_nodes = [_node_reason(blocker) for blocker in start.blockers if blocker.code in _NODE_REASONS and blocker.nodes]
    return ", ".join(sorted(by_nodes)) or start.blockers[0].message.removesuffix(".")


def _node_reason(blocker: Blocker) -> str:
    return f"{blocker.nodes} {_NODE_REASONS[blocker.code].format(resources=' or '.join(blocker.resources))}"


def bind(client: Client, pod: Pod, assignment: Assignment) -> None:
    """The API server copies the Binding's annotations to the pod."""
    metadata = {"name": pod.name, "annotations": assignment.annotations}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": assignment.node}}
    client.request("POST", RESOURCES["Pod"].path(pod.namespace, f"{pod.name}/binding"), binding)


def mark_unschedulable(client: Client, pod: Pod, message: str, now: float) -> None:
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    status = {"conditions": [condition | {"lastTransitionTime": timestamp(now)}]}
    client.patch_status("Pod", pod.name, status, pod.namespace)
