"""The front of the write path: authorise, validate, preview, store."""

import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db import transaction

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI, MAX_REASON
from koordui.changes import journal, loan_checks, loans, proposals
from koordui.changes.apply import apply_pending, has_seen
from koordui.changes.handlers import HANDLERS, REVIEWER, Handler, check_write, edit_digest, group_by_handler
from koordui.changes.loan_checks import Dependency
from koordui.changes.locks import locks_of
from koordui.changes.models import Change, Pin
from koordui.changes.operations import Document, Operation, conflict_problem
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import wake
from koordui.cluster.thread_limits import request_thread_limit
from koordui.core.problems import Problem, ValidationResult
from koordui.db.fields import to_json
from koordui.web.errors import RequestRefused
from koordui.web.templatetags.common_tags import stamp

WAIT_SECONDS = 10


@dataclass
class Assessment:
    """What a list of operations would do, as one user may see it."""

    access: Access | None
    cluster: Cluster
    expires_at: datetime | None = None
    operations: list[Operation] = field(default_factory=list)
    """Without those that change nothing."""
    verdict: ValidationResult = field(default_factory=ValidationResult)
    previews: dict[Handler[Any], Any] = field(default_factory=dict)
    forbidden: list[Problem] = field(default_factory=list)
    """Why the user may only propose the change."""
    stale: list[Problem] = field(default_factory=list)
    """The fields that someone else has changed since the author saw them."""
    overwriting: list[Operation] = field(default_factory=list)
    """The operations with such fields, from the values that are there now."""
    ends_with: Change | None = None
    """The loan that the operations depend on, and from which they have their `expires_at`."""
    names: list[str] = field(default_factory=list)
    """Of all the objects that were asked for, changed or not."""

    @property
    def needs_approval(self) -> bool:
        return self.access is not None and (bool(self.forbidden) or self.cluster.require_approval)

    def details(self) -> dict[str, Any]:
        """The members that a preview and a refusal share."""
        previews = {handler.kind: preview for handler, preview in self.previews.items()}
        return {"harms": self.verdict.harms, "warnings": self.verdict.warnings, "preview": previews}

    def fill(self, change: Change) -> None:
        """A proposal that has nothing left to change keeps the operations that it asked for."""
        change.operations, change.harms = self.operations or change.operations, self.verdict.harms
        change.size, change.locks = len(to_json(change.operations)), locks_of(change.operations)
        change.expires_at, change.ends_with = self.expires_at, self.ends_with

    def check(self) -> None:
        """Raise Refused unless the operations are current and valid."""
        if self.stale:
            raise RequestRefused(409, self.stale)
        if self.verdict.errors:
            raise RequestRefused(400, self.verdict.errors, **self.details())

    def accept(self, confirm: bool) -> None:
        """Raise Refused unless the change can be made now, with its harms confirmed."""
        if self.cluster.frozen:
            raise RequestRefused.because(
                409, "frozen", f"Cluster {self.cluster.name} is frozen until an admin thaws it."
            )
        self.check()
        if not has_seen(self.cluster, self.names) or not (self.operations or self.cluster.mirror_fresh):
            message = "koordui has not yet read back what the cluster has, so it cannot tell what this would change."
            raise RequestRefused.because(409, "not_current", f"{message} Try again shortly.")
        if self.verdict.harms and not confirm:
            advice = "The change is harmful, so it needs confirming (confirm=true). " + self.verdict.harms[0].message
            raise RequestRefused(409, self.verdict.harms, detail=advice, **self.details())


