"""Orders the edits of a valid change so that the webhook accepts every step and no step creates a cycle.

The planner uses the first of these methods that works:

1. One write for each quota, in some order that passes.
2. Interim writes, which give up what a quota will lose and take as much of what it will gain as is free.
3. Moves with a lowered min, for when the new parent can grow only after the old one has shrunk.
"""

from collections.abc import Callable, Container, Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Quantities, Resources
from quotas.engine.records import IS_PARENT, NAMESPACES, PARENT, Quota, Spec, quota_from
from quotas.engine.tree import IN_CYCLE, with_descendants
from quotas.engine.webhook import WebhookRules, is_forced, with_defaults, written_min

# Searching every order takes exponential time, and dropping needless writes quadratic, so large changes skip them.
MAX_SEARCHED_EDITS = 8
MAX_TRIMMED_STEPS = 40
# Above this many pending quotas, the planner accepts a few needless steps so that its work stays linear.
_MANY_PENDING = 64


class QuotaDiff(Struct, frozen=True):
    """One quota before and after a change. None means that it does not exist."""

    name: str
    before: Quota | None
    after: Quota | None

    @property
    def creates(self) -> bool:
        """True for a new quota, and for one that is re-created in another namespace."""
        return self.after is not None and (self.before is None or self.before.namespace != self.after.namespace)


class PlanStep(Struct, frozen=True):
    """One request to the API server: a create if `before` is None, a delete if `after` is None, or else a patch."""

    name: str
    before: Spec | None
    after: Spec | None
    clear: tuple[str, ...] = ()
    """Koordinator's own annotations that are malformed. The patch removes them, and Koordinator writes them again."""

    @property
    def action(self) -> str:
        return "create" if self.before is None else "delete" if self.after is None else "patch"


def order_steps(rules: WebhookRules, edits: list[QuotaDiff]) -> list[PlanStep]:
    """The topology of `rules` must hold the present state, and gets modified. Raises Invalid if no order passes."""
    planner = _Planner(rules, edits)
    if not (len(edits) <= MAX_SEARCHED_EDITS and planner.search_orders(set())):
        planner.advance()
        if planner.pending:
            raise Invalid(planner.errors())
        planner.drop_needless_writes()
    cleared = {edit.name: edit.before.observed.malformed for edit in edits if edit.before and not edit.creates}
    return [
        PlanStep(
            write.name,
            write.before.spec if write.before else None,
            write.after.spec if write.after else None,
            cleared.pop(write.name, ()) if write.after else (),
        )
        for write in planner.writes
    ]


