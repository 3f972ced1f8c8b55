"""The page on which an admin runs a cluster. Whatever can make koordui write to the cluster is reviewed first."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.forms import Form
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.changes.forms import ReasonField, require_valid
from koordui.cluster.models import Cluster, WatchStatus
from koordui.core.problems import Invalid, Problem
from koordui.overview import cluster_settings as administration
from koordui.overview.forms import OptionsForm, SwitchesForm

_UNCONFIRMED = "These harms have not been confirmed. They may have changed since you last saw them."


class _ReasonForm(Form):
    reason = ReasonField()


@cluster_page(Role.VIEWER)
def cluster_settings(request: ClusterRequest) -> HttpResponse:
    cluster, problems = request.cluster, []
    form = OptionsForm(cluster, disabled=not request.access.has(Role.ADMIN, cluster))
    if request.method == "POST" or "preview" in request.GET:
        request.access.require(Role.ADMIN, cluster)
        wanted: dict[str, Any] = SwitchesForm(_sent(request)).wanted()
        if not wanted and (form := OptionsForm(cluster, _sent(request))).is_valid():
            wanted = {"overrides": form.cleaned_data}
        if wanted:
            update = administration.plan(request.access, cluster, wanted)
            if request.method == "POST":
                return _review(request, update, save="reviewed" in request.POST or not update.needs_review)
            # A preview explains one setting, so a link must not carry another along.
            if update.needs_review and len(update.fields) == 1:
                return _review(request, update, save=False)
            return redirect("cluster-settings", cluster.name)
        problems = [Problem("invalid_option", "", name, str(errors[0])) for name, errors in form.errors.items()]
    feeds = WatchStatus.objects.filter(cluster=cluster).order_by("pk")
    return render(request, "overview/settings.html", {"problems": problems, "feeds": feeds, "options": form.rows()})


@cluster_page(Role.ADMIN)
def switch_mode(request: ClusterRequest, mode: Cluster.Mode) -> HttpResponse:
    update = administration.plan(request.access, request.cluster, {"mode": mode.value})
    return _review(request, update, save=request.method == "POST")


def _sent(request: ClusterRequest) -> QueryDict:
    """A preview has an address, so that the browser can return to it."""
    return request.POST if request.method == "POST" else request.GET


def _review(request: ClusterRequest, update: administration.SettingsUpdate, save: bool) -> HttpResponse:
    """Save the update, or show what it would do with a form that sends the same request again."""
    problems = update.verdict.errors
    if save:
        try:
            confirmed = request.POST.get("confirm") == update.verdict.digest
            require_valid(reason_form := _ReasonForm(request.POST))
            update.make(request.access, confirmed, reason_form.cleaned_data["reason"])
            messages.success(request, "Saved." if update.fields else "There was nothing to change.")
            return redirect("cluster-settings", request.cluster.name)
        except Invalid as invalid:
            unconfirmed = invalid.problems == update.verdict.harms
            problems = [Problem("unconfirmed", "", "confirm", _UNCONFIRMED)] if unconfirmed else invalid.problems
    form = OptionsForm(request.cluster)
    carried = {
        *SwitchesForm.base_fields,
        *update.options,
        *(form[name].html_initial_name for name in update.options),
    }
    sent = {name: value for name, value in _sent(request).items() if name in carried}
    context = {
        "update": update,
        "preview": update.preview,
        "problems": problems,
        "action": _action(update),
        "options": [(name, sent.get(name)) for name in update.options],
        "sent": sent.items(),
        "address": f"?preview&{urlencode(sent)}" if sent else "",
    }
    return render(request, "overview/settings_review.html", context)


def _action(update: administration.SettingsUpdate) -> str:
    if mode := update.fields.get("mode"):
        return f"Switch to {mode} mode"
    return "Resume" if update.resumes else "Thaw" if update.thaws else "Save options" if update.options else "Save"
