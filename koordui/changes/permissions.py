"""Who may read a stored change, how much of it, and who may act on it."""

from copy import copy
from typing import TypeVar

from django.db.models import Q, QuerySet
from django.http import Http404

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import loan_checks, loans
from koordui.changes.handlers import HANDLERS, check_write
from koordui.changes.models import Change, ChangeQuerySet, Schedule
from koordui.cluster.models import Cluster
from koordui.core.problems import redact

Row = TypeVar("Row", Change, Schedule)


def visible_changes(access: Access, cluster: Cluster) -> ChangeQuerySet:
    readable = access.within(Role.VIEWER, cluster, "scope") | Q(author=access.user)
    return Change.objects.filter(readable, cluster=cluster).select_related("cluster")


def get_change_or_404(access: Access, cluster: Cluster, number: int) -> Change:
    if change := visible_changes(access, cluster).filter(pk=number).first():
        return change
    raise Http404("There is no such change, or you may not read it.")


def visible_schedules(access: Access, cluster: Cluster) -> QuerySet[Schedule]:
    return Schedule.objects.filter(access.within(Role.VIEWER, cluster, "scope"), cluster=cluster).select_related(
        "cluster"
    )


def get_schedule_or_404(access: Access, cluster: Cluster, number: int) -> Schedule:
    if schedule := visible_schedules(access, cluster).filter(pk=number).first():
        return schedule
    raise Http404("There is no such schedule, or you may not read it.")


def may_manage(access: Access, schedule: Schedule, as_author: bool = True) -> bool:
    """Whether the user wrote the schedule or may make its change. An editor may also clear away an obsolete one."""
    cluster = schedule.cluster
    if as_author and schedule.author_id == access.user.pk:
        return True
    if schedule.state == Schedule.State.OBSOLETE:
        return Schedule.objects.filter(access.within(Role.EDITOR, cluster, "scope"), pk=schedule.pk).exists()
    return not check_write(access, cluster, schedule.operations, Role.EDITOR)


def redact_change(access: Access, change: Row) -> Row:
    """A reader with a role on a subtree sees only the problems that are about the change's own objects.

    Any other name in a stored problem may belong to someone else's quota by now.
    """
    if access.has(Role.VIEWER, change.cluster):
        return change
    names = {operation.name for operation in change.operations}
    sentences = {code: text for handler in HANDLERS.values() for code, text in handler.withheld.items()}
    redacted = copy(change)
    for field in ("harms", "problems", "loan_problems") if isinstance(change, Change) else ("harms", "problems"):
        setattr(redacted, field, redact(getattr(change, field), names.__contains__, sentences))
    return redacted


def is_author(access: Access, change: Change) -> bool:
    return change.author_id == access.user.pk


def result_url(access: Access, change: Change) -> str:
    """The page that shows whether the change started its workload, or nothing if the user should not get the link.

    The URL names the workload, which may be outside the subtree of someone who can read the change.
    """
    shown = change.return_url and (is_author(access, change) or access.has(Role.VIEWER, change.cluster))
    return f"{change.return_url}&change={change.pk}" if shown else ""


def may_stop(access: Access, change: Change) -> bool:
    """Whether the user may decline or cancel the change. koordui's own changes need a role on the whole cluster."""
    if change.source in (Change.Source.LOAN, Change.Source.PIN):
        return access.has(Role.EDITOR, change.cluster)
    return is_author(access, change) or not check_write(access, change.cluster, change.operations, Role.EDITOR)


def why_not_keep(access: Access, loan: Change) -> str:
    """Why the user may not keep or extend the loan. It is empty if they may."""
    cluster, lent = loan.cluster, [undo.inverse for undo in loan.undo_operations()]
    if any(check_write(access, cluster, operations, Role.EDITOR) for operations in (loan.operations, lent)):
        return "Only someone who may make this change can keep or extend it."
    if cluster.require_approval and is_author(access, loan):
        return "This cluster requires approval by a second person, so someone else must keep or extend the loan."
    if loan_checks.limiting_loan(access, loan, lent, loans.with_dependents(loan)):
        return "This change depends on another loan, so only someone who may keep that one can keep or extend it."
    return ""
