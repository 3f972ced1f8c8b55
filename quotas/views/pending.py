"""Why pods wait, and whether new ones would."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Q, Sum
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.core.manifests import Manifest, read_manifests
from koordui.core.problems import Invalid, Problem
from koordui.web.tables import ordered, paged
from quotas import redact
from quotas.engine.workloads import WORKLOAD_KINDS, pod_from_manifest
from quotas.filters import BY_VERDICT, VERDICTS
from quotas.forms import suggestion_url
from quotas.models import ClusterTotals, PendingWorkload
from quotas.reading import reasons
from quotas.scope import QuotaScope
from quotas.views.tree import chosen

MAX_PASTED_BYTES = 2**20
MAX_PASTED_WORKLOADS = 10
_GROUPS_A_PAGE = 25
_BINDINGS = {
    "own_max": "Its own max",
    "ancestor": "An ancestor",
    "sibling": "Others' claims",
    "weight": "No weight",
    "min": "Min, for non-preemptible pods",
    "cluster": "The cluster",
    "budget": "A budget",
}


def _shown(scope: QuotaScope, row: PendingWorkload) -> dict[str, Any]:
    return {
        "row": row,
        "admission": redact.admission(scope, row.admission),
        "budget": redact.budget(scope, row.budget),
        "message": scope.outside_text(row.scheduler_message),
    }


@cluster_page()
def pending(request: ClusterRequest) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    rows = scope.pending_workloads()
    if quota := request.GET.get("quota"):
        rows = rows.filter(Q(quota=quota) | Q(quota__in=scope.subtree(quota).values("name")))
    for word in request.GET.get("search", "").split()[:5]:
        rows = rows.filter(Q(namespace__icontains=word) | Q(name__icontains=word) | Q(quota__icontains=word))
    counts = rows.aggregate(
        all_pods=Sum("pod_count"),
        **{f"{key}_pods": Sum("pod_count", filter=where) for key, where in BY_VERDICT.items()},
    )
    if verdict := chosen(request, "verdict", VERDICTS):
        rows = rows.filter(BY_VERDICT[verdict])
    rows = ordered(request, rows.defer("pod_sets"), ("name", "quota", "since"), "admitted", "since", "pk")
    page = paged(request, rows, _GROUPS_A_PAGE)
    summary = ClusterTotals.objects.filter(cluster=request.cluster).first() if scope.whole else None
    context = {
        "page": page,
        "groups": [_shown(scope, row) for row in page],
        "has_page": scope.linked(row.quota for row in page),
        "verdict": verdict,
        "total": counts["all_pods"] or 0,
        "verdicts": [(key, words, counts[f"{key}_pods"] or 0) for key, words in VERDICTS.items()],
        "decorator_problems": summary.decorator_problems if summary else [],
    }
    return render(request, "quotas/pending.html", context)


def _explained(scope: QuotaScope, answer: reasons.Answer) -> dict[str, Any]:
    """For ``quotas/parts/explanation.html``."""
    explanation, cluster = answer.explanation, scope.cluster.name
    specs = explanation.suggestion.specs if explanation.suggestion else {}
    return {
        "explanation": explanation,
        "admission": explanation.admission,
        "budget": answer.budget,
        "causes": [(_BINDINGS[cause.binding], cause) for cause in explanation.causes],
        "has_page": scope.linked([explanation.admission.quota]),
        "editor": suggestion_url(cluster, explanation.suggestion) if explanation.suggestion else "",
        "may_edit": all(map(scope.may_edit, scope.quotas().filter(name__in=specs).only("path"))),
    }


@cluster_page()
def workload(request: ClusterRequest, id: int) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    try:
        row, answer = reasons.for_waiting(scope, id)
    except Http404:
        # This is what the reader hopes for, and a page that is kept open comes to it by itself.
        return render(request, "quotas/pending_workload.html", status=404)
    context = {
        "row": row,
        "message": scope.outside_text(row.scheduler_message),
        "alike": [(each.pods, redact.admission(scope, each.admission)) for each in row.pod_sets],
        "answer": _explained(scope, answer),
    }
    return render(request, "quotas/pending_workload.html", context)


@require_POST
@cluster_page()
def check(request: ClusterRequest) -> HttpResponse:
    """Judge pasted manifests. It writes nothing."""
    scope, namespace = QuotaScope(request.access, request.cluster), request.POST.get("namespace", "").strip()
    context: dict[str, Any] = {}
    try:
        context["answers"] = [_judged(scope, each, namespace) for each in _workloads(request.POST.get("manifest", ""))]
    except Invalid as error:
        context["problems"] = error.problems
    except PermissionDenied as error:
        context["problems"] = [Problem("forbidden", "", "", str(error))]
    return render(request, "quotas/parts/check_result.html", context)


def _workloads(text: str) -> list[Manifest]:
    found = [
        each for each in read_manifests(text.encode(), "The manifest", MAX_PASTED_BYTES) if each.kind in WORKLOAD_KINDS
    ]
    if not 0 < len(found) <= MAX_PASTED_WORKLOADS:
        message = (
            f"Paste from 1 to {MAX_PASTED_WORKLOADS} of these: {', '.join(WORKLOAD_KINDS)}. There are {len(found)}."
        )
        raise Invalid([Problem("invalid_workload", "", "", message)])
    return found


def _judged(scope: QuotaScope, manifest: Manifest, namespace: str) -> dict[str, Any]:
    content = manifest.content()
    if namespace:
        content["metadata"] = {"namespace": namespace, **content.get("metadata", {})}
    pod, replicas = pod_from_manifest(content)
    title = f"{manifest.kind} {pod.namespace}/{manifest.name}"
    return {"title": title} | _explained(scope, reasons.for_new(scope, pod, replicas))
