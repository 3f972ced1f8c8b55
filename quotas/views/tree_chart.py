"""The tree as an icicle chart, of a bounded size however many quotas there are."""

from typing import Any, NamedTuple

from django.urls import reverse

from koordui.core.units import humanize, scaled
from koordui.web import charts
from quotas.engine.amounts import excess_over
from quotas.views.tree_outline import Outline, Sizes

MEASURES = ("used", "runtime", "min")
_MOST_SIBLINGS = 24
_MOST_OPENED = 40
_LEVELS_IN_VIEW = 4
_LAYOUT = {"margin": {"t": 22, "r": 0, "b": 0, "l": 0}, "uniformtext": {"minsize": 11, "mode": "hide"}}
_TOP = "/"
"""No quota can have this name."""


class _Box(NamedTuple):
    id: str
    parent: str
    label: str
    amount: int
    tone: str
    detail: str = ""
    href: str = ""


def icicle(outline: Outline, cluster: str, resource: str, measure: str) -> charts.Figure | None:
    """A click opens a parent in place, a leaf's page, or the tree from a parent whose children are left out."""
    amounts = {
        name: max((sizes.quota.min if measure == "min" else getattr(sizes, measure)).get(resource, 0), 0)
        for name, sizes in outline.sizes.items()
    }
    if not (whole := sum(amounts[name] for name in outline.children[""])):
        return None
    boxes, queue = [_Box(_TOP, "", "All", whole, "surface-soft")], [""]
    for parent in queue:
        ranked = sorted(filter(amounts.get, outline.children[parent]), key=amounts.__getitem__, reverse=True)
        for name in ranked[:_MOST_SIBLINGS]:
            href = "" if name in outline.children else reverse("quota", args=[cluster, name])
            if not href and len(queue) > _MOST_OPENED:
                href = reverse("quota-tree", args=[cluster], query={"root": name, "resource": resource})
            elif not href:
                queue.append(name)
            sizes = outline.sizes[name]
            boxes.append(
                _Box(name, parent or _TOP, name, amounts[name], _tone(sizes, resource), _detail(sizes, resource), href)
            )
        if rest := ranked[_MOST_SIBLINGS:]:
            boxes.append(
                _Box(
                    f"{parent}/rest",
                    parent or _TOP,
                    f"{len(rest):,} smaller",
                    sum(map(amounts.__getitem__, rest)),
                    "surface-soft",
                )
            )
    return charts.figure(_trace(boxes, resource), height=190, **_LAYOUT)


def _tone(sizes: Sizes, resource: str) -> str:
    used = {resource: sizes.used.get(resource, 0)}
    if excess_over(used, sizes.runtime):
        return "box-over"
    return (
        "box-borrowed"
        if sizes.runtime and excess_over(used, {resource: sizes.quota.min.get(resource, 0)})
        else "box-own"
    )


def _detail(sizes: Sizes, resource: str) -> str:
    lists = {"Used": sizes.used, "Runtime": sizes.runtime, "Min": sizes.quota.min, "Max": sizes.quota.max}
    return "<br>".join(
        f"{word}: {humanize(each[resource], resource)}" for word, each in lists.items() if resource in each
    )


def _trace(boxes: list[_Box], resource: str) -> dict[str, Any]:
    # Children's runtimes and mins can add up to more than their parent's, which Plotly refuses in a total.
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
        "hovertext": [box.detail or humanize(box.amount, resource) for box in boxes],
        "customdata": [{"href": box.href} for box in boxes],
        "marker": {"colors": [f"var(--{box.tone})" for box in boxes], "line": {"color": "var(--surface)", "width": 2}},
        "textfont": {"color": "var(--text)"},
        "hovertemplate": "<b>%{label}</b><br>%{hovertext}<extra></extra>",
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "maxdepth": _LEVELS_IN_VIEW,
    }