class _Planner:
    def __init__(self, rules: WebhookRules, edits: list[QuotaDiff]) -> None:
        self.rules, self.topology = rules, rules.topology
        self.targets = {edit.name: edit.after for edit in edits}
        self.pending = set(self.targets)
        self.writes: list[QuotaDiff] = []
        self.old_depths = self.topology.depths(self.targets)
        for edit in edits:
            self.topology.put(edit.name, edit.after)
        self.new_depths = self.topology.depths(self.targets)
        for edit in edits:
            self.topology.put(edit.name, edit.before)

    def refusal(self, name: str, after: Quota | None) -> Problem | None:
        before = self.topology.put(name, after)
        problem = next(self.rules.step(before, after), None)
        self.topology.put(name, before)
        return problem

    def write(self, name: str, after: Quota | None) -> bool:
        """Records the write and returns True, if the webhook would accept it."""
        before = self.topology.put(name, after)
        if next(self.rules.step(before, after), None):
            self.topology.put(name, before)
            return False
        self.writes.append(QuotaDiff(name, before, after))
        self.targets.setdefault(name, before)
        (self.pending.discard if after is self.targets[name] else self.pending.add)(name)
        return True

    def rewind(self, length: int) -> None:
        while len(self.writes) > length:
            write = self.writes.pop()
            self.topology.put(write.name, write.before)
            self.pending.add(write.name)

    def next_target(self, name: str) -> Quota | None:
        """The quota's target, or None if it must first be deleted in order to be re-created."""
        current, target = self.topology.quotas.get(name), self.targets[name]
        return None if current and QuotaDiff(name, current, target).creates else target

    def write_final(self, name: str) -> bool:
        return self.write(name, self.next_target(name))

    def sweep(self, attempt: Callable[[str], bool], names: Iterable[str], once: bool = False) -> int:
        """Tries each quota from the leaves up, which suits shrinking, then from the top down, which suits growing."""
        start, names = len(self.writes), sorted(names)
        existing = [name for name in names if name in self.topology.quotas]
        upwards = sorted(existing, key=lambda name: -self.old_depths.get(name, 0))
        for name in upwards + sorted(names, key=lambda name: self.new_depths.get(name, 0)):
            if name in self.pending and attempt(name) and once:
                break
        return len(self.writes) - start

    def search_orders(self, dead_ends: set[frozenset[str]]) -> bool:
        """Tries every order of one write for each quota. If none passes, it leaves the state unchanged."""
        length = len(self.writes)
        for name in sorted(self.pending):
            untried = frozenset(self.pending - {name}) not in dead_ends
            if untried and self.write_final(name) and self.search_orders(dead_ends):
                return True
            self.rewind(length)
        dead_ends.add(frozenset(self.pending))
        return not self.pending

    def advance(self) -> None:
        """Writes until nothing is pending or nothing passes."""
        while self.pending:
            few = len(self.pending) <= _MANY_PENDING
            # A forced write can exceed a parent's min, which blocks all other writes below it, so forced writes wait.
            forced = {name for name in self.pending if (target := self.targets[name]) and is_forced(target)}
            finished = self.sweep(self.write_final, self.pending - forced)
            # In a long chain where each quota waits for the next, a sweep finishes few. Interim writes are faster.
            if finished and (few or finished * 4 >= len(self.pending)):
                continue
            if not (
                self.sweep(self.write_interim, self.pending - forced)
                or finished
                or self.sweep(self.write_interim, forced)
                or self.sweep(self.move_with_lower_min, self.pending, once=few)
            ):
                return

    def write_interim(self, name: str, lower_min: bool = False) -> bool:
        if self.write_final(name):
            return True
        candidates = _interim_quotas(self.rules, self.topology.quotas.get(name), self.next_target(name), lower_min)
        return any(self.write(name, candidate) for candidate in candidates)

    def move_with_lower_min(self, name: str) -> bool:
        """Moves a quota with a temporarily lower min. If that is not enough, it lowers its descendants' mins too."""
        current, target = self.topology.quotas.get(name), self.next_target(name)
        if not (current and target and current.parent != target.parent and (parent := self.topology.parent_of(target))):
            return False
        if self.write_interim(name, lower_min=True):
            return True
        if self.topology.depths([name])[name] == IN_CYCLE:
            return False
        available, limit = self.topology.available_min(parent, name), written_min(parent)
        too_high = {
            resource
            for resource, need in self.topology.child_totals(name).min.items()
            if resource not in limit or need > available[resource]
        }
        length, pending = len(self.writes), set(self.pending)
        for member in reversed(with_descendants([name], self.topology.children)[1:]):
            if lowered := _without_min(self.topology.quotas[member], too_high, keep=limit):
                self.write(member, lowered)
        if self.write_interim(name, lower_min=True):
            self.new_depths |= self.topology.depths(self.pending - pending)
            return True
        self.rewind(length)
        self.pending = pending
        return False

    def drop_needless_writes(self) -> None:
        """Drops each interim write that the rest of the plan can do without."""
        if len(self.writes) > MAX_TRIMMED_STEPS:
            return
        best = list(self.writes)
        for write in best[::-1]:
            if write.after is not None and write.after is not self.targets[write.name]:
                shorter = [other for other in best if other is not write]
                if self.replay(shorter):
                    best = shorter
        self.replay(best)

    def replay(self, writes: list[QuotaDiff]) -> bool:
        self.rewind(0)
        return all(
            self.topology.quotas.get(write.name) is write.after or self.write(write.name, write.after)
            for write in writes
        )

    def errors(self) -> list[Problem]:
        refusals = [problem for name in sorted(self.pending) if (problem := self.refusal(name, self.next_target(name)))]
        key_errors = [problem for problem in refusals if problem.code == "max_keys_differ"]
        if key_errors and not self.rules.config.in_effect.enable_update_resource_key:
            message = (
                "No order of steps can add or remove this resource on {} and its relatives, because the webhook "
                "requires a parent and its children to limit the same resources after every step. Turn on "
                f"{self.rules.resource_key_gate} of koord-manager, or create a new parent with the new resources and "
                "move the leaf quotas to it."
            )
            return [replace(error, code="no_order", message=message.format(error.object)) for error in key_errors]
        message = "No order of steps passes Koordinator's webhook. {} Fix that first, in a separate change."
        return [replace(refusal, code="no_order", message=message.format(refusal.message)) for refusal in refusals]


