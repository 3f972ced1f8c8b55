"""Validates a change to the quotas, and plans the requests that make it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core.capabilities import Release
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem
from koordui.core.quantity import QuantityError, parse_user_quantity
from koordui.core.selectors import is_dns_label, is_dns_subdomain, is_label_value, is_qualified_name
from koordui.core.wording import listed
from quotas.engine import records, webhook
from quotas.engine.ordering import PlanStep, QuotaDiff, order_steps
from quotas.engine.records import Quota, Spec, quota_from
from quotas.engine.tree import IN_CYCLE
from quotas.engine.webhook import PodLocations, QuotaTopology, WebhookRules, is_forced, limits_as_text, normalized

SpecChanges = Mapping[str, Spec | None]
"""The new spec of each quota by name, or None to delete it.

A deletion may have the key ``namespace/name``. That picks one of two quotas with the same name. Together with a spec
under the plain name, it re-creates the quota in another namespace.
"""

MAX_RESOURCES = 100
MAX_BYTES = 64 * 1024
_LABEL_FIELDS = {label: records.FIELD_NAMES[label] for label in (records.PARENT, records.TREE_ID)}


class ChangePlan(Struct, frozen=True):
    """A valid change."""

    edits: list[QuotaDiff]
    """Each quota that differs afterwards, with the webhook's defaults filled in."""
    steps: list[PlanStep]
    """The requests to send, in order. A quota can have several, and so can an unedited one below a quota that moves."""
    quotas: list[Quota]
    """All the quotas after the change."""


def plan_change(
    quotas: Iterable[Quota], change: SpecChanges, pod_locations: PodLocations, config: KoordinatorConfig
) -> ChangePlan:
    """Validates the final state and orders the steps. Raises Invalid with every error.

    A problem that the quotas already have is an error only if the webhook would refuse a step because of it.
    """
    topology = QuotaTopology(quotas)
    rules = WebhookRules(topology, pod_locations, config)
    errors: list[Problem] = []
    deleted, duplicates = _deletions(topology, change, errors)
    edits = _writes(topology, change, deleted, errors)
    edits += [QuotaDiff(name, quota, None) for name, quota in deleted.items()]
    old_problems = {edit.name: set(_own_problems(rules, edit.before)) for edit in edits if edit.before}

    for edit in edits:
        topology.put(edit.name, edit.after)
    edits = _with_defaults(topology, edits, config.manager)
    errors += _final_state_errors(rules, edits, old_problems)
    errors += (problem for duplicate in duplicates for problem in rules.deletion(duplicate))
    if errors:
        raise Invalid(sorted(dict.fromkeys(errors), key=lambda problem: problem.object))
    final = list(topology.quotas.values())
    for name, same_name in topology.duplicates.items():
        final += (quota for quota in same_name if quota.namespace != topology.quotas[name].namespace)
    for edit in edits:
        topology.put(edit.name, edit.before)

    # The webhook forgets a name when either of its two quotas is deleted, so deleting a duplicate must come last.
    steps = order_steps(rules, edits) + [PlanStep(quota.name, quota.spec, None) for quota in duplicates]
    return ChangePlan(edits + [QuotaDiff(quota.name, quota, None) for quota in duplicates], steps, final)


def same_spec(left: Spec, right: Spec) -> bool:
    """Whether the specs are equal, ignoring whether a number is quoted."""
    return limits_as_text(left) == limits_as_text(right) and replace(left, min=right.min, max=right.max) == right


def name_taken(name: str, namespace: str) -> Problem:
    message = (
        f"A quota named {name} already exists in namespace {namespace}. "
        "Names are unique across the cluster, and a quota cannot change its namespace."
    )
    return Problem("duplicate_name", name, "name", message)


def _named(topology: QuotaTopology, name: str) -> list[Quota]:
    return topology.duplicates.get(name) or ([topology.quotas[name]] if name in topology.quotas else [])


