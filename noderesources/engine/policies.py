"""Reads the three policy documents as koord-manager does, and merges the settings that apply to one node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from koordui.core import gojson
from koordui.core.capabilities import NEWEST_RELEASE, Release
from koordui.core.grouping import grouped
from koordui.core.nodes import Node
from koordui.core.selectors import Selector
from noderesources.engine.fields import (
    AMPLIFICATION,
    COLOCATION,
    CONFIG_KEYS,
    FIELDS,
    NORMALIZATION,
    fields_of,
    unsupported_field,
    unsupported_policy,
)
from noderesources.engine.go_arithmetic import to_int64
from noderesources.engine.names import COLOCATION_STRATEGY, RATIO_LABELS

PolicySettings = dict[str, Any]
"""Settings by their names in the document."""

_SOURCES = {
    "default": "by default",
    "cluster": "in the cluster-wide settings",
    "annotation": "in the Node's annotation",
    "label": "in a label on the Node",
}


def _source(layer: str) -> str:
    return _SOURCES.get(layer, f"in {layer}")


class PolicyRule(Struct, frozen=True):
    """An entry of ``nodeConfigs``."""

    title: str
    """Such as ``rule 2 (big)``."""
    selector: Selector | None
    """None if it is absent or invalid, and so matches no node."""
    values: PolicySettings
    error: str = ""
    """Why koord-manager ignores the rule's settings. The rule still matches, so later rules do not apply."""


class Strategy(Struct, frozen=True):
    """The merged settings of a node, which Koordinator calls its strategy. Nodes share it, so do not change it."""

    values: PolicySettings = {}
    layers: dict[str, str] = {}
    """Where each setting comes from: ``default``, ``cluster``, a rule's title, ``annotation`` or ``label``.

    Each entry of a map has its own layer, under a path such as ``resourceAmplificationRatio.cpu``.
    """
    ignored: tuple[str, ...] = ()
    """A sentence for each layer that is meant for the node but has no effect."""

    def source(self, name: str) -> str:
        """Where a setting comes from, for a sentence: ``by default`` or ``in rule 2``."""
        return _source(self.layers[name])

    def overlaid(self, values: PolicySettings, layer: str, unsupported: Iterable[str] = ()) -> "Strategy":
        """`unsupported` has a sentence for each field of the layer that the release does not read."""
        merged, layers = dict(self.values), dict(self.layers)
        for name, value in values.items():
            if isinstance(value, dict):
                entries = {key: entry for key, entry in value.items() if entry != []}
                layers |= {f"{name}.{key}": layer for key in entries}
                value = (merged[name] or {}) | entries
            merged[name], layers[name] = value, layer
        ignored = (reason if layer == "cluster" else f"{reason} It is set {_source(layer)}." for reason in unsupported)
        return Strategy(merged, layers, (*self.ignored, *ignored))

    def ignoring(self, reason: str) -> "Strategy":
        return Strategy(self.values, self.layers, (*self.ignored, reason))


@dataclass(frozen=True, eq=False)
class Policy:
    kind: str
    values: PolicySettings = field(default_factory=dict)
    """The top-level fields that are set."""
    rules: tuple[PolicyRule, ...] = ()
    error: str = ""
    """Why koord-manager refuses the stored document."""
    usable: bool = True
    """False if the document is refused and there is no earlier, valid version to use."""
    release: Release = NEWEST_RELEASE
    """The release of koord-manager that read it."""
    unsupported: Mapping[str, list[str]] = field(default_factory=dict)
    """By the path of a section, a sentence for each field in it that only later releases read."""

    @property
    def enabled(self) -> bool:
        """Whether it is enabled for the cluster."""
        return bool(self.values.get("enable"))

    @property
    def is_on(self) -> bool:
        """Whether it is enabled for the cluster, or by a rule. A rule cannot enable colocation."""
        return self.enabled or (self.kind != COLOCATION and any(rule.values.get("enable") for rule in self.rules))

    def rule_for(self, labels: Mapping[str, str]) -> int | None:
        """The position of the first rule that matches."""
        for index, rule in enumerate(self.rules):
            if rule.selector is not None and rule.selector.matches(labels):
                return index
        return None

    def strategy(self, node: Node) -> Strategy:
        labels = node.labels
        rule = self.rule_for(labels) if self.rules else None
        if self.kind != COLOCATION:
            return _strategy(self, rule, None, ())
        ratios = () if labels.keys().isdisjoint(RATIO_LABELS) else tuple(map(labels.get, RATIO_LABELS))
        return _strategy(self, rule, node.annotations.get(COLOCATION_STRATEGY), ratios)


