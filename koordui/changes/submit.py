"""Storing a previewed change, handing it to a worker, and waiting for the result."""

import time
from typing import Any

from django.db import transaction

from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI
from koordui.changes import journal, loans, proposals
from koordui.changes.apply import apply_pending, mirror_has_writes_to
from koordui.changes.handlers import check_write, locks_of
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview
from koordui.changes.schedules.operations import noting_loans, with_lent_values
from koordui.cluster.tasks import wake
from koordui.cluster.thread_limits import request_thread_limit
from koordui.db.fields import to_json
from koordui.web.errors import RequestRefused

WAIT_SECONDS = 10


def submit(preview: ChangePreview, *, confirm: bool = False, propose: bool = False, **fields: Any) -> Change | None:
    """Stores a `Change` with these `fields`, and queues or schedules it. Returns None if there is nothing to change.

    Raises RequestRefused.
    """
    access = preview.access
    if access and access.read_only:
        raise RequestRefused.because(403, "read_only", "This token is read-only.")
    if preview.forbidden and not propose:
        raise RequestRefused(403, preview.forbidden)
    require_ready(preview, confirm)
    if resumed := fields.get("resumes"):
        fields["reverts"] = resumed.reverts
    if not preview.operations:
        _end_overridden_loan(preview, fields.get("reverts"))
        return None

    fields |= fields_from(preview, preview.operations)
    change = Change(cluster=preview.cluster, author=access.user if access else None, **fields)
    change.state = Change.State.PROPOSED if propose or preview.needs_approval else journal.first_state(change)
    if access and change.state == Change.State.PROPOSED:
        proposals.require_room(access, change)
    journal.store(change, access.actor if access else KOORDUI)
    if change.in_progress:
        wake(apply_pending, change.cluster_id)
    return change


def require_ready(preview: ChangePreview, confirm: bool) -> None:
    """Raises RequestRefused unless the change is valid, can be applied now, and has its harms confirmed."""
    cluster = preview.cluster
    if cluster.frozen:
        raise RequestRefused.because(409, "frozen", f"Cluster {cluster.name} is frozen until an admin unfreezes it.")
    preview.raise_for_errors()
    names = [operation.name for operation in preview.requested]
    if not mirror_has_writes_to(cluster, names) or not (preview.operations or cluster.mirror_fresh):
        message = "koordui's copy of the cluster is out of date, so it cannot tell what this would change."
        raise RequestRefused.because(409, "not_current", f"{message} Try again shortly.")
    if preview.harms and not confirm:
        detail = f"The change is harmful, so it needs confirming (confirm=true). {preview.harms[0].message}"
        raise RequestRefused(409, preview.harms, detail=detail, **preview.details())


def fields_from(preview: ChangePreview, operations: list[Operation]) -> dict[str, Any]:
    """The fields of a `Change` that follow from its preview."""
    later = {"starts_at": preview.starts_at} if preview.starts_at else {}
    operations = noting_loans(preview.cluster, operations) if later else operations
    return later | {
        "operations": operations,
        "size": len(to_json(operations)),
        "locks": locks_of(operations),
        "harms": preview.harms,
        "expires_at": preview.expires_at,
        "ends_with": preview.ends_with,
    }


def fields_to_renew(change: Change, preview: ChangePreview) -> dict[str, Any]:
    """The new fields of a change that has waited. If nothing is left to change, it keeps what it asked for."""
    operations = preview.operations
    if change.starts_at and not preview.expires_at:
        operations = with_lent_values(change.cluster, change.operations, operations)
    asked = change.operations if change.state == Change.State.PROPOSED else preview.requested
    return fields_from(preview, operations or asked)


def _end_overridden_loan(preview: ChangePreview, loan: Change | None) -> None:
    """Later edits or loans can replace every value that a loan set. Reverting it then writes nothing, but ends it."""
    access = preview.access
    if not loan or not loan.is_open_loan or preview.needs_approval:
        return
    if not access or not check_write(access, loan.cluster, loan.undo_operations(), Role.EDITOR):
        with transaction.atomic():
            loans.end(loan)
            reason = "There was nothing left to undo."
            journal.record_action(loan, access.actor if access else KOORDUI, "expire", reason=reason)


def wait_for(change: Change, seconds: float = WAIT_SECONDS) -> None:
    """Waits until the change has ended or the time is up, and reloads its result."""
    started = time.monotonic()
    in_progress = Change.objects.in_progress().filter(pk=change.pk)
    with request_thread_limit(change.cluster_id) as may_wait:
        while may_wait and in_progress.exists() and (waited := time.monotonic() - started) < seconds:
            time.sleep(0.01 + waited / 50)
    change.refresh_from_db(fields=["state", "problems", "observed", "loan", "operations"])
