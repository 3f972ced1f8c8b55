"""Warnings about rules that apply to fewer nodes than they match. A node gets only the first rule that it matches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from koordui.core.grouping import grouped
from koordui.core.nodes import Node
from koordui.core.problems import Problem
from koordui.core.selectors import Selector
from koordui.core.wording import listed
from noderesources.engine.policies import PolicyRule
from noderesources.engine.preview import describe_nodes


def matching_nodes(selectors: Sequence[Selector | None], nodes: Iterable[Node]) -> list[list[str]]:
    """For each selector, the names of the nodes that it matches, even those that an earlier one matches too."""
    keys = {key for selector in selectors if selector for key in selector.label_keys}
    # Nodes with the same values for these keys match the same selectors, so each group is tested once.
    alike = grouped(
        (frozenset(label for label in node.labels.items() if label[0] in keys), node.name) for node in nodes
    )
    groups = [(dict(labels), names) for labels, names in alike.items()]
    return [
        [name for labels, names in groups if selector and selector.matches(labels) for name in names]
        for selector in selectors
    ]


class _CheckedRule(NamedTuple):
    title: str
    selector: Selector
    applies_to: set[str]
    """The nodes for which this is the first rule that matches."""


def check_rules(kind: str, rules: Sequence[PolicyRule], nodes: Iterable[Node]) -> Iterator[Problem]:
    earlier: list[_CheckedRule] = []
    taken: set[str] = set()
    matches = matching_nodes([rule.selector for rule in rules], nodes)
    for index, (rule, names) in enumerate(zip(rules, matches, strict=True)):
        if rule.selector is None:
            code, predicate = "matches_nothing", "has no valid selector, so it matches no node."
        else:
            matched = set(names)
            checked = _CheckedRule(rule.title, rule.selector, matched - taken)
            code, predicate = _warning(checked, matched, earlier)
            earlier.append(checked)
            taken |= matched
        if code:
            message = f"{rule.title[0].upper()}{rule.title[1:]} {predicate}"
            yield Problem(code, kind, f"nodeConfigs.{index}.nodeSelector", message)


def _warning(rule: _CheckedRule, matched: set[str], earlier: list[_CheckedRule]) -> tuple[str, str]:
    """A code and the rest of a sentence about the rule. Both are empty if nothing is wrong."""
    blockers = [
        other
        for other in earlier
        if not other.applies_to.isdisjoint(matched) or (not matched and _covers(other.selector, rule.selector))
    ]
    if not blockers:
        return ("", "") if matched else ("matches_nothing", "matches no node.")
    if not rule.applies_to:
        return "shadowed_rule", _shadowed(rule, matched, earlier, blockers)
    # A narrow rule above a wider one is an exception to it. That is the only order in which both apply.
    if overlapping := [other for other in blockers if not other.applies_to <= matched]:
        shared = [name for other in overlapping for name in other.applies_to & matched]
        return "overlapping_rules", (
            f"does not apply to {describe_nodes(shared)}, because {_match(overlapping)} first. "
            "If that is not what you want, change the selectors so that no node matches more than one of these rules."
        )
    return "", ""


def _shadowed(rule: _CheckedRule, matched: set[str], earlier: list[_CheckedRule], blockers: list[_CheckedRule]) -> str:
    """Advises moving the rule only if no other rule would be shadowed in its place."""
    cause = f"never applies, because {_match(blockers)} all of its nodes first."
    hidden = [
        other.title
        for other in earlier[earlier.index(blockers[0]) :]
        if _covers(rule.selector, other.selector) or (other.applies_to and other.applies_to <= matched)
    ]
    if hidden:
        return (
            f"{cause} Moving it up would only hide {listed(hidden)}. "
            f"Copy any settings that you need into {listed(other.title for other in blockers)}, "
            f"and delete {rule.title}."
        )
    return f"{cause} Move it above {blockers[0].title}."


def _match(rules: list[_CheckedRule]) -> str:
    return f"{listed(rule.title for rule in rules)} {'matches' if len(rules) == 1 else 'match'}"


def _covers(wide: Selector, narrow: Selector) -> bool:
    """Whether `wide` is sure to match every node that `narrow` does."""
    labels = narrow.match_labels
    return wide.match_labels.items() <= labels.items() and all(
        requirement in narrow.match_expressions or (requirement.key in labels and requirement.matches(labels))
        for requirement in wide.match_expressions
    )