class Policies(NamedTuple):
    colocation: Policy
    amplification: Policy
    normalization: Policy

    def of(self, kind: str) -> Policy:
        return next(policy for policy in self if policy.kind == kind)


def read_policies(data: Mapping[str, str], release: Release, previous: Policies | None = None) -> Policies:
    """The policies in the ConfigMap's data, which is ``{}`` if there is no ConfigMap. Never raises.

    A running koord-manager keeps its last valid version of a document that it refuses: pass `previous` for that.
    """

    def read(kind: str) -> Policy:
        policy = read_policy(kind, data.get(CONFIG_KEYS[kind]), release)
        return replace(previous.of(kind), error=policy.error) if previous and not policy.usable else policy

    return Policies(read(COLOCATION), read(AMPLIFICATION), read(NORMALIZATION))


@lru_cache(maxsize=32)
def read_policy(kind: str, text: str | None, release: Release) -> Policy:
    """Reads one document. `text` is None if the ConfigMap lacks the key. Never raises."""
    if text is None or (not text and kind == COLOCATION):
        return Policy(kind, release=release)
    if reason := unsupported_policy(kind, release):
        return Policy(kind, release=release, unsupported={} if text.strip() in ("", "{}") else {"": [reason]})
    decoded = read_document(kind, text, release)
    if decoded.errors:
        return Policy(kind, error=decoded.error, usable=False, release=release)
    values = _settings(kind, decoded.value)
    if error := _out_of_range(kind, values, release):
        return Policy(kind, error=error, usable=False, release=release)
    entries = decoded.value.get("nodeConfigs", ())
    rules = tuple(read_rule(kind, index, entry, release) for index, entry in enumerate(entries))
    return Policy(kind, values, rules, release=release, unsupported=_unsupported(kind, decoded, release))


def _unsupported(kind: str, decoded: gojson.DecodedJson, release: Release) -> dict[str, list[str]]:
    found = dict.fromkeys((path, unsupported_field(kind, name, release)) for path, name, _ in decoded.unknown)
    return grouped((path, reason) for path, reason in found if reason)


def read_document(kind: str, text: str, release: Release) -> gojson.DecodedJson:
    """The fields that a document sets, and every reason why koord-manager cannot decode it."""
    decoded = gojson.read(text, _document_type(kind, release))
    if text.strip() == "null":
        decoded.errors.append(("", "A document that is just null crashes koord-manager. Write {} for the defaults."))
    if not decoded.errors:
        for path, values in sections(decoded.value):
            decoded.errors += _bad_durations(path, values)
    return decoded


def sections(document: PolicySettings) -> list[tuple[str, PolicySettings]]:
    """The top level and each rule, with its path."""
    return [("", document), *((f"nodeConfigs.{i}", rule) for i, rule in enumerate(document.get("nodeConfigs", ())))]


def read_rule(kind: str, index: int, entry: PolicySettings, release: Release) -> PolicyRule:
    values = _settings(kind, entry)
    return PolicyRule(rule_title(index, entry), rule_selector(entry), values, _out_of_range(kind, values, release))


def rule_title(index: int, entry: PolicySettings) -> str:
    return f"rule {index + 1}" + (f" ({entry['name']})" if entry.get("name") else "")


def rule_selector(entry: PolicySettings) -> Selector | None:
    selector: Selector | None = msgspec.convert(entry.get("nodeSelector"), Selector | None)
    return None if selector is None or selector.error() else selector


def _settings(kind: str, section: PolicySettings) -> PolicySettings:
    return {name: value for name, value in section.items() if name in FIELDS[kind]}


