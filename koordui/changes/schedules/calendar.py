"""What is coming in a cluster, as far as one user may see it, and which of those things collide."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import combinations, takewhile
from operator import attrgetter
from typing import NamedTuple

from django.db.models import Q
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import HANDLERS, group_by_handler, is_reversible, locks_of
from koordui.changes.models import Change, Schedule
from koordui.changes.operations import Locks, Operation
from koordui.changes.permissions import visible_changes, visible_schedules
from koordui.changes.schedules.operations import Documents, fields_of, moved_to, present_and_permanent
from koordui.changes.schedules.summary import sizes_of
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.core.problems import MAX_PROBLEMS, Problem
from koordui.core.weekly import Window
from koordui.core.wording import listed
from koordui.web.templatetags.common_tags import utc_time

NEVER = datetime.max.replace(tzinfo=UTC)
HORIZON = timedelta(weeks=5)
"""Weekly windows are compared for this long, which includes the weeks in which only some zones have summer time."""


@dataclass(eq=False)
class Plan:
    """A schedule, a change that starts later, or a running loan."""

    source: Schedule | Change
    operations: list[Operation]
    start: datetime
    end: datetime = NEVER

    def __str__(self) -> str:
        return str(self.source) if self.source.pk else f"this {'schedule' if self.schedule else 'change'}"

    @property
    def schedule(self) -> Schedule | None:
        return self.source if isinstance(self.source, Schedule) else None

    @property
    def is_running(self) -> bool:
        """Whether it is in effect already, or is about to be."""
        return isinstance(self.source, Change) and (self.source.is_open_loan or not self.source.starts_at)

    @property
    def schedule_id(self) -> int | None:
        return self.source.schedule_id if isinstance(self.source, Change) else self.source.pk

    @property
    def change_id(self) -> int | None:
        return None if self.schedule else self.source.pk

    @property
    def is_proposed(self) -> bool:
        return self.source.state == Change.State.PROPOSED

    @property
    def names(self) -> list[str]:
        return [operation.name for operation in self.operations[:20]]

    @property
    def undo(self) -> list[Operation]:
        return [operation.inverse for operation in self.operations]

    @cached_property
    def by_key(self) -> dict[tuple[str, str], Operation]:
        return {operation.key: operation for operation in self.operations}

    @cached_property
    def locks(self) -> Locks:
        return locks_of(self.operations)

    @cached_property
    def _coming(self) -> list[Window]:
        """The windows that most comparisons need. Another plan usually starts less than a horizon later."""
        return self._windows(self.start, self.start + 2 * HORIZON)

    def windows(self, after: datetime, until: datetime) -> list[Window]:
        """The times at which it is in effect, between these two."""
        after = max(after, self.start)
        if until > self.start + 2 * HORIZON:
            return self._windows(after, until)
        first = bisect_right(self._coming, after, key=attrgetter("end"))
        inside = takewhile(lambda window: window.start < until, self._coming[first:])
        return [Window(max(start, after), end) for start, end in inside if after < until]

    def _windows(self, after: datetime, until: datetime) -> list[Window]:
        every = self.schedule.windows(after) if self.schedule else [Window(after, self.end)] * (after < self.end)
        return list(takewhile(lambda window: window.start < until, every))

    def is_in_effect(self, time: datetime) -> bool:
        return bool(self.windows(time, time + timedelta(seconds=1)))


class Entry(NamedTuple):
    """One line of the calendar."""

    time: datetime
    kind: str
    """``window``, ``start`` or ``loan_end``."""
    ends_at: datetime | None
    plan: Plan


class Collision(NamedTuple):
    time: datetime
    plans: Sequence[Plan]
    problem: Problem

    def recurs_in(self, window: Window) -> bool:
        """Whether all its plans are in effect at some time in this window."""
        starts = (part.start for plan in self.plans for part in plan.windows(*window))
        return any(all(plan.is_in_effect(time) for plan in self.plans) for time in starts)


def plans(access: Access, cluster: Cluster) -> list[Plan]:
    """It includes what still waits for approval, so that the approver sees what that would collide with."""
    now, states = timezone.now(), (Change.State.SCHEDULED, Change.State.PROPOSED)
    waiting = Q(state__in=states, starts_at__isnull=False) & (Q(expires_at=None) | Q(expires_at__gt=now))
    changes = visible_changes(access, cluster).filter(waiting | Q(loan=Change.Loan.RUNNING)).prefetch_related("lent")
    found = [
        Plan(change, [undo.inverse for undo in change.undo_operations()], now, change.expires_at or NEVER)
        if change.is_open_loan
        else Plan(change, change.operations, max(change.starts_at or now, now), change.expires_at or NEVER)
        for change in changes.order_by("pk")
    ]
    schedules = visible_schedules(access, cluster).filter(state__in=(Schedule.State.ACTIVE, Schedule.State.PROPOSED))
    return found + [Plan(one, one.operations, max(one.next_start or now, now)) for one in schedules.order_by("pk")]


def entries(found: Iterable[Plan], until: datetime) -> list[Entry]:
    lines = []
    for plan in found:
        if plan.schedule:
            lines += [Entry(start, "window", end, plan) for start, end in plan.windows(plan.start, until)]
        elif plan.is_running:
            lines.append(Entry(plan.end, "loan_end", None, plan))
        else:
            lines.append(Entry(plan.start, "start", None if plan.end == NEVER else plan.end, plan))
            lines.append(Entry(plan.end, "loan_end", None, plan))
    return sorted((line for line in lines if line.time < until), key=lambda line: (line.time, line.kind != "loan_end"))


def collisions(access: Access, cluster: Cluster, found: list[Plan], only: Plan | None = None) -> list[Collision]:
    """The first time of each collision, the earliest first. With `only`, just those that this plan is part of."""
    if only:
        found = [plan for plan in found if not only.locks.keys().isdisjoint(plan.locks)]
    if len(found) < 2 or all(plan.is_running for plan in found):
        return []
    every = [*_same_fields(found, only), *_joint_errors(access, cluster, found)]
    return sorted((one for one in every if not only or only in one.plans), key=lambda one: one.time)[:MAX_PROBLEMS]


def collision_warnings(access: Access, cluster: Cluster, new: Plan, replaces: object = None) -> list[Problem]:
    """What a change or a schedule would collide with. `replaces` is the stored row that it stands for, if any."""
    if not is_reversible(new.operations) or (new.is_running and not _has_plans(cluster)):
        return []
    others = [plan for plan in plans(access, cluster) if replaces is None or not _belongs_to(plan, replaces)]
    return [collision.problem for collision in collisions(access, cluster, [*others, new], new)]


def _has_plans(cluster: Cluster) -> bool:
    waiting = Change.objects.filter(cluster=cluster, state__in=(Change.State.SCHEDULED, Change.State.PROPOSED))
    return Schedule.objects.filter(cluster=cluster).exists() or waiting.exclude(starts_at=None).exists()


def _belongs_to(plan: Plan, row: object) -> bool:
    source = plan.source
    return source == row or (isinstance(source, Change) and isinstance(row, Schedule) and source.schedule_id == row.pk)


def _same_fields(found: list[Plan], only: Plan | None) -> Iterator[Collision]:
    for key, sharing in grouped((key, plan) for plan in found for key in plan.by_key).items():
        fields = {plan: fields_of(plan.by_key[key]) for plan in sharing} if len(sharing) > 1 else {}
        for pair in combinations(fields, 2):
            left, right = pair
            if (only and only not in pair) or (left.is_running and right.is_running) or _belongs_to(left, right.source):
                continue
            if (shared := fields[left] & fields[right]) and (time := _first_overlap(left, right)):
                both = f"{left} and {right} both change {listed(shared)} of {key[1]} at {utc_time(time)}"
                message = f"{both[0].upper()}{both[1:]}. {_consequence(key, shared, left, right)}"
                yield Collision(time, pair, Problem("collision", key[1], min(shared), message))


def _first_overlap(left: Plan, right: Plan) -> datetime | None:
    since = max(left.start, right.start)
    starts = (window.start for plan in (left, right) for window in plan.windows(since, since + HORIZON))
    return next((time for time in sorted(starts) if left.is_in_effect(time) and right.is_in_effect(time)), None)


def _consequence(key: tuple[str, str], fields: set[str], *pair: Plan) -> str:
    first, second = sorted(pair, key=lambda plan: plan.start)
    if weekly := next((plan for plan in pair if plan.schedule), None):
        if any(not plan.schedule and plan.end == NEVER for plan in pair):
            if fields <= sizes_of(weekly.by_key[key]).keys():
                return "Later windows will count from the new permanent value."
            return "Later windows will fail as conflicts, unless both set the same value."
        return "They do not add up. A window waits for the other loan to end, unless it goes further than that loan."
    if first.end == NEVER:
        return f"Unless they set the same value, {second} will end as a conflict."
    return f"The value of {second} will replace the lent one."


def _joint_errors(access: Access, cluster: Cluster, found: list[Plan]) -> Iterator[Collision]:
    """Checks each set of plans that share a lock and are in effect together."""
    together: dict[tuple[Plan, ...], datetime] = {}
    by_lock = grouped((lock, plan) for plan in found for lock in plan.locks)
    for related in dict.fromkeys(tuple(group) for group in by_lock.values() if len(group) > 1):
        for time in _start_times(related):
            active = tuple(plan for plan in related if plan.is_in_effect(time))
            if len(active) > 1 and not all(plan.is_running for plan in active):
                together[active] = min(time, together.get(active, time))
    if not together:
        return
    involved = {plan for active in together for plan in active}
    # A loan that has ended by then must not count, so all lent objects start from their permanent documents.
    operations = [op for plan in found if plan in involved or plan.is_running for op in plan.operations]
    _, permanent = present_and_permanent(cluster, operations)
    reported = set()
    for handler in group_by_handler(operations):
        own = {key: document for key, document in permanent.items() if key[0] == handler.kind}
        check = handler.joint_check(cluster, {name: document for (_, name), document in own.items()})
        for active, time in sorted(together.items(), key=lambda item: item[1]):
            for problem in check({name: doc for (_, name), doc in _combined(active, own).items()}):
                names = {(handler.kind, name) for name in (problem.object, *problem.mentions)}
                parties = tuple(plan for plan in active if not names.isdisjoint(plan.by_key))
                seen = access.has(Role.VIEWER, cluster) or handler.visible_names(access, cluster, [problem.object])
                if seen and len(parties) > 1 and (key := (parties, problem.object, problem.field)) not in reported:
                    reported.add(key)
                    message = f"{listed(map(str, parties))} are in effect together at {utc_time(time)}."
                    message = f"{message[0].upper()}{message[1:]} {problem.message} The later one will not start."
                    yield Collision(time, parties, Problem("collision", problem.object, problem.field, message))


def _start_times(related: Sequence[Plan]) -> list[datetime]:
    """When any of these plans or their windows starts, within a horizon of the start of one that is not running yet."""
    times, covered = set[datetime](), min(plan.start for plan in related)
    for start in sorted(plan.start for plan in related if not plan.is_running):
        since, covered = max(start, covered), start + HORIZON
        times.update(window.start for plan in related for window in plan.windows(since, covered))
    return sorted(times)


def _combined(active: Iterable[Plan], permanent: Documents) -> Documents:
    """The documents that these plans leave. Permanent edits go first, because windows count from them."""
    bases: Documents = {}
    documents: Documents = {}
    for plan in sorted(active, key=lambda plan: (bool(plan.schedule), plan.end != NEVER, plan.start)):
        for operation in (operation for operation in plan.operations if operation.key in permanent):
            key = operation.key
            base = bases.get(key, permanent[key])
            moved = moved_to(operation, base) if plan.schedule else operation
            documents[key] = HANDLERS[operation.kind].rebase(moved, documents.get(key, base))[0].after
            if not plan.schedule and plan.end == NEVER:
                bases[key] = documents[key]
    return documents
