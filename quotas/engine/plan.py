"""A change to the quotas: what it resolves to, what is wrong with it, and the steps that make it."""

import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem
from koordui.core.quantity import QuantityError, parse_user_quantity
from koordui.core.wording import listed
from quotas.engine import records
from quotas.engine.ordering import PlanStep, QuotaDiff, order_steps
from quotas.engine.records import Quota, Spec, quota_from
from quotas.engine.webhook import (
    PodLocations,
    QuotaTopology,
    WebhookRules,
    cycle,
    is_checked,
    is_forced,
    malformed,
    normalized,
    spelled,
    with_defaults,
)

MAX_RESOURCES = 100
MAX_BYTES = 64 * 1024
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(?:\.{_LABEL})*"
_VALUE = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{_SUBDOMAIN}/)?{_VALUE}"
_ENDS = "and starts and ends with a letter or digit."
_LABEL_FIELDS = {records.PARENT: "parent", records.TREE_ID: "tree"}


def _matches(pattern: str, text: str, length: int) -> bool:
    return len(text) <= length and re.fullmatch(pattern, text) is not None


def _namespace(name: str, field: str, namespace: str) -> Iterator[Problem]:
    if not _matches(_LABEL, namespace, 63):
        rule = f"It has up to 63 lower-case letters, digits and dashes, {_ENDS}"
        yield Problem("invalid_name", name, field, f"{namespace[:80]!r} is not a namespace name. {rule}")


def unreadable_quantities(name: str, spec: Spec, stored: Spec | None) -> Iterator[Problem]:
    for side, quantities in (("min", spec.min), ("max", spec.max)):
        for key, quantity in quantities.items():
            try:
                if stored and getattr(stored, side).get(key) == quantity:
                    continue
                parse_user_quantity(quantity)
                # Kubernetes' parser reads a bare suffix as zero, but the schema of ElasticQuota refuses it.
                if not re.match(r"\s*[-+]?\.?[0-9]", str(quantity)):
                    raise QuantityError(f"{quantity!r} is not a quantity. Start it with a number.")
            except QuantityError as error:
                yield Problem("invalid_quantity", name, f"{side}.{key}", str(error))


def oversize(name: str, spec: Spec, stored: Spec | None) -> Iterator[Problem]:
    """A quota that is beyond a limit already may stay as large as it is."""

    def resources(of: Spec | None) -> int:
        return len(of.min.keys() | of.max.keys()) if of else 0

    def size(of: Spec | None) -> int:
        return len(msgspec.json.encode(of))

    if (count := resources(spec)) > max(MAX_RESOURCES, resources(stored)):
        yield Problem("too_large", name, "max", f"A quota limits at most {MAX_RESOURCES} resources, not {count:,}.")
    elif size(spec) > max(MAX_BYTES, size(stored)):
        message = f"The limits, labels and annotations of a quota may take at most {MAX_BYTES // 1024} KiB together."
        yield Problem("too_large", name, "", message)


def syntax(quota: Quota) -> Iterator[Problem]:
    name, spec = quota.name, quota.spec
    if not _matches(_SUBDOMAIN, name, 253):
        rule = f"It has up to 253 lower-case letters, digits, dashes and dots, {_ENDS}"
        yield Problem("invalid_name", name, "name", f"{name[:80]!r} is not a quota name. {rule}")
    yield from _namespace(name, "namespace", spec.namespace)
    for namespace in quota.namespaces:
        yield from _namespace(name, "namespaces", namespace)
    for key, value in spec.labels.items():
        if value and not _matches(_VALUE, value, 63):
            rule = f"A label has up to 63 letters, digits, dashes, dots and underscores, {_ENDS}"
            message = f"{value[:80]!r} cannot be the label {key}. {rule}"
            yield Problem("invalid_name", name, _LABEL_FIELDS.get(key, f"labels.{key}"), message)
    for section, entries in (("labels", spec.labels), ("annotations", spec.annotations)):
        for key in entries:
            if not _matches(_KEY, key.lower() if section == "annotations" else key, 317):
                message = f"{key[:80]!r} cannot be the key of one of the {section}. Write one such as example.com/team."
                yield Problem("invalid_name", name, f"{section}.{key}", message)
    for side, keys in (("min", spec.min), ("max", spec.max)):
        for key in keys:
            if not _matches(_KEY, key, 317):
                message = f"{key[:80]!r} is not a resource name. Write one such as cpu, memory or nvidia.com/gpu."
                yield Problem("invalid_name", name, f"{side}.{key}", message)


