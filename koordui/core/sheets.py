"""Reads CSV as spreadsheet programs save it: the table within the file, and numbers in any regional format."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from koordui.core.manifests import MAX_UPLOAD_BYTES, too_large
from koordui.core.problems import Invalid, Problem

MAX_ROWS = 20_000
MAX_COLUMNS = 1_000
MAX_ROWS_ABOVE_HEADER = 50
_MAX_LINES = 2**20
"""Including blank ones. A spreadsheet has no more rows than this."""
_DELIMITERS = ",;\t|"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""How the files of Excel, LibreOffice and Numbers begin."""
_TO_ASCII = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | dict.fromkeys((0x200B, 0xFEFF))
"""Chinese and Japanese keyboards type full-width forms, and copied text can hold invisible spaces."""


class Row(NamedTuple):
    number: int
    """As a spreadsheet shows it."""
    cells: list[str]

    def text(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    def reference(self, column: int) -> str:
        """Such as ``C7``."""
        letters = ""
        while column >= 0:
            column, letter = column // 26 - 1, column % 26
            letters = chr(ord("A") + letter) + letters
        return f"{letters}{self.number}"


class Table(NamedTuple):
    header: Row
    rows: list[Row]
    """Those below the header that are not blank."""
    delimiter: str


HeaderScore = Callable[[list[str]], int]
"""How many of a row's cells are known headings. It is zero for a row that cannot be the header."""


def is_workbook(data: bytes) -> bool:
    return data.startswith(_WORKBOOKS)


def decoded(data: bytes) -> str:
    """Names and amounts are ASCII, so a legacy code page can spoil only titles and notes."""
    return data.decode("utf-8-sig", errors="replace")


def cell_problem(code: str, source: str, reference: str, message: str) -> Problem:
    return Problem(code, source, reference, f"Cell {reference} of {source}: {message}")


def read_table(data: bytes, source: str, score: HeaderScore) -> Table | None:
    """None if no row is a header. `source` names the input in messages. Raises Invalid."""
    if is_workbook(data):
        message = (
            f"{source} is a workbook, such as an .xlsx file, which koordui does not read. Save the sheet as CSV, or "
            "copy its cells and paste them into the import page."
        )
        raise Invalid([Problem("workbook", source, "", message)])
    if len(data) > MAX_UPLOAD_BYTES:
        raise too_large(source, MAX_UPLOAD_BYTES)
    # Excel takes a first line such as "sep=;" as an instruction, and does not show it as a row.
    text = re.sub(r'\A"?sep=."?(\r\n?|\n)', "", decoded(data), flags=re.IGNORECASE)
    best, delimiter, header = max(_headers(text, source, score), key=lambda found: found[0], default=(0, "", None))
    if not best or header is None:
        return None
    rows = list(islice((row for row in _rows(text, source, delimiter) if row.number > header.number), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise _over_limit(source, f"{MAX_ROWS:,} rows")
    _require_alignment(source, delimiter, header, rows)
    return Table(header, rows, delimiter)


def _headers(text: str, source: str, score: HeaderScore) -> Iterator[tuple[int, str, Row]]:
    """For each delimiter, the first row that can be the header."""
    for delimiter in _DELIMITERS:
        with suppress(_Unreadable):
            for row in islice(_rows(text, source, delimiter, strict=False), MAX_ROWS_ABOVE_HEADER + 1):
                if known := score(row.cells):
                    yield known, delimiter, row
                    break


class _Unreadable(Invalid):
    pass


def _rows(text: str, source: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if number > _MAX_LINES:
                raise _over_limit(source, f"{MAX_ROWS:,} rows")
            if "".join(cells).strip():
                if len(cells) > MAX_COLUMNS and any(cells[MAX_COLUMNS:]):
                    raise _over_limit(source, f"{MAX_COLUMNS:,} columns")
                yield Row(number, [cell and _plain(cell) for cell in cells[:MAX_COLUMNS]])
    except csv.Error:
        message = f"Row {number + 1} of {source}: A quotation mark is out of place or not closed, or a cell is huge."
        raise _Unreadable([Problem("unreadable", source, "", message)]) from None


def _plain(cell: str) -> str:
    """Without stray spaces, and without the apostrophe or ``="..."`` that marks a cell as text."""
    cell = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()
    return (cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.removeprefix("'")).strip()


def _over_limit(source: str, limit: str) -> Invalid:
    return Invalid([Problem("too_large", source, "", f"{source} has more than {limit}. Split it into smaller sheets.")])


def _require_alignment(source: str, delimiter: str, header: Row, rows: list[Row]) -> None:
    """An unquoted ``1,5`` between commas moves every later value of its row into the wrong column."""
    width = len(header.cells)
    padded_alike = len(rows) > 1 and len({len(row.cells) for row in rows}) == 1
    for row in rows:
        if any(row.cells[width:]) or (len(row.cells) > width and delimiter == "," and not padded_alike):
            message = "The row has more cells than the header. If a value contains a comma, put it in quotation marks."
            raise Invalid([cell_problem("extra_cell", source, row.reference(width), message)])


# Numbers

_SPACED = re.compile(r"[0-9]{1,3}(?:[\s'\u2019][0-9]{3})+(?:[.,][0-9]*)?")
_NUMBER = {
    ".": re.compile(r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+"),
    ",": re.compile(r"(?:[1-9][0-9]{0,2}(?:\.[0-9]{3})+|[0-9]+)(?:,[0-9]*)?|,[0-9]+"),
}
"""By decimal mark. The other mark may separate thousands."""


def readings(text: str) -> dict[str, Decimal]:
    """What the text means with each decimal mark. It is empty if the text is not a number."""
    if _SPACED.fullmatch(text):
        text = re.sub(r"[^0-9.,]", "", text)
        marks = [mark for mark in _NUMBER if mark in text] or list(_NUMBER)
    else:
        marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
    return {mark: Decimal(text.replace("," if mark == "." else ".", "").replace(",", ".")) for mark in marks}


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The mark that numbers such as ``0,5`` or ``1,234.5`` prove. It is empty if none does, or if they disagree.

    The delimiter can disagree too. A German spreadsheet keeps a typed ``0.5`` as text, and still saves 1500 as
    ``1.500``, between semicolons.
    """
    punctuated = (readings(cell) for cell in set(cells) if "." in cell or "," in cell)
    proven = {mark for found in punctuated if len(found) == 1 for mark in found}
    return proven.pop() if len(proven) == 1 and {";": ".", ",": ","}.get(delimiter) not in proven else ""
