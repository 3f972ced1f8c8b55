"""Quotas as the rows of a spreadsheet, and rows as edits of quotas. A cell with the stored value edits nothing."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from koordui.core.problems import MAX_PROBLEMS, Invalid, Problem
from koordui.core.quantity import format_quantity
from koordui.core.resources import parse_resources
from koordui.core.sheets import MAX_ROWS_ABOVE_HEADER, Row, cell_problem, decimal_mark, decoded, is_workbook, read_table
from koordui.core.wording import listed
from quotas.engine import gpu_field
from quotas.engine.fields import spec_to_fields
from quotas.engine.gpu_field import MEASURED_NAMES, SIDES, GpuOffer
from quotas.engine.records import ROOT, SYSTEM, Quota, Spec
from quotas.engine.sheet_columns import (
    REVISION,
    TEXT_FIELDS,
    Column,
    Heading,
    checked_heading,
    column_for,
    format_cell,
    in_sheet_order,
    parse_cell,
    parse_heading,
)
from quotas.engine.tree import lineage, parents_of

NAME, PARENT, NAMESPACE = Column("name"), Column("parent"), Column("namespace")
_ALWAYS = [Column(side, resource) for resource in ("cpu", "memory") for side in ("min", "max")]
_REMOVE = ("none", "unset", "unlimited")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "1", "wahr", "vrai", "verdadero", "vero", "waar", "是"), True),
    **dict.fromkeys(("false", "no", "n", "0", "falsch", "faux", "falso", "onwaar", "否"), False),
}
"""A spreadsheet saves true and false in its own language."""
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CONVERTED = re.compile(rf"[0-9][0-9.e-]*|true|false|{_MONTH}[.-]?[0-9]+|[0-9]+[.-]?{_MONTH}[0-9.-]*")
"""The names that a spreadsheet would turn into a number, a date or a truth value."""
_TOTAL = re.compile(r"(?:.* )?(?:(?:sub-?)?totals?|sum|summe|gesamt|合计|总计)(?:[ :].*)?")
_VALID_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?")

Amounts = dict[Column, int]


def _amounts(fields: dict[str, Any]) -> Amounts:
    """Every amount that a column can set. So GPUs are there both in cards and under their keys."""
    found: Amounts = {}
    for field in (*SIDES, "budgets"):
        amounts = parse_resources(fields[field])
        found |= {column: amount for key, amount in amounts.items() if (column := column_for(field, key))}
        has_gpus = field in SIDES and not MEASURED_NAMES.isdisjoint(amounts)
        if has_gpus and (cards := gpu_field.cards_in(amounts, field)) is not None:
            found[Column(gpu_field.FIELD, field)] = cards
    return found


def _shown(amounts: Amounts, offer: GpuOffer) -> Amounts:
    """An export has a side's GPUs in cards if that says everything, and otherwise under their keys."""
    shown = dict(amounts)
    for side in SIDES:
        if (cards := Column(gpu_field.FIELD, side)) in amounts:
            keys = {key: amount for (field, key), amount in amounts.items() if field == side and key in MEASURED_NAMES}
            for column in [Column(side, key) for key in keys] if gpu_field.shows_all(keys, side, offer) else [cards]:
                del shown[column]
    return shown


def _text(value: str | bool | list[str]) -> str:
    return str(value).lower() if isinstance(value, bool) else " ".join(value) if isinstance(value, list) else value


def export_rows(
    quotas: Iterable[Quota], offer: GpuOffer, revision: Callable[[Spec], str], sees: Callable[[str], bool]
) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, each parent above its children. The root and system quotas cannot be edited."""
    quotas = [quota for quota in quotas if quota.name not in (ROOT, SYSTEM)]
    parents = parents_of(quotas)
    quotas.sort(key=lambda quota: (lineage(quota.name, parents)[::-1], quota.namespace))
    fields = [spec_to_fields(quota.name, quota.spec) for quota in quotas]
    amounts = [_shown(_amounts(values), offer) for values in fields]
    cards = [Column(gpu_field.FIELD, side) for side in ("min", "max") if offer.names]
    columns = in_sheet_order(set(_ALWAYS).union(cards, *amounts))
    rows = []
    for quota, values, shown in zip(quotas, fields, amounts, strict=True):
        if quota.parent != ROOT and not sees(quota.parent):
            values["parent"] = ""
        texts = [f"'{text}" if _CONVERTED.fullmatch(text) else text for text in _texts(values)]
        cells = [format_cell(column, shown[column]) if column in shown else "" for column in columns]
        rows.append([*texts[:2], *cells, *texts[2:], revision(quota.spec)])
    return [*TEXT_FIELDS[:2], *(column.heading for column in columns), *TEXT_FIELDS[2:], REVISION], rows


def _texts(values: dict[str, Any]) -> Iterator[str]:
    """A flag is yes or no, which a spreadsheet does not translate."""
    for value in (values[field] for field in TEXT_FIELDS):
        yield ("yes" if value else "no") if isinstance(value, bool) else _text(value)


def _header_score(cells: list[str]) -> int:
    columns = [heading.column for cell in cells if cell and (heading := parse_heading(cell))]
    return len(columns) if NAME in columns and sum(map(bool, cells)) > 1 else 0


def is_sheet(source: str, data: bytes) -> bool:
    """Whether input that may also be manifests is a sheet, or is meant to be one."""
    if is_workbook(data) or source.lower().endswith((".csv", ".tsv")):
        return True
    start = decoded(data[:65536])
    if re.search(r"""\b(apiVersion|kind)["']?\s*:""", start):
        return False
    lines = start.splitlines()[: MAX_ROWS_ABOVE_HEADER + 1]
    return any(
        re.match(r"[^#\t:\0]+\t\S", line) or _header_score(re.split(r'[\s"]*[,;\t|][\s"]*', line[:500].strip('" ')))
        for line in lines
    )