SpecChanges = Mapping[str, Spec | None]
"""The new spec of each quota, by name, or None to delete it. A deletion may be keyed ``namespace/name``: that picks one
of two quotas with the same name, or, beside a spec under the plain name, re-creates a quota in another namespace."""


class ChangePlan(Struct, frozen=True):
    """A valid change."""

    edits: list[QuotaDiff]
    """Each quota that differs afterwards, with the webhook's defaults filled in."""
    steps: list[PlanStep]
    """The requests to send, in order. A quota can have several, and so can an unedited one below a quota that moves."""
    quotas: list[Quota]
    """The final state."""


def same_spec(left: Spec, right: Spec) -> bool:
    """Equality, but for whether a number is quoted."""
    return spelled(left) == spelled(right) and replace(left, min=right.min, max=right.max) == right


def plan_change(
    quotas: Iterable[Quota], change: SpecChanges, occupied: PodLocations, setup: KoordinatorConfig
) -> ChangePlan:
    """Validates the final state and orders the steps. Raises Invalid with every error.

    A defect that the quotas already have is no error, unless the webhook would refuse a step because of it.
    """
    topology = QuotaTopology(quotas)
    rules = WebhookRules(topology, occupied, setup)
    errors: list[Problem] = []
    deleted, twins = _deletions(topology, change, errors)
    edits = _writes(topology, change, deleted, errors)
    edits += [QuotaDiff(name, quota, None) for name, quota in deleted.items()]
    known = {edit.name: set(_own_problems(rules, edit.before)) for edit in edits if edit.before}

    for edit in edits:
        topology.put(edit.name, edit.after)
    edits = _with_defaults(topology, edits)
    errors += _final_errors(rules, edits, known)
    errors += (problem for twin in twins for problem in rules.deletion(twin))
    if errors:
        raise Invalid(sorted(dict.fromkeys(errors), key=lambda problem: problem.object))
    final = list(topology.quotas.values())
    for name, namesakes in topology.twins.items():
        final += (quota for quota in namesakes if quota.namespace != topology.quotas[name].namespace)
    for edit in edits:
        topology.put(edit.name, edit.before)

    # The webhook forgets a name when either of its two quotas is deleted, so nothing can follow that step.
    steps = order_steps(rules, edits) + [PlanStep(twin.name, twin.spec, None) for twin in twins]
    return ChangePlan(edits + [QuotaDiff(twin.name, twin, None) for twin in twins], steps, final)


def name_taken(name: str, namespace: str) -> Problem:
    message = (
        f"A quota named {name} already exists in namespace {namespace}. "
        "Names are unique across the cluster, and a quota cannot change its namespace."
    )
    return Problem("duplicate_name", name, "name", message)


def _namesakes(topology: QuotaTopology, name: str) -> list[Quota]:
    return topology.twins.get(name) or ([topology.quotas[name]] if name in topology.quotas else [])


def _deletions(
    topology: QuotaTopology, change: SpecChanges, errors: list[Problem]
) -> tuple[dict[str, Quota], list[Quota]]:
    """The quotas to delete, and apart from them those that leave a namesake behind."""
    deleted: dict[str, Quota] = {}
    twins: dict[str, Quota] = {}
    for key in sorted(key for key, spec in change.items() if spec is None):
        namespace, _, name = key.rpartition("/")
        namesakes = _namesakes(topology, name)
        found = [quota for quota in namesakes if namespace in ("", quota.namespace)]
        if not found:
            errors.append(Problem("not_found", name, "", f"There is no quota {key} to delete."))
        elif len(found) > 1 or name in twins:
            message = (
                f"Several quotas are named {name} ({listed(f'{quota.namespace}/{name}' for quota in namesakes)}). "
                "Delete one in a change, and name it with its namespace."
            )
            errors.append(Problem("duplicate_name", name, "namespace", message, (WHOLE_CLUSTER,)))
        elif len(namesakes) > 1:
            twins[name] = found[0]
            topology.twins[name] = [quota for quota in namesakes if quota is not found[0]]
            topology.put(name, min(topology.twins[name], key=lambda quota: quota.namespace))
        else:
            deleted[name] = found[0]
    return deleted, list(twins.values())


