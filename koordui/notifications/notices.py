"""Writes a message when it is sent, from what is true then and from what its recipient may see then."""

import time
from collections.abc import Iterator

from django.conf import settings
from django.urls import get_script_prefix, reverse
from django.utils import timezone
from django.utils.text import Truncator

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity, Role
from koordui.changes.handlers import HANDLERS, check_write
from koordui.changes.models import Change, Schedule
from koordui.changes.operations import Operation
from koordui.changes.permissions import redact_change, visible_changes, visible_schedules
from koordui.changes.schedules.summary import edits_of
from koordui.cluster.models import Cluster
from koordui.core.wording import counted, listed
from koordui.notifications.channels import Notice
from koordui.notifications.events import FAILED, LOAN_NOTICE, SCHEDULE
from koordui.notifications.finding_events import findings_of
from koordui.notifications.models import FINDING_EVENTS, TEST, Destination, Event, Message
from koordui.notifications.recipients import access_for, audience_of
from koordui.web.findings import Finding
from koordui.web.templatetags.common_tags import utc_time
from quotas.engine.start.claims import amounts_in_words, holders_in_words
from quotas.models import OwedQuota
from quotas.scope import QuotaScope

MAX_LINE = 400
MAX_DETAILS = 3
FINDINGS_KEPT_SECONDS = 3

Text = tuple[str, list[str], str]
"""A title, its lines, and the path of the page on which one acts."""
RecentFindings = dict[tuple[int, str], tuple[float, dict[str, Finding]]]
"""By cluster and audience, with the time at which they were computed. One finding often goes to many people."""


class NotNow(Exception):
    """koordui cannot tell at the moment whether the message is true, so it stays in the outbox."""


def link(path: str) -> str:
    return settings.LINK_URL and f"{settings.LINK_URL}/{path.removeprefix(get_script_prefix())}"


def one_line(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text[: 2 * MAX_LINE])
    return Truncator(" ".join(printable.split())).chars(MAX_LINE)


class Writer:
    def __init__(self, destination: Destination, findings: RecentFindings) -> None:
        self.destination, self.access, self.findings = destination, access_for(destination), findings
        self.clusters = {cluster.pk: cluster for cluster in self.access.clusters()}

    def notice(self, message: Message) -> Notice | None:
        """None if it is no longer true or wanted, or if the recipient may not see it. Raises NotNow."""
        cluster, subject = self.clusters.get(message.cluster_id or 0), message.subject
        text: Text | None
        if message.event == TEST:
            page = "notifications" if self.destination.user else "destinations"
            text = "This is a test", ["Messages from koordui reach this destination."], reverse(page)
        elif not cluster or message.event not in self.destination.events:
            return None
        elif message.event in FINDING_EVENTS:
            text = self._finding(cluster, message)
        elif message.event == Event.QUOTA_OWED:
            text, subject = _owed(self.access, cluster, subject), QuotaIdentity.name_in(subject)
        elif subject.startswith(SCHEDULE):
            schedule = visible_schedules(self.access, cluster).filter(pk=int(subject.removeprefix(SCHEDULE))).first()
            text = self._approval(schedule, message.event) if schedule else None
        else:
            change = visible_changes(self.access, cluster).filter(pk=int(subject)).first()
            text = self._change(redact_change(self.access, change), message.event) if change else None
        if not text:
            return None
        title, lines, path = text
        name = cluster.name if cluster else ""
        title, lines = one_line(f"In {name}: {title}" if name else title), [one_line(line) for line in lines if line]
        return Notice(f"msg_{message.uid.hex}", message.event, message.created, name, subject, title, lines, link(path))

    def _finding(self, cluster: Cluster, message: Message) -> Text | None:
        audience = audience_of(self.access, cluster)
        if message.event == Event.FINDING_CLEARED and audience != message.audience:
            return None
        _require_current(cluster)
        if message.event == Event.FINDING_CLEARED:
            return "A finding has cleared", [f"It was: {message.title}."], reverse("overview", args=[cluster.name])
        known = self.findings.get((cluster.pk, audience))
        if not known or time.monotonic() - known[0] > FINDINGS_KEPT_SECONDS:
            found = findings_of(audience, cluster)
            known = self.findings[cluster.pk, audience] = time.monotonic(), found
        if finding := known[1].get(message.subject):
            return finding.title, [finding.detail], finding.url
        if audience == message.audience:
            # It either comes back, or it clears, which takes this message out of the outbox.
            raise NotNow
        return None

    def _approval(self, row: Change | Schedule, event: str) -> Text | None:
        personal, own = bool(self.destination.user), row.author_id == self.access.user.pk
        name, waits = str(row).capitalize(), row.state == row.State.PROPOSED
        if event == Event.APPROVAL_WAITING:
            if not waits or (personal and (own or check_write(self.access, row.cluster, row.operations, Role.EDITOR))):
                return None
            return f"{name} waits for approval", [*_summary(row)], row.get_absolute_url()
        if waits or not row.decided_by or (personal and (not own or row.decided_by == row.actor)):
            return None
        verb, past = ("decline", "declined") if row.state == row.State.DECLINED else ("approve", "approved")
        entries = row.decisions if isinstance(row, Change) else row.history
        comment = entries.filter(action__endswith=f".{verb}").order_by("pk").values_list("reason", flat=True).last()
        lines = [f"Their comment: {comment}" if comment else "", *_summary(row)]
        return f"{name} was {past} by {row.decided_by}", lines, row.get_absolute_url()

    def _change(self, change: Change, event: str) -> Text | None:
        ends, problems = change.expires_at, change.problems
        if event in (Event.APPROVAL_WAITING, Event.APPROVAL_DECIDED):
            return self._approval(change, event)
        if event == Event.CHANGE_FAILED and change.state in FAILED:
            title = f"Change {change.pk} {'stopped partway' if change.state == Change.State.PARTIAL else 'failed'}"
        elif event == Event.LOAN_STUCK and change.loan == Change.Loan.STUCK:
            title, problems = f"The loan of change {change.pk} is due, and cannot be undone", change.loan_problems
        elif event == Event.LOAN_ENDING and change.loan == Change.Loan.RUNNING and ends:
            if ends > timezone.now() + LOAN_NOTICE:
                return None
            title, problems = f"The loan of change {change.pk} ends at {utc_time(ends)}", []
        else:
            return None
        causes = [f"Cause: {problem.message}" for problem in problems[:MAX_DETAILS]]
        return title, [*causes, *_summary(change)], change.get_absolute_url()


