"""What was typed into the forms, as merge patches that hold only what the user changed."""

import re
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from django.http import QueryDict

from koordui.core.problems import Invalid, Problem
from koordui.core.units import by_importance
from quotas.engine.records import ROOT

Fields = dict[str, Any]
"""As `quotas.fields.present` gives them."""

SIDES = ("min", "max", "shared_weight")
RESOURCE_COLUMNS = ("resource", *SIDES)
BUDGET_COLUMNS = ("model", "budgets")
_SECTIONS = ("labels", "annotations")


def resources_of(*quotas: Fields) -> list[str]:
    return by_importance({key for fields in quotas for side in SIDES for key in fields[side]})


def blank_form(shown: Fields, resources: list[str]) -> QueryDict:
    """What the form of one quota would post, were nothing typed into it."""
    form = QueryDict(mutable=True)
    form.update({key: shown[key] for key in ("name", "namespace")})
    form.update({"parent": "" if shown["parent"] == ROOT else shown["parent"]})
    form.update({"namespaces": ", ".join(shown["namespaces"])})
    form.update({flag: "on" for flag in ("is_parent", "allow_lent") if shown[flag]})
    form.update({f"{section}.{key}": text for section in _SECTIONS for key, text in shown[section].items()})
    form.setlist("resource", resources)
    for side in SIDES:
        form.setlist(side, [shown[side].get(key, "") for key in resources])
    form.setlist("model", list(shown["budgets"]))
    form.setlist("budgets", list(shown["budgets"].values()))
    return form


def rows(form: QueryDict, columns: tuple[str, ...]) -> list[dict[str, str]]:
    cells = zip_longest(*map(form.getlist, columns), fillvalue="")
    return [dict(zip(columns, (cell.strip() for cell in row), strict=True)) for row in cells]


def others(form: QueryDict) -> dict[str, str]:
    """The owned labels and annotations that have no field of their own, by ``section.key``."""
    return {key: str(form[key]) for key in form if key.partition(".")[0] in _SECTIONS}


def quota_patch(name: str, form: QueryDict, shown: Fields) -> Fields:
    """How the form of one quota differs from what it opened with. Raises Invalid."""
    was, now = _read(name, blank_form(shown, resources_of(shown))), _read(name, form)
    patch = {field: _difference(was[field], value) for field, value in now.items() if value != was[field]}
    # A page leaves out what its reader may not see.
    return {field: value for field, value in patch.items() if field != "parent" or field in form}


def _read(name: str, form: QueryDict) -> Fields:
    fields: Fields = {key: form.get(key, "").strip() for key in ("namespace", "parent")}
    fields |= {flag: flag in form for flag in ("is_parent", "allow_lent")}
    fields["namespaces"] = list(dict.fromkeys(re.findall(r"[^\s,;]+", form.get("namespaces", ""))))
    fields |= _lists(name, form, RESOURCE_COLUMNS) | _lists(name, form, BUDGET_COLUMNS)
    fields |= {section: {} for section in _SECTIONS}
    for path, text in others(form).items():
        section, _, key = path.partition(".")
        if text := text.replace("\r\n", "\n").strip():
            fields[section][key] = text
    return fields


def _lists(name: str, form: QueryDict, columns: tuple[str, ...]) -> dict[str, dict[str, str]]:
    heading, *sides = columns
    filled = [row for row in rows(form, columns) if any(row[side] for side in sides)]
    seen = {""}
    for key in (row[heading] for row in filled):
        if key in seen:
            message = f"Two rows are for {key}. Keep one." if key else f"A row has amounts and no {heading}. Name one."
            raise Invalid([Problem("invalid", name, f"{sides[0]}.{key}", message)])
        seen.add(key)
    return {side: {row[heading]: row[side] for row in filled if row[side]} for side in sides}


def _difference(was: Any, now: Any) -> Any:
    if not isinstance(now, dict):
        return now
    return {key: now.get(key) for key in was | now if was.get(key) != now.get(key)}


def cell(name: str, side: str, resource: str) -> str:
    """The name of an input in the table of several quotas."""
    return f"{name} {side}.{resource}"


def table_patch(name: str, form: Mapping[str, Any], shown: Fields, resources: list[str]) -> Fields:
    patch: Fields = {}
    for side in SIDES:
        for key in resources:
            if (text := form.get(cell(name, side, key), shown[side].get(key, "")).strip()) != shown[side].get(key, ""):
                patch.setdefault(side, {})[key] = text or None
    return patch
