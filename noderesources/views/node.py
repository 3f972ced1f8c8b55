"""The page of one node."""

import json
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from koordui.accounts.base_views import ClusterRequest, cluster_page
from koordui.accounts.models import Role
from koordui.core.pods import Pod
from koordui.core.quantity import parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY, mask
from noderesources.engine.cards import PER_CARD, cards_of_pod
from noderesources.engine.derivation import EffectiveSetting, Waterfall
from noderesources.engine.fields import COLOCATION
from noderesources.engine.inputs import active_pods, priority_class, qos
from noderesources.engine.names import DEVICE_NAMES, MANAGED_RESOURCES
from noderesources.engine.patches import NodeDrift
from noderesources.snapshot import NodeDetail


@cluster_page(Role.VIEWER)
def node(request: ClusterRequest, name: str) -> HttpResponse:
    detail = NodeDetail(request.cluster, name)
    derivation, inputs = detail.derivation, detail.node.inputs
    layers = {setting.name: setting.layer for setting in derivation.settings if setting.kind == COLOCATION}
    own_model = f"ratioModel.{inputs.cpu_info.cpu_model}" if inputs.cpu_info else ""
    settings = [
        _setting(setting)
        for setting in derivation.settings
        if setting.name == own_model or not setting.name.startswith("ratioModel.")
    ]
    context = {
        **vars(detail),
        "result": derivation.result,
        "pinned": {pinned.pod: pinned for pinned in derivation.pinned},
        "differences": [_difference(difference) for difference in detail.differences],
        "waterfalls": [_waterfall(waterfall, layers) for waterfall in derivation.waterfalls],
        "settings": [setting for setting in settings if setting["layer"] != "default"],
        "defaults": [setting for setting in settings if setting["layer"] == "default"],
        "labels": sorted(detail.node.labels.items()),
        "devices": mask(derivation.result.resources, DEVICE_NAMES),
        "pods": [_pod(pod, detail) for pod in sorted(active_pods(detail.pods), key=lambda pod: pod.key)],
    }
    return render(request, "noderesources/node.html", context)


def _difference(difference: NodeDrift) -> dict[str, Any]:
    texts = difference.stored, difference.expected
    if difference.name in (*MANAGED_RESOURCES, "cpu", "memory"):
        return {"name": difference.name, "amounts": [None if text is None else parse_quantity(text) for text in texts]}
    return {"name": difference.name, "texts": texts}


def _waterfall(waterfall: Waterfall, layers: dict[str, str]) -> dict[str, Any]:
    """A bar for each step, with its position and width in percent."""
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
    return {"resource": waterfall.resource, "binding": waterfall.binding, "bars": bars, "value": level}


def _setting(setting: EffectiveSetting) -> dict[str, str]:
    text = json.dumps(setting.value, ensure_ascii=False).strip("{}").replace('"', "")
    shown = "not set" if setting.value is None else text
    return {"kind": setting.kind, "name": setting.name, "value": shown, "layer": setting.layer}


def _pod(pod: Pod, detail: NodeDetail) -> dict[str, Any]:
    requests = pod.request.with_overhead
    usage = detail.metric.pods.get(pod.key) if detail.metric and detail.node.state != "degraded" else None
    cpu = next(filter(requests.get, (MID_CPU, BATCH_CPU)), "cpu")
    memory = next(filter(requests.get, (MID_MEMORY, BATCH_MEMORY)), "memory")
    used = usage.amounts if usage else (None, None)
    return {
        "key": pod.key,
        "phase": pod.phase,
        "priority": priority_class(pod).removeprefix("koord-"),
        "qos": qos(pod),
        "amounts": [
            (requests.get(cpu), cpu),
            (used[0], "cpu"),
            (requests.get(memory), memory),
            (used[1], "memory"),
            (cards_of_pod(pod, requests) * PER_CARD or None, GPU),
        ],
    }