@lru_cache(maxsize=64)
def _strategy_type(kind: str, release: Release) -> type:
    fields = fields_of(kind, release)
    return msgspec.defstruct("Strategy", [(name, setting.type | None, None) for name, setting in fields.items()])


@lru_cache(maxsize=64)
def _document_type(kind: str, release: Release) -> type:
    bases = (_strategy_type(kind, release),)
    rule = msgspec.defstruct("Rule", [("name", str, ""), ("nodeSelector", Selector | None, None)], bases=bases)
    return msgspec.defstruct("Document", [("nodeConfigs", list[rule], [])], bases=bases)  # type: ignore[valid-type]


def _bad_durations(path: str, values: PolicySettings) -> list[tuple[str, str]]:
    path = gojson.join_path(path, "metricAggregatePolicy.durations")
    return [
        (f"{path}.{index}", f"{text[:40]!r} is not a duration such as 1h30m.")
        for index, text in enumerate(values.get("metricAggregatePolicy", {}).get("durations", ()))
        if gojson.parse_duration(text) is None
    ]


def _out_of_range(kind: str, values: PolicySettings, release: Release) -> str:
    """koord-manager checks only colocation when it loads it. A bad ratio fails later, on each node that uses it."""
    if kind != COLOCATION:
        return ""
    if values.get("metricMemoryCollectPolicy") == "":
        return "metricMemoryCollectPolicy must not be empty."
    fields = fields_of(kind, release)
    for name, value in values.items():
        if name in fields and not fields[name].accepts(value):
            return f"{name} must be {fields[name].range}, not {value}."
    return ""


def colocation_error(strategy: Strategy, release: Release) -> str:
    """What is out of range in a node's merged settings. koord-manager applies a Node's annotation unchecked."""
    values = {name: value for name, value in strategy.values.items() if value is not None}
    return _out_of_range(COLOCATION, values, release)


@lru_cache(maxsize=4096)
def _strategy(policy: Policy, index: int | None, annotation: str | None, ratios: tuple[str | None, ...]) -> Strategy:
    # A field that the release does not read keeps its default, with which it changes nothing.
    fields, release = FIELDS[policy.kind], policy.release
    strategy = Strategy({name: fields[name].default for name in fields}, dict.fromkeys(fields, "default"))
    cluster = strategy = strategy.overlaid(policy.values, "cluster", policy.unsupported.get("", ()))
    if index is not None:
        rule = policy.rules[index]
        if rule.error:
            strategy = strategy.ignoring(f"All of {rule.title} is ignored: {rule.error}")
        else:
            strategy = strategy.overlaid(rule.values, rule.title, policy.unsupported.get(f"nodeConfigs.{index}", ()))
    if annotation is not None:
        strategy = _with_annotation(strategy, annotation, release)
    for (label, name), text in zip(RATIO_LABELS.items(), ratios, strict=False):
        if text is None:
            continue
        if (needed := fields[name].needs) and not release.has(needed):
            strategy = strategy.ignoring(release.ignores(f"the label {label}", needed))
        elif (ratio := gojson.parse_float(text)) is None or ratio < 0:
            strategy = strategy.ignoring(f"The label {label} is ignored: {text!r} is not a ratio such as 0.6.")
        else:
            strategy = strategy.overlaid({name: to_int64(ratio * 100)}, "label")
    if policy.kind == COLOCATION and strategy.values["enable"] and not cluster.values["enable"]:
        reason = f"Enabling colocation {strategy.source('enable')} has no effect while it is off for the cluster."
        strategy = strategy.overlaid({"enable": False}, cluster.layers["enable"]).ignoring(reason)
    return strategy


def _with_annotation(strategy: Strategy, text: str, release: Release) -> Strategy:
    decoded = gojson.read(text, _strategy_type(COLOCATION, release))
    decoded.errors = decoded.errors or _bad_durations("", decoded.value)
    if decoded.errors:
        return strategy.ignoring(f"The annotation {COLOCATION_STRATEGY} is ignored. {decoded.error}")
    return strategy.overlaid(decoded.value, "annotation", _unsupported(COLOCATION, decoded, release).get("", ()))
