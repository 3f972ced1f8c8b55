"""Sums over nodes: of the cluster, of a selection, or by the value of a label."""

from collections.abc import Mapping
from typing import Any

from django.db.models import Count, F, OuterRef, Q, QuerySet, Subquery, Sum

from koordui.cluster.models import Cluster
from noderesources.amounts import AMOUNT_COLUMNS, STORED_COLUMNS, AmountColumn, Totals
from noderesources.engine.names import GPU_MEMORY
from noderesources.models import Capacity, Node, NodeLabel

SUMS = {
    "nodes": Count("*"),
    "degraded": Count("state", filter=Q(state=Node.State.DEGRADED)),
    "agreeing": Count("agrees", filter=Q(agrees=True)),
    "measured": Count("cpu_used", filter=Q(cpu_used__gt=0) | Q(memory_used__gt=0)),
    **{f"sum_{column}": Sum(column) for column in AMOUNT_COLUMNS},
}
STORED_SUMS = {f"sum_{column}": Sum(column) for column in STORED_COLUMNS}
"""Apart from `SUMS`, which one index answers."""


def totals(cluster: Cluster) -> Totals:
    """As last computed, in one query."""
    return Capacity.objects.filter(cluster=cluster).values_list("totals", flat=True).first() or Totals()


def is_unwritten(cluster: Cluster) -> bool:
    """Whether, as far as koordui knows, nothing puts what the policies give on the Nodes."""
    return cluster.mode == Cluster.Mode.OBSERVE and cluster.manager == Cluster.KoordManager.ABSENT


def read_totals(sums: Mapping[str, Any]) -> Totals:
    """From the aggregates in `SUMS`, with or without those in `STORED_SUMS`."""
    found = Totals(nodes=sums["nodes"], degraded=sums["degraded"], agreeing=sums["agreeing"], measured=sums["measured"])
    for column, figure in (AMOUNT_COLUMNS | STORED_COLUMNS).items():
        if f"sum_{column}" in sums:
            getattr(found, figure.part)[figure.resource] = figure.amount(sums[f"sum_{column}"] or 0)
    return found


def offered(cluster: Cluster) -> Totals:
    """The totals with the mid and batch that the Nodes have, which is all that pods can get."""
    return totals(cluster).on_nodes()


def label_value(cluster: Cluster, key: str) -> Subquery:
    """For annotating nodes. None where a node lacks the label."""
    return Subquery(NodeLabel.objects.filter(cluster=cluster, node=OuterRef("name"), key=key).values("value"))


def grouped(cluster: Cluster, nodes: QuerySet[Node], key: str) -> QuerySet[Any]:
    """`SUMS` for each ``value`` of a label, the largest groups first."""
    groups: QuerySet[Any] = nodes.values(value=label_value(cluster, key)).annotate(**SUMS)
    return groups.order_by("-nodes", "value")


def gpu_models(nodes: QuerySet[Node]) -> QuerySet[Any]:
    """Each row is for `read_gpu_model`."""
    kinds: QuerySet[Any] = nodes.filter(gpu_physical__gt=0).values(model=F("gpu_model"), driver=F("gpu_driver"))
    kinds = kinds.annotate(
        nodes=Count("*"),
        cards=Sum("gpu_physical"),
        healthy=Sum("gpu"),
        allocated=Sum("gpu_requested"),
        gibibytes=Sum("gpu_memory"),
        disagreeing=Count("name", filter=Q(gpu_disagreements__gt=0)),
    )
    return kinds.order_by("model", "driver")


def read_gpu_model(sums: dict[str, Any]) -> dict[str, Any]:
    memory = AmountColumn("physical", GPU_MEMORY).amount(sums.pop("gibibytes"))
    return sums | {"memory": memory, "allocated": round(sums["allocated"], 2)}
