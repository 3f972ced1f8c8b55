"""Rules that reach fewer nodes than their author expects. A node takes only the first rule that matches it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from koordui.core.nodes import Node
from koordui.core.problems import Problem
from koordui.core.selectors import Selector
from noderesources.engine.policies import PolicyRule
from noderesources.engine.preview import describe_nodes


def matching_nodes(rules: Sequence[PolicyRule], nodes: Iterable[Node]) -> list[list[str]]:
    """For each rule, the names of the nodes that its selector matches, whether or not an earlier rule takes them."""
    selectors = [rule.selector for rule in rules]
    keys = {key for s in selectors if s for key in (*s.match_labels, *(e.key for e in s.match_expressions))}
    alike = defaultdict(list)
    for node in nodes:
        alike[frozenset(label for label in node.labels.items() if label[0] in keys)].append(node.name)
    groups = [(dict(labels), names) for labels, names in alike.items()]
    return [[name for labels, names in groups if s and s.matches(labels) for name in names] for s in selectors]


def check_rules(kind: str, rules: Sequence[PolicyRule], nodes: Iterable[Node]) -> Iterator[Problem]:
    owners: dict[str, PolicyRule] = {}
    for index, (rule, names) in enumerate(zip(rules, matching_nodes(rules, nodes), strict=True)):
        path, title = f"nodeConfigs.{index}.nodeSelector", rule.title[0].upper() + rule.title[1:]
        taken = sorted(name for name in names if name in owners)
        rivals = ", ".join(list(dict.fromkeys(owners[name].title for name in taken))[:3])
        if rule.selector is None:
            yield Problem("matches_nothing", kind, path, f"{title} has no valid selector, so it matches no node.")
        elif wider := next((r for r in rules[:index] if r.selector and _covers(r.selector, rule.selector)), None):
            message = f"{title} can never apply: {wider.title} matches the same nodes first. Move it above that rule."
            yield Problem("shadowed_rule", kind, path, message)
        elif not names:
            yield Problem("matches_nothing", kind, path, f"{title} matches no node.")
        elif len(taken) == len(names):
            yield Problem("shadowed_rule", kind, path, f"{title} applies to no node: all are taken first by {rivals}.")
        elif taken:
            message = f"{title} does not apply to {describe_nodes(taken)}, taken first by {rivals}."
            yield Problem("overlapping_rules", kind, path, message)
        owners |= {name: rule for name in names if name not in owners}


def _covers(wide: Selector, narrow: Selector) -> bool:
    """Whether `wide` is sure to match every node that `narrow` does."""
    fixed = narrow.match_labels
    return wide.match_labels.items() <= fixed.items() and all(
        e in narrow.match_expressions or (e.key in fixed and e.holds(fixed)) for e in wide.match_expressions
    )
