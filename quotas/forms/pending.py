"""The form that checks whether pasted workloads would be admitted."""

from django import forms

from koordui.core.manifests import Manifest, read_manifests
from koordui.core.problems import Invalid, Problem
from koordui.web.forms import require_valid
from quotas.engine.workload_manifests import WORKLOAD_KINDS

MAX_PASTED_BYTES = 2**20
MAX_PASTED_WORKLOADS = 10


class WorkloadCheckForm(forms.Form):
    manifest = forms.CharField(strip=False, error_messages={"required": "Paste a manifest."})
    namespace = forms.CharField(required=False)

    def workloads(self) -> list[Manifest]:
        """Raises Invalid."""
        require_valid(self)
        manifests = read_manifests(self.cleaned_data["manifest"].encode(), "The manifest", MAX_PASTED_BYTES)
        workloads = [manifest for manifest in manifests if manifest.kind in WORKLOAD_KINDS]
        if not 0 < len(workloads) <= MAX_PASTED_WORKLOADS:
            message = (
                f"Paste from 1 to {MAX_PASTED_WORKLOADS} objects of these kinds: {', '.join(WORKLOAD_KINDS)}. "
                f"This text has {len(workloads)}."
            )
            raise Invalid([Problem("invalid_workload", "", "", message)])
        return workloads
