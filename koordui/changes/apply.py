"""The back of the write path: a worker takes a cluster's changes to it, one at a time.

Everything here is safe to run again after a crash at any point, because a step is recorded before it is sent, and the
live object is read before anything is written.
"""

import logging
import time
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

from celery import shared_task
from django.db import Error, transaction
from django.utils import timezone
from msgspec.structs import replace

from koordui.changes import journal
from koordui.changes.handlers import HANDLERS, Handler, by_handler
from koordui.changes.models import Change, Pin, Step
from koordui.changes.operations import Document, Operation, moved_on
from koordui.cluster import computations
from koordui.cluster.client import ApiError, Live, api_for
from koordui.cluster.leases import Held, LeaseLost, lease
from koordui.cluster.models import Cluster
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem

log = logging.getLogger(__name__)

EXPIRY = timedelta(minutes=10)
"""A change that gets no further for this long is given up, so that an old database cannot write to the cluster."""
RETRY_SECONDS = (0.1, 0.4, 1)
"""Between attempts at a step. A webhook replica can refuse a valid step until it has heard of the one before."""
SHOW_SECONDS = 5


def turn(cluster_id: int) -> AbstractContextManager[Held | None]:
    """While it is held, no other process applies a change to the cluster."""
    return lease(f"apply/{cluster_id}")


def mirror_current(cluster: Cluster) -> bool:
    """Whether the mirror has taken in all that koordui wrote."""
    recent = timezone.now() - EXPIRY
    unseen = Step.objects.filter(awaited=True, change__cluster=cluster, change__progressed__gt=recent)
    return cluster.fresh and not unseen.exists()


@shared_task
def apply_pending(cluster_id: int) -> None:
    pending = Change.objects.filter(cluster=cluster_id, state__in=Change.UNDER_WAY).select_related("cluster")
    # Looking again after the lease is released catches a change whose own task found the lease taken.
    while pending.exists():
        with turn(cluster_id) as held:
            if not held:
                return
            while change := pending.order_by("state", "pk").first():  # "applying" sorts before "queued".
                if not _Application(change, held).run():
                    return


class _Stop(Exception):
    def __init__(self, state: Change.State, *problems: Problem) -> None:
        self.state, self.problems = state, list(problems)


def _failure(code: str, message: str, name: str = "") -> _Stop:
    return _Stop(Change.State.FAILED, Problem(code, name, "", message, (WHOLE_CLUSTER,)))


def _document(handler: Handler[Any], live: Live[Any] | None, name: str) -> Document:
    return handler.documents(live.record).get(name) if live else None


