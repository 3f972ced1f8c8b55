"""Draws a timeline, with a mark at each change that was applied in that time."""

from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.urls import reverse

from koordui.audit.models import AuditEntry
from koordui.usage.resources import unit_of
from koordui.usage.timelines import Timeline
from koordui.web import charts

MAX_MARKS = 200


class Measure(NamedTuple):
    name: str
    colour: str
    area: bool = False
    dash: str = "solid"


QUOTA_MEASURES = (
    Measure("own", "series-1", area=True),
    Measure("borrowed", "series-2", area=True),
    Measure("runtime", "series-3"),
    Measure("min", "text-soft", dash="dot"),
)
CLUSTER_MEASURES = (
    Measure("requested", "series-1"),
    Measure("used", "series-2"),
    Measure("allocatable", "text-soft", dash="dot"),
)


def figure(timeline: Timeline, measures: tuple[Measure, ...], changes: QuerySet[AuditEntry]) -> charts.Figure:
    first, last = timeline.points[0].start, timeline.points[-1].end
    unit = unit_of(timeline.resource)
    traces = [_trace(timeline, index, measure) for index, measure in enumerate(measures)]
    applied = changes.filter(time__gte=first, outcome__in=("applied", "partial"), change__isnull=False)
    marks = list(applied.order_by("-time").only("time", "actor", "change", "cluster")[:MAX_MARKS])
    colour = "var(--series-4)"
    vertical_line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": colour, "width": 1}}
    return charts.figure(
        *traces,
        {
            "name": "Change",
            "x": [mark.time for mark in marks],
            "y": [1] * len(marks),
            "yaxis": "y2",
            "mode": "markers",
            "cliponaxis": False,
            "marker": {"symbol": "triangle-down", "size": 10, "color": colour},
            "hoverinfo": "text",
            "hovertext": [charts.text(f"Change {mark.change} by {mark.actor}") for mark in marks],
            "customdata": [{"href": reverse("change", args=[mark.cluster, mark.change])} for mark in marks],
        },
        barmode="stack",
        hovermode="x unified",
        shapes=[vertical_line | {"x0": mark.time, "x1": mark.time} for mark in marks],
        legend={"traceorder": "normal", "y": 1.04},
        xaxis={"type": "date", "range": [first, max([last, *(mark.time for mark in marks)])], "title": {"text": "UTC"}},
        yaxis={"rangemode": "tozero", "title": {"text": unit}},
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False},
    )


def _trace(timeline: Timeline, index: int, measure: Measure) -> dict[str, Any]:
    """Each average is drawn flat across its interval, and nothing is drawn across a gap."""
    points, colour = timeline.points, f"var(--{measure.colour})"
    values = [point.average(index) for point in points]
    if measure.area:
        widths = [(point.end - point.start).total_seconds() * 1000 for point in points]
        shape = {"type": "bar", "width": widths, "offset": 0, "marker": {"color": colour, "line": {"width": 0}}}
        return {"name": measure.name.capitalize(), "x": [point.start for point in points], "y": values, **shape}
    return {
        "name": measure.name.capitalize(),
        "x": [edge for point in points for edge in (point.start, point.end)],
        "y": [value for value in values for _ in range(2)],
        "mode": "lines",
        "line": {"color": colour, "width": 2, "dash": measure.dash},
    }
