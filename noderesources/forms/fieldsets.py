"""A draft as its templates need it: each field with its rows and messages, and what each selector matches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from koordui.core.nodes import Node
from koordui.core.problems import Problem
from noderesources.engine.fields import FIELDS, PolicyField
from noderesources.engine.overlaps import matching_nodes
from noderesources.engine.policies import read_rule
from noderesources.forms.document import EditedDocument, path_of
from noderesources.forms.widgets import NAME, OPERATORS, SELECTOR, Row, SettingWidget, choices

MAX_SUGGESTIONS = 100
_USUAL_GROUPS = ("General", "Mid", "Batch")


@dataclass
class BoundSetting:
    """One field of one section."""

    place: int
    field: PolicyField
    control: SettingWidget
    rows: list[Row]
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def name(self) -> str:
        return f"{self.place}.{self.field.name}"

    @property
    def id(self) -> str:
        return f"f{self.place}-{self.field.name}"

    @property
    def value(self) -> str:
        return self.rows[0][0] if self.rows else ""

    @property
    def table(self) -> list[list[tuple[str, str]]]:
        return [list(zip(self.control.headings, row, strict=True)) for row in self.rows]

    @property
    def unset(self) -> str:
        """What a blank stands for."""
        if self.place:
            return "As for the cluster"
        if self.field.default is None:
            return "Not set"
        text = self.control.show(self.field.default)[0][0]
        return f"Default: {self.options.get(text, text) if self.control.widget == 'choice' else text}"

    @property
    def options(self) -> dict[str, str]:
        """With whatever else the document holds, so that opening the form does not change it."""
        if self.field is SELECTOR:
            return {row[1]: row[1] for row in self.rows if row[1] not in OPERATORS} | OPERATORS
        known = choices(self.field)
        return known | ({self.value: self.value} if self.value and self.value not in known else {})


@dataclass
class Fieldset:
    """The cluster's values, or one rule."""

    place: int
    source: int | None
    slots: dict[str, BoundSetting]
    kept: list[str]
    ignored: dict[str, str]
    more: list[PolicyField]
    """What a rule could override too."""
    matches: list[str] | None = None
    """The nodes that a rule's selector matches."""
    suggestions: list[list[str]] = field(default_factory=list)
    """For each row of the selector, values that its label has in the cluster."""

    @property
    def settings(self) -> list[BoundSetting]:
        return [slot for slot in self.slots.values() if slot.field not in (NAME, SELECTOR)]

    @property
    def groups(self) -> list[tuple[str, list[BoundSetting], bool]]:
        """Each group's title and fields, and whether it is folded away."""
        groups = defaultdict(list)
        for slot in self.settings:
            groups[slot.field.group].append(slot)
        return [(title, slots, title not in _USUAL_GROUPS) for title, slots in groups.items()]

    @property
    def used_groups(self) -> set[str]:
        return {slot.field.group for slot in self.settings if slot.value}


def build_fieldsets(draft: EditedDocument, nodes: Sequence[Node]) -> list[Fieldset]:
    parts = [_part(draft, place) for place in range(len(draft.sections))]
    rules = [read_rule(draft.kind, part.place, _selector(part.slots[SELECTOR.name])) for part in parts[1:]]
    keys = {row[0] for part in parts[1:] for row in part.slots[SELECTOR.name].rows}
    values = {key: sorted({node.labels[key] for node in nodes if key in node.labels}) for key in keys}
    for part, names in zip(parts[1:], matching_nodes(rules, nodes), strict=True):
        part.matches = names
        part.suggestions = [_completions(row, values[row[0]]) for row in part.slots[SELECTOR.name].rows]
    return parts


def _part(draft: EditedDocument, place: int) -> Fieldset:
    section, controls = draft.sections[place], draft.controls(place)
    fields = {NAME.name: NAME, SELECTOR.name: SELECTOR} | FIELDS[draft.kind]
    shown = [NAME.name, SELECTOR.name, *(name for name, rows in section.rows.items() if rows)] if place else controls
    slots = {
        name: BoundSetting(place, fields[name], controls[name], section.rows.get(name) or [controls[name].blank])
        for name in shown
    }
    more = [fields[name] for name in controls if name not in slots]
    return Fieldset(place, section.source, slots, draft.kept(place), draft.ignored(place), more)


def _selector(slot: BoundSetting) -> dict[str, object]:
    rows = slot.control.filled(slot.rows)
    return {SELECTOR.name: slot.control.read(rows, None) if rows else None}


def _completions(row: Row, values: list[str]) -> list[str]:
    """In a list of values, they complete the last."""
    head, comma, typed = row[2].rpartition(",")
    lead = f"{head}, " if comma else ""
    return [lead + value for value in values if typed.strip() in value][:MAX_SUGGESTIONS]


def label_keys(nodes: Iterable[Node]) -> list[str]:
    counts = Counter(key for node in nodes for key in node.labels)
    return sorted(key for key, _ in counts.most_common(MAX_SUGGESTIONS))


def place_messages(parts: list[Fieldset], errors: list[Problem], warnings: list[Problem]) -> None:
    """Put each problem beside the field that it is about."""
    slots = {f"{path_of(part.place)}.{name}.".lstrip("."): slot for part in parts for name, slot in part.slots.items()}
    for path, slot in slots.items():
        slot.errors = [problem.message for problem in errors if f"{problem.field}.".startswith(path)]
        slot.warnings = [problem.message for problem in warnings if f"{problem.field}.".startswith(path)]