def _deletions(
    topology: QuotaTopology, change: SpecChanges, errors: list[Problem]
) -> tuple[dict[str, Quota], list[Quota]]:
    """The quotas to delete: first those with a unique name, then those whose name another quota keeps."""
    deleted: dict[str, Quota] = {}
    duplicates: dict[str, Quota] = {}
    for key in sorted(key for key, spec in change.items() if spec is None):
        namespace, _, name = key.rpartition("/")
        same_name = _named(topology, name)
        found = [quota for quota in same_name if namespace in ("", quota.namespace)]
        if not found:
            errors.append(Problem("not_found", name, "", f"There is no quota {key} to delete."))
        elif len(found) > 1 or name in duplicates:
            message = (
                f"Several quotas are named {name} ({listed(f'{quota.namespace}/{name}' for quota in same_name)}). "
                "Delete only one of them in each change, and give its namespace as well as its name."
            )
            errors.append(Problem("duplicate_name", name, "namespace", message, (WHOLE_CLUSTER,)))
        elif len(same_name) > 1:
            duplicates[name] = found[0]
            topology.duplicates[name] = [quota for quota in same_name if quota is not found[0]]
            topology.put(name, min(topology.duplicates[name], key=lambda quota: quota.namespace))
        else:
            deleted[name] = found[0]
    return deleted, list(duplicates.values())


def _writes(
    topology: QuotaTopology, change: SpecChanges, deleted: dict[str, Quota], errors: list[Problem]
) -> list[QuotaDiff]:
    """The creates and updates. A quota that is re-created is removed from `deleted`."""
    edits = []
    for name, spec in sorted(change.items()):
        if spec is None:
            continue
        stored = topology.quotas[name].spec if name in topology.quotas else None
        if unreadable := list(_size_errors(name, spec, stored)) or list(_quantity_errors(name, spec, stored)):
            errors += unreadable
            continue
        same_name = _named(topology, name)
        before = next((quota for quota in same_name if quota.namespace == spec.namespace), None)
        if before and name in deleted:
            errors.append(Problem("contradiction", name, "", f"The change both writes and deletes {name}."))
        elif before:
            topology.put(name, before)
            if not same_spec(before.spec, spec) or before.observed.malformed:
                edits.append(QuotaDiff(name, before, quota_from(name, normalized(spec), before.observed)))
        elif same_name and name not in deleted:
            errors.append(name_taken(name, same_name[0].namespace))
        else:
            edits.append(QuotaDiff(name, deleted.pop(name, None), quota_from(name, normalized(spec))))
    # Checking the tree without an unreadable quota would give false errors, so stop here.
    if any(error.code in ("invalid_quantity", "too_large") for error in errors):
        created = [edit.after for edit in edits if edit.after and edit.creates]
        raise Invalid(errors + [error for quota in created for error in _name_errors(quota)])
    return edits


def _with_defaults(topology: QuotaTopology, edits: list[QuotaDiff], manager: Release) -> list[QuotaDiff]:
    """Parents go first, since a new quota inherits the tree of a new parent."""
    created = [edit.name for edit in edits if edit.creates]
    depths = topology.depths(created)
    for name in sorted(created, key=lambda name: depths.get(name, 0)):
        topology.put(name, webhook.with_defaults(topology, topology.quotas[name], manager))
    return [replace(edit, after=topology.quotas[edit.name]) if edit.creates else edit for edit in edits]


def _own_problems(rules: WebhookRules, quota: Quota) -> Iterator[Problem]:
    """What is wrong with a quota, whatever the other quotas are."""
    yield from _name_errors(quota)
    yield from (webhook.malformed_annotation(quota, key) for key in quota.malformed)
    yield from rules.own_values(quota)


def _final_state_errors(
    rules: WebhookRules, edits: list[QuotaDiff], old_problems: dict[str, set[Problem]]
) -> Iterator[Problem]:
    depths = rules.topology.depths(edit.name for edit in edits)
    # A forced write may exceed a parent's min once the other writes have passed. Only the ordering can check that.
    forced = {name for edit in edits if edit.after and is_forced(edit.after) for name in (edit.name, edit.after.parent)}
    for edit in edits:
        before, after = (None if edit.creates else edit.before), edit.after
        if edit.before and (after is None or edit.creates):
            yield from rules.deletion(edit.before)
        if after is None:
            continue
        known = old_problems.get(edit.name, ())
        yield from (problem for problem in _own_problems(rules, after) if problem not in known)
        if depths.get(edit.name) == IN_CYCLE and (before is None or before.parent != after.parent):
            yield webhook.cycle_error(after)
        elif webhook.is_checked(before, after):
            # An earlier step can remove the namespaces that the quota gives up.
            kept = set(before.namespaces if before else ()).intersection(after.namespaces)
            parent_by_code = {"min_above_parent": after.parent, "min_below_children": after.name}
            errors = rules.write(before, after, kept)
            yield from (error for error in errors if parent_by_code.get(error.code) not in forced)


