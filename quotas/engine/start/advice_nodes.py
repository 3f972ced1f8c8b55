"""Fixes on the nodes: uncordon some, or move the few pods that keep one from being free."""

from collections.abc import Iterator
from heapq import nsmallest

from msgspec.structs import replace

from koordui.core.constraints import CORDON, Toleration
from koordui.core.pods import Pod, node_request_of
from koordui.core.problems import WHOLE_CLUSTER
from koordui.core.wording import counted
from noderesources.engine.inputs import priority_of
from noderesources.engine.preview import describe_nodes
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_pods import tolerating
from quotas.engine.start.advice_trials import Fix, Wait
from quotas.engine.start.preemption import nodes_freed

_NODES_COMPARED = 8
_MAX_MOVED = 8


def uncordon(wait: Wait) -> Iterator[Fix]:
    """As few nodes as take the waiting pods. A node that is not ready was probably cordoned for that reason."""
    if not wait.blocker("cordoned"):
        return
    simulation, snapshot = wait.simulation, wait.scenario.inputs.nodes
    pod, fitting = wait.shapes[0]
    tolerant = tolerating((Toleration(CORDON.key, "Exists"),), pod)
    opened = (snapshot.infos[name].node for name in sorted(set(simulation.feasible_nodes(tolerant)) - fitting))
    if not (candidates := [node for node in opened if node.ready and not node.deleting]):
        return
    checkpoint, chosen = simulation.checkpoint(), []
    count = next(queued.count for queued in wait.queued if queued.pod is pod)
    # The pods of a gang all wait, even those that the other nodes have room for.
    while wait.blocker("gang") and count and simulation.place(pod):
        count -= 1
    count = min(count, wait.start.waiting)
    for node in candidates:
        before = count
        while count and simulation.place_on(tolerant, node.name):
            count -= 1
        if count < before:
            chosen.append(node)
    simulation.rollback(checkpoint)
    if not (names := tuple(node.name for node in chosen)):
        return
    nodes = [
        replace(node, cordoned=False, taints=tuple(taint for taint in node.taints if taint.key != CORDON.key))
        for node in chosen
    ]
    message = f"Uncordon {describe_nodes(names)}, if the reason for the cordon has passed."
    after = replace(wait.contested, inputs=replace(wait.scenario.inputs, nodes=snapshot.with_nodes(nodes)))
    yield Fix(Advice("uncordon", message, mentions=(WHOLE_CLUSTER,), nodes=names), after)


def free_a_node(wait: Wait) -> Iterator[Fix]:
    """For a pod that fits no node although it would fit an empty one."""
    diagnosis = wait.start.diagnosis
    if not (wait.blocker("resources") or wait.blocker("devices")) or not diagnosis or diagnosis.never_fits:
        return
    pod, fitting = wait.shapes[0]
    if fitting:
        return
    names = [cards.node for cards in diagnosis.cards[:_NODES_COMPARED]] or _closest_nodes(wait, pod)
    freed = list(nodes_freed(wait.simulation, pod, names, _is_movable))
    options = [(name, _fewest(wait, pod, name, leaving)) for name, leaving in freed]
    name, pods = min(options, key=lambda option: len(option[1]), default=("", []))
    if not 0 < len(pods) <= _MAX_MOVED:
        return
    keys = tuple(sorted(other.key for other in pods))
    subject = f"The pod {keys[0]} is all that keeps"
    if len(keys) > 1:
        subject = f"These {counted(len(keys), 'pod')} are all that keep"
    message = f"{subject} {name} from having room{': ' + ', '.join(keys) if len(keys) > 1 else ''}. "
    message += f"Wait until {'it ends' if len(keys) == 1 else 'they end'}, or ask the owner to stop or move "
    message += "it." if len(keys) == 1 else "them."
    yield Fix(Advice("free_node", message, mentions=(WHOLE_CLUSTER,), pods=keys), wait.contested.without(pods))


def _is_movable(pod: Pod) -> bool:
    """A DaemonSet's pod and a static pod would come straight back."""
    return not pod.belongs_to_node and pod.namespace != "kube-system"


def _closest_nodes(wait: Wait, pod: Pod) -> list[str]:
    """The nodes that lack the smallest part of what the pod requests, among those that are large enough."""
    infos, request = wait.scenario.inputs.nodes.infos, node_request_of(pod, wait.state.config)
    asked = [(name, amount) for name, amount in request.items() if amount]

    def lacking(name: str) -> float:
        allocatable, requested = infos[name].allocatable, infos[name].requested
        if any(amount > allocatable.get(resource, 0) for resource, amount in asked):
            return float("inf")
        return sum(max(requested.get(key, 0) + amount - allocatable[key], 0) / amount for key, amount in asked)

    return nsmallest(_NODES_COMPARED, wait.simulation.eligible_nodes(pod), key=lacking)


def _fewest(wait: Wait, pod: Pod, name: str, leaving: list[Pod]) -> list[Pod]:
    """Evicts them all, and puts back each that the pod still fits beside: the most important and the smallest first."""
    simulation, config = wait.simulation, wait.state.config
    request = node_request_of(pod, config)

    def order(other: Pod) -> tuple[bool, int, float, str]:
        held = node_request_of(other, config)
        size = sum(held.get(resource, 0) / amount for resource, amount in request.items() if amount)
        return other.preemptible, -priority_of(other, config), size, other.key

    checkpoint, needed = simulation.checkpoint(), []
    simulation.evict(*leaving)
    for other in sorted(leaving, key=order):
        simulation.restore(other)
        if not simulation.fits(pod, name):
            simulation.evict(other)
            needed.append(other)
    simulation.rollback(checkpoint)
    return needed
