"""The computation's half of control mode: what to write for each node, and when. It sends nothing."""

import math
import time
from collections.abc import Mapping

import msgspec
from django.db import transaction
from msgspec import Struct

from koordui.cluster.models import Cluster
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.db.bulk import upsert
from koordui.db.fields import to_json
from noderesources.engine import patches
from noderesources.engine.calculation import NodeValues
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies
from noderesources.engine.records import NODE_METRIC, NodeMetric, NodeResourceTopology
from noderesources.engine.zones import ZoneInputs, build_zone_inputs, zone_batch
from noderesources.models import NodeWrite
from noderesources.reconcile.rows import ObservedNode

Target = NodeWrite.Target
Planned = tuple[float | None, str]
"""When a write is due, and its body."""

_NOTHING: Planned = None, ""
KEY = ("cluster_id", "name", "target")


class ControlInputs(Struct, frozen=True, gc=False):
    """How a node's NodeMetric and NodeResourceTopology stand."""

    collect_policy: dict[str, object] | None
    """None if it has no NodeMetric."""
    zones: list[ZoneInputs]


_read_companions = msgspec.json.Decoder(ControlInputs).decode


def companions(
    cluster: Cluster,
    inputs: NodeInputs,
    pods: list[Pod],
    metric: NodeMetric | None,
    topology: NodeResourceTopology | None,
) -> str:
    if cluster.mode != Cluster.Mode.CONTROL:
        return ""
    return to_json(
        ControlInputs(metric.collect_policy if metric else None, build_zone_inputs(inputs, pods, metric, topology))
    )


def forget_unless_controlling(cluster: Cluster) -> None:
    if cluster.mode != Cluster.Mode.CONTROL:
        NodeWrite.objects.filter(cluster=cluster).exclude(target=Target.WITHDRAWAL).delete()


def for_this_node(node: Node, patch: patches.Patch) -> patches.Patch:
    """The API server refuses to change a UID, so the patch fails on another Node of the same name."""
    return patch | {"metadata": patch.get("metadata", {}) | {"uid": node.uid}}


def plan_writes(
    cluster: Cluster, policies: Policies, settled: Mapping[str, tuple[ObservedNode, NodeValues]], new_policies: bool
) -> bool:
    """Answers whether a write is newly due. Under `new_policies`, a Node's is, however little it differs."""
    if cluster.mode != Cluster.Mode.CONTROL:
        return False
    writes = NodeWrite.objects.filter(cluster=cluster, name__in=settled)
    stored = {row[:2]: row[2:] for row in writes.values_list("name", "target", "due", "body", "written")}
    pending, done = [], []
    for name, (basis, result) in settled.items():
        written = None if new_policies else stored.get((name, Target.NODE), (None,))[-1]
        for target, planned in _plan(basis, result, policies, written).items():
            if planned == stored.get((name, target), _NOTHING)[:2]:
                continue
            due, body = planned
            if due is None:
                done.append((cluster.pk, name, target.value, None, "", "", "", 0, 0))
            else:
                pending.append((cluster.pk, name, target.value, due, body))
    if pending or done or new_policies:
        with transaction.atomic():
            upsert(NodeWrite, KEY, ("due", "body"), pending)
            upsert(NodeWrite, KEY, ("due", "body", "sent", "error", "attempts", "retry_at"), done)
            if new_policies:
                writes.filter(target=Target.NODE).update(written=None)
    return any(due <= time.time() for *_, due, _ in pending)


def _plan(basis: ObservedNode, result: NodeValues, policies: Policies, written: float | None) -> dict[Target, Planned]:
    inputs, node = basis.inputs, basis.inputs.node
    planned = dict.fromkeys((Target.NODE, Target.METRIC, Target.TOPOLOGY), _NOTHING)
    if patch := patches.node_patch(inputs, result, policies, math.inf):
        planned[Target.NODE] = patches.write_due(inputs, result, policies, written), to_json(for_this_node(node, patch))
    if basis.companions and policies.colocation.usable:
        others = _read_companions(basis.companions)
        if body := _metric_body(node, policies, others.collect_policy):
            planned[Target.METRIC] = 0, to_json(body)
        batch = zone_batch(inputs, result, policies, others.zones)
        threshold = policies.colocation.strategy(node).values["resourceDiffThreshold"]
        if steps := patches.topology_patch([load.zone for load in others.zones], batch, threshold):
            planned[Target.TOPOLOGY] = 0, to_json(steps)
    return planned


def _metric_body(node: Node, policies: Policies, stored: dict[str, object] | None) -> dict[str, object] | None:
    """A whole manifest if there is no NodeMetric, and else a merge patch if one is needed."""
    spec = patches.node_metric_spec(node, policies)
    if stored is not None:
        return None if spec["metricCollectPolicy"].items() <= stored.items() else {"spec": spec}
    # With an owner, Kubernetes deletes it along with the Node.
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
    metadata = {"name": node.name, "ownerReferences": [owner]}
    return {"apiVersion": NODE_METRIC.api_version, "kind": NODE_METRIC.name, "metadata": metadata, "spec": spec}
