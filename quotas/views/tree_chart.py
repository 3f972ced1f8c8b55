"""The quota tree as an icicle chart. It draws a limited number of boxes, however many quotas there are."""

from typing import Any, NamedTuple

from django.urls import reverse

from koordui.core.units import humanize, scaled
from koordui.web import charts
from quotas.engine.amounts import excess_over
from quotas.models import QuotaSizes
from quotas.views.tree_outline import Outline

_MAX_SIBLINGS = 24
_MAX_EXPANDED = 40
_LEVELS_IN_VIEW = 4
_LAYOUT = {"margin": {"t": 22, "r": 0, "b": 0, "l": 0}, "uniformtext": {"minsize": 11, "mode": "hide"}}
_TOP = "/"
"""The id of the outermost box. No quota can have this name."""


class _Box(NamedTuple):
    id: str
    parent: str
    label: str
    amount: int
    colour: str = "surface-soft"
    tooltip: str = ""
    href: str = ""


def icicle(outline: Outline, cluster: str, resource: str, measure: str) -> charts.Figure | None:
    """A click zooms in on a parent, opens its subtree if its children are not drawn, or opens a leaf's page."""
    amounts = {
        name: max((sizes.quota.min if measure == "min" else getattr(sizes, measure)).get(resource, 0), 0)
        for name, sizes in outline.sizes.items()
    }
    if not (total := sum(amounts[name] for name in outline.children.get("", ()))):
        return None
    boxes, expanded = [_Box(_TOP, "", "All", total)], [""]
    for parent in expanded:
        largest_first = sorted(filter(amounts.get, outline.children[parent]), key=amounts.__getitem__, reverse=True)
        for name in largest_first[:_MAX_SIBLINGS]:
            href = ""
            if name not in outline.children:
                href = reverse("quota", args=[cluster, name])
            elif len(expanded) > _MAX_EXPANDED:
                href = reverse("quota-tree", args=[cluster], query={"root": name, "resource": resource})
            else:
                expanded.append(name)
            colour, tooltip = _colour(outline.sizes[name], resource), _tooltip(outline.sizes[name], resource)
            boxes.append(_Box(name, parent or _TOP, name, amounts[name], colour, tooltip, href))
        if rest := largest_first[_MAX_SIBLINGS:]:
            amount = sum(amounts[name] for name in rest)
            boxes.append(_Box(f"{parent}/rest", parent or _TOP, f"{len(rest):,} smaller", amount))
    return charts.figure(_trace(boxes, resource), height=190, **_LAYOUT)


def _colour(sizes: QuotaSizes, resource: str) -> str:
    used = {resource: sizes.used.get(resource, 0)}
    if excess_over(used, sizes.runtime):
        return "box-over"
    above_min = excess_over(used, {resource: sizes.quota.min.get(resource, 0)})
    return "box-borrowed" if sizes.runtime and above_min else "box-own"


def _tooltip(sizes: QuotaSizes, resource: str) -> str:
    values = {"Used": sizes.used, "Runtime": sizes.runtime, "Min": sizes.quota.min, "Max": sizes.quota.max}
    return "<br>".join(
        f"{label}: {humanize(amounts[resource], resource)}" for label, amounts in values.items() if resource in amounts
    )


def _trace(boxes: list[_Box], resource: str) -> dict[str, Any]:
    # Plotly gets each box's remainder. It would refuse totals, since children can add up to more than their parent.
    own = {box.id: box.amount for box in boxes}
    for box in boxes[1:]:
        own[box.parent] -= box.amount
    return {
        "type": "icicle",
        "ids": [box.id for box in boxes],
        "parents": [box.parent for box in boxes],
        "labels": [charts.text(box.label) for box in boxes],
        "values": [scaled(max(own[box.id], 0), resource) for box in boxes],
        "text": [humanize(box.amount, resource) for box in boxes],
        "hovertext": [box.tooltip or humanize(box.amount, resource) for box in boxes],
        "customdata": [{"href": box.href} for box in boxes],
        "marker": {
            "colors": [f"var(--{box.colour})" for box in boxes],
            "line": {"color": "var(--surface)", "width": 2},
        },
        "textfont": {"color": "var(--text)"},
        "hovertemplate": "<b>%{label}</b><br>%{hovertext}<extra></extra>",
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "maxdepth": _LEVELS_IN_VIEW,
    }