def _interim_quotas(
    rules: WebhookRules, current: Quota | None, target: Quota | None, lower_min: bool
) -> Iterator[Quota]:
    """Versions of a quota between `current` and `target`, best first. Each is under the old or the new parent.

    With `lower_min`, the quota moves, and its min may fall below both the current and the final min.
    """
    if target is None:
        assert current is not None
        # A quota that will be deleted can first hand over its min and its namespaces.
        annotations = {key: value for key, value in current.spec.annotations.items() if key != NAMESPACES}
        target = quota_from(current.name, replace(current.spec, min={}, annotations=annotations), current.observed)
    options = [(target, target)]
    if current and not lower_min:
        options += [(current, target), (current, current)]
    for placed_like, limited_like in options:
        candidate = _closest_to_target(rules, current, target, placed_like, limited_like, lower_min)
        if current is None:
            yield with_defaults(rules.topology, candidate, rules.config.manager)
        elif _effect_on_others(candidate) == _effect_on_others(current):
            return
        else:
            yield candidate


def _without_min(quota: Quota, resources: Container[str], keep: Container[str]) -> Quota | None:
    """Removes the min for `resources`, or sets it to zero for those in `keep`. None if that changes nothing."""
    mins = {
        resource: "0" if resource in resources else value
        for resource, value in quota.spec.min.items()
        if resource in keep or resource not in resources
    }
    lowered = quota_from(quota.name, replace(quota.spec, min=mins), quota.observed)
    return None if written_min(lowered) == written_min(quota) else lowered


def _effect_on_others(quota: Quota) -> tuple[object, ...]:
    """Everything about a quota that can decide whether a write to another quota passes."""
    return quota.parent, quota.is_parent, written_min(quota), quota.spec.max.keys(), set(quota.namespaces)


def _closest_to_target(
    rules: WebhookRules, current: Quota | None, target: Quota, placed_like: Quota, limited_like: Quota, lower_min: bool
) -> Quota:
    """The version nearest to `target` that has the parent of `placed_like` and the max keys of `limited_like`."""
    name, topology, start = target.name, rules.topology, current or target
    parent = topology.parent_of(placed_like)
    resources = set(limited_like.spec.max)
    if rules.config.in_effect.enable_update_resource_key:
        if parent:
            resources &= {*parent.spec.max, *(current.spec.max if current else ())}
        resources |= (+topology.child_totals(name).max_keys).keys()
    maxes = {resource: value for resource, value in (start.spec.max | target.spec.max).items() if resource in resources}

    mins: Quantities = {}
    for resource, amount in _closest_min(rules, current, target, parent, lower_min).items():
        if resource in maxes:
            written = (spec.min[resource] for spec in (target.spec, start.spec) if resource in spec.min)
            same_amount = (text for text in written if parse_quantity(text) == amount)
            mins[resource] = next(same_amount, format_quantity(amount, resource))
            maxes[resource] = max(maxes[resource], mins[resource], key=parse_quantity)

    blocked = current and not current.is_parent and rules.blocking_pods(name, current.namespaces)
    is_parent = (target.is_parent and not blocked) or (start.is_parent and bool(topology.children[name]))
    labels = target.spec.labels | {PARENT: placed_like.parent}
    if is_parent != target.is_parent:
        labels[IS_PARENT] = "true" if is_parent else "false"
    annotations = dict(target.spec.annotations)
    kept = tuple(namespace for namespace in target.namespaces if topology.namespace_owners[namespace] == {name})
    if kept != target.namespaces:
        annotations[NAMESPACES] = msgspec.json.encode(kept).decode()
    spec = replace(target.spec, min=mins, max=maxes, labels=labels, annotations=annotations)
    return quota_from(name, spec, target.observed)


def _closest_min(
    rules: WebhookRules, current: Quota | None, target: Quota, parent: Quota | None, lower_min: bool
) -> Resources:
    """The min nearest to the target's that fits in the parent's, but never less than the sum of the children's."""
    mins = written_min(target)
    if parent:
        available = rules.topology.available_min(parent, target.name)
        floor = written_min(current) if current and not lower_min else {}
        mins = {
            resource: min(amount, max(available.get(resource, 0), floor.get(resource, 0)))
            for resource, amount in mins.items()
            if resource in parent.spec.min or resource in floor
        }
    totals = rules.topology.child_totals(target.name)
    return mins | {resource: max(mins.get(resource, 0), totals.min[resource]) for resource in +totals.min_keys}
