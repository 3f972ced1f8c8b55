"""Finds a small quota change, in whole cores, GiB and cards, that would admit some pods.

Each resource that is short is searched on its own. The search first tries to raise a max, then to raise a min, then to
raise a weight. Only if the caller allows it does it take from the mins of other quotas. It tests every
candidate by recomputing the runtime, because shares do not change in proportion to limits.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import Literal, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.core.quantity import UNIT, format_quantity, is_bytes, step_of
from koordui.core.resources import BATCH_RENAMES, Quantities, Resources, format_resources, parse_resources
from koordui.core.units import format_scaled, humanize, whole_unit
from koordui.core.wording import counted
from noderesources.engine.names import PLUGIN_GPU
from quotas.engine.admission import QuotaCharge, Shortfall, shortfalls
from quotas.engine.gpu_field import MEASURED_NAMES, GpuOffer, cards_in, raised_alike
from quotas.engine.records import BUILT_IN, PROFILE, ROOT, SHARED_WEIGHT, SYSTEM, Quota, Spec, quota_from
from quotas.engine.shares import scale_mins
from quotas.engine.status import QuotaStatus, SchedulerState, recompute_lineage
from quotas.engine.tree import with_descendants

QuotaField = Literal["min", "max", "shared_weight"]
EditedQuotas = dict[str, Quota]

MAX_DEPTH = 64
"""Below this depth the search tries only the obvious edits, because each trial recomputes every level above."""
_MAX_PRUNED = 8
"""How many of the raised maxes or weights are tested to see whether they are needed."""
_MAX_HEADROOM = 3
"""How many whole units a min may rise beyond the need, to make up for the scheduler's scaling and rounding."""
_MAX_WEIGHT_FACTOR = 16
_DEPRECATED = {new: old for old, new in BATCH_RENAMES.items()}


class Adjustment(Struct, frozen=True):
    quota: str
    field: QuotaField | Literal["budgets"]
    resource: str
    """For a budget, the GPU model."""
    before: int | None
    after: int

    @property
    def lowers(self) -> bool:
        return self.after < (self.before or 0)


class Suggestion(Struct, frozen=True):
    specs: dict[str, Spec]
    """The new spec of each quota to change. Apply them as one change, because a part alone may not be valid."""
    adjustments: list[Adjustment]
    takes_guarantee: bool = False
    """Whether it lowers another quota's min, or promises so much that the scheduler scales the other mins down."""

    def followed_by(self, later: "Suggestion") -> "Suggestion":
        """One change that makes both. `later` must start from the quotas as this one leaves them."""
        merged = {(one.quota, one.field, one.resource): one for one in self.adjustments}
        for one in later.adjustments:
            key = one.quota, one.field, one.resource
            merged[key] = replace(one, before=merged.get(key, one).before)
        return Suggestion(
            self.specs | later.specs, list(merged.values()), self.takes_guarantee or later.takes_guarantee
        )


def instructions(suggestion: Suggestion) -> str:
    return " ".join(dict.fromkeys(_in_cards(suggestion, one) or _instruction(one) for one in suggestion.adjustments))


def _in_cards(suggestion: Suggestion, adjustment: Adjustment) -> str:
    """One sentence for all the keys of a max, if the editor's GPUs field sets them together."""
    if adjustment.field != "max" or adjustment.resource not in MEASURED_NAMES:
        return ""
    raised = [one.resource for one in suggestion.adjustments if (one.quota, one.field) == (adjustment.quota, "max")]
    maximum = parse_resources(suggestion.specs[adjustment.quota].max)
    if len(MEASURED_NAMES.intersection(raised)) < 2 or (cards := cards_in(maximum, "max")) is None:
        return ""
    return f"Raise the GPU max of {adjustment.quota} to {format_scaled(cards, PLUGIN_GPU, 2)}, under each of its names."