def _writes(
    topology: QuotaTopology, change: SpecChanges, deleted: dict[str, Quota], errors: list[Problem]
) -> list[QuotaDiff]:
    """The creates and updates. One that re-creates a quota takes it out of `deleted`."""
    edits = []
    for name, spec in sorted(change.items()):
        if spec is None:
            continue
        stored = topology.quotas[name].spec if name in topology.quotas else None
        if unreadable := list(oversize(name, spec, stored)) or list(unreadable_quantities(name, spec, stored)):
            errors += unreadable
            continue
        namesakes = _namesakes(topology, name)
        before = next((quota for quota in namesakes if quota.namespace == spec.namespace), None)
        if before and name in deleted:
            errors.append(Problem("contradiction", name, "", f"The change both writes and deletes {name}."))
        elif before:
            topology.put(name, before)
            if not same_spec(before.spec, spec) or before.observed.malformed:
                edits.append(QuotaDiff(name, before, quota_from(name, normalized(spec), before.observed)))
        elif namesakes and name not in deleted:
            errors.append(name_taken(name, namesakes[0].namespace))
        else:
            edits.append(QuotaDiff(name, deleted.pop(name, None), quota_from(name, normalized(spec))))
    # The tree cannot be judged fairly with a quota left out.
    if any(error.code in ("invalid_quantity", "too_large") for error in errors):
        raise Invalid(errors + [p for edit in edits if edit.after and edit.creates for p in syntax(edit.after)])
    return edits


def _with_defaults(topology: QuotaTopology, edits: list[QuotaDiff]) -> list[QuotaDiff]:
    """Parents go first, since a new quota inherits the tree of a new parent."""
    created = [edit.name for edit in edits if edit.creates]
    depths = topology.depths(created)
    for name in sorted(created, key=lambda name: depths.get(name, 0)):
        topology.put(name, with_defaults(topology, topology.quotas[name]))
    return [replace(edit, after=topology.quotas[edit.name]) if edit.creates else edit for edit in edits]


def _own_problems(rules: WebhookRules, quota: Quota) -> Iterator[Problem]:
    yield from syntax(quota)
    yield from (malformed(quota, key) for key in quota.malformed)
    yield from rules.own_values(quota)


def _final_errors(rules: WebhookRules, edits: list[QuotaDiff], known: dict[str, set[Problem]]) -> Iterator[Problem]:
    topology = rules.topology
    depths = topology.depths(edit.name for edit in edits)
    # A forced write may overfill a family after the other writes have passed, so only the order can tell.
    forced = {name for edit in edits if edit.after and is_forced(edit.after) for name in (edit.name, edit.after.parent)}
    for edit in edits:
        before, after = (None if edit.creates else edit.before), edit.after
        if edit.before and (after is None or edit.creates):
            yield from rules.deletion(edit.before)
        if after is None:
            continue
        yield from (problem for problem in _own_problems(rules, after) if problem not in known.get(edit.name, ()))
        if depths.get(edit.name) == -1 and (before is None or before.parent != after.parent):
            yield cycle(after)
        elif is_checked(before, after):
            # Namespaces that the quota gives up can go in an earlier step.
            kept = set(before.namespaces if before else ()).intersection(after.namespaces)
            families = {"min_above_parent": after.parent, "min_below_children": after.name}
            yield from (p for p in rules.write(before, after, kept) if families.get(p.code) not in forced)
