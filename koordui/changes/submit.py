"""The front of the write path: authorise, validate, preview, store."""

import time
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI
from koordui.changes import journal
from koordui.changes.apply import apply_pending
from koordui.changes.differences import differences
from koordui.changes.handlers import Handler, by_handler, presented
from koordui.changes.models import Change
from koordui.changes.operations import Document, Operation, moved_on
from koordui.cluster.models import Cluster
from koordui.cluster.tasks import nudge
from koordui.core.digests import digest
from koordui.core.problems import Problem, Verdict, put_back
from koordui.web.errors import Refused
from koordui.web.tags import stamp

WAIT_SECONDS = 10
MAX_REASON = 2000
LONGEST_LOAN = timedelta(days=366)


@dataclass
class Assessment:
    """What a list of operations would do, as one user may see it."""

    access: Access | None
    cluster: Cluster
    expires_at: datetime | None = None
    operations: list[Operation] = field(default_factory=list)
    """Without those that change nothing."""
    verdict: Verdict = field(default_factory=Verdict)
    previews: dict[Handler[Any], Any] = field(default_factory=dict)
    forbidden: list[Problem] = field(default_factory=list)
    """Why the user may only propose the change."""
    stale: list[Problem] = field(default_factory=list)
    """The objects that are no longer as the operations found them."""

    @property
    def needs_approval(self) -> bool:
        return self.access is not None and (bool(self.forbidden) or self.cluster.require_approval)

    def details(self) -> dict[str, Any]:
        """The members that a preview and a refusal share."""
        previews = {handler.kind: preview for handler, preview in self.previews.items()}
        return {"harms": self.verdict.harms, "warnings": self.verdict.warnings, "preview": previews}

    def check(self) -> None:
        """Raise Refused unless the operations are current and valid."""
        if self.stale:
            raise Refused(409, self.stale)
        if self.verdict.errors:
            raise Refused(400, self.verdict.errors, **self.details())

    def accept(self, confirm: bool) -> None:
        """Raise Refused unless the change can be made now, with its harms confirmed."""
        if self.cluster.frozen:
            raise Refused.because(409, "frozen", f"Cluster {self.cluster.name} is frozen until an admin thaws it.")
        self.check()
        if self.verdict.harms and not confirm:
            advice = "The change is harmful, so it needs confirming (confirm=true). " + self.verdict.harms[0].message
            raise Refused(409, self.verdict.harms, detail=advice, **self.details())


def assess(
    access: Access | None, cluster: Cluster, operations: list[Operation], expires_at: datetime | None = None
) -> Assessment:
    """Writes nothing. Raises Refused if the user may not even see the operations. With no `access`, koordui acts."""
    if cluster.seen is None:
        raise Refused.because(409, "not_synced", f"koordui has not yet read cluster {cluster.name}. Try again shortly.")
    assessment = Assessment(access, cluster, expires_at)
    for handler, own in by_handler(operations).items():
        _judge(assessment, handler, own)
    if assessment.verdict.harms:
        assessment.verdict.edit = digest([(op.name, differences(**presented(op))) for op in assessment.operations])
    if expires_at and assessment.operations:
        _judge_loan(assessment, expires_at)
    return assessment


def _judge_loan(assessment: Assessment, expires_at: datetime) -> None:
    if not timezone.now() < expires_at < timezone.now() + LONGEST_LOAN:
        message = f"A loan must end in the future, and within {LONGEST_LOAN.days} days."
        assessment.verdict.errors.append(Problem("invalid", "", "expires_at", message))
        return
    setup = assessment.cluster.setup
    pods = (
        "Revoking is on, so the scheduler will then evict preemptible pods that exceed their quota's runtime."
        if setup.monitor_all_quotas and setup.enable_runtime_quota
        else "Running pods stay, because revoking is off: what they use comes back only as they end."
    )
    message = f"koordui will revert this change at {stamp(expires_at)}. {pods}"
    assessment.verdict.warnings.append(Problem("loan", "", "expires_at", message))