def _instruction(adjustment: Adjustment) -> str:
    if adjustment.field == "budgets":
        cards = counted(adjustment.after // UNIT, "card")
        return f"Raise the {adjustment.resource} budget of {adjustment.quota} to {cards}."
    verb = "Lower" if adjustment.lowers else "Raise"
    setting = f"{adjustment.resource} {adjustment.field.replace('_', ' ')}"
    return f"{verb} the {setting} of {adjustment.quota} to {_typeable(adjustment)}."


def _typeable(adjustment: Adjustment) -> str:
    """The exact value, so that it can be typed in, and what it means if the resource is not counted in its unit."""
    amount, resource = adjustment.after, adjustment.resource
    is_limit = adjustment.field != "shared_weight"
    if resource == "cpu" and is_limit:
        return format_scaled(amount, resource, 3)
    if is_bytes(resource) or amount % UNIT:
        return format_quantity(amount, resource)
    meaning = f" ({humanize(amount, resource)})" if is_limit and whole_unit(resource) != UNIT else ""
    return f"{amount // UNIT}{meaning}"


def suggest(
    state: SchedulerState,
    charge: QuotaCharge,
    found: list[Shortfall],
    *,
    may_take: bool = False,
    editable: Set[str] | None = None,
) -> Suggestion | None:
    """A change that removes all the shortfalls, or None. It edits only `editable` quotas, if those are given.

    With `may_take` it may take min from other quotas, but never min that their non-preemptible pods use.
    """
    quotas, pods_quota = state.tree.quotas, charge.placement.quota
    if pods_quota is None or not found or any(shortfall.check == "budget" for shortfall in found):
        return None
    edits: EditedQuotas = {}
    takes = False
    for resource in sorted({shortfall.resource for shortfall in found}):
        search = _ResourceSearch(state, charge, pods_quota, resource, editable)
        if (extended := search.run(edits, may_take)) is None:
            return None
        edits, takes = extended, takes or search.takes_guarantee(extended)
    return _suggestion([(old, edits[name]) for name, old in quotas.items() if edits.get(name, old) != old], takes)


def with_gpu_maxes_alike(suggestion: Suggestion, quotas: Mapping[str, Quota], offer: GpuOffer) -> Suggestion:
    """Also raises the GPU keys that did not block, so that each max stays one number of cards."""
    edited = [quota_from(name, spec, quotas[name].observed) for name, spec in suggestion.specs.items()]
    changed = [(new, replace(new, max=raised_alike(quotas[new.name].max, new.max, offer))) for new in edited]
    return suggestion.followed_by(_suggestion(changed, takes=False))


def _suggestion(changed: list[tuple[Quota, Quota]], takes: bool) -> Suggestion:
    return Suggestion(
        {new.name: _edited_spec(old, new) for old, new in changed},
        [adjustment for old, new in changed for adjustment in _adjustments(old, new)],
        takes,
    )


class _ResourceSearch:
    """Looks for edits of one resource, on top of those already chosen for others."""

    def __init__(
        self, state: SchedulerState, charge: QuotaCharge, name: str, resource: str, editable: Set[str] | None
    ) -> None:
        self.state, self.charge, self.name, self.resource, self.editable = state, charge, name, resource, editable
        self.lineage = state.tree.lineage(name)
        self.step = whole_unit(resource)
        checked = self.lineage if state.config.enable_check_parent_quota and resource in charge.request else [name]
        asked = charge.request.get(resource, 0)
        self.needs = {
            member: _round_up(state.statuses[member].used.get(resource, 0) + asked, step_of(resource))
            for member in checked
        }

    def run(self, chosen: EditedQuotas, may_take: bool) -> EditedQuotas | None:
        if self.state.has_runtime(self.name):
            available = self.state.top_pool(self.name).available.get(self.resource, 0)
            if self.needs[self.name] > _round_up(available, step_of(self.resource)):
                return None
        base = dict(chosen)
        for shortfall in self._shortfalls(base):
            if shortfall.check == "min":
                self._raise_mins(base, {self.name: shortfall.need})
        for member, need in self.needs.items():
            if self._get(base, member, "max") < need and self.resource in self.state.tree.quotas[member].max:
                self._set(base, member, "max", _round_up(need, self.step))
        self._raise_maxes_to_usage(base)
        if not self._shortfalls(base):
            return base if self._allowed(base, may_take) else None
        searchable = self.state.has_runtime(self.name) and len(self.lineage) <= MAX_DEPTH
        return self._try_strategies(base, may_take) if searchable else None

    def takes_guarantee(self, edits: EditedQuotas) -> bool:
        """Whether the edits lower a min, or make the scheduler scale the other mins down by a whole unit."""
        if any(self._get(edits, name, "min") < self._get({}, name, "min") for name in edits):
            return True
        if not self.state.has_runtime(self.name) or all(
            self._get(edits, name, "min") == self._get({}, name, "min") for name in self.lineage
        ):
            return False
        return self._guaranteed_to_others({}) - self._guaranteed_to_others(edits) >= self.step

    def _guaranteed_to_others(self, edits: EditedQuotas) -> int:
        """The scaled mins of the siblings at every level, if each quota requested all of its min."""
        available, guaranteed = self.state.top_pool(self.name).available.get(self.resource, 0), 0
        for member in reversed(self.lineage):
            mins = [self._get(edits, name, "min") for name in (member, *self._siblings(member))]
            available, *others = scale_mins(mins, available, step_of(self.resource))
            guaranteed += sum(others)
        return guaranteed

    def _may_edit(self, name: str) -> bool:
        """The profile controller would undo an edit of its quota, and the webhook refuses edits of the system quota."""
        fixed = name == SYSTEM or PROFILE in self.state.tree.quotas[name].spec.labels
        return not fixed and (self.editable is None or name in self.editable)

    def _allowed(self, edits: EditedQuotas, may_take: bool) -> bool:
        changed = (name for name, quota in edits.items() if quota != self.state.tree.quotas[name])
        return (
            all(map(self._may_edit, changed))
            and self._mins_fit(edits)
            and (may_take or not self.takes_guarantee(edits))
        )

    def _raise_maxes_to_usage(self, edits: EditedQuotas) -> None:
        """An ancestor gets at most its request, and that leaves out what its descendants use beyond their max."""
        starved = [
            ancestor.quota.name
            for ancestor in self._recompute(edits, ())[1:]
            if ancestor.request.get(self.resource, 0) < self.needs.get(ancestor.quota.name, 0)
        ]
        highest = starved[-1:] if self.state.has_runtime(self.name) else []
        for name in with_descendants(highest, self.state.tree.children):
            if (used := self.state.statuses[name].used.get(self.resource, 0)) > self._get(edits, name, "max"):
                self._set(edits, name, "max", _round_up(used, self.step))

    def _try_strategies(self, base: EditedQuotas, may_take: bool) -> EditedQuotas | None:
        weighted = self._with_weights(base)
        wanted = max(status.request.get(self.resource, 0) for status in self._recompute(base, ()))
        strategies: list[tuple[Callable[[EditedQuotas, int], EditedQuotas], int]] = [
            (self._with_higher_maxes, wanted),
            (self._with_higher_mins, max(self.needs.values())),
            (partial(self._with_headroom, self.lineage[-1:]), _MAX_HEADROOM * self.step),
            (partial(self._with_headroom, self.lineage), _MAX_HEADROOM * self.step),
            (self._with_higher_weights, _MAX_WEIGHT_FACTOR * self.step),
        ]
        if may_take:
            promised = [self._sum_of_mins(base, self._siblings(member)) for member in self.lineage]
            strategies.append((partial(self._with_siblings_min, self.lineage[-1:]), promised[-1]))
            strategies.append((partial(self._with_siblings_min, self.lineage), max(promised)))
        last_resort = None
        for strategy, upper_bound in strategies:
            for start in [base] if weighted == base else [base, weighted]:
                edits = self._bisect(partial(strategy, start), upper_bound)
                if edits is not None and self._allowed(edits, may_take):
                    if not self.takes_guarantee(edits):
                        return edits
                    last_resort = last_resort or edits
        return last_resort

    def _mins_fit(self, edits: EditedQuotas) -> bool:
        """Whether no parent's children exceed its min by more than they did before the edits."""

        def overdrawn(quotas: EditedQuotas, name: str) -> int:
            promised = self._sum_of_mins(quotas, self.state.tree.children.get(name, []))
            return max(promised - self._get(quotas, name, "min"), 0)

        return all(overdrawn(edits, member) <= overdrawn({}, member) for member in {*edits, *self.lineage})

    def _bisect(self, strategy: Callable[[int], EditedQuotas], upper_bound: int) -> EditedQuotas | None:
        """Finds the smallest amount for which the strategy's edits admit the pods, and returns those edits."""
        low, high = -1, -(-upper_bound // self.step)
        best = strategy(high * self.step)
        if self._shortfalls(best):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            edits = strategy(middle * self.step)
            if edits != best and self._shortfalls(edits):
                low = middle
            else:
                high, best = middle, edits
        return best

    def _with_higher_maxes(self, start: EditedQuotas, rise: int) -> EditedQuotas:
        """Raises by `rise` the max of each ancestor that limits its children, then drops needless raises."""
        edits, raised = dict(start), []
        lineage = self._recompute(start, ())
        freed = 0
        for ancestor in lineage[1:]:
            name, maximum = ancestor.quota.name, ancestor.quota.max.get(self.resource)
            if maximum is None or not self._may_edit(name):
                continue
            request = ancestor.request.get(self.resource, 0) + freed
            if rise and request > maximum:
                self._set(edits, name, "max", _round_up(min(request, maximum + rise - self.step + 1), self.step))
                raised.append(name)
            freed = min(request, self._get(edits, name, "max")) - ancestor.limited.get(self.resource, 0)
        return self._pruned(start, edits, raised)

    def _with_higher_weights(self, start: EditedQuotas, factor: int) -> EditedQuotas:
        """Multiplies the weight of the quota and its ancestors, so that they get more of what others only borrow.

        `factor` counts in whole units, as every amount that is bisected does.
        """
        edits, raised = dict(start), list(filter(self._may_edit, self.lineage)) if factor > self.step else []
        for name in raised:
            quota = self._quota(start, name)
            weights = quota.shared_weight if any(quota.shared_weight.values()) else quota.max
            higher = _round_up(weights.get(self.resource, 0), self.step) * (factor // self.step)
            edits[name] = replace(quota, shared_weight=weights | {self.resource: higher})
        return self._pruned(start, edits, raised)

    def _pruned(self, start: EditedQuotas, edits: EditedQuotas, raised: list[str]) -> EditedQuotas:
        """Undoes the edits of those `raised` quotas that the pods can do without."""
        for name in raised[::-1][:_MAX_PRUNED] if len(raised) > 1 else ():
            without = edits | {name: self._quota(start, name)}
            if not self._shortfalls(without):
                edits = without
        return edits

    def _with_weights(self, start: EditedQuotas) -> EditedQuotas:
        """A quota with no weight for the resource can never borrow it, so this gives it its max as the weight."""
        edits = dict(start)
        for name in self.lineage:
            quota = self._quota(edits, name)
            if (
                self._may_edit(name)
                and any(quota.shared_weight.values())
                and self._get(edits, name, "shared_weight") <= 0
            ):
                self._set(edits, name, "shared_weight", self._get(edits, name, "max"))
        return edits

    def _with_higher_mins(self, start: EditedQuotas, level: int) -> EditedQuotas:
        """Raises the min of each checked quota towards its need. The largest need becomes `level`."""
        edits = dict(start)
        slack = max(self.needs.values()) - level
        self._raise_mins(edits, {name: need - slack for name, need in self.needs.items()})
        return edits

    def _with_headroom(self, levels: list[str], start: EditedQuotas, rise: int) -> EditedQuotas:
        """Raises the mins to the need, and those of `levels` by `rise` more, for when the scheduler scales them."""
        edits = dict(start)
        self._raise_mins(edits, self.needs)
        mins = {name: self._get(edits, name, "min") // self.step * self.step for name in filter(self._may_edit, levels)}
        self._raise_mins(edits, {name: amount + rise for name, amount in mins.items()})
        return edits

    def _with_siblings_min(self, levels: list[str], start: EditedQuotas, amount: int) -> EditedQuotas:
        """Takes up to `amount` of min from the siblings of each of `levels`, then raises mins to the whole need."""
        edits = dict(start)
        for name in levels:
            self._lower_mins(edits, self._siblings(name), amount)
        self._raise_mins(edits, self.needs)
        return edits

    def _raise_mins(self, edits: EditedQuotas, targets: dict[str, int]) -> None:
        """Raises mins, and each parent's as far as needed. Under a quota that is fixed, siblings shrink instead."""
        tree, floor = self.state.tree, 0
        for name in self.lineage:
            floor, current = max(floor, targets.get(name, 0)), self._get(edits, name, "min")
            if floor <= current or not self._may_edit(name):
                floor = 0
                continue
            floor = _round_up(floor, self.step)
            self._set(edits, name, "min", floor)
            if self._get(edits, name, "max") < floor:
                self._set(edits, name, "max", floor)
            parent = tree.parents.get(name, ROOT)
            if parent != ROOT:
                floor = self._sum_of_mins(edits, tree.children[parent])
                if not self._may_edit(parent):
                    self._lower_mins(edits, self._siblings(name), floor - self._get(edits, parent, "min"))

    def _siblings(self, name: str) -> list[str]:
        members = self.state.pool(name, self.state.statuses).members
        return [other for other in members if other != name and other not in BUILT_IN]

    def _sum_of_mins(self, edits: EditedQuotas, names: list[str]) -> int:
        return sum(self._get(edits, name, "min") for name in names)

    def _lower_mins(self, edits: EditedQuotas, names: list[str], excess: int) -> None:
        """Takes `excess` from the mins of these siblings, and then from any of their children that no longer fit."""
        work = [(names, excess)]
        while work:
            names, excess = work.pop()
            for name in self._take_min(edits, names, excess):
                children = self.state.tree.children.get(name, [])
                work.append((children, self._sum_of_mins(edits, children) - self._get(edits, name, "min")))

    def _take_min(self, edits: EditedQuotas, names: list[str], excess: int) -> set[str]:
        """Takes unused min first. It never takes min that non-preemptible pods use, because nothing can evict them."""
        lowered = set()
        for keep in ("used", "non_preemptible_used") if excess > 0 else ():
            spare = {
                name: self._get(edits, name, "min")
                - _round_up(getattr(self.state.statuses[name], keep).get(self.resource, 0), self.step)
                for name in filter(self._may_edit, names)
            }
            for name in sorted(spare, key=spare.__getitem__, reverse=True):
                if (taken := min(spare[name], _round_up(excess, self.step))) > 0:
                    self._set(edits, name, "min", self._get(edits, name, "min") - taken)
                    lowered.add(name)
                    excess -= taken
        return lowered

    def _recompute(self, edits: EditedQuotas, resources: tuple[str, ...]) -> list[QuotaStatus]:
        return recompute_lineage(self.state, self.name, edits, resources)

    def _shortfalls(self, edits: EditedQuotas) -> list[Shortfall]:
        found = shortfalls(self.state, self.charge, self._recompute(edits, (self.resource,)))
        return [shortfall for shortfall in found if shortfall.resource == self.resource]

    def _quota(self, edits: EditedQuotas, name: str) -> Quota:
        return edits.get(name) or self.state.tree.quotas[name]

    def _get(self, edits: EditedQuotas, name: str, field: QuotaField) -> int:
        amounts: Resources = getattr(self._quota(edits, name), field)
        return amounts.get(self.resource, 0)

    def _set(self, edits: EditedQuotas, name: str, field: QuotaField, amount: int) -> None:
        quota = self._quota(edits, name)
        edits[name] = replace(quota, **{field: getattr(quota, field) | {self.resource: amount}})


def _round_up(amount: int, step: int) -> int:
    return -(-amount // step) * step


def _adjustments(old: Quota, new: Quota) -> Iterator[Adjustment]:
    for field in get_args(QuotaField):
        before = getattr(old, field)
        for resource, amount in sorted(getattr(new, field).items()):
            if before.get(resource) != amount:
                yield Adjustment(new.name, field, resource, before.get(resource), amount)


def _edited_spec(old: Quota, new: Quota) -> Spec:
    """The old spec with the new amounts. Every other value stays exactly as it was written."""
    spec = old.spec

    def with_new_amounts(written: Quantities, before: Resources, after: Resources) -> Quantities:
        return written | {
            resource if resource in spec.max else _DEPRECATED.get(resource, resource): format_quantity(amount, resource)
            for resource, amount in after.items()
            if before.get(resource) != amount
        }

    annotations = spec.annotations
    if new.shared_weight != old.shared_weight:
        annotations = annotations | {SHARED_WEIGHT: msgspec.json.encode(format_resources(new.shared_weight)).decode()}
    return replace(
        spec,
        min=with_new_amounts(spec.min, old.min, new.min),
        max=with_new_amounts(spec.max, old.max, new.max),
        annotations=annotations,
    )