class QuotaSheet:
    """A sheet whose header is understood. It collects `problems` while its rows are read."""

    def __init__(self, data: bytes, source: str, quotas: Collection[Quota], models: Iterable[str] = ()) -> None:
        """`quotas` and the GPU `models` tell how names are spelt. Raises Invalid."""
        if not (table := read_table(data, source, _header_score)):
            message = (
                f"{source} has no header row. It needs a cell with the heading name, and beside it headings such as "
                "min.cpu and max.cpu. An export as CSV shows them all. If it has them, save it as CSV UTF-8."
            )
            raise Invalid([Problem("no_header", source, "", message)])
        self.source, self.problems = source, list[Problem]()
        self._headings: dict[int, Heading] = {}
        self._positions: dict[Column, int] = {}
        self._ignored, self._skipped, self._emptied = list[str](), list[str](), list[str]()
        self._read_header(table.header, table.rows, _known_columns(quotas, models))
        self.raise_problems()
        names = {quota.name for quota in quotas}
        self.rows = [row for row in table.rows if self._is_quota(row, names, table.header, row is table.rows[-1])]
        numeric = [index for index, heading in self._headings.items() if heading.column.key]
        self._mark = decimal_mark((row.text(index) for row in table.rows for index in numeric), table.delimiter)
        if not self.rows:
            self.raise_problems()
            raise Invalid([Problem("no_quotas", source, "", f"{source} has no quota below its header row.")])

    def text(self, row: Row, column: Column) -> str:
        """A name, in lower case as all of Kubernetes' names are."""
        return row.text(self._positions.get(column)).lower()

    def refuse(self, code: str, row: Row, column: Column, message: str) -> None:
        self._refuse_at(code, row, self._positions.get(column, self._positions[NAME]), message)

    def _refuse_at(self, code: str, row: Row, index: int, message: str) -> None:
        self.problems.append(cell_problem(code, self.source, row.reference(index), message))
        if len(self.problems) >= MAX_PROBLEMS:
            self.raise_problems()

    def raise_problems(self) -> None:
        if self.problems:
            raise Invalid(self.problems)

    @property
    def warnings(self) -> list[Problem]:
        sentences = (
            ("ignored_columns", self._ignored, "Some columns are not settings of a quota, so they are ignored: {}."),
            ("skipped_rows", self._skipped, "Some rows look like totals or notes, so they are skipped: {}."),
            (
                "empty_cells",
                self._emptied,
                "Some cells are empty, so their values stay as they are: {}. To remove a value, write none.",
            ),
        )
        return [
            Problem(code, "", "", sentence.format(listed(places))) for code, places, sentence in sentences if places
        ]

    def _read_header(self, header: Row, rows: list[Row], known: set[Column]) -> None:
        for index, text in enumerate(header.cells):
            try:
                if heading := parse_heading(text):
                    heading = checked_heading(heading, known)
                    _require_gpu_budget(text, heading.column, known)
                else:
                    _require_no_typo(text)
            except ValueError as error:
                self._refuse_at("unknown_column", header, index, str(error))
                continue
            if not heading:
                if not text.startswith("#") and any(row.text(index) for row in rows):
                    self._ignored.append(f"{header.reference(index)} ({text[:40] or 'no heading'})")
            elif (first := self._positions.setdefault(heading.column, index)) != index:
                message = f"Cell {header.reference(first)} is also the heading of {heading.column.path}. Keep one."
                self._refuse_at("duplicate_column", header, index, message)
            else:
                self._headings[index] = heading

    def _is_quota(self, row: Row, names: Collection[str], header: Row, is_last: bool) -> bool:
        name = self.text(row, NAME)
        if name in names and row.cells != header.cells:
            return True
        filled = [column for column, index in self._positions.items() if column != NAME and row.text(index)]
        if row.cells == header.cells or name.startswith("#") or not (name or filled):
            return False
        only_amounts = all(column.key for column in filled)
        is_total = _TOTAL.fullmatch(name or next(filter(None, row.cells)).lower())
        ends_with_sums = is_last and not name and only_amounts
        if not filled or (is_total and (only_amounts or not _VALID_NAME.fullmatch(name))) or ends_with_sums:
            self._skipped.append(f"row {row.number}")
            return False
        if not _VALID_NAME.fullmatch(name):
            message = f"{name[:80]!r} cannot be a quota's name. Use only letters, digits, hyphens and dots."
            if not name:
                message = "The row has no name. Give it one or delete it. Units belong in the headings."
            self.refuse("invalid_name", row, NAME, message)
            return False
        return True

    def patch(self, row: Row, spec: Spec | None, offer: GpuOffer) -> dict[str, Any]:
        """The merge patch of the cells that differ from `spec`, which is None for a new quota."""
        values = spec_to_fields(self.text(row, NAME), spec or Spec(""))
        amounts = _amounts(values)
        shown, patch = _shown(amounts, offer), dict[str, Any]()
        for index, heading in self._headings.items():
            column, text = heading.column, row.text(index)
            if column.field in ("name", REVISION):
                continue
            try:
                if not text:
                    if column in shown or (column.field == "namespaces" and any(values["namespaces"])):
                        self._emptied.append(row.reference(index))
                elif column.key:
                    if (amount := self._amount(heading, text, amounts.get(column))) != amounts.get(column):
                        patch.setdefault(column.field, {})[column.key] = _quantity(column, amount)
                elif (value := _setting(column.field, text, values[column.field])) != values[column.field]:
                    patch[column.field] = value
            except ValueError as error:
                self._refuse_at("invalid_cell", row, index, str(error))
        return patch

    def _amount(self, heading: Heading, text: str, stored: int | None) -> int | None:
        column = heading.column
        if text.lower() in _REMOVE:
            return None
        # Even a value that koordui would not write, such as a negative one, may stay as it was exported.
        if stored is not None and not text.isdigit() and text.lower() == format_cell(column, stored).lower():
            return stored
        return parse_cell(heading, text, self._mark)


