"""The pages that change quotas, and the export."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, TypeVar

from django.conf import settings
from django.core.paginator import Page
from django.http import Http404, StreamingHttpResponse
from django.urls import reverse

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.changes.editors import Editor
from koordui.changes.models import LentObject
from koordui.changes.preview import ChangePreview
from koordui.core.digests import digest
from koordui.core.manifests import MAX_UPLOAD_BYTES
from koordui.core.yaml_documents import dump_yaml
from koordui.web.downloads import download
from koordui.web.tables import paged
from noderesources.engine.names import PLUGIN_GPU
from quotas.changes.exports import export_scope, export_sheet
from quotas.changes.operations import KIND
from quotas.engine.fields import spec_to_fields
from quotas.engine.gpu_field import MEASURED_NAMES, cards_by_name
from quotas.engine.manifests import export_yaml
from quotas.engine.records import BUILT_IN, ROOT, Quota
from quotas.engine.tree import subtrees
from quotas.forms import editors as forms
from quotas.forms.suggestions import SuggestionForm
from quotas.scope import QuotaScope
from quotas.views.editor_messages import field_notes

PARENT_CHOICES = 20
MOST_ROWS = 40
_OTHER_FIELDS = 20

F = TypeVar("F", bound=forms.ScopedForm)
T = TypeVar("T", bound=forms.QuotaTableForm)
Q = TypeVar("Q", bound=forms.QuotaForm)


class QuotaEditor(Editor[F]):
    notes_template = "quotas/editor/notes.html"

    def url_of(self, name: str) -> str:
        """The URL of a quota's page, or of the tree if `name` is empty."""
        cluster = self.request.cluster.name
        return reverse("quota", args=[cluster, name]) if name else reverse("quota-tree", args=[cluster])

    def get_cancel_url(self) -> str:
        return self.url_of(self.kwargs.get("name", ""))

    def get_parents(self) -> Collection[tuple[str, str]]:
        """Pairs of a parent, and the quota beside whose min the page says how much of that parent's min is left."""
        return ()

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        notes = field_notes(self.form, preview, self.get_parents())
        return {"field_notes": notes, "warned": " ".join(sorted(_typing_mistakes(preview)))}

    def reason_to_review(self, preview: ChangePreview) -> str:
        if reason := super().reason_to_review(preview):
            return reason
        if not _typing_mistakes(preview) <= set(self.form.cleaned_data["warned"].split()):
            return "This may have a typing mistake. Read the warning, then correct it or save again."
        return ""


def _typing_mistakes(preview: ChangePreview) -> set[str]:
    """A digest of each warning about a unit or a spelling."""
    return {digest(warning.message) for warning in preview.warnings if warning.code.startswith("suspicious_")}


class SingleQuotaEditor(QuotaEditor[Q]):
    template_name = "quotas/editor/form.html"

    def get_parents(self) -> Collection[tuple[str, str]]:
        return [(self.form.typed_parent, self.form.name), (self.form.name, self.form.name)]

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        typed = self.form.typed_parent.lower()
        parents = self.form.scope.quotas().filter(is_parent=True, name__contains=typed).exclude(name=ROOT)
        parents = parents.exclude(path__contains=f"/{self.form.name}/".replace("\0", "")).order_by("depth", "name")
        choices = parents.values_list("name", flat=True)[:PARENT_CHOICES]
        return super().get_preview_context(preview) | {"parents": choices}


class QuotaCreateView(SingleQuotaEditor[forms.QuotaCreateForm]):
    form_class = forms.QuotaCreateForm

    def get_success_url(self) -> str:
        return self.url_of(self.form.name)

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        return super().get_preview_context(preview) | {"taken": bool(self.form.scope.named([self.form.name]))}

    def get_page_context(self) -> dict[str, Any]:
        return super().get_page_context() | {"creating": True}


class QuotaUpdateView(SingleQuotaEditor[forms.QuotaEditForm]):
    form_class = forms.QuotaEditForm

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        context = super().get_preview_context(preview)
        if duplicates := self.form.stored.get(self.form.name):
            quota = duplicates[0]
            context |= {"quota": quota, "duplicates": duplicates, "deletable": quota.name not in BUILT_IN}
            context["malformed"] = [f"annotations.{key}" for key in quota.malformed]
            if quota.observed.gitops:
                context["manifest"] = export_yaml([quota])
        return context


