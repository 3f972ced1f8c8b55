"""The smallest quota change that would admit some pods.

Each short resource is searched on its own. Raising a max is tried first, since it takes no guarantee from anyone, then
a missing weight, then a min, and last the mins of others. Every candidate is judged by recomputing the runtime,
because shares do not move in proportion to limits.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core.quantity import UNIT, format_quantity, is_bytes
from koordui.core.resources import BATCH_RENAMES, Quantities, Resources, format_resources
from quotas.engine.admission import QuotaCharge, Shortfall, shortfalls
from quotas.engine.records import BUILT_IN, PROFILE, ROOT, SHARED_WEIGHT, SYSTEM, Quota, Spec
from quotas.engine.shares import step_of
from quotas.engine.status import QuotaStatus, SchedulerState, recompute_lineage

Field = Literal["min", "max", "shared_weight"]
Edits = dict[str, Quota]

MAX_DEPTH = 64
"""Deeper down, only what is plainly needed is tried: each trial recomputes every level above."""
_MAX_PRUNED = 8
_DEPRECATED = {new: old for old, new in BATCH_RENAMES.items()}


class Adjustment(Struct, frozen=True):
    quota: str
    field: Field
    resource: str
    before: int | None
    after: int


class Suggestion(Struct, frozen=True):
    specs: dict[str, Spec]
    """The new spec of each quota to change. They are one change: a part of it alone may not be valid."""
    adjustments: list[Adjustment]


def suggest(state: SchedulerState, ask: QuotaCharge, found: list[Shortfall]) -> Suggestion | None:
    """A change that clears all of `found`, or None if none is found. Min in use by non-preemptible pods stays."""
    name = ask.placement.quota
    if name is None or not found or any(each.check == "budget" for each in found):
        return None
    edits: Edits = {}
    for resource in sorted({each.resource for each in found}):
        better = _Search(state, ask, name, resource, edits).run()
        if better is None:
            return None
        edits = better
    edits = {each: quota for each, quota in edits.items() if quota != state.tree.quotas[each]}
    # The profile controller would put its quota back, and the webhook refuses edits of the system quota.
    if any(each == SYSTEM or PROFILE in quota.spec.labels for each, quota in edits.items()):
        return None
    changed = [(state.tree.quotas[each], edits[each]) for each in state.tree.quotas if each in edits]
    return Suggestion(
        {new.name: _spec(old, new) for old, new in changed},
        [adjustment for old, new in changed for adjustment in _adjustments(old, new)],
    )


class _Search:
    """Looks for edits of one resource, on top of those already chosen for others."""

    def __init__(self, state: SchedulerState, ask: QuotaCharge, name: str, resource: str, chosen: Edits) -> None:
        self.state, self.ask, self.name, self.resource, self.chosen = state, ask, name, resource, chosen
        self.lineage = state.tree.lineage(name)
        self.step = 2**20 * UNIT if is_bytes(resource) else step_of(resource)
        checked = self.lineage if state.setup.enable_check_parent_quota and resource in ask.charge else [name]
        asked = ask.charge.get(resource, 0)
        self.needs = {each: self._whole(state.statuses[each].used.get(resource, 0) + asked) for each in checked}

    def run(self) -> Edits | None:
        if not self._cluster_can_hold():
            return None
        base = dict(self.chosen)
        for short in self._shortfalls(base):
            if short.check == "min":
                self._raise_mins(base, {self.name: _round_up(short.need, self.step)})
        for each, need in self.needs.items():
            if self._get(base, each, "max") < need and self.resource in self.state.tree.quotas[each].max:
                self._set(base, each, "max", _round_up(need, self.step))
        self._cover_use(base)
        if not self._shortfalls(base):
            return base if self._mins_fit(base) else None
        searchable = self.state.has_runtime(self.name) and len(self.lineage) <= MAX_DEPTH
        return self._pull_levers(base) if searchable else None

    def _cover_use(self, edits: Edits) -> None:
        """A tested ancestor gets at most its request, which leaves out what descendants use beyond their max."""
        starved = [
            each.quota.name
            for each in self._retrace(edits, ())[1:]
            if each.request.get(self.resource, 0) < self.needs.get(each.quota.name, 0)
        ]
        below = starved[-1:] if self.state.has_runtime(self.name) else []
        while below:
            each = below.pop()
            below += self.state.tree.children.get(each, ())
            if (used := self.state.statuses[each].used.get(self.resource, 0)) > self._get(edits, each, "max"):
                self._set(edits, each, "max", _round_up(used, self.step))

    def _pull_levers(self, base: Edits) -> Edits | None:
        weighted = self._with_weights(base)
        wanted = max(each.request.get(self.resource, 0) for each in self._retrace(base, ()))
        promised = [self._promised(base, self._siblings(each)) for each in self.lineage]
        levers: tuple[tuple[Callable[[Edits, int], Edits], int], ...] = (
            (self._with_ceilings, wanted),
            (self._with_mins, max(self.needs.values())),
            (partial(self._with_room, self.lineage[-1:]), promised[-1]),
            (partial(self._with_room, self.lineage), max(promised)),
        )
        for lever, reach in levers:
            for start in [base] if weighted == base else [base, weighted]:
                if (edits := self._least(partial(lever, start), reach)) is not None and self._mins_fit(edits):
                    return edits
        return None

    def _mins_fit(self, edits: Edits) -> bool:
        """Whether the edits leave no parent's min more overdrawn than it was."""

        def overdrawn(quotas: Edits, name: str) -> int:
            promised = self._promised(quotas, self.state.tree.children.get(name, []))
            return max(promised - self._get(quotas, name, "min"), 0)

        return all(overdrawn(edits, each) <= overdrawn({}, each) for each in {*edits, *self.lineage})

    def _cluster_can_hold(self) -> bool:
        if not self.state.has_runtime(self.name):
            return True
        return self.needs[self.name] <= self._whole(self.state.top_pool(self.name).available.get(self.resource, 0))

    def _least(self, lever: Callable[[int], Edits], reach: int) -> Edits | None:
        """The edits for the smallest pull of a lever that admits, found by bisection."""
        low, high = -1, -(-reach // self.step)
        best = lever(high * self.step)
        if self._shortfalls(best):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            edits = lever(middle * self.step)
            if edits != best and self._shortfalls(edits):
                low = middle
            else:
                high, best = middle, edits
        return best

    def _with_ceilings(self, start: Edits, rise: int) -> Edits:
        """Raise by `rise` the max of each ancestor that holds its children back, but for those that prove needless."""
        edits, raised = dict(start), []
        lineage = self._retrace(start, ())
        freed = 0
        for above in lineage[1:]:
            name, ceiling = above.quota.name, above.quota.max.get(self.resource)
            if ceiling is None or PROFILE in above.quota.spec.labels:
                continue
            request = above.request.get(self.resource, 0) + freed
            if rise and request > ceiling:
                self._set(edits, name, "max", min(_round_up(request, self.step), ceiling + rise))
                raised.append(name)
            freed = min(request, self._get(edits, name, "max")) - above.limited.get(self.resource, 0)
        for name in raised[::-1][:_MAX_PRUNED] if len(raised) > 1 else ():
            without = edits | {name: self._quota(start, name)}
            if not self._shortfalls(without):
                edits = without
        return edits

    def _with_weights(self, start: Edits) -> Edits:
        """Give its max as weight to each quota on the way that has none, and so can never borrow."""
        edits = dict(start)
        for each in self.lineage:
            quota = self._quota(edits, each)
            if any(quota.shared_weight.values()) and self._get(edits, each, "shared_weight") <= 0:
                self._set(edits, each, "shared_weight", self._get(edits, each, "max"))
        return edits

    def _with_mins(self, start: Edits, level: int) -> Edits:
        """Guarantee each tested quota its need, less what `level` falls short of the largest need."""
        edits = dict(start)
        slack = max(self.needs.values()) - level
        self._raise_mins(edits, {each: need - slack for each, need in self.needs.items()})
        return edits

    def _with_room(self, levels: list[str], start: Edits, amount: int) -> Edits:
        """Take up to `amount` of min from the siblings of each of `levels`, and then guarantee the whole need."""
        edits = dict(start)
        for each in levels:
            self._lower_mins(edits, self._siblings(each), amount)
        self._raise_mins(edits, self.needs)
        return edits

    def _raise_mins(self, edits: Edits, targets: dict[str, int]) -> None:
        """Use a parent's unassigned min, then raise its own. A profile's quota cannot grow, so siblings give way."""
        tree, floor = self.state.tree, 0
        for each in self.lineage:
            floor, current = max(floor, targets.get(each, 0)), self._get(edits, each, "min")
            if floor <= current or PROFILE in tree.quotas[each].spec.labels:
                floor = 0
                continue
            self._set(edits, each, "min", floor)
            if self._get(edits, each, "max") < floor:
                self._set(edits, each, "max", floor)
            parent = tree.parents.get(each, ROOT)
            if parent != ROOT:
                floor = self._promised(edits, tree.children[parent])
                if PROFILE in tree.quotas[parent].spec.labels:
                    self._lower_mins(edits, self._siblings(each), floor - self._get(edits, parent, "min"))

    def _siblings(self, name: str) -> list[str]:
        members = self.state.pool(name, self.state.statuses).members
        return [other for other in members if other != name and other not in BUILT_IN]

    def _promised(self, edits: Edits, names: list[str]) -> int:
        return sum(self._get(edits, each, "min") for each in names)

    def _lower_mins(self, edits: Edits, names: list[str], excess: int) -> None:
        """Take `excess` from these siblings, idle min first, and from their children as far as those no longer fit."""
        work = [(names, excess)]
        while work:
            names, excess = work.pop()
            for each in self._take(edits, names, excess):
                children = self.state.tree.children.get(each, [])
                work.append((children, self._promised(edits, children) - self._get(edits, each, "min")))

    def _take(self, edits: Edits, names: list[str], excess: int) -> set[str]:
        """Min that non-preemptible pods use is never taken: nothing could evict them."""
        lowered = set()
        for keep in ("used", "non_preemptible_used") if excess > 0 else ():
            spare = {
                each: self._get(edits, each, "min") - getattr(self.state.statuses[each], keep).get(self.resource, 0)
                for each in names
                if PROFILE not in self.state.tree.quotas[each].spec.labels
            }
            for each in sorted(spare, key=spare.__getitem__, reverse=True):
                if (taken := min(spare[each], excess)) > 0:
                    self._set(edits, each, "min", self._get(edits, each, "min") - taken)
                    lowered.add(each)
                    excess -= taken
        return lowered

    def _retrace(self, edits: Edits, resources: tuple[str, ...]) -> list[QuotaStatus]:
        return recompute_lineage(self.state, self.name, self.ask.charge if self.ask.new else {}, edits, resources)

    def _shortfalls(self, edits: Edits) -> list[Shortfall]:
        found = shortfalls(self.state, self.ask, self._retrace(edits, (self.resource,)))
        return [each for each in found if each.resource == self.resource]

    def _whole(self, amount: int) -> int:
        return _round_up(amount, step_of(self.resource))

    def _quota(self, edits: Edits, name: str) -> Quota:
        return edits.get(name) or self.state.tree.quotas[name]

    def _get(self, edits: Edits, name: str, field: Field) -> int:
        amounts: Resources = getattr(self._quota(edits, name), field)
        return amounts.get(self.resource, 0)

    def _set(self, edits: Edits, name: str, field: Field, amount: int) -> None:
        quota = self._quota(edits, name)
        edits[name] = replace(quota, **{field: getattr(quota, field) | {self.resource: amount}})


def _round_up(amount: int, step: int) -> int:
    return -(-amount // step) * step


def _adjustments(old: Quota, new: Quota) -> Iterator[Adjustment]:
    fields: tuple[Field, ...] = ("min", "max", "shared_weight")
    for field in fields:
        before = getattr(old, field)
        for resource, amount in sorted(getattr(new, field).items()):
            if before.get(resource) != amount:
                yield Adjustment(new.name, field, resource, before.get(resource), amount)


def _spec(old: Quota, new: Quota) -> Spec:
    """The old spec with the new amounts, every other value spelled as it was."""
    spec = old.spec

    def respell(written: Quantities, before: Resources, after: Resources) -> Quantities:
        return written | {
            resource if resource in spec.max else _DEPRECATED.get(resource, resource): format_quantity(amount, resource)
            for resource, amount in after.items()
            if before.get(resource) != amount
        }

    annotations = spec.annotations
    if new.shared_weight != old.shared_weight:
        annotations = annotations | {SHARED_WEIGHT: msgspec.json.encode(format_resources(new.shared_weight)).decode()}
    return replace(
        spec, min=respell(spec.min, old.min, new.min), max=respell(spec.max, old.max, new.max), annotations=annotations
    )
