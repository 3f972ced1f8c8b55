"""The policies at a glance, the editor and a policy's history."""

from typing import Any

from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import reverse
from django.views.decorators.http import require_GET, require_http_methods

from koordui.accounts.models import Role
from koordui.accounts.scope import ClusterRequest, cluster_page
from koordui.changes.editing import edit
from koordui.changes.history import object_history
from koordui.cluster.sources import SLO
from koordui.core.problems import Problem
from koordui.web.failures import failure
from noderesources.engine.fields import COLOCATION, KEYS
from noderesources.policies.documents import KIND
from noderesources.policies.editor import Editor
from noderesources.policies.standing import standings


@require_GET
@cluster_page(Role.VIEWER)
def policies(request: ClusterRequest) -> HttpResponse:
    found = standings(request.cluster)
    context = {"standings": found.values(), "colocation": found[COLOCATION], "config": SLO.first(request.cluster)}
    return render(request, "policies/policies.html", context)


def _heading(request: ClusterRequest, kind: str) -> dict[str, Any]:
    return {"kind": kind, "standing": standings(request.cluster)[kind], "config": SLO.first(request.cluster)}


def _require_kind(kind: str) -> None:
    if kind not in KEYS:
        raise Http404("There is no such policy.")


@require_GET
@cluster_page(Role.VIEWER)
def history(request: ClusterRequest, kind: str) -> HttpResponse:
    _require_kind(kind)
    return render(request, "policies/history.html", _heading(request, kind) | object_history(request, KIND, kind))


@require_http_methods(["GET", "POST"])
@cluster_page(Role.VIEWER)
def policy(request: ClusterRequest, kind: str) -> HttpResponse:
    _require_kind(kind)
    try:
        editor = Editor.of(request, kind)
        if action := request.POST.get("action"):
            editor.act(action)
    except (LookupError, ValueError):
        return failure(request, 400, Problem("invalid", "", "", "This form cannot be read. Reload the page."))
    if action:
        # The preview follows by itself, so that a button answers at once however many nodes there are.
        response = render(request, "policies/draft.html", editor.context())
        response["HX-Trigger-After-Swap"] = "preview"
        return response
    done = reverse("policy", args=[request.cluster.name, kind])
    attempt = edit(request, editor.operations, lambda: done)
    if attempt.response and not request.headers.get("HX-Request"):
        return attempt.response
    context = editor.context(attempt)
    if attempt.response:
        attempt.response.write(render_to_string("policies/notes.html", context, request))
        return attempt.response
    return render(request, "policies/policy.html", context | _heading(request, kind))
