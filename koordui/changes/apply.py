"""Workers apply queued changes to the cluster. Changes run at the same time unless their locks conflict.

Everything here is safe to run again after a crash at any point. Each step is recorded before it is sent, and the live
object is read before anything is written. A *batch* of steps is recorded together. Within it, each *group* of steps
that do not depend on each other is sent at once.
"""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from celery import shared_task
from django.db import Error, transaction
from django.db.models import QuerySet
from django.utils import timezone
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import journal
from koordui.changes.concurrency import write_until_failure
from koordui.changes.handlers import HANDLERS, Handler, check_write, group_by_handler, is_reversible, locks_of
from koordui.changes.loan_checks import limiting_loan
from koordui.changes.models import Change, Step
from koordui.changes.moves import moved_problem
from koordui.changes.operations import (
    Document,
    Locks,
    Operation,
    add_locks,
    conflict_problem,
    locks_conflict,
    merge_locks,
)
from koordui.cluster import workqueue
from koordui.cluster.client import LiveObject, api_for
from koordui.cluster.connection import ApiError
from koordui.cluster.leases import HeldLease, LeaseLost, lease
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.cluster.thread_limits import apply_thread_limit
from koordui.core.grouping import grouped
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem
from koordui.web.templatetags.common_tags import utc_time

log = logging.getLogger(__name__)

EXPIRY = timedelta(minutes=10)
"""A change that makes no progress for this long fails, so that an old database cannot write to the cluster."""
RETRY_SECONDS = (0.1, 0.4, 1)
"""The pauses between attempts at a step. A webhook replica can refuse a valid step until it sees the previous one."""
OBSERVE_SECONDS = 5
"""How long to wait for the watcher to see a write."""


@shared_task
def apply_pending(cluster_id: int) -> None:
    """Applies the changes that are not blocked. Several of these tasks can run at once, and share the work."""
    with apply_thread_limit(cluster_id) as granted:
        if granted:
            _apply_all(cluster_id, retrying=False)


@shared_task
def retry_waiting(cluster_id: int) -> None:
    """Retries the changes that the cluster did not answer. They share one thread, and leave the others to new ones."""
    with lease(f"retry/{cluster_id}") as own_lease:
        if own_lease and _apply_all(cluster_id, retrying=True):
            wake(apply_pending, cluster_id)


def _apply_all(cluster_id: int, retrying: bool) -> bool:
    """Returns whether a change ended."""
    tried, ended = set[int](), False
    while ready := [number for number in _unblocked(cluster_id, retrying) if number not in tried]:
        with lease(f"change/{ready[0]}") as own_lease:
            if own_lease and (change := _claim(cluster_id, ready[0])):
                if ended and ready[1:]:
                    wake(apply_pending, cluster_id)
                if _Applier(change, own_lease).run():
                    tried, ended = set(), True
        tried.add(ready[0])
    return ended


def _unblocked(cluster_id: int, retrying: bool) -> Iterator[int]:
    in_progress = Change.objects.in_progress().filter(cluster=cluster_id).defer("operations", "harms")
    earlier: Locks = {}
    # "applying" sorts before "queued".
    for change in in_progress.order_by("state", "progressed", "pk"):
        must_end = change.cancelled_by or _is_expired(change)
        if must_end or (retrying == bool(change.problems) and not locks_conflict(earlier, change.locks)):
            yield change.pk
        add_locks(earlier, change.locks)


def _claim(cluster_id: int, number: int) -> Change | None:
    """Marks the change as applying, unless it has ended or a conflicting change was claimed first."""
    with transaction.atomic():
        cluster = Cluster.objects.select_for_update(no_key=True).get(pk=cluster_id)
        change = Change.objects.in_progress().select_for_update().filter(pk=number).first()
        if change and change.state == Change.State.QUEUED and not _is_expired(change):
            applying = Change.objects.filter(cluster=cluster, state=Change.State.APPLYING)
            if locks_conflict(change.locks, merge_locks(applying.values_list("locks", flat=True))):
                return None
        if change:
            change.cluster, change.state = cluster, Change.State.APPLYING
            change.save(update_fields=["state"])
        return change


class _Stop(Exception):
    """Ends the change in this state."""

    def __init__(self, state: Change.State, *problems: Problem) -> None:
        self.state, self.problems = state, list(problems)


