"""Reads the history of one parent's children, and has the engine divide their min anew.

It reads nothing about any quota but the parent and its descendants. What the children could share comes from the
parent's own recorded runtime, so a back-test tells a user with a role on a subtree nothing about other quotas.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from django.http import Http404
from msgspec import Struct

from koordui.accounts.access import quota_path
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import LentObject, Schedule
from koordui.core.quantity import format_quantity
from koordui.core.resources import Resources, add_to
from koordui.core.wording import counted
from koordui.usage.demand import history, records
from koordui.usage.demand.ranking import DemandRow, in_units, row_of
from koordui.usage.demand.readings import identity_keys
from koordui.usage.demand.records import HOURS_A_DAY, TOP, QuotaDay, Summary, grain_of
from koordui.usage.resources import by_importance, unit_of
from koordui.usage.running_totals import DAY, current_minute, to_datetime
from noderesources.engine.cards import CARDS, GPU_ALIASES
from quotas.changes.operations import KIND, to_document
from quotas.engine import right_sizing
from quotas.engine.back_test import Moment, Replay, Shortage
from quotas.engine.records import BUILT_IN, DEFAULT, ROOT, SYSTEM
from quotas.engine.right_sizing import Division, Keep, Mover, Steps, summed
from quotas.engine.start.holdings import limits_of
from quotas.engine.status import QuotaStatus
from quotas.engine.tree import tree_id
from quotas.scope import QuotaScope

WEEK = 7 * HOURS_A_DAY
NEEDED_HOURS = 150
"""How many different hours of the week must have been recorded. Ten working days do not say what a weekend needs."""
_MOST_REPLAYED = 200_000
"""Siblings times hours. Beyond this, a back-test takes only the latest weeks, and at least one."""

_Days = Mapping[int, QuotaDay]
_MESSAGES = {
    "proposed": "Siblings that leave their min idle give some of it to those that ask for more than theirs.",
    "nothing_wanted": "No sibling can use more min than it has, so nothing needs to move.",
    "nothing_idle": "Some siblings ask for more than their min, but none has min to spare.",
    "needed_at_peaks": "Some siblings ask for more than their min, but the others need theirs at their peaks.",
    "worse": "koordui tried moving idle min, but the siblings were then short for longer or by more.",
    "no_siblings": "Min can move only if at least two siblings have this resource in their max.",
    "runtime_off": "The scheduler has enableRuntimeQuota off, so it limits quotas by their max and divides nothing.",
}
OUTCOMES = (*_MESSAGES, "too_little_history")


class Short(Struct):
    hours: int
    amount: float
    """In core-hours, GiB-hours or card-hours."""


class SiblingRow(Struct):
    demand: DemandRow
    proposed_min: float
    before: Short | None
    after: Short | None
    note: str
    below_peak: bool = False


class Proposal(Struct):
    """`serializers.ProposalSerializer` explains the fields."""

    parent: str
    resource: str
    unit: str
    days: int
    keep: Keep
    resources: list[str]
    generated_until: datetime | None
    outcome: str
    message: str
    siblings: list[SiblingRow]
    replayed_hours: int = 0
    before: Short | None = None
    after: Short | None = None
    operations: list[dict[str, Any]] = []


def _hours_of_week(hours: Iterable[int]) -> int:
    return len({hour % WEEK for hour in hours})


def _covered(days: _Days) -> int:
    """In how many hours of the week the quota's demand was recorded."""
    if len({number % 7 for number, day in days.items() if None not in day.demand}) == 7:
        return WEEK
    return _hours_of_week(
        number * HOURS_A_DAY + index
        for number, day in days.items()
        for index, amount in enumerate(day.demand)
        if amount is not None
    )


