from collections.abc import Mapping
from typing import Any

from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from koordui.accounts.access import Access, access_of
from koordui.accounts.base_views import ClusterRequest
from koordui.accounts.models import QuotaIdentity
from koordui.audit.filters import EntryFilter
from koordui.audit.forms import PageNumberForm
from koordui.audit.history import History, distinct_actions, entries_of_quota
from koordui.audit.models import AuditEntry
from koordui.changes.merge import differences
from koordui.changes.models import Change
from koordui.changes.permissions import visible_changes
from koordui.core.problems import Invalid

PAGE_SIZE = 25
OUTCOME_TONES = {"applied": "ok", "conflict": "warn", "expired": "warn", "declined": "", "cancelled": ""}
OUTCOME_TONES |= dict.fromkeys(["proposed", "approved", "scheduled", "started", "queued", "applying"], "info")
"""The colour of each outcome's badge. Any other outcome is a failure."""


@require_safe
def entry_list(request: HttpRequest) -> HttpResponse:
    context = {
        "history": _history_context(request, request.GET),
        "filter_form": EntryFilter(request.GET, AuditEntry.objects.none()).form,
        "actions": distinct_actions(),
    }
    return render(request, "audit/entry_list.html", context)


def object_history(request: ClusterRequest, kind: str, name: str) -> dict[str, Any]:
    """The context of ``audit/parts/entry_table.html`` for one object of ``request.cluster``."""
    own = (
        entries_of_quota(QuotaIdentity.of(request.cluster, name))
        if kind == "quota"
        else Q(action__startswith=f"{kind}.")
    )
    page = _history_context(request, {"cluster": request.cluster.name, "object": name}, own)
    return {"history": page | {"object": name}}


def _readable_changes(access: Access, entries: list[AuditEntry]) -> set[int]:
    """The changes that the user may open. An entry can be in their subtree when the rest of its change is not."""
    numbers = {entry.change for entry in entries if entry.change}
    return {
        number
        for cluster in access.clusters().filter(name__in={entry.cluster for entry in entries})
        for number in visible_changes(access, cluster).filter(pk__in=numbers).values_list("pk", flat=True)
    }


def _loans(entries: list[AuditEntry]) -> dict[int, Change]:
    """Whoever may read an entry learns that its change is a loan, even if they may not read the rest of the change."""
    loans = Change.objects.filter(expires_at__isnull=False).only("expires_at", "loan")
    return loans.in_bulk({entry.change for entry in entries if entry.change})


def _history_context(request: HttpRequest, query: Mapping[str, Any], *conditions: Q) -> dict[str, Any]:
    number = PageNumberForm(request.GET).number()
    offset = (number - 1) * PAGE_SIZE
    try:
        page = History(access_of(request), query, *conditions).page(offset, PAGE_SIZE)
    except Invalid as error:
        return {"problems": error.problems}
    return {
        "rows": [
            (entry, differences(entry.before, entry.after), OUTCOME_TONES.get(entry.outcome, "bad"))
            for entry in page.entries
        ],
        "page": page,
        "readable": _readable_changes(access_of(request), page.entries),
        "loans": _loans(page.entries),
        "number": number,
        "first": offset + 1,
        "last": offset + len(page.entries),
    }