def _known_columns(quotas: Iterable[Quota], models: Iterable[str]) -> set[Column]:
    known = {("budgets", model) for model in models}
    for values in (spec_to_fields(quota.name, quota.spec) for quota in quotas):
        known.update((field, key) for field in (*SIDES, "budgets") for key in values[field])
    return {Column(*column) for column in known}


def _require_no_typo(text: str) -> None:
    """Ignoring a misspelt heading would drop the edits below it. Raises ValueError."""
    usual = [*TEXT_FIELDS, REVISION, *(column.path for column in _ALWAYS), "gpu_cards.min", "gpu_cards.max"]
    if text.startswith("#"):
        return
    if close := get_close_matches(text[:64].lower().partition("(")[0].strip(), usual, n=1, cutoff=0.8):
        raise ValueError(f"There is no column {text[:80]!r}. Write {close[0]}, or begin with # to have it ignored.")
    if text.lower() in ("min", "max", "cpu", "memory", "gpu", "gpus"):
        raise ValueError(f"{text!r} does not say enough. Name both the limit and the resource, such as min.cpu.")


def _require_gpu_budget(text: str, column: Column, known: set[Column]) -> None:
    """A heading such as ``Budget 2027`` is about money, and names no GPU model. Raises ValueError."""
    if column.field == "budgets" and column not in known and not text.lower().startswith("budgets."):
        raise ValueError(
            f"No GPU model named {column.key[:80]!r} is known. If it is one, write {column.path[:90]}. To have the "
            "column ignored, begin its heading with #."
        )


def _quantity(column: Column, amount: int | None) -> str | None:
    if amount is None:
        return None
    return gpu_field.format_cards(amount) if column.unit == "cards" else format_quantity(amount, column.key)


def _setting(field: str, text: str, stored: Any) -> Any:
    """The value of a cell that is not an amount. Raises ValueError."""
    text = text.lower()
    if text == _text(stored).lower().strip().removeprefix("'").strip():
        return stored
    if isinstance(stored, bool):
        if text not in _FLAGS:
            raise ValueError(f"{field} must be yes or no, not {text[:40]!r}.")
        return _FLAGS[text]
    if field == "namespaces":
        names = [] if text in _REMOVE else re.findall(r"[^\s,;]+", text)
        return stored if set(names) == set(stored) else [_name(name, "namespace") for name in names]
    return ROOT if field == "parent" and text == "none" else _name(text, field)


def _name(text: str, noun: str) -> str:
    if not _VALID_NAME.fullmatch(text):
        raise ValueError(f"{text[:80]!r} cannot be the name of a {noun}.")
    return text
