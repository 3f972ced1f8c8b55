"""The pages that edit several quotas in one table, as one change."""

from collections.abc import Mapping
from typing import Any

import msgspec
from django.conf import settings
from django.core.paginator import Paginator
from django.http import Http404, HttpResponse
from django.urls import reverse

from koordui.accounts.scope import ClusterRequest, cluster_page
from koordui.changes.editing import Attempt
from koordui.core.quantity import Quantity
from quotas import state
from quotas.editor import typed
from quotas.editor.hints import room_hints
from quotas.editor.sitting import Sitting, respond
from quotas.engine.records import BUILT_IN, ROOT
from quotas.fields import present
from quotas.handler.drafts import visible_quotas

MOST_ROWS = 40
_OTHER_FIELDS = 20


@cluster_page()
def rebalance(request: ClusterRequest, name: str) -> HttpResponse:
    """A parent with its children, or the root's children alone."""
    quotas = visible_quotas(request.access, request.cluster)
    heads = [quota for quota in quotas if quota.name == name and name != ROOT]
    children = [quota for quota in quotas if quota.parent == name and quota.name not in (*BUILT_IN, name)]
    if not heads and name != ROOT:
        raise Http404("There is no such quota, or you have no role on it.")
    terms = request.GET.get("search", "").lower().replace(",", " ").split() or [""]
    matching = sorted({child.name for child in children if any(term in child.name for term in terms)})
    # Django limits the number of fields in a form.
    resources = typed.resources_of(*(present(quota.name, quota.spec) for quota in heads or children))
    fitting = (settings.DATA_UPLOAD_MAX_NUMBER_FIELDS - _OTHER_FIELDS) // (len(typed.SIDES) * len(resources) or 1) - 1
    page = Paginator(matching, max(min(MOST_ROWS, fitting), 1)).get_page(request.GET.get("page"))
    names = [name, *page] if heads else list(page)
    back = reverse("quota", args=[request.cluster.name, name]) if heads else None
    context = {"head": name if heads else "", "rebalancing": True, "page": page, "children": len(children)}
    return _table(request, names, {}, back, context)


@cluster_page()
def adjust(request: ClusterRequest) -> HttpResponse:
    """The quotas of a suggested change, with the suggestion filled in."""
    try:
        suggestion = msgspec.json.decode(request.GET.get("suggest", ""), type=dict[str, dict[str, dict[str, Quantity]]])
    except ValueError:
        raise Http404("This link holds no suggestion. It may have been cut short.") from None
    cells = {
        typed.cell(name, side, key): str(quantity)
        for name, sides in suggestion.items()
        for side, quantities in sides.items()
        for key, quantity in quantities.items()
    }
    return _table(request, list(suggestion), cells, None, {})


def _table(
    request: ClusterRequest, names: list[str], opening: Mapping[str, str], back: str | None, context: dict[str, Any]
) -> HttpResponse:
    sitting = Sitting(request, names)
    form = request.POST if request.method == "POST" else opening
    resources = typed.resources_of(*sitting.shown.values())
    patches = {name: typed.table_patch(name, form, shown, resources) for name, shown in sitting.shown.items()}
    attempt = Attempt.of(request, lambda: sitting.operations({name: patch for name, patch in patches.items() if patch}))
    figures = state.load(request.cluster).figures
    groups = {
        key: [
            {"name": name, "figures": figures.get(name), "cells": _cells(name, key, form, shown)}
            for name, shown in sitting.shown.items()
        ]
        for key in resources
    }
    parents = [(name, name) for name, shown in sitting.shown.items() if shown["is_parent"]]
    done = back or reverse("quota-tree", args=[request.cluster.name])
    hints = room_hints(attempt, [pair for pair in parents if not context or pair[0] == context["head"]])
    context = context | {"sitting": sitting, "groups": groups, "hints": list(hints), "cancel": done}
    return respond(attempt, "quotas/editor/table.html", lambda: done, context, unseen=sitting.unseen)


def _cells(name: str, resource: str, form: Mapping[str, Any], shown: typed.Fields) -> list[dict[str, str]]:
    cells = []
    for side in typed.SIDES:
        key, was = typed.cell(name, side, resource), shown[side].get(resource, "")
        cells.append({"name": key, "field": f"{side}.{resource}", "was": was, "value": form.get(key, was)})
    return cells