def assess(
    access: Access | None,
    cluster: Cluster,
    operations: list[Operation],
    expires_at: datetime | None = None,
    ends_with: Change | None = None,
) -> Assessment:
    """Writes nothing. Raises Refused if the user may not even see the operations. With no `access`, koordui acts."""
    if cluster.seen is None:
        raise RequestRefused.because(
            409, "not_synced", f"koordui has not yet read cluster {cluster.name}. Try again shortly."
        )
    assessment = Assessment(access, cluster, expires_at, ends_with=ends_with, names=[op.name for op in operations])
    current = [op for handler, own in group_by_handler(operations).items() for op in _current(assessment, handler, own)]
    if current and not assessment.stale:
        _review(assessment, current)
    if assessment.verdict.harms:
        assessment.verdict.edit = edit_digest(assessment.operations)
    if expires_at and not current:
        assessment.verdict.errors += loan_checks.repetition_errors(cluster, operations, expires_at)
    if assessment.operations and not assessment.verdict.errors:
        _judge_loans(assessment)
        assessment.verdict.warnings += _pin_warnings(cluster, assessment.operations)
    return assessment


def _judge_loans(assessment: Assessment) -> None:
    access, cluster, operations = assessment.access, assessment.cluster, assessment.operations
    verdict, expires_at = assessment.verdict, assessment.expires_at
    returned = any(operation.ends_loan for operation in operations)
    if expires_at and returned:
        verdict.errors.append(Problem("invalid", "", "expires_at", "The end of a loan cannot itself be a loan."))
    elif expires_at:
        verdict.errors += loan_checks.end_errors(expires_at)
    if not access or verdict.errors:
        return
    if expires_at:
        assessment.forbidden += loan_checks.undo_refusals(access, cluster, operations)
    # An approval lends its author no role that they did not need, so their change still ends with the loan.
    if (loan := assessment.ends_with) and loan.loan in Change.OPEN_LOAN and not expires_at:
        needed: Dependency | None = Dependency(loan, binding=True)
    else:
        needed = None if assessment.forbidden else loan_checks.dependency(access, cluster, operations)
    assessment.ends_with = None
    if needed and (end := needed.loan.expires_at) and not (expires_at and expires_at <= end):
        depends = f"This change is possible only while a loan runs, until {stamp(end)}."
        if not needed.binding:
            message = f"{depends} If it still stands then, koordui cannot take that loan back."
            verdict.warnings.append(Problem("blocks_return", "", "", message))
        elif expires_at or returned:
            verdict.errors.append(Problem("outlasts_loan", "", "expires_at", f"{depends} It must not outlast that."))
        else:
            assessment.expires_at, assessment.ends_with = end, needed.loan
            undone = "It is undone when that loan ends, but a new quota stays, with no min and no namespaces."
            creates = any(operation.before is None for operation in operations)
            message = f"{depends} {undone if creates else 'It is undone when that loan ends.'}"
            verdict.warnings.append(Problem("ends_with_loan", "", "", message))
    if assessment.expires_at:
        verdict.warnings.append(loan_checks.end_warning(cluster, assessment.expires_at))
    elif not (assessment.forbidden or returned):
        verdict.warnings += loan_checks.lent_field_warnings(cluster, operations)


