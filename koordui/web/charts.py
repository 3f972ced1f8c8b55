"""Plotly figures as plain dicts. The browser draws them, in the page's theme.

A colour may be given as ``var(--name)``, for any colour of the style sheet.
"""

from html import escape
from typing import Any

Figure = dict[str, Any]


def text(untrusted: str) -> str:
    """Escape a name or label, since Plotly interprets some HTML tags, and ``%{...}`` in templates."""
    return escape(untrusted, quote=False).replace("%", "&#37;")


def figure(*traces: dict[str, Any], height: int = 280, **layout: Any) -> Figure:
    """A point whose ``customdata`` is ``{"href": URL}`` links there."""
    return {"data": traces, "layout": {"height": height, **layout}}
