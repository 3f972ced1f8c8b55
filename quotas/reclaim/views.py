"""The page that previews and confirms a reclaim."""

from typing import Any
from urllib.parse import urlencode

from django import forms

from koordui.accounts.base_views import ClusterRequest
from koordui.changes.editors import Editor
from koordui.changes.forms import ChangeForm
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview
from koordui.core.problems import Invalid, Problem
from quotas.engine.reclaim.search import MAX_VICTIMS
from quotas.engine.reclaim.trials import Goal
from quotas.forms.pending import WorkloadLink
from quotas.reclaim.operations import chosen_operations, confirmed_operations
from quotas.scope import QuotaScope


class ReclaimForm(ChangeForm):
    """Opening the page chooses the victims. Posting it evicts exactly those that the page showed."""

    pods = forms.Field(required=False, widget=forms.MultipleHiddenInput)
    """Each is ``namespace/name=uid``."""

    def __init__(self, request: ClusterRequest, name: str) -> None:
        super().__init__(request)
        self.scope = QuotaScope(request.access, request.cluster)
        self.quota = self.scope.quota(name)
        self.goal, self.spared = Goal(name, request.GET.get("workload", "")), request.GET.getlist("spare")

    def build_operations(self) -> list[Operation]:
        if self.request.method != "POST":
            return chosen_operations(self.request.cluster, self.goal, self.spared)
        if not 0 < len(pods := self.cleaned_data["pods"] or ()) <= MAX_VICTIMS:
            raise Invalid([Problem("invalid", "", "pods", f"A reclaim must name 1 to {MAX_VICTIMS} pods.")])
        return confirmed_operations(self.request.cluster, self.goal, dict(pod.partition("=")[::2] for pod in pods))

    def change_fields(self) -> dict[str, Any]:
        namespace, _, name = self.goal.workload.partition("/")
        rows = self.scope.pending_workloads().filter(quota=self.goal.quota, namespace=namespace, name=name)
        workload = rows.first() if name else None
        return_url = WorkloadLink.to(workload).url(self.request.cluster.name) if workload else ""
        return super().change_fields() | {"return_url": return_url}


class ReclaimView(Editor[ReclaimForm]):
    form_class = ReclaimForm
    template_name = "quotas/reclaim/page.html"

    def get_cancel_url(self) -> str:
        return self.form.quota.get_absolute_url()

    def get_preview_context(self, preview: ChangePreview) -> dict[str, Any]:
        spared = set(self.form.spared)
        workloads = {(operation.before or {})["workload"] for operation in preview.operations}
        return {
            "to_spare": [(name, self._sparing(spared | {name})) for name in sorted(workloads - spared)],
            "spared": [(name, self._sparing(spared - {name})) for name in sorted(spared)],
        }

    def _sparing(self, workloads: set[str]) -> str:
        only = [self.form.goal.workload] if self.form.goal.workload else []
        return f"{self.request.path}?{urlencode({'workload': only, 'spare': sorted(workloads)}, doseq=True)}"
