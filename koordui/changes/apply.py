"""The back of the write path: workers take changes to the cluster, side by side unless they touch the same things.

Everything here is safe to run again after a crash at any point, because a step is recorded before it is sent, and the
live object is read before anything is written.
"""

import logging
import time
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any

from celery import shared_task
from django.db import Error, transaction
from django.db.models import QuerySet
from django.utils import timezone
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import journal
from koordui.changes.handlers import HANDLERS, Handler, check_write, group_by_handler
from koordui.changes.loan_checks import binding_loan
from koordui.changes.locks import hold, merge_locks, overlap
from koordui.changes.models import Change, Step
from koordui.changes.operations import Document, Locks, Operation, conflict_problem
from koordui.cluster import workqueue
from koordui.cluster.client import LiveObject, api_for
from koordui.cluster.connection import ApiError
from koordui.cluster.leases import HeldLease, LeaseLost, lease
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.cluster.thread_limits import apply_thread_limit
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem

log = logging.getLogger(__name__)

EXPIRY = timedelta(minutes=10)
"""A change that gets no further for this long is given up, so that an old database cannot write to the cluster."""
RETRY_SECONDS = (0.1, 0.4, 1)
"""Between attempts at a step. A webhook replica can refuse a valid step until it has heard of the one before."""
SHOW_SECONDS = 5


def mirror_current(cluster: Cluster) -> bool:
    """Whether the mirror has taken in the writes of every change that has ended."""
    recent = timezone.now() - EXPIRY
    unseen = Step.objects.filter(awaiting_watch=True, change__cluster=cluster, change__progressed__gt=recent)
    return cluster.mirror_fresh and not unseen.exclude(change__state__in=Change.IN_PROGRESS).exists()


def has_seen(cluster: Cluster, names: Collection[str]) -> bool:
    """Whether the mirror has taken in what ended changes wrote to the objects of these names."""
    unseen = Step.objects.filter(awaiting_watch=True, state=Step.State.DONE, change__cluster=cluster)
    return set(unseen.exclude(change__state__in=Change.IN_PROGRESS).values_list("name", flat=True)).isdisjoint(names)


@shared_task
def apply_pending(cluster_id: int) -> None:
    """Apply the changes that can go ahead. Several of these tasks share them out."""
    with apply_thread_limit(cluster_id) as granted:
        if granted:
            _apply(cluster_id, waiting=False)


@shared_task
def retry_waiting(cluster_id: int) -> None:
    """Changes that the cluster did not answer share one thread, so that they leave the others to new changes."""
    with lease(f"retry/{cluster_id}") as held:
        if held and _apply(cluster_id, waiting=True):
            wake(apply_pending, cluster_id)


def _apply(cluster_id: int, waiting: bool) -> bool:
    """Answers whether a change ended."""
    tried, ended = set[int](), False
    while ready := [number for number in _unblocked(cluster_id, waiting) if number not in tried]:
        with lease(f"change/{ready[0]}") as held:
            if held and (change := _claim(cluster_id, ready[0])):
                if ended and ready[1:]:
                    wake(apply_pending, cluster_id)
                if _Applier(change, held).run():
                    tried, ended = set(), True
        tried.add(ready[0])
    return ended


def _unblocked(cluster_id: int, waiting: bool) -> Iterator[int]:
    in_progress = Change.objects.filter(cluster=cluster_id, state__in=Change.IN_PROGRESS)
    ahead: Locks = {}
    # "applying" sorts before "queued".
    for change in in_progress.order_by("state", "progressed", "pk").defer("operations", "harms"):
        must_end = change.cancelled_by or _is_expired(change)
        if must_end or (waiting == bool(change.problems) and not overlap(ahead, change.locks)):
            yield change.pk
        hold(ahead, change.locks)


def _claim(cluster_id: int, number: int) -> Change | None:
    """Mark the change as applying, unless it has ended or another that touches the same things got there first."""
    with transaction.atomic():
        cluster = Cluster.objects.select_for_update(no_key=True).get(pk=cluster_id)
        change = Change.objects.select_for_update().filter(pk=number, state__in=Change.IN_PROGRESS).first()
        if change and change.state == Change.State.QUEUED and not _is_expired(change):
            applying = Change.objects.filter(cluster=cluster, state=Change.State.APPLYING)
            if overlap(change.locks, merge_locks(applying.values_list("locks", flat=True))):
                return None
        if change:
            change.cluster, change.state = cluster, Change.State.APPLYING
            change.save(update_fields=["state"])
        return change


def _is_expired(change: Change) -> bool:
    return timezone.now() - change.progressed > EXPIRY


def cancellation(change: Change) -> Problem:
    return Problem("cancelled", "", "", f"{change.cancelled_by} cancelled the change.")


