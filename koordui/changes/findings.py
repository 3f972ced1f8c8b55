from collections.abc import Iterator
from datetime import timedelta

from django.db.models import QuerySet
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.models import Change, Pin
from koordui.changes.permissions import visible_changes
from koordui.cluster.models import Cluster
from koordui.web.findings import Finding, Severity

RECENT = timedelta(days=1)
"""A change that wrote nothing is a finding for this long. A partial one stays until it is resumed or reverted."""


def findings(access: Access, cluster: Cluster) -> Iterator[Finding]:
    changes = visible_changes(access, cluster)
    unsettled = changes.exclude(resumed_by__state=Change.State.APPLIED).exclude(reverted_by__state=Change.State.APPLIED)
    failed = unsettled.filter(state__in=Change.UNSUCCESSFUL, progressed__gt=timezone.now() - RECENT)

    def about(
        rows: QuerySet[Change], code: str, severity: Severity, words: str, query: str, remedy: str
    ) -> Iterator[Finding]:
        if count := rows.count():
            latest = rows.latest("pk")
            names = ", ".join(operation.name for operation in latest.operations[:3])
            detail = f"The latest is change {latest.pk}, to {names}, by {latest.actor}."
            title = words.format(count=count, s=pluralize(count), verb_s=pluralize(count, "s,"))
            listing = f"{reverse('changes', args=[cluster.name])}?{query}"
            yield Finding(
                code, severity, count, title, detail, listing, remedy, reverse("change", args=[cluster.name, latest.pk])
            )

    partial = unsettled.filter(state=Change.State.PARTIAL)
    yield from about(
        partial,
        "partial_changes",
        Severity.BAD,
        "{count} change{s} stopped partway",
        "state=partial",
        "Resume or revert",
    )
    stuck = changes.filter(loan=Change.Loan.STUCK)
    yield from about(
        stuck, "stuck_loans", Severity.BAD, "{count} due loan{s} cannot be taken back", "loan=stuck", "Revert or keep"
    )
    failed = failed.exclude(state__in=(Change.State.PARTIAL, Change.State.CANCELLED))
    yield from about(
        failed,
        "failed_changes",
        Severity.WARN,
        "{count} change{s} failed in the last day",
        "state=conflict&state=failed",
        "See why",
    )
    proposed = changes.filter(state=Change.State.PROPOSED)
    yield from about(
        proposed,
        "waiting_approvals",
        Severity.INFO,
        "{count} change{s} await{verb_s} approval",
        "state=proposed",
        "Review",
    )

    stopped = Pin.objects.filter(cluster=cluster).exclude(stopped="")
    if access.has(Role.VIEWER, cluster) and (first := stopped.order_by("name").first()):
        count, url = stopped.count(), reverse("pins", args=[cluster.name])
        title = f"{count} pin{pluralize(count, ' has,s have')} stopped holding"
        yield Finding(
            "stopped_pins", Severity.BAD, count, title, f"{first.name}: {first.stopped}", url, "Pin again or unpin", url
        )
