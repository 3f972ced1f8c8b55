"""The engine's inputs for a cluster, read from the database, and what the engine makes of one node."""

from collections.abc import Collection, Iterator, Mapping

import msgspec
from django.http import Http404

from koordui.cluster.models import ASSIGNED_PODS, Cluster, WatchStatus
from koordui.cluster.watches import NODES, PODS, SLO
from koordui.core.capabilities import Capability
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.memo import Memo
from koordui.core.pods import Pod
from koordui.core.scheduler_profiles import SchedulerProfile, read_profiles
from koordui.db.bulk import batches
from koordui.db.fields import to_json
from koordui.web.errors import RequestRefused
from noderesources.engine.derivation import explain_node
from noderesources.engine.eviction import eviction_risk, read_thresholds
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.patches import find_drift
from noderesources.engine.policies import Policies, Policy, read_policies, read_policy
from noderesources.engine.scheduling.node_info import NodeInfo, build_node_info
from noderesources.engine.scheduling.snapshot import NodeSnapshot
from noderesources.models import Node, NodePolicy, NodeWrite
from noderesources.watches import DEVICES, METRICS, RESERVATIONS

_CLOCK_STEP_SECONDS = 15
"""How long a `NodeSnapshot` is reused while nothing changes. Its time decides only whether a metric has expired."""
_decode_info = msgspec.json.Decoder(NodeInfo).decode

_InfosByDigest = dict[str, NodeInfo]
_infos = Memo[list[str], _InfosByDigest]()
_node_snapshots = Memo[object, NodeSnapshot]()


def all_inputs(cluster: Cluster) -> Iterator[NodeInputs]:
    """The inputs of every node, in order of name. Each is decoded only when it is reached."""
    return Node.objects.filter(cluster=cluster).order_by("name").values_list("inputs", flat=True).iterator()


def config_map_data(cluster: Cluster) -> dict[str, str]:
    """The data of the ConfigMap that holds the policies, from the mirror."""
    return config.data if (config := SLO.first(cluster)) else {}


def why_unread(cluster: Cluster) -> str:
    """A sentence if koordui has never been able to read the ConfigMap. The policies are then unknown, not unset."""
    status = WatchStatus.objects.filter(cluster=cluster, resource=SLO.name, listed=False).first()
    unknown = f"The node policies are in the ConfigMap {cluster.policy_config_map}, which koordui has not read."
    return f"{unknown} {status.message or 'Try again shortly.'}" if status else ""


def require_read(cluster: Cluster) -> None:
    if reason := why_unread(cluster):
        raise RequestRefused.because(409, "not_synced", reason)


def policies(cluster: Cluster, data: dict[str, str] | None = None) -> Policies:
    """The policies in effect, or those that `data` would put in effect. A malformed one keeps its last valid text."""
    rows, release = NodePolicy.objects.filter(cluster=cluster, usable=True), cluster.config.manager
    good = {kind: read_policy(kind, document, release) for kind, document in rows.values_list("kind", "document")}
    previous = Policies(*(good.get(kind) or Policy(kind, usable=False, release=release) for kind in CONFIG_KEYS))
    return read_policies(config_map_data(cluster) if data is None else data, release, previous)


def pods_on(cluster: Cluster, names: Collection[str]) -> dict[str, list[Pod]]:
    """The unfinished pods on each of these nodes that has any. Pass no more names than fit one query."""
    records = PODS.rows(cluster).filter(node__in=names, finished=False).values_list("record", flat=True)
    return grouped((pod.node, pod) for pod in map(PODS.decode, records))


