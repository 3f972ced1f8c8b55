"""A change to the quotas: what it resolves to, what is wrong with it, and the steps that make it."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem
from koordui.core.wording import listed
from quotas.engine.change_defaults import normalized, with_defaults
from quotas.engine.plan import Edit, Step, order
from quotas.engine.records import Quota, Spec, quota_from
from quotas.engine.rules import Occupied, Rules, cycle, is_checked, is_forced, malformed, spelled
from quotas.engine.rules_syntax import oversize, syntax, unreadable_quantities
from quotas.engine.rules_topology import Topology

Change = Mapping[str, Spec | None]
"""The new spec of each quota, by name, or None to delete it. A deletion may be keyed ``namespace/name``: that picks one
of two quotas with the same name, or, beside a spec under the plain name, re-creates a quota in another namespace."""


class Plan(Struct, frozen=True):
    """A valid change."""

    edits: list[Edit]
    """Each quota that differs afterwards, with the webhook's defaults filled in."""
    steps: list[Step]
    """The requests to send, in order. A quota can have several, and so can an unedited one below a quota that moves."""
    quotas: list[Quota]
    """The final state."""


def same_spec(left: Spec, right: Spec) -> bool:
    """Equality, but for whether a number is quoted."""
    return spelled(left) == spelled(right) and replace(left, min=right.min, max=right.max) == right


def plan_change(quotas: Iterable[Quota], change: Change, occupied: Occupied, setup: KoordinatorConfig) -> Plan:
    """Validates the final state and orders the steps. Raises Invalid with every error.

    A defect that the quotas already have is no error, unless the webhook would refuse a step because of it.
    """
    topology = Topology(quotas)
    rules = Rules(topology, occupied, setup)
    errors: list[Problem] = []
    deleted, twins = _deletions(topology, change, errors)
    edits = _writes(topology, change, deleted, errors)
    edits += [Edit(name, quota, None) for name, quota in deleted.items()]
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
    steps = order(rules, edits) + [Step(twin.name, twin.spec, None) for twin in twins]
    return Plan(edits + [Edit(twin.name, twin, None) for twin in twins], steps, final)


def name_taken(name: str, namespace: str) -> Problem:
    message = (
        f"A quota named {name} already exists in namespace {namespace}. "
        "Names are unique across the cluster, and a quota cannot change its namespace."
    )
    return Problem("duplicate_name", name, "name", message)


def _namesakes(topology: Topology, name: str) -> list[Quota]:
    return topology.twins.get(name) or ([topology.quotas[name]] if name in topology.quotas else [])


def _deletions(topology: Topology, change: Change, errors: list[Problem]) -> tuple[dict[str, Quota], list[Quota]]:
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


def _writes(topology: Topology, change: Change, deleted: dict[str, Quota], errors: list[Problem]) -> list[Edit]:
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
                edits.append(Edit(name, before, quota_from(name, normalized(spec), before.observed)))
        elif namesakes and name not in deleted:
            errors.append(name_taken(name, namesakes[0].namespace))
        else:
            edits.append(Edit(name, deleted.pop(name, None), quota_from(name, normalized(spec))))
    # The tree cannot be judged fairly with a quota left out.
    if any(error.code in ("invalid_quantity", "too_large") for error in errors):
        raise Invalid(errors + [p for edit in edits if edit.after and edit.creates for p in syntax(edit.after)])
    return edits


def _with_defaults(topology: Topology, edits: list[Edit]) -> list[Edit]:
    """Parents go first, since a new quota inherits the tree of a new parent."""
    created = [edit.name for edit in edits if edit.creates]
    depths = topology.depths(created)
    for name in sorted(created, key=lambda name: depths.get(name, 0)):
        topology.put(name, with_defaults(topology, topology.quotas[name]))
    return [replace(edit, after=topology.quotas[edit.name]) if edit.creates else edit for edit in edits]


def _own_problems(rules: Rules, quota: Quota) -> Iterator[Problem]:
    yield from syntax(quota)
    yield from (malformed(quota, key) for key in quota.malformed)
    yield from rules.own_values(quota)


def _final_errors(rules: Rules, edits: list[Edit], known: dict[str, set[Problem]]) -> Iterator[Problem]:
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
