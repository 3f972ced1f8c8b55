"""An edited document laid out for the templates: each field with its messages, and each rule with its nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from koordui.core.grouping import grouped
from koordui.core.nodes import Node
from koordui.core.problems import Problem
from koordui.core.selectors import Selector
from noderesources.engine.fields import PolicyField, fields_of, unsupported_field
from noderesources.engine.overlaps import matching_nodes
from noderesources.engine.policies import rule_selector
from noderesources.forms.document import EditedDocument, path_of
from noderesources.forms.widgets import NAME, OPERATORS, SELECTOR, Row, SettingWidget, choices

MAX_SUGGESTIONS = 100
_OPEN_GROUPS = ("General", "Mid", "Batch")


@dataclass
class BoundSetting:
    """One field of one section, with its current rows. It is like Django's `BoundField`."""

    position: int
    field: PolicyField
    widget: SettingWidget
    rows: list[Row]
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def name(self) -> str:
        return f"{self.position}.{self.field.name}"

    @property
    def id(self) -> str:
        return f"f{self.position}-{self.field.name}"

    @property
    def value(self) -> str:
        return self.rows[0][0] if self.rows else ""

    @property
    def table(self) -> list[list[tuple[str, str]]]:
        return [list(zip(self.widget.headings, row, strict=True)) for row in self.rows]

    @property
    def placeholder(self) -> str:
        """What applies if the input is left blank."""
        if self.position:
            return "Same as the cluster"
        if self.field.default is None:
            return "Not set"
        text = self.widget.to_rows(self.field.default)[0][0]
        return f"Default: {self.options.get(text, text) if self.widget.input_type == 'choice' else text}"

    @property
    def options(self) -> dict[str, str]:
        """The options of a select. They include an unknown current value, so that opening the form keeps it."""
        if self.field is SELECTOR:
            return {row[1]: row[1] for row in self.rows if row[1] not in OPERATORS} | OPERATORS
        known = choices(self.field)
        return known | ({self.value: self.value} if self.value and self.value not in known else {})


class UnknownField(NamedTuple):
    """A field of the document that the cluster's release of Koordinator ignores."""

    name: str
    meant: str
    """The field that it may be a misspelling of."""
    unsupported: str
    """A sentence if later releases read it."""


@dataclass
class Fieldset:
    """The cluster's values, or one rule."""

    position: int
    original_position: int | None
    inputs: dict[str, BoundSetting]
    """By name. A rule also has its own name and selector here."""
    hidden_fields: list[str]
    unknown_fields: list[UnknownField]
    overridable: list[PolicyField]
    """The settings that this rule does not override yet."""
    matches: list[str] | None = None
    """The nodes that a rule's selector matches."""
    suggestions: list[list[str]] = field(default_factory=list)
    """For each row of the selector, values that its label has in the cluster."""

    @property
    def settings(self) -> list[BoundSetting]:
        return [setting for setting in self.inputs.values() if setting.field not in (NAME, SELECTOR)]

    @property
    def groups(self) -> list[tuple[str, list[BoundSetting], bool]]:
        """Each group's title and fields, and whether it starts collapsed."""
        groups = grouped((setting.field.group, setting) for setting in self.settings)
        return [(title, inputs, title not in _OPEN_GROUPS) for title, inputs in groups.items()]

    @property
    def used_groups(self) -> set[str]:
        return {setting.field.group for setting in self.settings if setting.value}


def build_fieldsets(edited: EditedDocument, nodes: Sequence[Node]) -> list[Fieldset]:
    fieldsets = [_fieldset(edited, position) for position in range(len(edited.sections))]
    selectors = [_selector(fieldset.inputs[SELECTOR.name]) for fieldset in fieldsets[1:]]
    keys = {row[0] for fieldset in fieldsets[1:] for row in fieldset.inputs[SELECTOR.name].rows}
    values = {key: sorted({node.labels[key] for node in nodes if key in node.labels}) for key in keys}
    for fieldset, names in zip(fieldsets[1:], matching_nodes(selectors, nodes), strict=True):
        fieldset.matches = names
        fieldset.suggestions = [_completions(row, values[row[0]]) for row in fieldset.inputs[SELECTOR.name].rows]
    return fieldsets


def _fieldset(edited: EditedDocument, position: int) -> Fieldset:
    section, widgets = edited.sections[position], edited.widgets(position)
    fields = {NAME.name: NAME, SELECTOR.name: SELECTOR} | fields_of(edited.kind, edited.release)
    shown = [NAME.name, SELECTOR.name, *(name for name, rows in section.rows.items() if rows)] if position else widgets
    inputs = {
        name: BoundSetting(position, fields[name], widgets[name], section.rows.get(name) or [widgets[name].blank])
        for name in shown
    }
    overridable = [fields[name] for name in widgets if name not in inputs]
    unknown = [
        UnknownField(name, meant, unsupported_field(edited.kind, name, edited.release))
        for name, meant in edited.unknown_fields(position).items()
    ]
    return Fieldset(position, section.original_position, inputs, edited.hidden_fields(position), unknown, overridable)


def _selector(setting: BoundSetting) -> Selector | None:
    rows = setting.widget.filled(setting.rows)
    return rule_selector({SELECTOR.name: setting.widget.from_rows(rows, None)}) if rows else None


def _completions(row: Row, values: list[str]) -> list[str]:
    """Suggestions for a selector's value. In a comma-separated list, they complete the last item."""
    head, comma, typed = row[2].rpartition(",")
    lead = f"{head}, " if comma else ""
    return [lead + value for value in values if typed.strip() in value][:MAX_SUGGESTIONS]


def common_label_keys(nodes: Iterable[Node]) -> list[str]:
    counts = Counter(key for node in nodes for key in node.labels)
    return sorted(key for key, _ in counts.most_common(MAX_SUGGESTIONS))


def attach_messages(fieldsets: list[Fieldset], errors: list[Problem], warnings: list[Problem]) -> None:
    """Attach each problem to the field that it is about."""
    inputs = {
        f"{path_of(fieldset.position)}.{name}.".lstrip("."): setting
        for fieldset in fieldsets
        for name, setting in fieldset.inputs.items()
    }
    for path, setting in inputs.items():
        setting.errors = [problem.message for problem in errors if f"{problem.field}.".startswith(path)]
        setting.warnings = [problem.message for problem in warnings if f"{problem.field}.".startswith(path)]
