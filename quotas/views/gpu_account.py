"""The page of the GPU account: a tree of the quotas that have cards or budgets, with columns for each model."""

from collections import Counter
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.core.quantity import UNIT
from koordui.web.tables import paged
from noderesources.engine.cards import CARD_NAMES
from noderesources.models import Node
from quotas.engine.gpu_account import ClusterAccount, GpuAccount, ModelAccount, by_model
from quotas.filters import QuotaFilter
from quotas.forms.tree import TreeOptionsForm
from quotas.models import Quota
from quotas.scope import QuotaScope
from quotas.views.tree import PAGE_SIZE
from quotas.views.tree_outline import Outline


@cluster_page()
def teams(request: ClusterRequest) -> HttpResponse:
    scope, options = QuotaScope(request.access, request.cluster), TreeOptionsForm(request.GET)
    quotas, totals = scope.quotas().with_gpus(), scope.gpu_totals()
    outline, filters = Outline(quotas), QuotaFilter(request.GET, quotas, request=request)
    page = paged(request, outline.rows_for(filters, options), PAGE_SIZE)
    shown = quotas.filter(name__in=[row.name for row in page]).only("name", "gpus", "status")
    stored = {quota.name: quota for quota in shown}
    total, outside = (totals or ClusterAccount()).total, (totals or ClusterAccount()).outside_quotas
    models = by_model({row.model for account in (total, *(quota.gpus for quota in stored.values())) for row in account})
    context = {
        "counted": totals is not None,
        "total": len(outline.levels),
        "over_budget": quotas.in_state("over_budget").count(),
        "filters": filters.applied,
        "summaries": _summaries(scope, total),
        "models": models,
        "page": page,
        "rows": [
            _row(stored[row.name], models)
            | {"outline": row, "toggle": row.child_count and options.query_that_toggles(row.name)}
            for row in page
            if row.name in stored
        ],
        "outside": outside and _cells(outside, models),
    }
    return render(request, "quotas/gpu_account.html", context)


def _summaries(scope: QuotaScope, total: GpuAccount) -> list[dict[str, Any]]:
    """For each model, its totals. Only a user who sees the whole cluster learns what the nodes have."""
    healthy: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for group in Node.objects.filter(cluster=scope.cluster).gpu_models() if scope.whole else ():
        healthy[group["model"]] += round(group["healthy"] * UNIT)
        free[group["model"]] += round(group["free"] * UNIT)
    models = by_model({*healthy, *(row.model for row in total)})
    return [
        {"account": row, "healthy": healthy.get(row.model), "free": free.get(row.model)}
        for row in _cells(total, models)["models"]
    ]


def _row(quota: Quota, models: list[str]) -> dict[str, Any]:
    charged = [(name, quota.used.get(name, 0), quota.max[name]) for name in sorted(CARD_NAMES.intersection(quota.max))]
    return {"name": quota.name, "cells": _cells(quota.gpus, models), "charged": charged}


def _cells(account: GpuAccount, models: list[str]) -> dict[str, Any]:
    rows = {row.model: row for row in account}
    return {
        "held": sum(row.held for row in account),
        "waiting": sum(row.waiting for row in account),
        "models": [rows.get(model) or ModelAccount(model) for model in models],
    }
