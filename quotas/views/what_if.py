"""The what-if page. The scenario is in the URL, so that a link to the page can be shared."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.views.decorators.http import require_http_methods

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.core.problems import Invalid, Problem
from noderesources.models import Node
from quotas.engine.records import BUILT_IN
from quotas.engine.what_if import MAX_ADDED, WhatIf
from quotas.engine.what_if_pods import FATES, count_by_quota
from quotas.forms.what_if import MAX_LINK_LENGTH, WhatIfForm
from quotas.scope import QuotaScope
from quotas.what_if import answer

_SUGGESTED = 300
_SHOWN = 25
_HEADINGS = {
    "stopped": ("would stop for good", "bad"),
    "unknown": ("would be evicted, and koordui cannot tell what follows", "warn"),
    "stalled": ("would no longer start", "warn"),
    "waiting": ("of the new workloads would wait", "warn"),
    "moved": ("would be evicted and start again", "info"),
    "started": ("would start", "ok"),
}


@require_http_methods(["GET", "HEAD", "POST"])
@cluster_page()
def what_if(request: ClusterRequest) -> HttpResponse:
    """The form is posted, because a manifest fits into a link only once it is compressed."""
    scope, cluster = QuotaScope(request.access, request.cluster), request.cluster
    form = WhatIfForm(request.POST if request.method == "POST" else request.GET)
    if (link := form.link(cluster.name)) and request.method == "POST":
        return HttpResponseRedirect(link, status=303)
    nodes = Node.objects.filter(cluster=cluster) if scope.whole else Node.objects.none()
    quotas = scope.quotas().exclude(name__in=BUILT_IN)
    context: dict[str, Any] = {
        "form": form,
        "whole": scope.whole,
        "link": link and request.build_absolute_uri(link),
        "link_limit": MAX_LINK_LENGTH,
        "most_added": MAX_ADDED,
        "node_names": nodes.order_by("name").values_list("name", flat=True)[:_SUGGESTED],
        "quota_names": quotas.order_by("name").values_list("name", flat=True)[:_SUGGESTED],
    }
    try:
        if question := form.question():
            context["editor_url"] = form.editor_url(cluster.name)
            context |= _result_context(scope, answer(scope, question))
    except Invalid as error:
        context |= {"problems": error.problems, "editor_url": ""}
    except PermissionDenied as error:
        context["problems"] = [Problem("forbidden", "", "", str(error))]
    return render(request, "planning/what_if.html", context)


def _result_context(scope: QuotaScope, result: WhatIf) -> dict[str, Any]:
    effects = result.effects
    counts = {fate: count_by_quota(effects.affected, fate) for fate in FATES}
    names = sorted({pods.quota for pods in effects.affected})
    rows = [{"name": name} | {fate: counts[fate].get(name, 0) for fate in FATES} for name in names]
    rows.sort(key=lambda row: [-counts[fate].get(str(row["name"]), 0) for fate in FATES])
    groups = [
        (_HEADINGS[fate], sum(counts[fate].values()), [pods for pods in effects.affected if pods.fate == fate])
        for fate in FATES
        if counts[fate]
    ]
    linked = [
        *(str(row["name"]) for row in rows[:_SHOWN]),
        *(unfit.quota for unfit in effects.unfit[:_SHOWN]),
        *(change.quota for change in effects.runtimes[:_SHOWN]),
    ]
    return {
        "result": result,
        "effects": effects,
        "totals": {fate: sum(counts[fate].values()) for fate in FATES},
        "quota_rows": rows,
        "groups": groups,
        "harms": [harm for harm in effects.harms if harm.code != "pods_stop"],
        "shown": _SHOWN,
        "linkable": scope.linkable(linked),
    }
