"""Validates policy documents. Koordinator itself checks almost none of this."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import msgspec

from koordui.core.capabilities import Capability, Release
from koordui.core.configmaps import SLO_CONFIG
from koordui.core.gojson import DecodedJson, join_path
from koordui.core.nodes import Node
from koordui.core.problems import MAX_PROBLEMS, Problem, ValidationResult
from koordui.core.selectors import Selector
from noderesources.engine.eviction import THRESHOLD_KEY
from noderesources.engine.fields import (
    AMPLIFICATION,
    COLOCATION,
    CONFIG_KEYS,
    FIELDS,
    NORMALIZATION,
    PolicyField,
    fields_of,
    unsupported_field,
    unsupported_policy,
)
from noderesources.engine.overlaps import check_rules
from noderesources.engine.policies import (
    Policies,
    Policy,
    PolicySettings,
    read_document,
    read_policy,
    read_rule,
    sections,
)

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_RULES = 500
UNSUPPORTED = "unsupported_setting"
"""The code for a field or a policy that only later releases of Koordinator read."""

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_OTHER_KEYS = (
    THRESHOLD_KEY,
    "resource-qos-config",
    "cpu-burst-config",
    "system-config",
    "host-application-config",
)


def check_change(
    stored: Mapping[str, str],
    final: Mapping[str, str],
    nodes: Sequence[Node],
    release: Release,
    restored: Collection[str] = (),
) -> ValidationResult:
    """Checks each policy that differs between two versions of the ConfigMap's data.

    The keys in `restored` go back to a text that the cluster once had, so mistakes in them are not errors. The
    exception is ``null``, which crashes koord-manager.
    """
    validation = ValidationResult()
    for kind, key in CONFIG_KEYS.items():
        if final.get(key) == stored.get(key):
            continue
        text = _policy_text(kind, final)
        found = check_document(kind, text, {**final, key: _policy_text(kind, stored)}, release, nodes)
        if key in restored and text.strip() != "null":
            (found.warnings if read_policy(kind, text, release).usable else found.harms).extend(
                found.errors[:MAX_PROBLEMS]
            )
            found.errors = []
        validation.extend(found)
    for key in sorted(final.keys() - CONFIG_KEYS.values() - unread_keys(final).keys()):
        if final[key] != stored.get(key):
            validation.warnings.append(_other_key_warning(key, final[key]))
    return ValidationResult(validation.errors[:MAX_PROBLEMS], validation.harms, validation.warnings[:MAX_PROBLEMS])


def _other_key_warning(key: str, text: str) -> Problem:
    if key in _OTHER_KEYS:
        try:
            msgspec.json.decode(text, type=dict[str, msgspec.Raw] | None)
        except (ValueError, RecursionError):
            message = f"{key} is not a JSON object. koord-manager cannot read it, and keeps the old value."
            return Problem("malformed", SLO_CONFIG, f"data.{key}", message)
    message = f"koordui does not read {key[:253]}, so its settings and their effect on nodes are not checked."
    if key == THRESHOLD_KEY:
        message = f"koordui reads only the memory eviction threshold in {key}, so its other settings are not checked."
    return Problem("unchecked_key", SLO_CONFIG, f"data.{key[:253]}", message)


def _policy_text(kind: str, data: Mapping[str, str]) -> str:
    """The policy's text, or ``{}`` wherever Koordinator would use the defaults."""
    text = data.get(CONFIG_KEYS[kind], "{}")
    return "{}" if kind == COLOCATION and not text else text


def check_document(
    kind: str, text: str, data: Mapping[str, str], release: Release, nodes: Iterable[Node] = ()
) -> ValidationResult:
    """Checks `text` as the new document of one kind. `data` is the ConfigMap's data as it is stored now.

    A mistake that the stored document has too is only a warning, unless koord-manager refuses the document for it.
    """
    if limit := size_error(text):
        return ValidationResult([Problem("too_large", kind, "", limit)])
    decoded = read_document(kind, text, release)
    entries = (decoded.value or {}).get("nodeConfigs") or []
    if len(entries) > MAX_RULES:
        message = f"A policy can have at most {MAX_RULES} rules."
        return ValidationResult([Problem("too_large", kind, "nodeConfigs", message)])
    validation = ValidationResult(decoding_errors(kind, text, release))
    stored = read_document(kind, data.get(CONFIG_KEYS[kind], "{}"), release)
    known = Counter(map(_identity, _mistakes(kind, stored, release)))
    refused = not read_policy(kind, text, release).usable
    for problem in _mistakes(kind, decoded, release):
        known[_identity(problem)] -= 1
        fatal = refused and problem.code != "unknown_field" and problem.field in fields_of(kind, release)
        (validation.errors if fatal or known[_identity(problem)] < 0 else validation.warnings).append(problem)
    if not decoded.errors and not unsupported_policy(kind, release):
        validation.warnings += _warnings(kind, decoded, data, release)
        rules = [read_rule(kind, index, entry, release) for index, entry in enumerate(entries)]
        validation.warnings += check_rules(kind, rules, nodes)
    validation.warnings += (problem for problem in unread_key_warnings(data) if problem.object == kind)
    return validation


