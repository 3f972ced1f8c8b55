"""The policy editor."""

from typing import Any

from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import reverse

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.changes.editors import Editor
from koordui.changes.preview import ChangePreview
from koordui.cluster.watches import NODES
from koordui.core.problems import Problem
from koordui.web.views import error_response
from noderesources import snapshot
from noderesources.changes.helm import upgrade_warnings
from noderesources.engine.checks import range_errors_of_readable_fields
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.forms.editors import PolicyForm
from noderesources.forms.fieldsets import attach_messages, build_fieldsets, common_label_keys
from noderesources.policy_status import require_kind
from noderesources.views.policies import policy_context, refusal_if_unread


class PolicyEditor(Editor[PolicyForm]):
    form_class = PolicyForm
    template_name = "noderesources/policies/editor.html"
    notes_template = "noderesources/policies/parts/preview_updates.html"

    def post(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        try:
            form = self.form
            if action := form["action"].data:
                form.apply_action(action)
        except (LookupError, ValueError):
            problem = Problem("invalid", "", "", "This form cannot be read. Reload the page.")
            return error_response(request, 400, problem)
        if not action:
            return super().post(request, **kwargs)
        # The browser asks for the preview separately, so that a button responds at once in a large cluster.
        context = {"form": form} | self.get_preview_context(ChangePreview(request.access, request.cluster))
        response = render(request, "noderesources/policies/parts/document.html", context)
        response["HX-Trigger-After-Swap"] = "preview"
        return response

    def get_preview(self) -> ChangePreview:
        """Adds the range errors that a type error hides, so that the form marks every wrong field at once."""
        preview = super().get_preview()
        # The page shows these above the form, even before the first edit.
        preview.validation.warnings = [warning for warning in preview.warnings if not warning.code.startswith("helm_")]
        if any(problem.code == "malformed" and problem.field for problem in preview.errors):
            stored = snapshot.config_map_data(self.request.cluster)
            edited = self.form.document
            preview.errors.extend(range_errors_of_readable_fields(edited.kind, edited.text(), stored, edited.release))
        return preview

    def get_cancel_url(self) -> str:
        return reverse("policies", args=[self.request.cluster.name])

    def get_success_url(self) -> str:
        return reverse("policy", args=[self.request.cluster.name, self.form.kind])

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        document = self.form.document
        nodes = list(NODES.records(self.request.cluster).values()) if len(document.sections) > 1 else []
        fieldsets = build_fieldsets(document, nodes)
        attach_messages(fieldsets, preview.errors, preview.warnings)
        return {
            "fieldsets": fieldsets,
            "errors": preview.errors,
            "node_count": len(nodes),
            "label_keys": common_label_keys(nodes),
        }

    def get_page_context(self) -> dict[str, Any]:
        context = policy_context(self.request, self.form.kind)
        helm_warnings = upgrade_warnings(self.request.cluster, context["config_map"], [CONFIG_KEYS[self.form.kind]])
        return context | {"full_page": True, "helm_warnings": list(helm_warnings)}


@cluster_page(Role.VIEWER)
def policy(request: ClusterRequest, kind: str) -> HttpResponseBase:
    require_kind(kind)
    return refusal_if_unread(request) or PolicyEditor.as_view()(request, kind=kind)
