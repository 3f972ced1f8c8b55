"""Tags for who is owed what: ``{% load owed_tags %}``."""

from django import template

from koordui.core.koordinator_config import KoordinatorConfig
from quotas.engine.owed import Owed
from quotas.engine.start.claims import Holder, amount_in_words, amounts_in_words, outlook_in_words

register = template.Library()
register.filter("owed_amount", amount_in_words)
register.filter("owed_amounts", amounts_in_words)


@register.filter
def outlook(holder: Holder, config: KoordinatorConfig) -> str:
    return outlook_in_words(holder.outlook, config)


@register.simple_tag
def use_of_min(owed: Owed) -> str:
    """Such as ``2 GPU cards, and its min is 8 GPU cards``."""
    return f"{amounts_in_words(owed.used)}, and its min is {amounts_in_words(owed.mins)}"
