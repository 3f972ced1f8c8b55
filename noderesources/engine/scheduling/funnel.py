"""Runs a pod's filters in the scheduler's order, and says how many nodes each one leaves and why."""

from collections.abc import Sequence
from heapq import nsmallest

from msgspec.structs import replace

from koordui.core.quantity import UNIT
from koordui.core.wording import counted
from noderesources.engine.names import PLUGIN_GPU
from noderesources.engine.scheduling.devices import NodeDevices
from noderesources.engine.scheduling.diagnosis import FilterResult, NodeCards, NodeDiagnosis
from noderesources.engine.scheduling.eligibility import Eligibility, nodes_that
from noderesources.engine.scheduling.filters import FilterPlugin, LoadFilter, kept_by
from noderesources.engine.scheduling.pod_fit import PodFit
from noderesources.engine.scheduling.topology import ExistingAntiAffinityFilter

_NODES_WITH_CARDS = 12
_MOST_CARDS = 64
"""A time-slicing device plug-in can report hundreds."""


def diagnose(fit: PodFit, topology: Sequence[FilterPlugin], tried: list[int] | None = None) -> NodeDiagnosis:
    """`tried` restricts the funnel to some nodes."""
    index = fit.snapshot.index
    eligibility = fit.eligibility if tried is None else Eligibility(index, fit.needs.rules, tried)
    results, nodes = list(eligibility.results), eligibility.nodes
    order = list(fit.profile.plugins["filter"])
    for plugin in sorted(
        [*fit.filters, *topology], key=lambda found: -1 if found.runs_first else order.index(found.plugin)
    ):
        kept = plugin.keep(nodes)
        if len(kept) < len(nodes) or not isinstance(plugin, ExistingAntiAffinityFilter):
            results.append(plugin.result(nodes, kept))
        nodes = kept
    if not nodes and (held := _held_nodes(fit, topology, eligibility)):
        results.append(_held_result(fit, held))
    never_fits = never_passes_load = False
    load = next((found for found in fit.filters if isinstance(found, LoadFilter)), None)
    passes = load.any_passes_if_idle if load else bool
    if not nodes and eligibility.selected and not passes(large_enough(fit, eligibility.nodes)):
        large = large_enough(fit, eligibility.selected)
        if (suitable := load.keep(large, idle=True) if load else large) or not eligibility.nodes:
            results = _blaming_closed_nodes(results, eligibility, suitable)
        else:
            never_fits, never_passes_load = True, bool(large)
            if load and large:
                results = _blaming_thresholds(results, load.explain_never(large))
    return NodeDiagnosis(
        nodes=len(index.nodes if tried is None else tried),
        filters=results,
        cards=_cards(fit, eligibility.nodes),
        never_fits=never_fits,
        never_passes_load=never_passes_load,
    )


def large_enough(fit: PodFit, nodes: list[int]) -> list[int]:
    """The nodes that would have room for the pod if they were empty."""
    large = fit.resources.large_enough(nodes) if fit.resources in fit.filters else nodes
    return fit.devices.large_enough(large) if fit.devices else large


def _blaming_closed_nodes(
    results: list[FilterResult], eligibility: Eligibility, suitable: list[int]
) -> list[FilterResult]:
    """All the nodes that are meant for the pod are cordoned or tainted. What the others lack matters less."""
    nodes = suitable or eligibility.selected
    code, closed = eligibility.closed_by(nodes)
    if len(nodes) == sum(step.rejected for step in results):
        return results  # There are no others.
    if len(nodes) == len(eligibility.selected):
        subject = nodes_that(len(nodes), "matches", "match") + " the pod's node selector and affinity"
    else:
        subject = nodes_that(len(nodes), "is", "are") + " large enough for the pod's request"
    message = f"{subject}, but {'it' if len(nodes) == 1 else 'they'} {closed}."
    return [replace(step, message=message, main=True) if step.code == code else step for step in results]


def _blaming_thresholds(results: list[FilterResult], never: str) -> list[FilterResult]:
    """If earlier filters leave no node for the thresholds to reject, the last of those filters also tells of them."""
    rejecting = [step for step in results if step.rejected]
    main = next((step for step in rejecting if step.code == "load"), rejecting[-1])
    message = never if main.code == "load" else f"{main.message} {never}"
    return [replace(step, message=message, main=True) if step is main else step for step in results]


def _held_nodes(fit: PodFit, topology: Sequence[FilterPlugin], eligibility: Eligibility) -> list[int]:
    """The nodes that the pod would fit if they had no Reservations."""
    if fit.needs.requires_reservation:
        return []
    nodes = [node for node, holds in fit.table.holds.items() if holds and node in eligibility.members]
    if not nodes:
        return []
    needs = replace(fit.needs, reservations=frozenset(), ignores_reservations=True)
    return kept_by([*PodFit(fit.snapshot, fit.table, fit.profile, needs).filters, *topology], nodes)


def _held_result(fit: PodFit, nodes: list[int]) -> FilterResult:
    names = [hold.reservation.name for node in nodes for hold in fit.table.holds[node]]
    why = "A Reservation keeps its room for the pods that match its owners."
    if fit.needs.reservations.issuperset(names):
        why = "The pod is one of the owners, but it can use only one Reservation, and it fits with none of them."
    message = (
        f"The pod would fit on {counted(len(nodes), 'node')}, but {counted(len(names), 'Reservation')} "
        f"{'holds' if len(names) == 1 else 'hold'} the room there. {why}"
    )
    return FilterResult("reserved", len(nodes), 0, "have room that no Reservation holds", message)


def _cards(fit: PodFit, eligible: list[int]) -> list[NodeCards]:
    if not (fit.needs.devices.gpus if fit.needs.devices else PLUGIN_GPU in fit.request):
        return []
    devices = fit.table.devices
    columns = devices.codes, fit.snapshot.allocatable[PLUGIN_GPU], fit.table.free[PLUGIN_GPU]
    states = list(zip(*(map(column.__getitem__, eligible) for column in columns), strict=True))
    cards = {state: used for state in set(states) if (used := _used_percent(devices.values[state[0]], *state[1:]))}
    ranks = {
        state: (-used.count(0), sum(percent - 100 for percent in used if percent)) for state, used in cards.items()
    }
    best = {
        state: ranks[state] for state in nsmallest(_NODES_WITH_CARDS, ranks, key=lambda state: (ranks[state], state))
    }
    ranked = [(best[state], node, state) for node, state in zip(eligible, states, strict=True) if state in best]
    records = fit.snapshot.index.nodes
    return [NodeCards(records[node].name, cards[state]) for _, node, state in nsmallest(_NODES_WITH_CARDS, ranked)]


def _used_percent(devices: NodeDevices | None, allocatable: int, free: int) -> tuple[int | None, ...]:
    """DeviceShare does not know which cards kube-scheduler's pods have, or those of a node without a Device.

    The node's ``nvidia.com/gpu`` still tells how many are taken.
    """
    used = (devices.used_percent() if devices else ()) or (0,) * min(allocatable // UNIT, _MOST_CARDS)
    unknown = (allocatable - free) // UNIT - used.count(100)
    taken = [position for position, percent in enumerate(used) if percent == 0][: max(unknown, 0)]
    return tuple(100 if position in taken else percent for position, percent in enumerate(used))
