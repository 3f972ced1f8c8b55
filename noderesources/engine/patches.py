"""Compares a Node with its calculated values, and builds the patches that control mode sends."""

import json
from bisect import bisect
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from koordui.core import gojson
from koordui.core.kinds import ApiStruct
from koordui.core.nodes import Node
from koordui.core.quantity import format_quantity, milli
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Quantities, Resources, format_resources, parse_resources
from noderesources.engine.calculation import NodeValues
from noderesources.engine.fields import COLOCATION, FIELDS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import (
    AMPLIFICATION_RATIO,
    COLOCATED_RESOURCES,
    MANAGED_RESOURCES,
    NORMALIZATION_RATIO,
    ORIGIN,
)
from noderesources.engine.policies import Policies, colocation_error
from noderesources.engine.records import CpuAndMemory, Zone

Patch = dict[str, Any]
"""A JSON merge patch for ``nodes/NAME/status``, which stores labels and annotations too."""

_COLLECT_POLICY = {
    "aggregateDurationSeconds": "metricAggregateDurationSeconds",
    "reportIntervalSeconds": "metricReportIntervalSeconds",
    "nodeAggregatePolicy": "metricAggregatePolicy",
    "nodeMemoryCollectPolicy": "metricMemoryCollectPolicy",
}


class NodeDrift(Struct, frozen=True, gc=False):
    """A resource, label or annotation, with its value on the Node and its calculated one. None means absent."""

    name: str
    stored: str | None
    expected: str | None


class _OriginAnnotation(ApiStruct):
    resources: Quantities = {}


def find_drift(inputs: NodeInputs, result: NodeValues, policies: Policies) -> list[NodeDrift]:
    """Where the Node differs from its calculated values by more than the policy's threshold."""
    if result.state == "untouched":
        return []
    node, stored = inputs.node, inputs.node.allocatable
    threshold = policies.colocation.strategy(node).values["resourceDiffThreshold"]
    names = _differing(stored, result, threshold)
    names += [name for name, amount in result.allocatable.items() if amount != stored[name]]
    expected = result.offered
    found = [NodeDrift(name, _quantity_or_none(stored, name), _quantity_or_none(expected, name)) for name in names]
    found += [NodeDrift(key, node.labels.get(key), value) for key, value in _label_changes(inputs, result).items()]
    for key, text in _annotation_changes(node, result).items():
        # A Node without a normalization ratio is treated as one whose ratio is 1.
        if key != NORMALIZATION_RATIO or not _is_near(node.annotations.get(key, "1.00"), text):
            found.append(NodeDrift(key, node.annotations.get(key), text))
    return found


def write_due(inputs: NodeInputs, result: NodeValues, policies: Policies, last_written: float | None) -> float | None:
    """The time after which the Node needs its patch: 0 for at once, or None if it needs none.

    Pass None as `last_written` after a policy change, so that even a small difference is written at once.
    """
    node = inputs.node
    if result.state == "untouched":
        return None
    if _annotation_changes(node, result) or _label_changes(inputs, result):
        return 0
    if not _needing_write(node, result):
        return None
    settings = policies.colocation.strategy(node).values
    if last_written is None or _needing_write(node, result, settings["resourceDiffThreshold"]):
        return 0
    return last_written + float(settings["updateTimeThresholdSeconds"])


def node_patch(inputs: NodeInputs, result: NodeValues) -> Patch:
    """The patch that gives the Node its calculated values. `write_due` tells whether and when to send it.

    It never sets cpu or memory, because the Node webhook would take amplified values for raw and amplify them again.
    """
    node = inputs.node
    annotations = _annotation_changes(node, result)
    if result.state != "disabled" or ORIGIN in node.annotations:
        annotations |= _origin_change(node, result.origin)
    resources = {name: _quantity_or_none(result.resources, name) for name in _needing_write(node, result)}
    return _patch(resources, _label_changes(inputs, result), annotations)


def withdrawal_patch(node: Node) -> Patch:
    """Removes mid and batch, even if `node` shows none. Outside control mode nothing would keep them up to date."""
    annotations = _origin_change(node, (0, 0)) if ORIGIN in node.annotations else {}
    return _patch(dict.fromkeys(COLOCATED_RESOURCES), {}, annotations)


