"""Decides what control mode has to write for each node, and when. `writer` sends the writes."""

import time
from collections.abc import Mapping

import msgspec
from django.db import transaction
from msgspec import Struct

from koordui.cluster.models import Cluster
from koordui.core.capabilities import Release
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
from noderesources.reconcile.node_rows import ObservedNode

Target = NodeWrite.Target
PlannedWrite = tuple[float | None, str]
"""When a write is due, and its body."""

_NOTHING: PlannedWrite = None, ""
WRITE_KEY = ("cluster_id", "name", "target")


class ControlInputs(Struct, frozen=True, gc=False):
    """What control mode needs to know of a node's NodeMetric and NodeResourceTopology."""

    collect_policy: dict[str, object] | None
    """None if the node has no NodeMetric."""
    zones: list[ZoneInputs]


_decode_control_inputs = msgspec.json.Decoder(ControlInputs).decode


def control_inputs(
    inputs: NodeInputs,
    pods: list[Pod],
    metric: NodeMetric | None,
    topology: NodeResourceTopology | None,
    release: Release,
) -> str:
    zones = build_zone_inputs(inputs, pods, metric, topology, release)
    return to_json(ControlInputs(metric.collect_policy if metric else None, zones))


def discard_writes_in_observe_mode(cluster: Cluster) -> None:
    if cluster.mode != Cluster.Mode.CONTROL:
        NodeWrite.objects.filter(cluster=cluster).exclude(target=Target.WITHDRAWAL).delete()


def with_uid(node: Node, patch: patches.Patch) -> patches.Patch:
    """Add the Node's UID, so that the API server rejects the patch if a new Node has taken the same name."""
    return patch | {"metadata": patch.get("metadata", {}) | {"uid": node.uid}}


def plan_writes(
    cluster: Cluster,
    policies: Policies,
    calculated: Mapping[str, tuple[ObservedNode, NodeValues]],
    policies_changed: bool,
) -> bool:
    """Store the writes, and return whether a new one is due now. After a policy change, any difference is due."""
    if cluster.mode != Cluster.Mode.CONTROL:
        return False
    writes = NodeWrite.objects.filter(cluster=cluster, name__in=calculated)
    stored = {row[:2]: row[2:] for row in writes.values_list("name", "target", "due", "body", "written")}
    pending, done = [], []
    for name, (observed, result) in calculated.items():
        written = None if policies_changed else stored.get((name, Target.NODE), (None,))[-1]
        for target, planned in _plan(observed, result, policies, written).items():
            if planned == stored.get((name, target), _NOTHING)[:2]:
                continue
            due, body = planned
            if due is None:
                done.append((cluster.pk, name, target.value, None, "", "", "", 0, 0))
            else:
                pending.append((cluster.pk, name, target.value, due, body))
    if pending or done or policies_changed:
        with transaction.atomic():
            upsert(NodeWrite, WRITE_KEY, ("due", "body"), pending)
            upsert(NodeWrite, WRITE_KEY, ("due", "body", "sent", "error", "attempts", "retry_at"), done)
            if policies_changed:
                writes.filter(target=Target.NODE).update(written=None)
    return any(due <= time.time() for *_, due, _ in pending)


def _plan(
    observed: ObservedNode, result: NodeValues, policies: Policies, written: float | None
) -> dict[Target, PlannedWrite]:
    inputs, node = observed.inputs, observed.inputs.node
    planned = dict.fromkeys((Target.NODE, Target.METRIC, Target.TOPOLOGY), _NOTHING)
    if (due := patches.write_due(inputs, result, policies, written)) is not None:
        planned[Target.NODE] = due, to_json(with_uid(node, patches.node_patch(inputs, result)))
    if observed.control_inputs and policies.colocation.usable:
        control = _decode_control_inputs(observed.control_inputs)
        if body := _metric_body(node, policies, control.collect_policy):
            planned[Target.METRIC] = 0, to_json(body)
        batch = zone_batch(inputs, result, policies, control.zones)
        threshold = policies.colocation.strategy(node).values["resourceDiffThreshold"]
        if steps := patches.topology_patch([zone_inputs.zone for zone_inputs in control.zones], batch, threshold):
            planned[Target.TOPOLOGY] = 0, to_json(steps)
    return planned


def _metric_body(node: Node, policies: Policies, stored: dict[str, object] | None) -> dict[str, object] | None:
    """A manifest if the node has no NodeMetric, a merge patch if its collect policy differs, or else None."""
    spec = patches.node_metric_spec(node, policies)
    if stored is not None:
        return None if spec["metricCollectPolicy"].items() <= stored.items() else {"spec": spec}
    # The owner reference makes Kubernetes delete the NodeMetric along with the Node.
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}
    metadata = {"name": node.name, "ownerReferences": [owner]}
    return {"apiVersion": NODE_METRIC.api_version, "kind": NODE_METRIC.name, "metadata": metadata, "spec": spec}
