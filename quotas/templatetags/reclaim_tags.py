"""Filters for the pages that show a reclaim."""

from django import template

from koordui.core.quantity import parse_quantity
from koordui.core.resources import parse_resources
from koordui.core.units import humanize
from noderesources.engine.cards import CARDS, humanize_cards
from quotas.engine.start.claims import amount_in_words, cards_first
from quotas.engine.start.holdings import amounts_of
from quotas.engine.start.results import Start

register = template.Library()


@register.filter
def held(quantity: str, resource: str) -> str:
    amount = parse_quantity(quantity)
    return humanize_cards(amount) if resource == CARDS else humanize(amount, resource)


@register.filter
def requested(request: dict[str, str]) -> list[str]:
    """Each amount of a request, with the cards first."""
    amounts = amounts_of(parse_resources(request))
    return [amount_in_words(amounts[name], name) for name in cards_first(amounts)]


@register.filter
def membership(workload: str) -> str:
    """What a pod belongs to, given its ``namespace/Kind/name``."""
    _, kind, name = workload.split("/", 2)
    return {"Pod": "It has no controller", "Gang": f"Member of the gang {name}"}.get(kind, f"{kind} {name}")


@register.filter
def is_owed(start: Start) -> bool:
    return any(blocker.code == "borrowed" for blocker in start.blockers)
