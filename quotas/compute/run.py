"""One pass: the sums of what is dirty, then the tree, then the rows that differ."""

from koordui.cluster.computations import EVERYTHING, POD_GROUPS, Computation, Touched, register
from koordui.cluster.models import Cluster
from koordui.cluster.sources import NODES, PODS
from quotas.compute import rows, sums, verdicts
from quotas.engine.demand import Group
from quotas.models import NodeShare, PodGroup, Summary
from quotas.sources import QUOTAS
from quotas.state import Snapshot, decorators


def run(cluster: Cluster, touched: Touched) -> None:
    everything = EVERYTHING in touched
    summary, _ = Summary.objects.get_or_create(cluster=cluster)
    nodes, groups = _all(cluster) if everything else _dirty(touched)
    totals = summary.total
    groups |= sums.update_nodes(cluster, summary, nodes)
    sums.update_groups(cluster, groups)
    if not (everything or groups or QUOTAS.name in touched or sums.matters(totals, summary)):
        _note(summary, summary.resources, everything)
        return
    snapshot = Snapshot(cluster)
    sums.place_groups(cluster, snapshot.state.tree)
    rows.update(cluster, snapshot, rewrite=everything)
    verdicts.update(cluster, snapshot, groups)
    states = filter(None, (snapshot.state, snapshot.decorated))
    _note(
        summary, sorted({name for each in states for top in each.tops.values() for name in top.resources}), everything
    )


def _dirty(touched: Touched) -> tuple[set[str], set[Group]]:
    keys = (key.partition("/") for key in touched[POD_GROUPS])
    return touched[NODES.name], {(namespace, label) for namespace, _, label in keys}


def _all(cluster: Cluster) -> tuple[set[str], set[Group]]:
    """Those that exist, and those that have left a row behind."""
    nodes = {*NODES.rows(cluster).values_list("key", flat=True)}
    nodes.update(NodeShare.objects.filter(cluster=cluster).values_list("name", flat=True))
    groups = {*PODS.rows(cluster).values_list("namespace", "quota_label").distinct()}
    groups.update(PodGroup.objects.filter(cluster=cluster).values_list("namespace", "label"))
    return nodes, groups


def _note(summary: Summary, resources: list[str], everything: bool) -> None:
    """Each process knows only its own decorators' failures, so they add up until everything is computed anew."""
    known = [*decorators().problems, *([] if everything else summary.decorator_problems)]
    problems = [problem for _, problem in sorted({(each.object, each.field): each for each in known}.items())]
    if (resources, problems) != (summary.resources, summary.decorator_problems):
        summary.resources, summary.decorator_problems = resources, problems
        summary.save(update_fields=["resources", "decorator_problems"])


register(Computation("quotas", (QUOTAS.name, NODES.name, POD_GROUPS), run))
