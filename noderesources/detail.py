"""Everything about one node, for its page and its endpoint."""

from typing import Any, NamedTuple

import msgspec
from django.http import Http404

from koordui.cluster.models import Cluster
from koordui.core.pods import Pod
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_resources
from noderesources import snapshot
from noderesources.engine.derivation import NodeDerivation, UnmatchedPod, Waterfall, explain_node
from noderesources.engine.eviction import EvictionRisk, eviction_risk, read_thresholds
from noderesources.engine.gpus import GpuCard, GpuInventory
from noderesources.engine.names import GPU_CORE, GPU_MEMORY
from noderesources.engine.patches import NodeDrift, find_drift
from noderesources.engine.pinning import format_pinned_pods
from noderesources.engine.records import NodeMetric
from noderesources.models import Node, NodeWrite
from noderesources.watches import METRICS


class Detail(NamedTuple):
    row: Node
    derivation: NodeDerivation
    differences: list[NodeDrift]
    pods: list[Pod]
    metric: NodeMetric | None
    failed_writes: list[NodeWrite]
    eviction: EvictionRisk | None


def load(cluster: Cluster, name: str) -> Detail:
    row = None if "\0" in name else Node.objects.filter(cluster=cluster, name=name).first()
    if row is None:
        raise Http404("The cluster has no such node.")
    data, now = snapshot.config_map_data(cluster), snapshot.clock(cluster)
    policies, thresholds = snapshot.policies(cluster, data), read_thresholds(data)
    pods = snapshot.pods_on(cluster, [name])[name]
    metric = METRICS.records(cluster, [name]).get(name)
    derivation = explain_node(row.inputs, policies, cluster.setup, now, pods, metric)
    if thresholds.error:
        derivation.notes.append(thresholds.error)
    failed = NodeWrite.objects.filter(cluster=cluster, name=name).exclude(error="").order_by("target")
    differing = find_drift(row.inputs, derivation.result, policies)
    evicting = eviction_risk(row.inputs, thresholds, policies, now)
    return Detail(row, derivation, differing, pods, metric, list(failed), evicting)


def presented(detail: Detail) -> dict[str, Any]:
    derivation = detail.derivation
    listed: dict[str, Any] = msgspec.json.decode(detail.row.rendered)
    return listed | {
        "eviction": detail.eviction,
        "derivation": {
            "waterfalls": [_waterfall(waterfall) for waterfall in derivation.waterfalls],
            "settings": derivation.settings,
            "amplification": [
                _spelled(entry, raw=entry.resource, allocatable=entry.resource) for entry in derivation.amplification
            ],
            "webhook": derivation.webhook,
            "without_metrics": _unmatched(derivation.without_metrics),
            "without_pods": _unmatched(derivation.without_pods),
            "pinned_pods": format_pinned_pods(derivation.pinned),
            "notes": derivation.notes,
        },
        "gpus": presented_gpus(detail.row.name, detail.row.gpus),
        "write_errors": [{"kind": w.get_target_display(), "message": w.error} for w in detail.failed_writes],
    }


def presented_gpus(node: str, inventory: GpuInventory) -> dict[str, Any]:
    return {"node": node, **msgspec.structs.asdict(inventory), "cards": [_card(card) for card in inventory.cards]}


def _spelled(record: msgspec.Struct, **resources: str) -> dict[str, Any]:
    """The record, with the named fields as quantities of their resources."""
    fields = msgspec.structs.asdict(record)
    return fields | {field: format_quantity(fields[field], resource) for field, resource in resources.items()}


def _waterfall(waterfall: Waterfall) -> dict[str, Any]:
    return _spelled(waterfall) | {"steps": [_spelled(step, amount=waterfall.resource) for step in waterfall.steps]}


def _card(card: GpuCard) -> dict[str, Any]:
    amounts = _spelled(card, memory=GPU_MEMORY, allocated_memory=GPU_MEMORY, core=GPU_CORE, allocated_core=GPU_CORE)
    return amounts | {"pods": {pod: format_resources(resources) for pod, resources in card.pods.items()}}


def _unmatched(entries: list[UnmatchedPod]) -> dict[str, dict[str, str]]:
    return {entry.pod: format_resources({"cpu": entry.amounts[0], "memory": entry.amounts[1]}) for entry in entries}
