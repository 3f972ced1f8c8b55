"""The schedules and scheduled changes that need attention."""

from collections.abc import Iterator
from datetime import timedelta

from django.db.models import OuterRef, Q, QuerySet, Subquery
from django.urls import reverse
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.changes.models import Change, Schedule
from koordui.changes.permissions import visible_changes, visible_schedules
from koordui.cluster.models import Cluster
from koordui.core.wording import listed
from koordui.web.findings import Finding, FindingType, Severity

LATE = timedelta(minutes=2)

_FAILING = FindingType(
    "failing_schedules",
    Severity.WARN,
    "is not working",
    "are not working",
    "koordui has stopped such a schedule, or its last window failed or was missed.",
)
_PROPOSED = FindingType(
    "proposed_schedules", Severity.INFO, "awaits approval", "await approval", "No window starts until it is approved."
)
_LATE = FindingType(
    "late_starts",
    Severity.WARN,
    "is overdue",
    "are overdue",
    "A start waits while the cluster is frozen, on hold or unreachable, and a loan can also wait for another loan.",
)


def failing(schedules: QuerySet[Schedule]) -> QuerySet[Schedule]:
    """Those that koordui stopped, and those whose last window since anyone acted on them did not start."""
    windows = Change.objects.filter(schedule=OuterRef("pk"), created__gte=OuterRef("updated")).order_by("-pk")
    failed = Q(state=Schedule.State.ACTIVE, last__in=(Change.State.CONFLICT, Change.State.FAILED, Change.State.PARTIAL))
    return schedules.alias(last=Subquery(windows.values("state")[:1])).filter(failed | Q(state__in=Schedule.STOPPED))


def findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    schedules, long_ago = visible_schedules(access, cluster), timezone.now() - LATE
    changes = visible_changes(access, cluster).filter(state=Change.State.SCHEDULED, starts_at__lt=long_ago)
    late: list[Change | Schedule] = [*schedules.filter(next_start__lt=long_ago), *changes.defer("operations")]
    for kind, noun, rows, remedy in (
        (_FAILING, "schedule", list(failing(schedules)), "See why"),
        (_PROPOSED, "schedule", list(schedules.filter(state=Schedule.State.PROPOSED)), "Review"),
        (_LATE, "scheduled start", late, "See why"),
    ):
        if rows:
            examples, url = listed(map(str, rows)).capitalize(), reverse("schedules", args=[cluster.name])
            yield kind.finding(noun, len(rows), examples, url, remedy, rows[0].get_absolute_url())
