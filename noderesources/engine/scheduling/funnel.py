"""Runs a pod's filters in the scheduler's order, and says how many nodes each one leaves and why."""

from collections.abc import Sequence
from heapq import nsmallest

from msgspec.structs import replace

from koordui.core.wording import counted
from noderesources.engine.scheduling.diagnosis import FilterResult, NodeCards, NodeDiagnosis
from noderesources.engine.scheduling.eligibility import Eligibility
from noderesources.engine.scheduling.filters import NodeFilter, PodFit, kept_by
from noderesources.engine.scheduling.topology import ExistingAntiAffinityFilter

_NODES_WITH_CARDS = 12


def diagnose(fit: PodFit, topology: Sequence[NodeFilter], tried: list[int] | None = None) -> NodeDiagnosis:
    """`tried` restricts the funnel to some nodes."""
    index = fit.snapshot.index
    eligibility = fit.eligibility if tried is None else Eligibility(index, fit.needs.rules, tried)
    results, nodes = list(eligibility.results), eligibility.nodes
    for node_filter in sorted([*fit.filters, *topology], key=lambda found: _position(found, fit)):
        kept = node_filter.keep(nodes)
        if len(kept) < len(nodes) or not isinstance(node_filter, ExistingAntiAffinityFilter):
            results.append(node_filter.result(nodes, kept))
        nodes = kept
    if not nodes and (held := _held_nodes(fit, topology, eligibility)):
        results.append(_held_result(fit, held))
    return NodeDiagnosis(
        nodes=len(index.nodes if tried is None else tried),
        filters=results,
        cards=_cards(fit, eligibility.nodes),
        never_fits=not nodes and _never_fits(fit, eligibility.nodes),
    )


def _position(node_filter: NodeFilter, fit: PodFit) -> int:
    is_required = node_filter is fit.reservations and fit.needs.requires_reservation
    if is_required and not any(map(fit.usable_holds, fit.reserved_nodes)):
        return -1  # The plug-in's PreFilter refuses the pod.
    return list(fit.profile.plugins["filter"]).index(node_filter.plugin)


def _never_fits(fit: PodFit, eligible: list[int]) -> bool:
    large = fit.resources.large_enough(eligible) if fit.resources in fit.filters else eligible
    return bool(eligible) and not (large and (fit.devices is None or fit.devices.could_ever_fit(large)))


def _held_nodes(fit: PodFit, topology: Sequence[NodeFilter], eligibility: Eligibility) -> list[int]:
    """The nodes that the pod would fit if they had no Reservations."""
    if fit.needs.requires_reservation:
        return []
    nodes = [node for node, holds in fit.table.holds.items() if holds and node in eligibility.members]
    if not nodes:
        return []
    needs = replace(fit.needs, reservations=frozenset(), ignores_reservations=True)
    return kept_by([*PodFit(fit.snapshot, fit.table, fit.profile, needs).filters, *topology], nodes)


def _held_result(fit: PodFit, nodes: list[int]) -> FilterResult:
    holds = [hold for node in nodes for hold in fit.table.holds[node]]
    others = sum(hold.reservation.name not in fit.needs.reservations for hold in holds)
    why = "The pod cannot use that room, because it does not fit within one of its own Reservations."
    if others:
        why = f"The pod does not match the owners of {'that Reservation' if len(holds) == 1 else 'those Reservations'}."
        why = why if others == len(holds) else f"The pod does not match the owners of {others:,} of them."
    message = (
        f"The pod would fit on {counted(len(nodes), 'node')}, but {counted(len(holds), 'Reservation')} "
        f"{'holds' if len(holds) == 1 else 'hold'} the room there. {why}"
    )
    return FilterResult("reserved", len(nodes), 0, "have room that no Reservation holds", message)


def _cards(fit: PodFit, eligible: list[int]) -> list[NodeCards]:
    if fit.devices is None or not (fit.needs.devices and fit.needs.devices.gpus):
        return []
    column = fit.table.devices
    percents = column.mapped(lambda devices: devices.used_percent() if devices else ())
    ranks = {}
    for code in set(map(column.codes.__getitem__, eligible)):
        if used := percents[code]:
            ranks[code] = -used.count(0), -sum(100 - percent for percent in used if percent is not None)
    best = set(nsmallest(_NODES_WITH_CARDS, ranks, key=ranks.__getitem__))
    codes, names = column.codes, fit.snapshot.index.nodes
    nodes = nsmallest(_NODES_WITH_CARDS, [(ranks[codes[node]], node) for node in eligible if codes[node] in best])
    return [NodeCards(names[node].name, percents[codes[node]]) for _, node in nodes]