def node_metric_spec(node: Node, policies: Policies) -> dict[str, Any]:
    """The ``spec`` of the node's NodeMetric. koordlet reports nothing until that object exists."""
    strategy = policies.colocation.strategy(node)
    settings = strategy.values
    if not settings["enable"] or colocation_error(strategy, policies.colocation.release):
        settings = {name: field.default for name, field in FIELDS[COLOCATION].items()}
    return {"metricCollectPolicy": {key: settings[name] for key, name in _COLLECT_POLICY.items()}}


def topology_patch(zones: Iterable[Zone], batch: dict[str, Resources], threshold: float) -> list[Patch]:
    """A JSON Patch that gives zones their batch values. It fails if the lists have changed. Empty if none is due."""
    patch: list[Patch] = []
    for position, zone in enumerate(zones):
        path = f"/zones/{position}"
        if operations := list(_zone_operations(f"{path}/resources", zone, batch.get(zone.name, {}), threshold)):
            patch += [{"op": "test", "path": f"{path}/name", "value": zone.name}, *operations]
    return patch


def _zone_operations(path: str, zone: Zone, batch: Resources, threshold: float) -> Iterator[Patch]:
    names = list(zone.listed)
    # Go in reverse order, so that each new entry is inserted before one whose name a `test` operation can check.
    for name, amount in sorted(batch.items(), reverse=True):
        stored = zone.batch.get(name)
        if stored and not any(_exceeds(old, amount, threshold) for old in stored):
            continue
        entry = {"name": name} | dict.fromkeys(("capacity", "allocatable", "available"), format_quantity(amount, name))
        if not names:
            yield {"op": "add", "path": path, "value": [entry]}
            names = [name]
            continue
        index = names.index(name) if stored else min(bisect(names, name), len(names) - 1)
        yield {"op": "test", "path": f"{path}/{index}/name", "value": names[index]}
        yield {"op": "replace" if stored else "add", "path": f"{path}/{index}", "value": entry}
        if not stored:
            names.insert(index, name)


def _quantity_or_none(resources: dict[str, int], name: str) -> str | None:
    return format_quantity(resources[name], name) if name in resources else None


def _exceeds(old: int, new: int, threshold: float) -> bool:
    return abs(float(milli(new) - milli(old))) > milli(old) * max(threshold, 0)


def _differing(stored: dict[str, int], result: NodeValues, threshold: float) -> list[str]:
    wanted = result.resources
    return [
        name
        for name in MANAGED_RESOURCES
        if (old := stored.get(name)) != (new := wanted.get(name))
        and name not in result.kept
        and (old is None or new is None or _exceeds(old, new, threshold))
    ]


def _needing_write(node: Node, result: NodeValues, threshold: float = 0) -> list[str]:
    # The kubelet copies capacity over allocatable, so a value lasts only if both have it.
    return sorted({*_differing(node.capacity, result, threshold), *_differing(node.allocatable, result, threshold)})


def _is_near(stored: str | None, expected: str | None) -> bool:
    old, new = gojson.parse_float(stored or ""), float(expected or 0)
    return old is not None and old > 0 and new - 0.01 <= old <= new + 0.01


def _label_changes(inputs: NodeInputs, result: NodeValues) -> dict[str, str]:
    return {key: value for key, value in result.labels.items() if inputs.node.labels.get(key) != value}


def _annotation_changes(node: Node, result: NodeValues) -> dict[str, str | None]:
    wanted = {AMPLIFICATION_RATIO: result.amplification_text, NORMALIZATION_RATIO: result.normalization_text}
    return {key: text for key, text in wanted.items() if node.annotations.get(key) != text}


def _origin_change(node: Node, origin: CpuAndMemory) -> dict[str, str | None]:
    stored = node.annotations.get(ORIGIN)
    try:
        resources = parse_resources(gojson.decode(stored or "{}", _OriginAnnotation).resources)
    except ValueError:
        resources = {}
    resources |= {BATCH_CPU: origin[0], BATCH_MEMORY: origin[1]}
    text = json.dumps({"resources": format_resources(resources)}, separators=(",", ":"))
    return {} if text == stored else {ORIGIN: text}


def _patch(resources: dict[str, str | None], labels: dict[str, str], annotations: dict[str, str | None]) -> Patch:
    patch: Patch = {}
    if metadata := {key: value for key, value in (("labels", labels), ("annotations", annotations)) if value}:
        patch["metadata"] = metadata
    if resources:
        patch["status"] = {"capacity": resources, "allocatable": resources}
    return patch