@contextmanager
def _stopping_if_invalid() -> Iterator[None]:
    try:
        yield
    except Invalid as invalid:
        refused = invalid.problems[0].code == "refused"
        raise _Stop(Change.State.FAILED if refused else Change.State.CONFLICT, *invalid.problems) from invalid


class _Request(NamedTuple):
    step: Step
    live: LiveObject[Any] | None
    """The step's object before it is sent."""


class _Applier:
    """Applies one change: plans its steps, sends each, and records the result."""

    def __init__(self, change: Change, own_lease: HeldLease) -> None:
        self.change, self.cluster, self.lease, self.api = change, change.cluster, own_lease, api_for(change.cluster)
        self._interrupted = False
        """Whether the steps are those of an earlier attempt, and have not been checked since."""
        self._planned_from: dict[tuple[str, str], LiveObject[Any] | None] = {}
        """By kind and name, the objects that were read for the plan, until a step uses them."""
        self._groups: dict[Step, int] = {}
        """The number of each step's group."""

    def run(self) -> bool:
        """Returns whether the change ended. If it did not, the cluster is unreachable, and a sweep will retry it."""
        try:
            if moved := moved_problem(self.change):
                raise _Stop(Change.State.CONFLICT, moved)
            if self.change.steps.exists():
                self._check_role(self.change.operations)
                self._interrupted = True
            else:
                self._check_may_continue()
                self._plan()
            for kind, steps in groupby(self.change.steps.exclude(state=Step.State.DONE), lambda step: step.kind):
                self._send_all(HANDLERS[kind], list(steps))
            stop = _Stop(Change.State.APPLIED)
        except _Stop as stopped:
            stop = stopped
        except ApiError as error:
            if error.transient and self._retry_later(error):
                return False
            problem = _cluster_problem("expired" if error.transient else "refused", error.explained)
            stop = self._cancelled() or _Stop(Change.State.FAILED, problem)
        except (Error, LeaseLost):
            raise
        except Exception:
            log.exception("Change %s cannot be applied", self.change.pk)
            stop = _failure("internal", "koordui had an internal error. Its log has the details.")
        self._finish(stop)
        return True

    def _plan(self) -> None:
        """Rebases the operations on the live objects, validates them again, and stores the steps."""
        mirror_current = is_mirror_current(self.cluster)
        operations, steps = [], []
        for handler, group in group_by_handler(self.change.operations).items():
            outstanding = []
            for operation, live in zip(group, handler.fetch_all(self.api, self.cluster, group), strict=True):
                if handler.max_batch > 1 and operation.after:
                    self._planned_from[operation.key] = live
                rebased = _rebase(handler, operation, live)
                # If two people create the same object, the second must hear that it exists.
                if self.change.author_id and operation.before is None and handler.same(rebased.before, operation.after):
                    raise _Stop(Change.State.CONFLICT, conflict_problem(operation))
                # An operation that the cluster already has stays in the change as it was requested.
                is_needed = _is_needed(handler, operation, rebased, live)
                outstanding += [rebased] if is_needed else []
                operations.append(self._as_recorded(handler, operation, rebased) if is_needed else operation)
            with _stopping_if_invalid():
                steps += handler.plan(self.api, self.cluster, outstanding, mirror_current) if outstanding else []
        loan_fields = self._loan_fields(self._check_role(operations), operations)
        with transaction.atomic():
            self._save_progress(operations=operations, **loan_fields)
            Step.objects.bulk_create(
                Step(change=self.change, kind=step.kind, name=step.name, operation=step) for step in steps
            )

    def _as_recorded(self, handler: Handler[Any], requested: Operation, rebased: Operation) -> Operation:
        """A permanent change that started later also records the fields to which a loan had given its values."""
        if self.change.starts_at and not self.change.expires_at and requested.verb == "update":
            return replace(rebased, before=handler.rebase(requested.inverse, rebased.after)[0].after)
        return rebased

    def _send_all(self, handler: Handler[Any], steps: list[Step]) -> None:
        # Whatever stops the change now, it must tell which steps of an interrupted batch were written.
        self._read(handler, [step for step in steps if step.state == Step.State.SENT])
        steps, streak = [step for step in steps if step.state != Step.State.DONE], 0
        sizes = handler.group_sizes(self.cluster, [step.operation for step in steps])
        numbers = (number for number, size in enumerate(sizes) for _ in range(size))
        self._groups = dict(zip(steps, numbers, strict=True))
        while steps:
            # Batches start slowly, so that a small change, or one that the cluster refuses, goes step by step.
            batch = _until_repeated(steps[: min(max(streak // 2, 1), handler.max_batch)])
            streak = streak + len(batch) if self._send(handler, batch) else 0
            steps[: len(batch)] = left = [step for step in batch if step.state != Step.State.DONE]
            if left:
                # Steps that a slow cluster leaves no time for would be read and recorded in vain, again and again.
                streak = min(streak, 2 * (len(batch) - len(left)))

    def _send(self, handler: Handler[Any], steps: list[Step]) -> bool:
        """Sends a batch, and tries again those that fail. Returns whether none did. Some may be left for later."""
        for attempt, pause in enumerate((*RETRY_SECONDS, None)):
            started = time.monotonic()
            requests = self._read(handler, steps)
            if not (errors := self._write(handler, requests) if requests else {}):
                return attempt == 0
            asked_to_wait = max(error.retry_after for error in errors.values())
            transient = next((error for error in errors.values() if error.transient), None)
            if transient and (pause is None or max(asked_to_wait, time.monotonic() - started) > OBSERVE_SECONDS):
                raise transient
            time.sleep(max(pause or 0, asked_to_wait))
            steps = list(errors)
        refusals = (
            _cluster_problem("refused", f"The cluster refused to {step}: {error.explained}", step.name)
            for step, error in errors.items()
        )
        raise _Stop(Change.State.FAILED, *refusals)

    def _read(self, handler: Handler[Any], steps: list[Step]) -> list[_Request]:
        """Rebases the steps on their objects. Those that the cluster already has are done, and the rest returned."""
        needed, done, conflicts = [], [], []
        for request in self._with_objects(handler, steps):
            planned = request.step.operation
            try:
                rebased = _rebase(handler, planned, request.live)
            except _Stop as conflict:
                conflicts.append(conflict)
                continue
            if _is_needed(handler, planned, rebased, request.live):
                request.step.operation = rebased
                needed.append(request)
            else:
                done.append(request)
        self._mark_done(handler, done)
        if conflicts:
            raise conflicts[0]
        return needed

    def _with_objects(self, handler: Handler[Any], steps: list[Step]) -> list[_Request]:
        """An object that was read for the plan may be out of date. Its step then fails, and is tried again."""
        objects = {}
        for step in steps:
            if step.operation.key in self._planned_from:
                live = self._planned_from.pop(step.operation.key)
                if step.operation.after and step.operation.before == _document(handler, live, step.name):
                    objects[step] = live
        unread = [step for step in steps if step not in objects]
        fetched = handler.fetch_all(self.api, self.cluster, [step.operation for step in unread])
        objects.update(zip(unread, fetched, strict=True))
        return [_Request(step, objects[step]) for step in steps]

    def _write(self, handler: Handler[Any], requests: list[_Request]) -> dict[Step, ApiError]:
        """Records the steps, sends them, and records what became of each. Returns the errors."""
        self._check_may_continue()
        self._check_remaining()
        earlier = {step: step.state for step, _ in requests}
        self._save_states(dict.fromkeys(earlier, Step.State.SENT))
        outcomes = write_until_failure(
            lambda request: handler.send(self.api, self.cluster, request.step.operation, request.live),
            grouped((self._groups[request.step], request) for request in requests).values(),
        )
        done, not_written, errors, crash = [], {}, {}, None
        for request, outcome in zip(requests, outcomes, strict=True):
            step = request.step
            if outcome is None:
                not_written[step] = earlier[step]
            elif outcome.error is None:
                step.operation = replace(step.operation, after=_document(handler, outcome.result, step.name))
                done.append(request)
            elif isinstance(outcome.error, ApiError):
                errors[step] = outcome.error
                not_written |= {} if outcome.error.transient else {step: Step.State.REFUSED}
            else:
                crash = outcome.error
        self._mark_done(handler, done)
        self._save_states(not_written)
        if crash:
            raise crash
        return errors

    def _finish(self, stop: _Stop) -> None:
        steps = self.change.steps
        state, problems = stop.state, stop.problems
        if state == Change.State.APPLIED and not steps.exists():
            message = "Another edit had already set these values, so nothing was written."
            problems = [Problem("unchanged", "", "", message)]
        if state != Change.State.APPLIED:
            if steps.filter(state=Step.State.DONE).exists():
                state = Change.State.PARTIAL
            if unsure := list(steps.filter(state=Step.State.SENT)):
                problems.append(_unconfirmed_problem(unsure))
        self.change.observed = self._wait_until_observed()
        with transaction.atomic():
            self.lease.renew()
            journal.finish(self.change, state, problems)

    def _wait_until_observed(self) -> bool:
        """Waits for the watcher to see the writes, and reconciles, so that the author's next read shows the result."""
        awaiting_watch = self.change.steps.filter(state=Step.State.DONE, awaiting_watch=True)
        deadline, handlers = time.monotonic() + OBSERVE_SECONDS, group_by_handler(self.change.operations)
        while awaiting_watch.exists():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
            for handler in handlers:
                steps = awaiting_watch.filter(kind=handler.kind)
                if names := handler.mirrored_steps(self.cluster, steps.values_list("operation", flat=True)):
                    steps.filter(name__in=names).update(awaiting_watch=False)
        try:
            return all(workqueue.catch_up(self.cluster, handler.topic, OBSERVE_SECONDS) for handler in handlers)
        except Exception:
            log.exception("The effect of change %s cannot be computed", self.change.pk)
            return False

    # Checks

    def _cancelled(self) -> _Stop | None:
        self.change.cancelled_by = self._row.values_list("cancelled_by", flat=True).get()
        return _Stop(Change.State.CANCELLED, cancelled_problem(self.change)) if self.change.cancelled_by else None

    def _check_may_continue(self) -> None:
        if cancelled := self._cancelled():
            raise cancelled
        if _is_expired(self.change):
            raise _failure("expired", f"The change made no progress for {EXPIRY.seconds // 60} minutes, so it failed.")
        if self.change.starts_at and self.change.expires_at and self.change.expires_at <= timezone.now():
            raise _Stop(Change.State.FAILED, missed_problem(self.change))
        if self.cluster.frozen:
            raise _failure("frozen", f"Cluster {self.cluster.name} was frozen before the change was made.")

    def _check_remaining(self) -> None:
        if self._interrupted:
            self._interrupted = False
            for handler, steps in group_by_handler([step.operation for step in self.change.steps.all()]).items():
                with _stopping_if_invalid():
                    handler.check_remaining(self.api, self.cluster, steps)

    def _check_role(self, operations: list[Operation]) -> Access | None:
        """The author or approver must still have the role. Once a step is done, only their account can be checked."""
        change = self.change
        if change.source not in (Change.Source.CONSOLE, Change.Source.API, Change.Source.SCHEDULE):
            return None
        user = change.approver if change.decided_by else change.author
        if user and user.is_active:
            access, begun = Access(user), change.steps.filter(state=Step.State.DONE).exists()
            if begun or not check_write(access, self.cluster, operations, Role.EDITOR):
                return access
        who = change.decided_by or change.actor
        raise _failure("permission_denied", f"{who} may no longer make this change, so it was not completed.")

    def _loan_fields(self, access: Access | None, operations: list[Operation]) -> dict[str, object]:
        """The change may depend on a loan that was still being applied when the change was previewed."""
        change = self.change
        if not access or change.ends_with_id or any(operation.ends_loan for operation in operations):
            return {}
        loan = limiting_loan(access, change, operations) if is_reversible(operations) else None
        if not (loan and loan.expires_at) or (change.expires_at and change.expires_at <= loan.expires_at):
            return {}
        return {"expires_at": loan.expires_at, "ends_with_id": loan.pk}

    # Recording progress

    @property
    def _row(self) -> QuerySet[Change]:
        return Change.objects.filter(pk=self.change.pk)

    def _retry_later(self, error: ApiError) -> bool:
        """Leaves the change for another attempt, unless it must end. With no steps yet, it goes back into the queue."""
        if _is_expired(self.change) or self._cancelled():
            return False
        state = Change.State.APPLYING if self.change.steps.exists() else Change.State.QUEUED
        with transaction.atomic():
            self.lease.renew()
            self._row.update(state=state, problems=[_cluster_problem("waiting", str(error))])
        return True

    def _save_states(self, states: Mapping[Step, str]) -> None:
        for step, state in states.items():
            step.state = state
            # A repair leaves the document unchanged, so the watcher will see no edit.
            step.awaiting_watch = state == Step.State.SENT and step.operation.before != step.operation.after
        if states:
            with transaction.atomic():
                self.lease.renew()
                _save_steps(states, ["state", "awaiting_watch", "operation"])

    def _mark_done(self, handler: Handler[Any], requests: list[_Request]) -> None:
        if not requests:
            return
        with transaction.atomic():
            self._save_progress()
            for step, live in requests:
                if step.state == Step.State.SENT:
                    handler.record_step(self.cluster, self.change.pk, step.operation, live)
                step.state = Step.State.DONE
            _save_steps((step for step, _ in requests), ["state", "operation"])

    def _save_progress(self, **fields: object) -> None:
        self.lease.renew()
        # An expired change may find that a step was applied long ago. That must not allow it to send the next one.
        fields |= {"progressed": self.change.progressed if _is_expired(self.change) else timezone.now(), "problems": []}
        self._row.update(**fields)
        vars(self.change).update(fields)


def _save_steps(steps: Iterable[Step], fields: list[str]) -> None:
    """Updates stored steps. It locks them in the order of their ids, as the watcher does, to avoid a deadlock."""
    ordered = sorted(steps, key=lambda step: step.pk)
    Step.objects.bulk_create(ordered, update_conflicts=True, unique_fields=["id"], update_fields=fields)


def _until_repeated(steps: list[Step]) -> list[Step]:
    """A batch has one step for each object, so that reading the object tells whether that step was written."""
    first: dict[str, Step] = {}
    return list(takewhile(lambda step: first.setdefault(step.name, step) is step, steps))


def _is_expired(change: Change) -> bool:
    return timezone.now() - change.progressed > EXPIRY


def _failure(code: str, message: str) -> _Stop:
    return _Stop(Change.State.FAILED, Problem(code, "", "", message))


def _unconfirmed_problem(steps: list[Step]) -> Problem:
    if len(steps) == 1:
        message = f"The cluster did not confirm the request to {steps[0]}. Check whether it was applied."
    else:
        message = (
            f"The cluster did not confirm {len(steps)} requests, from the one to {steps[0]} to the one to {steps[-1]}. "
            "Check whether the steps marked Sent were applied."
        )
    return Problem("unconfirmed", steps[0].name, "", message)


def _cluster_problem(code: str, message: str, name: str = "") -> Problem:
    """A problem that quotes the API server. Such text can name anything, so it is hidden from roles on a subtree."""
    return Problem(code, name, "", message, (WHOLE_CLUSTER,))


def _document(handler: Handler[Any], live: LiveObject[Any] | None, name: str) -> Document:
    return handler.documents(live.record).get(name) if live else None


def _rebase(handler: Handler[Any], operation: Operation, live: LiveObject[Any] | None) -> Operation:
    rebased, conflict = handler.rebase_or_conflict(operation, _document(handler, live, operation.name))
    if conflict:
        raise _Stop(Change.State.CONFLICT, conflict)
    return replace(rebased, exact=False)


def _is_needed(handler: Handler[Any], requested: Operation, rebased: Operation, live: LiveObject[Any] | None) -> bool:
    """Whether the cluster still lacks some of an operation. One that edits nothing is there to repair the object."""
    repairs = requested.before == requested.after and live and handler.is_damaged(live.record)
    return bool(repairs) or not handler.same(rebased.before, rebased.after)


def cancelled_problem(change: Change) -> Problem:
    return Problem("cancelled", "", "", f"{change.cancelled_by} cancelled the change.")


def missed_problem(change: Change) -> Problem:
    assert change.starts_at and change.expires_at
    window = f"{utc_time(change.starts_at)} to {utc_time(change.expires_at)}"
    return Problem("missed", "", "", f"The window from {window} was missed. koordui never starts one after its end.")


def is_locked(cluster_id: int, operations: Iterable[Operation]) -> bool:
    """Whether these operations would have to wait for a change that is in progress."""
    in_progress = Change.objects.in_progress().filter(cluster=cluster_id)
    return locks_conflict(locks_of(operations), merge_locks(in_progress.values_list("locks", flat=True)))


def is_mirror_current(cluster: Cluster) -> bool:
    """Whether the mirror has the writes of every change that has ended."""
    recent = Step.objects.unobserved().filter(change__cluster=cluster, change__progressed__gt=timezone.now() - EXPIRY)
    return cluster.mirror_fresh and not recent.exists()


def mirror_has_writes_to(cluster: Cluster, names: Collection[str]) -> bool:
    """Whether the mirror has everything that ended changes wrote to the objects with these names."""
    unobserved = Step.objects.unobserved().filter(state=Step.State.DONE, change__cluster=cluster)
    return set(unobserved.values_list("name", flat=True)).isdisjoint(names)
