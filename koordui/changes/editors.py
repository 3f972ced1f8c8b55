"""The protocol of every page that makes a change. ``koordui/editor.js`` is its other half.

- A GET opens the form, with its preview.
- A POST from htmx gives the preview alone. With ``restore`` it gives the whole page, to bring back a kept draft.
- Any other POST saves and redirects. If nothing was saved, the form comes back with what was typed and the reason.
"""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, TypeVar

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views import View

from koordui.accounts.cluster_views import ClusterRequest
from koordui.accounts.models import Role
from koordui.changes import permissions
from koordui.changes.forms import ChangeForm
from koordui.changes.handlers import HANDLERS, differences_of, edit_digest
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.submit import Assessment, assess, submit, wait_for
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem
from koordui.core.yaml_documents import dump_yaml

SHOWN_OPERATIONS = 50
PAGE_WAIT_SECONDS = 3
"""After this the browser goes to the change's own page, which shows its progress."""

F = TypeVar("F", bound=ChangeForm)


def shown_operations(cluster: Cluster, operations: list[Operation]) -> list[dict[str, Any]]:
    """For ``changes/operations.html``."""
    return [
        {
            "kind": operation.kind,
            "name": operation.name,
            "verb": operation.verb,
            "url": operation.verb == "update" and HANDLERS[operation.kind].url(cluster.name, operation.name),
            "differences": differences_of(operation),
        }
        for operation in operations[:SHOWN_OPERATIONS]
    ]


@dataclass
class ChangePreview:
    """What a change would do. Templates have it as ``change_preview``."""

    request: ClusterRequest
    assessment: Assessment | None = None
    errors: list[Problem] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        request: ClusterRequest,
        operations: list[Operation],
        expires_at: datetime | None,
        ends_with: Change | None = None,
    ) -> "ChangePreview":
        preview = cls(request)
        try:
            preview.assessment = assess(request.access, request.cluster, operations, expires_at, ends_with)
            preview.assessment.check()
        except Invalid as invalid:
            preview.errors = invalid.problems
        return preview

    @property
    def operations(self) -> list[Operation]:
        return self.assessment.operations if self.assessment else []

    @property
    def warnings(self) -> list[Problem]:
        return self.assessment.verdict.warnings if self.assessment else []

    @property
    def shown_operations(self) -> list[dict[str, Any]]:
        return shown_operations(self.request.cluster, self.operations)

    @property
    def digest(self) -> str:
        return edit_digest(self.operations)

    @property
    def confirmed(self) -> bool:
        """Whether the request has a tick for exactly these harms."""
        return self.assessment is not None and self.request.POST.get("confirm") == self.assessment.verdict.digest

    @cached_property
    def manifests(self) -> str:
        """Of the edited objects that a GitOps tool manages."""
        harms = self.assessment.verdict.harms if self.assessment else []
        managed = {harm.object for harm in harms if harm.code == "gitops"}
        manifests = [
            HANDLERS[operation.kind].manifest(self.request.cluster, operation.name, operation.after)
            for operation in self.operations
            if operation.name in managed and operation.after
        ]
        return dump_yaml(manifests) if manifests else ""


class Editor(View, Generic[F]):
    """Route it as ``cluster_page()(SomeEditor.as_view())``. Its template includes ``changes/commit.html``."""

    request: ClusterRequest
    form_class: type[F]
    """It is made from the request and the arguments of the URL."""
    template_name: str
    notes_template = ""
    """What this editor adds to each preview, such as the messages beside its fields."""

    def get_cancel_url(self) -> str:
        raise NotImplementedError

    def get_success_url(self) -> str:
        return self.get_cancel_url()

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        """For `notes_template`. The page has it too."""
        return {}

    def get_page_context(self) -> dict[str, Any]:
        return {}

    def get_unchanged_message(self) -> str:
        return "There was nothing to change."

    def get_form(self) -> F:
        return self.form_class(self.request, **self.kwargs)

    @cached_property
    def form(self) -> F:
        return self.get_form()

    @property
    def only_proposes(self) -> bool:
        """Whether every change that this user makes in the cluster needs approval."""
        access, cluster = self.request.access, self.request.cluster
        edits = access.has(Role.EDITOR, cluster) or access.subtrees(Role.EDITOR, cluster)
        return cluster.require_approval or not edits

    def get(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        return self._page(self._preview())

    def post(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        preview = self._preview()
        if "restore" in request.POST:
            return self._page(preview)
        if request.headers.get("HX-Request"):
            return render(request, "changes/previewed.html", self._context(preview))
        return self._save(preview)

    def _preview(self) -> ChangePreview:
        try:
            operations = self.form.operations()
        except Invalid as invalid:
            return ChangePreview(self.request, errors=invalid.problems)
        preview = ChangePreview.of(self.request, operations, self.form.cleaned_data["expires_at"])
        preview.warnings.extend(self.form.warnings)
        return preview

    def _save(self, preview: ChangePreview) -> HttpResponse:
        if not preview.assessment or preview.errors:
            return self._page(preview)
        if advice := self._still_to_do(preview, preview.assessment):
            return self._page(preview, held=advice)
        try:
            fields = self.form.change_fields()
            change = submit(preview.assessment, confirm=preview.confirmed, source=Change.Source.CONSOLE, **fields)
        except Invalid as invalid:
            return self._page(preview, refusal=invalid.problems)
        if change is None:
            messages.info(self.request, self.get_unchanged_message())
            return redirect(self.get_success_url())
        wait_for(change, PAGE_WAIT_SECONDS)
        if change.unsuccessful and not change.took_effect:
            # The cluster may be why, so the form is judged afresh.
            self.form = self.get_form()
            problems = permissions.redact_change(self.request.access, change).problems
            return self._page(self._preview(), refusal=problems, failed=change)
        return redirect_after(self.request, change, self.get_success_url())

    def _still_to_do(self, preview: ChangePreview, assessment: Assessment) -> str:
        """A save can overtake its preview, and so lack what that would have asked for."""
        if self.form.unacknowledged:
            return "Look at what has changed since you began, then save again."
        if self.form.follows_cluster and (seen := self.request.POST.get("seen")) and seen != preview.digest:
            return "This is not what the last preview showed. Look at it, then save again."
        if assessment.forbidden and not self.form.cleaned_data["propose"]:
            return "You may propose this change, but not make it. Send it again to propose it."
        if assessment.verdict.harms and not preview.confirmed:
            return "Read the harm that this change does, tick the box, then save again."
        return ""

    def _context(self, preview: ChangePreview) -> dict[str, Any]:
        return {"view": self, "form": self.form, "change_preview": preview} | self.get_preview_context(preview)

    def _page(self, preview: ChangePreview, **outcome: Any) -> HttpResponse:
        context = self._context(preview) | {"cancel": self.get_cancel_url()} | self.get_page_context() | outcome
        return render(self.request, self.template_name, context)


def redirect_after(request: ClusterRequest, change: Change, done: str) -> HttpResponse:
    """To `done` if the cluster has the change, and otherwise to the change's own page."""
    if change.state == Change.State.APPLIED and change.observed:
        messages.success(request, f"Saved. The cluster has it, as change {change.pk}.")
        return redirect(done)
    return redirect("change", request.cluster.name, change.pk)
