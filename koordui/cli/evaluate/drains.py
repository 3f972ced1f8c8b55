"""Takes nodes and their pods out of the objects, for ``--drain``, ``--delete-node`` and new ``NoExecute`` taints."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from koordui.cli.evaluate.objects import ObjectStore
from koordui.core.nodes import NODE, Node
from koordui.core.pods import POD, Pod
from koordui.core.problems import Problem
from koordui.core.wording import listed
from quotas.engine.amounts import excess_over
from quotas.engine.start.settling import EvictedBy, is_replaced
from quotas.engine.what_if_nodes import cordoned, leaves_with_drain, leaves_with_taint, select_nodes
from quotas.engine.what_if_pods import Evicted


class Drain(NamedTuple):
    nodes: dict[str, Node | None]
    """The drained nodes as they are afterwards. None for one that is deleted."""
    evicted: Evicted

    def made_in(self, objects: ObjectStore, replacement: Callable[[Pod], Pod]) -> ObjectStore:
        pods = {key: replacement(pod) if is_replaced(pod) else None for key, (pod, _) in self.evicted.items()}
        return objects.with_records(NODE, self.nodes).with_records(POD, pods)


def plan_drain(before: ObjectStore, applied: ObjectStore, drain: Iterable[str], delete: Iterable[str]) -> Drain:
    """Raises Invalid if a name or a selector finds no node."""
    old, new = before.by_key(NODE), applied.by_key(NODE)
    drained, deleted = _select(applied, drain, "drain"), _select(applied, delete, "delete-node")
    nodes = {name: None if name in deleted else cordoned(new[name]) for name in sorted(drained | deleted)}
    tainted = {name for name, node in old.items() if node.taints != new[name].taints}
    evicted: dict[str, tuple[Pod, EvictedBy]] = {}
    for pod in applied.all(POD) if nodes or tainted else ():
        if pod.node in nodes and leaves_with_drain(pod, pod.node in deleted):
            evicted[pod.key] = pod, "drain"
        elif pod.node in tainted and leaves_with_taint(pod, old[pod.node], new[pod.node]):
            evicted[pod.key] = pod, "taint"
    return Drain(nodes, evicted)


def shrunk_nodes(before: ObjectStore, applied: ObjectStore, drain: Drain) -> Iterator[Problem]:
    """Setting a node's allocatable to zero looks like a drain, but it costs the borrowers and not the node's pods."""
    staying = (pod for pod in applied.all(POD) if not (pod.finished or pod.key in drain.evicted))
    occupied, new = {pod.node for pod in staying if not pod.belongs_to_node}, applied.by_key(NODE)
    for name, old in before.by_key(NODE).items():
        kept = dict.fromkeys(old.allocatable, 0) | new[name].allocatable
        if name in occupied and (lowered := excess_over(old.allocatable, kept)):
            message = (
                f"The applied Node {name} has less {listed(lowered)} in status.allocatable than before. That lowers "
                f"the cluster total, but evicts none of its pods. To take the node out, use --delete-node {name}."
            )
            yield Problem("node_shrinks", name, "status.allocatable", message)


def _select(objects: ObjectStore, given: Iterable[str], option: str) -> set[str]:
    """No node has these characters in its name, so a value with one of them is a label selector."""
    nodes, chosen = objects.by_key(NODE), set[str]()
    for text in given:
        names, selector = ([], text) if set(text) & set("=!(") else ([text], "")
        chosen.update(select_nodes(nodes, names, selector, option))
    return chosen
