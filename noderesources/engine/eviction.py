"""Whether a node's memory usage has reached the threshold at which koordlet evicts pods."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

from koordui.core import gojson
from koordui.core.kinds import ApiStruct
from koordui.core.resources import mask
from koordui.core.selectors import Selector
from noderesources.engine.calculation import metrics_deadline
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies, Policy, PolicyRule, Strategy, rule_selector, rule_title

THRESHOLD_KEY = "resource-threshold-config"
EVICTION_GATES_NOTE = "koordlet can evict pods at that point, if its feature gate BEMemoryEvict or MemoryEvict is on."
_THRESHOLD, _LOWER = "memoryEvictThresholdPercent", "memoryEvictLowerPercent"
_DEFAULTS: dict[str, Any] = {"enable": False, _THRESHOLD: 70, _LOWER: None}


class _ThresholdStrategy(ApiStruct):
    enable: bool | None = None
    memory_evict_threshold_percent: int | None = None
    memory_evict_lower_percent: int | None = None


class _NodeThresholdStrategy(_ThresholdStrategy):
    name: str = ""
    node_selector: Selector | None = None


class _ThresholdConfig(ApiStruct):
    cluster_strategy: _ThresholdStrategy | None = None
    node_strategies: list[_NodeThresholdStrategy] = []


class EvictionRisk(Struct, frozen=True):
    used_percent: int
    """Memory usage as a percentage of capacity, rounded down as koordlet does."""
    threshold_percent: int
    layer: str
    """Where the threshold comes from: ``default``, ``cluster`` or a rule's title."""
    message: str


def read_thresholds(data: Mapping[str, str]) -> Policy:
    """Never raises. A malformed document gives a policy with an `error`, under which no node is at risk."""
    return _read(data.get(THRESHOLD_KEY, "{}"))


@lru_cache(maxsize=8)
def _read(text: str) -> Policy:
    decoded = gojson.read(text, _ThresholdConfig)
    if decoded.errors:
        error = (
            f"{THRESHOLD_KEY} is malformed, so koordui cannot tell when koordlet evicts pods. "
            f"koord-manager keeps its last valid version. {decoded.error}"
        )
        return Policy(THRESHOLD_KEY, error=error, usable=False)
    rules = tuple(
        PolicyRule(rule_title(index, entry), rule_selector(entry), mask(entry, _DEFAULTS))
        for index, entry in enumerate(decoded.value.get("nodeStrategies", ()))
    )
    return Policy(THRESHOLD_KEY, decoded.value.get("clusterStrategy", {}), rules)


@lru_cache(maxsize=1024)
def _strategy(thresholds: Policy, index: int | None) -> Strategy:
    cluster = Strategy().overlaid(_DEFAULTS, "default").overlaid(thresholds.values, "cluster")
    return cluster if index is None else cluster.overlaid(thresholds.rules[index].values, thresholds.rules[index].title)


def measured_until(inputs: NodeInputs, policies: Policies) -> float | None:
    """When the node's reported usage becomes too old to rely on. This applies with colocation off too."""
    return metrics_deadline(inputs, policies.colocation.strategy(inputs.node).values)


def eviction_risk(inputs: NodeInputs, thresholds: Policy, policies: Policies, now: float) -> EvictionRisk | None:
    """None if usage is under the threshold, eviction is not enabled, or the metrics do not tell."""
    memory = inputs.memory
    # koordlet's own comparison leaves out the page cache, whatever it reports.
    if memory.used is None or memory.capacity <= 0 or inputs.counts_page_cache:
        return None
    strategy = _strategy(thresholds, thresholds.rule_for(inputs.node.labels))
    threshold, lower = strategy.values[_THRESHOLD], strategy.values[_LOWER]
    if not strategy.values["enable"] or threshold < 0 or (lower is not None and lower >= threshold):
        return None
    used = memory.used * 100 // memory.capacity
    if used < threshold or (until := measured_until(inputs, policies)) is None or now > until:
        return None
    message = (
        f"Memory usage is {used}% of capacity, and {_THRESHOLD} is {threshold} {strategy.source(_THRESHOLD)}. "
        f"{EVICTION_GATES_NOTE}"
    )
    return EvictionRisk(used, threshold, strategy.layers[_THRESHOLD], message)