class StoredPods:
    """The `PodLookup` over the mirror."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def on_nodes(self, names: Collection[str]) -> Mapping[str, list[Pod]]:
        return {name: pods for batch in batches(names) for name, pods in pods_on(self.cluster, batch).items()}

    def in_namespaces(self, namespaces: Collection[str] | None, mentioning: str = "") -> Iterator[Pod]:
        records = PODS.rows(self.cluster).filter(ASSIGNED_PODS).values_list("record", flat=True)
        if mentioning:
            records = records.filter(record__contains=to_json(mentioning))
        # No namespace has such a name, and PostgreSQL refuses to look for one.
        wanted = batches(filter(str.isprintable, namespaces or ()))
        for part in [records] if namespaces is None else (records.filter(namespace__in=batch) for batch in wanted):
            yield from map(PODS.decode, part)


def scheduler_profiles(cluster: Cluster) -> dict[str, SchedulerProfile]:
    return read_profiles(cluster.scheduler_config.in_effect, cluster.config.scheduler)


def node_snapshot(cluster: Cluster, namespace_labels: Mapping[str, Mapping[str, str]]) -> NodeSnapshot:
    """The nodes as the scheduler sees them. A process decodes only those that changed since it last asked."""
    rows = Node.objects.filter(cluster=cluster).exclude(info_digest="")
    digests = dict(rows.order_by("name").values_list("info_digest", "name"))
    latest = _node_snapshots.latest(cluster.pk)

    def read_infos(_: object) -> _InfosByDigest:
        known = _infos.latest(cluster.pk) or {}
        infos = {info_digest: known[info_digest] for info_digest in digests.keys() & known.keys()}
        for batch in batches(name for info_digest, name in digests.items() if info_digest not in known):
            for name, info_digest, text in rows.filter(name__in=batch).values_list("name", "info_digest", "info"):
                infos[info_digest] = _decode_info(text).compacted(latest.infos.get(name) if latest else None)
        return infos

    infos = _infos.get(cluster.pk, list(digests), read_infos)
    reservations = list(RESERVATIONS.shared_records(cluster).values())
    profiles, config, now = scheduler_profiles(cluster), cluster.config, cluster.clock

    def build(_: object) -> NodeSnapshot:
        by_name = sorted(infos.values(), key=lambda info: info.node.name)
        return NodeSnapshot(by_name, reservations, StoredPods(cluster), namespace_labels, profiles, config, now, latest)

    inputs = infos, reservations, namespace_labels, profiles, config, now // _CLOCK_STEP_SECONDS
    return _node_snapshots.get(cluster.pk, inputs, build)


def snapshot_under(
    cluster: Cluster,
    present: NodeSnapshot,
    config: KoordinatorConfig,
    profiles: Mapping[str, SchedulerProfile],
    hosts: Collection[str],
) -> NodeSnapshot:
    """The nodes as a scheduler of another release sees them. `hosts` have the pods whose requests may differ.

    It reads the pods of the other nodes only if the release estimates their load or their priority differently.
    """

    def method(of: KoordinatorConfig) -> tuple[bool, bool]:
        estimates = present.has_metrics and of.scheduler.has(Capability.LOAD_FILTER_ESTIMATES)
        return estimates, of.in_effect.priority_transformer

    infos, now, all_differ = dict(present.infos), present.now, method(present.config) != method(config)
    for names in batches([name for name in infos if all_differ or name in hosts]):
        pods, devices, metrics = (
            pods_on(cluster, names),
            DEVICES.records(cluster, names),
            METRICS.records(cluster, names),
        )
        for name, node in NODES.records(cluster, names).items():
            infos[name] = build_node_info(
                node, pods.get(name, []), devices.get(name), metrics.get(name), config, profiles, now
            )
    return NodeSnapshot(
        infos.values(), present.reservations, present.pods, present.namespace_labels, profiles, config, now
    )


class NodeDetail:
    """One node with its values explained, for its page and its endpoint. It runs the engine on the stored inputs."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        """Raises Http404."""
        node = None if "\0" in name else Node.objects.filter(cluster=cluster, name=name).first()
        if node is None:
            raise Http404("The cluster has no such node.")
        data, now = config_map_data(cluster), cluster.clock
        in_effect, thresholds = policies(cluster, data), read_thresholds(data)
        self.node, self.pods = node, pods_on(cluster, [name]).get(name, [])
        self.metric = METRICS.records(cluster, [name]).get(name)
        self.derivation = explain_node(node.inputs, in_effect, cluster.config, now, self.pods, self.metric)
        if thresholds.error:
            self.derivation.notes.append(thresholds.error)
        self.differences = find_drift(node.inputs, self.derivation.result, in_effect)
        self.eviction = eviction_risk(node.inputs, thresholds, in_effect, now)
        self.failed_writes = NodeWrite.objects.filter(cluster=cluster, name=name).exclude(error="").order_by("target")
