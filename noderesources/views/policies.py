"""The policies at a glance, the editor and a policy's history."""

from typing import Any

from django.http import Http404, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_GET

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.audit.views import object_history
from koordui.changes.editors import Editor
from koordui.changes.preview import ChangePreview
from koordui.cluster.watches import NODES, SLO
from koordui.core.problems import Problem
from koordui.web.views import error_response
from noderesources.changes.operations import KIND
from noderesources.engine.fields import COLOCATION, CONFIG_KEYS
from noderesources.forms import fieldsets
from noderesources.forms.policy import PolicyForm
from noderesources.status import policy_statuses


@require_GET
@cluster_page(Role.VIEWER)
def policies(request: ClusterRequest) -> HttpResponse:
    found = policy_statuses(request.cluster)
    context = {"standings": found.values(), "colocation": found[COLOCATION], "config": SLO.first(request.cluster)}
    return render(request, "noderesources/policies/policies.html", context)


def _heading(request: ClusterRequest, kind: str) -> dict[str, Any]:
    return {"kind": kind, "standing": policy_statuses(request.cluster)[kind], "config": SLO.first(request.cluster)}


def _require_kind(kind: str) -> None:
    if kind not in CONFIG_KEYS:
        raise Http404("There is no such policy.")


@require_GET
@cluster_page(Role.VIEWER)
def history(request: ClusterRequest, kind: str) -> HttpResponse:
    _require_kind(kind)
    return render(
        request, "noderesources/policies/history.html", _heading(request, kind) | object_history(request, KIND, kind)
    )


class PolicyEditor(Editor[PolicyForm]):
    form_class = PolicyForm
    template_name = "noderesources/policies/policy.html"
    notes_template = "noderesources/policies/notes.html"

    def post(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        try:
            form = self.form
            if action := request.POST.get("action"):
                form.act(action)
        except (LookupError, ValueError):
            return error_response(
                request, 400, Problem("invalid", "", "", "This form cannot be read. Reload the page.")
            )
        if not action:
            return super().post(request, **kwargs)
        # The preview follows by itself, so that a button answers at once however many nodes there are.
        context = {"form": form} | self.get_preview_context(ChangePreview(request.access, request.cluster))
        response = render(request, "noderesources/policies/draft.html", context)
        response["HX-Trigger-After-Swap"] = "preview"
        return response

    def get_cancel_url(self) -> str:
        return reverse("policies", args=[self.request.cluster.name])

    def get_success_url(self) -> str:
        return reverse("policy", args=[self.request.cluster.name, self.form.kind])

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        draft = self.form.draft
        nodes = list(NODES.records(self.request.cluster).values()) if len(draft.sections) > 1 else []
        parts = fieldsets.build_fieldsets(draft, nodes)
        fieldsets.place_messages(parts, preview.errors, preview.warnings)
        return {"parts": parts, "errors": preview.errors, "nodes": len(nodes), "labels": fieldsets.label_keys(nodes)}

    def get_page_context(self) -> dict[str, Any]:
        return _heading(self.request, self.form.kind)


@cluster_page(Role.VIEWER)
def policy(request: ClusterRequest, kind: str) -> HttpResponseBase:
    _require_kind(kind)
    return PolicyEditor.as_view()(request, kind=kind)
