"""Specs that a quota passes through when it cannot reach its target in one write."""

from collections.abc import Container, Iterator

import msgspec
from msgspec.structs import replace

from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Quantities, Resources
from quotas.engine.change_defaults import with_defaults
from quotas.engine.records import IS_PARENT, NAMESPACES, PARENT, Quota, quota_from
from quotas.engine.rules import Rules
from quotas.engine.rules_topology import written_min


def interim(rules: Rules, now: Quota | None, target: Quota | None, dip: bool) -> Iterator[Quota]:
    """Quotas between `now` and `target`, best first. Each stays under its parent or goes straight to its new one.

    With `dip`, the quota moves, and its min may fall below both the present and the final one.
    """
    if target is None:
        assert now is not None
        # A quota that will be deleted can first hand over its min and its namespaces.
        annotations = {key: value for key, value in now.spec.annotations.items() if key != NAMESPACES}
        target = quota_from(now.name, replace(now.spec, min={}, annotations=annotations), now.observed)
    places = [(target, target)] if now is None or dip else [(target, target), (now, target), (now, now)]
    for place, capped in places:
        candidate = _closest(rules, now, target, place, capped, dip)
        if now is None:
            yield with_defaults(rules.topology, candidate)
        elif _footprint(candidate) == _footprint(now):
            return
        else:
            yield candidate


def without_min(quota: Quota, keys: Container[str], keep: Container[str]) -> Quota | None:
    """The quota with no min for `keys`: zero for those in `keep`, absent for the rest. None if it has none already."""
    least = {k: "0" if k in keys else value for k, value in quota.spec.min.items() if k in keep or k not in keys}
    lowered = quota_from(quota.name, replace(quota.spec, min=least), quota.observed)
    return None if written_min(lowered) == written_min(quota) else lowered


def _footprint(quota: Quota) -> tuple[object, ...]:
    """All that can decide whether a write to another quota passes."""
    return quota.parent, quota.is_parent, written_min(quota), quota.spec.max.keys(), set(quota.namespaces)


def _closest(rules: Rules, now: Quota | None, target: Quota, place: Quota, capped: Quota, dip: bool) -> Quota:
    """The nearest to `target` that fits under the parent of `place`, and caps the resources that `capped` does."""
    name, topology, start = target.name, rules.topology, now or target
    parent = topology.parent_of(place)
    keys = set(capped.spec.max)
    if rules.setup.enable_update_resource_key:
        if parent:
            keys &= {*parent.spec.max, *(now.spec.max if now else ())}
        keys |= (+topology.family(name).max_keys).keys()
    most = {key: value for key, value in (start.spec.max | target.spec.max).items() if key in keys}

    least: Quantities = {}
    for key, amount in _closest_min(rules, now, target, parent, dip).items():
        if key in most:
            written = (spec.min[key] for spec in (target.spec, start.spec) if key in spec.min)
            least[key] = next(
                (text for text in written if parse_quantity(text) == amount), format_quantity(amount, key)
            )
            most[key] = max(most[key], least[key], key=parse_quantity)

    blocked = now and not now.is_parent and rules.bound_pods(name, now.namespaces)
    is_parent = (target.is_parent and not blocked) or (start.is_parent and bool(topology.children[name]))
    labels = target.spec.labels | {PARENT: place.parent}
    if is_parent != target.is_parent:
        labels[IS_PARENT] = "true" if is_parent else "false"
    annotations = dict(target.spec.annotations)
    kept = tuple(namespace for namespace in target.namespaces if topology.holders[namespace] == {name})
    if kept != target.namespaces:
        annotations[NAMESPACES] = msgspec.json.encode(kept).decode()
    spec = replace(target.spec, min=least, max=most, labels=labels, annotations=annotations)
    return quota_from(name, spec, target.observed)


def _closest_min(rules: Rules, now: Quota | None, target: Quota, parent: Quota | None, dip: bool) -> Resources:
    """As near to the target as the parent has room for, and never less than the children hold."""
    least = written_min(target)
    if parent:
        room = rules.topology.room(parent, target.name)
        floor = written_min(now) if now and not dip else {}
        least = {
            key: min(amount, max(room.get(key, 0), floor.get(key, 0)))
            for key, amount in least.items()
            if key in parent.spec.min or key in floor
        }
    family = rules.topology.family(target.name)
    return least | {key: max(least.get(key, 0), family.min[key]) for key in +family.min_keys}