def _summary(row: Change | Schedule) -> Iterator[str]:
    operations, repeats = row.operations, isinstance(row, Schedule)
    yield f"It is a change to {listed(operation.name for operation in operations)}, by {row.actor}."
    if len(operations) <= MAX_DETAILS:
        for operation in operations:
            yield _edits(operation, repeats)
    if isinstance(row, Schedule):
        yield f"When: {row.weekly} ({row.time_zone})"
    else:
        if row.future_start:
            yield f"It starts at {utc_time(row.future_start)}."
        if row.expires_at and not row.loan:
            yield f"It is a loan until {utc_time(row.expires_at)}."
    if row.reason:
        yield f"Reason: {row.reason}"


def _edits(operation: Operation, relative: bool) -> str:
    if not HANDLERS[operation.kind].editable:
        return ""
    if operation.verb != "update":
        return f"It {operation.verb}s {operation.name}."
    edits = listed(f"{edit.field} {edit.text}" for edit in edits_of([operation], relative))
    return edits and f"Edits of {operation.name}: {edits}."


def _require_current(cluster: Cluster) -> None:
    if not (cluster.synced and cluster.fresh):
        raise NotNow


def _owed(access: Access, cluster: Cluster, key: str) -> Text | None:
    _require_current(cluster)
    name, scope = QuotaIdentity.name_in(key), QuotaScope(access, cluster)
    if QuotaIdentity.of(cluster, name).key != key:
        return None
    if not (details := scope.owed(name)):
        if OwedQuota.objects.filter(cluster=cluster, quota=name).exclude(ended=None).exists():
            raise NotNow
        return None
    owed = details.owed
    lines = [
        f"Since {utc_time(details.since)}, others have held the room for {counted(owed.pods, 'waiting pod')}.",
        holders_in_words(owed.holders, cluster.config) if owed.holders else "",
        f"{'Some of it' if owed.holders else 'It'} is held outside your subtree." if details.holders_withheld else "",
    ]
    title = f"Quota {name} is owed {amounts_in_words(owed.amounts)} of its min"
    return title, lines, reverse("quota", args=[cluster.name, name])