def decoding_errors(kind: str, text: str, release: Release) -> list[Problem]:
    return [
        Problem("malformed", kind, path, f"{path[:253]}: {reason}" if path else reason)
        for path, reason in read_document(kind, text, release).errors
    ]


def range_errors_of_readable_fields(kind: str, text: str, data: Mapping[str, str], release: Release) -> list[Problem]:
    """The range errors that `check_document` reports only once every value in the text has the right type."""
    readable = msgspec.json.encode(_without_unreadable(read_document(kind, text, release).value) or {}).decode()
    errors = check_document(kind, readable, data, release).errors
    return [problem for problem in errors if problem.code == "out_of_range"][:MAX_PROBLEMS]


def _without_unreadable(value: Any) -> Any:
    """A value of the wrong type is decoded as None. In a list it stays, so that the rules keep their positions."""
    if isinstance(value, dict):
        return {key: _without_unreadable(item) for key, item in value.items() if item is not None}
    return list(map(_without_unreadable, value)) if isinstance(value, list) else value


def policy_defects(data: Mapping[str, str], release: Release) -> Iterator[Problem]:
    """What is wrong with the policies as they are stored."""
    for kind, key in CONFIG_KEYS.items():
        if error := read_policy(kind, data.get(key), release).error:
            yield Problem("malformed", kind, "", f"koord-manager refuses the stored policy. {error}")
        yield from ineffective_settings(kind, data, release)
    yield from unread_key_warnings(data)


def ineffective_settings(kind: str, data: Mapping[str, str], release: Release) -> tuple[Problem, ...]:
    """The parts of a stored policy that do nothing, although koord-manager accepts the document."""
    text = _policy_text(kind, data)
    if not read_policy(kind, text, release).usable:
        return ()
    return _ineffective_settings(kind, text, _is_colocated(data, release), release)


@lru_cache(maxsize=32)
def _ineffective_settings(kind: str, text: str, colocated: bool, release: Release) -> tuple[Problem, ...]:
    decoded = read_document(kind, text, release)
    if unsupported_policy(kind, release):
        return tuple(_mistakes(kind, decoded, release))
    ineffective = _without_effect(kind, decoded.value, colocated, release)
    if decoded.value.get("enable") is False:
        # Someone switched the policy off on purpose, so its settings are meant to do nothing.
        ineffective = (
            problem for problem in ineffective if kind != COLOCATION and problem.field.startswith("nodeConfigs")
        )
    return tuple(islice(chain(_mistakes(kind, decoded, release), ineffective), MAX_PROBLEMS))


def policy_differences(data: Mapping[str, str], old: Policies, new: Policies) -> ValidationResult:
    """How a newer koord-manager reads the stored policies differently. `old` has those in effect now."""
    found = ValidationResult()
    for was, will in zip(old, new, strict=True):
        kind, manager = was.kind, f"koord-manager {will.release.version}"
        if was.usable and not will.usable:
            message = f"{manager} would refuse the stored {kind} policy. {will.error}"
            if was.error:
                message = (
                    f"koord-manager refuses the stored {kind} policy, and still uses an earlier version. "
                    f"It would forget that version when the upgrade restarts it. {will.error}"
                )
            found.harms.append(Problem("policy_refused", kind, "", message))
        elif was.error and not will.error:
            message = f"{manager} would accept and apply the stored {kind} policy, which is refused now. {was.error}"
            found.warnings.append(Problem("policy_accepted", kind, "", message))
        elif not will.error:
            found.extend(_rule_differences(was, will, manager))
            found.warnings += _newly_read_settings(data, was, will, manager)
    return found


