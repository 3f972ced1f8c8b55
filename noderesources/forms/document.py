"""A policy document while it is edited, as JSON text or as the rows of a form.

The form remembers the text that it was opened from, and writes back only the members whose rows have changed. So it
loses nothing that it does not show: unknown fields, nulls, order and spelling. The one exception is a plain
misspelling of a field, such as ``enabled``, which goes when that field is set.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from django.http import QueryDict

from koordui.core.gojson import join_path
from koordui.core.problems import Invalid, Problem
from noderesources.changes.operations import parse_object, pretty
from noderesources.engine.checks import MAX_PROBLEMS, closest_name, size_error
from noderesources.engine.policies import read_document, sections
from noderesources.forms.widgets import (
    NAME,
    RULE_WIDGETS,
    WIDGETS,
    Json,
    Row,
    SettingWidget,
    member,
    spelling,
    updated,
)

RULES = "nodeConfigs"
MAX_INPUTS = 900
"""A browser may post 1,000 fields."""
_PLAIN_MISSPELLING = 0.9


@dataclass
class Section:
    """The cluster's values, or one rule."""

    source: int | None = None
    """Its place among the sections of the text that the form was opened from. None for a new rule."""
    rows: dict[str, list[Row]] = field(default_factory=dict)


def path_of(place: int) -> str:
    """Where a section is in the document. Place 0 is the cluster, and the rules follow."""
    return f"{RULES}.{place - 1}" if place else ""


