"""What is worth saying when there is nothing to fix, or no fix that the engine can confirm."""

from collections.abc import Iterator

from koordui.core.capabilities import Capability
from koordui.core.pods import node_request_of
from koordui.core.problems import WHOLE_CLUSTER
from koordui.core.wording import listed
from noderesources.engine.names import COLOCATED_RESOURCES, DEVICE_NAMES, GPU_SHARED
from quotas.engine.records import SYSTEM
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_pods import in_words
from quotas.engine.start.advice_trials import Wait
from quotas.engine.start.coscheduling import BEYOND_MINIMUM
from quotas.engine.suggestions import MAX_DEPTH

_QUOTA_REFUSALS = ("Insufficient quotas", "Insufficient non-preemptible quotas")
_NODE_HINTS = {
    "cordoned": "Wait until the nodes are uncordoned, or add nodes.",
    "taint": "Wait until the taints are removed, or add nodes that the pods may use.",
    "selector": "Check the node selector and the node affinity, or add nodes that match them.",
    "load": "Wait until the nodes are less busy, request less, or raise the usage thresholds of LoadAwareScheduling.",
    "reserved": "Wait until a Reservation ends, or ask whoever made it to let these pods use it.",
}
_NO_ROOM = "Wait for running pods to end, or add nodes."

RECREATE_BEYOND_MINIMUM = (
    "The scheduler can forget the pods of a gang beyond its minimum. If they stay pending once the minimum has "
    "started, delete them so that they are created again."
)


def retry_hint(wait: Wait) -> Iterator[Advice]:
    """For pods that exist and would start now.

    A refused pod goes back to the queue on an event that the refusing plug-in has registered, after a backoff of at
    most 10 s. Failing that, it goes back after five minutes, which the scheduler checks every 30 s.
    """
    if wait.planned or not wait.start.pods:
        return
    count, refusals = wait.start.pods, [pod.unscheduled for queued in wait.queued for pod in queued.existing]
    fit = "The pod fits" if wait.start.count == 1 else "1 pod fits" if count == 1 else f"{count:,} pods fit"
    fit += " now, as far as koordui can check" if wait.start.unchecked else " now"
    latest = "and otherwise within about five minutes."
    if wait.start.releasing:
        message = (
            f"{fit}, and koordui is about to lift its gate for budgets. That normally takes a few seconds. If the gate "
            "stays, ask an admin to check the overview for a finding about it."
        )
        yield Advice("retry", message)
        return
    if BEYOND_MINIMUM in wait.start.unchecked:
        yield Advice("retry", f"{fit}. {RECREATE_BEYOND_MINIMUM}")
        return
    if not any(refusals):
        message = (
            f"{fit}, and the scheduler has not reported an attempt yet. That normally takes a few seconds. "
            "If nothing happens, check that the scheduler is running."
        )
    elif any(words in refusal for refusal in refusals for words in _QUOTA_REFUSALS):
        message = (
            f"{fit}, although the quota was too small at the scheduler's last attempt. The scheduler will try "
            f"again shortly: within seconds when a quota changes or a pod is deleted, {latest}"
        )
    elif unchecked := wait.start.unchecked:
        claims = " Check that its PersistentVolumeClaims exist and are bound." if "volumes" in unchecked else ""
        message = (
            "The scheduler's last attempt failed, and koordui finds nothing in the way. The cause may be something "
            f"that it does not check: {', '.join(unchecked)}.{claims}"
        )
        yield Advice("unchecked", message)
        return
    else:
        message = (
            f"{fit}, although the scheduler's last attempt failed. The scheduler will try again shortly: within "
            f"seconds when a node changes or a pod is deleted, {latest}"
        )
    if wait.start.unchecked:
        message += f" If the wait goes on, look at what koordui does not check: {', '.join(wait.start.unchecked)}."
    yield Advice("retry", message)


def never_fits_hint(wait: Wait) -> Iterator[Advice]:
    if not wait.start.never_fits:
        return
    subject = "This pod" if wait.start.count == 1 else "Such a pod"
    if wait.start.diagnosis and wait.start.diagnosis.never_passes_load:
        message = (
            f"Waiting does not help. {subject} is above the usage thresholds even on an idle node. The scheduler "
            "estimates its usage from its requests, or from its limits if those are higher, so lower them. A larger "
            "node, or higher usage thresholds in LoadAwareScheduling, would also let it pass."
        )
        yield Advice("never_fits", message)
    elif absent := _offered_nowhere(wait):
        message = f"No node that the pod may use offers {listed(absent)}. {_how_to_offer(wait, absent)}"
        yield Advice("never_fits", message)
    elif wait.visible is None and (sizes := _largest_sizes(wait)):
        message = (
            f"{subject} can never fit, because a node has at most {sizes}. Use smaller pods, or add a larger node."
        )
        yield Advice("never_fits", message, mentions=(WHOLE_CLUSTER,))
    else:
        yield Advice("never_fits", f"Waiting does not help. {subject} is too large for the nodes, so request less.")


