"""Plain-text columns and paragraphs."""

import re
import shutil
import textwrap
from collections.abc import Container, Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names and messages come from files, and must not steer the terminal."""
    return _CONTROL.sub("?", text)


def columns(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Container[int]) -> list[str]:
    """Aligned lines, without the columns that are empty in every row. No rows give no lines."""
    widths = {
        index: max(len(title), width)
        for index, title in enumerate(header)
        if (width := max((len(row[index]) for row in rows), default=0))
    }
    return [
        "  ".join(row[i].rjust(width) if i in numeric else row[i].ljust(width) for i, width in widths.items()).rstrip()
        for row in ([header, *rows] if rows else [])
    ]


def paragraph(text: str, lead: str = "") -> list[str]:
    """Wrapped to the terminal, with later lines indented as far as `lead`."""
    return textwrap.wrap(
        text,
        max(shutil.get_terminal_size((120, 0)).columns, 60),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