@dataclass
class EditedDocument:
    kind: str
    origin: str
    """In the JSON view, the text. In the form, the text that it was opened from."""
    sections: list[Section] = field(default_factory=list)
    """Empty in the JSON view."""

    @classmethod
    def of(cls, kind: str, text: str) -> "EditedDocument":
        """In the form, if that can hold the text."""
        draft = cls(kind, text)
        if not draft.obstacle:
            draft.sections = [Section(place, dict(rows)) for place, rows in enumerate(draft._opened)]
        return draft

    @classmethod
    def posted(cls, kind: str, data: QueryDict) -> "EditedDocument":
        """Raises ValueError for what no page of the editor sends."""
        if "text" in data:
            return cls(kind, str(data["text"]).replace("\r\n", "\n"))
        draft = cls(kind, str(json.loads(data.get("origin", ""))))
        sources = [int(source) if source else None for source in data.getlist("source")]
        if draft.obstacle or sources[:1] != [0] or not {*sources[1:]} <= {None, *range(1, len(draft._opened))}:
            raise ValueError("The form does not fit its document")
        for place, source in enumerate(sources):
            columns = {
                name: [data.getlist(f"{place}.{name}.{column}") for column in range(len(control.blank))]
                for name, control in draft.controls(place).items()
            }
            rows = {name: list(zip(*cells, strict=True)) for name, cells in columns.items() if cells[0]}
            draft.sections.append(Section(source, rows))
        return draft

    def controls(self, place: int) -> dict[str, SettingWidget]:
        return RULE_WIDGETS | WIDGETS[self.kind] if place else WIDGETS[self.kind]

    @cached_property
    def obstacle(self) -> str:
        """Why the form cannot hold `origin`, if it cannot."""
        if limit := size_error(self.origin):
            return limit
        reading = read_document(self.kind, self.origin)
        if reading.errors or parse_object(self.origin) is None:
            return "The form opens once the document is well formed."
        if reading.repeated:
            return f"The form opens once {reading.repeated[0]} is written only once."
        if _inputs(self._opened) > MAX_INPUTS:
            return "This policy has too many rules and ratios for the form."
        return ""

    @cached_property
    def _opened(self) -> list[dict[str, list[Row]]]:
        return [
            {name: control.show(values[name]) for name, control in self.controls(place).items() if name in values}
            for place, (_, values) in enumerate(sections(read_document(self.kind, self.origin).value))
        ]

    @cached_property
    def _written(self) -> list[Any]:
        document = parse_object(self.origin)
        return [document, *(member(document, RULES) or ())]

    @cached_property
    def _unknown(self) -> list[tuple[str, str, tuple[str, ...]]]:
        return read_document(self.kind, self.origin).unknown[:MAX_PROBLEMS]

    def ignored(self, place: int) -> dict[str, str]:
        """The members of a section that Koordinator does not know, each with the field that it may stand for."""
        source = self.sections[place].source
        path = None if source is None else path_of(source)
        return {name: closest_name(name, names) for where, name, names in self._unknown if where == path}

    def repaired(self, place: int, index: int, rename: bool) -> "EditedDocument":
        """Without one of the `ignored` members. Raises Invalid or LookupError."""
        name, meant = list(self.ignored(place).items())[index]
        document = json.loads(self.text())
        section = [document, *(member(document, RULES) or ())][place]
        value = section.pop(name, None)
        if rename and meant and value is not None and member(section, meant) is None:
            section[spelling(section, meant)] = value
        return EditedDocument.of(self.kind, pretty(document))

    def kept(self, place: int) -> list[str]:
        """The other members of a section that the form does not show."""
        source = self.sections[place].source
        shown = {
            name.casefold() for name in (*self.controls(place), *self.ignored(place), *(() if place else (RULES,)))
        }
        return [] if source is None else [name for name in self._written[source] or () if name.casefold() not in shown]

    def text(self) -> str:
        """The document. Raises Invalid if the rows make none."""
        if not self.sections:
            return self.origin
        top, *rules = (self._section(place) for place in range(len(self.sections)))
        if pretty(rules) != pretty(self._written[1:]):
            top = updated(top, {RULES: rules or None})
        # As text, since Python takes 60.0 for 60 and Koordinator does not.
        return self.origin if pretty(top) == pretty(self._written[0]) else pretty(top)

    def _section(self, place: int) -> Any:
        source = self.sections[place].source
        written = {} if source is None else self._written[source]
        changes = dict(self._changes(place, written))
        first_set = [name for name, value in changes.items() if value is not None and member(written, name) is None]
        for name, meant in self.ignored(place).items() if first_set else ():
            if meant in first_set and closest_name(name, [meant], _PLAIN_MISSPELLING):
                changes[name] = None
        return updated(written, changes) if changes else written

    def _changes(self, place: int, written: Json | None) -> Iterator[tuple[str, Any]]:
        section = self.sections[place]
        opened = {} if section.source is None else self._opened[section.source]
        for name, control in self.controls(place).items():
            rows = control.filled(section.rows.get(name, []))
            if rows == control.filled(opened.get(name, [])):
                continue
            try:
                yield name, control.read(rows, member(written, name)) if rows else None
            except ValueError as error:
                raise Invalid([Problem("invalid", self.kind, join_path(path_of(place), name), str(error))]) from error

    def act(self, action: str) -> str:
        """Do what a button of the form asks, and answer what to focus. Raises LookupError or ValueError."""
        sections = self.sections
        match action.split():
            case ["add-rule"] if sections:
                sections.append(Section())
                return f"{len(sections) - 1}.{NAME.name}"
            case ["remove-rule", place] if int(place) > 0:
                del sections[int(place)]
                return "add-rule"
            case ["move", place, to] if min(int(place), int(to)) > 0:
                sections.insert(int(to), sections.pop(int(place)))
                return f"{to}.{NAME.name}"
            case ["add", place, name]:
                rows = sections[int(place)].rows
                rows[name] = [*rows.get(name, ()), self.controls(int(place))[name].blank]
                return f"{place}.{name}"
            case ["remove", place, name, row]:
                del sections[int(place)].rows[name][int(row)]
                return f"{place}.{name if sections[int(place)].rows[name] else NAME.name}"
        raise ValueError(action)

    @cached_property
    def full(self) -> bool:
        return _inputs([section.rows for section in self.sections]) > MAX_INPUTS


def _inputs(sections: list[dict[str, list[Row]]]) -> int:
    """At most this many. Each rule has its source, a name and a selector, even if they are blank."""
    return sum(5 + sum(len(row) for rows in section.values() for row in rows) for section in sections)
