"""The pages that explain why pods are pending, and check whether new pods would be admitted."""

from typing import Any

from django import forms
from django.core.exceptions import PermissionDenied
from django.db.models import Sum
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.core.manifests import Manifest, read_manifests
from koordui.core.problems import Invalid, Problem
from koordui.web.tables import ordered, paged
from quotas.engine.workloads import WORKLOAD_KINDS, pod_from_manifest
from quotas.filters import CHECK_CONDITIONS, CHECK_RESULTS, PendingWorkloadFilter
from quotas.forms import suggestion_url
from quotas.scope import QuotaCheck, QuotaScope

MAX_PASTED_BYTES = 2**20
MAX_PASTED_WORKLOADS = 10
_WORKLOADS_PER_PAGE = 25
_CAUSE_HEADINGS = {
    "own_max": "Limited by the quota's own max",
    "ancestor": "Limited by an ancestor",
    "sibling": "Limited by what other quotas claim",
    "weight": "Limited by a weight of zero",
    "min": "Limited by min, because the pods are non-preemptible",
    "cluster": "Limited by the size of the cluster",
    "budget": "Limited by a budget",
}


class WorkloadCheckForm(forms.Form):
    manifest = forms.CharField(strip=False, error_messages={"required": "Paste a manifest."})
    namespace = forms.CharField(required=False)

    def workloads(self) -> list[Manifest]:
        """Raises Invalid."""
        if not self.is_valid():
            raise Invalid([Problem("invalid", "", name, str(errors[0])) for name, errors in self.errors.items()])
        manifests = read_manifests(self.cleaned_data["manifest"].encode(), "The manifest", MAX_PASTED_BYTES)
        workloads = [manifest for manifest in manifests if manifest.kind in WORKLOAD_KINDS]
        if not 0 < len(workloads) <= MAX_PASTED_WORKLOADS:
            message = (
                f"Paste from 1 to {MAX_PASTED_WORKLOADS} objects of these kinds: {', '.join(WORKLOAD_KINDS)}. "
                f"This text has {len(workloads)}."
            )
            raise Invalid([Problem("invalid_workload", "", "", message)])
        return workloads


@cluster_page()
def pending(request: ClusterRequest) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    filters = PendingWorkloadFilter(request.GET, scope.pending_workloads(), request=request)
    workloads = filters.qs.defer("pod_sets").prefetch_related("cluster")
    workloads = ordered(request, workloads, ("name", "quota", "since"), "admitted", "since", "pk")
    page = paged(request, workloads, _WORKLOADS_PER_PAGE)
    # Each tab counts its own pods, so the counts apply every filter except the chosen tab.
    counts = PendingWorkloadFilter(filters.applied | {"verdict": ""}, filters.queryset, request=request).qs.aggregate(
        all_pods=Sum("pod_count", default=0),
        **{f"{key}_pods": Sum("pod_count", filter=condition, default=0) for key, condition in CHECK_CONDITIONS.items()},
    )
    context = {
        "filters": filters.applied,
        "page": page,
        "rows": [
            {
                "workload": workload,
                "admission": scope.redact_admission(workload.admission),
                "budget": workload.budget and scope.redact_admission(workload.budget),
                "scheduler_message": scope.outside_text(workload.scheduler_message),
            }
            for workload in page
        ],
        "linkable": scope.linkable(workload.quota for workload in page),
        "total": counts["all_pods"],
        "results": [(key, label, counts[f"{key}_pods"]) for key, label in CHECK_RESULTS.items()],
        "decorator_problems": scope.decorator_problems(),
    }
    return render(request, "quotas/pending.html", context)


@cluster_page()
def workload(request: ClusterRequest, id: int) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    try:
        workload, check = scope.check_pending(id)
    except Http404:
        # An open page ends up here when its pods get scheduled, so it says that instead of showing an error.
        return render(request, "quotas/pending_workload.html", status=404)
    context = {
        "workload": workload,
        "scheduler_message": scope.outside_text(workload.scheduler_message),
        "pod_sets": [(pod_set.pods, scope.redact_admission(pod_set.admission)) for pod_set in workload.pod_sets],
        "check": _check_context(scope, check),
    }
    return render(request, "quotas/pending_workload.html", context)


@require_POST
@cluster_page()
def check(request: ClusterRequest) -> HttpResponse:
    """Checks pasted manifests against their quotas. It writes nothing."""
    scope, form = QuotaScope(request.access, request.cluster), WorkloadCheckForm(request.POST)
    context: dict[str, Any] = {}
    try:
        workloads = form.workloads()
        context["checks"] = [_check_manifest(scope, manifest, form.cleaned_data["namespace"]) for manifest in workloads]
    except Invalid as error:
        context["problems"] = error.problems
    except PermissionDenied as error:
        context["problems"] = [Problem("forbidden", "", "", str(error))]
    return render(request, "quotas/parts/check_result.html", context)


def _check_manifest(scope: QuotaScope, manifest: Manifest, default_namespace: str) -> dict[str, Any]:
    content = manifest.content()
    if default_namespace:
        content["metadata"] = {"namespace": default_namespace, **content.get("metadata", {})}
    pod, replicas = pod_from_manifest(content)
    title = f"{manifest.kind} {pod.namespace}/{manifest.name}"
    return {"title": title} | _check_context(scope, scope.check_new(pod, replicas))


def _check_context(scope: QuotaScope, check: QuotaCheck) -> dict[str, Any]:
    """The ``check`` that ``quotas/parts/explanation.html`` takes."""
    explanation, suggestion = check.explanation, check.explanation.suggestion
    edited = scope.quotas().filter(name__in=suggestion.specs if suggestion else ()).only("path")
    return {
        "explanation": explanation,
        "budget": check.budget,
        "causes": [(_CAUSE_HEADINGS[cause.binding], cause) for cause in explanation.causes],
        "linkable": scope.linkable([explanation.admission.quota]),
        "editor_url": suggestion_url(scope.cluster.name, suggestion) if suggestion else "",
        "may_edit": all(map(scope.may_edit, edited)),
    }
