"""How each member of a policy document is shown as rows of text, and read back from them."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class SettingWidget:
    widget: str
    blank: Row
    show: Callable[[Any], list[Row]]
    """Takes a value as Koordinator decodes it."""
    read: Callable[[list[Row], Any], Any]
    """Takes the rows that are not blank, and the member as it was written, whose unknown parts it keeps. Text that is
    not of the right type stays text, for the checks to refuse. Raises ValueError."""
    headings: Row = ()

    def filled(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if tuple(map(str.strip, row)) != self.blank]


def spelling(holder: Json, name: str) -> str:
    """The name as `holder` spells it: Koordinator ignores case."""
    return next((key for key in holder if key.casefold() == name.casefold()), name)


def member(holder: Json | None, name: str) -> Any:
    return holder.get(spelling(holder, name)) if holder else None


def updated(holder: Json | None, members: Json) -> Json:
    """A copy with these members set where they stand, or removed if they are None."""
    result = dict(holder or {})
    for name, value in members.items():
        if value is None:
            result.pop(spelling(result, name), None)
        else:
            result[spelling(result, name)] = value
    return result


def _text(value: object) -> str:
    """As a text input would send it back."""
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


def _keyed(entries: list[tuple[str, Any]], noun: str) -> Json:
    result = {}
    for key, value in entries:
        if not key.strip():
            raise ValueError(f"Name the {noun} of each row.")
        if key in result:
            raise ValueError(f"The {noun} {key[:64]!r} has two rows. Remove one.")
        result[key] = value
    return result


def _show_models(models: Json) -> list[Row]:
    return [(_text(model), *(_text(ratios.get(name)) for name in MODEL_RATIOS)) for model, ratios in models.items()]


def _read_models(rows: list[Row], written: Json | None) -> Json:
    def ratios(model: str, *texts: str) -> Json:
        numbers = (_number(text) if text.strip() else None for text in texts)
        return updated((written or {}).get(model), dict(zip(MODEL_RATIOS, numbers, strict=True)))

    # A model is matched exactly, and some processors pad their names with spaces.
    return _keyed([(row[0], ratios(*row)) for row in rows], "CPU model")


def _show_expression(expression: Json | None) -> Row:
    values = ", ".join(map(_text, member(expression, "values") or ()))
    return _text(member(expression, "key")), _text(member(expression, "operator")), values


def _show_selector(selector: Json) -> list[Row]:
    rows: list[Row] = [(_text(key), IS, _text(value)) for key, value in selector.get("matchLabels", {}).items()]
    return rows + list(map(_show_expression, selector.get("matchExpressions", ()))) or [("", EVERY, "")]


def _read_selector(rows: list[Row], written: Json | None) -> Json:
    untouched = {_show_expression(each): each for each in member(written, "matchExpressions") or ()}
    labels: dict[str, str] = {}
    expressions = []
    for row in rows:
        key, operator, text = map(str.strip, row)
        if row in untouched:
            expressions.append(untouched[row])
        elif operator == IS and key not in labels:
            labels[key] = text
        elif operator in (IS, "In", "NotIn"):
            expressions.append({"key": key, "operator": operator.replace(IS, "In"), "values": _words(text)})
        elif operator != EVERY:
            expressions.append({"key": key, "operator": operator})
    return updated(written, {"matchLabels": labels or None, "matchExpressions": expressions or None})


_chosen: msgspec.json.Decoder[bool | str] = msgspec.json.Decoder(bool | str)
_NUMBER = SettingWidget("text", ("",), lambda value: [(_text(value),)], lambda rows, _: _number(rows[0][0]))
_CHOICE = SettingWidget(
    "choice", ("",), lambda value: [(json.dumps(value),)], lambda rows, _: _chosen.decode(rows[0][0])
)
_BY_TYPE: dict[Any, SettingWidget] = {
    bool: _CHOICE,
    str: _CHOICE,
    int: _NUMBER,
    float: _NUMBER,
    AggregatePolicy: SettingWidget(
        "text",
        ("",),
        lambda policy: [(", ".join(policy.get("durations", ())),)],
        lambda rows, written: updated(written, {"durations": _words(rows[0][0])}),
    ),
    dict[str, float]: SettingWidget(
        "ratios",
        ("", ""),
        lambda ratios: [(_text(name), _text(ratio)) for name, ratio in ratios.items()],
        lambda rows, _: _keyed([(name.strip(), _number(ratio)) for name, ratio in rows], "resource"),
        ("Resource", "Ratio"),
    ),
    dict[str, ModelRatios]: SettingWidget(
        "models",
        ("",) * (1 + len(MODEL_RATIOS)),
        _show_models,
        _read_models,
        ("CPU model", "Base", "Hyper-threading", "Turbo", "Both"),
    ),
}

WIDGETS = {
    kind: {name: _BY_TYPE[field.type] for name, field in fields.items() if field.type in _BY_TYPE}
    for kind, fields in FIELDS.items()
}
"""By kind, then by name: the settings that the form can edit."""
RULE_WIDGETS = {
    NAME.name: SettingWidget("text", ("",), _NUMBER.show, lambda rows, _: rows[0][0].strip()),
    SELECTOR.name: SettingWidget("selector", ("", IS, ""), _show_selector, _read_selector),
}
"""What a rule has beside its settings."""


def choices(field: PolicyField) -> dict[str, str]:
    """The options of a choice, each as JSON, with their labels."""
    if field.type is bool:
        return {"true": "On", "false": "Off"}
    # A rule cannot unset a choice that the cluster made, but it can set an empty one.
    none = {'""': "predicted"} if field.default is None else {}
    return {json.dumps(choice): choice for choice in field.choices} | none