class NameRule(NamedTuple):
    """What the API server requires of one kind of name."""

    accepts: Callable[[str], bool]
    noun: str
    allowed: str

    def error(self, text: str) -> str:
        """Empty if the text is valid."""
        if self.accepts(text):
            return ""
        return (
            f"{text[:80]!r} is not a valid {self.noun}. "
            f"Write {self.allowed}, starting and ending with a letter or digit."
        )


_WORD = "up to 63 letters, digits, dashes, dots and underscores"
_PREFIXED_WORD = f"an optional prefix such as example.com/ and then {_WORD}"
OBJECT_NAME = NameRule(is_dns_subdomain, "name", "up to 253 lower-case letters, digits, dashes and dots")
NAMESPACE_NAME = NameRule(is_dns_label, "namespace name", "up to 63 lower-case letters, digits and dashes")
LABEL_KEY = NameRule(is_qualified_name, "label key", _PREFIXED_WORD)
LABEL_VALUE = NameRule(is_label_value, "label value", _WORD)
ANNOTATION_KEY = NameRule(lambda key: is_qualified_name(key.lower()), "annotation key", _PREFIXED_WORD)
_RESOURCE_NAME = NameRule(is_qualified_name, "resource name, such as cpu or nvidia.com/gpu", _PREFIXED_WORD)


def _name_errors(quota: Quota) -> Iterator[Problem]:
    spec = quota.spec
    for rule, text, field in (
        (OBJECT_NAME, quota.name, "name"),
        (NAMESPACE_NAME, spec.namespace, "namespace"),
        *((NAMESPACE_NAME, namespace, "namespaces") for namespace in quota.namespaces),
        *((LABEL_VALUE, value, _LABEL_FIELDS.get(key, f"labels.{key}")) for key, value in spec.labels.items()),
        *((LABEL_KEY, key, f"labels.{key}") for key in spec.labels),
        *((ANNOTATION_KEY, key, f"annotations.{key}") for key in spec.annotations),
        *((_RESOURCE_NAME, resource, f"min.{resource}") for resource in spec.min),
        *((_RESOURCE_NAME, resource, f"max.{resource}") for resource in spec.max),
    ):
        if message := rule.error(text):
            yield Problem("invalid_name", quota.name, field, message)


def _quantity_errors(name: str, spec: Spec, stored: Spec | None) -> Iterator[Problem]:
    for side, quantities in spec.limits.items():
        for resource, quantity in quantities.items():
            if stored and getattr(stored, side).get(resource) == quantity:
                continue
            try:
                parse_user_quantity(quantity)
                # Kubernetes' parser reads a bare suffix as zero, but the schema of ElasticQuota refuses it.
                if not re.match(r"\s*[-+]?\.?[0-9]", str(quantity)):
                    raise QuantityError(f"{quantity!r} is not a quantity. Start it with a number.")
            except QuantityError as error:
                yield Problem("invalid_quantity", name, f"{side}.{resource}", str(error))


def _size_errors(name: str, spec: Spec, stored: Spec | None) -> Iterator[Problem]:
    """A stored quota that is already too large may keep its size."""
    count = len(spec.min.keys() | spec.max.keys())
    if count > max(MAX_RESOURCES, len(stored.min.keys() | stored.max.keys()) if stored else 0):
        yield Problem("too_large", name, "max", f"A quota can limit at most {MAX_RESOURCES} resources, not {count:,}.")
    elif len(msgspec.json.encode(spec)) > max(MAX_BYTES, len(msgspec.json.encode(stored))):
        message = f"The limits, labels and annotations of a quota may take at most {MAX_BYTES // 1024} KiB together."
        yield Problem("too_large", name, "", message)
