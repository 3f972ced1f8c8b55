"""The engine's inputs for a cluster, read from the database, and what the engine makes of one node."""

from collections.abc import Collection, Iterator

from django.http import Http404

from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS, SLO
from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from noderesources.engine.derivation import explain_node
from noderesources.engine.eviction import eviction_risk, read_thresholds
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.patches import find_drift
from noderesources.engine.policies import Policies, Policy, read_policies, read_policy
from noderesources.models import Node, NodePolicy, NodeWrite
from noderesources.watches import METRICS


def all_inputs(cluster: Cluster) -> Iterator[NodeInputs]:
    """The inputs of every node, in order of name. Each is decoded only when it is reached."""
    return Node.objects.filter(cluster=cluster).order_by("name").values_list("inputs", flat=True).iterator()


def config_map_data(cluster: Cluster) -> dict[str, str]:
    """The data of the ConfigMap ``slo-controller-config``, from the mirror."""
    return config.data if (config := SLO.first(cluster)) else {}


def policies(cluster: Cluster, data: dict[str, str] | None = None) -> Policies:
    """The policies in effect, or those that `data` would put in effect. A malformed one keeps its last valid text."""
    rows = NodePolicy.objects.filter(cluster=cluster, usable=True)
    good = {kind: read_policy(kind, document) for kind, document in rows.values_list("kind", "document")}
    previous = Policies(*(good.get(kind) or Policy(kind, usable=False) for kind in CONFIG_KEYS))
    return read_policies(config_map_data(cluster) if data is None else data, previous)


def pods_on(cluster: Cluster, names: Collection[str]) -> dict[str, list[Pod]]:
    """The unfinished pods on each of these nodes that has any. Pass no more names than fit one query."""
    records = PODS.rows(cluster).filter(node__in=names, finished=False).values_list("record", flat=True)
    return grouped((pod.node, pod) for pod in map(PODS.decode, records))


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
