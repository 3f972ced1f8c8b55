"""The pages that explain why pods are pending, and check whether new pods would be admitted."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Sum
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.core.manifests import Manifest
from koordui.core.problems import Invalid, Problem
from koordui.web.tables import ordered, paged
from quotas.filters import CHECK_CONDITIONS, CHECK_RESULTS, PendingWorkloadFilter
from quotas.forms.editors import suggestion_url
from quotas.forms.pending import WorkloadCheckForm
from quotas.scope import QuotaCheck, QuotaScope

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
    check = scope.check_new(content)
    title = f"{manifest.kind} {check.planned and check.planned.namespace}/{manifest.name}"
    return {"title": title} | _check_context(scope, check)


def _check_context(scope: QuotaScope, check: QuotaCheck) -> dict[str, Any]:
    """The ``check`` that ``quotas/parts/explanation.html`` takes."""
    explanation, suggestion = check.answer.explanation, check.answer.explanation.suggestion
    edited = scope.quotas().filter(name__in=suggestion.specs if suggestion else ()).only("path")
    return {
        "explanation": explanation,
        "budget": check.budget,
        "causes": [(_CAUSE_HEADINGS[cause.binding], cause) for cause in explanation.causes],
        "linkable": scope.linkable([explanation.admission.quota]),
        "editor_url": suggestion_url(scope.cluster.name, suggestion) if suggestion else "",
        "may_edit": all(map(scope.may_edit, edited)),
    }
