"""What Koordinator's ConfigMap webhook refuses. It checks only the keys that a write changes."""

from collections.abc import Iterator, Mapping, Sequence
from math import lcm
from typing import Any

import msgspec

from koordui.core.capabilities import Capability, Release
from koordui.core.gojson import join_path
from koordui.core.grouping import grouped
from koordui.core.nodes import Node
from koordui.core.problems import Problem
from koordui.core.selectors import Selector
from koordui.core.wording import listed
from noderesources.engine.eviction import THRESHOLD_KEY
from noderesources.engine.fields import COLOCATION, CONFIG_KEYS, FIELDS, RECLAIM_THRESHOLDS
from noderesources.engine.overlaps import matching_nodes
from noderesources.engine.policies import PolicySettings, read_document, rule_selector, rule_title, sections
from noderesources.engine.preview import describe_nodes

_KEYS_WITH_STRATEGIES = (THRESHOLD_KEY, "resource-qos-config", "cpu-burst-config", "system-config")
_MAX_TEST_NODES = 1000


class _Strategies(msgspec.Struct, rename="camel"):
    node_strategies: list[dict[str, Any]] | None = None


def refusals(
    stored: Mapping[str, str], final: Mapping[str, str], nodes: Sequence[Node], release: Release
) -> Iterator[Problem]:
    """The errors for a write that changes the ConfigMap's data from `stored` to `final`."""
    for key, text in final.items():
        if not text or text == stored.get(key):
            continue
        if key == CONFIG_KEYS[COLOCATION]:
            name, found = COLOCATION, _colocation_faults(text, nodes, release)
        elif key in _KEYS_WITH_STRATEGIES:
            name, found = key, _strategy_faults(text, nodes)
        else:
            continue
        for path, reason in found:
            yield Problem("webhook_refuses", name, path, f"Koordinator's ConfigMap webhook would refuse this. {reason}")


def _colocation_faults(text: str, nodes: Sequence[Node], release: Release) -> Iterator[tuple[str, str]]:
    decoded = read_document(COLOCATION, text, release)
    if decoded.errors or decoded.value is None:
        yield from decoded.errors[:1]
        return
    for path, section in sections(decoded.value):
        for name, value in section.items():
            if limit := _broken_limit(name, value, release):
                yield join_path(path, name), f"{name} must be {limit}, not {value}."
    yield from _rule_faults("nodeConfigs", decoded.value.get("nodeConfigs", ()), nodes)


def _broken_limit(name: str, value: Any, release: Release) -> str:
    """The webhook has limits of its own. Apart from these two, they are those of the newest koord-manager."""
    if name in RECLAIM_THRESHOLDS and value > 100 and not release.has(Capability.RECLAIM_THRESHOLD_ABOVE_100):
        return "at most 100"
    if name == "resourceDiffThreshold" and value > 1:
        return "at most 1"
    field = FIELDS[COLOCATION].get(name)
    return field.range if field and field.range and isinstance(value, int | float) and not field.accepts(value) else ""


def _strategy_faults(text: str, nodes: Sequence[Node]) -> Iterator[tuple[str, str]]:
    try:
        document = msgspec.json.decode(text, type=_Strategies | None)
        yield from _rule_faults("nodeStrategies", (document and document.node_strategies) or (), nodes)
    except (ValueError, RecursionError) as error:
        yield "", f"It cannot read the document: {error}."


def _rule_faults(path: str, entries: Sequence[PolicySettings], nodes: Sequence[Node]) -> Iterator[tuple[str, str]]:
    titles = [rule_title(index, entry) for index, entry in enumerate(entries)]
    selectors = [rule_selector(entry) for entry in entries]
    if unusable := [index for index, selector in enumerate(selectors) if not (selector and selector.label_keys)]:
        reason = "Give {} a valid selector that is not empty."
        yield from ((f"{path}.{index}.nodeSelector", reason.format(titles[index])) for index in unusable)
    elif overlap := _first_overlap([selector for selector in selectors if selector], nodes):
        indexes, where = overlap
        reason = (
            f"It allows no node to match more than one rule, but {listed(titles[index] for index in indexes)} match "
            f"{where}. Change the selectors so that they exclude each other."
        )
        yield f"{path}.{indexes[1]}.nodeSelector", reason


def _first_overlap(selectors: list[Selector], nodes: Sequence[Node]) -> tuple[list[int], str] | None:
    """The positions of rules that match the same node, and a description of that node."""
    for labels in (labels for selector in selectors for labels in _test_nodes(selector)):
        if len(indexes := [index for index, selector in enumerate(selectors) if selector.matches(labels)]) > 1:
            text = ", ".join(f"{key}={value}" for key, value in labels.items())
            return indexes, f"a node with the labels {text}" if labels else "a node without labels"
    matches = grouped((name, index) for index, names in enumerate(matching_nodes(selectors, nodes)) for name in names)
    if first := next((indexes for indexes in matches.values() if len(indexes) > 1), None):
        return first, describe_nodes([name for name, indexes in matches.items() if indexes == first])
    return None


def _test_nodes(selector: Selector) -> Iterator[dict[str, str]]:
    """The labels that the webhook makes up for a selector. It takes an expression's values, whatever its operator."""
    expressions = [expression for expression in selector.match_expressions if expression.values]
    for index in range(min(lcm(*(len(expression.values) for expression in expressions)), _MAX_TEST_NODES)):
        chosen = {expression.key: expression.values[index % len(expression.values)] for expression in expressions}
        yield selector.match_labels | chosen
