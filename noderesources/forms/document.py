"""A policy document while it is being edited, either as JSON text or as the rows of a form.

The form remembers the text that it was opened from, and writes back only the fields whose rows have changed. So it
keeps everything that it does not show: unknown fields, nulls, order and spelling. The one exception is an obvious
misspelling, such as ``enabled``, which is removed when the real field is set.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from django.http import QueryDict

from koordui.core.capabilities import Release
from koordui.core.gojson import DecodedJson, join_path
from koordui.core.problems import MAX_PROBLEMS, Invalid, Problem
from noderesources.changes.operations import RULES, format_json, parse_object
from noderesources.engine.checks import closest_name, size_error
from noderesources.engine.fields import fields_of, unsupported_field, unsupported_policy
from noderesources.engine.policies import read_document, sections
from noderesources.forms.widgets import (
    NAME,
    RULE_WIDGETS,
    WIDGETS,
    Json,
    Row,
    SettingWidget,
    get_field,
    key_as_written,
    with_fields,
)

MAX_INPUTS = 900
"""Django accepts at most 1,000 fields in one request."""
_OBVIOUS_MISSPELLING = 0.9


@dataclass
class Section:
    """The cluster's values, or one rule."""

    original_position: int | None = None
    """Its position in the text that the form was opened from. None for a new rule."""
    rows: dict[str, list[Row]] = field(default_factory=dict)


def path_of(position: int) -> str:
    """The path of a section in the document. Position 0 is the cluster, and the rules follow."""
    return f"{RULES}.{position - 1}" if position else ""


