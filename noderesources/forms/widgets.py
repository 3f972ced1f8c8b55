"""How each field of a policy document is shown as rows of inputs, and read back from them."""

import json
import math
import re
from typing import Any

import msgspec

from koordui.core.gojson import parse_float
from noderesources.engine.fields import FIELDS, AggregatePolicy, ModelRatios, PolicyField

Row = tuple[str, ...]
Json = dict[str, Any]

NAME = PolicyField("name", str, None, "Name", "")
SELECTOR = PolicyField("nodeSelector", dict, None, "Nodes", "")
IS, EVERY = "=", "*"
OPERATORS = {
    IS: "is",
    "In": "is one of",
    "NotIn": "is none of",
    "Exists": "exists",
    "DoesNotExist": "is absent",
    EVERY: "(every node)",
}
MODEL_RATIOS = ModelRatios.__struct_encode_fields__


def key_as_written(document: Json, name: str) -> str:
    """The key that the document has for a field. Koordinator ignores case."""
    return next((key for key in document if key.casefold() == name.casefold()), name)


def get_field(document: Json | None, name: str) -> Any:
    return document.get(key_as_written(document, name)) if document else None


def with_fields(document: Json | None, fields: Json) -> Json:
    """A copy in which these fields are set without changing their order. A value of None removes the field."""
    result = dict(document or {})
    for name, value in fields.items():
        if value is None:
            result.pop(key_as_written(result, name), None)
        else:
            result[key_as_written(result, name)] = value
    return result


class SettingWidget:
    """One text input for a number. Subclasses edit the other types of field."""

    input_type = "text"
    blank: Row = ("",)
    """The inputs of an empty row."""
    headings: Row = ()

    def to_rows(self, value: Any) -> list[Row]:
        """`value` is the field as Koordinator decodes it."""
        return [(_text(value),)]

    def from_rows(self, rows: list[Row], original: Any) -> Any:
        """The field's value, from rows that are not blank. Raises ValueError.

        Unknown parts of the `original` value are kept. Text of the wrong type stays text, and validation rejects it.
        """
        return _number(rows[0][0])

    def filled(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if tuple(map(str.strip, row)) != self.blank]


class NameWidget(SettingWidget):
    def from_rows(self, rows: list[Row], original: Any) -> Any:
        return rows[0][0].strip()


class ChoiceWidget(SettingWidget):
    input_type = "choice"

    def to_rows(self, value: Any) -> list[Row]:
        return [(json.dumps(value),)]

    def from_rows(self, rows: list[Row], original: Any) -> Any:
        return _CHOICE.decode(rows[0][0])


class DurationsWidget(SettingWidget):
    def to_rows(self, value: Any) -> list[Row]:
        return [(", ".join(value.get("durations", ())),)]

    def from_rows(self, rows: list[Row], original: Any) -> Any:
        return with_fields(original, {"durations": _words(rows[0][0])})


class ResourceRatiosWidget(SettingWidget):
    input_type = "ratios"
    blank = ("", "")
    headings = ("Resource", "Ratio")

    def to_rows(self, value: Any) -> list[Row]:
        return [(_text(resource), _text(ratio)) for resource, ratio in value.items()]

    def from_rows(self, rows: list[Row], original: Any) -> Any:
        return _unique_keys([(resource.strip(), _number(ratio)) for resource, ratio in rows], "resource")


class ModelRatiosWidget(SettingWidget):
    input_type = "models"
    blank = ("",) * (1 + len(MODEL_RATIOS))
    headings = ("CPU model", "Base", "Hyper-threading", "Turbo", "Both")

    def to_rows(self, value: Any) -> list[Row]:
        return [(_text(model), *(_text(ratios.get(name)) for name in MODEL_RATIOS)) for model, ratios in value.items()]

    def from_rows(self, rows: list[Row], original: Any) -> Any:
        models = []
        # The name is not stripped: Koordinator matches it exactly, and some processors pad theirs with spaces.
        for model, *texts in rows:
            ratios = zip(MODEL_RATIOS, (_number(text) if text.strip() else None for text in texts), strict=True)
            models.append((model, with_fields((original or {}).get(model), dict(ratios))))
        return _unique_keys(models, "CPU model")


class SelectorWidget(SettingWidget):
    input_type = "selector"
    blank = ("", IS, "")

    def to_rows(self, value: Any) -> list[Row]:
        rows: list[Row] = [(_text(key), IS, _text(label)) for key, label in value.get("matchLabels", {}).items()]
        return rows + list(map(self._expression_row, value.get("matchExpressions", ()))) or [("", EVERY, "")]

    def from_rows(self, rows: list[Row], original: Any) -> Any:
        unedited = {self._expression_row(term): term for term in get_field(original, "matchExpressions") or ()}
        labels: dict[str, str] = {}
        expressions = []
        for row in rows:
            key, operator, text = map(str.strip, row)
            if row in unedited:
                expressions.append(unedited[row])
            elif operator == IS and key not in labels:
                labels[key] = text
            elif operator in (IS, "In", "NotIn"):
                expressions.append({"key": key, "operator": operator.replace(IS, "In"), "values": _words(text)})
            elif operator != EVERY:
                expressions.append({"key": key, "operator": operator})
        return with_fields(original, {"matchLabels": labels or None, "matchExpressions": expressions or None})

    def _expression_row(self, expression: Json | None) -> Row:
        values = ", ".join(map(_text, get_field(expression, "values") or ()))
        return _text(get_field(expression, "key")), _text(get_field(expression, "operator")), values


def _text(value: object) -> str:
    """The value as a text input would post it."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "" if value is None else re.sub("[\r\n\0]", "", str(value))


def _number(text: str) -> object:
    text = text.strip()
    if re.fullmatch(r"[+-]?[0-9]{1,30}", text):
        return int(text)
    number = parse_float(text)
    return number if number is not None and math.isfinite(number) else text


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _unique_keys(entries: list[tuple[str, Any]], noun: str) -> Json:
    result = {}
    for key, value in entries:
        if not key.strip():
            raise ValueError(f"Each row needs a {noun}.")
        if key in result:
            raise ValueError(f"The {noun} {key[:64]!r} has two rows. Remove one.")
        result[key] = value
    return result


_CHOICE: msgspec.json.Decoder[bool | str] = msgspec.json.Decoder(bool | str)
_BY_TYPE: dict[Any, SettingWidget] = {
    bool: ChoiceWidget(),
    str: ChoiceWidget(),
    int: SettingWidget(),
    float: SettingWidget(),
    AggregatePolicy: DurationsWidget(),
    dict[str, float]: ResourceRatiosWidget(),
    dict[str, ModelRatios]: ModelRatiosWidget(),
}
WIDGETS = {
    kind: {name: _BY_TYPE[field.type] for name, field in fields.items() if field.type in _BY_TYPE}
    for kind, fields in FIELDS.items()
}
"""The widget of each setting that the form can edit, by the kind of policy and then by name."""
RULE_WIDGETS = {NAME.name: NameWidget(), SELECTOR.name: SelectorWidget()}
"""The widgets that a rule has in addition to its settings."""


def choices(field: PolicyField) -> dict[str, str]:
    """The options of a select: each value as JSON, with its label."""
    if field.type is bool:
        return {"true": "On", "false": "Off"}
    # A rule cannot unset the cluster's choice, but it can override it with an empty string.
    none = {'""': "predicted"} if field.default is None else {}
    return {json.dumps(choice): choice for choice in field.choices} | none
