"""The list of the three node policies, and the history of one."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.audit.views import object_history
from koordui.cluster.watches import SLO
from koordui.core.problems import Problem
from koordui.web.views import error_response
from noderesources.changes.operations import KIND
from noderesources.policy_status import policy_statuses, require_kind
from noderesources.snapshot import why_unread


@require_GET
@cluster_page(Role.VIEWER)
def policies(request: ClusterRequest) -> HttpResponse:
    unread = why_unread(request.cluster)
    statuses = () if unread else policy_statuses(request.cluster).values()
    context = {"statuses": statuses, "unread": unread, "config_map": SLO.first(request.cluster)}
    return render(request, "noderesources/policies/list.html", context)


def refusal_if_unread(request: ClusterRequest) -> HttpResponse | None:
    reason = why_unread(request.cluster)
    return error_response(request, 409, Problem("not_synced", "", "", reason)) if reason else None


def policy_context(request: ClusterRequest, kind: str) -> dict[str, Any]:
    """The context of ``policies/base.html``, which the editor and the history share."""
    return {"kind": kind, "status": policy_statuses(request.cluster)[kind], "config_map": SLO.first(request.cluster)}


@require_GET
@cluster_page(Role.VIEWER)
def history(request: ClusterRequest, kind: str) -> HttpResponse:
    require_kind(kind)
    if refusal := refusal_if_unread(request):
        return refusal
    context = policy_context(request, kind) | object_history(request, KIND, kind)
    return render(request, "noderesources/policies/history.html", context)
