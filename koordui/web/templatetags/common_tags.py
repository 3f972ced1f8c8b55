"""Template tags and filters, available everywhere."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from django import template
from django.template import RequestContext
from django.templatetags.static import static
from django.urls import reverse
from django.utils.html import format_html, json_script

from koordui.core import quantity, units
from koordui.web.charts import Figure

register = template.Library()


@register.filter
def amount(value: int | None, resource: str) -> str:
    """Rounded for reading, with the exact quantity on hover. An unset value shows as a dash, and zero as 0."""
    if not isinstance(value, int):
        return format_html('<span class="muted" title="Not set">{}</span>', "–")
    return format_html(
        '<span title="{}">{}</span>', quantity.format_quantity(value, resource), units.humanize(value, resource)
    )


@register.filter
def delta(value: int, resource: str) -> str:
    if not value:
        return ""
    direction, sign = ("up", "+") if value > 0 else ("down", "−")
    return format_html('<span class="delta {}">{}{}</span>', direction, sign, units.humanize(abs(value), resource))


@register.filter
def resource_label(resource: str) -> str:
    return units.title_of(resource)


@register.filter
def percent_of(part: float, whole: float) -> float:
    return round(100 * part / whole, 1) if whole else 0


@register.filter
def get(mapping: Mapping[Any, Any] | None, key: object) -> Any:
    return mapping.get(key) if mapping else None


def _moment(time: datetime | float) -> datetime:
    return time if isinstance(time, datetime) else datetime.fromtimestamp(time, UTC)


@register.filter
def age(time: datetime | float | None) -> str:
    """Such as "3 min ago", which the browser keeps current, with the full time on hover."""
    if not time:
        return "never"
    moment = _moment(time)
    return format_html('<time data-age datetime="{0}" title="{1}">{1}</time>', moment.isoformat(), utc_time(moment))


@register.filter
def utc_time(time: datetime | float) -> str:
    return f"{_moment(time).astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


@register.simple_tag
def icon(name: str) -> str:
    return format_html(
        '<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>', static("koordui/icons.svg"), name
    )


@register.simple_tag(takes_context=True)
def link(
    context: RequestContext,
    label: str,
    route: str,
    *args: object,
    symbol: str = "",
    exact: bool = False,
    section: str = "",
) -> str:
    """A link in the menu or in a row of tabs. It is marked as current on its own page and on those under it.

    With the route of a `section`, it is marked on all the pages under that one instead.
    """
    url = reverse(route, args=args)
    path = context.request.path
    here = path == url if exact else path.startswith(reverse(section, args=args) if section else url)
    current = "page" if here else "false"
    return format_html('<a href="{}" aria-current="{}">{}{}</a>', url, current, symbol and icon(symbol), label)


@register.simple_tag(takes_context=True)
def sortable(context: RequestContext, label: str, field: str, numeric: bool = False) -> str:
    """A column heading that sorts the table. Numbers sort largest first."""
    query = context.request.GET.copy()
    order = {field: "ascending", f"-{field}": "descending"}.get(query.get("ordering", ""), "none")
    query["ordering"] = f"-{field}" if order == "ascending" or (numeric and order == "none") else field
    query.pop("page", None)
    heading = '<th scope="col" class="{}" aria-sort="{}"><a href="?{}" data-swap>{}</a></th>'
    return format_html(heading, "num" if numeric else "", order, query.urlencode(), label)


@register.simple_tag
def chart(identifier: str, figure: Figure, description: str) -> str:
    """`description` is what a screen reader says in place of the chart."""
    plot = '<div class="plot" data-keep role="img" aria-label="{}" style="height:{}px"></div>'
    inner = format_html(plot, description, figure["layout"]["height"])
    return format_html('<div class="chart" id="{}">{}{}</div>', identifier, json_script(figure), inner)