def _rule_differences(was: Policy, will: Policy, manager: str) -> ValidationResult:
    found = ValidationResult()
    for index, (old, new) in enumerate(zip(was.rules, will.rules, strict=False)):
        subject, path = f"{new.title} of the {was.kind} policy", f"nodeConfigs.{index}"
        if new.error and not old.error:
            found.harms.append(
                Problem("rule_ignored", was.kind, path, f"{manager} would ignore {subject}. {new.error}")
            )
        elif old.error and not new.error:
            message = f"{manager} would apply {subject}, which is ignored now. {old.error}"
            found.warnings.append(Problem("rule_accepted", was.kind, path, message))
    return found


def _newly_read_settings(data: Mapping[str, str], was: Policy, will: Policy, manager: str) -> Iterator[Problem]:
    def unread(policy: Policy) -> list[str]:
        problems = ineffective_settings(policy.kind, data, policy.release)
        return [problem.field for problem in problems if problem.code == UNSUPPORTED]

    still_unread = unread(will)
    for path in (path for path in unread(was) if path not in still_unread):
        subject = f"{path} in the {was.kind} policy" if path else f"the {was.kind} policy"
        yield Problem("setting_read", was.kind, path, f"{manager} would apply {subject}, which has no effect now.")


def unread_key_warnings(data: Mapping[str, str]) -> Iterator[Problem]:
    for key, kind in unread_keys(data).items():
        message = f"Koordinator does not read the ConfigMap key {key}. Move its content to {CONFIG_KEYS[kind]}."
        yield Problem("unread_key", kind, "", message)


def unread_keys(data: Mapping[str, str]) -> dict[str, str]:
    """Each ConfigMap key that looks like a misspelling of a policy's key, with the kind of that policy."""
    kinds = {key: kind for kind, key in CONFIG_KEYS.items()}
    unread = sorted(data.keys() - kinds.keys() - set(_OTHER_KEYS))
    return {key: kinds[meant] for key in unread if (meant := closest_name(key, [*kinds, *_OTHER_KEYS], 0.75)) in kinds}


