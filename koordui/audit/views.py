from collections.abc import Mapping
from typing import Any

from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from koordui.accounts.access import Access, access_of
from koordui.accounts.cluster_views import ClusterRequest
from koordui.accounts.models import QuotaIdentity
from koordui.audit.filters import MAX_SEARCH, EntryFilter
from koordui.audit.history import History, actions, entries_of_quota
from koordui.audit.models import AuditEntry
from koordui.changes.merge import differences
from koordui.changes.models import Change
from koordui.changes.permissions import visible_changes
from koordui.core.problems import Invalid

PAGE_SIZE = 25
TONES = {"applied": "ok", "proposed": "info", "queued": "info", "conflict": "warn", "expired": "warn"}
TONES |= {"approved": "info", "applying": "info", "declined": "", "cancelled": ""}


@require_safe
def audit(request: HttpRequest) -> HttpResponse:
    context = {
        "history": _page(request, request.GET),
        "filtered": any(request.GET.get(name) for name in EntryFilter.base_filters),
        "actions": actions(),
        "outcomes": EntryFilter.base_filters["outcome"].extra["choices"],
        "max_search": MAX_SEARCH,
    }
    return render(request, "audit/audit.html", context)


def object_history(request: ClusterRequest, kind: str, name: str) -> dict[str, Any]:
    """The context of ``audit/entries.html`` for one object of ``request.cluster``."""
    own = (
        entries_of_quota(QuotaIdentity.of(request.cluster, name))
        if kind == "quota"
        else Q(action__startswith=f"{kind}.")
    )
    page = _page(request, {"cluster": request.cluster.name, "object": name}, own)
    return {"history": page | {"object": name}}


def _readable_changes(access: Access, entries: list[AuditEntry]) -> set[int]:
    """An entry can be within the reader's subtree when the rest of its change is not."""
    numbers = {entry.change for entry in entries if entry.change}
    clusters = access.clusters().filter(name__in={entry.cluster for entry in entries})
    return {
        pk for at in clusters for pk in visible_changes(access, at).filter(pk__in=numbers).values_list("pk", flat=True)
    }


def _loans(entries: list[AuditEntry]) -> dict[int, Change]:
    """Whoever may read an entry learns that its change is a loan, even if they may not read the rest of the change."""
    loans = Change.objects.filter(pk__in={entry.change for entry in entries if entry.change}, expires_at__isnull=False)
    return {loan.pk: loan for loan in loans.only("expires_at", "loan")}


def _page(request: HttpRequest, query: Mapping[str, Any], *conditions: Q) -> dict[str, Any]:
    asked = request.GET.get("page", "")[:9]
    number = max(int(asked), 1) if asked.isdecimal() else 1
    offset = (number - 1) * PAGE_SIZE
    try:
        found = History(access_of(request), query, *conditions).slice(offset, PAGE_SIZE)
    except Invalid as error:
        return {"problems": error.problems}
    return {
        "rows": [(e, differences(e.before, e.after), TONES.get(e.outcome, "bad")) for e in found.entries],
        "found": found,
        "readable": _readable_changes(access_of(request), found.entries),
        "loans": _loans(found.entries),
        "number": number,
        "first": offset + 1,
        "last": offset + len(found.entries),
    }
