"""The pages that explain why pods are pending, and check whether new pods would start."""

from contextlib import suppress
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Sum
from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.changes.permissions import visible_changes
from koordui.core.manifests import Manifest
from koordui.core.problems import Invalid, Problem
from koordui.web.tables import ordered, paged
from quotas.engine.admission_inputs import PRIORITY_CLASS
from quotas.engine.gangs import POD_GROUP
from quotas.engine.workload_manifests import WORKLOAD_KINDS
from quotas.filters import CHECK_RESULTS, PendingWorkloadFilter
from quotas.forms.pending import WorkloadCheckForm, WorkloadLink
from quotas.models import PendingWorkload
from quotas.scope import QuotaCheck, QuotaScope
from quotas.templatetags.start_tags import CAUSE_LABELS
from quotas.views.answers import answer_context
from quotas.views.followed_pods import follow

_WORKLOADS_PER_PAGE = 25
_TABS = CAUSE_LABELS | {"none": "No blocker found"}


@cluster_page()
def pending(request: ClusterRequest) -> HttpResponse:
    scope = QuotaScope(request.access, request.cluster)
    filters = PendingWorkloadFilter(request.GET, scope.pending_workloads(), request=request)
    workloads = filters.qs.defer("pod_sets").prefetch_related("cluster")
    workloads = ordered(request, workloads, ("name", "quota", "since"), "since", "pk")
    page = paged(request, workloads, _WORKLOADS_PER_PAGE)
    # Each tab counts its own pods, so the counts apply every filter except the chosen tab.
    counted = PendingWorkloadFilter(filters.applied | {"cause": ""}, filters.queryset, request=request).qs
    counts = {cause or "none": pods for cause, pods in counted.values_list("cause").annotate(Sum("pod_count"))}
    context = {
        "filters": filters.applied,
        "check_result": CHECK_RESULTS.get(filters.applied.get("verdict", "")),
        "page": page,
        "rows": [
            {
                "workload": workload,
                "start": start,
                "budget": scope.redact_budget(workload.budget),
                "scheduler_message": scope.outside_text(workload.scheduler_message),
            }
            for workload, start in zip(page, scope.redact_starts([row.start for row in page]), strict=True)
        ],
        "linkable": scope.linkable(workload.quota for workload in page),
        "total": sum(counts.values()),
        "tabs": [(cause, label, counts.get(cause, 0)) for cause, label in _TABS.items()],
        "kinds": WORKLOAD_KINDS,
        "decorator_problems": scope.decorator_problems(),
    }
    return render(request, "quotas/pending.html", context)


@cluster_page()
def workload(request: ClusterRequest, id: int) -> HttpResponse:
    """The browser changes its address to that of `followed_workload`, since the id goes away when the pods start."""
    scope = QuotaScope(request.access, request.cluster)
    try:
        workload, check = scope.check_pending(id)
    except Http404:
        return render(request, "quotas/pending_workload.html", status=404)
    link = WorkloadLink.to(workload)
    context = {"followed_link": link, "address": link.url(request.cluster.name)}
    return render(request, "quotas/pending_workload.html", context | _workload_context(scope, workload, check))


@cluster_page()
def followed_workload(request: ClusterRequest) -> HttpResponse:
    """A workload's page while it has pending pods, and afterwards what became of them."""
    scope, link = QuotaScope(request.access, request.cluster), WorkloadLink.read(request.GET)
    if link is None:
        raise Http404("This link names no workload. It may have been cut short.")
    changes = visible_changes(request.access, request.cluster).defer("operations")
    context = {
        "followed_link": link,
        "followed": follow(scope, link),
        "change": changes.filter(pk=link.change).first() if link.change else None,
    }
    rows = scope.pending_workloads().filter(namespace=link.namespace, name=link.name, quota_label=link.quota_label)
    if workload_id := rows.values_list("pk", flat=True).first():
        # The row can be a moment behind its pods.
        with suppress(Http404):
            context |= _workload_context(scope, *scope.check_pending(workload_id))
    return render(request, "quotas/pending_workload.html", context)


def _workload_context(scope: QuotaScope, workload: PendingWorkload, check: QuotaCheck) -> dict[str, Any]:
    return {
        "workload": workload,
        "scheduler_message": scope.outside_text(workload.scheduler_message),
        "pod_sets": [(pod_set.pods, scope.redact_admission(pod_set.admission)) for pod_set in workload.pod_sets],
        "answer": answer_context(scope, check, WorkloadLink.to(workload)),
    }


@require_POST
@cluster_page()
def check(request: ClusterRequest) -> HttpResponse:
    """Checks whether pasted workloads would start if they were created together. It writes nothing."""
    scope, form = QuotaScope(request.access, request.cluster), WorkloadCheckForm(request.POST)
    context: dict[str, Any] = {}
    try:
        pasted = form.objects()
        checks = scope.check_together(
            [form.content(manifest) for manifest in pasted.workloads],
            [form.read(manifest, POD_GROUP) for manifest in pasted.pod_groups],
            [form.read(manifest, PRIORITY_CLASS) for manifest in pasted.priority_classes],
        )
        context = {
            "answers": [answer_context(scope, check) for check in checks],
            "counted": list(map(_title, (*pasted.pod_groups, *pasted.priority_classes))),
            "skipped": list(map(_title, pasted.skipped)),
        }
    except Invalid as error:
        context["problems"] = error.problems
    except PermissionDenied as error:
        context["problems"] = [Problem("forbidden", "", "", str(error))]
    return render(request, "quotas/parts/check_result.html", context)


def _title(manifest: Manifest) -> str:
    return f"{manifest.kind} {manifest.name}".strip()
