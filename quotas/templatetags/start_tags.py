"""Tags for the answer to whether a workload starts: ``{% load start_tags %}``."""

from typing import get_args

from django import template
from django.utils.html import format_html, format_html_join

from koordui.core.wording import counted
from noderesources.engine.scheduling.diagnosis import FilterCode, NodeCards
from quotas.engine.start.results import Blocker, Start

register = template.Library()

CAUSE_LABELS = {
    "webhook": "Refused by a webhook",
    "scheduler": "Scheduler name",
    "gated": "Scheduling gate",
    "gang": "Gang",
    "quota": "Quota",
    "budget": "Budget",
    "borrowed": "Lent to others",
    "cordoned": "Cordoned nodes",
    "taint": "Taints",
    "selector": "Node selector",
    "ports": "Host ports",
    "resources": "No room on nodes",
    "reserved": "Reservations",
    "spread": "Topology spread",
    "pod_affinity": "Pod affinity",
    "load": "Node load",
    "devices": "GPU cards",
}
"""A few words for each blocker code, in the order in which a pod meets the checks."""
_UNCHECKED = {
    "volumes": "Whether its volume claims exist, and can be bound on the node.",
    "dra": "Whether its resource claims (Dynamic Resource Allocation) can be met.",
    "numa": "Whether its cpus and devices fit within a node's NUMA zones.",
    "network topology": "Whether the gang fits within one part of the network.",
    "rdma": "Whether a node has the RDMA devices that it requests.",
}


@register.filter
def cause_label(code: str) -> str:
    return CAUSE_LABELS[code]


@register.filter
def start_tone(start: Start) -> str:
    """Green is for an answer that is certain, so it is not used when something is unchecked."""
    if start.blockers:
        return "bad" if start.refused else "warn"
    return "ok" if start.pods and not start.unchecked else "info"


@register.filter
def start_label(start: Start) -> str:
    if start.blockers:
        return CAUSE_LABELS[start.cause]
    return "No blocker found" if start.unchecked or not start.pods else "Can start"


@register.filter
def only_unchecked(start: Start) -> bool:
    """Whether nothing stops the pods, unless it is something that koordui does not check."""
    return bool(start.unchecked) and not start.blockers


@register.filter
def main_cause(start: Start) -> str:
    """The summary without the outcome, which a page sets apart."""
    return start.summary.removeprefix(start.outcome).strip()


@register.filter
def other_blockers(start: Start) -> list[Blocker]:
    """Those that are in neither the summary nor the funnel.

    A subtree user has no funnel. Outside it, a filter that only narrows the choice of nodes would read as a fault.
    """
    drawn = {blocker.message for blocker in [one for one in start.blockers if one.code in get_args(FilterCode)][1:]}
    if start.diagnosis:
        drawn = {step.message for step in start.diagnosis.filters}
    return [
        blocker for blocker in start.blockers if blocker.message not in drawn and blocker.message not in start.summary
    ]


@register.filter
def unchecked_meaning(name: str) -> str:
    return _UNCHECKED.get(name, "")


@register.simple_tag
def card_cells(cards: NodeCards) -> str:
    """One box for each GPU card of a node. A box differs by its fill and its text, and not only by its colour."""
    states = [_card_state(used) for used in cards.used]
    words = ", ".join(title for _, _, title, _ in states)
    boxes = format_html_join("", '<i class="{}" style="--used:{}%" title="{}">{}</i>', states)
    label = f"{counted(len(states), 'card')}: {words}"
    return format_html('<span class="card-cells" role="img" aria-label="{}">{}</span>', label, boxes)


def _card_state(used: int | None) -> tuple[str, int, str, str]:
    """A card's class, how far its box is filled, its description and the text in its box."""
    if used is None:
        return "unhealthy", 0, "unhealthy", "×"
    if used <= 0:
        return "free", 0, "free", ""
    return ("full", 100, "full", "") if used >= 100 else ("partial", used, f"{used}% used", str(used))


@register.filter
def free_cards(cards: NodeCards) -> int:
    return cards.used.count(0)
