"""The page of one node."""

import json
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.cluster_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.core.pods import Pod
from koordui.core.quantity import parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY, mask
from koordui.core.units import title_of
from noderesources import detail
from noderesources.amounts import AMOUNT_COLUMNS
from noderesources.engine.derivation import EffectiveSetting, Waterfall
from noderesources.engine.fields import COLOCATION
from noderesources.engine.inputs import active_pods, priority_class, qos, request_of
from noderesources.engine.names import DEVICE_NAMES, MANAGED_RESOURCES
from noderesources.engine.patches import NodeDrift
from noderesources.reconcile.rows import gpu_request


@cluster_page(Role.VIEWER)
def node(request: ClusterRequest, name: str) -> HttpResponse:
    found = detail.load(request.cluster, name)
    derivation, inputs = found.derivation, found.row.inputs
    layers = {setting.name: setting.layer for setting in derivation.settings if setting.kind == COLOCATION}
    by_request = {entry.pod for entry in derivation.without_metrics}
    own_model = f"ratioModel.{inputs.cpu_info.cpu_model}" if inputs.cpu_info else ""
    settings = [_setting(s) for s in derivation.settings if s.name == own_model or not s.name.startswith("ratioModel.")]
    context = {
        "node": inputs.node,
        "inputs": inputs,
        "row": found.row,
        "result": derivation.result,
        "derivation": derivation,
        "eviction": found.eviction,
        "pinned": {entry.pod: entry for entry in derivation.pinned},
        "failed_writes": found.failed_writes,
        "amounts": {column: figure.amount(getattr(found.row, column)) for column, figure in AMOUNT_COLUMNS.items()},
        "differences": [_difference(difference) for difference in found.differences],
        "waterfalls": [_bars(waterfall, layers, inputs.requested) for waterfall in derivation.waterfalls],
        "settings": [setting for setting in settings if setting["layer"] != "default"],
        "defaults": [setting for setting in settings if setting["layer"] == "default"],
        "devices": mask(derivation.result.resources, DEVICE_NAMES),
        "labels": sorted(inputs.node.labels.items()),
        "pods": [_pod(pod, found, by_request) for pod in sorted(active_pods(found.pods), key=lambda pod: pod.key)],
    }
    return render(request, "noderesources/node.html", context)


def _difference(difference: NodeDrift) -> dict[str, Any]:
    texts = difference.stored, difference.expected
    if difference.name in (*MANAGED_RESOURCES, "cpu", "memory"):
        return {"name": difference.name, "amounts": [None if text is None else parse_quantity(text) for text in texts]}
    return {"name": difference.name, "texts": texts}


def _bars(waterfall: Waterfall, layers: dict[str, str], requested: dict[str, int]) -> dict[str, Any]:
    spans, level = [], 0
    for step in waterfall.steps:
        start = level if step.kind == "change" else 0
        level = start + step.amount
        spans.append(sorted((start, level)))
    low = min(start for start, _ in spans)
    extent = max(end for _, end in spans) - low or 1
    bars = [
        {
            "step": step,
            "layer": layers.get(step.setting),
            "left": f"{100 * (start - low) / extent:.2f}",
            "width": f"{100 * (end - start) / extent:.2f}",
        }
        for step, (start, end) in zip(waterfall.steps, spans, strict=True)
    ]
    resource = waterfall.resource
    return {
        "title": title_of(resource),
        "resource": resource,
        "binding": waterfall.binding,
        "bars": bars,
        "value": level,
        "requested": requested.get(resource, 0),
    }


def _setting(setting: EffectiveSetting) -> dict[str, str]:
    text = json.dumps(setting.value, ensure_ascii=False).strip("{}").replace('"', "")
    shown = "not set" if setting.value is None else text
    return {"kind": setting.kind, "name": setting.name, "value": shown, "layer": setting.layer}


def _pod(pod: Pod, found: detail.Detail, by_request: set[str]) -> dict[str, Any]:
    asked = request_of(pod)
    usage = found.metric.pods.get(pod.key) if found.metric and found.row.state != "degraded" else None
    cpu = next(filter(asked.get, (MID_CPU, BATCH_CPU)), "cpu")
    memory = next(filter(asked.get, (MID_MEMORY, BATCH_MEMORY)), "memory")
    used = usage.amounts if usage else (None, None)
    return {
        "key": pod.key,
        "phase": pod.phase,
        "priority": priority_class(pod).removeprefix("koord-"),
        "qos": qos(pod),
        "by_request": pod.key in by_request,
        "amounts": [
            (asked.get(cpu), cpu),
            (used[0], "cpu"),
            (asked.get(memory), memory),
            (used[1], "memory"),
            (gpu_request(asked) or None, GPU),
        ],
    }
