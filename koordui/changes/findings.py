"""The changes and pins that need attention, for the overview."""

from collections.abc import Iterator
from datetime import timedelta

from django.db.models import Exists, OuterRef
from django.urls import reverse
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import editable_handlers
from koordui.changes.models import Change, Pin, Step
from koordui.changes.permissions import visible_changes
from koordui.changes.pins import drifted
from koordui.cluster.models import Cluster
from koordui.core.wording import counted, listed
from koordui.web.findings import Finding, Severity

RECENT = timedelta(days=1)
"""A failed change is a finding for this long. A partly applied one stays until it is resumed or reverted."""


def findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    changes = visible_changes(access, cluster)
    unresolved = changes.exclude(resumed_by__state=Change.State.APPLIED).exclude(
        reverted_by__state=Change.State.APPLIED
    )
    # Evictions can be neither resumed nor reverted, so nothing could end this finding for them.
    irreversible = Step.objects.filter(change=OuterRef("pk")).exclude(kind__in=list(editable_handlers()))
    partial = unresolved.filter(~Exists(irreversible), state=Change.State.PARTIAL)
    stuck = changes.filter(loan=Change.Loan.STUCK)
    recent = unresolved.filter(progressed__gt=timezone.now() - RECENT)
    failed = recent.filter(state__in=(Change.State.CONFLICT, Change.State.FAILED))
    proposed = changes.filter(state=Change.State.PROPOSED)
    for rows, code, severity, title, query, remedy in (
        (partial, "partial_changes", Severity.BAD, "{changes} stopped partway", "state=partial", "Resume or revert"),
        (stuck, "stuck_loans", Severity.BAD, "{loans} cannot be undone", "loan=stuck", "Revert or keep"),
        (
            failed,
            "failed_changes",
            Severity.WARN,
            "{changes} failed in the last day",
            "state=conflict&state=failed",
            "See why",
        ),
        (proposed, "waiting_approvals", Severity.INFO, "{changes} await{s} approval", "state=proposed", "Review"),
    ):
        if count := rows.count():
            latest = rows.latest("pk")
            names = listed(operation.name for operation in latest.operations)
            words = {
                "changes": counted(count, "change"),
                "loans": counted(count, "overdue loan"),
                "s": "s" if count == 1 else "",
            }
            detail = f"The latest is change {latest.pk}, to {names}, by {latest.actor}."
            url = f"{reverse('changes', args=[cluster.name])}?{query}"
            yield Finding(code, severity, count, title.format(**words), detail, url, remedy, latest.get_absolute_url())

    if access.has(Role.VIEWER, cluster) and (cluster.frozen or cluster.held) and (waiting := drifted(cluster)):
        state, remedy = ("frozen", "Unfreeze") if cluster.frozen else ("on hold", "Resume")
        title = f"koordui is waiting to restore {counted(len(waiting), 'pinned object')}"
        detail = (
            f"Helm or another tool changed {listed(sorted(pin.name for pin in waiting))}. "
            f"That edit stays in effect while the cluster is {state}."
        )
        url, settings_url = (reverse(name, args=[cluster.name]) for name in ("pins", "cluster-settings"))
        yield Finding("paused_pins", Severity.WARN, len(waiting), title, detail, url, remedy, settings_url)

    stopped = Pin.objects.filter(cluster=cluster).exclude(stopped="")
    if access.has(Role.VIEWER, cluster) and (first := stopped.order_by("name").first()):
        count, url = stopped.count(), reverse("pins", args=[cluster.name])
        title, detail = (
            f"koordui has stopped restoring {counted(count, 'pinned object')}",
            f"{first.name}: {first.stopped}",
        )
        yield Finding("stopped_pins", Severity.BAD, count, title, detail, url, "Pin again or unpin", url)