def _pin_warnings(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    deleted = {(operation.kind, operation.name) for operation in operations if operation.after is None}
    pinned = Pin.objects.filter(cluster=cluster).values_list("kind", "name") if deleted else ()
    return [
        Problem("unpins", name, "", f"{name} is pinned. Deleting it removes the pin too.")
        for _, name in sorted(deleted.intersection(pinned))
    ]


def _current(assessment: Assessment, handler: Handler[Any], operations: list[Operation]) -> list[Operation]:
    """The operations on top of the objects as they are now, without those that change nothing. Checks the role too."""
    names = {operation.name for operation in operations}
    if len(names) < len(operations):
        raise RequestRefused.because(400, "repeated", f"A change names each {handler.kind} once.")
    records = handler.targets(assessment.cluster, operations)
    stored = {name: handler.documents(record).get(name) for name, record in records.items()}
    caught_up = [_catch_up(handler, operation, stored.get(operation.name)) for operation in operations]
    # Both what the author saw and what is there now must be theirs to see, before they hear of any conflict.
    asked, operations = operations, [operation for operation, _ in caught_up]
    if access := assessment.access:
        for version in (asked,) if asked == operations else (asked, operations):
            if hidden := handler.check_write(access, assessment.cluster, version, Role.VIEWER):
                raise RequestRefused(403, hidden)
        assessment.forbidden += handler.check_write(access, assessment.cluster, operations, Role.EDITOR)
    assessment.stale += [problem for _, problem in caught_up if problem]
    assessment.overwriting += [operation for operation, problem in caught_up if problem]
    damaged = {name for name, record in records.items() if handler.is_damaged(record)}
    return [op for op in operations if op.name in damaged or not handler.same(op.before, op.after)]


def _review(assessment: Assessment, operations: list[Operation]) -> None:
    review = REVIEWER.review(assessment.access, assessment.cluster, operations)
    assessment.operations, assessment.verdict = review.operations, review.verdict
    assessment.previews = {HANDLERS[kind]: preview for kind, preview in review.previews.items()}
    for name in (operation.name for operation in operations if operation.overwrites):
        message = f"The same fields of {name} were changed again since, and this overwrites that later edit."
        assessment.verdict.harms.append(Problem("overwrites", name, "", message))


def _catch_up(handler: Handler[Any], operation: Operation, now: Document) -> tuple[Operation, Problem | None]:
    rebased, conflict = handler.rebase_or_conflict(operation, now)
    if operation.before is None and now and (conflict or handler.same(now, operation.after)):
        return operation, conflict or conflict_problem(operation)
    return rebased, conflict


def checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON or "\0" in reason:
        raise RequestRefused.because(
            400, "invalid", f"A reason is text of at most {MAX_REASON} characters.", field="reason"
        )
    return reason


def submit(assessment: Assessment, *, confirm: bool = False, propose: bool = False, **fields: Any) -> Change | None:
    """Store the change, with these `fields`, and start it. None if it changes nothing. Raises Refused."""
    access = assessment.access
    if access and access.read_only:
        raise RequestRefused.because(403, "read_only", "This token is read-only.")
    if assessment.forbidden and not propose:
        raise RequestRefused(403, assessment.forbidden)
    checked_reason(fields.get("reason", ""))
    assessment.accept(confirm)
    if resumed := fields.get("resumes"):
        fields["reverts"] = resumed.reverts
    if not assessment.operations:
        _end_spent_loan(assessment, fields.get("reverts"))
        return None
    state = Change.State.PROPOSED if propose or assessment.needs_approval else Change.State.QUEUED
    change = Change(cluster=assessment.cluster, author=access.user if access else None, state=state, **fields)
    assessment.fill(change)
    if access and state == Change.State.PROPOSED:
        proposals.require_room(access, change)
    journal.store(change, access.actor if access else KOORDUI)
    if change.in_progress:
        wake(apply_pending, change.cluster_id)
    return change


def _end_spent_loan(assessment: Assessment, loan: Change | None) -> None:
    """A loan has nothing to undo once later edits or loans have replaced all of it."""
    access = assessment.access
    if not loan or loan.loan not in Change.OPEN_LOAN or assessment.needs_approval:
        return
    if not access or not check_write(access, loan.cluster, [row.undo for row in loan.lent.all()], Role.EDITOR):
        with transaction.atomic():
            loans.end(loan)
            reason = "There was nothing left to undo."
            journal.note(loan, access.actor if access else KOORDUI, "expire", reason=reason)


def wait_for(change: Change, seconds: float = WAIT_SECONDS) -> None:
    """Wait until the change has ended or the time is up, and bring it up to date."""
    started = time.monotonic()
    in_progress = Change.objects.filter(pk=change.pk, state__in=Change.IN_PROGRESS)
    with request_thread_limit(change.cluster_id) as may_wait:
        while may_wait and in_progress.exists() and (waited := time.monotonic() - started) < seconds:
            time.sleep(0.01 + waited / 50)
    change.refresh_from_db(fields=["state", "problems", "observed", "loan", "operations"])
