"""Putting one person's edit of a policy on top of another's."""

from typing import Any, NamedTuple

from koordui.core.gojson import join
from noderesources.policies.documents import plain, pretty
from noderesources.policies.draft import RULES

_ABSENT: Any = object()


class Merged(NamedTuple):
    text: str
    overruled: list[str]
    """What both changed, differently. There the text has my version."""


def merge(base: str, mine: str, theirs: str) -> Merged:
    if mine == base:
        return Merged(theirs, [])
    values = [plain(text) for text in (base, mine, theirs)]
    if None in values:
        return Merged(mine, ["the whole document"])
    overruled: list[str] = []
    return Merged(pretty(_merge(values, "", overruled)), overruled)


def _merge(versions: list[Any], path: str, overruled: list[str]) -> Any:
    base, mine, theirs = versions
    if mine in (base, theirs):
        return theirs
    if theirs == base:
        return mine
    if path == RULES and (rules := _by_identity(versions)):
        return _rules(rules, overruled)
    if isinstance(mine, dict) and isinstance(theirs, dict):
        return _members([base if isinstance(base, dict) else {}, mine, theirs], path, overruled)
    overruled.append(path)
    return mine


def _members(versions: list[dict[str, Any]], path: str, overruled: list[str]) -> dict[str, Any]:
    _, mine, theirs = versions
    merged = {
        key: _merge([version.get(key, _ABSENT) for version in versions], join(path, key), overruled)
        for key in theirs | mine
    }
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def _rules(versions: list[dict[str, Any]], overruled: list[str]) -> list[Any]:
    base, mine, theirs = versions

    def reorders(rules: dict[str, Any]) -> bool:
        kept = [key for key in base if key in rules]
        return list(rules)[: len(kept)] != kept

    if reorders(mine) and reorders(theirs):
        overruled.append("the order of the rules")
    merged = _members(versions, RULES, overruled)
    return [merged[key] for key in (mine | theirs if reorders(mine) else theirs | mine) if key in merged]


def _by_identity(versions: list[Any]) -> list[dict[str, Any]] | None:
    """Each list of rules by name or, without one, by selector. None if that does not tell the rules apart."""
    keyed = []
    for version in versions:
        rules = [] if version is _ABSENT else version
        if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
            return None
        keyed.append({str(rule.get("name") or rule.get("nodeSelector")): rule for rule in rules})
        if len(keyed[-1]) < len(rules):
            return None
    return keyed