class QuotaDeleteView(QuotaEditor[forms.QuotaDeleteForm]):
    form_class = forms.QuotaDeleteForm
    template_name = "quotas/editor/delete.html"

    def get_success_url(self) -> str:
        return self.url_of("")

    def get_page_context(self) -> dict[str, Any]:
        return {"below": sorted(subtrees(self.form.scope.records(), [self.form.name]) - {self.form.name})}


class TableEditor(QuotaEditor[T]):
    template_name = "quotas/editor/table.html"

    def get_page_context(self) -> dict[str, Any]:
        form = self.form
        statuses = {name: form.scope.status(name) for name in form.stored}
        groups = {
            key: [
                {"name": name, "status": statuses.get(name), "cells": form.cells(name, key), "resource": key}
                for name in form.opening_values
            ]
            for key in form.shown_resources
        }
        lent = LentObject.objects.filter(change__cluster=self.request.cluster, kind=KIND, name__in=form.stored)
        return {"groups": groups, "lent": sorted(set(lent.values_list("name", flat=True)))}


class RebalanceView(TableEditor[forms.RebalanceForm]):
    """A table of a parent and its children. For the root, it has only the top-level quotas."""

    @property
    def parent(self) -> str:
        return "" if self.kwargs["name"] == ROOT else str(self.kwargs["name"])

    @cached_property
    def parent_and_children(self) -> tuple[list[Quota], list[Quota]]:
        """The quotas that have the parent's name, and the children."""
        scope = QuotaScope(self.request.access, self.request.cluster)
        name, quotas = self.kwargs["name"], scope.records()
        parents = [quota for quota in quotas if quota.name == self.parent]
        if self.parent and not parents:
            raise Http404(scope.no_such_quota)
        return parents, [quota for quota in quotas if quota.parent == name and quota.name not in (*BUILT_IN, name)]

    @cached_property
    def page(self) -> "Page[str]":
        parents, children = self.parent_and_children
        matching = forms.RebalanceSearchForm(self.request.GET).matches(child.name for child in children)
        # Django limits the number of fields in a form.
        resources = forms.resources_of(*(spec_to_fields(quota.name, quota.spec) for quota in parents or children))
        groups = len(resources) + (not MEASURED_NAMES.isdisjoint(resources))
        rows = (settings.DATA_UPLOAD_MAX_NUMBER_FIELDS - _OTHER_FIELDS) // (len(forms.AMOUNT_FIELDS) * groups or 1)
        return paged(self.request, matching, max(min(MOST_ROWS, rows - 1), 1))

    def get_form(self) -> forms.RebalanceForm:
        return forms.RebalanceForm(self.request, filter(None, [self.parent, *self.page]))

    def get_cancel_url(self) -> str:
        return self.url_of(self.parent)

    def get_parents(self) -> Collection[tuple[str, str]]:
        return [(self.parent, self.parent)] if self.parent else []

    def get_page_context(self) -> dict[str, Any]:
        context = {
            "parent": self.parent,
            "rebalancing": True,
            "page": self.page,
            "children": len(self.parent_and_children[1]),
            "gpu_rows": [self._gpu_row(name, gpus.cells) for name, gpus in self.form.gpus.items()],
        }
        return super().get_page_context() | context

    def _gpu_row(self, name: str, cells: list[dict[str, str]]) -> dict[str, Any]:
        """Its usage and runtime are those of the name under which the quota uses the most cards."""
        status = self.form.scope.status(name)
        used = cards_by_name(dict.fromkeys(status.quota.max, 0) | status.used) if status else {}
        resource = max(used, key=used.__getitem__, default=PLUGIN_GPU)
        return {"name": name, "status": status, "cells": cells, "resource": resource}


class SuggestionView(TableEditor[SuggestionForm]):
    """The quotas of a suggested change, with the suggestion filled in."""

    form_class = SuggestionForm

    def get_cancel_url(self) -> str:
        return self.form.return_url or super().get_cancel_url()

    def get_parents(self) -> Collection[tuple[str, str]]:
        return [(name, name) for name, values in self.form.opening_values.items() if values["is_parent"]]


class QuotaImportView(QuotaEditor[forms.ImportForm]):
    form_class = forms.ImportForm
    template_name = "quotas/editor/import.html"

    def get_page_context(self) -> dict[str, Any]:
        return {"limit": MAX_UPLOAD_BYTES}


@cluster_page()
def export(request: ClusterRequest) -> StreamingHttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    if request.GET.get("format") == "csv":
        return export_sheet(scope)
    manifests = dump_yaml(export_scope(scope))
    return download(f"{request.cluster.name}-quotas.yaml", "application/yaml; charset=utf-8", [manifests])
