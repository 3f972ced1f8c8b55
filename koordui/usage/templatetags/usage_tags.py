"""The tags and filters that the usage pages load."""

from datetime import datetime
from decimal import Decimal

from django import template
from django.utils.html import format_html

from koordui.core.wording import counted
from koordui.usage import resources
from koordui.usage.quota_levels import NO_QUOTA
from koordui.usage.running_totals import HOUR
from noderesources.engine.cards import CARDS
from quotas.engine.records import BUILT_IN

register = template.Library()


@register.filter
def usage_title(resource: str) -> str:
    return resources.title_of(resource)


@register.simple_tag
def outside_badge(quota: str) -> str:
    """The built-in quotas get the pods that belong to no team."""
    is_outside = quota in (*BUILT_IN, NO_QUOTA)
    return format_html('<span class="badge">{}</span>', "Outside any quota") if is_outside else ""


@register.filter
def billed_title(resource: str, model: str) -> str:
    """On a statement, cards with no model are those of an unknown one."""
    return resources.title_of(resources.cards_of_model(model) if resource == CARDS else resource)


@register.filter
def unit_hour(resource: str) -> str:
    """Such as ``core-hour``."""
    return f"{resources.unit_of(resource).removesuffix('s') or 'unit'}-hour"


@register.filter
def money(amount: Decimal | None) -> str:
    return format_html('<span class="badge warn">{}</span>', "Unpriced") if amount is None else f"{amount:,f}"


@register.filter
def duration(hours: float) -> str:
    """Exact to the minute, such as ``26 hours 5 minutes``."""
    whole, minutes = divmod(round(hours * HOUR), HOUR)
    if whole and minutes:
        return f"{counted(whole, 'hour')} {counted(minutes, 'minute')}"
    return counted(whole, "hour") if whole else counted(minutes, "minute")


@register.filter
def wall_time(time: datetime) -> str:
    """In the zone that the time already has. Django's own filter would convert it to UTC."""
    return f"{time:%Y-%m-%d %H:%M}"


@register.filter
def figure(number: float | None) -> str:
    """With fewer decimals for a larger number. What is unknown is a dash, and never 0."""
    if not isinstance(number, int | float):
        return "\N{EN DASH}"
    places = 3 if number < 0.1 else 2 if number < 10 else 1 if number < 100 else 0
    return f"{number:,.{places}f}".rstrip("0").rstrip(".") if places else f"{number:,.0f}"