def size_error(text: str) -> str:
    """A message if the text is too large or nested too deeply. Otherwise empty."""
    if len(text.encode(errors="replace")) > MAX_BYTES:
        return f"A policy can be at most {MAX_BYTES // 1024} KiB."
    depth = 0
    for bracket in re.findall(r"[][{}]", _STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_DEPTH:
            return f"A policy can be nested at most {MAX_DEPTH} levels deep."
    return ""


def _identity(problem: Problem) -> tuple[str, str]:
    """Identifies a mistake across versions of a document, even if its rule has moved."""
    return re.sub(r"^nodeConfigs\.[0-9]+", "nodeConfigs", problem.field), problem.message


def closest_name(word: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """The name that a word may be a misspelling of, if there is one."""
    spellings = {name.lower(): name for name in names}
    close = get_close_matches(word[:64].lower(), spellings, 1, cutoff)
    return spellings[close[0]] if close else ""


def _did_you_mean(word: str, names: Iterable[str]) -> str:
    return f" Did you mean {name}?" if (name := closest_name(word, names)) else ""


def _mistakes(kind: str, decoded: DecodedJson, release: Release) -> Iterator[Problem]:
    if reason := unsupported_policy(kind, release):
        if decoded.value or decoded.unknown or decoded.errors:
            yield Problem(UNSUPPORTED, kind, "", reason)
        return
    for count, (path, name, names) in enumerate(decoded.unknown):
        if "enable" in names and (reason := unsupported_field(kind, name, release)):
            yield Problem(UNSUPPORTED, kind, join_path(path, name), reason)
            continue
        if name == "clusterStrategy":
            hint = " Put its fields at the top level."
        else:
            # Finding a near name is slow, and nobody reads a hundred suggestions.
            hint = _did_you_mean(name, names) if count < MAX_PROBLEMS else ""
        message = f"Koordinator ignores the field {name[:64]!r}.{hint}"
        yield Problem("unknown_field", kind, join_path(path, name), message)
    if decoded.errors:
        return
    for path, section in sections(decoded.value):
        if error := msgspec.convert(section.get("nodeSelector", {}), Selector).error():
            yield Problem("invalid_selector", kind, join_path(path, "nodeSelector"), f"nodeSelector: {error}")
        for name in section.get("resourceAmplificationRatio", ()):
            if name not in ("cpu", "memory") and "/" not in name and (hint := _did_you_mean(name, ("cpu", "memory"))):
                where = join_path(path, f"resourceAmplificationRatio.{name}")
                yield Problem("unknown_resource", kind, where, f"Nodes have no resource {name!r}.{hint}")
    for where, field, value in _limited_values(kind, decoded.value, release):
        if field.choices and value not in field.choices and (value or field.default):
            hint = _did_you_mean(value, field.choices)
            message = f"{field.name} cannot be {value[:64]!r}.{hint} The choices are: {', '.join(field.choices)}."
            yield Problem("unknown_choice", kind, where, message)
        elif field.range and not field.accepts(value):
            subject = re.sub(r"^nodeConfigs\.[0-9]+\.", "", where)[:253]
            message = f"{subject} must be {field.range}, not {value}."
            if FIELDS[kind][field.name].accepts(value):
                message += f" Koordinator accepts that only from {Capability.ZERO_RECLAIM_THRESHOLD.since} on."
            yield Problem("out_of_range", kind, where, message)


def _limited_values(kind: str, document: PolicySettings, release: Release) -> Iterator[tuple[str, PolicyField, Any]]:
    """Each value that has limits or choices, with its path and its field."""

    def walk(path: str, field: PolicyField, value: Any) -> Iterator[tuple[str, PolicyField, Any]]:
        if not isinstance(value, dict):
            yield path, field, value
            return
        for key, entry in value.items():
            yield from walk(join_path(path, key), field, entry)

    for path, section in sections(document):
        for name, field in fields_of(kind, release).items():
            if name in section and (field.range or field.choices or field.usual_maximum):
                yield from walk(join_path(path, name), field, section[name])


def _warnings(kind: str, decoded: DecodedJson, data: Mapping[str, str], release: Release) -> Iterator[Problem]:
    document = decoded.value
    for path in decoded.repeated:
        yield Problem("repeated_field", kind, path, f"{path[:253]} is written more than once. The last value wins.")
    for where, field, value in _limited_values(kind, document, release):
        if field.accepts(value) and not (newest := FIELDS[kind][field.name]).accepts(value):
            message = (
                f"Koordinator {release.version} accepts {value}, but from {Capability.MID_THRESHOLD_RANGE.since} on "
                f"{field.name} must be {newest.range}. Correct it before you upgrade."
            )
            yield Problem("unusual_value", kind, where, message)
        elif field.usual_maximum is not None and value > field.usual_maximum and field.accepts(value):
            message = f"{value} is unusually high. This setting is normally at most {field.usual_maximum:g}."
            yield Problem("unusual_value", kind, where, message)
    yield from _without_effect(kind, document, _is_colocated(data, release), release)


def _is_colocated(data: Mapping[str, str], release: Release) -> bool:
    return read_policy(COLOCATION, data.get(CONFIG_KEYS[COLOCATION]), release).enabled


def _without_effect(kind: str, document: PolicySettings, colocated: bool, release: Release) -> Iterator[Problem]:
    for path, section in sections(document):
        for name in sorted(section.get("resourceAmplificationRatio", {}).keys() - {"cpu", "memory"}):
            where = join_path(path, f"resourceAmplificationRatio.{name}")
            yield Problem("no_effect", kind, where, "Only cpu and memory are amplified in a Node's allocatable.")
    enabled = [path for path, section in sections(document) if section.get("enable")]
    if kind == COLOCATION and enabled and not document.get("enable"):
        message = "A rule cannot enable colocation while it is off for the cluster."
        yield from (Problem("no_effect", kind, join_path(path, "enable"), message) for path in enabled)
    if kind != COLOCATION and enabled and not colocated:
        yield Problem("no_effect", kind, "enable", "This policy does nothing until colocation is enabled.")
    if kind == AMPLIFICATION and not document.get("enable"):
        if not enabled and document.get("resourceAmplificationRatio"):
            yield Problem("no_effect", kind, "enable", "The ratios do nothing until amplification is enabled.")
        for path, rule in sections(document)[1:]:
            if rule.get("resourceAmplificationRatio") and "enable" not in rule:
                message = "The ratios of this rule do nothing until amplification is enabled, in it or for the cluster."
                yield Problem("no_effect", kind, join_path(path, "enable"), message)
    if kind == NORMALIZATION and enabled and not any(_limited_values(kind, document, release)):
        where = "defaultRatio" if "defaultRatio" in fields_of(kind, release) else "ratioModel"
        yield Problem("no_effect", kind, where, "Normalization is enabled, but no ratio is set.")
