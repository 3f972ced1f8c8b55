"""The nodes on which preemption could make room, found from the sums of their pods alone."""

from bisect import bisect_left
from collections.abc import Sequence

from koordui.core.pods import Pod
from koordui.core.resources import Resources
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.filters import FilterPlugin, rejected
from noderesources.engine.scheduling.node_info import PODS, is_protected
from noderesources.engine.scheduling.pod_fit import PodFit

_PRIORITY_TIERS = 4
"""The nodes are ranked in at most this many steps of priority, however many priorities there are."""

Evicted = Sequence[tuple[Pod, Resources]]
"""The pods that have already left, with their requests. The snapshot's sums still include them."""


def candidate_nodes(
    fit: PodFit, topology: Sequence[FilterPlugin], priority: int, evicted: Evicted, spare_protected: bool
) -> list[int]:
    """In the order of their names."""
    if not (lower := _priorities_below(fit, priority)):
        return []
    nodes = _with_room(fit, fit.eligibility.nodes, lower[-1], evicted, spare_protected)
    for plugin in (*topology, *fit.filters) if nodes else ():
        nodes = plugin.curable(nodes)
    return nodes


def _priorities_below(fit: PodFit, priority: int) -> list[int]:
    return fit.snapshot.priorities[: bisect_left(fit.snapshot.priorities, priority)]


def ranked_candidates(fit: PodFit, topology: Sequence[FilterPlugin], priority: int, evicted: Evicted) -> list[int]:
    if not (left := candidate_nodes(fit, topology, priority, evicted, spare_protected=False)):
        return []
    lower = _priorities_below(fit, priority)
    ordered: list[int] = []
    step = -(-len(lower) // _PRIORITY_TIERS)
    for up_to in lower[step - 1 : -1 : step]:
        tier = _with_room(fit, left, up_to, evicted, spare_protected=False)
        ordered += _by_shortfall(fit, tier)
        left = rejected(left, tier)
    return ordered + _by_shortfall(fit, left)


def _with_room(fit: PodFit, nodes: list[int], up_to: int, evicted: Evicted, spare_protected: bool) -> list[int]:
    """The nodes that have pods of at most this priority, and room without them."""
    snapshot = fit.snapshot
    gone = [
        (snapshot.index.positions[pod.node], request)
        for pod, request in evicted
        if priority_of(pod, snapshot.config) <= up_to and not (spare_protected and is_protected(pod))
    ]

    def preemptible(resource: str) -> list[int]:
        column = snapshot.preemptible(resource, up_to, spare_protected)
        if gone:
            column = list(column)
            for node, request in gone:
                column[node] -= request.get(resource, 0)
        return column

    request = fit.resources.request if fit.resources in fit.filters else {}
    # Few nodes have an extended resource, so those rule out the most.
    for resource in sorted(request, key=lambda name: "/" not in name):
        free, freed, amount = fit.resources.column(resource, nodes), preemptible(resource), request[resource]
        if not (nodes := [node for node in nodes if free[node] >= amount or free[node] + freed[node] >= amount]):
            return []
    pods = preemptible(PODS)
    return [node for node in nodes if pods[node]]


def _by_shortfall(fit: PodFit, nodes: list[int]) -> list[int]:
    shortfall = dict.fromkeys(nodes, 0.0)
    for resource, amount in fit.resources.request.items():
        for node, free in zip(nodes, fit.resources.free(resource, nodes), strict=True):
            if free < amount:
                shortfall[node] += (amount - free) / amount
    return sorted(nodes, key=shortfall.__getitem__)