@dataclass
class EditedDocument:
    kind: str
    release: Release
    """koord-manager's. The form offers only the fields that it reads."""
    original_text: str
    """The text that the form was opened from. In the JSON view, this is the current text."""
    sections: list[Section] = field(default_factory=list)
    """Empty in the JSON view."""

    @classmethod
    def from_text(cls, kind: str, release: Release, text: str) -> "EditedDocument":
        """Open the text in the form if possible, and otherwise in the JSON view."""
        edited = cls(kind, release, text)
        if not edited.json_only_reason:
            edited.sections = [Section(position, dict(rows)) for position, rows in enumerate(edited._original_rows)]
        return edited

    @classmethod
    def from_post(cls, kind: str, release: Release, data: QueryDict) -> "EditedDocument":
        """Raises ValueError for data that the editor's page would never post."""
        if "text" in data:
            return cls(kind, release, str(data["text"]).replace("\r\n", "\n"))
        edited = cls(kind, release, str(json.loads(data.get("origin", ""))))
        sources = [int(source) if source else None for source in data.getlist("source")]
        rules = () if edited.json_only_reason else range(1, len(edited._original_rows))
        if edited.json_only_reason or sources[:1] != [0] or not {*sources[1:]} <= {None, *rules}:
            raise ValueError("The posted sections do not match the document")
        for position, source in enumerate(sources):
            columns = {
                name: [data.getlist(f"{position}.{name}.{column}") for column in range(len(widget.blank))]
                for name, widget in edited.widgets(position).items()
            }
            rows = {name: list(zip(*cells, strict=True)) for name, cells in columns.items() if cells[0]}
            edited.sections.append(Section(source, rows))
        return edited

    def widgets(self, position: int) -> dict[str, SettingWidget]:
        fields = fields_of(self.kind, self.release)
        widgets = {name: widget for name, widget in WIDGETS[self.kind].items() if name in fields}
        return RULE_WIDGETS | widgets if position else widgets

    @cached_property
    def _decoded(self) -> DecodedJson:
        return read_document(self.kind, self.original_text, self.release)

    @cached_property
    def json_only_reason(self) -> str:
        """Why the text can only be edited as JSON, or an empty string if the form can show it."""
        if reason := size_error(self.original_text) or unsupported_policy(self.kind, self.release):
            return reason
        decoded = self._decoded
        if decoded.errors or parse_object(self.original_text) is None:
            return "The form cannot show this document until you correct its errors."
        if decoded.repeated:
            return f"The form cannot show this document, because {decoded.repeated[0]} appears more than once."
        if _count_inputs(self._original_rows) > MAX_INPUTS:
            return "This policy has too many rules and ratios for the form."
        return ""

    @cached_property
    def _original_rows(self) -> list[dict[str, list[Row]]]:
        return [
            {name: widget.to_rows(values[name]) for name, widget in self.widgets(position).items() if name in values}
            for position, (_, values) in enumerate(sections(self._decoded.value))
        ]

    @cached_property
    def _original_sections(self) -> list[Any]:
        document = parse_object(self.original_text)
        return [document, *(get_field(document, RULES) or ())]

    @cached_property
    def _unknown(self) -> list[tuple[str, str, tuple[str, ...]]]:
        return self._decoded.unknown[:MAX_PROBLEMS]

    def unknown_fields(self, position: int) -> dict[str, str]:
        """The fields of a section that Koordinator does not know, each with the field that was probably meant."""
        source = self.sections[position].original_position
        path = None if source is None else path_of(source)
        return {
            name: "" if unsupported_field(self.kind, name, self.release) else closest_name(name, names)
            for where, name, names in self._unknown
            if where == path
        }

    def fix_unknown_field(self, position: int, index: int, rename: bool) -> "EditedDocument":
        """A copy with one of the `unknown_fields` renamed or removed. Raises Invalid or LookupError."""
        name, meant = list(self.unknown_fields(position).items())[index]
        document = json.loads(self.text())
        section = [document, *(get_field(document, RULES) or ())][position]
        value = section.pop(name, None)
        if rename and meant and value is not None and get_field(section, meant) is None:
            section[key_as_written(section, meant)] = value
        return EditedDocument.from_text(self.kind, self.release, format_json(document))

    def hidden_fields(self, position: int) -> list[str]:
        """The known fields of a section that the form keeps but does not show."""
        source = self.sections[position].original_position
        if source is None:
            return []
        known = (*self.widgets(position), *self.unknown_fields(position), *(() if position else (RULES,)))
        shown = set(map(str.casefold, known))
        return [name for name in self._original_sections[source] or () if name.casefold() not in shown]

    def text(self) -> str:
        """The document as it would be saved. Raises Invalid if the rows cannot be read."""
        if not self.sections:
            return self.original_text
        top, *rules = (self._section(position) for position in range(len(self.sections)))
        if format_json(rules) != format_json(self._original_sections[1:]):
            top = with_fields(top, {RULES: rules or None})
        # Compare the texts, because 60.0 equals 60 in Python but not in Koordinator.
        return self.original_text if format_json(top) == format_json(self._original_sections[0]) else format_json(top)

    def _section(self, position: int) -> Any:
        source = self.sections[position].original_position
        original = {} if source is None else self._original_sections[source]
        changes = dict(self._changes(position, original))
        first_set = [name for name, value in changes.items() if value is not None and get_field(original, name) is None]
        for name, meant in self.unknown_fields(position).items() if first_set else ():
            if meant in first_set and closest_name(name, [meant], _OBVIOUS_MISSPELLING):
                changes[name] = None
        return with_fields(original, changes) if changes else original

    def _changes(self, position: int, original: Json | None) -> Iterator[tuple[str, Any]]:
        section = self.sections[position]
        original_rows = {} if section.original_position is None else self._original_rows[section.original_position]
        for name, widget in self.widgets(position).items():
            rows = widget.filled(section.rows.get(name, []))
            if rows == widget.filled(original_rows.get(name, [])):
                continue
            try:
                yield name, widget.from_rows(rows, get_field(original, name)) if rows else None
            except ValueError as error:
                path = join_path(path_of(position), name)
                raise Invalid([Problem("invalid", self.kind, path, f"{path}: {error}")]) from error

    def apply_action(self, action: str) -> str:
        """Add, move or remove a rule or a row, and return the input to focus. Raises LookupError or ValueError."""
        sections = self.sections
        match action.split():
            case ["add-rule"] if sections:
                sections.append(Section())
                return f"{len(sections) - 1}.{NAME.name}"
            case ["remove-rule", position] if int(position) > 0:
                del sections[int(position)]
                return "add-rule"
            case ["move", position, to] if min(int(position), int(to)) > 0:
                sections.insert(int(to), sections.pop(int(position)))
                return f"{to}.{NAME.name}"
            case ["add", position, name]:
                rows = sections[int(position)].rows
                rows[name] = [*rows.get(name, ()), self.widgets(int(position))[name].blank]
                return f"{position}.{name}"
            case ["remove", position, name, row]:
                del sections[int(position)].rows[name][int(row)]
                return f"{position}.{name if sections[int(position)].rows[name] else NAME.name}"
        raise ValueError(action)

    @cached_property
    def is_full(self) -> bool:
        return _count_inputs([section.rows for section in self.sections]) > MAX_INPUTS


def _count_inputs(sections: list[dict[str, list[Row]]]) -> int:
    """An upper bound. Each rule has five inputs for its position, name and selector, even if they are blank."""
    return sum(5 + sum(len(row) for rows in section.values() for row in rows) for section in sections)