class _Application:
    def __init__(self, change: Change, held: Held) -> None:
        self.change, self.cluster, self.held, self.api = change, change.cluster, held, api_for(change.cluster)

    def run(self) -> bool:
        """Answers whether the change ended. If not, the cluster is out of reach, and a sweep will try again."""
        try:
            self._advance()
            stop = _Stop(Change.State.APPLIED)
        except _Stop as stopped:
            stop = stopped
        except ApiError as error:
            if error.transient and not self._expired():
                self.change.problems = [Problem("waiting", "", "", str(error), (WHOLE_CLUSTER,))]
                self.change.save(update_fields=["problems"])
                return False
            stop = _failure("expired" if error.transient else "refused", error.explained)
        except (Error, LeaseLost):
            raise
        except Exception:
            log.exception("Change %s cannot be applied", self.change.pk)
            stop = _failure("internal", "koordui met an internal error. Its log has the details.")
        self._conclude(stop)
        return True

    def _expired(self) -> bool:
        return timezone.now() - self.change.progressed > EXPIRY

    def _check_allowed(self) -> None:
        if self._expired():
            raise _failure(
                "expired", f"The change got no further for {EXPIRY.seconds // 60} minutes, so it was given up."
            )
        if self.cluster.frozen:
            raise _failure("frozen", f"Cluster {self.cluster.name} was frozen before the change was made.")

    def _advance(self) -> None:
        if self.change.state == Change.State.QUEUED:
            self._check_allowed()
            self._plan()
        for step in self.change.steps.exclude(state=Step.State.DONE):
            self._take(step)

    def _plan(self) -> None:
        current = mirror_current(self.cluster)
        steps = []
        for handler, operations in by_handler(self.change.operations).items():
            if outstanding := [operation for operation in operations if self._outstanding(handler, operation)]:
                try:
                    steps += handler.plan(self.api, self.cluster, outstanding, current)
                except Invalid as invalid:
                    raise _Stop(Change.State.CONFLICT, *invalid.problems) from invalid
        with transaction.atomic():
            self._progress(state=Change.State.APPLYING)
            Step.objects.bulk_create(Step(change=self.change, kind=s.kind, name=s.name, operation=s) for s in steps)

    def _outstanding(self, handler: Handler[Any], operation: Operation) -> bool:
        found = _document(handler, handler.fetch(self.api, self.cluster, operation), operation.name)
        if handler.same(found, operation.before):
            return True
        if handler.same(found, operation.after):
            return False
        raise _Stop(Change.State.CONFLICT, moved_on(operation))

    def _take(self, step: Step) -> None:
        handler, operation = HANDLERS[step.kind], step.operation
        for pause in (*RETRY_SECONDS, None):
            live = handler.fetch(self.api, self.cluster, operation)
            found = _document(handler, live, step.name)
            repairs = operation.before == operation.after and live and handler.damaged(live.record)
            if handler.same(found, operation.after) and not repairs:
                return self._done(step, found)
            if not handler.same(found, operation.before):
                raise _Stop(Change.State.CONFLICT, moved_on(operation))
            self._check_allowed()
            self._record(step, Step.State.SENT)
            try:
                return self._done(step, _document(handler, handler.send(self.api, operation, live), step.name))
            except ApiError as error:
                if not error.transient:
                    self._record(step, Step.State.REFUSED)
                    if pause is None:
                        message = f"The cluster refused to {step}: {error.explained}"
                        raise _failure("refused", message, step.name) from error
                elif pause is None or error.retry_after > SHOW_SECONDS:
                    raise
                time.sleep(max(pause or 0, error.retry_after))
        return None

    def _record(self, step: Step, state: Step.State) -> None:
        # A repair leaves the document as it is, so there is no edit for the watcher to see.
        step.state, step.awaited = state, state == Step.State.SENT and step.operation.before != step.operation.after
        with transaction.atomic():
            self.held.confirm()
            step.save(update_fields=["state", "awaited"])

    def _done(self, step: Step, stored: Document) -> None:
        step.state, step.operation = Step.State.DONE, replace(step.operation, after=stored)
        with transaction.atomic():
            self._progress()
            step.save(update_fields=["state", "operation"])

    def _progress(self, **fields: object) -> None:
        self.held.confirm()
        # Finding that a step landed long ago must not give an expired change leave to send the next.
        fields |= {"progressed": self.change.progressed if self._expired() else timezone.now(), "problems": []}
        Change.objects.filter(pk=self.change.pk).update(**fields)
        vars(self.change).update(fields)

    def _conclude(self, stop: _Stop) -> None:
        steps = self.change.steps
        state, problems = stop.state, stop.problems
        if state != Change.State.APPLIED:
            if steps.filter(state=Step.State.DONE).exists():
                state = Change.State.PARTIAL
            if unsure := steps.filter(state=Step.State.SENT).first():
                message = f"No answer confirmed the request to {unsure}, so look at what the cluster has."
                problems.append(Problem("unconfirmed", unsure.name, "", message))
        self.change.shown = self._show()
        with transaction.atomic():
            self.held.confirm()
            journal.conclude(self.change, state, problems)
            self._move_pins()

    def _move_pins(self) -> None:
        if self.change.source == Change.Source.PIN and self.change.fell_short:
            return
        for pin in Pin.objects.filter(cluster=self.cluster, name__in=self.change.steps.values("name")):
            if last := self.change.steps.filter(kind=pin.kind, name=pin.name, state=Step.State.DONE).last():
                if last.operation.after is None:
                    pin.delete()
                else:
                    Pin.objects.filter(pk=pin.pk).update(document=last.operation.after)

    def _show(self) -> bool:
        """Wait for the watcher to see the writes, and compute their effect, so that the author's next read has both."""
        awaited = self.change.steps.filter(state=Step.State.DONE, awaited=True)
        deadline = time.monotonic() + SHOW_SECONDS
        while awaited.exists():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        topics = [handler.source.name for handler in by_handler(self.change.operations)]
        try:
            return all(computations.catch_up(self.cluster, topic, SHOW_SECONDS) for topic in topics)
        except Exception:
            log.exception("The effect of change %s cannot be computed", self.change.pk)
            return False