class _Stop(Exception):
    def __init__(self, state: Change.State, *problems: Problem) -> None:
        self.state, self.problems = state, list(problems)


def _failure(code: str, message: str) -> _Stop:
    return _Stop(Change.State.FAILED, Problem(code, "", "", message))


def _in_the_clusters_words(code: str, message: str, name: str = "") -> Problem:
    return Problem(code, name, "", message, (WHOLE_CLUSTER,))


def _document(handler: Handler[Any], live: LiveObject[Any] | None, name: str) -> Document:
    return handler.documents(live.record).get(name) if live else None


def _remains(handler: Handler[Any], asked: Operation, rebased: Operation, live: LiveObject[Any] | None) -> bool:
    """Whether the cluster lacks some of an operation. One that edits nothing is there to repair the object."""
    repairs = asked.before == asked.after and live and handler.is_damaged(live.record)
    return bool(repairs) or not handler.same(rebased.before, rebased.after)


class _Applier:
    def __init__(self, change: Change, held: HeldLease) -> None:
        self.change, self.cluster, self.held, self.api = change, change.cluster, held, api_for(change.cluster)

    def run(self) -> bool:
        """Answers whether the change ended. If not, the cluster is out of reach, and a sweep will try again."""
        try:
            self._advance()
            stop = _Stop(Change.State.APPLIED)
        except _Stop as stopped:
            stop = stopped
        except ApiError as error:
            if error.transient and self._wait(error):
                return False
            problem = _in_the_clusters_words("expired" if error.transient else "refused", error.explained)
            stop = self._cancelled() or _Stop(Change.State.FAILED, problem)
        except (Error, LeaseLost):
            raise
        except Exception:
            log.exception("Change %s cannot be applied", self.change.pk)
            stop = _failure("internal", "koordui met an internal error. Its log has the details.")
        self._conclude(stop)
        return True

    def _wait(self, error: ApiError) -> bool:
        """Leave the change for another try, unless it must end. One with no steps yet goes back into the queue."""
        if _is_expired(self.change) or self._cancelled():
            return False
        state = Change.State.APPLYING if self.change.steps.exists() else Change.State.QUEUED
        with transaction.atomic():
            self.held.renew()
            self._row.update(state=state, problems=[_in_the_clusters_words("waiting", str(error))])
        return True

    @property
    def _row(self) -> QuerySet[Change]:
        return Change.objects.filter(pk=self.change.pk)

    def _cancelled(self) -> _Stop | None:
        self.change.cancelled_by = self._row.values_list("cancelled_by", flat=True).get()
        return _Stop(Change.State.CANCELLED, cancellation(self.change)) if self.change.cancelled_by else None

    def _check_allowed(self) -> None:
        if cancelled := self._cancelled():
            raise cancelled
        if _is_expired(self.change):
            minutes = EXPIRY.seconds // 60
            raise _failure("expired", f"The change got no further for {minutes} minutes, so it was given up.")
        if self.cluster.frozen:
            raise _failure("frozen", f"Cluster {self.cluster.name} was frozen before the change was made.")

    def _check_role(self, operations: list[Operation]) -> Access | None:
        """Whoever set the change going must still be allowed to. Halfway, only their account can be judged."""
        change = self.change
        if change.source not in (Change.Source.CONSOLE, Change.Source.API):
            return None
        user = change.approver if change.decided_by else change.author
        if user and user.is_active:
            access, begun = Access(user), change.steps.filter(state=Step.State.DONE).exists()
            if begun or not check_write(access, self.cluster, operations, Role.EDITOR):
                return access
        who = change.decided_by or change.actor
        raise _failure("permission_denied", f"{who} may no longer make this change, so it was not completed.")

    def _loan_fields(self, access: Access | None, operations: list[Operation]) -> dict[str, object]:
        """A loan that was still being applied when this change was judged counts now."""
        change = self.change
        if not access or change.ends_with_id or any(operation.ends_loan for operation in operations):
            return {}
        loan = binding_loan(access, change, operations)
        if not (loan and loan.expires_at) or (change.expires_at and change.expires_at <= loan.expires_at):
            return {}
        return {"expires_at": loan.expires_at, "ends_with_id": loan.pk}

    def _advance(self) -> None:
        if self.change.steps.exists():
            self._check_role(self.change.operations)
        else:
            self._check_allowed()
            self._plan()
        for step in self.change.steps.exclude(state=Step.State.DONE):
            self._take(step)

    def _plan(self) -> None:
        current = mirror_current(self.cluster)
        operations, steps = [], []
        for handler, own in group_by_handler(self.change.operations).items():
            outstanding = []
            for operation in own:
                live = handler.fetch(self.api, self.cluster, operation)
                rebased = self._caught_up(handler, operation, live)
                # Of two people who create the same thing, only one has made it.
                if self.change.author_id and operation.before is None and handler.same(rebased.before, operation.after):
                    raise _Stop(Change.State.CONFLICT, conflict_problem(operation))
                # One that the cluster has already stays in the change as it was asked for.
                remains = _remains(handler, operation, rebased, live)
                outstanding += [rebased] if remains else []
                operations.append(rebased if remains else operation)
            try:
                steps += handler.plan(self.api, self.cluster, outstanding, current) if outstanding else []
            except Invalid as invalid:
                refused = invalid.problems[0].code == "refused"
                raise _Stop(Change.State.FAILED if refused else Change.State.CONFLICT, *invalid.problems) from invalid
        loan_fields = self._loan_fields(self._check_role(operations), operations)
        with transaction.atomic():
            self._progress(operations=operations, **loan_fields)
            Step.objects.bulk_create(Step(change=self.change, kind=s.kind, name=s.name, operation=s) for s in steps)

    def _caught_up(self, handler: Handler[Any], operation: Operation, live: LiveObject[Any] | None) -> Operation:
        rebased, conflict = handler.rebase_or_conflict(operation, _document(handler, live, operation.name))
        if conflict:
            raise _Stop(Change.State.CONFLICT, conflict)
        return replace(rebased, exact=False)

    def _take(self, step: Step) -> None:
        handler, planned = HANDLERS[step.kind], step.operation
        for pause in (*RETRY_SECONDS, None):
            started = time.monotonic()
            live = handler.fetch(self.api, self.cluster, planned)
            operation = self._caught_up(handler, planned, live)
            if not _remains(handler, planned, operation, live):
                return self._done(step, step.operation.after)
            self._check_allowed()
            step.operation = operation
            self._record(step, Step.State.SENT)
            try:
                return self._done(step, _document(handler, handler.send(self.api, operation, live), step.name))
            except ApiError as error:
                if not error.transient:
                    self._record(step, Step.State.REFUSED)
                    if pause is None:
                        message = f"The cluster refused to {step}: {error.explained}"
                        problem = _in_the_clusters_words("refused", message, step.name)
                        raise _Stop(Change.State.FAILED, problem) from error
                elif pause is None or max(error.retry_after, time.monotonic() - started) > SHOW_SECONDS:
                    raise
                time.sleep(max(pause or 0, error.retry_after))
        return None

    def _record(self, step: Step, state: Step.State) -> None:
        # A repair leaves the document as it is, so there is no edit for the watcher to see.
        step.state, step.awaiting_watch = (
            state,
            state == Step.State.SENT and step.operation.before != step.operation.after,
        )
        with transaction.atomic():
            self.held.renew()
            step.save(update_fields=["state", "awaiting_watch", "operation"])

    def _done(self, step: Step, stored: Document) -> None:
        step.state, step.operation = Step.State.DONE, replace(step.operation, after=stored)
        with transaction.atomic():
            self._progress()
            step.save(update_fields=["state", "operation"])

    def _progress(self, **fields: object) -> None:
        self.held.renew()
        # Finding that a step landed long ago must not give an expired change leave to send the next.
        fields |= {"progressed": self.change.progressed if _is_expired(self.change) else timezone.now(), "problems": []}
        self._row.update(**fields)
        vars(self.change).update(fields)

    def _conclude(self, stop: _Stop) -> None:
        steps = self.change.steps
        state, problems = stop.state, stop.problems
        if state == Change.State.APPLIED and not steps.exists():
            problems = [Problem("unchanged", "", "", "Another edit had made this already, so nothing was written.")]
        if state != Change.State.APPLIED:
            if steps.filter(state=Step.State.DONE).exists():
                state = Change.State.PARTIAL
            if unsure := steps.filter(state=Step.State.SENT).first():
                message = f"No answer confirmed the request to {unsure}, so look at what the cluster has."
                problems.append(Problem("unconfirmed", unsure.name, "", message))
        self.change.observed = self._show()
        with transaction.atomic():
            self.held.renew()
            journal.conclude(self.change, state, problems)

    def _show(self) -> bool:
        """Wait for the watcher to see the writes, and compute their effect, so that the author's next read has both."""
        awaited = self.change.steps.filter(state=Step.State.DONE, awaiting_watch=True)
        deadline = time.monotonic() + SHOW_SECONDS
        while awaited.exists():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        topics = [handler.source.name for handler in group_by_handler(self.change.operations)]
        try:
            return all(workqueue.catch_up(self.cluster, topic, SHOW_SECONDS) for topic in topics)
        except Exception:
            log.exception("The effect of change %s cannot be computed", self.change.pk)
            return False
