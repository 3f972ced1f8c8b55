"""The base view of every page that makes a change. ``koordui/editor.js`` is its counterpart in the browser.

- A GET shows the form and its preview.
- A POST from htmx returns only the preview. With ``restore`` it returns the whole page, filled in with a kept draft.
- Any other POST saves and redirects. If nothing was saved, the form comes back with what was typed and the reason.
"""

from functools import cached_property
from typing import Any, Generic, TypeVar

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views import View

from koordui.accounts.base_views import ClusterRequest
from koordui.accounts.models import Role
from koordui.changes.forms import ChangeForm
from koordui.changes.models import Change, Schedule
from koordui.changes.operations import Operation
from koordui.changes.permissions import redact_change, result_url
from koordui.changes.preview import ChangePreview
from koordui.changes.schedules import actions as schedules
from koordui.changes.schedules.preview import preview_new_schedule, preview_timed
from koordui.changes.submit import submit, wait_for
from koordui.core.problems import Invalid, ValidationResult

PAGE_WAIT_SECONDS = 3
"""After this long the browser goes to the change's own page, which shows its progress."""

F = TypeVar("F", bound=ChangeForm)


class Editor(View, Generic[F]):
    """Route it through `cluster_page`. Its template includes ``changes/parts/save.html``."""

    request: ClusterRequest
    form_class: type[F]
    """Its constructor gets the request and the arguments of the URL."""
    template_name: str
    notes_template = ""
    """What this editor adds to each preview, such as the messages beside its fields."""

    def get(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        return self.render_page(self.get_preview())

    def post(self, request: ClusterRequest, **kwargs: Any) -> HttpResponse:
        preview = self.get_preview()
        if self.form.cleaned_data.get("restore"):
            return self.render_page(preview)
        if request.headers.get("HX-Request"):
            return render(request, "changes/preview_response.html", self._context(preview))
        return self.save(preview)

    def get_preview(self) -> ChangePreview:
        access, cluster = self.request.access, self.request.cluster
        try:
            operations, typed = self.form.operations(), self.form.cleaned_data
            if typed["weekly"]:
                preview = self.preview_weekly(operations)
            else:
                preview = preview_timed(access, cluster, operations, typed["expires_at"], typed["starts_at"])
        except Invalid as invalid:
            return ChangePreview(access, cluster, validation=ValidationResult(errors=invalid.problems))
        preview.warnings.extend(self.form.warnings)
        return preview

    def preview_weekly(self, operations: list[Operation]) -> ChangePreview:
        typed = self.form.cleaned_data
        schedule = Schedule(cluster=self.request.cluster, weekly=typed["weekly"], time_zone=str(typed["time_zone"]))
        return preview_new_schedule(self.request.access, schedule, operations)

    def save(self, preview: ChangePreview) -> HttpResponse:
        if preview.errors:
            return self.render_page(preview)
        if reason := self.reason_to_review(preview):
            return self.render_page(preview, reason_to_review=reason)
        try:
            if preview.schedule:
                fields = {name: self.form.cleaned_data[name] for name in ("reason", "propose")}
                return redirect(schedules.save(self.request.access, preview, confirm=self._confirms(preview), **fields))
            change = submit(
                preview, confirm=self._confirms(preview), source=Change.Source.CONSOLE, **self.form.change_fields()
            )
        except Invalid as invalid:
            return self.render_page(preview, save_errors=invalid.problems)
        if change is None:
            messages.info(self.request, self.get_unchanged_message())
            return redirect(self.get_success_url())
        wait_for(change, PAGE_WAIT_SECONDS)
        if change.unsuccessful and not change.took_effect:
            # The cluster has probably changed, so the form is checked against it again.
            self.form = self.get_form()
            problems = redact_change(self.request.access, change).problems
            return self.render_page(self.get_preview(), save_errors=problems, failed_change=change)
        return redirect_after_save(self.request, change, self.get_success_url())

    def reason_to_review(self, preview: ChangePreview) -> str:
        """A quick user can save before the preview arrives, and so miss something that it would have asked of them."""
        form = self.form
        if form.unacknowledged:
            return "Look at what has changed since you began, then save again."
        if form.follows_cluster and form.cleaned_data["seen"] not in ("", preview.digest):
            return "This is not what the last preview showed. Look at it, then save again."
        if preview.forbidden and not form.cleaned_data["propose"]:
            return "You may propose this change, but not make it. Send it again to propose it."
        if preview.harms and not self._confirms(preview):
            return "Read the harmful effects of this change, tick the box, then save again."
        return ""

    def render_page(self, preview: ChangePreview, **context: Any) -> HttpResponse:
        context = self._context(preview) | {"cancel": self.get_cancel_url()} | self.get_page_context() | context
        return render(self.request, self.template_name, context)

    def _confirms(self, preview: ChangePreview) -> bool:
        """Whether the box is ticked for exactly these harms."""
        return self.form.cleaned_data.get("confirm") == preview.validation.digest

    def _context(self, preview: ChangePreview) -> dict[str, Any]:
        context = {"view": self, "form": self.form, "change_preview": preview, "confirmed": self._confirms(preview)}
        return context | self.get_preview_context(preview)

    @cached_property
    def form(self) -> F:
        return self.get_form()

    @property
    def only_proposes(self) -> bool:
        """Whether every change that this user makes in the cluster needs approval."""
        access, cluster = self.request.access, self.request.cluster
        return cluster.require_approval or not access.has_anywhere(Role.EDITOR, cluster)

    # Subclasses override the methods below.

    def get_form(self) -> F:
        return self.form_class(self.request, **self.kwargs)

    def get_cancel_url(self) -> str:
        raise NotImplementedError

    def get_success_url(self) -> str:
        return self.get_cancel_url()

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        """The context of `notes_template`. The page gets it too."""
        return {}

    def get_page_context(self) -> dict[str, Any]:
        return {}

    def get_unchanged_message(self) -> str:
        return "There was nothing to change."


def redirect_after_save(request: ClusterRequest, change: Change, success_url: str) -> HttpResponse:
    """If the change is applied, goes to its workload or else to `success_url`. Otherwise it goes to its own page."""
    if change.state == Change.State.APPLIED and change.observed:
        messages.success(request, f"Saved and applied, as change {change.pk}.")
        return redirect(result_url(request.access, change) or success_url)
    return redirect(change)
