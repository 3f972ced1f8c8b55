"""Orders the edits of a valid change so that the webhook accepts every step and no step closes a cycle.

The planner escalates only as far as it must:

1. One write for each quota, in any order that passes.
2. Interim writes, which give up what a quota will lose and take as much of the rest as is free.
3. Moves with a lowered min, when the new parent can grow only once the old one has shrunk.
"""

from collections.abc import Callable, Container, Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Quantities, Resources
from quotas.engine.records import IS_PARENT, NAMESPACES, PARENT, Quota, Spec, quota_from
from quotas.engine.tree import with_descendants
from quotas.engine.webhook import KEY_GATE, WebhookRules, is_forced, with_defaults, written_min


def interim(rules: WebhookRules, now: Quota | None, target: Quota | None, dip: bool) -> Iterator[Quota]:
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


def _closest(rules: WebhookRules, now: Quota | None, target: Quota, place: Quota, capped: Quota, dip: bool) -> Quota:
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


def _closest_min(rules: WebhookRules, now: Quota | None, target: Quota, parent: Quota | None, dip: bool) -> Resources:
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


# The searches for a shorter plan are exponential and quadratic, so larger changes do without them.
MAX_SEARCHED_EDITS = 8
MAX_TRIMMED_STEPS = 40
# Above this many pending quotas, the planner accepts a few spare steps so that its work stays linear.
MANY = 64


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
    """One request: a create if `before` is None, a delete if `after` is None, and otherwise a patch."""

    name: str
    before: Spec | None
    after: Spec | None
    clear: tuple[str, ...] = ()
    """Malformed annotations of Koordinator's own, which the patch removes so that Koordinator writes them afresh."""

    @property
    def action(self) -> str:
        return "create" if self.before is None else "delete" if self.after is None else "patch"


def order_steps(rules: WebhookRules, edits: list[QuotaDiff]) -> list[PlanStep]:
    """The topology of `rules` holds the present state, and is used up. Raises Invalid if no order passes."""
    planner = _Planner(rules, edits)
    if not (len(edits) <= MAX_SEARCHED_EDITS and planner.search(set())):
        planner.advance()
        if planner.pending:
            raise Invalid(planner.obstacles())
        planner.trim()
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
        """Takes the step if it passes."""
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

    def goal(self, name: str) -> Quota | None:
        """The target, or a deletion if the quota has to be re-created first."""
        now, target = self.topology.quotas.get(name), self.targets[name]
        return None if now and QuotaDiff(name, now, target).creates else target

    def finish(self, name: str) -> bool:
        return self.write(name, self.goal(name))

    def sweep(self, attempt: Callable[[str], bool], names: Iterable[str], once: bool = False) -> int:
        """Tries each quota from the leaves up, which suits shrinking, then from the top down, which suits growing."""
        start, names = len(self.writes), sorted(names)
        upwards = sorted((n for n in names if n in self.topology.quotas), key=lambda n: -self.old_depths.get(n, 0))
        for name in upwards + sorted(names, key=lambda name: self.new_depths.get(name, 0)):
            if name in self.pending and attempt(name) and once:
                break
        return len(self.writes) - start

    def search(self, dead_ends: set[frozenset[str]]) -> bool:
        """Tries every order of whole writes. On failure it leaves the state as it found it."""
        length = len(self.writes)
        for name in sorted(self.pending):
            if frozenset(self.pending - {name}) not in dead_ends and self.finish(name) and self.search(dead_ends):
                return True
            self.rewind(length)
        dead_ends.add(frozenset(self.pending))
        return not self.pending

    def advance(self) -> None:
        """Writes until nothing is pending or nothing passes."""
        while self.pending:
            few = len(self.pending) <= MANY
            # A forced write can overfill a parent, which then refuses every other write. So those wait.
            forced = {name for name in self.pending if (target := self.targets[name]) and is_forced(target)}
            whole = self.sweep(self.finish, self.pending - forced)
            # A long chain, in which each quota waits for the next, gains little a sweep. Interim writes cut it short.
            if whole and (few or whole * 4 >= len(self.pending)):
                continue
            if not (
                self.sweep(self.approach, self.pending - forced)
                or whole
                or self.sweep(self.approach, forced)
                or self.sweep(self.squeeze, self.pending, once=few)
            ):
                return

    def approach(self, name: str, dip: bool = False) -> bool:
        if self.finish(name):
            return True
        candidates = interim(self.rules, self.topology.quotas.get(name), self.goal(name), dip)
        return any(self.write(name, candidate) for candidate in candidates)

    def squeeze(self, name: str) -> bool:
        """Moves a quota with less min than it has or will have, lowering the quotas below it if that is not enough."""
        now, target = self.topology.quotas.get(name), self.goal(name)
        if not (now and target and now.parent != target.parent and (parent := self.topology.parent_of(target))):
            return False
        if self.approach(name, dip=True):
            return True
        if self.topology.depths([name])[name] < 0:
            return False
        room, limit = self.topology.room(parent, name), written_min(parent)
        short = {key for key, need in self.topology.family(name).min.items() if key not in limit or need > room[key]}
        length, pending = len(self.writes), set(self.pending)
        for member in reversed(with_descendants([name], self.topology.children)[1:]):
            if lowered := without_min(self.topology.quotas[member], short, keep=limit):
                self.write(member, lowered)
        if self.approach(name, dip=True):
            self.new_depths |= self.topology.depths(self.pending - pending)
            return True
        self.rewind(length)
        self.pending = pending
        return False

    def trim(self) -> None:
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
        return all(self.topology.quotas.get(w.name) is w.after or self.write(w.name, w.after) for w in writes)

    def obstacles(self) -> list[Problem]:
        refusals = [problem for name in sorted(self.pending) if (problem := self.refusal(name, self.goal(name)))]
        keys = [problem for problem in refusals if problem.code == "max_keys_differ"]
        if keys and not self.rules.setup.enable_update_resource_key:
            message = (
                "No order of steps adds or removes this resource on {} and its family: the webhook requires a parent "
                "and its children to cap the same resources after every step. Turn on the feature gate "
                f"{KEY_GATE} of koord-manager, or create a new parent with the new resources and move the leaves to it."
            )
            return [replace(key, code="no_order", message=message.format(key.object)) for key in keys]
        message = "No order of steps passes the webhook. {} Settle that in a change of its own first."
        return [replace(refusal, code="no_order", message=message.format(refusal.message)) for refusal in refusals]
