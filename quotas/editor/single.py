"""The pages that create, edit and delete one quota."""

from typing import Any

from django.conf import settings
from django.http import Http404, HttpResponse, QueryDict
from django.urls import reverse

from koordui.accounts.models import Role
from koordui.accounts.scope import ClusterRequest, cluster_page
from koordui.changes.editing import Attempt
from koordui.changes.operations import Operation
from quotas import fields, models
from quotas.editor import typed
from quotas.editor.hints import room_hints
from quotas.editor.sitting import Seen, Sitting, respond
from quotas.engine.export import export_yaml
from quotas.engine.records import BUILT_IN, ROOT, Spec
from quotas.handler.drafts import Wish, operations_for, visible, visible_quotas
from quotas.handler.sight import subtrees

PARENT_CHOICES = 20
NO_SUCH_QUOTA = "There is no such quota, or you have no role on it."


def _form_context(attempt: Attempt, name: str, form: QueryDict) -> dict[str, Any]:
    request, parent = attempt.request, form.get("parent", "").strip()
    seen = models.Quota.objects.filter(request.access.within(Role.VIEWER, request.cluster), cluster=request.cluster)
    parents = seen.filter(is_parent=True).exclude(name=ROOT).exclude(path__contains=f"/{name}/".replace("\0", ""))
    matching = parents.filter(name__contains=parent.lower().replace("\0", "")).order_by("depth", "name")
    return {
        "name": name,
        "form": form,
        "rows": typed.rows(form, typed.RESOURCE_COLUMNS),
        "budget_rows": typed.rows(form, typed.BUDGET_COLUMNS),
        "has_budgets": "gpu-model" in settings.DECORATORS or bool(form.getlist("model")),
        "others": typed.others(form),
        "parents": matching.values_list("name", flat=True)[:PARENT_CHOICES],
        "hints": list(room_hints(attempt, [(parent, name), (name, name)])),
    }


def _page_of(request: ClusterRequest, name: str) -> str:
    return reverse("quota", args=[request.cluster.name, name])


@cluster_page()
def new(request: ClusterRequest) -> HttpResponse:
    blank = fields.present("", Spec(""))
    form = request.POST if request.method == "POST" else _under_parent(request, blank)
    name = form.get("name", "").strip()

    def operations() -> list[Operation]:
        if not name:
            return []
        wish = Wish("create", name, fields=typed.quota_patch(name, form, blank))
        return operations_for(request.access, request.cluster, [wish])

    attempt = Attempt.of(request, operations)
    tree = reverse("quota-tree", args=[request.cluster.name])
    context = _form_context(attempt, name, form) | {"creating": True, "cancel": tree}
    return respond(attempt, "quotas/editor/form.html", lambda: _page_of(request, name) if name else tree, context)


def _under_parent(request: ClusterRequest, blank: typed.Fields) -> QueryDict:
    """A child must cap the same resources as its parent, so it starts with its parent's max."""
    parent = request.GET.get("parent", "")
    if found := visible(request.access, request.cluster, {parent}).get(parent):
        blank = blank | {"parent": parent, "max": fields.present(parent, found[0].spec)["max"]}
    return typed.blank_form(blank, typed.resources_of(blank) or ["cpu", "memory"])


@cluster_page()
def edit(request: ClusterRequest, name: str) -> HttpResponse:
    sitting = Sitting(request, [name])
    if name not in sitting.shown:
        raise Http404(NO_SUCH_QUOTA)
    shown = sitting.shown[name]
    form = request.POST if request.method == "POST" else _opening_form(request, shown)
    attempt = Attempt.of(request, lambda: sitting.operations({name: typed.quota_patch(name, form, shown)}))
    context = _form_context(attempt, name, form) | {"sitting": sitting, "cancel": _page_of(request, name)}
    if namesakes := sitting.found.get(name):
        quota = namesakes[0]
        context |= {"quota": quota, "namesakes": namesakes if len(namesakes) > 1 else []}
        context |= {"deletable": name not in BUILT_IN, "malformed": [f"annotations.{key}" for key in quota.malformed]}
        if quota.observed.gitops:
            context["manifest"] = export_yaml([quota])
    return respond(attempt, "quotas/editor/form.html", lambda: _page_of(request, name), context, unseen=sitting.unseen)


def _opening_form(request: ClusterRequest, shown: typed.Fields) -> QueryDict:
    form, parent = typed.blank_form(shown, typed.resources_of(shown)), shown["parent"]
    if not request.access.has(Role.VIEWER, request.cluster) and not visible(request.access, request.cluster, {parent}):
        del form["parent"]
    return form


@cluster_page()
def delete(request: ClusterRequest, name: str) -> HttpResponse:
    if not (namesakes := visible(request.access, request.cluster, {name}).get(name)):
        raise Http404(NO_SUCH_QUOTA)
    form = request.POST if request.method == "POST" else request.GET
    wish = Wish("delete", name, namespace=form.get("namespace", ""), recursive="recursive" in form)
    seen = Seen(request, lambda: operations_for(request.access, request.cluster, [wish]))
    attempt = Attempt.of(request, seen.operations)
    context = {
        "name": name,
        "wish": wish,
        "seen": seen,
        "namesakes": namesakes if len(namesakes) > 1 else [],
        "below": sorted(subtrees(visible_quotas(request.access, request.cluster), [name]) - {name}),
        "cancel": _page_of(request, name),
    }
    tree = reverse("quota-tree", args=[request.cluster.name])
    return respond(attempt, "quotas/editor/delete.html", lambda: tree, context, unseen=seen.unseen)