def _offered_nowhere(wait: Wait) -> set[str]:
    pod = wait.shapes[0][0]
    short = {name for blocker in wait.start.blockers if blocker.nodes for name in blocker.resources}
    requested = short & node_request_of(pod, wait.state.config).keys()
    return {name for name in requested if not wait.simulation.free_room(pod, name).largest}


def _how_to_offer(wait: Wait, absent: set[str]) -> str:
    """A webhook may have added these requests, and then the pod's owner cannot remove them."""
    nodes = wait.scenario.inputs.nodes.infos.values()
    nowhere = {name for name in absent if not any(info.allocatable.get(name) for info in nodes)}
    if not nowhere:
        return "Other nodes do, so check the pod's node selector and node affinity."
    if nowhere == {GPU_SHARED} and wait.state.config.manager.has(Capability.GPU_SHARED_GATE):
        return (
            "Koordinator's pod webhook adds it to every request for a share of a GPU. Nodes offer it once "
            "koord-manager has the feature gate EnableSyncGPUSharedResource turned on. In control mode, turn that "
            "on in koordui's options for the cluster."
        )
    if not nowhere.isdisjoint(COLOCATED_RESOURCES):
        return "A node offers batch and mid resources only if its colocation policy is enabled and its koordlet runs."
    if not nowhere.isdisjoint(DEVICE_NAMES):
        return (
            "A node offers Koordinator's device resources only if its koordlet reports healthy devices in the node's "
            "Device. Check that the nodes have such a Device."
        )
    return "Check how the name is spelt. If it is right, check that the device plug-in for it runs on the nodes."


def _largest_sizes(wait: Wait) -> str:
    """What the largest node has, of each resource that a pod requests more of."""
    for pod in (pod for pod, fitting in wait.shapes if not fitting):
        request = node_request_of(pod, wait.state.config)
        largest = {name: wait.simulation.free_room(pod, name).largest for name in request}
        if sizes := {name: most for name, most in largest.items() if 0 < most < request[name]}:
            return in_words(sizes)
    return ""


def is_full(wait: Wait) -> bool:
    """Whether the nodes that the pod may use have too little free even in sum, so that it is not fragmentation."""
    pod = wait.shapes[0][0]
    request = node_request_of(pod, wait.state.config)
    short = {name for blocker in wait.start.blockers if blocker.nodes for name in blocker.resources} & request.keys()
    return any(wait.simulation.free_room(pod, name).total < request[name] for name in short)


def no_fix_hint(wait: Wait) -> Iterator[Advice]:
    """What is left to do if no fix was found."""
    start, quota = wait.start, wait.blocker("quota")
    if not wait.scenario.inputs.nodes.infos and not start.refused and wait.visible is None:
        message = (
            "There are no nodes, so koordui cannot tell how much a quota can borrow, or whether the pods have room. "
            "If you are evaluating files, add the cluster's nodes to them."
        )
        yield Advice("no_nodes", message, mentions=(WHOLE_CLUSTER,))
    elif start.never_fits:
        return
    elif wait.blocker("borrowed"):
        message = (
            "Others hold what this quota is owed. Wait for their pods to end, or ask an editor of the whole cluster "
            "to reclaim it."
        )
        yield Advice("wait_for_borrowers", message)
    elif start.cause == "budget":
        message = "Wait until pods under the same budget end, or ask whoever sets that budget to raise it."
        yield Advice("wait_for_budget", message)
    elif start.diagnosis:
        codes = [blocker.code for blocker in start.blockers if blocker.nodes]
        lead = "No quota change starts more pods, because no node takes them. " if quota else ""
        yield Advice("no_room", lead + _NODE_HINTS.get(codes[0] if codes else "", _NO_ROOM))
    elif quota:
        yield Advice("no_quota_fix", _why_no_quota_fix(wait, quota.mentions[0]))
    elif start.cause == "gang" and not start.pods and all(queued.gang_key for queued in wait.queued):
        yield Advice("complete_gang", "Check that all the pods of the gang, and of its gang group, have been created.")


def _why_no_quota_fix(wait: Wait, name: str) -> str:
    tree = wait.state.tree
    if wait.visible is not None:
        return (
            "No change within your subtree was found that starts more pods. Request less, propose a higher limit, or "
            "ask someone with a role on the whole cluster."
        )
    if name in tree.detached:
        return "Move the quota under a parent that exists and is not one of its descendants."
    if name == SYSTEM:
        return f"{SYSTEM} cannot be edited. Request less, or use another quota."
    if tree.depths.get(name, 0) > MAX_DEPTH:
        return f"koordui does not suggest changes for quotas that are more than {MAX_DEPTH} levels deep."
    return (
        "koordui found no quota change that starts more pods and leaves the other quotas their mins. "
        "Wait for running pods to end, request less, or add nodes."
    )
