"""The GPU account: the cards that pods hold and wait for, by model, whatever resource name they ask with.

The scheduler charges a quota only for the names in its max, and treats each name as a resource of its own. So its
figures cannot say how many cards a team has.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from koordui.core.constraints import NodeSelectorTerm
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod, request_of
from koordui.core.resources import add_to
from noderesources.engine.cards import cards_of_pod
from noderesources.engine.records import GPU_MODEL
from quotas.engine.demand import is_counted

CardsByModel = dict[str, int]
"""One card is `UNIT`. The key is a value of the Node label `GPU_MODEL`, or `UNKNOWN_MODEL`."""
UNKNOWN_MODEL = ""
"""The model of a node without the label, and of a pending pod that does not select exactly one model."""


class GpuSums(Struct, gc=False, omit_defaults=True):
    """The cards of some pods. A model with no cards is left out."""

    held: CardsByModel = {}
    """By pods on nodes."""
    waiting: CardsByModel = {}
    """What pending pods ask for."""
    non_preemptible_held: CardsByModel = {}
    non_preemptible_waiting: CardsByModel = {}


def model_of(pod: Pod, node_labels: Mapping[str, str]) -> str:
    """The model of the pod's node or, for a pending pod, the only model that it can get."""
    if pod.node:
        return node_labels.get(GPU_MODEL, UNKNOWN_MODEL)
    if GPU_MODEL in pod.node_selector or pod.node_affinity is None:
        return pod.node_selector.get(GPU_MODEL, UNKNOWN_MODEL)
    models = {model for term in pod.node_affinity.node_selector_terms if term.valid for model in _models_of(term)}
    return models.pop() if len(models) == 1 else UNKNOWN_MODEL


def _models_of(term: NodeSelectorTerm) -> list[str]:
    """The models that the term accepts. If it does not list them, that is `UNKNOWN_MODEL`."""
    rules = [rule for rule in term.match_expressions if rule.key == GPU_MODEL]
    listed = next((rule.values for rule in rules if rule.operator == "In"), None)
    if listed is None:
        return [UNKNOWN_MODEL]
    return [model for model in listed if all(rule.accepts(model) for rule in rules)]


def sum_gpus(
    pods: Iterable[Pod], labels_by_node: Mapping[str, Mapping[str, str]], config: KoordinatorConfig, now: float
) -> GpuSums:
    sums = GpuSums()
    for pod in pods:
        if (cards := cards_of_pod(pod, request_of(pod, config))) and is_counted(pod, config, now):
            amount = {model_of(pod, labels_by_node.get(pod.node, {})): cards}
            add_to(sums.held if pod.node else sums.waiting, amount)
            if not pod.preemptible:
                add_to(sums.non_preemptible_held if pod.node else sums.non_preemptible_waiting, amount)
    return sums


def merge_gpus(parts: Iterable[GpuSums]) -> GpuSums:
    sums = GpuSums()
    for part in parts:
        add_to(sums.held, part.held)
        add_to(sums.waiting, part.waiting)
        add_to(sums.non_preemptible_held, part.non_preemptible_held)
        add_to(sums.non_preemptible_waiting, part.non_preemptible_waiting)
    return sums
