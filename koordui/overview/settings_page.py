"""The page on which an admin runs a cluster."""

from typing import Any

import msgspec
from django.contrib import messages
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render

from koordui.accounts.models import Role
from koordui.accounts.scope import ClusterRequest, cluster_page
from koordui.changes.submit import checked_reason
from koordui.cluster.models import Cluster, Feed
from koordui.core.problems import Invalid
from koordui.core.setup import Setup
from koordui.overview import administration

_SWITCHES = ("frozen", "require_approval", "held")


@cluster_page(Role.VIEWER)
def cluster_settings(request: ClusterRequest) -> HttpResponse:
    cluster, problems = request.cluster, []
    if request.method == "POST":
        try:
            return _save(request, administration.plan(request.access, cluster, _wanted(request.POST)))
        except Invalid as invalid:
            problems = invalid.problems
    feeds = Feed.objects.filter(cluster=cluster).order_by("pk")
    context = {"problems": problems, "feeds": feeds, "options": _options(cluster, request.POST)}
    return render(request, "overview/settings.html", context)


@cluster_page(Role.ADMIN)
def switch_mode(request: ClusterRequest, mode: Cluster.Mode) -> HttpResponse:
    update = administration.plan(request.access, request.cluster, {"mode": mode.value})
    problems = update.verdict.errors
    if request.method == "POST":
        try:
            return _save(request, update)
        except Invalid as invalid:
            problems = [problem for problem in invalid.problems if problem not in update.verdict.harms]
    context = {"mode": mode, "update": update, "preview": update.preview, "problems": problems}
    return render(request, "overview/mode.html", context)


def _save(request: ClusterRequest, update: administration.Update) -> HttpResponse:
    update.make(request.access, "confirm" in request.POST, checked_reason(request.POST.get("reason", "").strip()))
    messages.success(request, "Saved." if update.fields else "There was nothing to change.")
    return redirect("cluster-settings", request.cluster.name)


def _wanted(form: QueryDict) -> dict[str, Any]:
    wanted: dict[str, Any] = {name: form[name] == "true" for name in _SWITCHES if name in form}
    wanted["overrides"] = {name: form[name] or None for name in _typed_options() if name in form}
    return wanted


def _typed_options() -> dict[str, Any]:
    """The defaults of the options that a form can set. Resource lists are left to REST."""
    return {name: value for name, value in Setup().options().items() if not isinstance(value, dict)}


def _options(cluster: Cluster, form: QueryDict) -> list[dict[str, Any]]:
    def spelt(value: object) -> str:
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()

    return [
        {
            "name": name,
            "found": spelt(cluster.detected.get(name, default)),
            "detected": name in cluster.detected,
            "override": form.get(name, spelt(cluster.overrides.get(name, ""))),
            "is_switch": isinstance(default, bool),
        }
        for name, default in _typed_options().items()
    ]