def _judge(assessment: Assessment, handler: Handler[Any], operations: list[Operation]) -> None:
    names = {operation.name for operation in operations}
    if len(names) < len(operations):
        raise Refused.because(400, "repeated", f"A change names each {handler.kind} once.")
    records = handler.targets(assessment.cluster, operations)
    stored = {name: handler.documents(record).get(name) for name, record in records.items()}
    caught_up = [_catch_up(handler, operation, stored.get(operation.name)) for operation in operations]
    # Both what the author saw and what is there now must be theirs to see, before they hear of any conflict.
    asked, operations = operations, [operation for operation, _ in caught_up]
    if access := assessment.access:
        for version in (asked,) if asked == operations else (asked, operations):
            if hidden := handler.authorise(access, assessment.cluster, version, Role.VIEWER):
                raise Refused(403, hidden)
        assessment.forbidden += handler.authorise(access, assessment.cluster, operations, Role.EDITOR)
    assessment.stale += [problem for _, problem in caught_up if problem]
    damaged = {name for name, record in records.items() if handler.damaged(record)}
    operations = [op for op in operations if op.name in damaged or not handler.same(op.before, op.after)]
    if assessment.stale or not operations:
        return
    review = handler.review(assessment.access, assessment.cluster, operations)
    assessment.operations += [
        op for op in review.operations if op.name in damaged or not handler.same(op.before, op.after)
    ]
    assessment.verdict.extend(review.verdict)
    assessment.previews[handler] = review.preview
    for name in (operation.name for operation in operations if operation.overwrites):
        message = f"The same fields of {name} were changed again since, and this overwrites that later edit."
        assessment.verdict.harms.append(Problem("overwrites", name, "", message))
    for name in (operation.name for operation in operations if operation.name in records):
        if tool := handler.provenance(records[name]).gitops:
            assessment.verdict.harms.append(put_back(tool, name))


def _catch_up(handler: Handler[Any], operation: Operation, now: Document) -> tuple[Operation, Problem | None]:
    rebased, conflict = handler.catch_up(operation, now)
    if operation.before is None and now and (conflict or handler.same(now, operation.after)):
        return operation, conflict or moved_on(operation)
    return rebased, conflict


def checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON or "\0" in reason:
        raise Refused.because(400, "invalid", f"A reason is text of at most {MAX_REASON} characters.", field="reason")
    return reason


def submit(assessment: Assessment, *, confirm: bool = False, propose: bool = False, **fields: Any) -> Change | None:
    """Store the change, with these `fields`, and start it. None if it changes nothing. Raises Refused."""
    access = assessment.access
    if access and access.read_only:
        raise Refused.because(403, "read_only", "This token is read-only.")
    if assessment.forbidden and not propose:
        raise Refused(403, assessment.forbidden)
    checked_reason(fields.get("reason", ""))
    assessment.accept(confirm)
    if not assessment.operations:
        return None
    change = Change(
        cluster=assessment.cluster,
        author=access.user if access else None,
        operations=assessment.operations,
        harms=assessment.verdict.harms,
        expires_at=assessment.expires_at,
        state=Change.State.PROPOSED if propose or assessment.needs_approval else Change.State.QUEUED,
        **fields,
    )
    journal.store(change, access.actor if access else KOORDUI)
    if change.under_way:
        nudge(apply_pending, change.cluster_id)
    return change


def wait_for(change: Change, seconds: float = WAIT_SECONDS) -> None:
    """Wait until the change has ended or the time is up, and bring it up to date."""
    started = time.monotonic()
    under_way = Change.objects.filter(pk=change.pk, state__in=Change.UNDER_WAY)
    while under_way.exists() and (waited := time.monotonic() - started) < seconds:
        time.sleep(0.01 + waited / 50)
    change.refresh_from_db(fields=["state", "problems", "shown", "loan"])
