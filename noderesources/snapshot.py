"""The engine's inputs for a cluster, read from the database."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS, SLO
from koordui.core.pods import Pod
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies, Policy, read_policies, read_policy
from noderesources.models import Node, NodePolicy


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


def pods_on(cluster: Cluster, names: Collection[str]) -> defaultdict[str, list[Pod]]:
    """The unfinished pods on each of these nodes. Pass no more names than fit one query."""
    pods = defaultdict(list)
    for record in PODS.rows(cluster).filter(node__in=names, finished=False).values_list("record", flat=True):
        pod = PODS.decode(record)
        pods[pod.node].append(pod)
    return pods
