"""What koordui will write automatically once an admin resumes or unfreezes a cluster."""

from contextlib import suppress

from koordui.changes import loans, pins
from koordui.changes.handlers import differences_of
from koordui.changes.models import Change, Schedule
from koordui.changes.moves import moved_problem
from koordui.changes.operations import Operation
from koordui.changes.revert import operations_to_revert
from koordui.changes.schedules import starts
from koordui.changes.schedules.operations import at_start, for_window
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem
from koordui.core.wording import listed
from koordui.web.templatetags.common_tags import utc_time


def due_writes(cluster: Cluster) -> tuple[list[Problem], list[Operation]]:
    """A problem for each pin that has drifted and each loan or start that is due, and the operations they need."""
    problems, operations = [], []
    for pin, operation in pins.drifted(cluster).items():
        message = f"The {pin.kind} {pin.name} is pinned, so koordui will {_describe([operation])}."
        problems.append(Problem("pin_restore", pin.name, "", message))
        operations.append(operation)
    for loan in loans.due().filter(cluster=cluster).select_related("cluster").order_by("pk"):
        if moved_problem(loan):
            continue
        try:
            reverts = operations_to_revert(loan)
        except Invalid:
            reverts = []
        assert loan.expires_at
        ended = f"Change {loan.pk} is a loan that was due to end at {utc_time(loan.expires_at)}"
        message = f"{ended}, so koordui will {_describe(reverts) or 'end it'}."
        problems.append(Problem("loan_return", str(loan.pk), "", message))
        operations += reverts
    for change in starts.due_changes().filter(cluster=cluster).order_by("pk"):
        due = at_start(cluster, change.operations)
        message = f"The start of change {change.pk} is due, so koordui will {_describe(due) or 'end it'}."
        problems.append(Problem("scheduled_start", str(change.pk), "", message))
        operations += due
    for schedule in starts.due_schedules().filter(cluster=cluster).order_by("pk"):
        with suppress(Invalid):
            due = for_window(cluster, schedule.operations).permanent
            message = f"A window of schedule {schedule.pk} is open, so koordui will {_describe(due) or 'skip it'}."
            problems.append(Problem("schedule_window", str(schedule.pk), "", message))
            operations += due
    return problems, operations


def running_loans(cluster: Cluster) -> list[Problem]:
    """A warning about the loans that are not yet due."""
    running = Change.objects.filter(cluster=cluster, loan=Change.Loan.RUNNING).exclude(pk__in=loans.due())
    if not (names := [f"change {number}" for number in running.values_list("pk", flat=True)]):
        return []
    message = (
        f"koordui will undo these loans later: {listed(names)}. "
        "If one was made permanent after the backup of this database was taken, make it permanent again."
    )
    return [Problem("loans_running", cluster.name, "", message)]


def later_starts(cluster: Cluster) -> list[Problem]:
    """A warning about the scheduled changes and the schedules that are not yet due."""
    changes = Change.objects.filter(cluster=cluster, state=Change.State.SCHEDULED).exclude(pk__in=starts.due_changes())
    schedules = Schedule.objects.filter(cluster=cluster, state=Schedule.State.ACTIVE).exclude(
        pk__in=starts.due_schedules()
    )
    if not (names := [str(row) for row in (*changes, *schedules)]):
        return []
    message = (
        f"koordui will start these later: {listed(names)}. "
        "If one was stopped after the backup of this database was taken, stop it again."
    )
    return [Problem("starts_waiting", cluster.name, "", message)]


def _describe(operations: list[Operation]) -> str:
    parts = []
    for operation in operations:
        if operation.verb != "update":
            parts.append(f"{operation.verb} {operation.name}")
            continue
        parts += [
            f"change {field} of {operation.name} from {before or 'unset'} to {after or 'unset'}"
            for field, before, after in differences_of(operation)
        ]
    return listed(parts)