class Family:
    """A parent and its children. Raises Http404 if the user may not see the parent."""

    def __init__(self, scope: QuotaScope, parent: str, resource: str, days: int) -> None:
        if parent == ROOT and not scope.whole:
            raise Http404(scope.no_such_quota)
        self.scope, self.name, self.days, self.config = scope, parent, days, scope.cluster.config
        self.parent = None if parent == ROOT else scope.quota(parent)
        rows = scope.quotas().filter(parent=parent).exclude(name__in=BUILT_IN).values_list("status", flat=True)
        tree = tree_id(self.parent.record, self.config) if self.parent else ""
        self.children = sorted((one for one in rows if tree_id(one.quota, self.config) == tree), key=_name)
        limited = {CARDS if key in GPU_ALIASES else key for status in self.children for key in status.quota.max}
        self.resources = by_importance(limited)
        self.resource = resource or next(iter(self.resources), "cpu")
        self._names = GPU_ALIASES if self.resource == CARDS else {self.resource} - GPU_ALIASES
        self.siblings = [status for status in self.children if not self._names.isdisjoint(status.quota.max)]
        self._keys = identity_keys(scope.cluster)
        lineage = [*self.parent.ancestors, parent] if self.parent else []
        self._path = quota_path(self._keys.get(name, name) for name in lineage) if lineage else TOP
        self._since = history.first_day(current_minute(), days)
        self._histories: dict[str, dict[str, _Days]] = {}

    def proposal(self, keep: Keep) -> Proposal:
        rows = [SiblingRow(row, row.min, None, None, "") for row in map(self._row, self.siblings)]
        generated_until = self.scope.cluster.generated_after(to_datetime(self._since * DAY))
        known = self.name, self.resource, unit_of(self.resource), self.days, keep, self.resources, generated_until
        if len(self.siblings) < 2 or not self.config.enable_runtime_quota:
            outcome = "no_siblings" if len(self.siblings) < 2 else "runtime_off"
            return Proposal(*known, outcome, _MESSAGES[outcome], rows)
        if (hours := min(sorted(self._coverage.values())[-2], _hours_of_week(self._hours))) < NEEDED_HOURS:
            message = (
                f"There is too little history. A proposal needs the demand of two siblings in {NEEDED_HOURS} of the "
                f"week's {WEEK} hours, and koordui has recorded {counted(hours, 'hour')} of the week so far."
            )
            return Proposal(*known, "too_little_history", message, rows)
        replay, movers = self._replay(), []
        for status, row in zip(self.siblings, rows, strict=True):
            if not (note := self._why_fixed(status)):
                movers.append(mover := self._mover(status))
                note = self._why_kept(mover, keep)
            row.note = note
        division = right_sizing.propose(replay, movers, self.steps, keep)
        shortages = dict(
            zip(map(_name, replay.siblings), zip(division.before, division.after, strict=True), strict=True)
        )
        by_name = {_name(mover.status): mover for mover in movers}
        for row in rows:
            name = row.demand.quota
            row.before, row.after = map(self._short, shortages[name]) if row.demand.recorded_hours else (None, None)
            if move := division.moves.get(name):
                proposed = by_name[name].min + move * self.steps.size
                row.proposed_min = in_units(proposed, self.resource)
                row.below_peak = move < 0 and proposed < by_name[name].peak
        totals = self._short(summed(division.before)), self._short(summed(division.after))
        outcome, operations = division.outcome, self._operations(division)
        return Proposal(*known, outcome, _MESSAGES[outcome], rows, len(replay.hours), *totals, operations)

    @cached_property
    def steps(self) -> Steps:
        quotas = [status.quota for status in self.siblings]
        if self.resource == CARDS:
            return right_sizing.card_steps(quotas, self.scope.gpu_offer)
        return right_sizing.resource_steps(self.resource, quotas)

    # History

    def _history(self, resource: str) -> dict[str, _Days]:
        """By the name of each child. At the top level, it has the built-in quotas too."""
        if resource not in self._histories:
            names = [*map(_name, self.children), *(() if self.parent else (DEFAULT, SYSTEM))]
            paths = {f"{self._path}{self._keys.get(name, name)}/": name for name in names}
            found = history.read(self.scope.cluster, resource, paths, self._since)
            self._histories[resource] = {name: found[path] for path, name in paths.items()}
        return self._histories[resource]

    @cached_property
    def _coverage(self) -> dict[str, int]:
        return {name: _covered(self._history(self.resource)[name]) for name in map(_name, self.siblings)}

    @cached_property
    def _summaries(self) -> dict[str, Summary]:
        found, grain = {}, grain_of(self.resource)
        for status in self.siblings:
            name, mins = _name(status), limits_of(status.quota.min)
            days = list(self._history(self.resource)[name].values())
            found[name] = records.summarize(f"/{name}/", mins.get(self.resource, 0) // grain, status.lends, days)
        return found

    def _row(self, status: QuotaStatus) -> DemandRow:
        return row_of(self._summaries[_name(status)], self.resource, self.name, status.quota.is_parent)

    @cached_property
    def _rooms(self) -> dict[str, dict[int, int]]:
        """What the siblings could share, by resource name and hour."""
        rooms = {}
        for key in sorted(self._names & {key for status in self.siblings for key in status.quota.max}):
            days = history.read(self.scope.cluster, key, [self._path], self._since)[self._path]
            rooms[key] = {
                number * HOURS_A_DAY + index: room * grain_of(key)
                for number, day in days.items()
                for index, room in day.room.items()
            }
        return {key: room for key, room in rooms.items() if room}

    @cached_property
    def _hours(self) -> list[int]:
        """A GPU name that was added later shortens the back-test, since its earlier demand is unknown."""
        return sorted(set.intersection(*map(set, self._rooms.values()))) if self._rooms else []

    def _replay(self) -> Replay:
        built_in = [] if self.parent else [status for name in (DEFAULT, SYSTEM) if (status := self.scope.status(name))]
        members = sorted([*self.children, *built_in], key=_name)
        hours = self._hours[-max(_MOST_REPLAYED // len(members) // WEEK, 1) * WEEK :]
        moments: dict[int, dict[str, Moment]] = {hour: {} for hour in hours}
        for key, room in self._rooms.items():
            grain, histories = grain_of(key), [self._history(key)[_name(status)] for status in members]
            for hour in hours:
                number, index = divmod(hour, HOURS_A_DAY)
                days = [days.get(number) for days in histories]
                demand = [None if not day or (amount := day.demand[index]) is None else amount * grain for day in days]
                stuck = [day.stuck.get(index, 0) * grain if day else 0 for day in days]
                moments[hour][key] = Moment(room[hour], demand, stuck)
        parent = self.parent.status if self.parent else None
        return Replay(self.config, parent, members, list(moments.values()), self.resource == CARDS)

    # Whose min may move

    @cached_property
    def _on_loan(self) -> set[str]:
        lent = LentObject.objects.filter(change__cluster=self.scope.cluster, kind=KIND)
        return set(lent.values_list("name", flat=True))

    @cached_property
    def _scheduled(self) -> set[str]:
        """A schedule adds to a min or takes from it, so its windows could fail under another one."""
        schedules = Schedule.objects.filter(cluster=self.scope.cluster, state=Schedule.State.ACTIVE)
        return {
            edit.name
            for operations in schedules.values_list("operations", flat=True)
            for edit in operations
            if edit.kind == KIND and edit.before and edit.after
            for key in self._names
            if edit.before.get("min", {}).get(key) != edit.after.get("min", {}).get(key)
        }

    @cached_property
    def _with_changing_children(self) -> set[str]:
        """Their min may have the room that a child needs when its loan ends or its window opens."""
        changing = self.scope.quotas().filter(name__in=self._on_loan | self._scheduled)
        return set(changing.values_list("parent", flat=True))

    @cached_property
    def _children_mins(self) -> dict[str, Resources]:
        """By sibling."""
        found: dict[str, Resources] = defaultdict(dict)
        children = self.scope.quotas().filter(parent=self.name).values("name")
        for parent, status in self.scope.quotas().filter(parent__in=children).values_list("parent", "status"):
            add_to(found[parent], status.quota.min)
        return found

    def _why_fixed(self, status: QuotaStatus) -> str:
        name, quota = _name(status), status.quota
        if self._coverage[name] < NEEDED_HOURS:
            return "It has too little history, so its min stays."
        if name in self._on_loan:
            return "It is part of a running loan, so its min stays."
        if name in self._scheduled:
            return "A schedule changes its min, so the proposal leaves it alone."
        if name in self._with_changing_children:
            return "A loan or a schedule changes one of its children, so its min stays."
        if self.steps.min_of(quota) is None:
            if not self.steps.keys:
                return "None of the siblings has a min in cards."
            return f"Its limits do not have the same amount under {', '.join(self.steps.keys)}, so its min stays."
        if self.steps.between(quota.min, quota.max) < 0:
            return "Its min is above its max, so correct that first."
        return ""

    def _mover(self, status: QuotaStatus) -> Mover:
        name, grain = _name(status), grain_of(self.resource)
        summary = self._summaries[name]
        figures = summary.typical, summary.busy, summary.totals.peak, summary.totals.non_preemptible_peak
        typical, busy, peak, non_preemptible = (figure * grain for figure in figures)
        minimum = self.steps.min_of(status.quota) or 0
        return Mover(status, minimum, typical, busy, peak, non_preemptible, self._children_mins[name])

    def _why_kept(self, mover: Mover, keep: Keep) -> str:
        """Why the mover gives or gets less than its demand suggests."""
        steps, status = self.steps, mover.status
        if mover.wanted(steps, mover.aim) < mover.wanted(steps, mover.busy):
            return "It does not lend, so it receives min only up to its typical demand."
        if mover.busy > mover.min and mover.wanted(steps, mover.busy) * steps.size < mover.busy - mover.min:
            return "Its busy demand is above its max, which no min can change."
        spare = mover.spare(steps, mover.busy)
        if keep == "peak" and mover.spare(steps, mover.peak) < spare:
            return "It gives none of the min that it needs at its peak."
        if spare >= (mover.min - max(mover.busy, steps.size)) // steps.size:
            return ""
        if spare >= steps.between(mover.children_min, status.quota.min):
            return "It keeps the sum of its children's mins. Lower those to free more."
        if spare >= steps.between(status.used, status.quota.min):
            return "It keeps what its pods hold now."
        return "It keeps enough for its non-preemptible pods, which cannot borrow."

    # The result

    def _short(self, shortage: Shortage) -> Short:
        return Short(shortage.hours, in_units(shortage.amount, self.resource))

    def _operations(self, division: Division) -> list[dict[str, Any]]:
        """Each has the quota's revision, so that a proposal which is out of date cannot change the sum."""
        return [
            {
                "kind": KIND,
                "action": "update",
                "name": quota.name,
                "revision": HANDLERS[KIND].revision(to_document(quota.spec)),
                "fields": {"min": {key: format_quantity(amount, key) for key, amount in mins.items()}},
            }
            for quota in (status.quota for status in self.siblings)
            if (mins := division.mins.get(quota.name))
        ]


def _name(status: QuotaStatus) -> str:
    return status.quota.name
