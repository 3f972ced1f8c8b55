"""Finds the findings that have appeared or cleared. They are computed once for all who see the same quotas."""

import time
from collections.abc import Mapping
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.notifications import outbox
from koordui.notifications.models import FINDING_EVENTS, Destination, Event, FindingState, Message, SeenFindings
from koordui.notifications.recipients import WHOLE, access_for, audience_of, viewer_of
from koordui.overview.findings import all_findings
from koordui.web.findings import Finding

APPEARS_AFTER, CLEARS_AFTER = timedelta(minutes=2), timedelta(minutes=10)
"""A finding must be there, or be gone, at every check for this long. So one that flaps makes one message at most."""
SECONDS_PER_PASS = 1.0
"""A pass ends after this long, and the next begins with the audiences that have waited longest."""
_WITH_OWN_EVENTS = {
    "waiting_approvals",
    "proposed_schedules",
    "failed_changes",
    "partial_changes",
    "stuck_loans",
    "quota_owed",
    "waiting_on_borrowed",
}


def findings_of(audience: str, cluster: Cluster) -> dict[str, Finding]:
    """By code. Where several have one code, this has the most severe."""
    found = all_findings(viewer_of(audience, cluster), cluster)
    return {finding.code: finding for finding in reversed(found) if finding.code not in _WITH_OWN_EVENTS}


def debounce(
    before: Mapping[str, FindingState], titles: Mapping[str, str], now: float
) -> tuple[dict[str, FindingState], dict[str, FindingState]]:
    """`titles` has the findings that are there now. Returns the states to keep, and those that have just turned."""
    kept, turned = {}, {}
    for code in {**before, **titles}:
        present, state = code in titles, before.get(code, FindingState("", False))
        title = titles.get(code, state.title)
        since = now if state.differs_since is None else min(state.differs_since, now)
        if present != state.announced and now - since < (APPEARS_AFTER if present else CLEARS_AFTER).total_seconds():
            kept[code] = FindingState(title, state.announced, since)
            continue
        if present:
            kept[code] = FindingState(title, True)
        if present != state.announced:
            turned[code] = FindingState(title, present)
    return kept, turned


def collect() -> None:
    subscribed = [one for one in Destination.objects.subscribed() if not FINDING_EVENTS.isdisjoint(one.events)]
    accesses = [(destination, access_for(destination)) for destination in subscribed]
    clusters = {cluster.pk: cluster for cluster in Cluster.objects.filter(configured=True)}
    audiences = grouped(
        ((cluster.pk, audience), destination)
        for cluster in clusters.values()
        for destination, access in accesses
        if (audience := audience_of(access, cluster))
    )
    rows = {(row.cluster_id, row.audience): row for row in SeenFindings.objects.all()}
    if unused := [row.pk for key, row in rows.items() if key not in audiences]:
        SeenFindings.objects.filter(pk__in=unused).delete()

    def urgency(key: tuple[int, str]) -> tuple[bool, float]:
        return key[1] != WHOLE, rows[key].checked.timestamp() if key in rows else 0

    deadline = time.monotonic() + SECONDS_PER_PASS
    for key in sorted(audiences, key=urgency):
        cluster, audience = clusters[key[0]], key[1]
        if cluster.synced and cluster.fresh:
            _check(cluster, audience, rows.get(key), audiences[key], timezone.now())
            if audience != WHOLE and time.monotonic() > deadline:
                return


def _check(
    cluster: Cluster, audience: str, row: SeenFindings | None, destinations: list[Destination], now: datetime
) -> None:
    titles = {code: finding.title for code, finding in findings_of(audience, cluster).items()}
    # The watcher may have started again meanwhile, and then some rows were missing.
    cluster.refresh_from_db()
    if not (cluster.synced and cluster.fresh):
        return
    if row is None or row.checked < min(destination.since for destination in destinations):
        # What was there before anyone subscribed is not news.
        states = {code: FindingState(title, True) for code, title in titles.items()}
        SeenFindings.objects.update_or_create({"states": states, "checked": now}, cluster=cluster, audience=audience)
        return
    states, turned = debounce(row.states, titles, now.timestamp())
    with transaction.atomic():
        if SeenFindings.objects.filter(pk=row.pk, checked=row.checked).update(states=states, checked=now):
            for code, state in turned.items():
                _announce(cluster, audience, code, state, destinations)


def _announce(cluster: Cluster, audience: str, code: str, state: FindingState, destinations: list[Destination]) -> None:
    """If the opposite message has not been sent yet, the two cancel out."""
    event = Event.FINDING_APPEARED if state.announced else Event.FINDING_CLEARED
    opposite = Message.objects.filter(
        destination__in=destinations, cluster=cluster, event__in=FINDING_EVENTS - {event}, subject=code
    )
    untold = set(opposite.values_list("destination", flat=True))
    opposite.delete()
    about = {"cluster": cluster, "event": event, "subject": code, "audience": audience, "title": state.title}
    told = (destination for destination in destinations if event in destination.events and destination.pk not in untold)
    outbox.add([Message(destination=destination, **about) for destination in told])
